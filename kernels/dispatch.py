"""Chooses between an operation's XLA reference and its kernels.

A *spec* is an operation's hashable description of a call: its sizes and dtypes, but no arrays.
"""

import functools
import importlib
import logging
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import jax

from shardgraph.kernels import autotuning
from shardgraph.kernels.verification import Sample, verify_kernel

AUTO = "auto"
REFERENCE = "xla"

# False, True for Pallas's plain interpreter, or a backend's interpreter options, such as pltpu.InterpretParams.
Interpret = Hashable

_logger = logging.getLogger("shardgraph")


class BackendError(ValueError):
    """The requested backend does not exist, or cannot run this call on this device."""


@dataclass(frozen=True)
class Choice:
    """The backend that runs a call, and why."""

    implementation: str
    reason: str


@dataclass(frozen=True)
class Kernel:
    """One backend's implementation of an operation. Its module lists it in `KERNELS`, under the operation's name."""

    run: Callable[..., Any]
    """Takes the reference's arguments and the keyword `interpret`."""
    get_unsupported_reason: Callable[[Any], str | None]
    """Returns why the kernel cannot run a spec, or None."""
    make_verification_spec: Callable[[Any], Hashable]
    """Returns a small spec that compiles to the same blocks as the given one."""
    get_inefficiency_reason: Callable[[Any], str | None] = lambda _: None
    """Returns why XLA suits a spec better, or None. Only `auto` calls it."""


@dataclass(frozen=True)
class Backend:
    """A backend's name and module. The module is imported on first use, because Pallas is slow to import."""

    name: str
    platform: str
    module: str
    is_autotuned: bool = True
    """Whether `auto` must also measure it to be faster than XLA."""


@dataclass(frozen=True)
class Operation:
    """A reference, its backends, and inputs on which to compare them."""

    name: str
    reference: Callable[..., Any]
    make_samples: Callable[[Any], Iterable[Sample]]
    backends: tuple[Backend, ...]
    make_benchmark_spec: Callable[[Any], Hashable] = lambda spec: spec
    """Limits a spec to a size that represents it and that the reference has the memory for."""

    def choose(self, implementation: str, spec: Hashable, interpret: Interpret = False) -> Choice:
        """Resolves `auto`, or checks that a named backend can run `spec`. It may be called while tracing."""
        if implementation == AUTO:
            return _choose_automatically(self, spec, _get_target(), interpret)
        if implementation != REFERENCE:
            backend, target = self.get_backend(implementation), _get_target()
            if not _is_interpreted(backend, interpret) and backend.platform != target.platform:
                alternative = "" if backend.platform == "cpu" else ", or interpret the kernel"
                raise BackendError(
                    f"{backend.name} needs a {backend.platform.upper()}, but the device is "
                    f"{target.device_kind}: use {AUTO!r} or {REFERENCE!r}{alternative}"
                )
            if reason := self.load_kernel(backend).get_unsupported_reason(spec):
                raise BackendError(f"{backend.name} {reason}: use {AUTO!r} or {REFERENCE!r}")
            if _is_interpreted(backend, interpret):
                return Choice(implementation, "requested by name, interpreted")
        return Choice(implementation, "requested by name")

    def predict_implementation(self, implementation: str, spec: Hashable, interpret: Interpret = False) -> str:
        """Returns what `choose` will return if verification and autotuning succeed. It needs no attached device."""
        if implementation != AUTO:
            return implementation
        platform = _get_target().platform
        eligible = (
            backend for backend in self.backends if not _get_skip_reason(self, backend, spec, platform, interpret)
        )
        return next((backend.name for backend in eligible), REFERENCE)

    def get_function(self, implementation: str, interpret: Interpret = False) -> Callable[..., Any]:
        """Returns a backend, which is not `auto`, as a function of the reference's arguments."""
        if implementation == REFERENCE:
            return self.reference
        return functools.partial(self.load_kernel(self.get_backend(implementation)).run, interpret=interpret)

    def load_kernel(self, backend: Backend) -> Kernel:
        return importlib.import_module(backend.module).KERNELS[self.name]

    def get_backend(self, name: str) -> Backend:
        for backend in self.backends:
            if backend.name == name:
                return backend
        names = ", ".join([AUTO, REFERENCE, *(backend.name for backend in self.backends)])
        raise BackendError(f"{self.name} has no backend {name!r}; choose from {names}")


@dataclass(frozen=True)
class _Target:
    """The kind of device for which the caller is tracing."""

    platform: str
    device_kind: str


def _get_target() -> _Target:
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.config.jax_default_device
    if device is None or isinstance(device, str):  # The default device may be a platform's name.
        device = jax.local_devices(backend=device)[0]
    return _Target(device.platform, device.device_kind)


def _is_interpreted(backend: Backend, interpret: Interpret) -> bool:
    return bool(interpret) and backend.platform != "cpu"


@functools.cache
def _choose_automatically(operation: Operation, spec: Hashable, target: _Target, interpret: Interpret) -> Choice:
    reasons: list[str] = []
    verified: list[Backend] = []
    log_level = logging.DEBUG
    for backend in operation.backends:
        is_interpreted = _is_interpreted(backend, interpret)
        if reason := _get_skip_reason(operation, backend, spec, target.platform, interpret):
            reasons.append(f"{backend.name} {reason}")
        elif not is_interpreted and jax.local_devices()[0].device_kind != target.device_kind:
            reasons.append(f"{backend.name} cannot be checked, as the default device is not a {target.device_kind}")
        elif failure := _verify(
            operation,
            backend,
            operation.load_kernel(backend).make_verification_spec(spec),
            is_interpreted and interpret,
        ):
            reasons.append(f"{backend.name} {failure}")
            log_level = logging.WARNING
        else:
            location = "in the interpreter" if is_interpreted else f"on {target.device_kind}"
            reasons.append(f"{backend.name} matched the reference's outputs and gradients {location}")
            verified.append(backend)

    implementation = verified[0].name if verified else REFERENCE
    if not interpret and any(backend.is_autotuned for backend in verified):
        names = [REFERENCE, *(backend.name for backend in verified)]
        runtimes = {name: _get_runtime(operation, name, operation.make_benchmark_spec(spec)) for name in names}
        implementation = min(runtimes, key=runtimes.__getitem__)
        reasons.append(", ".join(f"{name} took {1e3 * seconds:.3g} ms" for name, seconds in runtimes.items()))
    return _log_choice(operation.name, Choice(implementation, "; ".join(reasons) or "the only backend"), log_level)


def _get_skip_reason(
    operation: Operation, backend: Backend, spec: Hashable, platform: str, interpret: Interpret
) -> str | None:
    """Returns why `auto` does not consider `backend`, or None."""
    if interpret and backend.platform == "gpu":  # Its interpreter cannot run inside shard_map or checkpoint.
        return "is interpreted only when requested by name"
    if not _is_interpreted(backend, interpret) and backend.platform != platform:
        return f"needs a {backend.platform.upper()}"
    kernel = operation.load_kernel(backend)
    return kernel.get_unsupported_reason(spec) or kernel.get_inefficiency_reason(spec)


def _get_runtime(operation: Operation, implementation: str, spec: Hashable) -> float:
    def measure_runtime() -> float:
        sample = next(iter(operation.make_samples(spec)))
        return autotuning.measure_runtime(operation.get_function(implementation), sample)

    return autotuning.get_cached_result(f"runtime of {operation.name} {implementation} {spec}", measure_runtime)


@functools.cache
def _verify(operation: Operation, backend: Backend, spec: Hashable, interpret: Interpret) -> str | None:
    def run_verification() -> str | None:
        kernel = operation.get_function(backend.name, interpret)
        return verify_kernel(kernel, operation.reference, operation.make_samples(spec))

    # A failure may be transient, such as a lack of memory, so it is not cached.
    name = f"verification of {operation.name} {backend} {spec} {interpret} on {autotuning.HOST_NAME}"
    return autotuning.get_cached_result(name, run_verification, is_cacheable=lambda failure: failure is None)


@functools.cache  # Many specs share one reason, which is logged once.
def _log_choice(operation_name: str, choice: Choice, level: int) -> Choice:
    _logger.log(level, "%s uses %s: %s", operation_name, choice.implementation, choice.reason)
    return choice
