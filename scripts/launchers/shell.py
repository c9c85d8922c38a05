"""The side effects of a launcher, which a dry run prints instead."""

import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shardgraph.common.errors import InputError


class CommandError(InputError):
    """An external command, such as `gcloud`, exited with a nonzero status."""


@dataclass(frozen=True)
class Shell:
    """Writes files and runs commands.

    Attributes:
        dry_run: Whether to print the equivalent shell commands instead.
        line_prefix: The prefix of each line of those commands.
    """

    dry_run: bool
    line_prefix: str = ""

    def write_file(self, path: Path, text: str) -> None:
        """Writes `text` to `path`, creating its parent directories."""
        if self.dry_run:
            self.print_lines(f"cat > {shlex.quote(str(path))} <<'END_OF_FILE'\n{text}END_OF_FILE")
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")

    def run_command(self, *command: str, capture_output: bool = False, transient_pattern: str | None = None) -> str:
        """Runs a command to completion.

        Args:
            command: The executable and its arguments.
            capture_output: Whether to capture stdout and stderr instead of inheriting them.
            transient_pattern: A regular expression for captured stderr that marks a failure as transient.

        Returns:
            The captured stdout, stripped.

        Raises:
            ConnectionError: The command failed, and its stderr matches `transient_pattern`.
            CommandError: The command failed in another way.
            InputError: The executable is not installed.
        """
        if self.dry_run:
            self.print_lines(shlex.join(command))
            return ""
        try:
            result = subprocess.run(command, capture_output=capture_output, text=True, stdin=subprocess.DEVNULL)
        except FileNotFoundError:
            raise InputError(f"{command[0]} is not installed, or is not on the PATH.") from None
        if result.returncode:
            stderr = result.stderr or ""
            message = f"`{shlex.join(command[:6])}` failed with status {result.returncode}. {stderr}".strip()
            if transient_pattern and re.search(transient_pattern, stderr):
                raise ConnectionError(message)
            raise CommandError(message)
        return (result.stdout or "").strip()

    def print_comment(self, text: str) -> None:
        """Prints `text` in a dry run only: a condition on the next commands, or a step that has no command."""
        if self.dry_run:
            print("\n".join(f"# {line}" for line in text.splitlines()))

    def print_lines(self, text: str) -> None:
        """Prints each line of `text` after `line_prefix`."""
        print("\n".join(f"{self.line_prefix}{line}" for line in text.splitlines()))


def print_status(message: str) -> None:
    """Prints `message` to stderr, which keeps it out of the output of a dry run."""
    print(message, file=sys.stderr, flush=True)


def print_hint(action: str, command: Sequence[str]) -> None:
    """Prints the `command` with which the user can apply `action`, such as "stop", to the job."""
    print_status(f"To {action} it: {shlex.join(command)}")
