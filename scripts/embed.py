"""Embed a column of text, or of audio files, with a pretrained model. Requires the extra `encoders`."""

import argparse
from typing import Literal

from shardgraph.common.errors import InputError
from shardgraph.graphs.encoder_config import LONG_TEXT_MODES, POOLING_MODES, PRECISIONS, EncoderConfig
from shardgraph.scripts.arguments import add_help_argument, parse_count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a text model or Whisper: a directory, or a name on the Hugging Face Hub"
    )
    parser.add_argument("input", metavar="INPUT", help="a table, JSON Lines, or graphs")
    parser.add_argument(
        "--column", metavar="NAME", required=True, help="a column of text, or of audio paths relative to INPUT"
    )
    parser.add_argument("--output", metavar="FILE.npy", required=True, help="one row for each cell, in input order")
    parser.add_argument(
        "--pool",
        choices=(*POOLING_MODES, "none"),
        default="mean",
        help="the pooling over tokens; none writes every token, to an .npz file (default: mean)",
    )
    parser.add_argument(
        "--layer",
        type=_parse_layer,
        default=-1,
        help="a layer index, where 0 is the embedding layer, or all (default: -1, the last)",
    )
    parser.add_argument("--normalise", "--normalize", action="store_true", help="scale each vector to unit L2 norm")
    parser.add_argument(
        "--max-tokens",
        type=parse_count,
        metavar="N",
        help="the maximum sequence length (default: the model's limit, up to 8,192)",
    )
    parser.add_argument(
        "--long-text",
        choices=LONG_TEXT_MODES,
        default="split",
        help="what to do with a text over --max-tokens (default: split it and average the segments)",
    )
    parser.add_argument(
        "--precision", choices=PRECISIONS, default="float32", help="the compute dtype (default: float32)"
    )
    add_help_argument(parser)


def run_command(options: argparse.Namespace, overrides: list[str]) -> None:
    """Writes the embeddings to `options.output`. `overrides` must be empty."""
    if overrides:
        raise InputError(f"embed does not take {overrides[0]}.")
    from shardgraph.encoders import Embedder, embed_file
    from shardgraph.parallel.compilation import enable_compilation_cache
    from shardgraph.parallel.logging import log_message

    enable_compilation_cache()
    embedder = Embedder()
    encoder_config = EncoderConfig(
        kind=embedder.find_repository(options.model, None).modality,
        model=options.model,
        pool=None if options.pool == "none" else options.pool,
        layer=options.layer,
        normalise=options.normalise,
        max_tokens=options.max_tokens,
        long_text=options.long_text,
        precision=options.precision,
    )
    cell_count = embed_file(encoder_config, options.input, options.column, options.output, embedder)
    log_message(f"Wrote {options.output} from {cell_count:,} cell(s).")


def _parse_layer(text: str) -> int | Literal["all"]:
    try:
        return "all" if text == "all" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected an integer or 'all', got {text!r}") from None
