"""Feature columns that take less memory than an array of int64 or float64, and that `np.asarray` converts to one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from jaxtyping import Float32, Int, Shaped
from scipy import sparse

from shardgraph.graphs.containers.segments import compute_offsets

MAX_DENSIFIED_CELLS = 2**34
"""Up to this many rows times columns, sparse columns are expanded one at a time for their moments and their
fingerprint, whose stored values depend on every zero. Past it, both are computed from the non-zeros."""
_MIN_SPARSE_WIDTH = 256
_MAX_STORED_DENSITY = 1 / 8
_BYTES_PER_SPARSE_COLUMN = 2048  # Its Python objects, with its name, its statistics and its entry in the schema.
_MIN_FLOAT32_ROWS = 2**14
_TRANSPOSED_ROW_COUNT = 1024

type Matrix = np.ndarray | sparse.csr_array


@dataclass(frozen=True, slots=True, eq=False)
class Float32Column:
    """A column of float64 whose source had float32, in which it is stored."""

    values: Float32[np.ndarray, " items"]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float64)

    def __len__(self) -> int:
        return len(self.values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.values.astype(dtype or self.dtype)

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.values[rows].astype(self.dtype)

    def astype(self, dtype: Any, copy: bool = True) -> "FeatureValues":
        """Returns the column as `dtype`. Columns are immutable, so `copy` has no effect."""
        return self if dtype == self.dtype else self.values.astype(dtype)


@dataclass(frozen=True, slots=True, eq=False)
class SparseColumn:
    """A column of `row_count` numbers that stores only those other than 0."""

    row_count: int
    rows: Int[np.ndarray, " nonzeros"]
    """The distinct indices of `values`, in ascending order."""
    values: Shaped[np.ndarray, " nonzeros"]

    @classmethod
    def from_values(cls, values: "FeatureValues") -> "SparseColumn":
        """Returns the numeric column `values` in sparse form."""
        if isinstance(values, SparseColumn):
            return values
        values = np.asarray(values)
        rows = np.flatnonzero(values)
        return cls(len(values), rows, values[rows])

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def __len__(self) -> int:
        return self.row_count

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = np.zeros(self.row_count, dtype or self.dtype)
        array[self.rows] = self.values
        return array

    def __getitem__(self, rows: Any) -> np.ndarray:
        return np.asarray(self)[rows]

    def astype(self, dtype: Any, copy: bool = True) -> "SparseColumn":
        """Returns the column as `dtype`. Columns are immutable, so `copy` has no effect."""
        return self if dtype == self.dtype else replace(self, values=self.values.astype(dtype))


type FeatureValues = Shaped[np.ndarray, " items"] | Float32Column | SparseColumn


def get_stored_values(values: FeatureValues) -> np.ndarray:
    """Returns an array with every value of the column `values`, except possibly its zeros, without a copy."""
    return values if isinstance(values, np.ndarray) else values.values


def should_store_sparse(row_count: int, column_count: int, nonzero_count: int) -> bool:
    """Returns whether a matrix of `row_count` by `column_count` with `nonzero_count` non-zeros is stored sparse."""
    return column_count >= _MIN_SPARSE_WIDTH and nonzero_count < _MAX_STORED_DENSITY * row_count * column_count


def densify_matrix(matrix: Matrix) -> np.ndarray:
    """Returns `matrix` as an array, which is `matrix` itself unless that is sparse."""
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def convert_to_csr(matrix: Matrix) -> sparse.csr_array:
    """Returns the sparse `matrix` as a two-dimensional CSR array without duplicate entries. It is not modified."""
    matrix = sparse.csr_array(matrix.reshape(matrix.shape[0], -1))
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def estimate_column_bytes(matrix: Matrix, *, is_compact: bool) -> float:
    """Returns the memory that the columns of `matrix` need. The arguments are those of `split_matrix`."""
    row_count, column_count = matrix.shape[0], math.prod(matrix.shape[1:])
    if is_compact and not isinstance(matrix, np.ndarray) and should_store_sparse(row_count, column_count, matrix.nnz):
        return _BYTES_PER_SPARSE_COLUMN * column_count + 12 * matrix.nnz
    return (4 if is_compact and matrix.dtype == np.float32 else 8) * row_count * column_count


def split_matrix(matrix: Matrix, *, is_compact: bool) -> list[FeatureValues]:
    """Returns the columns of the numeric `matrix`: int64 if it has integers, and otherwise float64.

    If `is_compact`, the columns of a wide, mostly zero matrix are sparse, and those of a long one retain float32.
    """
    dtype = np.dtype(np.int64 if matrix.dtype.kind in "iu" else np.float64)
    row_count, column_count = matrix.shape
    nonzero_count = int(np.count_nonzero(matrix)) if isinstance(matrix, np.ndarray) else matrix.nnz
    if is_compact and should_store_sparse(row_count, column_count, nonzero_count):
        if isinstance(matrix, np.ndarray):
            indices = matrix.nonzero()
            matrix = sparse.coo_array((matrix[indices].astype(dtype), indices), shape=matrix.shape)
        columns = sparse.csc_array(matrix, dtype=dtype, copy=True)
        columns.eliminate_zeros()
        return [
            SparseColumn(row_count, columns.indices[start:stop], columns.data[start:stop])
            for start, stop in pairwise(columns.indptr.tolist())
        ]
    if is_compact and row_count >= _MIN_FLOAT32_ROWS and matrix.dtype in (np.float16, np.float32, np.bool_):
        return list(map(Float32Column, _transpose_matrix(matrix, np.dtype(np.float32))))
    return list(_transpose_matrix(matrix, dtype))


def concatenate_columns(chunks: Sequence[FeatureValues]) -> FeatureValues:
    """Joins the numeric `chunks` of one column. The result is sparse if any of them is."""
    if not any(isinstance(chunk, SparseColumn) for chunk in chunks):
        return np.concatenate([np.asarray(chunk) for chunk in chunks])
    columns = list(map(SparseColumn.from_values, chunks))
    offsets = compute_offsets(np.array(list(map(len, columns))))
    rows = np.concatenate([column.rows + offset for column, offset in zip(columns, offsets, strict=False)])
    return SparseColumn(int(offsets[-1]), rows, np.concatenate([column.values for column in columns]))


def _transpose_matrix(matrix: Matrix, dtype: np.dtype) -> np.ndarray:
    """Returns a contiguous transpose of `matrix` in `dtype`. Each block of rows fits in the CPU cache."""
    transposed = np.empty(matrix.shape[::-1], dtype)
    for start in range(0, matrix.shape[0], _TRANSPOSED_ROW_COUNT):
        rows = slice(start, start + _TRANSPOSED_ROW_COUNT)
        transposed[:, rows] = densify_matrix(matrix[rows]).T
    return transposed
