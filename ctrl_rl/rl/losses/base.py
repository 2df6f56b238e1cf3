"""The protocol of a loss that is added to a critic's own."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ctrl_rl.checkpoint_keys import migrate_format1_keys
from ctrl_rl.compilation.compiled_step import Step
from ctrl_rl.nn.distributions import DiagonalGaussian
from ctrl_rl.rl.buffers import RolloutBuffer
from ctrl_rl.rl.critics.base import ActionValueCritic, ReplayMinibatch, StateValueCritic
from ctrl_rl.rl.policies import ResidualPolicy
from ctrl_rl.tasks.transitions import Transitions


class RolloutContext(NamedTuple):
    """The parts of an on-policy learner that a loss may compute its targets from.

    Attributes:
        rollout: The buffer that holds the latest rollout.
        policy: Gives the mean of the residual action.
        distribution: The distribution of the residual action around that mean.
        compute_value: Maps raw observations to V in reward units.
        gae_lambda: The trace decay λ.
        compile_step: Compiles a step, if the run is compiled.
    """

    rollout: RolloutBuffer
    policy: ResidualPolicy
    distribution: DiagonalGaussian
    compute_value: Callable[[Tensor], Tensor]
    gae_lambda: float
    compile_step: Callable[[Step], Step]


RolloutEstimator = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Maps the advantages of the latest rollout, shape (sample_count,), to the loss's targets, shape
(sample_count, ...), and the advantages for the actor, which it may have refined."""


class AuxiliaryLoss(nn.Module, ABC):
    """A weighted penalty on the smooth transitions among the first samples of each minibatch.

    Args:
        weight: The factor on the loss, relative to the critic's own.
        fraction: The fraction of each minibatch that the loss is evaluated on.
        batch_size: Number of samples in a minibatch.
    """

    weight: Tensor
    """A tensor, so that a sweep over it compiles once."""
    latest_loss: Tensor
    """The latest value, before weighting."""

    def __init__(self, weight: float, fraction: float, batch_size: int) -> None:
        super().__init__()
        self.sample_count = math.ceil(fraction * batch_size)
        self.register_buffer("weight", torch.tensor(weight), persistent=False)
        self.register_buffer("latest_loss", torch.zeros(()))
        migrate_format1_keys(self, {"latest": "latest_loss"})

    def fit(self, sample_transitions: Callable[[], Transitions]) -> None:
        """Refit any model that the loss relies on. It is called periodically, outside the compiled update.

        Args:
            sample_transitions: Returns a large batch of recent or stored transitions.
        """

    @abstractmethod
    def make_rollout_estimator(self, context: RolloutContext) -> RolloutEstimator:
        """Return the function that an on-policy learner with this `context` calls on each rollout."""

    @abstractmethod
    def compute_value_loss(self, critic: StateValueCritic, batch: Transitions, targets: Tensor) -> Tensor:
        """Return the weighted scalar loss for an on-policy learner.

        Args:
            critic: The critic that is trained.
            batch: The first `sample_count` samples of a minibatch.
            targets: Their rows of the rollout estimator's targets.
        """

    @abstractmethod
    def compute_q_loss(
        self, critic: ActionValueCritic, minibatch: ReplayMinibatch, prediction: Tensor | None
    ) -> Tensor:
        """Return the weighted scalar loss for an off-policy learner.

        Args:
            critic: The critic that is trained.
            minibatch: The whole minibatch.
            prediction: From `critic.compute_loss` on it.
        """

    def reduce_penalty(self, batch: Transitions, penalty: Tensor) -> Tensor:
        """Return the weighted mean of `penalty`, of shape (batch_size,), masked by `batch.smooth`."""
        loss = (batch.smooth * penalty).mean()
        self.latest_loss.copy_(loss.detach())
        return self.weight * loss
