"""A trained potential as an ASE calculator."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import ase.calculators.calculator
import jax
import jax.numpy as jnp
import numpy as np
from ase import Atoms
from ase.stress import full_3x3_to_voigt_6_stress
from jax import Array
from jaxtyping import Float

from shardgraph.common.arithmetic import round_up
from shardgraph.common.errors import InputError
from shardgraph.graphs import GraphSet, read_inputs
from shardgraph.graphs.batching import Batch, pad_graphs
from shardgraph.parallel import Rows, distributed, sharding, start_devices
from shardgraph.parallel.compilation import ExecutableCache
from shardgraph.train.api import load
from shardgraph.train.config import Config
from shardgraph.train.execution.batch_loader import BatchLoader
from shardgraph.train.execution.functional_model import FunctionalModel, Params, extract_params
from shardgraph.train.inference.ensemble import Ensemble
from shardgraph.train.inference.trained_model import TrainedModel
from shardgraph.train.planning import Plan, Workload
from shardgraph.train.planning.devices import create_sharding_context, plan_for_attached_devices

# Structures of similar size share an executable.
_ATOM_COUNT_MULTIPLE = 8


class Calculator(ase.calculators.calculator.Calculator):
    """An ASE calculator of the energy, the forces and the stress. It requires the extra `structures`.

    The results are in the units of the training labels, which ASE expects to be eV and Å. Those of an ensemble are the
    means of its members.

    Args:
        model: A result of `fit` or `load`, or a run directory. It must have `train.energy`, and atomic structures.

    Raises:
        InputError: `model` predicts no energy of atomic structures.
    """

    implemented_properties = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012

    def __init__(self, model: TrainedModel | Ensemble | str | Path) -> None:
        super().__init__()
        if not isinstance(model, TrainedModel | Ensemble):
            model = load(model)
        self._members = [_MemberPotential(member) for member in model.members]
        self._computes_stress = False

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = ase.calculators.calculator.all_changes,
    ) -> None:
        """Fills `results`. ASE calls it when the atoms have changed.

        Args:
            atoms: The structure. By default that of the previous call.
            properties: The stress is computed from the first call that requests it. The others always are.
            system_changes: Not used.
        """
        super().calculate(atoms, properties, system_changes)
        atoms = self.atoms
        assert atoms is not None
        has_volume = atoms.cell.rank == 3
        if "stress" in properties and not has_volume:
            raise ase.calculators.calculator.PropertyNotImplementedError("The stress requires three cell vectors.")
        self._computes_stress |= "stress" in properties
        has_stress = self._computes_stress and has_volume
        self.results = {}
        results = [member.compute_derivatives(atoms, has_stress) for member in self._members]
        energy, forces, strain_gradient = (np.mean(values, axis=0) for values in zip(*results, strict=True))
        self.results = {"energy": float(energy), "free_energy": float(energy), "forces": forces}
        if has_stress:
            self.results["stress"] = full_3x3_to_voigt_6_stress(strain_gradient) / atoms.get_volume()


class _Derivatives(NamedTuple):
    energy: float
    forces: Float[np.ndarray, "atoms 3"]
    strain_gradient: Float[np.ndarray, "3 3"]
    """It lacks the cell's term unless the stress was requested."""


class _MemberPotential:
    """Evaluates one run. The reader runs only if the elements or the cell change, and the planner if the size does."""

    def __init__(self, model: TrainedModel) -> None:
        potential = model.task.potential
        if potential is None or not model.schema.atomistic:
            raise InputError(
                f"{model.run_dir} cannot be a calculator, because it has no train.energy or was not trained on atomic "
                "structures. Train it with the forces preset, on extended XYZ files or ase.Atoms."
            )
        self._model = model
        self._potential = potential
        self._energy_scale = model.task.groups[potential.energy.group].statistics["deviation"][potential.energy.start]
        module = model.module
        self._unplanned_model = FunctionalModel(model.config.model, module.signature, model.config.train.precision)
        self._host_params = jax.device_get(extract_params(module))
        self._compiled_by_size: dict[int, _CompiledEnergy] = {}
        self._structure_key: tuple[bytes, ...] | None = None

    def compute_derivatives(self, atoms: Atoms, has_stress: bool) -> _Derivatives:
        """Returns the energy of `atoms` and its derivatives. That by the cell is computed only if `has_stress`."""
        structure_key = atoms.numbers.tobytes(), atoms.cell.array.tobytes(), atoms.pbc.tobytes()
        # A feature, such as a charge, may have changed too. The reader also reports a position that is not finite.
        needs_reader = bool(self._model.schema.feature_levels) or not np.isfinite(atoms.positions).all()
        if needs_reader or structure_key != self._structure_key:
            self._structure_key = None
            self._read_structure(atoms)
            self._structure_key = structure_key
        positions = atoms.get_positions(wrap=atoms.pbc.any())
        positions -= positions.mean(axis=0)  # float32 is most precise near the origin.
        padded_positions = np.zeros_like(self._batch.node_positions)
        padded_positions[0, : len(atoms)] = positions
        results = self._compiled.run_executable(self._batch._replace(node_positions=padded_positions), has_stress)
        energy, gradients, cell_term = (self._energy_scale * np.asarray(values, np.float64)[0] for values in results)
        gradients = gradients[: len(atoms)]
        return _Derivatives(self._reference_energy + energy, -gradients, positions.T @ gradients + cell_term)

    def _read_structure(self, atoms: Atoms) -> None:
        inputs = read_inputs([atoms], self._model.schema)
        inputs.reject_graphs(self._potential.find_unseen_elements(inputs)).require_valid_records()
        graphs = inputs.graphs
        self._reference_energy = self._potential.compute_offsets(graphs)[0] + self._potential.energy_mean
        size = round_up(len(atoms), _ATOM_COUNT_MULTIPLE)
        if size not in self._compiled_by_size:
            workload = Workload.from_graphs(graphs, self._unplanned_model, training=False)
            workload = replace(workload, n_node=np.array([size]), has_forces=True)
            plan = _plan_single_graph(replace(self._model.config, model=self._unplanned_model.config), workload)
            self._compiled_by_size[size] = _CompiledEnergy(plan, self._unplanned_model, self._host_params)
        self._compiled = self._compiled_by_size[size]
        self._batch = self._compiled.pad_graph(graphs)


class _CompiledEnergy:
    """The executables of one bucket, with and without the derivative by the cell, and their parameters."""

    def __init__(self, plan: Plan, unplanned_model: FunctionalModel, host_params: Params) -> None:
        self._model = FunctionalModel(plan.config.model, unplanned_model.signature, unplanned_model.precision)
        self._buckets = plan.buckets
        self._context = context = create_sharding_context(plan)
        self._params = context.put_global_arrays(sharding.REPLICATED, host_params)
        in_specs = sharding.REPLICATED, sharding.BATCH_SPECS
        out_specs = sharding.GRAPH_SPEC, sharding.LEVEL_SPECS["node"], sharding.GRAPH_SPEC
        self._executables = {
            has_stress: ExecutableCache(
                context.jit_shard_map(
                    partial(self._differentiate_energy, has_stress), in_specs, out_specs, replicate_outputs=True
                ),
                context,
            )
            for has_stress in (False, True)
        }

    def pad_graph(self, graphs: GraphSet) -> Batch:
        """Returns this process's shard of the batch that holds the only one of `graphs`."""
        loader = BatchLoader(graphs, self._buckets, self._context)
        return pad_graphs(graphs, *loader.get_local_batch(np.arange(1), self._buckets.shapes[-1]))

    def run_executable(self, batch: Batch, has_stress: bool) -> tuple[Array, Array, Array]:
        """Returns the result of `_differentiate_energy` for `batch`, a result of `pad_graph`."""
        arguments = self._params, self._context.put_local_arrays(sharding.BATCH_SPECS, batch)
        executables = self._executables[has_stress]
        executables.start_compilation("energy", *arguments)
        return executables["energy"](*arguments)

    def _differentiate_energy(
        self, has_stress: bool, rows: Rows, params: Params, batch: Batch
    ) -> tuple[Array, Array, Array]:
        """Returns the standardized energy, its gradient by the positions, and that by a strain of only the cell."""

        def compute_energies(positions: Array, strain: Array) -> Array:
            cells = jnp.asarray(batch.cells)
            if has_stress:
                cells += jnp.matmul(cells, strain, precision="highest")
            module = self._model.bind_params(params)
            return module.compute_energy(batch._replace(node_positions=positions, cells=cells), rows=rows)

        energies, vjp_fn = jax.vjp(compute_energies, batch.node_positions, jnp.zeros((len(batch.n_node), 3, 3)))
        # The energy is replicated over the pair axis, and a gradient is that of the sum over the devices.
        gradients, strain_gradients = vjp_fn(jnp.full_like(energies, 1 / rows.devices))
        return energies, gradients, rows.sum(strain_gradients)


def _plan_single_graph(config: Config, workload: Workload) -> Plan:
    """Returns a plan on one CPU device if `config` leaves the mesh open, because simulated devices add collectives."""
    mesh = config.mesh
    is_open = (mesh.data, mesh.pair, mesh.cpu_devices) == (None, None, None) and distributed.get_process_count() == 1
    if is_open and start_devices(mesh)[0].platform == "cpu":
        config = replace(config, mesh=replace(mesh, data=1, pair=1))
    return plan_for_attached_devices(config, workload)
