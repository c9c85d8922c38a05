"""Runs a Hugging Face PyTorch encoder as a pure JAX function, through torchax. Only this module imports PyTorch."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchax
import transformers
from jax import Array
from jaxtyping import Bool, Float, Shaped

from shardgraph.common.console import CONSOLE
from shardgraph.common.errors import InputError, format_names
from shardgraph.encoders.repository import Repository
from shardgraph.kernels.numerics import get_matmul_precision

type Params = dict[str, Any]


class TorchModel:
    """The model of `repository`, loaded in `precision`, with its tokenizer or feature extractor."""

    params: Params
    """The parameters by their PyTorch names, in host memory."""

    def __init__(self, repository: Repository, precision: str) -> None:
        self._is_speech = repository.modality == "audio"
        with _suppress_transformers_output():
            self._model = _load_model(repository, getattr(torch, precision))
            self.preprocessor = repository.load_pretrained(
                transformers.AutoFeatureExtractor if self._is_speech else transformers.AutoTokenizer
            )
        self.config = self._model.config.get_text_config()
        self.params = {name: _view_as_numpy(tensor) for name, tensor in self._model.named_parameters()}
        self._buffers = {name: _view_as_numpy(tensor) for name, tensor in self._model.named_buffers()}
        self._dtype = jnp.dtype(precision)

    def compute_hidden_states(
        self, params: Params, inputs: Shaped[Array, "segments ..."], mask: Bool[Array, "segments tokens"]
    ) -> list[Float[Array, "segments tokens width"]]:
        """Returns the output of the embedding layer and of each transformer layer, for right-padded `inputs`."""
        if self._is_speech:
            # Whisper takes no mask: it was trained on silence in the padding.
            arguments = {"input_features": inputs.astype(self._dtype)}
        else:
            arguments = {"input_ids": inputs, "attention_mask": mask.astype(jnp.int32)}
        environment = torchax.default_env()
        state, arguments = environment.j2t_iso(jax.tree.map(jnp.asarray, (params | self._buffers, arguments)))
        precision = jax.default_matmul_precision(get_matmul_precision(self._dtype).name.lower())
        with environment, precision, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Explicitly requested dtype .*int64")  # PyTorch's indices fit 32 bits.
            result = torch.func.functional_call(self._model, state, (), arguments | {"output_hidden_states": True})
        return environment.t2j_iso(list(result.hidden_states))


def _load_model(repository: Repository, dtype: torch.dtype) -> Any:
    """Returns the encoder module of `repository` in evaluation mode."""
    model, loading_info = repository.load_pretrained(
        transformers.AutoModel,
        dtype=dtype,
        attn_implementation="eager",  # The default attention gives NaN on a causal model's padded rows.
        use_safetensors=True,
        output_loading_info=True,
    )
    if repository.modality == "text" and (model.main_input_name != "input_ids" or model.config.model_type == "clip"):
        raise InputError(f"{repository.name} is a {model.config.model_type} model. Use a text model or Whisper.")
    unused_prefixes = ("pooler.", "decoder.") if model.config.is_encoder_decoder else ("pooler.",)
    missing_names = sorted(name for name in loading_info["missing_keys"] if not name.startswith(unused_prefixes))
    if missing_names:
        raise InputError(f"{repository.name} lacks the parameters {format_names(missing_names, 3)}.")
    model = model.get_encoder() if model.config.is_encoder_decoder else getattr(model, "language_model", model)
    model.config.use_cache = False
    return model.eval()


def _view_as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Returns an array that shares the memory of `tensor`."""
    tensor = tensor.detach()
    return tensor.view(torch.int16).numpy().view(jnp.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


@contextmanager
def _suppress_transformers_output() -> Iterator[None]:
    """Hides the report on the parameters of unused heads, and progress bars unless the console is a terminal."""
    logging = transformers.utils.logging
    previous_verbosity = logging.get_verbosity()
    should_hide_bars = logging.is_progress_bar_enabled() and not CONSOLE.is_terminal
    logging.set_verbosity_error()
    if should_hide_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(previous_verbosity)
        if should_hide_bars:
            logging.enable_progress_bar()
