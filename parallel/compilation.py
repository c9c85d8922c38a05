"""Compiles one executable for each bucket in background threads, with JAX's persistent compilation cache."""

import logging
import os
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
from jax.stages import Compiled, Lowered

from shardgraph.common.disk_cache import get_cache_directory
from shardgraph.common.host import count_cores
from shardgraph.parallel.compilation_cache import ChecksummedCache
from shardgraph.parallel.jax_internals import wrap_compilation_cache
from shardgraph.parallel.sharding import ShardingContext

# Asynchronous calls queued on the devices: enough to keep them busy. At 32, XLA's CPU client blocks its worker
# threads until the queue has space, and deadlocks if the other threads are waiting in a collective.
MAX_IN_FLIGHT_CALLS = 8

# Without this option, a TPU does not overlap the all-to-all of one chunk with the matmul of another.
_ASYNC_ALL_TO_ALL_OPTION = "xla_tpu_enable_async_all_to_all"
_MIN_COMPILE_TIME_OPTION = "jax_persistent_cache_min_compile_time_secs"
_JAX_DEFAULT_MIN_COMPILE_SECONDS = 1.0
_LOGGER = logging.getLogger("shardgraph")

# Each compilation uses about 0.5 GB of memory.
_COMPILE_POOL = ThreadPoolExecutor(max_workers=min(4, count_cores()), thread_name_prefix="compile")


def get_compiler_options(context: ShardingContext) -> dict[str, Any]:
    """Returns the XLA options for the platform and the mesh of `context`."""
    if context.rows.platform == "tpu" and context.rows.devices > 1:
        return {_ASYNC_ALL_TO_ALL_OPTION: "true"}
    if context.rows.platform != "cpu":
        return {}
    # Measured: with fewer LLVM optimizations these executables compile faster and run no slower.
    level = 0 if jax.config.read("jax_disable_most_optimizations") else 1
    options: dict[str, Any] = {"xla_backend_optimization_level": level, "xla_llvm_disable_expensive_passes": True}
    if context.mesh.size >= count_cores():
        # Parallelizing a loop would only move its data to the cache of a busy core.
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    return options


def compile_lowered(lowered: Lowered, options: dict[str, Any]) -> Compiled:
    """Compiles `lowered` with `options`, without the asynchronous all-to-all if the compiler rejects that option."""
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError as error:
        if _ASYNC_ALL_TO_ALL_OPTION not in options or _ASYNC_ALL_TO_ALL_OPTION not in str(error):
            raise
    _LOGGER.warning(
        "The compiler rejected %s, so steps will be slower than `plan` estimates.", _ASYNC_ALL_TO_ALL_OPTION
    )
    return lowered.compile({name: value for name, value in options.items() if name != _ASYNC_ALL_TO_ALL_OPTION})


def get_peak_bytes(executable: Compiled) -> int:
    """Returns the size of the arguments, the outputs and the temporaries of `executable` on one device."""
    analysis: Any = executable.memory_analysis()
    output_bytes = analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    return analysis.argument_size_in_bytes + output_bytes + analysis.temp_size_in_bytes


def enable_compilation_cache() -> None:
    """Enables JAX's persistent compilation cache, for the entire process, in Shardgraph's cache directory.

    Does nothing if the user has set `jax_compilation_cache_dir` or turned `jax_enable_compilation_cache` off. Lowers
    `jax_persistent_cache_min_compile_time_secs` to 0.1 unless the user has set it.
    """
    options = jax.config.values
    if options["jax_compilation_cache_dir"] is not None or not options["jax_enable_compilation_cache"]:
        return
    directory = str(get_cache_directory() / "compiled")
    wrap_compilation_cache(directory, ChecksummedCache)
    jax.config.update("jax_compilation_cache_dir", directory)
    has_default_value = options[_MIN_COMPILE_TIME_OPTION] == _JAX_DEFAULT_MIN_COMPILE_SECONDS
    if has_default_value and _MIN_COMPILE_TIME_OPTION.upper() not in os.environ:
        jax.config.update(_MIN_COMPILE_TIME_OPTION, 0.1)


class ExecutableCache:
    """The executables of one jitted function, by a key that identifies the shapes of its arguments.

    Args:
        function: The jitted function.
        context: Determines the compiler options.
    """

    def __init__(self, function: Any, context: ShardingContext) -> None:
        self._function = function
        self._options = get_compiler_options(context)
        self._futures: dict[Hashable, Future[Compiled]] = {}

    def start_compilation(self, key: Hashable, *arguments: Any) -> None:
        """Lowers the function for `arguments` and starts to compile it, unless `key` is already present.

        Compilation runs in a background thread, so the caller can trace the next function meanwhile.
        """
        if key not in self._futures:
            self._futures[key] = _COMPILE_POOL.submit(compile_lowered, self._function.lower(*arguments), self._options)

    def __getitem__(self, key: Hashable) -> Callable[..., Any]:
        """Returns the executable for `key`, and blocks until it is compiled."""
        return self._futures[key].result()

    @property
    def is_compiling(self) -> bool:
        """Whether an executable is still being compiled."""
        return not all(future.done() for future in self._futures.values())

    def wait_until_compiled(self) -> None:
        """Blocks until every executable is compiled."""
        for future in self._futures.values():
            future.result()
