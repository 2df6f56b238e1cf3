"""Estimators of policy gradients and objectives from episodes, and their exact moments."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from ctrl_rl.errors import InputError
from ctrl_rl.tabular import checks
from ctrl_rl.tabular.matrices import Array
from ctrl_rl.tabular.mdp import MDP, Moments
from ctrl_rl.tabular.policies import Softmax
from ctrl_rl.tabular.rewards import shaped
from ctrl_rl.tabular.sampling import Episodes

FORMS_WITHOUT_CRITIC = ("reinforce", "reward_to_go")
FORMS_WITH_CRITIC = ("critic", "gae")


def _compute_discounts(episodes: Episodes) -> Array:
    """Return γᵗ, with 0 for padding, shape (steps, episodes)."""
    return np.where(episodes.running, episodes.gamma ** np.arange(len(episodes.rewards))[:, None], 0)


def sum_weighted_scores(episodes: Episodes, policy: Softmax, payoffs: Array) -> Array:
    """Return Σₜ γᵗ Ψₜ ∇ log π(aₜ|sₜ) for each episode.

    Args:
        episodes: The sampled episodes.
        policy: The policy, with the parameters θ.
        payoffs: Ψ, shape (steps, episodes).

    Returns:
        The sums, shape (episodes, *θ.shape).
    """
    num_episodes = episodes.rewards.shape[1]
    num_states, num_actions = policy.probabilities.shape
    checks.check_size("The gradients of these episodes", num_episodes, num_states, num_actions)
    indices = (np.arange(num_episodes) * num_states + episodes.states[:-1]) * num_actions + episodes.actions
    discounted_payoffs = _compute_discounts(episodes) * payoffs
    weights = np.bincount(
        indices.ravel(), discounted_payoffs.ravel(), num_episodes * num_states * num_actions
    )
    return policy.sum_scores(weights.reshape(num_episodes, num_states, num_actions))


def sampled_gradients(
    episodes: Episodes,
    policy: Softmax,
    form: Literal["reinforce", "reward_to_go", "critic", "gae"] = "reward_to_go",
    *,
    baseline: ArrayLike = 0.0,
    critic: ArrayLike | None = None,
    lam: float = 0.95,
) -> Array:
    """Return each episode's estimate Σₜ γᵗ (Ψₜ − b(sₜ)) ∇ log π(aₜ|sₜ) of the policy gradient.

    Args:
        episodes: Episodes that were sampled under `policy`.
        policy: The policy, with the parameters θ.
        form: Selects Ψₜ. `reward_to_go` is the return Gₜ, `critic` is critic[sₜ, aₜ], and `gae` is the
            generalized advantage estimate. `reinforce` replaces γᵗΨₜ by the return G₀ of the whole episode.
        baseline: b, a number or shape (S,).
        critic: For `critic`, Q or the advantages, shape (S, A). For `gae`, V, shape (S,). Otherwise None.
        lam: The trace decay λ of `gae`, from 0 to 1.

    Returns:
        The estimates of ∇J, shape (episodes, *θ.shape).

    Raises:
        InputError: `form` is unknown, or does not match the presence of `critic`.
    """
    if form not in (FORMS_WITHOUT_CRITIC if critic is None else FORMS_WITH_CRITIC):
        raise InputError(
            "form must be reinforce or reward_to_go without a critic, or critic or gae with one, "
            f"not {form!r}."
        )
    shape = policy.probabilities.shape
    visited_states = episodes.states[:-1]
    if form == "gae":
        payoffs = episodes.advantages(checks.to_finite_array("critic", critic, shape[:1]), lam)
    elif form == "critic":
        action_values = np.where(policy.probabilities > 0, checks.to_dense_array("critic", critic), 0)
        payoffs = checks.to_finite_array("critic", action_values, shape)[visited_states, episodes.actions]
    else:
        payoffs = episodes.returns()
    baselines = checks.to_finite_array("baseline", baseline, shape[:1])[visited_states]
    if form != "reinforce":
        return sum_weighted_scores(episodes, policy, payoffs - baselines)
    undiscounted = replace(episodes, gamma=1.0)
    return sum_weighted_scores(undiscounted, policy, payoffs[0] - _compute_discounts(episodes) * baselines)


def importance_sampled_returns(
    episodes: Episodes, behavior: ArrayLike, target: ArrayLike, per_decision: bool = False
) -> Array:
    """Return each episode's ordinary importance sampling estimate G₀ ∏ₜ π(aₜ|sₜ)/b(aₜ|sₜ) of J(π).

    Args:
        episodes: Episodes that were sampled under `behavior`.
        behavior: The behavior policy b: probabilities of shape (S, A), or a `Softmax`.
        target: The target policy π, in the same form.
        per_decision: Whether each reward is weighted only by the ratios up to its own step, which usually
            reduces the variance.

    Returns:
        Unbiased estimates of the expected return over the episodes' horizon, shape (episodes,).

    Raises:
        InputError: `target` takes an action that `behavior` never takes.
    """
    behavior = checks.to_finite_array("behavior", behavior)
    target = checks.to_finite_array("target", target, behavior.shape)
    uncovered_pairs = np.argwhere((target > 0) & (behavior == 0))
    if len(uncovered_pairs) > 0:
        state, action = uncovered_pairs[0]
        raise InputError(f"behavior never takes action {action} in state {state}, but target does.")
    ratios = (target / np.where(behavior > 0, behavior, 1))[episodes.states[:-1], episodes.actions]
    weights = np.where(episodes.running, ratios, 1).cumprod(0)
    if not per_decision:
        weights = weights[-1]
    return np.asarray((weights * _compute_discounts(episodes) * episodes.rewards).sum(0))


def gae_moments(mdp: MDP, policy: Any, values: ArrayLike, lam: float) -> Moments:
    """Return the exact moments of the generalized advantage estimate Σₖ (γλ)ᵏ δₜ₊ₖ, given sₜ and aₜ.

    The estimate is the return of the rewards shaped by the critic, with the discount factor γλ.

    Args:
        mdp: The decision process.
        policy: Probabilities of shape (S, A), actions of shape (S,), a `Softmax`, or None for uniform.
        values: The critic V in the TD errors δ, shape (S,). It need not be the policy's value function.
        lam: The trace decay λ, from 0 to 1.

    Returns:
        The `mean` and `variance`, each of shape (S, A).
    """
    lam = checks.to_float("lam", lam, 0, 1)
    return shaped(mdp, values).replace(gamma=mdp.gamma * lam).return_moments(policy)


@dataclass(frozen=True)
class GradientNoise:
    """The moments of a gradient estimator.

    Attributes:
        mean: The expectation, with θ's shape.
        variance: The trace of the covariance matrix.
    """

    mean: Array
    variance: float

    @property
    def signal_to_noise(self) -> float:
        """‖mean‖² / variance."""
        return float((self.mean**2).sum() / self.variance)


def gradient_noise(mdp: MDP, policy: Softmax, payoff: Moments, baseline: ArrayLike = 0.0) -> GradientNoise:
    """Return the exact moments of (Ψ − b(s)) ∇ log π(a|s) / (1 − γ), for one (s, a) from the occupancy.

    Args:
        mdp: The decision process, with γ < 1.
        policy: The policy, with the parameters θ.
        payoff: The moments of Ψ given (s, a), such as those of `MDP.return_moments` or `gae_moments`.
        baseline: b, a number or shape (S,).

    Returns:
        The `mean`, with θ's shape, the `variance` summed over the parameters, and the `signal_to_noise`.
    """
    occupancy = mdp.occupancy(policy)
    scale = 1 / (1 - mdp.gamma)
    centered = payoff.mean - checks.to_finite_array("baseline", baseline, (mdp.states,))[:, None]
    mean = scale * policy.sum_scores(occupancy * centered)
    mean_square = (
        scale**2 * (occupancy * policy.squared_score_norms() * (centered**2 + payoff.variance)).sum()
    )
    return GradientNoise(mean, float(mean_square - (mean**2).sum()))


def actor_critic_gradients(
    episodes: Episodes, policy: Softmax, values: Array, lam: float = 0.0
) -> tuple[Array, Array]:
    """Return the gradients of the loss −Σₜ γᵗ Âₜ log π + ½ Σₜ (Âₜ + V̄ − V)², averaged over the episodes.

    The generalized advantage estimates Â and the values V̄ in the critic's target are treated as constants.

    Args:
        episodes: Episodes that were sampled under `policy`.
        policy: The actor, with the parameters θ.
        values: The critic V, shape (S,).
        lam: The trace decay λ of Â, from 0 to 1.

    Returns:
        The gradient with respect to θ, with θ's shape, and that with respect to V, shape (S,).
    """
    advantages = episodes.advantages(values, lam)
    num_episodes = episodes.rewards.shape[1]
    visited_states = episodes.states[:-1]
    pairs = visited_states * policy.probabilities.shape[1] + episodes.actions
    discounted_advantages = _compute_discounts(episodes) * advantages
    pair_totals = np.bincount(pairs.ravel(), discounted_advantages.ravel(), policy.probabilities.size)
    actor_gradient = -policy.sum_scores(pair_totals.reshape(policy.probabilities.shape)) / num_episodes
    critic_gradient = -np.bincount(visited_states.ravel(), advantages.ravel(), len(values)) / num_episodes
    return actor_gradient, critic_gradient


def actor_critic(
    mdp: MDP,
    policy: Softmax,
    iterations: int,
    *,
    episodes: int = 32,
    steps: int = 100,
    actor_rate: float = 0.1,
    critic_rate: float = 0.5,
    lam: float = 0.8,
    seed: Any = 0,
) -> tuple[list[Softmax], Array]:
    """Run batch actor-critic: gradient descent on the loss of `actor_critic_gradients`, from V = 0.

    Args:
        mdp: The decision process.
        policy: The initial policy.
        iterations: The number of updates.
        episodes: The number of new episodes for each update.
        steps: The number of steps after which an episode is truncated.
        actor_rate: The learning rate of the policy's parameters.
        critic_rate: The fraction of the distance to its mean λ-return that a value moves in one update.
        lam: The trace decay λ, from 0 to 1.
        seed: An integer or a numpy Generator.

    Returns:
        The policy after each update, and the final critic, shape (S,).
    """
    rng = np.random.default_rng(seed)
    values = np.zeros(mdp.states)
    policies = []
    for _ in range(checks.to_count("iterations", iterations)):
        batch = mdp.sample(policy, episodes, steps, rng)
        actor_gradient, critic_gradient = actor_critic_gradients(batch, policy, values, lam)
        visits = np.bincount(batch.states[:-1][batch.running], minlength=mdp.states).clip(min=1)
        values = values - critic_rate * critic_gradient * episodes / visits
        policy = policy.moved(-actor_rate * actor_gradient)
        policies.append(policy)
    return policies, values
