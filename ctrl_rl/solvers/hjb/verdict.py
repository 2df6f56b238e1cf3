"""The statistics of a validation, and the limits that decide whether a solution has converged."""

import math
from dataclasses import dataclass

MISPREDICTION_TOLERANCE = 0.5
LQR_TOLERANCE = 0.03

MAX_FAILURE_RATE = 0.01
MAX_PREDICTION_BIAS = 0.1
MAX_PREDICTION_ERROR = 0.15
"""Where J is nonsmooth, as in a swing-up, single initial states are a third off even under a good policy."""
MAX_MISPREDICTED_RATE = 0.05
MAX_WORSE_THAN_LQR_RATE = 0.05


@dataclass(frozen=True)
class Verdict:
    """Statistics of `starts` trajectories from all over state_bounds, with inputs held for `hold` seconds.

    The names of the fields are keys of summary.json. A statistic is None if no trajectory counts toward it,
    or if a stored verdict lacks it.
    """

    hold: float
    """The seconds for which each input is held."""
    starts: int
    """The number of initial states."""
    residual: float
    """The mean absolute HJB residual at the initial states, over the mean cost rate."""
    lost: float
    """The fraction that fail: they escape, stall, or cost far more than J without settling."""
    cost: float | None
    """The mean over the other initial states."""
    prediction_error: float | None
    """The mean over those of |J − realized cost|, each relative to the simulated part of its cost."""
    lqr_lost: float
    """The fraction that fail under LQR."""
    lqr_cost: float | None
    """The mean over the initial states that both policies stabilize."""
    cost_beside_lqr: float | None
    """The solution's, over those same initial states."""
    model_steps: int
    """The steps of the plant that the validation took."""
    prediction_bias: float | None = None
    """The mean of the same errors with their signs. Positive if J is too low."""
    mispredicted_rate: float | None = None
    """The fraction whose realized cost differs from J by more than MISPREDICTION_TOLERANCE."""
    worse_than_lqr_rate: float | None = None
    """The fraction that cost more than under LQR by over LQR_TOLERANCE, or fail only under the solution."""
    bounds_exit_rate: float | None = None
    """The fraction that leave state_bounds at some time. It and the next three omit those that fail."""
    max_excursion: float | None = None
    """The largest distance outside state_bounds, in half-widths of its coordinate."""
    state_min: list[float] | None = None
    """The smallest value of each coordinate, at the control instants."""
    state_max: list[float] | None = None
    """The largest value of each coordinate, at the control instants."""
    boundary_failure_rate: float | None = None
    """The fraction that fail among further initial states on the corners and faces of state_bounds.

    It has no limit, since a corner is often outside the set that bounded inputs can stabilize.
    """
    boundary_worse_than_lqr_rate: float | None = None
    """The same as worse_than_lqr_rate, for those initial states."""

    @property
    def failure_reason(self) -> str | None:
        """Why the solution has not converged, or None if it has."""
        scope = f"of {self.starts} initial states"
        if self.lost > MAX_FAILURE_RATE or self.prediction_error is None:
            return (
                f"its policy fails to reach the goal from {self.lost:.1%} {scope}, where LQR fails from "
                f"{self.lqr_lost:.1%}. Raise solver.effort, or shrink state_bounds if it contains states "
                "that cannot be stabilized within input_bounds"
            )
        hint = f"with inputs held for {self.hold:.2g} s. Raise solver.effort, or shorten control_period"
        if (self.worse_than_lqr_rate or 0) > MAX_WORSE_THAN_LQR_RATE:
            return (
                f"its policy costs over {LQR_TOLERANCE:.0%} more than LQR from "
                f"{self.worse_than_lqr_rate:.1%} {scope}, {hint}"
            )
        if (self.boundary_worse_than_lqr_rate or 0) > MAX_WORSE_THAN_LQR_RATE:
            return (
                f"its policy fails where LQR succeeds, or costs over {LQR_TOLERANCE:.0%} more, from "
                f"{self.boundary_worse_than_lqr_rate:.1%} of the initial states on the boundary of "
                f"state_bounds, {hint}"
            )
        if (self.mispredicted_rate or 0) > MAX_MISPREDICTED_RATE:
            return (
                f"its cost-to-go is over {MISPREDICTION_TOLERANCE:.0%} off the realized cost at "
                f"{self.mispredicted_rate:.1%} {scope}, {hint}"
            )
        if (
            self.prediction_error > MAX_PREDICTION_ERROR
            or abs(self.prediction_bias or 0) > MAX_PREDICTION_BIAS
        ):
            return f"its cost-to-go is {self.prediction_error:.0%} off the realized cost on average, {hint}"
        return None

    @property
    def rank(self) -> tuple[bool, int, float]:
        """A sort key: passing candidates first, then by the failure rate in coarse steps, then by cost."""
        cost = math.inf if self.cost is None else self.cost
        return self.failure_reason is not None, round(self.lost / MAX_FAILURE_RATE), cost
