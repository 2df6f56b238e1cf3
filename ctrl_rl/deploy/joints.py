"""From a MuJoCo robot's qpos and qvel to its controller's observation. It needs numpy alone."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ctrl_rl.errors import InputError

Array = NDArray[np.float64]

AXES = {
    "free": (".x", ".y", ".z", ".rx", ".ry", ".rz"),
    "ball": (".rx", ".ry", ".rz"),
    "slide": ("",),
    "hinge": ("",),
    "unlimited hinge": ("",),
}
_LEFT = np.array([[0, 1, 2, 3], [1, 0, 3, 2], [2, 3, 0, 1], [3, 2, 1, 0]])
_SIGNS = np.array([[1, 1, 1, 1], [-1, 1, 1, -1], [-1, -1, 1, 1], [-1, 1, -1, 1]])
"""With these, goal[_LEFT]·_SIGNS is the matrix that multiplies a quaternion by the goal's conjugate."""
_IDENTITY = np.array([1.0, 0.0, 0.0, 0.0])


class Joint(NamedTuple):
    """An observed joint of a MuJoCo model."""

    name: str
    kind: Literal["free", "ball", "slide", "hinge", "unlimited hinge"]
    qpos: int
    dof: int
    """Its first indices in qpos and in qvel."""

    @property
    def quaternion(self) -> slice | None:
        """The indices of its quaternion in qpos, if it has one."""
        if self.kind not in ("free", "ball"):
            return None
        start = self.qpos + 3 if self.kind == "free" else self.qpos
        return slice(start, start + 4)


class TrimTerm(NamedTuple):
    """Entry `entry` of the trim's ctrl or act changes by `gain` per unit of goal coordinate `coordinate`."""

    entry: int
    coordinate: int
    gain: float


def compute_relative_rotation(goal: Array, quaternion: Array) -> Array:
    """Return the shortest rotation from `goal` to `quaternion`, as a rotation vector in the body frame.

    Args:
        goal: Quaternions (w, x, y, z) of any length, shape (..., 4).
        quaternion: Likewise.

    Returns:
        Radians, shape (..., 3).
    """
    relative = (goal[..., _LEFT] * _SIGNS * quaternion[..., None, :]).sum(-1)
    real = relative[..., :1]
    axis = relative[..., 1:]
    sine = np.sqrt(np.square(axis).sum(-1, keepdims=True))
    if not (sine + np.abs(real)).all():
        raise InputError("A quaternion in qpos or the goal is all zeros.")
    angle = 2 * np.copysign(np.arctan2(sine, np.abs(real)), real)
    return np.asarray(axis * angle / np.maximum(sine, 1e-300))


def compute_heading(quaternion: Array) -> Array:
    """Return the yaw of the body's x axis in radians. Where that axis is vertical, its y axis gives it."""
    w, x, y, z = np.moveaxis(quaternion, -1, 0)
    forward = 2 * (x * y + w * z), w * w + x * x - y * y - z * z
    sideways = 2 * (w * z - x * y), w * w - x * x + y * y - z * z
    is_vertical = np.hypot(*forward) < 1e-3 * np.hypot(*sideways)
    return np.asarray(np.arctan2(*np.where(is_vertical, sideways, forward)))


@dataclass(frozen=True)
class JointLayout:
    """The joints that a controller observes, and how its trim depends on the goal."""

    joints: list[Joint]
    goal: list[float]
    """The whole qpos that the controller was made for."""
    qvel_size: int
    act_trim: list[float]
    ctrl_terms: list[TrimTerm] = field(default_factory=list)
    act_terms: list[TrimTerm] = field(default_factory=list)
    unbounded_inputs: list[int] = field(default_factory=list)
    """Servo targets with no ctrlrange. Their substitute bounds move with the goal."""

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> JointLayout:
        """Build it from the JSON of an ONNX file. Format 2 has no trim terms."""
        return cls(
            [Joint(*joint) for joint in fields["joints"]],
            fields["goal"],
            fields["qvel_size"],
            fields["act_trim"],
            [TrimTerm(*term) for term in fields.get("ctrl_terms", [])],
            [TrimTerm(*term) for term in fields.get("act_terms", [])],
            fields.get("unbounded_inputs", []),
        )

    @cached_property
    def dofs(self) -> list[int]:
        """The indices in qvel of the observed degrees of freedom."""
        return [joint.dof + axis for joint in self.joints for axis in range(len(AXES[joint.kind]))]

    @cached_property
    def offset_inputs(self) -> list[int]:
        """The entries of ctrl whose trim depends on the goal. The observation ends with their offsets."""
        return sorted({term.entry for term in self.ctrl_terms})

    @cached_property
    def offset_jacobian(self) -> Array:
        """The Jacobian of those offsets by the goal coordinates, shape (len(offset_inputs), len(dofs))."""
        size = max(self.offset_inputs, default=-1) + 1
        return self._build_jacobian(self.ctrl_terms, size)[self.offset_inputs]

    @cached_property
    def act_jacobian(self) -> Array:
        """The Jacobian of the actuator states' trim by the goal coordinates, shape (na, len(dofs))."""
        return self._build_jacobian(self.act_terms, len(self.act_trim))

    @cached_property
    def goal_coordinates(self) -> Array:
        """The coordinates of `goal`, shape (len(dofs),)."""
        return self.compute_coordinates(np.array(self.goal))

    @property
    def names(self) -> list[str]:
        """The names of the observation's entries."""
        axes = [joint.name + axis for joint in self.joints for axis in AXES[joint.kind]]
        names = [f"{axis} {part}" for part in ("error", "velocity") for axis in axes]
        names += [f"act {index}" for index in range(len(self.act_trim))]
        return names + [f"ctrl {index} trim offset" for index in self.offset_inputs]

    def compute_coordinates(self, qpos: Array) -> Array:
        """Return the joints' positions with quaternions as rotation vectors, shape (..., len(dofs))."""
        parts = []
        for joint in self.joints:
            if joint.quaternion is None:
                parts.append(qpos[..., joint.qpos, None])
            else:
                parts.append(qpos[..., joint.qpos : joint.quaternion.start])
                parts.append(compute_relative_rotation(_IDENTITY, qpos[..., joint.quaternion]))
        return np.concatenate(parts, -1)

    def observe(
        self, qpos: ArrayLike, qvel: ArrayLike, goal: ArrayLike | None = None, act: ArrayLike | None = None
    ) -> Array:
        """Return a saved controller's observation: `compute_error`, followed by the trim offsets."""
        error = self.compute_error(qpos, qvel, goal, act)
        if not self.ctrl_terms:
            return error
        offsets = np.zeros((*error.shape[:-1], len(self.offset_inputs)))
        if goal is not None:
            offsets[...] = self._compute_goal_shift(goal) @ self.offset_jacobian.T
        return np.concatenate([error, offsets], -1)

    def compute_error(
        self, qpos: ArrayLike, qvel: ArrayLike, goal: ArrayLike | None = None, act: ArrayLike | None = None
    ) -> Array:
        """Return the state's error from rest at the goal, shape (..., 2 * len(dofs) + na).

        Args:
            qpos: As in MjData, shape (..., nq).
            qvel: As in MjData, shape (..., nv).
            goal: A qpos. None means `self.goal`.
            act: As in MjData, shape (..., na). It may be None if na is 0.
        """
        position = read_array("qpos", qpos, len(self.goal))
        velocity = read_array("qvel", qvel, self.qvel_size)[..., self.dofs]
        target = read_array("goal", self.goal if goal is None else goal, len(self.goal))
        states = read_array(
            "act", np.zeros((*velocity.shape[:-1], 0)) if act is None else act, len(self.act_trim)
        )
        difference = position - target
        error = np.empty_like(velocity)
        index = 0
        for joint in self.joints:
            quaternion = joint.quaternion
            if quaternion is None:
                error[..., index] = difference[..., joint.qpos]
                if joint.kind == "unlimited hinge":
                    error[..., index] -= 2 * np.pi * np.floor(error[..., index] / (2 * np.pi) + 0.5)
                index += 1
                continue
            if joint.kind == "free":
                rotation = np.exp(-1j * compute_heading(target[..., quaternion]))
                error[..., index : index + 3] = difference[..., joint.qpos : quaternion.start]
                for vector in (error, velocity):
                    horizontal = (vector[..., index] + 1j * vector[..., index + 1]) * rotation
                    vector[..., index] = horizontal.real
                    vector[..., index + 1] = horizontal.imag
                index += 3
            error[..., index : index + 3] = compute_relative_rotation(
                target[..., quaternion], position[..., quaternion]
            )
            index += 3
        states = states - self.act_trim
        if goal is not None and self.act_terms:
            states = states - self._compute_goal_shift(goal) @ self.act_jacobian.T
        return np.concatenate([error, velocity, states], -1)

    def _compute_goal_shift(self, goal: ArrayLike) -> Array:
        return self.compute_coordinates(np.asarray(goal, np.float64)) - self.goal_coordinates

    def _build_jacobian(self, terms: list[TrimTerm], row_count: int) -> Array:
        jacobian = np.zeros((row_count, len(self.dofs)))
        for term in terms:
            jacobian[term.entry, term.coordinate] = term.gain
        return jacobian


def read_array(name: str, values: ArrayLike, size: int) -> Array:
    """Return `values` in float64, or raise an InputError about `name` unless its shape ends in `size`."""
    array = np.asarray(values, np.float64)
    if array.shape[-1:] != (size,):
        raise InputError(f"{name} has shape {array.shape}, but must have or end in ({size},).")
    return array
