"""Deep deterministic policy gradient."""

from collections.abc import Iterable
from typing import override

import torch
from torch import Tensor

from ctrl_rl.checkpoint_keys import migrate_format1_keys
from ctrl_rl.config.workflows import TrainConfig
from ctrl_rl.nn.distributions import ExplorationNoise
from ctrl_rl.nn.target_networks import make_target_network, update_target_network
from ctrl_rl.rl.algorithm import Problem
from ctrl_rl.rl.critics.factory import uses_target_networks
from ctrl_rl.rl.encoder import EncodedObservation
from ctrl_rl.rl.off_policy.base import OffPolicy
from ctrl_rl.rl.policies import ResidualPolicy
from ctrl_rl.tasks.transitions import Transitions

TARGET_NOISE_STD = 0.2
MAX_TARGET_NOISE = 0.5
"""Both are in unit actions."""


class DDPG(OffPolicy):
    """A deterministic actor with additive exploration noise.

    With `twin_critics`, `target_smoothing` and `delayed_actor` all on, it is TD3.
    """

    defaults = {"steps": 100_000, "envs": 4, "hidden": [128, 128], "activation": "silu"}
    target_policy: ResidualPolicy | None

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        settings = self.settings
        correlation_steps = settings.ou_steps if settings.noise == "ou" else None
        self.exploration_noise = ExplorationNoise(self.config.envs, self.action_size, correlation_steps)
        self._warmup_noise_scale, self._noise_scale, self._residual_penalty = self.make_scalar_tensors(
            settings.warmup_noise_scale, settings.noise_scale, settings.residual_penalty
        )
        self._explore = self.compiled(self.explore)
        migrate_format1_keys(self, {"noise": "exploration_noise"})

    @classmethod
    @override
    def get_used_settings(cls, config: TrainConfig) -> frozenset[str]:
        keys = {"ddpg.noise", "ddpg.noise_scale", "ddpg.warmup_noise_scale", "ddpg.residual_penalty"}
        if config.ddpg.noise == "ou":
            keys |= {"ddpg.ou_steps", "time.noise"}
        if uses_target_networks(config.reward, config.ddpg):
            keys.add("ddpg.target_smoothing")
        return super().get_used_settings(config) | keys

    @override
    def build_actor(self) -> Iterable[Tensor]:
        self.target_policy = None
        if uses_target_networks(self.config.reward, self.settings):
            self.target_policy = make_target_network(self.policy, common=[self.encoder])
        return self.policy.parameters()

    @override
    def act(self, observation: Tensor, tick: int) -> Tensor:
        noise_scale = self._warmup_noise_scale if tick < self.warmup_ticks else self._noise_scale
        action: Tensor = self._explore(
            observation, self.normal(len(observation), self.action_size), noise_scale
        )
        return action

    @torch.no_grad()
    def explore(self, observation: Tensor, noise: Tensor, noise_scale: Tensor) -> Tensor:
        """Return the policy's actions plus exploration noise, in the task's units.

        Args:
            observation: Shape (num_envs, observation_size).
            noise: Standard normal, shape (num_envs, action_size).
            noise_scale: The exploration noise's standard deviation, in unit actions.
        """
        encoded = self.encoder(observation)
        unit_action = self.policy.compute_unit_action(encoded, self.policy.residual(encoded.features))
        return self.policy.bounds.from_unit(unit_action + noise_scale * self.exploration_noise(noise))

    @override
    def learn(self, transitions: Transitions, tick: int) -> None:
        self.exploration_noise.reset_envs(transitions.ended)
        super().learn(transitions, tick)

    @override
    def compute_target_action(self, encoded: EncodedObservation, noise: Tensor | None = None) -> Tensor:
        policy = self.policy if self.target_policy is None else self.target_policy
        unit_action = policy.compute_unit_action(encoded, policy.residual(encoded.features))
        if noise is not None and self.settings.target_smoothing:
            unit_action = unit_action + (TARGET_NOISE_STD * noise).clamp(-MAX_TARGET_NOISE, MAX_TARGET_NOISE)
        return policy.bounds.from_unit(unit_action)

    @override
    def compute_actor_loss(self, encoded: EncodedObservation) -> Tensor:
        residual_action: Tensor = self.policy.residual(encoded.features)
        q_value = self.critic.forward(encoded, self.policy.apply_residual(encoded, residual_action)).mean()
        return self._residual_penalty * residual_action.square().mean() - q_value

    @override
    def update_targets(self) -> None:
        super().update_targets()
        if self.target_policy is not None:
            update_target_network(self.target_policy.residual, self.policy.residual, self.target_rate)
