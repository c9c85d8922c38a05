"""Arguments and argparse types that several subcommands share."""

import argparse
import re
from typing import Any

from shardgraph.common.errors import InputError
from shardgraph.common.trust import parse_package_names
from shardgraph.train.config_loader import (
    ConfigSource,
    build_config,
    collect_config_values,
    create_config_parser,
    flatten_config,
    list_presets,
)

_MAX_COUNT = 100_000


class _ConfigHelpAction(argparse.Action):
    """Prints the subcommand's help, followed by every config key."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:
        config_help = create_config_parser(with_docstrings=True).format_help().partition("\n\n")[2]
        print(parser.format_help(), config_help, sep="\n")
        parser.exit()


def add_help_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--help` to a `parser` that takes no config file."""
    parser.add_argument("-h", "--help", action="help", help="show this help message")


def add_config_argument(parser: argparse.ArgumentParser) -> None:
    """Adds CONFIG to `parser`, and a `--help` that lists the config keys."""
    parser.usage = "%(prog)s [CONFIG] [options] [--section.key=value ...]"
    parser.add_argument(
        "config", metavar="CONFIG", nargs="?", help=f"a YAML file or a preset: {', '.join(list_presets())}"
    )
    parser.add_argument(
        "-h", "--help", action=_ConfigHelpAction, nargs=0, help="show this help message and every config key"
    )
    _add_trust_argument(parser)


def add_run_arguments(
    parser: argparse.ArgumentParser, step_help: str = "best (the default), last, or the step of a checkpoint"
) -> None:
    """Adds RUN, `--help`, and `--step` with the help text `step_help` to `parser`."""
    parser.add_argument(
        "run", metavar="RUN", nargs="+", help="a run directory, a directory of seeds or folds, or several runs"
    )
    parser.add_argument("--step", default="best", help=step_help)
    _add_trust_argument(parser)
    add_help_argument(parser)
    parser.epilog = (
        "It runs on the attached devices. --mesh.*, --model.attention, --model.chains, --model.interpret, "
        "--train.precision and --train.microbatch_size work as in train. --data.text_model and --data.audio_model "
        "give the new path of an encoder directory that has moved. --data.reader replaces the run's reader."
    )


def _add_trust_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust",
        type=_parse_trusted_packages,
        action="extend",
        default=[],
        metavar="PACKAGE",
        help="let the stored config of a run import this package; may be repeated",
    )


def _parse_trusted_packages(text: str) -> list[str]:
    try:
        return parse_package_names(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def read_explicit_config_values(source: ConfigSource | None, overrides: list[str]) -> dict[str, Any]:
    """Returns the validated values of the keys that the config file or preset `source` and `overrides` set.

    A resumed run takes the other keys from its run directory, so their defaults are left out.
    """
    explicit_values = collect_config_values(source, overrides)
    config = build_config(explicit_values)
    if config.data.path is None and config.run.dir is None:
        raise InputError("data.path is not set. Pass --data.path=FILE, or try `shardgraph train quickstart`.")
    return {key: value for key, value in flatten_config(config).items() if key in explicit_values}


def parse_count(text: str) -> int:
    """Parses `text` as a positive integer."""
    if not text.isdecimal() or not 0 < int(text) <= _MAX_COUNT:
        raise argparse.ArgumentTypeError(f"expected an integer from 1 to {_MAX_COUNT:,}, got {text!r}")
    return int(text)


def parse_environment_variable(text: str) -> tuple[str, str]:
    """Splits `text` of the form NAME=VALUE. The error omits `text`, which may hold a secret."""
    if not re.match("[A-Za-z_][A-Za-z0-9_]*=", text):
        raise argparse.ArgumentTypeError("expected NAME=VALUE, with a NAME of letters, digits and underscores")
    name, _, value = text.partition("=")
    return name, value
