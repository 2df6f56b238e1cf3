"""Critics of the form −c·ψ + f_θ, fitted by regression on λ-returns or on n-step TD targets."""

from collections.abc import Iterable
from functools import reduce
from typing import cast, override

import torch
from torch import Tensor, nn

from ctrl_rl.lyapunov.critic import ResidualHead
from ctrl_rl.nn.target_networks import make_target_network, update_target_network
from ctrl_rl.rl.critics.base import (
    ActionValueCritic,
    Critic,
    CriticContext,
    CriticLoss,
    ReplayMinibatch,
    RolloutMinibatch,
    StateValueCritic,
)
from ctrl_rl.rl.encoder import EncodedObservation
from ctrl_rl.tasks.transitions import Transitions

OUTPUT_GAIN = 0.3


class ResidualCritic(Critic):
    """One or more ResidualHeads. Without Φ, each is a plain network.

    Args:
        context: The policy, the network sizes and Φ.
        action_size: Number of the heads' action inputs: 0 for V.
        head_count: Number of independent heads. The first one is the critic's value.
    """

    def __init__(self, context: CriticContext, action_size: int, head_count: int = 1) -> None:
        super().__init__(context)
        self.lyapunov = context.lyapunov
        self.heads = nn.ModuleList(self.build_head(action_size) for _ in range(head_count))
        # For the increment reward, V = Φ + f with the coefficient exactly 1.
        self._compute_known_value = None if self.lyapunov is None else context.increment_potential

    def build_head(self, action_size: int) -> ResidualHead:
        """Return a head that takes the features, `action_size` action entries, and ψ if there is one."""
        input_size = self.context.policy.encoder.feature_count + action_size
        if self.lyapunov is not None:
            input_size += 1
        return ResidualHead(self.context.mlp.build_network(input_size, 1, OUTPUT_GAIN))

    def evaluate_heads(
        self,
        heads: Iterable[nn.Module],
        encoded: EncodedObservation,
        action: Tensor | None = None,
        psi: Tensor | None = None,
    ) -> list[Tensor]:
        """Return the normalized value of each head, shape (...).

        Args:
            heads: Online or target heads.
            encoded: The observations.
            action: For heads of Q, shape (..., action_size).
            psi: ψ at these observations and actions, if it is already computed.
        """
        features = encoded.features
        if action is not None:
            features = self.context.policy.compute_action_features(encoded, action)
        if psi is None and self.lyapunov is not None:
            psi = self.lyapunov(encoded.observation, action)
        values = [head(features, psi) for head in heads]
        if self._compute_known_value is None:
            return values
        known_value = self._compute_known_value(encoded.observation) / self.scale
        return [known_value + value for value in values]

    def evaluate_first_head(self, encoded: EncodedObservation, action: Tensor | None = None) -> Tensor:
        """Return the normalized value at `encoded`, and at `action` for Q, shape (...)."""
        return self.evaluate_heads([self.heads[0]], encoded, action)[0]

    @override
    def get_metrics(self) -> dict[str, float]:
        if self.lyapunov is None:
            return {}
        return {"phi_coefficient": (cast(ResidualHead, self.heads[0]).coefficient * self.scale).item()}


class ResidualValueCritic(ResidualCritic, StateValueCritic):
    """V(s), with the loss (V(s) − λ-return)².

    Args:
        context: The policy, the network sizes and Φ.
        sample_count: Number of transitions in a rollout.
    """

    rollout_psi: Tensor
    """ψ at each sample of the latest rollout, computed once and not in each epoch."""

    def __init__(self, context: CriticContext, sample_count: int) -> None:
        super().__init__(context, action_size=0)
        self.register_buffer("rollout_psi", torch.zeros(sample_count), persistent=False)

    @override
    def compute_value(self, observation: Tensor) -> Tensor:
        return self.scale * self.evaluate_first_head(self.encode(observation))

    @override
    def prepare_rollout(self, batch: Transitions, generator: torch.Generator, is_first: bool) -> None:
        super().prepare_rollout(batch, generator, is_first)
        if self.lyapunov is None:
            return
        if is_first:
            self.lyapunov.fit_unit(batch.observation)
        self.rollout_psi.copy_(self.lyapunov(batch.observation))

    @override
    def subtract_known_value(self, observation: Tensor, returns: Tensor) -> Tensor:
        if self._compute_known_value is None:
            return returns
        return returns - self._compute_known_value(observation)

    @override
    def compute_loss(self, minibatch: RolloutMinibatch) -> Tensor:
        psi = None if self.lyapunov is None else self.rollout_psi[minibatch.indices]
        value: Tensor = self.heads[0](minibatch.features, psi)
        return (value - minibatch.targets / self.scale).square().mean()


class ResidualQCritic(ResidualCritic, ActionValueCritic):
    """Q(s, a), with the loss Σᵢ (Qᵢ(s, a) − r − γ minⱼ Q̄ⱼ(s', a'))², where Q̄ are target networks.

    Args:
        context: The policy, the network sizes and Φ.
        head_count: 2 for twin critics.
    """

    def __init__(self, context: CriticContext, head_count: int) -> None:
        super().__init__(context, context.interface.action_size, head_count)
        self.target_heads = make_target_network(self.heads)

    @override
    def forward(self, encoded: EncodedObservation, action: Tensor) -> Tensor:
        return self.evaluate_first_head(encoded, action)

    @override
    def compute_target_q(self, encoded: EncodedObservation, action: Tensor) -> Tensor:
        return self.evaluate_heads([self.target_heads[0]], encoded, action)[0]

    @override
    def compute_loss(self, minibatch: ReplayMinibatch) -> CriticLoss:
        with torch.no_grad():
            bootstrap = minibatch.compute_bootstrap()
            next_q_values = self.evaluate_heads(self.target_heads, bootstrap.encoded, bootstrap.action)
            next_q_value = reduce(torch.minimum, next_q_values)
            target = bootstrap.rewards / self.scale + bootstrap.discount * next_q_value
        action = minibatch.transitions.action
        q_values = self.evaluate_heads(self.heads, minibatch.encode(), action, minibatch.psi)
        loss = reduce(torch.add, [(q_value - target).square().mean() for q_value in q_values])
        return CriticLoss(loss, prediction=q_values[0])

    @override
    def update_targets(self, rate: Tensor) -> None:
        update_target_network(self.target_heads, self.heads, rate)
