"""Queries on an MjModel that all MuJoCo tasks share."""

import mujoco
import numpy as np

from ctrl_rl.tasks.env_batch import Array, Flags


def get_actuator_name(model: mujoco.MjModel, actuator: int) -> str:
    """Return the name of the actuator with index `actuator`, or a description if it has none."""
    return mujoco.mj_id2name(model, mujoco.mjtObj.mjOBJ_ACTUATOR, actuator) or f"actuator {actuator}"


def get_moments(model: mujoco.MjModel, data: mujoco.MjData) -> Array:
    """Return the generalized force per unit of each actuator output, shape (nout, nv)."""
    dense = np.zeros((model.nout, model.nv))
    mujoco.mju_sparse2dense(
        dense, data.actuator_moment, data.moment_rownnz, data.moment_rowadr, data.moment_colind
    )
    return dense


def find_muscles(model: mujoco.MjModel) -> Flags:
    """Return which actuators are muscles, shape (nactuator,)."""
    return np.asarray(model.actuator_gaintype == mujoco.mjtGain.mjGAIN_MUSCLE)


def find_actuated_tree_dofs(model: mujoco.MjModel, data: mujoco.MjData) -> Flags:
    """Return which dofs are in a body tree that an actuator acts on in the pose of `data`, shape (nv,)."""
    is_actuated = get_moments(model, data).any(0)
    return np.isin(model.dof_treeid, model.dof_treeid[is_actuated])
