"""Loads the data of a config, and resolves everything that needs no device."""

import gc
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from shardgraph.common.arithmetic import ceil_div
from shardgraph.encoders import Embedder
from shardgraph.graphs import Dataset, GraphSet, load_dataset
from shardgraph.graphs.encoder_config import EmbedFunction
from shardgraph.graphs.labels.link_sampling import LinkSampler
from shardgraph.graphs.preprocessing.feature_masking import FeatureMasker
from shardgraph.graphs.subgraph_spec import SubgraphSpec
from shardgraph.graphs.subgraphs import GraphCutter, SubgraphLinkSampler
from shardgraph.models import Signature
from shardgraph.models.potential import select_differentiable_backends
from shardgraph.train.calibration.defaults import select_calibration_defaults
from shardgraph.train.config import Config
from shardgraph.train.execution.functional_model import FunctionalModel
from shardgraph.train.persistence.metadata import RunMetadata
from shardgraph.train.planning import Workload
from shardgraph.train.tasks import Task, fit_task
from shardgraph.train.tasks.forces import select_force_targets
from shardgraph.train.training import finetuning
from shardgraph.train.training.data_defaults import apply_data_defaults, select_data_defaults

_MAX_SMALL_DATASET_GRAPHS = 4000
_FINETUNING_LEARNING_RATE_DIVISOR = 5


@dataclass(frozen=True)
class TrainingSetup:
    """A resolved config with its dataset, the metadata derived from it, and its task."""

    config: Config
    dataset: Dataset
    metadata: RunMetadata
    task: Task
    data_defaults: dict[str, Any] = field(default_factory=dict)
    """The values of `config` that were chosen for the data in place of a fixed default, by dotted key."""

    @classmethod
    def from_config(
        cls,
        config: Config,
        graphs: Mapping[str, Any] | None = None,
        embed: EmbedFunction | None = None,
        load: Callable[..., Dataset] | None = None,
        named_keys: Collection[str] = (),
    ) -> Self:
        """Loads the dataset, and resolves the defaults that depend on it.

        Args:
            config: The requested config.
            graphs: In-memory graphs, in place of `data.path`.
            embed: Embeds text and audio columns, in place of the pretrained encoders.
            load: Called in place of `load_dataset`, so that several runs can share a dataset.
            named_keys: The keys that keep their value even if it is the fixed default.
        """
        source_schema = None
        if config.finetune.run:
            config, source_schema = finetuning.inherit_from_source_run(config)
        dataset = (load or load_dataset)(
            config.data,
            graphs,
            base=source_schema,
            embed=embed or Embedder(),
            cuts_large_graphs=(config.mesh.pair or 1) == 1,
        )
        schema = dataset.schema
        if schema.pretrained:
            gc.collect()  # Frees the encoders' parameters on the devices.
        data_defaults = select_force_targets(dataset, config.train, named_keys)
        data_defaults |= select_data_defaults(apply_data_defaults(config, data_defaults), dataset, named_keys)
        data_defaults |= select_calibration_defaults(config, dataset, named_keys)
        config = apply_data_defaults(config, data_defaults)
        task = fit_task(dataset, config.train)
        signature = _create_signature(dataset, task)
        config = replace(config, model=select_differentiable_backends(config.model, signature))
        metadata = RunMetadata(schema, signature, task.statistics, dataset.fingerprint)
        return cls(_resolve_config(config, dataset, task), dataset, metadata, task, data_defaults)

    @cached_property
    def cutter(self) -> GraphCutter | None:
        """Cuts graphs into subgraphs, if the run does."""
        return GraphCutter(self.metadata.schema) if self.metadata.schema.subgraphs else None

    @cached_property
    def step_sampler(self) -> LinkSampler | SubgraphLinkSampler | FeatureMasker | None:
        """Creates the inputs and the labels of each training step, if the task masks a part of the graphs."""
        if self.cutter and self.dataset.link_sampler:
            return SubgraphLinkSampler(self.dataset.link_sampler, self.metadata.schema, self.config.train.batch_size)
        return self.dataset.step_sampler

    @cached_property
    def training_graphs(self) -> GraphSet:
        """The graphs that steps are sampled from."""
        if self.step_sampler:
            return self.step_sampler.graphs
        graphs = self.dataset.splits["train"]
        if self.task.potential:
            return self.task.potential.subtract_references(graphs)
        return self.cutter.cut_graphs(graphs).make_training_set(graphs) if self.cutter else graphs

    @cached_property
    def validation_graphs(self) -> tuple[GraphSet, GraphSet]:
        """The graphs that validation predicts, and those whose labels score the predictions."""
        graphs = self.dataset.splits["val"]
        return self.cutter.cut_graphs(graphs).make_validation_sets(graphs) if self.cutter else (graphs, graphs)

    @cached_property
    def unplanned_model(self) -> FunctionalModel:
        """The model of the resolved config, which gives the planner its shapes."""
        return self.create_model(self.config)

    @cached_property
    def workload(self) -> Workload:
        """The sizes that the planner needs for training."""
        workload = Workload.from_graphs(self.training_graphs, self.unplanned_model, training=True)
        if self.step_sampler:
            return replace(workload, n_pair=self.step_sampler.max_pair_counts, masks_edges=True)
        return workload

    def create_model(self, config: Config) -> FunctionalModel:
        """Returns the model of `config` for this dataset."""
        return FunctionalModel(config.model, self.metadata.signature, config.train.precision)

    def replace_inputs(self, signature: Signature, subgraphs: SubgraphSpec | None) -> Self:
        """Returns a copy whose model has `signature`, and whose graphs are cut as `subgraphs` specifies."""
        schema = replace(self.metadata.schema, subgraphs=subgraphs)
        return replace(self, metadata=replace(self.metadata, schema=schema, signature=signature))


def _create_signature(dataset: Dataset, task: Task) -> Signature:
    signature = Signature.of(dataset, [group.output_count for group in task.groups])
    if potential := task.potential:
        signature = signature.replace_head(potential.energy.group, energy_output=potential.energy.start)
        if potential.forces:
            signature = signature.replace_head(potential.forces.group, force_output=potential.forces.start)
    return signature


def _resolve_config(config: Config, dataset: Dataset, task: Task) -> Config:
    graph_count = len(dataset.splits["train"])
    epochs = config.train.epochs
    if not config.train.steps:
        epochs = config.train.get_epoch_count(ceil_div(graph_count, config.train.batch_size))
    optim = config.optim.resolve_defaults(dataset.schema.level == "graph" and graph_count <= _MAX_SMALL_DATASET_GRAPHS)
    if config.finetune.run and config.finetune.freeze != "all" and config.optim.lr is None:
        # The default learning rate suits randomly initialized parameters.
        optim = replace(optim, lr=optim.peak_lr / _FINETUNING_LEARNING_RATE_DIVISOR)
    return replace(
        config,
        data=dataset.config,
        model=config.model.adapt_to_data(dataset.schema.dimensions, bool(dataset.schema.order)),
        train=replace(config.train, epochs=epochs, loss=task.loss_name, metric=task.metric_name),
        optim=optim,
        run=replace(config.run, dir=config.run_dir),
    )
