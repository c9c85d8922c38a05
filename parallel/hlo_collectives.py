"""Finds the collectives in the HLO text of an executable, and counts the bytes that they send."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from shardgraph.parallel.hlo import parse_module

_COLLECTIVE_OPCODE = re.compile(r"(all-to-all|collective-permute|all-gather|all-reduce|reduce-scatter)(-start)?")


class Collective(NamedTuple):
    """One collective instruction."""

    opcode: str
    """Without the suffix `-start` of an asynchronous collective."""
    result_bytes: int
    group_size: int
    run_count: int
    """The product of the trip counts of the enclosing loops."""

    @property
    def sent_bytes(self) -> float:
        """The bytes that one device sends over all runs, assuming ring algorithms for reductions and gathers."""
        remote_fraction = 1 - 1 / self.group_size
        factors = {"collective-permute": 1, "all-reduce": 2 * remote_fraction, "reduce-scatter": self.group_size - 1}
        return self.run_count * self.result_bytes * factors.get(self.opcode, remote_fraction)


def find_collectives(hlo: str) -> list[Collective]:
    """Returns every collective in `hlo`, from `compiled.as_text()`.

    Raises:
        ValueError: A loop with an unknown trip count contains a collective.
    """
    computations, entry = parse_module(hlo)

    def iterate_collectives(name: str, run_count: int) -> Iterator[Collective]:
        for instruction in computations[name]:
            if match := _COLLECTIVE_OPCODE.fullmatch(instruction.opcode):
                opcode, is_async_start = match.groups()
                result_bytes = sum(instruction.result_bytes)
                if is_async_start and opcode != "all-reduce":
                    # The result tuple holds the operands, then the results, then any context scalars.
                    operand_count = len(instruction.operand_bytes)
                    result_bytes = sum(instruction.result_bytes[operand_count : 2 * operand_count])
                yield Collective(opcode, result_bytes, _parse_group_size(instruction.text, opcode), run_count)
            elif instruction.callee and not instruction.opcode.endswith(("-done", "-update")):
                nested = list(iterate_collectives(instruction.callee, run_count * (instruction.trip_count or 1)))
                if nested and instruction.opcode == "while" and not instruction.trip_count:
                    raise ValueError(f"The loop {instruction.callee} has a collective, and its trip count is unknown.")
                yield from nested

    return list(iterate_collectives(entry, 1))


def count_sent_bytes(hlo: str) -> float:
    """Returns the bytes that one device sends in one call of the executable whose text is `hlo`."""
    return sum(collective.sent_bytes for collective in find_collectives(hlo))


def _parse_group_size(line: str, opcode: str) -> int:
    """Returns the size of a replica group of the instruction `line`, in any of XLA's three notations."""
    if opcode == "collective-permute":
        return 2
    if list_match := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return list_match[1].count(",") + 1
    if iota_match := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(iota_match[1])
    if mesh_match := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", line):
        axis_sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh_match[1]))
        return math.prod(int(axis_sizes[axis]) for axis in re.findall(r"'(\w+)'", mesh_match[2]))
    raise ValueError(f"Cannot parse replica_groups in: {line[:300]}")
