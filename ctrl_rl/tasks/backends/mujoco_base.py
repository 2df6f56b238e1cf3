"""The step of a MuJoCo task around its physics: pushes, delays, measurement, noise and controller state."""

import copy
import math
from abc import abstractmethod
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple, override

import numpy as np
from torch import Tensor

from ctrl_rl.deploy.controller_memory import ControllerMemory
from ctrl_rl.tasks.backends.base import Backend, StepResult
from ctrl_rl.tasks.env_batch import BatchArray, EnvBatch, Selection
from ctrl_rl.tasks.randomization import get_factor_ranges

if TYPE_CHECKING:
    from ctrl_rl.tasks.mujoco import MujocoTask

Data = SimpleNamespace
"""MjData's fields by name, each a tensor with a leading axis over envs: float64, or float32 on Warp."""

STATE_FIELDS = ("qpos", "qvel", "act", "ctrl")
PUSHES_PER_SECOND = 1.0
PUSHED_EPISODE_FRACTION = 0.5
"""Pushes come only in this first part of an episode, so that there is time to settle."""


class Measurement(NamedTuple):
    """What a task computes from the state after a step.

    Attributes:
        observation: Without noise, controller state or command, shape (num_envs, observation_size).
        reward: Shape (num_envs,).
        terminated: Shape (num_envs,), or None if no state is terminal.
        cost: The constraint cost, shape (num_envs,), or None.
    """

    observation: Tensor
    reward: Tensor
    terminated: Tensor | None = None
    cost: Tensor | None = None


class MujocoBackend[BatchType: EnvBatch](Backend[BatchType]):
    """What the host and Warp backends share. A subclass supplies the physics.

    Attributes:
        arrays: The live simulator fields, in the array library of `batch`.
        data: The same memory as tensors, and the command, for the task.
        has_factors: Whether the envs' models are randomized.
    """

    arrays: SimpleNamespace
    data: Data

    def __init__(self, task: MujocoTask, batch: BatchType, contact_count_dtype: object) -> None:
        super().__init__(batch)
        xp = batch.xp
        vary = task.vary
        self._task = task
        self._groups = task.observation_groups
        self._memory = None if task.memory is None else copy.deepcopy(task.memory).to(batch.device)
        self._controlled_dofs = task.find_controlled_dofs() if vary.mass or vary.push else []
        self._pushed_dofs = batch.from_numpy(self._controlled_dofs, xp.int64)
        self._factor_ranges = get_factor_ranges(task.model, vary)
        self.has_factors = bool(self._factor_ranges.any())
        self._factors = batch.make_zeros(len(self._factor_ranges)) + 1

        delay_periods = math.ceil(round(vary.delay / task.dt, 9))
        self._is_delayed = delay_periods > 0
        self._delays = batch.make_zeros(dtype=xp.int64)
        """In timesteps."""
        self._actions = batch.make_zeros(1 + delay_periods, task.model.nu)
        """The latest first."""
        self._latest_action = batch.to_torch(self._actions[:, 0])
        self._initial_action = batch.from_numpy(task.get_initial_action(), batch.float_dtype)
        self._env_indices = batch.from_numpy(np.arange(batch.num_envs)[:, None], xp.int64)
        self._substep_indices = batch.from_numpy(np.arange(task.frame_skip), xp.int64)

        # Derived fields lag the state and cannot be recomputed from it, so what a step needs of them is kept.
        self._progress = batch.make_zeros()
        self._contact_counts = batch.make_zeros(dtype=contact_count_dtype)

    @abstractmethod
    def _advance(self, controls: BatchArray | None) -> None:
        """Simulate one control period with `controls` (num_envs, frame_skip, nu), or if None with ctrl."""

    @abstractmethod
    def _count_contacts(self) -> BatchArray:
        """Return each env's number of contacts, shape (num_envs,)."""

    @abstractmethod
    def _find_diverged(self) -> BatchArray | None:
        """Return the envs that diverged in the latest step, or None if it is known that none did."""

    @abstractmethod
    def _reset_physics(self, selection: Selection) -> BatchArray:
        """Reset the selected envs, with their factors, delays, progress and contact counts.

        Returns:
            The task's `observe` of the new states, shape (len(selection), observation_size).
        """

    @override
    def step(self, action: BatchArray) -> StepResult:
        batch = self.batch
        task = self._task
        is_pushed = self._push_envs() if task.vary.push else None
        previous_observation = batch.to_torch(batch.observation)
        if self._memory is not None:
            action = self._advance_controller(self._memory, previous_observation, action)
        self._apply_action(action)
        measured = task.measure_step(self.data, self._latest_action, self._update_progress())

        contact_counts = self._count_contacts()
        is_discontinuous = self._contact_counts != contact_counts
        self._contact_counts[:] = contact_counts
        if is_pushed is not None:
            is_discontinuous |= is_pushed
        if (has_jumped := task.detect_jumps(previous_observation, measured.observation)) is not None:
            is_discontinuous |= batch.from_torch(has_jumped)

        noiseless = batch.from_torch(measured.observation)
        observation = self._add_noise(noiseless)
        if self._memory is not None:
            controller_state = batch.from_torch(self.data.next_controller_state)
            observation = batch.xp.concatenate([observation, controller_state], 1)
            if task.vary.noise:
                noiseless = batch.xp.concatenate([noiseless, controller_state], 1)
        return StepResult(
            observation,
            batch.from_torch(measured.reward),
            None if measured.terminated is None else batch.from_torch(measured.terminated),
            is_discontinuous=is_discontinuous,
            diverged=self._find_diverged(),
            cost=None if measured.cost is None else batch.from_torch(measured.cost),
            noiseless_observation=noiseless if task.vary.noise else None,
        )

    @override
    def reset(self, selection: Selection) -> BatchArray:
        batch = self.batch
        observation = self._add_noise(self._reset_physics(selection))
        if self._is_delayed:
            batch.assign(self._actions, selection, self._initial_action)
        if self._memory is None:
            return observation
        state_shape = (len(selection), self._task.interface.state_size)
        controller_state = batch.xp.zeros(state_shape, dtype=observation.dtype, device=observation.device)
        return batch.xp.concatenate([observation, controller_state], 1)

    @override
    def get_state(self) -> dict[str, BatchArray]:
        state = self.get_episode_arrays()
        if self._is_delayed:
            state["actions"] = self._actions
        return state

    def get_episode_arrays(self) -> dict[str, BatchArray]:
        """Return the live arrays outside the simulator that `_reset_physics` sets and the task uses."""
        arrays = {"contacts": self._contact_counts}
        if self._task.tracks_progress:
            arrays["progress"] = self._progress
        if self.has_factors:
            arrays["factors"] = self._factors
        if self._is_delayed:
            arrays["delays"] = self._delays
        return arrays

    @override
    def get_qpos(self) -> BatchArray:
        return self.arrays.qpos

    def _push_envs(self) -> BatchArray:
        """Add random jumps to the velocities of some envs, and return which."""
        batch = self.batch
        task = self._task
        is_early = batch.elapsed < PUSHED_EPISODE_FRACTION * task.episode_steps
        is_pushed = is_early & (batch.sample_uniform(0, 1, batch.num_envs) < PUSHES_PER_SECOND * task.dt)
        if (selection := batch.select(is_pushed)) is not None:
            jumps = task.vary.push * batch.sample_uniform(-1, 1, len(selection), len(self._pushed_dofs))
            velocities = batch.take(self.arrays.qvel, selection)
            change = batch.xp.zeros_like(velocities)
            change[:, self._pushed_dofs] = jumps
            batch.assign(self.arrays.qvel, selection, velocities + change)
        return is_pushed

    def _advance_controller(
        self, memory: ControllerMemory, observation: Tensor, action: BatchArray
    ) -> BatchArray:
        """Give the task the `observation` and the next controller state, and return the limited action."""
        measurement, state, command = (
            observation[:, self._groups[name]] for name in ("measurement", "controller_state", "command")
        )
        limited_action = memory.limit_action(state, self.batch.to_torch(action))
        self.data.observation = observation
        self.data.next_controller_state = memory.forward(measurement, state, limited_action.float(), command)
        return self.batch.from_torch(limited_action)

    def _apply_action(self, action: BatchArray) -> None:
        if not self._is_delayed:
            self._actions[:, 0] = action
            self.arrays.ctrl[:] = action
            self._advance(None)
            return
        self._actions[:] = self.batch.xp.roll(self._actions, 1, 1)
        self._actions[:, 0] = action
        ages = -((self._substep_indices - self._delays[:, None]) // self._task.frame_skip)
        self._advance(self._actions[self._env_indices, ages])

    def _update_progress(self) -> Tensor:
        """Store the task's progress, and return its mean rate over the step."""
        batch = self.batch
        if not self._task.tracks_progress:
            return batch.to_torch(self._progress)
        progress = batch.from_torch(self._task.progress(self.data))
        speed = (progress - self._progress) / self._task.dt
        self._progress[:] = progress
        return batch.to_torch(speed)

    def _add_noise(self, observation: BatchArray) -> BatchArray:
        std = self._task.vary.noise
        return observation + self.batch.sample_normal(std, *observation.shape) if std else observation
