"""A cheaper copy of a legged robot's model for training. Evaluation uses the original."""

import copy
import math

import mujoco
import numpy as np

from ctrl_rl.tasks.env_batch import Array
from ctrl_rl.tasks.legged.anatomy import Anatomy

MAX_TIMESTEP = 0.005
"""In seconds."""
MAX_PHASE_PER_TIMESTEP = 0.8
"""In radians: how far the stiffest servo's free oscillation may advance in a timestep."""
SOLVER_TOLERANCE = 1e-5


def make_training_model(
    model: mujoco.MjModel, anatomy: Anatomy, servo_frequencies: Array, control_period: float
) -> mujoco.MjModel:
    """Return `model` with a longer timestep, a looser tolerance, and by its profile no self-collisions.

    Args:
        model: The robot's model, whose timestep divides `control_period`.
        anatomy: Gives the robot's base and the floor.
        servo_frequencies: The natural frequency of each actuated joint, in rad/s.
        control_period: In seconds. The new timestep divides it too.
    """
    cheaper = copy.copy(model)
    options = cheaper.opt
    max_timestep = min(MAX_TIMESTEP, MAX_PHASE_PER_TIMESTEP / servo_frequencies.max())
    timestep = control_period / math.ceil(round(control_period / max_timestep, 9))
    if timestep > options.timestep:
        options.timestep = timestep
        options.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    options.tolerance = max(options.tolerance, SOLVER_TOLERANCE)
    options.disableflags |= mujoco.mjtDisableBit.mjDSBL_SENSOR.value
    if anatomy.profile.trains_with_self_collisions:
        return cheaper

    # Only the floor's bits remain: the robot has a contype that the floor's conaffinity accepts.
    is_robot = model.body_rootid[model.geom_bodyid] == anatomy.base_body
    floor_contype = np.bitwise_or.reduce(model.geom_contype[anatomy.floor_geoms])
    floor_conaffinity = np.bitwise_or.reduce(model.geom_conaffinity[anatomy.floor_geoms])
    touches_floor = ((model.geom_contype & floor_conaffinity) | (model.geom_conaffinity & floor_contype)) != 0
    cheaper.geom_contype[:] = is_robot & touches_floor
    cheaper.geom_conaffinity[:] = np.isin(np.arange(model.ngeom), anatomy.floor_geoms)
    for body_masks, geom_masks in (
        (cheaper.body_contype, cheaper.geom_contype),
        (cheaper.body_conaffinity, cheaper.geom_conaffinity),
    ):
        body_masks[:] = 0
        np.bitwise_or.at(body_masks, model.geom_bodyid, geom_masks)
    return cheaper
