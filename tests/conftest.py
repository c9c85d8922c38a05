import atexit
import csv
import gc
import itertools
import json
import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings
from shape_checking import install_shape_checks

pytest_plugins = ["gcs_fixtures", "user_modules"]

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 24)
jax.devices()  # Initializes the backend, so that no test can change the device count.

# Shape annotations are checked only in tests, so they cost users nothing.
install_shape_checks("shardgraph.kernels", "shardgraph.parallel", "shardgraph.models")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


# Tracing allocates many long-lived objects, which the default threshold would scan again and again.
gc.set_threshold(50_000)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Turns off LLVM's optimizations, in child processes too. That halves compile time and doubles run time."""
    is_optimized = any(item.get_closest_marker(name) for name in ("optimized", "h100"))
    jax.config.update("jax_disable_most_optimizations", not is_optimized)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(not is_optimized)


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish():
    """Collects garbage once, and hides JAX's caches from the five further collections that pytest runs at exit."""
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)  # Otherwise extension modules report leaks.


@pytest.fixture(scope="session", autouse=True)
def _use_temporary_caches(tmp_path_factory):
    """Replaces the user's caches with empty ones, which the xdist workers and all child processes share."""
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent
    compilation_cache = str(base_directory / "compiled")
    jax.config.update("jax_compilation_cache_dir", compilation_cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    os.environ.update(JAX_COMPILATION_CACHE_DIR=compilation_cache, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.1")
    os.environ["SHARDGRAPH_CACHE"] = str(base_directory / "cache")


@pytest.fixture(autouse=True)
def _disable_compilation_cache_for_h100(request, monkeypatch):
    """Prevents JAX from caching an H100 executable, which it would fail to load without the device."""
    if request.node.get_closest_marker("h100"):
        monkeypatch.setattr("jax._src.compilation_cache.is_cache_used", lambda _: False)


@pytest.fixture(scope="session")
def molecules(tmp_path_factory):
    """Returns the path of a CSV file of 48 small molecules, with labels of every type computed from their SMILES."""
    end_groups = ["", "O", "N", "Cl", "(=O)O", "c1ccccc1", "C#N", "C1CC1"]
    rows = []
    for index, (length, end_group) in enumerate(itertools.product(range(1, 7), end_groups)):
        smiles = "C" * length + end_group
        rows.append(
            {
                "id": f"{index:03}",
                "smiles": smiles,
                "y": 1000 + length + 2 * smiles.count("O") + 0.5,
                "constant": 7.5,
                "has_oxygen": int("O" in smiles),
                "never": 0,
                "blank": "",
                "kind": "ring" if "1" in end_group else "polar" if end_group else "alkane",
                "split": ["train", "train", "train", "val", "test"][index % 5],
            }
        )
    path = tmp_path_factory.mktemp("data") / "molecules.csv"
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.fixture(scope="session")
def make_tiny_config(molecules):
    """`make_tiny_config(run_dir, *overrides)` returns the config of a very small run on `molecules`."""
    from shardgraph.train import read_config

    base = {
        "data": {"path": molecules, "targets": ["y"]},
        "model": {"layers": 2, "node_width": 16, "pair_width": 4, "heads": 2, "dropout": 0.1},
        "train": {"steps": 6, "batch_size": 8},
        "mesh": {"data": 1, "pair": 1},
        "log": {"every": 1},
    }
    return lambda run_dir, *overrides: read_config(base, [f"--run.dir={run_dir}", *overrides])


@pytest.fixture(scope="session")
def read_metric():
    """`read_metric(run_dir, key)` returns that key of metrics.jsonl as (step, value) pairs."""

    def read_values(run_dir, key="loss"):
        rows = map(json.loads, (Path(run_dir) / "metrics.jsonl").read_text().splitlines())
        return [(row["step"], row[key]) for row in rows if key in row]

    return read_values


@pytest.fixture(scope="session")
def read_directory_files():
    """`read_directory_files(directory)` returns the bytes of every file by path, to check that nothing changed."""
    return lambda directory: {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture(scope="session")
def public_data_directory():
    """Returns the directory of public datasets, and skips the test if it does not exist."""
    directory = Path(os.environ.get("SHARDGRAPH_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("set SHARDGRAPH_DATA to the directory of public datasets")
    return directory


@pytest.fixture
def config_file(make_tiny_config, tmp_path):
    """Returns the path of the tiny config as YAML, with the run directory tmp_path/run and no fixed mesh."""
    from shardgraph.train.config_loader import dump_config_yaml

    (tmp_path / "tiny.yaml").write_text(
        dump_config_yaml(make_tiny_config(tmp_path / "run", "--mesh.data=None", "--mesh.pair=None"))
    )
    return tmp_path / "tiny.yaml"
