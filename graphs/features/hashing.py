"""Vectorized 64-bit hashes. Runs store values that derive from them, so the results must not change."""

import hashlib
from collections.abc import Iterable

import numpy as np
from jaxtyping import Int, UInt64

from shardgraph.graphs.containers.compact_columns import FeatureValues, Float32Column, SparseColumn
from shardgraph.graphs.containers.raw_graphs import Features
from shardgraph.graphs.containers.segments import compute_offsets

type Hashes = UInt64[np.ndarray, " items"]


def mix_bits(values: UInt64[np.ndarray, "*shape"], salt: int | np.uint64 = 0) -> UInt64[np.ndarray, "*shape"]:
    """Returns the SplitMix64 hash of `values` + `salt`. A sum of such hashes is a hash of their multiset."""
    mixed = values + np.uint64((int(salt) + 0x9E3779B97F4A7C15) % 2**64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(multiplier)
    return mixed ^ (mixed >> np.uint64(31))


def hash_texts(texts: Iterable[str]) -> Hashes:
    """Returns a hash of each of `texts`."""
    digests = (hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest() for text in texts)
    return np.frombuffer(b"".join(digests), "<u8")


def hash_feature_rows(features: Features, row_count: int) -> Hashes:
    """Returns a hash of each of the `row_count` rows of `features`, whatever the order and dtypes of the columns."""
    hashes = np.zeros(row_count, np.uint64)
    salts = hash_texts(features)
    # A sparse column adds the hash of 0 to every row, and corrects it in the rows that have another value.
    zero_hashes = mix_bits(salts)
    for salt, zero_hash, values in zip(salts, zero_hashes, features.values(), strict=True):
        if isinstance(values, SparseColumn):
            hashes[values.rows] += mix_bits(_convert_to_bits(values.values), salt) - zero_hash
        else:
            hashes += mix_bits(_convert_to_bits(values), salt)
    is_sparse = np.array([isinstance(values, SparseColumn) for values in features.values()], bool)
    return hashes + zero_hashes[is_sparse].sum()


def sum_segments(hashes: Hashes, counts: Int[np.ndarray, " segments"]) -> UInt64[np.ndarray, " segments"]:
    """Returns the sum, modulo 2**64, of each segment of `hashes`, for the segment lengths `counts`."""
    partial_sums = np.zeros(len(hashes) + 1, np.uint64)
    np.cumsum(hashes, out=partial_sums[1:])
    return np.diff(partial_sums[compute_offsets(counts)])


def _convert_to_bits(values: FeatureValues) -> Hashes:
    """Returns equal bits for equal `values`. Non-integers are compared as float32, as the model receives them."""
    if values.dtype.kind in "UO":
        distinct_values, indices = np.unique(values, return_inverse=True)
        return hash_texts(map(str, distinct_values.tolist()))[indices]
    numbers = np.asarray(values, np.float64)
    if values.dtype.kind == "f":
        if not isinstance(values, Float32Column):
            numbers = np.where(numbers == np.round(numbers), numbers, numbers.astype(np.float32))
        # Adding zero converts -0.0 to 0.0. NaN has many bit patterns, and no feature is infinite.
        numbers += 0.0
        numbers[np.isnan(numbers)] = np.inf
    return numbers.view(np.uint64)
