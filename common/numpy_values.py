"""Converts the NumPy values that a caller passes as options."""

from typing import Any


def convert_numpy_values(value: Any) -> Any:
    """Returns `value` with its arrays, tuples and NumPy scalars as built-in lists and scalars, recursively.

    A float takes its shortest decimal form, so `np.float32(0.001)` gives 0.001 and not 0.0010000000474974513.
    """
    if not hasattr(value, "__array__"):
        return list(map(convert_numpy_values, value)) if isinstance(value, list | tuple) else value
    import numpy as np  # `--help` imports this module, and must not load NumPy.

    array = np.asarray(value)
    if array.ndim:
        return list(map(convert_numpy_values, array))
    return float(str(array[()])) if array.dtype.kind == "f" else array.item()
