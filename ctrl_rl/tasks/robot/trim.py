"""The input and actuator states that keep a robot at rest, at or near the requested pose."""

import copy
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

import mujoco
import numpy as np
from scipy.optimize import brentq, least_squares

from ctrl_rl.deploy.joints import Array, JointLayout
from ctrl_rl.errors import InputError
from ctrl_rl.tasks.mujoco_model import get_actuator_name, get_moments
from ctrl_rl.tasks.robot import actuators
from ctrl_rl.tasks.robot.bases import find_floating_bases
from ctrl_rl.tasks.robot.model import offset_position

MAX_ACCELERATION = 1e-4
"""In m/s² or rad/s². A pose that drifts faster under the best input is no equilibrium."""
MAX_SHIFT = 0.02
"""In m or rad. Any coordinate of the goal may move this far to an equilibrium."""
MAX_SETTLING = 0.25
"""The same for the coordinates that the actuators do not determine, unless robot.pose sets the goal."""
GROUND_SEARCH_DISTANCES = 1e-3 * 1.5 ** np.arange(20)
"""In m, up to about 2."""
SETTLING_SECONDS = 3.0
RIGID_FREQUENCY = 0.3
"""In radians per timestep: that of the springs that stand in for rigid joints."""
LOCKING_ARMATURE = 1e7
SOLVER_ITERATIONS = 100
FORCE_WEIGHT = 10.0
"""Per N or N·m, against the regularization."""
SHIFT_SCALE = 0.05
"""In m or rad. Where there are many equilibria, this shift counts as much as half an input's range."""

logger = logging.getLogger("ctrl_rl")


class Trim(NamedTuple):
    """An equilibrium: the pose, and the input and actuator states that keep the robot at rest there."""

    qpos: Array
    ctrl: Array
    act: Array


def copy_smooth_model(model: mujoco.MjModel) -> mujoco.MjModel:
    """Return a copy with a converged solver and no dry friction, which would hide gravity and the inputs."""
    smooth = copy.copy(model)
    smooth.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_FRICTIONLOSS
    smooth.opt.iterations = max(smooth.opt.iterations, SOLVER_ITERATIONS)
    smooth.opt.ls_iterations = max(smooth.opt.ls_iterations, SOLVER_ITERATIONS)
    smooth.opt.tolerance = min(smooth.opt.tolerance, 1e-14)
    return smooth


def build_trim_state(model: mujoco.MjModel, trim: Trim) -> mujoco.MjData:
    """Return the MjData at rest in `trim`, after forward dynamics."""
    data = mujoco.MjData(model)
    data.qpos = trim.qpos
    data.ctrl = trim.ctrl
    data.act = trim.act
    data.history = actuators.build_ctrl_history(model, trim.ctrl[None], 1)
    mujoco.mj_forward(model, data)
    return data


def find_trim(model: mujoco.MjModel, requested: mujoco.MjData, layout: JointLayout, is_exact: bool) -> Trim:
    """Return an equilibrium at the requested pose, or else the first that is found near it.

    Args:
        model: The robot.
        requested: The goal. Its ctrl is only the first guess, since a missing one reads as zeros.
        layout: The joints that must be at rest.
        is_exact: Whether the user gave the pose, so that no joint may move by more than MAX_SHIFT.
    """
    problem = _TrimProblem(model, requested, layout.dofs)
    trim = problem.fit_inputs(requested.qpos)
    if problem.is_equilibrium(trim):
        return trim
    grounded_qpos = problem.move_bases_to_ground()
    for trim in problem.search_nearby(grounded_qpos, is_exact):
        if problem.is_equilibrium(trim):
            _warn_of_shift(model, layout, requested.qpos, trim.qpos)
            return trim
    raise _build_trim_error(model, layout, problem, problem.fit_inputs(grounded_qpos))


def _build_trim_error(
    model: mujoco.MjModel, layout: JointLayout, problem: _TrimProblem, best: Trim
) -> InputError:
    rates = problem.compute_rates(best)
    worst = int(np.abs(rates).argmax())
    is_saturated = np.isclose(best.ctrl, actuators.get_input_limits(model), atol=1e-4).any(0)
    saturated = np.unique(actuators.get_input_owners(model)[is_saturated])
    names = ", ".join(get_actuator_name(model, actuator) for actuator in saturated)
    needs_floor = problem.passive_bases and not build_trim_state(model, best).ncon
    return InputError(
        f"No input within the actuators' ranges holds the goal pose: at best, "
        f"{layout.names[len(layout.dofs) + worst]} changes by {rates[worst]:.3g} a second"
        + (f", with {names} at a limit." if names else ".")
        + (" The model has no floor for it to stand on." if needs_floor else "")
        + " Choose another robot.pose or robot.keyframe, stronger actuators, or fewer robot.joints."
    )


def _warn_of_shift(model: mujoco.MjModel, layout: JointLayout, requested: Array, actual: Array) -> None:
    shift = np.zeros(model.nv)
    mujoco.mj_differentiatePos(model, shift, 1.0, requested, actual)
    distances = np.abs(shift[layout.dofs])
    if distances.max() > MAX_SHIFT:
        name = layout.names[distances.argmax()].removesuffix(" error")
        logger.warning(
            "The goal is no equilibrium, so a nearby one is used: %s moves by %.3g.", name, distances.max()
        )


class _TrimProblem:
    """The unknowns are the inputs (ctrl, then act), and optionally a shift of the pose along `dofs`."""

    def __init__(self, model: mujoco.MjModel, requested: mujoco.MjData, dofs: list[int]) -> None:
        self._model = model = copy_smooth_model(model)
        model.actuator_delay = 0
        self._requested = requested
        self._data = copy.copy(requested)
        self._dofs = dofs
        self._bases = find_floating_bases(model, requested, dofs)
        self.passive_bases = [
            base for base in self._bases if not base.is_actuated and base.vertical_dof in dofs
        ]
        self._unsaturated_model = copy.copy(model)  # a saturated force has no gradient to follow
        self._unsaturated_model.actuator_forcelimited = False
        self._unsaturated_model.jnt_actfrclimited = False
        act_limits = np.where(model.actuator_actlimited, model.actuator_actrange.T, [[-np.inf], [np.inf]])
        self._limits = np.hstack(
            [actuators.get_input_limits(model), act_limits.repeat(model.actuator_actnum, 1)]
        )
        ranges = actuators.compute_input_ranges(model, requested, requested.ctrl)
        self._input_scales = np.concatenate([(ranges[1] - ranges[0]) / 2, np.ones(model.na)])
        self._velocity_inputs = np.flatnonzero(actuators.find_inputs(model, "vel"))
        margin = 1e-3 * np.minimum(
            self._limits[1] - self._limits[0], 1
        )  # on a bound, the gradient is one-sided
        guess = np.concatenate(actuators.guess_inputs(model, requested))
        self._guess = guess.clip(self._limits[0] + margin, self._limits[1] - margin)

    def is_equilibrium(self, trim: Trim) -> bool:
        return bool(np.abs(self.compute_rates(trim)).max() <= MAX_ACCELERATION)

    def compute_rates(self, trim: Trim) -> Array:
        """Return the accelerations and act_dot at rest."""
        self._set_state(trim)
        mujoco.mj_forward(self._model, self._data)
        return np.concatenate([self._data.qacc[self._dofs], self._data.act_dot])

    def fit_inputs(self, qpos: Array) -> Trim:
        inputs = _solve(lambda x: self.compute_rates(self._build_trim(qpos, x)), self._guess, self._limits)
        return self._build_trim(qpos, inputs)

    def search_nearby(self, qpos: Array, is_exact: bool) -> Iterator[Trim]:
        """Yield fits in which the pose moves from `qpos` too, the nearest first."""
        zero_shift = np.zeros(len(self._dofs))
        narrow = np.full(len(self._dofs), MAX_SHIFT)
        wide = narrow if is_exact else self._compute_max_shifts()
        if self.passive_bases:
            rigid_shift = self._simulate_settling(self._copy_rigid_model(qpos), qpos)
            if (np.abs(rigid_shift) < narrow).all():
                yield self._fit_pose(qpos, rigid_shift, narrow)
        yield self._fit_pose(qpos, zero_shift, narrow)
        if self.passive_bases and not is_exact:
            yield self._fit_pose(qpos, self._simulate_settling(self._copy_guided_model(), qpos), wide)
            yield self._fit_pose(qpos, rigid_shift, wide)
        yield self._fit_pose(qpos, self._simulate_settling(self._model, qpos), wide)
        if not is_exact:
            yield self._fit_pose(qpos, zero_shift, wide)

    def _build_trim(self, qpos: Array, inputs: Array) -> Trim:
        ctrl, act = np.split(inputs.copy(), [self._model.nu])
        ctrl[self._velocity_inputs] = 0
        return Trim(qpos.copy(), ctrl, act)

    def _set_state(self, trim: Trim) -> None:
        data = self._data
        data.qpos = trim.qpos
        data.ctrl = trim.ctrl
        data.act = trim.act
        data.qvel = 0
        data.qacc = 0
        data.qacc_warmstart = 0

    def _compute_net_force(self, trim: Trim) -> Array:
        """Return the unbalanced generalized force at rest. Unlike qacc, it needs no contact solver."""
        self._set_state(trim)
        mujoco.mj_inverse(self._unsaturated_model, self._data)
        mujoco.mj_fwdActuation(self._unsaturated_model, self._data)
        return np.asarray(self._data.qfrc_actuator - self._data.qfrc_inverse)

    def _fit_pose(self, qpos: Array, initial_shift: Array, max_shift: Array) -> Trim:
        size = len(self._guess)

        def build_trim(unknowns: Array) -> Trim:
            shifted = offset_position(self._model, qpos, self._dofs, unknowns[size:])
            return self._build_trim(shifted, unknowns[:size])

        def compute_residual(unknowns: Array) -> Array:
            force = self._compute_net_force(build_trim(unknowns))
            return np.concatenate([force[self._dofs] * FORCE_WEIGHT, self._data.act_dot])

        initial = np.concatenate([self._guess, initial_shift.clip(-0.99 * max_shift, 0.99 * max_shift)])
        bounds = np.hstack([self._limits, [-max_shift, max_shift]])
        scales = np.concatenate([self._input_scales, np.full(len(max_shift), SHIFT_SCALE)])
        unknowns = _solve(compute_residual, initial, bounds, scales)
        if not self.is_equilibrium(build_trim(unknowns)):  # unobserved joints may be accelerating
            unknowns = _solve(lambda x: self.compute_rates(build_trim(x)), unknowns, bounds, scales)
        return build_trim(unknowns)

    def move_bases_to_ground(self) -> Array:
        """Return the pose with each unactuated base at the height where contacts support its weight."""
        qpos = self._requested.qpos
        for base in self.passive_bases:
            qpos = self._move_to_ground(qpos, base.vertical_dof)
        return np.asarray(qpos)

    def _move_to_ground(self, qpos: Array, dof: int) -> Array:
        def move(distance: float) -> Array:
            return offset_position(self._model, qpos, [dof], np.array([distance]))

        def compute_force(distance: float) -> float:
            return float(self._compute_net_force(self._build_trim(move(distance), self._guess))[dof])

        direction = np.sign(compute_force(0))
        previous = 0.0
        for distance in direction * GROUND_SEARCH_DISTANCES:
            if compute_force(distance) * direction < 0:
                return move(brentq(compute_force, previous, distance))
            previous = distance
        return qpos

    def _compute_max_shifts(self) -> Array:
        """Return how far each dof may move. A directly actuated one stays, unless the robot stands."""
        model = self._model
        moments = get_moments(model, self._requested)
        is_determined = (np.linalg.pinv(moments) @ moments).diagonal() > 0.99
        is_constrained = self._requested.qfrc_constraint != 0  # such as a linkage that is not assembled
        max_shifts = np.where(is_determined, MAX_SHIFT, np.where(is_constrained, np.pi, MAX_SETTLING))
        for base in self._bases:
            if base.is_actuated:
                max_shifts[base.dofs] = MAX_SHIFT
            else:
                max_shifts[model.dof_treeid == model.body_treeid[base.body]] = MAX_SETTLING
        return np.asarray(max_shifts[self._dofs])

    def _copy_rigid_model(self, qpos: Array) -> mujoco.MjModel:
        """Return a model in which stiff springs replace the actuators, and only the bases move freely."""
        model = copy.copy(self._model)
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ACTUATION
        model.qpos_spring = qpos
        frequency = RIGID_FREQUENCY / model.opt.timestep
        for base in self.passive_bases:
            tree_dofs = np.flatnonzero(model.dof_treeid == model.body_treeid[base.body])
            dofs = np.setdiff1d(tree_dofs, base.dofs)
            armature = model.dof_M0[base.dofs].max()
            model.dof_armature[dofs] = armature
            model.dof_damping[dofs] = armature * frequency
            model.jnt_stiffness[model.dof_jntid[dofs]] = armature * frequency**2
        return model

    def _copy_guided_model(self) -> mujoco.MjModel:
        """Return a model whose bases can only move vertically, so that its weight flattens its feet."""
        model = copy.copy(self._model)
        for base in self.passive_bases:
            model.dof_armature[np.setdiff1d(base.dofs, base.vertical_dof)] = LOCKING_ARMATURE
        return model

    def _simulate_settling(self, model: mujoco.MjModel, qpos: Array) -> Array:
        """Return the shift from `qpos` after SETTLING_SECONDS under the first guess of the inputs."""
        self._set_state(self._build_trim(qpos, self._guess))
        mujoco.mj_step(model, self._data, round(SETTLING_SECONDS / model.opt.timestep))
        shift = np.zeros(model.nv)
        mujoco.mj_differentiatePos(model, shift, 1.0, qpos, self._data.qpos)
        return shift[self._dofs]


def _solve(
    function: Callable[[Array], Array], initial: Array, bounds: Array, scales: Array | None = None
) -> Array:
    """Return a least-squares root of `function` within `bounds`, near `initial` where there are many."""
    solution = initial
    for regularization in (1e-2, 1e-6):  # the second pass removes the first one's bias
        solution = least_squares(
            lambda x, anchor, factor: np.concatenate([function(x), factor * (x - anchor)]),
            solution,
            "3-point",
            bounds,
            x_scale="jac" if scales is None else scales,
            ftol=1e-12,
            xtol=1e-14,
            gtol=1e-14,
            max_nfev=100,
            args=(solution, regularization / (1 if scales is None else scales)),
        ).x
    return solution
