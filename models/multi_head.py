"""The heads of a model whose targets differ in task or level: one for each target group."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx

from shardgraph.graphs.containers.target_groups import pack_groups, unpack_groups
from shardgraph.models.heads import gather_pairs
from shardgraph.models.signature import Signature
from shardgraph.models.structure import GraphStructure


class MultiHead(nnx.Module):
    """Holds `heads` as the attributes `group_0`, `group_1` and so on, which are their paths in a checkpoint."""

    def __init__(self, heads: list[Any]) -> None:
        for index, head in enumerate(heads):
            setattr(self, f"group_{index}", head)


def create_heads(signature: Signature, create_head: Callable[[Signature], Any]) -> Any:
    """Returns the head that `create_head` builds for `signature`, or a `MultiHead` with one for each target group."""
    heads = [create_head(head_signature.module_signature) for head_signature in signature.heads]
    return MultiHead(heads) if signature.extra_heads else heads[0]


def map_heads(function: Callable[[Any, Signature], Any], heads: Any, signature: Signature) -> Any:
    """Returns `function(head, its signature)` by target group. `heads` is `create_heads`'s result for `signature`."""
    if not signature.extra_heads:
        return function(heads, signature)
    return tuple(function(getattr(heads, f"group_{index}"), group) for index, group in enumerate(signature.heads))


def select_listed_pairs(outputs: Any, pairs: Any, structure: GraphStructure, signature: Signature) -> Any:
    """Applies `gather_pairs` to the `outputs` of each head of `signature` for which `pairs` is not None."""
    if pairs is None:
        return outputs
    groups = zip(unpack_groups(outputs), unpack_groups(pairs), signature.heads, strict=True)
    return pack_groups(
        values if indices is None else gather_pairs(values, jnp.asarray(indices), structure, head.symmetric)
        for values, indices, head in groups
    )
