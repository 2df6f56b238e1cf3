"""The conditions that every proof checks."""

from ctrl_rl.verification.conditions.base import Condition
from ctrl_rl.verification.conditions.decrease import LyapunovDecrease
from ctrl_rl.verification.conditions.inward_flow import InwardFlow
from ctrl_rl.verification.loop import TracedLoop


def list_conditions(loop: TracedLoop) -> list[Condition]:
    """Return the conditions under which a sublevel set of V is a region of attraction of `loop`."""
    faces = [InwardFlow(axis, is_upper) for is_upper in (True, False) for axis in range(loop.state_size)]
    return [LyapunovDecrease(), *faces]
