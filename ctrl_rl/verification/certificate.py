"""The result of a proof."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.errors import InputError
from ctrl_rl.verification.angles import TURN
from ctrl_rl.verification.bounds.enclosure import Enclosure, compute_upper_bound
from ctrl_rl.verification.grid import ConnectivityGrid
from ctrl_rl.verification.loop import TracedLoop

Status = Literal["proven", "refuted", "unknown"]

SCOPE = (
    "This holds for this model, in continuous time and real arithmetic. It says nothing of the real plant, "
    "of holding the input for a control period, or of a controller's rounding."
)
RAY_SEARCH_SPANS = (1, 1e-2, 1e-4)
"""Fractions of a ray that the successive passes of the search for the region's boundary cover."""
RAY_SEARCH_POINT_COUNT = 101


@dataclass(frozen=True)
class Certificate:
    """Trajectories from the equilibrium's component of {V ≤ level} stay in it, and converge.

    Attributes:
        status: "proven", "refuted" or "unknown", for the requested level, or else for the largest.
        reason: What prevents a higher level.
        level: Always proven, whatever the status. 0 if nothing is.
        volume: A lower bound on the region's volume, in the product of the state's units.
        counterexample: The lowest state found above the level at which a condition fails, or None.
        counterexample_level: V at `counterexample`.
        equilibrium: The closed loop's equilibrium, which a learned policy may hold slightly off the goal.
        equilibrium_error: A proven bound on the error of each coordinate of `equilibrium`.
        boxes: The number of boxes that branch and bound checked.
        seconds: The duration of the proof.
        scope: What the proof does and does not cover.
        loop: The traced V and closed loop, or None if the proof ended before they were traced.
    """

    status: Status
    reason: str
    level: float = 0.0
    volume: float = 0.0
    counterexample: list[float] | None = None
    counterexample_level: float | None = None
    equilibrium: list[float] | None = None
    equilibrium_error: float | None = None
    boxes: int = 0
    seconds: float = 0.0
    scope: str = SCOPE
    loop: TracedLoop | None = field(default=None, repr=False, compare=False)

    @property
    def proven(self) -> bool:
        """Whether `status` is "proven"."""
        return self.status == "proven"

    def lyapunov(self, x: ArrayLike) -> Array:
        """Evaluate V.

        Args:
            x: States, shape (..., state_dim).

        Returns:
            V at each state, shape (...).

        Raises:
            InputError: `x` has another shape, or V was not traced.
        """
        states, batch_shape = self._flatten_states(x)
        return self._value_enclosure.evaluate_points(states).reshape(batch_shape)

    def contains(self, x: ArrayLike) -> Any:
        """Test whether states are in the proven region.

        Args:
            x: States, shape (..., state_dim).

        Returns:
            A boolean array, shape (...).

        Raises:
            InputError: `x` has another shape, or V was not traced.
        """
        states, batch_shape = self._flatten_states(x)
        value_bounds = compute_upper_bound(self._value_enclosure(states, states))[:, 0]
        connection_levels = self._grid.connection_levels[self._grid.find_cells(states)]
        is_below_level = np.maximum(value_bounds, connection_levels) <= self.level
        return (self.get_loop().is_in_domain(states) & is_below_level & (self.level > 0)).reshape(batch_shape)

    def edge(self, count: int = 100, seed: int = 0) -> Array:
        """Sample the region's boundary: the last state inside it on random rays from the equilibrium.

        Args:
            count: The number of rays.
            seed: Seeds their directions.

        Returns:
            States, shape (count, state_dim).

        Raises:
            InputError: No region is proven.
        """
        loop = self.loop
        if loop is None or not self.level:
            raise InputError(f"No region is proven: {self.reason}.")
        rays = np.random.default_rng(seed).normal(size=(count, loop.state_size))
        rays *= loop.high - loop.low
        # Each ray ends on the domain's boundary. Beyond it, an angle would wrap back into the region.
        face_offsets = np.where(rays > 0, loop.high - loop.center, loop.low - loop.center)
        rays *= (face_offsets / rays).min(1)[:, None]
        last_inside = np.zeros(count)
        for span in RAY_SEARCH_SPANS:
            fractions = np.minimum(last_inside + np.linspace(0, span, RAY_SEARCH_POINT_COUNT)[:, None], 1)
            is_inside = self.contains(loop.center + fractions[..., None] * rays)
            last_inside = np.where(is_inside, fractions, 0).max(0)
        return np.asarray(loop.center + last_inside[:, None] * rays)

    def to_dict(self) -> dict[str, Any]:
        """Return every attribute except `loop`, by name."""
        return {each.name: getattr(self, each.name) for each in fields(self) if each.name != "loop"}

    def get_loop(self) -> TracedLoop:
        """Return `loop`.

        Raises:
            InputError: The proof ended before V and the closed loop were traced.
        """
        if self.loop is None:
            raise InputError(f"This certificate has no V: {self.reason}.")
        return self.loop

    @cached_property
    def _value_enclosure(self) -> Enclosure:
        loop = self.get_loop()
        return Enclosure(loop.tape, [loop.value])

    @cached_property
    def _grid(self) -> ConnectivityGrid:
        return ConnectivityGrid(self.get_loop(), self._value_enclosure)

    def _flatten_states(self, x: ArrayLike) -> tuple[Array, tuple[int, ...]]:
        """Return `x` as rows with their angles within half a turn of the equilibrium, and its batch shape."""
        loop = self.get_loop()
        states = np.asarray(x, np.float64)
        if states.shape[-1:] != (loop.state_size,):
            raise InputError(
                f"The state has shape {states.shape}, but must have or end in ({loop.state_size},)."
            )
        turns = np.round((states - loop.center) / TURN) * loop.is_angle
        return (states - TURN * turns).reshape(-1, loop.state_size), states.shape[:-1]
