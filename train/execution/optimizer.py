"""The optimizers, the learning rate schedule and parameter freezing."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from shardgraph.common.errors import InputError
from shardgraph.train.config import OptimConfig
from shardgraph.train.execution.functional_model import Params
from shardgraph.train.execution.matrix_batching import batch_block_matrices

# Multiply-adds that take about as long as the kernel launches of one more batch.
_MAX_ACCELERATOR_PADDING = 2**24
# Flax's names for elementwise parameters, which may have several axes: [heads, head_size] in its attention.
_ELEMENTWISE_NAMES = ("bias", "scale")
_INPUT_KERNEL_PATH = "embedding/nodes/numbers/kernel"


@runtime_checkable
class OptimizerFactory(Protocol):
    """The class that `optim.factory` names. It need not inherit from this one."""

    def create_optimizer(self, params: Params) -> optax.GradientTransformation:
        """Returns an optimizer, whose updates are multiplied by the scheduled learning rate and added to `params`.

        That learning rate peaks at `optim.lr`, by default 1. The optimizer receives gradients that are already clipped
        to `optim.clip`. Freezing, the moving average and checkpoints need no support from it. If its `update` takes
        Optax's extra arguments, it also gets `value` (the loss), `step` (from 1), `total_steps` and `weight_decay`.

        Args:
            params: Nested dicts of `jax.ShapeDtypeStruct`. The arrays under "blocks" have a leading axis of layers.
        """
        ...


class Hyperparameters(NamedTuple):
    """The scalar arguments of an update. They are traced, so one executable serves all of their values."""

    lr: ArrayLike
    step: ArrayLike
    total_steps: ArrayLike
    weight_decay: ArrayLike
    max_gradient_norm: ArrayLike
    ema_decay: ArrayLike
    input_weight_decay: ArrayLike

    @classmethod
    def from_config(cls, config: OptimConfig, step: int, total_steps: int) -> "Hyperparameters":
        """Returns the values of the one-based `step` of `total_steps`."""
        lr = compute_learning_rate(config, step, total_steps)
        constants = config.weight_decay, config.clip or 0, config.average or 0, config.input_weight_decay
        return cls(*map(np.float32, (lr, step, total_steps, *constants)))


@dataclass(frozen=True)
class AdamW:
    """AdamW with a learning rate of 1, which applies `weight_decay` to the blocks' kernels."""

    weight_decay: ArrayLike

    def create_optimizer(self, params: Params) -> optax.GradientTransformation:
        return optax.adamw(1.0, weight_decay=self.weight_decay, mask=mask_block_kernels(params))


@dataclass(frozen=True)
class Muon:
    """Muon with a learning rate of 1 for the blocks' matrices, and Adam for the other parameters.

    It has the updates and the state of `optax.contrib.muon`, from fewer kernel launches on `platform`. `weight_decay`
    applies to the blocks' kernels.
    """

    weight_decay: ArrayLike
    platform: str

    def create_optimizer(self, params: Params) -> optax.GradientTransformation:
        # The first axis is the batch. With the longer side as the input, Optax scales no update by its padded shape.
        axes = optax.contrib.MuonDimensionNumbers(reduction_axis=2, output_axis=1)

        def assign_axes(params: Params) -> Any:
            return jax.tree.map(lambda is_matrix: axes if is_matrix else None, _mask_block_matrices(params))

        muon = optax.contrib.muon(1.0, muon_weight_dimension_numbers=assign_axes)
        matrix_mask = _mask_block_matrices(params)
        kernel_mask = mask_block_kernels(params)
        max_padding = 0 if self.platform == "cpu" else _MAX_ACCELERATOR_PADDING
        batched_muon = batch_block_matrices(muon, matrix_mask.get("blocks"), max_padding)

        def scale_and_decay(update: Array, param: Array, is_matrix: bool, is_kernel: bool) -> Array:
            if is_matrix:
                _, input_size, output_size = param.shape
                update = max(1, output_size / input_size) ** 0.5 * update
            return update - self.weight_decay * param if is_kernel else update

        def compute_updates(gradients: Any, state: Any, params: Any) -> Any:
            updates, state = batched_muon.update(gradients, state, params)
            return jax.tree.map(scale_and_decay, updates, params, matrix_mask, kernel_mask), state

        return optax.GradientTransformation(muon.init, compute_updates)


class Optimizer:
    """Gradient clipping, followed by the optimizer that `config` selects.

    Args:
        config: Only its structure is used. Its numbers are arguments of `compute_updates`.
        abstract_params: The shapes of the parameters.
        platform: That of the devices.
    """

    def __init__(self, config: OptimConfig, abstract_params: Params, platform: str) -> None:
        self._config = config
        self._abstract_params = abstract_params
        self._platform = platform
        self._custom_optimizer = None
        if config.factory:
            optimizer = config.factory.instantiate(OptimizerFactory).create_optimizer(abstract_params)
            if not isinstance(optimizer, optax.GradientTransformation):
                raise InputError(
                    f"optim.factory: {config.factory.class_path}.create_optimizer must return an "
                    f"optax.GradientTransformation, not {type(optimizer).__name__}."
                )
            self._custom_optimizer = _store_keys_as_integers(optimizer)

    def create_state(self, params: Params) -> Any:
        """Returns the initial state for `params`."""
        return self._create_chain(0.0, 1.0).init(params)

    def compute_updates(
        self, gradients: Params, state: Any, params: Params, loss: Array, hyperparameters: Hyperparameters
    ) -> tuple[Params, Any]:
        """Returns the updates at a learning rate of 1, and the next state."""
        updates, state = self._create_chain(hyperparameters.weight_decay, hyperparameters.max_gradient_norm).update(
            gradients,
            state,
            params,
            value=loss,
            step=hyperparameters.step,
            total_steps=hyperparameters.total_steps,
            weight_decay=hyperparameters.weight_decay,
        )

        def decay_inputs(path: tuple[Any, ...], update: Array, param: Array) -> Array:
            is_input_kernel = jax.tree_util.keystr(path, simple=True, separator="/") == _INPUT_KERNEL_PATH
            return update - hyperparameters.input_weight_decay * param if is_input_kernel else update

        return jax.tree.map_with_path(decay_inputs, updates, params), state

    def _create_chain(self, weight_decay: ArrayLike, max_norm: ArrayLike) -> optax.GradientTransformationExtraArgs:
        builtin: OptimizerFactory = (
            Muon(weight_decay, self._platform) if self._config.name == "muon" else AdamW(weight_decay)
        )
        # The norm of one flat vector is one reduction.
        clip = optax.flatten(optax.clip_by_global_norm(max_norm)) if self._config.clip else optax.identity()
        return optax.chain(clip, self._custom_optimizer or builtin.create_optimizer(self._abstract_params))


def compute_learning_rate(config: OptimConfig, step: int, total_steps: int) -> float:
    """Returns the learning rate of the one-based `step` of `total_steps`. It is positive at the first and last step.

    It is computed on the host. An Optax schedule would run on the device, where reading its value blocks until the
    queued steps finish, and in float32, which gives different values.
    """
    warmup_steps = int(config.warmup * total_steps)
    if step <= warmup_steps:
        return config.peak_lr * step / (warmup_steps + 1)
    if config.decay == "none":
        return config.peak_lr
    decay_fraction = (step - 1 - warmup_steps) / (total_steps - warmup_steps)
    if config.decay == "cosine":
        return config.peak_lr * (1 + math.cos(math.pi * decay_fraction)) / 2
    return config.peak_lr * (1 - decay_fraction)


def mask_block_kernels(params: Params) -> Any:
    """Returns a tree of booleans that selects the parameters to which the built-in optimizers apply weight decay.

    They are those of the blocks that have at least two axes in each layer, except any named `bias` or `scale`.

    Args:
        params: The model's parameters, or their shapes.
    """

    def is_kernel(path: tuple[Any, ...], param: Array) -> bool:
        return path[0].key == "blocks" and param.ndim >= 3 and getattr(path[-1], "key", "") not in _ELEMENTWISE_NAMES

    return jax.tree.map_with_path(is_kernel, params)


def merge_frozen_params(trainable: Params, frozen: Params, freeze: int | str | None) -> Params:
    """Takes the embedding and the first `freeze` layers from `frozen`, and the other parameters from `trainable`."""
    if freeze is None:
        return trainable

    def merge_layers(trainable_layers: Array, frozen_layers: Array) -> Array:
        if isinstance(freeze, int):
            return jnp.concatenate([frozen_layers[:freeze], trainable_layers[freeze:]])
        return frozen_layers

    merged = trainable | {"embedding": frozen["embedding"]}
    if "blocks" in trainable:  # A block may have no parameters.
        merged["blocks"] = jax.tree.map(merge_layers, trainable["blocks"], frozen["blocks"])
    return merged


def _mask_block_matrices(params: Params) -> Any:
    """Returns a tree of booleans that selects the blocks' kernels of shape [layers, inputs, outputs]."""
    return jax.tree.map(lambda is_kernel, param: is_kernel and param.ndim == 3, mask_block_kernels(params), params)


def _store_keys_as_integers(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Returns `optimizer` with the raw data of the random keys in its state, which a checkpoint can store."""
    optimizer = optax.with_extra_args_support(optimizer)

    def is_key(array: Any) -> bool:
        return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)

    def unwrap_keys(state: Any) -> Any:
        return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(jnp.asarray(x)) else x, state)

    def compute_updates(gradients: Any, state: Any, params: Any, **extra_arguments: Any) -> Any:
        state = jax.tree.map(
            lambda x, abstract: jax.random.wrap_key_data(x) if is_key(abstract) else x,
            state,
            jax.eval_shape(optimizer.init, params),
        )
        updates, state = optimizer.update(gradients, state, params, **extra_arguments)
        return updates, unwrap_keys(state)

    return optax.GradientTransformationExtraArgs(lambda params: unwrap_keys(optimizer.init(params)), compute_updates)
