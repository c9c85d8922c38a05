"""Vocabularies and standardization, which turn feature columns into the arrays that the model reads."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, Shaped
from scipy import sparse

from shardgraph.common.errors import InputError, format_names
from shardgraph.graphs.containers.column import FLOAT32_MAX
from shardgraph.graphs.containers.compact_columns import (
    MAX_DENSIFIED_CELLS,
    FeatureValues,
    Matrix,
    SparseColumn,
    get_stored_values,
    should_store_sparse,
)
from shardgraph.graphs.containers.raw_graphs import Features
from shardgraph.graphs.containers.segments import compute_offsets
from shardgraph.graphs.containers.version import DATA_VERSION
from shardgraph.graphs.features.feature_types import (
    MAX_SPARSE_DENSITY,
    MIN_SPARSE_COLUMNS,
    compute_sparse_scales,
    is_quantity,
)

MAX_CATEGORIES = 128
"""An integer column with more distinct values than this is numerical. All chemical elements fit within it."""
MAX_CATEGORY_COLUMNS = 64
"""More integer columns than this are treated as a numerical vector, such as a bag of words."""
_COLUMNS_PER_BLOCK = 16
"""Columns are transposed into rows in blocks, each of which fills one cache line of a row."""


@dataclass
class _ColumnStatistics:
    """Running statistics of the training values of one column."""

    dtype_kind: str
    """NumPy's `dtype.kind`: "U" for strings, "i" for integers or "f" for floats."""
    is_categorical: bool | None = None
    """The type that the user or a base run requires, or None to infer it."""
    value_counts: Counter[Any] = field(default_factory=Counter)
    count: int = 0
    nonzero_count: int = 0
    mean: float = 0.0
    squared_deviation_sum: float = 0.0
    is_binary: bool = True

    @property
    def may_be_categorical(self) -> bool:
        if self.is_categorical is not None:
            return self.is_categorical
        return self.dtype_kind == "U" or (self.dtype_kind == "i" and len(self.value_counts) <= MAX_CATEGORIES)

    @property
    def is_sparse(self) -> bool:
        """Whether the column could be numerical, and most of its values are 0."""
        is_number = self.dtype_kind != "U" and not self.is_categorical
        return is_number and self.nonzero_count <= MAX_SPARSE_DENSITY * self.count

    def update(
        self, values: Shaped[np.ndarray, " items"], zero_count: int = 0, dense_values: np.ndarray | None = None
    ) -> None:
        """Adds rows, merging the mean and the variance by the parallel algorithm of Chan et al.

        Args:
            values: The values of the rows.
            zero_count: The number of further rows, whose value is 0.
            dense_values: All these rows in order. With them, the moments are rounded as those of a dense column are.
        """
        if self.dtype_kind == "f" and (is_missing := np.isnan(values)).any():
            values = values[~is_missing]
            dense_values = None if dense_values is None else dense_values[~np.isnan(dense_values)]
        if self.may_be_categorical:
            distinct_values, counts = np.unique(values, return_counts=True)
            value_counts = dict(zip(distinct_values.tolist(), counts.tolist(), strict=True))
            self.value_counts.update(({values.dtype.type(0).item(): zero_count} if zero_count else {}) | value_counts)
        row_count = len(values) + zero_count
        if self.dtype_kind == "U" or not row_count:
            return
        if zero_count and dense_values is None:
            mean = float(values.sum(dtype=np.float64)) / row_count
            variance = (float(np.square(values - mean).sum()) + zero_count * mean**2) / row_count
        else:
            all_values = values if dense_values is None else dense_values
            mean_array = all_values.mean(keepdims=True)
            mean, variance = float(mean_array[0]), float(all_values.var(mean=mean_array))
        new_fraction = row_count / (self.count + row_count)
        mean_difference = mean - self.mean
        self.squared_deviation_sum += variance * row_count + mean_difference**2 * self.count * new_fraction
        self.count += row_count
        self.nonzero_count += int(np.count_nonzero(values))
        self.mean += mean_difference * new_fraction
        self.is_binary = self.is_binary and bool(((values == 0) | (values == 1)).all())

    def compute_nonzero_magnitude(self) -> float:
        """Returns the root mean square of the non-zero values, or 0 if there are none."""
        if self.is_binary:
            return float(self.nonzero_count > 0)
        return ((self.squared_deviation_sum + self.count * self.mean**2) / self.nonzero_count) ** 0.5

    def compute_center_and_scale(self) -> list[float]:
        if self.is_binary:
            return [0.0, 1.0]
        standard_deviation = (self.squared_deviation_sum / self.count) ** 0.5
        # The standard deviation of a constant column is rounding error, which must not be amplified.
        return [self.mean, standard_deviation if standard_deviation > 1e-12 * abs(self.mean) else 1.0]


@dataclass
class FeatureStatistics:
    """Accumulates statistics over chunks of features, and fits a `FeatureTransform` to them."""

    is_categorical: Mapping[str, bool] = field(default_factory=dict)
    """The required type of some columns, by name. The types of the others are inferred."""
    columns: dict[str, _ColumnStatistics] = field(default_factory=dict)

    def add_rows(self, features: Features, training_mask: Bool[np.ndarray, " items"]) -> None:
        """Adds the rows of `features` for which `training_mask` is True."""
        row_count = int(training_mask.sum())
        rows = slice(None) if row_count == len(training_mask) else training_mask
        densifies_columns = len(features) * len(training_mask) <= MAX_DENSIFIED_CELLS
        for name, values in features.items():
            if name not in self.columns:
                self.columns[name] = _ColumnStatistics(values.dtype.kind, self.is_categorical.get(name))
            if isinstance(values, SparseColumn):
                nonzeros = values.values[training_mask[values.rows]]
                self.columns[name].update(
                    nonzeros, row_count - len(nonzeros), values[rows] if densifies_columns else None
                )
            else:
                self.columns[name].update(values[rows])

    def make_transform(self, version: int = DATA_VERSION, *, integers_are_types: bool = False) -> "FeatureTransform":
        """Returns a transform that is fitted to the accumulated rows.

        Args:
            version: The value of `data.version`.
            integers_are_types: Whether the format defines its integers as types, so that none is a quantity.
        """
        numerical_names = self._select_numerical_integers(infers_quantities=version >= 2 and not integers_are_types)
        categories = {}
        numbers = {}
        for name, column in self.columns.items():
            if column.may_be_categorical and name not in numerical_names:
                categories[name] = sorted(column.value_counts)
            elif column.dtype_kind == "U":
                raise InputError(f"data.numerical includes the feature {name!r}, but it holds text.")
            else:
                numbers[name] = column.compute_center_and_scale()
        if version >= 2:
            magnitudes = {name: self.columns[name].compute_nonzero_magnitude() for name in self._select_sparse(numbers)}
            numbers |= {name: [0.0, scale] for name, scale in compute_sparse_scales(magnitudes).items()}
        return FeatureTransform(categories, numbers)

    def _select_numerical_integers(self, infers_quantities: bool) -> set[str]:
        """Returns the integer columns of no required type that are quantities or the components of a vector."""
        columns = {
            name: column
            for name, column in self.columns.items()
            if column.dtype_kind == "i" and column.is_categorical is None
        }
        if len(columns) > MAX_CATEGORY_COLUMNS:
            return set(columns)
        if not infers_quantities:
            return set()
        names = {name for name, column in columns.items() if is_quantity(column.value_counts)}
        sparse_names = self._select_sparse(columns)
        has_counts = not all(columns[name].is_binary for name in sparse_names)
        return names.union(sparse_names) if has_counts else names

    def _select_sparse(self, names: Collection[str]) -> list[str]:
        """Returns the sparse columns among `names` if they are enough for a sparse vector, and otherwise none."""
        sparse_names = [name for name in names if self.columns[name].is_sparse]
        return sparse_names if len(sparse_names) >= MIN_SPARSE_COLUMNS else []

    def extend_transform(self, base: "FeatureTransform", field_level: str) -> "FeatureTransform":
        """Returns the transform `base` with any new categories added. `field_level` is "node" or "edge"."""
        if set(self.columns) != set(base.names):
            raise base.make_mismatch_error(list(self.columns), field_level)
        for name in base.numbers:
            if self.columns[name].dtype_kind == "U":
                raise InputError(f"The run was trained on numbers in {name!r}, but this data has text there.")
        categories = {
            name: sorted(
                {*vocabulary, *self.columns[name].value_counts}, key=lambda value: (isinstance(value, str), value)
            )
            for name, vocabulary in base.categories.items()
        }
        return FeatureTransform(categories, base.numbers)


@dataclass(frozen=True)
class FeatureTransform:
    """The fitted transform of the node features or of the edge features.

    The field names are stored as keys in `run.json`.
    """

    categories: dict[str, list[Any]]
    """The sorted vocabulary of each categorical column. All columns share one embedding table, in which each has a
    row for out-of-vocabulary values followed by a row for each of these values."""
    numbers: dict[str, list[float]]
    """The center and the scale of each numerical column."""

    @property
    def names(self) -> list[str]:
        """The names of the categorical columns, followed by those of the numerical columns."""
        return [*self.categories, *self.numbers]

    @property
    def vocabulary_size(self) -> int:
        """The number of rows in the shared embedding table."""
        return sum(len(values) + 1 for values in self.categories.values())

    @property
    def table_offsets(self) -> Int[np.ndarray, " columns"]:
        """The out-of-vocabulary row of each categorical column in the embedding table."""
        return np.cumsum([0, *(len(values) + 1 for values in self.categories.values())])[:-1]

    def transform_features(self, features: Features, row_count: int, field_level: str) -> dict[str, Matrix]:
        """Transforms feature columns. An unseen category is out of vocabulary, and a missing number becomes 0.

        Args:
            features: The untransformed columns.
            row_count: The length of each column.
            field_level: "node", "edge" or "pair".

        Returns:
            The arrays `{field_level}_categories` and `{field_level}_numbers`, each of shape (rows, columns).
            Wide and mostly zero `node_numbers` are a CSR array, whether `features` are sparse or not.
        """
        categories = np.zeros((len(self.categories), row_count), np.min_scalar_type(self.vocabulary_size))
        numbers = np.zeros((0, len(self.numbers)), np.float32)
        if row_count:
            self._check_names(features, field_level)
            for index, (name, table_offset) in enumerate(zip(self.categories, self.table_offsets, strict=True)):
                categories[index] = table_offset + _look_up_categories(
                    np.asarray(features[name]), self.categories[name]
                )
            is_sparse = field_level == "node" and self._are_numbers_sparse(features, row_count)
            numbers = (self._make_sparse_numbers if is_sparse else self._make_dense_numbers)(features, row_count)
        return {f"{field_level}_categories": categories.T.copy(), f"{field_level}_numbers": numbers}

    def _are_numbers_sparse(self, features: Features, row_count: int) -> bool:
        """Returns whether the transformed numerical `features` are mostly zero. Centering makes a column dense."""
        if not should_store_sparse(row_count, len(self.numbers), nonzero_count=0):
            return False
        nonzero_count = sum(
            row_count if center else int(np.count_nonzero(get_stored_values(features[name])))
            for name, (center, _) in self.numbers.items()
        )
        return should_store_sparse(row_count, len(self.numbers), nonzero_count)

    def _make_dense_numbers(self, features: Features, row_count: int) -> np.ndarray:
        numbers = np.empty((row_count, len(self.numbers)), np.float32)
        names = list(self.numbers)
        for start in range(0, len(names), _COLUMNS_PER_BLOCK):
            block = slice(start, start + _COLUMNS_PER_BLOCK)
            columns = [_standardize_values(features[name], *self.numbers[name]) for name in names[block]]
            numbers[:, block] = np.stack(columns).T
        return numbers

    def _make_sparse_numbers(self, features: Features, row_count: int) -> sparse.csr_array:
        column_rows, column_values = [], []
        index_dtype = sparse.get_index_dtype(maxval=row_count)
        for name, (center, scale) in self.numbers.items():
            if center:
                rows, values = np.arange(row_count), features[name]
            else:
                column = SparseColumn.from_values(features[name])
                rows, values = column.rows, column.values
            column_rows.append(rows.astype(index_dtype, copy=False))
            column_values.append(_standardize_values(values, center, scale))
        offsets = compute_offsets(np.array(list(map(len, column_rows))))
        offsets = offsets.astype(sparse.get_index_dtype(maxval=offsets[-1]))
        numbers = sparse.csc_array(
            (np.concatenate(column_values), np.concatenate(column_rows), offsets), shape=(row_count, len(self.numbers))
        )
        numbers.eliminate_zeros()
        return numbers.tocsr()

    def find_unseen_rows(self, categories: Int[np.ndarray, "items columns"]) -> dict[str, np.ndarray]:
        """Returns, by column name, the rows of the transformed `categories` that are out of vocabulary, if any are."""
        rows_by_name = {}
        for column, name, table_offset in zip(categories.T, self.categories, self.table_offsets, strict=True):
            if len(rows := np.flatnonzero(column == table_offset)):
                rows_by_name[name] = rows
        return rows_by_name

    def map_embedding_rows(self, base: "FeatureTransform") -> list[int]:
        """Returns, for each row of this embedding table, the row that the transform `base` uses for its category."""
        rows = []
        table_offset = 0
        for name, vocabulary in base.categories.items():
            indices = _index_vocabulary(vocabulary)
            rows += [table_offset + indices.get(value, 0) for value in (None, *self.categories[name])]
            table_offset += len(vocabulary) + 1
        return rows

    def make_mismatch_error(self, actual_names: list[str], field_level: str) -> InputError:
        """Returns the error for data whose features at `field_level` are `actual_names` instead of `names`."""
        return InputError(
            f"The run was trained on the {field_level} features {format_names(self.names, 12) or 'none'}, "
            f"but this data has {format_names(actual_names, 12) or 'none'}."
        )

    def _check_names(self, features: Features, field_level: str) -> None:
        """Rejects a field that is absent or has a different width. A field that the run never saw is ignored."""
        expected_names = set(self.names)
        field_names = {strip_component_index(name) for name in expected_names}
        if expected_names != {name for name in features if strip_component_index(name) in field_names}:
            raise self.make_mismatch_error(list(features), field_level)


def strip_component_index(column_name: str) -> str:
    """Returns the name of the field that `column_name` belongs to: "x" for "x_3"."""
    stem, _, index = column_name.rpartition("_")
    return stem if index.isdigit() else column_name


def _standardize_values(values: FeatureValues, center: float, scale: float) -> np.ndarray:
    """Returns `values` minus `center` and divided by `scale`, in float32. A missing value becomes 0."""
    standardized = ((np.asarray(values) - center) / scale).clip(-FLOAT32_MAX, FLOAT32_MAX).astype(np.float32)
    standardized[np.isnan(standardized)] = 0
    return standardized


def _index_vocabulary(vocabulary: list[Any]) -> dict[Any, int]:
    """Numbers the values of `vocabulary` from 1, because index 0 is for out-of-vocabulary values."""
    return {value: index for index, value in enumerate(vocabulary, start=1)}


def _look_up_categories(values: Shaped[np.ndarray, " items"], vocabulary: list[Any]) -> Int[np.ndarray, " items"]:
    """Returns the 1-based index in `vocabulary` of each of `values`, or 0 for a value that is not in it."""
    indices = _index_vocabulary(vocabulary)
    distinct_values = np.unique(values)
    distinct_indices = np.array([indices.get(value, 0) for value in distinct_values.tolist()])
    return distinct_indices[np.searchsorted(distinct_values, values)]
