"""Rewrites a molecule so that equivalent spellings of it get the same features."""

import re
from collections.abc import Sequence
from itertools import chain, product

from rdkit import Chem

# Each group doubles the number of stereoisomers that are compared.
_MAX_RELATIVE_GROUP_COUNT = 6
_RELATIVE_FLAG_PATTERN = re.compile(r"[|,]r[|,]")
_OPPOSITE_ATROPISOMERS = {
    Chem.BondStereo.STEREOATROPCW: Chem.BondStereo.STEREOATROPCCW,
    Chem.BondStereo.STEREOATROPCCW: Chem.BondStereo.STEREOATROPCW,
}

type _StereoGroup = tuple[list[int], list[int]]
"""The atom indices and the bond indices whose configurations are known only relative to each other."""


def remove_explicit_hydrogens(molecule: Chem.Mol) -> Chem.Mol:
    """Returns `molecule` without the hydrogen atoms that RDKit's parsers retain, and the stereochemistry they caused.

    Those are deuterium, tritium, and a hydrogen that alone defines the configuration of a double bond.
    """
    if molecule.GetNumHeavyAtoms() == molecule.GetNumAtoms():
        return molecule
    for atom in molecule.GetAtoms():
        if atom.GetAtomicNum() == 1:
            atom.SetIsotope(0)
    parameters = Chem.RemoveHsParameters()
    parameters.removeDefiningBondStereo = True
    molecule = Chem.RemoveHs(molecule, parameters)
    Chem.AssignStereochemistry(molecule, cleanIt=True, force=True)
    return molecule


def has_relative_flag(smiles: str) -> bool:
    """Returns whether the CXSMILES extension of `smiles` has the flag `r`, which RDKit ignores."""
    return bool(_RELATIVE_FLAG_PATTERN.search(smiles))


def canonicalize_stereo_groups(molecule: Chem.Mol, *, is_relative: bool = False) -> Chem.Mol:
    """Returns one fixed stereoisomer among those that the AND and OR stereo groups of `molecule` stand for.

    A group of one stereocenter becomes unspecified. A larger group retains its relative configuration, so that
    diastereomers still differ.

    Args:
        molecule: A sanitized molecule. It is not modified.
        is_relative: Whether all the stereocenters form one group, if `molecule` defines no groups.
    """
    groups = _list_relative_groups(molecule, is_relative)
    if not groups:
        return molecule
    molecule = Chem.RWMol(molecule)
    molecule.SetStereoGroups([])
    for bond in molecule.GetBonds():  # RDKit would derive the configuration of a chiral axis from a wedge again.
        if bond.GetBondDir() in (Chem.BondDir.BEGINWEDGE, Chem.BondDir.BEGINDASH):
            bond.SetBondDir(Chem.BondDir.NONE)
    retained_groups = [group for group in groups if sum(map(len, group)) > 1]
    if len(retained_groups) > _MAX_RELATIVE_GROUP_COUNT:
        retained_groups = []
    for atom_indices, bond_indices in (group for group in groups if group not in retained_groups):
        for index in atom_indices:
            molecule.GetAtomWithIdx(index).SetChiralTag(Chem.ChiralType.CHI_UNSPECIFIED)
        for index in bond_indices:
            molecule.GetBondWithIdx(index).SetStereo(Chem.BondStereo.STEREONONE)
    selections = product(*(([], [group]) for group in retained_groups))
    stereoisomers = (_invert_groups(molecule, list(chain(*selection))) for selection in selections)
    return min(stereoisomers, key=_compute_sort_key)


def _list_relative_groups(molecule: Chem.Mol, is_relative: bool) -> list[_StereoGroup]:
    groups = molecule.GetStereoGroups()
    if is_relative and not len(groups):
        return [_find_stereo_elements(list(molecule.GetAtoms()), [])]
    return [
        _find_stereo_elements(group.GetAtoms(), group.GetBonds())
        for group in groups
        if group.GetGroupType() != Chem.StereoGroupType.STEREO_ABSOLUTE
    ]


def _find_stereo_elements(atoms: Sequence[Chem.Atom], bonds: Sequence[Chem.Bond]) -> _StereoGroup:
    """Returns the stereocenters among `atoms`, and the chiral axes, which CXSMILES identifies by one of their atoms."""
    center_indices = [atom.GetIdx() for atom in atoms if atom.GetChiralTag() != Chem.ChiralType.CHI_UNSPECIFIED]
    candidate_bonds = chain(bonds, *(atom.GetBonds() for atom in atoms if atom.GetIdx() not in center_indices))
    return center_indices, sorted(
        {bond.GetIdx() for bond in candidate_bonds if bond.GetStereo() in _OPPOSITE_ATROPISOMERS}
    )


def _invert_groups(molecule: Chem.Mol, groups: list[_StereoGroup]) -> Chem.Mol:
    """Returns a copy of `molecule` in which every configuration of `groups` is inverted."""
    stereoisomer = Chem.Mol(molecule)
    for atom_indices, bond_indices in groups:
        for index in atom_indices:
            stereoisomer.GetAtomWithIdx(index).InvertChirality()
        for bond in map(stereoisomer.GetBondWithIdx, bond_indices):
            bond.SetStereo(_OPPOSITE_ATROPISOMERS[bond.GetStereo()])
    Chem.AssignStereochemistry(stereoisomer, cleanIt=True, force=True)
    return stereoisomer


def _compute_sort_key(molecule: Chem.Mol) -> str:
    """Returns the canonical SMILES of `molecule`, with the extension that describes atropisomers."""
    return Chem.MolToCXSmiles(molecule, Chem.SmilesWriteParams(), Chem.CXSmilesFields.CX_BOND_ATROPISOMER)
