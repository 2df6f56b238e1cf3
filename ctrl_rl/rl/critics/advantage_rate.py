"""A critic of the advantage rate, as in deep advantage updating (Tallec, Blier and Ollivier, 2019).

Q − V shrinks with the control period, and soon falls below a critic's approximation error. So Q = V + q·dt is
learned in two parts, each of a size that does not depend on dt.
"""

from typing import override

import torch
from torch import Tensor

from ctrl_rl.errors import InputError
from ctrl_rl.numerics import discount_rate
from ctrl_rl.rl.critics.base import ActionValueCritic, CriticContext, CriticLoss, ReplayMinibatch
from ctrl_rl.rl.critics.residual import ResidualCritic
from ctrl_rl.rl.encoder import EncodedObservation
from ctrl_rl.tasks.transitions import Transitions

TIME_UNIT = 0.25
"""Rates are per this fraction of the discount horizon 1/α."""


class AdvantageRateCritic(ResidualCritic, ActionValueCritic):
    """V(s) in `heads`, and q(s, a) = A(s, a) − A(s, π(s)) with A in `rate_head`.

    The loss is ((r + γV(s') − V(s))/dt − q(s, a))². There is no target network, with which values would
    propagate by only one dt in each of its time constants.

    Args:
        context: The policy, the network sizes and Φ.

    Raises:
        InputError: The discount factor is 1.
    """

    steps_per_time_unit: Tensor
    gamma: Tensor

    def __init__(self, context: CriticContext) -> None:
        if context.gamma == 1:
            raise InputError(
                "ddpg.advantage_rate needs a discount: set time.discount_rate, or gamma below 1."
            )
        super().__init__(context, action_size=0)
        self.rate_head = self.build_head(context.interface.action_size)
        steps_per_time_unit = TIME_UNIT / discount_rate(context.gamma, 1)
        self.register_buffer("steps_per_time_unit", torch.tensor(steps_per_time_unit), persistent=False)
        self.register_buffer("gamma", torch.tensor(context.gamma), persistent=False)

    def forward(self, encoded: EncodedObservation, action: Tensor) -> Tensor:
        """Return A(s, a), shape (...). Its term in Φ is the rate at which `action` changes ψ, bounded."""
        features = self.context.policy.compute_action_features(encoded, action)
        psi_rate = None
        if self.lyapunov is not None:
            psi_change = self.lyapunov(encoded.observation, action) - self.lyapunov(encoded.observation)
            psi_rate = torch.asinh(self.steps_per_time_unit * psi_change)
        return self.rate_head.forward(features, psi_rate)

    @override
    def compute_value(self, observation: Tensor) -> Tensor:
        return self.scale * self.evaluate_first_head(self.encode(observation))

    @override
    def compute_loss(self, minibatch: ReplayMinibatch) -> CriticLoss:
        batch = minibatch.transitions
        encoded = self.encode(batch.observation)
        value = self.evaluate_first_head(encoded)
        with torch.no_grad():
            policy_action = self.context.policy.compute_action(encoded)
            next_value = self.evaluate_first_head(self.encode(batch.next_observation))
            td_error = batch.reward / self.scale + self.gamma * (1 - batch.terminated) * next_value - value
        advantage_rate = self.forward(encoded, batch.action) - self.forward(encoded, policy_action)
        # The last term is zero. It gives V the semi-gradient of TD, at a size that is independent of dt.
        error = self.steps_per_time_unit * td_error - advantage_rate - (value - value.detach())
        return CriticLoss(error.square().mean(), prediction=advantage_rate)

    @override
    def compute_advantage(self, batch: Transitions, prediction: Tensor | None) -> Tensor:
        assert prediction is not None
        return self.compute_td_scale() * prediction[: len(batch)]

    @override
    def compute_td_scale(self) -> Tensor:
        return self.scale / self.steps_per_time_unit

    @override
    def estimate_scale(self, reward_scale: Tensor) -> Tensor:
        return reward_scale * self.steps_per_time_unit
