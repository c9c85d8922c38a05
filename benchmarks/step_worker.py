"""Times Shardgraph's training steps on request, with the host work of the training loop.

It answers once the step is compiled. Then a line `STEP_COUNT` on standard input is answered with the time of a step,
and `STEP_COUNT profile` with the device time of each GPU kernel.
"""

import json
import sys
import time
from collections import Counter, deque
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np
from jax.profiler import ProfileData

from shardgraph.graphs.batching import prefetch
from shardgraph.train import read_config
from shardgraph.train.planning.devices import create_sharding_context, plan_for_attached_devices
from shardgraph.train.training.setup import TrainingSetup
from shardgraph.train.training.trainer import Trainer


def measure_steps(step_count: int) -> dict[str, Any]:
    pending_metrics: deque[Any] = deque()
    start_time = time.perf_counter()
    for _ in range(step_count):
        step, microbatches = next(inputs)
        pending_metrics.append(trainer.run_step(step, microbatches))
        if len(pending_metrics) > 1:
            jax.device_get(pending_metrics.popleft())
    loss = float(pending_metrics.pop().loss)
    seconds = (time.perf_counter() - start_time) / step_count
    if not np.isfinite(loss):
        sys.exit(f"The loss is {loss} at step {step}.")
    peak_bytes = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
    return {"seconds": seconds, "peak_bytes": peak_bytes, "loss": loss}


def profile_steps(step_count: int) -> list[tuple[str, float, float]]:
    """Returns the name, the launches and the seconds in one step of each kernel, slowest first."""
    with TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            measure_steps(step_count)
        profile = ProfileData.from_file(str(next(Path(directory).rglob("*.xplane.pb"))))
    launch_counts, nanoseconds = Counter(), Counter()
    streams = [line for plane in profile.planes if "GPU" in plane.name for line in plane.lines if "Stream" in line.name]
    for event in (event for stream in streams for event in stream.events):
        launch_counts[event.name] += 1
        nanoseconds[event.name] += event.duration_ns
    return [
        (name, launch_counts[name] / step_count, total / 1e9 / step_count) for name, total in nanoseconds.most_common()
    ]


setup = TrainingSetup.from_config(read_config(None, ["--train.steps=100000", "--data.subgraph_nodes=0", *sys.argv[1:]]))
plan = plan_for_attached_devices(setup.config, setup.workload)
trainer = Trainer(setup, plan, setup.create_model(plan.config), create_sharding_context(plan))
trainer.start()
inputs = prefetch(lambda step: (step, trainer.load_microbatches(step)), count(1))
print(json.dumps({"remat": plan.config.model.remat, "shapes": plan.buckets.shapes}), flush=True)
for line in sys.stdin:
    step_count, *flags = line.split()
    print(json.dumps((profile_steps if flags else measure_steps)(int(step_count))), flush=True)
inputs.close()
