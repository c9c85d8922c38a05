"""Draws molecules with the contribution of each atom."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from rdkit import Chem, rdBase
from rdkit.Chem.Draw import rdMolDraw2D

from shardgraph.graphs import GraphSet, Schema
from shardgraph.graphs.features.transform import FeatureTransform
from shardgraph.train.inference.attribution import CONTRIBUTIONS, describe_attribution_obstacle
from shardgraph.train.inference.trained_model import TrainedModel
from shardgraph.train.report.analysis import WorstCase
from shardgraph.train.report.charts import Chart

_DRAWN_MOLECULE_COUNT = 6
_MAX_DRAWN_ATOMS = 200
_IMAGE_SIZE = 460, 300
_RAISING_COLOR = np.array([0.84, 0.19, 0.15])
_LOWERING_COLOR = np.array([0.13, 0.47, 0.71])


def draw_molecules(model: TrainedModel, graphs: GraphSet, schema: Schema, cases: list[WorstCase]) -> list[Chart]:
    """Draws the first of `cases`, which are `graphs` with the targets of `schema`, if `model` has contributions."""
    cases = [case for case in cases if case.node_count <= _MAX_DRAWN_ATOMS][:_DRAWN_MOLECULE_COUNT]
    if not cases or describe_attribution_obstacle(model.config, model.schema):
        return []
    graph_indices = np.sort([case.graph_index for case in cases])
    selected = graphs.select_graphs(np.isin(np.arange(len(graphs)), graph_indices))
    contributions = model.predict_graph_set(selected, (CONTRIBUTIONS,), [])[CONTRIBUTIONS]
    charts = []
    for case in cases:
        index = graph_indices.searchsorted(case.graph_index)
        name = f"{case.target}_{case.label}" if schema.task == "multiclass" else case.target
        molecule = _build_molecule(selected.packed.take(selected.ids[index, None]), model.schema)
        svg = _draw_molecule(molecule, np.split(contributions[name], np.cumsum(selected.n_node))[index])
        url = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
        charts.append(Chart(f"{case.location}: contributions to {name}", url))
    return charts


def _build_molecule(arrays: dict[str, np.ndarray], schema: Schema) -> Chem.Mol:
    """Returns the molecule of one encoded graph. Unlike that of its SMILES, it has the atom order of an SDF too."""
    atom_features = _decode_categories(arrays["node_categories"], schema.nodes)
    bond_features = _decode_categories(arrays["edge_categories"], schema.edges)
    molecule = Chem.RWMol()
    for features in atom_features:
        atom = Chem.Atom(features["element"])
        atom.SetFormalCharge(features["charge"])
        atom.SetNumExplicitHs(features.get("hydrogens", 0))
        atom.SetNoImplicit(True)
        atom.SetIsAromatic(bool(features.get("aromatic")))
        molecule.AddAtom(atom)
    edges = zip(arrays["senders"].tolist(), arrays["receivers"].tolist(), bond_features, strict=True)
    for sender, receiver, features in edges:
        if sender < receiver:
            molecule.AddBond(sender, receiver, Chem.BondType.values[features.get("bond", 0)])
    molecule.UpdatePropertyCache(strict=False)
    Chem.GetSymmSSSR(molecule)
    return molecule


def _decode_categories(categories: np.ndarray, transform: FeatureTransform) -> list[dict[str, Any]]:
    """Returns the values of each row of `categories` by feature name. One that training did not have is 0."""
    table: Sequence[Any] = [value for vocabulary in transform.categories.values() for value in (0, *vocabulary)]
    return [{name: table[index] for name, index in zip(transform.categories, row, strict=True)} for row in categories]


def _draw_molecule(molecule: Chem.Mol, contributions: Float[np.ndarray, " atoms"]) -> str:
    """Returns an SVG in which the color of an atom shows the sign of its contribution, and saturates at the largest."""
    intensities = np.nan_to_num(abs(contributions) / max(abs(contributions).max(), np.finfo(float).tiny))[:, None]
    colors = 1 - intensities * (1 - np.where(contributions[:, None] > 0, _RAISING_COLOR, _LOWERING_COLOR))
    drawer = rdMolDraw2D.MolDraw2DSVG(*_IMAGE_SIZE)
    drawer.drawOptions().useBWAtomPalette()
    with rdBase.BlockLogs():
        drawer.DrawMolecule(
            molecule,
            highlightAtoms=range(len(colors)),
            highlightBonds=[],
            highlightAtomColors=dict(enumerate(map(tuple, colors.tolist()))),
        )
    drawer.FinishDrawing()
    return drawer.GetDrawingText()
