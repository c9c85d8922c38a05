"""Config keys that name classes: their spellings, their import and the validation of their arguments."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from shardgraph.common.class_spec import ClassSpec
from shardgraph.graphs import InputError
from shardgraph.train import OptimizerFactory, read_config
from shardgraph.train.config_classes import check_classes
from shardgraph.train.config_loader import dump_config_yaml, parse_config_yaml

BASE = {"model": {"block": {"class_path": "a.First", "init_args": {"size": 1, "rate": "1e-3"}}}}
FACTORY_SOURCE = """
    from pathlib import Path
    from typing import Literal

    import os

    class Factory:
        def __init__(self, size: int, rate: float = 0.1, mode: Literal["a", "b"] = "a",
                     shape: tuple[int, int] | None = None, file: Path | None = None, other: Undefined = None):
            self.arguments = size, rate, shape, file

        def create_optimizer(self, params): ...

    class Forwarding(Factory):
        def __init__(self, **options):
            super().__init__(1, **options)

    class Empty: ...
"""


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], ClassSpec("a.First", {"size": 1, "rate": 0.001})),
        (["--model.block.init_args.size=4"], ClassSpec("a.First", {"size": 4, "rate": 0.001})),
        (["--model.block.size", "[1, 2]"], ClassSpec("a.First", {"size": [1, 2], "rate": 0.001})),
        (["--model.block=a.First"], ClassSpec("a.First", {"size": 1, "rate": 0.001})),
        (["--model.block.init_args.x.y=no", "--model.block=a.Second"], ClassSpec("a.Second", {"x": {"y": False}})),
        (['--model.block={"class_path": "a.First", "init_args": {"x": 2e5}}'], ClassSpec("a.First", {"x": 200000.0})),
        (["--model.block=null"], None),
    ],
)
def test_override_edits_the_class_of_a_config(overrides, expected):
    config = read_config(BASE, overrides)
    assert config.model.block == expected
    assert parse_config_yaml(dump_config_yaml(config).encode(), "config.yaml") == config == read_config(config)
    assert hash(config.model) == hash(read_config(config).model)


def test_override_appends_to_and_indexes_a_list_of_classes():
    overrides = ["--model.encodings+=a.B", "--model.encodings+=a.C", "--model.encodings.0.init_args.size=1"]
    config = read_config({"model": {"encodings": ["a.A"]}}, [*overrides, "--model.encodings.init_args.size=3"])
    assert list(map(str, config.model.encodings)) == ["a.A(size=1)", "a.B", "a.C(size=3)"]


def test_mapping_keys_may_contain_dots():
    config = read_config({"train": {"target_weights": {"a.b": 1}}}, ["--train.target_weights.c.d=1e-2"])
    assert config.train.target_weights == {"a.b": 1.0, "c.d": 0.01}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model.block": "Block"}, "model.block: class_path must be a module and a class"),
        ({"model.block": {"class_path": "a.B", "size": 1}}, "Arguments belong in init_args"),
        ({"model.block": {"init_args": {"size": 1}}}, "class_path is missing"),
        ({"model.block.init_args.size": 1}, "no class is set"),
        ({"model.block": object()}, "not an instance"),
        ({"model.block": {"class_path": "a.B", "init_args": {"function": len}}}, "config.yaml cannot store"),
        ({"model.encodings": ["a.B"], "model.encodings.1.size": 1}, "the list has 1 class"),
        ({"train.target_weights": {"y": "heavy"}}, "train.target_weights cannot be"),
        ({"train.target_weights": {"y": -1}}, "train.target_weights.y must be at least 0"),
    ],
)
def test_invalid_value_is_an_input_error(values, message):
    with pytest.raises(InputError, match=message):
        read_config(values)


def test_config_keeps_its_class_when_the_name_is_defined_again():
    def define_class():
        class Factory: ...

        return Factory

    classes = define_class(), define_class()
    specs = [read_config({"optim.factory": partial(cls, size=np.int64(2))}).optim.factory for cls in classes]
    assert tuple(spec.import_class() for spec in specs) == classes
    assert specs[0].init_args == specs[1].init_args == {"size": 2}
    assert specs[0] != specs[1]


def test_arguments_take_their_annotated_types(write_module):
    write_module("factories.py", FACTORY_SOURCE)
    spec = ClassSpec("factories.Factory", {"size": 2, "rate": 1, "shape": [3, 4], "file": "a.txt"})
    assert repr(spec.instantiate(OptimizerFactory).arguments) == repr((2, 1.0, (3, 4), Path("a.txt")))


@pytest.mark.parametrize(
    ("class_path", "init_args", "message"),
    [
        ("factories.Factory", {"size": 1, "rat": 1}, "has no argument rat: it takes size, .* Did you mean 'rate'"),
        ("factories.Factory", {}, "requires size"),
        ("factories.Factory", {"size": 1.5}, "init_args.size of factories.Factory must be int, not 1.5"),
        ("factories.Factory", {"size": 1, "mode": "c"}, "init_args.mode"),
        ("factories.Factory", {"size": 1, "shape": [1]}, "init_args.shape"),
        ("factories.Forwarding", {"rat": 1}, "unknown argument: .*'rat'"),
        ("factories.Empty", {}, "must have the method create_optimizer"),
        ("factories.Factroy", {}, "Did you mean 'Factory'"),
        ("factories.os.PathLike", {}, "factories.os is a module, not a class"),
        ("absent_module.Factory", {}, "no module named absent_module. Install"),
        ("broken.Factory", {}, r"ModuleNotFoundError: No module named 'absent_module' \(.*broken.py, line 1\)"),
    ],
)
def test_invalid_class_or_arguments_are_an_input_error(write_module, class_path, init_args, message):
    write_module("factories.py", FACTORY_SOURCE)
    write_module("broken.py", "import absent_module")
    with pytest.raises(InputError, match=message):
        ClassSpec(class_path, init_args).instantiate(OptimizerFactory)


@pytest.mark.parametrize("overrides", [[], ["--model.block=other_blocks.Block"]])
def test_module_beside_the_config_file_is_checked_against_the_framework_arguments(write_module, overrides):
    write_module("project/other_blocks.py" if overrides else "project/blocks.py", "class Block: ...")
    config = read_config(write_module("project/my.yaml", "model: {block: blocks.Block}"), overrides)
    with pytest.raises(InputError, match=re.escape("Block is constructed with 1 positional argument(s) and rngs=")):
        check_classes(config)
