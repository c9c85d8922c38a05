"""The options and the output of the featurizer, which are passed between processes and stored in the cache."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from shardgraph.graphs.containers.raw_graphs import RawGraphs
from shardgraph.graphs.containers.version import DATA_VERSION

# These feature names are stored in `run.json`.
ATOM_FEATURES = ("element", "degree", "charge", "hydrogens", "hybridisation", "aromatic", "ring", "chirality")
BOND_FEATURES = ("bond", "conjugated", "ring", "stereo")
BOND_INDEPENDENT_FEATURES = ("element", "charge")
"""RDKit computes every other feature from the bonds. Even a bond's type, if aromatic, tells that its ring closes."""
ATOM_DESCRIPTORS = ("rdkit partial charge", "rdkit atom logP", "rdkit atom refractivity", "rdkit atom polar area")
MOLECULE_DESCRIPTORS = (
    "rdkit logP",
    "rdkit sp3 fraction",
    "rdkit weight",
    "rdkit refractivity",
    "rdkit polar area",
    "rdkit donors",
    "rdkit acceptors",
    "rdkit rotatable bonds",
    "rdkit rings",
    "rdkit aromatic rings",
)
DESCRIPTORS = ATOM_DESCRIPTORS + MOLECULE_DESCRIPTORS

_ARRAYS_FILE = "arrays.npz"
_TEXTS_FILE = "texts.json"


class FeaturizerOptions(NamedTuple):
    """The input format of the featurizer, and its optional outputs."""

    is_mol_block: bool = False
    """Whether the inputs are mol blocks instead of SMILES."""
    scaffolds: bool = False
    """Whether to compute Bemis-Murcko scaffolds."""
    descriptors: bool = False
    """Whether to compute `DESCRIPTORS`."""
    version: int = DATA_VERSION
    """The value of `data.version`. Version 1 makes nodes of hydrogen isotopes, and ignores stereo groups."""
    keeps_hydrogens: bool = False
    """Whether the hydrogen atoms of a mol block with 3D coordinates are nodes."""


@dataclass(frozen=True)
class MoleculeArrays:
    """A chunk of featurized molecules. The arrays cover only the valid ones."""

    sizes: Int[np.ndarray, "molecules 2"]
    """The atom count and the bond count of each molecule."""
    atoms: Int[np.ndarray, "atoms features"]
    """The `ATOM_FEATURES` of each atom."""
    bonds: Int[np.ndarray, "bonds indices_and_features"]
    """The two atom indices of each bond, followed by its `BOND_FEATURES`."""
    positions: Float[np.ndarray, "atoms 3"]
    """Atom coordinates. The array is empty for SMILES, and NaN for a 2D depiction."""
    descriptors: Float[np.ndarray, "atoms descriptors"]
    """The `DESCRIPTORS` of each atom. It has no columns unless they were requested."""
    texts: dict[str, list[str]]
    """The "errors" and the "smiles" of every input ("" for none), and the "scaffolds" of the valid molecules."""

    @classmethod
    def load(cls, directory: Path) -> "MoleculeArrays":
        """Reads what `save` wrote to `directory`."""
        with np.load(directory / _ARRAYS_FILE) as arrays:
            return cls(**arrays, texts=json.loads((directory / _TEXTS_FILE).read_bytes()))

    def save(self, directory: Path) -> None:
        """Writes the molecules to `directory`."""
        np.savez(directory / _ARRAYS_FILE, **{name: array for name, array in vars(self).items() if name != "texts"})
        (directory / _TEXTS_FILE).write_text(json.dumps(self.texts))

    def to_graphs(self) -> RawGraphs:
        """Returns the molecules as graphs, in which each bond is an edge followed by its reverse."""
        edges = self.bonds.repeat(2, axis=0)
        edges[1::2, :2] = edges[::2, 1::-1]
        n_node = self.sizes[:, 0].copy()
        n_edge = 2 * self.sizes[:, 1]
        edge_index = edges[:, :2].T.astype(np.int64)
        node_features = dict(zip(ATOM_FEATURES, self.atoms.T.copy(), strict=True))
        node_features |= dict(zip(DESCRIPTORS, self.descriptors.T.copy(), strict=False))
        edge_features = dict(zip(BOND_FEATURES, edges[:, 2:].T.copy(), strict=True))
        return RawGraphs(n_node, n_edge, edge_index, node_features, edge_features)
