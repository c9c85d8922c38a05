"""The detection of forces, the reference energies and the metrics. Nothing here is compiled."""

from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from labeled_atoms import ELEMENT_ENERGIES, make_cluster, make_structures

from shardgraph.common.errors import InputError
from shardgraph.graphs import read_inputs
from shardgraph.parallel.machine import parse_target
from shardgraph.train import Regression, read_config
from shardgraph.train.config_loader import flatten_config
from shardgraph.train.planning import select_plan
from shardgraph.train.training.setup import TrainingSetup

BASE_OVERRIDES = ["--data.targets=[energy,forces]", "--model.layers=1"]


def create_setup(graphs, *overrides, named_keys=()):
    config = read_config({}, [*BASE_OVERRIDES, *overrides])
    return TrainingSetup.from_config(config, {"train": graphs, "val": graphs[:2]}, named_keys=named_keys)


def make_graphs(force_name="forces", energy_name="energy"):
    """Returns clusters as NetworkX graphs, which have no cells and whose unit of length is not 1."""
    graphs = []
    for seed in range(4):
        atoms = make_cluster("Cu3Ag2", seed)
        graph = nx.path_graph(len(atoms))
        graph.graph[energy_name] = atoms.get_potential_energy()
        for node, (position, force) in enumerate(zip(atoms.positions, atoms.get_forces(), strict=True)):
            graph.nodes[node].update({"pos": position.tolist(), force_name: force.tolist()})
            graph.nodes[node].update(dict(zip(("fx", "fy", "fz"), force.tolist(), strict=True)))
        graphs.append(graph)
    return graphs


@pytest.fixture(scope="module")
def structures():
    return make_structures(12)


@pytest.fixture(scope="module")
def setup(structures):
    return create_setup(structures)


def test_forces_are_gradients_by_default_and_select_xla(setup):
    config = setup.config
    assert (config.train.energy, config.train.forces, config.train.metric) == ("energy", "forces", "force_rmse")
    assert (config.model.attention, config.model.chains) == ("xla", "xla")
    assert setup.metadata.signature.has_forces


@pytest.mark.parametrize(("force_name", "energy_name"), [("REF_forces", "REF_energy"), ("F", "E"), ("force", "y")])
def test_other_spellings_are_detected(force_name, energy_name):
    train = create_setup(
        make_graphs(force_name, energy_name), f"--data.targets=[{force_name},{energy_name}]"
    ).config.train
    assert (train.forces, train.energy) == (force_name, energy_name)


@pytest.mark.parametrize(
    ("force_name", "overrides", "message"),
    [
        ("forces", ["--data.targets=[forces]"], r"--data.targets=\[energy,forces\].*--train.forces=false"),
        ("forces", ["--data.coordinates=[]"], "no coordinates"),
        ("vectors", ["--data.targets=[energy,vectors]"], "sum to zero.*--train.forces=vectors"),
        ("forces", ["--data.targets=[energy,fx,fy,fz]"], "components of a force"),
        ("forces", ["--train.energy=enrgy"], "Did you mean 'energy'"),
        ("forces", ["--model.chains=numba"], "model.chains is numba.*differentiated twice"),
        ("forces", ["--model.attention=pallas_gpu"], "model.attention is pallas_gpu.*differentiated twice"),
    ],
)
def test_unlearnable_forces_are_rejected(force_name, overrides, message):
    with pytest.raises(InputError, match=message):
        create_setup(make_graphs(force_name), *overrides)


def test_objective_that_changes_the_outputs_is_rejected(structures):
    class Quantiles(Regression):
        output_names = ("low", "high")

    config = read_config({"train": {"objective": Quantiles}}, BASE_OVERRIDES)
    with pytest.raises(InputError, match="changes only the loss and the metrics"):
        TrainingSetup.from_config(config, {"train": structures})


def test_forces_stay_plain_targets_on_request_and_in_runs_that_started_so():
    graphs = make_graphs()
    started_run_keys = list(flatten_config(read_config({})))
    for setup in (create_setup(graphs, "--train.forces=false"), create_setup(graphs, named_keys=started_run_keys)):
        assert setup.task.potential is None
        assert not setup.metadata.signature.has_forces


def test_references_match_least_squares(setup, structures):
    counts = np.array([[atoms.symbols.count(symbol) for symbol in ("Ag", "Cu")] for atoms in structures])
    expected, *_ = np.linalg.lstsq(counts, [atoms.get_potential_energy() for atoms in structures])
    assert setup.task.potential.reference_energies == pytest.approx({"Ag": expected[0], "Cu": expected[1]}, abs=1e-7)
    assert expected == pytest.approx([ELEMENT_ENERGIES["Ag"], ELEMENT_ENERGIES["Cu"]], abs=3)


@settings(max_examples=6)
@given(st.lists(st.sampled_from(["Cu2Ag", "Cu4Ag2", "CuAgAu", "Au2", "Cu3"]), min_size=1, max_size=3))
def test_energies_survive_float32_targets_for_any_rank_of_compositions(formulas):
    structures = [make_cluster(formula, seed) for formula in formulas for seed in range(3)]
    setup = create_setup(structures)
    task, graphs = setup.task, setup.dataset.splits["train"]
    groups = zip(task.groups, setup.training_graphs.groups, strict=True)
    targets = tuple(group.encode_labels(values.labels)[0].astype(np.float32).astype(float) for group, values in groups)
    energies, forces = task.potential.add_references(graphs, task.decode_groups(targets))
    np.testing.assert_allclose(energies[:, 0], [atoms.get_potential_energy() for atoms in structures], 0, 1e-6)
    np.testing.assert_allclose(forces, np.concatenate([atoms.get_forces() for atoms in structures]), 0, 1e-5)


def test_unseen_element_is_named(setup, structures):
    inputs = read_inputs([structures[0], make_cluster("Cu2Au")], setup.metadata.schema)
    ((graph_id, message),) = setup.task.potential.find_unseen_elements(inputs).items()
    assert graph_id == 1
    assert "'Au' is not in the training split" in message
    config = read_config({}, BASE_OVERRIDES)
    with pytest.raises(InputError, match=r"not in the training split.*'Ag', 'Cu'"):
        TrainingSetup.from_config(config, {"train": structures, "val": [make_cluster("Cu2Au")]})


def test_force_metrics_pool_the_labeled_components(setup):
    rng = np.random.default_rng(0)
    energies, forces = setup.dataset.splits["train"].groups
    errors = rng.normal(size=energies.labels.shape), rng.normal(size=forces.labels.shape) * [1, 2, 5]
    predictions = energies.labels + errors[0], forces.labels + errors[1]
    is_labeled = rng.random(forces.labels.shape) < [0.9, 0.5, 0.2]
    graphs = replace(energies, extra_groups=(replace(forces, labels=np.where(is_labeled, forces.labels, np.nan)),))
    assert setup.task.score_graph_set(graphs, predictions).metrics == pytest.approx(
        {
            "force_rmse": np.sqrt(np.mean(errors[1][is_labeled] ** 2)),
            "force_mae": np.abs(errors[1][is_labeled]).mean(),
            "energy_rmse": np.sqrt(np.mean(errors[0] ** 2)),
            "energy_mae": np.abs(errors[0]).mean(),
        }
    )


def test_plan_charges_for_second_derivatives(setup):
    workload = setup.workload.resize_graphs(512, 1)
    config = replace(setup.config, model=replace(setup.config.model, remat="none"))
    with_forces, without_forces = (
        select_plan(config, replace(workload, has_forces=has_forces), parse_target("h100-1"))
        for has_forces in (True, False)
    )
    assert with_forces.peak_bytes > 1.5 * without_forces.peak_bytes
    assert with_forces.estimate.seconds > 1.5 * without_forces.estimate.seconds
