"""Scores the validation split during training, and decides on early stopping."""

from dataclasses import asdict, dataclass

from shardgraph.graphs import GraphSet
from shardgraph.parallel.logging import format_metrics, log_message
from shardgraph.train.calibration.fitting import apply_calibrations, fit_calibrations
from shardgraph.train.calibration.scores import Scores
from shardgraph.train.config import TrainConfig
from shardgraph.train.execution.batch_loader import BatchLoader
from shardgraph.train.persistence.progress import TrainingProgress
from shardgraph.train.tasks import Task
from shardgraph.train.training.callback import Callback, LoopState
from shardgraph.train.training.termination import Watchdog
from shardgraph.train.training.tracker import Tracker
from shardgraph.train.training.trainer import Trainer

_MAX_LOGGED_TARGETS = 32


def should_stop_early(config: TrainConfig, progress: TrainingProgress) -> bool:
    """Returns whether `progress` has had `config.patience` validations without an improvement."""
    return bool(config.patience and progress.stale_validations >= config.patience)


@dataclass
class ValidationCallback(Callback):
    """Validates at the interval of `config` and after the last step, and tracks the best step."""

    config: TrainConfig
    trainer: Trainer
    task: Task
    loader: BatchLoader
    labeled_graphs: GraphSet
    """Has a row of labels for each item of `loader`."""
    tracker: Tracker
    watchdog: Watchdog
    fingerprint_scores: Scores | None = None
    """Those of `labeled_graphs`, if the run blends them with the network's."""

    def needs_result(self, step: int) -> bool:
        interval = self.config.get_validation_interval(self.trainer.sampler.steps_per_epoch)
        return step % interval == 0 or step == self.trainer.total_steps

    def after_step(self, step: int, state: LoopState) -> None:
        state.metrics = state.score = None
        if not self.needs_result(step):
            return
        predictions = self.trainer.predictor(
            self.trainer.state.inference_params,
            self.loader,
            on_progress=lambda: self.watchdog.restart(f"Validation at step {step}"),
        )["outputs"]
        calibrations = fit_calibrations(
            self.task, self.labeled_graphs, predictions, self.fingerprint_scores, bool(self.config.scale_temperature)
        )
        state.progress.calibrations = list(map(asdict, calibrations))
        calibrated = apply_calibrations(calibrations, self.task.schema, predictions, self.fingerprint_scores)
        # The unblended score selects the step. That of the blend varies less with training than with the noise of a
        # small split, and so would often select an untrained network.
        is_blended = self.fingerprint_scores is not None
        scores = self.task.score_graph_set(self.labeled_graphs, predictions if is_blended else calibrated)
        state.metrics = metrics = scores.metrics
        state.score = metrics[self.task.metric_name]
        self._update_best_step(state.progress, state.score)
        state.is_stopped_early = should_stop_early(self.config, state.progress)

        row = {f"val/{name}": value for name, value in metrics.items()}
        if self.task.schema.extra_groups and len(scores.per_target) <= _MAX_LOGGED_TARGETS:
            for target, values in scores.per_target.items():
                row |= {f"val/{target}/{name}": value for name, value in values.items()}
        metric_name = self.task.metric_name
        suffix = "  (best)" if state.progress.best_step == step else ""
        if is_blended:
            blend_metrics = self.task.score_graph_set(self.labeled_graphs, calibrated).metrics
            row |= {f"val/blend/{name}": value for name, value in blend_metrics.items()}
            row["val/fingerprint_weight"] = calibrations[0].fingerprint_weight
            suffix = f"  blend {format_metrics({metric_name: blend_metrics[metric_name]})}{suffix}"
        self.tracker.log(step, row | {f"best/{metric_name}": state.progress.best_score})
        log_message(f"step {step}/{self.trainer.total_steps}  val  {format_metrics(metrics)}{suffix}")

    def _update_best_step(self, progress: TrainingProgress, score: float | None) -> None:
        if score is None:  # The metric is undefined on these labels.
            progress.stale_validations = 0
            return
        sign = 1 if self.task.metrics[self.task.metric_name].higher_is_better else -1
        is_improvement = progress.best_score is None or sign * score > sign * progress.best_score
        progress.stale_validations = 0 if is_improvement else progress.stale_validations + 1
        # A tie goes to the later step: accuracy on a small split reaches its maximum long before training ends.
        if is_improvement or score == progress.best_score:
            progress.best_step = progress.step
            progress.best_score = score
