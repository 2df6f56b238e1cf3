"""How far from its goal a controller's design holds."""

import numpy as np

from ctrl_rl.deploy.joints import Array
from ctrl_rl.tasks.robot.robot import Robot

MAX_ANGLE = 0.4
"""In radians. The linear model is trusted up to this tilt, swing or heading error."""
MAX_INPUT_PEAK = 2.0
"""In multiples of the distance from the trim to a bound. A step's first peak is brief, and may saturate."""
INPUT_FILTER_SECONDS = 0.025
"""The time constant of the average input, which may not saturate."""
MIN_INPUT_MARGIN = 0.02
"""As a fraction of an input's range. A trim that is nearer to a bound rests on it."""
RESPONSE_SECONDS = 5.0
TRAINED_RADIUS = 2.0
"""In multiples of the initial states' range: how far a learned policy has seen enough data."""


def compute_error_limits(robot: Robot, gain: Array | None, is_learned: bool) -> Array:
    """Return the largest position errors that the policy is given, shape (dofs,). inf means no limit.

    Args:
        robot: The task.
        gain: K of the policy's base action, if it has one.
        is_learned: Whether a network is part of the policy.
    """
    options = robot.options
    initial_range = np.where(robot.is_angle, options.start_angle, options.start_distance)
    trained_limits = np.maximum(TRAINED_RADIUS * initial_range, robot.tolerances)
    limits = np.full(len(robot.is_angle), np.inf)
    if robot.is_standing and len(robot.ground_motions):
        base_dofs = [dof for base in robot.bases for dof in base.dofs]
        is_base = np.isin(robot.layout.dofs, base_dofs)
        is_limited = is_base & (~robot.is_angle | (np.abs(robot.ground_motions) > 0.5).any(0))
        return np.where(is_limited, trained_limits, limits)
    if is_learned:
        limits[robot.steady_positions] = trained_limits[robot.steady_positions]
    if gain is not None:
        limits[robot.steady_positions] = np.minimum(
            limits[robot.steady_positions], _compute_step_limits(robot, gain)
        )
    return limits


def _compute_step_limits(robot: Robot, gain: Array) -> Array:
    """Return, for each steady position, the largest step of the goal that keeps the loop linear.

    Its response may saturate the inputs only briefly, and turn no other joint beyond MAX_ANGLE.
    """
    model = robot.equilibrium().model
    layout = robot.layout
    directions = robot.steady_directions
    dof_count = len(layout.dofs)
    errors = np.zeros((len(directions), len(model.A)))
    errors[:, :dof_count] = directions
    errors[:, 2 * dof_count : len(robot.plant.A)] = directions @ layout.act_jacobian.T

    low, high = robot.input_ranges
    margins = np.minimum(robot.trim.ctrl - low, high - robot.trim.ctrl)
    margins = np.where(margins > MIN_INPUT_MARGIN * (high - low), margins, (high - low) / 2)
    input_load = np.zeros(len(directions))
    angle_load = np.zeros(len(directions))
    average_inputs = np.zeros((len(directions), len(margins)))
    smoothing = 1 - np.exp(-robot.dt / INPUT_FILTER_SECONDS)
    for _ in range(round(RESPONSE_SECONDS / robot.dt)):
        inputs = -errors @ gain.T
        transients = errors[:, :dof_count] - errors[:, robot.steady_positions] @ directions
        average_inputs += smoothing * (inputs - average_inputs)
        magnitudes = np.maximum(np.abs(inputs) / MAX_INPUT_PEAK, np.abs(average_inputs))
        input_load = np.maximum(input_load, (magnitudes / margins).max(1))
        angle_load = np.maximum(angle_load, np.abs(transients * robot.is_angle).max(1) / MAX_ANGLE)
        errors = errors @ model.A.T + inputs @ model.B.T

    # A servo that stabilizes the plant by itself reaches its target even while the feedback is saturated.
    if robot.is_stable:
        input_load[(np.abs(directions @ layout.offset_jacobian.T) > 1e-6).any(1)] = 0
    return np.asarray(1 / np.maximum(input_load, angle_load).clip(min=1e-30))
