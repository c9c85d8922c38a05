"""Packs the running code as a wheel, with no build backend and no network.

A build backend would need `pyproject.toml`, which an installed package lacks. Packing the imported files works alike
for an installation from a wheel or a git URL, and for an edited checkout.
"""

from importlib import metadata
from importlib.resources import files
from pathlib import Path

from packaging.utils import canonicalize_name

# An editable installation cannot list the members of the namespace package `shardgraph`.
_PACKAGES = ("common", "configs", "encoders", "graphs", "kernels", "models", "parallel", "scripts", "train")
# An allowlist, so that data or credentials that a user left in a checkout are not sent.
_PACKAGE_FILE_SUFFIXES = (".py", ".pyi", ".typed", ".yaml", ".txtpb", ".html")
# The files that the build backend wrote. Those of the installer, such as direct_url.json, may hold a token.
_METADATA_FILES = ("METADATA", "WHEEL", "entry_points.txt")


def get_wheel_filename() -> str:
    return f"shardgraph-{metadata.version('shardgraph')}-py3-none-any.whl"


def read_wheel_contents() -> dict[str, bytes]:
    """Returns the content of each file of the wheel except RECORD, by its path in the archive."""
    contents = {}
    for package in _PACKAGES:
        root = Path(str(files(f"shardgraph.{package}")))
        for path in sorted(root.rglob("*")):
            if path.suffix in _PACKAGE_FILE_SUFFIXES:
                contents[f"shardgraph/{package}/{path.relative_to(root).as_posix()}"] = path.read_bytes()
    distribution = metadata.distribution("shardgraph")
    license_files = [f"licenses/{name}" for name in distribution.metadata.get_all("License-File", [])]
    for name in (*_METADATA_FILES, *license_files):
        if (text := distribution.read_text(name)) is not None:
            contents[f"shardgraph-{distribution.version}.dist-info/{name}"] = text.encode()
    return contents


def write_wheel(directory: Path) -> None:
    """Writes the wheel to `directory`. `WheelFile` adds RECORD, with the hash of each file."""
    from wheel.wheelfile import WheelFile

    with WheelFile(directory / get_wheel_filename(), "w") as wheel:
        for name, content in read_wheel_contents().items():
            wheel.writestr(name, content)


def format_constraints() -> str:
    """Returns a constraints file that pins the installed distributions, except builds with a local version.

    It has names and versions only, because the URL of a private index may hold a token.
    """
    versions: dict[str, str] = {}
    for distribution in metadata.distributions():
        versions.setdefault(canonicalize_name(distribution.name), distribution.version)
    return "".join(
        f"{name}=={version}\n"
        for name, version in sorted(versions.items())
        if name != "shardgraph" and "+" not in version
    )
