"""Kernel ridge regression on the fingerprints of molecules: a baseline, which a run can average with its network."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, UInt8, UInt16
from scipy import sparse

from shardgraph.graphs import GraphSet, Schema
from shardgraph.graphs.features.fingerprints import FINGERPRINT_WEIGHTS, Fingerprints, iterate_fingerprints
from shardgraph.train.calibration.scores import (
    Scores,
    compute_negative_log_likelihood,
    make_class_mask,
)

_MAX_MOLECULE_COUNT = 5000
_MAX_ATOM_COUNT = 250_000
_CHUNK_ATOM_COUNT = 2**14
_MIN_COPY_SIMILARITY = 1 - 1e-6
_RIDGE_PENALTIES = 2.0 ** np.arange(-7, 4)
_LOGIT_SCALES = 2.0 ** np.arange(-1, 5.1, 0.25)


def describe_fingerprint_obstacle(schema: Schema, graphs: GraphSet) -> str | None:
    """Returns why no fingerprint model can be fitted to the training `graphs` of `schema` in seconds, or None."""
    if not schema.smiles_column:
        return "the graphs are not molecules"
    if schema.level != "graph" or schema.extra_groups or schema.is_masked:
        return "the targets must be labels of molecules, and have the same task"
    # Each distinct set of labeled molecules takes an eigendecomposition.
    label_counts = np.unique(~np.isnan(graphs.labels), axis=1).sum(axis=0, dtype=np.float64)
    effective_count = max(len(graphs), (label_counts**3).sum() ** (1 / 3))
    if round(effective_count) > _MAX_MOLECULE_COUNT or graphs.n_node.sum() > _MAX_ATOM_COUNT:
        return (
            f"the limit is {_MAX_MOLECULE_COUNT:,} training molecules with {_MAX_ATOM_COUNT:,} atoms, and fewer if the "
            "targets have different missing labels"
        )
    return None


@dataclass(frozen=True, eq=False)
class FingerprintModel:
    """Scores a molecule by its weighted Tanimoto similarities to the molecules that it was fitted to.

    Those may include the validation split. A molecule with the fingerprints of a validation molecule is then scored by
    the fit to the training split alone, so that validation scores are held out however they are computed.
    """

    schema: Schema
    packed_bits: UInt8[np.ndarray, "fingerprints molecules bytes"]
    """The fingerprints of the training molecules, and then of any validation molecules."""
    coefficients: Float[np.ndarray, "molecules targets *classes"]
    training_coefficients: Float[np.ndarray, "training_molecules targets *classes"]
    """The coefficients of the fit to the training molecules alone."""
    offsets: Float[np.ndarray, "targets *classes"]

    @classmethod
    def fit(cls, schema: Schema, graphs: GraphSet, validation_graphs: GraphSet | None = None) -> "FingerprintModel":
        """Fits the labels of `graphs`, and of any `validation_graphs`.

        The leave-one-out error selects the penalty and the scale of the logits.
        """
        graph_sets = [graphs] if validation_graphs is None else [graphs, validation_graphs]
        chunks = [
            [np.packbits(fingerprints.make_matrix().astype(bool).toarray(), axis=1) for fingerprints in chunk]
            for graph_set in graph_sets
            for _, chunk in _iterate_chunks(graph_set, schema)
        ]
        packed_bits = np.concatenate(chunks, axis=1)
        kernel = _compute_gram_matrix(packed_bits)
        labels = np.concatenate([graph_set.labels for graph_set in graph_sets])
        values = labels[..., None]
        if schema.task != "regression":
            values = np.where(np.isnan(values), np.nan, values == np.arange(make_class_mask(schema).shape[1]))

        rows = slice(len(graphs))
        sums, counts = np.nansum(values[rows], axis=0), np.count_nonzero(~np.isnan(values[rows]), axis=0)
        means = sums / np.where(counts, counts, np.nan)
        # The constant in the kernel lets the offset differ from the mean.
        training_coefficients, held_out = _fit_ridge(kernel[rows, rows] + 1, values[rows] - means)
        offset_shifts = training_coefficients.sum(axis=0)
        coefficients = training_coefficients
        if validation_graphs is not None:  # Both fits have the same offsets, which contributions leave out.
            coefficients, _ = _fit_ridge(kernel, values - (means + offset_shifts))
        if schema.task == "regression":
            offsets = means + offset_shifts
            return cls(schema, packed_bits, coefficients[..., 0], training_coefficients[..., 0], offsets[..., 0])

        priors = np.log((sums + 0.5) / len(graphs))
        scale = min(
            _LOGIT_SCALES,
            key=lambda scale: compute_negative_log_likelihood(priors + scale * held_out, graphs.labels, schema),
        )
        offsets = np.where(counts, priors + scale * offset_shifts, np.nan)
        return cls(schema, packed_bits, scale * coefficients, scale * training_coefficients, offsets)

    @classmethod
    def from_bytes(cls, schema: Schema, content: bytes) -> "FingerprintModel":
        """Returns the model for `schema` whose `to_bytes` gave `content`."""
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            return cls(schema, **arrays)

    def to_bytes(self) -> bytes:
        """Returns the arrays as an NPZ archive."""
        buffer = io.BytesIO()
        np.savez_compressed(
            buffer,
            packed_bits=self.packed_bits,
            coefficients=self.coefficients,
            training_coefficients=self.training_coefficients,
            offsets=self.offsets,
        )
        return buffer.getvalue()

    def compute_scores(self, graphs: GraphSet) -> Scores:
        """Returns the scores of `graphs`."""
        scores = [np.zeros((0, *self.offsets.shape))]
        for _, chunk in _iterate_chunks(graphs, self.schema):
            kernel, _, fit_indices = self._compare_fingerprints(chunk)
            scores_by_fit = np.tensordot(kernel, self._coefficients_by_fit, (1, 1))
            scores.append(self.offsets + scores_by_fit[np.arange(len(kernel)), fit_indices])
        return np.concatenate(scores)

    def compute_contributions(self, graphs: GraphSet) -> Float[np.ndarray, "atoms targets *classes"]:
        """Returns each atom's part of `compute_scores(graphs) - offsets`, from the bits that it sets."""
        coefficients = self._coefficients_by_fit.reshape(2, len(self.coefficients), -1).astype(np.float32)
        contributions = [np.zeros((0, self.offsets.size))]
        for atom_count, chunk in _iterate_chunks(graphs, self.schema):
            values = np.zeros((atom_count, self.offsets.size))
            _, bit_weights, fit_indices = self._compare_fingerprints(chunk)
            for fingerprints, bits, weights in zip(chunk, self._bit_columns, bit_weights, strict=True):
                fitted_bits = bits.T.astype(np.float32)
                for index in range(self.offsets.size):
                    bit_values = (weights * coefficients[fit_indices, :, index]) @ fitted_bits
                    values[:, index] += fingerprints.distribute_to_atoms(bit_values, atom_count)
            contributions.append(values)
        return np.concatenate(contributions).reshape(-1, *self.offsets.shape)

    @cached_property
    def _bit_columns(self) -> list[np.ndarray]:
        return list(map(_unpack_columns, self.packed_bits))

    @cached_property
    def _coefficients_by_fit(self) -> Float[np.ndarray, "2 molecules targets *classes"]:
        """`coefficients`, and `training_coefficients` with zeros for the validation molecules."""
        padding = np.zeros_like(self.coefficients[len(self.training_coefficients) :])
        return np.stack([self.coefficients, np.concatenate([self.training_coefficients, padding])])

    def _compare_fingerprints(self, chunk: list[Fingerprints]) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
        """Returns the kernel of `chunk`, the weights of a shared bit by fingerprint, and each molecule's fit index."""
        bit_counts = np.bitwise_count(self.packed_bits).sum(axis=2, dtype=np.float32)
        comparisons = [
            _compute_similarities(fingerprints.make_matrix(), self._bit_columns[index], bit_counts[index], weight)
            for index, (fingerprints, weight) in enumerate(zip(chunk, FINGERPRINT_WEIGHTS, strict=True))
        ]
        kernel = np.sum([similarities for similarities, _ in comparisons], axis=0)
        is_validation = (kernel[:, len(self.training_coefficients) :] > _MIN_COPY_SIMILARITY).any(axis=1)
        return kernel, [bit_weights for _, bit_weights in comparisons], is_validation.astype(int)


def _unpack_columns(packed_bits: UInt8[np.ndarray, "molecules bytes"]) -> UInt16[np.ndarray, "bits molecules"]:
    """Returns a fingerprint in each column, so that a sparse product adds rows with SIMD instructions."""
    return np.unpackbits(packed_bits.T, axis=0).astype(np.uint16, order="C")


def _compute_similarities(
    bit_rows: sparse.csr_array, bit_columns: np.ndarray, column_bit_counts: np.ndarray, weight: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `weight` times the Tanimoto similarity of each row and column, and the part that one shared bit adds."""
    shared_counts = bit_rows @ bit_columns
    union_counts = np.diff(bit_rows.indptr).astype(np.float32)[:, None] + column_bit_counts - shared_counts
    bit_weights = np.float32(weight) / union_counts
    return shared_counts * bit_weights, bit_weights


def _compute_gram_matrix(packed_bits: np.ndarray) -> Float[np.ndarray, "molecules molecules"]:
    kernel = np.zeros((packed_bits.shape[1],) * 2, np.float32)
    for weight, columns in zip(FINGERPRINT_WEIGHTS, map(_unpack_columns, packed_bits), strict=True):
        kernel += _compute_similarities(sparse.csr_array(columns.T), columns, columns.sum(0, np.float32), weight)[0]
    return kernel


def _iterate_chunks(graphs: GraphSet, schema: Schema) -> Iterator[tuple[int, list[Fingerprints]]]:
    """Yields the atom count and the fingerprints of consecutive `graphs`, which bounds the memory."""
    chunk_indices = (np.cumsum(graphs.n_node) - 1) // _CHUNK_ATOM_COUNT
    for chunk_index in np.unique(chunk_indices):
        chunk = graphs.select_graphs(chunk_indices == chunk_index)
        yield int(chunk.n_node.sum()), list(iterate_fingerprints(chunk, schema.nodes, schema.edges))


def _fit_ridge(
    kernel: Float[np.ndarray, "molecules molecules"], values: Float[np.ndarray, "molecules targets columns"]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the coefficients and the leave-one-out predictions for the centered `values`, which may be NaN."""
    coefficients, held_out = np.zeros((2, *values.shape))
    masks, mask_indices = np.unique(~np.isnan(values[..., 0]).T, axis=0, return_inverse=True)
    for mask_index, rows in enumerate(masks):
        if not rows.any():
            continue
        eigenvalues, eigenvectors = np.linalg.eigh(kernel[np.ix_(rows, rows)])
        inverse_spectra = 1 / (eigenvalues.clip(min=0)[:, None] + _RIDGE_PENALTIES.astype(np.float32))
        inverse_diagonals = eigenvectors**2 @ inverse_spectra
        for target in np.flatnonzero(mask_indices == mask_index):
            labels = values[rows, target]
            projections = eigenvectors.T @ labels.astype(np.float32)
            candidates = np.tensordot(eigenvectors, inverse_spectra[..., None] * projections[:, None], 1)
            errors = candidates / inverse_diagonals[..., None]
            best = np.square(errors, dtype=np.float64).sum(axis=(0, 2)).argmin()
            coefficients[rows, target] = candidates[:, best]
            held_out[rows, target] = labels - errors[:, best]
    return coefficients, held_out
