"""The radial encoding against ASE's neighbor list, its derivatives, and the invariance of crystals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, make_supercell, molecule
from ase.neighborlist import neighbor_list
from flax import nnx

from shardgraph.common.class_spec import ClassSpec
from shardgraph.graphs import DataConfig, InputError, load_dataset
from shardgraph.graphs.batching import Shape, pad_graphs
from shardgraph.models import GraphTransformer, ModelConfig, Signature
from shardgraph.models.encodings.distance import encode_distance
from shardgraph.models.encodings.radial import encode_radial
from shardgraph.models.periodic_images import sum_periodic_images
from shardgraph.models.structure import GraphStructure
from shardgraph.parallel import MeshConfig, Rows, make_mesh, sharding

CUTOFF = 5.0
CHANNELS = 8


def load_structures(structures):
    for index, atoms in enumerate(structures):
        atoms.info["y"] = index + 0.5
    return load_dataset(DataConfig(targets=["y"]), {"train": structures})


def make_padded_batch(dataset, node_count):
    graph_count = len(dataset.all_graphs)
    return pad_graphs(dataset.all_graphs, range(graph_count), Shape(graph_count + 1, node_count, 1))


def make_random_structure(rng):
    """Returns unwrapped atoms in a skewed cell, which is thinner than the cutoff along some periodic axes."""
    shear = np.eye(3) + np.triu(rng.integers(-2, 3, (3, 3)), 1)
    cell = shear @ (np.diag(rng.uniform(2, 7, 3)) + rng.uniform(-0.5, 0.5, (3, 3)))
    pbc = rng.random(3) < 0.7
    atom_count = rng.integers(1, 7)
    fractions = rng.random((atom_count, 3)) * np.where(pbc, 1, 0.3) + pbc * rng.integers(-4, 5, (atom_count, 3))
    return Atoms(rng.choice(["H", "C", "O"], atom_count), fractions @ cell, cell=cell, pbc=pbc)


@pytest.fixture(scope="module")
def structures():
    rng = np.random.default_rng(0)
    slab = fcc111("Al", (1, 1, 3))  # It has no third cell vector.
    return [bulk("Cu"), slab, molecule("CH4"), *(make_random_structure(rng) for _ in range(20))]


@pytest.fixture(scope="module")
def batch(structures):
    return make_padded_batch(load_structures(structures), 8)


@jax.jit
def encode_batch(batch):
    return encode_radial(GraphStructure(batch, Rows()), CHANNELS, jnp.float32, CUTOFF)


def test_envelope_is_summed_over_the_neighbors_that_ase_finds(structures, batch):
    expected = np.zeros((len(structures) + 1, 8, 8))
    for index, atoms in enumerate(structures):
        rows, columns, distances = neighbor_list("ijd", atoms, CUTOFF)
        np.add.at(expected[index], (rows, columns), (1 - (distances / CUTOFF) ** 4) ** 3)
    assert expected[0, 0, 0] > 10
    np.testing.assert_allclose(encode_batch(batch)[0], expected, rtol=1e-4, atol=2e-5)


@pytest.mark.slow
def test_encoding_and_gradient_match_with_sharded_rows(batch):
    def compute_gradient(rows, batch):
        def compute_loss(positions):
            structure = GraphStructure(batch._replace(node_positions=positions), rows)
            encoded = encode_radial(structure, CHANNELS, jnp.float32, CUTOFF)
            return jnp.sin(encoded).sum(), encoded

        return jax.grad(compute_loss, has_aux=True)(batch.node_positions)

    context = sharding.ShardingContext(make_mesh(MeshConfig(data=1, pair=4)))
    specs = sharding.LEVEL_SPECS["node"], sharding.PAIR_STATE_SPEC
    actual = context.jit_shard_map(compute_gradient, (sharding.BATCH_SPECS,), specs)(batch)
    for values, expected in zip(actual, jax.jit(lambda batch: compute_gradient(Rows(), batch))(batch), strict=True):
        assert np.abs(expected).max() > 1
        np.testing.assert_allclose(values, expected, atol=1e-4, equal_nan=False)


@pytest.mark.slow
def test_first_and_second_derivatives_match_finite_differences():
    """Two atoms coincide, two are exactly at the cutoff, and the padding is NaN."""
    crystal = Atoms("H3", [[0, 0, 0], [0, 0, 0], [1, 0.5, 0.3]], cell=[[3, 0, 0], [1, 4, 0], [0, 1, 6]], pbc=True)
    batch = make_padded_batch(load_structures([crystal, Atoms("H2", [[0, 0, 0], [CUTOFF, 0, 0]])]), 4)
    batch.node_positions[:, 3] = np.nan
    rng = np.random.default_rng(0)
    with jax.enable_x64():
        point = batch.node_positions.astype(np.float64), batch.cells.astype(np.float64)
        direction = rng.normal(size=point[0].shape), rng.normal(size=point[1].shape) * point[1].any(-1, keepdims=True)

        def compute_energy(step):
            positions, cells = (x + step * dx for x, dx in zip(point, direction, strict=True))
            structure = GraphStructure(batch._replace(node_positions=positions, cells=cells), Rows())
            return jnp.sin(encode_radial(structure, CHANNELS, jnp.float64, CUTOFF)).sum()

        compute_derivatives = jax.jit(lambda step: jax.jvp(jax.value_and_grad(compute_energy), (step,), (1.0,)))
        before, ((_, slope), (_, curvature)), after = (compute_derivatives(step) for step in (-1e-6, 0.0, 1e-6))
        differences = (np.array(after[0]) - np.array(before[0])) / 2e-6
    np.testing.assert_allclose([slope, curvature], differences, rtol=1e-4, equal_nan=False)


def test_vector_function_is_summed_over_images():
    dataset = load_structures([Atoms("H2", [[0, 0, 0], [1, 0, 0]], cell=[3, 0, 0], pbc=[True, False, False])])

    @jax.jit
    def sum_displacements(batch):
        return sum_periodic_images(lambda x: x * (abs(x) < 2.5), GraphStructure(batch, Rows()), 2.5, jnp.float32)

    sums = sum_displacements(make_padded_batch(dataset, 2))
    np.testing.assert_allclose(sums[0, 0], [[0, 1 - 2], [2 - 1, 0]], atol=1e-6)


def test_cutoff_is_rejected_without_atomic_structures(batch):
    with pytest.raises(InputError, match=r"model\.cutoff is 4"):
        jax.eval_shape(lambda: encode_distance(GraphStructure(batch._replace(cells=None), Rows()), 8, jnp.float32, 4.0))


@pytest.mark.parametrize("is_local", [pytest.param(False, marks=pytest.mark.slow), True])
def test_crystal_prediction_is_invariant_to_the_choice_of_cell(is_local):
    crystal = bulk("ZnO", "wurtzite", a=3.25, c=5.2)
    crystal.rattle(0.2, seed=0)
    shifted, rotated, strained = crystal.copy(), crystal.copy(), crystal.copy()
    shifted.translate([1.3, -20.7, 2.9])
    rotated.rotate(40, [1, 2, 3], rotate_cell=True)
    strained.set_cell(1.1 * crystal.cell, scale_atoms=True)
    sheared = make_supercell(crystal, [[1, 3, 0], [0, 1, 0], [-2, 0, 1]])
    supercells = [crystal.repeat((2, 1, 2)), make_supercell(crystal, [[1, 1, 0], [-1, 2, 0], [0, 0, 1]])]
    dataset = load_structures([crystal, shifted, rotated, sheared, *supercells, strained])
    classes = {"block": "LocalBlock", "head": "MeanHead"} if is_local else {}
    specs = {key: ClassSpec(f"shardgraph.models.local.{name}") for key, name in classes.items()}
    config = ModelConfig(2, 16, 4, 2, random_walk_steps=0, shortest_path_hops=0, chains="xla", **specs)
    predict = jax.jit(lambda batch: GraphTransformer(config, Signature.of(dataset), rngs=nnx.Rngs(0))(batch))
    outputs = np.asarray(predict(make_padded_batch(dataset, 16)))[:-1, 0]
    assert (np.abs(outputs - outputs[0]) < 2e-6).tolist() == [True] * 4 + [is_local] * 2 + [False], outputs
