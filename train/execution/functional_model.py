"""The model as a pure function of a parameter pytree."""

from functools import reduce
from operator import getitem
from typing import Any

import jax
from flax import nnx
from flax.traverse_util import unflatten_dict
from jax import Array

from shardgraph.models import GraphTransformer, ModelConfig, Signature
from shardgraph.models.potential import select_differentiable_backends

Params = dict[str, Any]
"""Nested dicts of arrays, keyed by the NNX attribute names."""


class FunctionalModel:
    """The NNX graph definition of a `GraphTransformer`, without parameter values.

    Args:
        config: The architecture.
        signature: The sizes of the inputs and outputs.
        precision: The compute dtype.
    """

    def __init__(self, config: ModelConfig, signature: Signature, precision: str) -> None:
        config = config.adapt_to_data(signature.dimensions, signature.ordered)
        self.config = select_differentiable_backends(config, signature)
        self.signature = signature
        self.precision = precision
        self._graph_definition, self._param_state, other_state = jax.eval_shape(self._split_module, 0)
        self._has_other_state = bool(other_state)
        self.abstract_params: Params = _convert_to_params(self._param_state)

    def _split_module(self, seed: Array | int) -> tuple[nnx.GraphDef[GraphTransformer], nnx.State, nnx.State]:
        """Returns the graph definition, the parameters and the other variables of a new module."""
        rngs = nnx.Rngs(jax.random.key(seed))
        module = GraphTransformer(self.config, self.signature, rngs=rngs, dtype=self.precision)
        graph_definition, param_state, *other_states = nnx.split(module, nnx.Param, ...)
        return graph_definition, param_state, other_states[0]

    def create_params(self, seed: Array | int) -> Params:
        """Returns the initial parameters for `seed`."""
        return _convert_to_params(self._split_module(seed)[1])

    def bind_params(self, params: Params) -> GraphTransformer:
        """Returns the module with `params`.

        The other variables are constants and RNG streams, which checkpoints do not hold. They are created again, from
        the same seed in every run.
        """
        param_state = nnx.map_state(
            lambda path, param: param.replace(reduce(getitem, map(str, path), params)), self._param_state
        )
        other_states = self._split_module(0)[2:] if self._has_other_state else ()
        return nnx.merge(self._graph_definition, param_state, *other_states)

    @property
    def parameter_count(self) -> int:
        """The number of parameters."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.abstract_params))


def extract_params(module: GraphTransformer) -> Params:
    """Returns the parameters of `module`, in the form that `FunctionalModel.bind_params` takes."""
    return _convert_to_params(nnx.state(module, nnx.Param))


def _convert_to_params(state: nnx.State) -> Params:
    """Converts list indices to strings, as a checkpoint does. A module without parameters gets an empty dict."""
    flat_params = {tuple(map(str, path)): param.get_value() for path, param in nnx.to_flat_state(state)}
    return {"blocks": {}, "head": {}} | unflatten_dict(flat_params)
