"""∇V along a rollout, by running the HJB equation's gradient backward in time, as GAE does for V."""

from collections.abc import Callable

import torch
from torch import Tensor

from ctrl_rl.rl.losses.base import RolloutContext
from ctrl_rl.tasks.transitions import Transitions

MAX_NORM_RATIO = 3.0
"""Limits a costate's norm, relative to the larger of the critic's gradient there and its root mean square.
Without it, one unstable segment of a trajectory would dominate the loss."""
NORM_EPSILON = 1e-30


@torch.enable_grad()
def compute_gradient(value: Callable[[Tensor], Tensor], observation: Tensor) -> Tensor:
    """Return the gradient of `value` at each `observation`, detached, shape (..., observation_size)."""
    observation = observation.detach().requires_grad_()
    return torch.autograd.grad(value(observation).sum(), observation)[0]


class CostateEstimator:
    """The rollout estimator of the HJB gradient loss.

    Args:
        context: The learner's rollout, policy and critic.
        compute_backup_gradients: Maps transitions and ∇V(s') to the gradients of r + γV(s') in s and in a.
        compute_norm: Maps gradients of shape (..., observation_size) to norms of shape (..., 1).
    """

    def __init__(
        self,
        context: RolloutContext,
        compute_backup_gradients: Callable[[Transitions, Tensor], tuple[Tensor, ...]],
        compute_norm: Callable[[Tensor], Tensor],
    ) -> None:
        self._context = context
        self._compute_backup_gradients = compute_backup_gradients
        self._compute_norm = compute_norm
        self._step_backward = context.compile_step(self.step_backward)

    def __call__(self, advantage: Tensor) -> tuple[Tensor, Tensor]:
        """Return ∇V of each sample, and `advantage` with that of the smooth steps replaced by ∇ₐQ·(a − ā).

        Unlike GAE's, that advantage contains no noise of later actions.
        """
        rollout = self._context.rollout.get_trajectories()
        noise = self._context.rollout.noise
        critic_gradients = compute_gradient(self._context.compute_value, rollout.next_observation)
        norms = self._compute_norm(critic_gradients)
        max_norms = MAX_NORM_RATIO * norms.maximum(norms.square().mean().sqrt())
        trace = (self._context.gae_lambda * (1 - rollout.ended) * rollout.smooth.roll(-1, 0))[..., None]
        observation_size = rollout.observation_size
        costate = critic_gradients[-1]
        results = []
        for time in reversed(range(len(rollout))):
            next_gradient = critic_gradients[time].lerp(costate, trace[time])
            result = self._step_backward(rollout.rows[time], noise[time], next_gradient, max_norms[time])
            costate = result[:, :observation_size]
            results.append(result)
        costates, model_advantage = torch.cat(results[::-1]).split([observation_size, 1], -1)
        is_smooth = rollout.smooth.flatten() > 0
        return costates.contiguous(), torch.where(is_smooth, model_advantage.squeeze(-1), advantage)

    @torch.enable_grad()
    def step_backward(self, rows: Tensor, noise: Tensor, next_gradient: Tensor, max_norm: Tensor) -> Tensor:
        """Propagate ∇V through one step of all envs, and through the policy.

        Args:
            rows: The step's transitions, shape (num_envs, width).
            noise: Their standard normal exploration noise, shape (num_envs, action_size).
            next_gradient: ∇V(s'), shape (num_envs, observation_size).
            max_norm: The limit on the result's norm, shape (num_envs, 1).

        Returns:
            ∇V(s) followed by the advantage, shape (num_envs, observation_size + 1).
        """
        policy = self._context.policy
        batch = Transitions(rows, self._context.rollout.observation_size)
        state_gradient, action_gradient = self._compute_backup_gradients(batch, next_gradient)
        observation = batch.observation.detach().requires_grad_()
        encoded = policy.encoder(observation)
        mean = policy.residual(encoded.features)
        action = policy.apply_residual(encoded, self._context.distribution.compute_sample(mean, noise))
        costate = state_gradient + torch.autograd.grad(action, observation, action_gradient)[0]
        costate = costate * (max_norm / (self._compute_norm(costate) + NORM_EPSILON)).clamp(max=1)
        mean_action = policy.apply_residual(encoded, mean)
        advantage = (action_gradient * (batch.action - mean_action)).sum(-1, keepdim=True)
        return torch.cat([costate, advantage], -1).detach()
