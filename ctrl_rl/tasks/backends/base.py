"""The interface of a simulator: step, reset and state. Episodes are the VecEnv's concern."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ctrl_rl.errors import InputError
from ctrl_rl.tasks.env_batch import Array, BatchArray, EnvBatch, Selection

type Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


class StepResult(NamedTuple):
    """What a backend reports of one step, before any reset. None stands for all zeros or all false.

    Attributes:
        observation: Without the command, shape (num_envs, size). The backend may reuse its memory.
        reward: Shape (num_envs,), like the following.
        terminated: Whether the new state is terminal.
        truncated: Whether the simulator ended the episode in a state that is not terminal.
        is_discontinuous: Whether the step had a contact switch, a push or another jump.
        diverged: Whether the simulation failed numerically. The env's other results are then discarded.
        cost: The constraint cost.
        noiseless_observation: The observation without sensor noise, if there is any.
        success: The simulator's own success flag as 0 or 1, or NaN for an env that reports none.
    """

    observation: BatchArray
    reward: BatchArray
    terminated: BatchArray | None = None
    truncated: BatchArray | None = None
    is_discontinuous: BatchArray | None = None
    diverged: BatchArray | None = None
    cost: BatchArray | None = None
    noiseless_observation: BatchArray | None = None
    success: BatchArray | None = None


class Backend[BatchType: EnvBatch](ABC):
    """A simulator of `batch.num_envs` envs.

    Attributes:
        batch: Supplies the array library, the random stream, the commands and the current observation.
        is_resumable: Whether `get_state` and the observation determine the future. If not, restoring a
            checkpoint starts new episodes.
    """

    is_resumable = True

    def __init__(self, batch: BatchType) -> None:
        self.batch = batch

    @abstractmethod
    def step(self, action: BatchArray) -> StepResult:
        """Advance every env by one control period, with `action` of shape (num_envs, action_size)."""

    @abstractmethod
    def reset(self, selection: Selection) -> BatchArray:
        """Start new episodes in the selected envs, whose commands have already been sampled.

        Returns:
            Their first observations without the command, shape (len(selection), size).
        """

    def get_state(self) -> dict[str, BatchArray]:
        """Return the live arrays that, with the observation, determine the simulator's future."""
        return {}

    def restore_state(self, state: Mapping[str, Array]) -> None:
        """Overwrite the arrays of `get_state` with the stored ones."""
        for name, array in self.get_state().items():
            array[...] = self.batch.from_numpy(state[name], array.dtype)

    def enable_exploring_starts(self, fraction: float) -> None:
        """Start `fraction` of later episodes in the task's exploring states.

        Raises:
            InputError: The task has no such states.
        """
        raise InputError("exploring_starts cannot be set for this task: it defines no exploring states.")

    def get_qpos(self) -> BatchArray:
        """Return each env's pose in the task's `get_render_model()`, shape (num_envs, nq).

        Raises:
            InputError: The simulator is not MuJoCo.
        """
        raise InputError(f"{type(self).__name__} has no MuJoCo state.")

    def compile_step(self, compiler: Compiler) -> None:  # noqa: B027
        """Apply `compiler` to the part of a step that is a pure function of tensors, if there is one."""

    def check_faults(self) -> None:  # noqa: B027
        """Raise TrainingError for a simulator fault that a step on a device could not report."""

    def close(self) -> None:  # noqa: B027
        """Release what the simulator holds outside this process."""
