"""The settings of fitting a Lyapunov function and proving its region of attraction."""

from typing import Annotated

from pydantic import Field

from ctrl_rl.config.fields import Count, Positive, Section


class RegionConfig(Section):
    """The group `region`: read by `certify`, and by `solve` with objective region."""

    effort: Annotated[Positive, Field(le=1000)] = 1.0
    """Multiplier of the number of gradient steps that fit the Lyapunov function V, up to 1000."""
    width: Annotated[Count, Field(le=256)] | None = None
    """Number of units in each of V's two hidden layers. If unset, 32 for up to two states and 24 for more,
    since the proof's cost grows with the width."""
    proof_seconds: Positive = 1200.0
    """Timeout of the proof, in seconds. When it expires, the largest level proven so far is returned."""
