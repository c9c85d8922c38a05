"""The rules of precision and masking that every operation follows."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float

from shardgraph.kernels.constants import NORM_EPSILON


def get_accumulator_dtype(dtype: DTypeLike) -> np.dtype:
    """Returns the dtype in which to accumulate sums of `dtype`: at least float32."""
    return jnp.promote_types(dtype, jnp.float32)


def get_matmul_precision(dtype: DTypeLike) -> jax.lax.Precision:
    """Returns full precision for float32, which a TPU would otherwise multiply in bfloat16."""
    return jax.lax.Precision.HIGHEST if jnp.dtype(dtype).itemsize >= 4 else jax.lax.Precision.DEFAULT


def upcast_to_float32(x: Array) -> Array:
    """Returns `x` in at least float32."""
    return x.astype(get_accumulator_dtype(x.dtype))


def rms_norm(x: Float[Array, "*shape"], axis: int) -> Float[Array, "*shape"]:
    """RMSNorm with no learned scale: a projection always follows, and can learn it."""
    upcast = upcast_to_float32(x)
    return (upcast * jax.lax.rsqrt(jnp.mean(upcast * upcast, axis, keepdims=True) + NORM_EPSILON)).astype(x.dtype)


def compute_sigmoid(x: Array) -> Array:
    """Uses tanh, which is one instruction on a GPU, and on a CPU one pass where `jax.nn.sigmoid` takes two."""
    return (0.5 * jnp.tanh(0.5 * upcast_to_float32(x)) + 0.5).astype(x.dtype)


sigmoid = jax.custom_jvp(compute_sigmoid)
sigmoid.defjvps(lambda tangent, result, _: tangent * (result * (1 - result)))


def swiglu(gate: Array, value: Array) -> Array:
    return sigmoid(gate) * gate * value


def as_mask(mask: ArrayLike, name: str) -> Bool[Array, "..."]:
    """Converts booleans or integers to booleans. A float mask may be additive, where 0 means the opposite."""
    mask = jnp.asarray(mask)
    if jnp.issubdtype(mask.dtype, jnp.inexact):
        raise ValueError(f"{name} must be boolean, with True for a valid entry; got {mask.dtype}")
    return mask.astype(bool)
