"""Parses the HLO text of an executable, and counts its GPU kernel launches and the bytes that they move."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(
    r"%(?P<name>[\w.-]+) = (?P<shape>.*?) (?P<opcode>[a-z][\w-]*)\((?P<operands>.*?)\)(?P<attributes>.*)"
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_CALLEE = re.compile(r"(?:body|calls|to_apply)=%([\w.-]+)")
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_KERNEL_OPCODES = ("fusion", "custom-call", "copy", "transpose")


class Instruction(NamedTuple):
    """One HLO instruction."""

    opcode: str
    result_bytes: list[int]
    """The size of each array in the result."""
    operand_bytes: list[int]
    text: str

    @property
    def callee(self) -> str | None:
        """The name of the computation that the instruction calls, such as the body of a loop."""
        match = _CALLEE.search(self.text)
        return match[1] if match else None

    @property
    def trip_count(self) -> int | None:
        """The number of iterations of a loop, if XLA knows it."""
        match = _TRIP_COUNT.search(self.text)
        return int(match[1]) if match else None


class KernelCounts(NamedTuple):
    """The kernel launches and the memory traffic of one call of an executable."""

    launch_count: int
    moved_bytes: int
    """Each kernel counts its operands and results once. Caches are ignored."""


def parse_module(hlo: str) -> tuple[dict[str, list[Instruction]], str]:
    """Returns the instructions of each computation in the text `hlo`, and the name of the entry computation."""
    matches = _COMPUTATION.findall(hlo)
    computations = {name: list(_parse_computation(body)) for _, name, body in matches}
    return computations, next(name for is_entry, name, _ in matches if is_entry)


def count_kernels(hlo: str) -> KernelCounts:
    """Counts the kernels in `hlo`, from `compiled.as_text()`. A kernel in a loop counts once for each iteration."""
    computations, entry = parse_module(hlo)

    def iterate_kernels(name: str, run_count: int) -> Iterator[KernelCounts]:
        for instruction in computations[name]:
            callee = instruction.callee
            if callee and instruction.opcode in ("while", "call"):
                yield from iterate_kernels(callee, run_count * (instruction.trip_count or 1))
            elif instruction.opcode in _KERNEL_OPCODES and "AllocateBuffer" not in instruction.text:
                moved_bytes = sum(instruction.operand_bytes) + sum(instruction.result_bytes)
                if callee and instruction.opcode == "fusion":
                    moved_bytes -= sum(map(_count_skipped_bytes, computations[callee]))
                yield KernelCounts(run_count, run_count * max(moved_bytes, 0))

    kernels = list(iterate_kernels(entry, 1))
    return KernelCounts(sum(kernel.launch_count for kernel in kernels), sum(kernel.moved_bytes for kernel in kernels))


def _count_skipped_bytes(instruction: Instruction) -> int:
    """Returns the operand and result bytes that `instruction` does not access.

    A dynamic slice reads only its result, and an in-place update writes only its second operand.
    """
    if instruction.opcode == "dynamic-slice":
        return instruction.operand_bytes[0] - instruction.result_bytes[0]
    if instruction.opcode == "dynamic-update-slice":
        return 2 * instruction.operand_bytes[0] - instruction.operand_bytes[1]
    return 0


def _parse_computation(body: str) -> Iterator[Instruction]:
    result_bytes: dict[str, list[int]] = {}
    for match in _INSTRUCTION.finditer(body):
        result_bytes[match["name"]] = [
            int(bits or 8) // 8 * math.prod(int(size) for size in sizes.split(",") if size)
            for bits, sizes in _ARRAY.findall(match["shape"])
        ]
        # `%name#1` is an element of a tuple.
        operands = re.findall(r"%([\w.-]+)(?:#(\d+))?", match["operands"])
        operand_bytes = [
            result_bytes[name][int(index)] if index else sum(result_bytes[name]) for name, index in operands
        ]
        yield Instruction(match["opcode"], result_bytes[match["name"]], operand_bytes, match[0])
