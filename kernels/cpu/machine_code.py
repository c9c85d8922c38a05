"""Builds the kernels' object file in a child process, caches it, and loads it."""

import os
import subprocess
import sys
import threading
from concurrent.futures import Future
from functools import cache
from pathlib import Path

from llvmlite import binding

from shardgraph.common import disk_cache

HANDLER_SYMBOL = "shardgraph_handle_call"
_OBJECT_FILE = "kernels.o"


def create_target_machine() -> binding.TargetMachine:
    """Returns LLVM's code generator for this CPU."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = binding.get_host_cpu_features().flatten()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(binding.get_host_cpu_name(), features, opt=2, jit=True)


@cache
def load_engine() -> binding.ExecutionEngine:
    """Returns the engine that owns the handler's code. A cache miss takes several seconds."""
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), create_target_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(start_build().result()))
    engine.finalize_object()
    return engine


@cache
def start_build() -> Future[bytes]:
    """Starts to fetch or compile the object code, so that the caller can read its data meanwhile."""
    future: Future[bytes] = Future()

    def complete_future() -> None:
        try:
            future.set_result(_get_object_code())
        except Exception as error:
            future.set_exception(error)

    # Unlike an executor's, a daemon thread does not delay the exit after an input error.
    threading.Thread(target=complete_future, name="build-kernels", daemon=True).start()
    return future


def _get_object_code() -> bytes:
    source_hash = disk_cache.hash_source_files("shardgraph.kernels", libraries=("numba", "llvmlite"))
    cpu = binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    key = disk_cache.compute_cache_key(source_hash, cpu)
    with disk_cache.get_or_create_entry("kernels", key, _compile_object_file) as directory:
        return (directory / _OBJECT_FILE).read_bytes()


def _compile_object_file(directory: Path) -> None:
    # Numba would optimize each function again in every caller. The build optimizes once, at the end.
    environment = os.environ | {"NUMBA_OPT": "0", "NUMBA_DISABLE_JIT": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", "shardgraph.kernels.cpu_build"]
    result = subprocess.run(command, env=environment, capture_output=True, check=False)
    if result.returncode:
        last_line = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RuntimeError(f"compiling the CPU kernels exited with status {result.returncode}: {last_line}")
    (directory / _OBJECT_FILE).write_bytes(result.stdout)
