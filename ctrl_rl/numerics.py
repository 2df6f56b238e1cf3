"""Formulas that tabular and deep agents have in common. Each takes numpy arrays or torch tensors alike."""

import math
from collections.abc import Callable
from typing import Any

MIN_CURVATURE = 1e-30
BACKTRACKING_FACTOR = 0.7
MAX_BACKTRACKING_STEPS = 60


def discount_rate(gamma: float, dt: float) -> float:
    """Convert a discount per step to a discount rate.

    Args:
        gamma: The discount factor γ of one step, in (0, 1].
        dt: The duration of a step, in seconds.

    Returns:
        The rate α per second, such that γ = exp(−α dt).
    """
    return -math.log(gamma) / dt


def compute_discounted_sums[Values: Any](terms: Values, decay: Any) -> Values:
    """Solve total[t] = terms[t] + decay[t]·total[t + 1] along the first axis.

    Args:
        terms: Shape (time, ...).
        decay: One number, or an array of the same shape.

    Returns:
        The totals, shape (time, ...).
    """
    total: Values = terms * 1.0
    decay = decay + 0.0 * terms
    span = 1
    # A scan by doubling: log₂(time) array operations in place of a loop over time.
    while span < len(total):
        total[:-span] = total[:-span] + decay[:-span] * total[span:]
        decay[:-span] = decay[:-span] * decay[span:]
        span *= 2
    return total


def compute_gae[Values: Any](
    reward: Values,
    value: Values,
    next_value: Values,
    terminated: Any,
    ended: Any,
    gamma: float,
    lam: float,
) -> Values:
    """Return generalized advantage estimates. All arrays have shape (time, ...).

    Args:
        reward: The reward of each step.
        value: V before each step.
        next_value: V after each step, before any reset.
        terminated: 1 where the next state is terminal, which cuts the bootstrap.
        ended: 1 where the episode was terminated or truncated, which cuts the trace.
        gamma: The discount factor.
        lam: The trace decay λ.
    """
    td_errors: Values = reward + gamma * (1 - terminated) * next_value - value
    return compute_discounted_sums(td_errors, gamma * lam * (1 - ended))


def compute_clipped_surrogate[Values: Any](ratio: Values, advantage: Values, clip: float) -> Values:
    """Return PPO's objective for each sample: min(ρA, clip(ρ, 1 − ε, 1 + ε)A).

    Args:
        ratio: ρ, the probability of the action under the new policy over that under the old one.
        advantage: A, of the same shape.
        clip: ε.
    """
    objective: Values = (ratio * advantage).clip(max=ratio.clip(1 - clip, 1 + clip) * advantage)
    return objective


def solve_conjugate_gradients[Values: Any](
    multiply: Callable[[Values], Values], target: Values, iterations: int, tolerance: float = 1e-10
) -> Values:
    """Solve Fx = target for a positive semidefinite F. Of many solutions, return the one of least norm.

    Args:
        multiply: Maps a vector v to Fv.
        target: The right-hand side, shape (size,).
        iterations: The largest number of products with F.
        tolerance: The residual norm at which to stop, relative to that of `target`.
    """
    solution: Values = target * 0
    residual = target
    direction = target
    initial_squared_norm = target @ target
    squared_norm = initial_squared_norm
    for _ in range(iterations):
        if not squared_norm > tolerance**2 * initial_squared_norm:
            break
        product = multiply(direction)
        curvature = direction @ product
        if not curvature > 0:
            break
        step_size = squared_norm / curvature
        solution = solution + step_size * direction
        residual = residual - step_size * product
        previous_squared_norm = squared_norm
        squared_norm = residual @ residual
        direction = residual + squared_norm / previous_squared_norm * direction
    return solution


def compute_trust_region_scale(curvature: float, max_kl: float) -> float:
    """Return the factor on a step d that makes the KL divergence's quadratic model equal `max_kl`.

    Args:
        curvature: dᵀFd, with the Fisher matrix F.
        max_kl: The size of the trust region, in nats.
    """
    return math.sqrt(2 * max_kl / curvature) if curvature > MIN_CURVATURE else 0.0


def search_step_fraction(evaluate_step: Callable[[float], tuple[float, float]], max_kl: float) -> float:
    """Run TRPO's backtracking line search.

    Args:
        evaluate_step: Maps a fraction of the step to the surrogate's improvement and the KL divergence.
        max_kl: The size of the trust region, in nats.

    Returns:
        The largest fraction tried that improves the surrogate within the trust region, or else 0.
    """
    for index in range(MAX_BACKTRACKING_STEPS):
        fraction = BACKTRACKING_FACTOR**index
        improvement, kl = evaluate_step(fraction)
        if improvement > 0 and kl <= max_kl:
            return fraction
    return 0.0
