"""Compiles every CPU kernel into one object file, which it writes to standard output.

Sizes are arguments, so one build serves every model. Numba's own cache is not used, because loading it takes a second.
"""

import sys

from llvmlite import binding

from shardgraph.kernels.cpu.abi import KernelId
from shardgraph.kernels.cpu.handler import compile_handler
from shardgraph.kernels.cpu.machine_code import HANDLER_SYMBOL, create_target_machine
from shardgraph.kernels.cpu.simd import Pointer, jit
from shardgraph.kernels.pairwise import cpu_kernels, cpu_product


@jit
def _run_task(kernel_id: int, arrays: Pointer, sizes: Pointer, task: int, scratch: Pointer) -> None:
    if kernel_id == KernelId.PAIR_PROLOGUE.value:
        cpu_kernels.run_prologue(arrays, sizes, task, scratch)
    elif kernel_id == KernelId.PAIR_PROLOGUE_BACKWARD.value:
        cpu_kernels.run_prologue_backward(arrays, sizes, task, scratch)
    elif kernel_id == KernelId.PAIR_PRODUCT.value:
        cpu_product.run_product(arrays, sizes, task, scratch)
    else:
        cpu_kernels.run_epilogue(arrays, sizes, task, scratch, kernel_id == KernelId.PAIR_EPILOGUE_BACKWARD.value)


def compile_module() -> binding.ModuleRef:
    """Returns the unoptimized LLVM module of the handler and the kernels."""
    handler, thread_function = compile_handler(_run_task)
    module = binding.parse_assembly(handler.inspect_llvm())
    module.link_in(binding.parse_assembly(thread_function.inspect_llvm()))
    for function in module.functions:
        if function.name == handler.native_name:
            function.name = HANDLER_SYMBOL
        elif not function.is_declaration:
            function.linkage = "internal"
    return module


def emit_object_code(module: binding.ModuleRef, target_machine: binding.TargetMachine) -> bytes:
    """Optimizes `module` as a whole, which also removes Numba's unreachable calls to Python."""
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    pass_builder = binding.create_pass_builder(target_machine, tuning)
    passes = pass_builder.getModulePassManager()
    # Only now is every function's error status a constant, which makes the handling of exceptions dead code.
    passes.add_ipsccp_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, pass_builder)
    external_names = [x.name for x in module.functions if x.is_declaration and not x.name.startswith("llvm.")]
    if external_names:
        raise RuntimeError(f"A kernel can raise an exception or allocate memory, since it calls {external_names}.")
    return target_machine.emit_object(module)


if __name__ == "__main__":
    sys.stdout.buffer.write(emit_object_code(compile_module(), create_target_machine()))
