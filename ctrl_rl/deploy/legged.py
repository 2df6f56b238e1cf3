"""From a legged robot's qpos and qvel to its controller's observation, and from joint targets to ctrl."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ctrl_rl.deploy.joints import Array, read_array
from ctrl_rl.errors import InputError

AXIS_NAMES = ("x", "y", "z")


class PDServo(NamedTuple):
    """The loop that drives a torque motor at the physics rate.

    ctrl = clip(ctrl_per_force · (kp · (target − position) − kd · velocity), ctrl_low, ctrl_high)

    Attributes:
        actuator: The index in ctrl, and in the action, whose entry is the target in rad or m.
        qpos: The joint's index in qpos.
        dof: Its index in qvel.
        kp: In N·m/rad or N/m.
        kd: In N·m·s/rad or N·s/m.
        ctrl_per_force: The inverse of the motor's gear times its gain.
        ctrl_low: The motor's lowest ctrl.
        ctrl_high: Its highest ctrl.
    """

    actuator: int
    qpos: int
    dof: int
    kp: float
    kd: float
    ctrl_per_force: float
    ctrl_low: float
    ctrl_high: float


@dataclass(frozen=True)
class LeggedLayout:
    """What a walking controller measures and drives.

    The observation is the base's angular velocity and the direction of gravity, both in the base's frame,
    the leg joints' offsets from the stance, their velocities, and, unless it is proprioceptive, the base's
    linear velocity in its own frame.
    """

    joint_names: list[str]
    """Of the observed joints."""
    joint_qpos: list[int]
    """Their indices in qpos."""
    joint_dofs: list[int]
    """Their indices in qvel."""
    actuator_names: list[str]
    """Of the entries of the action."""
    base_qpos: int
    """The free joint's first index in qpos."""
    base_dof: int
    """Its first index in qvel."""
    stance: list[float]
    """The whole qpos at rest."""
    qvel_size: int
    """The size of qvel."""
    is_proprioceptive: bool
    """Whether the observation lacks the base's linear velocity."""
    stride_steps: int
    """Control periods in a stride."""
    max_action_rate: float
    """The limit on the rate of change of each joint target, in rad/s or m/s."""
    pd_servos: list[PDServo] = field(default_factory=list)
    """For the torque motors. The action of any other actuator is its ctrl."""

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> LeggedLayout:
        """Build it from `fields`, the JSON of an ONNX file."""
        return replace(cls(**fields), pd_servos=[PDServo(*servo) for servo in fields["pd_servos"]])

    @property
    def names(self) -> list[str]:
        """The names of the observation's entries."""
        names = [f"base {part} {axis}" for part in ("angular velocity", "gravity") for axis in AXIS_NAMES]
        names += [f"{joint} {part}" for part in ("offset", "velocity") for joint in self.joint_names]
        if not self.is_proprioceptive:
            names += [f"base linear velocity {axis}" for axis in AXIS_NAMES]
        return names

    def observe(self, qpos: ArrayLike, qvel: ArrayLike) -> Array:
        """Return the observation, shape (..., len(names)).

        Args:
            qpos: As in MjData, shape (..., nq). The base's position is not read.
            qvel: As in MjData, shape (..., nv).
        """
        positions = read_array("qpos", qpos, len(self.stance))
        velocities = read_array("qvel", qvel, self.qvel_size)
        quaternion = positions[..., self.base_qpos + 3 : self.base_qpos + 7]
        if not quaternion.any(-1).all():
            raise InputError("The base's quaternion in qpos is all zeros.")
        base_velocity = velocities[..., self.base_dof : self.base_dof + 6]
        parts = [
            base_velocity[..., 3:],
            _rotate_to_body(quaternion, np.array([0.0, 0.0, -1.0])),
            positions[..., self.joint_qpos] - np.take(self.stance, self.joint_qpos),
            velocities[..., self.joint_dofs],
        ]
        if not self.is_proprioceptive:
            parts.append(_rotate_to_body(quaternion, base_velocity[..., :3]))
        return np.concatenate(parts, -1)

    def compute_ctrl(self, action: ArrayLike, qpos: ArrayLike, qvel: ArrayLike) -> Array:
        """Return MuJoCo's ctrl for one timestep, shape (..., nu). Without `pd_servos` it is the action.

        Args:
            action: The controller's latest action, shape (..., nu).
            qpos: As in MjData, shape (..., nq).
            qvel: As in MjData, shape (..., nv).
        """
        ctrl = read_array("action", action, len(self.actuator_names)).copy()
        positions = read_array("qpos", qpos, len(self.stance))
        velocities = read_array("qvel", qvel, self.qvel_size)
        for servo in self.pd_servos:
            error = ctrl[..., servo.actuator] - positions[..., servo.qpos]
            force = servo.kp * error - servo.kd * velocities[..., servo.dof]
            ctrl[..., servo.actuator] = np.clip(servo.ctrl_per_force * force, servo.ctrl_low, servo.ctrl_high)
        if not np.isfinite(ctrl).all():
            raise InputError("action, qpos or qvel holds NaN or infinity.")
        return ctrl


def _rotate_to_body(quaternion: Array, vector: Array) -> Array:
    """Express the world-frame `vector` in the frame of `quaternion`, which need not have unit length."""
    real = quaternion[..., :1]
    axis = quaternion[..., 1:]
    cross = 2 * np.cross(axis, vector) / np.square(quaternion).sum(-1, keepdims=True)
    return np.asarray(vector - real * cross + np.cross(axis, cross))
