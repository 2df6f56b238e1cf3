"""The settings of a robot that follows commands."""

from typing import Annotated, Literal

from pydantic import Field

from ctrl_rl.config.fields import Count, Many, Positive, Section, Weight


class CommandConfig(Section):
    """The group `command`: what a robot's controller is told to do."""

    type: Literal["pose", "velocity"] = "pose"
    """pose holds a goal pose. velocity makes a legged robot walk at a commanded velocity."""
    max_velocity: Annotated[tuple[Weight, ...], Many, Field(min_length=3, max_length=3)] | None = None
    """Largest forward speed, sideways speed and yaw rate of a command, in m/s, m/s and rad/s. If unset, 1 0.5
    1, or 0.5 0.2 0.5 for a biped, and less for legs shorter than 0.2 m."""
    max_acceleration: Positive = 2.0
    """Rate at which the controller follows a changed command, in multiples of `max_velocity` per second."""


class ObservationConfig(Section):
    """The group `observation`: what a walking robot's controller measures."""

    type: Literal["state", "proprioceptive"] = "state"
    """proprioceptive reads only an IMU and joint encoders. state also reads the base's linear velocity."""


class GaitConfig(Section):
    """The group `gait`: the gait of a robot with `command.type` velocity."""

    period: Positive | None = None
    """Duration of a stride, in seconds. It is rounded to an even number of control periods. If unset, it
    follows the leg length: 0.36 s for 0.29 m."""
    swing_height: Positive | None = None
    """Height to which a foot is lifted, in m. If unset, it follows the leg length."""
    max_action_rate: Positive = 20.0
    """Largest rate of change of a joint target, in rad/s or m/s."""
    iterations: Annotated[Count, Field(le=1000)] = 20
    """Number of rounds of rollouts, model fitting and Riccati recursion that find Φ and the base action."""
