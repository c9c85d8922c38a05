import jax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec


@pytest.fixture(scope="session")
def replicate():
    """`replicate(tree)` puts a tree on two devices, as the trainer holds its state."""
    return lambda tree: jax.device_put(tree, NamedSharding(Mesh(jax.devices()[:2], ("data",)), PartitionSpec()))
