"""What a controller reads and writes. A task states it, and the ONNX file carries it."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctrl_rl.deploy.joints import JointLayout
from ctrl_rl.deploy.legged import LeggedLayout
from ctrl_rl.errors import InputError

MAX_FLOAT32 = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Interface:
    """The layout of a controller's observation and action, and its control period."""

    observation: list[tuple[list[str], list[int]]]
    """The keys and shape of each part, in the order of the flat observation. A plain array has no keys."""
    action_shape: list[int]
    """The shape of one action."""
    action_low: list[float]
    """The lower bound of each entry of the flat action, in the task's units."""
    action_high: list[float]
    """The upper bound of each entry of the flat action."""
    control_period: float | None
    """Seconds for which an action is held, or None if the task does not state it."""
    state_size: int = 0
    """Integrators and delayed inputs. A task's observation ends with them; a controller stores its own."""
    robot: JointLayout | None = None
    """The joints behind the observation of a robot that holds a pose."""
    legged: LeggedLayout | None = None
    """The joints, actuators and PD servos of a robot that walks."""
    command_names: list[str] = field(default_factory=list)
    """The entries of a command, in order. A task's observation ends with them, after the state."""
    command_low: list[float] = field(default_factory=list)
    """The lower bound of each, to which a command is clipped."""
    command_high: list[float] = field(default_factory=list)
    """The upper bound of each."""
    privileged_size: int = 0
    """The number of last entries of a task's measurement that only its critic and its reward read."""

    @classmethod
    def of_vectors(cls, observation_size: int, low: Any, high: Any, control_period: float) -> Interface:
        """Return the interface of a task with a flat observation and action.

        Args:
            observation_size: Entries of the observation.
            low: Lower bounds of the action, shape (action_size,).
            high: Upper bounds of the action, shape (action_size,).
            control_period: Seconds for which an action is held.
        """
        return cls([([], [observation_size])], [len(low)], low.tolist(), high.tolist(), control_period)

    @classmethod
    def from_json(cls, text: str) -> Interface:
        """Parse the `ctrl_rl.interface` metadata of an ONNX file."""
        fields = json.loads(text)
        robot = JointLayout.from_fields(fields["robot"]) if fields.get("robot") else None
        legged = LeggedLayout.from_fields(fields["legged"]) if fields.get("legged") else None
        observation = [tuple(part) for part in fields["observation"]]
        return cls(**fields | {"observation": observation, "robot": robot, "legged": legged})

    def as_deployed(self) -> Interface:
        """Return a task's interface as its saved controller has it."""
        if not (self.state_size or self.offset_size or self.command_size or self.privileged_size):
            return self
        internal_size = self.privileged_size + self.state_size + self.command_size
        size = self.observation_size - internal_size + self.offset_size
        low = list(self.action_low)
        high = list(self.action_high)
        for index in self.robot.unbounded_inputs if self.robot else ():
            low[index] = -MAX_FLOAT32
            high[index] = MAX_FLOAT32
        return replace(self, observation=[([], [size])], action_low=low, action_high=high)

    def has_same_shapes(self, other: Interface) -> bool:
        """Return whether two deployed interfaces fit the same task. Trim offsets are no part of a task."""
        if self.action_shape != other.action_shape:
            return False
        if self.robot is None or other.robot is None:
            return self.observation == other.observation
        return self.observation_size - self.offset_size == other.observation_size - other.offset_size

    def split_task_observation(self, rows: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the controller's observation and state, given a task's observations of shape (batch, n)."""
        size = self.observation_size - self.offset_size
        state_start = size + self.privileged_size
        return self._append_zero_offsets(rows[:, :size]), rows[:, state_start : state_start + self.state_size]

    @property
    def offset_size(self) -> int:
        """The number of trim offsets that end a robot's deployed observation."""
        return 0 if self.robot is None else len(self.robot.offset_inputs)

    @property
    def command_size(self) -> int:
        """The number of entries of a command."""
        return len(self.command_names)

    @cached_property
    def observation_size(self) -> int:
        """The number of entries of the flat observation."""
        return sum(math.prod(shape) for _, shape in self.observation)

    @property
    def action_size(self) -> int:
        """The number of entries of the flat action."""
        return len(self.action_low)

    def flatten(self, observation: Any) -> NDArray[np.float32]:
        """Convert an env's observation, with any leading batch shape, to shape (..., observation_size)."""
        if self.robot is not None and self.robot.ctrl_terms:
            observation = _convert_to_array(observation, [])
            if observation.shape[-1:] == (self.observation_size - self.offset_size,):
                return self._append_zero_offsets(observation)  # they are zero at the trained goal
        parts = [_read_part(observation, keys, shape) for keys, shape in self.observation]
        if len(parts) == 1:
            return parts[0]
        if len({part.shape[:-1] for part in parts}) > 1:
            raise InputError("The parts of the observation have different batch shapes.")
        return np.concatenate(parts, -1)

    def _append_zero_offsets(self, observation: NDArray[Any]) -> NDArray[Any]:
        if not self.offset_size:
            return observation
        offsets = np.zeros((*observation.shape[:-1], self.offset_size), observation.dtype)
        return np.concatenate([observation, offsets], -1)


def _convert_to_array(observation: Any, keys: list[str]) -> NDArray[np.float32]:
    try:
        return np.asarray(observation, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"{_format_name(keys)} is not an array of numbers: {error}") from None


def _read_part(observation: Any, keys: list[str], shape: list[int]) -> NDArray[np.float32]:
    for key in keys:
        if not isinstance(observation, Mapping) or key not in observation:
            raise InputError(f"The observation must be a dict with the key {'.'.join(keys)!r}.")
        observation = observation[key]
    part = _convert_to_array(observation, keys)
    batch_axes = part.ndim - len(shape)
    if batch_axes < 0 or list(part.shape[batch_axes:]) != shape:
        raise InputError(
            f"{_format_name(keys)} has shape {part.shape}, but must have or end in {tuple(shape)}."
        )
    return part if len(shape) == 1 else part.reshape(*part.shape[:batch_axes], math.prod(shape))


def _format_name(keys: list[str]) -> str:
    return "".join(["The observation", *(f"[{key!r}]" for key in keys)])
