"""The JobSet manifest of the GKE launcher."""

import argparse
import signal
from pathlib import Path
from typing import Any

import yaml

from shardgraph.common.errors import InputError
from shardgraph.parallel.chips import TPU7X, V4, V5E, V5P, V6E
from shardgraph.parallel.environment import CLUSTER_VARIABLE, EXIT_USAGE_ERROR
from shardgraph.parallel.machine import ClusterSpec
from shardgraph.parallel.topology import Torus
from shardgraph.scripts.launchers.job import CONFIG_FILE, Job
from shardgraph.scripts.launchers.tpu_target import count_chips_per_host, count_hosts

_ACCELERATOR_LABELS = {
    V4: "tpu-v4-podslice",
    V5E: "tpu-v5-lite-podslice",
    V5P: "tpu-v5p-slice",
    V6E: "tpu-v6e-slice",
    TPU7X: "tpu7x",
}
# The ports of the TPU runtime and of the multislice coordinator.
_TPU_PORTS = (8471, 8080)
_EXIT_TERMINATED = 128 + signal.SIGTERM


def make_job_set(job: Job, slice_spec: ClusterSpec, image: str, options: argparse.Namespace) -> dict[str, Any]:
    """Returns a JobSet with one Job for each slice, and one pod for each host.

    Args:
        job: The job, with the paths of its bundle.
        slice_spec: One slice.
        image: The tagged image that holds the bundle.
        options: The options of `launch gke`.
    """
    host_count = count_hosts(slice_spec)
    job_spec = {
        "parallelism": host_count,
        "completions": host_count,
        "completionMode": "Indexed",
        "backoffLimit": 0,
        "podFailurePolicy": {"rules": _make_pod_failure_rules()},
        "template": {"spec": _make_pod_spec(job, slice_spec, image, options)},
    }
    metadata: dict[str, Any] = {
        "name": job.name,
        "annotations": {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"},
    }
    if options.queue:
        metadata["labels"] = {"kueue.x-k8s.io/queue-name": options.queue}
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": metadata,
        "spec": {
            "failurePolicy": {"maxRestarts": options.max_restarts, "rules": _make_job_failure_rules()},
            "replicatedJobs": [{"name": "slice", "replicas": options.slices, "template": {"spec": job_spec}}],
        },
    }


def _make_pod_failure_rules() -> list[dict[str, Any]]:
    """Returns the rules that fail a Job with the reason PodFailurePolicy: a preemption, and an input error.

    Only the preempted pod has the condition DisruptionTarget. The others save with it, and exit as after SIGTERM.
    """
    return [
        {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [EXIT_USAGE_ERROR, _EXIT_TERMINATED]}},
    ]


def _make_job_failure_rules() -> list[dict[str, Any]]:
    """Returns the rules of the JobSet. A failure that matches none restarts all hosts, up to `maxRestarts` times."""
    return [
        # A restart would not fix an input error. Only the Job's message tells it apart from a preemption.
        {
            "name": "inputError",
            "action": "FailJobSet",
            "onJobFailureReasons": ["PodFailurePolicy"],
            "onJobFailureMessagePatterns": [f"exit code {EXIT_USAGE_ERROR} "],
        },
        # A JobSet cannot reset its restart count on progress, so counting preemptions would end a long Spot run.
        {
            "name": "preemption",
            "action": "RestartJobSetAndIgnoreMaxRestarts",
            "onJobFailureReasons": ["PodFailurePolicy"],
        },
    ]


def _make_pod_spec(job: Job, slice_spec: ClusterSpec, image: str, options: argparse.Namespace) -> dict[str, Any]:
    pod_spec: dict[str, Any] = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 120,
        "nodeSelector": _make_node_selector(slice_spec, options),
    }
    if options.service_account:
        pod_spec["serviceAccountName"] = options.service_account
    if options.spot:
        pod_spec["tolerations"] = [{"key": "cloud.google.com/gke-spot", "operator": "Exists"}]
    if options.slices > 1:
        pod_spec |= {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
    pod_spec["containers"] = [_make_container(job, slice_spec, image, options)]
    return _extend_pod_spec(pod_spec, options.pod_spec) if options.pod_spec else pod_spec


def _make_container(job: Job, slice_spec: ClusterSpec, image: str, options: argparse.Namespace) -> dict[str, Any]:
    variables = dict(job.environment)
    if count_hosts(slice_spec) * options.slices > 1:
        variables = {CLUSTER_VARIABLE: "gketpu"} | variables
    environment: list[dict[str, Any]] = [
        {"name": name, "value": _escape_references(value)} for name, value in variables.items()
    ]
    if options.wandb_secret:
        secret_reference = {"name": options.wandb_secret, "key": "WANDB_API_KEY"}
        environment.append({"name": "WANDB_API_KEY", "valueFrom": {"secretKeyRef": secret_reference}})
    return {
        "name": "shardgraph",
        "image": image,
        # No shell, so that SIGTERM reaches the trainer.
        "command": ["shardgraph", *map(_escape_references, job.make_arguments(CONFIG_FILE))],
        "ports": [{"containerPort": port} for port in _TPU_PORTS],
        "env": environment,
        "resources": {"limits": {"google.com/tpu": count_chips_per_host(slice_spec)}},
    }


def _make_node_selector(slice_spec: ClusterSpec, options: argparse.Namespace) -> dict[str, str]:
    assert isinstance(slice_spec.interconnect, Torus)
    axis_count = 2 if slice_spec.device_spec in (V5E, V6E) else 3
    labels = {
        "cloud.google.com/gke-tpu-accelerator": _ACCELERATOR_LABELS[slice_spec.device_spec],
        "cloud.google.com/gke-tpu-topology": "x".join(map(str, slice_spec.interconnect.shape[:axis_count])),
    }
    if options.spot:
        labels["cloud.google.com/gke-spot"] = "true"
    if options.reservation:
        labels["cloud.google.com/reservation-name"] = options.reservation
    for label in options.node_selector:
        key, separator, value = label.partition("=")
        if not separator:
            raise InputError(f"--node-selector takes KEY=VALUE, not {label!r}.")
        labels[key] = value
    return labels


def _escape_references(text: str) -> str:
    """Escapes $(NAME) in `text`, which Kubernetes would expand in an argument or a variable."""
    return text.replace("$", "$$")


def _extend_pod_spec(pod_spec: dict[str, Any], path: Path) -> dict[str, Any]:
    """Returns `pod_spec` with the fields in `path`. Those of its one container, if any, go to the trainer's."""
    try:
        fields = yaml.safe_load(path.read_bytes())
        (container_fields,) = fields.get("containers", [{}])
        containers = [_merge_fields(pod_spec["containers"][0], container_fields)]
        return _merge_fields(pod_spec, fields) | {"containers": containers}
    except (yaml.YAMLError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"--pod-spec {path} must be the YAML of a pod's spec, with at most one container.") from error


def _merge_fields(base: Any, extra: Any) -> Any:
    """Merges mappings and concatenates lists. Any other value of `extra` replaces that of `base`."""
    if isinstance(base, dict):
        return base | {key: _merge_fields(base.get(key), value) for key, value in extra.items()}
    return base + extra if isinstance(base, list) else extra
