"""The discounted periodic Riccati recursion, within a trust region around the present gains."""

import math

import numpy as np

from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.solvers.periodic_lqr.models import PeriodicModel

HORIZON_TIME_CONSTANTS = 3.0
"""The recursion runs for this many multiples of 1 / (1 − discount) steps."""
MIN_STEP_PENALTY = 1e-2
MAX_STEP_PENALTY = 1e5
BISECTION_COUNT = 7
STABILIZING_STEP_FACTOR = 2.0
"""A step toward gains that stabilize the model may be this many times the size of the trust region."""


def _add_gain_penalty(cost: Array, gains: Array, weight: float) -> Array:
    """Return `cost` plus the quadratic form of weight·‖u − gains·x‖² in (x, u)."""
    identity = np.broadcast_to(np.eye(gains.shape[1]), (len(gains), gains.shape[1], gains.shape[1]))
    deviation = np.concatenate([-gains, identity], -1)
    return np.asarray(cost + weight * deviation.mT @ deviation)


def _list_backward_phases(next_phases: Array, discount: float) -> list[int]:
    """Return the phases in an order that passes backward through each cycle for the whole horizon."""
    horizon = math.ceil(HORIZON_TIME_CONSTANTS / (1 - discount))
    previous_phases = np.argsort(next_phases)
    order: list[int] = []
    for phase in range(len(next_phases)):
        if phase not in order:
            for _ in range(max(horizon, 2 * len(next_phases))):
                order.append(phase)
                phase = int(previous_phases[phase])
    return order


def solve_riccati(
    dynamics: Array, cost: Array, next_phases: Array, discount: float, gains: Array | None = None
) -> tuple[Array, Array]:
    """Return P and K, for the cost-to-go xᵀP[phase]x of the input u = K[phase]·x.

    Args:
        dynamics: [A B] for each phase, shape (phase_count, state_size, state_size + input_size).
        cost: The quadratic form of a step's cost in (x, u), for each phase.
        next_phases: The successor of each phase. It is a permutation.
        discount: Per step, below 1.
        gains: If given, these gains are evaluated. Otherwise the optimal ones are found.

    Returns:
        P, shape (phase_count, state_size, state_size), and K, shape (phase_count, input_size, state_size).
    """
    phase_count, state_size, size = dynamics.shape
    P = np.zeros((phase_count, state_size, state_size))
    K = np.zeros((phase_count, size - state_size, state_size)) if gains is None else gains
    identity = np.eye(state_size)
    for phase in _list_backward_phases(next_phases, discount):
        Q = cost[phase] + discount * dynamics[phase].T @ P[next_phases[phase]] @ dynamics[phase]
        if gains is None:
            K[phase] = -np.linalg.solve(Q[state_size:, state_size:], Q[state_size:, :state_size])
        closed_loop = np.vstack([identity, K[phase]])
        value = closed_loop.T @ Q @ closed_loop
        P[phase] = (value + value.T) / 2
    return P, K


def compute_feedforward(model: PeriodicModel, gains: Array, reference_size: int) -> Array:
    """Return the gains of the best prediction of the input `gains`·x from the reference alone."""
    state_size = gains.shape[-1]
    reference = slice(state_size - reference_size, state_size)
    reference_moments = model.moments[:, reference, reference]
    feedforward = np.zeros_like(gains)
    cross_moments = gains @ model.moments[:, :state_size, reference]
    feedforward[..., reference] = cross_moments @ np.linalg.pinv(reference_moments, 1e-6, hermitian=True)
    return np.where(model.is_fitted[:, None, None], feedforward, gains)


def improve_gains(
    model: PeriodicModel,
    gains: Array,
    next_phases: Array,
    discount: float,
    reference_size: int,
    feedback_weight: float,
    max_mean_squared_change: float,
) -> Array:
    """Return the optimal gains of `model`, under a penalty that limits the change from `gains`.

    Args:
        model: Fitted to rollouts of `gains`. A phase without a model keeps its gains.
        gains: The present K, shape (phase_count, input_size, state_size).
        next_phases: The successor of each phase.
        discount: Per step.
        reference_size: Number of last entries of x that depend only on the command.
        feedback_weight: The cost of the squared difference between the input and its feedforward part. It
            keeps the gains low enough for what the linear model misses.
        max_mean_squared_change: The trust region: the limit on the mean of ‖Δu‖² over the samples.
    """
    state_size = gains.shape[-1]
    cost = _add_gain_penalty(model.cost, compute_feedforward(model, gains, reference_size), feedback_weight)
    dynamics = model.fitted_dynamics
    state_moments = model.moments[:, :state_size, :state_size]
    best_gains = None
    log_low = math.log(MIN_STEP_PENALTY)
    log_high = math.log(MAX_STEP_PENALTY)
    for _ in range(BISECTION_COUNT):
        log_penalty = (log_low + log_high) / 2
        penalized_cost = _add_gain_penalty(cost, gains, math.exp(log_penalty))
        candidate = solve_riccati(dynamics, penalized_cost, next_phases, discount)[1]
        candidate = np.where(model.is_fitted[:, None, None], candidate, gains)
        change = candidate - gains
        mean_squared_change = ((change @ state_moments) * change).sum((1, 2)).mean()
        if mean_squared_change <= max_mean_squared_change:
            best_gains = candidate
            log_high = log_penalty
        else:
            log_low = log_penalty
    if best_gains is not None:
        return best_gains
    # `gains` do not stabilize the model, and no penalty makes the stabilizing change small, as for a biped.
    step_fraction = STABILIZING_STEP_FACTOR * math.sqrt(max_mean_squared_change / mean_squared_change)
    return np.asarray(gains + min(1.0, step_fraction) * change)
