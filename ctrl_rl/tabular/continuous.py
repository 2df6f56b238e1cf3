"""Finite Markov chains and decision processes in continuous time."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.linalg import expm
from scipy.sparse.linalg import expm_multiply

from ctrl_rl.errors import InputError
from ctrl_rl.tabular import checks
from ctrl_rl.tabular.matrices import Array, Matrix, scale_rows
from ctrl_rl.tabular.mdp import MDP
from ctrl_rl.tabular.planning import PlanningResult
from ctrl_rl.tabular.transient import MIN_DISCOUNT_GAP, TransientChain

JUMP_MARGIN_STDS = 10
MIN_JUMP_MARGIN = 20
"""A sample path has the mean number of jumps, plus JUMP_MARGIN_STDS standard deviations, plus this many."""


class ContinuousMDP:
    """A continuous-time MDP with S states and A actions, whose return ∫ exp(−αt) R dt is maximized.

    A continuous-time Markov chain is the case of one action: `rates` of shape (S, S), `R` of shape (S,), and
    None for the policy. All times and rates use one unit of time.

    Args:
        rates: rates[s, a, s'] is the rate of jumps from s to s' under a. Shape (S, A, S), or dense or sparse
            of shape (S·A, S). The rate from a state to itself is 0, or minus the sum of the others.
        R: The reward per unit of time, shape (S, A). −∞ makes an action unavailable.
        discount_rate: α, per unit of time, at least 0.
        start: The initial distribution ρ₀: probabilities of shape (S,), a state, or None for uniform.

    Attributes:
        rates: The generator of each action, sparse, shape (S·A, S). Its rows sum to 0.
        R: The reward rates, shape (S, A).
        states: S.
        actions: A.
        discount_rate: α.
        start: ρ₀, shape (S,).
        uniformization_rate: Λ, the largest exit rate, or 1 if there are no jumps.
        uniformized: The discrete `MDP` with equal values: P = I + L/Λ, γ = Λ/(Λ + α), rewards R/(Λ + α).

    Raises:
        InputError: A shape or a rate is invalid.
    """

    def __init__(self, rates: Any, R: ArrayLike, discount_rate: float, start: Any = None) -> None:
        rows, self.states, self.actions = checks.to_stacked_rows("rates", rates)
        self.discount_rate = checks.to_float("discount_rate", discount_rate, 0, np.finfo(float).max)
        pairs = np.arange(rows.shape[0])
        identity = sparse.csr_array((np.ones(len(pairs)), (pairs, pairs // self.actions)), rows.shape)
        diagonal = rows[pairs, pairs // self.actions]
        jump_rates = sparse.csr_array(rows) - scale_rows(identity, diagonal)
        exit_rates = jump_rates @ np.ones(self.states)

        sums_to_zero = np.isclose(diagonal, -exit_rates, rtol=checks.SUM_TOLERANCE, atol=0)
        is_valid = np.isfinite(exit_rates) & (sums_to_zero | (diagonal == 0))
        is_valid[(jump_rates < 0).nonzero()[0]] = False
        if not is_valid.all():
            state, action = divmod(int(is_valid.argmin()), self.actions)
            raise InputError(
                f"The rates of state {state} and action {action} must be finite and nonnegative, except for "
                "the diagonal entry, which must be 0 or minus the sum of the others."
            )
        self.rates = jump_rates - scale_rows(identity, exit_rates)

        rate = float(exit_rates.max()) or 1.0
        self.uniformization_rate = rate
        self._total_rate = rate + self.discount_rate
        P = jump_rates / rate + scale_rows(identity, 1 - exit_rates / rate)
        rewards = checks.to_dense_array("R", R) / self._total_rate
        self.uniformized = MDP(P, rewards, rate / self._total_rate, start=start)
        self.R = self.uniformized.R * self._total_rate
        self.start = self.uniformized.start

    def generator(self, policy: Any = None) -> Matrix:
        """Return the generator of a policy's chain, L(s, s') = Σₐ π(a|s) rates[s, a, s'].

        Args:
            policy: Probabilities of shape (S, A), actions of shape (S,), a `Softmax`, or None for uniform.

        Returns:
            L, sparse, shape (S, S). Its rows sum to 0.
        """
        return self.uniformized.make_policy_matrix(self.uniformized.probabilities(policy)) @ self.rates

    def kernel(self, time: float, policy: Any = None) -> Array:
        """Return the transition matrix over a time t.

        Args:
            time: t, at least 0.
            policy: Probabilities of shape (S, A), actions of shape (S,), a `Softmax`, or None for uniform.

        Returns:
            exp(tL), dense, shape (S, S).
        """
        checks.check_size("The dense kernel", self.states, self.states)
        return np.asarray(expm(checks.to_float("time", time) * self.generator(policy).toarray()))

    def marginal(self, time: float, policy: Any = None) -> Array:
        """Return the distribution of the state at a time t.

        Args:
            time: t, at least 0.
            policy: Probabilities of shape (S, A), actions of shape (S,), a `Softmax`, or None for uniform.

        Returns:
            exp(tLᵀ)ρ₀, shape (S,).
        """
        time = checks.to_float("time", time)
        return np.asarray(expm_multiply(time * self.generator(policy).T, self.start))

    def values(self, policy: Any = None, begin: float = 0.0, end: float = math.inf) -> Array:
        """Return E ∫ exp(−αt) R dt from `begin` to `end`, for each state at time 0.

        Args:
            policy: Probabilities of shape (S, A), actions of shape (S,), a `Softmax`, or None for uniform.
            begin: The lower limit of integration, from 0 to `end`.
            end: The upper limit of integration.

        Returns:
            The values, shape (S,). With the default limits, V = (αI − L)⁻¹R.
        """
        probabilities = self.uniformized.probabilities(policy)
        checks.to_float("begin", begin, 0, checks.to_float("end", end))
        discounted_generator = self.generator(policy) - self.discount_rate * sparse.eye_array(self.states)
        if end < math.inf:
            # An extra component that is constant at 1 makes the matrix exponential integrate the reward.
            rewards = sparse.csr_array((probabilities * self.R).sum(1, keepdims=True))
            blocks = [[discounted_generator, rewards], [None, sparse.csr_array((1, 1))]]
            augmented = sparse.block_array(blocks, format="csr")
            last_unit_vector = np.eye(1, self.states + 1, self.states)[0]
            values = expm_multiply((end - begin) * augmented, last_unit_vector)[:-1]
        elif self._is_nearly_undiscounted():
            values = self._make_transient_chain(probabilities).compute_values((probabilities * self.R).sum(1))
        else:
            values = self.uniformized.evaluate(probabilities).values
        if begin > 0:
            values = expm_multiply(begin * discounted_generator, values)
        return np.asarray(values)

    def advantage_rates(self, values: ArrayLike) -> Array:
        """Return the advantage per unit of time, q(s, a) = R(s, a) + (LᵃV)(s) − αV(s).

        Args:
            values: V, shape (S,). For a policy's V, E_π q = 0. For the optimal V, maxₐ q = 0.

        Returns:
            q, shape (S, A), with −∞ for unavailable actions.
        """
        return np.asarray(self._total_rate * (self.uniformized.backup(values) - np.asarray(values)[:, None]))

    def solve(self, tolerance: float | None = None) -> PlanningResult:
        """Solve the HJB equation maxₐ [R + LᵃV − αV] = 0 by uniformization.

        Args:
            tolerance: The largest error in any value. The default is that of `MDP.solve`.

        Returns:
            The optimal `values` and a greedy `policy`, both of shape (S,), the number of `iterations`, and
            an `error_bound` on the values.

        Raises:
            NotConverged: The tolerance was not reached.
        """
        return self.uniformized.solve(tolerance)

    def occupancy(self, policy: Any = None) -> Array:
        """Return the discounted occupancy measure ρ(s, a) = α ∫ exp(−αt) Pr(sₜ = s, aₜ = a) dt, for α > 0.

        Args:
            policy: Probabilities of shape (S, A), actions of shape (S,), a `Softmax`, or None for uniform.

        Returns:
            ρ, shape (S, A). It sums to 1.
        """
        if not self._is_nearly_undiscounted():
            return self.uniformized.occupancy(policy)
        probabilities = self.uniformized.probabilities(policy)
        visits = self._make_transient_chain(probabilities).compute_visits(self.discount_rate * self.start)
        return np.asarray(visits[:, None] * probabilities)

    def _is_nearly_undiscounted(self) -> bool:
        """Return whether the discount rate is so far below the fastest rate that rounding γ distorts it."""
        return 0 < self.discount_rate < MIN_DISCOUNT_GAP * self._total_rate

    def _make_transient_chain(self, policy: Array) -> TransientChain:
        return TransientChain(self.generator(policy), np.full(self.states, self.discount_rate))

    def discretised(self, dt: float) -> MDP:
        """Return the exact discretization with a zero-order hold on the action.

        Args:
            dt: The time step.

        Returns:
            A dense `MDP` with Pᵃ = exp(dt·Lᵃ), γ = exp(−α·dt), and the expected discounted reward of a step.
        """
        checks.check_size("The dense discrete model", self.states, self.actions, self.states)
        available = self.uniformized.available
        # In a state where the action is unavailable, the first available action is taken.
        constant_policies = [
            np.where(available[:, action], action, available.argmax(1)) for action in range(self.actions)
        ]
        P = np.stack([self.kernel(dt, policy).clip(min=0) for policy in constant_policies], 1)
        R = np.stack([self.values(policy, end=dt) for policy in constant_policies], 1)
        return MDP(P, R, math.exp(-self.discount_rate * dt), start=self.start, available=available)

    def sample_returns(self, policy: Any, episodes: int, duration: float, seed: Any = 0) -> Array:
        """Return ∫ exp(−αt) R dt from 0 to `duration` along sample paths.

        The action is resampled at each event of the Poisson process that uniformizes the chain.

        Args:
            policy: Probabilities of shape (S, A), actions of shape (S,), a `Softmax`, or None for uniform.
            episodes: The number of sample paths.
            duration: The length of each path, in units of time.
            seed: An integer or a numpy Generator.

        Returns:
            The returns, shape (episodes,).
        """
        rng = np.random.default_rng(seed)
        mean_jumps = self.uniformization_rate * checks.to_float("duration", duration)
        max_jumps = math.ceil(mean_jumps + JUMP_MARGIN_STDS * math.sqrt(mean_jumps) + MIN_JUMP_MARGIN)
        rewards = self.uniformized.sample(policy, episodes, max_jumps, rng).rewards
        holding_times = rng.exponential(1 / self.uniformization_rate, rewards.shape)
        jump_times = holding_times.cumsum(0).clip(max=duration)
        alpha = self.discount_rate
        discounted_times = -np.expm1(-alpha * jump_times) / alpha if alpha > 0 else jump_times
        weights = np.diff(discounted_times, axis=0, prepend=0)
        return np.asarray(self._total_rate * (weights * rewards).sum(0))
