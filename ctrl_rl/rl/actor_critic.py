"""What all built-in learners consist of: a policy, a critic and auxiliary losses."""

from collections.abc import Iterator
from typing import cast, override

import torch
from pydantic import BaseModel
from torch import Tensor

from ctrl_rl.checkpoint_keys import migrate_format1_keys
from ctrl_rl.config.workflows import TrainConfig
from ctrl_rl.deploy.interface import Interface
from ctrl_rl.nn.adam import Adam
from ctrl_rl.nn.networks import MLPSpec
from ctrl_rl.rl.algorithm import Algorithm, Problem
from ctrl_rl.rl.critics.base import Critic, CriticContext
from ctrl_rl.rl.encoder import Encoder
from ctrl_rl.rl.losses.base import AuxiliaryLoss
from ctrl_rl.rl.policies import ResidualPolicy

# In format 1, each critic stored a copy of the policy's action bounds, and some a copy of its encoder.
FORMAT1_KEYS = {
    "critic.box": "policy.box",
    "critic.encoder": "encoder",
    "hjb": "auxiliary_losses.hjb",
    "actor_optimiser": "actor_optimizer",
    "critic_optimiser": "critic_optimizer",
    "rate_factor": "learning_rate_factor",
}


def list_group_keys(name: str, group: BaseModel) -> frozenset[str]:
    """Return the dotted keys of all the settings in `group`, which the config calls `name`."""
    return frozenset(f"{name}.{field}" for field in type(group).model_fields)


class ActorCritic[CriticType: Critic](Algorithm):
    """A residual policy with a critic. A subclass sets `critic`, `critic_optimizer` and `auxiliary_losses`.

    Args:
        problem: The task, the settings, Φ and the base action.
        squash: Whether the policy bounds its action by tanh, and not by clipping.
        layer_norm: Whether the hidden layers are normalized.
    """

    policy: ResidualPolicy
    critic: CriticType
    critic_optimizer: Adam
    auxiliary_losses: torch.nn.ModuleDict
    """Each is an AuxiliaryLoss, by the prefix of its column in metrics.csv."""
    learning_rate_factor: Tensor
    """The schedule's present factor on all learning rates."""

    def __init__(self, problem: Problem, squash: bool, layer_norm: bool = False) -> None:
        super().__init__(problem)
        interface = problem.task.interface
        mlp = MLPSpec(self.config.hidden, self.config.activation, layer_norm)
        self.encoder = Encoder(problem.task, problem.base_action)
        self.policy = ResidualPolicy(self.encoder, interface, mlp, squash)
        increment_potential = None
        if problem.reward is not None and problem.reward.settings.increment:
            increment_potential = problem.reward.compute_potential
        self.critic_context = CriticContext(
            self.policy, interface, mlp, self.config.gamma, problem.lyapunov, increment_potential
        )
        self.register_buffer("learning_rate_factor", torch.ones(()))
        migrate_format1_keys(self, FORMAT1_KEYS)

    def value(self, observation: Tensor) -> Tensor:
        """Return V in reward units, shape (...), for raw observations of shape (..., observation_size)."""
        return self.critic.compute_value(observation)

    def iterate_auxiliary_losses(self) -> Iterator[AuxiliaryLoss]:
        """Return an iterator over the values of `auxiliary_losses`."""
        return cast(Iterator[AuxiliaryLoss], iter(self.auxiliary_losses.values()))

    def get_critic_metrics(self) -> dict[str, float]:
        """Return the columns of metrics.csv that describe the critic and the auxiliary losses."""
        metrics = {"critic_loss": self.critic_optimizer.loss.item()}
        for name, loss in zip(self.auxiliary_losses, self.iterate_auxiliary_losses(), strict=True):
            metrics[f"{name}_loss"] = loss.latest_loss.item()
        return metrics | self.critic.get_metrics()

    @classmethod
    @override
    def get_used_settings(cls, config: TrainConfig) -> frozenset[str]:
        keys = {"hidden", "activation", "gamma", "time.discount_rate", "phi", "extra_losses"}
        keys |= list_group_keys("reward", config.reward)
        if not config.reward.needs_phi:
            keys.remove("reward.bounded")
        if not config.reward.kernel:
            keys |= {"lyapunov.critic", "hjb.enabled"}
            # A sweep over hjb.weight may include 0.
            if config.uses_hjb or config.hjb.weight == 0:
                keys |= list_group_keys("hjb", config.hjb)
        return frozenset(keys)


def estimate_network_floats(
    network_count: int, batch_size: int, config: TrainConfig, interface: Interface
) -> dict[str, float]:
    """Return the entries of `Algorithm.estimate_float_counts` for the networks.

    Args:
        network_count: Number of trained networks.
        batch_size: Number of samples in a gradient step.
        config: Gives the hidden layers.
        interface: Gives the observation size.
    """
    mlp = MLPSpec(config.hidden, config.activation)
    input_size = interface.observation_size
    return {
        "the networks, by hidden": network_count * mlp.estimate_parameter_floats(input_size),
        "a gradient step, by its batch": batch_size * mlp.estimate_activation_floats(input_size),
    }
