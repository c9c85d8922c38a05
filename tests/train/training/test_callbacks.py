from dataclasses import replace
from functools import partial

import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

from shardgraph.common.class_spec import ClassSpec
from shardgraph.common.errors import InputError
from shardgraph.train.execution.optimizer import AdamW, Muon
from shardgraph.train.training.callback import Callback
from shardgraph.train.training.run import fit_run

TINY = ("--model.layers=1", "--train.validate_every=2")


class Recorder(Callback):
    def __init__(self, stop_step=None):
        self.stop_step = stop_step
        self.losses, self.scores, self.params, self.events = [], [], [], []

    def before_training(self, state):
        self.events.append(("start", state.progress.step))
        self.params.append(jax.tree.map(np.array, state.get_params()))

    def after_step(self, step, state):
        self.losses.append((step, state.loss))
        self.params.append(jax.tree.map(np.array, state.get_params()))
        state.log_metrics(step, {"squared_step": np.float32(step**2)})
        if step == self.stop_step:
            state.request_stop()

    def after_validation(self, step, state):
        self.scores.append((step, state.metrics["mae"]))

    def after_training(self, state):
        self.events.append(("end", state.progress.step))


class Sgd:
    def __init__(self, lr: float, noise: float = 0.0):
        self.lr, self.noise = lr, noise

    def create_optimizer(self, params):
        if self.noise:
            return optax.chain(optax.add_noise(self.noise, 0.5, jax.random.key(0)), optax.sgd(self.lr, momentum=0.9))
        return optax.sgd(self.lr)


def test_callback_sees_losses_and_metrics_and_stops_the_run(make_tiny_config, read_metric, tmp_path):
    recorder = Recorder(stop_step=3)
    model = fit_run(make_tiny_config(tmp_path, *TINY), None, (), [recorder])
    assert recorder.events == [("start", 0), ("end", 3)]
    assert recorder.losses == read_metric(tmp_path)
    assert recorder.scores == read_metric(tmp_path, "val/mae")
    assert read_metric(tmp_path, "squared_step") == [(1, 1), (2, 4), (3, 9)]
    assert model.checkpoint_steps == [2, 3]


def test_callback_class_is_rejected(make_tiny_config, tmp_path):
    with pytest.raises(InputError, match=r"instances of shardgraph\.train\.Callback"):
        fit_run(make_tiny_config(tmp_path), None, (), [Recorder])


@pytest.mark.parametrize("factory", [AdamW(0.5), Muon(0.5, "cpu")])
def test_weight_decay_leaves_out_biases_and_scales(factory):
    shapes = {"kernel": (2, 3, 4), "heads": (2, 3, 4, 5), "bias": (2, 4, 5), "scale": (2, 4), "gain": (2, 4)}
    params = {"blocks": {name: np.ones(shape, np.float32) for name, shape in shapes.items()}, "head": np.ones((3, 3))}
    optimizer = factory.create_optimizer(params)
    updates, _ = jax.jit(optimizer.update)(jax.tree.map(np.zeros_like, params), optimizer.init(params), params)
    assert jax.tree.map(lambda update: float(update.mean()), updates) == {
        "blocks": {"kernel": -0.5, "heads": -0.5, "bias": 0, "scale": 0, "gain": 0},
        "head": 0,
    }


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.0, 0.01])
def test_custom_optimizer_is_clipped_and_resumes_exactly(make_tiny_config, read_metric, tmp_path, noise):
    def train(name, stop_step=None):
        overrides = [*TINY, "--optim.clip=0.25", "--optim.average=0", "--optim.decay=none"]
        config = make_tiny_config(tmp_path / name, *overrides)
        factory = ClassSpec.from_value(partial(Sgd, lr=0.1, noise=noise))
        recorder = Recorder(stop_step)
        fit_run(replace(config, optim=replace(config.optim, factory=factory)), None, (), [recorder])
        return np.array([ravel_pytree(params)[0] for params in recorder.params])

    expected = train("uninterrupted")
    if not noise:
        norms = [0.1 * min(0.25, norm) for _, norm in read_metric(tmp_path / "uninterrupted", "gradient_norm")]
        np.testing.assert_allclose(np.linalg.norm(np.diff(expected, axis=0), axis=1), norms, rtol=1e-3)
    train("resumed", stop_step=3)
    np.testing.assert_array_equal(train("resumed"), expected[3:])
