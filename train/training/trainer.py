"""Holds the training state on its devices, and dispatches the steps that update it."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from shardgraph.graphs.batching import Sampler, Shape
from shardgraph.parallel import sharding
from shardgraph.parallel.compilation import MAX_IN_FLIGHT_CALLS
from shardgraph.train.execution.batch_loader import BatchLoader
from shardgraph.train.execution.functional_model import FunctionalModel, Params
from shardgraph.train.execution.optimizer import Hyperparameters, compute_learning_rate
from shardgraph.train.execution.train_step import LabeledBatch, StepMetrics, TrainState
from shardgraph.train.persistence.checkpoints import CheckpointReader
from shardgraph.train.planning import Plan
from shardgraph.train.training.run_cache import Executables
from shardgraph.train.training.setup import TrainingSetup

Microbatches = list[tuple[Shape, LabeledBatch]]

_TREE_NAMES = ("weights", "optimiser", "average")
"""The checkpoint subdirectories of the parameters, the optimizer state and the EMA: the state's fields, in order."""
# Dispatching ahead of a longer step gains nothing, and would delay a request to stop.
_LONG_STEP_SECONDS = 0.5


class Trainer:
    """Compiles and runs the training steps of one run.

    Args:
        setup: The dataset and the task.
        plan: The planned config and buckets.
        model: The model to train.
        sharding_context: The mesh that `plan` selects.
        executables: Those of an earlier run with the same computation. By default, new ones are compiled.
    """

    state: TrainState

    def __init__(
        self,
        setup: TrainingSetup,
        plan: Plan,
        model: FunctionalModel,
        sharding_context: sharding.ShardingContext,
        executables: Executables | None = None,
    ) -> None:
        config = plan.config
        executables = executables or Executables.create(
            setup, config, model, sharding_context, bool(config.model.dropout)
        )
        self.sampler = Sampler.from_node_counts(
            setup.training_graphs.n_node, config.train.batch_size, config.run.seed, config.train.subsample_nodes
        )
        self.loader = BatchLoader(setup.training_graphs, plan.buckets, sharding_context)
        self.total_steps = config.train.get_total_steps(self.sampler.steps_per_epoch)
        self.step = executables.step
        self.predictor = executables.predictor
        self.has_long_steps = plan.estimate.seconds > _LONG_STEP_SECONDS
        self._optim_config = config.optim
        self._seed = np.uint32(config.run.seed)
        self._keep_probability = np.float32(1 - config.model.dropout) if executables.has_dropout else None
        self._task = setup.task
        self._sharding_context = sharding_context
        self._step_sampler = setup.step_sampler
        self._caches_encodings = plan.largest_shard.workload.caches_encodings
        self._pending_losses: deque[jax.Array] = deque()
        self._accumulate = executables.accumulate
        self._update = executables.update

    @cached_property
    def _abstract_state(self) -> TrainState:
        return self.step.create_state.eval_shape(self._seed)

    @cached_property
    def _abstract_accumulator(self) -> Any:
        return self.step.create_accumulator.eval_shape()

    def get_gradient_arguments(self, shape: Shape) -> tuple[Any, ...]:
        """Returns abstract arguments of the gradient computation for the bucket `shape`, to compile against."""
        abstract_labels = self.loader.get_abstract_labels(self._task, shape)
        batch = LabeledBatch(
            self.loader.get_abstract_batch(shape), pairs=self.loader.get_abstract_pairs(shape), **abstract_labels
        )
        if self._caches_encodings:
            batch = batch._replace(encoded=self.predictor.encoding_cache.compute_encodings.eval_shape(batch.batch))
        return (
            self._abstract_state.params,
            self._abstract_accumulator,
            batch,
            np.zeros(2, np.uint32),
            self._keep_probability,
        )

    def get_update_arguments(self) -> tuple[Any, ...]:
        """Returns abstract arguments of the optimizer update, to compile against."""
        requests = jax.ShapeDtypeStruct((self._sharding_context.mesh.size,), np.int32)
        return self._abstract_state, self._abstract_accumulator, self._get_hyperparameters(1), requests

    def start(self, checkpoints: CheckpointReader | None = None, step: int = 0) -> None:
        """Compiles every executable, and restores the state of `step` from `checkpoints` or initializes it."""
        self._update.start_compilation("update", *self.get_update_arguments())
        for shape in reversed(self.loader.buckets.shapes):
            self._accumulate.start_compilation(shape, *self.get_gradient_arguments(shape))
        self._accumulator = self.step.create_accumulator()
        if checkpoints and step:
            trees = checkpoints.restore(step, _name_trees(self._abstract_state))
            trees = dict(zip(_TREE_NAMES, self._abstract_state, strict=True)) | trees  # Adds those without arrays.
            self.state = self.replicate(TrainState(*(trees[name] for name in _TREE_NAMES)))
        else:
            self.state = self.step.create_state(self._seed)
        self._accumulate.wait_until_compiled()
        self._update.wait_until_compiled()

    def get_checkpoint_trees(self) -> dict[str, Any]:
        """Returns the state by checkpoint subdirectory."""
        return _name_trees(self.state)

    def set_params(self, params: Params) -> None:
        """Replaces the parameters and their EMA with `params`."""

        def copy_to_devices() -> Params:  # The update donates both trees, so they must not share buffers.
            return self.replicate(jax.tree.map(np.array, params))

        _, opt_state, ema_params = self.state
        self.state = TrainState(copy_to_devices(), opt_state, copy_to_devices() if ema_params else None)

    def get_learning_rate(self, step: int) -> float:
        """Returns the learning rate of `step`."""
        return compute_learning_rate(self._optim_config, step, self.total_steps)

    def load_microbatches(self, step: int) -> Microbatches:
        """Returns the inputs of `step` on the devices. It may be called from another thread."""
        loader = self.loader
        graph_ids = self.sampler.sample_ids(step)
        sorted_ids = np.sort(graph_ids)
        if self._step_sampler:
            loader = replace(loader, graphs=self._step_sampler.sample_batch(sorted_ids, int(self._seed), step))
        microbatches = []
        for shape, ids in loader.buckets.split_into_microbatches(graph_ids):
            if self._step_sampler:  # The sampled graph set holds only this step's graphs.
                ids = np.searchsorted(sorted_ids, ids)
            labels = loader.load_labels(self._task, ids, shape)
            batch = LabeledBatch(loader.load_batch(ids, shape), pairs=loader.load_pairs(ids, shape), **labels)
            microbatches.append((shape, batch))
        return microbatches

    def run_step(
        self, step: int, microbatches: Microbatches, get_request: Callable[[], int] = lambda: 0
    ) -> StepMetrics:
        """Dispatches a step without waiting for it.

        Args:
            step: The number of the step, from 1.
            microbatches: Its inputs.
            get_request: Called as late as possible. The step's metrics hold its maximum over all processes.
        """
        dropout_seed = self.replicate(np.array([self._seed, step], np.uint32))
        for shape, batch in microbatches:
            if self._caches_encodings:
                batch = batch._replace(
                    encoded=self.predictor.encoding_cache.get_or_compute(self.loader.graphs, batch.batch)
                )
            accumulate = self._accumulate[shape]
            self._accumulator, loss = accumulate(
                self.state.params, self._accumulator, batch, dropout_seed, self._keep_probability
            )
            self._pending_losses.append(loss)
            if len(self._pending_losses) > MAX_IN_FLIGHT_CALLS:
                self._pending_losses.popleft().block_until_ready()
        if self.has_long_steps:
            jax.block_until_ready(self._pending_losses[-1])
        local_requests = np.full(self._sharding_context.mesh.size, get_request(), np.int32)
        requests = self._sharding_context.put_global_arrays(sharding.PER_DEVICE, local_requests)
        self.state, self._accumulator, metrics = self._update["update"](
            self.state, self._accumulator, self._get_hyperparameters(step), requests
        )
        return metrics

    def _get_hyperparameters(self, step: int) -> Hyperparameters:
        return Hyperparameters.from_config(self._optim_config, step, self.total_steps)

    def replicate(self, tree: Any) -> Any:
        """Copies the host arrays of `tree` to every device."""
        return self._sharding_context.put_global_arrays(sharding.REPLICATED, tree)


def _name_trees(state: TrainState) -> dict[str, Any]:
    """Returns the fields of `state` by checkpoint subdirectory. One without arrays, as SGD's state, is not stored."""
    return {name: tree for name, tree in zip(_TREE_NAMES, state, strict=True) if jax.tree.leaves(tree)}
