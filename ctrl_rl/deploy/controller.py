"""Running a saved controller. Needs numpy and onnxruntime alone."""

import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ctrl_rl.deploy.interface import Interface
from ctrl_rl.errors import InputError, check_format
from ctrl_rl.paths import PathLike, expand_path

FILE_NAME = "controller.onnx"
FORMAT_VERSION = 3
VERSION_KEY = "ctrl_rl.format_version"
INTERFACE_KEY = "ctrl_rl.interface"
LOOP_KEY = "ctrl_rl.sampled_loop"
FAILURE_KEY = "ctrl_rl.failure_reason"
NEUTRAL_TOLERANCE = 1e-5
"""The relative error of the poles of a loop that is measured by finite differences of float32 actions."""
FORMAT_2_ROBOT_TOLERANCE = 1e-3
"""Format 2 stored the spectral radius unrounded. This is the error of a robot's model with contacts."""

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read on import; nothing may leave the machine
import onnxruntime  # noqa: E402

Rows = NDArray[np.float32]


class SampledLoop(NamedTuple):
    """The closed loop of the controller and the task's linear model, at the control period."""

    growth: float
    """The spectral radius. It is below 1 for a stable loop, and exactly 1 if a mode is neutral."""
    holds_goal: bool
    """Whether the controller gives the trim input u* at the goal. A plain learned policy does not."""


def get_controller_file(path: PathLike) -> Path:
    """Return the ONNX file of a run directory, or `path` if it is no directory."""
    given = expand_path(path)
    return given / FILE_NAME if given.is_dir() else given


def _is_finite(rows: Rows) -> bool:
    # For one row, Python's sum takes a fifth of the time of numpy's test. In float64 it cannot overflow.
    return math.isfinite(sum(rows[0].tolist())) if len(rows) == 1 else bool(np.isfinite(rows).all())


def _read_sampled_loop(metadata: dict[str, str], interface: Interface) -> SampledLoop | None:
    if LOOP_KEY not in metadata:
        return None
    loop = SampledLoop(**json.loads(metadata[LOOP_KEY]))
    tolerance = NEUTRAL_TOLERANCE if interface.robot is None else FORMAT_2_ROBOT_TOLERANCE
    is_neutral = int(metadata[VERSION_KEY]) == 2 and 1 < loop.growth <= 1 + tolerance
    return loop._replace(growth=1.0) if is_neutral else loop


class Controller:
    """A saved policy: raw observations in, bounded actions out. It can be copied and pickled.

    Args:
        onnx_model: The contents of a controller.onnx. `Controller.load` reads them from a file.
        name: What error messages call the model.

    Attributes:
        interface: The observation's layout, the action's bounds and the control period.
        sampled_loop: The local stability of the loop, or None if the task has no model.
        failure_reason: Why the solve that made the controller did not converge, or None.
        state: The integrators, clock and history, shape (batch_size, state_size). None after `reset`, or if
            it has none.
    """

    def __init__(self, onnx_model: bytes, name: object = "The controller") -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # A control loop must not wake a thread pool.
        try:
            self._session = onnxruntime.InferenceSession(onnx_model, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors have no other common base class.
            raise InputError(f"{name} is not a readable ONNX file: {error}") from None
        metadata = self._session.get_modelmeta().custom_metadata_map
        check_format(name, metadata.get(VERSION_KEY), FORMAT_VERSION)
        try:
            self.interface = Interface.from_json(metadata[INTERFACE_KEY])
            self.sampled_loop = _read_sampled_loop(metadata, self.interface)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{name} has corrupt metadata: {error!r}") from None
        self.onnx_model = onnx_model
        self.failure_reason: str | None = metadata.get(FAILURE_KEY)
        self.state: Rows | None = None
        self._command: Rows | None = None
        self.reset()
        self._outputs = [output.name for output in self._session.get_outputs()]

    @classmethod
    def load(cls, path: PathLike) -> Controller:
        """Load the controller of a run.

        Args:
            path: A run directory, or its controller.onnx.
        """
        file = get_controller_file(path)
        if not file.is_file():
            raise InputError(f"There is no controller at {file}. A run writes it when it finishes.")
        return cls(file.read_bytes(), file)

    def __reduce__(self) -> tuple[Any, ...]:
        """An onnxruntime session cannot be pickled, so a copy opens its own."""
        attributes = {name: value for name, value in vars(self).items() if name != "_session"}
        return type(self), (self.onnx_model,), attributes

    def __call__(self, observation: Any, command: ArrayLike | None = None) -> Rows:
        """Return the action for one control period, and advance the integrators.

        Args:
            observation: As the env gives it, an array or a dict of arrays, with any leading batch shape.
            command: As for `set_command`. None keeps the previous one, which is zero after `reset`.

        Returns:
            Actions in float32, in the task's units and within its bounds, shape (..., *action_shape).

        Raises:
            InputError: The observation has the wrong shape, or holds NaN or infinity.
        """
        flat = self.interface.flatten(observation)
        if command is not None:
            self.set_command(command)
        action = self.act(flat.reshape(-1, flat.shape[-1]))
        return action.reshape((*flat.shape[:-1], *self.interface.action_shape))

    def act(self, rows: Rows) -> Rows:
        """Like a call, for flat observations. An error leaves the integrators unchanged.

        Args:
            rows: Observations in float32, shape (batch_size, observation_size).

        Returns:
            Actions, shape (batch_size, action_size).
        """
        if not _is_finite(rows):
            raise InputError("The observation holds NaN or infinity, or is too large for float32.")
        inputs = {"observation": rows}
        if size := self.interface.state_size:
            inputs["state"] = np.zeros((len(rows), size), np.float32) if self.state is None else self.state
            if len(inputs["state"]) != len(rows):
                raise InputError(
                    f"The integrators follow {len(inputs['state'])} observations, and this batch has "
                    f"{len(rows)}. Call reset() first."
                )
        if self._command is not None:
            inputs["command"] = self._broadcast_command(self._command, len(rows))
        outputs: list[Rows] = self._session.run(self._outputs, inputs)
        if not _is_finite(outputs[0]):
            raise InputError("The observation is so large that the controller overflows.")
        if size:
            self.state = outputs[1]
        return outputs[0]

    def set_command(self, command: ArrayLike) -> None:
        """Set the command for the following steps. It is clipped to the trained range.

        Args:
            command: In the order of `interface.command_names`. One for the whole batch, or one for each
                observation, shape (..., command_size).

        Raises:
            InputError: The controller takes no command, or `command` has the wrong shape or is not finite.
        """
        names = self.interface.command_names
        if not names:
            raise InputError("This controller takes no command. Train one with command.type velocity.")
        try:
            values = np.array(command, np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"command is not an array of numbers: {error}") from None
        if values.shape[-1:] != (len(names),):
            raise InputError(f"command has shape {values.shape}, but must end in {len(names)}, for {names}.")
        if not np.isfinite(values).all():
            raise InputError("command holds NaN or infinity.")
        clipped = np.minimum(np.maximum(values, self.interface.command_low), self.interface.command_high)
        self._command = clipped.astype(np.float32).reshape(-1, len(names))

    @staticmethod
    def _broadcast_command(command: Rows, row_count: int) -> Rows:
        if len(command) == row_count:
            return command
        if len(command) != 1:
            raise InputError(f"There are {len(command)} commands for {row_count} observations.")
        return command.repeat(row_count, 0)

    def compute_ctrl(self, action: ArrayLike, qpos: ArrayLike, qvel: ArrayLike) -> NDArray[np.float64]:
        """Return MuJoCo's ctrl for one physics timestep.

        It is `action`, except that a walking robot's torque motors get the PD loops of
        `interface.legged.pd_servos`, whose targets `action` holds.

        Args:
            action: The controller's latest action, shape (..., nu).
            qpos: Positions as in MjData, shape (..., nq).
            qvel: Velocities as in MjData, shape (..., nv).
        """
        if self.interface.legged is None:
            return np.asarray(action, np.float64)
        return self.interface.legged.compute_ctrl(action, qpos, qvel)

    def observe(
        self, qpos: ArrayLike, qvel: ArrayLike, goal: ArrayLike | None = None, act: ArrayLike | None = None
    ) -> NDArray[np.float64]:
        """Build a robot's observation from MuJoCo's arrays.

        Args:
            qpos: Positions as in MjData, in m and rad, shape (..., nq).
            qvel: Velocities as in MjData, in m/s and rad/s, shape (..., nv).
            goal: The qpos to reach, shape (..., nq). By default, the goal of training.
            act: Actuator states as in MjData, shape (..., na). It may be None if na is 0.

        Returns:
            The observation, shape (..., observation_size).
        """
        if self.interface.legged is not None:
            if goal is not None:
                raise InputError("A walking controller has no goal pose. Pass a command to its call.")
            return self.interface.legged.observe(qpos, qvel)
        if self.interface.robot is None:
            raise InputError("Only the controller of a Robot builds its observation from qpos and qvel.")
        return self.interface.robot.observe(qpos, qvel, goal, act)

    def reset(self) -> None:
        """Clear the state and the command, if there are any. Call it between episodes."""
        self.state = None
        if size := self.interface.command_size:
            self._command = np.zeros((1, size), np.float32)
