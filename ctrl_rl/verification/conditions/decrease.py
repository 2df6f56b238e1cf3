"""The condition that V decreases along the flow."""

from typing import override

from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.verification.conditions.base import Condition
from ctrl_rl.verification.frame import Frame, make_whitened_frame
from ctrl_rl.verification.loop import TracedLoop
from ctrl_rl.verification.neighborhood import Neighborhood


class LyapunovDecrease(Condition):
    """∇V·f < 0 over the domain, outside the neighborhood that the local proof covers."""

    failure_message = "V does not decrease"
    requires_continuous_value = True

    @override
    def make_frame(self, loop: TracedLoop, neighborhood: Neighborhood) -> Frame:
        return make_whitened_frame(loop, neighborhood.whitening)

    @override
    def build_residual(self, loop: TracedLoop) -> int:
        return loop.tape.dot(loop.tape.gradient(loop.value), loop.drift)

    @override
    def prove_locally(self, loop: TracedLoop, neighborhood: Neighborhood) -> tuple[Array, Array]:
        return neighborhood.low, neighborhood.high
