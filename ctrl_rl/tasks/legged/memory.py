"""A walking controller's state, and the coordinates of its periodic Φ. Both are exported with the policy."""

import math
from collections.abc import Sequence
from typing import override

import numpy as np
import torch
from torch import Tensor, nn

from ctrl_rl.deploy.controller_memory import ControllerMemory
from ctrl_rl.tasks.env_batch import Array
from ctrl_rl.tasks.legged.columns import Columns
from ctrl_rl.tasks.legged.gait import REST_PHASE, Gait

INTEGRAL_DECAY_RATE = 1.0
"""Per second."""
ODOMETRY_DECAY_RATE = 6.0
"""The same for a velocity that is estimated from the legs, whose integral is only a low-pass filter."""
MAX_INTEGRAL = 0.3
"""In m or rad."""
REST_DEADBAND = 1e-3
"""In m/s or rad/s. A command whose magnitudes sum to less than this brings the robot to rest."""
JOINT_OFFSET_SCALE = 0.25
"""A typical size, in radians."""
JOINT_VELOCITY_SCALE = 4.0
ANGULAR_VELOCITY_SCALE = 1.0
GRAVITY_SCALE = 0.1
LINEAR_VELOCITY_SCALE = 0.4
INTEGRAL_SCALE = 0.1
REFERENCE_SIZE = 10
"""The reference, the six products of its entries, and a constant."""


def register_arrays(module: nn.Module, **arrays: Array | Sequence[float]) -> None:
    """Add `arrays` to `module` as float32 buffers, which follow its device and are in no checkpoint."""
    for name, array in arrays.items():
        module.register_buffer(name, torch.tensor(np.array(array), dtype=torch.float32), persistent=False)


class GaitMemory(ControllerMemory):
    """Advances the clock, the reference, the integrals and the previous targets, and limits the action.

    The clock leaves the rest phase when the command is nonzero. It returns there once the reference is zero
    and all feet are on the ground.

    Args:
        columns: Those of the task's observation.
        gait: Gives the stride and the heading frame.
        stance_ctrl: The action at the stance, shape (action_size,).
        output_map: From joint offsets to the action, shape (joint_count, action_size).
        max_target_step: The largest change of a joint target in one control period.
        max_reference_steps: The largest change of each entry of the reference in one control period.
        control_period: In seconds.
        is_proprioceptive: Whether the linear velocity is unmeasured, so that leg odometry stands in for it.
    """

    stance_ctrl: Tensor
    output_map: Tensor
    input_map: Tensor
    max_action_steps: Tensor
    max_reference_steps: Tensor
    planar_projection: Tensor
    odometry: Tensor
    retentions: Tensor
    integral_gains: Tensor

    def __init__(
        self,
        columns: Columns,
        gait: Gait,
        stance_ctrl: Array,
        output_map: Array,
        max_target_step: float,
        max_reference_steps: Array,
        control_period: float,
        is_proprioceptive: bool,
    ) -> None:
        super().__init__()
        self.columns = columns
        self.stride_steps = gait.stride_steps
        self.is_proprioceptive = is_proprioceptive
        linear_rate = ODOMETRY_DECAY_RATE if is_proprioceptive else INTEGRAL_DECAY_RATE
        decay_rates = np.array([linear_rate, linear_rate, INTEGRAL_DECAY_RATE])
        register_arrays(
            self,
            stance_ctrl=stance_ctrl,
            output_map=output_map,
            input_map=np.linalg.pinv(output_map),
            max_action_steps=max_target_step * np.abs(output_map).sum(0),
            max_reference_steps=max_reference_steps,
            planar_projection=gait.heading_frame[:2].T,
            odometry=gait.odometry,
            retentions=np.exp(-decay_rates * control_period),
            integral_gains=decay_rates / INTEGRAL_DECAY_RATE * control_period,
        )

    def _compute_targets(self, action: Tensor) -> Tensor:
        """Return the joint targets of `action` as offsets from the stance, shape (..., joint_count)."""
        return (action - self.stance_ctrl) @ self.input_map

    def _estimate_velocity(self, observation: Tensor) -> Tensor:
        """Return the forward speed, the sideways speed and the yaw rate, shape (..., 3)."""
        columns = self.columns
        angular_velocity = observation[..., columns.angular_velocity]
        yaw_rate = -(angular_velocity * observation[..., columns.gravity]).sum(-1, keepdim=True)
        if self.is_proprioceptive:
            rates = torch.cat([angular_velocity, observation[..., columns.joint_velocities]], -1)
            phase = observation[..., columns.phase].squeeze(-1).long()
            planar_velocity = (rates[..., None] * self.odometry[phase]).sum(-2)
        else:
            planar_velocity = observation[..., columns.linear_velocity] @ self.planar_projection
        return torch.cat([planar_velocity, yaw_rate], -1)

    @override
    def limit_action(self, state: Tensor, action: Tensor) -> Tensor:
        previous = self.stance_ctrl + state[..., -len(self.output_map) :] @ self.output_map
        return action.maximum(previous - self.max_action_steps).minimum(previous + self.max_action_steps)

    @override
    def forward(
        self, observation: Tensor, state: Tensor, action: Tensor, command: Tensor | None = None
    ) -> Tensor:
        assert command is not None
        columns = self.columns
        observation = torch.cat([observation, state], -1)
        reference = observation[..., columns.reference]
        change = (command - reference).maximum(-self.max_reference_steps).minimum(self.max_reference_steps)
        next_reference = reference + change

        phase = observation[..., columns.phase]
        half_stride = self.stride_steps / 2
        is_stopping = (command.abs() + reference.abs()).sum(-1, keepdim=True) < REST_DEADBAND
        # It is zero at rest, and at the end of each half stride.
        is_grounded = (phase * (phase - half_stride) * (phase - self.stride_steps)).abs() < 0.5
        advanced_phase = torch.where(phase > self.stride_steps - 0.5, 1.0, phase + 1)
        is_resting = is_stopping & is_grounded
        next_phase = torch.where(is_resting, float(REST_PHASE), advanced_phase)

        velocity = self._estimate_velocity(observation)
        integrals = self.retentions * observation[..., columns.integrals]
        integrals = (integrals + self.integral_gains * (reference - velocity)).clamp(
            -MAX_INTEGRAL, MAX_INTEGRAL
        )
        next_integrals = torch.where(is_resting, 0.0, integrals)
        angle = 2 * math.pi / self.stride_steps * next_phase
        clock = torch.where(is_resting, 0.0, torch.cat([angle.sin(), angle.cos()], -1))
        return torch.cat(
            [next_phase, clock, next_reference, next_integrals, self._compute_targets(action)], -1
        )


class GaitCoordinates(nn.Module):
    """Maps an observation to its phase and to scaled coordinates. No privileged entry is read.

    Args:
        columns: Those of the task's observation.
        gait: Gives the direction of gravity at the stance.
        max_velocity: The scale of the reference, shape (3,).
        is_proprioceptive: Whether the linear velocity is privileged.

    Attributes:
        size: The number of coordinates. The last REFERENCE_SIZE depend only on the reference.
    """

    offsets: Tensor
    factors: Tensor
    reference_factors: Tensor

    def __init__(self, columns: Columns, gait: Gait, max_velocity: Array, is_proprioceptive: bool) -> None:
        super().__init__()
        self.columns = columns
        self.sensed = slice(
            0, (columns.joint_velocities if is_proprioceptive else columns.linear_velocity).stop
        )
        self.remembered = slice(columns.integrals.start, columns.previous_targets.stop)
        scales = np.ones(columns.command.stop)
        scales[columns.angular_velocity] = ANGULAR_VELOCITY_SCALE
        scales[columns.gravity] = GRAVITY_SCALE
        scales[columns.joint_offsets] = JOINT_OFFSET_SCALE
        scales[columns.joint_velocities] = JOINT_VELOCITY_SCALE
        scales[columns.linear_velocity] = LINEAR_VELOCITY_SCALE
        scales[columns.integrals] = INTEGRAL_SCALE
        scales[columns.previous_targets] = JOINT_OFFSET_SCALE
        offsets = np.zeros(columns.command.stop)
        offsets[columns.gravity] = -gait.heading_frame[2]
        used = np.r_[self.sensed, self.remembered]
        self.size = len(used) + REFERENCE_SIZE
        reference_factors = np.divide(1, max_velocity, out=np.zeros(3), where=max_velocity > 0)
        register_arrays(
            self, offsets=offsets[used], factors=1 / scales[used], reference_factors=reference_factors
        )

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Return the int64 phase, shape (...), and the coordinates, shape (..., size)."""
        entries = torch.cat([observation[..., self.sensed], observation[..., self.remembered]], -1)
        reference = observation[..., self.columns.reference] * self.reference_factors
        rotated_reference = torch.cat([reference[..., 1:], reference[..., :1]], -1)
        phase = observation[..., self.columns.phase]
        parts = [
            (entries - self.offsets) * self.factors,
            reference.square(),
            reference * rotated_reference,
            reference,
            torch.ones_like(phase),
        ]
        return phase.squeeze(-1).long(), torch.cat(parts, -1)
