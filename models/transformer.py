"""The complete model."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike
from jaxtyping import Float, Int, Key, PRNGKeyArray

from shardgraph.common.errors import InputError
from shardgraph.graphs.batching import Batch
from shardgraph.graphs.batching.padding import AnyArray
from shardgraph.kernels.numerics import get_accumulator_dtype, rms_norm, upcast_to_float32
from shardgraph.kernels.pairwise.api import select_pair_layer
from shardgraph.models.block import READOUT_NAME, Block, has_attention_weights
from shardgraph.models.config import ModelConfig
from shardgraph.models.context import BlockContext, DropoutSampler
from shardgraph.models.custom_modules import call_module, check_output, create_layer_stack, create_module, format_label
from shardgraph.models.embedding import Embedding
from shardgraph.models.encodings import encode_structure
from shardgraph.models.heads import HEADS, sum_nodes, symmetrize_logits
from shardgraph.models.layers import NODES, PAIRS, initialize_params
from shardgraph.models.multi_head import create_heads, map_heads, select_listed_pairs
from shardgraph.models.pair_backend import make_pair_spec, should_unroll_layers
from shardgraph.models.potential import (
    EnergyHead,
    check_potential_options,
    has_only_forces,
    has_pair_remat,
    insert_forces,
    select_differentiable_backends,
    select_energy,
)
from shardgraph.models.potential_block import Geometry, PotentialBlock, encode_geometry, remove_distance_encoding
from shardgraph.models.row_chunking import MapRows, RowFunction, choose_chunk_rows, map_row_chunks
from shardgraph.models.signature import Signature
from shardgraph.models.structure import GraphStructure
from shardgraph.parallel import Rows

# Separates the keys of a module's RNG streams from those of `DropoutSampler`, which folds in a call index.
_STREAM_KEY_INDEX = 2**31 - 1


class _Dropout(NamedTuple):
    """The randomness of one training step."""

    node_keys: Key[Array, "graphs rows"]
    keep_probability: Float[Array, ""] | float


class States(NamedTuple):
    """Entry 0 of `nodes` and `pairs` is the embedded input, and entry n is the output of layer n."""

    nodes: Float[AnyArray, "layers_plus_1 *graphs rows node_width"]
    pairs: Float[AnyArray, "layers_plus_1 *graphs rows nodes pair_width"]
    attention: Float[AnyArray, "layers *graphs heads rows nodes"]
    """It has no heads if the block has no attention, or is the user's and defines no `compute_attention_weights`."""


class GraphTransformer(nnx.Module):
    """A graph transformer with a state for every pair of nodes. It has float32 parameters, and computes in `dtype`."""

    def __init__(
        self, config: ModelConfig, signature: Signature, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32
    ) -> None:
        """Creates the model with random parameters.

        Args:
            config: The architecture.
            signature: The sizes of the inputs and outputs, usually `Signature.of(dataset)`.
            rngs: Its `params` stream initializes the parameters.
            dtype: The dtype of the activations.
        """
        config = config.adapt_to_data(signature.dimensions, signature.ordered)
        self.config = config = select_differentiable_backends(config, signature)
        check_potential_options(config, signature)
        self.signature = signature
        self.dtype = jnp.dtype(dtype)
        # Part of the key by which `jax.jit` caches a trace, so that a redefined class is traced again.
        self.encoding_types = tuple(spec.import_class(object) for spec in config.encodings)
        key = rngs.params()
        # One stack of parameters, so that a block is traced once at any depth.
        if config.block:
            layer_keys = jax.random.split(rngs.params(), config.layers)
            blocks = create_layer_stack(format_label("block", config.block), config.block, layer_keys, config)
        else:
            block = PotentialBlock(config) if config.is_potential else Block(config)
            blocks = jax.tree.map(lambda x: jnp.broadcast_to(x, (config.layers, *x.shape)), block)

        def create_head(signature: Signature) -> Any:
            if has_only_forces(signature):
                return None
            if config.head:
                return create_module(format_label("head", config.head), config.head, rngs.params(), config, signature)
            if signature.energy_output is not None:
                return EnergyHead(config, signature)
            return HEADS[signature.level](config, signature)

        head = create_heads(signature, create_head)
        embedding = Embedding(remove_distance_encoding(config), signature)
        self.embedding, self.blocks, self.head = initialize_params((embedding, blocks, head), key)

    def __call__(
        self,
        batch: Batch,
        *,
        pairs: Int[AnyArray, "graphs pairs 2"] | tuple | None = None,
        dropout_key: PRNGKeyArray | None = None,
        rows: Rows | None = None,
        encoded: Float[Array, "channels graphs rows nodes"] | None = None,
        keep_probability: Float[Array, ""] | None = None,
    ) -> Any:
        """Returns the outputs for each graph, node or pair, as `[graphs, ..., outputs]` in at least float32.

        If the targets differ in task or level, the result and `pairs` are tuples, by `signature.heads`.

        Args:
            batch: Padded graphs, from `pad_graphs`.
            pairs: At the pair level, the node indices of the pairs to return. By default the result has every pair,
                with the shape `[graphs, rows, nodes, outputs]`.
            dropout_key: Enables dropout, and seeds it.
            rows: The row sharding, inside `shard_map`. By default one device holds all the rows.
            encoded: The result of `encode_structure` for `batch`, if the caller caches it between steps. A model with
                forces ignores it, because it differentiates the encodings.
            keep_probability: Replaces `1 - config.dropout`. As a traced scalar, it lets one executable serve any rate.
        """
        return self.compute_outputs_and_embeddings(
            batch, pairs=pairs, dropout_key=dropout_key, rows=rows, encoded=encoded, keep_probability=keep_probability
        )["outputs"]

    def compute_outputs_and_embeddings(
        self,
        batch: Batch,
        levels: Collection[str] = (),
        *,
        pairs: AnyArray | tuple | None = None,
        dropout_key: PRNGKeyArray | None = None,
        rows: Rows | None = None,
        encoded: Array | None = None,
        keep_probability: Array | None = None,
    ) -> dict[str, Any]:
        """Returns the result of `__call__` as "outputs", and the normalized final states under each of `levels`.

        Args:
            batch: Padded graphs, from `pad_graphs`.
            levels: Any of "node", "pair" and "graph". A graph's embedding is the mean of its nodes' embeddings.
            pairs: As in `__call__`.
            dropout_key: As in `__call__`.
            rows: As in `__call__`.
            encoded: As in `__call__`.
            keep_probability: As in `__call__`.
        """
        apply_heads = partial(self._apply_heads, levels, pairs, dropout_key, rows, keep_probability)
        if not self.signature.has_forces:
            return apply_heads(batch, encoded)

        def compute_energy_sum(positions: Array) -> tuple[Array, dict[str, Any]]:
            results = apply_heads(batch._replace(node_positions=positions), None)
            # The energy is replicated over the pair axis, and a gradient is that of the sum over the devices.
            return select_energy(results["outputs"], self.signature).sum() / (rows.devices if rows else 1), results

        gradients, results = jax.grad(compute_energy_sum, has_aux=True)(jnp.asarray(batch.node_positions))
        return results | {"outputs": insert_forces(results["outputs"], -gradients, self.signature)}

    def compute_energy(self, batch: Batch, *, rows: Rows | None = None) -> Float[Array, " graphs"]:
        """Returns the standardized energy of each graph, without the forces. The run must have `train.energy`.

        Args:
            batch: Padded graphs, from `pad_graphs`.
            rows: As in `__call__`.
        """
        return select_energy(self._apply_heads((), None, None, rows, None, batch, None)["outputs"], self.signature)

    def _apply_heads(
        self,
        levels: Collection[str],
        pairs: AnyArray | tuple | None,
        dropout_key: PRNGKeyArray | None,
        rows: Rows | None,
        keep_probability: Array | None,
        batch: Batch,
        encoded: Array | None,
    ) -> dict[str, Any]:
        """Returns the result of `compute_outputs_and_embeddings`, with placeholders for any forces."""
        has_dropout = dropout_key is not None and (keep_probability is not None or self.config.dropout > 0)
        structure = self._make_structure(batch, rows, has_dropout)
        dropout = None
        if dropout_key is not None and (has_dropout or self.config.has_custom_classes):
            node_keys = _make_node_keys(dropout_key, jnp.asarray(batch.ids), structure.row_ids)
            dropout = _Dropout(node_keys, 1.0 - self.config.dropout if keep_probability is None else keep_probability)
        if dropout_key is not None and self.config.input_dropout:
            batch = self._drop_inputs(batch, structure, dropout_key)
        (x, z), _ = self._apply_blocks(batch, structure, encoded, dropout, lambda *_: None)
        with jax.named_scope("head"):
            context = self._make_context(structure, self.config.layers, dropout)
            outputs = map_heads(partial(self._apply_head, x, z, context), self.head, self.signature)
        outputs = select_listed_pairs(outputs, pairs, structure, self.signature)
        embed: dict[str, Callable[[], Array]] = {
            "node": lambda: rms_norm(upcast_to_float32(x), NODES),
            "graph": lambda: sum_nodes(embed["node"](), structure) / jnp.maximum(structure.n_node, 1)[:, None],
            "pair": lambda: jnp.moveaxis(rms_norm(upcast_to_float32(z), PAIRS), 0, -1),
        }
        return {"outputs": outputs, **{level: embed[level]() for level in levels}}

    def states(self, batch: Batch, *, rows: Rows | None = None) -> States:
        """Returns every layer's hidden states and attention weights. Those of the padding are arbitrary.

        Args:
            batch: Padded graphs, from `pad_graphs`.
            rows: The row sharding, inside `shard_map`. By default one device holds all the rows.
        """
        structure = self._make_structure(batch, rows)

        def collect_states(block: Any, before: tuple[Array, Array], after: tuple[Array, Array]) -> tuple[Array, ...]:
            if has_attention_weights(block):
                return *before, block.compute_attention_weights(before[0], after[1], structure)
            return *before, jnp.zeros((structure.graph_count, 0, structure.row_count, structure.node_count))

        last_states, (*inputs, attention) = self._apply_blocks(batch, structure, None, None, collect_states)
        nodes, pairs = (jnp.concatenate([stack, last[None]]) for stack, last in zip(inputs, last_states, strict=True))
        return States(nodes, jnp.moveaxis(pairs, 1, -1), attention)

    def _drop_inputs(self, batch: Batch, structure: GraphStructure, key: PRNGKeyArray) -> Batch:
        """Returns `batch` with `config.input_dropout` applied to its numerical node features."""
        node_keys = _make_node_keys(
            jax.random.fold_in(key, _STREAM_KEY_INDEX), jnp.asarray(batch.ids), structure.row_ids
        )
        structural_count = self.signature.structural_numbers
        sampler = DropoutSampler(node_keys, 1 - self.config.input_dropout)
        scales = sampler.sample_scales(self.signature.node_numbers - structural_count, None)
        assert scales is not None
        scales = jnp.pad(scales, ((0, 0), (0, 0), (0, structural_count)), constant_values=1)
        return batch._replace(node_numbers=batch.node_numbers * scales)

    def _make_structure(self, batch: Batch, rows: Rows | None, has_dropout: bool = False) -> GraphStructure:
        config = self.config
        rows = rows or Rows()
        graph_count, row_count, _ = batch.node_categories.shape
        pair_shape = graph_count, row_count, row_count * rows.devices
        spec = make_pair_spec(config, self.dtype, pair_shape, has_dropout=has_dropout)
        pair_layer = select_pair_layer(config.chains, spec, config.interpret)
        with jax.named_scope("graph_structure"):
            return GraphStructure(batch, rows, self.signature.directed, config.window, pair_layer, config.attend_to)

    def _get_row_mapper(self, structure: GraphStructure) -> MapRows:
        """Returns how XLA applies a function of the pairs: in chunks, recomputed, or as it is."""
        chunk_rows = choose_chunk_rows(self.config, structure.rows.platform, *structure.identity.shape)

        def map_rows(function: RowFunction, shared: Any, per_row: Any) -> Any:
            if chunk_rows < structure.row_count:
                return map_row_chunks(function, chunk_rows, shared, per_row)
            if self.config.remat == "pairs":
                function = jax.checkpoint(function, prevent_cse=False)
            return function(shared, per_row)

        return map_rows

    def _make_context(
        self, structure: GraphStructure, layer_index: Array | int, dropout: _Dropout | None
    ) -> BlockContext:
        sampler = None
        if dropout is not None:
            fold_each = jax.vmap(jax.vmap(lambda key: jax.random.fold_in(key, layer_index)))
            sampler = DropoutSampler(fold_each(dropout.node_keys), dropout.keep_probability)
        return BlockContext(structure, self._get_row_mapper(structure), self.dtype, layer_index, sampler)

    def _apply_head(self, x: Array, z: Array, context: BlockContext, head: Any, signature: Signature) -> Array:
        if has_only_forces(signature):
            return jnp.zeros((*x.shape[:2], signature.outputs), get_accumulator_dtype(x.dtype))
        if signature.lists_partners:
            outputs = self._apply_head(x, z, context, head, signature.module_signature)
            return symmetrize_logits(outputs, context.structure)
        if not self.config.head:
            return head(x, z, context)
        label = format_label("head", self.config.head)
        level = signature.level
        # A graph's output is replicated over the pair axis, so every device must sample the same values.
        key = _make_stream_key(context, is_replicated=level == "graph")
        outputs = call_module(label, head, key, *_mask_states(x, z, context), context)
        axis_count = {"graph": 1, "node": 2, "pair": 3}[level]
        axis_names = ", ".join([*("graphs", "rows", "nodes")[:axis_count], "outputs"])
        check_output(label, "its outputs", outputs, (*z.shape[1 : 1 + axis_count], signature.outputs), axis_names)
        mask = (context.n_node > 0, context.row_mask, context.pair_mask)[axis_count - 1]
        return jnp.where(mask[..., None], upcast_to_float32(outputs), 0)

    def _apply_block(
        self, block: Any, x: Array, z: Array, context: BlockContext, geometry: Geometry | None
    ) -> tuple[Array, Array]:
        if geometry is not None:
            return block(x, z, context, geometry)
        if not self.config.block:
            return block(x, z, context)
        label = format_label("block", self.config.block)
        outputs = call_module(label, block, _make_stream_key(context), x, z, context)
        if not isinstance(outputs, tuple | list) or len(outputs) != 2:
            actual = f"{len(outputs)} values" if isinstance(outputs, tuple | list) else "one value"
            raise InputError(f"{label} must return two arrays, (x, z); got {actual}.")
        check_output(label, "x", outputs[0], x.shape, "graphs, rows, node_width")
        check_output(label, "z", outputs[1], z.shape, "pair_width, graphs, rows, nodes")
        return _mask_states(outputs[0].astype(x.dtype), outputs[1].astype(z.dtype), context)

    def _apply_blocks(
        self,
        batch: Batch,
        structure: GraphStructure,
        encoded: Array | None,
        dropout: _Dropout | None,
        observe: Callable[..., Any],
    ) -> tuple[tuple[Array, Array], Any]:
        """Returns the last states, and the stacked results of `observe(block, inputs, outputs)` at each layer."""
        config = self.config
        platform = structure.rows.platform
        is_fused = structure.pair_layer.is_fused
        # Unlike a pytree, the split state holds a variable once even if several layers of the block share it.
        graph_definition, stacked_state = nnx.split(self.blocks)
        with jax.named_scope("geometry"):
            geometry = encode_geometry(config, structure, self.dtype) if config.is_potential else None

        def apply_block(states: tuple[Array, Array], layer: tuple[Any, Array]) -> tuple[tuple[Array, Array], Any]:
            x, z = states
            state, layer_index = layer
            block: Any = nnx.merge(graph_definition, state)
            if platform == "gpu" and not is_fused:
                # At some sizes XLA would transpose the pairs in the forward pass, and copy each layer's back.
                z = with_layout_constraint(z, Layout(tuple(range(z.ndim))))
            with jax.named_scope("block"):
                outputs = self._apply_block(block, x, z, self._make_context(structure, layer_index, dropout), geometry)
            return outputs, observe(block, states, outputs)

        body = apply_block
        if config.remat in ("auto", "blocks") or (
            config.remat == "pairs" and not has_pair_remat(config, self.signature.has_forces)
        ):
            # With the readout saved, recomputing a block stops at the product.
            policy = jax.checkpoint_policies.save_only_these_names(READOUT_NAME)
            body = jax.checkpoint(apply_block, prevent_cse=False, policy=policy)
            if self.signature.has_forces:  # The first derivative consumes one checkpoint, and the second needs its own.
                body = jax.checkpoint(body, prevent_cse=False)
        if encoded is None or config.is_potential:
            with jax.named_scope("encodings"):
                encoded = encode_structure(remove_distance_encoding(config), structure, self.dtype)
        with jax.named_scope("embedding"):
            states = self.embedding(batch, structure, encoded)
        if config.block or config.is_potential:
            states = _mask_states(*states, self._make_context(structure, 0, None))
        unroll = (is_fused or (config.is_potential and config.remat == "none")) and should_unroll_layers(config)
        return lax.scan(body, states, (stacked_state, jnp.arange(config.layers)), unroll=unroll)


def _mask_states(x: Array, z: Array, context: BlockContext) -> tuple[Array, Array]:
    """Zeroes the padding, so that what one module leaves there does not reach the next."""
    return jnp.where(context.row_mask[..., None], x, 0), context.mask_pairs(z)


def _make_stream_key(context: BlockContext, is_replicated: bool = False) -> PRNGKeyArray | None:
    """Returns the key of a module's RNG streams in training. It differs by step, layer, microbatch and device."""
    if context.dropout_sampler is None:
        return None
    key = context.dropout_sampler.node_keys[0, :1]
    if is_replicated:
        key = jax.random.wrap_key_data(context.gather(jax.random.key_data(key), axis=0), impl=jax.random.key_impl(key))
    return jax.random.fold_in(key[0], _STREAM_KEY_INDEX)


def _make_node_keys(key: PRNGKeyArray, graph_ids: Array, node_ids: Array) -> Key[Array, "graphs rows"]:
    """Returns a key for each node that depends on neither the mesh, the padding nor the other graphs."""
    fold_each = jax.vmap(jax.random.fold_in, (None, 0))
    return jax.vmap(fold_each, (0, None))(fold_each(key, graph_ids), node_ids)
