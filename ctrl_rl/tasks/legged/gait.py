"""A gait's timing, and the joint targets that move the feet along it by kinematics alone."""

import math
from dataclasses import dataclass

import mujoco
import numpy as np

from ctrl_rl.deploy.joints import compute_heading
from ctrl_rl.errors import InputError
from ctrl_rl.tasks.env_batch import Array
from ctrl_rl.tasks.legged.anatomy import Anatomy, compute_foot_jacobian, get_actuator_joints
from ctrl_rl.tasks.legged.config import GaitConfig

PERIOD_PER_PENDULUM_TIME = 2.1
"""The stride period in units of √(leg length / g)."""
MIN_STRIDE_STEPS = 8
MAX_STRIDE_STEPS = 200
JACOBIAN_CUTOFF = 0.02
REST_PHASE = 0
"""The phases 1 to `stride_steps` are those of a stride."""


@dataclass(frozen=True)
class Gait:
    """Two sets of legs that swing in turn: a biped's walk, a quadruped's trot, a hexapod's tripod gait.

    Attributes:
        stride_steps: Control periods in a stride, an even number.
        foot_lifts: The height of each foot above its stance at the end of each phase, in m, shape
            (stride_steps + 1, leg_count).
        is_swinging: 1 where a foot is in its swing, with the same shape.
        feedforward: The leg joints' offsets from the stance at the end of each phase, per unit of forward
            speed, sideways speed and yaw rate, and then at zero velocity. Shape (stride_steps + 1,
            joint_count, 4).
        odometry: Maps the angular velocity and the joint velocities at the end of each phase to the forward
            and sideways speed at which the feet in stance do not slip. Shape (stride_steps + 1,
            3 + joint_count, 2).
        heading_frame: Maps a vector in the base's frame to the heading frame, at the stance, shape (3, 3).
    """

    stride_steps: int
    foot_lifts: Array
    is_swinging: Array
    feedforward: Array
    odometry: Array
    heading_frame: Array


def build_gait(
    model: mujoco.MjModel, data: mujoco.MjData, anatomy: Anatomy, config: GaitConfig, control_period: float
) -> Gait:
    """Return the gait of the robot in `data`, which is at its stance.

    Raises:
        InputError: The model has no gravity, or a stride has too few or too many control periods.
    """
    stride_steps = _count_stride_steps(model, anatomy, config, control_period)
    swing_height = config.swing_height or anatomy.profile.swing_height * anatomy.leg_length
    widening = anatomy.profile.stance_widening * anatomy.leg_length
    heading = float(compute_heading(data.xquat[anatomy.base_body]))
    cosine = math.cos(heading)
    sine = math.sin(heading)
    to_heading = np.array([[cosine, sine, 0], [-sine, cosine, 0], [0, 0, 1]])
    feet = data.geom_xpos[[leg.foot_geom for leg in anatomy.legs]]
    feet = (feet - data.xpos[anatomy.base_body]) @ to_heading.T

    stride_fractions = (np.arange(1, stride_steps + 1)[:, None] / stride_steps + _assign_offsets(feet)) % 1
    is_swinging = (stride_fractions > 0) & (stride_fractions < 0.5)
    lifts = swing_height * np.where(is_swinging, np.sin(2 * np.pi * stride_fractions), 0)
    # A foot moves forward by half a stride's travel in its swing, and back at the body's speed in its stance.
    travel = np.where(is_swinging, -np.cos(2 * np.pi * stride_fractions), 3 - 4 * stride_fractions)
    travel = np.where(stride_fractions == 0, -1, travel) * stride_steps * control_period / 4

    is_swinging = np.pad(is_swinging, ((1, 0), (0, 0))).astype(float)
    support_fractions = (1 - is_swinging) / (1 - is_swinging).sum(1, keepdims=True)
    support_centers = np.zeros((stride_steps + 1, 3))

    leg_actuators = anatomy.leg_actuators
    odometry = np.zeros((stride_steps + 1, len(leg_actuators), 2))
    feedforward = np.zeros((stride_steps + 1, len(leg_actuators), 4))
    for index, leg in enumerate(anatomy.legs):
        jacobian = compute_foot_jacobian(model, data, leg, get_actuator_joints(model)[leg.actuators])
        jacobian[:3] = to_heading @ jacobian[:3] / anatomy.leg_length
        inverse = np.linalg.pinv(jacobian, JACOBIAN_CUTOFF)[:, :3] / anatomy.leg_length
        x, y, _ = feet[index]
        velocity_directions = np.array([[1, 0, -y], [0, 1, x], [0, 0, 0]])
        rows = [leg_actuators.index(actuator) for actuator in leg.actuators]
        feedforward[1:, rows, :3] = travel[:, index, None, None] * (inverse @ velocity_directions)
        feedforward[1:, rows, 3] = lifts[:, index, None] * inverse[:, 2]
        feedforward[:, rows, 3] += widening * np.sign(y) * inverse[:, 1]
        odometry[:, rows] -= support_fractions[:, index, None, None] * anatomy.leg_length * jacobian[:2].T
        support_centers += support_fractions[:, index, None] * feet[index]
    heading_frame = to_heading @ data.xmat[anatomy.base_body].reshape(3, 3)
    rotation_odometry = np.cross(support_centers[:, None], heading_frame.T)[..., :2]
    return Gait(
        stride_steps=stride_steps,
        foot_lifts=np.pad(lifts, ((1, 0), (0, 0))),
        is_swinging=is_swinging,
        feedforward=feedforward,
        odometry=np.concatenate([rotation_odometry, odometry], 1),
        heading_frame=heading_frame,
    )


def _count_stride_steps(
    model: mujoco.MjModel, anatomy: Anatomy, config: GaitConfig, control_period: float
) -> int:
    gravity = -model.opt.gravity[2]
    if gravity <= 0:
        raise InputError(f"Walking needs gravity along −z, but the model's is {model.opt.gravity.tolist()}.")
    period = config.period or PERIOD_PER_PENDULUM_TIME * math.sqrt(anatomy.leg_length / gravity)
    stride_steps = 2 * round(period / control_period / 2)
    if not MIN_STRIDE_STEPS <= stride_steps <= MAX_STRIDE_STEPS:
        raise InputError(
            f"A stride of {period:.3g} s must last {MIN_STRIDE_STEPS} to {MAX_STRIDE_STEPS} control periods, "
            f"but control_period is {control_period:g} s. Change control_period or gait.period."
        )
    return stride_steps


def _assign_offsets(feet: Array) -> Array:
    """Return 0 or 1/2 for each of the `feet`, shape (leg_count, 3), alternating around the body."""
    centered = feet - feet.mean(0)
    ranks = np.argsort(np.argsort(np.arctan2(centered[:, 1], centered[:, 0])))
    return np.asarray(ranks % 2 / 2)
