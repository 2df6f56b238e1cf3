"""Exact gradients of a policy's objective J = ρ₀·V. The score of a policy is h = ∇ log π."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from ctrl_rl.errors import InputError
from ctrl_rl.tabular import checks
from ctrl_rl.tabular.matrices import Array
from ctrl_rl.tabular.mdp import MDP
from ctrl_rl.tabular.policies import Softmax
from ctrl_rl.tabular.transient import compute_visits


def _compute_discounted_visits(mdp: MDP, policy: Any) -> Array:
    """Return Σₜ γᵗ Pr(sₜ = s) before termination. Unlike the occupancy measure, it exists for γ = 1."""
    P_policy = mdp.make_policy_matrix(mdp.probabilities(policy)) @ mdp.P
    return np.where(mdp.terminal, 0, compute_visits(P_policy, mdp.start, mdp.gamma, mdp.terminal))


def _compute_action_values(mdp: MDP, policy: Any) -> Array:
    """Return Q, with 0 for unavailable actions."""
    return np.where(mdp.available, mdp.evaluate(policy).action_values, 0)


def functional_derivative(mdp: MDP, policy: Any) -> Array:
    """Return ∂J/∂π(a|s) = d(s)·Q(s, a), without the constraint that the probabilities sum to 1.

    d(s) = Σₜ γᵗ Pr(sₜ = s) is the discounted number of visits before termination.

    Args:
        mdp: The decision process.
        policy: Probabilities of shape (S, A), actions of shape (S,), a `Softmax`, or None for uniform.

    Returns:
        The derivatives, shape (S, A), with 0 for terminal states and unavailable actions.
    """
    return np.asarray(_compute_discounted_visits(mdp, policy)[:, None] * _compute_action_values(mdp, policy))


def policy_gradient(
    mdp: MDP, policy: Softmax, form: Literal["advantage", "q", "occupancy", "values"] = "advantage"
) -> Array:
    """Return ∇J = Σ d(s) π(a|s) Q(s, a) h(s, a), with d(s) = Σₜ γᵗ Pr(sₜ = s) and h = ∇ log π.

    Args:
        mdp: The decision process.
        policy: The policy, with the parameters θ.
        form: One of four equal expressions. `q` is the one above, and `advantage` replaces Q by Q − V.
            `occupancy` is R·∇ρ/(1 − γ), which needs γ < 1, and `values` is ρ₀·∇V. The last two take a
            linear solve for each parameter.

    Returns:
        ∇J, with θ's shape.
    """
    if form == "occupancy":
        gradient = np.tensordot(mdp.R, occupancy_gradient(mdp, policy), 2) / (1 - mdp.gamma)
    elif form == "values":
        gradient = mdp.start @ value_gradient(mdp, policy)
    elif form in ("advantage", "q"):
        payoffs = _compute_action_values(mdp, policy) if form == "q" else mdp.evaluate(policy).advantages
        pair_visits = _compute_discounted_visits(mdp, policy)[:, None] * policy.probabilities
        gradient = policy.sum_scores(pair_visits * payoffs)
    else:
        raise InputError(f"form must be advantage, q, occupancy or values, not {form!r}.")
    return np.asarray(gradient.reshape(policy.theta.shape))


def value_gradient(mdp: MDP, policy: Softmax) -> Array:
    """Return the Jacobian of V, which solves the Bellman equation ∇V = E_π[Q ∇ log π] + γP_π∇V.

    Args:
        mdp: The decision process.
        policy: The policy, with the parameters θ.

    Returns:
        ∇V, shape (S, θ.size).
    """
    return mdp.accumulate(policy, _compute_action_values(mdp, policy)[..., None] * policy.scores())


def occupancy_gradient(mdp: MDP, policy: Softmax) -> Array:
    """Return the Jacobian of the occupancy measure, which solves ∇ρ = ρ ∇ log π + γπ·(Pᵀ∇ρ).

    Args:
        mdp: The decision process, with γ < 1.
        policy: The policy, with the parameters θ.

    Returns:
        ∇ρ, shape (S, A, θ.size).
    """
    score_term = mdp.occupancy(policy)[..., None] * policy.scores()
    inflow = mdp.gamma * (mdp.P.T @ score_term.reshape(-1, policy.theta.size))
    state_gradients = compute_visits(mdp.make_policy_matrix(policy.probabilities) @ mdp.P, inflow, mdp.gamma)
    return np.asarray(score_term + policy.probabilities[..., None] * state_gradients[:, None])


def optimal_baseline(mdp: MDP, policy: Softmax) -> Array:
    """Return b = E_π[‖h‖²Q] / E_π‖h‖², which minimizes the variance of (Q − b)h, with h = ∇ log π.

    Args:
        mdp: The decision process.
        policy: The policy.

    Returns:
        b, shape (S,), with 0 where the score h is always 0. In general it differs from V.
    """
    weights = policy.probabilities * policy.squared_score_norms()
    totals = weights.sum(1)
    return np.asarray(
        (weights * _compute_action_values(mdp, policy)).sum(1) / np.where(totals > 0, totals, 1)
    )


def directional_derivative(
    function: Callable[[Array], float], point: ArrayLike, direction: ArrayLike, step: float = 1e-5
) -> float:
    """Approximate a directional (Gâteaux) derivative by a central difference.

    Args:
        function: f, which maps an array to a number.
        point: x, of any shape.
        direction: v, with the shape of `point`. It is not normalized.
        step: The finite-difference step ε.

    Returns:
        [f(x + εv) − f(x − εv)] / 2ε.
    """
    point = checks.to_finite_array("point", point)
    offset = step * checks.to_finite_array("direction", direction, point.shape)
    return (function(point + offset) - function(point - offset)) / (2 * step)


def finite_differences(function: Callable[[Array], float], point: ArrayLike, step: float = 1e-5) -> Array:
    """Approximate a gradient by the central differences [f(x + εeᵢ) − f(x − εeᵢ)] / 2ε.

    Args:
        function: f, which maps an array to a number.
        point: x, of any shape.
        step: The finite-difference step ε.

    Returns:
        ∇f(x), with the shape of `point`.
    """
    shape = np.shape(point)
    size = np.size(point)
    unit_vectors = (np.eye(1, size, index).reshape(shape) for index in range(size))
    return np.reshape(
        [directional_derivative(function, point, vector, step) for vector in unit_vectors], shape
    )
