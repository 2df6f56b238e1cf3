"""Array types, and operations on dense or sparse matrices and on their graphs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order

Array = NDArray[Any]
Matrix = Any
"""A two-dimensional array, or a scipy CSR array."""


def compute_entry_rows(matrix: Matrix) -> Array:
    """Return the row index of each stored entry of a CSR matrix."""
    return np.arange(matrix.shape[0]).repeat(np.diff(matrix.indptr))


def compute_bandwidth(matrix: Matrix) -> int:
    """Return the largest |column − row| among the stored entries of a CSR matrix."""
    return int(np.abs(matrix.indices - compute_entry_rows(matrix)).max(initial=0))


def scale_rows(matrix: Matrix, factors: Array) -> Matrix:
    """Return diag(factors)·matrix, which is sparse if `matrix` is."""
    if not sparse.issparse(matrix):
        return matrix * factors[:, None]
    data = matrix.data * np.repeat(factors, np.diff(matrix.indptr))
    return sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)


def search_backward(adjacency: Matrix, is_target: Array) -> tuple[Array, Array]:
    """Run a breadth-first search from the target states against the direction of the edges.

    Args:
        adjacency: Has an entry [s, s'] for each edge from s to s', shape (S, S).
        is_target: Mask of the target states, shape (S,).

    Returns:
        The states from which a target is reachable, nearest first, and each state's successor on a shortest
        path to a target. The successor is S for a target, and negative if there is no path.
    """
    size = adjacency.shape[0]
    columns = sparse.csc_array(adjacency)
    # An extra node with an edge to every target makes a single search sufficient.
    sources = np.concatenate([columns.indices, np.flatnonzero(is_target)], dtype=columns.indices.dtype)
    offsets = np.concatenate([columns.indptr, [len(sources)]], dtype=sources.dtype)
    reversed_graph = sparse.csr_array((np.ones(len(sources)), sources, offsets), (size + 1, size + 1))
    order, successors = breadth_first_order(reversed_graph, size)
    return order[1:], successors[:size]


def find_shortest_path_successors(P: Matrix, is_target: Array) -> Array:
    """Return each state's successor on a shortest path to a target, or a negative number if there is none."""
    return search_backward(P > 0, is_target)[1]
