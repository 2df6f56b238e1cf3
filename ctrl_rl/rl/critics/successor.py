"""Critics Φ − TΦ for the increment reward. Only the kernel T, the successor representation, is learned."""

from dataclasses import replace
from typing import override

import torch
from torch import Tensor

from ctrl_rl.lyapunov.kernel import Kernel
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

MAX_ROLLOUT_ANCHORS = 1024


class SuccessorCritic(Critic):
    """Φ − TΦ, with T a softmax over visited observations.

    Args:
        context: The policy, the network sizes and the reward's Φ.
        action_size: Number of action entries that T is conditioned on: 0 for V.
        anchor_count: Number of observations that T ranges over.
    """

    anchors: Tensor

    def __init__(self, context: CriticContext, action_size: int, anchor_count: int) -> None:
        super().__init__(context)
        assert context.increment_potential is not None
        self._compute_potential = context.increment_potential
        feature_count = context.policy.encoder.feature_count
        mlp = replace(context.mlp, layer_norm=False)
        self.kernel = Kernel(feature_count + action_size, feature_count, mlp)
        self.register_buffer("anchors", torch.zeros(anchor_count, context.interface.observation_size))

    def forward(self, encoded: EncodedObservation, action: Tensor | None = None) -> Tensor:
        """Return the normalized Φ − TΦ at `encoded`, and at `action` for Q, shape (...)."""
        anchor_embeddings = self.kernel.destination(self.encode(self.anchors).features)
        origins = self._compute_origins(encoded, action)
        future_potential = self.kernel.forward(
            origins, anchor_embeddings, self._compute_potential(self.anchors)
        )
        return (self._compute_potential(encoded.observation) - future_potential) / self.scale

    def compute_kernel_loss(
        self, batch: Transitions, action: Tensor | None = None, next_action: Tensor | None = None
    ) -> Tensor:
        """Return the contrastive TD loss of T.

        Args:
            batch: The transitions.
            action: For Q, the action of each transition.
            next_action: For Q, the policy's action at each next observation.
        """
        encoded = self.encode(batch.observation)
        next_encoded = self.encode(batch.next_observation)
        origins = self._compute_origins(encoded, action)
        next_origins = self._compute_origins(next_encoded, next_action)
        return self.kernel.compute_loss(
            origins, next_origins, next_encoded.features, batch.terminated, self.context.gamma
        )

    def _compute_origins(self, encoded: EncodedObservation, action: Tensor | None) -> Tensor:
        if action is None:
            return encoded.features
        return self.context.policy.compute_action_features(encoded, action)


class SuccessorValueCritic(SuccessorCritic, StateValueCritic):
    """V(s), with anchors sampled from the latest rollout.

    Args:
        context: The policy, the network sizes and the reward's Φ.
        sample_count: Number of transitions in a rollout.
    """

    def __init__(self, context: CriticContext, sample_count: int) -> None:
        super().__init__(context, action_size=0, anchor_count=min(sample_count, MAX_ROLLOUT_ANCHORS))

    @override
    def compute_value(self, observation: Tensor) -> Tensor:
        return self.scale * self.forward(self.encode(observation))

    @override
    def prepare_rollout(self, batch: Transitions, generator: torch.Generator, is_first: bool) -> None:
        super().prepare_rollout(batch, generator, is_first)
        order = torch.randperm(len(batch), generator=generator, device=self.anchors.device)
        self.anchors.copy_(batch.next_observation[order[: len(self.anchors)]])

    @override
    def compute_loss(self, minibatch: RolloutMinibatch) -> Tensor:
        return self.compute_kernel_loss(minibatch.transitions)


class SuccessorQCritic(SuccessorCritic, ActionValueCritic):
    """Q(s, a), with T conditioned on the first action, and the latest minibatch as anchors.

    Args:
        context: The policy, the network sizes and the reward's Φ.
        batch_size: Number of transitions in a minibatch.
    """

    def __init__(self, context: CriticContext, batch_size: int) -> None:
        super().__init__(context, context.interface.action_size, anchor_count=batch_size)

    @override
    def compute_loss(self, minibatch: ReplayMinibatch) -> CriticLoss:
        batch = minibatch.transitions
        self.anchors.copy_(batch.next_observation)
        next_action = self.context.policy(batch.next_observation).detach()
        return CriticLoss(self.compute_kernel_loss(batch, batch.action, next_action))
