import os
import socket
import subprocess
import sys

# Process 1 has custom handlers and crashes. Process 0 has the default handlers and waits for it.
SCRIPT = """
import os, signal, sys
from shardgraph.parallel import distributed

def report_exception(*_):
    print("custom excepthook", file=sys.stderr)

def ignore_signal(*_):
    pass

has_custom_handlers = os.environ["SHARDGRAPH_PROCESS_ID"] == "1"
if has_custom_handlers:
    sys.excepthook = report_exception
    signal.signal(signal.SIGTERM, ignore_signal)
before = sys.excepthook, signal.getsignal(signal.SIGTERM)
distributed.start_processes()
print(sys.excepthook is before[0], signal.getsignal(signal.SIGTERM) is before[1], flush=True)
distributed.wait_at_barrier()
if has_custom_handlers:
    raise ZeroDivisionError
distributed.wait_at_barrier()
distributed.wait_at_barrier()
"""


def test_job_retains_custom_handlers_and_still_aborts_on_a_crash():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"SHARDGRAPH_COORDINATOR": address, "SHARDGRAPH_PROCESSES": "2", "JAX_PLATFORMS": "cpu"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-Pc", SCRIPT],
            env=environment | {"SHARDGRAPH_PROCESS_ID": process_id},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for process_id in "01"
    ]
    try:
        (default_stdout, _), (custom_stdout, custom_stderr) = (
            process.communicate(timeout=120) for process in processes
        )
    finally:
        for process in processes:
            process.kill()
    assert default_stdout.split() == ["False", "False"]
    assert custom_stdout.split() == ["True", "True"]
    assert "custom excepthook" in custom_stderr
    assert "process 1 raised ZeroDivisionError" in custom_stderr
    assert [process.returncode for process in processes] == [1, 1]
