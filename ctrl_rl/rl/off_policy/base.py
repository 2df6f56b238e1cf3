"""The update loop of off-policy algorithms: replay, warm-up, schedules and delayed actor updates."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from typing import override

import torch
from torch import Tensor

from ctrl_rl.checkpoint_keys import migrate_format1_keys
from ctrl_rl.config.workflows import TrainConfig
from ctrl_rl.deploy.interface import Interface
from ctrl_rl.errors import InputError
from ctrl_rl.nn.adam import Adam
from ctrl_rl.rl.actor_critic import ActorCritic, estimate_network_floats
from ctrl_rl.rl.algorithm import Problem, Workload
from ctrl_rl.rl.buffers import ReplayBuffer
from ctrl_rl.rl.critics.base import ActionValueCritic, Bootstrap, ReplayMinibatch
from ctrl_rl.rl.critics.factory import build_action_value_critic, uses_target_networks
from ctrl_rl.rl.encoder import EncodedObservation
from ctrl_rl.rl.losses.factory import build_auxiliary_losses
from ctrl_rl.rl.off_policy.prior_cache import PriorCache
from ctrl_rl.tasks.transitions import Transitions

MAX_GRADIENT_NORM = 10.0
REFIT_INTERVAL_STEPS = 256
"""Env steps between updates of the observation statistics, the schedule and the auxiliary losses' models."""
MODEL_SAMPLE_COUNT = 2048
DELAYED_ACTOR_INTERVAL = 2
MIN_MULTIPLICATIONS_PER_THREAD = 4_000_000
"""In one layer. With fewer, synchronizing a further thread costs more than it saves."""

LOOP_SETTINGS = frozenset(
    {
        "ddpg.batch",
        "ddpg.updates_per_step",
        "ddpg.learning_rate",
        "ddpg.critic_learning_rate",
        "ddpg.warmup_steps",
        "ddpg.critic_warmup",
        "ddpg.favour_recent",
        "ddpg.replay_size",
        "ddpg.advantage_rate",
        "ddpg.delayed_actor",
        "ddpg.layer_norm",
        "time.warmup",
        "time.updates_per_second",
    }
)
TARGET_NETWORK_SETTINGS = frozenset({"ddpg.polyak", "ddpg.return_steps", "ddpg.twin_critics"})

# Format 1 had a whole second critic beside `critic`. All but its heads were copies of the first one's state.
FORMAT1_KEYS = {
    "target_critic.heads": "critic.target_heads",
    "target_critic.box": "policy.box",
    "target_critic": "critic",
    "rate.heads.0": "critic.rate_head",
    "rate.box": "policy.box",
    "rate.lyapunov.lyapunov": "critic.lyapunov",
    "rate": "critic",
}


class OffPolicy(ActorCritic[ActionValueCritic]):
    """Trains a critic on replayed transitions, and an actor on that critic. It reads the settings `ddpg`.

    A subclass defines the actor: `build_actor`, `act`, `compute_target_action` and `compute_actor_loss`.

    Args:
        problem: The task, the settings, Φ and the base action.

    Raises:
        InputError: The run ends before the first update.
    """

    def __init__(self, problem: Problem) -> None:
        settings = problem.config.ddpg
        super().__init__(problem, squash=True, layer_norm=settings.layer_norm)
        self.settings = settings
        interface = problem.task.interface
        num_envs = self.config.envs
        if 0 < self.config.steps <= settings.warmup_steps:
            raise InputError(
                f"{type(self).__name__} starts to learn after ddpg.warmup_steps = {settings.warmup_steps}, "
                f"so steps must be larger, got {self.config.steps}."
            )

        self.critic = build_action_value_critic(self.critic_context, self.config.reward, settings)
        self.auxiliary_losses = build_auxiliary_losses(problem, settings.batch)
        self.actor_optimizer = Adam(self.build_actor(), settings.learning_rate, MAX_GRADIENT_NORM)
        self.critic_optimizer = Adam(
            self.critic.parameters(), settings.critic_learning_rate, MAX_GRADIENT_NORM
        )
        capacity_ticks = math.ceil(max(1, min(settings.replay_size, self.config.steps)) / num_envs)
        self.replay = ReplayBuffer(
            capacity_ticks * num_envs, interface.observation_size, interface.action_size, self.device
        )
        self.prior_cache = PriorCache(problem, self.replay, self.encoder, self.compiled)
        migrate_format1_keys(self, FORMAT1_KEYS)

        self.action_size = interface.action_size
        self.warmup_ticks = max(1, math.ceil(settings.warmup_steps / num_envs))
        self._refit_ticks = math.ceil(REFIT_INTERVAL_STEPS / num_envs)
        self._actor_interval = DELAYED_ACTOR_INTERVAL if settings.delayed_actor else 1
        target_rate = 1 - (1 - settings.polyak) ** self._actor_interval
        self._gamma, self.target_rate = self.make_scalar_tensors(self.config.gamma, target_rate)
        self._actor_frozen, self._actor_trained = self.make_scalar_tensors(0, 1)
        self._actor_step = self.compiled(self.actor_step)
        self._critic_step = self.compiled(self.critic_step)

    @abstractmethod
    def build_actor(self) -> Iterable[Tensor]:
        """Create what the actor needs besides `policy`, and return the parameters that its loss trains."""

    @abstractmethod
    def compute_target_action(self, encoded: EncodedObservation, noise: Tensor | None = None) -> Tensor:
        """Return the action that the critic's target bootstraps from, in the task's units.

        Args:
            encoded: The observations.
            noise: Standard normal, shape (batch_size, action_size). With None, the action is deterministic.
        """

    @abstractmethod
    def compute_actor_loss(self, encoded: EncodedObservation) -> Tensor:
        """Return the actor's scalar loss on the observations `encoded`."""

    @classmethod
    @override
    def get_used_settings(cls, config: TrainConfig) -> frozenset[str]:
        keys = super().get_used_settings(config) | LOOP_SETTINGS
        if uses_target_networks(config.reward, config.ddpg):
            keys |= TARGET_NETWORK_SETTINGS
        return keys

    @classmethod
    @override
    def estimate_workload(cls, config: TrainConfig) -> Workload:
        return Workload(config.steps * config.ddpg.updates_per_step, config.ddpg.batch)

    @classmethod
    @override
    def estimate_float_counts(cls, config: TrainConfig, interface: Interface) -> dict[str, float]:
        settings = config.ddpg
        width = Transitions.width(interface.observation_size, interface.action_size)
        replay = {"the replay buffer, by ddpg.replay_size": min(settings.replay_size, config.steps) * width}
        network_count = 3 if settings.twin_critics else 2
        return replay | estimate_network_floats(network_count, 2 * settings.batch, config, interface)

    @classmethod
    @override
    def choose_torch_threads(cls, config: TrainConfig) -> int:
        multiplications = config.ddpg.batch * max(config.hidden, default=0) ** 2
        return max(1, min(config.threads or 1, multiplications // MIN_MULTIPLICATIONS_PER_THREAD))

    @override
    def learn(self, transitions: Transitions, tick: int) -> None:
        previous_count = tick * self.config.envs
        self.replay.add(transitions, previous_count)
        self.prior_cache.update(previous_count)
        learning_ticks = tick + 1 - self.warmup_ticks
        if learning_ticks < 0:
            return
        if learning_ticks == 0:
            self._finish_warmup()
            return
        if learning_ticks % self._refit_ticks == 0:
            self._refit(tick)
        updates_per_tick = self.config.envs * self.settings.updates_per_step
        first_update = int((learning_ticks - 1) * updates_per_tick)
        for update_index in range(first_update, int(learning_ticks * updates_per_tick)):
            self._update(update_index)

    @override
    def truncate_episodes(self, tick: int) -> None:
        if tick > 0:
            start = (tick - 1) * self.config.envs % self.replay.capacity
            self.replay.stored[start : start + self.config.envs].ended.fill_(1)

    @override
    def metrics(self) -> dict[str, float]:
        return {"actor_loss": self.actor_optimizer.loss.item()} | self.get_critic_metrics()

    def compute_bootstrap(self, indices: Tensor, noise: Tensor) -> Bootstrap:
        """Return the parts of the n-step targets. The arguments are those of `critic_step`."""
        last_indices, rewards, discount = self.replay.compute_n_step_return(
            indices, self.settings.return_steps, self.config.envs, self._gamma
        )
        encoded = self.prior_cache.encode_next(last_indices)
        return Bootstrap(rewards, discount, encoded, self.compute_target_action(encoded, noise))

    def critic_step(self, indices: Tensor, noise: Tensor) -> None:
        """Take one gradient step of the critic.

        Args:
            indices: The minibatch's indices in the replay buffer.
            noise: Standard normal, for the target action, shape (batch_size, action_size).
        """
        batch = self.replay.stored[indices]
        minibatch = ReplayMinibatch(
            transitions=batch,
            psi=self.prior_cache.get_psi(indices),
            encode=lambda: self.prior_cache.encode(indices),
            compute_bootstrap=lambda: self.compute_bootstrap(indices, noise),
            compute_target_action=self.compute_target_action,
        )
        loss, prediction = self.critic.compute_loss(minibatch)
        for auxiliary in self.iterate_auxiliary_losses():
            loss = loss + auxiliary.compute_q_loss(self.critic, minibatch, prediction)
        self.critic_optimizer.minimize(loss + self.compute_extra_loss(batch), self.learning_rate_factor)

    def actor_step(self, indices: Tensor, gate: Tensor) -> None:
        """Take one gradient step of the actor, and update the target networks.

        Args:
            indices: The minibatch's indices in the replay buffer.
            gate: A scalar factor on the learning rate. With 0, the actor's parameters do not change.
        """
        loss = self.compute_actor_loss(self.prior_cache.encode(indices))
        loss = loss + self.compute_extra_loss(self.replay.stored[indices])
        self.actor_optimizer.minimize(loss, gate * self.learning_rate_factor)
        self.update_targets()

    def update_targets(self) -> None:
        """Move the target networks by `target_rate` toward the online networks."""
        self.critic.update_targets(self.target_rate)

    def _update(self, update_index: int) -> None:
        settings = self.settings
        indices = self.replay.sample_indices(settings.batch, self.random, settings.favour_recent)
        self._critic_step(indices, self.normal(settings.batch, self.action_size))
        if update_index % self._actor_interval == 0:
            # The gradients of an unfitted critic would degrade a good base action.
            is_critic_fitted = update_index >= settings.critic_warmup
            self._actor_step(indices, self._actor_trained if is_critic_fitted else self._actor_frozen)

    def _finish_warmup(self) -> None:
        warmup = self.replay.stored[: self.replay.size]
        self.encoder.update(warmup.observation)
        self.critic.fit_scales(warmup)
        self._fit_auxiliary_losses()

    def _refit(self, tick: int) -> None:
        num_envs = self.config.envs
        self._fit_auxiliary_losses()
        end = (tick + 1) * num_envs
        recent = torch.arange(end - self._refit_ticks * num_envs, end, device=self.device)
        self.encoder.update(self.replay.stored[recent % self.replay.capacity].observation)
        # Constant for the first half of the run, then falling linearly to zero.
        remaining_fraction = 1 - tick * num_envs / self.config.steps
        self.learning_rate_factor.fill_(min(1.0, 2 * remaining_fraction))

    def _fit_auxiliary_losses(self) -> None:
        for loss in self.iterate_auxiliary_losses():
            loss.fit(lambda: self.replay.stored[self.replay.sample_indices(MODEL_SAMPLE_COUNT, self.random)])
