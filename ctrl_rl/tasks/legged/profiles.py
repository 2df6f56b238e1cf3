"""The constants that differ between bipeds, which must balance, and robots with more legs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Profile:
    """Defaults for one class of legged robots.

    Attributes:
        max_velocity: The default of `command.max_velocity`.
        push: The default of `vary.push`.
        swing_height: In leg lengths.
        stance_widening: How far each foot moves outward from the stance, in leg lengths.
        trains_with_self_collisions: Whether the training model keeps them, since the feet pass close by.
        max_tilt: Of the base from its stance, in radians. More is a fall.
        discount: Of the Riccati recursion, per step.
        noise_scale: Of the exploration on the joint targets while Φ is fitted, in radians.
        max_feedback: Of the base action on each joint target, in radians.
    """

    max_velocity: tuple[float, float, float]
    push: float
    swing_height: float
    stance_widening: float
    trains_with_self_collisions: bool
    max_tilt: float
    discount: float
    noise_scale: float
    max_feedback: float


BIPED = Profile(
    max_velocity=(0.5, 0.2, 0.5),
    push=0.2,
    swing_height=0.09,
    stance_widening=0.08,
    trains_with_self_collisions=True,
    max_tilt=0.4,
    discount=0.985,
    noise_scale=0.035,
    max_feedback=0.5,
)
MULTIPED = Profile(
    max_velocity=(1.0, 0.5, 1.0),
    push=0.5,
    swing_height=0.22,
    stance_widening=0.12,
    trains_with_self_collisions=False,
    max_tilt=0.8,
    discount=0.97,
    noise_scale=0.07,
    max_feedback=0.2,
)
