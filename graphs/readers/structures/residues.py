"""Converts the atoms of a protein to a graph of residues, whose features and edges depend only on the sequence."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from biotite import DeserializationError, InvalidFileError
from biotite.structure import AtomArray, BadStructureError, get_residue_starts
from biotite.structure.info import one_letter_code
from jaxtyping import Bool, Float, Int

from shardgraph.common.errors import InputError, RecordError, format_names
from shardgraph.graphs.containers.raw_graphs import Features, RawGraphs
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.containers.table import Table, normalize_name
from shardgraph.graphs.features.alphabets import AMINO_ACIDS, SEQUENCE_FORMAT
from shardgraph.graphs.readers.shared.file_io import read_lines
from shardgraph.graphs.readers.structures.residue_maps import CONTACT_MAP, DISTANCE_MAP, list_contacts, sample_distances
from shardgraph.graphs.sources.formats import get_format_stem

_CHAIN_OFFSET = 200
"""The difference between the sequence positions at the end of one chain and at the start of the next."""
_MAX_PEPTIDE_BOND_LENGTH = 2.0
_PARSER_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    OSError,
    InvalidFileError,
    DeserializationError,
    BadStructureError,
)
# The names of protonation states in Amber and CHARMM, which denote other compounds in the PDB's dictionary.
_LETTER_BY_ALIAS = dict.fromkeys(("HID", "HIE", "HIP", "HSD", "HSE", "HSP"), "H") | {
    "CYX": "C",
    "CYM": "C",
    "ASH": "D",
    "GLH": "E",
    "LYN": "K",
}


class _Residues(NamedTuple):
    alpha_carbons: AtomArray
    positions: Float[np.ndarray, "residues 3"]
    """Those of Cβ, or of Cα in a residue without one."""


def read_protein(path: Path, parse_atoms: Callable[[str], AtomArray], options: ReadOptions) -> Records:
    """Returns the amino acids of all the chains at `path` as one record.

    Args:
        path: A PDB or mmCIF file.
        parse_atoms: Takes its text, and returns one model with one alternate location for each residue.
        options: If a map is a target, the record has that field and no coordinates.
    """
    text = "".join(read_lines(path))
    try:
        with warnings.catch_warnings(action="ignore"):
            atoms = parse_atoms(text)
    except InputError:
        raise
    except _PARSER_ERRORS as error:
        raise InputError(f"{path.name} is truncated or is not a valid protein structure: {error!r}.") from error
    alpha_carbons, positions = _select_residues(atoms)
    if not len(positions):
        raise InputError(f"{path.name} has no amino acids.")
    if not np.isfinite(positions).all():
        raise InputError(f"{path.name} has an atom without finite coordinates.")

    map_names = [name for name in (CONTACT_MAP, DISTANCE_MAP) if name in map(normalize_name, options.targets)]
    if map_names and "pos" in map(normalize_name, (*options.features, *(options.coordinates or ()))):
        raise InputError(
            f"The target {format_names(map_names)} is computed from 'pos', so 'pos' cannot be an input. "
            "Remove it from data.coordinates and data.features."
        )
    records = _build_records(path, alpha_carbons, None if map_names else positions)
    if options.is_prediction:
        return records
    if CONTACT_MAP in map_names:
        try:
            contacts = (list_contacts(positions) + options.first_position).tolist()
        except RecordError as error:
            raise InputError(f"{path.name}: {error}.") from None
        table = records.table
        records = replace(
            records, table=replace(table, names=[*table.names, CONTACT_MAP], cells=[*table.cells, [contacts]])
        )
    if DISTANCE_MAP in map_names:
        pairs, distances = sample_distances(positions)
        fields = Table([DISTANCE_MAP], [distances.round(3).tolist()], len(distances), lambda _: path.name)
        records = replace(records, pairs=pairs, pair_fields=fields)
    notes = () if map_names else (f"proteins: data.targets may also name {CONTACT_MAP!r} or {DISTANCE_MAP!r}",)
    return replace(records, notes=notes)


def _build_records(path: Path, residues: AtomArray, positions: Float[np.ndarray, "residues 3"] | None) -> Records:
    """Returns the sequence of `residues`, with an edge between those that are consecutive in a chain."""
    ids = zip(residues.chain_id, residues.res_id, residues.ins_code, strict=True)
    node_ids = [f"{chain}:{number}{insertion_code}" for chain, number, insertion_code in ids]
    sequence = "".join(map(_get_letter, residues.res_name.tolist()))
    steps = _compute_sequence_steps(residues)
    senders = np.flatnonzero(steps == 1)
    edge_index = np.stack([senders, senders + 1, senders + 1, senders], axis=1).reshape(-1, 2).T
    node_features: Features = {AMINO_ACIDS.feature_name: AMINO_ACIDS.encode_letters(sequence)}
    columns = {
        "chain": residues.chain_id.tolist(),
        "residue": residues.res_name.tolist(),
        "position": np.append(0, steps.cumsum()).tolist(),
        "b_factor": residues.b_factor.tolist(),
    }
    if positions is not None:
        columns["pos"] = positions.tolist()
    return Records(
        format=SEQUENCE_FORMAT,
        table=Table.from_rows([{"name": get_format_stem(path), "sequence": sequence}], lambda _: path.name),
        errors=[None],
        graphs=RawGraphs(np.array([len(sequence)]), np.array([2 * len(senders)]), edge_index, node_features),
        nodes=Table.from_columns(columns, len(sequence), lambda row: f"{path.name}, residue {node_ids[row]}"),
        node_ids=node_ids,
        structural_fields=("sequence", *columns),
    )


def _select_residues(atoms: AtomArray) -> _Residues:
    """Returns the residues that have a Cα. A hetero group must also have a peptide bond, as selenomethionine does."""
    if not len(atoms):
        return _Residues(atoms, np.zeros((0, 3)))
    starts = get_residue_starts(atoms, add_exclusive_stop=True)
    residue_indices = np.arange(len(starts) - 1).repeat(np.diff(starts))

    def find_atoms(mask: Bool[np.ndarray, " atoms"]) -> Int[np.ndarray, " residues"]:
        """Returns the index of each residue's first atom in `mask`, or -1."""
        indices = np.full(len(starts) - 1, -1)
        residues, first_matches = np.unique(residue_indices[mask], return_index=True)
        indices[residues] = np.flatnonzero(mask)[first_matches]
        return indices

    coordinates = np.vstack([atoms.coord.astype(np.float64), np.full(3, np.nan)])
    alpha = find_atoms((atoms.atom_name == "CA") & (atoms.res_name != "CA"))
    beta, nitrogen, carbon = (find_atoms(atoms.atom_name == name) for name in ("CB", "N", "C"))
    is_bonded = np.linalg.norm(coordinates[carbon[:-1]] - coordinates[nitrogen[1:]], axis=1) < _MAX_PEPTIDE_BOND_LENGTH
    is_retained = (alpha >= 0) & (~atoms.hetero[alpha] | np.append(is_bonded, False) | np.append(False, is_bonded))
    return _Residues(atoms[alpha[is_retained]], coordinates[np.where(beta >= 0, beta, alpha)[is_retained]])


@cache
def _get_letter(residue_name: str) -> str:
    """Returns the one-letter code of a residue, which is that of its parent if it is modified, or else X."""
    letter = _LETTER_BY_ALIAS.get(residue_name) or one_letter_code(residue_name) or ""
    return letter if len(letter) == 1 and letter in AMINO_ACIDS.letters else "X"


def _compute_sequence_steps(residues: AtomArray) -> Int[np.ndarray, " residues_minus_1"]:
    """Returns the offset of each residue from the previous one. Missing residues count, and an insertion is 1."""
    differences = np.diff(residues.res_id)
    is_new_chain = (residues.chain_id[1:] != residues.chain_id[:-1]) | (differences < 0)
    return np.where(is_new_chain, _CHAIN_OFFSET, differences.clip(1, _CHAIN_OFFSET))
