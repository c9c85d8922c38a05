"""Small clusters and crystals, labeled by ASE's effective-medium potential plus large energies of the elements."""

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator

ELEMENT_ENERGIES = {"Cu": -44_637.123456, "Ag": -3_998.765432, "Au": -3_691.5}


def label_atoms(atoms):
    atoms.calc = EMT()
    energy = atoms.get_potential_energy() + sum(ELEMENT_ENERGIES[symbol] for symbol in atoms.symbols)
    atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=atoms.get_forces())
    return atoms


def make_cluster(symbols, seed=0):
    """Returns up to 6 atoms near the corners of an octahedron."""
    atoms = Atoms(symbols)
    atoms.positions = 1.85 * np.concatenate([np.eye(3), -np.eye(3)])[: len(atoms)]
    atoms.rattle(0.12, seed=seed)
    return label_atoms(atoms)


def make_crystal(seed=0):
    """Returns four atoms in a sheared periodic cell that is smaller than the cutoff."""
    atoms = bulk("Cu", a=3.8, cubic=True)
    atoms.symbols[0] = "Ag"
    atoms.set_cell(atoms.cell @ (np.eye(3) + np.random.default_rng(seed).normal(0, 0.03, (3, 3))), scale_atoms=True)
    atoms.rattle(0.1, seed=seed)
    return label_atoms(atoms)


def make_structures(count, first_seed=0):
    """Returns clusters of three compositions, and crystals."""
    formulas = ["Cu4Ag2", "Cu2Ag3", "Cu3", None]
    seeds = range(first_seed, first_seed + count)
    return [make_cluster(formula, seed) if (formula := formulas[seed % 4]) else make_crystal(seed) for seed in seeds]
