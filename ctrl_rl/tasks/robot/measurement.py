"""A robot's observation, reward and termination, in torch on any device."""

import math
from types import SimpleNamespace
from typing import TYPE_CHECKING

import mujoco
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ctrl_rl.deploy.joints import Array, JointLayout
from ctrl_rl.tasks.mujoco import Data
from ctrl_rl.tasks.robot.bases import MAX_HEIGHT_LOSS, MAX_TILT, MIN_SUPPORT

if TYPE_CHECKING:
    from ctrl_rl.tasks.robot.robot import Robot

REWARD_INPUT_WEIGHT = 0.1
"""Relative to the input's cost in the Riccati equation."""
TOPPLE_ANGLE = math.pi / 2
"""An unactuated joint that balances at the goal has fallen beyond this error."""
MIN_TOPPLE_STIFFNESS = 0.1
"""In rad/s² per radian of error, away from the goal."""
MIN_WEIGHT = 1e-3
"""In newtons. It stands in for the weight of a robot without gravity."""


class RobotMeasurement:
    """Functions of a batch of simulator states. Their constants are copied to each device once."""

    def __init__(self, robot: Robot) -> None:
        layout = robot.layout
        options = robot.options
        self._dof_count = len(layout.dofs)
        self._bases = robot.bases
        self._base_weights = [
            max(robot.model.body_subtreemass[base.body] * abs(robot.model.opt.gravity[2]), MIN_WEIGHT)
            for base in robot.bases
        ]
        self._has_act = bool(layout.act_trim)
        self._rotations = [
            (layout.dofs.index(joint.dof) + joint.quaternion.start - joint.qpos, joint.quaternion)
            for joint in layout.joints
            if joint.quaternion is not None
        ]
        """For each quaternion, the first index of its rotation vector in the error, and its slice of qpos."""
        periods = np.zeros(len(robot.plant.A))
        for joint in layout.joints:
            if joint.kind == "unlimited hinge":
                periods[layout.dofs.index(joint.dof)] = 2 * math.pi
        self._has_unlimited_hinges = bool(periods.any())
        self._fine_cost = options.position_weight * options.tolerance**2
        self._max_log_cost = math.log1p(options.position_weight * options.escape**2 / self._fine_cost)
        goal = np.array(layout.goal)
        rest_state = np.concatenate([goal, np.zeros(layout.qvel_size), layout.act_trim])
        linear_entries = _list_linear_entries(layout)
        conjugate_products = [_build_conjugate_product(goal[entries]) for _, entries in self._rotations]
        self._arrays = {
            "linear_entries": linear_entries,
            "rest_state": rest_state[linear_entries],
            "error_jacobian": _build_error_jacobian(layout, rest_state, linear_entries),
            "periods": periods,
            "conjugate_products": np.array(conjugate_products),
            "state_weights": robot.state_weights,
            "input_weights": REWARD_INPUT_WEIGHT * robot.input_weights,
            "trim": robot.trim.ctrl,
            "max_errors": _compute_max_errors(robot),
            "tilt_forms": np.array([_build_tilt_form(base.up) for base in robot.bases]),
        }
        self._tensors: dict[tuple[torch.device, torch.dtype], SimpleNamespace] = {}

    def compute_error(self, data: Data) -> Tensor:
        """Return `JointLayout.compute_error` at the trained goal, shape (num_envs, 2 * dofs + na)."""
        constants = self._get_constants(data.qpos)
        parts = [data.qpos, data.qvel, data.act] if self._has_act else [data.qpos, data.qvel]
        state = torch.cat(parts, 1).index_select(1, constants.linear_entries)
        error: Tensor = (state - constants.rest_state) @ constants.error_jacobian
        if self._has_unlimited_hinges:
            error -= constants.periods * torch.floor(error / (2 * math.pi) + 0.5)
        for index, (first, entries) in enumerate(self._rotations):
            relative = data.qpos[:, entries] @ constants.conjugate_products[index]
            error[:, first : first + 3] = _compute_rotation_vector(relative)
        return error

    def compute_reward(self, error: Tensor, action: Tensor) -> Tensor:
        """Return 1 at the goal, less with the logarithm of the cost, so that every scale of error matters."""
        constants = self._get_constants(error)
        input_error = action - constants.trim
        cost = (error * error) @ constants.state_weights + (
            input_error * input_error
        ) @ constants.input_weights
        return torch.rsub(torch.log1p(cost / self._fine_cost), 1, alpha=1 / self._max_log_cost).clamp_(min=0)

    def detect_failures(self, data: Data, error: Tensor) -> Tensor:
        """Return the envs that have escaped, toppled, tipped over on the ground, or collapsed."""
        constants = self._get_constants(error)
        has_failed: Tensor = (error[:, : self._dof_count].abs() > constants.max_errors).any(1)
        for index, base in enumerate(self._bases):
            support = data.qfrc_constraint[:, base.vertical_dof].abs()
            orientation = data.xquat[:, base.body]
            tilt_cosine = ((orientation @ constants.tilt_forms[index]) * orientation).sum(1)
            is_tilted = tilt_cosine < math.cos(MAX_TILT)
            has_failed |= is_tilted & (support > MIN_SUPPORT * self._base_weights[index])
            if base.is_standing and base.ground_height is not None and base.height > base.ground_height:
                min_height = base.height - MAX_HEIGHT_LOSS * (base.height - base.ground_height)
                has_failed |= data.xipos[:, base.body, 2] < min_height
        return has_failed

    def detect_wraps(self, previous_error: Tensor, error: Tensor) -> Tensor:
        """Return the envs in which a position error changed by more than π."""
        change = error[:, : self._dof_count] - previous_error[:, : self._dof_count]
        return change.abs().amax(1) > math.pi

    def _get_constants(self, like: Tensor) -> SimpleNamespace:
        key = (like.device, like.dtype)
        if key not in self._tensors:
            tensors = {name: like.new_tensor(np.ascontiguousarray(x)) for name, x in self._arrays.items()}
            tensors["linear_entries"] = torch.tensor(self._arrays["linear_entries"], device=like.device)
            self._tensors[key] = SimpleNamespace(**tensors)
        return self._tensors[key]


def _list_linear_entries(layout: JointLayout) -> NDArray[np.intp]:
    """Return the observed indices into (qpos, qvel, act), except those of quaternions."""
    entries: list[int] = []
    for joint in layout.joints:
        end = joint.qpos + 1 if joint.quaternion is None else joint.quaternion.start
        entries += range(joint.qpos, end)
    act_start = len(layout.goal) + layout.qvel_size
    entries += [len(layout.goal) + dof for dof in layout.dofs]
    entries += range(act_start, act_start + len(layout.act_trim))
    return np.array(entries)


def _build_error_jacobian(layout: JointLayout, rest_state: Array, entries: NDArray[np.intp]) -> Array:
    """Return the Jacobian of `layout.compute_error` by `entries`, in which it is linear up to wrapping."""
    states = np.tile(rest_state, (len(entries), 1))
    states[np.arange(len(entries)), entries] += 1
    qpos, qvel, act = np.split(states, np.cumsum([len(layout.goal), layout.qvel_size]), axis=1)
    return layout.compute_error(qpos, qvel, act=act)


def _build_conjugate_product(goal: Array) -> Array:
    """Return the matrix M, shape (4, 4), for which `quaternion @ M` is conjugate(goal) ⊗ quaternion."""
    conjugate = np.zeros(4)
    mujoco.mju_negQuat(conjugate, goal)
    matrix = np.zeros((4, 4))
    for row, basis_quaternion in zip(matrix, np.eye(4), strict=True):
        mujoco.mju_mulQuat(row, conjugate, basis_quaternion)
    return matrix


def _build_tilt_form(up: Array) -> Array:
    """Return the matrix M, shape (4, 4), for which qᵀ M q is the z entry of `up` rotated by a unit q."""
    x, y, z = up
    return np.array([[z, y, -x, 0], [y, -z, 0, x], [-x, 0, -z, y], [0, x, y, z]])


def _compute_rotation_vector(quaternion: Tensor) -> Tensor:
    """Return the shortest rotation vectors (num_envs, 3) of quaternions (num_envs, 4) of any length."""
    real = quaternion[:, :1]
    axis = quaternion[:, 1:]
    sine = torch.linalg.vector_norm(axis, dim=1, keepdim=True).clamp_(min=torch.finfo(axis.dtype).tiny)
    vector: Tensor = axis * (2 * torch.atan(sine / real) / sine)
    return vector


def _compute_max_errors(robot: Robot) -> Array:
    """Return the position errors at which an episode fails, shape (dofs,)."""
    dofs = robot.layout.dofs
    max_errors = np.where(robot.is_angle, np.inf, robot.options.escape)
    if robot.options.start_angle > TOPPLE_ANGLE / 2:  # the task is then to swing up
        return max_errors
    stiffness = robot.plant.A[len(dofs) :, : len(dofs)].diagonal() / robot.dt
    is_base = np.isin(dofs, [dof for base in robot.bases for dof in base.dofs])
    can_topple = robot.is_angle & ~robot.is_actuated & ~is_base & (stiffness > MIN_TOPPLE_STIFFNESS)
    return np.where(can_topple, TOPPLE_ANGLE, max_errors)
