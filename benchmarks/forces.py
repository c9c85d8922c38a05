"""Trains the forces preset, scores its test split, and checks the trained potential through ASE."""

import argparse
import time
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms, units
from ase.calculators.fd import calculate_numerical_forces
from ase.md.verlet import VelocityVerlet
from scipy.spatial.transform import Rotation

from shardgraph.train import Calculator, fit, read_config

_DISPLACEMENT = 2e-3
_TEMPERATURE = 300
_TIMESTEP = 0.5 * units.fs
_STEP_COUNT = 1000


def check_symmetry(atoms: Atoms) -> None:
    """Prints the errors of the forces on `atoms` against finite differences, and under a rotation."""
    energy, forces = atoms.get_potential_energy(), atoms.get_forces()
    error = np.abs(forces - calculate_numerical_forces(atoms, _DISPLACEMENT)).max()
    print(f"finite differences: at most {1e3 * error:.2g} meV/Å from forces of up to {np.abs(forces).max():.2g} eV/Å")
    rotation = Rotation.random(rng=0)
    rotated = Atoms(
        atoms.numbers, rotation.apply(atoms.positions), cell=rotation.apply(atoms.cell.array), pbc=atoms.pbc
    )
    rotated.calc = atoms.calc
    energy_error = abs(rotated.get_potential_energy() - energy)
    force_error = np.abs(rotated.get_forces() - rotation.apply(forces)).max()
    print(f"rotation: errors of {1e3 * energy_error:.2g} meV and at most {1e3 * force_error:.2g} meV/Å")


def check_dynamics(atoms: Atoms) -> None:
    """Runs constant-energy dynamics from `atoms`, and prints how well it conserves the total energy."""
    thermal_momenta = np.sqrt(atoms.get_masses() * units.kB * _TEMPERATURE)[:, None]
    atoms.set_momenta(thermal_momenta * np.random.default_rng(0).normal(size=(len(atoms), 3)))
    start_seconds = time.process_time()
    steps = VelocityVerlet(atoms, _TIMESTEP).irun(_STEP_COUNT)
    totals, kinetic = 1e3 * np.transpose([(atoms.get_total_energy(), atoms.get_kinetic_energy()) for _ in steps])
    step_seconds = (time.process_time() - start_seconds) / _STEP_COUNT
    first_part, *_, last_part = np.array_split(totals, 10)
    print(
        f"dynamics: over {_STEP_COUNT:,} steps the total energy has a range of {np.ptp(totals):.1f} meV and drifts by "
        f"{last_part.mean() - first_part.mean():.2f} meV, the kinetic energy has a range of {np.ptp(kinetic):.0f} meV; "
        f"{1e3 * step_seconds:.1f} ms of CPU time a step"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments override the preset.")
    parser.add_argument("directory", type=Path, help="has train and test extended XYZ files, such as those of 3BPA")
    options, overrides = parser.parse_known_args()

    start_seconds, start_cpu_seconds = time.perf_counter(), time.process_time()
    model = fit(read_config("forces", [f"--data.path={options.directory}", *overrides]))
    seconds, cpu_seconds = time.perf_counter() - start_seconds, time.process_time() - start_cpu_seconds
    print(f"training: {seconds / 60:.1f} min, with {cpu_seconds / 60:.1f} min of CPU time")
    for split in ("val", "test"):
        result = model.evaluate(split)
        metrics = ", ".join(f"{name} {1e3 * value:.1f}" for name, value in result["metrics"].items())
        print(f"{split}, {result['count']:,} structures, in meV and meV/Å: {metrics}")

    atoms = ase.io.read(min(options.directory.glob("train*")), 0)
    atoms.calc = Calculator(model)
    check_symmetry(atoms)
    check_dynamics(atoms)


if __name__ == "__main__":
    main()
