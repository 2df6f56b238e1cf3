"""Many envs of a task, stepped together. Time limits, resets, divergence and statistics are handled here."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from ctrl_rl.errors import InputError
from ctrl_rl.tasks.backends.base import Compiler, StepResult
from ctrl_rl.tasks.commands import CommandSampler
from ctrl_rl.tasks.env_batch import Array, BatchArray, EnvBatch, HostBatch, Selection, encode_json
from ctrl_rl.tasks.faults import FaultLatch, is_in_range, make_fault_error
from ctrl_rl.tasks.transitions import SCALAR_COLUMNS, Transitions

if TYPE_CHECKING:
    from ctrl_rl.tasks.task import Task

FULL_EPISODE_SPACING = 8
"""Under `limit_episodes`, one env in this many still runs full episodes."""
NO_STEP_LIMIT = np.iinfo(np.int64).max


class VecEnv:
    """A task's envs on one backend. Build it with `Task.make_vec_env`.

    An env whose episode ends is reset within the same step. One whose simulation diverges is truncated with
    zero reward, reset and counted. Any other value that is not finite, such as a NaN action, is a fault that
    raises TrainingError: on the host in that step, and on a device in the next `check_faults`, which every
    read of the statistics or the state calls.

    Attributes:
        num_envs: Number of envs.
        backend: The simulator.
        observation: float32, shape (num_envs, observation_size). Each step makes a new tensor.
        observation_groups: The columns of each named part of the observation.
        diverged: Which envs diverged in the latest step, shape (num_envs,).
        noiseless_observation: The latest step's next observation without sensor noise, or None with no noise.
        reported_success: The latest step's `StepResult.success`.
    """

    observation: Tensor

    def __init__(self, task: Task, batch: EnvBatch) -> None:
        xp = batch.xp
        self.num_envs = batch.num_envs
        self.observation_groups = task.observation_groups
        self._batch = batch
        self._action_shape = (batch.num_envs, task.interface.action_size)
        self._is_on_host = isinstance(batch, HostBatch)
        self._command_sampler = task.command_sampler
        batch.command = batch.make_zeros(task.command_size)
        self.backend = task.make_backend(batch)

        step_limits = np.full(self.num_envs, task.episode_steps or NO_STEP_LIMIT)
        self._step_limits = batch.from_numpy(step_limits, xp.int64)
        self._all_false = batch.make_zeros(dtype=xp.bool)
        self._runs_full_episodes = ~self._all_false
        self._returns = batch.make_zeros()
        self._episode_counts = batch.make_zeros(dtype=xp.int64)
        self._return_sums = batch.make_zeros(dtype=xp.float64)
        self._divergence_counts = batch.make_zeros(dtype=xp.int64)
        self._fault_latch: FaultLatch | None = None

        self.diverged: BatchArray = self._all_false
        self.noiseless_observation: BatchArray | None = None
        self.reported_success: BatchArray | None = None
        self._reset_all_envs()

    @property
    def steps(self) -> int:
        """Steps taken so far, summed over envs."""
        return self._batch.step_count

    @property
    def episodes(self) -> int:
        """Episodes finished by the envs that run full ones."""
        return int(self._read_total(self._episode_counts))

    @property
    def finished_returns(self) -> float:
        """The sum of those episodes' returns."""
        return self._read_total(self._return_sums)

    @property
    def divergence_count(self) -> int:
        """Episodes that were truncated because the simulation diverged."""
        return int(self._read_total(self._divergence_counts))

    @property
    def command(self) -> Tensor:
        """A view of each env's current command, shape (num_envs, command_size)."""
        return self._batch.to_torch(self._batch.command)

    @property
    def is_resumable(self) -> bool:
        """Whether `restore_state` continues the stored episodes. If not, it starts new ones."""
        return self.backend.is_resumable

    def get_observation(self, group: str) -> Tensor:
        """Return the columns of the current observation that `observation_groups[group]` names."""
        return self.observation[:, self.observation_groups[group]]

    def step(self, action: Tensor) -> Transitions:
        """Advance every env by one control period, and reset those whose episode ends.

        Args:
            action: In the task's units, shape (num_envs, action_size).

        Returns:
            One transition per env.

        Raises:
            InputError: `action` has another shape.
            TrainingError: On the host, if the action or a result of the step is not finite.
        """
        batch = self._batch
        inputs = batch.from_torch(action)
        if inputs.shape != self._action_shape:
            raise InputError(f"action must have shape {self._action_shape}, got {tuple(inputs.shape)}.")
        if self._is_on_host and not is_in_range(inputs):  # A simulator would hide it, or blame itself.
            raise self._make_fault_error(self._join_rows(batch.observation, inputs, {}))

        result = self._complete_result(self.backend.step(inputs))
        batch.elapsed += 1
        terminated = self._all_false if result.terminated is None else result.terminated
        ended = terminated | (batch.elapsed >= self._step_limits)
        if result.truncated is not None:
            ended |= result.truncated
        is_discontinuous = terminated
        if result.is_discontinuous is not None:
            is_discontinuous = terminated | result.is_discontinuous
        scalars = {
            "reward": result.reward,
            "terminated": terminated,
            "ended": ended,
            "smooth": ~is_discontinuous,
            "cost": result.cost,
        }
        rows = self._join_rows(result.observation, inputs, scalars)
        transitions = self._wrap_rows(rows)
        if not self._is_on_host:
            self._latch_faults(transitions)
        elif not is_in_range(rows):
            raise self._make_fault_error(rows)

        batch.step_count += self.num_envs
        self._returns += result.reward
        self._set_observation(result.observation)
        if (selection := batch.select(ended)) is not None:
            self._count_episodes(ended, selection)
            batch.assign(batch.observation, selection, self._reset_envs(selection))
        return transitions

    def limit_episodes(self, steps: int) -> None:
        """Truncate episodes after `steps` steps, so that training sees more initial states.

        Some envs still run full episodes, or a slow drift would go unnoticed. Only they count in `episodes`.
        """
        xp = self._batch.xp
        runs_full_episodes = np.arange(self.num_envs) % FULL_EPISODE_SPACING == 0
        self._runs_full_episodes = self._batch.from_numpy(runs_full_episodes, xp.bool)
        shortened = self._step_limits.clip(max=steps)
        self._step_limits = xp.where(self._runs_full_episodes, self._step_limits, shortened)

    def enable_exploring_starts(self, fraction: float) -> None:
        """Reset all envs, and from now on start `fraction` of episodes in the task's exploring states.

        Raises:
            InputError: The task has no such states.
        """
        self.backend.enable_exploring_starts(fraction)
        self._reset_all_envs()

    def compile_step(self, compiler: Compiler) -> None:
        """Let the backend apply `compiler`, such as `Algorithm.compiled`, to its step."""
        self.backend.compile_step(compiler)

    def check_faults(self) -> None:
        """Raise TrainingError for a fault in an earlier step on a device. It waits for the queued work."""
        if self._fault_latch is not None:
            self._fault_latch.check()
        self.backend.check_faults()

    def get_state(self) -> dict[str, Array]:
        """Return the arrays for a checkpoint. On the CPU they share memory with the live state."""
        self.check_faults()
        arrays = self._get_live_arrays() | self.backend.get_state()
        state = {name: self._batch.to_numpy(array) for name, array in arrays.items()}
        return state | {"random": self._batch.get_random_state(), "steps": np.array([self.steps])}

    def restore_state(self, state: Mapping[str, Array]) -> None:
        """Continue from a result of `get_state`, of this or an earlier checkpoint format."""
        batch = self._batch
        if "episode_counts" not in state:
            state = _migrate_format1_state(state, self.num_envs)
        batch.set_random_state(state["random"])
        batch.step_count = int(state["steps"][0])
        self._fault_latch = None
        for name, array in self._get_live_arrays().items():
            array[...] = batch.from_numpy(state[name], array.dtype)
        self.backend.restore_state(state)
        if not self.is_resumable:
            self._reset_all_envs()

    def close(self) -> None:
        """Release what the backend holds outside this process."""
        self.backend.close()

    def _complete_result(self, result: StepResult) -> StepResult:
        """Append the command to the observations, truncate diverged envs, and set the public attributes."""
        self.reported_success = result.success
        self.noiseless_observation = result.noiseless_observation
        if self._command_sampler is not None:
            self._resample_commands(self._command_sampler)
            command = self._batch.command
            result = result._replace(observation=self._append_command(result.observation, command))
            if result.noiseless_observation is not None:
                self.noiseless_observation = self._append_command(result.noiseless_observation, command)
        if result.diverged is None:
            self.diverged = self._all_false
            return result
        self.diverged = result.diverged
        self._divergence_counts += result.diverged
        return self._truncate_diverged(result, result.diverged)

    def _truncate_diverged(self, result: StepResult, diverged: BatchArray) -> StepResult:
        """End those episodes as a time limit would, so that diverging is neither rewarded nor penalized."""
        where = self._batch.xp.where
        jumped = result.is_discontinuous
        return result._replace(
            observation=where(diverged[:, None], self._batch.observation, result.observation),
            reward=where(diverged, 0.0, result.reward),
            terminated=None if result.terminated is None else result.terminated & ~diverged,
            truncated=diverged if result.truncated is None else result.truncated | diverged,
            is_discontinuous=diverged if jumped is None else jumped | diverged,
            cost=None if result.cost is None else where(diverged, 0.0, result.cost),
        )

    def _join_rows(
        self, next_observation: BatchArray, action: BatchArray, scalars: Mapping[str, BatchArray | None]
    ) -> BatchArray:
        """Return the rows of Transitions. A scalar column that is absent or None is zero."""
        batch = self._batch
        columns = [
            self._all_false if column is None else column for column in map(scalars.get, SCALAR_COLUMNS)
        ]
        return batch.join_columns((batch.observation, next_observation, action), columns)

    def _wrap_rows(self, rows: BatchArray) -> Transitions:
        return Transitions(self._batch.to_torch(rows), self._batch.observation.shape[1])

    def _latch_faults(self, transitions: Transitions) -> None:
        if self._fault_latch is None:
            self._fault_latch = FaultLatch(transitions, self.steps)
        self._fault_latch.record(transitions)

    def _make_fault_error(self, rows: Array) -> Exception:
        return make_fault_error(self._wrap_rows(rows), np.full(self.num_envs, self.steps))

    def _count_episodes(self, ended: BatchArray, selection: Selection) -> None:
        batch = self._batch
        is_counted = ended & self._runs_full_episodes
        self._episode_counts += is_counted
        self._return_sums += batch.xp.where(is_counted, self._returns, 0.0)
        batch.clear(self._returns, selection)
        batch.clear(batch.elapsed, selection)

    def _reset_envs(self, selection: Selection) -> BatchArray:
        """Sample commands, reset the backend, and return the `len(selection)` first observations."""
        if self._command_sampler is None:
            return self.backend.reset(selection)
        command = self._sample_commands(self._command_sampler, selection)
        return self._append_command(self.backend.reset(selection), command)

    def _sample_commands(self, sampler: CommandSampler, selection: Selection) -> BatchArray:
        command = sampler.scale * sampler.sample(self._batch, len(selection))
        self._batch.assign(self._batch.command, selection, command)
        return command

    def _resample_commands(self, sampler: CommandSampler) -> None:
        if sampler.mean_hold_steps is None:
            return
        is_due = self._batch.sample_uniform(0, sampler.mean_hold_steps, self.num_envs) < 1
        if (selection := self._batch.select(is_due)) is not None:
            self._sample_commands(sampler, selection)

    def _reset_all_envs(self) -> None:
        self._returns[:] = 0
        self._batch.elapsed[:] = 0
        self._set_observation(self._reset_envs(self._batch.select_all()))

    def _append_command(self, observation: BatchArray, command: BatchArray) -> BatchArray:
        return self._batch.xp.concatenate([observation, command], 1)

    def _set_observation(self, observation: BatchArray) -> None:
        batch = self._batch
        batch.observation = batch.copy_to_float32(observation)
        self.observation = batch.to_torch(batch.observation)

    def _read_total(self, per_env: BatchArray) -> float:
        self.check_faults()
        return float(per_env.sum())

    def _get_live_arrays(self) -> dict[str, BatchArray]:
        batch = self._batch
        arrays = {
            "episode_counts": self._episode_counts,
            "return_sums": self._return_sums,
            "divergence_counts": self._divergence_counts,
        }
        if self.is_resumable:
            arrays |= {"observation": batch.observation, "elapsed": batch.elapsed, "returns": self._returns}
            if self._command_sampler is not None:
                arrays["command"] = batch.command
        return arrays


def _migrate_format1_state(state: Mapping[str, Array], num_envs: int) -> dict[str, Array]:
    """Format 1 stored totals over envs: in a JSON "record" on the host, and in "totals" on a device."""
    migrated = dict(state)
    if "record" in state:
        (steps, *totals), random_state = json.loads(state["record"].tobytes())
        migrated["steps"] = np.array([steps])
        migrated["random"] = encode_json(random_state)
    else:
        totals = list(state["totals"])
    for name, total in zip(("episode_counts", "divergence_counts", "return_sums"), totals, strict=True):
        migrated[name] = np.pad([total], (0, num_envs - 1))
    return migrated
