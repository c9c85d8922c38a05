"""Trains a full-batch GCN in PyTorch on the arrays that accuracy.py exports, and prints its scores as JSON."""

import json
import sys
from itertools import pairwise

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, dropout

VALIDATION_INTERVAL = 5


class SymmetricProduct(torch.autograd.Function):
    """Multiplies by a symmetric CSR matrix. PyTorch would transpose it in every backward pass."""

    @staticmethod
    def forward(context, matrix, values):
        context.matrix = matrix
        return matrix @ values

    @staticmethod
    def backward(context, cotangent):
        return None, context.matrix @ cotangent


class GCN(nn.Module):
    """With `residual`, each layer also has a linear skip connection and batch normalization."""

    def __init__(self, input_width, output_width, layers, width, rate, residual):
        super().__init__()
        widths = list(pairwise([input_width, *[width] * layers]))
        self.convolutions = nn.ModuleList(nn.Linear(*pair) for pair in widths)
        self.skips = nn.ModuleList(nn.Linear(*pair) for pair in widths if residual)
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in self.skips)
        self.output = nn.Linear(width, output_width)
        self.rate = rate

    def forward(self, x, adjacency):
        for index, convolution in enumerate(self.convolutions):
            hidden = SymmetricProduct.apply(adjacency, convolution(x))
            if self.skips:
                hidden = self.norms[index](hidden + self.skips[index](x))
            x = dropout(hidden.relu(), self.rate, self.training)
        return self.output(x)


def normalize_adjacency(edges, node_count):
    edges = torch.cat([edges, torch.arange(node_count).expand(2, -1)], dim=1)
    scales = edges[0].bincount().float().rsqrt()
    return torch.sparse_coo_tensor(edges, scales[edges[0]] * scales[edges[1]]).coalesce().to_sparse_csr()


def train_gcn(data, is_link_task, seed, epochs, lr, weight_decay, **architecture):
    """Returns the validation and test scores at the best validation score."""
    torch.manual_seed(seed)
    features, edges = data["features"], data["edges"]
    adjacency = normalize_adjacency(edges, len(features))
    output_width = architecture["width"] if is_link_task else int(data["train_labels"].max()) + 1
    model = GCN(features.shape[1], output_width, **architecture)
    optimizer = torch.optim.Adam(model.parameters(), lr, weight_decay=weight_decay)

    def score_pairs(outputs, pairs):
        return (outputs[pairs[0]] * outputs[pairs[1]]).sum(dim=1)

    def compute_loss():
        if not is_link_task:
            return cross_entropy(model(features, adjacency)[data["train_items"]], data["train_labels"])
        # As in Shardgraph, the edges to predict are masked from the input.
        one_way = edges[:, edges[0] < edges[1]]
        is_masked = torch.rand(one_way.shape[1]) < 0.3
        visible, positives = one_way[:, ~is_masked], one_way[:, is_masked]
        outputs = model(features, normalize_adjacency(torch.cat([visible, visible.flip(0)], dim=1), len(features)))
        logits = score_pairs(outputs, torch.cat([positives, torch.randint(len(features), positives.shape)], dim=1))
        return binary_cross_entropy_with_logits(logits, (torch.arange(len(logits)) < positives.shape[1]).float())

    def score_split(outputs, split):
        items, labels = data[f"{split}_items"], data[f"{split}_labels"]
        if is_link_task:
            return roc_auc_score(labels, score_pairs(outputs, items))
        if output_width == 2:
            return roc_auc_score(labels, outputs[items].diff()[:, 0])
        return (outputs[items].argmax(dim=1) == labels).float().mean().item()

    best_score, best_outputs = -1.0, None
    for epoch in range(1, epochs + 1):
        model.train()
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()
        if epoch % VALIDATION_INTERVAL == 0:
            with torch.no_grad():
                outputs = model.eval()(features, adjacency)
            if (score := score_split(outputs, "val")) > best_score:
                best_score, best_outputs = score, outputs
    return {"val": best_score, "test": score_split(best_outputs, "test")}


if __name__ == "__main__":
    arrays = {name: torch.from_numpy(array) for name, array in np.load(sys.argv[1]).items()}
    print(json.dumps(train_gcn(arrays, **json.loads(sys.argv[2]))))
