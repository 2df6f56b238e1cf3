"""The condition that no trajectory leaves the domain through a face."""

from typing import override

import numpy as np

from ctrl_rl.verification.conditions.base import Condition
from ctrl_rl.verification.frame import Frame
from ctrl_rl.verification.loop import TracedLoop
from ctrl_rl.verification.neighborhood import Neighborhood

FACE_ENLARGEMENT = 1 + 1e-9
"""Factor on a face's half-widths, so that rounding cannot leave its edges uncovered."""


class InwardFlow(Condition):
    """n·f < 0 on one face of the domain, where n is the outward normal.

    Args:
        axis: Index of the state coordinate that is constant on the face.
        is_upper: Whether the face is at that coordinate's upper bound.
    """

    failure_message = "a trajectory leaves state_bounds"
    requires_continuous_value = False

    def __init__(self, axis: int, is_upper: bool) -> None:
        self.axis = axis
        self.is_upper = is_upper

    @override
    def make_frame(self, loop: TracedLoop, neighborhood: Neighborhood) -> Frame:
        origin = (loop.high + loop.low) / 2
        origin[self.axis] = loop.high[self.axis] if self.is_upper else loop.low[self.axis]
        half_widths = (loop.high - loop.low) / 2 * FACE_ENLARGEMENT
        half_widths[self.axis] = 0
        corner = np.sign(half_widths)[None]
        return Frame(origin, np.diag(half_widths), (-corner, corner))

    @override
    def build_residual(self, loop: TracedLoop) -> int:
        return loop.tape.scale(1 if self.is_upper else -1, loop.drift[self.axis])

    @override
    def prove_locally(self, loop: TracedLoop, neighborhood: Neighborhood) -> None:
        return None
