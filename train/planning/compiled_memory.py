"""Takes a device's peak memory from the compiler, for a model that the coefficients of `memory.py` do not describe."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.sharding import use_abstract_mesh

from shardgraph.graphs.batching import Batch, Buckets
from shardgraph.parallel import Rows, make_mesh, sharding
from shardgraph.parallel.abstract_mesh import make_compile_only_mesh
from shardgraph.parallel.compilation import compile_lowered, get_compiler_options, get_peak_bytes
from shardgraph.parallel.config import MeshError
from shardgraph.train.execution.batch_loader import BatchLoader
from shardgraph.train.execution.encoding_cache import EncodingCache
from shardgraph.train.execution.functional_model import FunctionalModel, Params
from shardgraph.train.planning.memory import count_optimizer_state_bytes
from shardgraph.train.planning.workload import DeviceWorkload

# By the model object, not its config, whose class paths may name redefined classes later.
_PEAK_BYTES_BY_MODEL: WeakKeyDictionary[FunctionalModel, dict[Hashable, int]] = WeakKeyDictionary()


def measure_peak_bytes(shard: DeviceWorkload, buckets: Buckets) -> int | None:
    """Compiles the model for `shard`, one of `buckets`, and returns its peak memory, or None without a compiler."""
    config, cluster, workload = shard.config, shard.cluster, shard.workload
    assert workload.model is not None and workload.graphs is not None
    model_config = config.model
    if cluster.is_attached:
        mesh = make_mesh(config.mesh)
    else:
        try:
            mesh = make_compile_only_mesh(cluster, shard.data_axis_size, shard.pair_axis_size)
        except MeshError:
            return None
        # `auto` has no device on which to verify a kernel, so the backends that it would choose are named.
        model_config = replace(model_config, attention=shard.attention_backend, chains=shard.pair_backend)
    context = sharding.ShardingContext(mesh, config.mesh.schedule, cluster)
    key = context, model_config, shard.shape, workload.training, workload.caches_encodings
    cache = _PEAK_BYTES_BY_MODEL.setdefault(workload.model, {})
    if key not in cache:
        model = FunctionalModel(model_config, workload.model.signature, config.train.precision)
        cache[key] = _compile_microbatch(model, shard, BatchLoader(workload.graphs, buckets, context))
    return cache[key] + count_optimizer_state_bytes(shard)


def _compile_microbatch(model: FunctionalModel, shard: DeviceWorkload, loader: BatchLoader) -> int:
    """Returns the peak memory of the forward pass or, in training, of adding the gradient to its accumulator."""
    context, workload = loader.sharding_context, shard.workload

    def run_microbatch(
        rows: Rows, accumulator: Array, params: Params, batch: Batch, pairs: Any, encoded: Array | None
    ) -> Array:
        def compute_loss(params: Params) -> Array:
            dropout_key = jax.random.key(batch.ids[0]) if workload.training else None
            module = model.bind_params(params)
            outputs = module(batch, pairs=pairs, dropout_key=dropout_key, rows=rows, encoded=encoded)
            return jnp.square(ravel_pytree(outputs)[0]).sum()

        result = jax.grad(compute_loss)(params) if workload.training else compute_loss(params)
        return accumulator + ravel_pytree(result)[0][None]

    specs = (
        sharding.PER_DEVICE,
        sharding.REPLICATED,
        sharding.BATCH_SPECS,
        sharding.GRAPH_SPEC,
        sharding.PAIR_STATE_SPEC,
    )
    function = context.jit_shard_map(run_microbatch, specs, sharding.PER_DEVICE, donate_argnums=0)
    accumulator_shape = context.mesh.size, model.parameter_count if workload.training else 1
    batch = loader.get_abstract_batch(shard.shape)
    platform = shard.cluster.device_spec.platform
    with use_abstract_mesh(context.mesh.abstract_mesh):
        encoded = (
            EncodingCache(model, context).compute_encodings.eval_shape(batch) if workload.caches_encodings else None
        )
        traced = function.trace(
            jax.ShapeDtypeStruct(accumulator_shape, jnp.float32),
            model.abstract_params,
            batch,
            loader.get_abstract_pairs(shard.shape),
            encoded,
        )
        lowered = traced.lower(lowering_platforms=("cuda" if platform == "gpu" else platform,))
    options = get_compiler_options(context)
    if platform == "cpu":  # Buffers are assigned before LLVM runs.
        options["xla_backend_optimization_level"] = 0
    try:
        return get_peak_bytes(compile_lowered(lowered, options))
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return shard.cluster.memory_bytes + 1  # A TPU's compiler rejects an executable that does not fit.
