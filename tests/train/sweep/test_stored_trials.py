"""A resumed sweep reruns trials from sweep.json, which must not import untrusted code."""

import json
import sys
from pathlib import Path

import pytest

from shardgraph.graphs import InputError
from shardgraph.train.config_loader import flatten_config
from shardgraph.train.sweep.driver import run_sweep


def test_stored_trial_does_not_run_with_a_class_that_the_config_does_not_list(write_module, make_tiny_config):
    write_module("user_blocks.py", "class Block: ...")
    config = flatten_config(make_tiny_config("sweep"))
    config["sweep"] = {"parameters": {"model.block": {"values": ["absent_module.Block"]}}}
    with pytest.raises(InputError, match=r"No trial completed.*absent_module"):
        run_sweep(config)
    stored = json.loads(Path("sweep/sweep.json").read_text())
    stored["state"]["trials"][0]["parameters"]["model.block"] = "user_blocks.Block"
    Path("sweep/sweep.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=r"removed from sweep\.parameters"):
        run_sweep(config)
    stored["state"]["trials"][0]["parameters"] = {
        "model.block": "absent_module.Block",
        "model.head": "user_blocks.Block",
    }
    Path("sweep/sweep.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=r"sweep\.json is corrupt.*model\.head"):
        run_sweep(config)
    assert "user_blocks" not in sys.modules
