"""Expected sums and visits before a chain stops, accurate however small its probabilities are.

A factorization in float64 is tried first, and kept if an error bound confirms every entry. Otherwise the
problem is solved as the stationary distribution of a chain that restarts whenever it stops.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy import sparse

from ctrl_rl.errors import InputError
from ctrl_rl.tabular.aggregation import compute_stationary_weights
from ctrl_rl.tabular.extended import ExtendedArray, RateGraph
from ctrl_rl.tabular.linear import ROUNDING, LinearSolver
from ctrl_rl.tabular.matrices import (
    Array,
    Matrix,
    compute_entry_rows,
    find_shortest_path_successors,
    scale_rows,
    search_backward,
)

MIN_DISCOUNT_GAP = 5e-7
"""Where 1 − γ is at least this, it bounds the condition number and a plain solve is accurate."""
MIN_TOLERANCE = 1e-11
TOLERANCE_PER_STATE = 1e-13
"""The bound on the relative error grows with the chain's size, as do the hitting times of any chain."""
SMALLEST_VERIFIED = 1e-280


class TransientChain:
    """A chain that stops with probability 1.

    Its matrix A has the negated `rates` off the diagonal, and its rows sum to `stop_rates`. The diagonal is
    thus a sum of rates, never a difference such as 1 − P[s, s].

    Args:
        rates: Dense or sparse, shape (S, S). The diagonal is ignored.
        stop_rates: Shape (S,).
    """

    def __init__(self, rates: Matrix, stop_rates: Array) -> None:
        self._rates = sparse.csr_array(rates, copy=True)
        self._rates.data[self._rates.indices == compute_entry_rows(self._rates)] = 0
        self._rates.eliminate_zeros()
        self._is_dense = not sparse.issparse(rates)
        self._stop_rates = stop_rates
        self._exit_rates = stop_rates + self._rates @ np.ones(len(stop_rates))

    @classmethod
    def from_probabilities(
        cls, P: Matrix, gamma: float = 1.0, is_final: Array | None = None
    ) -> TransientChain:
        """Return the chain that stops with probability 1 − γ a step, and after any `is_final` state."""
        continuation = np.full(P.shape[0], gamma) if is_final is None else np.where(is_final, 0.0, gamma)
        return cls(scale_rows(P, continuation), 1 - continuation)

    def compute_values(self, rewards: Array, guess: Array | None = None) -> Array:
        """Return A⁻¹·rewards: from each state, the expected sum of each column of `rewards`."""
        if guess is not None and rewards.min() < 0 < rewards.max():
            guess = None
        return _solve_by_sign(
            lambda part, sign: self._solve(
                part, transposed=False, guess=None if guess is None else sign * guess
            ),
            rewards,
        )

    def compute_visits(self, start: Array) -> Array:
        """Return A⁻ᵀ·start: the expected time in each state, for each column of `start`."""
        return _solve_by_sign(lambda part, _: self.compute_extended_visits(part), start)

    def compute_extended_visits(self, start: Array) -> ExtendedArray:
        """Like `compute_visits` for one nonnegative `start`, without overflow or underflow."""
        return self._solve(start, transposed=True, guess=None)

    @cached_property
    def _solver(self) -> LinearSolver:
        jumps = scale_rows(self._rates, 1 / self._exit_rates)
        return LinearSolver(jumps.toarray() if self._is_dense else jumps, allows_fill=False)

    def _solve(self, source: Array, transposed: bool, guess: Array | None) -> ExtendedArray:
        coupling = self._rates.T if transposed else self._rates
        support = source > 0
        if not support.all():
            support[search_backward(coupling, support)[0]] = True
        with np.errstate(all="ignore"):
            solution = self._solve_verified(source, support, transposed, guess)
        if solution is not None:
            return ExtendedArray.from_floats(solution)
        extended = ExtendedArray.from_floats(np.zeros(len(source)))
        extended[support] = self._solve_by_restarting(source, support, transposed)
        return extended

    def _solve_verified(
        self, source: Array, support: Array, transposed: bool, guess: Array | None
    ) -> Array | None:
        """Return the float64 solution if its relative error is provably small wherever it is not zero."""
        coupling = self._rates.T if transposed else self._rates
        diagonal = self._exit_rates

        def solve_in_float64(right_side: Array, guess: Array | None = None) -> Array:
            if transposed:
                return np.where(support, self._solver.solve(right_side, transposed=True) / diagonal, 0)
            return np.where(support, self._solver.solve(right_side / diagonal, guess=guess), 0)

        try:
            solution = solve_in_float64(source, guess)
            outflow = diagonal * solution
            smallest_entry = np.minimum(solution, outflow)[support].min()
            if not (np.isfinite(outflow).all() and smallest_entry > SMALLEST_VERIFIED):
                return None
            residual_bound = np.abs(source + coupling @ solution - outflow) + ROUNDING * outflow
            error_bound = 2 * solve_in_float64(residual_bound)
        except np.linalg.LinAlgError:
            return None
        # A⁻¹ is nonnegative, so A·error_bound ≥ residual_bound proves the bound however it was computed.
        is_bound = (1 - ROUNDING) * diagonal * error_bound - coupling @ error_bound >= residual_bound
        is_small = error_bound <= max(MIN_TOLERANCE, TOLERANCE_PER_STATE * len(source)) * solution
        return solution if (is_bound & is_small & (error_bound >= 0)).all() else None

    def _solve_by_restarting(self, source: Array, support: Array, transposed: bool) -> ExtendedArray:
        rows = self._rates[support]
        edges = rows[:, support].tocoo()
        rates = ExtendedArray.from_floats(edges.data)
        stop_rates = ExtendedArray.from_floats(self._stop_rates[support] + rows @ (~support).astype(float))
        sources = ExtendedArray.from_floats(source[support])
        if transposed:
            return _compute_visits(edges.row, edges.col, rates, stop_rates, sources)
        # With Aᵀv = 1, the equations v[s]·(Ax)[s] = v[s]·source[s] are those of visits to the reversed chain.
        ones = ExtendedArray.from_floats(np.ones(edges.shape[0]))
        visits = _compute_visits(edges.row, edges.col, rates, stop_rates, ones)
        return _compute_visits(edges.col, edges.row, visits[edges.row] * rates, ones, visits * sources)


def _compute_visits(
    sources: Array, targets: Array, rates: ExtendedArray, stop_rates: ExtendedArray, start: ExtendedArray
) -> ExtendedArray:
    """Add a state that every stop leads to and that leads to `start`, and count visits between its visits."""
    size = len(start.mantissa)
    states = np.arange(size)
    restart = np.full(size, size)
    graph = RateGraph.from_edges(
        size + 1,
        np.concatenate([sources, states, restart]),
        np.concatenate([targets, restart, states]),
        ExtendedArray.concatenate(rates, stop_rates, start),
    )
    weights = compute_stationary_weights(graph)
    return weights[:size] / weights[size:]


def _solve_by_sign(solve: Callable[[Array, int], ExtendedArray], right_side: Array) -> Array:
    """Apply a solver for nonnegative vectors to the positive and the negative part of each column."""
    columns = right_side.reshape(len(right_side), -1)
    solutions = np.zeros(columns.shape)
    for index, column in enumerate(columns.T):
        for sign in (1, -1):
            if (part := np.maximum(sign * column, 0)).any():
                solutions[:, index] += sign * solve(part, sign).to_floats()
    return solutions.reshape(right_side.shape)


def compute_values(
    P: Matrix, rewards: Array, gamma: float, terminal: Array | None = None, guess: Array | None = None
) -> Array:
    """Return Σ (γP)ᵏ·rewards for each column of `rewards`.

    Args:
        P: Transition probabilities, shape (S, S).
        rewards: Shape (S, ...). They are zero in terminal states.
        gamma: The discount factor. If it is 1, every episode must terminate.
        terminal: Mask of the terminal states, shape (S,).
        guess: An approximate solution, for an iterative solver to start from.
    """
    if 1 - gamma >= MIN_DISCOUNT_GAP:
        return LinearSolver(P, gamma).solve(rewards, guess=guess)
    return _make_transient_chain(P, gamma, terminal).compute_values(rewards, guess)


def compute_visits(P: Matrix, start: Array, gamma: float, terminal: Array | None = None) -> Array:
    """Return Σ (γPᵀ)ᵏ·start for each column of `start`. Only the first visit to a `terminal` state counts."""
    if 1 - gamma >= MIN_DISCOUNT_GAP:
        stopping = P if terminal is None else scale_rows(P, (~terminal).astype(float))
        return LinearSolver(stopping, gamma).solve(start, transposed=True)
    return _make_transient_chain(P, gamma, terminal).compute_visits(start)


def check_termination(P: Matrix, terminal: Array, qualifier: str = "") -> Array:
    """Raise InputError unless a terminal state is reachable from every state.

    Args:
        P: Transition probabilities, shape (S, S).
        terminal: Mask of the terminal states, shape (S,).
        qualifier: Text that ends the first sentence of the error message.

    Returns:
        Each state's successor on a shortest path to a terminal state, shape (S,).
    """
    successors = find_shortest_path_successors(P, terminal)
    has_no_path = successors < 0
    if has_no_path.any():
        raise InputError(
            f"With gamma = 1 every episode must terminate, but from state {has_no_path.argmax()} it never "
            f"does{qualifier}. A terminal state is absorbing, with reward 0."
        )
    return successors


def _make_transient_chain(P: Matrix, gamma: float, terminal: Array | None) -> TransientChain:
    if gamma == 1:
        assert terminal is not None
        check_termination(P, terminal)
    return TransientChain.from_probabilities(P, gamma, terminal)
