"""Checks the attached hardware against independent references. Every process runs every check."""

import math
import platform
import time
import uuid
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from importlib.metadata import distributions
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from scipy.special import softmax

from shardgraph.common.arithmetic import round_up
from shardgraph.common.gcs import is_gcs_url
from shardgraph.kernels import autotuning, edge_attention, segment_pool
from shardgraph.kernels.attention.api import ATTENTION
from shardgraph.kernels.attention.spec import AttentionSpec
from shardgraph.kernels.dispatch import Backend, Operation
from shardgraph.kernels.pairwise.api import PAIR_LAYER
from shardgraph.kernels.verification import verify_kernel
from shardgraph.models import ModelConfig
from shardgraph.models.pair_backend import make_pair_spec
from shardgraph.parallel import distributed, fwl2, make_mesh, start_devices
from shardgraph.parallel.config import DATA_AXIS, PAIR_AXIS
from shardgraph.parallel.logging import log_message
from shardgraph.parallel.machine import detect_cluster
from shardgraph.parallel.mesh import select_mesh_devices
from shardgraph.parallel.sharding import ShardingContext
from shardgraph.train.api import fit
from shardgraph.train.config import Config
from shardgraph.train.config_loader import flatten_config
from shardgraph.train.persistence.checkpoint_writer import CheckpointWriter
from shardgraph.train.persistence.checkpoints import CheckpointReader
from shardgraph.train.persistence.metrics_log import read_validation_scores
from shardgraph.train.persistence.progress import TrainingProgress
from shardgraph.train.persistence.storage import Storage, open_storage
from shardgraph.train.persistence.storage.shared_access import check_shared_access
from shardgraph.train.planning.devices import describe_hardware

_PACKAGES = ("shardgraph", "jax", "jaxlib", "libtpu", "flax", "optax", "orbax-checkpoint")
_TOLERANCE = 1e-4
_MAX_DETAIL_LENGTH = 500
_TIMED_CALL_COUNT = 3
_TRAINING_STEP_COUNT = 4
_TRAINING_CONFIG = {
    "data.path": "example:triangles-128",
    "data.task": "regression",
    "model.layers": 1,
    "model.pair_width": 16,
    "train.steps": _TRAINING_STEP_COUNT,
    "train.validate_every": _TRAINING_STEP_COUNT,
}


class CheckResult(NamedTuple):
    """One row of the report of `shardgraph doctor`."""

    name: str
    passed: bool
    detail: str


class ResultMismatchError(Exception):
    """A result differs from its reference."""


def run_checks(config: Config) -> Iterator[CheckResult]:
    """Yields the result of each check. A check passes only if it passes on every process.

    Args:
        config: Its `mesh` selects the devices, and its `run.dir` the storage to check.
    """
    device_platform = start_devices(config.mesh)[0].platform
    yield CheckResult("versions", True, _describe_versions())
    yield CheckResult("devices", True, describe_hardware(config))

    checks: dict[str, Callable[[], str]] = {"edge_attention, xla": _check_xla_attention, "segment_pool": _check_pooling}
    checks |= _make_kernel_checks(device_platform)
    for schedule in ("ring", "all_to_all", "hybrid"):
        checks[f"fwl2, {schedule}"] = partial(_check_schedule, config, schedule)
    checks["storage"] = partial(_check_storage, config.run.dir or ".")
    checks["training"] = partial(_check_training, config)
    for name, check in checks.items():
        yield _run_check(name, check)


def _describe_versions() -> str:
    versions = [f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        if installed := list(distributions(name=name)):
            versions.append(f"{name} {installed[0].version}")
    return ", ".join(versions)


def _run_check(name: str, check: Callable[[], str]) -> CheckResult:
    """Runs `check`, and returns the first failure of any process, or else the local result."""
    log_message(f"checking {name}")
    try:
        local_result = CheckResult(name, True, check())
    except Exception as error:  # Any exception is a failed check.
        local_result = CheckResult(name, False, f"{type(error).__name__}: {error}"[:_MAX_DETAIL_LENGTH])
    for process_index, (_, passed, detail) in enumerate(distributed.all_gather_object(local_result)):
        if not passed:
            return CheckResult(name, False, f"process {process_index}: {detail}")
    return local_result


def _compare_with_reference(actual: Any, expected: np.ndarray) -> str:
    """Returns a description of the error of `actual`, or raises `ResultMismatchError` if it exceeds the tolerance."""
    error = np.abs(np.asarray(actual, np.float64) - expected).max() / max(np.abs(expected).max(), 1)
    if not error <= _TOLERANCE:  # Also catches NaN.
        raise ResultMismatchError(f"the result differs from float64 by {error:.1e}; expected at most {_TOLERANCE:.0e}")
    return f"within {error:.0e} of float64"


def _measure_runtime(function: Callable[..., Any], *arguments: Any) -> str:
    """Returns the formatted mean time of `function(*arguments)`, after one warm-up call."""
    jax.block_until_ready(function(*arguments))
    start = time.perf_counter()
    for _ in range(_TIMED_CALL_COUNT):
        jax.block_until_ready(function(*arguments))
    return f"{(time.perf_counter() - start) / _TIMED_CALL_COUNT * 1e3:.3g} ms"


def _sample_normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def _check_xla_attention() -> str:
    inputs = _sample_normal((2, 4, 129, 16), (2, 4, 300, 16), (2, 4, 300, 16), (2, 4, 129, 300))
    q, k, v, bias = inputs
    attention_fn = jax.jit(partial(edge_attention, implementation="xla"))
    expected = softmax(q.astype(np.float64) @ k.mT / 4 + bias, axis=-1) @ v
    accuracy = _compare_with_reference(attention_fn(*inputs), expected)
    return f"{accuracy}, {_measure_runtime(attention_fn, *jax.device_put(inputs))}"


def _check_pooling() -> str:
    (x,) = _sample_normal((1000, 64))
    offsets = np.array([0, 1, 400, 1000])
    pool_fn = jax.jit(segment_pool)
    expected = np.array([segment.mean(0, np.float64) for segment in np.split(x, offsets[1:-1])])
    accuracy = _compare_with_reference(pool_fn(x, offsets), expected)
    return f"{accuracy}, {_measure_runtime(pool_fn, *jax.device_put((x, offsets)))}"


def _make_kernel_checks(device_platform: str) -> dict[str, Callable[[], str]]:
    checks: dict[str, Callable[[], str]] = {}
    for operation in (ATTENTION, PAIR_LAYER):
        for backend, dtype in product(operation.backends, map(jnp.dtype, ("float32", "bfloat16"))):
            # A CPU interprets the TPU's kernels, which users cannot compile before they launch.
            interpret = (device_platform, backend.platform) == ("cpu", "tpu")
            if not interpret and backend.platform != device_platform:
                continue
            spec = _make_kernel_spec(operation, dtype, is_small=device_platform == "cpu")
            if not operation.load_kernel(backend).get_unsupported_reason(spec):
                name = f"{operation.name}, {backend.name}, {dtype}, {'interpreted' if interpret else 'run'}"
                checks[name] = partial(_check_kernel, operation, backend, spec, interpret)
    return checks


def _make_kernel_spec(operation: Operation, dtype: np.dtype, is_small: bool) -> Hashable:
    """Returns sizes with padding and, unless `is_small`, with several of the largest blocks along each axis."""
    if operation is ATTENTION:
        return AttentionSpec(4, 2, 32, dtype, *((130, 200) if is_small else (1023, 2047)), batch=2)
    node_count = 37 if is_small else 640
    return make_pair_spec(ModelConfig(pair_width=32), dtype, (2, node_count, node_count), has_dropout=True)


def _check_kernel(operation: Operation, backend: Backend, spec: Hashable, interpret: bool) -> str:
    kernel = operation.get_function(backend.name, interpret)
    if failure := verify_kernel(kernel, operation.reference, operation.make_samples(spec)):
        raise ResultMismatchError(failure)
    if interpret:
        return "matches XLA with its gradients"
    sample = next(iter(operation.make_samples(spec)))
    kernel_ms = 1e3 * autotuning.measure_runtime(kernel, sample)
    xla_ms = 1e3 * autotuning.measure_runtime(operation.reference, sample)
    return f"matches XLA with its gradients, {kernel_ms:.3g} ms against XLA's {xla_ms:.3g} ms"


def _check_schedule(config: Config, schedule: str) -> str:
    """Checks `fwl2` and its gradients with `schedule`, by default with an entire slice on the pair axis.

    The matrices of an operand are multiples of one matrix, so that the host's reference stays small on a pod.
    """
    max_pair_axis_size = detect_cluster(select_mesh_devices(config.mesh)).slice_device_count
    has_axis_size = config.mesh.data or config.mesh.pair
    mesh = make_mesh(config.mesh if has_axis_size else replace(config.mesh, pair=max_pair_axis_size))
    data_axis_size = mesh.shape[DATA_AXIS]
    pair_axis_size = mesh.shape[PAIR_AXIS]
    channel_count = pair_axis_size if schedule == "all_to_all" else max(2, pair_axis_size // 4)
    node_count = round_up(256, pair_axis_size)
    matrices = _sample_normal(*[(node_count, node_count)] * 3)
    scales_shape = (data_axis_size, channel_count, 1, 1)
    scales = np.linspace(1, 2, math.prod(scales_shape), dtype=np.float32).reshape(scales_shape)
    context = ShardingContext(mesh)

    @partial(jax.jit, out_shardings=context.make_named_shardings(P()))
    def compute_result_range(*matrices: jax.Array) -> jax.Array:
        sharding = context.make_named_shardings(P(DATA_AXIS, None, PAIR_AXIS))
        a, b, cotangent = (jax.lax.with_sharding_constraint(scales * x[None, None], sharding) for x in matrices)
        result, vjp_fn = jax.vjp(partial(fwl2, mesh=mesh, schedule=schedule), a, b)
        unscaled = jnp.stack([result, *vjp_fn(cotangent)]) / scales[None] ** 2
        return jnp.stack([unscaled.min((1, 2)), unscaled.max((1, 2))])

    inputs = context.put_global_arrays(P(), matrices)
    a, b, cotangent = (matrix.astype(np.float64) for matrix in matrices)
    accuracy = _compare_with_reference(
        compute_result_range(*inputs), np.stack([a @ b, cotangent @ b.T, a.T @ cotangent])
    )
    runtime = _measure_runtime(compute_result_range, *inputs)
    return f"data {data_axis_size} × pair {pair_axis_size}, {accuracy} with its gradients, {runtime}"


@contextmanager
def _create_scratch_directory(parent: str) -> Iterator[Storage]:
    name = distributed.broadcast_from_primary(lambda: f".doctor-{uuid.uuid4().hex}")
    try:
        yield open_storage(f"{parent.rstrip('/')}/{name}")
    finally:
        if distributed.is_primary_process():
            open_storage(parent).remove(name)


def _check_storage(path: str) -> str:
    """Saves a checkpoint under `path` from all the devices, and restores it on every process."""
    (kernel,) = _sample_normal((1024, 1024))
    context = ShardingContext(Mesh(np.reshape(jax.devices(), (-1, 1)), (DATA_AXIS, PAIR_AXIS)))
    trees = context.put_global_arrays(P(), {"weights": {"kernel": kernel}})
    with (
        _create_scratch_directory(path) as storage,
        storage.locked() if distributed.is_primary_process() else nullcontext(),
    ):
        check_shared_access(storage)
        start = time.perf_counter()
        with CheckpointWriter(storage, TrainingProgress()) as writer:
            writer.save(TrainingProgress(step=1), trees)
        saved_at = time.perf_counter()
        _compare_with_reference(CheckpointReader(storage).restore(1, trees)["weights"]["kernel"], kernel)
        restored_at = time.perf_counter()
        distributed.wait_at_barrier()
    medium = "Cloud Storage" if is_gcs_url(path) else "disk"
    save_seconds = saved_at - start
    restore_seconds = restored_at - saved_at
    return f"{medium}: a 4 MiB checkpoint saved in {save_seconds:.2f} s and restored in {restore_seconds:.2f} s"


def _check_training(config: Config) -> str:
    """Trains on all the devices. Each process then restores the checkpoint, and must get the logged score from it."""
    mesh_options = {key: value for key, value in flatten_config(config).items() if key.startswith("mesh.")}
    with _create_scratch_directory(config.run.dir or ".") as storage:
        model = fit(_TRAINING_CONFIG | mesh_options | {"run.dir": str(storage.path)})
        restored_score = model.evaluate("val")["metrics"][model.task.metric_name]
        logged_score = distributed.broadcast_from_primary(lambda: read_validation_scores(storage)[_TRAINING_STEP_COUNT])
        distributed.wait_at_barrier()
    if not math.isclose(restored_score, logged_score, rel_tol=_TOLERANCE):
        raise ResultMismatchError(f"the restored checkpoint scores {restored_score}; training logged {logged_score}")
    mesh_shape = f"data {model.config.mesh.data} × pair {model.config.mesh.pair}"
    return f"{_TRAINING_STEP_COUNT} steps on {mesh_shape}; every process reproduced the score from the checkpoint"
