"""Times commands and functions, and measures the peak throughput of the machine."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

COMMAND = (sys.executable, "-P", "-m", "shardgraph.scripts.main")
# This runs in a subprocess, so that the accelerator's memory is freed afterwards.
_LIMITS_SCRIPT = """
import sys, timeit, jax, jax.numpy as jnp
def measure_seconds(function, x):
    return min(timeit.repeat(lambda: function(x).block_until_ready(), number=1, repeat=8))
size = 2048 if jax.default_backend() == "cpu" else 8192
print(2 * size**3 / measure_seconds(jax.jit(lambda x: x @ x), jnp.ones((size, size), sys.argv[1])))
update_repeatedly = jax.jit(lambda x: jax.lax.fori_loop(0, 8, lambda _, x: 0.5 * x + 1, x))
print(9 * 2 * 2**30 / measure_seconds(update_repeatedly, jnp.ones(2**28, jnp.float32)))
"""


class ProcessResult(NamedTuple):
    output: str
    seconds: float
    peak_bytes: int


class Workload(NamedTuple):
    """The minimum FLOPs and memory traffic of a computation: without padding or recomputation."""

    flops: float
    bytes: float

    def format_utilization(self, seconds: float, precision: str) -> str:
        """Returns two table cells: the fractions of the machine's FLOP rate and bandwidth that `seconds` implies."""
        limits = measure_limits(precision)
        return f"{self.flops / seconds / limits.flops:.0%} | {self.bytes / seconds / limits.bytes:.0%}"


@cache
def measure_limits(precision: str) -> Workload:
    """Returns the FLOPs per second of a large matmul in `precision`, and the bytes per second of a pass over 1 GiB."""
    return Workload(*map(float, run_process(sys.executable, "-c", _LIMITS_SCRIPT, precision).output.split()))


def describe_limits(precision: str) -> str:
    flops, bandwidth = measure_limits(precision)
    return f"Measured limits: {flops / 1e9:,.0f} GFLOP/s in {precision}, and {bandwidth / 1e9:,.0f} GB/s of memory."


def run_process(*arguments: object, **environment: str) -> ProcessResult:
    """Runs the command `arguments` with the additional variables `environment`, and raises if it fails."""
    start_time = time.perf_counter()
    child = subprocess.Popen(list(map(str, arguments)), stdout=subprocess.PIPE, text=True, env=os.environ | environment)
    with child.stdout as pipe:
        output = pipe.read()
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, arguments)
    return ProcessResult(output, time.perf_counter() - start_time, 1024 * usage.ru_maxrss)


def measure_median_seconds(functions: dict[str, Callable[[], Any]], round_count: int) -> dict[str, float]:
    """Returns the median time of each of `functions` over `round_count` rounds, after one round to warm up.

    The functions run alternately, so that noise on the machine affects them equally.
    """
    import jax

    seconds: dict[str, list[float]] = {name: [] for name in functions}
    for _, (name, function) in product(range(round_count + 1), functions.items()):
        start_time = time.perf_counter()
        jax.block_until_ready(function())
        seconds[name].append(time.perf_counter() - start_time)
    return {name: float(np.median(times[1:])) for name, times in seconds.items()}


def format_duration(seconds: float) -> str:
    if seconds >= 10:
        return f"{seconds:.1f} s"
    decimal_count = 0 if seconds >= 0.01 else 2
    return f"{1e3 * seconds:,.{decimal_count}f} ms"
