"""A trained model, loaded from its run directory."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from shardgraph.common.errors import InputError
from shardgraph.graphs import Dataset, GraphSet, read_inputs
from shardgraph.graphs.subgraphs import GraphCutter
from shardgraph.models import GraphTransformer, States
from shardgraph.parallel import start_devices
from shardgraph.parallel.compilation import enable_compilation_cache
from shardgraph.train.calibration.fingerprint_model import FingerprintModel
from shardgraph.train.calibration.fitting import Calibration, apply_calibrations, fit_calibrations
from shardgraph.train.calibration.scores import convert_to_predictions
from shardgraph.train.config import Config
from shardgraph.train.execution.functional_model import FunctionalModel
from shardgraph.train.execution.predictor import Predictor
from shardgraph.train.inference.attribution import CONTRIBUTIONS, compute_network_contributions, name_contributions
from shardgraph.train.inference.base import InferenceModel
from shardgraph.train.inference.evaluation import SplitPredictions, check_resample_count
from shardgraph.train.inference.evaluation_data import DataSource, SplitLoader, resolve_arguments
from shardgraph.train.inference.hidden_states import compute_hidden_states
from shardgraph.train.inference.restore import ParamsRestorer, make_inference_config
from shardgraph.train.inference.runner import BucketHistory, InferenceRunner, require_same_graphs
from shardgraph.train.inference.subgraph_prediction import predict_from_subgraphs
from shardgraph.train.persistence.checkpoints import CheckpointReader
from shardgraph.train.persistence.fingerprint_file import read_fingerprint_model
from shardgraph.train.persistence.metadata import RunMetadata
from shardgraph.train.persistence.run_directory import RunDirectory
from shardgraph.train.planning.devices import start_kernel_build
from shardgraph.train.tasks import create_task


def load_run(directory: RunDirectory, step: int | str, overrides: Sequence[str]) -> "TrainedModel":
    """Loads the run in `directory` at `step`, with the command-line `overrides` applied to its config."""
    stored_config, metadata = directory.read()
    config = make_inference_config(stored_config, overrides)
    metadata = replace(metadata, schema=metadata.schema.replace_encoder_models(config.data))
    return TrainedModel(directory, config, metadata, step)


class TrainedModel(InferenceModel):
    """A run's model at one step. `fit` and `load` return it.

    Attributes:
        run_dir: The run directory.
        config: The run's config.
        schema: The run's features, targets and classes.
    """

    def __init__(
        self,
        directory: RunDirectory,
        config: Config,
        metadata: RunMetadata,
        step: int | str,
        dataset: Dataset | None = None,
        predictor: Predictor | None = None,
        cutter: GraphCutter | None = None,
    ) -> None:
        """Restores `step`. `fit` passes its `dataset`, `predictor` and `cutter`, so that their work is not repeated."""
        start_devices(config.mesh)
        start_kernel_build(config)
        enable_compilation_cache()
        self.run_dir = directory.path
        self.config = config
        self.schema = metadata.schema
        self.data_fingerprint = metadata.fingerprint
        self._storage = directory.storage
        self.task = create_task(self.schema, config.train, metadata.statistics)
        self._model = FunctionalModel(config.model, metadata.signature, config.train.precision)
        self._runner = InferenceRunner(config, self._model, self.task, predictor)
        self._cutter = cutter or (GraphCutter(self.schema) if self.schema.subgraphs else None)
        self._split_loader = SplitLoader(config.data, metadata, self._embedder, directory.storage, dataset)
        checkpoint_reader = CheckpointReader(directory.storage)
        self._restorer = ParamsRestorer(
            checkpoint_reader, config.optim.inference_item_name, self._model.abstract_params
        )
        self._restored = self._restorer.restore(step)

    @property
    def members(self) -> list["TrainedModel"]:
        """A list with only this model, for code that also accepts an `Ensemble`."""
        return [self]

    @property
    def step(self) -> int:
        """The step whose parameters are loaded."""
        return self._restored.step

    @property
    def checkpoint_steps(self) -> list[int]:
        """The steps that had a checkpoint when this model was loaded."""
        return self._restored.checkpoint_steps

    @property
    def calibrations(self) -> list[Calibration]:
        """What the latest validation up to `step` fitted for each target group, if there was one."""
        return self._restored.calibrations

    def require_calibrations(self) -> list[Calibration]:
        """Returns `calibrations`, or else the errors on the validation split of the run's dataset."""
        if self.calibrations:
            return self.calibrations
        graphs = self._split_loader.load_run_dataset().splits.get("val")
        if graphs is None:
            raise InputError(f"Intervals come from the errors on a validation split, and {self.run_dir} has none.")
        return fit_calibrations(self.task, graphs, self.predict_graph_set(graphs, (), [])["outputs"], None, False)

    @cached_property
    def _fingerprint_model(self) -> FingerprintModel:
        return read_fingerprint_model(self._storage, self.schema)

    @property
    def module(self) -> GraphTransformer:
        """The Flax NNX module with the trained parameters. Its outputs are logits or standardized values.

        They are the network's alone, without the fingerprint model and the temperature that `predict` applies.
        """
        return self._model.bind_params(jax.device_put(self._restored.params))

    @property
    def parameter_count(self) -> int:
        """The number of parameters."""
        return self._model.parameter_count

    def load_step(self, step: int | str) -> "TrainedModel":
        """Returns the same run at another step. The two models share their executables and their dataset.

        Args:
            step: "best", "last", or the number of a step that has a checkpoint.
        """
        model = copy.copy(self)
        model._restored = self._restorer.restore(step)
        return model

    def embed(self, graphs: Any, level: str = "graph") -> np.ndarray:
        """Returns the last layer's normalized hidden states, of shape [rows, width].

        Args:
            graphs: The same as for `predict`.
            level: "graph" gives one row per graph, "node" one per node, and "pair" one for each of a graph's N² pairs,
                in row-major order.
        """
        chunks = self._predict_chunks(graphs, self._validate_levels([level]), lists_pairs=not self._cutter)
        return np.concatenate([chunk.embeddings[level] for chunk in chunks])

    def states(self, graphs: Any) -> list[States]:
        """Returns every layer's hidden states and attention weights for each graph, computed on one device.

        Args:
            graphs: The same as for `predict`.
        """
        if self._cutter:
            raise InputError("This run was trained on subgraphs, so it has no states for every pair of a graph.")
        inputs = read_inputs(graphs, self.schema, self._embedder, self.config.data.reader)
        inputs.require_valid_records()
        return compute_hidden_states(self.module, inputs.graphs)

    def evaluate(
        self,
        split: str | DataSource | None = None,
        data: DataSource | None = None,
        bootstrap: int = 0,
        *,
        interval: float | None = None,
    ) -> dict[str, Any]:
        """Computes the metrics of a split.

        Args:
            split: "train", "val", "test" or "all". The default is "test", or "all" for new data without splits, of
                which no other split can be requested. `evaluate(data)` is short for `evaluate(data=data)`.
            data: A path, or labeled graphs in any form that `fit` takes, to use instead of the run's dataset.
            bootstrap: The number of bootstrap resamples for 95% confidence intervals, or 0 for none.
            interval: The level of the prediction intervals whose coverage is scored, by default 0.9.

        Returns:
            The dict that `shardgraph evaluate --json` prints, with the keys "split", "step", "count", "skipped",
            "metrics", "defined_targets", "per_target", "baseline", "training_overlap", "overlap_level" and, with
            `bootstrap`, "intervals". "training_overlap" counts the evaluated graphs that the run was trained on, or the
            nodes or pairs of a single graph, as "overlap_level" says. It is None if the training data is unknown.
            A run with a validation split also has "calibration", and one with `train.fingerprints` has
            "fingerprint_baseline".
        """
        check_resample_count(bootstrap)
        return self.predict_split(*resolve_arguments(split, data), interval).compute_result(self.step, bootstrap)

    def predict_split(
        self, split: str | None = None, data: DataSource | None = None, interval: float | None = None
    ) -> SplitPredictions:
        """Returns the labeled graphs and the predictions of `split` of `data`. The arguments are as for `evaluate`."""
        intervals = self.find_intervals(interval)
        loaded = self._split_loader.load_split(split, data)
        scores = None
        if self.config.train.has_fingerprint_model:
            scores = self._fingerprint_model.compute_scores(loaded.graphs)
        outputs = self._run_network(loaded.graphs, levels=(), bucket_history=[])["outputs"]
        return SplitPredictions(
            self.task,
            loaded.name,
            loaded.graphs,
            predictions=apply_calibrations(self.calibrations, self.schema, outputs, scores),
            skipped_count=loaded.skipped_count,
            fingerprint=loaded.fingerprint,
            overlap_level=loaded.overlap_level,
            overlap_mask=loaded.overlap_mask,
            intervals=intervals,
            fingerprint_predictions=None if scores is None else convert_to_predictions(scores, self.schema),
        )

    def list_splits(self) -> list[str]:
        """Returns the split names of the run's dataset, which it loads if necessary."""
        return list(self._split_loader.load_run_dataset().splits)

    def predict_graph_set(
        self, graphs: GraphSet, levels: tuple[str, ...], bucket_history: BucketHistory
    ) -> dict[str, Any]:
        """Returns the calibrated result of `InferenceRunner.predict` for `graphs`, `levels` and `bucket_history`."""
        embedding_levels = tuple(dict.fromkeys("node" if level == CONTRIBUTIONS else level for level in levels))
        results = self._run_network(graphs, embedding_levels, bucket_history)
        fingerprint_scores = self._fingerprint_model.compute_scores(graphs) if self._is_blended else None
        outputs = apply_calibrations(self.calibrations, self.schema, results["outputs"], fingerprint_scores)
        if CONTRIBUTIONS in levels:
            results[CONTRIBUTIONS] = self._compute_contributions(graphs, results["node"])
        return {"outputs": outputs} | {level: results[level] for level in levels}

    @property
    def _is_blended(self) -> bool:
        return any(calibration.fingerprint_weight for calibration in self.calibrations)

    def _compute_contributions(self, graphs: GraphSet, node_embeddings: np.ndarray) -> dict[str, np.ndarray]:
        fingerprint_values = self._fingerprint_model.compute_contributions(graphs) if self._is_blended else None
        columns: dict[str, np.ndarray] = {}
        for index, values in compute_network_contributions(self.module, self.task, graphs, node_embeddings).items():
            calibration = self.calibrations[index] if self.calibrations else Calibration()
            columns |= name_contributions(
                self.schema.groups[index], calibration.combine_scores(values, fingerprint_values)
            )
        return columns

    def _run_network(self, graphs: GraphSet, levels: tuple[str, ...], bucket_history: BucketHistory) -> dict[str, Any]:
        predict = partial(self._runner.predict, self._restored.params, bucket_history=bucket_history)
        if self._cutter and len(graphs):
            require_same_graphs(graphs)
            return predict_from_subgraphs(predict, self._cutter.cut_graphs(graphs), graphs, levels)
        return predict(graphs, levels)

    def share_executables(self, models: Sequence["TrainedModel"]) -> None:
        """Adopts the executable cache of the first of `models` that has the same computation."""
        for model in models:
            if model._runner.has_same_computation(self._runner):
                self._runner.share_executables(model._runner)
                return
