"""The config of a run. The field docstrings are the text of `--help` and of docs/settings.md."""

import math
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Literal

from shardgraph.common.arithmetic import ceil_div
from shardgraph.common.class_spec import ClassSpec
from shardgraph.common.config_traits import RUNTIME_TRAITS, Trait, declare_traits, has_trait
from shardgraph.common.errors import InputError
from shardgraph.common.validation import require_at_least
from shardgraph.graphs.config import DataConfig
from shardgraph.models.config import ModelConfig
from shardgraph.parallel.config import MeshConfig

_DEFAULT_EPOCH_COUNT = 50
_MIN_DEFAULT_STEP_COUNT = 200
_MAX_DEFAULT_VALIDATION_COUNT = 50
_MAX_DEFAULT_VALIDATION_INTERVAL = 2000
_DEFAULT_LEARNING_RATES = {"muon": 0.005, "adamw": 0.001}
_DEFAULT_CONSTANT_MUON_LEARNING_RATE = 0.01
_DEFAULT_EMA_DECAY = 0.995
_MAX_SEED_COUNT = 1000
_MAX_SEED = 2**32 - 1


@dataclass(frozen=True)
class TrainConfig:
    """The training objective, the batch size and the length of the run."""

    steps: int | None = field(default=None, metadata=declare_traits(Trait.MUTABLE_ON_RESUME, Trait.TRAINING_LENGTH))
    """Total number of optimizer steps. Takes precedence over epochs. Raise it to extend a finished run."""
    epochs: int | None = field(default=None, metadata=declare_traits(Trait.MUTABLE_ON_RESUME, Trait.TRAINING_LENGTH))
    """Number of passes over the training split. By default 50, or more if that would be under 200 steps."""
    batch_size: int = 32
    """Global batch size: the number of graphs per step, over all devices."""
    microbatch_size: int | None = field(default=None, metadata=declare_traits(*RUNTIME_TRAITS))
    """Number of graphs that a device processes at once; gradients are accumulated over the step. By default it
    depends on the graph size."""
    precision: Literal["float32", "bfloat16"] = field(default="float32", metadata=declare_traits(Trait.MUTABLE_ON_LOAD))
    """The compute dtype of the layers. Parameters, encodings and the loss are always float32."""
    loss: str | None = None
    """For regression, mse (the default), mae or huber. For classification, cross_entropy (the default) or focal. For
    lists of pairs, softmax (the default if a node has one partner) or sigmoid."""
    metric: str | None = None
    """The validation metric that selects the best step. By default rmse or mae, roc_auc, accuracy, f1 or mrr, depending
    on the task."""
    class_weights: Literal["balanced"] | list[float] | None = None
    """Weights in the loss, one per class in order, or balanced for the inverse class frequencies."""
    target_weights: dict[str, float] | None = None
    """The weight of each target in the loss, by name, such as {logp: 1, toxic: 0.5}. The default weight is 1."""
    forces: bool | str | None = field(default=None, metadata=declare_traits(Trait.DETECTED))
    """The node target that is the negative gradient of train.energy. By default a target that is named like forces and
    has a value for each coordinate. With false, such a target is trained as a plain node target."""
    energy: str | None = field(default=None, metadata=declare_traits(Trait.DETECTED))
    """The graph target that is a sum over the nodes, plus a fitted reference energy for each element. By default, in a
    run with forces, the target that is named like an energy."""
    objective: ClassSpec | None = None
    """A subclass of Task that defines the loss, the predictions and the metrics. By default the data selects one."""
    pair_threshold: float = field(default=0.3, metadata=declare_traits(Trait.MUTABLE_ON_LOAD))
    """For lists of pairs, the probability from which a pair counts as predicted, in the metrics and in predict."""
    subsample_nodes: int | None = None
    """A graph with more nodes is in an epoch only with the probability (subsample_nodes / nodes)², so that the few
    largest graphs do not take most of the time. By default every graph is in every epoch."""
    fingerprints: Literal["blend", "baseline", "none"] | None = field(
        default=None, metadata=declare_traits(Trait.DETECTED)
    )
    """The use of a kernel model on molecular fingerprints. blend averages it with the network, by a weight that each
    validation fits, and is the default for up to 5,000 training molecules. baseline only reports its scores."""
    scale_temperature: bool | None = field(default=None, metadata=declare_traits(Trait.DETECTED))
    """Whether each validation fits a temperature that divides the logits of classes. By default it does."""
    validate_every: int | None = field(default=None, metadata=declare_traits(Trait.MUTABLE_ON_RESUME))
    """Number of steps between validations. By default an epoch, lengthened to give at most 50 validations per run,
    and capped at 2,000 steps."""
    patience: int | None = field(default=None, metadata=declare_traits(Trait.MUTABLE_ON_RESUME))
    """Stop early after this many consecutive validations without improvement. By default there is no early stopping."""

    def __post_init__(self) -> None:
        require_at_least(
            self, "train", 1, "steps", "epochs", "batch_size", "microbatch_size", "validate_every", "patience"
        )
        require_at_least(self, "train", 1, "subsample_nodes")
        if not 0 < self.pair_threshold < 1:
            raise InputError(f"train.pair_threshold must be between 0 and 1, not {self.pair_threshold}.")
        for name, weight in (self.target_weights or {}).items():
            if not 0 <= weight < math.inf:
                raise InputError(f"train.target_weights.{name} must be at least 0 and finite, not {weight}.")

    @property
    def has_fingerprint_model(self) -> bool:
        """Whether the run fits and stores a fingerprint model."""
        return self.fingerprints in ("blend", "baseline")

    def get_epoch_count(self, steps_per_epoch: int) -> int:
        """Returns `epochs`, or its default for a training split of `steps_per_epoch` batches."""
        return self.epochs or max(_DEFAULT_EPOCH_COUNT, ceil_div(_MIN_DEFAULT_STEP_COUNT, steps_per_epoch))

    def get_total_steps(self, steps_per_epoch: int) -> int:
        """Returns the number of steps of a run whose training split has `steps_per_epoch` batches."""
        return self.steps or self.get_epoch_count(steps_per_epoch) * steps_per_epoch

    def get_validation_interval(self, steps_per_epoch: int) -> int:
        """Returns `validate_every`, or its default for a training split of `steps_per_epoch` batches."""
        epoch_interval = ceil_div(
            self.get_total_steps(steps_per_epoch), _MAX_DEFAULT_VALIDATION_COUNT * steps_per_epoch
        )
        return self.validate_every or min(epoch_interval * steps_per_epoch, _MAX_DEFAULT_VALIDATION_INTERVAL)


@dataclass(frozen=True)
class OptimConfig:
    """The optimizer and its learning rate schedule."""

    name: Literal["muon", "adamw"] = "muon"
    """The optimizer. Muon updates the blocks' matrices and leaves the other parameters to AdamW."""
    lr: float | None = None
    """The peak learning rate. By default 0.001 for AdamW, and 0.005 for Muon, or 0.01 if the moving average replaces
    the decay. With optim.factory it multiplies that optimizer's updates, and is 1 by default."""
    warmup: float = 0.05
    """Fraction of the steps over which the learning rate rises from zero."""
    decay: Literal["linear", "cosine", "none"] | None = None
    """How the learning rate decays to zero after the warmup. By default linear, but none for a small dataset with a
    moving average."""
    weight_decay: float = 0.01
    """Decoupled weight decay of the blocks' matrices."""
    input_weight_decay: float = 0.0
    """Decoupled weight decay of the matrix that embeds the numerical node features. A node task with more features
    than labels gets 0.01 divided by the learning rate by default."""
    clip: float | None = 1.0
    """The global norm to which gradients are clipped."""
    average: float | None = None
    """Decay of an exponential moving average (EMA) of the parameters, which is then used for inference. 0 disables it.
    By default 0.995 for a small dataset, of up to 4,000 labeled graphs, and otherwise 0."""
    factory: ClassSpec | None = None
    """A class whose create_optimizer method returns an Optax transformation, which replaces optim.name and
    optim.weight_decay. The clipping, the learning rate schedule and the moving average still apply."""

    def __post_init__(self) -> None:
        require_at_least(self, "optim", 0, "lr", "warmup", "weight_decay", "input_weight_decay", "average")
        require_at_least(self, "optim", 1e-12, "clip")
        for name, value in {"warmup": self.warmup, "average": self.average}.items():
            if value is not None and value >= 1:
                raise InputError(f"optim.{name} is a fraction and must be below 1, not {value}.")

    def resolve_defaults(self, is_small_dataset: bool) -> "OptimConfig":
        """Returns a copy in which `lr`, `decay` and `average` have their defaults filled in.

        Args:
            is_small_dataset: Selects a constant learning rate with an EMA. Decaying the learning rate to zero overfits
                a few noisy labels. The EMA does not, and it also stabilizes the selection of the best step.
        """
        ema_decay = self.average
        if ema_decay is None:
            ema_decay = _DEFAULT_EMA_DECAY if is_small_dataset else 0.0
        if is_small_dataset and ema_decay and self.decay is None:
            is_default_muon = self.lr is None and self.name == "muon" and not self.factory
            lr = _DEFAULT_CONSTANT_MUON_LEARNING_RATE if is_default_muon else self.peak_lr
            return replace(self, average=ema_decay, decay="none", lr=lr)
        return replace(self, average=ema_decay, decay=self.decay or "linear", lr=self.peak_lr)

    @property
    def inference_item_name(self) -> str:
        """The stored name of the checkpoint item that holds the parameters for inference."""
        return "average" if self.average else "weights"

    @property
    def peak_lr(self) -> float:
        """`lr`, or the optimizer's default learning rate."""
        if self.lr is not None:
            return self.lr
        return 1.0 if self.factory else _DEFAULT_LEARNING_RATES[self.name]


@dataclass(frozen=True)
class CheckpointConfig:
    """When checkpoints are saved, and how many are retained."""

    every: int | None = None
    """Number of steps between checkpoints. By default one is saved at each validation and at least every 10 minutes.
    A new best step and the last step are always saved. By default, a small model's checkpoints of the first 30 s of
    training are written together at the end of that time or of the run."""
    keep: int | Literal["all"] = 2
    """Number of latest checkpoints to retain, in addition to the best."""

    def __post_init__(self) -> None:
        if self.keep != "all":
            require_at_least(self, "checkpoint", 2, "keep")
        require_at_least(self, "checkpoint", 1, "every")


@dataclass(frozen=True)
class LogConfig:
    """Metric logging and profiling."""

    every: int = 10
    """Number of steps between the training rows of metrics.jsonl."""
    wandb: bool = False
    """Also log to Weights & Biases, offline if there is no API key."""
    wandb_project: str = "shardgraph"
    """The Weights & Biases project."""
    tensorboard: bool = False
    """Also write the scalars as TensorBoard events, in the run directory."""
    profile: list[int] = field(default_factory=list)
    """The first and last step to trace into profiles/ in the run directory, for XProf or TensorBoard."""

    def __post_init__(self) -> None:
        require_at_least(self, "log", 1, "every")
        if len(self.profile) > 2 or [1, *self.profile] != sorted([1, *self.profile]):
            raise InputError(f"log.profile takes a first and a last step, such as [5, 7], not {self.profile}.")


@dataclass(frozen=True)
class RunConfig:
    """The run directory, the random seeds and the stall timeout."""

    dir: str | None = field(default=None, metadata=declare_traits(Trait.MUTABLE_ON_RESUME, Trait.HOST_LOCAL_PATH))
    """The run directory: a local path or a gs:// URL. By default runs/ followed by the name of the dataset."""
    seed: int = 0
    """Seeds the parameter initialization, the shuffling and dropout. The split uses data.split_seed."""
    seeds: int | list[int] | None = None
    """Train one run per seed, inside the run directory: a list of seeds, or a number of seeds starting at run.seed."""
    stall_seconds: float | None = field(default=None, metadata=declare_traits(Trait.MUTABLE_ON_RESUME))
    """Timeout of a step or a checkpoint save, after which the run is aborted. By default 600, or 50 times the planned
    step time if that is longer. The timeout of compilation is this value or an hour, whichever is longer."""

    def __post_init__(self) -> None:
        require_at_least(self, "run", 1, "stall_seconds")
        if self.seeds is not None:
            seed_count = len(self.seeds) if isinstance(self.seeds, list) else self.seeds
            if not 1 <= seed_count <= _MAX_SEED_COUNT or len(set(self.all_seeds)) != seed_count:
                raise InputError(
                    f"run.seeds takes a count from 1 to {_MAX_SEED_COUNT:,} or distinct seeds, not {self.seeds}."
                )
        for seed in self.all_seeds:
            if not 0 <= seed <= _MAX_SEED:
                raise InputError(f"run.seed must be from 0 to {_MAX_SEED}, not {seed}.")

    @property
    def all_seeds(self) -> list[int]:
        """The seed of each run to train."""
        return self.seeds if isinstance(self.seeds, list) else list(range(self.seed, self.seed + (self.seeds or 1)))


@dataclass(frozen=True)
class FinetuneConfig:
    """Fine-tuning. The source run provides the architecture, the input features and the parameters; the head is new."""

    run: str | None = None
    """The directory of the source run."""
    step: int | Literal["best", "last"] = "best"
    """The checkpoint of the source run to start from."""
    freeze: int | Literal["all"] | None = None
    """Freeze the embedding and this many of the first layers. With all, only the head is trained."""

    def __post_init__(self) -> None:
        if self.freeze != "all":
            require_at_least(self, "finetune", 0, "freeze")
        if self.freeze is not None and not self.run:
            raise InputError(f"finetune.freeze={self.freeze} requires a source run: set finetune.run.")


@dataclass(frozen=True)
class Config:
    """Everything that defines a run. Each field is a section of the config file."""

    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    finetune: FinetuneConfig = field(default_factory=FinetuneConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig, metadata=declare_traits(*RUNTIME_TRAITS, Trait.PLANNED))
    checkpoint: CheckpointConfig = field(
        default_factory=CheckpointConfig, metadata=declare_traits(Trait.MUTABLE_ON_RESUME)
    )
    log: LogConfig = field(default_factory=LogConfig, metadata=declare_traits(Trait.MUTABLE_ON_RESUME))
    run: RunConfig = field(default_factory=RunConfig)

    @property
    def run_dir(self) -> str:
        """`run.dir`, or its default: "runs/zinc" for data/zinc.csv.gz, and "runs/cycles" for example:cycles."""
        path_without_query = (self.data.path or "graphs").partition("?")[0]
        file_name = Path(path_without_query).absolute().name
        dataset_name = file_name.rpartition(":")[2].partition(".")[0]
        return self.run.dir or str(Path("runs", dataset_name))


def get_keys_with_trait(trait: Trait) -> frozenset[str]:
    """Returns the dotted keys, such as "model.layers", whose field or section declares `trait`."""
    defaults = Config()
    return frozenset(
        f"{section.name}.{option.name}"
        for section in fields(defaults)
        for option in fields(getattr(defaults, section.name))
        if has_trait(section, trait) or has_trait(option, trait)
    )
