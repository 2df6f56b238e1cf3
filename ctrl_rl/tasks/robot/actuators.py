"""A model's actuators: their moments, input ranges, delays, and the inputs that follow a goal.

An actuator may have several inputs and force outputs, so `nu`, `nactuator` and `nout` can all differ.
"""

import copy
from collections.abc import Callable
from dataclasses import replace

import mujoco
import numpy as np
from numpy.typing import NDArray

from ctrl_rl.deploy.joints import Array, JointLayout, TrimTerm
from ctrl_rl.dynamics.linearization import compute_jacobian
from ctrl_rl.tasks.env_batch import Flags
from ctrl_rl.tasks.mujoco_model import find_muscles, get_moments

UNLIMITED_ACCELERATION = 200.0
"""In m/s² or rad/s². An actuator with no range gets the one that gives this."""
MIN_GAIN = 1e-9
MIN_TRIM_GAIN = 1e-6
"""A smaller derivative of the trim by the goal is finite-difference noise."""
STRUCTURED_GAINS = [mujoco.mjtGain.mjGAIN_DCMOTOR, mujoco.mjtGain.mjGAIN_SO3, mujoco.mjtGain.mjGAIN_PID]
"""The gain types for which gainprm[0] is not the force per unit of input."""


def get_input_owners(model: mujoco.MjModel) -> NDArray[np.intp]:
    """Return the actuator index of each entry of ctrl, shape (nu,)."""
    return np.repeat(np.arange(model.nactuator), model.actuator_ctrlnum)


def find_inputs(model: mujoco.MjModel, name: str) -> Flags:
    """Return which entries of ctrl are the input `name` ("vel" or "ff") of an actuator with "pos" too."""
    matches = []
    for actuator, count in enumerate(model.actuator_ctrlnum):
        names = [mujoco.mj_actuatorInputName(model, actuator, index) for index in range(count)]
        matches += [input_name == name and "pos" in names for input_name in names]
    return np.array(matches, bool)


def get_input_limits(model: mujoco.MjModel) -> Array:
    """Return the lower and upper limits of ctrl, shape (2, nu). MuJoCo stores a missing range as [0, 0]."""
    return np.where(model.actuator_ctrllimited, model.actuator_ctrlrange.T, [[-np.inf], [np.inf]])


def guess_inputs(model: mujoco.MjModel, data: mujoco.MjData) -> tuple[Array, Array]:
    """Return the ctrl and act of `data`, with each servo whose target is unset at its present length."""
    ctrl = data.ctrl.copy()
    act = data.act.copy()
    for actuator in np.flatnonzero(model.actuator_biasprm[:, 1] < 0):
        count = model.actuator_outnum[actuator]
        target = data.actuator_length[model.actuator_outadr[actuator] :][:count]
        gain = model.actuator_gainprm[actuator, 0]
        if model.actuator_gaintype[actuator] not in STRUCTURED_GAINS and gain:
            target = (
                -(model.actuator_biasprm[actuator, 0] + model.actuator_biasprm[actuator, 1] * target) / gain
            )
        inputs = ctrl[model.actuator_ctrladr[actuator] :][: model.actuator_ctrlnum[actuator]]
        states = act[model.actuator_actadr[actuator] :][: model.actuator_actnum[actuator]]
        dynamics = model.actuator_dyntype[actuator]
        if dynamics != mujoco.mjtDyn.mjDYN_INTEGRATOR and len(inputs) >= count:
            if not inputs.any():
                inputs[:count] = target
            target = inputs[:count]
        if dynamics != mujoco.mjtDyn.mjDYN_PID and len(states) == count and not states.any():
            states[:] = target
    return ctrl, act


def build_ctrl_history(model: mujoco.MjModel, inputs: Array, substeps: int) -> Array:
    """Return MjData.history at time 0, after the given inputs.

    Args:
        model: Its actuators may have delays.
        inputs: The ctrl of the preceding control periods, the latest first, shape (periods, nu). The last
            row also stands for all earlier periods.
        substeps: Timesteps in a control period.
    """
    data = mujoco.MjData(model)
    owners = get_input_owners(model)
    for actuator in np.flatnonzero(model.actuator_history[:, 0]):
        ages = np.arange(model.actuator_history[actuator, 0])[::-1] // substeps
        values = inputs[ages.clip(max=len(inputs) - 1)][:, owners == actuator]
        mujoco.mj_initCtrlHistory(model, data, actuator, None, np.ascontiguousarray(values))
    return np.array(data.history)


def _differentiate_outputs(
    model: mujoco.MjModel, data: mujoco.MjData, perturb: Callable[[mujoco.MjData, Array], None], size: int
) -> Array:
    """Return the Jacobian of (actuator_force, act_dot, qfrc_spring) by the argument of `perturb`."""
    model = copy.copy(model)
    model.actuator_delay = 0
    model.actuator_ctrllimited = False
    model.actuator_forcelimited = False
    perturbed = mujoco.MjData(model)

    def compute_outputs(step: Array) -> Array:
        mujoco.mj_copyState(model, data, perturbed, mujoco.mjtState.mjSTATE_INTEGRATION)
        perturb(perturbed, step)
        mujoco.mj_forward(model, perturbed)
        return np.concatenate([perturbed.actuator_force, perturbed.act_dot, perturbed.qfrc_spring])

    return compute_jacobian(lambda steps: np.array([compute_outputs(step) for step in steps]), size)


def _differentiate_by_inputs(model: mujoco.MjModel, data: mujoco.MjData) -> Array:
    """Return the Jacobian of (actuator_force, act_dot) by (ctrl, act)."""

    def perturb(perturbed: mujoco.MjData, step: Array) -> None:
        perturbed.ctrl += step[: model.nu]
        perturbed.act += step[model.nu :]

    return _differentiate_outputs(model, data, perturb, model.nu + model.na)[: -model.nv]


def _compute_input_gains(model: mujoco.MjModel, data: mujoco.MjData) -> Array:
    """Return the steady force per unit of each input, shape (nu,)."""
    owners = get_input_owners(model)
    gains = np.abs(model.actuator_gainprm[owners, 0])
    is_structured = np.isin(model.actuator_gaintype[owners], STRUCTURED_GAINS)
    if is_structured.any():
        forces, rates = np.split(_differentiate_by_inputs(model, data), [model.nout])
        steady_states = -np.linalg.pinv(rates[:, model.nu :], 1e-9) @ rates[:, : model.nu]
        measured = np.abs(forces[:, : model.nu] + forces[:, model.nu :] @ steady_states).max(0)
        gains = np.where(is_structured, np.where(measured > MIN_TRIM_GAIN, measured, 1), gains)
    return np.asarray(gains.clip(min=MIN_GAIN))


def _find_biased_inputs(model: mujoco.MjModel) -> Flags:
    """Return which inputs belong to servos and the like, whose force is not proportional to the input."""
    return np.asarray(model.actuator_biastype[get_input_owners(model)] != mujoco.mjtBias.mjBIAS_NONE)


def compute_input_ranges(model: mujoco.MjModel, data: mujoco.MjData, trim: Array) -> Array:
    """Return the limits of ctrl, shape (2, nu), with finite substitutes around `trim` for missing ones."""
    owners = get_input_owners(model)
    accelerations = np.zeros((model.nout, model.nv))
    mujoco.mj_solveM(model, data, accelerations, get_moments(model, data))
    peak_accelerations = np.abs(accelerations).max(1)[model.actuator_outadr[owners]]
    gains = _compute_input_gains(model, data)
    is_biased = _find_biased_inputs(model)
    radius = UNLIMITED_ACCELERATION / (gains * peak_accelerations).clip(min=MIN_GAIN)
    radius = np.maximum(np.maximum(radius, 2 * np.abs(trim)), np.pi * is_biased)
    substitutes = np.where(
        model.actuator_forcelimited[owners] & ~is_biased,
        model.actuator_forcerange[owners].T / gains,
        [trim - radius, trim + radius],
    )
    return np.where(model.actuator_ctrllimited, model.actuator_ctrlrange.T, substitutes)


def add_trim_terms(model: mujoco.MjModel, data: mujoco.MjData, layout: JointLayout) -> JointLayout:
    """Return `layout` with the derivative of the trim by the goal, given `data` at the trim.

    Each actuator keeps its force and its states stay at rest, so a servo's target moves with its length.
    The force changes only to balance springs. Gravity is left to the integrators, since it is not linear.
    """
    dof_count = len(layout.dofs)

    def set_goal(perturbed: mujoco.MjData, step: Array) -> None:
        coordinates = layout.goal_coordinates + step
        for joint in layout.joints:
            values = coordinates[layout.dofs.index(joint.dof) :]
            translation_size = 1 if joint.quaternion is None else joint.quaternion.start - joint.qpos
            perturbed.qpos[joint.qpos : joint.qpos + translation_size] = values[:translation_size]
            if joint.quaternion is not None:
                perturbed.qpos[joint.quaternion] = [1, 0, 0, 0]
                mujoco.mju_quatIntegrate(perturbed.qpos[joint.quaternion], values[translation_size:][:3], 1)

    by_goal = _differentiate_outputs(model, data, set_goal, dof_count)
    required = -by_goal[: -model.nv]
    required[: model.nout] -= np.linalg.pinv(get_moments(model, data).T, 1e-9) @ by_goal[-model.nv :]
    by_inputs = _differentiate_by_inputs(model, data)
    is_muscle = find_muscles(model)  # far from linear in its length
    is_constant = is_muscle[get_input_owners(model)] | find_inputs(model, "vel") | find_inputs(model, "ff")
    by_inputs[:, np.concatenate([is_constant, is_muscle.repeat(model.actuator_actnum)])] = 0
    row_norms = np.linalg.norm(by_inputs, axis=1, keepdims=True).clip(min=MIN_GAIN)
    jacobian = np.linalg.pinv(by_inputs / row_norms, 1e-9) @ (required / row_norms)
    ctrl_terms = _list_terms(jacobian[: model.nu])
    is_unbounded = _find_biased_inputs(model) & ~model.actuator_ctrllimited
    return replace(
        layout,
        ctrl_terms=ctrl_terms,
        act_terms=_list_terms(jacobian[model.nu :]),
        unbounded_inputs=sorted({term.entry for term in ctrl_terms if is_unbounded[term.entry]}),
    )


def _list_terms(jacobian: Array) -> list[TrimTerm]:
    indices = np.argwhere(np.abs(jacobian) > MIN_TRIM_GAIN).tolist()
    return [TrimTerm(row, column, float(jacobian[row, column])) for row, column in indices]
