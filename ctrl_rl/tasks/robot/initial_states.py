"""A robot's initial states: random offsets from the trim that are feasible."""

from typing import TYPE_CHECKING

import mujoco
import numpy as np

from ctrl_rl.tasks.backends.mujoco import HostMujocoBackend
from ctrl_rl.tasks.env_batch import Array, Flags
from ctrl_rl.tasks.robot.actuators import build_ctrl_history
from ctrl_rl.tasks.robot.model import get_position_limits, offset_position

if TYPE_CHECKING:
    from ctrl_rl.tasks.robot.robot import Robot

MAX_OFFSET_HALVINGS = 8
LIMIT_TOLERANCE = 1e-3
"""In m or rad."""
RESTING_FORCE_FACTOR = 2.0
MAX_CONSTRAINT_ACCELERATION = 10.0
"""In m/s². A feasible constraint force is at most the factor times the resting one, plus mass times this."""


class InitialStateSampler:
    """Puts envs of a robot in their initial states."""

    def __init__(self, robot: Robot) -> None:
        model = robot.model
        options = robot.options
        self._model = model
        self._layout = robot.layout
        self._trim = robot.trim
        self._trim_history = build_ctrl_history(model, robot.trim.ctrl[None], 1)
        self._max_offsets = np.where(robot.is_angle, options.start_angle, options.start_distance)
        self._max_speeds = np.where(robot.is_angle, options.start_spin, options.start_speed)
        low, high = get_position_limits(model)
        self._min_qpos = np.minimum(low, robot.trim.qpos) - LIMIT_TOLERANCE
        self._max_qpos = np.maximum(high, robot.trim.qpos) + LIMIT_TOLERANCE
        data = mujoco.MjData(model)
        data.qpos = robot.trim.qpos
        mujoco.mj_forward(model, data)
        resting_force = np.abs(data.qfrc_constraint[robot.layout.dofs]).max()
        inertial_force = MAX_CONSTRAINT_ACCELERATION * model.body_mass.sum()
        self._max_force = RESTING_FORCE_FACTOR * resting_force + inertial_force

    def initialize_envs(self, backend: HostMujocoBackend, indices: Array) -> None:
        """Implement `MujocoTask.initialize_envs`."""
        arrays = backend.arrays
        dofs = self._layout.dofs
        # Also without randomization, so that a seed gives the same states under any.
        backend.randomize_envs(indices)
        backend.clear_envs(indices)
        arrays.ctrl[indices] = self._trim.ctrl
        arrays.act[indices] = self._trim.act
        backend.simulation.history[indices] = self._trim_history
        offsets, velocities = self._sample_offsets(backend.batch.random, len(indices))
        arrays.qvel[indices[:, None], dofs] = velocities
        # The offset of a state inside the floor or beyond a joint's limit is halved until it is feasible.
        pending = np.arange(len(indices))
        for _ in range(MAX_OFFSET_HALVINGS):
            arrays.qpos[indices[pending]] = [
                offset_position(self._model, self._trim.qpos, dofs, offset) for offset in offsets[pending]
            ]
            backend.simulation.forward(indices[pending])
            pending = pending[self._find_infeasible(backend, indices[pending])]
            if not len(pending):
                break
            offsets[pending] /= 2

    def _sample_offsets(self, random: np.random.Generator, count: int) -> tuple[Array, Array]:
        """Return offsets and velocities: uniform in each coordinate, or in a rotation's axis and angle."""
        layout = self._layout
        offsets, velocities = random.uniform(-1, 1, (2, count, len(layout.dofs)))
        for joint in layout.joints:
            if joint.quaternion is not None:
                first = layout.dofs.index(joint.dof) + joint.quaternion.start - joint.qpos
                axes = random.normal(size=(count, 3))
                lengths = np.linalg.norm(axes, axis=1, keepdims=True)
                offsets[:, first : first + 3] = offsets[:, first, None] * axes / lengths
        return offsets * self._max_offsets, velocities * self._max_speeds

    def _find_infeasible(self, backend: HostMujocoBackend, indices: Array) -> Flags:
        qpos = backend.arrays.qpos[indices]
        forces = np.abs(backend.arrays.qfrc_constraint[indices][:, self._layout.dofs]).max(1)
        is_past_limits = ((qpos < self._min_qpos) | (qpos > self._max_qpos)).any(1)
        return np.asarray((forces > self._max_force) | is_past_limits)
