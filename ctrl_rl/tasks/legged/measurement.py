"""A walking task's observation, cost and falls, in torch for either backend."""

import math

import mujoco
import numpy as np
import torch
from torch import Tensor, nn

from ctrl_rl.deploy.legged import LeggedLayout
from ctrl_rl.tasks.backends.mujoco_base import Data
from ctrl_rl.tasks.legged.anatomy import Anatomy
from ctrl_rl.tasks.legged.columns import Columns
from ctrl_rl.tasks.legged.gait import Gait
from ctrl_rl.tasks.legged.memory import register_arrays

FIELDS = ("geom_xpos", "cvel", "subtree_com", "actuator_force")
MAX_HEIGHT_LOSS = 0.45
"""In leg lengths. More is a fall."""
REFERENCE_LEG_LENGTH = 0.27
"""In m. The weights are for this length. For another, lengths and speeds scale at equal Froude number."""

WEIGHTS = {
    "planar_velocity": 3.0,
    "yaw_rate": 2.0,
    "integral": 6.0,
    "vertical_velocity": 1.0,
    "tilt": 16.0,
    "tilt_rate": 0.2,
    "height": 10.0,
    "posture": 0.4,
    "target_change": 0.6,
    "force": 0.15,
    "foot_height": 14.0,
    "foot_slip": 0.4,
}
"""Each entry of the residual y is an error in SI units times its weight. The cost of a step is ‖y‖²."""
PROPRIOCEPTIVE_WEIGHTS = {"planar_velocity": 4.5}
"""It makes up for the integral of that error, which a proprioceptive controller cannot measure."""


def rotate_to_body(quaternion: Tensor, vector: Tensor) -> Tensor:
    """Express the world-frame `vector`, shape (..., 3), in the frame of the unit `quaternion`, (..., 4)."""
    axis = quaternion[..., 1:]
    cross = 2 * torch.linalg.cross(axis, vector)
    return vector - quaternion[..., :1] * cross + torch.linalg.cross(axis, cross)  # type: ignore[no-any-return]


class GaitMeasurement(nn.Module):
    """Measures the state, and scores it against the gait.

    Args:
        model: The robot.
        data: At the stance.
        anatomy: Its base and legs.
        gait: Its gait.
        layout: The observed joints.
        columns: Those of the task's observation.
    """

    stance: Tensor
    down: Tensor
    stance_gravity: Tensor
    stance_foot_heights: Tensor
    force_factors: Tensor
    is_integral_exact: Tensor
    foot_lifts: Tensor
    is_swinging: Tensor
    feedforward: Tensor
    joint_qpos: Tensor
    joint_dofs: Tensor
    leg_actuators: Tensor
    foot_geoms: Tensor
    foot_bodies: Tensor

    def __init__(
        self,
        model: mujoco.MjModel,
        data: mujoco.MjData,
        anatomy: Anatomy,
        gait: Gait,
        layout: LeggedLayout,
        columns: Columns,
    ) -> None:
        super().__init__()
        self.anatomy = anatomy
        self.weights = WEIGHTS | (PROPRIOCEPTIVE_WEIGHTS if layout.is_proprioceptive else {})
        self.columns = columns
        self.length_ratio = anatomy.leg_length / REFERENCE_LEG_LENGTH
        self.stance_height = float(anatomy.qpos[anatomy.base_qpos + 2])
        indices = {
            "joint_qpos": layout.joint_qpos,
            "joint_dofs": layout.joint_dofs,
            "leg_actuators": anatomy.leg_actuators,
            "foot_geoms": [leg.foot_geom for leg in anatomy.legs],
            "foot_bodies": [leg.foot_body for leg in anatomy.legs],
        }
        for name, values in indices.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)
        load = anatomy.mass * -model.opt.gravity[2] * anatomy.leg_length / len(anatomy.legs)
        register_arrays(
            self,
            stance=anatomy.qpos[layout.joint_qpos],
            down=[0.0, 0.0, -1.0],
            stance_gravity=-gait.heading_frame[2],
            stance_foot_heights=data.geom_xpos[indices["foot_geoms"], 2],
            force_factors=np.abs(model.actuator_gear[anatomy.leg_actuators, 0]) / load,
            is_integral_exact=[not layout.is_proprioceptive, not layout.is_proprioceptive, True],
            foot_lifts=gait.foot_lifts,
            is_swinging=gait.is_swinging,
            feedforward=gait.feedforward,
        )

    def observe(self, data: Data) -> Tensor:
        """Return the measurement, with its privileged entries, in float32."""
        anatomy = self.anatomy
        base_pose = data.qpos[:, anatomy.base_qpos : anatomy.base_qpos + 7].float()
        base_velocity = data.qvel[:, anatomy.base_dof : anatomy.base_dof + 6].float()
        quaternion = base_pose[:, 3:]
        linear_velocity = base_velocity[:, :3]
        angular_velocity = base_velocity[:, 3:]
        gravity = rotate_to_body(quaternion, self.down.expand_as(linear_velocity))
        w, x, y, z = quaternion.unbind(-1)
        heading = torch.atan2(2 * (x * y + w * z), w * w + x * x - y * y - z * z)[:, None]

        foot_positions = data.geom_xpos[:, self.foot_geoms].float()
        # cvel is each body's angular velocity, and then its linear velocity at the tree's center of mass.
        spatial_velocities = data.cvel[:, self.foot_bodies].float()
        radii = foot_positions - data.subtree_com[:, anatomy.base_body, None].float()
        foot_velocities = spatial_velocities[..., 3:] + torch.linalg.cross(spatial_velocities[..., :3], radii)
        velocities = torch.cat([linear_velocity[:, None], foot_velocities], 1)
        forward = heading.cos() * velocities[..., 0] + heading.sin() * velocities[..., 1]
        left = heading.cos() * velocities[..., 1] - heading.sin() * velocities[..., 0]
        parts = [
            angular_velocity,
            gravity,
            data.qpos[:, self.joint_qpos].float() - self.stance,
            data.qvel[:, self.joint_dofs].float(),
            rotate_to_body(quaternion, linear_velocity),
            forward[:, :1],
            left[:, :1],
            -(gravity * angular_velocity).sum(-1, keepdim=True),
            linear_velocity[:, 2:],
            base_pose[:, 2:3] - self.stance_height,
            foot_positions[..., 2] - self.stance_foot_heights,
            forward[:, 1:],
            left[:, 1:],
            data.actuator_force[:, self.leg_actuators].float() * self.force_factors,
        ]
        return torch.cat(parts, -1)

    def detect_falls(self, measurement: Tensor) -> Tensor:
        """Return whether the base has tipped over or sunk, shape (...)."""
        uprightness = measurement[..., self.columns.gravity] @ self.stance_gravity
        height = measurement[..., self.columns.height].squeeze(-1)
        is_tilted = uprightness < math.cos(self.anatomy.profile.max_tilt)
        return is_tilted | (height < -MAX_HEIGHT_LOSS * self.anatomy.leg_length)

    def compute_residuals(self, observation: Tensor, targets: Tensor, measurement: Tensor) -> Tensor:
        """Return y, whose squared norm is the cost of a step.

        Args:
            observation: Before the step, shape (..., observation_size).
            targets: The step's joint targets as offsets from the stance, shape (..., joint_count).
            measurement: After the step. It may be a whole observation.
        """
        columns = self.columns
        phase = observation[..., columns.phase].squeeze(-1).long()
        reference = observation[..., columns.reference]
        velocity_errors = measurement[..., columns.heading_velocity] - reference
        affine_reference = nn.functional.pad(reference, (0, 1), value=1.0)
        nominal_offsets = (self.feedforward[phase] * affine_reference[..., None, :]).sum(-1)
        angular_velocity = measurement[..., columns.angular_velocity]
        gravity = measurement[..., columns.gravity]
        is_grounded = 1 - self.is_swinging[phase]
        speed_ratio = math.sqrt(self.length_ratio)
        errors = {
            "planar_velocity": velocity_errors[..., :2],
            "yaw_rate": velocity_errors[..., 2:],
            "integral": observation[..., columns.integrals] * self.is_integral_exact,
            "vertical_velocity": measurement[..., columns.vertical_velocity] / speed_ratio,
            "tilt": gravity - self.stance_gravity,
            "tilt_rate": torch.linalg.cross(angular_velocity, gravity) * speed_ratio,
            "height": measurement[..., columns.height] / self.length_ratio,
            "posture": measurement[..., columns.joint_offsets] - nominal_offsets,
            "target_change": (targets - observation[..., columns.previous_targets]) * speed_ratio,
            "force": measurement[..., columns.forces],
            "foot_height": (measurement[..., columns.foot_heights] - self.foot_lifts[phase])
            / self.length_ratio,
            "foot_slip": measurement[..., columns.foot_velocities] * is_grounded.tile(2) / speed_ratio,
        }
        return torch.cat([self.weights[name] * error for name, error in errors.items()], -1)
