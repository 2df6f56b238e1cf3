"""The linear system (I − γP)x = b, to which every exact quantity reduces."""

from collections.abc import Callable
from functools import cached_property
from itertools import takewhile
from typing import cast

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dgbtrf, dgbtrs, dgetrf, dgetrs
from scipy.sparse.linalg import bicgstab, splu

from ctrl_rl.tabular.elimination import has_small_fill, make_pattern
from ctrl_rl.tabular.matrices import Array, Matrix, compute_bandwidth, compute_entry_rows

MAX_DENSE_STATES = 150
MAX_DIRECT_STATES = 600
MAX_BANDWIDTH = 16
"""Up to this bandwidth, LAPACK's banded factorization is used."""
KRYLOV_ITERATIONS = 150
KRYLOV_REFINEMENTS = 3
KRYLOV_TOLERANCE = 1e-8
MAX_RESIDUAL_RATIO = 0.1
"""The Krylov method has stalled if one refinement does not reduce the residual by this factor."""
ROUNDING = 8 * np.finfo(float).eps
"""The relative error that is attributed to rounding."""


class LinearSolver:
    """Solves systems with the matrix I − γP, whose rows are diagonally dominant, or with its transpose.

    The transpose is factorized, so that partial pivoting exchanges no rows: an exchange would cost the small
    entries of a solution their relative accuracy. A large sparse chain that mixes fast causes fill-in, and
    one that mixes slowly stalls a Krylov method, so the latter is tried first.

    Args:
        P: A substochastic matrix, dense or sparse, shape (S, S).
        gamma: The discount factor.
        allows_fill: If false, `solve` raises LinAlgError where it would need an expensive factorization.
    """

    def __init__(self, P: Matrix, gamma: float = 1.0, allows_fill: bool = True) -> None:
        self._size = P.shape[0]
        self._gamma = gamma
        self._allows_fill = allows_fill
        self._P = P.toarray() if sparse.issparse(P) and self._size <= MAX_DENSE_STATES else P
        self._bandwidth = self._size
        self._uses_krylov = False
        if sparse.issparse(self._P):
            self._P = sparse.csr_array(P)
            self._bandwidth = compute_bandwidth(self._P)
            has_small_factors = self._bandwidth <= MAX_BANDWIDTH or self._bandwidth**2 <= 4 * self._size
            self._uses_krylov = self._size > MAX_DIRECT_STATES and not has_small_factors
        self._solve_factorized: Callable[[Array, bool], Array] | None = None

    def solve(self, b: Array, *, transposed: bool = False, guess: Array | None = None) -> Array:
        """Return Σ (γP)ᵏ b for each column of `b`. The series must converge.

        Args:
            b: The right-hand sides, shape (S, ...).
            transposed: Whether to use Pᵀ for P.
            guess: The initial iterate of the Krylov method, shape (S,).
        """
        columns = b.reshape(self._size, -1)
        if self._uses_krylov:
            system = sparse.csr_array(self._system.T) if transposed else self._system
            attempts = (_solve_by_krylov(system, column, guess) for column in columns.T)
            solutions = list(takewhile(lambda solution: solution is not None, attempts))
            if len(solutions) == columns.shape[1]:
                return np.stack(cast(list[Array], solutions), 1).reshape(b.shape)
            if not (self._allows_fill or has_small_fill(make_pattern(self._size, *self._P.nonzero()))):
                raise np.linalg.LinAlgError("The Krylov method stalled.")
            self._uses_krylov = False
        if self._solve_factorized is None:
            self._solve_factorized = self._factorize()
        return self._solve_factorized(columns, transposed).reshape(b.shape)

    @cached_property
    def _system(self) -> Matrix:
        return sparse.csr_array(sparse.eye_array(self._size) - self._gamma * self._P)

    def _factorize(self) -> Callable[[Array, bool], Array]:
        """Return a function of (b, transposed) that solves by a dense, banded or sparse LU factorization."""
        P = self._P
        band = self._bandwidth
        if not sparse.issparse(P):
            matrix = -self._gamma * P
            matrix.flat[:: self._size + 1] += 1
            factors, pivots, _ = dgetrf(matrix.T, overwrite_a=True)
            return lambda b, transposed: dgetrs(factors, pivots, b, trans=not transposed)[0]
        if band <= MAX_BANDWIDTH:
            diagonals = np.zeros((3 * band + 1, self._size), order="F")
            rows = compute_entry_rows(P)
            diagonals[2 * band + P.indices - rows, rows] = -self._gamma * P.data
            diagonals[2 * band] += 1
            factors, pivots, _ = dgbtrf(diagonals, band, band, overwrite_ab=True)
            return lambda b, transposed: dgbtrs(factors, band, band, b, pivots, trans=not transposed)[0]
        try:
            factorization = splu(self._system.T)
        except RuntimeError as error:
            raise np.linalg.LinAlgError(str(error)) from error
        return lambda b, transposed: factorization.solve(b, "N" if transposed else "T")


def _solve_by_krylov(system: Matrix, b: Array, guess: Array | None) -> Array | None:
    """Solve by BiCGSTAB with iterative refinement. Return None if it stalls."""
    # The default guess is dense, since the method breaks down on a residual with a single entry.
    x = np.abs(b).max() * np.cos(np.arange(len(b))) if guess is None else guess
    for _ in range(KRYLOV_REFINEMENTS + 1):
        residual = b - system @ x
        residual_norm = np.abs(residual).max()
        if residual_norm <= ROUNDING * (np.abs(x).max() + np.abs(b).max()):
            return x
        with np.errstate(all="ignore"):
            unit_residual = residual / residual_norm
            update, _ = bicgstab(system, unit_residual, rtol=KRYLOV_TOLERANCE, maxiter=KRYLOV_ITERATIONS)
        if not np.abs(unit_residual - system @ update).max() < MAX_RESIDUAL_RATIO:
            return None
        x = x + residual_norm * update
    return None
