from dataclasses import replace

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest
from flax import nnx

from shardgraph.common.class_spec import ClassSpec
from shardgraph.common.errors import InputError
from shardgraph.models import NODES, Block, ModelConfig, Projection, Signature
from shardgraph.train.execution.functional_model import FunctionalModel

CONFIG = ModelConfig(
    layers=2, node_width=8, pair_width=4, heads=2, random_walk_steps=0, shortest_path_hops=0, chains="xla"
)
SIGNATURE = Signature(1, "node", node_vocabulary=1, node_numbers=1, edge_vocabulary=1, edge_numbers=1)


def create_model(signature=SIGNATURE, **classes):
    specs = {
        key: tuple(map(ClassSpec.from_value, value)) if key == "encodings" else ClassSpec.from_value(value)
        for key, value in classes.items()
    }
    return FunctionalModel(replace(CONFIG, **specs), signature, "float32")


@pytest.fixture(scope="module")
def batch(make_batch):
    return make_batch([nx.path_graph(5), nx.cycle_graph(4)], 6, 10)


class WrapperBlock(nnx.Module):
    def __init__(self, config, *, rngs):
        self.inner = Block(config, rngs=rngs)
        self.norm = nnx.LayerNorm(config.node_width, rngs=rngs)
        self.linear = nnx.Linear(config.node_width, 64, kernel_init=nnx.initializers.normal(5.0), rngs=rngs)
        self.projection = Projection(config.node_width, 64, NODES)
        self.tied = self.norm


def test_layers_keep_their_initializers_and_differ():
    blocks = jax.jit(create_model(block=WrapperBlock).create_params)(0)["blocks"]
    assert set(blocks) == {"inner", "norm", "linear", "projection"}
    np.testing.assert_array_equal(blocks["norm"]["scale"], np.ones((2, 8)))
    np.testing.assert_array_equal(blocks["linear"]["bias"], np.zeros((2, 64)))
    expected_deviations = [
        (blocks["linear"]["kernel"], 5),
        (blocks["projection"]["kernel"], 8**-0.5),
        (blocks["inner"]["node_feed_forward"]["gate"]["kernel"], 8**-0.5),
    ]
    for kernel, expected in expected_deviations:
        kernel = np.asarray(kernel).reshape(2, -1)
        np.testing.assert_allclose(kernel.std(1), expected, rtol=0.15)
        assert abs(np.corrcoef(kernel)[0, 1]) < 0.3


class FlaxDropoutBlock(nnx.Module):
    """Replaces the node state with a dropout mask, scaled by a constant."""

    def __init__(self, config, *, rngs):
        self.dropouts = nnx.List([nnx.Dropout(0.5, rngs=rngs)])
        self.constant = nnx.Variable(jnp.float32(3))

    def apply_dropout(self, x, context):
        return self.dropouts[0](x)

    def __call__(self, x, z, context):
        mask = self.apply_dropout(self.constant[...] * jnp.ones_like(x), context)
        return jnp.where(context.layer_index == 0, mask, x + 10 * mask), z


class ContextDropoutBlock(FlaxDropoutBlock):
    def apply_dropout(self, x, context):
        return context.dropout(x, 0.5)


class StateHead(nnx.Module):
    def __init__(self, config, signature, *, rngs):
        pass

    def __call__(self, x, z, context):
        return x


@pytest.mark.parametrize("block", [FlaxDropoutBlock, ContextDropoutBlock])
def test_dropout_differs_by_layer_and_step_and_is_off_in_evaluation(batch, block):
    model = create_model(replace(SIGNATURE, outputs=8), block=block, head=StateHead)
    params = jax.jit(model.create_params)(0)
    assert params["blocks"] == {}
    compute_outputs = jax.jit(lambda key: model.bind_params(params)(batch, dropout_key=key)[:, :4])
    np.testing.assert_array_equal(compute_outputs(None), 33)
    first, repeated, second = (np.asarray(compute_outputs(jax.random.key(seed))) for seed in (0, 0, 1))
    assert set(np.unique(first)) == {0, 6, 60, 66}
    np.testing.assert_array_equal(first, repeated)
    assert (first != second).any()


def test_traced_keep_probability_equals_constant_dropout(batch):
    model = FunctionalModel(replace(CONFIG, layers=1, dropout=0.3), SIGNATURE, "float32")

    @jax.jit
    def compute_outputs(keep_probabilities):
        module, key = model.bind_params(model.create_params(0)), jax.random.key(0)
        traced = jax.lax.map(lambda value: module(batch, dropout_key=key, keep_probability=value), keep_probabilities)
        return traced, jnp.stack([module(batch, dropout_key=key), module(batch)])

    actual, expected = np.asarray(compute_outputs(np.float32([1 - 0.3, 1])))
    np.testing.assert_allclose(actual, expected, atol=1e-7)
    assert abs(expected[0] - expected[1]).max() > 1e-3


class EmptyBlock(nnx.Module):
    def __init__(self, config, *, rngs):
        pass


class BatchNormBlock(nnx.Module):
    def __init__(self, config, *, rngs):
        self.norm = nnx.BatchNorm(config.node_width, rngs=rngs)


class CountingBlock(nnx.Module):
    def __init__(self, config, *, rngs):
        self.call_count = nnx.Variable(jnp.zeros(()))

    def __call__(self, x, z, context):
        self.call_count[...] += 1
        return x, z


class ChannelsLastBlock(EmptyBlock):
    def __call__(self, x, z, context):
        return x, jnp.moveaxis(z, 0, -1)


class NodesOnlyBlock(EmptyBlock):
    def __call__(self, x, z, context):
        return x


class FailingBlock(EmptyBlock):
    def __call__(self, x, z, context):
        return x @ x, z


class ChannelsLastEncoding:
    channel_count = 1

    def __call__(self, structure, dtype):
        return structure.adjacency[..., None]


class UncountedEncoding:
    pass


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ({"block": BatchNormBlock}, r"model.block \(.*BatchNormBlock\) has batch statistics \(norm.mean\)"),
        ({"block": CountingBlock}, "assigns to its variable call_count"),
        ({"block": ChannelsLastBlock}, r"z with the shape \(2, 6, 6, 4\); expected \(4, 2, 6, 6\)"),
        ({"block": NodesOnlyBlock}, r"must return two arrays, \(x, z\)"),
        ({"block": FailingBlock}, r"raised TypeError at test_custom_classes.py:\d+"),
        ({"head": StateHead}, r"model.head .* shape \(2, 6, 8\); expected \(2, 6, 1\)"),
        ({"encodings": [ChannelsLastEncoding]}, r"model.encodings\[0\] .* expected \(1, 2, 6, 6\)"),
        ({"encodings": [UncountedEncoding]}, "positive integer attribute channel_count"),
    ],
)
def test_invalid_class_is_named_with_the_cause(batch, classes, message):
    with pytest.raises(InputError, match=message):
        model = create_model(**classes)
        jax.eval_shape(lambda params: model.bind_params(params)(batch), model.abstract_params)
