"""The protocol of a condition that branch and bound checks."""

from typing import Protocol

from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.verification.frame import Frame
from ctrl_rl.verification.loop import TracedLoop
from ctrl_rl.verification.neighborhood import Neighborhood


class Condition(Protocol):
    """The inequality g(x) < 0, required at each state of a search set that is in the proven region.

    The proven level is the largest at which all conditions hold. Where g jumps, it must be negative in every
    case of its switches. Where it may be undefined, the condition does not hold.
    """

    @property
    def failure_message(self) -> str:
        """What g(x) ≥ 0 means. A certificate's `reason` continues it with "at x = …"."""

    @property
    def requires_continuous_value(self) -> bool:
        """Whether the condition also fails where V jumps, as one on V's derivative does."""

    def make_frame(self, loop: TracedLoop, neighborhood: Neighborhood) -> Frame:
        """Return the coordinates to bisect in, with a root box that covers the search set.

        Args:
            loop: The closed loop and V. States outside its domain are not checked.
            neighborhood: The result of the local proof, whose `whitening` gives V's principal axes.
        """

    def build_residual(self, loop: TracedLoop) -> int:
        """Add g to `loop.tape`, and return its node."""

    def prove_locally(self, loop: TracedLoop, neighborhood: Neighborhood) -> tuple[Array, Array] | None:
        """Return the corners of a box of states that needs no search, or None.

        If g vanishes at the equilibrium, its bounds have no sign there, and another argument must cover it.

        Args:
            loop: The closed loop and V.
            neighborhood: The result of the local proof of stability in continuous time.

        Raises:
            NeighborhoodError: The local argument fails, so no level can be proven.
        """
