import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from shardgraph.parallel import fwl2
from shardgraph.parallel.hlo_collectives import find_collectives


def differentiate_twice(multiply):
    """Returns the gradient of the squared norm of the gradient of a nonlinear function of the product."""

    def compute_gradient_norm(a, b):
        da, db = jax.grad(lambda a, b: jnp.sin(multiply(a, b)).sum(), (0, 1))(a, b)
        return jnp.square(da).sum() + jnp.square(db).sum()

    return jax.jit(jax.grad(compute_gradient_norm, (0, 1)))


@pytest.mark.parametrize(("schedule", "device_count"), [("ring", 3), ("all_to_all", 2), ("hybrid", 4)])
def test_second_derivatives_match_unsharded_product(schedule, device_count):
    mesh = Mesh(np.array(jax.devices()[:device_count]).reshape(1, -1), ("data", "pair"))
    rng = np.random.default_rng(0)
    a, b = (rng.normal(0, 0.4, (1, 2, 12, width)).astype(np.float32) for width in (12, 5))
    compiled = differentiate_twice(lambda a, b: fwl2(a, b, mesh=mesh, schedule=schedule)).lower(a, b).compile()
    for actual, expected in zip(compiled(a, b), differentiate_twice(jnp.matmul)(a, b), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
    assert find_collectives(compiled.as_text())
    assert "all-gather" not in compiled.as_text()
