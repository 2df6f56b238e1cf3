"""The HJB residual as a term of a critic's loss."""

import math
from collections.abc import Callable
from typing import override

import torch
from torch import Tensor, nn

from ctrl_rl.numerics import discount_rate
from ctrl_rl.rl.critics.base import ActionValueCritic, ReplayMinibatch, StateValueCritic
from ctrl_rl.rl.losses.base import AuxiliaryLoss, RolloutContext, RolloutEstimator
from ctrl_rl.rl.losses.config import HJBConfig
from ctrl_rl.solvers.hjb.residual import hjb_residual
from ctrl_rl.tasks.task import Task
from ctrl_rl.tasks.transitions import Transitions


class HJBResidualLoss(AuxiliaryLoss):
    """The Huber penalty of ε·dt, with ε = r/dt + ∇V·ṡ + ½tr(σσᵀ∇²V) − αV − (Q − V)/dt.

    Args:
        task: Gives the control period and the rates of a transition.
        settings: The loss's weight and fraction.
        gamma: The discount factor.
        batch_size: Number of samples in the critic's minibatch.
        is_task_reward: Whether the transitions hold the task's reward, whose exact rate the task may know.
    """

    gamma: Tensor
    alpha: Tensor
    """The discount rate, per second."""

    def __init__(
        self, task: Task, settings: HJBConfig, gamma: float, batch_size: int, is_task_reward: bool
    ) -> None:
        super().__init__(settings.weight, settings.fraction, batch_size)
        self._task = task
        self._is_task_reward = is_task_reward
        self.register_buffer("gamma", torch.tensor(gamma), persistent=False)
        self.register_buffer("alpha", torch.tensor(discount_rate(gamma, task.dt)), persistent=False)

    def compute_residual(
        self, value: Callable[[Tensor], Tensor], batch: Transitions, advantage: Tensor | float
    ) -> Tensor:
        """Return the residual of each step of `batch`, in reward units like `value` and `advantage`."""
        dt = self._task.dt
        motion = self._task.compute_motion(batch)
        if not self._is_task_reward:
            motion = motion._replace(reward_rate=batch.reward / dt)
        return hjb_residual(value, motion, self.alpha, advantage / dt) * dt

    def forward(
        self,
        value: Callable[[Tensor], Tensor],
        scale: Tensor,
        batch: Transitions,
        advantage: Tensor | float = 0.0,
    ) -> Tensor:
        """Return the weighted scalar loss.

        Args:
            value: Maps raw observations to V in reward units.
            scale: The unit of the residual, in reward units.
            batch: The transitions.
            advantage: Q − V of each, in reward units.
        """
        error = self.compute_residual(value, batch, advantage) / scale
        # The Huber penalty, since an impact that `smooth` misses gives a very large residual.
        penalty = 2 * nn.functional.huber_loss(error, torch.zeros_like(error), reduction="none")
        return self.reduce_penalty(batch, penalty)

    @override
    def make_rollout_estimator(self, context: RolloutContext) -> RolloutEstimator:
        def estimate_mean_transitions(advantage: Tensor) -> tuple[Tensor, Tensor]:
            batch = context.rollout.get_samples()
            noise = context.rollout.noise.flatten(0, 1)
            mean_residual = context.rollout.get_residual_actions() - context.distribution.std * noise
            encoded = context.policy.encoder(batch.observation)
            mean_action = context.policy.apply_residual(encoded, mean_residual)
            return average_over_actions(self._task, batch, noise, mean_action).rows, advantage

        return estimate_mean_transitions

    @override
    def compute_value_loss(self, critic: StateValueCritic, batch: Transitions, targets: Tensor) -> Tensor:
        mean_transitions = Transitions(targets, batch.observation_size)
        return self.forward(critic.compute_value, critic.scale, mean_transitions)

    @override
    def compute_q_loss(
        self, critic: ActionValueCritic, minibatch: ReplayMinibatch, prediction: Tensor | None
    ) -> Tensor:
        batch = minibatch.transitions[: self.sample_count]
        advantage = critic.compute_advantage(batch, prediction)
        return self.forward(critic.compute_value, critic.compute_td_scale(), batch, advantage)


class TDResidualLoss(HJBResidualLoss):
    """The same penalty of r + γV(s') − V(s) − (Q − V): an experimental control without the derivative."""

    @override
    def compute_residual(
        self, value: Callable[[Tensor], Tensor], batch: Transitions, advantage: Tensor | float
    ) -> Tensor:
        current_value, next_value = value(torch.stack([batch.observation, batch.next_observation]))
        td_error: Tensor = batch.reward + self.gamma * next_value - current_value - advantage
        return td_error


def average_over_actions(task: Task, batch: Transitions, noise: Tensor, mean_action: Tensor) -> Transitions:
    """Return `batch` without the part of its next observations and rewards that exploration explains.

    An on-policy residual is zero only on average over actions, so squaring it for each sample would flatten
    the advantage. The noise is independent of the state, so projecting on its first two Hermite polynomials
    isolates its effect with no further simulation.

    Args:
        task: Gives the change of the observation, with angles wrapped.
        batch: The transitions.
        noise: The standard normal exploration noise of each, shape (batch_size, action_size).
        mean_action: The action without that noise, which replaces `batch.action`.
    """
    basis = torch.cat([noise, (noise.square() - 1) / math.sqrt(2)], -1)
    outcome = torch.cat([task.compute_change(batch), batch.reward[:, None]], -1)
    explained = basis @ (basis.T @ (outcome - outcome.mean(0)) / len(basis))
    explained_change, explained_reward = explained.split([batch.observation_size, 1], -1)
    averaged = Transitions(batch.rows.clone(), batch.observation_size)
    averaged.next_observation.sub_(explained_change)
    averaged.reward.sub_(explained_reward.squeeze(-1))
    averaged.action.copy_(mean_action)
    return averaged
