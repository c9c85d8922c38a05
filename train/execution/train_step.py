"""One training step: gradient accumulation over microbatches on each device, then one optimizer update."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from shardgraph.graphs.batching import Batch
from shardgraph.parallel import Rows, sharding
from shardgraph.train.config import OptimConfig
from shardgraph.train.execution.functional_model import FunctionalModel, Params
from shardgraph.train.execution.loss import compute_loss_sum, get_label_specs
from shardgraph.train.execution.optimizer import Hyperparameters, Optimizer, merge_frozen_params
from shardgraph.train.tasks import Task


class TrainState(NamedTuple):
    """The parameters, the optimizer state and the parameters' exponential moving average (EMA), if enabled."""

    params: Params
    opt_state: Any
    ema_params: Params | None

    @property
    def inference_params(self) -> Params:
        """The EMA if it is enabled, and otherwise the parameters."""
        return self.ema_params or self.params


class LabeledBatch(NamedTuple):
    """A padded microbatch with its labels. With several target groups, each field of the labels is a tuple."""

    batch: Batch
    targets: Any
    label_weights: Any
    """Each label's weight in the loss: 0 for padding and for missing labels."""
    encoded: Any = None
    """The structural encodings of `batch`, if they are cached between steps."""
    pairs: Any = None
    """In a pair-level task, the node indices of the pairs that `targets` belong to."""
    bounds: Any = None
    """The padded `GraphSet.bounds` of `targets`."""


class GradientAccumulator(NamedTuple):
    """Partial sums with a leading device axis. They are all-reduced only once per step."""

    gradients: Array
    """Of all the parameters, as one vector, which takes one kernel to add and one collective to sum."""
    loss: Array
    label_weight: Array


class StepMetrics(NamedTuple):
    """The scalars that a step returns to the host."""

    loss: Array
    gradient_norm: Array
    """Before clipping. It is also NaN if the updated parameters would not have been finite."""
    signal: Array
    """The maximum signal number over all devices, which tells every process that one was asked to stop."""


class TrainStep:
    """The jitted functions of a training step.

    Args:
        model: The architecture.
        task: Provides the loss.
        config: The optimizer's config. Its numbers are not used: they are arguments of `apply_update`.
        sharding_context: The mesh to run on.
        freeze: The value of `finetune.freeze`.
    """

    def __init__(
        self,
        model: FunctionalModel,
        task: Task,
        config: OptimConfig,
        sharding_context: sharding.ShardingContext,
        freeze: int | str | None = None,
    ) -> None:
        self._model = model
        self._task = task
        self._config = config
        self._freeze = freeze
        self._device_count = sharding_context.mesh.size
        self._optimizer = Optimizer(config, model.abstract_params, sharding_context.rows.platform)

        label_spec = get_label_specs(model.signature)
        batch_specs = LabeledBatch._make(
            (sharding.BATCH_SPECS, label_spec, label_spec, sharding.PAIR_STATE_SPEC, label_spec, label_spec)
        )
        replicated, per_device = sharding_context.make_named_shardings((sharding.REPLICATED, sharding.PER_DEVICE))

        self.create_state = jax.jit(self._create_state, out_shardings=replicated)
        self.create_accumulator = jax.jit(self._create_accumulator, out_shardings=per_device)
        self.accumulate_gradients = sharding_context.jit_shard_map(
            self._accumulate_gradients,
            (sharding.REPLICATED, sharding.PER_DEVICE, batch_specs, sharding.REPLICATED, sharding.REPLICATED),
            sharding.PER_DEVICE,
            donate_argnums=1,
        )
        self.apply_update = jax.jit(
            self._apply_update,
            in_shardings=(replicated, per_device, replicated, per_device),
            out_shardings=(replicated, per_device, replicated),
            donate_argnums=(0, 1),
        )

    def _create_state(self, seed: Array) -> TrainState:
        params = self._model.create_params(seed)
        ema_params = params if self._config.average else None
        return TrainState(params, self._optimizer.create_state(params), ema_params)

    def _create_accumulator(self) -> GradientAccumulator:
        return GradientAccumulator(
            gradients=jnp.zeros((self._device_count, self._model.parameter_count), jnp.float32),
            loss=jnp.zeros(self._device_count, jnp.float32),
            label_weight=jnp.zeros(self._device_count, jnp.float32),
        )

    def _accumulate_gradients(
        self,
        rows: Rows,
        params: Params,
        accumulator: GradientAccumulator,
        microbatch: LabeledBatch,
        seed_and_step: Array,
        keep_probability: Array | None,
    ) -> tuple[GradientAccumulator, Array]:
        """Adds the gradients of `microbatch` to `accumulator`.

        It also returns the loss of `microbatch`, for the caller to wait on: the next call donates the accumulator.
        """
        dropout_key = jax.random.wrap_key_data(seed_and_step, impl="threefry2x32")

        def compute_loss(params: Params) -> tuple[Array, Array]:
            module = self._model.bind_params(merge_frozen_params(params, jax.lax.stop_gradient(params), self._freeze))
            outputs = module(
                microbatch.batch,
                pairs=microbatch.pairs,
                dropout_key=dropout_key,
                keep_probability=keep_probability,
                rows=rows,
                encoded=microbatch.encoded,
            )
            with jax.named_scope("loss"):
                labels = microbatch.targets, microbatch.label_weights, microbatch.bounds
                return compute_loss_sum(self._task, rows, outputs, *labels)

        (loss, label_weight), gradients = jax.value_and_grad(compute_loss, has_aux=True)(params)
        flat_gradients, _ = ravel_pytree(gradients)
        increment = jax.tree.map(lambda x: x[None], GradientAccumulator(flat_gradients, loss, label_weight))
        return jax.tree.map(jnp.add, accumulator, increment), increment.loss

    def _apply_update(
        self, state: TrainState, accumulator: GradientAccumulator, hyperparameters: Hyperparameters, signals: Array
    ) -> tuple[TrainState, GradientAccumulator, StepMetrics]:
        """Returns the next state, a zeroed accumulator and the step's metrics.

        The state is unchanged if the step has no labels or a value that is not finite.
        """
        totals = jax.tree.map(lambda partial_sums: partial_sums.sum(0), accumulator)
        has_labels = totals.label_weight > 0
        denominator = jnp.where(has_labels, totals.label_weight, 1)
        flat_gradients = totals.gradients / denominator
        loss = totals.loss / denominator
        _, unravel_params = ravel_pytree(state.params)
        next_state = self._compute_next_state(state, unravel_params(flat_gradients), loss, hyperparameters)

        flat_params, _ = ravel_pytree(next_state.params)
        gradient_norm = jnp.where(jnp.isfinite(flat_params).all(), jnp.linalg.norm(flat_gradients), jnp.nan)
        is_valid = has_labels & jnp.isfinite(loss) & jnp.isfinite(gradient_norm)
        return (
            optax.tree.where(is_valid, next_state, state),
            jax.tree.map(jnp.zeros_like, accumulator),
            StepMetrics(loss, gradient_norm, signals.max()),
        )

    @jax.named_scope("optimizer")
    def _compute_next_state(
        self, state: TrainState, gradients: Params, loss: Array, hyperparameters: Hyperparameters
    ) -> TrainState:
        # Muon's matmuls specify no precision, so a TPU would compute them in bfloat16.
        with jax.default_matmul_precision("highest"):
            updates, opt_state = self._optimizer.compute_updates(
                gradients, state.opt_state, state.params, loss, hyperparameters
            )
        params = jax.tree.map(lambda param, update: param + hyperparameters.lr * update, state.params, updates)
        params = merge_frozen_params(params, state.params, self._freeze)
        ema_params = None
        if state.ema_params:
            # The decay starts low, or the EMA would stay close to the random initial parameters.
            decay = jnp.minimum(hyperparameters.ema_decay, hyperparameters.step / (hyperparameters.step + 9))
            ema_params = optax.incremental_update(params, state.ema_params, 1 - decay)
        return TrainState(params, opt_state, ema_params)
