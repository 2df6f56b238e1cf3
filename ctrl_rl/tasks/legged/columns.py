"""The columns of a walking task's observation."""

from dataclasses import dataclass
from itertools import accumulate, pairwise


@dataclass(frozen=True)
class Columns:
    """A slice for each part of the observation. Velocities are in SI units."""

    angular_velocity: slice
    """In the base's frame. The measurement begins here."""
    gravity: slice
    """The direction of gravity in the base's frame."""
    joint_offsets: slice
    """From the stance."""
    joint_velocities: slice
    linear_velocity: slice
    """In the base's frame. For a proprioceptive controller, the privileged entries begin here."""
    heading_velocity: slice
    """Forward, left and yaw rate in the heading frame. Otherwise the privileged entries begin here."""
    vertical_velocity: slice
    height: slice
    """Of the base, relative to the stance."""
    foot_heights: slice
    """Relative to the stance."""
    foot_velocities: slice
    """The forward speed of each foot over the ground, and then the sideways speed of each."""
    forces: slice
    """Of each leg actuator, in units of one leg's fraction of the weight times its length."""
    phase: slice
    """The step within the stride, or 0 at rest. The controller's state begins here."""
    clock: slice
    """The sine and cosine of the phase's angle, or zeros at rest."""
    reference: slice
    """The command after the acceleration limit."""
    integrals: slice
    """Leaky integrals of the reference minus the measured velocity."""
    previous_targets: slice
    """The previous joint targets, as offsets from the stance."""
    command: slice

    @classmethod
    def build(cls, joint_count: int, leg_count: int) -> Columns:
        """Return the columns for a robot with `joint_count` joints in its `leg_count` legs."""
        sensed_sizes = (3, 3, joint_count, joint_count, 3)
        privileged_sizes = (3, 1, 1, leg_count, 2 * leg_count, joint_count)
        state_sizes = (1, 2, 3, 3, joint_count)
        ends = accumulate((*sensed_sizes, *privileged_sizes, *state_sizes, 3), initial=0)
        return cls(*(slice(start, stop) for start, stop in pairwise(ends)))
