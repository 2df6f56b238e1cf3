"""The settings of the auxiliary losses."""

from typing import Literal

from ctrl_rl.config.fields import Fraction, Section, Weight


class HJBConfig(Section):
    """The group `hjb`: the auxiliary critic loss from the Hamilton-Jacobi-Bellman (HJB) equation."""

    enabled: bool | None = None
    """Add the HJB loss to the critic's loss. If unset, it follows `method`, except on tasks that disable it
    by default, where setting any key of this group enables it."""
    form: Literal["residual", "slope", "td"] = "residual"
    """residual penalizes the squared HJB residual. slope penalizes its gradient with respect to the state,
    and needs smooth dynamics. td penalizes a TD error instead, as an experimental control."""
    weight: Weight = 0.03
    """Coefficient of the HJB loss, relative to the critic's regression loss. 0 disables it."""
    fraction: Fraction = 0.125
    """Fraction of each batch on which the HJB loss is evaluated."""
