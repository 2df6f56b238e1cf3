"""A grid over the domain, which separates the equilibrium's component of {V ≤ c} from the others."""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import minimum_filter

from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.verification.bounds.enclosure import Enclosure, compute_lower_bound, compute_upper_bound
from ctrl_rl.verification.loop import TracedLoop

CELL_COUNT = 2**14
MAX_CELLS_PER_AXIS = 1024
STENCIL_WIDTH = 3
"""In cells: a cell and its neighbors."""
MAX_LOCAL_WIDTH = 1.9
"""In cells. A narrower box touches only the stencil around its center's cell."""


class ConnectivityGrid:
    """Bounds the level at which each cell is connected to the equilibrium.

    Args:
        loop: Gives the domain and the equilibrium.
        value: The enclosure of V alone.

    Attributes:
        connection_levels: On every curve from the equilibrium to a cell, V reaches at least that cell's
            entry. Shape (cell_count,).
        max_value: An upper bound on V over the domain.
    """

    def __init__(self, loop: TracedLoop, value: Enclosure) -> None:
        state_size = loop.state_size
        cells_per_axis = min(MAX_CELLS_PER_AXIS, round(CELL_COUNT ** (1 / state_size)))
        self.shape = (cells_per_axis,) * state_size
        self.edges = np.linspace(loop.low, loop.high, cells_per_axis + 1)
        indices = np.indices(self.shape).reshape(state_size, -1).T
        low = self.edges[indices, range(state_size)]
        high = self.edges[indices + 1, range(state_size)]
        models = value(low, high)[:, 0]
        self.max_value = float(compute_upper_bound(models).max())

        cell_bounds = compute_lower_bound(models).reshape(self.shape)
        levels = np.full(self.shape, np.inf)
        levels.flat[self.find_cells(loop.center[None])] = -np.inf
        while True:
            neighbor_levels = minimum_filter(levels, STENCIL_WIDTH)
            next_levels = np.minimum(levels, np.maximum(cell_bounds, neighbor_levels))
            if not (next_levels < levels).any():
                break
            levels = next_levels
        self.connection_levels: Array = levels.ravel()
        self._neighbor_levels: Array = neighbor_levels.ravel()

    def find_cells(self, states: Array) -> NDArray[np.intp]:
        """Return the flat index of the nearest cell, for states of shape (batch_size, state_dim)."""
        indices = [np.searchsorted(edges[1:-1], x) for edges, x in zip(self.edges.T, states.T, strict=True)]
        return np.asarray(np.ravel_multi_index(indices, self.shape))

    def bound_connection_level(self, low: Array, high: Array) -> Array:
        """Return a lower bound on the connection levels of the cells that each box touches.

        Args:
            low: Lower corners in state coordinates, shape (box_count, state_dim).
            high: Upper corners, in the same shape.
        """
        center_cells = self.find_cells((low + high) / 2)
        return np.where(self._is_local(low, high), self._neighbor_levels[center_cells], -np.inf)

    def is_connected(self, low: Array, high: Array, level: float) -> NDArray[np.bool_]:
        """Return whether all states of each box with V ≤ level are in cells connected at that level.

        Args:
            low: Lower corners in state coordinates, shape (box_count, state_dim).
            high: Upper corners, in the same shape.
            level: The level of the region.
        """
        is_center_connected = self.connection_levels[self.find_cells((low + high) / 2)] <= level
        are_all_connected = (self.connection_levels <= level).all()
        return np.asarray((self._is_local(low, high) & is_center_connected) | are_all_connected)

    def _is_local(self, low: Array, high: Array) -> NDArray[np.bool_]:
        return np.asarray((high - low < MAX_LOCAL_WIDTH * (self.edges[1] - self.edges[0])).all(1))
