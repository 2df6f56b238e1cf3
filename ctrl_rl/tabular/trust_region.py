"""The surrogate objective, its error bounds, and the natural gradient, TRPO and PPO updates."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ctrl_rl import numerics
from ctrl_rl.tabular import checks
from ctrl_rl.tabular.matrices import Array
from ctrl_rl.tabular.mdp import MDP
from ctrl_rl.tabular.policies import Softmax, kl_divergence, total_variation
from ctrl_rl.tabular.transient import compute_values

CG_ITERATIONS_PER_PARAMETER = 10


@dataclass(frozen=True)
class Comparison:
    """The performance difference of two policies, its surrogate, and bounds on the surrogate's error.

    All have the scale of the surrogate, which is (1 − γ) times that of the objective.

    Attributes:
        gain: (1 − γ)(J' − J), computed as the old advantages under the new occupancy measure.
        surrogate: The same under the old occupancy measure.
        remainder: gain − surrogate, computed by the resolvent identity.
        mean_bound: A bound on |remainder|, from the mean total variation over the old occupancy measure.
        max_bound: A bound from the maximum total variation over the states.
        kl_bound: A bound from the maximum KL divergence over the states, by Pinsker's inequality.
    """

    gain: float
    surrogate: float
    remainder: float
    mean_bound: float
    max_bound: float
    kl_bound: float


class Surrogate:
    """The surrogate objective L(π') = Σₛ ρ(s) Σₐ π'(a|s) A(s, a), with ρ and A those of an old policy π.

    Calling it with a policy returns L. Every policy is given as probabilities of shape (S, A), actions of
    shape (S,), a `Softmax`, or None for uniform.

    Args:
        mdp: The decision process, with γ < 1.
        old: The old policy π.

    Attributes:
        old: The probabilities of π, shape (S, A).
        occupancy: ρ(s, a), shape (S, A).
        state_occupancy: ρ(s), shape (S,).
        advantages: The advantages of π, shape (S, A).
    """

    def __init__(self, mdp: MDP, old: Any) -> None:
        self.mdp = mdp
        self.old = mdp.probabilities(old)
        self.occupancy = mdp.occupancy(old)
        self.state_occupancy = self.occupancy.sum(1)
        self.advantages = mdp.evaluate(old).advantages

    def __call__(self, new: Any) -> float:
        """Evaluate the surrogate objective.

        Args:
            new: The new policy π'.

        Returns:
            L(π'). It is 0 at the old policy, where its gradient is (1 − γ)∇J.
        """
        return float(self.state_occupancy @ self._compute_mean_advantages(new))

    def kl(self, new: Any) -> float:
        """Return the mean KL divergence from the old policy.

        Args:
            new: The new policy π'.

        Returns:
            Σₛ ρ(s) KL(π(·|s) ‖ π'(·|s)), in nats.
        """
        is_visited = self.state_occupancy > 0
        divergences = kl_divergence(self.old, self.mdp.probabilities(new))
        return float(self.state_occupancy[is_visited] @ divergences[is_visited])

    def clipped(self, new: Any, clip: float = 0.2) -> float:
        """Return PPO's clipped objective.

        Args:
            new: The new policy π'.
            clip: The clip range ε.

        Returns:
            Σ ρ(s, a) min(rA, clip(r, 1 − ε, 1 + ε)·A), with the probability ratio r = π'/π.
        """
        objectives = numerics.compute_clipped_surrogate(self._compute_ratios(new), self.advantages, clip)
        return float((self.occupancy * objectives).sum())

    def clipped_gradient(self, new: Softmax, clip: float = 0.2) -> Array:
        """Return the gradient of `clipped`: Σ ρ(s, a) rA ∇ log π' over the pairs that are not clipped.

        Args:
            new: The new policy π', with the parameters θ.
            clip: The clip range ε.

        Returns:
            The gradient, with θ's shape.
        """
        ratios = self._compute_ratios(new)
        is_unclipped = np.where(self.advantages > 0, ratios < 1 + clip, ratios > 1 - clip)
        return new.sum_scores(np.where(is_unclipped, self.occupancy, 0) * ratios * self.advantages)

    def compare(self, new: Any) -> Comparison:
        """Compare the surrogate with the performance difference (1 − γ)(J' − J) = ρ'·Ā, where Ā = Σₐ π'A.

        Args:
            new: The new policy π'.

        Returns:
            The `gain` ρ'·Ā, the `surrogate` ρ·Ā, their difference `remainder`, and three bounds
            2γD‖Ā‖∞/(1 − γ) on its magnitude. D is the mean total variation in `mean_bound`, its maximum
            over the states in `max_bound`, and √(max KL/2) in `kl_bound`.
        """
        mdp = self.mdp
        probabilities = mdp.probabilities(new)
        mean_advantages = self._compute_mean_advantages(new)
        P_new = mdp.make_policy_matrix(probabilities) @ mdp.P
        value_differences = compute_values(P_new, mean_advantages, mdp.gamma)
        next_differences = (mdp.P @ value_differences).reshape(mdp.shape)
        state_remainders = ((probabilities - self.old) * next_differences).sum(1)

        distances = total_variation(self.old, probabilities)
        pinsker_distance = float(np.sqrt(kl_divergence(self.old, probabilities).max().clip(min=0) / 2))
        factor = 2 * mdp.gamma * float(np.abs(mean_advantages).max()) / (1 - mdp.gamma)
        return Comparison(
            gain=float(mdp.occupancy(probabilities).sum(1) @ mean_advantages),
            surrogate=self(probabilities),
            remainder=mdp.gamma * float(self.state_occupancy @ state_remainders),
            mean_bound=factor * float(self.state_occupancy @ distances),
            max_bound=factor * float(distances.max()),
            kl_bound=0.0 if factor == 0 else factor * pinsker_distance,  # the divergence may be infinite
        )

    def _compute_mean_advantages(self, new: Any) -> Array:
        return np.asarray((self.mdp.probabilities(new) * self.advantages).sum(1))

    def _compute_ratios(self, new: Any) -> Array:
        return np.asarray(self.mdp.probabilities(new) / np.where(self.old > 0, self.old, 1))


def fisher(mdp: MDP, policy: Softmax) -> Array:
    """Return the Fisher information matrix F = Σ ρ(s, a) hhᵀ, with h = ∇ log π(a|s).

    Args:
        mdp: The decision process, with γ < 1.
        policy: The policy, with the parameters θ.

    Returns:
        F, shape (θ.size, θ.size). It is the Hessian of the mean KL divergence, and singular if θ are logits.
    """
    scores = policy.scores().reshape(-1, policy.theta.size)
    return np.asarray(scores.T @ (mdp.occupancy(policy).reshape(-1, 1) * scores))


def natural_gradient(mdp: MDP, policy: Softmax) -> Array:
    """Return the natural policy gradient F⁺∇J, without forming the Fisher information matrix F.

    Args:
        mdp: The decision process, with γ < 1.
        policy: The policy, with the parameters θ.

    Returns:
        F⁺∇J, with θ's shape. If θ are logits, it is A/(1 − γ) minus a constant in each visited state.
    """
    return _compute_natural_direction(Surrogate(mdp, policy), policy) / (1 - mdp.gamma)


def natural_gradient_step(mdp: MDP, policy: Softmax, max_kl: float = 0.01) -> Softmax:
    """Take the normalized natural gradient step θ ← θ + √(2ε / gᵀF⁺g) F⁺g, with g = ∇J.

    Args:
        mdp: The decision process, with γ < 1.
        policy: The current policy.
        max_kl: ε, which the quadratic approximation of the step's mean KL divergence equals.

    Returns:
        The updated policy.
    """
    return policy.moved(_compute_natural_step(Surrogate(mdp, policy), policy, max_kl))


def trpo_step(mdp: MDP, policy: Softmax, max_kl: float = 0.01) -> Softmax:
    """Take a TRPO step: `natural_gradient_step`, with backtracking until L > 0 and the mean KL is ≤ ε.

    Args:
        mdp: The decision process, with γ < 1.
        policy: The current policy.
        max_kl: The limit ε on the mean KL divergence.

    Returns:
        The updated policy. Its parameters are unchanged if no step improves the surrogate objective L.
    """
    surrogate = Surrogate(mdp, policy)
    step = _compute_natural_step(surrogate, policy, max_kl)

    def compute_improvement_and_kl(fraction: float) -> tuple[float, float]:
        candidate = policy.moved(fraction * step)
        return surrogate(candidate), surrogate.kl(candidate)

    return policy.moved(numerics.search_step_fraction(compute_improvement_and_kl, max_kl) * step)


def ppo_step(
    mdp: MDP, policy: Softmax, clip: float = 0.2, epochs: int = 20, learning_rate: float = 1.0
) -> Softmax:
    """Take a PPO step: gradient ascent on Σ ρ(s, a) min(rA, clip(r, 1 − ε, 1 + ε)·A), with r = π'/π.

    Args:
        mdp: The decision process, with γ < 1.
        policy: The current policy π.
        clip: The clip range ε.
        epochs: The number of gradient steps.
        learning_rate: The step size of each.

    Returns:
        The updated policy π'.
    """
    surrogate = Surrogate(mdp, policy)
    clip = checks.to_float("clip", clip)
    for _ in range(checks.to_count("epochs", epochs)):
        policy = policy.moved(learning_rate * surrogate.clipped_gradient(policy, clip))
    return policy


def _compute_natural_direction(surrogate: Surrogate, policy: Softmax) -> Array:
    """Return F⁺∇L, the coefficients of the least-squares fit of the scores to the advantages."""
    if policy.features is None:
        # For logits the fit is exact. An iterative solver would be inaccurate for unlikely actions.
        is_visited = surrogate.occupancy > 0
        action_counts = np.count_nonzero(is_visited, axis=1, keepdims=True).clip(min=1)
        means = np.where(is_visited, surrogate.advantages, 0).sum(1, keepdims=True) / action_counts
        return np.where(is_visited, surrogate.advantages - means, 0)
    return numerics.solve_conjugate_gradients(
        lambda direction: policy.sum_scores(surrogate.occupancy * policy.scores_along(direction)),
        policy.sum_scores(surrogate.occupancy * surrogate.advantages),
        iterations=CG_ITERATIONS_PER_PARAMETER * policy.theta.size,
    )


def _compute_natural_step(surrogate: Surrogate, policy: Softmax, max_kl: float) -> Array:
    direction = _compute_natural_direction(surrogate, policy)
    curvature = float((surrogate.occupancy * policy.scores_along(direction) ** 2).sum())
    return numerics.compute_trust_region_scale(curvature, checks.to_float("max_kl", max_kl)) * direction
