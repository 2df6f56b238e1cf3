"""Policies as probabilities over the last axis. An action with the value −∞ is never chosen."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import entr, logsumexp, rel_entr, softmax

from ctrl_rl.errors import InputError
from ctrl_rl.tabular import checks
from ctrl_rl.tabular.matrices import Array


def _to_action_values(q: ArrayLike) -> Array:
    values = checks.to_dense_array("The action values", q)
    if values.ndim == 0 or values.size == 0 or not np.isfinite(values.max(-1)).all():
        raise InputError("Action values must be finite or −∞, with a finite one in each state.")
    return values


def uniform(available: ArrayLike) -> Array:
    """Return the uniform policy over the available actions.

    Args:
        available: Mask of the available actions, shape (..., A).

    Returns:
        Probabilities, shape (..., A).
    """
    return greedy(np.where(available, 0.0, -np.inf))


def deterministic(actions: ArrayLike, num_actions: int) -> Array:
    """Return the policy that takes the given actions with probability 1.

    Args:
        actions: An action for each state, of any shape.
        num_actions: A.

    Returns:
        One-hot probabilities, shape (*actions.shape, A).
    """
    return np.asarray(np.eye(num_actions)[checks.to_indices("actions", actions, num_actions)])


def greedy(q: ArrayLike) -> Array:
    """Return the policy that is uniform over argmaxₐ Q.

    Args:
        q: Action values, shape (..., A).

    Returns:
        Probabilities, shape (..., A).
    """
    values = _to_action_values(q)
    is_maximal = values == values.max(-1, keepdims=True)
    return np.asarray(is_maximal / np.count_nonzero(is_maximal, axis=-1, keepdims=True))


def epsilon_greedy(q: ArrayLike, epsilon: float) -> Array:
    """Return the ε-greedy policy, (1 − ε)·greedy + ε·uniform.

    Args:
        q: Action values, shape (..., A).
        epsilon: The probability ε of a uniformly random action, from 0 to 1.

    Returns:
        Probabilities, shape (..., A).
    """
    epsilon = checks.to_float("epsilon", epsilon, 0, 1)
    return (1 - epsilon) * greedy(q) + epsilon * uniform(np.isfinite(_to_action_values(q)))


def boltzmann(q: ArrayLike, temperature: float) -> Array:
    """Return π ∝ exp(Q/τ), which maximizes E_π Q + τ·entropy(π).

    Args:
        q: Action values, shape (..., A).
        temperature: τ, from 0 for the greedy policy to ∞ for the uniform one.

    Returns:
        Probabilities, shape (..., A).
    """
    temperature = checks.to_float("temperature", temperature)
    values = _to_action_values(q)
    if temperature == 0:
        return greedy(values)
    if temperature == math.inf:
        return uniform(np.isfinite(values))
    return np.asarray(softmax((values - values.max(-1, keepdims=True)) / temperature, -1))


def soft_value(q: ArrayLike, temperature: float) -> Array:
    """Return τ log Σₐ exp(Q/τ), the maximum of E_π Q + τ·entropy(π).

    Args:
        q: Action values, shape (..., A).
        temperature: τ, at least 0.

    Returns:
        The soft values, shape (...).
    """
    values = _to_action_values(q)
    if checks.to_float("temperature", temperature) == 0:
        return np.asarray(values.max(-1))
    return np.asarray(temperature * logsumexp(values / temperature, -1))


def kl_regularised(advantages: ArrayLike, old: ArrayLike, temperature: float) -> Array:
    """Return π ∝ π_old·exp(A/τ), which maximizes E_π A − τ·KL(π ‖ π_old).

    Args:
        advantages: The advantages or action values, shape (..., A).
        old: The probabilities π_old, shape (..., A).
        temperature: τ, at least 0. With 0, the policy is greedy within the support of π_old.

    Returns:
        Probabilities, shape (..., A).
    """
    with np.errstate(divide="ignore"):
        log_prior = np.log(checks.to_finite_array("old", old))
    if checks.to_float("temperature", temperature) == 0:
        return greedy(np.where(np.isfinite(log_prior), _to_action_values(advantages), log_prior))
    return boltzmann(log_prior + _to_action_values(advantages) / temperature, 1)


def from_counts(visits: ArrayLike, temperature: float = 1.0) -> Array:
    """Return π ∝ N^(1/τ), as in Monte Carlo tree search. A state with no visits gets the uniform policy.

    Args:
        visits: The nonnegative visit counts N, shape (..., A).
        temperature: τ, from 0 to ∞.

    Returns:
        Probabilities, shape (..., A).
    """
    counts = checks.to_finite_array("visits", visits)
    if (counts < 0).any():
        raise InputError("visits must not be negative.")
    is_visited = counts.any(-1, keepdims=True)
    with np.errstate(divide="ignore"):
        return boltzmann(np.log(np.where(is_visited, counts, 1)), temperature)


def from_occupancy(occupancy: ArrayLike) -> Array:
    """Return π(a|s) = ρ(s, a) / Σₐ ρ(s, a). A state with no occupancy gets the uniform policy.

    Args:
        occupancy: The occupancy measure ρ, shape (S, A).

    Returns:
        Probabilities, shape (S, A).
    """
    return from_counts(occupancy)


def entropy(policy: ArrayLike) -> Array:
    """Return the entropy −Σₐ π log π.

    Args:
        policy: Probabilities π, shape (..., A).

    Returns:
        The entropies in nats, shape (...).
    """
    return np.asarray(entr(np.asarray(policy)).sum(-1))


def kl_divergence(policy: ArrayLike, other: ArrayLike) -> Array:
    """Return the Kullback-Leibler divergence KL(π ‖ π') = Σₐ π log(π/π').

    Args:
        policy: Probabilities π, shape (..., A).
        other: Probabilities π', shape (..., A).

    Returns:
        The divergences in nats, shape (...).
    """
    return np.asarray(rel_entr(np.asarray(policy), np.asarray(other)).sum(-1))


def total_variation(policy: ArrayLike, other: ArrayLike) -> Array:
    """Return the total variation distance ½ Σₐ |π − π'|.

    Args:
        policy: Probabilities π, shape (..., A).
        other: Probabilities π', shape (..., A).

    Returns:
        The distances, from 0 to 1, shape (...).
    """
    return np.asarray(np.abs(np.subtract(policy, other)).sum(-1) / 2)


class Softmax:
    """The log-linear policy π(a|s) ∝ exp(φ(s, a)·θ), whose score is h = ∇ log π = φ − E_π φ.

    It is accepted wherever a policy is, and converts to the array of its probabilities.

    Args:
        theta: The parameters θ, shape (d,). Without `features`, the logits, shape (S, A).
        features: The features φ, shape (S, A, d).
        available: Mask of the available actions, shape (S, A). By default, all.

    Raises:
        InputError: The shapes of `theta` and `features` do not match.
    """

    def __init__(
        self, theta: ArrayLike, features: ArrayLike | None = None, available: ArrayLike | None = None
    ) -> None:
        self.theta = checks.to_finite_array("theta", theta)
        self.features = None if features is None else checks.to_finite_array("features", features)
        self.available = available
        if self.features is None:
            has_valid_shape = self.theta.ndim == 2
        else:
            has_valid_shape = self.features.shape[2:] == self.theta.shape
        if not has_valid_shape:
            raise InputError(
                "theta must be logits of shape (S, A), or d weights for features of shape (S, A, d)."
            )

    @cached_property
    def probabilities(self) -> Array:
        """π(a|s), shape (S, A)."""
        logits = self._compute_logits(self.theta)
        if self.available is not None:
            logits = np.where(self.available, logits, -np.inf)
        return boltzmann(logits, 1)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.array(self.probabilities, dtype, copy=copy)

    def moved(self, step: ArrayLike) -> Softmax:
        """Return the policy with the parameters θ + Δθ.

        Args:
            step: Δθ, with θ's shape or flat.

        Returns:
            A new policy with the same features and available actions.
        """
        return Softmax(self.theta + np.reshape(step, self.theta.shape), self.features, self.available)

    def sum_scores(self, weights: Array) -> Array:
        """Return Σ w(s, a)·h(s, a) over the states and actions, without forming the scores.

        Args:
            weights: w, shape (..., S, A).

        Returns:
            The sums, shape (..., *theta.shape).
        """
        centered = weights - weights.sum(-1, keepdims=True) * self.probabilities
        return np.asarray(centered if self.features is None else np.tensordot(centered, self.features, 2))

    def scores_along(self, direction: Array) -> Array:
        """Return h(s, a)·v, the directional derivative of log π, without forming the scores.

        Args:
            direction: v, with θ's shape or flat.

        Returns:
            The derivatives, shape (S, A).
        """
        logits = self._compute_logits(direction.reshape(self.theta.shape))
        return np.asarray(logits - (self.probabilities * logits).sum(1, keepdims=True))

    def scores(self) -> Array:
        """Return the score h(s, a) = φ(s, a) − E_π φ(s, ·) of every state and action.

        Returns:
            h, shape (S, A, theta.size).
        """
        num_states, num_actions = self.probabilities.shape
        checks.check_size("The table of scores", num_states, num_actions, self.theta.size)
        features = self.features
        if features is None:
            features = np.eye(num_states * num_actions).reshape(num_states, num_actions, -1)
        return np.asarray(features - self.probabilities[:, None] @ features)

    def squared_score_norms(self) -> Array:
        """Return the squared Euclidean norm of every score.

        Returns:
            ‖h(s, a)‖², shape (S, A).
        """
        if self.features is None:
            return np.asarray(1 - 2 * self.probabilities + (self.probabilities**2).sum(1, keepdims=True))
        return np.asarray((self.scores() ** 2).sum(-1))

    def _compute_logits(self, theta: Array) -> Array:
        return theta if self.features is None else np.asarray(self.features @ theta)


@dataclass(frozen=True)
class Gaussian:
    """A diagonal Gaussian distribution over continuous actions: a = μ + σξ, with ξ standard normal.

    Args:
        mean: μ, shape (..., action_dim).
        std: The positive standard deviations σ, which are broadcast with `mean`.
    """

    mean: Array
    std: Array

    def __post_init__(self) -> None:
        mean = checks.to_finite_array("mean", self.mean)
        std = checks.to_finite_array("std", self.std)
        mean, std = np.broadcast_arrays(mean, std)
        if not (std > 0).all():
            raise InputError("std must be positive.")
        vars(self).update(mean=np.atleast_1d(mean), std=np.atleast_1d(std))

    def sample(self, num_samples: int, seed: Any = 0) -> Array:
        """Sample independent actions a = μ + σξ.

        Args:
            num_samples: The number of samples.
            seed: An integer or a numpy Generator.

        Returns:
            Actions, shape (num_samples, *mean.shape).
        """
        noise = np.random.default_rng(seed).normal(size=(num_samples, *self.mean.shape))
        return np.asarray(self.mean + self.std * noise)

    def log_density(self, actions: Array) -> Array:
        """Return log π(a) = −Σᵢ [ξᵢ²/2 + log(σᵢ√(2π))], with ξ = (a − μ)/σ.

        Args:
            actions: Shape (..., action_dim).

        Returns:
            The log densities, shape (...).
        """
        noise = self._standardize_actions(actions)
        return np.asarray(-(noise**2 / 2 + np.log(self.std * math.sqrt(2 * math.pi))).sum(-1))

    def score_gradients(self, actions: Array, payoffs: Array) -> tuple[Array, Array]:
        """Return each sample's score-function estimate f(a)·∇ log π(a) of the gradient of E f(a).

        Args:
            actions: Samples of this distribution, shape (..., action_dim).
            payoffs: f(a), shape (...).

        Returns:
            The estimates fξ/σ for μ and f(ξ² − 1)/σ for σ, each of shape (..., action_dim).
        """
        noise = self._standardize_actions(actions)
        weights = payoffs[..., None] / self.std
        return weights * noise, weights * (noise**2 - 1)

    def pathwise_gradients(self, actions: Array, payoff_gradients: Array) -> tuple[Array, Array]:
        """Return each sample's reparameterization estimate of the gradient of E f(a).

        Args:
            actions: Samples of this distribution, shape (..., action_dim).
            payoff_gradients: ∇f(a), shape (..., action_dim).

        Returns:
            The estimates ∇f for μ and ξ∇f for σ, each of shape (..., action_dim).
        """
        return payoff_gradients, payoff_gradients * self._standardize_actions(actions)

    def mean_square(self) -> Array:
        """Return E‖a‖² = ‖μ‖² + ‖σ‖², the expectation of a quadratic action penalty.

        Returns:
            The second moments, shape mean.shape[:-1].
        """
        return np.asarray((self.mean**2 + self.std**2).sum(-1))

    def _standardize_actions(self, actions: Array) -> Array:
        return np.asarray((actions - self.mean) / self.std)
