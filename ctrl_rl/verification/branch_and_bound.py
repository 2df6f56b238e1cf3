"""Branch and bound for the least V at which any condition fails."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.verification.bounds.enclosure import bisect_boxes
from ctrl_rl.verification.box_checker import BoxChecker, Violation
from ctrl_rl.verification.conditions.base import Condition
from ctrl_rl.verification.grid import ConnectivityGrid
from ctrl_rl.verification.loop import TracedLoop
from ctrl_rl.verification.neighborhood import Neighborhood

MIN_TOLERANCE = 1e-6
"""The search ends within this fraction of a level that fails."""
TOLERANCE_PER_BOX = 3e-10
"""The last digits are expensive, so the tolerance grows with the number of boxes, up to MAX_TOLERANCE."""
MAX_TOLERANCE = 3e-3
FIRST_STALL_CHECK = 250_000
"""From this many boxes on, the search also ends if doubling their number gains less than the tolerance."""
MIN_BATCH_SIZE = 256
MAX_BATCH_SIZE = 16_384
MAX_OPEN_BOXES = 20_000_000
MAX_CANDIDATES = 32
"""The number of candidate counterexamples that are evaluated for each batch."""


class Boxes(NamedTuple):
    """Open boxes, one a row.

    Attributes:
        low: Lower corners in the frame of each box's condition, shape (box_count, state_dim).
        high: Upper corners, in the same shape.
        lower_bound: The condition holds in the box at every level below this.
        split_axis: The axis along which to bisect the box.
        condition_index: Which condition the box belongs to.
    """

    low: Array
    high: Array
    lower_bound: Array
    split_axis: NDArray[np.int8]
    condition_index: NDArray[np.int16]

    def select_rows(self, rows: NDArray[Any]) -> Boxes:
        """Return the boxes that the indices or the mask `rows` select."""
        return Boxes(*(column[rows] for column in self))


def _concatenate_boxes(parts: Iterable[Boxes]) -> Boxes:
    return Boxes(*map(np.concatenate, zip(*parts, strict=True)))


class LevelSearch:
    """Bisects the boxes with the lowest bounds first, so that `level` is proven whenever it stops.

    Args:
        loop: The closed loop and V.
        conditions: All that must hold in the region.
        grid: Excludes the other components of V's sublevel sets.
        neighborhood: The result of the local proof.
        threads: Number of threads that compute bounds.

    Attributes:
        level_limit: No higher level can be proven, because of a violation or an undecidable box.
        violations: All that were found.

    Raises:
        NeighborhoodError: A condition's own local proof fails.
    """

    def __init__(
        self,
        loop: TracedLoop,
        conditions: Sequence[Condition],
        grid: ConnectivityGrid,
        neighborhood: Neighborhood,
        threads: int,
    ) -> None:
        self.grid = grid
        self.core_level = neighborhood.core_level
        self.checkers = [BoxChecker(condition, loop, grid, neighborhood, threads) for condition in conditions]
        self.level_limit = np.inf
        self.violations: list[Violation] = []
        self.open_boxes = _concatenate_boxes(
            self._check_boxes(index, *checker.frame.root, np.array([-np.inf]))
            for index, checker in enumerate(self.checkers)
        )

    @property
    def level(self) -> float:
        """The level proven so far, which is strictly below every open box's bound."""
        return float(np.nextafter(self.open_boxes.lower_bound.min(initial=self.level_limit), -np.inf))

    @property
    def box_count(self) -> int:
        """The number of boxes that have been bounded."""
        return sum(checker.enclosure.box_count for checker in self.checkers)

    def run(self, requested_level: float | None, deadline: float, report: Callable[[str], None]) -> bool:
        """Search until the requested level, or else the largest, is proven.

        Args:
            requested_level: None asks for the largest.
            deadline: When to stop, as a value of `time.perf_counter`.
            report: Called with a status line after each batch.

        Returns:
            False if the search stopped at the deadline or at MAX_OPEN_BOXES.
        """
        next_stall_check = FIRST_STALL_CHECK
        previous_level = -np.inf
        while self.level_limit > self.core_level:
            tolerance = np.clip(TOLERANCE_PER_BOX * self.box_count, MIN_TOLERANCE, MAX_TOLERANCE)
            if self.box_count > next_stall_check and requested_level is None:
                min_gain = tolerance * (self.level - self.core_level)
                if min_gain > 0 and self.level - previous_level < min_gain:
                    break
                next_stall_check *= 2
                previous_level = self.level
            rows = self._find_blocking_rows(requested_level, tolerance)
            if not len(rows):
                break
            if time.perf_counter() > deadline or len(self.open_boxes.low) > MAX_OPEN_BOXES:
                return False
            self._bisect_rows(self._select_batch(rows))
            report(f"level {max(0, self.level):.6g}, {self.box_count:,} boxes")
        return True

    def _find_blocking_rows(self, requested_level: float | None, tolerance: float) -> NDArray[np.intp]:
        """Return the indices of the open boxes that keep the level below its target."""
        bounds = self.open_boxes.lower_bound
        if requested_level is not None and requested_level < self.level_limit:
            return np.flatnonzero(bounds <= requested_level)
        target = np.inf
        if self.level_limit < np.inf:
            target = self.level_limit - tolerance * (self.level_limit - self.core_level)
        return np.flatnonzero(bounds < target)

    def _select_batch(self, rows: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return the rows with the lowest bounds. This reads all open boxes, so the batch grows with them."""
        bounds = self.open_boxes.lower_bound
        batch_size = int(np.clip(len(rows) // 4, MIN_BATCH_SIZE, max(MAX_BATCH_SIZE, len(bounds) // 32)))
        if len(rows) <= batch_size:
            return rows
        return rows[np.argpartition(bounds[rows], batch_size)[:batch_size]]

    def _bisect_rows(self, rows: NDArray[np.intp]) -> None:
        """Replace the open boxes `rows` by their open halves, and drop those above the level limit."""
        batch = self.open_boxes.select_rows(rows)
        is_kept = self.open_boxes.lower_bound < self.level_limit
        is_kept[rows] = False
        parts = [self.open_boxes.select_rows(is_kept)]
        for index in np.unique(batch.condition_index):
            parents = batch.select_rows(batch.condition_index == index)
            low, high = bisect_boxes(parents.low, parents.high, parents.split_axis)
            parts.append(self._check_boxes(int(index), low, high, np.tile(parents.lower_bound, 2)))
        self.open_boxes = _concatenate_boxes(parts)

    def _check_boxes(self, condition_index: int, low: Array, high: Array, parent_bound: Array) -> Boxes:
        """Lower `level_limit` by what the boxes show, and return those that stay open."""
        checker = self.checkers[condition_index]
        results = checker.check_boxes(low, high, parent_bound)
        self.level_limit = float(results.lower_bound[results.is_undecidable].min(initial=self.level_limit))
        candidates = np.flatnonzero(results.candidate_level < self.level_limit)
        candidates = candidates[np.argsort(results.candidate_level[candidates])[:MAX_CANDIDATES]]
        if len(candidates):
            for violation in checker.find_violations((low[candidates] + high[candidates]) / 2):
                self.violations.append(violation)
                point = violation.state[None]
                connection_level = float(self.grid.bound_connection_level(point, point)[0])
                self.level_limit = min(self.level_limit, max(violation.value, connection_level))
        condition_indices = np.full(len(low), condition_index, np.int16)
        boxes = Boxes(low, high, results.lower_bound, results.split_axis, condition_indices)
        return boxes.select_rows(results.is_open)
