"""Writes .npy and .npz files incrementally."""

import shutil
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

import numpy as np

from shardgraph.graphs.containers.memmap import ArrayWriter
from shardgraph.graphs.writers.output_path import (
    OutputPath,
    get_scratch_directory,
    replace_output,
    translate_write_errors,
)


@contextmanager
def open_array_writer(output: OutputPath) -> Iterator[Callable[[Mapping[str, np.ndarray]], None]]:
    """Yields `append_rows(rows_by_array_name)`, and replaces `output` if the block succeeds.

    An .npy file holds one array, and an .npz file any number.
    """

    def append_rows(arrays: Mapping[str, np.ndarray]) -> None:
        with translate_write_errors(output):
            for name, rows in arrays.items():
                writer.append(name, rows)

    def write_npy(name: str, file: IO[bytes]) -> None:
        dtype, shape = writer.layouts[name]
        np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": tuple(shape)})
        with Path(scratch_directory, name).open("rb") as scratch_file:
            shutil.copyfileobj(scratch_file, file)

    with translate_write_errors(output):
        temporary_directory = TemporaryDirectory(prefix=".", dir=get_scratch_directory(output))
    with temporary_directory as scratch_directory:
        writer = ArrayWriter(Path(scratch_directory))
        yield append_rows
        with replace_output(output) as path, path.open("xb") as file:
            if Path(output).suffix.lower() == ".npy":
                (name,) = writer.layouts
                write_npy(name, file)
                return
            with zipfile.ZipFile(file, "w") as archive:
                for name in writer.layouts:
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        write_npy(name, member)
