"""The interface between a launcher and its processes: environment variables and exit statuses."""

import os

LOOPBACK_ADDRESS = "127.0.0.1"

COORDINATOR_VARIABLE = "SHARDGRAPH_COORDINATOR"
"""The host:port of process 0."""
PROCESS_COUNT_VARIABLE = "SHARDGRAPH_PROCESSES"
PROCESS_ID_VARIABLE = "SHARDGRAPH_PROCESS_ID"
CLUSTER_VARIABLE = "SHARDGRAPH_CLUSTER"
"""Replaces the three variables above: auto, or a cluster detection method of JAX, such as gcetpu or slurm."""
LAUNCHER_PID_VARIABLE = "SHARDGRAPH_LAUNCHER"
"""The PID of the parent process. The job ends when that process exits."""

EXIT_USAGE_ERROR = 2
EXIT_RETRYABLE = 42
"""A stall, or a lost process or connection. Common restart policies act on this status, and on 127 to 255."""


def is_single_host_job() -> bool:
    """Returns whether the coordinator has a loopback address, so that every process runs on this host."""
    return os.environ.get(COORDINATOR_VARIABLE, "").rpartition(":")[0] in (LOOPBACK_ADDRESS, "localhost")
