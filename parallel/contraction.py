"""The 2-FWL product (the triangle multiplicative update): one row-sharded matmul for each channel of each graph."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import ArrayLike

from shardgraph.parallel.config import DATA_AXIS, PAIR_AXIS, MeshError
from shardgraph.parallel.matmul_plan import check_schedule
from shardgraph.parallel.rows import Rows

_OPERAND_SPEC = P(DATA_AXIS, None, PAIR_AXIS, None)


def fwl2(a: ArrayLike, b: ArrayLike, *, mesh: Mesh | AbstractMesh, schedule: str = "auto") -> Array:
    """Computes `a @ b` with sharded rows, accumulating in at least float32.

    Args:
        a: The left operand, of shape `[batch, channels, N, N]`.
        b: The right operand, of shape `[batch, channels, N, M]`. With M < N it is a panel of columns.
        mesh: A mesh with the axes `"data"` and `"pair"`.
        schedule: `"ring"`, `"all_to_all"`, `"hybrid"`, or `"auto"` for the fastest on the mesh's device type.

    Returns:
        The product, sharded `P("data", None, "pair", None)`. A dimension that its mesh axis does not divide is padded
        internally, and the result is not sharded along it.

    Raises:
        ValueError: The shapes of `a` and `b` do not match.
        MeshError: `mesh` lacks an axis, or `schedule` is unknown or needs more channels.
    """
    a_shape = jnp.shape(a)
    b_shape = jnp.shape(b)
    if len(a_shape) != 4 or len(b_shape) != 4 or a_shape[:3] != b_shape[:3] or a_shape[2] != a_shape[3]:
        raise ValueError(
            f"fwl2 expects a of shape [batch, channels, N, N] and b of shape [batch, channels, N, M]; "
            f"got {a_shape} and {b_shape}."
        )
    if not {DATA_AXIS, PAIR_AXIS} <= set(mesh.axis_names):
        raise MeshError(f"mesh must have the axes {DATA_AXIS!r} and {PAIR_AXIS!r}; got {mesh.axis_names}.")
    check_schedule(schedule, mesh.shape[PAIR_AXIS], channel_count=a_shape[1])
    return _pad_and_multiply(a, b, mesh, Rows.of(mesh, schedule))


@partial(jax.jit, static_argnums=(2, 3))
def _pad_and_multiply(a: Array, b: Array, mesh: Mesh | AbstractMesh, rows: Rows) -> Array:
    graph_count, _, node_count, _ = a.shape
    graph_padding = -graph_count % mesh.shape[DATA_AXIS]
    node_padding = -node_count % mesh.shape[PAIR_AXIS]
    unpadded_spec = P(None if graph_padding else DATA_AXIS, None, None if node_padding else PAIR_AXIS, None)
    dtype = jnp.result_type(a, b, float)

    def reshard_if_explicit(x: Array, spec: P) -> Array:
        # Explicit axes never reshard implicitly; with Auto axes the compiler does it.
        return jax.reshard(x, NamedSharding(mesh, spec)) if AxisType.Explicit in mesh.axis_types else x

    def pad_operand(x: Array, column_padding: int) -> Array:
        x = reshard_if_explicit(x.astype(dtype), unpadded_spec)
        x = jnp.pad(x, ((0, graph_padding), (0, 0), (0, node_padding), (0, column_padding)))
        return reshard_if_explicit(x, _OPERAND_SPEC)

    matmul = jax.shard_map(rows.matmul, mesh=mesh, in_specs=_OPERAND_SPEC, out_specs=_OPERAND_SPEC, check_vma=False)
    product = matmul(pad_operand(a, node_padding), pad_operand(b, 0))
    return reshard_if_explicit(product, unpadded_spec)[:graph_count, :, :node_count]
