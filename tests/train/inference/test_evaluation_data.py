"""Which items an evaluation selects, and how many of them it finds among the training items."""

from types import SimpleNamespace

import networkx as nx
import pytest

from shardgraph.graphs import DataConfig, InputError, load_dataset
from shardgraph.models import Signature
from shardgraph.scripts.evaluate import print_scores
from shardgraph.train.inference.evaluation_data import SplitLoader, resolve_arguments
from shardgraph.train.persistence.metadata import RunMetadata
from shardgraph.train.persistence.storage import open_storage
from shardgraph.train.persistence.training_hashes import write_training_hashes

MOLECULES = [("C" * size + "O", size + 0.5) for size in range(1, 21)]
TABLE = "smiles,y\n" + "".join(f"{smiles},{label}\n" for smiles, label in MOLECULES)


@pytest.fixture
def create_loader(tmp_path):
    """Returns a function that creates the loader of a run on `graphs`, or by default on tmp_path/train.csv."""

    def create_for_graphs(graphs=None, stores_hashes=True, **options):
        (tmp_path / "train.csv").write_text(TABLE)
        dataset = load_dataset(DataConfig(path=tmp_path / "train.csv", descriptors=False, **options), graphs)
        storage = open_storage(tmp_path)
        if stores_hashes:
            write_training_hashes(storage, dataset)
        metadata = RunMetadata(dataset.schema, Signature.of(dataset), {}, dataset.fingerprint)
        return SplitLoader(dataset.config, metadata, None, storage)

    return create_for_graphs


def summarize_split(split):
    return split.name, len(split.overlap_mask), split.overlap_mask.sum()


def test_split_that_new_data_lacks_is_rejected_and_training_graphs_are_counted(create_loader, tmp_path):
    loader = create_loader()
    path = tmp_path / "train.csv"
    assert summarize_split(loader.load_split("test", path)) == ("test", 2, 0)
    path.write_text(TABLE + "CCN,0.5\n")
    with pytest.raises(InputError, match=r"'test', but .*train.csv defines no splits.*--split=all"):
        loader.load_split("test", path)
    assert summarize_split(loader.load_split(None, path)) == ("all", 21, 16)


def test_split_column_of_new_data_takes_precedence_over_the_random_split_of_the_run(create_loader, tmp_path):
    rows = "".join(f"{smiles[::-1]},{label},test\n" for smiles, label in MOLECULES)
    (tmp_path / "new.csv").write_text(f"smiles,y,split\n{rows}CCN,0.5,train\n")
    assert summarize_split(create_loader().load_split("test", tmp_path / "new.csv")) == ("test", 20, 16)
    (tmp_path / "new.csv").write_text(TABLE.replace("\n", ",test\n").replace("y,test", "y,split"))
    assert summarize_split(create_loader().load_split("test", tmp_path / "new.csv")) == ("test", 20, 16)


def test_run_without_stored_hashes_needs_its_dataset(create_loader, tmp_path):
    assert create_loader(stores_hashes=False).load_split(None, MOLECULES[::-1]).overlap_mask.sum() == 16
    loader = create_loader(stores_hashes=False)
    (tmp_path / "train.csv").unlink()
    assert loader.load_split(None, MOLECULES[::-1]).overlap_mask is None


def test_data_may_be_the_only_argument_in_any_form_that_fit_takes(create_loader, tmp_path):
    loader = create_loader(MOLECULES)
    for data in (MOLECULES, iter(MOLECULES), tmp_path / "train.csv", str(tmp_path / "train.csv")):
        assert summarize_split(loader.load_split(*resolve_arguments(data, None))) == ("test", 2, 0)
    assert summarize_split(loader.load_split(*resolve_arguments({"test": MOLECULES}, None))) == ("test", 20, 16)
    with pytest.raises(InputError, match="split is a list"):
        resolve_arguments(MOLECULES, MOLECULES)


def test_training_nodes_are_recognized_in_a_reordered_graph_but_not_in_another(create_loader):
    graph, other_graph = (nx.gnm_random_graph(20, 60, seed) for seed in range(2))
    for labeled_graph in (graph, other_graph):
        nx.set_node_attributes(labeled_graph, {node: node + 0.5 for node in range(20)}, "y")
    reordered = nx.Graph()
    reordered.add_nodes_from(list(graph.nodes(data=True))[::-1])
    reordered.add_edges_from(graph.edges)
    loader = create_loader(graph)
    assert summarize_split(loader.load_split("test", graph)) == ("test", 2, 0)
    assert summarize_split(loader.load_split(None, reordered)) == ("all", 20, 16)
    assert summarize_split(loader.load_split(None, other_graph)) == ("all", 20, 0)


def test_scores_are_printed_with_the_overlap(capsys):
    model = SimpleNamespace(
        schema=SimpleNamespace(level="graph", task="regression"), task=SimpleNamespace(baseline_name="the mean")
    )
    result = {"split": "all", "count": 41, "skipped": 0, "step": 1, "metrics": {}, "baseline": {}}
    for overlap_count, expected in [(32, "32 of the evaluated graphs are training graphs"), (None, "unknown")]:
        print_scores(model, result | {"training_overlap": overlap_count, "overlap_level": "graph"})
        assert expected in capsys.readouterr().out
