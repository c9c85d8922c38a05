"""Fine-tuning maps every embedding table to the categories of the new data."""

import networkx as nx
import numpy as np
import pytest

from shardgraph.train import fit


def make_graphs(categories):
    graphs = []
    for index in range(8):
        graph = nx.path_graph(3 + index % 2, nx.DiGraph)
        nx.set_edge_attributes(graph, categories[index % len(categories)], "kind")
        graph.graph["y"] = index + 0.5
        graphs.append(graph)
    return {"train": graphs}


@pytest.mark.slow
def test_new_edge_category_starts_as_other_in_both_tables_of_a_directed_model(tmp_path):
    config = {"data.features": ["kind"], "model.layers": 1, "model.pair_width": 4, "mesh.data": 1, "mesh.pair": 1}
    config |= {"train.steps": 1, "train.batch_size": 8, "optim.average": 0}
    source = fit(config | {"run.dir": tmp_path / "source"}, make_graphs("ab")).module.embedding
    finetune = {"run.dir": tmp_path / "tuned", "finetune.run": tmp_path / "source", "finetune.freeze": "all"}
    tuned = fit(config | finetune, make_graphs("abc")).module.embedding
    for old, new in [(source.edges, tuned.edges), (source.incoming.edges, tuned.incoming.edges)]:
        assert len(new.table[...]) == len(old.table[...]) + 1
        assert set(map(tuple, np.asarray(new.table[...]))) == set(map(tuple, np.asarray(old.table[...])))
