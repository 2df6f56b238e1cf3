"""The settings of the HJB solver."""

from typing import Annotated, Literal

from pydantic import Field

from ctrl_rl.config.fields import Count, Positive, Section


class SolverConfig(Section):
    """The group `solver`: the solver for the cost-to-go, which objective cost selects."""

    effort: Annotated[Positive, Field(le=1000)] = 1.0
    """Multiplier of the HJB solver's iteration counts, up to 1000."""
    width: Annotated[Count, Field(le=512)] | None = None
    """Number of units in each of the two hidden layers of the cost-to-go network. If unset, 24 to 36 for
    collocation, which allows at most 48, and 64 for rollouts."""
    strategy: Literal["auto", "collocation", "rollouts"] = "auto"
    """collocation minimizes the HJB residual at sampled states, and rollouts fits simulated costs. auto
    tries collocation first, and falls back to rollouts if the cost-to-go is not smooth."""
