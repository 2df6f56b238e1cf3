"""Checking one condition on batches of boxes: the bounding step of branch and bound."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.verification.bounds.enclosure import (
    MAX_CONTINUOUS_RADIUS,
    compute_lower_bound,
    compute_radius,
    compute_upper_bound,
)
from ctrl_rl.verification.conditions.base import Condition
from ctrl_rl.verification.grid import ConnectivityGrid
from ctrl_rl.verification.loop import TracedLoop
from ctrl_rl.verification.neighborhood import Neighborhood

TOLERANCE_AT_JUMPS = 1e-3
"""Bounds across a jump never tighten, so such a box is undecidable once V varies by this fraction in it."""
MAX_VARIATION_FOR_CASES = 0.1
"""Once V varies by less than this fraction in a box, the cases of its switches are enumerated."""
MAX_SWITCHES = 8
"""The largest number of undecided switches in a box whose cases are enumerated."""
MIN_BOX_WIDTH = 2.0**-38
WIDTH_WEIGHT = 0.15
"""The least weight of an axis's width, against the residual's curvature, in choosing where to bisect."""
MAX_ASPECT_RATIO = 256

# Indices of the enclosure's outputs.
RESIDUAL = 0
VALUE = 1
VALUE_SWITCHES = 2
RESIDUAL_SWITCHES = 3
STATE = slice(4, None)
RESIDUAL_AND_VALUE = slice(RESIDUAL, VALUE + 1)


class BoxResults(NamedTuple):
    """What the bounds show for a batch of boxes. Each field has shape (box_count,).

    Attributes:
        is_open: Whether the box may hold a violation, and bisecting it can help.
        lower_bound: The condition holds in the box's part of the region at every level below this.
        split_axis: The axis along which to bisect the box.
        is_undecidable: Whether the box may hold a violation, and bisecting it cannot help.
        candidate_level: The level at which the box's center seems to violate the condition, or infinity.
    """

    is_open: NDArray[np.bool_]
    lower_bound: Array
    split_axis: NDArray[np.int8]
    is_undecidable: NDArray[np.bool_]
    candidate_level: Array


class Violation(NamedTuple):
    """A state at which a condition certainly fails.

    Attributes:
        state: Shape (state_dim,).
        value: An upper bound on V there, or a large negative number if V is undefined.
        failure_message: That of the condition, or None where V or the residual is undefined.
    """

    state: Array
    value: float
    failure_message: str | None


class BoxChecker:
    """Bounds one condition's residual together with V, over boxes in that condition's frame.

    Args:
        condition: What to check.
        loop: The closed loop and V.
        grid: Excludes the other components of V's sublevel sets.
        neighborhood: The result of the local proof.
        threads: Number of threads that compute bounds.

    Raises:
        NeighborhoodError: The condition's own local proof fails.
    """

    def __init__(
        self,
        condition: Condition,
        loop: TracedLoop,
        grid: ConnectivityGrid,
        neighborhood: Neighborhood,
        threads: int,
    ) -> None:
        self.condition = condition
        self.loop = loop
        self.grid = grid
        self.core_level = neighborhood.core_level
        self.proven_box = condition.prove_locally(loop, neighborhood)
        self.frame = condition.make_frame(loop, neighborhood)
        tape = loop.tape
        residual = condition.build_residual(loop)
        outputs = [residual, loop.value, tape.switches([loop.value]), tape.switches([residual])]
        self.enclosure = self.frame.make_enclosure(tape, outputs, threads)

    @np.errstate(all="ignore")
    def check_boxes(self, low: Array, high: Array, parent_bound: Array) -> BoxResults:
        """Bound the level at which the condition may fail in each box.

        Args:
            low: Lower corners in the frame's coordinates, shape (box_count, state_dim).
            high: Upper corners, in the same shape.
            parent_bound: `lower_bound` of the boxes that these were split from, shape (box_count,).
        """
        state_size = low.shape[1]
        models = self.enclosure(low, high)
        radii = compute_radius(models)
        lower_bound, is_undecidable = self._bound_failure_level(low, high, models, radii)

        state_center = models[:, STATE, 0]
        state_low = state_center - radii[:, STATE]
        state_high = state_center + radii[:, STATE]
        is_exempt = ((state_high < self.loop.low) | (state_low > self.loop.high)).any(1)
        if self.proven_box is not None:
            proven_low, proven_high = self.proven_box
            is_exempt |= ((proven_low <= state_low) & (state_high <= proven_high)).all(1)
        is_open = ~is_exempt & (lower_bound < np.inf)
        connection_level = self.grid.bound_connection_level(state_low, state_high)
        lower_bound = np.maximum.reduce([parent_bound, lower_bound, connection_level])
        widths = high - low
        is_undecidable = is_open & (is_undecidable | (widths.max(1) < MIN_BOX_WIDTH))

        # At the center, each monomial 2εᵢ² − 1 is −1, and the others but the constant are 0.
        square_terms = models[:, RESIDUAL_AND_VALUE, state_size + 1 : 2 * state_size + 1]
        center_residual, center_value = (models[:, RESIDUAL_AND_VALUE, 0] - square_terms.sum(-1)).T
        is_candidate = is_open & ~(center_residual <= 0) & self.loop.is_in_domain(state_center)
        return BoxResults(
            is_open=is_open & ~is_undecidable,
            lower_bound=lower_bound,
            split_axis=_choose_split_axes(widths, models[:, RESIDUAL]),
            is_undecidable=is_undecidable,
            candidate_level=np.where(is_candidate, np.fmax(center_value, lower_bound), np.inf),
        )

    def find_violations(self, points: Array) -> list[Violation]:
        """Return those of the points at which the condition certainly fails, or is undefined.

        Args:
            points: In the frame's coordinates, shape (point_count, state_dim).
        """
        models = self.enclosure(points, points)
        states = models[:, STATE, 0]
        values = np.nan_to_num(compute_upper_bound(models[:, VALUE]), posinf=-np.inf)
        is_defined = np.asarray(np.isfinite(compute_radius(models[:, RESIDUAL_AND_VALUE])).all(1))
        is_violated = (compute_lower_bound(models[:, RESIDUAL]) >= 0) | ~is_defined
        message = self.condition.failure_message
        return [
            Violation(states[row], float(values[row]), message if is_defined[row] else None)
            for row in np.flatnonzero(is_violated & self.loop.is_in_domain(states))
        ]

    def _bound_failure_level(
        self, low: Array, high: Array, models: Array, radii: Array
    ) -> tuple[Array, NDArray[np.bool_]]:
        """Return a lower bound on V where the condition fails, and whether a jump stops it improving."""
        value = models[:, VALUE]
        is_continuous = radii[:, VALUE_SWITCHES] < MAX_CONTINUOUS_RADIUS
        lower_bound = _bound_value_at_failure(models[:, RESIDUAL], value, low.shape[1])
        if self.condition.requires_continuous_value:
            lower_bound = np.where(is_continuous, lower_bound, compute_lower_bound(value))

        variation = np.where(is_continuous, radii[:, VALUE], np.abs(value[:, 1:-1]).sum(1))
        relative_variation = variation / (value[:, 0] - self.core_level)
        switch_count = np.round(2 * radii[:, RESIDUAL_SWITCHES])
        is_narrow = (relative_variation > 0) & (relative_variation < MAX_VARIATION_FOR_CASES)
        is_flat = (relative_variation > 0) & (relative_variation < TOLERANCE_AT_JUMPS)
        is_undecidable = is_flat & (~is_continuous | (switch_count > MAX_SWITCHES))
        has_few_switches = (switch_count > 0) & (switch_count <= MAX_SWITCHES)
        rows = np.flatnonzero(is_narrow & has_few_switches & is_continuous & (lower_bound < np.inf))
        if len(rows):
            case_counts = 2 ** switch_count[rows].astype(np.int64)
            case_bound, fails_at_center = self._bound_by_cases(low[rows], high[rows], case_counts)
            lower_bound[rows] = np.maximum(lower_bound[rows], case_bound)
            is_undecidable[rows] = is_flat[rows] & fails_at_center
        return lower_bound, is_undecidable

    def _bound_by_cases(
        self, low: Array, high: Array, case_counts: NDArray[np.int64]
    ) -> tuple[Array, NDArray[np.bool_]]:
        """Return the least bound over the cases of each box, and whether a case seems to fail at its center.

        A trajectory that slides along a switch follows a convex combination of the cases, so V decreases
        along it if it does in each case.
        """
        offsets = case_counts.cumsum() - case_counts
        box_indices = np.arange(len(low)).repeat(case_counts)
        cases = case_counts[box_indices] + np.arange(len(box_indices)) - offsets[box_indices]
        models = self.enclosure(low[box_indices], high[box_indices], cases)
        residual = models[:, RESIDUAL]
        fails_at_center = ~(residual[:, 0] + residual[:, -1] < 0)
        bounds = _bound_value_at_failure(residual, models[:, VALUE], low.shape[1])
        return np.minimum.reduceat(bounds, offsets), np.logical_or.reduceat(fails_at_center, offsets)


def _bound_value_at_failure(residual: Array, value: Array, state_size: int) -> Array:
    """Return a lower bound on V where the residual g is not negative, or infinity if there is no such state.

    There, V ≥ V − λg for any λ ≥ 0. The λ used is the one that cancels most of V's gradient.
    """
    value_gradient = value[:, 1 : state_size + 1]
    residual_gradient = residual[:, 1 : state_size + 1]
    multiplier = np.fmax(0, (value_gradient * residual_gradient).sum(1) / np.square(residual_gradient).sum(1))
    lagrangian = value - multiplier[:, None] * residual
    lagrangian[:, -1] = value[:, -1] + multiplier * residual[:, -1]
    is_satisfied = (compute_upper_bound(residual) < 0) & np.isfinite(compute_radius(value))
    bound = np.maximum(compute_lower_bound(value), compute_lower_bound(lagrangian))
    return np.where(is_satisfied, np.inf, bound)


def _choose_split_axes(widths: Array, residual: Array) -> NDArray[np.int8]:
    """Return each box's axis of largest curvature. The remainder has no axis, so it counts by width."""
    state_size = widths.shape[1]
    pair_axes = np.eye(state_size)[np.stack(np.triu_indices(state_size, 1))].sum(0)
    curvature = np.abs(residual[:, state_size + 1 : -1]) @ np.vstack([2 * np.eye(state_size), pair_axes])
    remainder = residual[:, -1:]
    total = curvature.sum(1, keepdims=True) + remainder
    width_weight = np.nan_to_num(remainder / total, nan=1) + WIDTH_WEIGHT
    scores = np.nan_to_num(curvature / total) + width_weight * widths / widths.sum(1, keepdims=True)
    # By curvature alone an axis might never be split, and V's own bounds would then never tighten.
    is_wide_enough = widths > widths.max(1, keepdims=True) / MAX_ASPECT_RATIO
    return np.asarray(np.where(is_wide_enough, scores, -1).argmax(1), np.int8)
