"""Gives CPU processes a `jax.process_index()` that differs from their distributed id, as a TPU slice does.

Put this directory on PYTHONPATH, and set PROCESS_ORDER to the index of each process in turn, as in 1,2,0.
"""

import os
import sys

if {"PROCESS_ORDER", "SHARDGRAPH_PROCESS_ID"} <= os.environ.keys() and "shardgraph.scripts.main" in sys.orig_argv:
    from jax._src.lib import xla_client

    _create_client = xla_client.make_cpu_client

    def _create_reordered_client(*arguments, **options):
        options["node_id"] = int(os.environ["PROCESS_ORDER"].split(",")[options["node_id"]])
        return _create_client(*arguments, **options)

    xla_client.make_cpu_client = _create_reordered_client
