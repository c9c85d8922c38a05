"""Times a kernel, and caches what was measured for each spec and kind of device."""

import json
import math
import platform
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from shardgraph.common import disk_cache
from shardgraph.kernels.verification import Sample, jit_with_gradients, run_outside_trace

HOST_NAME = platform.node()
_CALL_COUNT = 10
_RESULT_FILE = "result.json"


def measure_runtime(function: Callable[..., Any], sample: Sample) -> float:
    """Returns the seconds of a forward and backward pass on the default device, or infinity if it fails to run."""
    run_function = jit_with_gradients(function)
    try:
        arguments = jax.device_put((sample.differentiable, sample.fixed))
        jax.block_until_ready(run_function(*arguments))

        def queue_calls() -> None:
            for _ in range(_CALL_COUNT - 1):
                run_function(*arguments)
            jax.block_until_ready(run_function(*arguments))

        return min(timeit.repeat(queue_calls, number=1, repeat=3)) / _CALL_COUNT
    except Exception:  # A kernel is verified at other sizes, and may still fail at these.
        return math.inf


def get_cached_result[Result](
    name: str, compute_result: Callable[[], Result], is_cacheable: Callable[[Result], bool] = lambda _: True
) -> Result:
    """Returns `compute_result()`, from the disk cache if possible, so that a noisy clock cannot change a resumed run.

    Args:
        name: Identifies the measurement, together with the kind of device and the versions of the code.
        compute_result: Runs outside the caller's trace. Its result must be serializable as JSON.
        is_cacheable: Whether to store a result.
    """
    source_hash = disk_cache.hash_source_files("shardgraph.kernels", libraries=("jax", "libtpu", "numba"))
    key = disk_cache.compute_cache_key(name, jax.local_devices()[0].device_kind, source_hash)
    if directory := disk_cache.find_entry("kernels", key):
        return json.loads((directory / _RESULT_FILE).read_text())
    result = run_outside_trace(compute_result)
    if not is_cacheable(result):
        return result

    def write_result(directory: Path) -> None:
        (directory / _RESULT_FILE).write_text(json.dumps(result))

    # If another process has stored a result meanwhile, both use that one.
    with disk_cache.get_or_create_entry("kernels", key, write_result) as directory:
        return json.loads((directory / _RESULT_FILE).read_text())
