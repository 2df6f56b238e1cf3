"""The Task base class: what algorithms and workflows know of a plant, whatever simulates it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ctrl_rl.deploy.controller_memory import ControllerMemory
from ctrl_rl.deploy.interface import Interface
from ctrl_rl.dynamics.integrate import MAX_PERIODS
from ctrl_rl.dynamics.riccati import LinearQuadratic
from ctrl_rl.dynamics.system import System, wrap_angle
from ctrl_rl.errors import InputError
from ctrl_rl.tasks.backends.base import Backend
from ctrl_rl.tasks.commands import CommandSampler
from ctrl_rl.tasks.config import VaryConfig
from ctrl_rl.tasks.env_batch import CPU, Array, DeviceBatch, EnvBatch, HostBatch
from ctrl_rl.tasks.legged.config import CommandConfig, GaitConfig, ObservationConfig
from ctrl_rl.tasks.monitor import EpisodeMonitor
from ctrl_rl.tasks.periodic import PeriodicProblem
from ctrl_rl.tasks.robot.config import RobotConfig
from ctrl_rl.tasks.transitions import Motion, Transitions
from ctrl_rl.tasks.vec_env import VecEnv

if TYPE_CHECKING:
    import mujoco

    from ctrl_rl.tasks.robot.robot import Robot

DEVICE_SIMULATOR_TASKS = {"torch": "a System", "warp": "a MuJoCo task or a robot"}
SETTING_GROUP_TASKS = {
    "robot": (RobotConfig, "robot.xml or a ctrl_rl.Robot"),
    "vary": (VaryConfig, "robot.xml, a ctrl_rl.Robot or a built-in MuJoCo task"),
    "command": (CommandConfig, "robot.xml or a ctrl_rl.LeggedRobot"),
    "observation": (ObservationConfig, "a robot with command.type velocity"),
    "gait": (GaitConfig, "a robot with command.type velocity"),
}
"""The config class of each group of settings that only some tasks take, and a description of those tasks."""
ALWAYS_ACCEPTED_SETTINGS = {"robot.delay_compensation"}
"""Loading a config.yaml of format 1 sets this for every task."""


@dataclass(frozen=True)
class Equilibrium:
    """A goal at which a constant input keeps the plant at rest.

    Attributes:
        error: Maps observations (..., observation_size) to the coordinates of `model`, (..., error_size).
        trim: That input, shape (action_size,).
        model: The linear model of one control period about the goal, with its costs.
        observe: The inverse of `error`. With it, export can check the sampled loop.
        scale: A typical size of each error.
        neutral_margin: A spectral radius up to 1 + this counts as neutral, for a model with uncontrollable
            neutral modes.
    """

    error: Callable[[Tensor], Tensor]
    trim: Array
    model: LinearQuadratic
    observe: Callable[[Tensor], Tensor] | None = None
    scale: Array | float = 1.0
    neutral_margin: float = 0.0


class Task(ABC):
    """A plant with its observation, reward and episodes.

    A subclass sets `interface` and implements `make_backend`. Everything else is optional.
    """

    interface: Interface
    """The observation layout, including any command, the action bounds and the control period."""
    episode_steps: int | None = None
    """The time limit in steps, or None if the simulator ends episodes itself."""
    angles: tuple[int, ...] = ()
    """Indices of the observation entries that wrap. Networks see their sine and cosine."""
    fixed_envs: int | None = None
    """The number of envs, if the task determines it."""
    evaluation_envs: int = 500
    """How many episodes run at once when a policy is scored."""
    model_steps: int = 0
    """Simulator steps spent so far on linearization and probing."""
    defaults: Mapping[str, Mapping[str, Any]] = {}
    """Tuned settings, under an algorithm's name or under "all"."""
    phi: Callable[[Tensor], Tensor] | None = None
    """Φ of the observation, for a task that does not take it from an equilibrium."""
    predict: Callable[[Tensor, Tensor], Tensor] | None = None
    """Maps observation and action to the next observation, differentiably, for a task with such a model."""
    at_goal: Callable[[Tensor], Tensor] | None = None
    """Whether each observation is close enough to the goal, for a task that reports `success`."""
    memory: ControllerMemory | None = None
    """The update of the controller's state, if it has one."""
    command_sampler: CommandSampler | None = None
    """Samples each episode's command, which the VecEnv appends to the backend's observation."""
    vary: VaryConfig = VaryConfig()
    """The domain randomization in force. Change it with `with_settings`."""
    setting_groups: tuple[str, ...] = ()
    """Which of the groups "vary", "robot", "command", "observation" and "gait" `with_settings` accepts."""
    unused_settings: Mapping[str, str] = {}
    """The settings of those groups that the task does not read, each with a clause that says why."""
    device_simulator: str | None = None
    """The value of the setting `simulator` that steps this task on a device: "torch", "warp" or None."""
    model_file: Path | None = None
    """The MJCF file of a robot."""
    has_equations: bool = False
    """Whether `get_system` succeeds, so that the task can be solved and certified."""

    @abstractmethod
    def make_backend(self, batch: EnvBatch) -> Backend[Any]:
        """Return a new simulator that shares no state with any other.

        Args:
            batch: The envs to simulate: a HostBatch, or a DeviceBatch if `device_simulator` was requested.
        """

    def make_vec_env(
        self,
        num_envs: int,
        seed: np.random.SeedSequence,
        threads: int = 1,
        simulator: str = "host",
        device: torch.device = CPU,
    ) -> VecEnv:
        """Return new envs, each at the start of an episode.

        Args:
            num_envs: Number of envs.
            seed: Determines the initial states, commands, noise and domain randomization.
            threads: How many threads a simulator on the host may use.
            simulator: "host", or the task's `device_simulator`.
            device: Where that device simulator runs.

        Raises:
            InputError: The task does not run on `simulator`.
        """
        self.check_simulator(simulator)
        if simulator == "host":
            return VecEnv(self, HostBatch(num_envs, seed, threads))
        return VecEnv(self, DeviceBatch(num_envs, seed, device))

    def check_simulator(self, simulator: str) -> None:
        """Raise InputError unless the task runs on `simulator`.

        Args:
            simulator: "host", "torch" or "warp".
        """
        supported = ["host", self.device_simulator] if self.device_simulator else ["host"]
        if simulator not in supported:
            raise InputError(
                f"simulator {simulator} is for {DEVICE_SIMULATOR_TASKS.get(simulator, 'no task')}. "
                f"This task runs on simulator {' or '.join(supported)}."
            )

    @property
    def dt(self) -> float:
        """Seconds per step, or 1 if the env states no control period."""
        return self.interface.control_period or 1.0

    @property
    def command_size(self) -> int:
        """Number of entries of a command. They are the last ones of the observation."""
        return 0 if self.command_sampler is None else self.command_sampler.size

    @property
    def observation_groups(self) -> dict[str, slice]:
        """The columns of each named part of the observation.

        "measurement", "controller_state" and "command" partition it, in that order. A subclass may add
        groups, which may overlap those.
        """
        size = self.interface.observation_size
        command_start = size - self.command_size
        state_start = command_start - self.interface.state_size
        return {
            "measurement": slice(0, state_start),
            "controller_state": slice(state_start, command_start),
            "command": slice(command_start, size),
        }

    def equilibrium(self) -> Equilibrium | None:
        """Return the goal that gives Φ and the base action, or None if the task has no goal at rest."""
        return None

    def get_defining_settings(self) -> dict[str, Any] | None:
        """Return the settings that define the whole task with `model_file`, or None if it has user code."""
        return None

    def get_periodic_problem(self) -> PeriodicProblem | None:
        """Return the problem whose solution is Φ and the base action, if the goal is periodic."""
        return None

    def get_training_task(self) -> Task:
        """Return the task that training steps. It may have cheaper physics. Scores are always this task's."""
        return self

    def make_episode_monitor(self) -> EpisodeMonitor:
        """Return a new accumulator of the task's own metrics, for an evaluation."""
        return EpisodeMonitor()

    def get_system(self) -> System:
        """Return the plant's equations.

        Raises:
            InputError: The task has none.
        """
        raise InputError(
            "This needs a plant's equations, as a ctrl_rl.System. This task can only be trained."
        )

    def get_robot(self) -> Robot | None:
        """Return the Robot whose trim is this task's baseline and whose goal the controller tracks."""
        return None

    def get_render_model(self) -> mujoco.MjModel:
        """Return the model that a video shows.

        Raises:
            InputError: The task has none.
        """
        raise InputError("A video needs a MuJoCo task: robot.xml, or a built-in one.")

    def get_timing_settings(self) -> dict[str, Any]:
        """Return the timing settings whose defaults are computed from the plant, which a run must store."""
        return {}

    def with_settings(self, settings: Mapping[str, Any]) -> Task:
        """Return the task with other settings. This one is not modified.

        Args:
            settings: By dotted name: "control_period" and "episode_seconds", for which None keeps the task's
                value, and those of the groups "vary" and "robot".

        Raises:
            InputError: A setting that the task does not take differs from its default.
        """
        for name, value in sorted(settings.items()):
            group, _, field = name.partition(".")
            if group in SETTING_GROUP_TASKS and group not in self.setting_groups:
                config_class, description = SETTING_GROUP_TASKS[group]
                is_default = config_class().model_dump().get(field) == value
                if not is_default and name not in ALWAYS_ACCEPTED_SETTINGS:
                    raise InputError(f"{name} is for {description}, which this task is not.")
        task = self
        period = settings.get("control_period")
        if period is not None and not math.isclose(period, self.interface.control_period or 0):
            task = task.with_control_period(period)
        if (episode_seconds := settings.get("episode_seconds")) is not None:
            task = task.with_episode_seconds(episode_seconds)
        return task

    def with_control_period(self, seconds: float) -> Task:
        """Return the task with another control period.

        Args:
            seconds: The control period.

        Raises:
            InputError: The task cannot take it.
        """
        raise InputError("control_period cannot be set for this task: its env fixes how long a step lasts.")

    def with_episode_seconds(self, seconds: float) -> Task:
        """Return the task with another time limit.

        Args:
            seconds: The length of an episode.

        Raises:
            InputError: The task does not take the setting `episode_seconds`.
        """
        hint = "Set robot.episode_seconds." if "robot" in self.setting_groups else "Set it to null."
        raise InputError(f"episode_seconds is for a ctrl_rl.System, which this task is not. {hint}")

    def with_default_timing(self, control_period: float, episode_seconds: float) -> Task:
        """Return the task with these values instead of any that it computed from the plant's time scale.

        Args:
            control_period: In seconds.
            episode_seconds: The length of an episode.
        """
        return self

    def compute_change(self, batch: Transitions) -> Tensor:
        """Return the change of the observation in each step, with angles wrapped to [−π, π).

        Args:
            batch: Transitions of any leading shape. The result has shape (..., observation_size).
        """
        change = batch.next_observation - batch.observation
        if not self.angles:
            return change
        entries = [wrap_angle(x) if index in self.angles else x for index, x in enumerate(change.unbind(-1))]
        return torch.stack(entries, -1)

    def compute_motion(self, batch: Transitions) -> Motion:
        """Return the rates at the middle of each step, where a difference quotient is of second order.

        Args:
            batch: Transitions of any leading shape.
        """
        change = self.compute_change(batch)
        return Motion(batch.observation + change / 2, change / self.dt, batch.reward / self.dt)


def check_episode_length(task: Task) -> None:
    """Raise InputError if an episode has more than MAX_PERIODS steps."""
    if (task.episode_steps or 0) > MAX_PERIODS:
        raise InputError(f"An episode may have up to {MAX_PERIODS:,} steps. Lengthen control_period.")


def check_has_actions(task: Task) -> None:
    """Raise InputError if the plant has no input."""
    if not task.interface.action_size:
        raise InputError("This System has no input, so there is nothing to control. It can be certified.")
