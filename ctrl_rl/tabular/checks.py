"""Validation and conversion of the arrays that users pass, dense or sparse.

Each function takes the `name` by which its error messages call the argument, and raises InputError.
"""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy import sparse

from ctrl_rl.errors import InputError
from ctrl_rl.tabular.matrices import Array, Matrix, scale_rows

SUM_TOLERANCE = 1e-5
"""A row whose sum is this close to 1 is rescaled, which allows for float32 input."""
NEGLIGIBLE_SUM_ERROR = 1e-14
"""If every row's sum is this close to 1, the matrix is not copied for rescaling."""
MAX_ENTRIES = 500_000_000


def to_dense_array(name: str, value: Any) -> Array:
    """Return `value` as a float64 array."""
    try:
        return np.asarray(value, np.float64)
    except TypeError, ValueError:
        raise InputError(f"{name} must be a rectangular array of numbers.") from None


def to_finite_array(name: str, value: Any, *shapes: tuple[int, ...]) -> Array:
    """Return `value` as a finite float64 array.

    If `shapes` are given, it must have one of them. A scalar is broadcast to the first.
    """
    array = to_dense_array(name, value)
    if shapes and array.shape not in shapes:
        if array.ndim > 0:
            expected = " or ".join(map(str, shapes))
            raise InputError(f"{name} has shape {array.shape}, but must have {expected}.")
        array = np.full(shapes[0], array)
    if not np.isfinite(array).all():
        raise InputError(f"{name} contains NaN or infinity.")
    return array


def to_matrix(name: str, value: Any) -> Matrix:
    """Return `value` in float64, in canonical CSR format if it is sparse. It is never modified."""
    if not sparse.issparse(value):
        return to_dense_array(name, value)
    matrix = sparse.csr_array(value, dtype=np.float64)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def to_stacked_rows(name: str, value: Any) -> tuple[Matrix, int, int]:
    """Return a table of shape (S, A, S) or (S·A, S) in the second shape, and S and A."""
    rows = to_matrix(name, value)
    if rows.ndim == 3 and rows.shape[0] == rows.shape[2] and rows.size > 0:
        rows = rows.reshape(-1, len(rows))
    if rows.ndim != 2 or 0 in rows.shape or rows.shape[0] % rows.shape[1] != 0:
        raise InputError(f"{name} has shape {rows.shape}, but must have (S, A, S) or (S·A, S).")
    num_pairs, num_states = rows.shape
    return rows, num_states, num_pairs // num_states


def to_stochastic_matrix(
    rows: Matrix, describe_row: Callable[[int], str], is_used: Array | None = None
) -> Matrix:
    """Check that each row is a probability distribution, and return the rows rescaled to sum to 1.

    Args:
        rows: A dense or CSR matrix.
        describe_row: Returns what an error message calls the row with a given index.
        is_used: Mask of the rows that must sum to 1. By default, all.
    """
    entries = rows.data if sparse.issparse(rows) else rows
    if not entries.min(initial=0) >= 0:
        index = int(np.argmin(entries))  # argmin also finds a NaN
        if sparse.issparse(rows):
            row = int(np.searchsorted(rows.indptr, index, "right")) - 1
        else:
            row = index // rows.shape[1]
        raise InputError(f"{describe_row(row)} include {entries.flat[index]}.")
    sums = rows @ np.ones(rows.shape[1])
    if is_used is not None:
        sums[~is_used & np.isfinite(sums)] = 1
    worst_row = int(np.abs(sums - 1).argmax())
    max_error = abs(sums[worst_row] - 1)
    if not max_error <= SUM_TOLERANCE:
        raise InputError(f"{describe_row(worst_row)} sum to {sums[worst_row]:.6g}, not 1.")
    return rows if max_error < NEGLIGIBLE_SUM_ERROR else scale_rows(rows, 1 / sums)


def to_distribution(name: str, value: Any, size: int) -> Array:
    """Return `size` probabilities, given probabilities, one index, or None for the uniform distribution."""
    if value is None:
        return np.full(size, 1 / size)
    if isinstance(value, Integral):
        return np.bincount(to_indices(name, [value], size), minlength=size).astype(float)
    row = to_finite_array(name, value, (size,))[None]
    return np.asarray(to_stochastic_matrix(row, lambda _: f"The probabilities of {name}")[0])


def to_indices(name: str, value: Any, size: int) -> Array:
    """Return `value` as an array of integers from 0 to `size` − 1."""
    array = np.asarray(value)
    if array.size > 0 and (array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= size):
        raise InputError(f"{name} must be integers from 0 to {size - 1}.")
    return array.astype(np.intp)


def to_float(name: str, value: Any, low: float = 0, high: float = math.inf) -> float:
    """Return `value` as a float from `low` to `high`, inclusive."""
    if not (isinstance(value, Real) and low <= float(value) <= high):
        raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")
    return float(value)


def to_count(name: str, value: Any, low: int = 1) -> int:
    """Return `value` as an integer of at least `low`."""
    if not (isinstance(value, Real) and float(value).is_integer() and float(value) >= low):
        raise InputError(f"{name} must be an integer of at least {low}, not {value!r}.")
    return int(float(value))


def check_discounted(gamma: float) -> None:
    """Raise InputError unless 0 ≤ `gamma` < 1."""
    if to_float("gamma", gamma, 0, 1) == 1:
        raise InputError("This quantity is normalized by 1 − gamma, so gamma must be below 1.")


def check_size(name: str, *shape: int) -> None:
    """Raise InputError if an array of `shape` would have more than MAX_ENTRIES entries."""
    if math.prod(shape) > MAX_ENTRIES:
        raise InputError(f"{name} would have {math.prod(shape):,} entries, and the limit is {MAX_ENTRIES:,}.")
