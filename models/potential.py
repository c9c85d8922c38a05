"""The heads of a potential: an energy that is a sum over the nodes, and forces that are its negative gradient."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.target_groups import pack_groups, unpack_groups
from shardgraph.models.config import BACKEND_KEYS, ModelConfig
from shardgraph.models.context import BlockContext, Nodes, Pairs
from shardgraph.models.heads import GraphHead, NodeHead
from shardgraph.models.signature import Signature

_TRANSFORMER_KEYS = ("pairs_to_nodes", "attend_to", "window", "convolutions", "pair_convolution", "product_rank")


class EnergyHead(nnx.Module):
    """Returns the energy as a sum of one term for each node. Any other graph outputs come from a `GraphHead`."""

    def __init__(self, config: ModelConfig, signature: Signature) -> None:
        assert signature.energy_output is not None
        self.energy_output = signature.energy_output
        self.node_energies = NodeHead(config, replace(signature, outputs=1))
        other_count = signature.outputs - 1
        self.others = nnx.data(GraphHead(config, replace(signature, outputs=other_count)) if other_count else None)

    def __call__(self, x: Nodes, z: Pairs, context: BlockContext) -> Float[Array, "graphs outputs"]:
        energy = context.sum_nodes(self.node_energies(x, z, context))
        if self.others is None:
            return energy
        before, after = jnp.split(self.others(x, z, context), [self.energy_output], axis=-1)
        return jnp.concatenate([before, energy, after], axis=-1)


def has_only_forces(head: Signature) -> bool:
    """Returns whether every output of `head` is a force component, so that its target group needs no module."""
    return head.force_output is not None and head.outputs == head.dimensions


def select_energy(outputs: Any, signature: Signature) -> Float[Array, " graphs"]:
    """Returns the energies among the `outputs` of the heads of `signature`."""
    groups = zip(unpack_groups(outputs), signature.heads, strict=True)
    return next(values[:, head.energy_output] for values, head in groups if head.energy_output is not None)


def insert_forces(outputs: Any, forces: Float[Array, "graphs rows dimensions"], signature: Signature) -> Any:
    """Returns the `outputs` of the heads of `signature`, with `forces` in the columns that are reserved for them."""

    def insert_columns(values: Array, head: Signature) -> Array:
        if head.force_output is None:
            return values
        return values.at[..., head.force_output : head.force_output + head.dimensions].set(forces)

    return pack_groups(map(insert_columns, unpack_groups(outputs), signature.heads))


def has_pair_remat(config: ModelConfig, has_forces: bool) -> bool:
    """Returns whether `remat=pairs` differs from `remat=blocks`.

    The block of a potential has only pair layers to recompute, and a second derivative would store all the chunks.
    """
    return not (config.is_potential or has_forces)


def check_potential_options(config: ModelConfig, signature: Signature) -> None:
    """Raises `InputError` if `config` has `architecture=potential` with data or options that its block cannot use."""
    if not config.is_potential:
        return
    if signature.dimensions != 3 or not config.cutoff:
        raise InputError(
            "model.architecture=potential requires atomic structures, such as extended XYZ files or ase.Atoms, and "
            "model.cutoff. For other graphs use --model.architecture=transformer."
        )
    for key in _TRANSFORMER_KEYS:
        if getattr(config, key) != getattr(ModelConfig, key):
            raise InputError(
                f"model.{key} is {getattr(config, key)}, but model.architecture=potential has no such layer."
            )


def select_differentiable_backends(config: ModelConfig, signature: Signature) -> ModelConfig:
    """Returns `config` with XLA as each backend if `signature` has forces, whose loss needs second derivatives.

    The block of a potential has no other backend in any case.

    Raises:
        InputError: XLA is required, and `config` names another backend.
    """
    if not signature.has_forces and not config.is_potential:
        return config
    for key in BACKEND_KEYS:
        if (backend := getattr(config, key)) not in ("auto", "xla"):
            raise InputError(
                f"model.{key} is {backend}, but forces and model.architecture=potential need a backend that can be "
                f"differentiated twice. Use --model.{key}=auto or --model.{key}=xla."
            )
        config = config.replace_backend_with_xla(key)
    return config
