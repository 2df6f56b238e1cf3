"""The settings of a robot that is loaded from an MJCF file."""

from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field

from ctrl_rl.config.fields import Many, Number, Numbers, Positive, Section, Weight, convert_to_list_or_dict


class RobotConfig(Section):
    """The group `robot`: the goal, cost, initial states and success criterion of a robot."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    keyframe: str | None = None
    """Name of the MJCF keyframe that is the goal. If unset, the first keyframe, or else the default pose."""
    pose: Annotated[tuple[Number, ...] | dict[str, Numbers], BeforeValidator(convert_to_list_or_dict)] = ()
    """Goal positions that override the keyframe's, in m and rad: a complete qpos, or values by joint name."""
    joints: Annotated[tuple[str, ...], Many] = ()
    """Names of the joints to observe and control. If unset, all joints of each actuated kinematic tree."""
    position_weight: Positive = 10.0
    """Cost per squared position error, in 1/m² or 1/rad². An input at the limit of its range costs 1."""
    velocity_weight: Weight = 0.3
    """Cost per squared velocity, in s²/m² or s²/rad²."""
    weights: dict[str, Annotated[tuple[Positive, ...], Many]] = {}
    """Multipliers of the position and velocity weights, by joint name: one for the joint, or one for each of
    its degrees of freedom."""
    integral_rate: Weight = 2.0
    """Approximate rate at which integral action removes a steady-state error, in 1/s. 0 disables it."""
    integral_clip: Positive = 0.3
    """Limit to which each position error is clipped before it is integrated, in m or rad."""
    delay_compensation: bool = True
    """Include in the feedback the inputs that an actuator's delay has not yet applied. If false, the delay
    is handled only by reducing the gain."""
    start_distance: Weight = 0.2
    """Maximum initial displacement from the goal along each axis, in m."""
    start_angle: Annotated[Weight, Field(le=3.15)] = 0.2
    """Maximum initial rotation from the goal, in rad."""
    start_speed: Weight = 0.2
    """Maximum initial linear velocity along each axis, in m/s."""
    start_spin: Weight = 0.2
    """Maximum initial angular velocity about each axis, in rad/s."""
    tolerance: Positive = 0.05
    """Position tolerance, in m. An episode succeeds if every joint is within tolerance of its goal throughout
    the episode's last second."""
    angle_tolerance: Positive | None = None
    """Angular tolerance of the success criterion, in rad. If unset, the value of `robot.tolerance`."""
    episode_seconds: Annotated[Positive, Field(ge=1, le=3600)] = 5.0
    """Duration of an episode, from 1 to 3600 s."""
    escape: Positive = 10.0
    """Position error at which an episode terminates as a failure, in m. A fall also terminates it."""
