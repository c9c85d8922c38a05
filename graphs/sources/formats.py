"""The registry of formats, which maps a file suffix, a directory layout or an example to its reader.

A reader is a module under `shardgraph.graphs.readers`. It is named here by a string and imported on first use, so that
a run imports only the libraries of its format. `readers/interface.py` lists what the module defines, and "Adding a
format" in docs/formats.md has an example.
"""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class FileFormat:
    """A file format and its reader.

    Attributes:
        module: Name of the reader, relative to `shardgraph.graphs.readers`.
        suffixes: File suffixes, in lowercase and with the dot. Each is also accepted with `.gz` appended.
        supports_file_per_graph: Whether a directory of such files, with any names, is read as one dataset.
    """

    module: str
    suffixes: tuple[str, ...]
    supports_file_per_graph: bool = False


DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
PARQUET_SUFFIXES = (".parquet", ".pq")
EXCEL_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = DELIMITED_SUFFIXES + PARQUET_SUFFIXES + EXCEL_SUFFIXES
FASTA_SUFFIXES = (".fasta", ".fa", ".fna", ".faa", ".fas", ".dbn")
SDF_SUFFIXES = (".sdf", ".sd", ".mol")
XYZ_SUFFIXES = (".xyz", ".extxyz")
_PDB_SUFFIXES = (".pdb", ".ent")
STRUCTURE_SUFFIXES = (*XYZ_SUFFIXES, ".cif", ".mmcif", *_PDB_SUFFIXES)

FILE_FORMATS = [
    FileFormat("files.table", TABLE_SUFFIXES),
    FileFormat("chemistry.smi", (".smi", ".smiles")),
    FileFormat("chemistry.sdf", SDF_SUFFIXES, supports_file_per_graph=True),
    FileFormat("sequences.fasta", FASTA_SUFFIXES, supports_file_per_graph=True),
    FileFormat("files.json_lines", (".jsonl", ".ndjson")),
    FileFormat("files.node_link", (".json",)),
    FileFormat("files.npz", (".npz",), supports_file_per_graph=True),
    FileFormat("files.graphml", (".graphml",), supports_file_per_graph=True),
    FileFormat("files.gml", (".gml",), supports_file_per_graph=True),
    FileFormat("files.edge_list", (".edgelist", ".edges", ".el", ".cites")),
    FileFormat("files.graph6", (".g6", ".graph6", ".s6", ".sparse6")),
    FileFormat("files.matrix_market", (".mtx",)),
    FileFormat("structures.xyz", XYZ_SUFFIXES, supports_file_per_graph=True),
    FileFormat("structures.cif", (".cif",), supports_file_per_graph=True),
    FileFormat("structures.mmcif", (".mmcif",), supports_file_per_graph=True),
    FileFormat("structures.pdb", _PDB_SUFFIXES, supports_file_per_graph=True),
]

DIRECTORY_READERS = [
    "directories.ogb",
    "directories.tu",
    "directories.node_edge_tables",
    "directories.labeled_structures",
    "directories.file_per_split",
    "directories.single_file",
    "directories.file_per_graph",
]
"""The first reader whose `can_read` accepts a directory is used, so specific layouts precede general ones."""

EXAMPLES = {
    "example:chembl2321810": "examples.chembl",
    "example:triangles-N": "examples.triangles",
    "example:cycles-N": "examples.cycles",
}
"""The reader of each built-in dataset. N stands for an integer, which is passed to the reader."""


def is_gzip(path: Path) -> bool:
    """Returns whether the name of `path` ends in `.gz`."""
    return path.suffix.lower() == ".gz"


def get_format_suffix(path: Path) -> str:
    """Returns the suffix that determines the format of `path`: ".csv" for both my.csv and MY.CSV.GZ."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def get_format_stem(path: Path) -> str:
    """Returns the name of `path` without its format's suffix: "my" for both my.csv and my.CSV.GZ."""
    return path.with_suffix("").stem if is_gzip(path) else path.stem


def find_file_format(path: Path) -> FileFormat | None:
    """Returns the format that the suffix of `path` is registered for, if any."""
    suffix = get_format_suffix(path)
    return next((file_format for file_format in FILE_FORMATS if suffix in file_format.suffixes), None)


def list_file_suffixes() -> list[str]:
    """Returns the suffixes of all registered file formats."""
    return [suffix for file_format in FILE_FORMATS for suffix in file_format.suffixes]
