"""Proximal policy optimization."""

from typing import override

from torch import Tensor

from ctrl_rl.config.workflows import TrainConfig
from ctrl_rl.numerics import compute_clipped_surrogate
from ctrl_rl.rl.algorithm import Problem
from ctrl_rl.rl.on_policy.base import FirstOrderOnPolicy

MAX_LOG_RATIO = 20
"""Keeps the probability ratio finite."""


class PPO(FirstOrderOnPolicy):
    """Several epochs of minibatch steps on the clipped surrogate, for each rollout."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._actor_step = self.compiled(self.actor_step)

    @classmethod
    @override
    def get_used_settings(cls, config: TrainConfig) -> frozenset[str]:
        return super().get_used_settings(config) | {"ppo.clip"}

    @override
    def update_actor(self, minibatches: list[Tensor], old_log_prob: Tensor, advantage: Tensor) -> None:
        for indices in minibatches:
            self._actor_step(indices, old_log_prob, advantage)

    def actor_step(self, indices: Tensor, old_log_prob: Tensor, advantage: Tensor) -> None:
        """Take one gradient step on the minibatch `indices`. See `update_actor` for the other arguments."""
        log_ratio = self.compute_log_prob(indices) - old_log_prob[indices]
        ratio = log_ratio.clamp(max=MAX_LOG_RATIO).exp()
        loss = -compute_clipped_surrogate(ratio, advantage[indices], self.settings.clip).mean()
        self.minimize_actor_loss(loss, indices)
