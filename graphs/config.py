"""The `data` section of a run's config."""

import os
import re
from collections import Counter
from dataclasses import dataclass, field, replace

from shardgraph.common.class_spec import ClassSpec
from shardgraph.common.config_traits import Trait, declare_traits
from shardgraph.common.errors import InputError, format_names, suggest_closest_name
from shardgraph.common.validation import require_at_least
from shardgraph.graphs.containers.version import DATA_VERSION
from shardgraph.graphs.encoder_config import LONG_TEXT_MODES, POOLING_MODES, PRECISIONS, EncoderConfig

_CHOICES = {
    "split": ("auto", "given", "random", "scaffold"),
    "task": ("regression", "binary", "multiclass", "pairs", "link", "masked"),
    "alphabet": ("nucleotide", "protein"),
    "level": ("graph", "node", "pair"),
    "pool": POOLING_MODES,
    "long_text": LONG_TEXT_MODES,
    "encoder_precision": PRECISIONS,
}
_TARGET_CHOICES = {"target_tasks": ("regression", "binary", "multiclass", "pairs"), "target_levels": _CHOICES["level"]}
_MIN_SUBGRAPH_NODES = 2
_MAX_SUBGRAPH_NODES = 2**14
# An encoder may move, because its version is checked separately.
_ENCODER_MODEL_TRAITS = (
    Trait.MUTABLE_ON_RESUME,
    Trait.MUTABLE_ON_LOAD,
    Trait.HOST_LOCAL_PATH,
    Trait.FIXED_IN_FINETUNING,
)


@dataclass(frozen=True)
class DataConfig:
    """The data source, the targets, the features and the split."""

    path: str | None = field(default=None, metadata=declare_traits(Trait.MUTABLE_ON_RESUME, Trait.HOST_LOCAL_PATH))
    """A file, directory or archive of molecules or graphs: a local path, or an https:// or gs:// URL. The built-in
    datasets include example:chembl2321810, and example:triangles-N, a generated graph of N nodes."""
    checksum: str | None = field(default=None, metadata=declare_traits(Trait.MUTABLE_ON_RESUME))
    """The expected SHA-256 digest of the file at data.path."""
    reader: ClassSpec | None = field(default=None, metadata=declare_traits(Trait.MUTABLE_ON_LOAD))
    """A class whose read method parses data.path, for a format that is not built in."""
    targets: list[str] = field(default_factory=list)
    """The columns to predict, which may differ in task and level. The default is y or label, or the only candidate
    column."""
    features: list[str] = field(default_factory=list)
    """Additional columns to use as features. A column is used only if it is named here, because columns often leak the
    label."""
    categorical: list[str] = field(default_factory=list)
    """The features to treat as categorical: columns of data.features, a format's own arrays such as node_feat, or
    single columns of those such as node_feat_0. By default the type is inferred."""
    numerical: list[str] = field(default_factory=list)
    """The features to treat as numerical, named as in data.categorical."""
    pair_features: list[str] | None = None
    """The features that are N × N matrices, with a value or a vector for every pair of nodes. By default they are the
    matrices in data.features, unless there are several graphs that all have the same size."""
    coordinates: list[str] | None = None
    """The node fields that contain coordinates, such as [x, y]. The model receives only distances. The default is the
    coordinates of a 3D SDF, or a field named pos, positions, coords or coordinates. [] disables them."""
    order: bool | str = False
    """The node field that contains each node's sequence position, or true to use the order in which the nodes are
    listed."""
    text: list[str] = field(default_factory=list, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Columns of text, which a pretrained encoder converts to features. They require the extra `encoders`."""
    audio: list[str] = field(default_factory=list, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Columns of paths of audio files, relative to the directory of the data. They are encoded like data.text."""
    text_model: str = field(
        default="sentence-transformers/all-MiniLM-L6-v2", metadata=declare_traits(*_ENCODER_MODEL_TRAITS)
    )
    """The text encoder: a directory, or a repository on the Hugging Face Hub with an optional @revision."""
    audio_model: str = field(default="openai/whisper-tiny", metadata=declare_traits(*_ENCODER_MODEL_TRAITS))
    """The audio encoder, which must be a Whisper model."""
    pool: str = field(default="mean", metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """How the tokens of a text are pooled: mean, first or last. Audio always uses the mean."""
    encoder_layer: int = field(default=-1, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """The layer whose hidden states are pooled. 0 is the embedding layer, and -1 is the last layer."""
    encoder_precision: str = field(default="float32", metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """The compute dtype of the encoders: float32 or bfloat16."""
    normalise: bool = field(default=False, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Whether each pooled vector is scaled to unit length."""
    max_tokens: int | None = field(default=None, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """The maximum number of tokens in one input of the text encoder. The default is the model's limit, up to 8,192."""
    long_text: str = field(default="split", metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """What happens to a longer text: split averages over its segments, cut truncates it, and error raises an error."""
    smiles_column: str | None = None
    """The column of SMILES. By default it is detected by its name or its content."""
    sequence_column: str | None = None
    """The column of RNA, DNA or protein letters, each of which becomes an ordered node. By default a table without
    SMILES may have one named sequence."""
    alphabet: str | None = None
    """The letters of the sequences: nucleotide (RNA and DNA) or protein. By default it is detected."""
    first_position: int = 1
    """The number of the first letter of a sequence, in lists of pairs and in predictions: 1 or 0."""
    descriptors: bool | None = None
    """Whether molecules also get RDKit descriptors, such as logP and partial charges. By default they do in a dataset
    of up to 4,000 molecules, if the descriptors explain most of the variance of the training labels."""
    split: str = "auto"
    """given (a split column, or train, val and test files), random, scaffold, or auto, which selects given if the data
    has a split and random otherwise."""
    split_column: str = "split"
    """The column that contains a given split."""
    split_file: str | None = field(
        default=None, metadata=declare_traits(Trait.MUTABLE_ON_RESUME, Trait.HOST_LOCAL_PATH)
    )
    """A JSON or NPZ file with the zero-based indices of each split: a local path or a gs:// URL. By default it is a
    file such as splits.json in the directory data.path, or beside the file data.path if data.split is given."""
    extra_splits: list[str] = field(default_factory=list)
    """Further values of a given split, which `evaluate` can score. Names such as test-dev need not be listed."""
    val_fraction: float = 0.1
    """The fraction of train that becomes val if a given split has only train and test."""
    group_column: str | None = None
    """A column whose equal values, such as a patient or a series, a random or scaffold split keeps together."""
    split_fractions: list[float] = field(default_factory=lambda: [0.8, 0.1, 0.1])
    """The fractions of train, val and test in a random or scaffold split."""
    split_seed: int = 0
    """The seed of a random or scaffold split. run.seed does not affect the split."""
    folds: int | None = None
    """The number of cross-validation folds, or of the data's predefined splits to use. Each trains one run."""
    fold: int | None = None
    """The zero-based index of the only fold or predefined split to train."""
    task: str | None = None
    """regression, binary, multiclass, pairs for the listed pairs of sequences, link to predict missing edges, or masked
    to pre-train on masked node and edge features. By default it is inferred from the labels."""
    target_tasks: dict[str, str] | None = None
    """The task of some of data.targets, such as {rings: regression}. It takes precedence over data.task."""
    positive_class: str | int | bool | None = None
    """The class of a binary target whose probability is predicted. The default is 1, true, active or the like."""
    missing_values: list[str] | None = None
    """The label values that mean "missing", such as [-1], in addition to empty cells. With [], -1 and NA are labels. By
    default a run stops if a value could be either."""
    level: str | None = None
    """What has a label: each graph, node or pair. By default it is inferred from where the labels are stored."""
    target_levels: dict[str, str] | None = None
    """The level of some of data.targets, such as {distances: pair}. It takes precedence over data.level."""
    directed: bool | None = None
    """Whether edges are directed. By default they are only if the source declares it."""
    hidden_edges: float = 0.15
    """In link prediction, the fraction of a graph's edges that each step masks and predicts."""
    masked_fraction: float = 0.15
    """With data.task=masked, the fraction of a graph's nodes and edges whose features each step masks and predicts."""
    subgraph_nodes: int | None = None
    """The size of the subgraphs that a node, edge or link task cuts its graphs into. 0 keeps them whole. By default
    graphs of over 750 nodes are cut, into 32 or 64 nodes or 16 around each pair, unless mesh.pair is above 1."""
    max_rejected: float = 0.2
    """The maximum fraction of invalid molecules that training skips. With more, it rejects the file."""
    version: int = DATA_VERSION
    """The version of the rules by which data is read, typed and split. A run keeps the version that it started with,
    so that its features and its split never change. Run directories of formats 1 to 3 have version 1."""

    def __post_init__(self) -> None:
        for key in ("path", "split_file"):
            if isinstance(path := getattr(self, key), os.PathLike):
                object.__setattr__(self, key, os.fspath(path))
        self._convert_label_values()
        self._check_choices()
        self._check_column_names()
        features = [*self.features, *self.text, *self.audio, *(self.pair_features or ())]
        object.__setattr__(self, "features", list(dict.fromkeys(features)))
        require_at_least(self, "data", 1, "max_tokens")
        if self.subgraph_nodes and not _MIN_SUBGRAPH_NODES <= self.subgraph_nodes <= _MAX_SUBGRAPH_NODES:
            raise InputError(
                f"data.subgraph_nodes is {self.subgraph_nodes}, but must be from {_MIN_SUBGRAPH_NODES} to "
                f"{_MAX_SUBGRAPH_NODES:,}, or 0 to keep the graphs whole."
            )
        self._check_split_fractions()
        self._check_given_split()
        self._check_folds()
        self._check_links()
        self._check_masking()
        self._check_target_options()
        if self.checksum and not re.fullmatch("(sha256:)?[0-9a-f]{64}", self.checksum.lower()):
            raise InputError(f"data.checksum is {self.checksum!r}, but must be a SHA-256: 64 hexadecimal digits.")
        if not 1 <= self.version <= DATA_VERSION:
            raise InputError(f"data.version is {self.version}, but must be from 1 to {DATA_VERSION}.")
        if self.first_position not in (0, 1):
            raise InputError(f"data.first_position is {self.first_position}, but must be 1 or 0.")
        if self.sequence_column and self.smiles_column:
            raise InputError("data.sequence_column and data.smiles_column are both set, but a record has one graph.")
        if self.split_seed < 0:
            raise InputError(f"data.split_seed is {self.split_seed}, but must not be negative.")
        if not 0 <= self.max_rejected <= 1:
            raise InputError(f"data.max_rejected is {self.max_rejected}, but must be a fraction from 0 to 1.")

    def get_target_task(self, name: str) -> str | None:
        """Returns the task that is set for a target, if any.

        Args:
            name: One of `targets`.
        """
        return (self.target_tasks or {}).get(name, self.task)

    def get_target_level(self, name: str) -> str | None:
        """Returns the level that is set for a target, if any.

        Args:
            name: One of `targets`.
        """
        return (self.target_levels or {}).get(name, self.level)

    @property
    def is_self_supervised(self) -> bool:
        """Whether the labels derive from the graphs themselves."""
        return self.task in ("link", "masked")

    @property
    def input_fields(self) -> list[str]:
        """The names of the fields that are inputs of the model, except for coordinates."""
        return [*self.features, self.order] if isinstance(self.order, str) else list(self.features)

    @property
    def encoder_configs(self) -> dict[str, EncoderConfig]:
        """The encoder config of each text or audio column, by column name."""
        text_config = EncoderConfig(
            kind="text",
            model=self.text_model,
            pool=self.pool,
            layer=self.encoder_layer,
            normalise=self.normalise,
            max_tokens=self.max_tokens,
            long_text=self.long_text,
            precision=self.encoder_precision,
        )
        audio_config = replace(
            text_config, kind="audio", model=self.audio_model, pool="mean", max_tokens=None, long_text="split"
        )
        return dict.fromkeys(self.text, text_config) | dict.fromkeys(self.audio, audio_config)

    def _convert_label_values(self) -> None:
        """Converts `positive_class` and `missing_values`, which may be given as numbers, to text."""
        if self.positive_class is not None:
            object.__setattr__(self, "positive_class", str(self.positive_class).strip())
            if self.task not in (None, "binary"):
                raise InputError(f"data.positive_class requires a binary task, but data.task is {self.task}.")
        if self.missing_values is not None:
            if not isinstance(self.missing_values, list | tuple):
                raise InputError(f"data.missing_values is {self.missing_values!r}, but must be a list, such as [-1].")
            missing_values = [str(value).strip() for value in self.missing_values]
            object.__setattr__(self, "missing_values", missing_values)

    def _check_choices(self) -> None:
        for key, choices in _CHOICES.items():
            value = getattr(self, key)
            is_optional = getattr(DataConfig, key) is None
            if value not in choices and not (is_optional and value is None):
                hint = suggest_closest_name(str(value), choices)
                raise InputError(f"data.{key} is {value!r}, but must be one of {format_names(choices)}.{hint}")

    def _check_split_fractions(self) -> None:
        fractions = self.split_fractions
        if len(fractions) != 3 or min(fractions) < 0 or fractions[0] == 0 or not abs(sum(fractions) - 1) < 1e-6:
            raise InputError(
                f"data.split_fractions is {fractions}, but must be the fractions of train (above 0), val and test, "
                "adding up to 1, such as [0.8, 0.1, 0.1]."
            )

    def _check_given_split(self) -> None:
        if not 0 <= self.val_fraction < 1:
            raise InputError(f"data.val_fraction is {self.val_fraction}, but must be at least 0 and below 1.")
        if self.split_file and self.split not in ("auto", "given"):
            raise InputError(f"data.split_file gives the split, but data.split is {self.split}. Omit one of them.")
        if self.split_file and self.split_column != DataConfig.split_column:
            raise InputError("data.split_file and data.split_column both give the split. Omit one of them.")
        if self.split_file and self.split_file.startswith(("http://", "https://")):
            raise InputError("data.split_file must be a local path or a gs:// URL. Download it.")
        if self.extra_splits and self.is_self_supervised:
            raise InputError(f"data.extra_splits requires labels, but data.task is {self.task}.")
        object.__setattr__(self, "extra_splits", [name.strip().casefold() for name in self.extra_splits])

    def _check_folds(self) -> None:
        require_at_least(self, "data", 2, "folds")
        require_at_least(self, "data", 0, "fold")
        if self.folds and (self.fold or 0) >= self.folds:
            raise InputError(
                f"data.fold is {self.fold}, but is zero-based and must be below data.folds ({self.folds})."
            )

    def _check_links(self) -> None:
        if not 0 < self.hidden_edges < 1:
            raise InputError(f"data.hidden_edges is {self.hidden_edges}, but must be a fraction between 0 and 1.")
        if self.task == "link" and (self.targets or self.level not in (None, "pair")):
            raise InputError("data.task=link predicts the edges themselves. Omit data.targets and data.level.")

    def _check_masking(self) -> None:
        if not 0 < self.masked_fraction < 1:
            raise InputError(f"data.masked_fraction is {self.masked_fraction}, but must be a fraction between 0 and 1.")
        if self.task == "masked" and (self.targets or self.level):
            raise InputError("data.task=masked predicts the features themselves. Omit data.targets and data.level.")
        if self.task == "masked" and self.descriptors:
            raise InputError(
                "data.descriptors is true, but descriptors are computed from the atoms and bonds that data.task=masked "
                "hides. Omit data.descriptors."
            )

    def _check_target_options(self) -> None:
        for key, choices in _TARGET_CHOICES.items():
            for name, value in (getattr(self, key) or {}).items():
                if name not in self.targets:
                    hint = suggest_closest_name(name, self.targets)
                    raise InputError(f"data.{key} names {name!r}, which is not in data.targets.{hint}")
                if value not in choices:
                    hint = suggest_closest_name(str(value), choices)
                    raise InputError(
                        f"data.{key}.{name} is {value!r}, but must be one of {format_names(choices)}.{hint}"
                    )

    def _check_column_names(self) -> None:
        for key in ("targets", "features", "categorical", "numerical", "coordinates", "text", "audio", "pair_features"):
            names = getattr(self, key)
            if names is None and key in ("coordinates", "pair_features"):
                continue
            if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
                raise InputError(f"data.{key} is {names!r}, but must be a list of column names, such as [y].")
        if duplicates := _find_duplicates([*self.targets, *self.features, *(self.coordinates or ())]):
            raise InputError(
                f"data.targets, data.features and data.coordinates name {format_names(duplicates)} more than once."
            )
        if duplicates := _find_duplicates([*self.targets, *self.categorical, *self.numerical, *self.text, *self.audio]):
            raise InputError(
                f"{format_names(duplicates)} can be in only one of data.targets, data.categorical, "
                "data.numerical, data.text and data.audio."
            )


def _find_duplicates(names: list[str]) -> list[str]:
    return sorted(name for name, count in Counter(names).items() if count > 1)
