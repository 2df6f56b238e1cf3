"""Domain randomization of a MuJoCo model: which fields the `vary` settings scale, and by how much."""

from collections.abc import Sequence

import mujoco
import numpy as np

from ctrl_rl.errors import InputError
from ctrl_rl.tasks.config import VaryConfig
from ctrl_rl.tasks.env_batch import Array
from ctrl_rl.tasks.mujoco_model import find_muscles, get_actuator_name

MAX_DELAY_PERIODS = 50
"""The longest delay of an input, in control periods."""
MASS_FACTOR = slice(0, 1)
FRICTION_FACTOR = slice(1, 2)
GAIN_FACTORS = slice(2, None)
"""The columns of an env's factors. There is one gain factor per actuator."""
MASS_DEPENDENT_FIELDS = (
    "body_subtreemass",
    "body_invweight0",
    "dof_invweight0",
    "tendon_invweight0",
    "actuator_acc0",
)
"""What mj_setConst derives from the masses."""
MUSCLE_FORCE_PARAMETERS = (2, 3)
LINEAR_FORCE_PARAMETERS = (0, 1, 2)
"""The entries of gainprm and biasprm to which an actuator's force is proportional."""


def check_randomization(model: mujoco.MjModel, vary: VaryConfig, control_period: float) -> None:
    """Raise InputError for too long a delay, or a gain variation that an actuator cannot take."""
    if vary.delay > MAX_DELAY_PERIODS * control_period:
        raise InputError(f"vary.delay is in seconds, and may be up to {MAX_DELAY_PERIODS} control periods.")
    if not vary.gain:
        return
    for actuator in range(model.nactuator):
        is_dcmotor = model.actuator_gaintype[actuator] == mujoco.mjtGain.mjGAIN_DCMOTOR
        if is_dcmotor or model.actuator_plugin[actuator] >= 0:
            raise InputError(
                f"vary.gain cannot scale the force of {get_actuator_name(model, actuator)}, which is a "
                f"{'<dcmotor>' if is_dcmotor else '<plugin>'}."
            )


def get_factor_ranges(model: mujoco.MjModel, vary: VaryConfig) -> Array:
    """Return the largest deviation of each factor from 1, shape (2 + nactuator,)."""
    return np.array([vary.mass, vary.friction, *[vary.gain] * model.nactuator])


def scale_model_fields(
    model: mujoco.MjModel, vary: VaryConfig, dofs: Sequence[int], factors: Array
) -> dict[str, Array]:
    """Return per-env values of the model fields that `vary` randomizes.

    Args:
        model: The nominal model.
        vary: Only the fields of its nonzero settings are returned.
        dofs: Masses are scaled in the body trees that contain these.
        factors: Shape (env_count, 2 + nactuator).

    Returns:
        By field name, arrays of shape (env_count, *the field's shape).
    """
    fields = {}

    def scale_field(name: str, columns: slice, is_scaled: Array | bool = True) -> None:
        nominal = getattr(model, name)
        factor = factors[:, columns]
        factor = factor.reshape(*factor.shape, *[1] * (nominal.ndim - 1))
        fields[name] = np.where(is_scaled, nominal * factor, nominal)

    if vary.friction:
        for name in ("geom_friction", "dof_frictionloss", "dof_damping"):
            scale_field(name, FRICTION_FACTOR)
    if vary.gain:
        parameters = np.arange(model.actuator_gainprm.shape[1])
        is_force_parameter = np.where(
            find_muscles(model)[:, None],
            np.isin(parameters, MUSCLE_FORCE_PARAMETERS),
            np.isin(parameters, LINEAR_FORCE_PARAMETERS),
        )
        for name in ("actuator_gainprm", "actuator_biasprm"):
            scale_field(name, GAIN_FACTORS, is_force_parameter)
    if vary.mass:
        is_controlled = np.isin(model.body_treeid, model.dof_treeid[list(dofs)])
        scale_field("body_mass", MASS_FACTOR, is_controlled)
        scale_field("body_inertia", MASS_FACTOR, is_controlled[:, None])
    return fields
