"""Compares the ablations and the example blocks of architectures.yaml on ZINC, at equal training time.

A short run measures a variant's step time. The variant then trains, with its complete learning rate schedule, for as
many steps as fit in the time budget, which excludes compilation and validation.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from shardgraph.train import Callback, LoopState, fit, read_config

VARIANTS = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())
_WARMUP_STEP_COUNT = 3
_CALIBRATION_SECONDS = 10
_MAX_CALIBRATION_STEP_COUNT = 10**6

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples/extensions"))


class StepTimer(Callback):
    """Times the steps that have no validation, and stops the run once they sum to `max_seconds`."""

    def __init__(self, max_seconds: float = float("inf")) -> None:
        self.durations: list[float] = []
        self._max_seconds = max_seconds

    def before_step(self, step: int) -> None:
        self._start_time = time.perf_counter()

    def after_step(self, step: int, state: LoopState) -> None:
        if step > _WARMUP_STEP_COUNT and state.metrics is None:
            self.durations.append(time.perf_counter() - self._start_time)
        if sum(self.durations) > self._max_seconds:
            state.request_stop()


def run_variant(name: str, options: argparse.Namespace, overrides: list[str]) -> str:
    """Trains the variant `name` for `options.seconds` with each seed, and returns its table row."""
    preset = yaml.safe_load((files("shardgraph.configs") / "zinc-cpu.yaml").read_text())
    preset["model"] |= VARIANTS[name]

    def train_steps(step_count: int, seed: int, timer: StepTimer, run_directory: str) -> Any:
        run = [f"--data.path={options.data}", f"--train.steps={step_count}", f"--run.seed={seed}"]
        return fit(read_config(preset, [*run, *overrides, f"--run.dir={run_directory}"]), callbacks=[timer])

    with TemporaryDirectory() as directory:
        train_steps(_WARMUP_STEP_COUNT, 0, StepTimer(), f"{directory}/compilation")  # Fills the compilation cache.
        calibration = StepTimer(_CALIBRATION_SECONDS)
        train_steps(_MAX_CALIBRATION_STEP_COUNT, 0, calibration, f"{directory}/calibration")
        # The earlier steps share the cores with the tracing of validation.
        step_seconds = statistics.mean(calibration.durations[len(calibration.durations) // 2 :])
        step_count = max(_WARMUP_STEP_COUNT + 2, round(options.seconds / step_seconds))
        timer = StepTimer()
        errors = []
        for seed in options.seeds:
            model = train_steps(step_count, seed, timer, f"{directory}/{seed}")
            errors.append(model.evaluate(options.split)["metrics"]["mae"])
    error = f"{statistics.mean(errors):.3f}" + (f" ± {statistics.stdev(errors):.3f}" if len(errors) > 1 else "")
    seconds = step_count * statistics.mean(timer.durations)
    return f"| `{name}` | {model.parameter_count:,} | {step_count:,} | {seconds:.0f} s | {error} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="--section.key=value overrides apply to every run.")
    parser.add_argument("data", type=Path, help="the directory zinc12k")
    parser.add_argument("variants", nargs="*", metavar="VARIANT", help=f"by default all: {', '.join(VARIANTS)}")
    parser.add_argument("--seconds", type=float, default=90, help="the training time of each run")
    parser.add_argument("--seeds", type=json.loads, default=[0], help="a list, such as [0,1,2]")
    parser.add_argument("--split", default="val", help="the split to evaluate")
    options, overrides = parser.parse_known_intermixed_args()
    if unknown_names := set(options.variants) - set(VARIANTS):
        parser.error(f"unknown variants: {', '.join(sorted(unknown_names))}")
    print(f"| variant | parameters | steps | training time | {options.split} MAE |\n{'| --- ' * 5}|", flush=True)
    # A new process for each variant, so that none runs beside the executables and the memory of another.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in options.variants or VARIANTS:
            print(pool.submit(run_variant, name, options, overrides).result(), flush=True)


if __name__ == "__main__":
    main()
