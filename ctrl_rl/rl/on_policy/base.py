"""The update loop of on-policy algorithms: Gaussian rollouts, advantages, and fitting the critic."""

from abc import abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, override

import torch
from torch import Tensor

from ctrl_rl.checkpoint_keys import migrate_format1_keys
from ctrl_rl.config.workflows import TrainConfig
from ctrl_rl.deploy.interface import Interface
from ctrl_rl.errors import InputError
from ctrl_rl.nn.adam import Adam
from ctrl_rl.nn.distributions import DiagonalGaussian
from ctrl_rl.numerics import compute_gae
from ctrl_rl.rl.actor_critic import ActorCritic, estimate_network_floats, list_group_keys
from ctrl_rl.rl.algorithm import Problem, Workload
from ctrl_rl.rl.buffers import RolloutBuffer
from ctrl_rl.rl.critics.base import RolloutMinibatch, StateValueCritic
from ctrl_rl.rl.critics.factory import build_state_value_critic
from ctrl_rl.rl.losses.base import RolloutContext
from ctrl_rl.rl.losses.factory import build_auxiliary_losses
from ctrl_rl.tasks.transitions import Transitions

MAX_GRADIENT_NORM = 0.5
MIN_SAMPLE_COUNT = 2
"""Standardizing the advantages needs this many."""
ADVANTAGE_EPSILON = 1e-20

FORMAT1_KEYS = {
    "log_std": "distribution.log_std",
    "rows": "rollout.rows",
    "noise": "rollout.noise",
    "corrections": "rollout.residual_actions",
}


class _Estimates(NamedTuple):
    """What the present critic implies for each sample of a rollout."""

    advantage: Tensor
    value_targets: Tensor
    auxiliary_targets: Sequence[Tensor]


class OnPolicy(ActorCritic[StateValueCritic]):
    """Collects a rollout, fits the critic to it, and calls `update_actor`. It reads the settings `ppo`.

    Args:
        problem: The task, the settings, Φ and the base action.

    Raises:
        InputError: The run is shorter than one rollout.
    """

    features: Tensor
    """The encoded observations of the latest rollout, computed once and not in each epoch."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, squash=False)
        self.settings = self.config.ppo
        interface = problem.task.interface
        horizon = self.settings.horizon
        self.sample_count = horizon * self.config.envs
        self.minibatch_size = self.estimate_workload(self.config).batch_size
        if self.sample_count < MIN_SAMPLE_COUNT or 0 < self.config.steps < self.sample_count:
            raise InputError(
                f"{type(self).__name__} learns from envs × ppo.horizon = {self.sample_count} steps at a "
                f"time, which must be at least {MIN_SAMPLE_COUNT} and at most steps = {self.config.steps}."
            )

        self.distribution = DiagonalGaussian(interface.action_size, self.settings.noise_scale)
        self.critic = build_state_value_critic(self.critic_context, self.config.reward, self.sample_count)
        self.auxiliary_losses = build_auxiliary_losses(problem, self.minibatch_size)
        parameters = [*self.policy.parameters(), *self.distribution.parameters()]
        self.actor_parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.critic_optimizer = Adam(
            self.critic.parameters(), self.settings.critic_learning_rate, MAX_GRADIENT_NORM
        )
        self.rollout = RolloutBuffer(
            horizon, self.config.envs, interface.observation_size, interface.action_size
        )
        features = torch.zeros(self.sample_count, self.encoder.feature_count)
        self.register_buffer("features", features, persistent=False)
        migrate_format1_keys(self, FORMAT1_KEYS)

        self._time_indices = torch.arange(horizon, device=self.device)[:, None].unbind()
        self._critic_executor = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))
        self._critic_training: Future[None] | None = None
        self._explore = self.compiled(self.explore)
        self._critic_step = self.compiled(self.critic_step)
        context = RolloutContext(
            self.rollout, self.policy, self.distribution, self.value, self.settings.gae_lambda, self.compiled
        )
        self._estimators = [loss.make_rollout_estimator(context) for loss in self.iterate_auxiliary_losses()]

    @abstractmethod
    def update_actor(self, minibatches: list[Tensor], old_log_prob: Tensor, advantage: Tensor) -> None:
        """Improve the policy on the latest rollout.

        Args:
            minibatches: The sample indices of each minibatch of each epoch.
            old_log_prob: The log density of each residual action when it was drawn, shape (sample_count,).
            advantage: The standardized advantages, shape (sample_count,).
        """

    @abstractmethod
    def get_actor_metrics(self) -> dict[str, float]:
        """Return the columns of metrics.csv that describe the actor's latest update."""

    @classmethod
    @override
    def get_used_settings(cls, config: TrainConfig) -> frozenset[str]:
        rollout_keys = list_group_keys("ppo", config.ppo) - {"ppo.clip", "ppo.learning_rate"}
        return super().get_used_settings(config) | rollout_keys

    @classmethod
    @override
    def estimate_workload(cls, config: TrainConfig) -> Workload:
        minibatch_size = min(config.ppo.minibatch, config.ppo.horizon * config.envs)
        return Workload(config.steps * config.ppo.epochs / minibatch_size, minibatch_size)

    @classmethod
    @override
    def estimate_float_counts(cls, config: TrainConfig, interface: Interface) -> dict[str, float]:
        width = Transitions.width(interface.observation_size, interface.action_size)
        # Three copies of the row, two activations of the widest layer, and an int64 index for each epoch.
        sample_floats = 3 * width + 2 * max(config.hidden, default=0) + 2 * config.ppo.epochs
        rollout = {"a rollout, by envs × ppo.horizon": config.envs * config.ppo.horizon * sample_floats}
        batch_size = cls.estimate_workload(config).batch_size
        return rollout | estimate_network_floats(2, batch_size, config, interface)

    @override
    def act(self, observation: Tensor, tick: int) -> Tensor:
        time = tick % self.settings.horizon
        if time == 0:
            self.rollout.noise.normal_(generator=self.random)
        action: Tensor = self._explore(observation, self._time_indices[time])
        return action

    @torch.no_grad()
    def explore(self, observation: Tensor, time_index: Tensor) -> Tensor:
        """Return the sampled actions, and store their residuals at `time_index`, of shape (1,)."""
        encoded = self.encoder(observation)
        mean = self.policy.residual(encoded.features)
        residual_action = self.distribution.compute_sample(mean, self.rollout.noise[time_index][0])
        self.rollout.residual_actions[time_index] = residual_action[None]
        return self.policy.apply_residual(encoded, residual_action)

    @override
    def learn(self, transitions: Transitions, tick: int) -> None:
        rollout_index, time = divmod(tick, self.settings.horizon)
        self.rollout.rows[time] = transitions.rows
        if time == self.settings.horizon - 1:
            self.learning_rate_factor.fill_(1 - rollout_index * self.sample_count / self.config.steps)
            self._update(rollout_index)

    @override
    def truncate_episodes(self, tick: int) -> None:
        self.rollout.get_trajectories()[(tick - 1) % self.settings.horizon].ended.fill_(1)

    @override
    def wait_for_updates(self) -> None:
        if self._critic_training is not None:
            self._critic_training.result()

    @override
    def metrics(self) -> dict[str, float]:
        noise_scale = self.distribution.std.mean().item()
        return self.get_actor_metrics() | self.get_critic_metrics() | {"noise_scale": noise_scale}

    def compute_log_prob(self, indices: Tensor | slice) -> Tensor:
        """Return the present log density of the residual actions at the sample `indices`."""
        mean = self.policy.residual(self.features[indices])
        return self.distribution.compute_log_prob(mean, self.rollout.get_residual_actions(indices))

    def critic_step(
        self, indices: Tensor, rows: Tensor, value_targets: Tensor, *auxiliary_targets: Tensor
    ) -> None:
        """Take one gradient step of the critic.

        Args:
            indices: The minibatch's sample indices.
            rows: A copy of the flattened rollout, which the next rollout does not overwrite.
            value_targets: The target of each sample, shape (sample_count,).
            *auxiliary_targets: The targets of each auxiliary loss, shape (sample_count, ...).
        """
        batch = Transitions(rows[indices], self.rollout.observation_size)
        minibatch = RolloutMinibatch(batch, indices, self.features[indices], value_targets[indices])
        loss = self.critic.compute_loss(minibatch)
        for auxiliary, targets in zip(self.iterate_auxiliary_losses(), auxiliary_targets, strict=True):
            count = auxiliary.sample_count
            loss = loss + auxiliary.compute_value_loss(self.critic, batch[:count], targets[indices[:count]])
        self.critic_optimizer.minimize(loss + self.compute_extra_loss(batch), self.learning_rate_factor)

    def _update(self, rollout_index: int) -> None:
        batch = Transitions(self.rollout.get_samples().rows.clone(), self.rollout.observation_size)
        self.wait_for_updates()
        self._prepare_rollout(batch, is_first=rollout_index == 0)
        if rollout_index == 0:
            # The advantages of an unfitted critic would degrade a good base action.
            for _ in range(self.settings.critic_warmup):
                estimates = self._estimate_targets(batch, scale_weight=1)
                self._train_critic(self._sample_minibatches(), batch, estimates)

        estimates = self._estimate_targets(batch, scale_weight=1 / (rollout_index + 1))
        old_log_prob = self.distribution.compute_log_prob_of_noise(self.rollout.noise.flatten(0, 1)).detach()
        minibatches = self._sample_minibatches()
        if self._can_train_concurrently():
            # The critic is not needed again until the next rollout is complete.
            self._critic_training = self._critic_executor.submit(
                self._train_critic, minibatches, batch, estimates
            )
        else:
            self._train_critic(minibatches, batch, estimates)
        advantage = estimates.advantage
        standardized_advantage = (advantage - advantage.mean()) / (advantage.std() + ADVANTAGE_EPSILON)
        self.update_actor(minibatches, old_log_prob, standardized_advantage)

    @torch.no_grad()
    def _prepare_rollout(self, batch: Transitions, is_first: bool) -> None:
        self.encoder.update(batch.observation)
        self.features.copy_(self.encoder(batch.observation).features)
        self.critic.prepare_rollout(batch, self.random, is_first)
        for loss in self.iterate_auxiliary_losses():
            loss.fit(lambda: batch)

    @torch.no_grad()
    def _estimate_targets(self, batch: Transitions, scale_weight: float) -> _Estimates:
        """Also move the critic's scale toward that of the targets, by the fraction `scale_weight`."""
        rollout = self.rollout.get_trajectories()
        value, next_value = self._compute_rollout_values(rollout)
        advantage = compute_gae(
            rollout.reward,
            value,
            next_value,
            rollout.terminated,
            rollout.ended,
            self.config.gamma,
            self.settings.gae_lambda,
        ).flatten()
        value_targets = self.critic.subtract_known_value(batch.observation, value.flatten() + advantage)
        auxiliary_targets = []
        for estimate in self._estimators:
            targets, advantage = estimate(advantage)
            auxiliary_targets.append(targets)
        self.critic.update_scale(value_targets, scale_weight)
        return _Estimates(advantage, value_targets, auxiliary_targets)

    def _compute_rollout_values(self, rollout: Transitions) -> tuple[Tensor, Tensor]:
        if not self._can_train_concurrently():
            return self.value(rollout.observation), self.value(rollout.next_observation)
        next_value = self._critic_executor.submit(torch.no_grad()(self.value), rollout.next_observation)
        return self.value(rollout.observation), next_value.result()

    def _train_critic(self, minibatches: list[Tensor], batch: Transitions, estimates: _Estimates) -> None:
        for indices in minibatches:
            self._critic_step(indices, batch.rows, estimates.value_targets, *estimates.auxiliary_targets)

    def _sample_minibatches(self) -> list[Tensor]:
        used_count = self.sample_count - self.sample_count % self.minibatch_size
        minibatches: list[Tensor] = []
        for _ in range(self.settings.epochs):
            order = torch.randperm(self.sample_count, generator=self.random, device=self.device)
            minibatches += order[:used_count].split(self.minibatch_size)
        return minibatches

    def _can_train_concurrently(self) -> bool:
        """The actor and the critic have separate parameters. Only an extra loss can read both."""
        is_compiled = bool(self.compiled_steps) and all(step.is_compiled for step in self.compiled_steps)
        has_second_thread = self.device.type == "cpu" and (self.config.threads or 1) > 1
        return is_compiled and has_second_thread and not self.problem.extra_losses


class FirstOrderOnPolicy(OnPolicy):
    """An on-policy algorithm whose actor minimizes a loss with Adam."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.actor_optimizer = Adam(self.actor_parameters, self.settings.learning_rate, MAX_GRADIENT_NORM)

    @classmethod
    @override
    def get_used_settings(cls, config: TrainConfig) -> frozenset[str]:
        return super().get_used_settings(config) | {"ppo.learning_rate"}

    def minimize_actor_loss(self, loss: Tensor, indices: Tensor | slice) -> None:
        """Take one gradient step on the scalar `loss`, plus the extra losses at the sample `indices`."""
        extra_loss = self.compute_extra_loss(self.rollout.get_samples(indices))
        self.actor_optimizer.minimize(loss + extra_loss, self.learning_rate_factor)

    @override
    def get_actor_metrics(self) -> dict[str, float]:
        return {"actor_loss": self.actor_optimizer.loss.item()}
