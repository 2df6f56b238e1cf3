"""A free-flying quadrotor that is thrown, tumbling, a few meters above a floor."""

import math
from pathlib import Path

from ctrl_rl.tasks.robot.robot import Robot


def quadrotor() -> Robot:
    """Return the Robot of the task `quadrotor-mujoco`."""
    return Robot(
        Path(__file__).with_name("quadrotor.xml"),
        start_distance=1,
        start_angle=math.pi,
        start_speed=1,
        start_spin=5,
        angle_tolerance=math.pi,
        vary={"mass": 0.3},
    )
