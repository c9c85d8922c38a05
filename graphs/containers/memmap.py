"""Arrays on disk that are written by appending rows, and read through memory maps."""

import json
import mmap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from scipy import sparse

from shardgraph.graphs.containers.compact_columns import Matrix, densify_matrix
from shardgraph.graphs.containers.segments import compute_offsets

_INDEX_FILE = "arrays.json"
_CSR_SUFFIXES = (".data", ".indices", ".row_lengths", ".width")
# A smaller file is read into memory, which keeps no file descriptor open.
_MIN_MAPPED_BYTES = 2**20


def downcast_integers(values: np.ndarray) -> np.ndarray:
    """Casts signed integer `values` to the smallest signed dtype that holds them. Other arrays are unchanged."""
    if values.dtype.kind != "i" or not values.size:
        return values
    magnitude = max(-int(values.min()), int(values.max()) + 1, 1)
    return values.astype(np.min_scalar_type(-magnitude), copy=False)


@dataclass
class ArrayWriter:
    """Writes one raw file per array to `directory`, for `MappedArrays` to read."""

    directory: Path
    layouts: dict[str, tuple[str, list[int]]] = field(default_factory=dict)
    """The dtype and the current shape of each array."""

    def append(self, name: str, rows: Matrix) -> None:
        """Appends `rows` to the array `name`, whose dtype and trailing dimensions they must have.

        The array is a CSR array if its first rows are.
        """
        if name + _CSR_SUFFIXES[0] in self.layouts or (sparse.issparse(rows) and name not in self.layouts):
            matrix = sparse.csr_array(rows)
            parts = (matrix.indices, np.diff(matrix.indptr), np.array(matrix.shape[1:]))
            for suffix, part in zip(
                _CSR_SUFFIXES, (matrix.data, *(part.astype(np.int32) for part in parts)), strict=True
            ):
                self.append(name + suffix, part)
            return
        rows = densify_matrix(rows)
        dtype, shape = self.layouts.setdefault(name, (rows.dtype.str, [0, *rows.shape[1:]]))
        assert (dtype, shape[1:]) == (rows.dtype.str, list(rows.shape[1:])), name
        shape[0] += len(rows)
        with (self.directory / name).open("ab") as file:
            file.write(np.ascontiguousarray(rows).data)

    def append_texts(self, name: str, texts: Iterable[str]) -> None:
        """Appends `texts` to the string array `name`, which is stored as UTF-8 bytes and end offsets."""
        encoded_texts = [text.encode(errors="backslashreplace") for text in texts]
        _, (byte_count,) = self.layouts.get(name, ("", [0]))
        self.append(f"{name}_stops", byte_count + np.cumsum(list(map(len, encoded_texts)), dtype=np.int64))
        self.append(name, np.frombuffer(b"".join(encoded_texts), np.uint8))

    def write_index(self) -> None:
        """Writes the index file, without which the arrays cannot be read."""
        (self.directory / _INDEX_FILE).write_text(json.dumps(self.layouts))


class MappedArrays(Mapping[str, np.ndarray]):
    """The read-only arrays that an `ArrayWriter` wrote to `directory`. They stay valid if the files are deleted."""

    def __init__(self, directory: Path) -> None:
        self._memory_maps: list[mmap.mmap] = []
        layouts = json.loads((directory / _INDEX_FILE).read_bytes())
        self._arrays = {
            name: np.frombuffer(self._open_buffer(directory / name), dtype).reshape(shape)
            for name, (dtype, shape) in layouts.items()
        }
        for name in [key.removesuffix(_CSR_SUFFIXES[0]) for key in layouts if key.endswith(_CSR_SUFFIXES[0])]:
            data, indices, row_lengths, widths = (self._arrays.pop(name + suffix) for suffix in _CSR_SUFFIXES)
            # With offsets of int64, SciPy would copy the indices.
            offsets = compute_offsets(row_lengths).astype(sparse.get_index_dtype(maxval=len(data)))
            self._arrays[name] = sparse.csr_array((data, indices, offsets), shape=(len(row_lengths), int(widths[0])))

    def _open_buffer(self, path: Path) -> bytes | mmap.mmap:
        if path.stat().st_size < _MIN_MAPPED_BYTES:
            return path.read_bytes()
        with path.open("rb") as file:
            memory_map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._memory_maps.append(memory_map)
        return memory_map

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def get_text(self, name: str, index: int) -> str:
        """Returns the element `index` of the string array `name`."""
        stops = self[f"{name}_stops"]
        start = stops[index - 1] if index else 0
        return self[name][start : stops[index]].tobytes().decode()

    def release_pages(self) -> None:
        """Leaves the pages that were read to the page cache. Schedulers count mapped pages against a job's memory."""
        for memory_map in self._memory_maps:
            memory_map.madvise(mmap.MADV_DONTNEED)
