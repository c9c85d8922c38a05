"""The gke launcher, against a fake kubectl and the published schema of a JobSet."""

import gzip
import shlex
from pathlib import Path

import fake_tools
import jsonschema
import pytest
import yaml
from wheel.wheelfile import WheelFile

from shardgraph.scripts.launchers import gke
from shardgraph.scripts.main import main
from shardgraph.train import read_config

IMAGE_FLAG = "--image=registry.example/team/shardgraph"
RUN_DIR_FLAG = "--run.dir=gs://bucket/My Run"
LAUNCH_DOCTOR = ["launch", "gke", "--target=v5e-16", IMAGE_FLAG, "--max-restarts=2", "--", "doctor"]
CREDENTIALS_ERROR = "Unable to connect to the server: getting credentials: exec: executable failed with exit code 1"


@pytest.fixture
def render_job_set(capsys):
    def run_dry(*arguments):
        assert main(["launch", "gke", "--dry-run", "--skip-checks", IMAGE_FLAG, *arguments]) == 0
        return yaml.safe_load(capsys.readouterr().out)

    return run_dry


def get_job_spec(job_set):
    return job_set["spec"]["replicatedJobs"][0]["template"]["spec"]


def forbid_unknown_fields(schema):
    """Returns `schema` made to reject unknown fields, which Kubernetes would drop, so that a misspelled one fails."""
    if not isinstance(schema, dict):
        return schema
    restriction = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    return restriction | {key: forbid_unknown_fields(value) for key, value in schema.items()}


SLICES = [
    ("v4-32", "tpu-v4-podslice", "2x2x4", 4),
    ("v5e-256", "tpu-v5-lite-podslice", "16x16", 64),
    ("v5litepod-4", "tpu-v5-lite-podslice", "2x2", 1),
    ("v5p-128", "tpu-v5p-slice", "4x4x4", 16),
    ("v6e-32", "tpu-v6e-slice", "4x8", 8),
    ("tpu7x-16", "tpu7x", "2x2x2", 2),
]


@pytest.mark.parametrize(("target", "accelerator", "topology", "host_count"), SLICES)
def test_target_determines_host_count_and_topology(render_job_set, tmp_path, target, accelerator, topology, host_count):
    job_spec = get_job_spec(render_job_set("pod", RUN_DIR_FLAG, f"--target={target}"))
    pod = job_spec["template"]["spec"]
    assert (job_spec["parallelism"], job_spec["completions"], job_spec["backoffLimit"]) == (host_count, host_count, 0)
    assert list(pod["nodeSelector"].values()) == [accelerator, topology]
    assert pod["containers"][0]["resources"]["limits"] == {"google.com/tpu": 4}
    assert [path.name for path in tmp_path.iterdir()] == ["cluster"]


def test_job_set_matches_published_schema(render_job_set, public_data_directory):
    definition = yaml.load(
        gzip.decompress((public_data_directory.parent / "targets/jobset-crd.yaml.gz").read_bytes()), yaml.CSafeLoader
    )
    (schema,) = (
        version["schema"]["openAPIV3Schema"]
        for version in definition["spec"]["versions"]
        if version["name"] == "v1alpha2"
    )
    validator = jsonschema.Draft4Validator(forbid_unknown_fields(schema))
    flags = ["--spot", "--service-account=trainer", "--wandb-secret=wandb", "--node-selector=a=1"]
    flags += ["--slices=2", "--queue=team", "--env=A=1"]
    for target, *_ in SLICES:
        job_set = render_job_set("pod", RUN_DIR_FLAG, f"--target={target}", *flags)
        validator.validate(job_set)
    get_job_spec(job_set)["backofLimit"] = 0
    assert not validator.is_valid(job_set)


def test_slices_queue_reservation_variables_and_pod_fields_reach_the_job_set(render_job_set, tmp_path):
    fields = {"priorityClassName": "high", "containers": [{"resources": {"limits": {"memory": "100Gi"}}}]}
    (tmp_path / "pod.yaml").write_text(yaml.safe_dump(fields))
    options = ["--slices=3", "--queue=team", "--reservation=ours", "--env=A=$(B)", "--pod-spec=pod.yaml"]
    job_set = render_job_set("pod", RUN_DIR_FLAG, "--target=v5e-4", *options)
    pod = get_job_spec(job_set)["template"]["spec"]
    (container,) = pod["containers"]
    assert job_set["metadata"]["labels"] == {"kueue.x-k8s.io/queue-name": "team"}
    assert job_set["spec"]["replicatedJobs"][0]["replicas"] == 3
    assert (pod["nodeSelector"]["cloud.google.com/reservation-name"], pod["priorityClassName"]) == ("ours", "high")
    assert container["env"] == [{"name": "SHARDGRAPH_CLUSTER", "value": "gketpu"}, {"name": "A", "value": "$$(B)"}]
    assert container["resources"]["limits"] == {"google.com/tpu": 4, "memory": "100Gi"}


@pytest.mark.parametrize(
    ("events", "expected_state", "expected_restart_count"),
    [
        pytest.param([*["pending"] * 30, 0], "Completed", 0, id="capacity shortage"),
        pytest.param([*["preempted", "pending", 143] * 3, 0], "Completed", 0, id="preemptions"),
        pytest.param([42, 42, 0], "Completed", 2, id="retryable status"),
        pytest.param([1, 137, 42, 0], "Failed", 2, id="restart limit"),
        pytest.param([2, 0], "Failed", 0, id="input error"),
    ],
)
def test_failure_policy_counts_only_failures_as_restarts(
    cluster, capsys, events, expected_state, expected_restart_count
):
    assert main(LAUNCH_DOCTOR) == 0
    assert "To stop it: kubectl delete jobset" in capsys.readouterr().err
    assert fake_tools.simulate_job_set(cluster, events) == (expected_state, expected_restart_count)


@pytest.mark.parametrize(
    ("failures", "expected_status", "expected_verbs"),
    [
        ([CREDENTIALS_ERROR, None, "Error from server (ServiceUnavailable)"], 0, ["delete"] * 2 + ["apply"] * 2),
        ([CREDENTIALS_ERROR] * 3, 42, ["delete"] * 3),
        ([None, "Error from server (Forbidden)"], 2, ["delete", "apply"]),
    ],
    ids=["transient", "retries exhausted", "permanent"],
)
def test_kubectl_failure_is_retried_if_transient_and_prints_delete_command(
    cluster, capsys, monkeypatch, failures, expected_status, expected_verbs
):
    monkeypatch.setattr(gke, "_RETRY_DELAYS_SECONDS", (0, 0))
    fake_tools.inject_failures(cluster, "kubectl", failures)
    assert main(LAUNCH_DOCTOR) == expected_status
    assert [call[1] for call in fake_tools.read_calls(cluster) if call[0] == "kubectl"] == expected_verbs
    assert (cluster / "jobset.yaml").exists() == (expected_status == 0)
    stderr = capsys.readouterr().err
    assert "To stop it: kubectl delete jobset" in stderr
    assert failures[-1] in stderr


def test_user_arguments_are_escaped_in_manifest(render_job_set):
    subcommand = ["evaluate", "gs://b/$(WANDB_API_KEY)\nkind: Pod", "--split=a: b"]
    job_set = render_job_set("--target=v5e-16", "--", *subcommand)
    command = get_job_spec(job_set)["template"]["spec"]["containers"][0]["command"]
    assert command == ["shardgraph", *(argument.replace("$", "$$") for argument in subcommand)]
    assert render_job_set("pod", "--target=v5e-16", "--run.dir=gs://b/x\u2028kind: Pod\x85a")["kind"] == "JobSet"


def test_launch_runs_dry_run_commands_and_bundles_running_code(cluster, molecules, capsys):
    arguments = [
        "launch",
        "gke",
        "--target=v6e-16",
        IMAGE_FLAG,
        RUN_DIR_FLAG,
        f"--data.path={molecules}",
        "--log.wandb=true",
    ]
    arguments += ["--data.targets=[y]"]
    assert main([*arguments, "--dry-run"]) == 0
    dry_run_output = capsys.readouterr().out
    assert main(arguments) == 0
    commands = [
        shlex.split(line[2:]) for line in dry_run_output.splitlines() if line.startswith(("# docker", "# kubectl"))
    ]
    assert fake_tools.read_calls(cluster) == commands != []

    (directory,) = Path(".shardgraph").iterdir()
    assert yaml.safe_load((directory / "jobset.yaml").read_text()) == yaml.safe_load(dry_run_output)
    config = read_config(directory / "image/config.yaml")
    assert (config.mesh.platform, (directory / "image" / config.data.path).read_bytes()) == (
        "tpu",
        molecules.read_bytes(),
    )
    with WheelFile(next(directory.glob("image/*.whl"))) as wheel:
        root = Path(__file__).parents[3]
        for package in (root / "typings/shardgraph").iterdir():
            for path in (root / package.name).rglob("[!.]*"):
                if path.is_file() and "__pycache__" not in path.parts:
                    assert wheel.read(f"shardgraph/{path.relative_to(root)}") == path.read_bytes()
        metadata_files = {name.partition(".dist-info/")[2] for name in wheel.namelist() if ".dist-info/" in name}
    assert metadata_files == {"METADATA", "WHEEL", "RECORD", "entry_points.txt", "licenses/LICENSE"}
    assert "jax==0.12.2\n" in (directory / "image/constraints.txt").read_text()
    assert not any(b"a-secret-key" in path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_encoders_extra_is_installed_only_if_the_run_has_encoders(cluster, molecules, capsys):
    arguments = [
        "launch",
        "gke",
        "--target=v6e-16",
        IMAGE_FLAG,
        RUN_DIR_FLAG,
        f"--data.path={molecules}",
        "--data.targets=[y]",
    ]
    for overrides, extras in (([], "[tpu]"), (["--data.text=[kind]"], "[tpu,encoders]")):
        assert main([*arguments, *overrides, "--dry-run"]) == 0
        assert f".whl{extras}" in capsys.readouterr().out
    assert main([*arguments, "--data.audio=[clip]"]) == 2
    assert "not sent audio" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["gke", "pod", "--target=v5e-16", IMAGE_FLAG], "gs://BUCKET"),
        (["gke", "pod", "--target=h100-8", IMAGE_FLAG, RUN_DIR_FLAG], "not a TPU"),
        (["gke", "pod", "--target=v5e-16", "--image=a b", RUN_DIR_FLAG], "image repository"),
        (["gke", "--target=v5e-16", IMAGE_FLAG, RUN_DIR_FLAG, "--data.path=absent.csv"], "no data at absent.csv"),
        (
            ["gke", "pod", "--target=v5e-16", IMAGE_FLAG, RUN_DIR_FLAG, "--data.text=[a]", "--data.text_model=."],
            "cannot read the directory",
        ),
        (["tpu-vm", "pod", "--target=tpu7x-8", "--zone=z", RUN_DIR_FLAG], "only on GKE"),
        (["tpu-vm", "pod", "--target=v5e-16", "--zone=z", "--name=a;b", RUN_DIR_FLAG], "lower-case"),
        (["local", "pod", "--model.layer=1"], "model.layers"),
        (["local", "--", "launch", "local"], "After `--`"),
    ],
)
def test_launch_rejects_invalid_arguments_before_any_tool_runs(cluster, capsys, arguments, expected_message):
    assert main(["launch", *arguments]) == 2
    assert expected_message in capsys.readouterr().err
    assert not (cluster / "calls").exists()
