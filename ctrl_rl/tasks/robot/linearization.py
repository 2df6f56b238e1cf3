"""The linear model of one control period at the trim, with the actuators' delays."""

import math
from typing import NamedTuple

import mujoco
import numpy as np

from ctrl_rl.deploy.joints import Array, JointLayout
from ctrl_rl.dynamics.linearization import compute_jacobian
from ctrl_rl.errors import InputError
from ctrl_rl.tasks.mujoco_model import get_actuator_name
from ctrl_rl.tasks.randomization import MAX_DELAY_PERIODS
from ctrl_rl.tasks.robot import actuators
from ctrl_rl.tasks.robot.model import offset_position
from ctrl_rl.tasks.robot.trim import Trim, copy_smooth_model

MAX_DELAYED_INPUTS = 500
NEGLIGIBLE_RESPONSE = 1e-7
"""Relative to an input's largest effect at any age."""


class LinearPlant(NamedTuple):
    """e[t + 1] = A e[t] + Σ_j B_by_age[j] v[t − j], for the error e and the input less its trim v."""

    A: Array
    B_by_age: Array
    """Shape (1 + delay_periods, state_size, nu)."""

    @property
    def delay_periods(self) -> int:
        """The age in control periods of the oldest input that affects a step."""
        return len(self.B_by_age) - 1

    @property
    def steady_B(self) -> Array:
        """The effect of a constant input."""
        return np.asarray(self.B_by_age.sum(0))


def linearize(model: mujoco.MjModel, trim: Trim, layout: JointLayout, substeps: int) -> LinearPlant:
    """Differentiate the real control step, in the coordinates of `layout.compute_error`."""
    model = copy_smooth_model(model)
    model.actuator_ctrllimited = False  # a trim on a bound would halve the derivative
    data = mujoco.MjData(model)
    dofs = layout.dofs
    ages = 1 + _count_delay_periods(model, substeps)
    boundaries = np.cumsum([len(dofs), len(dofs), model.na])
    state_size = boundaries[-1]

    def simulate_period(offset: Array) -> Array:
        position, velocity, act, input_offsets = np.split(offset, boundaries)
        inputs = trim.ctrl + input_offsets.reshape(ages, model.nu)
        mujoco.mj_resetData(model, data)
        data.qpos = offset_position(model, trim.qpos, dofs, position)
        data.qvel[dofs] = velocity
        data.act = trim.act + act
        data.ctrl = inputs[0]
        if ages > 1:
            data.history = actuators.build_ctrl_history(model, inputs[1:], substeps)
        error = layout.compute_error(data.qpos, data.qvel, act=data.act)
        mujoco.mj_step(model, data, substeps)
        return np.concatenate(
            [error, input_offsets, layout.compute_error(data.qpos, data.qvel, act=data.act)]
        )

    size = state_size + ages * model.nu
    derivatives = compute_jacobian(lambda offsets: np.array([simulate_period(x) for x in offsets]), size)
    arguments, results = np.split(derivatives, [size])
    jacobian = np.linalg.solve(arguments.T, results.T).T
    B_by_age = np.array(np.split(jacobian[:, state_size:], ages, axis=1))
    responses = np.abs(B_by_age).max(1)
    used_ages = np.flatnonzero((responses > NEGLIGIBLE_RESPONSE * responses.max(0)).any(1))
    return LinearPlant(jacobian[:, :state_size], B_by_age[: used_ages.max(initial=0) + 1])


def _count_delay_periods(model: mujoco.MjModel, substeps: int) -> int:
    """Return a bound on how many earlier periods' inputs the actuators read."""
    if not model.actuator_delay.any():
        return 0
    slowest = int(model.actuator_delay.argmax())
    delay = model.actuator_delay[slowest]
    timesteps = delay / model.opt.timestep
    max_periods = min(MAX_DELAY_PERIODS, MAX_DELAYED_INPUTS // model.nu)
    if round(timesteps / substeps, 9) > max_periods:
        raise InputError(
            f"{get_actuator_name(model, slowest)} has delay={delay:g} s, which is over "
            f"{max_periods} control periods. Lengthen control_period."
        )
    return math.ceil(float(timesteps + 2) / substeps)  # cubic interpolation reads two samples further back
