"""The HJB residual's gradient as a term of a critic's loss.

The residual is zero for every state and action, so its gradient is too. That is n + m equations for each
sample, where a TD error is one. They need the Jacobians of the step, which a fitted model gives.
"""

from collections.abc import Callable, Sequence
from typing import override

import torch
from torch import Tensor

from ctrl_rl.checkpoint_keys import migrate_format1_keys
from ctrl_rl.nn.normalization import ActionBounds
from ctrl_rl.rl.critics.base import ActionValueCritic, ReplayMinibatch, StateValueCritic
from ctrl_rl.rl.losses.base import AuxiliaryLoss, RolloutContext, RolloutEstimator
from ctrl_rl.rl.losses.config import HJBConfig
from ctrl_rl.rl.losses.costates import CostateEstimator, compute_gradient
from ctrl_rl.rl.losses.fitted_model import FittedModel
from ctrl_rl.tasks.task import Task
from ctrl_rl.tasks.transitions import Transitions

QUADRATIC_RANGE = 0.3
"""In the critic's scale. The penalty of larger errors, as where V is not differentiable, grows linearly."""


class HJBGradientLoss(AuxiliaryLoss):
    """The pseudo-Huber penalty of ∇Q − ∇(r + γV(s')), with the second term constant.

    Gradients are measured per standard deviation of each observation, and per half range of each action.

    Args:
        task: Gives the sizes, the angles and the action bounds.
        settings: The loss's weight and fraction.
        gamma: The discount factor.
        batch_size: Number of samples in the critic's minibatch.
    """

    gamma: Tensor
    observation_std: Tensor

    def __init__(self, task: Task, settings: HJBConfig, gamma: float, batch_size: int) -> None:
        super().__init__(settings.weight, settings.fraction, batch_size)
        self.model = FittedModel(task)
        self.bounds = ActionBounds(task.interface.action_low, task.interface.action_high)
        self.register_buffer("gamma", torch.tensor(gamma), persistent=False)
        self.register_buffer("observation_std", torch.ones(task.interface.observation_size))
        migrate_format1_keys(self, {"box": "bounds", "spread": "observation_std"})

    @override
    def fit(self, sample_transitions: Callable[[], Transitions]) -> None:
        batch = sample_transitions()
        self.model.fit(batch)
        self.observation_std.copy_(batch.observation.std(0, correction=0))

    @torch.enable_grad()
    def compute_targets(self, batch: Transitions, next_gradient: Tensor) -> tuple[Tensor, ...]:
        """Return the gradients of r + γV(s') in the observation and in the action.

        Args:
            batch: The transitions.
            next_gradient: ∇V(s') of each, shape (batch_size, observation_size).
        """
        observation = batch.observation.detach().requires_grad_()
        action = batch.action.detach().requires_grad_()
        change, reward = self.model(observation, action)
        backup = reward + self.gamma * (next_gradient * (observation + change)).sum(-1)
        return torch.autograd.grad(backup.sum(), (observation, action))

    def compute_norm(self, gradient: Tensor) -> Tensor:
        """Return the norm of a `gradient` in the observation, per standard deviation, shape (..., 1)."""
        return (gradient * self.observation_std).square().sum(-1, keepdim=True).sqrt()

    def forward(
        self, value: Callable[..., Tensor], scale: Tensor, batch: Transitions, targets: Sequence[Tensor]
    ) -> Tensor:
        """Return the weighted scalar loss.

        Args:
            value: V(s) or Q(s, a), in reward units.
            scale: The unit of the errors, in reward units.
            batch: The transitions.
            targets: The target of the gradient in each argument of `value`.
        """
        argument_count = len(targets)
        arguments = [x.detach().requires_grad_() for x in (batch.observation, batch.action)[:argument_count]]
        gradients = torch.autograd.grad(value(*arguments).sum(), arguments, create_graph=True)
        units = (self.observation_std, self.bounds.half_range)[:argument_count]
        errors = [
            (gradient - target) * unit
            for gradient, target, unit in zip(gradients, targets, units, strict=True)
        ]
        squared_error = (torch.cat(errors, -1) / (QUADRATIC_RANGE * scale)).square().sum(-1)
        return self.reduce_penalty(batch, 2 * QUADRATIC_RANGE**2 * ((1 + squared_error).sqrt() - 1))

    @override
    def make_rollout_estimator(self, context: RolloutContext) -> RolloutEstimator:
        return CostateEstimator(context, self.compute_targets, self.compute_norm)

    @override
    def compute_value_loss(self, critic: StateValueCritic, batch: Transitions, targets: Tensor) -> Tensor:
        return self.forward(critic.compute_value, critic.scale, batch, [targets])

    @override
    def compute_q_loss(
        self, critic: ActionValueCritic, minibatch: ReplayMinibatch, prediction: Tensor | None
    ) -> Tensor:
        def compute_normalized_target_value(observation: Tensor) -> Tensor:
            encoded = critic.encode(observation)
            return critic.compute_target_q(encoded, minibatch.compute_target_action(encoded))

        def compute_q_value(observation: Tensor, action: Tensor) -> Tensor:
            return critic.scale * critic.forward(critic.encode(observation), action)

        batch = minibatch.transitions[: self.sample_count]
        next_gradient = critic.scale * compute_gradient(
            compute_normalized_target_value, batch.next_observation
        )
        return self.forward(compute_q_value, critic.scale, batch, self.compute_targets(batch, next_gradient))
