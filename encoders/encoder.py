"""A pretrained encoder as a pure function of its parameters, and data-parallel inference with it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jaxtyping import ArrayLike, Float, Shaped

from shardgraph.common.console import open_progress_bar
from shardgraph.common.errors import InputError
from shardgraph.common.validation import require_choice
from shardgraph.encoders.repository import Repository
from shardgraph.encoders.segments import OnError, Segment, SegmentBatch, Segmenter
from shardgraph.graphs.containers.lookahead import iterate_with_lookahead
from shardgraph.graphs.encoder_config import LONG_TEXT_MODES, POOLING_MODES, PRECISIONS
from shardgraph.kernels import segment_pool
from shardgraph.kernels.numerics import as_mask, upcast_to_float32
from shardgraph.parallel import MeshConfig, distributed, sharding, start_devices
from shardgraph.parallel.compilation import MAX_IN_FLIGHT_CALLS, ExecutableCache
from shardgraph.parallel.config import DATA_AXIS, PAIR_AXIS

type Layer = int | Literal["all"]


def load_encoder(
    model: str | Path,
    *,
    precision: str = "float32",
    max_tokens: int | None = None,
    long_text: str = "split",
    mesh: Mesh | None = None,
) -> "Encoder":
    """Loads a Hugging Face text model or Whisper's encoder.

    Args:
        model: A directory, or `name` or `name@revision` on the Hugging Face Hub. Its parameters must be stored as
            safetensors. Code in the repository is never executed.
        precision: "float32" or "bfloat16".
        max_tokens: The maximum sequence length. The default is the model's limit, up to 8,192.
        long_text: What to do with a longer text: "split" it into segments, "cut" (truncate) it, or raise an "error".
        mesh: Inputs are sharded over its `data` axis. By default every device is on that axis.

    Raises:
        InputError: The model cannot be loaded, or an option is invalid.
    """
    return Encoder(Repository.find(model), precision, max_tokens, long_text, mesh)


class Encoder:
    """A pretrained encoder. Create it with `load_encoder`, which describes the arguments.

    Attributes:
        modality: "text" or "audio".
        width: The number of channels of an embedding.
        layer_count: The number of transformer layers.
    """

    def __init__(
        self, repository: Repository, precision: str, max_tokens: int | None, long_text: str, mesh: Mesh | None = None
    ) -> None:
        require_choice("precision", precision, PRECISIONS)
        require_choice("long_text", long_text, LONG_TEXT_MODES)
        mesh = mesh or Mesh(np.array(start_devices(MeshConfig()))[:, None], (DATA_AXIS, PAIR_AXIS))
        from shardgraph.encoders.speech import SpeechSegmenter
        from shardgraph.encoders.text import TextSegmenter
        from shardgraph.encoders.torch_model import TorchModel

        self._model = model = TorchModel(repository, precision)
        self._context = sharding.ShardingContext(mesh)
        self.modality = repository.modality
        self.width: int = model.config.hidden_size
        self.layer_count: int = model.config.num_hidden_layers
        is_cpu = self._context.rows.platform == "cpu"
        self._segmenter: Segmenter
        if self.modality == "audio":
            self._segmenter = SpeechSegmenter(model.preprocessor, model.config, is_cpu)
        else:
            self._segmenter = TextSegmenter(model.preprocessor, model.config, max_tokens, long_text, is_cpu)
        self._get_executables = cache(self._create_executables)

    @cached_property
    def weights(self) -> dict[str, Array]:
        """The parameters by their PyTorch names, replicated on every device."""
        return self._context.put_global_arrays(sharding.REPLICATED, self._model.params)

    def batch(self, items: Sequence[Any]) -> SegmentBatch:
        """Returns the padded `inputs` and the `mask` for `apply`, with one row per item.

        Args:
            items: Texts or recordings, as for `embed`.

        Raises:
            InputError: An item is invalid, or is longer than one segment.
        """
        segments = list(self._segmenter.split_items(_convert_to_list(items), _raise_item_error))
        for segment in segments:
            if segment.segment_index:
                raise InputError(f"Input {segment.item_index} is too long for one row. Shorten it, or use `embed`.")
        return self._segmenter.make_batch(segments)

    def apply(
        self,
        weights: dict[str, Any],
        inputs: Shaped[ArrayLike, "rows ..."],
        mask: Shaped[ArrayLike, "rows tokens"],
        *,
        pool: str | None = "mean",
        layer: Layer = -1,
        normalise: bool = False,
    ) -> Float[Array, "rows *axes width"]:
        """Encodes a padded batch. It is a pure function that can be jitted, sharded and differentiated.

        Args:
            weights: The parameters, in the structure of `Encoder.weights`.
            inputs: Token ids or spectrograms, for example from `batch`.
            mask: True for a valid token. The padding may be on either side.
            pool: "mean", "first", "last", or None for the state of every token.
            layer: 0 is the embedding layer, -1 is the last layer, and "all" selects every layer.
            normalise: Whether to scale each vector to unit L2 norm.

        Returns:
            A float32 array of shape [rows, layer_count + 1 if `layer` is "all", tokens if `pool` is None, width].
        """
        self._check_options(pool, layer)
        inputs = jnp.asarray(inputs)
        mask = as_mask(mask, "mask")
        # Moves the padding to the right: left padding would shift the position ids of a model that counts from 0.
        order = jnp.argsort(~mask, axis=1, stable=True)
        if self.modality == "text":
            inputs = jnp.take_along_axis(inputs, order, axis=1)
        is_valid = jnp.take_along_axis(mask, order, axis=1)
        with jax.named_scope("encoder"):
            hidden_states = self._model.compute_hidden_states(weights, inputs, is_valid)

        def pool_tokens(states: Array) -> Array:
            states = upcast_to_float32(states)
            if pool:
                return segment_pool(states, mode=pool, mask=is_valid)
            states = jnp.take_along_axis(states, jnp.argsort(order, axis=1)[..., None], axis=1)
            return jnp.where(mask[..., None], states, 0)

        if layer == "all":
            embeddings = jnp.stack([pool_tokens(states) for states in hidden_states], axis=1)
        else:
            embeddings = pool_tokens(hidden_states[layer])
        return _normalize_vectors(embeddings) if normalise else embeddings

    def embed(
        self,
        items: Sequence[Any],
        *,
        pool: str | None = "mean",
        layer: Layer = -1,
        normalise: bool = False,
        on_error: OnError | None = None,
    ) -> Any:
        """Encodes any number of items of any length on the devices of the mesh.

        Args:
            items: Texts, or recordings. A recording is a path or a tuple of samples and their sample rate.
            pool: "mean", "first", "last" or None. An item of several segments gets the mean of their vectors,
                weighted by their token counts.
            layer: 0 is the embedding layer and -1 is the last layer. "all" adds an axis of layers after that of items.
            normalise: Whether to scale each vector to unit L2 norm.
            on_error: Called with the index and the reason for each invalid item, whose embedding is then NaN.
                By default an invalid item raises `InputError`.

        Returns:
            A float32 array with one row per item, or if `pool` is None a list of arrays of shape [tokens, width].
        """
        self._check_options(pool, layer)
        items = _convert_to_list(items)
        shape = self.get_embedding_shape(layer)
        pooled = np.zeros((len(items), *shape), np.float32)
        token_counts = np.zeros(len(items))
        segment_states: dict[int, dict[int, np.ndarray]] = defaultdict(dict)

        def handle_error(item_index: int, reason: str) -> None:
            (on_error or _raise_item_error)(item_index, reason)
            pooled[item_index] = np.nan

        segments = self._segmenter.split_items(items, handle_error)
        for segment, states in self._encode_segments(segments, pool, layer, len(items)):
            index = segment.item_index
            if not pool:
                segment_states[index][segment.segment_index] = states[..., : segment.token_count, :].copy()
            elif segment.token_count:
                token_counts[index] += segment.token_count
                pooled[index] += (states - pooled[index]) * (segment.token_count / token_counts[index])
        if pool:
            return _normalize_vectors(pooled) if normalise else pooled

        no_tokens = np.zeros((*shape[:-1], 0, self.width), np.float32)
        unpooled = []
        for index in range(len(items)):
            ordered_states = [states for _, states in sorted(segment_states[index].items())]
            states = np.concatenate([no_tokens, *ordered_states], axis=-2)
            unpooled.append(_normalize_vectors(states) if normalise else states)
        return unpooled

    def get_embedding_shape(self, layer: Layer = -1) -> tuple[int, ...]:
        """Returns the shape of one item's pooled embedding.

        Args:
            layer: As for `embed`.
        """
        return (self.layer_count + 1, self.width) if layer == "all" else (self.width,)

    def _encode_segments(
        self, segments: Iterator[Segment], pool: str | None, layer: Layer, item_count: int
    ) -> Iterator[tuple[Segment, np.ndarray]]:
        """Yields each segment with its states, and keeps a bounded number of batches in flight."""
        executables = self._get_executables(pool, layer)

        def launch_batches() -> Iterator[tuple[Sequence[Segment], Array]]:
            for batch_segments, batch in self._segmenter.iterate_batches(segments, self._context.mesh.shape[DATA_AXIS]):
                arguments = self.weights, *self._context.put_global_arrays(sharding.GRAPH_SPEC, batch)
                executables.start_compilation(batch.mask.shape, *arguments)
                yield batch_segments, executables[batch.mask.shape](*arguments)

        encoded_count = 0
        with open_progress_bar(
            self.modality, 0, item_count, enabled=distributed.is_primary_process()
        ) as update_progress:
            for batch_segments, states in iterate_with_lookahead(launch_batches(), MAX_IN_FLIGHT_CALLS):
                yield from zip(batch_segments, np.asarray(states), strict=False)
                encoded_count += sum(segment.segment_index == 0 for segment in batch_segments)
                update_progress(encoded_count, "encoded")

    def _create_executables(self, pool: str | None, layer: Layer) -> ExecutableCache:
        def encode_shard(_rows: Any, params: dict[str, Array], inputs: Array, mask: Array) -> Array:
            return self.apply(params, inputs, mask, pool=pool, layer=layer)

        input_specs = sharding.REPLICATED, sharding.GRAPH_SPEC, sharding.GRAPH_SPEC
        function = self._context.jit_shard_map(encode_shard, input_specs, sharding.GRAPH_SPEC, replicate_outputs=True)
        return ExecutableCache(function, self._context)

    def _check_options(self, pool: str | None, layer: Layer) -> None:
        require_choice("pool", pool, (*POOLING_MODES, None))
        if layer != "all" and layer not in range(-self.layer_count - 1, self.layer_count + 1):
            raise InputError(
                f"layer is {layer!r}, but this model has the layers 0 (its embedding) to {self.layer_count}."
            )


def _convert_to_list(items: Sequence[Any]) -> list[Any]:
    if isinstance(items, str | Path):
        raise InputError(
            f"items is a {type(items).__name__}. Pass a list of texts or recordings, even if there is only one."
        )
    return list(items)


def _raise_item_error(item_index: int, reason: str) -> None:
    raise InputError(f"Input {item_index} {reason}.")


def _normalize_vectors(x: Any) -> Any:
    """Scales the last axis of a NumPy or JAX array `x` to unit L2 norm. Zero vectors stay zero."""
    return x * (x * x).sum(-1, keepdims=True).clip(min=1e-24) ** -0.5
