"""Markov chains and Markov reward processes."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import matrix_power

from ctrl_rl.errors import InputError
from ctrl_rl.tabular import checks
from ctrl_rl.tabular.matrices import Array, Matrix, find_shortest_path_successors
from ctrl_rl.tabular.model import Model, RewardFunction
from ctrl_rl.tabular.sampling import Episodes, sample_episodes
from ctrl_rl.tabular.transient import TransientChain, compute_values, compute_visits

REFERENCE_SEARCH_STEPS = 8
"""The steps of power iteration that select a likely reference state in each recurrent class."""


class MarkovChain:
    """A finite Markov chain with S states, in discrete time.

    Args:
        P: P[s, s'] is the probability of a transition from s to s'. Dense or sparse, shape (S, S). A row
            whose sum is within 1e-5 of 1 is rescaled. It is not copied, so it must not be modified.
        start: The initial distribution ρ₀: probabilities of shape (S,), a state, or None for uniform.

    Attributes:
        P: The transition matrix, shape (S, S).
        states: S.
        start: ρ₀, shape (S,).

    Raises:
        InputError: P is not a square stochastic matrix, or `start` is not a distribution.
    """

    def __init__(self, P: Any, start: Any = None) -> None:
        self._set_model(P, 0.0, 1.0, start)

    def _set_model(self, P: Any, R: Any, gamma: float, start: Any) -> None:
        """Store the chain as a decision process with one action."""
        P = checks.to_matrix("P", P)
        if P.ndim != 2 or P.shape[0] != P.shape[1]:
            raise InputError(f"P has shape {P.shape}, but must be square.")
        R = checks.to_matrix("R", R)
        if R.ndim == 2 and not sparse.issparse(R):
            R = R[:, None]
        self.model = Model(P, R, gamma, start=start)
        self.P = self.model.P
        self.states = self.model.states
        self.start = self.model.start

    def path_probability(self, path: ArrayLike) -> float:
        """Return the probability of the sample path s₀, s₁, …, sₙ.

        Args:
            path: The states, shape (n + 1,).

        Returns:
            ρ₀(s₀) ∏ₜ P[sₜ, sₜ₊₁].
        """
        states = checks.to_indices("path", path, self.states)
        probability = self.start[states[0]]
        if len(states) > 1:
            probability = probability * np.prod(self.P[states[:-1], states[1:]])
        return float(probability)

    def marginal(self, steps: int) -> Array:
        """Return the distribution of the state after k steps.

        Args:
            steps: k, at least 0.

        Returns:
            (Pᵀ)ᵏρ₀, shape (S,).
        """
        return _apply_matrix_power(self.P.T, self.start, steps)

    def expectation(self, function: ArrayLike, steps: int) -> Array:
        """Return E[f(sₖ) | s₀ = s] for each state s.

        Args:
            function: f, shape (S,).
            steps: k, at least 0.

        Returns:
            Pᵏf, shape (S,).
        """
        function = checks.to_finite_array("function", function, (self.states,))
        return _apply_matrix_power(self.P, function, steps)

    def kernel(self, steps: int) -> Matrix:
        """Return the k-step transition matrix.

        Args:
            steps: k, at least 0.

        Returns:
            Pᵏ, shape (S, S). It is sparse if P is.
        """
        compute_power = matrix_power if sparse.issparse(self.P) else np.linalg.matrix_power
        return compute_power(self.P, checks.to_count("steps", steps, 0))

    def stationary(self) -> Array:
        """Return the long-run fraction of time in each state, a distribution p with p = Pᵀp.

        The chain may be periodic or reducible. With several recurrent classes, the result depends on `start`.

        Returns:
            p, shape (S,), with a small relative error in every entry.

        Raises:
            NotConverged: The chain is too large for elimination and mixes too slowly for iteration.
        """
        edges = sparse.coo_array(self.P > 0)
        class_count, labels = connected_components(edges, connection="strong")
        leaves_class = labels[edges.row] != labels[edges.col]
        is_closed_class = np.bincount(labels[edges.row], leaves_class, class_count) == 0
        is_recurrent = is_closed_class[labels]
        class_probabilities = is_closed_class.astype(float)
        if np.count_nonzero(is_closed_class) > 1:
            arrivals = compute_visits(self.P, self.start, 1.0, is_recurrent)
            class_probabilities = np.bincount(labels, np.where(is_recurrent, arrivals, 0))

        # Within a class, p is proportional to the expected visits between two returns to a reference state.
        # A likely state has a short return time, which makes the equations better conditioned.
        likelihoods = _apply_matrix_power(self.P.T, np.ones(self.states), REFERENCE_SEARCH_STEPS)
        order = np.argsort(-likelihoods, kind="stable")
        _, first_in_class = np.unique(labels[order], return_index=True)
        is_reference = np.zeros(self.states, bool)
        is_reference[order[first_in_class[is_closed_class]]] = True
        excursions = TransientChain.from_probabilities(self.P, is_final=is_reference)
        visits = excursions.compute_extended_visits(self.P.T @ is_reference.astype(float))[is_recurrent]

        labels = labels[is_recurrent]
        fractions = (visits / visits.sum_by_group(labels, class_count)[labels]).to_floats()
        distribution = np.zeros(self.states)
        distribution[is_recurrent] = fractions * class_probabilities[labels]
        return distribution

    def hitting_probability(self, targets: ArrayLike) -> Array:
        """Return the probability of ever visiting a target, from each state.

        It is the minimal nonnegative solution of h = Ph outside the targets, with h = 1 on them.

        Args:
            targets: The indices of the target states.

        Returns:
            h, shape (S,), with a small relative error in every entry.

        Raises:
            NotConverged: The chain is too large for elimination and mixes too slowly for iteration.
        """
        is_target = np.zeros(self.states, bool)
        is_target[checks.to_indices("targets", targets, self.states)] = True
        has_no_path = find_shortest_path_successors(self.P, is_target) < 0
        chain = TransientChain.from_probabilities(self.P, is_final=has_no_path | is_target)
        return chain.compute_values(is_target.astype(float)).clip(max=1)

    def discounted_kernel(self, gamma: float) -> Array:
        """Return T = (1 − γ) Σₖ γᵏ Pᵏ⁺¹, the transition matrix over a geometric number of steps K ≥ 1.

        Args:
            gamma: The discount factor γ, at least 0 and below 1.

        Returns:
            T, dense, shape (S, S).
        """
        checks.check_size("The dense kernel", self.states, self.states)
        checks.check_discounted(gamma)
        P = self.P.toarray() if sparse.issparse(self.P) else self.P
        return (1 - gamma) * compute_values(P, P, gamma)

    def discounted_expectation(self, function: ArrayLike, gamma: float) -> Array:
        """Return Tf = (1 − γ) Σₖ γᵏ Pᵏ⁺¹f without forming the discounted kernel T.

        Args:
            function: f, shape (S,).
            gamma: The discount factor γ, at least 0 and below 1.

        Returns:
            Tf, shape (S,).
        """
        checks.check_discounted(gamma)
        return (1 - gamma) * compute_values(self.P, self.expectation(function, 1), gamma)

    def sample(self, episodes: int, steps: int, seed: Any = 0) -> Episodes:
        """Sample paths from the initial distribution.

        Args:
            episodes: The number of episodes.
            steps: The number of steps after which an episode is truncated.
            seed: An integer or a numpy Generator.

        Returns:
            The `states`, shape (steps + 1, episodes), and the `rewards` and the masks `running` and
            `terminated`, shape (steps, episodes). The `actions` are all 0.
        """
        model = self.model
        probabilities = model.probabilities(None)
        return sample_episodes(model.sampling_tables, probabilities, model.gamma, episodes, steps, seed)


class MRP(MarkovChain):
    """A Markov reward process: a Markov chain with rewards and a discount factor.

    Args:
        P: The transition matrix, dense or sparse, shape (S, S).
        R: The reward on leaving each state, shape (S,), or on each transition, shape (S, S).
        gamma: The discount factor γ, from 0 to 1.
        start: The initial distribution ρ₀: probabilities of shape (S,), a state, or None for uniform.

    Attributes:
        R: The expected reward on leaving each state, shape (S,).
        gamma: γ.

    Raises:
        InputError: A shape or value is invalid.
    """

    def __init__(self, P: Any, R: Any, gamma: float, start: Any = None) -> None:
        self._set_model(P, R, gamma, start)
        self.R = self.model.R[:, 0]
        self.gamma = self.model.gamma

    @classmethod
    def with_terminal_rewards(cls, P: Any, rewards: dict[int, float], gamma: float) -> MRP:
        """Build the process whose only rewards are received on entering absorbing states.

        Args:
            P: The transition matrix, dense or sparse, shape (S, S).
            rewards: The reward R* on entering each absorbing state s*.
            gamma: The discount factor γ, from 0 to 1.

        Returns:
            A process with V(s) = Σ R*·(T[s, s*] − 1{s = s*}), where T is the discounted kernel.

        Raises:
            InputError: A key of `rewards` is not an absorbing state.
        """
        chain = MarkovChain(P)
        terminal_rewards = np.zeros(chain.states)
        terminal_rewards[_to_absorbing_states(chain, list(rewards))] = list(rewards.values())
        return cls._from_reward_function(
            chain,
            lambda state, _, next_state, __: terminal_rewards[next_state] - terminal_rewards[state],
            gamma,
        )

    @classmethod
    def with_constant_reward(cls, P: Any, reward: float, terminals: ArrayLike, gamma: float) -> MRP:
        """Build the process with a constant reward on each transition that does not enter a terminal state.

        Args:
            P: The transition matrix, dense or sparse, shape (S, S).
            reward: The constant R.
            terminals: The indices of the terminal states s*, which must be absorbing.
            gamma: The discount factor γ, from 0 to 1.

        Returns:
            A process with V(s) = R·(1 − Σ T[s, s*])/(1 − γ), where T is the discounted kernel.

        Raises:
            InputError: One of `terminals` is not an absorbing state.
        """
        chain = MarkovChain(P)
        terminal_states = _to_absorbing_states(chain, terminals)
        return cls._from_reward_function(
            chain,
            lambda _, __, next_state, ___: np.where(np.isin(next_state, terminal_states), 0, reward),
            gamma,
        )

    @classmethod
    def _from_reward_function(cls, chain: MarkovChain, reward: RewardFunction, gamma: float) -> MRP:
        entries = chain.model.entries
        entry_rewards = chain.model.with_rewards(reward).entry_rewards
        R = sparse.csr_array((entry_rewards, entries.indices, entries.indptr), entries.shape)
        return cls(chain.P, R, gamma)

    def values(self, horizon: int | None = None) -> Array:
        """Return the expected discounted return from each state, V = Σ_{k<N} γᵏPᵏR.

        Args:
            horizon: The number of rewards N. None is the infinite horizon, with V = (I − γP)⁻¹R.

        Returns:
            V, shape (S,).

        Raises:
            InputError: The horizon is infinite, γ = 1, and from some state the process never terminates.
        """
        if horizon is None:
            return compute_values(self.P, self.R, self.gamma, self.model.terminal)
        values = np.zeros(self.states)
        for _ in range(checks.to_count("horizon", horizon, 0)):
            values = self.model.backup(values)[:, 0]
        return values


def _to_absorbing_states(chain: MarkovChain, states: ArrayLike) -> Array:
    indices = np.atleast_1d(checks.to_indices("The terminal states", states, chain.states))
    nonabsorbing = indices[~chain.model.terminal[indices]]
    if len(nonabsorbing) > 0:
        raise InputError(f"State {nonabsorbing[0]} is not absorbing, so it cannot be terminal.")
    return indices


def _apply_matrix_power(matrix: Matrix, vector: Array, steps: int) -> Array:
    for _ in range(checks.to_count("steps", steps, 0)):
        vector = matrix @ vector
    return vector
