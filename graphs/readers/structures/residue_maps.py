"""The contact map and the distance map of a protein, as lists of pairs whose length is linear in its residue count."""

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial import KDTree

from shardgraph.common.errors import RecordError
from shardgraph.graphs.containers.pair_index import PairIndex
from shardgraph.graphs.containers.segments import compute_offsets

CONTACT_MAP = "contact_map"
DISTANCE_MAP = "distance_map"
_CONTACT_DISTANCE = 8.0
"""In Å, as in CASP."""
_MAX_CONTACTS_PER_RESIDUE = 64
"""About five times the number in the core of a protein."""
_DISTANCES_PER_RESIDUE = 32

type _Positions = Float[np.ndarray, "residues 3"]


def list_contacts(positions: _Positions) -> Int[np.ndarray, "pairs 2"]:
    """Returns the sorted pairs (i, j) with i < j of the `positions` that are in contact.

    Raises:
        RecordError: The residues overlap, as they do if a file has zeros for unknown coordinates.
    """
    distances, neighbors = KDTree(positions).query(
        positions, _MAX_CONTACTS_PER_RESIDUE + 1, distance_upper_bound=_CONTACT_DISTANCE
    )
    if np.isfinite(distances[:, -1]).any():
        raise RecordError(
            f"a residue has {_MAX_CONTACTS_PER_RESIDUE} or more others within {_CONTACT_DISTANCE} Å. "
            "The coordinates must be in Å, without overlapping copies"
        )
    neighbors.sort(axis=1)
    is_listed = (neighbors > np.arange(len(positions))[:, None]) & (neighbors < len(positions))
    return np.column_stack([is_listed.nonzero()[0], neighbors[is_listed]])


def sample_distances(positions: _Positions) -> tuple[PairIndex, Float[np.ndarray, " pairs"]]:
    """Returns pairs (i, j) with i ≤ j and their distances: all of them, or a uniform sample in a large protein.

    The sample depends only on the number of `positions`, so it reveals nothing about the structure.
    """
    residue_count = len(positions)
    row_offsets = compute_offsets(np.arange(1, residue_count + 1))
    pair_count = int(row_offsets[-1])
    sample_size = min(pair_count, _DISTANCES_PER_RESIDUE * residue_count)
    keys = np.sort(np.random.default_rng(residue_count).choice(pair_count, sample_size, replace=False, shuffle=False))
    second = row_offsets.searchsorted(keys, "right") - 1
    first = keys - row_offsets[second]
    distances = np.linalg.norm(positions[first] - positions[second], axis=1)
    return PairIndex(np.array([sample_size]), np.stack([first, second])), distances
