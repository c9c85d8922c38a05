import pytest
import yaml

from shardgraph.common.config_traits import Trait
from shardgraph.graphs import InputError
from shardgraph.models.encodings import ENCODINGS
from shardgraph.train import Config, read_config
from shardgraph.train.config import get_keys_with_trait
from shardgraph.train.config_loader import dump_config_yaml, list_presets


def test_overrides_are_parsed_by_field_type():
    sweep_arguments = [
        "--model.remat=False",
        "--optim.lr=1e-05",
        "--optim.clip=None",
        "--run.dir=007",
        "--train.steps",
        "3",
    ]
    config = read_config(None, sweep_arguments)
    assert (config.model.remat, config.optim.lr, config.optim.clip) == ("none", 1e-5, None)
    assert (config.run.dir, config.train.steps) == ("007", 3)


@pytest.mark.parametrize(
    ("text", "targets"),
    [("[y]", ["y"]), ("y", ["y"]), ("[1, on, null]", ["1", "on", "null"]), ("[log P, 'a,b']", ["log P", "a,b"])],
)
def test_column_names_are_parsed_as_strings(text, targets):
    assert read_config(None, [f"--data.targets={text}"]).data.targets == targets


def test_includes_merge_by_key_and_overrides_take_precedence(tmp_path):
    (tmp_path / "base.yaml").write_text("include: quickstart\nmodel: {layers: 9, dropout: 0.1}\noptim: {lr: 1e-5}\n")
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/child.yaml").write_text("model: {layers: 5}\ninclude: [../base.yaml]\nlog:\n")
    config = read_config(tmp_path / "sub/child.yaml", ["--model.dropout=0.2"])
    assert (config.model.layers, config.model.dropout, config.optim.lr) == (5, 0.2, 1e-5)
    assert config.data.path == read_config("quickstart").data.path


@pytest.mark.parametrize("name", list_presets())
def test_presets_round_trip_through_yaml(name):
    config = read_config(name, ["--train.class_weights=[1, 2.5]", "--data.targets=[1e3, null]"])
    assert read_config(yaml.safe_load(dump_config_yaml(config))) == config != Config()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("--model.layer=2", "Did you mean model.layers"),
        ("--train.lr=0.1", "Did you mean optim.lr"),
        ("--model.layers=two", "model.layers cannot be 'two'"),
        ("--model.layers=2.5", "model.layers cannot be"),
        ("--model.layers=0", "at least 1"),
        ("--model.heads=5", "must divide"),
        ("--optim.lr=nan", "optim.lr"),
        ("--train.precision=float16", "bfloat16"),
        ("--train.steps", "needs a value"),
        ("--data.targets=[y", "not valid YAML"),
        ("steps=3", "Unexpected argument"),
    ],
)
def test_read_config_reports_invalid_override(override, message):
    with pytest.raises(InputError, match=message):
        read_config(None, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle:\n  layers: 2\n", "Did you mean model.layers"),
        ("include: my.yaml\n", "includes itself"),
        ("include: nothing\n", "neither a file nor a preset"),
        ("smiles,y\nCC,1\n", "--data.path="),
        ("model: [", "not valid YAML"),
        ("model: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_read_config_reports_invalid_file(tmp_path, text, message):
    (tmp_path / "my.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_config(tmp_path / "my.yaml")


def test_traits_apply_to_fields_and_to_all_fields_of_a_section():
    assert get_keys_with_trait(Trait.TRAINING_LENGTH) == {"train.steps", "train.epochs"}
    mutable_keys = get_keys_with_trait(Trait.MUTABLE_ON_RESUME)
    assert {"mesh.pair", "log.wandb", "checkpoint.keep", "run.dir"} <= mutable_keys
    assert not {"run.seed", "optim.lr", "model.layers", "train.precision"} & mutable_keys


def test_every_encoding_is_fixed_in_finetuning():
    assert {f"model.{name}" for name in ENCODINGS} <= get_keys_with_trait(Trait.FIXED_IN_FINETUNING)
