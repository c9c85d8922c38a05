"""What the runs of one process share: their datasets, fingerprint models and compiled executables."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from shardgraph.graphs import Dataset, load_dataset
from shardgraph.graphs.config import DataConfig
from shardgraph.parallel.compilation import ExecutableCache
from shardgraph.parallel.sharding import ShardingContext
from shardgraph.train.calibration.fingerprint_model import FingerprintModel
from shardgraph.train.config import Config, TrainConfig
from shardgraph.train.execution.functional_model import FunctionalModel
from shardgraph.train.execution.predictor import Predictor
from shardgraph.train.execution.train_step import TrainStep
from shardgraph.train.planning import Plan
from shardgraph.train.training.setup import TrainingSetup

_MAX_ENTRY_COUNT = 12


@dataclass(frozen=True)
class Executables:
    """The jitted functions of a run, with their executables for each bucket."""

    model: FunctionalModel
    step: TrainStep
    predictor: Predictor
    accumulate: ExecutableCache
    update: ExecutableCache
    has_dropout: bool
    """Whether the step samples dropout masks. The rate is one of its arguments, and may be 0."""

    @classmethod
    def create(
        cls, setup: TrainingSetup, config: Config, model: FunctionalModel, context: ShardingContext, has_dropout: bool
    ) -> "Executables":
        """Returns the functions for the planned `config`. Nothing is traced or compiled yet."""
        step = TrainStep(model, setup.task, config.optim, context, config.finetune.freeze)
        return cls(
            model,
            step,
            Predictor(model, setup.task, context),
            ExecutableCache(step.accumulate_gradients, context),
            ExecutableCache(step.apply_update, context),
            has_dropout,
        )


class RunCache:
    """Holds the most recently used datasets and executables. All of its runs must have the same in-memory graphs.

    Args:
        varies_dropout: Whether runs without dropout use the executables of those with it, which are slightly slower.
    """

    def __init__(self, varies_dropout: bool = False) -> None:
        self._varies_dropout = varies_dropout
        self._datasets: list[tuple[Any, Dataset]] = []
        self._executables: list[tuple[Any, Executables]] = []
        self._fingerprint_models: list[tuple[Any, FingerprintModel]] = []

    def get_dataset_loader(self, config: Config) -> Callable[..., Dataset]:
        """Returns a `load_dataset` for the run of `config`, which reads each dataset once."""

        def load(data_config: DataConfig, *arguments: Any, **options: Any) -> Dataset:
            create = partial(load_dataset, data_config, *arguments, **options)
            return _get_or_create(self._datasets, (data_config, config.finetune.run), create, _MAX_ENTRY_COUNT)

        return load

    def get_fingerprint_model(self, setup: TrainingSetup) -> FingerprintModel:
        """Returns the fingerprint model of the labels that the data of `setup` gives for training, fitted once."""
        schema, splits = setup.metadata.schema, setup.dataset.splits
        validation_graphs = splits.get("val") if setup.dataset.is_val_from_train else None
        fit_model = partial(FingerprintModel.fit, schema, splits["train"], validation_graphs)
        return _get_or_create(
            self._fingerprint_models, (setup.metadata.fingerprint, schema), fit_model, _MAX_ENTRY_COUNT
        )

    def get_executables(self, setup: TrainingSetup, plan: Plan, context: ShardingContext) -> Executables:
        """Returns the executables of an earlier run that had the same computation, or new ones."""
        config, metadata = plan.config, setup.metadata
        has_dropout = bool(config.model.dropout) or self._varies_dropout
        key = (_remove_runtime_values(config), has_dropout, metadata.signature, metadata.fingerprint, context)
        # The encodings of a single graph are of size N², and stay on the devices with their executables.
        max_count = 1 if len(setup.training_graphs) == 1 else _MAX_ENTRY_COUNT
        return _get_or_create(
            self._executables,
            key,
            lambda: Executables.create(setup, config, setup.create_model(config), context, has_dropout),
            max_count,
        )


def _remove_runtime_values(config: Config) -> tuple[Any, ...]:
    """Returns `config` without the values that only the host reads, or that are arguments of the executables."""
    model, train, optim = config.model, config.train, config.optim
    if not model.has_custom_classes:  # A user's class may read any value of its section.
        model = replace(model, dropout=0.0)
    if not train.objective:
        host_keys = ("steps", "epochs", "batch_size", "validate_every", "patience", "fingerprints", "scale_temperature")
        train = replace(train, **{key: getattr(TrainConfig, key) for key in host_keys})
    optim_structure = (optim.name, optim.factory, bool(optim.clip), bool(optim.average))
    return config.data, model, train, optim_structure, config.finetune


def _get_or_create[Value](
    entries: list[tuple[Any, Value]], key: Any, create: Callable[[], Value], max_count: int
) -> Value:
    """Looks up `key`, which need not be hashable, in a least-recently-used cache of up to `max_count` entries."""
    index = next((index for index, entry in enumerate(entries) if entry[0] == key), None)
    entries.append((key, create()) if index is None else entries.pop(index))
    del entries[:-max_count]
    return entries[-1][1]
