"""A JobSet on a GKE cluster that has the JobSet controller and a node pool with the target's topology."""

import argparse
import re
import time
from pathlib import Path

import yaml

from shardgraph.common.errors import InputError
from shardgraph.scripts.arguments import parse_count
from shardgraph.scripts.launchers.bundle import PYTHON_VERSION, Bundle
from shardgraph.scripts.launchers.job import Job
from shardgraph.scripts.launchers.job_set import make_job_set
from shardgraph.scripts.launchers.preflight import run_preflight
from shardgraph.scripts.launchers.shell import Shell, print_hint, print_status
from shardgraph.scripts.launchers.tpu_target import count_hosts, parse_tpu_target
from shardgraph.scripts.launchers.wheel_builder import get_wheel_filename

_IMAGE_PATTERN = r"(?P<repository>[A-Za-z0-9][\w.-]*(?::\d+)?(?:/[\w.-]+)*)(?::(?P<tag>\w[\w.-]*))?"
# kubectl reports a failed refresh of its credentials as "Unable to connect to the server", too.
_TRANSIENT_KUBECTL_PATTERN = (
    r"Unable to connect to the server|\((ServiceUnavailable|TooManyRequests|Timeout|ServerTimeout|InternalError)\)"
)
_RETRY_DELAYS_SECONDS = (2, 4, 8, 16, 30)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target", "--accelerator", required=True, help="one slice: v4-N, v5e-N, v5p-N, v6e-N or tpu7x-N"
    )
    parser.add_argument(
        "--slices", type=parse_count, default=1, help="the slice count, one node pool each (default: 1)"
    )
    parser.add_argument("--image", required=True, help="the repository for the image, which is tagged by content")
    parser.add_argument("--namespace", help="the Kubernetes namespace (default: that of kubectl's context)")
    parser.add_argument("--service-account", help="a Kubernetes service account that may write the run directory")
    capacity = parser.add_mutually_exclusive_group()
    capacity.add_argument("--spot", action="store_true", help="use Spot nodes")
    capacity.add_argument("--reservation", help="use the nodes of this reservation")
    parser.add_argument("--queue", help="submit to this Kueue LocalQueue")
    parser.add_argument("--pod-spec", type=Path, metavar="FILE", help="YAML to merge into the spec of each pod")
    parser.add_argument(
        "--node-selector", action="append", default=[], metavar="KEY=VALUE", help="a node label; may be repeated"
    )
    parser.add_argument("--wandb-secret", metavar="NAME", help="a Secret that holds WANDB_API_KEY")
    parser.add_argument(
        "--max-restarts", type=int, default=20, help="the limit on restarts, excluding preemptions (default: 20)"
    )


def launch_job(job: Job, options: argparse.Namespace) -> int:
    """Pushes the image of `job`, and replaces its JobSet as `options` describe. It does not wait for the pods."""
    # A dry run prints its commands as comments, so that the output is a valid manifest.
    shell = Shell(options.dry_run, line_prefix="# ")
    slice_spec = parse_tpu_target(options.target)
    bundle = Bundle.from_job(job)
    image = _tag_image(options.image, bundle.compute_digest())
    manifest = yaml.safe_dump(make_job_set(bundle.job, slice_spec, image, options), sort_keys=False)
    run_preflight(job, options, slice_spec.with_slices(options.slices))

    image_directory = job.output_directory / "image"
    bundle.write_files(image_directory, shell)
    shell.write_file(image_directory / "Dockerfile", _make_dockerfile(bundle))
    shell.run_command("docker", "build", "--platform=linux/amd64", f"--tag={image}", str(image_directory))
    shell.run_command("docker", "push", image)

    kubectl = ["kubectl", f"--namespace={options.namespace}"] if options.namespace else ["kubectl"]
    delete_command = [*kubectl, "delete", "jobset", job.name, "--ignore-not-found", "--cascade=foreground"]
    manifest_path = job.output_directory / "jobset.yaml"
    if not shell.dry_run:
        shell.write_file(manifest_path, manifest)
        # Printed before the requests, which can be accepted although kubectl fails or is interrupted.
        print_hint("stop", delete_command)
    # A JobSet cannot be modified or rerun. The run's previous one saves a checkpoint as it is deleted.
    _run_with_retries(shell, delete_command)
    _run_with_retries(shell, [*kubectl, "apply", f"--filename={manifest_path}"])
    if shell.dry_run:
        print(f"# where that file is:\n{manifest}", end="")
    else:
        pod_count = count_hosts(slice_spec) * options.slices
        selector = f"--selector=jobset.sigs.k8s.io/jobset-name={job.name}"
        print_hint("follow", [*kubectl, "logs", "--follow", "--prefix", f"--max-log-requests={pod_count}", selector])
    return 0


def _tag_image(image: str, digest: str) -> str:
    """Returns `image` with `digest` as its tag, or appended to the tag that it has."""
    match = re.fullmatch(_IMAGE_PATTERN, image, re.ASCII)
    if not match:
        raise InputError(f"--image is {image!r}; expected an image repository, such as HOST/PROJECT/NAME.")
    tag = f"{match['tag']}-{digest}" if match["tag"] else digest
    return f"{match['repository']}:{tag}"


def _make_dockerfile(bundle: Bundle) -> str:
    return f"""FROM python:{PYTHON_VERSION}-slim
WORKDIR /job
COPY constraints.txt {get_wheel_filename()} ./
RUN pip install --no-cache-dir --constraint constraints.txt {bundle.pip_arguments}
COPY . .
"""


def _run_with_retries(shell: Shell, command: list[str]) -> None:
    """Runs an idempotent kubectl `command`. A transient failure that outlasts the retries raises ConnectionError."""
    for delay in (*_RETRY_DELAYS_SECONDS, None):
        try:
            output = shell.run_command(*command, capture_output=True, transient_pattern=_TRANSIENT_KUBECTL_PATTERN)
        except ConnectionError as error:
            if delay is None:
                raise
            print_status(f"{error}\nRetrying in {delay} s.")
            time.sleep(delay)
        else:
            if output:
                print(output)
            return
