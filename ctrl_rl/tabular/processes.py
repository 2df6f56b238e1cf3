"""Scalar Gaussian processes, and the variance of discounted sums of correlated rewards."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ctrl_rl import numerics
from ctrl_rl.errors import InputError
from ctrl_rl.tabular import checks
from ctrl_rl.tabular.matrices import Array


def _sum_geometric_series(ratio: float, term_count: int) -> float:
    return term_count if ratio == 1 else (1 - ratio**term_count) / (1 - ratio)


@dataclass(frozen=True)
class LinearProcess:
    """The scalar process x' = b + θx + σξ, with ξ standard normal.

    Args:
        drift: b.
        persistence: The autoregressive coefficient θ.
        std: The standard deviation σ of the innovations.
    """

    drift: float
    persistence: float
    std: float

    def mean(self, start: Any, steps: int) -> Any:
        """Return E[xₖ] = θᵏx₀ + b Σ_{j<k} θʲ.

        Args:
            start: x₀, a number or an array.
            steps: k.

        Returns:
            The mean, with the shape of `start`.
        """
        return self.persistence**steps * start + self.drift * _sum_geometric_series(self.persistence, steps)

    def variance(self, steps: int) -> float:
        """Return the variance of xₖ given x₀.

        Args:
            steps: k.

        Returns:
            σ² Σ_{j<k} θ²ʲ.
        """
        return self.std**2 * _sum_geometric_series(self.persistence**2, steps)

    def density(self, x: ArrayLike, start: float, steps: int) -> Array:
        """Return the normal density of xₖ given x₀, whose parameters are `mean` and `variance`.

        Args:
            x: The points at which to evaluate it, of any shape.
            start: x₀.
            steps: k, at least 1.

        Returns:
            The densities, with the shape of `x`.
        """
        variance = self.variance(checks.to_count("steps", steps))
        deviations = checks.to_finite_array("x", x) - self.mean(start, steps)
        return np.asarray(np.exp(-(deviations**2) / (2 * variance)) / math.sqrt(2 * math.pi * variance))

    def stationary_covariance(self, lag: int = 0) -> float:
        """Return the autocovariance Cov(xₜ, xₜ₊ₖ) in the stationary distribution.

        Args:
            lag: k.

        Returns:
            σ²θ^|k| / (1 − θ²).

        Raises:
            InputError: |θ| ≥ 1.
        """
        if abs(self.persistence) >= 1:
            raise InputError(
                f"A stationary distribution needs |persistence| < 1, but persistence={self.persistence:g}."
            )
        return self.std**2 * self.persistence ** abs(lag) / (1 - self.persistence**2)

    def value(self, start: Any, gamma: float, on_arrival: bool = False) -> Any:
        """Return V(x₀) = E Σₜ γᵗ xₜ = (x₀ + γb/(1 − γ)) / (1 − γθ).

        Args:
            start: x₀, a number or an array.
            gamma: The discount factor γ, at least 0 and below 1.
            on_arrival: Whether the reward is the next state xₜ₊₁, which replaces x₀ by b + θx₀.

        Returns:
            The value, with the shape of `start`.

        Raises:
            InputError: |γθ| ≥ 1, so the sum diverges.
        """
        checks.check_discounted(gamma)
        if abs(gamma * self.persistence) >= 1:
            raise InputError(
                f"The value diverges: gamma·persistence={gamma * self.persistence:g} is not between -1 and 1."
            )
        first_reward = self.mean(start, 1) if on_arrival else start
        return (first_reward + gamma * self.drift / (1 - gamma)) / (1 - gamma * self.persistence)

    def sample(self, start: ArrayLike, paths: int, steps: int, seed: Any = 0) -> Array:
        """Sample independent paths.

        Args:
            start: x₀, a number or shape (paths,).
            paths: The number of sample paths.
            steps: The number of steps in each.
            seed: An integer or a numpy Generator.

        Returns:
            The states including x₀, shape (steps + 1, paths).
        """
        paths = checks.to_count("paths", paths)
        steps = checks.to_count("steps", steps)
        checks.check_size("The sample paths", paths, steps)
        innovations = np.random.default_rng(seed).normal(self.drift, self.std, (steps + 1, paths))
        innovations[0] = checks.to_finite_array("start", start, (paths,))
        return numerics.compute_discounted_sums(innovations[::-1], self.persistence)[::-1]


def random_walk(drift: float, std: float) -> LinearProcess:
    """Build the Gaussian random walk x' = x + μ + σξ, with ξ standard normal.

    Args:
        drift: The mean μ of a step.
        std: The standard deviation σ of a step, at least 0.

    Returns:
        A process with the methods `mean`, `variance`, `density`, `value` and `sample`.
    """
    return LinearProcess(drift, 1.0, checks.to_float("std", std))


def ar1(mean: float, persistence: float, std: float) -> LinearProcess:
    """Build the AR(1) process x' = μ + θ(x − μ) + σξ, with ξ standard normal.

    Args:
        mean: The long-run mean μ.
        persistence: The autoregressive coefficient θ.
        std: The standard deviation σ of the innovations, at least 0.

    Returns:
        A process with the methods `mean`, `variance`, `density`, `stationary_covariance`, `value` and
        `sample`.
    """
    return LinearProcess(mean * (1 - persistence), persistence, checks.to_float("std", std))


def return_variance(
    variance: float, gamma: float, correlation: float = 0.0, horizon: int | None = None
) -> float:
    """Return the variance of G = Σₜ γᵗ rₜ, for rewards with Cov(rₜ, rₜ₊ₖ) = σ²cᵏ.

    Args:
        variance: The variance σ² of one reward.
        gamma: The discount factor γ, from 0 to 1. An infinite horizon needs γ < 1.
        correlation: The lag-1 autocorrelation c, from −1 to 1.
        horizon: The number of rewards, or None for an infinite horizon.

    Returns:
        Var G. For an infinite horizon it is σ²(1 + γc) / ((1 − γ²)(1 − γc)).
    """
    correlation = checks.to_float("correlation", correlation, -1, 1)
    gamma = checks.to_float("gamma", gamma, 0, 1)
    ratio = gamma * correlation
    if horizon is None:
        checks.check_discounted(gamma)
        return variance * (1 + ratio) / ((1 - gamma**2) * (1 - ratio))
    checks.check_size("The horizon", checks.to_count("horizon", horizon))
    # Each reward contributes its variance, and twice its covariance with the following ones.
    times = np.arange(horizon)
    remaining_steps = horizon - 1 - times
    cross_terms = remaining_steps if ratio == 1 else ratio * (1 - ratio**remaining_steps) / (1 - ratio)
    return variance * float(gamma ** (2.0 * times) @ (1 + 2 * cross_terms))


def return_signal_to_noise(
    mean: float, variance: float, gamma: float, correlation: float = 0.0, horizon: int | None = None
) -> float:
    """Return the signal-to-noise ratio of G = Σₜ γᵗ rₜ, for rewards with Cov(rₜ, rₜ₊ₖ) = σ²cᵏ.

    Args:
        mean: The mean of one reward.
        variance: The variance σ² of one reward.
        gamma: The discount factor γ, from 0 to 1. An infinite horizon needs γ < 1.
        correlation: The lag-1 autocorrelation c, from −1 to 1.
        horizon: The number of rewards, or None for an infinite horizon.

    Returns:
        (E G)² / Var G. With γ = 1 and |c| < 1, it grows with the horizon.
    """
    noise = return_variance(variance, gamma, correlation, horizon)
    mean_return = mean / (1 - gamma) if horizon is None else mean * _sum_geometric_series(gamma, horizon)
    return mean_return**2 / noise


def gae_variance(td_variance: float, gamma: float, lam: float, correlation: float = 0.0) -> float:
    """Return the variance of the generalized advantage estimate Σₖ (γλ)ᵏ δₜ₊ₖ, for stationary TD errors δ.

    Args:
        td_variance: The variance σ² of one TD error.
        gamma: The discount factor γ.
        lam: The trace decay λ, from 0 to 1, with γλ < 1.
        correlation: c, where TD errors k steps apart have the correlation cᵏ. It is 0 for the true V.

    Returns:
        σ²(1 + γλc) / ((1 − γ²λ²)(1 − γλc)).
    """
    return return_variance(td_variance, gamma * checks.to_float("lam", lam, 0, 1), correlation)


def increment_return_variance(variance: float, gamma: float, correlation: float = 0.0) -> float:
    """Return the variance of Σₜ γᵗ (εₜ − εₜ₊₁), for a stationary error with Cov(εₜ, εₜ₊ₖ) = σ²cᵏ.

    For the level reward −εₜ₊₁, use `return_variance`.

    Args:
        variance: The variance σ² of the error.
        gamma: The discount factor γ, at least 0 and below 1.
        correlation: The lag-1 autocorrelation c, from −1 to 1.

    Returns:
        2σ²(1 − c) / ((1 + γ)(1 − γc)).
    """
    correlation = checks.to_float("correlation", correlation, -1, 1)
    checks.check_discounted(gamma)
    return 2 * variance * (1 - correlation) / ((1 + gamma) * (1 - gamma * correlation))
