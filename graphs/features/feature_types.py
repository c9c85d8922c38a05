"""Decides which feature columns are categorical, and how sparse columns are scaled."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

MIN_SPARSE_COLUMNS = 16
"""With at least this many sparse columns, they are treated as one sparse vector, such as a bag of words."""
MAX_SPARSE_DENSITY = 0.5
"""The maximum fraction of non-zero values in a sparse column."""

# Limits on the perplexity, which is the number of equally frequent values that have the same entropy. It is about 3 for
# the atom types of organic molecules, and 18 for amino acids.
_MAX_PERPLEXITY = 8
_MAX_ENUMERATION_PERPLEXITY = 32
_MAX_CODE = 127  # Above every atomic number.
_MIN_RANGE_COVERAGE = 0.75
_MIN_QUANTITY_VALUE_COUNT = 4
_MAX_SCALE_RATIO = 30


def is_quantity(value_counts: Counter[int]) -> bool:
    """Returns whether integers with the frequencies `value_counts` measure something, instead of naming types.

    Types are either numbered from 0 or 1, or they are small numbers of which a few dominate, as atomic numbers are.
    """
    if len(value_counts) < _MIN_QUANTITY_VALUE_COUNT:
        return False
    values = sorted(value_counts)
    probabilities = np.array(list(value_counts.values())) / value_counts.total()
    perplexity = np.exp(-(probabilities * np.log(probabilities)).sum())
    step = int(np.gcd.reduce(np.diff(values)))
    covers_range = len(values) >= _MIN_RANGE_COVERAGE * ((values[-1] - values[0]) // step + 1)
    if covers_range and step > 1:
        return True
    if covers_range and values[0] in (-1, 0, 1):
        return bool(perplexity > _MAX_ENUMERATION_PERPLEXITY)
    return bool(perplexity > _MAX_PERPLEXITY) or max(-values[0], values[-1]) > _MAX_CODE


def compute_sparse_scales(magnitudes: Mapping[str, float]) -> dict[str, float]:
    """Returns the scale of each sparse column, given the root mean square of its non-zero values in `magnitudes`.

    The columns share the median magnitude. A scale for each would amplify the rarest words and undo TF-IDF weights.
    A column whose magnitude is far from the median has another unit, and keeps its own.
    """
    shared_scale = float(np.median([magnitude for magnitude in magnitudes.values() if magnitude] or [1.0]))
    return {
        name: shared_scale if not magnitude or _is_comparable(magnitude, shared_scale) else magnitude
        for name, magnitude in magnitudes.items()
    }


def _is_comparable(magnitude: float, scale: float) -> bool:
    return 1 / _MAX_SCALE_RATIO <= magnitude / scale <= _MAX_SCALE_RATIO
