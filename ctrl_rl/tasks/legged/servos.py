"""Position servos for every actuator of a legged robot. A torque motor gets a PD loop at the physics rate."""

from dataclasses import dataclass

import mujoco
import numpy as np

from ctrl_rl.deploy.legged import PDServo
from ctrl_rl.errors import InputError
from ctrl_rl.tasks.env_batch import Array
from ctrl_rl.tasks.legged.anatomy import Anatomy, get_actuator_joints
from ctrl_rl.tasks.mujoco_model import get_actuator_name
from ctrl_rl.tasks.robot.actuators import get_input_limits

STIFFNESS_PER_LOAD = 6.0
"""A PD servo's stiffness, per radian, in units of one leg's fraction of the weight times its length."""
DAMPING_SECONDS = 0.03
"""The ratio of a PD servo's damping to its stiffness."""
MAX_EXPLICIT_GAIN = 0.5
"""The limit on damping·dt/inertia and stiffness·dt²/inertia, below which an explicit PD loop is stable."""
TARGET_RADIUS = 1.0
"""A leg's joint targets stay within this many radians, or leg lengths, of the stance."""


@dataclass(frozen=True)
class Servos:
    """The actuators as position servos. Each array has shape (nu,).

    Attributes:
        stance_ctrl: The action whose targets are the stance.
        ctrl_per_position: The change of the action per unit of the joint's target.
        stiffness: Joint force per unit of position error.
        low: The lowest action.
        high: The highest action. It equals `low` for a joint outside the legs, which holds its stance.
        pd_servos: The PD loops that stand in for torque motors.
    """

    stance_ctrl: Array
    ctrl_per_position: Array
    stiffness: Array
    low: Array
    high: Array
    pd_servos: list[PDServo]


def compute_joint_inertias(model: mujoco.MjModel, data: mujoco.MjData) -> Array:
    """Return the inertia that each actuator's joint has while all others move freely, shape (nu,)."""
    unit_forces = np.eye(model.nv)[model.jnt_dofadr[get_actuator_joints(model)]]
    accelerations = np.zeros_like(unit_forces)
    mujoco.mj_solveM(model, data, accelerations, unit_forces)
    return np.asarray(1 / (accelerations * unit_forces).sum(1))


def install_servos(model: mujoco.MjModel, data: mujoco.MjData, anatomy: Anatomy) -> Servos:
    """Replace each torque motor of `model` by a PD servo whose ctrl is the joint's target.

    Args:
        model: It is modified.
        data: At the stance.
        anatomy: Gives the load on the legs.

    Raises:
        InputError: An actuator is neither a torque motor nor a position servo.
    """
    joints = get_actuator_joints(model)
    is_slide = model.jnt_type[joints] == mujoco.mjtJoint.mjJNT_SLIDE
    position_scales = np.where(is_slide, anatomy.leg_length, 1.0)
    inertias = compute_joint_inertias(model, data)
    load = anatomy.mass * np.linalg.norm(model.opt.gravity) * anatomy.leg_length / len(anatomy.legs)
    timestep = model.opt.timestep
    pd_servos = []
    for actuator in range(model.nactuator):
        if _is_motor(model, actuator):
            max_damping = MAX_EXPLICIT_GAIN * inertias[actuator] / timestep
            stiffness = min(
                STIFFNESS_PER_LOAD * load / position_scales[actuator] ** 2, max_damping / timestep
            )
            damping = min(DAMPING_SECONDS * stiffness, max_damping)
            pd_servos.append(_convert_motor(model, actuator, float(stiffness), float(damping)))

    gear = model.actuator_gear[:, 0]
    gain = model.actuator_gainprm[:, 0]
    offset, length_gain = model.actuator_biasprm[:, :2].T
    ctrl_per_position = -length_gain * gear / gain
    stance = anatomy.qpos[model.jnt_qposadr[joints]]
    radius = np.where(np.isin(np.arange(model.nu), anatomy.leg_actuators), TARGET_RADIUS * position_scales, 0)
    joint_limits = np.where(model.jnt_limited[joints], model.jnt_range[joints].T, [[-np.inf], [np.inf]])
    targets = np.clip([stance - radius, stance, stance + radius], *joint_limits)
    actions = np.clip(ctrl_per_position * targets - offset / gain, *get_input_limits(model))
    return Servos(
        stance_ctrl=actions[1],
        ctrl_per_position=ctrl_per_position,
        stiffness=-length_gain * gear**2,
        low=actions.min(0),
        high=actions.max(0),
        pd_servos=pd_servos,
    )


def _is_motor(model: mujoco.MjModel, actuator: int) -> bool:
    """Return True for a torque motor and False for a position servo."""
    has_fixed_gain = model.actuator_gaintype[actuator] == mujoco.mjtGain.mjGAIN_FIXED
    dynamics = mujoco.mjtDyn(model.actuator_dyntype[actuator])
    is_direct = dynamics == mujoco.mjtDyn.mjDYN_NONE
    is_filtered = dynamics in (mujoco.mjtDyn.mjDYN_FILTER, mujoco.mjtDyn.mjDYN_FILTEREXACT)
    bias_type = model.actuator_biastype[actuator]
    is_unbiased = bias_type == mujoco.mjtBias.mjBIAS_NONE or not model.actuator_biasprm[actuator].any()
    has_stiffness = bias_type == mujoco.mjtBias.mjBIAS_AFFINE and model.actuator_biasprm[actuator, 1] < 0
    if has_fixed_gain and model.actuator_gainprm[actuator, 0]:
        if is_unbiased and is_direct and not model.actuator_delay[actuator]:
            return True
        if has_stiffness and (is_direct or is_filtered):
            return False
    raise InputError(
        "A walking robot's actuators must be <position> servos, or <motor>s without dynamics or delay, but "
        f"{get_actuator_name(model, actuator)} is neither."
    )


def _convert_motor(model: mujoco.MjModel, actuator: int, stiffness: float, damping: float) -> PDServo:
    """Give the motor the joint force stiffness·(ctrl − q) − damping·q̇, within its original limits."""
    gear = model.actuator_gear[actuator, 0]
    gain = model.actuator_gainprm[actuator, 0]
    forces = np.sort(gain * get_input_limits(model)[:, actuator])
    if model.actuator_forcelimited[actuator]:
        forces = forces.clip(*model.actuator_forcerange[actuator])
    model.actuator_forcelimited[actuator] = np.isfinite(forces).all()
    model.actuator_forcerange[actuator] = np.where(np.isfinite(forces), forces, 0)
    model.actuator_ctrllimited[actuator] = False
    model.actuator_gainprm[actuator, 0] = stiffness / gear
    model.actuator_biastype[actuator] = mujoco.mjtBias.mjBIAS_AFFINE
    model.actuator_biasprm[actuator, :3] = [0, -stiffness / gear**2, -damping / gear**2]
    joint = model.actuator_trnid[actuator, 0]
    max_ctrl = float(np.finfo(np.float32).max)
    ctrl_low, ctrl_high = np.sort(forces / gain).clip(-max_ctrl, max_ctrl).tolist()
    return PDServo(
        actuator=actuator,
        qpos=int(model.jnt_qposadr[joint]),
        dof=int(model.jnt_dofadr[joint]),
        kp=stiffness,
        kd=damping,
        ctrl_per_force=float(1 / (gear * gain)),
        ctrl_low=ctrl_low,
        ctrl_high=ctrl_high,
    )
