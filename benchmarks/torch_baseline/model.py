"""Shardgraph's model in PyTorch: channels last, merged projections, fused attention, and padded batches.

It loads Shardgraph's parameters and must reproduce its outputs, for undirected graphs with categorical features.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

Params = Mapping[str, np.ndarray]


class Batch(NamedTuple):
    node_categories: Tensor
    node_mask: Tensor
    edge_indices: Tensor
    """The index of each edge in the flattened [graphs, nodes, nodes] pairs."""
    edge_mask: Tensor
    edge_categories: Tensor
    adjacency: Tensor
    encoded: Tensor


def make_linear(*kernels: np.ndarray) -> nn.Linear:
    """Concatenates the `kernels` that project one input into a single layer."""
    weight = torch.from_numpy(np.concatenate(kernels, axis=1).T.copy())
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight = nn.Parameter(weight)
    return layer


def rms_norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=1e-5)


class SwiGLU(nn.Module):
    def __init__(self, gate: np.ndarray, value: np.ndarray, output: np.ndarray) -> None:
        super().__init__()
        self.inputs, self.output = make_linear(gate, value), make_linear(output)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.inputs(rms_norm(x)).chunk(2, -1)
        return self.output(functional.silu(gate) * value)


class Block(nn.Module):
    def __init__(self, params: Params, layer: int) -> None:
        super().__init__()

        def get_kernels(module: str, *names: str) -> list[np.ndarray]:
            return [params[f"blocks/{module}/{name}/kernel"][layer] for name in names]

        self.to_pairs = make_linear(*get_kernels("nodes_to_pairs", "row", "column"))
        self.operands = make_linear(*get_kernels("pair_product", "left", "left_gate", "right", "right_gate", "gate"))
        self.product = make_linear(*get_kernels("pair_product", "output"))
        self.pair_feed_forward = SwiGLU(*get_kernels("pair_feed_forward", "gate", "value", "output"))
        self.heads = make_linear(*get_kernels("pairs_to_nodes", "query", "key", "value", "gate"))
        self.bias = make_linear(*get_kernels("pairs_to_nodes", "bias"))
        self.to_nodes = make_linear(np.concatenate(get_kernels("pairs_to_nodes", "output", "pair_output")))
        self.node_feed_forward = SwiGLU(*get_kernels("node_feed_forward", "gate", "value", "output"))

    def forward(self, x: Tensor, z: Tensor, node_mask: Tensor, adjacency: Tensor) -> tuple[Tensor, Tensor]:
        nodes = rms_norm(x)
        row, column = self.to_pairs(nodes).chunk(2, -1)
        z = z + row[:, :, None] + column[:, None]

        left, left_gate, right, right_gate, gate = self.operands(rms_norm(z)).chunk(5, -1)
        a, b = left_gate.sigmoid() * left * node_mask[:, None, :, None], right_gate.sigmoid() * right
        # Contiguous matrices, or bmm falls back to a loop over them.
        product = a.permute(0, 3, 1, 2).contiguous() @ b.permute(0, 3, 1, 2).contiguous()
        z = z + gate.sigmoid() * self.product(rms_norm(product.permute(0, 2, 3, 1).contiguous()))
        z = z + self.pair_feed_forward(z)

        pairs = rms_norm(z)
        *heads, gate = self.heads(nodes).chunk(4, -1)
        q, k, v = (projected.unflatten(-1, (self.bias.out_features, -1)).transpose(1, 2) for projected in heads)
        bias = self.bias(pairs).permute(0, 3, 1, 2).masked_fill(~node_mask[:, None, None], -torch.inf)
        attended = functional.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)
        diagonal, edges = pairs.diagonal(dim1=1, dim2=2).mT, (adjacency[..., None] * pairs).sum(2)
        x = x + self.to_nodes(torch.cat([gate.sigmoid() * attended, diagonal, edges], -1))
        return x + self.node_feed_forward(x), z


class Baseline(nn.Module):
    def __init__(self, params: Params, level: str, typical_nodes: float) -> None:
        super().__init__()
        self.level, self.typical_nodes = level, typical_nodes
        self.nodes, self.edges, self.offset = (
            nn.Parameter(torch.from_numpy(params[name].copy()))
            for name in ("embedding/nodes/table", "embedding/edges/table", "head/offset")
        )
        self.pairs, self.degree, self.hidden, self.output = (
            make_linear(params[f"{name}/kernel"])
            for name in ("embedding/pairs", "embedding/degree", "head/hidden", "head/output")
        )
        layer_count = len(params["blocks/pair_product/left/kernel"])
        self.blocks = nn.ModuleList(Block(params, layer) for layer in range(layer_count))

    def forward(self, batch: Batch) -> Tensor:
        x, z = self.embed_inputs(batch)
        for block in self.blocks:
            x, z = block(x, z, batch.node_mask, batch.adjacency)
        return self.apply_head(x, batch.node_mask)

    def embed_inputs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        z = self.pairs(batch.encoded)
        edges = embed_categories(self.edges, batch.edge_categories) * batch.edge_mask[:, None]
        z = z.flatten(0, 2).index_add(0, batch.edge_indices, edges.to(z.dtype)).view_as(z)
        degree = batch.adjacency.sum(-1, keepdim=True, dtype=torch.float32)
        x = embed_categories(self.nodes, batch.node_categories) + self.degree(degree.log1p())
        return x.to(z.dtype), z

    def apply_head(self, x: Tensor, node_mask: Tensor) -> Tensor:
        x = functional.silu(self.hidden(rms_norm(x))) * node_mask[..., None]
        if self.level == "graph":
            x = torch.cat([x.sum(1) / self.typical_nodes, x.sum(1) / node_mask.sum(1, keepdim=True)], -1)
        return self.output(x) + self.offset


def embed_categories(table: Tensor, categories: Tensor) -> Tensor:
    return (table[0] + functional.embedding(1 + categories, table).sum(-2)) / (1 + categories.shape[-1]) ** 0.5


def encode_structure(adjacency: Tensor, walk_steps: int, hops: int) -> Tensor:
    identity = torch.eye(adjacency.shape[-1], device=adjacency.device).expand_as(adjacency)
    channels, reached, step = [identity], identity, adjacency / adjacency.sum(-1, keepdim=True).clamp(min=1)
    for _ in range(walk_steps):
        channels.append(channels[-1] @ step)
    for _ in range(hops):
        next_reached = (reached + reached @ adjacency).clamp(max=1)
        channels.append(next_reached - reached)
        reached = next_reached
    return torch.stack(channels, -1)
