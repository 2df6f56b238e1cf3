"""Action penalties, potential-based shaping and Lyapunov rewards. Φ ≥ 0 is a cost, zero at the goal."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ctrl_rl.errors import InputError
from ctrl_rl.tabular import checks
from ctrl_rl.tabular.matrices import Array
from ctrl_rl.tabular.mdp import MDP


def _to_lyapunov_values(mdp: MDP, phi: ArrayLike) -> Array:
    values = checks.to_finite_array("phi", phi, (mdp.states,))
    if (values < 0).any():
        raise InputError(f"phi must be nonnegative, but it is {values.min():g} in state {values.argmin()}.")
    return values


def with_action_penalty(mdp: MDP, inputs: ArrayLike, weight: float) -> MDP:
    """Add a quadratic action penalty outside terminal states.

    Args:
        mdp: The decision process.
        inputs: The control input u of each action, shape (A,) or (A, input_dim).
        weight: The penalty weight λ.

    Returns:
        A copy with the reward r − λ‖u(a)‖².
    """
    inputs = checks.to_finite_array("inputs", inputs)
    squared_norms = (inputs.reshape(len(inputs), -1) ** 2).sum(1)
    penalties = weight * checks.to_finite_array("inputs", squared_norms, (mdp.actions,))
    return mdp.with_rewards(
        lambda state, action, _, reward: np.where(mdp.terminal[state], reward, reward - penalties[action])
    )


def shaped(mdp: MDP, potential: ArrayLike) -> MDP:
    """Apply potential-based shaping, which subtracts Ψ from V and Q and preserves the advantages.

    Args:
        mdp: The decision process.
        potential: Ψ, shape (S,). It is taken as 0 in terminal states. Ψ = −Φ rewards a decrease in Φ.

    Returns:
        A copy with the reward r + γΨ(s') − Ψ(s).
    """
    psi = np.where(mdp.terminal, 0, checks.to_finite_array("potential", potential, (mdp.states,)))
    return mdp.with_rewards(
        lambda state, _, next_state, reward: reward + mdp.gamma * psi[next_state] - psi[state]
    )


def with_increment_reward(mdp: MDP, phi: ArrayLike, keep_rewards: bool = False) -> MDP:
    """Reward the decrease in Φ. For γ < 1 this is not potential-based, and can change the optimal policy.

    Args:
        mdp: The decision process.
        phi: The Lyapunov function Φ ≥ 0, shape (S,).
        keep_rewards: Whether the increment is added to the MDP's reward, or replaces it.

    Returns:
        A copy with the reward Φ(s) − Φ(s'), plus r if `keep_rewards`.
    """
    phi_values = _to_lyapunov_values(mdp, phi)

    def compute_rewards(state: Array, _: Array, next_state: Array, reward: Array) -> Array:
        task_reward = reward if keep_rewards else 0.0
        return np.asarray(task_reward + phi_values[state] - phi_values[next_state])

    return mdp.with_rewards(compute_rewards)


def with_level_reward(mdp: MDP, phi: ArrayLike) -> MDP:
    """Penalize the value of Φ in the next state.

    Args:
        mdp: The decision process.
        phi: The Lyapunov function Φ ≥ 0, shape (S,).

    Returns:
        A copy with the reward −Φ(s').
    """
    phi_values = _to_lyapunov_values(mdp, phi)
    return mdp.with_rewards(lambda _, __, next_state, ___: -phi_values[next_state])


@dataclass(frozen=True)
class ResidualCritic:
    """The decomposition V = coefficient·Φ + residual.

    Attributes:
        coefficient: The factor of Φ.
        residual: Shape (S,).
    """

    coefficient: float
    residual: Array


def increment_critic(mdp: MDP, policy: Any, phi: ArrayLike) -> ResidualCritic:
    """Decompose the values of the increment reward as V = Φ − TΦ, with T the policy's discounted kernel.

    Args:
        mdp: The decision process, with γ < 1. Its rewards are not used.
        policy: Probabilities of shape (S, A), actions of shape (S,), a `Softmax`, or None for uniform.
        phi: The Lyapunov function Φ ≥ 0, shape (S,).

    Returns:
        The `coefficient` 1 and the `residual` −TΦ, shape (S,), which need not vanish for an optimal policy.
    """
    phi_values = _to_lyapunov_values(mdp, phi)
    return ResidualCritic(1.0, -mdp.under(policy).discounted_expectation(phi_values, mdp.gamma))


def fitted_critic(mdp: MDP, policy: Any, phi: ArrayLike) -> ResidualCritic:
    """Decompose the values of the MDP's reward as V = −cΦ + f, with the c ≥ 0 that minimizes Σ ρ(s) f(s)².

    Args:
        mdp: The decision process, with γ < 1.
        policy: Probabilities of shape (S, A), actions of shape (S,), a `Softmax`, or None for uniform.
        phi: The Lyapunov function Φ ≥ 0, shape (S,).

    Returns:
        The `coefficient` −c and the `residual` f, shape (S,).
    """
    phi_values = _to_lyapunov_values(mdp, phi)
    values = mdp.evaluate(policy).values
    state_occupancy = mdp.occupancy(policy).sum(1)
    inner_product = float(state_occupancy @ (phi_values * values))
    squared_norm = float(state_occupancy @ phi_values**2)
    scale = max(0.0, -inner_product / (squared_norm or 1))
    return ResidualCritic(-scale, values + scale * phi_values)


def residual_process(mdp: MDP, phi: ArrayLike) -> MDP:
    """Build the process whose values are the residual −TΦ of `increment_critic`.

    Args:
        mdp: The decision process.
        phi: The Lyapunov function Φ ≥ 0, shape (S,).

    Returns:
        A copy with the reward −(1 − γ)Φ(s').
    """
    return with_level_reward(mdp, (1 - mdp.gamma) * _to_lyapunov_values(mdp, phi))


def descent_action(input_matrix: ArrayLike, phi_gradient: ArrayLike, effort_weight: float) -> Array:
    """Return a = −gᵀ∇Φ/2λ, which maximizes −dΦ/dt − λ‖a‖² for ds/dt = f + ga. It is greedy, not optimal.

    Args:
        input_matrix: g, shape (..., state_dim, action_dim).
        phi_gradient: ∇Φ, shape (..., state_dim).
        effort_weight: λ, positive.

    Returns:
        The action, shape (..., action_dim).
    """
    if checks.to_float("effort_weight", effort_weight) == 0:
        raise InputError("effort_weight must be positive.")
    phi_gradient = checks.to_finite_array("phi_gradient", phi_gradient)
    input_matrix = checks.to_finite_array("input_matrix", input_matrix)
    return np.asarray(-(phi_gradient[..., None] * input_matrix).sum(-2) / (2 * effort_weight))
