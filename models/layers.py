"""Small layers shared by the nodes and the pairs.

Nodes are [graphs, rows, channels]. Pairs are [channels, graphs, rows, nodes]: a projection is then one
matrix product, and the 2-FWL update needs no transpose. `axis` is the channel axis.
"""

from itertools import accumulate

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import Float, PRNGKeyArray

from shardgraph.kernels.numerics import get_matmul_precision, rms_norm, swiglu
from shardgraph.kernels.pairwise.xla import project_channels

NODES = -1
"""The channel axis of a node array."""
PAIRS = 0
"""The channel axis of a pair array."""
_UNSAMPLED_TAG = "is_unsampled"


def make_uniform_param(shape: tuple[int, ...], bound: float) -> nnx.Param:
    """Returns a parameter that holds `bound` until `initialize_params` samples it."""
    param = nnx.Param(jnp.full(shape, bound, jnp.float32))
    param.set_metadata(_UNSAMPLED_TAG, True)
    return param


def initialize_params[Tree](modules: Tree, key: PRNGKeyArray) -> Tree:
    """Samples the parameters from `make_uniform_param` that still hold their bounds, in place, and returns `modules`.

    They are sampled in one call, as XLA takes a third of a second to compile each.
    """
    variables = [node for _, node in nnx.iter_graph(modules) if isinstance(node, nnx.Param)]
    if params := [variable for variable in variables if variable.has_metadata(_UNSAMPLED_TAG)]:
        bounds, unravel = ravel_pytree([param[...] for param in params])
        values = unravel(bounds * jax.random.uniform(key, bounds.shape, jnp.float32, -1, 1))
        for param, value in zip(params, values, strict=True):
            param.set_value(value)
            param.del_metadata(_UNSAMPLED_TAG)
    return modules


def sample_params(module: nnx.Module, rngs: nnx.Rngs | None) -> None:
    """Initializes `module` from `rngs`. With None, the model that contains it does so."""
    if rngs is not None:
        initialize_params(module, rngs.params())


class Projection(nnx.Module):
    """A linear map of the channels of nodes or pairs, without a bias, computed in the input's dtype."""

    def __init__(
        self, input_width: int, output_width: int, axis: int, scale: float = 1.0, *, rngs: nnx.Rngs | None = None
    ) -> None:
        """Creates a kernel that preserves the variance of its input.

        Args:
            input_width: The number of input channels.
            output_width: The number of output channels.
            axis: The channel axis: `NODES` or `PAIRS`.
            scale: Multiplies the initial kernel.
            rngs: Initializes the parameters. With None, the `GraphTransformer` that contains the layer does so.
        """
        if axis not in (NODES, PAIRS):
            raise ValueError(f"axis must be NODES ({NODES}) or PAIRS ({PAIRS}); got {axis}.")
        self.axis = axis
        self.kernel = make_uniform_param((input_width, output_width), scale * (3 / input_width) ** 0.5)
        sample_params(self, rngs)

    def __call__(self, x: Array) -> Array:
        """Returns the projection.

        Args:
            x: Has `input_width` channels on `axis`.
        """
        with jax.named_scope("projection"):
            if self.axis == NODES:
                return _project_nodes(x, self.kernel[...])
            return project_channels(self.kernel[...].T, x.reshape(len(x), -1)).reshape(-1, *x.shape[1:])


def apply_projections(x: Array, *projections: Projection) -> list[Array]:
    """Returns each of `projections` of the nodes `x`, computed as one matrix product."""
    kernels = [projection.kernel[...] for projection in projections]
    boundaries = list(accumulate(kernel.shape[1] for kernel in kernels[:-1]))
    return jnp.split(_project_nodes(x, jnp.concatenate(kernels, axis=1)), boundaries, axis=-1)


def sum_projections(*terms: tuple[Projection, Array]) -> Array:
    """Returns the sum of each projection of its nodes, computed as one matrix product."""
    kernel = jnp.concatenate([projection.kernel[...] for projection, _ in terms])
    return _project_nodes(jnp.concatenate([x for _, x in terms], axis=-1), kernel)


def _project_nodes(x: Array, kernel: Array) -> Array:
    # With one axis of nodes, XLA computes the kernel's gradient without transposing the cotangent.
    flat_x = jax.lax.collapse(x, 0, x.ndim - 1)
    projected = jnp.matmul(flat_x, kernel.astype(x.dtype), precision=get_matmul_precision(x.dtype))
    return projected.reshape(*x.shape[:-1], kernel.shape[1])


class SwiGLU(nnx.Module):
    """A pre-norm feed-forward layer of nodes or pairs, with twice as many hidden channels."""

    def __init__(self, width: int, axis: int, scale: float = 1.0, *, rngs: nnx.Rngs | None = None) -> None:
        """Creates the three projections.

        Args:
            width: The number of input and output channels.
            axis: The channel axis: `NODES` or `PAIRS`.
            scale: Multiplies the initial kernel of the output.
            rngs: As in `Projection`.
        """
        self.gate = Projection(width, 2 * width, axis)
        self.value = Projection(width, 2 * width, axis)
        self.output = Projection(2 * width, width, axis, scale)
        sample_params(self, rngs)

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Returns the update to add to the state.

        Args:
            x: The state, with `width` channels on `axis`.
        """
        with jax.named_scope("swiglu"):
            x = rms_norm(x, self.gate.axis)
            if self.gate.axis == PAIRS:
                return self.output(swiglu(self.gate(x), self.value(x)))
            return self.output(swiglu(*apply_projections(x, self.gate, self.value)))
