"""Locates a model's files and identifies their version, without importing PyTorch."""

import json
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardgraph.common.disk_cache import compute_cache_key
from shardgraph.common.errors import InputError
from shardgraph.common.filesystem import compute_checksum

_REQUIRED_PACKAGES = ("torch", "torchax", "transformers", "huggingface_hub", "soundfile", "soxr")
_MODEL_FILE_SUFFIXES = (".json", ".safetensors", ".txt", ".model")


@dataclass(frozen=True)
class Repository:
    """One version of a Hugging Face model."""

    name: str
    """The name on the Hugging Face Hub, or the absolute path of a directory."""
    version: str
    """The commit on the Hub, or a digest of the directory's files."""
    modality: str
    """The modality: "text" or "audio"."""
    is_local: bool

    @classmethod
    def find(cls, model: str | Path, version: str | None = None) -> "Repository":
        """Resolves a model to its version and modality.

        Args:
            model: A directory, or `name` or `name@revision` on the Hub.
            version: The version that the model must have, or None for any.

        Raises:
            InputError: The `encoders` extra is not installed, or the model is missing or has another version.
        """
        if missing_packages := [name for name in _REQUIRED_PACKAGES if find_spec(name) is None]:
            raise InputError(
                f"Text and audio need the extra `encoders`, and {missing_packages[0]} is not installed. "
                'Run `pip install ".[encoders]"` in a clone of Shardgraph.'
            )
        directory = Path(model).expanduser().absolute()
        is_local = directory.is_dir()
        if is_local:
            name = str(directory)
            config_path = directory / "config.json"
            actual_version = _hash_model_files(directory)
        else:
            name, _, revision = str(model).partition("@")
            config_path = _download_config(name, version or revision or None)
            actual_version = config_path.parent.name
        if version not in (None, actual_version):
            raise InputError(
                f"{name} is not the encoder that the run was trained with: "
                f"its files have the version {actual_version}, expected {version}."
            )
        try:
            is_speech = json.loads(config_path.read_bytes())["model_type"] == "whisper"
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{name} is not a Hugging Face model: it needs a config.json with a model_type."
            ) from error
        return cls(name, actual_version, "audio" if is_speech else "text", is_local)

    def load_pretrained(self, auto_class: Any, **options: Any) -> Any:
        """Returns `auto_class.from_pretrained(**options)` for this version, without executing the repository's code."""
        revision = {} if self.is_local else {"revision": self.version}
        try:
            return auto_class.from_pretrained(self.name, trust_remote_code=False, **revision, **options)
        except Exception as error:  # The file readers of transformers raise many unrelated exception types.
            if "trust_remote_code" in str(error):
                raise InputError(f"{self.name} needs custom code to load, which Shardgraph never runs.") from error
            cause = " ".join(str(error).split())[:300]
            raise InputError(f"Cannot load {self.name} (parameters must be safetensors): {cause}") from error


def _hash_model_files(directory: Path) -> str:
    paths = sorted(path for path in directory.iterdir() if path.suffix in _MODEL_FILE_SUFFIXES and path.is_file())
    return compute_cache_key([(path.name, compute_checksum(path)) for path in paths])


def _download_config(name: str, revision: str | None) -> Path:
    """Returns the path of the model's config.json in the Hub's cache, whose directory is named after the commit."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(f"{name} is neither a directory nor an available Hugging Face Hub model: {cause}") from error
