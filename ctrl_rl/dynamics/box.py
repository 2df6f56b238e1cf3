"""Axis-aligned boxes of states or inputs."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


class Box(NamedTuple):
    """The points with low <= x <= high in every coordinate.

    Attributes:
        low: The lower bounds, shape (size,).
        high: The upper bounds, shape (size,).
    """

    low: NDArray[np.float64]
    high: NDArray[np.float64]

    @property
    def center(self) -> NDArray[np.float64]:
        """The midpoint, shape (size,)."""
        return (self.low + self.high) / 2

    @property
    def half_widths(self) -> NDArray[np.float64]:
        """The distances from the center to the bounds, shape (size,)."""
        return (self.high - self.low) / 2

    def enlarge(self, factor: float) -> Box:
        """Return the box with the same center and `factor` times the half-widths."""
        margins = (factor - 1) * self.half_widths
        return Box(self.low - margins, self.high + margins)

    def contains(self, x: Tensor) -> Tensor:
        """Return whether each point of shape (..., size) is in the box. A point with a NaN is not."""
        return ((x >= x.new_tensor(self.low)) & (x <= x.new_tensor(self.high))).all(-1)

    def clip(self, x: Tensor) -> Tensor:
        """Return the nearest point in the box to each point of shape (..., size)."""
        if np.isinf(self).all():
            return x
        return x.maximum(x.new_tensor(self.low)).minimum(x.new_tensor(self.high))

    def sample_uniform(self, count: int, random: np.random.Generator) -> NDArray[np.float64]:
        """Return `count` points drawn uniformly with `random`, shape (count, size)."""
        return self.low + (self.high - self.low) * random.random((count, len(self.low)))
