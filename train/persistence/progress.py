"""The state of a run that is not an array."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class TrainingProgress:
    """Counters of the training loop. Each checkpoint stores them in progress.json, under these field names."""

    step: int = 0
    best_step: int | None = None
    best_score: float | None = None
    unlogged_loss: float = 0.0
    """The summed loss of the steps since the last training row, so that a resumed run logs the same mean."""
    unlogged_steps: int = 0
    stale_validations: int = 0
    """The number of consecutive validations that did not improve on `best_score`."""
    calibrations: list[dict[str, Any]] = field(default_factory=list)
    """The fields of each target group's `Calibration`, from the latest validation."""
