"""The stationary distribution of an irreducible chain by sparse Grassmann-Taksar-Heyman (GTH) elimination.

Each pivot is the sum of the remaining rates in its row, so nothing is subtracted and every entry of the
result has a small relative error.
"""

import math

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import spilu

from ctrl_rl.errors import NotConverged
from ctrl_rl.jit import compiled, inlined
from ctrl_rl.tabular.extended import ZERO_EXPONENT, ExtendedArray, RateGraph, add_extended
from ctrl_rl.tabular.matrices import Array, Matrix, compute_entry_rows

MAX_FILL_ENTRIES = 100_000_000
"""The limit on the entries of one triangular factor. Each takes 36 bytes."""
SMALL_OPERATION_COUNT = 1e8
PLANAR_BANDWIDTH_FACTOR = 4
"""A two-dimensional grid has a bandwidth of at most this many times the square root of its size."""
HUB_DEGREE_FACTOR = 10
"""A hub has more neighbors than this many times the square root of the chain's size."""


def make_pattern(size: int, sources: Array, targets: Array) -> Matrix:
    """Return the symmetric adjacency matrix of a chain's transitions, in CSR format."""
    directed = sparse.csr_array((np.ones(len(sources), bool), (sources, targets)), (size, size))
    return directed + directed.T


def find_hubs(pattern: Matrix) -> Array:
    """Return a mask of the states with so many neighbors that they are best eliminated last."""
    return np.asarray(np.diff(pattern.indptr) > HUB_DEGREE_FACTOR * math.sqrt(pattern.shape[0]))


def has_small_fill(pattern: Matrix) -> bool:
    """Return whether elimination is cheap: the chain is small, or a line or plane apart from its hubs."""
    size = pattern.shape[0]
    if size**3 <= SMALL_OPERATION_COUNT:
        return True
    is_hub = find_hubs(pattern)
    if is_hub.all():
        return False
    nonhub_pattern = pattern[~is_hub][:, ~is_hub]
    positions = np.argsort(reverse_cuthill_mckee(nonhub_pattern, symmetric_mode=True))
    distances = np.abs(positions[nonhub_pattern.indices] - positions[compute_entry_rows(nonhub_pattern)])
    bandwidth = int(distances.max(initial=0)) + int(is_hub.sum())
    return bool(bandwidth**2 <= max(SMALL_OPERATION_COUNT / size, PLANAR_BANDWIDTH_FACTOR**2 * size))


def _order_states(pattern: Matrix) -> Array:
    """Return each state's position in a minimum degree ordering, with the hubs last."""
    is_hub = find_hubs(pattern)
    positions = np.empty(len(is_hub), np.int64)
    positions[is_hub] = np.arange(np.count_nonzero(~is_hub), len(is_hub))
    if not is_hub.all():
        nonhub_pattern = pattern[~is_hub][:, ~is_hub].astype(float)
        dominant = sparse.csc_array(nonhub_pattern + sparse.eye_array(nonhub_pattern.shape[0]) * len(is_hub))
        # scipy exposes SuperLU's ordering only through a factorization, so this one drops all fill.
        factors = spilu(
            dominant,
            drop_tol=1,
            fill_factor=1,
            permc_spec="MMD_AT_PLUS_A",
            diag_pivot_thresh=0,
            options={"SymmetricMode": True},
        )
        positions[~is_hub] = factors.perm_c
    return positions


@inlined
def _find_row_pivots(
    row: int, offsets: Array, neighbors: Array, parents: Array, marks: Array, stack: Array
) -> int:
    """Put the pivots that update `row` in `stack[top:]`, in an order that can be applied. Return `top`.

    They are the ancestors of its lower-numbered neighbors in the elimination tree `parents`.
    """
    top = len(stack)
    marks[row] = row
    for entry in range(offsets[row], offsets[row + 1]):
        pivot = neighbors[entry]
        length = 0
        while pivot < row and marks[pivot] != row:
            marks[pivot] = row
            stack[length] = pivot
            length += 1
            if parents[pivot] < 0:
                parents[pivot] = row
            pivot = parents[pivot]
        for index in range(length - 1, -1, -1):
            top -= 1
            stack[top] = stack[index]
    return top


@compiled
def _analyze_fill(offsets: Array, neighbors: Array, max_entries: int) -> tuple[Array, Array]:
    """Return each state's higher-numbered neighbors at its elimination, as CSR offsets and indices.

    Both are empty if there would be more than `max_entries`.
    """
    size = len(offsets) - 1
    parents = np.full(size, -1)
    marks = np.full(size, -1)
    stack = np.empty(size, np.int64)
    fill_offsets = np.zeros(size + 1, np.int64)
    entry_count = 0
    for row in range(size):
        for index in range(_find_row_pivots(row, offsets, neighbors, parents, marks, stack), size):
            fill_offsets[stack[index] + 1] += 1
            entry_count += 1
        if entry_count > max_entries:
            return fill_offsets[:0], np.empty(0, np.int32)
    for row in range(size):
        fill_offsets[row + 1] += fill_offsets[row]
        marks[row] = -1
    cursors = fill_offsets.copy()
    fill_indices = np.empty(entry_count, np.int32)
    for row in range(size):
        for index in range(_find_row_pivots(row, offsets, neighbors, parents, marks, stack), size):
            fill_indices[cursors[stack[index]]] = row
            cursors[stack[index]] += 1
    return fill_offsets, fill_indices


@compiled
def _eliminate_states(
    pattern: tuple[Array, Array], fill: tuple[Array, Array], rates: tuple[Array, Array, Array, Array]
) -> tuple[Array, Array]:
    """Return the mantissas and exponents of the stationary weights, with 1 for the last state.

    Args:
        pattern: CSR offsets and indices of the symmetric adjacency matrix.
        fill: The result of `_analyze_fill`.
        rates: CSR offsets, indices, mantissas and exponents of the rates, with a row for each source.
    """
    offsets, neighbors = pattern
    fill_offsets, fill_indices = fill
    rate_offsets, rate_targets, rate_mantissas, rate_exponents = rates
    size = len(offsets) - 1
    parents = np.full(size, -1)
    marks = np.full(size, -1)
    stack = np.empty(size, np.int64)
    cursors = fill_offsets.copy()
    # In the chain censored to the states from k on: the rates out of k, and those into k over its exit rate.
    upper_mantissas = np.empty(len(fill_indices))
    upper_exponents = np.empty(len(fill_indices), np.int64)
    lower_mantissas = np.empty(len(fill_indices))
    lower_exponents = np.empty(len(fill_indices), np.int64)
    exit_mantissas = np.empty(size)
    exit_exponents = np.empty(size, np.int64)
    mantissas = np.zeros(size)
    exponents = np.full(size, ZERO_EXPONENT)
    for row in range(size):
        for entry in range(rate_offsets[row], rate_offsets[row + 1]):
            mantissas[rate_targets[entry]] = rate_mantissas[entry]
            exponents[rate_targets[entry]] = rate_exponents[entry]
        for index in range(_find_row_pivots(row, offsets, neighbors, parents, marks, stack), size):
            pivot = stack[index]
            factor, shift = math.frexp(mantissas[pivot] / exit_mantissas[pivot])
            factor_exponent = exponents[pivot] - exit_exponents[pivot] + shift if factor else ZERO_EXPONENT
            mantissas[pivot] = 0
            exponents[pivot] = ZERO_EXPONENT
            lower_mantissas[cursors[pivot]] = factor
            lower_exponents[cursors[pivot]] = factor_exponent
            cursors[pivot] += 1
            if factor == 0:
                continue
            for entry in range(fill_offsets[pivot], fill_offsets[pivot + 1]):
                target = fill_indices[entry]
                mantissas[target], exponents[target] = add_extended(
                    mantissas[target],
                    exponents[target],
                    factor * upper_mantissas[entry],
                    factor_exponent + upper_exponents[entry],
                )
        mantissas[row] = 0
        exponents[row] = ZERO_EXPONENT
        total = 0.0
        total_exponent = ZERO_EXPONENT
        for entry in range(fill_offsets[row], fill_offsets[row + 1]):
            target = fill_indices[entry]
            mantissa, shift = math.frexp(mantissas[target])
            upper_mantissas[entry] = mantissa
            upper_exponents[entry] = exponents[target] + shift if mantissa else ZERO_EXPONENT
            total, total_exponent = add_extended(total, total_exponent, mantissa, upper_exponents[entry])
            mantissas[target] = 0
            exponents[target] = ZERO_EXPONENT
        exit_mantissas[row] = total
        exit_exponents[row] = total_exponent
    mantissas[size - 1] = 1
    exponents[size - 1] = 0
    for row in range(size - 2, -1, -1):
        total = 0.0
        total_exponent = ZERO_EXPONENT
        for entry in range(fill_offsets[row], fill_offsets[row + 1]):
            source = fill_indices[entry]
            total, total_exponent = add_extended(
                total,
                total_exponent,
                mantissas[source] * lower_mantissas[entry],
                exponents[source] + lower_exponents[entry],
            )
        mantissas[row], shift = math.frexp(total)
        exponents[row] = total_exponent + shift
    return mantissas, exponents


def solve_by_elimination(graph: RateGraph) -> ExtendedArray:
    """Return weights proportional to the stationary distribution of an irreducible chain.

    Raises:
        NotConverged: The factors would have more than MAX_FILL_ENTRIES entries.
    """
    positions = _order_states(make_pattern(graph.size, graph.sources, graph.targets))
    sources = positions[graph.sources]
    targets = positions[graph.targets]
    pattern = make_pattern(graph.size, sources, targets)
    pattern_arrays = (pattern.indptr.astype(np.int64), pattern.indices.astype(np.int64))
    fill = _analyze_fill(*pattern_arrays, MAX_FILL_ENTRIES)
    if len(fill[0]) == 0:
        raise NotConverged(
            f"This chain of {graph.size:,} states mixes too slowly for an iterative solution, and "
            f"eliminating its states would take more than {MAX_FILL_ENTRIES:,} entries."
        )
    order = np.argsort(sources, kind="stable")
    rate_offsets = np.append(0, np.bincount(sources, minlength=graph.size).cumsum())
    rates = graph.rates[order]
    weights = _eliminate_states(
        pattern_arrays, fill, (rate_offsets, targets[order], rates.mantissa, rates.exponent)
    )
    return ExtendedArray.from_floats(*weights)[positions]
