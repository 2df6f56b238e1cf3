"""The settings that turn a task's source into the task of a run."""

from typing import Annotated

from pydantic import Field

from ctrl_rl.config.fields import Positive, Section, UnitInterval, Weight
from ctrl_rl.tasks.legged.config import CommandConfig, GaitConfig, ObservationConfig
from ctrl_rl.tasks.robot.config import RobotConfig

RelativeRange = Annotated[Weight, Field(lt=1)]


class VaryConfig(Section):
    """The group `vary`: domain randomization of a MuJoCo task, sampled for each episode."""

    mass: RelativeRange = 0.0
    """The masses and inertias of the actuated kinematic trees are scaled by a random factor between
    1 − mass and 1 + mass."""
    friction: UnitInterval = 0.0
    """Contact friction, dry friction and damping are scaled by a random factor between 1 − friction and
    1 + friction."""
    gain: RelativeRange = 0.0
    """The force of each actuator is scaled by an independent random factor between 1 − gain and 1 + gain."""
    push: Weight = 0.0
    """Maximum random jump of each velocity, in m/s or rad/s. Pushes occur about once per second in the first
    half of an episode."""
    noise: Weight = 0.0
    """Standard deviation of the Gaussian noise on each observation entry, in that entry's units."""
    delay: Weight = 0.0
    """Maximum random delay between computing an action and applying it, in seconds."""


class TimingConfig(Section):
    """The control period and episode duration of a task."""

    control_period: Positive | None = None
    """Time between actions, in seconds, with a zero-order hold in between. If unset, the task's default."""
    episode_seconds: Positive | None = None
    """Duration of a System's episodes, in seconds. If unset, the System's default, which follows its time
    scale."""


class TaskConfig(TimingConfig):
    """The timing of a task, and the settings that only MuJoCo tasks read."""

    robot: RobotConfig = RobotConfig()
    vary: VaryConfig = VaryConfig()
    command: CommandConfig = CommandConfig()
    observation: ObservationConfig = ObservationConfig()
    gait: GaitConfig = GaitConfig()
