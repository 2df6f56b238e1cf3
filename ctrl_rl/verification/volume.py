"""A lower bound on the volume of the proven region."""

import math
from itertools import product

import numpy as np

from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.verification.bounds.enclosure import (
    bisect_boxes,
    compute_lower_bound,
    compute_radius,
    compute_upper_bound,
)
from ctrl_rl.verification.frame import Frame
from ctrl_rl.verification.grid import ConnectivityGrid
from ctrl_rl.verification.loop import TracedLoop

MIN_TOLERANCE = 1e-4
"""Boxes are bisected until the bound is within this fraction of the true volume."""
TOLERANCE_PER_BOX = 1e-8
"""The tolerance grows with the number of boxes."""
MAX_BOXES = 5_000_000
BATCH_SIZE = 16_384
EXACT_AXIS_COUNT = 4
"""Inclusion and exclusion covers this many axes. The others count at their worst case."""
MIN_RELATIVE_GRADIENT = 0.01
CANCELLATION_ALLOWANCE = 1e-13
SUMMATION_ALLOWANCE = 1e-9


@np.errstate(all="ignore")
def _bound_fraction_below(gradients: Array, margin: Array) -> Array:
    """Return a lower bound on the fraction of the cube |εᵢ| ≤ 1 in which gradients·ε ≤ margin.

    By inclusion and exclusion over the corners. That divides by the gradients, so small ones are enlarged.
    """
    gradients = -np.sort(-np.abs(gradients))
    largest = gradients[:, :EXACT_AXIS_COUNT]
    enlarged = np.maximum(largest, MIN_RELATIVE_GRADIENT * gradients[:, :1])
    axis_count = enlarged.shape[1]
    excess = (enlarged - largest).sum(1) + gradients[:, EXACT_AXIS_COUNT:].sum(1)
    corners = np.array(list(product((-1, 1), repeat=axis_count)))
    depths = ((margin - excess)[:, None] - enlarged @ corners.T).clip(min=0) / (2 * enlarged[:, :1])
    normalization = math.factorial(axis_count) * (enlarged / enlarged[:, :1]).prod(1, keepdims=True)
    terms = depths**axis_count / normalization
    fraction = terms @ (-corners).prod(1) - CANCELLATION_ALLOWANCE * terms.sum(1)
    return np.where(margin >= gradients.sum(1), 1, np.nan_to_num(fraction, posinf=0).clip(0, 1))


def _bound_fractions(models: Array, loop: TracedLoop, grid: ConnectivityGrid, level: float) -> Array:
    """Return lower bounds on each box's fractions inside and outside the region, shape (box_count, 2)."""
    linear_terms = slice(1, loop.state_size + 1)
    value = models[:, 0]
    x = models[:, 1:]
    x_low = compute_lower_bound(x)
    x_high = compute_upper_bound(x)
    gradients = value[:, linear_terms]
    margin = level - value[:, 0]
    nonlinear_radius = compute_radius(value) - np.abs(gradients).sum(1)
    inside = _bound_fraction_below(gradients, margin - nonlinear_radius)
    outside = _bound_fraction_below(gradients, -margin - nonlinear_radius)
    for axis, (sign, face) in product(range(loop.state_size), ((1, loop.high), (-1, loop.low))):
        rows = np.flatnonzero(x_high[:, axis] > face[axis] if sign > 0 else x_low[:, axis] < face[axis])
        gradients = x[rows, axis, linear_terms]
        margin = sign * (face[axis] - x[rows, axis, 0])
        remainder = x[rows, axis, -1]
        inside[rows] = inside[rows] + _bound_fraction_below(gradients, margin - remainder) - 1
        outside[rows] = np.maximum(outside[rows], _bound_fraction_below(gradients, -margin - remainder))
    inside = inside.clip(min=0) * grid.is_connected(x_low, x_high, level)
    outside = np.maximum(outside, grid.bound_connection_level(x_low, x_high) > level)
    return np.stack([inside, outside], 1)


def bound_volume(loop: TracedLoop, frame: Frame, grid: ConnectivityGrid, level: float, threads: int) -> float:
    """Return a lower bound on the volume of the equilibrium's component of {V ≤ level} in the domain.

    Args:
        loop: Gives V and the domain.
        frame: Its root box must cover the domain.
        grid: Excludes the other components.
        level: The proven level.
        threads: Number of threads that compute bounds.
    """
    enclosure = frame.make_enclosure(loop.tape, [loop.value], threads)
    new_low, new_high = frame.root
    low = new_low[:0]
    high = new_high[:0]
    fractions = np.zeros((0, 2))
    closed_volume = 0.0
    while True:
        batches = np.array_split(np.arange(len(new_low)), 1 + len(new_low) // BATCH_SIZE)
        new_fractions = [
            _bound_fractions(enclosure(new_low[rows], new_high[rows]), loop, grid, level) for rows in batches
        ]
        fractions = np.vstack([fractions, *new_fractions])
        low = np.vstack([low, new_low])
        high = np.vstack([high, new_high])
        box_volumes = abs(np.linalg.det(frame.axes)) * (high - low).prod(1)
        inside = box_volumes * fractions[:, 0]
        undecided = box_volumes * (1 - fractions.sum(1))
        total = closed_volume + float(inside.sum())
        tolerance = max(MIN_TOLERANCE, TOLERANCE_PER_BOX * enclosure.box_count)
        if undecided.sum() <= tolerance * total or enclosure.box_count > MAX_BOXES:
            return total * (1 - SUMMATION_ALLOWANCE)
        is_open = undecided > 0
        is_split = is_open & (undecided >= undecided[is_open].mean() / 2)
        closed_volume += float(inside[~is_open].sum())
        new_low, new_high = bisect_boxes(low[is_split], high[is_split], (high - low)[is_split].argmax(1))
        is_deferred = is_open & ~is_split
        low = low[is_deferred]
        high = high[is_deferred]
        fractions = fractions[is_deferred]
