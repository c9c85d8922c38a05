"""Copies of a graph, reverse edges and `data.group_column`, in random, scaffold and given splits."""

import itertools

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardgraph.graphs import DataConfig, InputError, load_dataset
from shardgraph.graphs.containers.raw_graphs import RawGraphs
from shardgraph.graphs.encoder_config import ColumnEmbeddings
from shardgraph.graphs.labels.graph_hashing import hash_graphs

REPLICATES = "smiles,y\n" + "".join(
    f"{smiles},{size}.{copy + 1}\n"
    for size in range(1, 21)
    for copy, smiles in enumerate(["C" * size + "O", "O" + "C" * size, "[OH]" + "C" * size])
)


def compute_hashes(graphs, directed=False, rng=None):
    """Hashes NetworkX graphs with the node attribute "color". With `rng`, the nodes and edges are shuffled first."""
    edge_arrays, colors = [], []
    for graph in map(nx.convert_node_labels_to_integers, graphs):
        indices = rng.permutation(len(graph)) if rng else np.arange(len(graph))
        edges = indices[np.array(graph.edges, int).reshape(-1, 2)]
        edge_arrays.append(rng.permutation(edges) if rng else edges)
        colors.append(np.array([color for _, color in graph.nodes(data="color", default=0)])[np.argsort(indices)])
    n_node, n_edge = np.array(list(map(len, colors))), np.array(list(map(len, edge_arrays)))
    raw_graphs = RawGraphs(n_node, n_edge, np.concatenate(edge_arrays).T, {"color": np.concatenate(colors)})
    return hash_graphs(raw_graphs, directed).tolist()


def get_assignment(dataset):
    return dataset.item_hashes.split.assignment.tolist()


def count_divided_groups(groups, dataset):
    return len(set(zip(groups, get_assignment(dataset), strict=True))) - len(set(groups))


def make_path_record(node_count, **fields):
    return {"edge_index": [list(range(node_count - 1)), list(range(1, node_count))], "num_nodes": node_count, **fields}


def test_hash_separates_all_small_graphs_and_ignores_numbering_and_batch():
    graphs = nx.graph_atlas_g()[1:]
    hashes = compute_hashes(graphs)
    assert len(set(hashes)) == len(graphs)
    assert compute_hashes(graphs[::-3], rng=np.random.default_rng(0)) == hashes[::-3]


def test_hash_separates_graphs_that_color_refinement_does_not():
    rook_graph = nx.cartesian_product(nx.complete_graph(4), nx.complete_graph(4))
    shrikhande_graph = nx.Graph(
        ((row, column), ((row + down) % 4, (column + right) % 4))
        for row, column in itertools.product(range(4), repeat=2)
        for down, right in [(0, 1), (1, 0), (1, 1)]
    )
    graphs = [rook_graph, shrikhande_graph, nx.cycle_graph(40), nx.disjoint_union(*[nx.cycle_graph(20)] * 2)]
    graphs += [nx.circulant_graph(41, [1, skip]) for skip in (2, 3, 4, 5, 6, 9, 11, 12, 13, 16)]
    graphs += [nx.random_regular_graph(3, 80, seed) for seed in range(5)]
    hashes = compute_hashes(graphs)
    assert len(set(hashes)) == len(graphs)
    assert compute_hashes(graphs, rng=np.random.default_rng(0)) == hashes


def test_hash_agrees_with_networkx_on_colored_directed_graphs():
    rng = np.random.default_rng(0)
    graphs = [nx.gnm_random_graph(4, 3, seed, directed=True) for seed in range(60)]
    for graph in graphs:
        graph.nodes[0]["color"] = 1
    hashes = compute_hashes(graphs, directed=True, rng=rng)
    for first, second in itertools.combinations(range(len(graphs)), 2):
        expected = nx.is_isomorphic(graphs[first], graphs[second], node_match=dict.__eq__)
        assert (hashes[first] == hashes[second]) == expected


def test_spellings_of_a_molecule_are_in_one_split_except_in_version_1(load_text):
    groups = np.arange(60) // 3
    dataset = load_text(REPLICATES, descriptors=True)
    assert count_divided_groups(groups, dataset) == 0
    assert dataset.summary["split"] == {"train": 48, "val": 6, "test": 6}
    previous = load_text(REPLICATES, version=1)
    expected = np.empty(60, int)
    expected[np.random.default_rng(0).permutation(60)] = np.repeat([0, 1, 2], [48, 6, 6])
    assert get_assignment(previous) == expected.tolist()
    assert previous.summary["split_overlap"]["test"] > 0


def test_split_without_copies_equals_that_of_version_1(load_text):
    table = "smiles,y\n" + "".join(f"{'C' * size},{size}.5\n" for size in range(1, 31))
    for options in ({}, {"folds": 3, "fold": 1}):
        assert get_assignment(load_text(table, **options)) == get_assignment(load_text(table, version=1, **options))


def test_given_split_is_kept_and_its_overlap_is_counted(load_text):
    dataset = load_text("smiles,y,split\nCCO,0.5,train\nCCN,1.5,train\nOCC,2.5,test\nCCC,3.5,test\nCC,4.5,val\n")
    assert get_assignment(dataset) == [0, 0, 2, 2, 1]
    assert dataset.summary["split_overlap"] == {"val": 0, "test": 1}
    assert any(note.startswith("overlap: 1 of 2 test graphs are copies") for note in dataset.notes)


@pytest.mark.parametrize("field", ["node_feat", "edge_attr", "pos", "heat", "caption"])
def test_graphs_with_one_structure_are_copies_only_if_their_inputs_are_equal(write_file, field):
    rng = np.random.default_rng(0)
    shape = {"node_feat": (4, 2), "edge_attr": (3, 1), "pos": (4, 3)}.get(field, ())
    values = [rng.normal(size=shape) for _ in range(10)]
    if field == "pos":
        values += [positions @ np.linalg.qr(rng.normal(size=(3, 3)))[0] + 5 for positions in values]
    else:
        values *= 2
    cells = [f"text {value}" if field == "caption" else value.tolist() for value in values]
    path = write_file("my.jsonl", [make_path_record(4, y=rng.random(), **{field: cell}) for cell in cells])

    def embed_with_noise(config, texts, _):
        return ColumnEmbeddings(rng.normal(size=(len(texts), 2)), config, "")

    options = {"heat": {"features": ["heat"]}, "caption": {"text": ["caption"]}}.get(field, {})
    dataset = load_dataset(DataConfig(path=path, **options), embed=embed_with_noise)
    assert count_divided_groups([*range(10)] * 2, dataset) == 0
    assert dataset.summary["split"] == {"train": 16, "val": 2, "test": 2}


@pytest.mark.parametrize("group_sizes", [[90, 1, 1], [90, *[1] * 10], [20] * 5, [40, 30, 30]])
def test_large_groups_leave_no_split_empty(load_text, group_sizes):
    groups = np.arange(len(group_sizes)).repeat(group_sizes).tolist()
    for options in ({}, {"folds": 3, "fold": 0}, {"folds": 3, "fold": 2}):
        dataset = load_text([make_path_record(group + 2, y=group + 0.5) for group in groups], **options)
        assert count_divided_groups(groups, dataset) == 0
        assert list(dataset.splits) == ["train", "val", "test"]


def test_too_few_groups_are_reported(load_text):
    dataset = load_text([make_path_record(3, y=index + 0.5) for index in range(20)])
    assert dataset.summary["split_overlap"] == {"val": 2, "test": 2}
    assert any("too few to hold any out" in note for note in dataset.notes)
    records = [make_path_record(index + 2, y=index + 0.5, site=index % 2) for index in range(20)]
    with pytest.raises(InputError, match=r"needs 3 groups, but .* 2 group\(s\) of data.group_column='site'"):
        load_text(records, group_column="site")
    with pytest.raises(InputError, match=r"data.folds is 5, but the data has only 4 distinct"):
        load_text(records[:4] * 3, folds=5)
    with pytest.raises(InputError, match=r"no column 'sight' for the group .* 'site'"):
        load_text(records, group_column="sight")


def test_group_column_is_no_target_and_new_data_may_lack_it(load_text):
    rows = "".join(f"{'C' * size},{size}.5,{size // 4 if size < 33 else ''}\n" for size in range(1, 41))
    dataset = load_text(f"smiles,value,series\n{rows}", group_column="series")
    assert dataset.schema.targets == ("value",)
    assert count_divided_groups([size // 4 if size < 33 else size for size in range(1, 41)], dataset) == 0
    assert len(load_text("smiles,value\nCCO,0.5\n", dataset.schema, group_column="series").all_graphs) == 1


def test_graphs_that_share_a_node_group_are_in_one_split(load_text):
    records = [
        make_path_record(index + 2, y=index + 0.5, speaker=[f"shared {index // 2}"] + [f"{index}"] * (index + 1))
        for index in range(20)
    ]
    assert count_divided_groups(np.arange(20) // 2, load_text(records, group_column="speaker")) == 0


@settings(max_examples=15)
@given(
    seed=st.integers(0, 999),
    method=st.sampled_from(["random", "scaffold"]),
    fold_count=st.sampled_from([None, 3]),
    group_column=st.sampled_from([None, "batch"]),
)
def test_no_split_or_fold_of_molecules_shares_a_group(tmp_path_factory, seed, method, fold_count, group_column):
    rng = np.random.default_rng(seed)
    ring_sizes = rng.permutation(np.r_[3:19, rng.integers(3, 19, 24)])
    end_groups = rng.choice(["N", "O"], 40)
    batches = [f"batch {ring_size // 2 if rng.random() < 0.3 else -row}" for row, ring_size in enumerate(ring_sizes)]
    rows = [
        f"{rng.choice([f'{end}C1{"C" * (size - 1)}1', f'C1{"C" * (size - 2)}C1{end}'])},{rng.random()},{batch}\n"
        for size, end, batch in zip(ring_sizes, end_groups, batches, strict=True)
    ]
    path = tmp_path_factory.mktemp("groups") / "my.csv"
    path.write_text("smiles,y,batch\n" + "".join(rows))
    test_counts = np.zeros(40, int)
    for fold in range(fold_count) if fold_count else [None]:
        options = {"split": method, "folds": fold_count, "fold": fold, "group_column": group_column}
        dataset = load_dataset(DataConfig(path=path, split_seed=seed, descriptors=False, **options))
        assert list(dataset.splits) == ["train", "val", "test"]
        assert count_divided_groups(list(zip(ring_sizes, end_groups, strict=True)), dataset) == 0
        assert method == "random" or count_divided_groups(ring_sizes, dataset) == 0
        assert not group_column or count_divided_groups(batches, dataset) == 0
        test_counts[dataset.splits["test"].ids] += 1
    assert not fold_count or (test_counts == 1).all()


@given(seed=st.integers(0, 999), fold=st.sampled_from([None, 0, 1, 2]), level=st.sampled_from(["node", "pair"]))
def test_no_split_or_fold_of_a_single_graph_shares_a_group(seed, fold, level):
    rng = np.random.default_rng(seed)
    graph = nx.gnm_random_graph(30, 40, seed).to_directed()
    items = graph.nodes if level == "node" else graph.edges
    for index, item in enumerate(items):
        items[item].update(y=rng.random(), site=int(rng.integers(4) if rng.random() < 0.15 else index + 4))
    options = {"folds": None if fold is None else 3, "fold": fold, "group_column": "site", "directed": False}
    dataset = load_dataset(DataConfig(split_seed=seed, **options), graph)
    assert list(dataset.splits) == ["train", "val", "test"]
    assert count_divided_groups([items[item]["site"] for item in items], dataset) == 0
    assert level == "node" or count_divided_groups(list(map(frozenset, items)), dataset) == 0


def test_reverse_edges_with_other_labels_stay_together_unless_the_split_is_given(load_text):
    edges = list(nx.gnm_random_graph(20, 50, seed=0).to_directed().edges)
    record = {"edge_index": np.transpose(edges).tolist(), "y": [index + 0.5 for index in range(100)]}
    groups = list(map(frozenset, edges))
    dataset = load_text([record])
    assert not dataset.schema.symmetric
    assert count_divided_groups(groups, dataset) == 0
    assert count_divided_groups(groups, load_text([record], version=1)) > 0
    splits = ["train" if first < second else "test" for first, second in edges]
    given_split = load_text([record | {"split": splits}], val_fraction=0)
    assert given_split.summary["split_overlap"] == {"val": 0, "test": 50}
