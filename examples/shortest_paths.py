"""All-pairs shortest paths: squaring in the min-plus semiring doubles the edges that a path may have.

Each squaring also gives the node at which the two halves of each path meet, so the paths can be recovered.
"""

import itertools

import numpy as np
from common import check, place

import gemmsmith as gs


def shortest_paths(lengths):
    """`lengths[i, j]` is that of the edge from i to j, infinite if there is none, and 0 if i is j."""
    middles = []
    for _ in range((len(lengths) - 1).bit_length()):
        lengths, via = gs.matmul(lengths, lengths, operator=gs.MIN_PLUS, return_indices=True)
        middles.append(via.tolist())
    return lengths, middles


def nodes_after(start, end, middles):
    """Return the nodes of the shortest path, without its start. There must be a path."""
    if start == end:
        return []
    if not middles:
        return [end]
    via = middles[-1][start][end]
    return nodes_after(start, via, middles[:-1]) + nodes_after(via, end, middles[:-1])


def main():
    nodes, random = 60, np.random.default_rng(0)
    edges = random.integers(1, 100, (nodes, nodes)).astype(np.float32)
    edges[random.random((nodes, nodes)) > 0.05] = np.inf
    np.fill_diagonal(edges, 0)
    found, middles = shortest_paths(place(edges))

    lengths = edges
    for via in range(nodes):  # Floyd and Warshall
        lengths = np.minimum(lengths, lengths[:, via, None] + lengths[via])
    check("shortest paths", found, lengths)

    paths = {(i, j): [i, *nodes_after(i, j, middles)] for i, j in np.argwhere(lengths < np.inf).tolist()}
    for ends, path in paths.items():
        assert sum(edges[edge] for edge in itertools.pairwise(path)) == lengths[ends]
    print("the path with the most edges:", *max(paths.values(), key=len))


if __name__ == "__main__":
    main()
