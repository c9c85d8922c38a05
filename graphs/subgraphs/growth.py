"""Numba kernels that select the nodes and the edges of subgraphs, each in time independent of the graph's size.

A subgraph grows from its first nodes by greedy diffusion: each selected node spreads its weight over its neighbors, and
the neighbor with the most weight is selected next. Nothing is random, and ties go to the lower node index.

A graph is given as the `indptr` and `indices` of a CSR matrix whose rows are sorted.
"""

import heapq

import numba
import numpy as np
from jaxtyping import Bool, Float, Int
from numba.typed import Dict

_MAX_VISITED_NEIGHBORS = 256
"""A hub spreads its weight over this many evenly spaced neighbors, because it may be in every subgraph."""

_compile = numba.njit(cache=True, nogil=True)


@_compile
def _grow(
    indptr: np.ndarray, indices: np.ndarray, nodes: np.ndarray, count: int, is_excluded: Bool[np.ndarray, " nodes"]
) -> int:
    """Extends `nodes[:count]` until `nodes` is full or has no other neighbor, and returns the new count.

    `is_excluded` may be empty, which excludes no node.
    """
    weights = Dict.empty(numba.int64, numba.float64)  # Negative once a node is selected.
    for node in nodes[:count]:
        weights[np.int64(node)] = -1.0
    heap = [(0.0, np.int64(0))][:0]
    initial_count = count
    weight = 1.0
    spread_count = 0
    while count < len(nodes):
        if spread_count < count:
            node = nodes[spread_count]
            start, degree = indptr[node], indptr[node + 1] - indptr[node]
            visited_count = min(degree, _MAX_VISITED_NEIGHBORS)
            for rank in range(visited_count):
                neighbor = np.int64(indices[start + rank * degree // visited_count])
                previous_weight = weights.get(neighbor, 0.0)
                if previous_weight >= 0 and not (len(is_excluded) and is_excluded[neighbor]):
                    neighbor_degree = indptr[neighbor + 1] - indptr[neighbor]
                    weights[neighbor] = previous_weight + weight / np.sqrt((degree + 1.0) * (neighbor_degree + 1.0))
                    heapq.heappush(heap, (-weights[neighbor], neighbor))
            spread_count += 1
            if spread_count < initial_count:
                continue
        if not heap:
            break
        negative_weight, neighbor = heapq.heappop(heap)
        if weights[neighbor] >= 0:
            weight = min(-negative_weight, 1.0)
            weights[neighbor] = -1.0
            nodes[count] = neighbor
            count += 1
    return count


@_compile
def _order_breadth_first(indptr: np.ndarray, indices: np.ndarray) -> Int[np.ndarray, " nodes"]:
    """Returns the nodes of each connected component in turn, in breadth-first order from its lowest index."""
    order = np.empty(len(indptr) - 1, np.int64)
    is_visited = np.zeros(len(order), np.bool_)
    count = root = 0
    for index in range(len(order)):
        if index == count:
            while is_visited[root]:
                root += 1
            order[count], is_visited[root] = root, True
            count += 1
        for neighbor in indices[indptr[order[index]] : indptr[order[index] + 1]]:
            if not is_visited[neighbor]:
                order[count], is_visited[neighbor] = neighbor, True
                count += 1
    return order


@_compile
def partition_nodes(indptr: np.ndarray, indices: np.ndarray, part_offsets: np.ndarray) -> Int[np.ndarray, " nodes"]:
    """Returns a permutation of the nodes in which each range of `part_offsets` is a densely connected part.

    A part starts at the first unassigned node in breadth-first order, and again whenever it runs out of neighbors.
    """
    seeds = _order_breadth_first(indptr, indices)
    nodes = np.empty(len(seeds), np.int64)
    is_assigned = np.zeros(len(seeds), np.bool_)
    seed_index = 0
    for part in range(len(part_offsets) - 1):
        start, stop = part_offsets[part], part_offsets[part + 1]
        while start < stop:
            while is_assigned[seeds[seed_index]]:
                seed_index += 1
            nodes[start] = seeds[seed_index]
            count = _grow(indptr, indices, nodes[start:stop], 1, is_assigned)
            for node in nodes[start : start + count]:
                is_assigned[node] = True
            start += count
    return nodes


@_compile
def add_halos(
    indptr: np.ndarray, indices: np.ndarray, nodes: Int[np.ndarray, "subgraphs size"], core_counts: np.ndarray
) -> Int[np.ndarray, " subgraphs"]:
    """Fills each row of `nodes` after its first `core_counts` entries, and returns the rows' node counts."""
    counts = np.empty(len(nodes), np.int64)
    no_exclusions = np.zeros(0, np.bool_)
    for subgraph in range(len(nodes)):
        counts[subgraph] = _grow(indptr, indices, nodes[subgraph], core_counts[subgraph], no_exclusions)
    return counts


@_compile
def _find_edge(indptr: np.ndarray, indices: np.ndarray, sender: int, receiver: int) -> int:
    """Returns the index in `indices` of the edge from `sender` to `receiver`, or -1 if there is none."""
    start, stop = indptr[sender], indptr[sender + 1]
    low, high = np.int64(start), np.int64(stop)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if indices[middle] < receiver else (low, middle)
    return int(low) if low < stop and indices[low] == receiver else -1


@_compile
def count_common_neighbors(
    indptr: np.ndarray, indices: np.ndarray, pairs: Int[np.ndarray, "pairs 2"]
) -> Float[np.ndarray, "pairs 2"]:
    """Returns the number of common neighbors of each of `pairs`, and the sum of their inverse degrees."""
    counts = np.zeros((len(pairs), 2))
    for pair in range(len(pairs)):
        first, second = pairs[pair, 0], pairs[pair, 1]
        if indptr[first + 1] - indptr[first] > indptr[second + 1] - indptr[second]:
            first, second = second, first
        for neighbor in indices[indptr[first] : indptr[first + 1]]:
            if _find_edge(indptr, indices, second, neighbor) >= 0:
                counts[pair, 0] += 1
                counts[pair, 1] += 1 / (indptr[neighbor + 1] - indptr[neighbor])
    return counts


@_compile
def find_induced_edges(
    indptr: np.ndarray, indices: np.ndarray, nodes: Int[np.ndarray, "subgraphs size"], node_counts: np.ndarray
) -> Int[np.ndarray, "edges 4"]:
    """Returns the subgraph, the local sender, the local receiver and the index in `indices` of each induced edge."""
    edges = np.empty((nodes.size, 4), np.int64)
    edge_count = 0
    for subgraph in range(len(nodes)):
        members = nodes[subgraph, : node_counts[subgraph]]
        for sender in range(len(members)):
            if edge_count + len(members) > len(edges):
                edges = np.concatenate((edges, edges))
            for receiver in range(len(members)):
                edge = _find_edge(indptr, indices, members[sender], members[receiver])
                if edge >= 0:
                    edges[edge_count, 0], edges[edge_count, 1] = subgraph, sender
                    edges[edge_count, 2], edges[edge_count, 3] = receiver, edge
                    edge_count += 1
    return edges[:edge_count]
