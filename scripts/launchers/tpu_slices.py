"""The TPU slices of one job, through gcloud: a queued resource and its nodes, or nodes created without one."""

import argparse
import json
from dataclasses import dataclass
from enum import Enum, auto

from shardgraph.common.errors import InputError
from shardgraph.parallel.chips import V4, V5E, V5P, V6E
from shardgraph.parallel.machine import ClusterSpec
from shardgraph.scripts.launchers.shell import CommandError, Shell

# The name of each chip in the TPU API, and its runtime version.
TPU_API_NAMES = {
    V4: ("v4", "tpu-ubuntu2204-base"),
    V5E: ("v5litepod", "v2-alpha-tpuv5-lite"),
    V5P: ("v5p", "v2-alpha-tpuv5"),
    V6E: ("v6e", "v2-alpha-tpuv6e"),
}
_AUTOCHECKPOINT_CHIPS = (V4, V5E)
_CREATE_OPTIONS = ("spot", "reserved", "reservation", "service_account", "network", "subnetwork", "internal_ips")


class SliceState(Enum):
    """The combined state of a job's queued resource and its nodes."""

    ABSENT = auto()
    PENDING = auto()
    """Queued for capacity, or between two other states."""
    READY = auto()
    LOST = auto()
    """Preempted or failed. It cannot start again, and holds its quota until it is deleted."""
    DELETED_BY_USER = auto()


@dataclass
class TpuSlices:
    """Creates, describes and deletes the slices of one job.

    Attributes:
        shell: Runs gcloud.
        options: The options of `launch tpu-vm`.
        name: The name of the queued resource, and the name or the prefix of its nodes.
        slice_spec: One slice.
        is_queued_resource: False if the last poll saw nodes that were created without a queued resource.
        status_message: The API's description of the state at the last poll.
    """

    shell: Shell
    options: argparse.Namespace
    name: str
    slice_spec: ClusterSpec
    is_queued_resource: bool = True
    status_message: str = ""

    @property
    def accelerator_type(self) -> str:
        return f"{TPU_API_NAMES[self.slice_spec.device_spec][0]}-{self.slice_spec.name.rpartition('-')[2]}"

    @property
    def node_names(self) -> list[str]:
        slice_count = self.options.slices
        return [f"{self.name}-{index}" for index in range(slice_count)] if slice_count > 1 else [self.name]

    def get_state(self) -> SliceState:
        """Polls the state, and raises InputError if `name` belongs to TPUs that this job cannot use."""
        description = self._describe_resource("queued-resources", self.name)
        if description is None:
            node_state = self._get_node_state()
            self.is_queued_resource = node_state is SliceState.ABSENT
            return node_state
        self.is_queued_resource = True
        self._check_accelerator_type(description["tpu"]["nodeSpec"][0]["node"])
        state = description["state"]
        failure_message = state.get("failedData", {}).get("error", {}).get("message", "")
        self.status_message = f"{state['state']} {failure_message}".strip()
        if state["state"] == "ACTIVE":
            node_state = self._get_node_state()
            if node_state is SliceState.ABSENT:
                raise InputError(f"{self.name} is active, but has no node {self.node_names[-1]}. Check --slices.")
            return node_state
        if state["state"] == "SUSPENDED" and state.get("stateInitiator") == "USER":
            return SliceState.DELETED_BY_USER
        return SliceState.LOST if state["state"] in ("SUSPENDED", "FAILED") else SliceState.PENDING

    def create_slices(self) -> None:
        """Queues the request, and does not wait for capacity."""
        flags = [
            f"--accelerator-type={self.accelerator_type}",
            f"--runtime-version={TPU_API_NAMES[self.slice_spec.device_spec][1]}",
        ]
        if self.options.slices > 1:
            flags += [f"--node-count={self.options.slices}", f"--node-prefix={self.name}"]
        else:
            flags.append(f"--node-id={self.name}")
        for option in _CREATE_OPTIONS:
            if value := getattr(self.options, option):
                flag = f"--{option.replace('_', '-')}"
                flags.append(flag if value is True else f"{flag}={value}")
        if self.slice_spec.device_spec in _AUTOCHECKPOINT_CHIPS:
            flags.append("--autocheckpoint-enabled")
        self.is_queued_resource = True
        self.shell.run_command(
            *self._make_command("queued-resources", "create", self.name, *flags, *self.options.gcloud)
        )

    def delete_slices(self) -> None:
        for command in self.make_delete_commands():
            self.shell.run_command(*command)

    def make_delete_commands(self) -> list[list[str]]:
        if self.is_queued_resource:
            return [self._make_command("queued-resources", "delete", self.name, "--force", "--quiet")]
        return [self._make_command("tpu-vm", "delete", node_name, "--quiet") for node_name in self.node_names]

    def make_ssh_command(self, node_name: str, command: str, worker: str = "all") -> list[str]:
        """Returns the gcloud command that runs the shell `command` on `worker` of the slice `node_name`."""
        flags = f"--worker={worker}", f"--command={command}", *self._get_ssh_flags()
        return self._make_command("tpu-vm", "ssh", node_name, *flags)

    def make_scp_command(self, node_name: str, path: str) -> list[str]:
        """Returns the gcloud command that copies `path` to the home directory of every worker of `node_name`."""
        flags = "--worker=all", "--quiet", *self._get_ssh_flags()
        return self._make_command("tpu-vm", "scp", path, f"{node_name}:", *flags)

    def _get_ssh_flags(self) -> list[str]:
        flags = self.options.gcloud_ssh
        is_direct = self.options.internal_ips and "--tunnel-through-iap" not in flags
        return [*flags, "--internal-ip"] if is_direct else flags

    def _make_command(self, group: str, verb: str, *arguments: str) -> list[str]:
        # Autocheckpoint, named reservations and IAP tunnels exist only in the alpha release track.
        track = ["alpha"] if verb == "create" or "--tunnel-through-iap" in arguments else []
        project = [f"--project={self.options.project}"] if self.options.project else []
        return ["gcloud", *track, "compute", "tpus", group, verb, *arguments, f"--zone={self.options.zone}", *project]

    def _describe_resource(self, group: str, name: str) -> dict | None:
        """Returns the description of `name` in the gcloud command group `group`, or None if it does not exist."""
        try:
            output = self.shell.run_command(
                *self._make_command(group, "describe", name, "--format=json"), capture_output=True
            )
        except CommandError as error:
            if "NOT_FOUND" not in str(error):
                raise
            return None
        return json.loads(output or "null")

    def _get_node_state(self) -> SliceState:
        states = set()
        for node_name in self.node_names:
            if (node := self._describe_resource("tpu-vm", node_name)) is None:
                return SliceState.ABSENT
            self._check_accelerator_type(node)
            states.add(node["state"])
        self.status_message = ", ".join(sorted(states))
        if "STOPPED" in states:
            raise InputError(f"{self.name} is STOPPED. Start it with gcloud, or choose another --name.")
        if states & {"PREEMPTED", "TERMINATED"}:
            return SliceState.LOST
        return SliceState.READY if states == {"READY"} else SliceState.PENDING

    def _check_accelerator_type(self, node: dict) -> None:
        actual_type = node.get("acceleratorType", self.accelerator_type)
        if actual_type != self.accelerator_type:
            raise InputError(f"{self.name} is a {actual_type}, not a {self.accelerator_type}. Choose another --name.")
