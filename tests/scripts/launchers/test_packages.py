"""`launch --package`: what is copied, and that each launcher's workers import it."""

import shutil
import sys
import zipfile
from pathlib import Path

import fake_tools
import pytest
import yaml
from commands import run_cli, wait_until

from shardgraph.common.class_import import IMPORT_PATH_VARIABLE
from shardgraph.common.class_spec import ClassSpec
from shardgraph.graphs import InputError
from shardgraph.scripts.launchers.packages import UserPackages
from shardgraph.scripts.main import main

FACTORY_SOURCE = """
    import os
    from pathlib import Path

    import optax

    class Factory:
        def create_optimizer(self, params):
            Path(os.environ["RECORD_DIRECTORY"], f"worker-{os.environ['SHARDGRAPH_PROCESS_ID']}").write_text(__file__)
            return optax.sgd(0.01)
"""
PACKAGE_ARGUMENTS = ["--optim.factory=user_optimizers.Factory", "--package=project"]
GKE = ["launch", "gke", "pod", "--target=v5e-16", "--image=registry.example/a", "--run.dir=gs://b/r", "--skip-checks"]


@pytest.fixture(autouse=True)
def _write_project(write_module):
    write_module("project/pyproject.toml", '[project]\ndependencies = ["shardgraph>=0.3", "einops>=0.8"]')
    write_module("project/src/user_optimizers/__init__.py", FACTORY_SOURCE)
    for name in ("src/user_optimizers/table.csv", "src/user_optimizers/.env", "tests/__init__.py", "notes.txt"):
        write_module(f"project/{name}", "")


@pytest.mark.parametrize("path", ["project", "project/src/user_optimizers", "user.whl"])
def test_each_layout_gives_the_importable_files(path):
    names = ["user_optimizers/__init__.py", "user_optimizers/table.csv"]
    with zipfile.ZipFile("user.whl", "w") as wheel:
        for name in names:
            wheel.write(f"project/src/{name}", name)
        wheel.writestr("user-1.dist-info/METADATA", 'Requires-Dist: einops>=0.8\nRequires-Dist: a; extra == "dev"\n')
    packages = UserPackages.from_paths([path])
    assert [name for name in packages.files if "dist-info" not in name] == names
    assert packages.names == ["user_optimizers"]
    assert packages.requirements == ([] if "src" in path else ["einops>=0.8"])


@pytest.mark.parametrize(
    ("path", "message"),
    [("absent", "no such file"), ("project/notes.txt", "expected a project"), ("empty", "no Python package")],
)
def test_invalid_path_is_an_input_error(path, message):
    Path("empty").mkdir()
    with pytest.raises(InputError, match=f"--package={path}: .*{message}"):
        UserPackages.from_paths([path])


def test_shipped_package_precedes_an_installed_copy(write_module, tmp_path, monkeypatch):
    sys.path.insert(0, str(write_module("site/user_optimizers.py", "class Factory: ...").parent))
    monkeypatch.setenv(IMPORT_PATH_VARIABLE, "project/src")
    assert hasattr(ClassSpec("user_optimizers.Factory").import_class(), "create_optimizer")


def test_gke_image_has_the_package_and_changes_with_it(cluster, write_module):
    images = set()
    for content in ("first", "second"):
        write_module("project/src/user_optimizers/table.csv", content)
        assert main([*GKE, *PACKAGE_ARGUMENTS, "--trust=other"]) == 0
        job_set = yaml.safe_load((cluster / "jobset.yaml").read_text())
        (container,) = job_set["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]["containers"]
        images.add(container["image"])
        variables = {variable["name"]: variable["value"] for variable in container["env"]}
        (directory,) = Path(".shardgraph").glob("*/image")
        assert (directory / variables[IMPORT_PATH_VARIABLE] / "user_optimizers/table.csv").read_text() == content
    assert len(images) == 2
    assert container["command"][-1] == "--trust=other"
    assert "--constraint constraints.txt 'einops>=0.8' \"./shardgraph-" in (directory / "Dockerfile").read_text()


def test_tpu_launcher_refuses_a_class_that_it_would_not_send(capsys):
    assert main([*GKE, PACKAGE_ARGUMENTS[0]]) == 2
    assert "Send user_optimizers to them with --package=PATH" in capsys.readouterr().err


def test_preflight_checks_the_arguments_of_a_shipped_class(config_file, capsys):
    assert main(["launch", "slurm", str(config_file), "--processes=2", *PACKAGE_ARGUMENTS, "--optim.factory.a=1"]) == 2
    assert "optim.factory: user_optimizers.Factory has no argument a" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["local", "slurm", "tpu-vm"])
def test_every_worker_imports_its_copy(launcher, cluster, config_file, fake_gcs_server, tmp_path):
    command = ["launch", launcher, str(config_file), *PACKAGE_ARGUMENTS, "--skip-checks", "--train.steps=2"]
    command += ["--mesh.data=2", "--model.layers=1", "--env=JAX_PLATFORMS=cpu", f"--env=RECORD_DIRECTORY={tmp_path}"]
    if launcher == "local":
        run_cli(*command, cwd=tmp_path)
    elif launcher == "slurm":
        assert main([*command, "--processes=2"]) == 0
        shutil.rmtree("project")  # A queued job has its own copy.
        assert fake_tools.run_slurm_job(cluster) == [0]
    else:
        assert main([*command, "--target=v5e-16", "--zone=z", "--run.dir=gs://bucket/run", "--mesh.platform=cpu"]) == 0
        wait_until(lambda: len([path for path in cluster.glob("slice/*/*/*/status") if path.read_text()]) == 2)
        assert [path.read_text() for path in cluster.glob("slice/*/*/*/status")] == ["0\n"] * 2
    for index in range(2):
        expected_parent = f"/slice/{index}/" if launcher == "tpu-vm" else "/packages-"
        assert expected_parent in (tmp_path / f"worker-{index}").read_text()
