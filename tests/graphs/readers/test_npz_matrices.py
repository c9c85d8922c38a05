"""Arrays of an NPZ file that have a row for every pair of nodes."""

import numpy as np
import pytest

from shardgraph.graphs import DataConfig, load_dataset


@pytest.mark.parametrize("n_node", [[12], [3, 4, 5] * 4])
def test_pair_array_with_channels_is_a_pair_feature(tmp_path, n_node):
    rng = np.random.RandomState(0)
    rows = rng.normal(size=(np.square(n_node).sum(), 2))
    is_single_graph = len(n_node) == 1
    np.savez(
        tmp_path / "graphs.npz",
        n_node=n_node,
        n_edge=[1] * len(n_node),
        edge_index=[[0] * len(n_node), [1] * len(n_node)],
        y=rng.normal(size=12),
        w=rows.reshape(12, 12, 2) if is_single_graph else rows,
    )
    dataset = load_dataset(DataConfig(path=tmp_path / "graphs.npz", targets=["y"], features=["w"]))
    center, scale = np.array(list(dataset.schema.pair_inputs.numbers.values())).T
    np.testing.assert_allclose(dataset.all_graphs.packed.arrays["pair_numbers"] * scale + center, rows, atol=1e-5)
