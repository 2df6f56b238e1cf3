"""Markov decision processes and exact policy evaluation."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from ctrl_rl.tabular import checks, planning
from ctrl_rl.tabular.chains import MRP
from ctrl_rl.tabular.matrices import Array, scale_rows
from ctrl_rl.tabular.model import Model
from ctrl_rl.tabular.sampling import Episodes, sample_episodes
from ctrl_rl.tabular.transient import compute_values, compute_visits


@dataclass(frozen=True)
class Evaluation:
    """The value functions of one policy.

    Attributes:
        values: V, shape (S,).
        action_values: Q, shape (S, A), with −∞ for unavailable actions.
        advantages: Q − V, shape (S, A), with 0 for unavailable actions.
        objective: J = ρ₀·V, the expected return from the initial distribution ρ₀.
    """

    values: Array
    action_values: Array
    advantages: Array
    objective: float


@dataclass(frozen=True)
class Moments:
    """The mean and variance of a random quantity X, conditional on the state and the action.

    Args:
        mean: E[X | s, a], shape (S, A).
        variance: Var[X | s, a], shape (S, A).
    """

    mean: Array
    variance: Array


class MDP(Model):
    """A finite Markov decision process with S states and A actions, whose return Σₜ γᵗ rₜ is maximized.

    A state is terminal if it is absorbing with reward 0 under every available action. A policy is given as
    probabilities of shape (S, A), an action for each state, a `Softmax`, or None for the uniform policy.
    The arrays are not copied, so they must not be modified afterwards.

    Args:
        P: Transition probabilities, shape (S, A, S), or dense or sparse of shape (S·A, S) with the row
            s·A + a. A row whose sum is within 1e-5 of 1 is rescaled. A sparse matrix is never made dense.
        R: Expected rewards of shape (S, A) or (S·A,), or one number. A sparse matrix of P's shape, or an
            array of shape (S, A, S), gives a reward for each transition. R[s, a] = −∞ makes a unavailable.
        gamma: The discount factor γ, from 0 to 1. With 1, episodes must terminate.
        start: The initial distribution ρ₀: probabilities of shape (S,), a state, or None for uniform.
        available: Mask of the available actions, shape (S, A). By default, all. The row of P of an
            unavailable action may be empty.

    Attributes:
        P: Transition probabilities, shape (S·A, S).
        R: Expected rewards, shape (S, A), with 0 for unavailable actions.
        states: S.
        actions: A.
        shape: (S, A).
        gamma: γ.
        start: ρ₀, shape (S,).
        available: Mask of the available actions, shape (S, A).

    Raises:
        InputError: A shape or value is invalid, or a state has no available action.
    """

    def solve(
        self, tolerance: float | None = None, max_iterations: int = planning.MAX_ITERATIONS
    ) -> planning.PlanningResult:
        """Solve the Bellman optimality equation V(s) = maxₐ [R(s, a) + γ Σₛ' P(s'|s, a) V(s')].

        The method is chosen from the model's size, sparsity and mixing rate. With γ = 1 it is policy
        iteration, and `tolerance` is not used.

        Args:
            tolerance: The largest error in any value. The default is 1e-6·min(1, max |R|), or the
                resolution of float64 if that is coarser.
            max_iterations: The largest number of Bellman backups.

        Returns:
            The optimal `values` and a greedy `policy`, both of shape (S,), the number of `iterations`, and
            an `error_bound` on the values.

        Raises:
            NotConverged: The tolerance was not reached in `max_iterations`, or float64 cannot resolve it.
            InputError: γ = 1, and from some state no policy terminates or never terminating is optimal.
        """
        return planning.solve_adaptively(self, tolerance, max_iterations)

    def evaluate(self, policy: Any) -> Evaluation:
        """Evaluate a policy exactly: V = (I − γP_π)⁻¹R_π, Q = R + γPV and A = Q − V.

        Args:
            policy: Probabilities of shape (S, A), actions of shape (S,), a `Softmax`, or None for uniform.

        Returns:
            The `values` of shape (S,), the `action_values` and `advantages` of shape (S, A), and the
            `objective` J = ρ₀·V.

        Raises:
            InputError: γ = 1, and from some state the policy never terminates.
        """
        values = self.accumulate(policy, self.R)
        action_values = self.backup(values)
        advantages = np.where(self.available, action_values - values[:, None], 0)
        return Evaluation(values, action_values, advantages, float(self.start @ values))

    def accumulate(self, policy: Any, amounts: Array, gamma: float | None = None) -> Array:
        """Return E[Σₜ γᵗ c(sₜ, aₜ) | s₀ = s], the value function of a cumulant c.

        Args:
            policy: Probabilities of shape (S, A), actions of shape (S,), a `Softmax`, or None for uniform.
            amounts: The cumulant c, shape (S, A) or (S, A, K).
            gamma: The discount factor. By default, the model's.

        Returns:
            The expected discounted sums, shape (S,) or (S, K).
        """
        policy_matrix = self.make_policy_matrix(self.probabilities(policy))
        state_amounts = policy_matrix @ amounts.reshape(-1, *amounts.shape[2:])
        if gamma is None:
            gamma = self.gamma
        return compute_values(policy_matrix @ self.P, state_amounts, gamma, self.terminal)

    def under(self, policy: Any) -> MRP:
        """Return the reward process that a policy induces on the states.

        Args:
            policy: Probabilities of shape (S, A), actions of shape (S,), a `Softmax`, or None for uniform.

        Returns:
            The process with P_π(s, s') = Σₐ π(a|s) P(s'|s, a) and R_π(s) = Σₐ π(a|s) R(s, a).
        """
        policy_matrix = self.make_policy_matrix(self.probabilities(policy))
        return MRP(policy_matrix @ self.P, policy_matrix @ self.R.ravel(), self.gamma, self.start)

    def pairs_under(self, policy: Any) -> MRP:
        """Return the reward process that a policy induces on the state-action pairs s·A + a.

        Args:
            policy: Probabilities of shape (S, A), actions of shape (S,), a `Softmax`, or None for uniform.

        Returns:
            The process with S·A states and the transition probabilities P(s'|s, a) π(a'|s'). Its values are
            Q. An unavailable pair is terminal.
        """
        policy_matrix = self.make_policy_matrix(self.probabilities(policy))
        availability = self.available.ravel().astype(float)
        P = scale_rows(self.entries @ policy_matrix, availability) + sparse.diags_array(1 - availability)
        return MRP(P, self.R.ravel(), self.gamma, policy_matrix.T @ self.start)

    def path_probability(self, policy: Any, states: ArrayLike, actions: ArrayLike) -> float:
        """Return the probability of the trajectory s₀, a₀, s₁, …, sₙ.

        Args:
            policy: Probabilities of shape (S, A), actions of shape (S,), a `Softmax`, or None for uniform.
            states: s₀ to sₙ, shape (n + 1,).
            actions: a₀ to aₙ₋₁, shape (n,).

        Returns:
            ρ₀(s₀) ∏ₜ π(aₜ|sₜ) P(sₜ₊₁|sₜ, aₜ).
        """
        states = checks.to_indices("states", states, self.states)
        actions = checks.to_indices("actions", actions, self.actions)
        checks.to_finite_array("actions", actions, (len(states) - 1,))
        if len(actions) == 0:
            return float(self.start[states[0]])
        action_probabilities = self.probabilities(policy)[states[:-1], actions]
        transition_probabilities = self.P[states[:-1] * self.actions + actions, states[1:]]
        return float(self.start[states[0]] * np.prod(action_probabilities * transition_probabilities))

    def occupancy(self, policy: Any, first: tuple[int, int] | None = None) -> Array:
        """Return the discounted occupancy measure ρ(s, a) = (1 − γ) Σₜ γᵗ Pr(sₜ = s, aₜ = a).

        Args:
            policy: Probabilities of shape (S, A), actions of shape (S,), a `Softmax`, or None for uniform.
            first: The pair (s₀, a₀). By default it is sampled from `start` and the policy.

        Returns:
            ρ, shape (S, A). It sums to 1.

        Raises:
            InputError: γ = 1.
        """
        probabilities = self.probabilities(policy)
        gamma = self.gamma
        checks.check_discounted(gamma)
        P_policy = self.make_policy_matrix(probabilities) @ self.P
        if first is None:
            return (1 - gamma) * compute_visits(P_policy, self.start, gamma)[:, None] * probabilities
        state = checks.to_indices("first", first[0], self.states)
        action = checks.to_indices("first", first[1], self.actions)
        first_visit = np.zeros(self.shape)
        first_visit[state, action] = 1
        next_distribution = self.P.T @ first_visit.ravel()
        next_visits = compute_visits(P_policy, next_distribution, gamma)[:, None] * probabilities
        return np.asarray((1 - gamma) * (first_visit + gamma * next_visits))

    def td_error_moments(self, values: ArrayLike) -> Moments:
        """Return the moments of the TD error δ = r + γV(s') − V(s), given the state and the action.

        Args:
            values: Any estimate V, shape (S,).

        Returns:
            The `mean` and `variance`, each of shape (S, A). For a policy's true V, the mean is its advantage.
        """
        values = checks.to_finite_array("values", values, (self.states,))
        td_targets = self.entry_rewards + self.gamma * values[self.entries.indices]
        td_errors = td_targets - values[self.entry_rows // self.actions]
        mean = self.average_over_successors(td_errors)
        variance = self.average_over_successors((td_errors - mean.ravel()[self.entry_rows]) ** 2)
        return Moments(mean, variance)

    def return_moments(self, policy: Any) -> Moments:
        """Return the moments of the return G = Σₜ γᵗ rₜ, given the first state and action.

        The TD errors δ of the true V are uncorrelated, so Var G = Var δ₀ + E Σ_{t≥1} γ²ᵗ δₜ².

        Args:
            policy: Probabilities of shape (S, A), actions of shape (S,), a `Softmax`, or None for uniform.

        Returns:
            The `mean`, which is Q, and the `variance`, each of shape (S, A) with 0 for unavailable actions.
        """
        values = self.accumulate(policy, self.R)
        td_moments = self.td_error_moments(values)
        state_variances = self.accumulate(policy, td_moments.mean**2 + td_moments.variance, self.gamma**2)
        variance = td_moments.variance + self.gamma**2 * (self.P @ state_variances).reshape(self.shape)
        return Moments((td_moments.mean + values[:, None]) * self.available, variance * self.available)

    def sample(self, policy: Any, episodes: int, steps: int, seed: Any = 0) -> Episodes:
        """Sample episodes from the initial distribution under a policy.

        Args:
            policy: Probabilities of shape (S, A), actions of shape (S,), a `Softmax`, or None for uniform.
            episodes: The number of episodes.
            steps: The number of steps after which an episode is truncated.
            seed: An integer or a numpy Generator.

        Returns:
            The `states`, shape (steps + 1, episodes), and the `actions`, `rewards` and the masks `running`
            and `terminated`, shape (steps, episodes).
        """
        probabilities = self.probabilities(policy)
        return sample_episodes(self.sampling_tables, probabilities, self.gamma, episodes, steps, seed)
