"""How well a walking controller follows its commands, and how close it comes to the robot's limits."""

from collections import deque
from typing import TYPE_CHECKING, override

import numpy as np

from ctrl_rl.tasks.env_batch import Array, Flags
from ctrl_rl.tasks.legged.anatomy import get_actuator_joints
from ctrl_rl.tasks.monitor import EpisodeMonitor
from ctrl_rl.tasks.transitions import Transitions

if TYPE_CHECKING:
    from ctrl_rl.tasks.legged.robot import LeggedRobot

SATURATION_FRACTION = 0.999
"""A force of this fraction of its limit counts as saturated."""


class GaitMonitor(EpisodeMonitor):
    """Measures stride-averaged velocity errors, and the use of the joint, force and action-rate limits.

    Args:
        robot: The task that is evaluated.
    """

    def __init__(self, robot: LeggedRobot) -> None:
        model = robot.model
        actuators = robot.anatomy.leg_actuators
        joints = get_actuator_joints(model)[actuators]
        unlimited = np.array([[-np.inf], [np.inf]])
        stance = robot.anatomy.qpos[robot.layout.joint_qpos]
        self._joint_limits = (
            np.where(model.jnt_limited[joints], model.jnt_range[joints].T, unlimited) - stance
        )
        has_limit = model.actuator_forcelimited[actuators]
        force_limits = np.where(has_limit, model.actuator_forcerange[actuators].T, unlimited)
        self._saturated_forces = SATURATION_FRACTION * force_limits * robot.force_factors
        self._columns = robot.columns
        self._control_period = robot.dt
        self._recent_errors: deque[Array] = deque(maxlen=robot.gait.stride_steps)
        self._squared_error_sums = np.zeros(3)
        self._stride_count = 0
        self._saturated_count = 0
        self._force_count = 0
        self._max_joint_violation = 0.0
        self._max_action_rate = 0.0

    @override
    def begin_episodes(self) -> None:
        self._recent_errors.clear()

    @override
    def record(self, step: Transitions, is_running: Flags) -> None:
        columns = self._columns
        before = step.observation.numpy()
        after = step.next_observation.numpy()
        self._recent_errors.append(after[:, columns.heading_velocity] - before[:, columns.reference])
        if len(self._recent_errors) == self._recent_errors.maxlen:
            self._squared_error_sums += np.square(np.mean(self._recent_errors, 0)[is_running]).sum(0)
            self._stride_count += int(is_running.sum())

        before = before[is_running]
        after = after[is_running]
        forces = after[:, columns.forces]
        self._saturated_count += int((forces != forces.clip(*self._saturated_forces)).sum())
        self._force_count += forces.size
        offsets = after[:, columns.joint_offsets]
        violation = np.abs(offsets - offsets.clip(*self._joint_limits)).max(initial=0)
        self._max_joint_violation = max(self._max_joint_violation, float(violation))
        changes = np.abs(after[:, columns.previous_targets] - before[:, columns.previous_targets])
        self._max_action_rate = max(
            self._max_action_rate, float(changes.max(initial=0)) / self._control_period
        )

    @override
    def summarize(self) -> dict[str, float]:
        metrics = {
            "max_joint_violation": self._max_joint_violation,
            "force_saturation_rate": self._saturated_count / max(1, self._force_count),
            "max_action_rate": self._max_action_rate,
        }
        if not self._stride_count:  # No episode lasted for a stride.
            return metrics
        forward, left, yaw_rate = self._squared_error_sums / self._stride_count
        return {
            "velocity_error": float(np.sqrt(forward + left)),
            "yaw_rate_error": float(np.sqrt(yaw_rate)),
        } | metrics
