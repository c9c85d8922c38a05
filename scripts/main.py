"""The entry point. A subcommand imports JAX only after its arguments have been validated."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from shardgraph.common.errors import InputError
from shardgraph.common.trust import trust_packages
from shardgraph.parallel.config import MeshError
from shardgraph.parallel.environment import CLUSTER_VARIABLE, COORDINATOR_VARIABLE, EXIT_RETRYABLE, EXIT_USAGE_ERROR

COMMANDS = ("inspect", "train", "sweep", "evaluate", "predict", "report", "embed", "plan", "launch", "doctor")
_SINGLE_PROCESS_COMMANDS = ("launch", "plan", "inspect")
_TUNABLES_VARIABLE = "GLIBC_TUNABLES"
# Huge pages make page faults cheaper. Freed blocks of up to 2 GiB are reused, which avoids page faults.
_MALLOC_TUNABLES = ("hugetlb=1", f"mmap_threshold={2**31}", f"trim_threshold={2**32}")


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shardgraph", description="Graph transformers with a pair state.")
    parser.add_argument("--version", action="version", version=f"shardgraph {version('shardgraph')}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name in COMMANDS:
        module = import_module(f"shardgraph.scripts.{name}")
        subparser = subparsers.add_parser(
            name, help=module.__doc__, description=module.__doc__, add_help=False, allow_abbrev=False
        )
        subparser.set_defaults(run_command=module.run_command)
        module.add_arguments(subparser)
    return parser


def _parse_arguments(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Splits `arguments` into the subcommand's options and its `--section.key` overrides with their values."""
    has_subcommand = arguments[:1] == ["launch"] and "--" in arguments
    separator_index = arguments.index("--") if has_subcommand else len(arguments)
    option_arguments: list[str] = []
    overrides: list[str] = []
    expects_value = False
    for argument in arguments[:separator_index]:
        is_config_key = argument.startswith("--") and "." in argument.partition("=")[0]
        if is_config_key or expects_value:
            overrides.append(argument)
        else:
            option_arguments.append(argument)
        expects_value = is_config_key and "=" not in argument
    options, unknown_arguments = _create_parser().parse_known_args(option_arguments)
    # argparse does not match an optional positional argument that follows an option.
    if getattr(options, "config", "") is None and unknown_arguments and not unknown_arguments[0].startswith("-"):
        options.config = unknown_arguments.pop(0)
    options.subcommand = arguments[separator_index + 1 :]
    if options.subcommand:
        # This also reports a usage error before anything is launched.
        options.parsed_subcommand = _parse_arguments(options.subcommand)
    return options, [*overrides, *unknown_arguments]


def main(arguments: Sequence[str]) -> int:
    """Runs the command line `arguments`, which exclude the program name, and returns the exit status."""
    is_launched = COORDINATOR_VARIABLE in os.environ or CLUSTER_VARIABLE in os.environ
    is_distributed = False
    try:
        try:
            options, overrides = _parse_arguments(list(arguments))
        finally:
            sys.stdout.flush()  # --help raises SystemExit.
        is_distributed = is_launched and options.command not in _SINGLE_PROCESS_COMMANDS
        if is_distributed:
            _join_job()
        with trust_packages(getattr(options, "trust", None)):
            status = options.run_command(options, overrides) or 0
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As with `| head`. Python would raise it again when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError) as error:
        if not _is_expected_error(error):
            raise
        status = EXIT_RETRYABLE if isinstance(error, ConnectionError | TimeoutError) else EXIT_USAGE_ERROR
        if is_distributed:
            from shardgraph.parallel.failure import abort_job

            abort_job(status, f"error: {error}")
        print(f"error: {error}", file=sys.stderr)
        return status


def _join_job() -> None:
    """Joins the distributed job, so that its processes fail together, and silences stdout except on process 0."""
    from shardgraph.parallel import distributed

    distributed.start_processes(replace_handlers=True)
    # Gloo logs its connections to file descriptor 1, where they would corrupt the results.
    with Path(os.devnull).open("w") as null_file:
        output_descriptor = os.dup(sys.stdout.fileno() if distributed.is_primary_process() else null_file.fileno())
        os.dup2(null_file.fileno(), sys.stdout.fileno())
    sys.stdout = os.fdopen(output_descriptor, "w", buffering=1, errors="backslashreplace")


def _is_expected_error(error: Exception) -> bool:
    """Returns whether `error` is reported as one line, without a traceback."""
    if isinstance(error, InputError | MeshError | OSError):
        return True
    from shardgraph.kernels import BackendError

    return isinstance(error, BackendError)


def _restart_with_startup_variables() -> None:
    """Re-executes this process if it lacks an environment variable that is read only at start-up."""
    variables = {}
    if sys.platform == "linux" and _TUNABLES_VARIABLE not in os.environ:
        # They matter because XLA allocates the scratch memory of a CPU executable at every step.
        variables[_TUNABLES_VARIABLE] = ":".join(f"glibc.malloc.{tunable}" for tunable in _MALLOC_TUNABLES)
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        # Otherwise a column name or a path in an argument would differ from the same text in a file.
        variables["PYTHONUTF8"] = "1"
    if variables:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | variables)


def command() -> int:
    """Runs `main` as the `shardgraph` console script, with its process-wide setup."""
    _restart_with_startup_variables()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Outside the training loop there is nothing to save, and Python's shutdown would wait for the compiler threads.
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda received_signal, _: os._exit(128 + received_signal))
    return main(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(command())
