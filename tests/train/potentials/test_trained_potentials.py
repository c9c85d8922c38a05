"""Physical checks of trained potentials, and their use through ASE."""

import ase.io
import networkx as nx
import numpy as np
import pytest
from ase import Atoms, units
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from ase.md.verlet import VelocityVerlet
from labeled_atoms import make_cluster, make_crystal, make_structures
from scipy.spatial.transform import Rotation

from shardgraph.common.errors import InputError
from shardgraph.train import Calculator, fit, load, read_config, write_report

pytestmark = pytest.mark.slow

TINY_MODEL = ["--model.layers=1", "--model.pair_width=4", "--model.node_width=16", "--model.distance_basis=8"]
ONE_DEVICE = ["--mesh.data=1", "--mesh.pair=1"]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("structures")
    ase.io.write(directory / "train.xyz", make_structures(48))
    ase.io.write(directory / "test.xyz", make_structures(8, first_seed=100))
    return directory


@pytest.fixture(scope="module")
def train_model(data_directory, tmp_path_factory):
    def train(*overrides):
        paths = [f"--data.path={data_directory}", f"--run.dir={tmp_path_factory.mktemp('run')}"]
        return fit(read_config("forces", [*paths, *TINY_MODEL, *ONE_DEVICE, "--log.every=1", *overrides]))

    return train


@pytest.fixture(scope="module")
def ensemble(train_model):
    return train_model("--train.steps=300", "--run.seeds=2")


@pytest.fixture(scope="module")
def model(ensemble):
    return ensemble.members[0]


@pytest.fixture(scope="module")
def calculator(model):
    return Calculator(model)


def attach_calculator(atoms, calculator):
    atoms = atoms.copy()
    atoms.calc = calculator
    return atoms


def get_forces(predictions):
    return np.stack([predictions[f"forces_{axis}"] for axis in range(3)], axis=1)


def test_model_learns_energies_and_forces(model):
    result = model.evaluate()
    assert result["count"] == 8
    assert result["metrics"]["force_rmse"] < 0.5 * result["baseline"]["force_rmse"]
    assert result["metrics"]["energy_rmse"] < 1


@pytest.mark.parametrize("atoms", [make_cluster("Cu4Ag2", 200), make_crystal(200)], ids=["cluster", "crystal"])
def test_forces_match_finite_differences_and_predictions(model, calculator, atoms):
    atoms = attach_calculator(atoms, calculator)
    forces = atoms.get_forces()
    assert np.abs(forces).max() > 0.1
    np.testing.assert_allclose(forces, calculate_numerical_forces(atoms, 3e-3), atol=3e-3)
    predictions = model.predict([atoms.copy()])
    np.testing.assert_allclose(get_forces(predictions), forces, atol=1e-4)
    assert predictions["energy"][0] == pytest.approx(atoms.get_potential_energy(), abs=1e-4)


def test_stress_matches_finite_differences(calculator):
    atoms = attach_calculator(make_crystal(201), calculator)
    atoms.positions[0] += 3 * atoms.cell[1]
    stress = atoms.get_stress()
    assert np.abs(stress).max() > 2e-3
    np.testing.assert_allclose(stress, calculate_numerical_stress(atoms, 1e-3), atol=2e-4)
    with pytest.raises(PropertyNotImplementedError):
        attach_calculator(make_cluster("Cu3"), calculator).get_stress()


def test_forces_follow_rotation_and_permutation(calculator):
    atoms = attach_calculator(make_cluster("Cu4Ag2", 202), calculator)
    energy, forces = atoms.get_potential_energy(), atoms.get_forces()
    rotation, order = Rotation.random(rng=0), [5, 2, 0, 4, 1, 3]
    moved = attach_calculator(atoms[order], calculator)
    moved.positions = rotation.apply(moved.positions) + 1000
    assert moved.get_potential_energy() == pytest.approx(energy, abs=1e-4)
    np.testing.assert_allclose(moved.get_forces(), rotation.apply(forces[order]), atol=1e-4)


def test_energies_of_distant_fragments_add_up(calculator):
    first, second = make_cluster("Cu2Ag", 203), make_cluster("Cu3", 204)
    second.translate([20, 0, 0])
    energies = [
        attach_calculator(atoms, calculator).get_potential_energy() for atoms in (first, second, first + second)
    ]
    assert energies[0] + energies[1] == pytest.approx(energies[2], abs=1e-4)


@pytest.mark.parametrize("atoms", [make_cluster("Cu4Ag2", 205), make_crystal(205)], ids=["cluster", "crystal"])
def test_dynamics_conserve_energy(calculator, atoms):
    atoms = attach_calculator(atoms, calculator)
    dynamics = VelocityVerlet(atoms, timestep=1 * units.fs)
    totals, kinetic = np.transpose(
        [(atoms.get_total_energy(), atoms.get_kinetic_energy()) for _ in dynamics.irun(1000)]
    )
    assert np.ptp(kinetic) > 0.02
    assert np.ptp(totals) < 0.01 * np.ptp(kinetic)


def test_ensemble_writes_mean_predictions_to_xyz(ensemble, data_directory, tmp_path):
    assert not any(ensemble.predict_file(data_directory / "test.xyz", tmp_path / "predicted.xyz"))
    frames = ase.io.read(tmp_path / "predicted.xyz", ":")
    calculator = Calculator(ensemble.run_dir)
    for frame in frames[:4]:
        atoms = attach_calculator(frame, calculator)
        assert frame.info["pred_energy"] == pytest.approx(atoms.get_potential_energy(), abs=1e-4)
        np.testing.assert_allclose(frame.arrays["pred_forces"], atoms.get_forces(), atol=1e-4)
    errors = np.concatenate([frame.arrays["pred_forces"] - frame.get_forces() for frame in frames])
    result = ensemble.evaluate(bootstrap=20)["ensemble"]
    assert result["metrics"]["force_rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
    assert result["intervals"]["force_rmse"][0] < result["intervals"]["force_rmse"][1]


def test_report_has_force_metrics(model, tmp_path):
    write_report(model.run_dir, tmp_path / "report.html", overrides=ONE_DEVICE)
    assert "force_rmse" in (tmp_path / "report.html").read_text()


def test_unseen_element_gets_no_prediction(model, calculator, tmp_path):
    gold = make_cluster("Cu2Au")
    ase.io.write(tmp_path / "new.xyz", [gold, make_cluster("Cu3")])
    first_error, second_error = model.predict_file(tmp_path / "new.xyz", tmp_path / "predicted.xyz")
    assert "'Au' is not in the training split" in first_error
    assert second_error is None
    with pytest.raises(InputError, match="'Au' is not in the training split"):
        attach_calculator(gold, calculator).get_forces()


def test_energy_per_atom_is_same_for_shifted_cell_and_for_supercell_of_wide_cell(calculator):
    zigzag = [(2 * index, 1.5 * (index % 2), 0) for index in range(8)]
    wide = Atoms("Cu6Ag2", zigzag, cell=(16, 0, 0), pbc=(True, False, False))
    wide.rattle(0.05, seed=0)
    shifted = wide.copy()
    shifted.translate([7.7, 0, 0])
    shifted.wrap()
    structures = wide, shifted, wide * (2, 1, 1)
    energies = [attach_calculator(atoms, calculator).get_potential_energy() / len(atoms) for atoms in structures]
    assert np.ptp(energies) < 1e-5


def test_local_block_gives_same_results_for_supercell_of_small_cell(train_model):
    model = train_model("--train.steps=20", "--model.block=shardgraph.models.local.LocalBlock")
    crystal = make_crystal(208).copy()
    predictions = model.predict([crystal, crystal * (2, 1, 1)])
    forces = get_forces(predictions)
    assert np.abs(forces).max() > 1e-3
    assert predictions["energy"][1] == pytest.approx(2 * predictions["energy"][0], abs=1e-5)
    np.testing.assert_allclose(forces[4:], np.tile(forces[:4], (2, 1)), atol=1e-5)


def test_sharded_rows_give_same_forces_and_stress(model, calculator):
    sharded_model = load(model.run_dir, overrides=["--mesh.data=1", "--mesh.pair=2"])
    expected = attach_calculator(make_crystal(206) * (2, 1, 1), calculator)
    actual = attach_calculator(expected, Calculator(sharded_model))
    np.testing.assert_allclose(actual.get_stress(), expected.get_stress(), atol=1e-5)
    np.testing.assert_allclose(actual.get_forces(), expected.get_forces(), atol=1e-4)
    np.testing.assert_allclose(get_forces(sharded_model.predict([actual.copy()])), expected.get_forces(), atol=1e-4)


def test_sharded_rows_with_remat_give_same_losses(train_model, read_metric):
    options = ["--train.steps=4", "--optim.name=adamw"]
    sharded_options = ["--mesh.pair=2", "--mesh.schedule=ring", "--model.remat=blocks"]
    expected, actual = (train_model(*options, *more).run_dir for more in ([], sharded_options))
    for key in ("loss", "gradient_norm", "val/force_rmse"):
        assert read_metric(expected, key)
        np.testing.assert_allclose(read_metric(actual, key), read_metric(expected, key), rtol=1e-3)


def test_graphs_with_other_targets_and_another_unit_of_length_have_gradient_forces(tmp_path):
    def convert_to_graph(atoms, labeled_atoms):
        graph = nx.path_graph(len(atoms))
        graph.graph |= {"gap": float(atoms.positions[0, 0]), "energy": labeled_atoms.get_potential_energy()}
        for node, (position, force) in enumerate(zip(atoms.positions, labeled_atoms.get_forces(), strict=True)):
            graph.nodes[node].update(pos=position.tolist(), charge=float(position[1]), forces=force.tolist())
        return graph

    clusters = [make_cluster("Cu4Ag2", seed) for seed in range(4)]
    overrides = ["--data.targets=[charge,forces,gap,energy]", "--train.steps=20", f"--run.dir={tmp_path}"]
    chunking = ["--model.remat=pairs", "--model.chunk_pairs=48", "--model.random_walk_steps=0"]
    config = read_config({}, [*overrides, *chunking, *TINY_MODEL, *ONE_DEVICE])
    model = fit(config, {"train": [convert_to_graph(atoms, atoms) for atoms in clusters]})
    direction, step = np.random.default_rng(0).normal(size=(6, 3)), 2e-3
    displaced = [clusters[0].copy() for _ in range(3)]
    for atoms, sign in zip(displaced, (0, 1, -1), strict=True):
        atoms.positions += sign * step * direction
    predictions = model.predict([convert_to_graph(atoms, clusters[0]) for atoms in displaced])
    slope = (predictions["energy"][1] - predictions["energy"][2]) / (2 * step)
    assert abs(slope) > 0.02
    assert -(get_forces(predictions)[:6] * direction).sum() == pytest.approx(slope, rel=0.02)
    assert predictions["charge"].shape == (18,)
    with pytest.raises(InputError, match="cannot be a calculator"):
        Calculator(model)
