"""Processes that stay compiled between measurements, so that two implementations can be timed alternately."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, Self

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
# Both sides use glibc's allocator with huge pages. PyTorch also gains from retaining freed memory.
_MALLOC_TUNABLES = ("hugetlb=1", "mmap_max=0", "trim_threshold=68719476736")
TORCH_ENVIRONMENT = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{tunable}" for tunable in _MALLOC_TUNABLES)}


class Worker:
    """A child process that answers each line of its standard input with one line of JSON."""

    def __init__(self, *arguments: object, **environment: str) -> None:
        self._process = subprocess.Popen(
            list(map(str, arguments)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONSAFEPATH": ""} | environment,
        )

    @classmethod
    def start_shardgraph(cls, *overrides: str, **environment: str) -> Self:
        return cls(sys.executable, BENCHMARK_DIRECTORY / "step_worker.py", *overrides, **environment)

    @classmethod
    def start_baseline(cls, python: str, *options: str) -> Self:
        return cls(python, BENCHMARK_DIRECTORY / "torch_baseline/worker.py", *options, **TORCH_ENVIRONMENT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    def send_request(self, request: object) -> None:
        print(request, file=self._process.stdin, flush=True)

    def read_response(self) -> Any:
        if not (line := self._process.stdout.readline()):
            raise subprocess.CalledProcessError(self._process.wait(), self._process.args)
        return json.loads(line)

    def run_request(self, request: object) -> Any:
        self.send_request(request)
        return self.read_response()
