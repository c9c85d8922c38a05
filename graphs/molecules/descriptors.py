"""RDKit's estimates of physicochemical properties, which a small dataset has too few labels to learn."""

import numpy as np
from jaxtyping import Float
from rdkit import Chem
from rdkit.Chem import rdMolDescriptors, rdPartialCharges

from shardgraph.graphs.molecules.arrays import DESCRIPTORS


def compute_descriptors(molecule: Chem.Mol) -> Float[np.ndarray, "atoms descriptors"]:
    """Returns the `DESCRIPTORS` of each atom of `molecule`, with NaN where RDKit has no parameters."""
    atom_count = molecule.GetNumAtoms()
    rdPartialCharges.ComputeGasteigerCharges(molecule)
    atom_charges = [
        atom.GetDoubleProp("_GasteigerCharge") + atom.GetDoubleProp("_GasteigerHCharge")
        for atom in map(molecule.GetAtomWithIdx, range(atom_count))
    ]
    atom_logp, atom_refractivity = np.transpose(rdMolDescriptors._CalcCrippenContribs(molecule))
    atom_polar_area = rdMolDescriptors._CalcTPSAContribs(molecule)

    logp, refractivity = rdMolDescriptors.CalcCrippenDescriptors(molecule)
    extensive_properties = (
        rdMolDescriptors.CalcExactMolWt(molecule),
        refractivity,
        sum(atom_polar_area),
        rdMolDescriptors.CalcNumHBD(molecule),
        rdMolDescriptors.CalcNumHBA(molecule),
        rdMolDescriptors.CalcNumRotatableBonds(molecule),
        rdMolDescriptors.CalcNumRings(molecule),
        rdMolDescriptors.CalcNumAromaticRings(molecule),
    )
    # The square root keeps a molecule that is much larger than the training molecules closer to their range.
    molecule_descriptors = (
        logp,
        rdMolDescriptors.CalcFractionCSP3(molecule),
        *np.sqrt(np.maximum(extensive_properties, 0)),
    )
    values = np.column_stack(
        [atom_charges, atom_logp, atom_refractivity, atom_polar_area, np.tile(molecule_descriptors, (atom_count, 1))]
    )
    assert values.shape[1] == len(DESCRIPTORS)
    return np.where(np.isfinite(values), values, np.nan)
