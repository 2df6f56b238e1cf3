"""Reading an MJCF model: its goal, and the joints to control."""

import math
import warnings
from pathlib import Path

import mujoco
import numpy as np

from ctrl_rl.deploy.joints import Array, Joint
from ctrl_rl.errors import InputError, format_suggestion
from ctrl_rl.tasks.mujoco import switch_off_logs_and_timers
from ctrl_rl.tasks.mujoco_model import find_actuated_tree_dofs
from ctrl_rl.tasks.robot.config import RobotConfig

KINDS = {
    getattr(mujoco.mjtJoint, f"mjJNT_{kind.upper()}").value: kind
    for kind in ("free", "ball", "slide", "hinge")
}
POSE_SIZES = {"free": (3, 7), "ball": (4,)}
MAX_JOINTS = 200
MAX_SUBSTEPS = 10_000
MAX_LIMIT_VIOLATION = 0.02
"""In m or rad. Joint limits are soft, so a goal may be this far beyond one, or further if it rests there."""
MAX_RESTING_ACCELERATION = 1.0


def read_model(file: Path, control_period: float) -> mujoco.MjModel:
    """Return the model with a timestep that divides `control_period`."""
    switch_off_logs_and_timers()
    if not file.is_file():
        raise InputError(f"The robot file {file} does not exist.")
    try:
        with warnings.catch_warnings(action="ignore"):
            spec = _parse_file(file)
            substeps = max(1, math.ceil(round(control_period / spec.option.timestep, 9)))
            if substeps > MAX_SUBSTEPS:
                raise InputError(f"control_period is over {MAX_SUBSTEPS:,} of the model's timesteps.")
            timestep = control_period / substeps
            for actuator in spec.actuators:  # a history buffer must span the same time at the new timestep
                actuator.nsample = math.ceil(round(actuator.nsample * spec.option.timestep / timestep, 9))
            model = spec.compile()
    except InputError:
        raise
    except (ValueError, ZeroDivisionError, mujoco.FatalError) as error:
        raise InputError(f"MuJoCo cannot load {file}: {str(error).strip()}") from None
    if not model.nv:
        raise InputError(f"{file} has no joints, so there is nothing to control.")
    if not model.nu:
        raise InputError(
            f"{file} has no actuators with an input, so there is nothing to control. MuJoCo reads none from "
            "a URDF file: convert it to MJCF, and add an <actuator> section."
        )
    model.opt.timestep = timestep
    # Sleeping only saves time, and would hide a resting body's dynamics from the linearization.
    model.opt.enableflags &= ~mujoco.mjtEnableBit.mjENBL_SLEEP.value
    return model


def _parse_file(file: Path) -> mujoco.MjSpec:
    """MjSpec.from_file chooses its parser by the suffix, which must be in lower case."""
    if file.suffix.lower() != ".xml" or file.suffix == ".xml":
        return mujoco.MjSpec.from_file(str(file))
    alias = str(file.with_suffix(".xml"))
    return mujoco.MjSpec.from_file(alias, {alias: file.read_bytes()})


def get_joints(model: mujoco.MjModel) -> dict[str, Joint]:
    """Return all joints by name. A joint with no name goes by its body's, or else by its index."""
    joints: dict[str, Joint] = {}
    given_names = [model.joint(index).name for index in range(model.njnt)]
    for index, name in enumerate(given_names):
        if not name:
            name = model.body(model.jnt_bodyid[index]).name
            if not name or name in joints or name in given_names:
                name = f"joint{index}"
        kind = KINDS[model.jnt_type[index]]
        if kind == "hinge" and not model.jnt_limited[index]:
            kind = "unlimited hinge"
        joints[name] = Joint(name, kind, int(model.jnt_qposadr[index]), int(model.jnt_dofadr[index]))  # type: ignore[arg-type]
    return joints


def find_joint(joints: dict[str, Joint], name: str, setting: str) -> Joint:
    """Return the joint `name`, or raise an InputError that names `setting` and the nearest joint."""
    if name not in joints:
        raise InputError(
            f"{setting} names {name!r}, which is not among {list(joints)}.{format_suggestion(name, joints)}"
        )
    return joints[name]


def get_position_limits(model: mujoco.MjModel) -> Array:
    """Return the lower and upper limits of qpos, shape (2, nq). Only hinges and slides have any."""
    limits = np.outer([-np.inf, np.inf], np.ones(model.nq))
    is_limited = model.jnt_limited.astype(bool) & (model.jnt_type != mujoco.mjtJoint.mjJNT_BALL)
    limits[:, model.jnt_qposadr[is_limited]] = model.jnt_range[is_limited].T
    return limits


def build_requested_state(model: mujoco.MjModel, settings: RobotConfig) -> mujoco.MjData:
    """Return the state at rest in the keyframe, with `settings.pose` applied.

    The keyframe's mocap poses become the model's defaults, so that every reset restores them.
    """
    data = mujoco.MjData(model)
    keyframes = [model.key(index).name for index in range(model.nkey)]
    if settings.keyframe is not None and settings.keyframe not in keyframes:
        raise InputError(f"The model has no keyframe {settings.keyframe!r}; it has {keyframes}.")
    if keyframes:
        index = 0 if settings.keyframe is None else keyframes.index(settings.keyframe)
        mujoco.mj_resetDataKeyframe(model, data, index)
        model.body_pos[model.body_mocapid >= 0] = data.mocap_pos
        model.body_quat[model.body_mocapid >= 0] = data.mocap_quat
    is_default = data.qpos == model.qpos0  # a default pose need not be within the joints' ranges
    data.qpos = np.where(is_default, data.qpos.clip(*get_position_limits(model)), data.qpos)
    _apply_pose(model, data, settings.pose)
    data.qvel = 0
    mujoco.mj_normalizeQuat(model, data.qpos)
    mujoco.mj_forward(model, data)
    _check_limits(model, data)
    return data


def _apply_pose(
    model: mujoco.MjModel, data: mujoco.MjData, pose: tuple[float, ...] | dict[str, tuple[float, ...]]
) -> None:
    joints = get_joints(model)
    if isinstance(pose, dict):
        for name, values in pose.items():
            joint = find_joint(joints, name, "robot.pose")
            sizes = POSE_SIZES.get(joint.kind, (1,))
            if len(values) not in sizes:
                raise InputError(f"robot.pose needs {' or '.join(map(str, sizes))} numbers for {name!r}.")
            data.qpos[joint.qpos : joint.qpos + len(values)] = values
    elif pose:
        if len(pose) != model.nq:
            raise InputError(f"robot.pose has {len(pose)} numbers, but the model's qpos has {model.nq}.")
        data.qpos = pose
    for joint in joints.values():
        if joint.quaternion is not None and not data.qpos[joint.quaternion].any():
            raise InputError(f"The goal's quaternion for {joint.name!r} is all zeros.")


def _check_limits(model: mujoco.MjModel, data: mujoco.MjData) -> None:
    limits = get_position_limits(model)
    violations = np.abs(data.qpos - data.qpos.clip(*limits))
    for joint in get_joints(model).values():
        is_resting = abs(data.qacc[joint.dof]) < MAX_RESTING_ACCELERATION and data.qfrc_constraint[joint.dof]
        if violations[joint.qpos] > MAX_LIMIT_VIOLATION and not is_resting:
            low, high = limits[:, joint.qpos]
            raise InputError(
                f"The goal puts {joint.name!r} at {data.qpos[joint.qpos]:.4g}, outside its range of "
                f"{low:.4g} to {high:.4g}. Angles are in radians."
            )


def select_joints(model: mujoco.MjModel, data: mujoco.MjData, names: tuple[str, ...]) -> list[Joint]:
    """Return the named joints, or else those of every actuated kinematic tree, in the model's order."""
    joints = get_joints(model)
    if names:
        selected = {find_joint(joints, name, "robot.joints") for name in names}
    else:
        is_controlled = find_actuated_tree_dofs(model, data)
        selected = {joint for joint in joints.values() if is_controlled[joint.dof]}
    if not selected:
        raise InputError("At the goal, no actuator moves any joint.")
    if len(selected) > MAX_JOINTS:
        raise InputError(
            f"A Robot controls up to {MAX_JOINTS} joints, not {len(selected)}. Choose with robot.joints."
        )
    return sorted(selected, key=lambda joint: joint.dof)


def offset_position(model: mujoco.MjModel, qpos: Array, dofs: list[int], offset: Array) -> Array:
    """Return `qpos` moved by `offset` along the tangent coordinates `dofs`."""
    result = np.array(qpos)
    tangent = np.zeros(model.nv)
    tangent[dofs] = offset
    mujoco.mj_integratePos(model, result, tangent, 1.0)
    return result
