"""Dynamic programming: optimal values and policies of a known model."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ctrl_rl.errors import InputError, NotConverged
from ctrl_rl.tabular import checks
from ctrl_rl.tabular.linear import MAX_BANDWIDTH, ROUNDING
from ctrl_rl.tabular.matrices import Array, Matrix, compute_bandwidth, find_shortest_path_successors
from ctrl_rl.tabular.model import Model
from ctrl_rl.tabular.sweeps import GaussSeidel, add_rewards, maximize_over_actions
from ctrl_rl.tabular.transient import check_termination, compute_values

DEFAULT_TOLERANCE = 1e-6
MAX_ITERATIONS = 100_000
ROUNDING_MARGIN = 4
"""Without an explicit tolerance, a bound within this multiple of the rounding error is accepted."""
MIN_RELATIVE_IMPROVEMENT = 1e-13
"""Policy iteration stops if no value increases by more than this fraction of max |V|."""
CYCLE_TOLERANCE = 1e-9
"""With γ = 1, the fraction of max |V| within which a zero-reward cycle counts as optimal."""
NO_POLICY = np.empty(0, np.intp)

SETUP_COST = 150_000
"""The cost of slicing and ordering a sparse P, in matrix entries. Value iteration first gets this budget."""
CALL_COST = 2000
"""The overhead of one backup, in matrix entries."""
MAX_SMALL_STATES = 30
"""Up to this many states, an exact evaluation costs no more than a few sweeps."""
MIXING_SWEEPS = 25
MIXING_CONTRACTION = 0.02
"""A chain mixes fast if MIXING_SWEEPS sweeps reduce the span of the changes by this factor."""
MIN_MIXING_SWEEPS = 6
"""The number of sweeps after which the mixing rate is first tested."""
MAX_MODIFIED_ITERATIONS = 12
MAX_BANDED_ITERATIONS = 10
MIN_DENSITY = 0.1
"""A dense P with more than this fraction of nonzero entries gets policy iteration."""
GAUSS_SEIDEL_SWEEPS = 16


@dataclass(frozen=True)
class PlanningResult:
    """The solution of a Bellman optimality equation.

    Attributes:
        values: The optimal values, shape (S,).
        policy: A greedy action for each state, shape (S,).
        iterations: The number of Bellman optimality backups.
        error_bound: An upper bound on max |values − V*|. With γ = 1 it is the Bellman residual.
    """

    values: Array
    policy: Array
    iterations: int
    error_bound: float


class _Backup(NamedTuple):
    """One Bellman optimality backup. The minimum and maximum change give MacQueen's bounds on V*."""

    values: Array
    policy: Array
    min_change: float
    max_change: float
    max_norm: float


def _compute_backup(model: Model, values: Array, previous_policy: Array = NO_POLICY) -> _Backup:
    return _Backup(
        *maximize_over_actions(model.P @ values, model.masked_rewards, model.gamma, values, previous_policy)
    )


def _select_policy_rows(model: Model, policy: Array) -> tuple[Matrix, Array]:
    """Return the transition matrix and the rewards of a deterministic policy."""
    rows = np.arange(model.states) * model.actions + policy
    return model.P[rows], model.R.take(rows)


def _resolve_tolerance(model: Model, tolerance: float | None) -> float:
    if tolerance is None:
        return DEFAULT_TOLERANCE * min(1.0, max(model.R.max(), -model.R.min()))
    return checks.to_float("tolerance", tolerance)


def _iterate_to_tolerance(
    model: Model, backups: Iterator[_Backup], tolerance: float | None, max_iterations: int
) -> PlanningResult:
    """Consume backups until MacQueen's bounds are within the tolerance, and return their midpoint."""
    max_iterations = checks.to_count("max_iterations", max_iterations)
    max_error = _resolve_tolerance(model, tolerance)
    factor = model.gamma / (1 - model.gamma)
    for iteration, backup in enumerate(backups, 1):
        half_width = factor * (backup.max_change - backup.min_change) / 2
        rounding_error = ROUNDING * (1 + factor) * backup.max_norm
        error_bound = half_width + rounding_error
        if error_bound <= max_error or (tolerance is None and half_width <= ROUNDING_MARGIN * rounding_error):
            shift = factor * (backup.max_change + backup.min_change) / 2
            return PlanningResult(backup.values + shift, backup.policy, iteration, error_bound)
        if half_width <= rounding_error and max_error < rounding_error:
            raise NotConverged(
                f"float64 resolves these values to {rounding_error:.2g}, so raise the tolerance."
            )
        if iteration == max_iterations:
            break
    raise NotConverged(
        f"After {iteration:,} iterations, error_bound={error_bound:.3g} exceeds tolerance={max_error:.3g}."
    )


def modified_policy_iteration(
    model: Model, sweeps: int = 20, *, tolerance: float | None = None, max_iterations: int = MAX_ITERATIONS
) -> PlanningResult:
    """Solve an MDP by modified policy iteration: V ← (T_π)ᵐ T V, where π is greedy for V.

    T is the Bellman optimality operator, and T_π V = R_π + γP_π V. The iteration starts from
    min R/(1 − γ), so the values increase monotonically, and stops by MacQueen's bounds.

    Args:
        model: An `MDP` with γ < 1.
        sweeps: The number m of policy evaluation sweeps after each backup, at least 0.
        tolerance: The largest error in any value. The default is 1e-6·min(1, max |R|), or the resolution
            of float64 if that is coarser.
        max_iterations: The largest number of applications of T.

    Returns:
        The optimal `values` and a greedy `policy`, both of shape (S,), the number of `iterations`, and an
        `error_bound` on the values.

    Raises:
        NotConverged: The tolerance was not reached in `max_iterations`, or float64 cannot resolve it.
        InputError: γ = 1.
    """
    sweeps = checks.to_count("sweeps", sweeps, 0)
    if model.gamma == 1:
        raise InputError("With gamma = 1 sweeps give no bound on the error. Use solve or policy_iteration.")

    def generate_backups() -> Iterator[_Backup]:
        values = np.full(model.states, model.R.min() / (1 - model.gamma))
        while True:
            backup = _compute_backup(model, values)
            yield backup
            values = backup.values
            if sweeps > 0:
                P, rewards = _select_policy_rows(model, backup.policy)
                for _ in range(sweeps):
                    values = rewards + P @ (model.gamma * values)

    return _iterate_to_tolerance(model, generate_backups(), tolerance, max_iterations)


def value_iteration(
    model: Model, *, tolerance: float | None = None, max_iterations: int = MAX_ITERATIONS
) -> PlanningResult:
    """Solve an MDP by value iteration: V(s) ← maxₐ [R(s, a) + γ Σₛ' P(s'|s, a) V(s')].

    Args:
        model: An `MDP` with γ < 1.
        tolerance: The largest error in any value, by MacQueen's bounds. The default is
            1e-6·min(1, max |R|), or the resolution of float64 if that is coarser.
        max_iterations: The largest number of backups.

    Returns:
        The optimal `values` and a greedy `policy`, both of shape (S,), the number of `iterations`, and an
        `error_bound` on the values.

    Raises:
        NotConverged: The tolerance was not reached in `max_iterations`, or float64 cannot resolve it.
        InputError: γ = 1.
    """
    return modified_policy_iteration(model, 0, tolerance=tolerance, max_iterations=max_iterations)


def _find_proper_policy(model: Model) -> Array:
    """Return a deterministic policy that terminates with probability 1 from every state."""
    P_uniform = model.make_policy_matrix(model.probabilities(None)) @ model.P
    successors = check_termination(P_uniform, model.terminal, " under any policy")
    successors = np.where(model.terminal, np.arange(model.states), successors)
    probabilities = model.P[np.arange(model.P.shape[0]), successors.repeat(model.actions)]
    return np.asarray((probabilities.reshape(model.shape) * model.available).argmax(1))


def _reject_improper_optimum(is_nonterminating: Array) -> None:
    if is_nonterminating.any():
        raise InputError(
            f"With gamma = 1, the optimal policy never terminates from state {is_nonterminating.argmax()}."
        )


def _reject_zero_reward_cycles(model: Model, values: Array) -> None:
    """With γ = 1, raise InputError if a cycle with zero reward is better than every proper policy."""
    margin = CYCLE_TOLERANCE * np.abs(values).max()
    is_greedy = model.backup(values) >= values[:, None] - margin
    is_candidate = values < -margin
    while is_candidate.any():
        exit_probabilities = (model.P @ (~is_candidate).astype(float)).reshape(model.shape)
        can_remain = is_candidate & (is_greedy & (exit_probabilities == 0)).any(1)
        if (can_remain == is_candidate).all():
            _reject_improper_optimum(is_candidate)
        is_candidate = can_remain


def policy_iteration(model: Model, *, max_iterations: int = MAX_ITERATIONS) -> PlanningResult:
    """Solve an MDP by policy iteration: V = (I − γP_π)⁻¹R_π, then π ← argmaxₐ (R + γPV), until π is stable.

    Args:
        model: An `MDP`. With γ = 1, the iteration starts from a proper policy, one that always terminates.
        max_iterations: The largest number of policy evaluations.

    Returns:
        The optimal `values` and `policy`, both of shape (S,), the number of `iterations`, and an
        `error_bound`: the Bellman residual, divided by 1 − γ if γ < 1.

    Raises:
        NotConverged: The policy was not stable after `max_iterations`.
        InputError: γ = 1, and from some state no policy terminates or never terminating is optimal.
    """
    is_undiscounted = model.gamma == 1
    policy = _find_proper_policy(model) if is_undiscounted else model.backup(np.zeros(model.states)).argmax(1)
    previous_values: Array | None = None
    for iteration in range(1, checks.to_count("max_iterations", max_iterations) + 1):
        P, rewards = _select_policy_rows(model, policy)
        if is_undiscounted:
            _reject_improper_optimum(find_shortest_path_successors(P, model.terminal) < 0)
        values = compute_values(P, rewards, model.gamma, model.terminal, previous_values)
        backup = _compute_backup(model, values, policy)
        # Rounding in the evaluation can make tied actions differ, so that the policy changes without effect.
        has_improved = (
            previous_values is None
            or (values - previous_values).max() > MIN_RELATIVE_IMPROVEMENT * np.abs(values).max()
        )
        if not has_improved or (backup.policy == policy).all():
            residual = max(-backup.min_change, backup.max_change) + ROUNDING * float(np.abs(values).max())
            if is_undiscounted:
                _reject_zero_reward_cycles(model, values)
                return PlanningResult(values, policy, iteration, residual)
            return PlanningResult(values, policy, iteration, residual / (1 - model.gamma))
        policy = backup.policy
        previous_values = values
    raise NotConverged(f"The policy was still changing after {max_iterations:,} iterations.")


def _evaluate_by_sweeps(model: Model, backup: _Backup, min_span: float) -> Array | None:
    """Evaluate the greedy policy up to a constant, which MacQueen's bounds supply.

    Returns None if the policy's chain mixes slowly.
    """
    P, rewards = _select_policy_rows(model, backup.policy)
    values = backup.values
    initial_span = backup.max_change - backup.min_change
    relative_span = initial_span / (backup.max_norm or 1)
    target_span = max(MIXING_CONTRACTION * initial_span * min(1, relative_span), min_span)
    for sweep in range(1, 2 * MIXING_SWEEPS):
        values, span = add_rewards(P @ values, rewards, model.gamma, values)
        if span <= target_span:
            break
        if sweep >= MIN_MIXING_SWEEPS and span > initial_span * MIXING_CONTRACTION ** (sweep / MIXING_SWEEPS):
            return None
    return values


def _schedule_exact_evaluations(model: Model, policy: Array) -> Iterable[int]:
    """Return an iterable with one item for each step of policy iteration that is worth its cost."""
    if model.states <= MAX_SMALL_STATES:
        return itertools.count()
    if not sparse.issparse(model.P):
        return itertools.count() if np.count_nonzero(model.P) / model.P.size > MIN_DENSITY else ()
    # For a banded matrix, such as a queue's, an exact evaluation is nearly as cheap as a sweep.
    P, _ = _select_policy_rows(model, policy)
    return range(MAX_BANDED_ITERATIONS) if compute_bandwidth(P) <= MAX_BANDWIDTH else ()


def _generate_adaptive_backups(model: Model, tolerance: float) -> Iterator[_Backup]:
    """Yield backups of value iteration, modified policy iteration, policy iteration, then Gauss-Seidel."""
    # The backup of V = 0 needs no product with P.
    expected_values = np.zeros(model.R.size)
    backup = _Backup(
        *maximize_over_actions(expected_values, model.masked_rewards, 0.0, np.zeros(model.states), NO_POLICY)
    )
    yield backup
    if sparse.issparse(model.P):
        for _ in range(SETUP_COST // (model.P.nnz + CALL_COST)):
            backup = _compute_backup(model, backup.values)
            yield backup
    if model.states > MAX_SMALL_STATES:
        for _ in range(MAX_MODIFIED_ITERATIONS):
            values = _evaluate_by_sweeps(model, backup, tolerance * (1 - model.gamma))
            if values is None:
                break
            backup = _compute_backup(model, values)
            yield backup
    for _ in _schedule_exact_evaluations(model, backup.policy):
        values = compute_values(*_select_policy_rows(model, backup.policy), model.gamma)
        backup = _compute_backup(model, values, backup.policy)
        yield backup
    yield from _generate_gauss_seidel_backups(model, backup, tolerance)


def _generate_gauss_seidel_backups(model: Model, backup: _Backup, tolerance: float) -> Iterator[_Backup]:
    """Yield backups between Gauss-Seidel sweeps, which start from a lower bound and so increase the values.

    Sweeps converge slowly on the cycles of a policy, so the policy is periodically evaluated exactly.
    """
    values = backup.values + backup.min_change * model.gamma / (1 - model.gamma)
    gauss_seidel = GaussSeidel(model, values)
    sweep_tolerance = tolerance * (1 - model.gamma) / 2
    evaluation_period = 10 + int(model.states**0.5 / 10)  # about the cost of one linear solve
    while True:
        for _ in range(evaluation_period):
            values = gauss_seidel.improve_values(values, GAUSS_SEIDEL_SWEEPS, sweep_tolerance)
            backup = _compute_backup(model, values)
            yield backup
        rows = np.arange(model.states) * model.actions + backup.policy
        values = compute_values(model.entries[rows], model.R.take(rows), model.gamma, guess=values)


def solve_adaptively(model: Model, tolerance: float | None, max_iterations: int) -> PlanningResult:
    """Solve an MDP by the sequence of methods that suits it. `MDP.solve` documents the arguments."""
    if model.gamma == 1:
        return policy_iteration(model, max_iterations=max_iterations)
    backups = _generate_adaptive_backups(model, _resolve_tolerance(model, tolerance))
    return _iterate_to_tolerance(model, backups, tolerance, max_iterations)
