"""Estimates memory and step time from the sizes alone, and selects the mesh and the rematerialization policy."""

from shardgraph.train.planning.planner import (
    MemoryLimitError,
    Plan,
    check_memory_limit,
    select_plan,
    suggest_memory_fix,
)
from shardgraph.train.planning.workload import Workload

__all__ = ["MemoryLimitError", "Plan", "Workload", "check_memory_limit", "select_plan", "suggest_memory_fix"]
