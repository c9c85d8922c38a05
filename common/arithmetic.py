"""Integer rounding, for Python integers and NumPy arrays."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `--help` imports this module, and must not load NumPy.
    import numpy as np


def ceil_div[Integers: (int, np.ndarray)](dividend: Integers, divisor: int) -> Integers:
    """Returns `dividend / divisor`, rounded up."""
    return -(-dividend // divisor)


def round_up[Integers: (int, np.ndarray)](value: Integers, multiple: int) -> Integers:
    """Returns the smallest multiple of `multiple` that is at least `value`."""
    return ceil_div(value, multiple) * multiple


def round_up_to_power_of_two(value: int) -> int:
    """Returns the smallest power of two that is at least `value`."""
    return 1 << max(value - 1, 0).bit_length()
