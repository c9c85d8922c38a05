"""Checks the SSH key that gcloud needs to reach several workers at once."""

import shlex
import subprocess
from pathlib import Path

from shardgraph.common.errors import InputError

_DEFAULT_KEY_FILE = "~/.ssh/google_compute_engine"


def check_ssh_key(ssh_flags: list[str]) -> None:
    """Raises InputError if `gcloud ... --worker=all` with `ssh_flags` would fail or stall for lack of its key.

    gcloud rejects an agent that holds only other keys. With no key in the agent, it stalls at a passphrase prompt.
    """
    key_files = [flag.partition("=")[2] for flag in ssh_flags if flag.startswith("--ssh-key-file=")]
    key_file = Path([_DEFAULT_KEY_FILE, *key_files][-1]).expanduser()
    if agent_fingerprints := _capture_output("ssh-add", "-l"):
        key_description = _capture_output("ssh-keygen", "-lf", str(key_file))
        if key_description and key_description.split()[1] in agent_fingerprints:
            return
    elif not key_file.exists() or _capture_output("ssh-keygen", "-y", "-P", "", "-f", str(key_file)):
        return
    quoted_path = shlex.quote(str(key_file))
    fix_command = f"ssh-add {quoted_path}"
    if not key_file.exists():
        fix_command = f"ssh-keygen -f {quoted_path} && {fix_command}"
    raise InputError(f"The SSH agent lacks gcloud's key, which it needs to reach all workers. Run: {fix_command}")


def _capture_output(*command: str) -> str:
    """Returns the standard output of `command`, or "" if it fails."""
    try:
        return subprocess.check_output(command, text=True, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    except (FileNotFoundError, subprocess.CalledProcessError):
        return ""
