"""Creates and calls the user's blocks and heads, and reports their errors as input errors."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import PRNGKeyArray

from shardgraph.common.class_spec import ClassSpec
from shardgraph.common.errors import InputError
from shardgraph.models.layers import sample_params

# The frames of a traceback in these packages do not locate an error in the user's code.
_LIBRARY_PACKAGES = ("shardgraph", "jax", "jaxlib", "flax", "numpy", "jaxtyping", "contextlib")


def create_module(label: str, spec: ClassSpec, key: PRNGKeyArray, *arguments: Any) -> nnx.Module:
    """Returns the module of `spec` for the constructor's `arguments`, with parameters that are seeded by `key`.

    Raises:
        InputError: The constructor fails, or the module has batch statistics. `label` starts the message.
    """
    rngs = nnx.Rngs(key)
    with translate_errors(label):
        module = spec.instantiate(nnx.Module, *arguments, rngs=rngs)
    if paths := [path for path, _ in nnx.to_flat_state(nnx.state(module, nnx.BatchStat))]:
        raise InputError(
            f"{label} has batch statistics ({_format_path(paths[0])}), as nnx.BatchNorm does. They would make a "
            "prediction depend on the batch and the padding. Use nnx.LayerNorm or nnx.RMSNorm."
        )
    sample_params(module, rngs)  # Those of built-in parts that were created without `rngs`.
    return module


def create_layer_stack(label: str, spec: ClassSpec, layer_keys: Array, *arguments: Any) -> nnx.Module:
    """Returns one module whose variables have a leading axis of layers, each of which `layer_keys` seeds."""
    graph_definition, state = jax.vmap(lambda key: nnx.split(create_module(label, spec, key, *arguments)))(layer_keys)
    return nnx.merge(graph_definition, state)


def call_module(label: str, module: nnx.Module, key: PRNGKeyArray | None, *arguments: Any) -> Any:
    """Calls a copy of `module`: in training mode with its RNG streams seeded by `key`, or in evaluation mode if None.

    Raises:
        InputError: The call fails, or assigns to a variable. `label` starts the message.
    """
    graph_definition, state = nnx.split(module)
    module = nnx.merge(graph_definition, state, copy=True)
    module.set_attributes(deterministic=key is None, raise_if_not_found=False)
    initial_values = []
    for index, (path, node) in enumerate(nnx.iter_graph(module)):
        if isinstance(node, nnx.RngKey) and key is not None:
            node.set_value(jax.random.fold_in(key, index))
        elif isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState):
            initial_values.append((path, node, node.get_raw_value()))
    with translate_errors(label):
        outputs = module(*arguments)
    for path, variable, initial_value in initial_values:
        if variable.get_raw_value() is not initial_value:
            raise InputError(
                f"{label} assigns to its variable {_format_path(path)} when it is called, but only the optimizer may "
                "change a model's state. A variable that is not an nnx.Param must be constant."
            )
    return outputs


def check_output(label: str, name: str, output: Any, expected_shape: tuple[int, ...], axis_names: str) -> None:
    """Raises an `InputError` unless `output`, which `label` returned as `name`, is an array of `expected_shape`."""
    if not isinstance(output, Array):
        raise InputError(f"{label} must return {name} as a JAX array; got {type(output).__name__}.")
    if output.shape != expected_shape:
        raise InputError(
            f"{label} returned {name} with the shape {output.shape}; expected {expected_shape}: [{axis_names}]."
        )
    if jnp.iscomplexobj(output):
        raise InputError(f"{label} returned {name} with the dtype {output.dtype}; expected real numbers.")


@contextmanager
def translate_errors(label: str) -> Iterator[None]:
    """Converts an exception to an `InputError` that names `label` and the innermost line of the user's code."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        location = ""
        for frame, line_number in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARY_PACKAGES:
                location = f" at {Path(frame.f_code.co_filename).name}:{line_number}"
        raise InputError(f"{label} raised {type(error).__name__}{location}: {error}") from error


def format_label(config_key: str, spec: ClassSpec) -> str:
    """Returns how an error message names the class `spec` of `config_key`."""
    return f"model.{config_key} ({spec.class_path})"


def _format_path(path: tuple) -> str:
    return ".".join(map(str, path))
