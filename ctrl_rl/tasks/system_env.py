"""A System as a Gymnasium env, for other libraries' algorithms."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils.ezpickle import EzPickle

from ctrl_rl.dynamics.arguments import as_array, round_bounds_inward
from ctrl_rl.dynamics.stepper import SystemStepper
from ctrl_rl.errors import InputError
from ctrl_rl.tasks.env_batch import Array
from ctrl_rl.tasks.faults import MAX_MAGNITUDE
from ctrl_rl.tasks.registry import make_task
from ctrl_rl.tasks.task import check_has_actions

ROUNDING_MARGIN = 1e-6
"""The relative enlargement of the observation space that covers the rounding to float32."""


class SystemEnv(gymnasium.Env[Array, Array], EzPickle):
    """A Gymnasium env with the same episodes that `train` sees.

    Args:
        system: A System, or the name of a built-in one.

    Raises:
        InputError: `system` is neither, or has no input.
    """

    def __init__(self, system: Any) -> None:
        EzPickle.__init__(self, system)
        task = make_task(system)
        if not task.has_equations:
            raise InputError("SystemEnv takes a ctrl_rl.System, or the name of a built-in one.")
        check_has_actions(task)
        self.task = task
        self.system = task.get_system()
        self.dt = task.dt
        low, high = self.system.termination_bounds
        low = np.where(self.system.is_angle, -np.pi, low)
        high = np.where(self.system.is_angle, np.pi, high)
        margin = ROUNDING_MARGIN * np.maximum(np.abs(low), np.abs(high))
        self.observation_space = spaces.Box(*np.array([low - margin, high + margin], np.float32))
        action_bounds = round_bounds_inward(task.interface.action_low, task.interface.action_high)
        self.action_space = spaces.Box(*np.array(action_bounds, np.float32))
        self._stepper = SystemStepper(self.system, max_cost=MAX_MAGNITUDE)
        self._state: Array | None = None
        self._elapsed = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        """Start an episode.

        Args:
            seed: Seeds the initial states and the diffusion.
            options: `{"state": x}` starts from x, of shape (state_size,), instead of a random state.

        Returns:
            The initial state in float32, and an empty info.
        """
        super().reset(seed=seed)
        self._stepper.refresh()
        state: Array = self.system.sample_initial_states(1, self.np_random)
        if options and "state" in options:
            state = self.system.wrap_array(as_array("state", options["state"], state.shape))
        self._state = state.astype(np.float32)
        self._elapsed = 0
        return self._state[0].copy(), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Apply an input for one control period.

        Args:
            action: Shape (input_size,). It is clipped to the System's `input_bounds`.

        Returns:
            The next state, minus the step's cost, whether the state left the termination bounds, whether the
            time limit was reached, and an empty info.

        Raises:
            InputError: `action` has the wrong shape or is not finite.
        """
        if self._state is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        inputs = as_array("action", action, (1, self.system.input_size)).astype(np.float32)
        low, high = self.system.float32_input_bounds
        inputs = np.minimum(np.maximum(inputs, low), high).astype(np.float32)
        self._state, costs, terminated = self._stepper.step(self._state, inputs, self.np_random)
        self._elapsed += 1
        time_limit = self.task.episode_steps
        truncated = time_limit is not None and self._elapsed >= time_limit
        return self._state[0].copy(), -float(costs[0]), bool(terminated[0]), truncated, {}
