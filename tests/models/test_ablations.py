from dataclasses import replace

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from shardgraph.common.class_spec import ClassSpec
from shardgraph.models import Block, ModelConfig, PairProduct, Signature
from shardgraph.train.execution.functional_model import FunctionalModel

CONFIG = ModelConfig(
    layers=1, node_width=8, pair_width=8, heads=2, random_walk_steps=0, shortest_path_hops=0, chains="xla", remat="none"
)
SIGNATURE = Signature(1, "pair", node_vocabulary=1, node_numbers=1, edge_vocabulary=1, edge_numbers=1)
# By sublayer, the option that turns it off, and the projections that produce its update.
ABLATIONS = {
    "nodes_to_pairs": ({"nodes_to_pairs": False}, ("row", "column")),
    "pair_product": ({"pair_update": "none"}, ("output",)),
    "pair_feed_forward": ({"pair_feed_forward": False}, ("output",)),
    "pairs_to_nodes": ({"pairs_to_nodes": False}, ("output", "pair_output")),
    "node_feed_forward": ({"node_feed_forward": False}, ("output",)),
}


@pytest.fixture(scope="module")
def batch(make_batch):
    return make_batch([nx.path_graph(5), nx.cycle_graph(4)], 6, 10)


@pytest.fixture(scope="module")
def complete_params():
    rng = np.random.default_rng(0)
    abstract_params = flatten_dict(FunctionalModel(CONFIG, SIGNATURE, "float32").abstract_params)
    return {path: rng.normal(0, 0.4, leaf.shape).astype(np.float32) for path, leaf in abstract_params.items()}


def jit_loss_and_gradients(config, batch, precision="float32"):
    model = FunctionalModel(config, SIGNATURE, precision)
    return jax.jit(
        jax.value_and_grad(lambda params: jnp.square(model.bind_params(unflatten_dict(params))(batch)).sum())
    )


@pytest.fixture(scope="module")
def run_complete_model(batch):
    return jit_loss_and_gradients(CONFIG, batch)


def create_ablation(sublayers, complete_params):
    """Returns the config, its parameters, and parameters with which the complete model computes the same."""
    config = replace(CONFIG, **{key: value for name in sublayers for key, value in ABLATIONS[name][0].items()})
    params = {path: value for path, value in complete_params.items() if path[1] not in sublayers}
    zeroed_params = {
        path: value * 0 if path[1] in sublayers and path[2] in ABLATIONS[path[1]][1] else value
        for path, value in complete_params.items()
    }
    return config, params, zeroed_params


@pytest.mark.parametrize("sublayer", ABLATIONS)
def test_disabled_sublayer_has_no_parameters_and_no_flops(batch, complete_params, run_complete_model, sublayer):
    config, params, _ = create_ablation([sublayer], complete_params)
    assert set(flatten_dict(FunctionalModel(config, SIGNATURE, "float32").abstract_params)) == set(params)
    flop_count = jit_loss_and_gradients(config, batch).lower(params).cost_analysis()["flops"]
    assert flop_count < run_complete_model.lower(complete_params).cost_analysis()["flops"]


PAIR_SUBLAYER_SETS = [
    ["pair_product"],
    ["pair_product", "pair_feed_forward"],
    ["nodes_to_pairs", "pair_feed_forward", "pairs_to_nodes"],
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "sublayers"),
    [
        *(("xla", sublayers) for sublayers in (*PAIR_SUBLAYER_SETS, ["node_feed_forward"], list(ABLATIONS))),
        *(("numba", sublayers) for sublayers in (*PAIR_SUBLAYER_SETS, list(ABLATIONS))),
        ("pallas_tpu", PAIR_SUBLAYER_SETS[1]),
        ("pallas_gpu", PAIR_SUBLAYER_SETS[1]),
    ],
)
def test_ablation_equals_complete_model_with_zero_update(
    batch, complete_params, run_complete_model, backend, sublayers
):
    config, params, zeroed_params = create_ablation(sublayers, complete_params)
    config = replace(config, chains=backend, interpret=backend.startswith("pallas"))
    precision, tolerance = ("bfloat16", 0.1) if backend == "pallas_gpu" else ("float32", 1e-3)
    loss, gradients = jit_loss_and_gradients(config, batch, precision)(params)
    expected_loss, expected_gradients = run_complete_model(zeroed_params)
    np.testing.assert_allclose(loss, expected_loss, rtol=tolerance)
    for path, gradient in gradients.items():
        expected = np.asarray(expected_gradients[path])
        np.testing.assert_allclose(gradient, expected, atol=tolerance * abs(expected).max() + 1e-6, err_msg=str(path))


class SeparateSublayersBlock(Block):
    """Replaces a sublayer with a subclass, which makes the block call each of them."""

    def __init__(self, config, *, rngs):
        super().__init__(config, rngs=rngs)
        self.pair_product = DoubledPairProduct(config, rngs=rngs)


class DoubledPairProduct(PairProduct):
    def __call__(self, z, context):
        return 2 * super().__call__(z, context)


def test_replaced_sublayer_is_called(batch, complete_params, run_complete_model):
    model = FunctionalModel(replace(CONFIG, block=ClassSpec.from_value(SeparateSublayersBlock)), SIGNATURE, "float32")
    outputs = jax.jit(lambda params: model.bind_params(params)(batch))(unflatten_dict(complete_params))
    path = ("blocks", "pair_product", "output", "kernel")
    expected_loss, _ = run_complete_model(complete_params | {path: 2 * complete_params[path]})
    np.testing.assert_allclose(np.square(outputs).sum(), expected_loss, rtol=1e-4)
