"""A System as a task. The observation is its state, and the reward is minus its cost."""

import copy
import math
from functools import cached_property
from typing import Any, override

from torch import Tensor

from ctrl_rl.deploy.interface import Interface
from ctrl_rl.dynamics.predictor import Predictor
from ctrl_rl.dynamics.riccati import get_input_range, linearize
from ctrl_rl.dynamics.system import System
from ctrl_rl.tasks.backends.base import Backend
from ctrl_rl.tasks.backends.ode import DeviceOdeBackend, HostOdeBackend
from ctrl_rl.tasks.env_batch import EnvBatch, HostBatch
from ctrl_rl.tasks.task import Equilibrium, Task
from ctrl_rl.tasks.transitions import Motion, Transitions

MAX_RESOLVED_TIME_CONSTANTS = 1.0
"""In a control period of more fastest time constants, the drift at one state is not the mean drift."""


def compute_exact_motion(system: System, x: Tensor, u: Tensor) -> Motion:
    """Return the rates of `system` at states `x` (..., state_size) and inputs `u` (..., input_size)."""
    diffusion = None if system.diffusion is None else x.new_tensor(system.diffusion)
    return Motion(x, system.dynamics(x, u), -system.cost_rate(x, u), diffusion)


def make_equilibrium(system: System, seconds: float) -> Equilibrium:
    """Return the equilibrium of `system`, linearized for a control period of `seconds`."""

    def observe(error: Tensor) -> Tensor:
        return system.wrap(error + error.new_tensor(system.goal))

    return Equilibrium(system.error, system.trim, linearize(system, seconds), observe, system.scale)


def get_system(task: Task) -> System:
    """Return `task.get_system()`."""
    return task.get_system()


class SystemTask(Task):
    """A System whose episodes start uniformly within its `state_bounds`.

    Args:
        system: The plant and its cost.
        episode_seconds: Overrides the System's episode length.
    """

    episode_steps: int
    device_simulator = "torch"
    has_equations = True

    def __init__(self, system: System, episode_seconds: float | None = None) -> None:
        self.angles = system.angles
        if episode_seconds is not None:
            system = system.replace_timing(episode_seconds=episode_seconds)
        self._set_system(system)

    @property
    def episode_seconds(self) -> float:
        """The length of an episode."""
        return self.system.episode_seconds

    @override
    def make_backend(self, batch: EnvBatch) -> Backend[Any]:
        if isinstance(batch, HostBatch):
            return HostOdeBackend(self.system, batch)
        return DeviceOdeBackend(self.system, batch)

    @override
    def get_system(self) -> System:
        return self.system

    @override
    def get_timing_settings(self) -> dict[str, Any]:
        return {"control_period": self.dt, "episode_seconds": self.episode_seconds}

    @override
    def with_control_period(self, seconds: float) -> SystemTask:
        return self._with_timing(control_period=seconds)

    @override
    def with_episode_seconds(self, seconds: float) -> SystemTask:
        return self._with_timing(episode_seconds=seconds)

    @override
    def with_default_timing(self, control_period: float, episode_seconds: float) -> SystemTask:
        definition = self.system.definition
        return self._with_timing(
            control_period=definition["control_period"] or control_period,
            episode_seconds=definition["episode_seconds"] or episode_seconds,
        )

    @override
    def equilibrium(self) -> Equilibrium:
        return make_equilibrium(self.system, self.dt)

    @cached_property
    def predict(self) -> Predictor:  # type: ignore[override]
        """Built on first use, which must precede tracing: it compares candidate schemes on samples."""
        return Predictor(self.system, self.dt)

    @override
    def compute_motion(self, batch: Transitions) -> Motion:
        """Return the exact rates at the middle of each step, or for a stiff plant the step's mean rates."""
        system = self.system
        if system.fastest_rate * self.dt > MAX_RESOLVED_TIME_CONSTANTS:
            return super().compute_motion(batch)
        x = system.wrap(batch.observation + self.compute_change(batch) / 2)
        return compute_exact_motion(system, x, batch.action)

    def _with_timing(self, **changes: float) -> SystemTask:
        task = copy.copy(self)
        if isinstance(vars(task).get("predict"), Predictor):
            del task.predict
        task._set_system(self.system.replace_timing(**changes))
        return task

    def _set_system(self, system: System) -> None:
        period = system.control_period
        self.system = system
        observation_size = system.state_size + self.command_size
        self.interface = Interface.of_vectors(observation_size, *get_input_range(system), period)
        self.episode_steps = max(1, round(system.episode_seconds / period))
        if system.discount_rate:
            gamma = math.exp(-system.discount_rate * period)
            self.defaults = {**self.defaults, "all": {**self.defaults.get("all", {}), "gamma": gamma}}
