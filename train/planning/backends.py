"""Predicts the backend that `auto` selects on a device type, provided that verification and autotuning succeed."""

from collections.abc import Hashable
from functools import cache

from jax.sharding import use_abstract_mesh

from shardgraph.kernels.attention.api import ATTENTION
from shardgraph.kernels.pairwise.api import PAIR_LAYER
from shardgraph.models import ModelConfig
from shardgraph.parallel.abstract_mesh import make_abstract_mesh
from shardgraph.parallel.chips import DeviceSpec
from shardgraph.parallel.machine import create_cluster_spec

OPERATIONS = {"attention": ATTENTION, "chains": PAIR_LAYER}
"""By the key of `ModelConfig` that names their backend."""


@cache
def predict_backend(model: ModelConfig, backend_key: str, spec: Hashable, device_spec: DeviceSpec) -> str:
    """Returns the backend that `backend_key` of `model` resolves to for `spec`, on an abstract `device_spec`."""
    with use_abstract_mesh(make_abstract_mesh(create_cluster_spec(device_spec, 1), 1, 1)):
        return OPERATIONS[backend_key].predict_implementation(getattr(model, backend_key), spec, model.interpret)
