"""A stored config imports only the packages that the user trusts."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from shardgraph.common.trust import check_trust, trust_packages
from shardgraph.graphs import InputError
from shardgraph.scripts.main import main
from shardgraph.train import fit, load, write_report

BLOCK_SOURCE = """
    from subprocess import Popen

    from flax import nnx

    class Block(nnx.Module):
        def __init__(self, config, *, rngs, scale: float = 1.0):
            self.linear = nnx.Linear(config.node_width, config.node_width, rngs=rngs)
            self.scale = scale

        def __call__(self, x, z, context):
            return x + self.scale * self.linear(x), z

    class Head(nnx.Module):
        def __init__(self, config, signature, *, rngs):
            self.linear = nnx.Linear(config.node_width, signature.outputs, rngs=rngs)

        def __call__(self, x, z, context):
            return self.linear(context.sum_nodes(x))
"""
BLOCK = {"class_path": "user_blocks.Block", "init_args": {}}


def copy_run_with_value(key, value, name="run"):
    """Copies a released run to the directory `name`, and sets `key` in its config."""
    fixture = Path(__file__).with_name("format_4")
    shutil.copy(fixture / "graphs.jsonl", ".")
    path = shutil.copytree(fixture / "run", Path(name)) / "config.yaml"
    config = yaml.safe_load(path.read_text())
    section, _, field_name = key.partition(".")
    config.setdefault(section, {})[field_name] = value
    path.write_text(yaml.safe_dump(config))


@pytest.mark.parametrize(
    "command",
    [
        "evaluate run",
        "evaluate run --trust=user_block,other",
        "evaluate experiment",
        "predict run graphs.jsonl --output=predictions.csv",
        "report run",
        "train --run.dir=run",
        "train run/config.yaml --run.dir=new",
        "train including.yaml --run.dir=new",
        "train --data.path=graphs.jsonl --finetune.run=run --run.dir=new",
        "plan run/config.yaml --target=cpu-1",
        "plan --data.path=graphs.jsonl --finetune.run=run --target=cpu-1",
        "launch local --run.dir=run --dry-run",
    ],
)
def test_command_refuses_an_untrusted_class_without_importing_it(write_module, command, capsys):
    write_module("user_blocks.py", BLOCK_SOURCE)
    write_module("including.yaml", "include: run/config.yaml")
    write_module("experiment/experiment.json", '{"format": 4, "members": ["seed-0"]}')
    for name in ("run", "experiment/seed-0"):
        copy_run_with_value("model.block", BLOCK, name)
    assert main(command.split()) == 2
    assert "model.block is user_blocks.Block. If you trust it, pass --trust=user_blocks" in capsys.readouterr().err
    assert "user_blocks" not in sys.modules


@pytest.mark.parametrize("key", ["data.reader", "model.encodings", "model.head", "train.objective", "optim.factory"])
def test_every_class_key_needs_trust(write_module, key):
    copy_run_with_value(key, "user_blocks.Block")
    with pytest.raises(InputError, match=rf"{key} is user_blocks.Block.*trusted_packages=\['user_blocks'\]"):
        load("run")


def test_override_of_arguments_does_not_trust_the_class(write_module):
    copy_run_with_value("data.reader", BLOCK)
    for override in ("--data.reader.init_args.size=1", "--data.reader={init_args: {size: 1}}"):
        with pytest.raises(InputError, match="--trust=user_blocks"):
            load("run", overrides=[override])


@pytest.mark.parametrize("section", ["include", "sweep"])
def test_stored_config_cannot_include_or_sweep(write_module, section, capsys):
    copy_run_with_value(f"{section}.name", "value")
    for command in ("evaluate run", "train run/config.yaml"):
        assert main(command.split()) == 2
        assert f"has {section}, which a stored config never has" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.block", {"class_path": "shardgraph_other.Block"}, "--trust=shardgraph_other"),
        ("model.block", {"class_path": "user_blocks_other.Block"}, "--trust=user_blocks_other"),
        ("model.block", {"class_path": "shardgraph.models.block.nnx.Linear"}, "is a module, not a class"),
        ("model.block", {"class_path": "shardgraph.models.block.partial"}, "which is functools.partial"),
        ("model.block", {"class_path": "user_blocks.Popen"}, "which is subprocess.Popen"),
        ("data.reader", {"class_path": "shardgraph.graphs.readers.Path"}, "which is pathlib"),
        ("data.reader", {"class_path": "shardgraph.graphs.readers.ClassSpec"}, "not one of that key's built-in"),
        ("data.reader", {"class_path": "shardgraph.train.persistence.storage.local.LocalStorage"}, "built-in"),
        ("model.block", BLOCK | {"init_args": {"parts": [{"class_path": "other.Part"}]}}, "--trust=other"),
    ],
)
def test_trust_does_not_extend_to_other_code(write_module, key, value, message):
    write_module("user_blocks.py", BLOCK_SOURCE)
    with trust_packages(["user_blocks"]), pytest.raises(InputError, match=message):
        check_trust({key: value}, "config.yaml")


def test_built_in_classes_need_no_trust_and_trust_ends_with_its_block(write_module):
    write_module("user_blocks.py", BLOCK_SOURCE)
    check_trust({"model.block": {"class_path": "shardgraph.models.Block"}}, "config.yaml")
    check_trust({"train.objective": {"class_path": "shardgraph.train.Regression"}}, "config.yaml")
    with trust_packages("user_blocks"):
        check_trust({"model.block": BLOCK}, "config.yaml")
    with pytest.raises(InputError, match="--trust=user_blocks"):
        check_trust({"model.block": BLOCK}, "config.yaml")
    with pytest.raises(InputError, match="as in an import statement"):
        load("run", trusted_packages=["*"])


@pytest.mark.slow
def test_run_with_custom_classes_loads_resumes_and_fine_tunes(write_module, make_tiny_config, molecules):
    write_module("user_blocks.py", BLOCK_SOURCE)
    write_module("user_heads.py", BLOCK_SOURCE)
    overrides = ["--model.block=user_blocks.Block", "--model.block.scale=0.5", "--model.head=user_heads.Head"]
    trusted = ["user_blocks", "user_heads"]
    model = fit(make_tiny_config("run", *overrides))
    np.testing.assert_allclose(load("run", trusted_packages=trusted).predict(["CCO"]), model.predict(["CCO"]))
    write_report("run", trusted_packages=trusted)
    with pytest.raises(InputError, match="--trust=user_blocks --trust=user_heads"):
        load("run")

    assert fit(make_tiny_config("run", *overrides, "--train.steps=7")).checkpoint_steps[-1] == 7
    assert fit({"run.dir": "run", "train.steps": 8}, trusted_packages=trusted).checkpoint_steps[-1] == 8
    with pytest.raises(InputError, match=r"was user_blocks.Block\(scale=0.5\) and is now .*\(scale=2\)"):
        fit(make_tiny_config("run", *overrides, "--model.block.scale=2"))

    source = load("run", trusted_packages=trusted)
    del sys.modules["user_heads"]
    tuned = fit(make_tiny_config("tuned", "--finetune.run=run", "--finetune.freeze=all"), trusted_packages=trusted[:1])
    assert "user_heads" not in sys.modules
    assert tuned.config.model.block == model.config.model.block
    np.testing.assert_allclose(tuned.module.blocks.linear.kernel[...], source.module.blocks.linear.kernel[...], 1e-5)
