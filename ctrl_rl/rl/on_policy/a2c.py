"""Advantage actor-critic."""

from typing import override

from torch import Tensor

from ctrl_rl.rl.buffers import ALL_SAMPLES
from ctrl_rl.rl.on_policy.base import FirstOrderOnPolicy


class A2C(FirstOrderOnPolicy):
    """One step along the policy gradient for each rollout."""

    defaults = {"ppo": {"horizon": 8, "epochs": 1, "learning_rate": 2e-3}}

    @override
    def update_actor(self, minibatches: list[Tensor], old_log_prob: Tensor, advantage: Tensor) -> None:
        loss = -(advantage * self.compute_log_prob(ALL_SAMPLES)).mean()
        self.minimize_actor_loss(loss, ALL_SAMPLES)
