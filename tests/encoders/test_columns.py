"""Text and audio as features of a run, and the `embed` command."""

import csv
import json
import shutil

import networkx as nx
import numpy as np
import pytest
import soundfile
from commands import run_cli, start_processes, wait_for_exit

from shardgraph.encoders import Embedder, Encoder, load_encoder
from shardgraph.graphs import DataConfig, InputError, load_dataset
from shardgraph.scripts.main import main
from shardgraph.train import fit, load, read_config

pytestmark = pytest.mark.encoders

TEXTS = ["w1 w2", 'w3, "w4"; w5\nw6', "", "# w7", "w1 w2", "text", "w8 " * 40]


def write_table(path, rows, **dialect):
    with path.open("w", newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


@pytest.fixture
def encoded_items(monkeypatch, tmp_path):
    """Starts with an empty cache, and returns the list of all the items that encoders receive."""
    monkeypatch.setenv("SHARDGRAPH_CACHE", str(tmp_path / "cache"))
    recorded_items = []
    original_embed = Encoder.embed

    def record_and_embed(self, items, **options):
        recorded_items.extend(items)
        return original_embed(self, items, **options)

    monkeypatch.setattr(Encoder, "embed", record_and_embed)
    return recorded_items


def make_text_graphs(count, seed=0):
    rng = np.random.default_rng(seed)
    graphs = [nx.path_graph(3) for _ in range(count)]
    for graph in graphs:
        nx.set_node_attributes(graph, {node: f"w{rng.integers(9)} w{seed}" for node in graph}, "text")
        graph.graph["y"] = rng.normal()
    return graphs


def test_run_encodes_each_text_once_and_rejects_other_encoder(
    bert_directory, save_random_model, tmp_path, encoded_items
):
    directory = shutil.copytree(bert_directory, tmp_path / "model")
    graphs = make_text_graphs(20)

    def make_config(name, *overrides):
        base = {"model": {"layers": 1}, "train": {"steps": 2}, "mesh": {"data": 1, "pair": 1}}
        return read_config(base, [f"--run.dir={tmp_path / name}", *overrides])

    overrides = "--data.text=[text]", f"--data.text_model={directory}", "--data.pool=last"
    expected = fit(make_config("run", *overrides), graphs).predict(graphs)
    assert len(encoded_items) == len(set(encoded_items)) == 9
    fit(make_config("run", *overrides), graphs)
    load(tmp_path / "run").predict(make_text_graphs(1, seed=1) + graphs)
    assert len(encoded_items) == len(set(encoded_items)) > 9

    fine_tuned = fit(make_config("tuned", f"--finetune.run={tmp_path / 'run'}"), make_text_graphs(12, seed=2))
    assert fine_tuned.schema.pretrained == load(tmp_path / "run").schema.pretrained

    moved_directory = directory.rename(tmp_path / "moved")
    actual = load(tmp_path / "run", overrides=[f"--data.text_model={moved_directory}"]).predict(graphs)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    shutil.copytree(save_random_model("bert", seed=1), directory)
    with pytest.raises(InputError, match="not the encoder that the run was trained with"):
        load(tmp_path / "run").predict(graphs)
    with pytest.raises(InputError, match=r"data\.text_model was"):
        fit(make_config("run", *overrides), graphs)


def test_audio_paths_resolve_locally_and_in_gcs_and_are_cached_by_content(tmp_path, encoded_items, fake_gcs_server):
    from shardgraph.common.gcs import upload_file

    (tmp_path / "set/clips").mkdir(parents=True)

    def write_clip(index, pitch):
        soundfile.write(tmp_path / f"set/clips/{index}.wav", 0.3 * np.sin(pitch * np.arange(4000)), 8000)

    for index in range(2):
        write_clip(index, 0.1 + index)
    cells = ["clips/0.wav", "clips\\1.wav", "", "./clips/0.wav"]
    table = write_table(
        tmp_path / "set/nodes.csv", [("id", "clip", "y"), *((n, x, n + 0.5) for n, x in enumerate(cells))]
    )
    write_table(tmp_path / "set/edges.csv", [("source", "target"), (0, 1)])
    embedder = Embedder()

    def read_dataset(path=tmp_path / "set"):
        return load_dataset(DataConfig(path=path, audio=["clip"]), embed=embedder)

    first = read_dataset()
    features = first.all_graphs.graphs.nodes["numbers"]
    assert features.shape == (4, 384) and (features[0] == features[3]).all() and not features[2].any()
    for path in (tmp_path / "set").rglob("*.*"):
        upload_file(path, f"gs://bucket/{path.relative_to(tmp_path)}")
    assert (read_dataset("gs://bucket/set").fingerprint, len(encoded_items)) == (first.fingerprint, 2)
    write_clip(1, 0.5)
    assert read_dataset().fingerprint != first.fingerprint and len(encoded_items) == 3
    table.write_text(table.read_text().replace("1.wav", "9.wav"))
    with pytest.raises(InputError, match=r"line 3 of nodes\.csv: .* names no file"):
        read_dataset()
    with pytest.raises(InputError, match=r"encodes audio, so it cannot be data\.text_model"):
        load_dataset(DataConfig(path=tmp_path / "set", text=["clip"], text_model="openai/whisper-tiny"), embed=embedder)


def test_embed_writes_one_row_per_cell_for_every_format(bert_directory, two_device_mesh, tmp_path, capsys):
    encoder = load_encoder(bert_directory, mesh=two_device_mesh)
    output = tmp_path / "out.npy"
    write_table(tmp_path / "one.csv", [("text",), *zip(TEXTS)])
    write_table(tmp_path / "two.tsv", [("Text", "id"), *zip(TEXTS, "abcdefg", strict=True)], delimiter="\t")
    (tmp_path / "plain.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    graphs = ({"edge_index": [], "num_nodes": len(texts), "text": texts} for texts in (TEXTS[:2], TEXTS[2:]))
    (tmp_path / "graphs.jsonl").write_text("\n".join(map(json.dumps, graphs)))
    (tmp_path / "net").mkdir()
    write_table(tmp_path / "net/nodes.csv", [("id", "text"), *enumerate(TEXTS)])
    write_table(tmp_path / "net/edges.csv", [("source", "target"), (0, 1)])

    def run_embed(name, *options):
        return main(
            ["embed", str(bert_directory), str(tmp_path / name), "--column=text", f"--output={output}", *options]
        )

    expected = encoder.embed(TEXTS)
    for name in ("one.csv", "two.tsv", "plain.jsonl", "graphs.jsonl", "net"):
        assert run_embed(name) == 0
        np.testing.assert_allclose(np.load(output), expected, atol=1e-5, err_msg=name)
    assert run_embed("one.csv", "--pool=none", "--layer=all", f"--output={tmp_path / 'out.npz'}") == 0
    with np.load(tmp_path / "out.npz") as arrays:
        tokens = np.split(arrays["embeddings"], arrays["lengths"].cumsum()[:-1])
    np.testing.assert_allclose([states[:, -1].mean(0) for states in tokens], expected, atol=1e-5)

    previous_bytes = output.read_bytes()
    (tmp_path / "broken.jsonl").write_text('{"text": "w1"}\n{"text": ')
    for arguments, message in [
        (("one.csv", "--long-text=error"), "line 9 of one.csv"),
        (("one.csv", "--column=txet"), "no column 'txet'"),
        (("plain.jsonl", "--column=txet"), "no column 'txet'"),
        (("broken.jsonl",), "line 2 of broken.jsonl: not valid JSON"),
        (("one.csv", f"--output={tmp_path / 'one.csv'}"), "must end in .npy"),
    ]:
        assert run_embed(*arguments) == 2
        assert message in capsys.readouterr().err
    assert output.read_bytes() == previous_bytes


def test_embed_and_train_encode_on_two_processes(bert_directory, two_device_mesh, tmp_path):
    texts = [f"w{index} w{index % 7} " * (1 + index % 5) for index in range(50)]
    write_table(tmp_path / "nodes.csv", [("id", "text", "y"), *((n, x, n / 7) for n, x in enumerate(texts))])
    write_table(tmp_path / "edges.csv", [("source", "target"), (0, 1)])
    arguments = "embed", bert_directory, "nodes.csv", "--column=text", "--output=out.npy", "--pool=first"
    for process in start_processes(arguments, arguments, cwd=tmp_path):
        wait_for_exit(process)
    expected = load_encoder(bert_directory, mesh=two_device_mesh).embed(texts, pool="first")
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-5)
    overrides = (
        "--data.path=.",
        "--data.text=[text]",
        f"--data.text_model={bert_directory}",
        "--model.layers=1",
        "--train.steps=2",
    )
    run_cli("launch", "local", "--processes=2", *overrides, "--run.dir=run", cwd=tmp_path)
    assert (tmp_path / "run/checkpoints/2").is_dir()
