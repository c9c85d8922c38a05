"""The XYZ writer, whose output ASE reads back."""

import ase.io
import numpy as np
import pytest
from ase.build import bulk, molecule
from ase.calculators.singlepoint import SinglePointCalculator

from shardgraph.graphs import DataConfig, InputError, load_dataset, read_inputs
from shardgraph.graphs.writers.xyz import open_frame_writer

FRAMES = r"""2
Lattice="9 0 0 0 9 0 0 0 9" id=007 note="a \"b\" pred_energy=1" pred_energy=2.5 Properties=species:S:1:pos:R:3:forces:R:3:pred_forces:R:1 energy=-1.123456789012 flag pbc="F F F"
H 0 0 0.123456789012 1 2 3 7
H 0 0 1 4 5 6 8
1
pbc="T T T"
H 0 0 0
1
it's plain text
Xe 0 0 0 extra
"""  # noqa: E501


@pytest.fixture(scope="module")
def schema():
    structures = [molecule("H2"), molecule("H2O")]
    for index, atoms in enumerate(structures):
        atoms.calc = SinglePointCalculator(atoms, energy=index + 0.5, forces=atoms.positions)
    return load_dataset(DataConfig(targets=["energy", "forces"], val_fraction=0), {"train": structures}).schema


def write_predictions(source, schema, path):
    inputs = read_inputs(source, schema)
    forces = np.arange(3.0 * inputs.graphs.n_node.sum()).reshape(-1, 3) / 3
    energies = {"pred_energy": -17660.461737861464 + np.arange(len(inputs.graphs))}
    with open_frame_writer(path) as append_frames:
        append_frames(inputs, [energies, {f"pred_forces_{axis}": forces[:, axis] for axis in range(3)}])
    return ase.io.read(path, ":"), forces


def test_xyz_input_is_retained_with_predictions_and_errors(write_file, schema, tmp_path):
    (first, invalid, plain), forces = write_predictions(write_file("in.xyz", FRAMES), schema, tmp_path / "out.xyz")
    assert [first.info["pred_energy"], plain.info["pred_energy"]] == [-17660.461737861464, -17659.461737861464]
    np.testing.assert_array_equal(np.vstack([first.arrays["pred_forces"], plain.arrays["pred_forces"]]), forces)
    assert (first.get_potential_energy(), first.positions[0, 2]) == (-1.123456789012, 0.123456789012)
    assert first.get_forces().tolist() == [[1, 2, 3], [4, 5, 6]]
    assert (first.cell[0, 0], first.pbc.any(), first.info["flag"]) == (9, False, True)
    assert (first.info["note"], first.info["input_pred_energy"]) == ('a "b" pred_energy=1', 2.5)
    assert first.arrays["input_pred_forces"].tolist() == [7, 8]
    assert " id=007 " in (tmp_path / "out.xyz").read_text()
    assert "the cell is missing" in invalid.info["error"]
    assert "pred_energy" not in invalid.info
    assert (plain.info["comment"], plain.arrays["unnamed"].tolist()) == ("it's plain text", ["extra"])
    assert "Xe" in plain.info["warning"]


def test_atoms_are_written_with_their_results(schema, tmp_path):
    atoms = bulk("Cu", cubic=True)
    atoms.info["source"] = "my run"
    atoms.calc = SinglePointCalculator(atoms, energy=1.5, forces=np.ones((4, 3)), stress=np.arange(6.0))
    (actual,), forces = write_predictions([atoms], schema, tmp_path / "out.extxyz.gz")
    assert actual == atoms
    assert (actual.get_potential_energy(), actual.info["source"]) == (1.5, "my run")
    np.testing.assert_array_equal(actual.get_stress(), np.arange(6))
    np.testing.assert_array_equal(actual.get_forces(), 1)
    np.testing.assert_array_equal(actual.arrays["pred_forces"], forces)
    assert "pred_energy" not in atoms.info


def test_other_inputs_are_rejected_without_a_partial_file(load_text, tmp_path):
    inputs = read_inputs("CCO", load_text("smiles,y\nCC,0.5\nCO,1.5\nCN,2.5\n").schema)
    with pytest.raises(InputError, match="requires atomic structures"), open_frame_writer(tmp_path / "a.xyz") as append:
        append(inputs, [{"pred_y": np.zeros(1)}])
    assert not (tmp_path / "a.xyz").exists()
