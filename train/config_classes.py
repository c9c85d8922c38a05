"""Checks the classes that a config names, before the data is loaded or a job is submitted."""

from shardgraph.common.class_spec import ClassSpec
from shardgraph.common.errors import InputError
from shardgraph.common.init_args import bind_init_args
from shardgraph.train.config import Config

# The number of positional arguments, and the keyword arguments, that the class of each key is constructed with.
_FRAMEWORK_ARGUMENTS: dict[str, tuple[int, tuple[str, ...]]] = {
    "data.reader": (0, ()),
    "model.block": (1, ("rngs",)),
    "model.encodings": (0, ()),
    "model.head": (2, ("rngs",)),
    "train.objective": (3, ()),
    "optim.factory": (0, ()),
}


def check_classes(config: Config) -> None:
    """Imports each class of `config`, and raises `InputError` if that fails or its `init_args` do not fit."""
    for section, options in vars(config).items():
        for name, value in vars(options).items():
            for spec in value if isinstance(value, list | tuple) else [value]:
                if isinstance(spec, ClassSpec):
                    _check_class(f"{section}.{name}", spec)


def _check_class(key: str, spec: ClassSpec) -> None:
    try:
        bind_init_args(spec.import_class(), spec.class_path, spec.init_args, *_FRAMEWORK_ARGUMENTS[key])
    except InputError as error:
        raise InputError(f"{key}: {error}") from error
