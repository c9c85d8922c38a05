"""XYZ, CIF and MD17 files, `ase.Atoms`, and hydrogens in SDF."""

import gzip
import sys

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from rdkit import Chem
from rdkit.Chem import AllChem

from shardgraph.graphs import DataConfig, InputError, load_dataset, read_inputs

WATER = """3
Lattice="9 0 0 0 9 0 0 0 9" Properties=species:S:1:pos:R:3:forces:R:3 energy=-17660.461737861464 pbc="F F F"
O 0 0 0 0.1 0.2 0.3
H 0.96 0 0 0.4 0.5 0.6
H 0 8.5 0 0.7 0.8 0.9
"""
COPPER = """1
Lattice="3 0 0 6 3 0 0 0 4" Properties=species:S:1:pos:R:3:forces:R:3 energy=-3.5
Cu 0 0 0 0 0 0
"""
ROCK_SALT = """data_NaCl
_cell_length_a 5.64(1)
_cell_length_b 5.64
_cell_length_c 5.64
_cell_angle_alpha 90
_cell_angle_beta 90
_cell_angle_gamma 90
_symmetry_space_group_name_H-M 'F m -3 m'
_symmetry_cell_setting cubic
_band_gap 8.5
loop_
_atom_site_label
_atom_site_fract_x
_atom_site_fract_y
_atom_site_fract_z
_atom_site_occupancy
Na1 0 0 0 1
Cl1 0.5 0.5 0.5 1.0
"""


def load_path(path, *targets, **options):
    return load_dataset(DataConfig(path=path, targets=list(targets or ["energy"]), **options))


def get_arrays(dataset):
    return dataset.all_graphs.packed.take(dataset.all_graphs.ids)


def test_xyz_has_labels_coordinates_and_cells_but_only_elements_as_features(write_file):
    dataset = load_path(write_file("train.xyz", WATER + COPPER).parent, "energy", "forces", val_fraction=0)
    schema, arrays = dataset.schema, get_arrays(dataset)
    assert (schema.nodes.names, schema.atomistic, schema.length) == (["element"], True, 1)
    assert sorted(schema.nodes.categories["element"]) == ["Cu", "H", "O"]
    energies, forces = (group.labels for group in dataset.all_graphs.groups)
    assert energies.tolist() == [[-17660.461737861464], [-3.5]]
    assert forces.tolist() == [[0.1, 0.2, 0.3], [0.4, 0.5, 0.6], [0.7, 0.8, 0.9], [0, 0, 0]]
    assert not arrays["cells"][0].any()
    assert sorted(np.linalg.norm(arrays["cells"][1], axis=1)) == [3, 3, 4]
    assert np.linalg.norm(arrays["node_positions"][2] - arrays["node_positions"][0]) == pytest.approx(8.5)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n1\n", "\n\n\n 1 \n") + "\n\n",
        lambda text: text.replace("Lattice", "lattice").replace('pbc="F F F"', 'PBC="f f f"').replace("Cu ", "CU\t"),
        lambda text: text.replace('"3 0 0 6 3 0 0 0 4"', '[[3, 0, 0], [6, 3, 0], [0, 0, 4]] stress="1 2 3 4 5 6"'),
        lambda text: text.replace("\nO ", "\n8 ").replace("energy=", "Energy = ").rstrip(),
    ],
)
def test_xyz_dialect_does_not_change_the_dataset(write_file, rewrite):
    text = WATER + COPPER + WATER.replace("0.96", "0.9")
    path = write_file("dialect.EXTXYZ.gz", gzip.compress(rewrite(text).encode()))
    assert load_path(path).fingerprint == load_path(write_file("clean.xyz", text)).fingerprint


def test_cell_changes_the_fingerprint_and_the_hash_of_a_graph(write_file):
    first, second = (
        load_path(write_file("my.xyz", WATER + COPPER + COPPER.replace(' 4"', f' {length}"'))) for length in (4, 5)
    )
    assert first.fingerprint != second.fingerprint
    assert (len(set(first.item_hashes.hashes)), len(set(second.item_hashes.hashes))) == (2, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WATER[: WATER.rindex("H")], r"frame 2 \(line 4\) of my.xyz is truncated: it declares 3 atoms, but has 2"),
        (WATER[: WATER.rindex("H")] + COPPER, r"frame 2 \(line 4\) of my.xyz is truncated"),
        (WATER[:-9], r"frame 2 \(line 4\) of my.xyz: the frame is truncated: atom 2 has 5 values"),
        (WATER.replace("3", "2", 1), r"line 8 of my.xyz must be the atom count .* frame 2"),
        ('1\nenergy=1 pbc="T T T"\nH 0 0 0\n', r"frame 2 \(line 4\) of my.xyz: the cell is missing"),
        (COPPER.replace('0 0 4"', '0 0 0"'), "frame 2 .* the cell is missing"),
        (COPPER.replace('0 0 4"', '3 3 0"'), "frame 2 .* linearly independent"),
        (COPPER.replace('0 0 4"', '0 0 0.01"'), "frame 2 .* 0.01 Å thick"),
        (COPPER.replace("Cu", "Qq"), "frame 2 .* 'Qq' is not a chemical symbol"),
        (COPPER.replace("Cu 0", "Cu nan"), "frame 2 .* atom 0 has no finite position"),
        (COPPER.replace("forces:R:3", "forces:R:999999999"), "frame 2 .* has 7 values"),
        ("0\n\n", "frame 2 .* has no atoms"),
        (COPPER.replace(":pos:", ":xyz:"), "frame 2 .* must have pos"),
    ],
)
def test_invalid_frame_is_named(write_file, text, message):
    with pytest.raises(InputError, match=message):
        load_path(write_file("my.xyz", COPPER + text))


def test_qm9_files_have_named_properties(write_file):
    for index in range(3):
        values = "\t".join(str(index + column / 16) for column in range(15))
        atom_lines = f"C\t0\t0\t0\t-0.5\nO\t1.{index}\t2.5*^-6\t0\t0.5\n"
        path = write_file(
            f"qm9/{index}.xyz", f"2\ngdb {index}\t{values}\t\n{atom_lines}1.5\t2.5\nCO\tCO\t\nInChI=1S/a\tb\n"
        )
    gaps, charges = load_path(path.parent, "gap", "mulliken_charge").all_graphs.groups
    assert gaps.labels.ravel().tolist() == [7 / 16, 23 / 16, 39 / 16]
    assert charges.labels.ravel().tolist() == [-0.5, 0.5] * 3


def test_file_names_give_the_splits(write_file):
    write_file("set/train_300K.xyz.gz", gzip.compress((WATER + COPPER).encode()))
    write_file("set/isolated_atoms.xyz", COPPER)
    write_file("set/notes.txt", 'An "unclosed quote,\n"in prose')
    directory = write_file("set/my-test.extxyz", WATER).parent
    dataset = load_path(directory, val_fraction=0)
    assert {name: len(graphs) for name, graphs in dataset.splits.items()} == {"train": 2, "test": 1}
    assert any("isolated_atoms.xyz" in note for note in dataset.notes)
    write_file("set/train_600K.xyz", WATER)
    with pytest.raises(InputError, match="two sets of train files"):
        load_path(directory)


def test_xyz_files_beside_tables_of_splits_are_ignored(write_file):
    write_file("set/train.xyz", WATER)
    write_file("set/test_300K.xyz", WATER)
    dataset = load_path(write_file("set/train.csv", "smiles,energy\nCC,0.5\nCO,1.5\n").parent, val_fraction=0)
    assert {name: len(graphs) for name, graphs in dataset.splits.items()} == {"train": 2}


def test_atoms_equal_their_xyz_file(tmp_path):
    structures = [bulk("Cu", cubic=True), molecule("H2O"), bulk("Al")]
    for index, atoms in enumerate(structures):
        atoms.positions = atoms.positions.round(4)
        atoms.calc = SinglePointCalculator(atoms, energy=index + 0.5, forces=np.full((len(atoms), 3), index / 4))
    ase.io.write(tmp_path / "my.xyz", structures)
    dataset = load_dataset(DataConfig(targets=["energy", "forces"]), structures)
    assert dataset.fingerprint == load_path(tmp_path / "my.xyz", "energy", "forces").fingerprint
    assert read_inputs(structures[1], dataset.schema).graphs.n_node.tolist() == [3]
    with pytest.raises(InputError, match=r"all ase\.Atoms, but one has the type str"):
        read_inputs([structures[0], "CCO"], dataset.schema)


def test_shared_calculator_labels_only_the_structure_that_it_computed():
    structures, calculator = [bulk("Cu", a=3.5), bulk("Cu", a=3.7)], EMT()
    for atoms in structures:
        atoms.calc = calculator
        energy = atoms.get_potential_energy()
    dataset = load_dataset(DataConfig(targets=["energy"], task="regression", val_fraction=0), {"train": structures})
    np.testing.assert_array_equal(dataset.all_graphs.labels, [[np.nan], [energy]])


def test_cells_survive_several_chunks(monkeypatch):
    monkeypatch.setattr("shardgraph.graphs.readers.shared.file_io.RECORDS_PER_CHUNK", 2)
    structures = [Atoms("H", cell=[2 + index] * 3, pbc=True, info={"y": index / 3}) for index in range(5)]
    cells = get_arrays(load_dataset(DataConfig(), structures))["cells"]
    assert np.abs(cells).max(axis=(1, 2)).tolist() == [2, 3, 4, 5, 6]


@pytest.mark.parametrize("names", [("z", "R", "E", "F"), ("nuclear_charges", "coords", "energies", "forces")])
def test_md17_archive(tmp_path, names):
    rng = np.random.default_rng(0)
    positions, forces = rng.normal(size=(2, 3, 3, 3))
    energies = np.array([-97196.25, -97197.5, -97195.125]).reshape((3, 1) if "E" in names else 3)
    arrays = dict(zip(names, (np.uint8([8, 1, 1]), positions, energies, forces), strict=True))
    np.savez(tmp_path / "my.npz", **arrays, name=b"water", notes=np.array([{}], object))
    dataset = load_path(tmp_path / "my.npz", "energy", "forces")
    assert dataset.all_graphs.labels.ravel().tolist() == energies.ravel().tolist()
    np.testing.assert_array_equal(dataset.all_graphs.groups[1].labels, forces.reshape(9, 3))
    centered = positions - positions.mean(axis=1, keepdims=True)
    np.testing.assert_allclose(get_arrays(dataset)["node_positions"], centered.reshape(9, 3), atol=1e-6)
    for split in ("train", "test"):
        np.savez(tmp_path / f"water_ccsd-{split}.npz", **arrays)
    assert len(load_path(tmp_path).splits["test"]) == 3
    for name, values, message in [(names[3], forces[:2], "has shape"), (names[1], positions.astype(object), "objects")]:
        np.savez(tmp_path / "my.npz", **arrays | {name: values})
        with pytest.raises(InputError, match=message):
            load_path(tmp_path / "my.npz")


def test_cif_applies_symmetry_and_reads_requested_tags(write_file):
    text = "data_global\n_journal_year 1920\n" + ROCK_SALT + ROCK_SALT.replace("8.5", "7.5") * 2
    dataset = load_path(write_file("my.cif", text.replace("\n", "\r\n")), "band_gap")
    assert dataset.all_graphs.n_node.tolist() == [8, 8, 8]
    assert dataset.all_graphs.labels.tolist() == [[8.5], [7.5], [7.5]]
    np.testing.assert_allclose(np.linalg.norm(get_arrays(dataset)["cells"][0], axis=1), 5.64)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ROCK_SALT.replace("_cell_length_b 5.64\n", ""), "data_NaCl of my.cif: the cell is missing.*_cell_length_b"),
        (ROCK_SALT[:-8], "my.cif is truncated"),
        (ROCK_SALT[: ROCK_SALT.index("loop_")], "data_NaCl of my.cif: the atom sites are missing"),
        (ROCK_SALT.replace("0.5 1.0", "0.5 0.5"), "data_NaCl of my.cif: site 2 has the occupancy 0.5"),
    ],
)
def test_invalid_cif_is_named(write_file, text, message):
    with pytest.raises(InputError, match=message):
        load_path(write_file("my.cif", text), "band_gap")


@pytest.mark.parametrize(
    ("parent", "tables"),
    [
        ("", {"id_prop.csv": "3,0.5\n1,1.5\n2,2.5\n"}),
        ("cifs", {"labels.tsv": "material\ty\n3.cif\t0.5\n1.cif\t1.5\ncifs/2.cif\t2.5\n"}),
        ("", {"train.csv": "id,y\n3,0.5\n1,1.5\n", "test.csv": "id,y\n2,2.5\n"}),
    ],
)
def test_table_labels_the_files_that_it_names(write_file, tmp_path, parent, tables):
    for name, text in tables.items():
        write_file(f"set/{name}", text)
    write_file("set/atom_init.json", "{}")
    (tmp_path / "set" / parent).mkdir(exist_ok=True)
    for atom_count in range(1, 5):
        ase.io.write(tmp_path / "set" / parent / f"{atom_count}.cif", bulk("Cu").repeat((atom_count, 1, 1)))
    dataset = load_path(tmp_path / "set", "y")
    assert dataset.all_graphs.n_node.tolist() == [3, 1, 2]
    assert dataset.all_graphs.labels.tolist() == [[0.5], [1.5], [2.5]]
    assert dataset.has_given_split == (len(tables) > 1)
    assert read_inputs(tmp_path / "set", dataset.schema).graphs.n_node.tolist() == [3, 1, 2, 4]
    (tmp_path / "set" / parent / "1.cif").unlink()
    with pytest.raises(InputError, match=r"line \d of .* names '1.*no such file"):
        load_path(tmp_path / "set", "y")


@pytest.mark.parametrize(("options", "atom_count"), [({}, 9), ({"version": 2}, 3), ({"coordinates": []}, 3)])
def test_3d_sdf_retains_hydrogens_if_coordinates_are_used(write_file, options, atom_count):
    ethanol = Chem.AddHs(Chem.MolFromSmiles("CCO"))
    AllChem.EmbedMolecule(ethanol, randomSeed=0)
    path = write_file("my.sdf", "".join(f"{Chem.MolToMolBlock(ethanol)}> <y>\n{y}.5\n\n$$$$\n" for y in range(3)))
    dataset = load_path(path, "y", **options)
    assert dataset.all_graphs.n_node.tolist() == [atom_count] * 3
    assert read_inputs(path, dataset.schema).graphs.n_node.tolist() == [atom_count] * 3


def test_missing_extra_is_named(monkeypatch, write_file):
    for name in [name for name in sys.modules if name.startswith("shardgraph.graphs.readers.structures")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "ase", None)
    with pytest.raises(InputError, match=r"pip install 'shardgraph\[structures\]'"):
        load_path(write_file("other.xyz", WATER))


def test_3bpa_is_read_as_published(public_data_directory):
    path = public_data_directory / "3bpa" / "train_300K.xyz.gz"
    if not path.exists():
        pytest.skip("requires 3BPA")
    dataset = load_path(path)
    assert dataset.all_graphs.n_node.tolist() == [27] * 500
    assert dataset.all_graphs.labels[0, 0] == ase.io.read(path, 0).get_potential_energy()
    assert not get_arrays(dataset)["cells"].any()
