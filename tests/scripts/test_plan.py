import json
import re

import pytest

from shardgraph.scripts.main import main

GIB = 2**30


@pytest.fixture
def run_plan(capsys):
    """Returns a function that runs `plan --json` with its arguments, and parses the output."""

    def run_and_parse(*arguments):
        assert main(["plan", *arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run_and_parse


@pytest.mark.parametrize("target", ["v4-512", "v5e-256", "v6e-256", "v5p-512", "tpu7x-256", "h100-256"])
def test_pod_preset_fits_256_devices(run_plan, target):
    summary = run_plan("pod", f"--target={target}", "--mesh.pair=256")
    assert (summary["fits"], summary["schedule"], summary["nodes"]) == (True, "hybrid", 32768)
    assert GIB < summary["peak_bytes_per_device"] <= summary["memory_bytes_per_device"]
    assert summary["step_seconds"] >= max(summary["seconds"].values()) == summary["seconds"][summary["bound"]]


def test_small_graphs_use_data_axis_and_large_graphs_use_pair_axis(run_plan):
    assert run_plan("--target=v5e-16", "--nodes=40", "--train.batch_size=512")["mesh"] == {"data": 16, "pair": 1}
    assert run_plan("--target=v5e-16", "--nodes=8000")["mesh"] == {"data": 1, "pair": 16}
    # Each of these graphs needs the memory of all 16 devices.
    assert run_plan("--target=v5e-16", "--nodes=14000", "--train.batch_size=16")["mesh"] == {"data": 1, "pair": 16}


def test_larger_graphs_select_more_rematerialization(run_plan):
    def choose_remat(*overrides):
        arguments = ["pod", "--target=h100-8", "--model.remat=auto", *overrides]
        return [run_plan(*arguments, f"--nodes={node_count}")["remat"] for node_count in (1024, 4096, 12288)]

    assert choose_remat("--model.chains=xla") == ["none", "pairs", "blocks"]
    assert choose_remat() == ["pairs", "pairs", "blocks"]


def test_tpu_memory_includes_tile_padding(run_plan):
    peak_bytes = {
        (target, node_count): run_plan(f"--target={target}", f"--nodes={node_count}", "--model.remat=none")[
            "peak_bytes_per_device"
        ]
        for target in ("v5e-1", "h100-1")
        for node_count in (128, 129)
    }
    assert peak_bytes["v5e-1", 129] > 1.8 * peak_bytes["v5e-1", 128]
    assert peak_bytes["h100-1", 129] < 1.1 * peak_bytes["h100-1", 128]


def test_remedy_names_smallest_target_that_fits(run_plan):
    summary = run_plan("pod", "--target=h100-8")
    assert not summary["fits"]
    device_count = int(re.search(r"h100-(\d+)", summary["remedy"])[1])
    assert [run_plan("pod", f"--target=h100-{count}")["fits"] for count in (device_count - 8, device_count)] == [
        False,
        True,
    ]
    assert "--mesh.pair=256" in run_plan("pod", "--target=v5e-256", "--mesh.pair=16")["remedy"]


def test_plan_prints_text_summary(capsys):
    assert main(["plan", "quickstart", "--target=v6e-4"]) == 0
    assert "Estimate: fits v6e-4" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--target=v5e-8"], "--nodes=N"),
        (["--target=v5e-8", "--nodes=0"], "from 1 to"),
        (["pod", "--target=v5e-256", "--mesh.pair=256", "--mesh.schedule=all_to_all"], "64 channels and 256"),
        (["pod", "--target=v5e-256", "--compile"], "Only h100 and cpu"),
    ],
)
def test_plan_reports_invalid_arguments(capsys, arguments, expected_message):
    assert main(["plan", *arguments]) == 2
    assert expected_message in capsys.readouterr().err


def test_train_rejects_graph_that_exceeds_memory(capsys, tmp_path):
    assert main(["train", "pod", f"--run.dir={tmp_path / 'run'}", "--mesh.memory_gib=16"]) == 2
    assert re.search(r"32,768 nodes.*smallest mesh that would do is cpu-\d+", capsys.readouterr().err)
    assert not (tmp_path / "run").exists()
