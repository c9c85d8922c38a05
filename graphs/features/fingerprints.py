"""Count fingerprints of molecules, from their encoded graphs. Runs store them, so the bits must not change.

The k-th occurrence of a substructure sets a separate bit, so the Tanimoto similarity of two fingerprints compares
counts.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from scipy import sparse

from shardgraph.graphs.containers.graph_set import GraphSet
from shardgraph.graphs.containers.pair_index import PairIndex
from shardgraph.graphs.containers.segments import compute_local_indices
from shardgraph.graphs.features.hashing import Hashes, mix_bits
from shardgraph.graphs.features.transform import FeatureTransform

BIT_COUNT = 2**13
_MAX_PAIR_HOPS = 16

type _Edges = Int[np.ndarray, "2 edges"]


class _Environments(NamedTuple):
    """The neighborhoods of each atom up to `radius` bonds, as in a Morgan fingerprint. None selects all features."""

    atom_features: Collection[str] | None
    bond_features: Collection[str] | None
    radius: int


# Coarser neighborhoods relate molecules that differ in a substituent or in a heteroatom.
_ENVIRONMENTS = (
    _Environments(None, None, radius=2),
    _Environments(("element", "aromatic"), ("bond",), radius=3),
    _Environments(("ring",), (), radius=4),
)
FINGERPRINT_WEIGHTS = np.array([2, 2, 1, 2]) / 7
"""The weight in the similarity of each of `_ENVIRONMENTS`, and then of the atom pairs."""


@dataclass(frozen=True)
class Fingerprints:
    """One type of fingerprint of several molecules, as a list of the occurrences of substructures."""

    graph_count: int
    graph_indices: Int[np.ndarray, " occurrences"]
    identifiers: Hashes
    """Equal for equal substructures."""
    atom_indices: Int[np.ndarray, "2 occurrences"]
    """Both atoms of a pair, or twice the center of a neighborhood, among the atoms of all the molecules."""

    def compute_bits(self) -> tuple[Int[np.ndarray, " occurrences"], Int[np.ndarray, " occurrences"]]:
        """Returns the bit of each occurrence, and an index that is equal for a substructure within a molecule."""
        keys = mix_bits(self.identifiers) + self.graph_indices.astype(np.uint64)
        order = np.argsort(keys)
        counts = np.unique(keys, return_counts=True)[1]
        ranks, group_indices = np.empty((2, len(keys)), np.int64)
        ranks[order] = compute_local_indices(counts)
        group_indices[order] = np.arange(len(counts)).repeat(counts)
        bits = mix_bits(self.identifiers + ranks.astype(np.uint64)) % np.uint64(BIT_COUNT)
        return bits.astype(np.int64), group_indices

    def make_matrix(self) -> sparse.csr_array:
        """Returns the fingerprints as zeros and ones, of the shape [molecules, BIT_COUNT]."""
        bits, _ = self.compute_bits()
        matrix = sparse.csr_array((np.ones(len(bits), bool), (self.graph_indices, bits)), (self.graph_count, BIT_COUNT))
        return matrix.astype(np.uint16)

    def distribute_to_atoms(self, bit_values: np.ndarray, atom_count: int) -> np.ndarray:
        """Shares the value of each set bit equally among the atoms that set it.

        Args:
            bit_values: Of the shape [molecules, BIT_COUNT].
            atom_count: The number of atoms of all the molecules.
        """
        bits, group_indices = self.compute_bits()
        _, bit_indices, collisions = np.unique(
            self.graph_indices * BIT_COUNT + bits, return_inverse=True, return_counts=True
        )
        values = bit_values[self.graph_indices, bits] / collisions[bit_indices]
        # The ranks of equal substructures are arbitrary, so they share their values.
        values = (np.bincount(group_indices, values) / np.bincount(group_indices))[group_indices]
        return np.bincount(self.atom_indices.ravel(), np.tile(values / 2, 2), atom_count)


def iterate_fingerprints(graphs: GraphSet, nodes: FeatureTransform, edges: FeatureTransform) -> Iterator[Fingerprints]:
    """Yields a `Fingerprints` for each of `FINGERPRINT_WEIGHTS`.

    Args:
        graphs: At least one molecule.
        nodes: The transform that encoded the atom features.
        edges: The transform that encoded the bond features.
    """
    arrays = graphs.packed.take(graphs.ids)
    edge_pairs = PairIndex(graphs.n_edge, np.stack([arrays["senders"], arrays["receivers"]]))
    senders, receivers = edge_index = edge_pairs.compute_global_indices(graphs.n_node)
    graph_indices = np.arange(len(graphs)).repeat(graphs.n_node)

    def make_fingerprints(identifiers: Hashes, atom_indices: np.ndarray) -> Fingerprints:
        return Fingerprints(len(graphs), graph_indices[atom_indices[0]], identifiers, atom_indices)

    for atom_features, bond_features, radius in _ENVIRONMENTS:
        colors = [_hash_categories(arrays["node_categories"], nodes, atom_features)]
        bond_colors = _hash_categories(arrays["edge_categories"], edges, bond_features)
        for _ in range(radius):
            sums = mix_bits(colors[-1], salt=1)
            np.add.at(sums, senders, mix_bits(colors[-1][receivers] + bond_colors))
            colors.append(mix_bits(sums))
        yield make_fingerprints(np.concatenate(colors), np.tile(np.arange(len(graph_indices)), (2, radius + 1)))

    atom_colors = _hash_categories(arrays["node_categories"], nodes, None)
    pairs, hops = _list_atom_pairs(edge_index, len(graph_indices))
    yield make_fingerprints(mix_bits(atom_colors[pairs].sum(axis=0) + mix_bits(hops.astype(np.uint64))), pairs)


def _hash_categories(categories: np.ndarray, transform: FeatureTransform, names: Collection[str] | None) -> Hashes:
    """Returns a hash of each row of the columns `names` of `categories`, which index one table."""
    columns = [index for index, name in enumerate(transform.categories) if names is None or name in names]
    return mix_bits(mix_bits(categories[:, columns].astype(np.uint64)).sum(axis=1))


def _list_atom_pairs(edge_index: _Edges, atom_count: int) -> tuple[_Edges, Int[np.ndarray, " pairs"]]:
    """Returns the unordered pairs of atoms that are 0 to `_MAX_PAIR_HOPS` bonds apart, and their distances."""
    adjacency = sparse.csr_array((np.ones(edge_index.shape[1], bool), tuple(edge_index)), (atom_count, atom_count))
    frontier = sparse.eye_array(atom_count, dtype=bool, format="csr")
    previous_frontier = frontier
    pairs = []
    for _ in range(_MAX_PAIR_HOPS + 1):
        pairs.append(np.stack(sparse.triu(frontier).nonzero()))
        frontier, previous_frontier = (frontier @ adjacency) > (frontier + previous_frontier), frontier
    return np.hstack(pairs), np.arange(len(pairs)).repeat([indices.shape[1] for indices in pairs])
