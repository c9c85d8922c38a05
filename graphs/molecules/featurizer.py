"""Conversion of SMILES and mol blocks to arrays with RDKit. No feature depends on the order of the atoms."""

import re
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from rdkit import Chem, rdBase
from rdkit.Chem import rdCIPLabeler
from rdkit.Chem.Scaffolds import MurckoScaffold

from shardgraph.common.errors import RecordError, quote_text
from shardgraph.graphs.containers.memmap import downcast_integers
from shardgraph.graphs.molecules.arrays import DESCRIPTORS, FeaturizerOptions, MoleculeArrays
from shardgraph.graphs.molecules.descriptors import compute_descriptors
from shardgraph.graphs.molecules.normalization import (
    canonicalize_stereo_groups,
    has_relative_flag,
    remove_explicit_hydrogens,
)

# In the order of ATOM_FEATURES, except for the last feature, which is the CIP label.
_ATOM_GETTERS = (
    Chem.Atom.GetAtomicNum,
    Chem.Atom.GetDegree,
    Chem.Atom.GetFormalCharge,
    Chem.Atom.GetTotalNumHs,
    Chem.Atom.GetHybridization,
    Chem.Atom.GetIsAromatic,
    Chem.Atom.IsInRing,
)
# The two atom indices and then BOND_FEATURES, except for the last feature, which is the CIP label.
_BOND_GETTERS = (
    Chem.Bond.GetBeginAtomIdx,
    Chem.Bond.GetEndAtomIdx,
    Chem.Bond.GetBondType,
    Chem.Bond.GetIsConjugated,
    Chem.Bond.IsInRing,
)
# Stereochemistry uses CIP labels, because RDKit's chiral tags are relative to the order of an atom's neighbors.
_CIP_CODES = {label: code for code, label in enumerate("RSrsEZezMPmp", start=1)}
_MAX_CIP_ITERATIONS = 1_250_000  # About a second. Highly symmetric cages would otherwise take hours.
_STEREO_CHARACTERS = "@/\\|"
_CXSMILES_PATTERN = re.compile(r"\S+ \|[^|]*\|")
_REACTION_SEPARATOR_PATTERN = re.compile("(?<!-)>")  # "->" is a dative bond.

type _Columns = list[list[int]]


def parse_smiles(smiles: str) -> Chem.Mol:
    """Parses `smiles`, or raises `RecordError`.

    It also rejects what RDKit would misread: RDKit takes "" for no atoms, and stops at a space or a non-ASCII letter.
    """
    if not smiles:
        raise RecordError("the SMILES is empty")
    if not (smiles.isascii() and smiles.isprintable()):
        raise RecordError(f"{quote_text(smiles)} has a character that SMILES does not use")
    if " " in smiles and not _CXSMILES_PATTERN.fullmatch(smiles):
        raise RecordError(f"{quote_text(smiles)} has a space in it")
    molecule = Chem.MolFromSmiles(smiles)
    if molecule is None:
        if is_reaction_smiles(smiles):
            raise RecordError(f"{quote_text(smiles)} is a reaction SMILES, not a molecule")
        detail = _format_sanitization_error(Chem.MolFromSmiles(smiles, sanitize=False))
        raise RecordError(f"{quote_text(smiles)} is not a valid SMILES{detail}")
    return molecule


def parse_mol_block(block: str) -> Chem.Mol:
    """Parses the mol block `block`, or raises `RecordError`. Hydrogens become implicit, as in a SMILES."""
    molecule = Chem.MolFromMolBlock(block)
    if molecule is None:
        detail = _format_sanitization_error(Chem.MolFromMolBlock(block, sanitize=False))
        raise RecordError(f"not a valid molecule{detail}")
    if not molecule.GetNumAtoms():
        raise RecordError("the molecule has no atoms")
    return molecule


def _format_sanitization_error(unsanitized: Chem.Mol | None) -> str:
    """Returns RDKit's first error for the molecule `unsanitized` as a message suffix, or ""."""
    errors = [] if unsanitized is None else Chem.DetectChemistryProblems(unsanitized)
    return f": {' '.join(errors[0].Message().split())}" if errors else ""


def is_smiles(text: str) -> bool:
    """Returns whether `text` is a valid SMILES."""
    try:
        with rdBase.BlockLogs():
            parse_smiles(text)
    except RecordError:
        return False
    return True


def is_reaction_smiles(text: str) -> bool:
    """Returns whether `text` has the form reactants>agents>products, in which only the agents may be absent."""
    if text.count(">") < 2:
        return False
    parts = _REACTION_SEPARATOR_PATTERN.split(text.split()[0])
    if len(parts) != 3 or not (parts[0] and parts[2]):
        return False
    with rdBase.BlockLogs():
        return all(Chem.MolFromSmiles(part, sanitize=False) is not None for part in parts)


def featurize_molecules(texts: Sequence[str], options: FeaturizerOptions) -> MoleculeArrays:
    """Featurizes the SMILES or mol blocks `texts` according to `options`. An invalid one gets an error message."""
    atom_columns: _Columns = [[] for _ in range(len(_ATOM_GETTERS) + 1)]
    bond_columns: _Columns = [[] for _ in range(len(_BOND_GETTERS) + 1)]
    sizes: list[int] = []
    errors = [""] * len(texts)
    smiles = [""] * len(texts)
    scaffolds = []
    positions = [np.zeros((0, 3))]
    descriptors = [np.zeros((0, len(DESCRIPTORS)))]
    with rdBase.BlockLogs():
        for index, text in enumerate(texts):
            try:
                molecule = parse_mol_block(text) if options.is_mol_block else parse_smiles(text)
                source_smiles = Chem.MolToSmiles(molecule) if options.is_mol_block else ""
                if options.version >= 2:
                    keeps_hydrogens = options.keeps_hydrogens and molecule.GetConformer().Is3D()
                    molecule = (
                        Chem.MolFromMolBlock(text, removeHs=False)
                        if keeps_hydrogens
                        else remove_explicit_hydrogens(molecule)
                    )
                    if options.is_mol_block or "|" in text:
                        is_relative = not options.is_mol_block and has_relative_flag(text)
                        molecule = canonicalize_stereo_groups(molecule, is_relative=is_relative)
                has_stereo = options.is_mol_block or any(character in text for character in _STEREO_CHARACTERS)
                if has_stereo:
                    _assign_cip_labels(molecule)
            except RecordError as error:
                errors[index] = str(error)
                continue
            # Indexing is several times as fast as RDKit's iterators.
            atoms = list(map(molecule.GetAtomWithIdx, range(molecule.GetNumAtoms())))
            bonds = list(map(molecule.GetBondWithIdx, range(molecule.GetNumBonds())))
            _append_features(atom_columns, _ATOM_GETTERS, atoms, has_stereo)
            _append_features(bond_columns, _BOND_GETTERS, bonds, has_stereo)
            sizes.extend((len(atoms), len(bonds)))
            if options.is_mol_block:
                smiles[index] = source_smiles
                positions.append(_get_3d_positions(molecule))
            if options.descriptors:
                descriptors.append(compute_descriptors(molecule))
            if options.scaffolds:
                scaffolds.append(_compute_scaffold(Chem.RemoveAllHs(molecule) if options.keeps_hydrogens else molecule))
    return MoleculeArrays(
        sizes=np.array(sizes, np.int64).reshape(-1, 2),
        atoms=_stack_columns(atom_columns),
        bonds=_stack_columns(bond_columns),
        positions=np.concatenate(positions),
        descriptors=np.concatenate(descriptors) if options.descriptors else np.zeros((0, 0)),
        texts={"errors": errors, "smiles": smiles, "scaffolds": scaffolds},
    )


def _get_3d_positions(molecule: Chem.Mol) -> np.ndarray:
    """Returns the atom coordinates of `molecule`, or NaN if it is a 2D depiction."""
    conformer = molecule.GetConformer()
    return conformer.GetPositions() if conformer.Is3D() else np.full((molecule.GetNumAtoms(), 3), np.nan)


def _compute_scaffold(molecule: Chem.Mol) -> str:
    """Removes the stereochemistry of `molecule` in place, and returns its Bemis-Murcko scaffold ("" if acyclic)."""
    Chem.RemoveStereochemistry(molecule)
    return MurckoScaffold.MurckoScaffoldSmiles(mol=molecule)


def _assign_cip_labels(molecule: Chem.Mol) -> None:
    try:
        rdCIPLabeler.AssignCIPLabels(molecule, maxRecursiveIterations=_MAX_CIP_ITERATIONS)
    except RuntimeError as error:
        raise RecordError("RDKit cannot label the molecule's stereochemistry") from error


def _append_features(
    columns: _Columns,
    getters: Sequence[Callable[[Any], Any]],
    items: Sequence[Chem.Atom | Chem.Bond],
    has_stereo: bool,
) -> None:
    """Appends the result of each of `getters` for `items` to a column, and their CIP codes to the last column."""
    # Mapping over one column at a time is about 20% faster than building one row at a time.
    for column, getter in zip(columns, getters, strict=False):
        column += map(getter, items)
    columns[-1] += map(_get_cip_code, items) if has_stereo else [0] * len(items)


def _stack_columns(columns: _Columns) -> np.ndarray:
    return downcast_integers(np.array([array("i", column) for column in columns], np.int32).T)


def _get_cip_code(item: Chem.Atom | Chem.Bond) -> int:
    return _CIP_CODES.get(item.GetProp("_CIPCode"), 0) if item.HasProp("_CIPCode") else 0
