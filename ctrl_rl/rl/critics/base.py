"""The Critic protocol, with its refinements for learning from rollouts and from replay."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, override

import torch
from torch import Tensor, nn

from ctrl_rl.deploy.interface import Interface
from ctrl_rl.lyapunov.scaled_phi import ScaledPhi
from ctrl_rl.nn.networks import MLPSpec
from ctrl_rl.rl.encoder import EncodedObservation
from ctrl_rl.rl.policies import ResidualPolicy
from ctrl_rl.tasks.transitions import Transitions

MIN_SCALE = 1e-8
MIN_DISCOUNT_COMPLEMENT = 1e-3
"""The lower limit on 1 − γ when the scale of returns is estimated from that of rewards."""


@dataclass(frozen=True)
class CriticContext:
    """What a critic reads. Its modules do not become submodules of the critic, which does not train them.

    Args:
        policy: The policy that is evaluated. The critic uses its encoder too.
        interface: Gives the observation and action sizes.
        mlp: The hidden layers of the critic's networks.
        gamma: The discount factor.
        lyapunov: Φ, if it is a term of the critic.
        increment_potential: Φ in reward units, if the reward is Φ(s) − Φ(s').
    """

    policy: ResidualPolicy
    interface: Interface
    mlp: MLPSpec
    gamma: float
    lyapunov: ScaledPhi | None
    increment_potential: Callable[[Tensor], Tensor] | None


class Critic(nn.Module, ABC):
    """A learned value function. Its trainable parameters are those that require a gradient.

    Args:
        context: The policy, the network sizes and Φ.
    """

    scale: Tensor
    """A typical size of the value, in reward units. Normalized values are divided by it."""

    def __init__(self, context: CriticContext) -> None:
        super().__init__()
        self.context = context
        self.register_buffer("scale", torch.ones(()))

    def encode(self, observation: Tensor) -> EncodedObservation:
        """Encode raw observations with the policy's encoder."""
        return self.context.policy.encoder.forward(observation)

    @abstractmethod
    def compute_value(self, observation: Tensor) -> Tensor:
        """Return V in reward units, shape (...), for raw observations of shape (..., observation_size)."""

    def get_metrics(self) -> dict[str, float]:
        """Return the critic's own columns of metrics.csv."""
        return {}


class RolloutMinibatch(NamedTuple):
    """Samples of the latest rollout.

    Attributes:
        transitions: The samples, batch_size of them.
        indices: Their indices in the batch that `prepare_rollout` was given, shape (batch_size,).
        features: Their encoded observations, shape (batch_size, feature_count).
        targets: Their results of `subtract_known_value`, in reward units, shape (batch_size,).
    """

    transitions: Transitions
    indices: Tensor
    features: Tensor
    targets: Tensor


class StateValueCritic(Critic):
    """V(s), fitted to the latest rollout."""

    @abstractmethod
    def compute_loss(self, minibatch: RolloutMinibatch) -> Tensor:
        """Return the scalar loss on `minibatch`."""

    def prepare_rollout(self, batch: Transitions, generator: torch.Generator, is_first: bool) -> None:
        """Compute what all epochs on a rollout have in common.

        Args:
            batch: The flattened rollout.
            generator: The source of any random draw.
            is_first: Whether this is the first rollout of the run, which sets the scales.
        """
        if is_first:
            self.scale.copy_(batch.reward.square().mean().sqrt().clamp(min=MIN_SCALE))

    def subtract_known_value(self, observation: Tensor, returns: Tensor) -> Tensor:
        """Return the part of `returns`, in reward units, that the networks must fit at `observation`."""
        return returns

    def update_scale(self, targets: Tensor, weight: float) -> None:
        """Move the square of `scale` by the fraction `weight` toward the mean square of `targets`."""
        mean_square = self.scale.square().lerp(targets.square().mean(), weight)
        self.scale.copy_(mean_square.sqrt().clamp(min=MIN_SCALE))


class Bootstrap(NamedTuple):
    """The parts of the n-step target `rewards + discount·Q(encoded, action)`.

    Attributes:
        rewards: The discounted sum of up to n rewards, shape (batch_size,).
        discount: The discount after those steps, 0 after a termination, shape (batch_size,).
        encoded: The observation after those steps.
        action: The target policy's action there, in the task's units, shape (batch_size, action_size).
    """

    rewards: Tensor
    discount: Tensor
    encoded: EncodedObservation
    action: Tensor


class ReplayMinibatch(NamedTuple):
    """Samples of the replay buffer. The expensive parts are functions, since not every critic reads them.

    Attributes:
        transitions: The samples, batch_size of them.
        psi: ψ at their observations and actions if it is cached, shape (batch_size,).
        encode: Returns their encoded observations.
        compute_bootstrap: Returns the parts of their n-step targets.
        compute_target_action: Maps encoded observations to the target policy's actions, without noise.
    """

    transitions: Transitions
    psi: Tensor | None
    encode: Callable[[], EncodedObservation]
    compute_bootstrap: Callable[[], Bootstrap]
    compute_target_action: Callable[[EncodedObservation], Tensor]


class CriticLoss(NamedTuple):
    """The result of an ActionValueCritic's forward pass on a minibatch.

    Attributes:
        loss: A scalar.
        prediction: What `compute_advantage` can reuse of that pass, with one row for each sample.
    """

    loss: Tensor
    prediction: Tensor | None = None


class ActionValueCritic(Critic):
    """Q(s, a), fitted to stored transitions. Actions are in the task's units."""

    @abstractmethod
    def forward(self, encoded: EncodedObservation, action: Tensor) -> Tensor:
        """Return what the actor maximizes, shape (...): the normalized Q, or a function of equal argmax."""

    @abstractmethod
    def compute_loss(self, minibatch: ReplayMinibatch) -> CriticLoss:
        """Return the loss on `minibatch`."""

    @override
    def compute_value(self, observation: Tensor) -> Tensor:
        encoded = self.encode(observation)
        return self.scale * self.forward(encoded, self.context.policy.compute_action(encoded))

    def compute_target_q(self, encoded: EncodedObservation, action: Tensor) -> Tensor:
        """Return the normalized Q that targets bootstrap from, shape (...)."""
        return self.forward(encoded, action)

    def compute_advantage(self, batch: Transitions, prediction: Tensor | None) -> Tensor:
        """Return Q − V in reward units, shape (batch_size,).

        Args:
            batch: The first samples of a minibatch.
            prediction: From `compute_loss` on that minibatch. By default it is the normalized Q.
        """
        if prediction is None:
            prediction = self.forward(self.encode(batch.observation), batch.action)
        return self.scale * prediction[: len(batch)] - self.compute_value(batch.observation)

    def compute_td_scale(self) -> Tensor:
        """Return the unit in which the loss measures one-step errors, in reward units."""
        return self.scale

    def estimate_scale(self, reward_scale: Tensor) -> Tensor:
        """Return a typical size of the value, for rewards whose root mean square is `reward_scale`."""
        return reward_scale * math.sqrt(1 / max(1 - self.context.gamma, MIN_DISCOUNT_COMPLEMENT))

    def fit_scales(self, warmup: Transitions) -> None:
        """Set `scale` and the unit of Φ from `warmup`, the transitions before the first update."""
        reward_scale = warmup.reward.square().mean().sqrt()
        self.scale.copy_(self.estimate_scale(torch.where(reward_scale > 0, reward_scale, 1)))
        if self.context.lyapunov is not None:
            self.context.lyapunov.fit_unit(warmup.observation)

    def update_targets(self, rate: Tensor) -> None:
        """Move any target networks by the fraction `rate` toward the online networks."""
