"""Bounds on some of a tape's nodes over a batch of boxes."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ctrl_rl.compilation.tracing.tape import Tape
from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.verification.bounds import taylor

MIN_BOXES_PER_THREAD = 256
MAX_CONTINUOUS_RADIUS = 0.25
"""Where the node from `Tape.switches` has a smaller radius, nothing jumps. Each undecided switch adds ½."""


class Enclosure:
    """Computes Taylor models of nodes, which the functions of this module read.

    Args:
        tape: Has the coordinates of the boxes as its inputs.
        outputs: The nodes to bound.
        threads: The largest number of threads to use.

    Attributes:
        box_count: The number of boxes that have been bounded.
    """

    def __init__(self, tape: Tape, outputs: Sequence[int], threads: int = 1) -> None:
        self.program = tape.pack(outputs)
        self.threads = threads
        self.box_count = 0

    def __call__(self, low: Array, high: Array, cases: NDArray[np.int64] | None = None) -> Array:
        """Return Taylor models, shape (box_count, output_count, coefficient_count).

        Args:
            low: Lower corners, shape (box_count, input_count).
            high: Upper corners, in the same shape.
            cases: The values of each box's undecided steps, as `taylor.run_program` takes them. With None,
                the models enclose all cases.
        """
        low = np.ascontiguousarray(low, np.float64)
        high = np.ascontiguousarray(high, np.float64)
        box_count, input_count = low.shape
        self.box_count += box_count
        cases = np.ones(box_count, np.int64) if cases is None else cases
        coefficient_count = (input_count + 1) * (input_count + 2) // 2 + 1
        models = np.empty((box_count, len(self.program.outputs), coefficient_count))
        thread_count = max(1, min(self.threads, box_count // MIN_BOXES_PER_THREAD))
        offsets = [box_count * index // thread_count for index in range(thread_count + 1)]
        spans = [slice(start, stop) for start, stop in pairwise(offsets)]

        def bound_span(span: slice) -> None:
            taylor.run_program(tuple(self.program), low[span], high[span], cases[span], models[span])

        if thread_count == 1:
            bound_span(spans[0])
        else:
            with ThreadPoolExecutor(thread_count) as pool:
                list(pool.map(bound_span, spans))
        return models

    def evaluate_points(self, points: Array) -> Array:
        """Return the outputs, shape (point_count, output_count), at each row of `points`."""
        return self(points, points)[..., 0]


@np.errstate(over="ignore")
def compute_radius(models: Array) -> Array:
    """Return half the distance between the bounds of `models`, rounded up. It is infinite where undefined."""
    radius = np.abs(models[..., 1:]).sum(-1)
    radius += taylor.ROUNDING * (radius + np.abs(models[..., 0]))
    return np.where(radius < np.inf, radius, np.inf)


@np.errstate(over="ignore")
def compute_lower_bound(models: Array) -> Array:
    """Return the lower bounds of `models`, whose last axis holds the coefficients."""
    return np.nan_to_num(models[..., 0]) - compute_radius(models)


@np.errstate(over="ignore")
def compute_upper_bound(models: Array) -> Array:
    """Return the upper bounds of `models`, whose last axis holds the coefficients."""
    return np.nan_to_num(models[..., 0]) + compute_radius(models)


def bisect_boxes(low: Array, high: Array, axes: NDArray[np.integer]) -> tuple[Array, Array]:
    """Return the corners of all lower halves, followed by those of all upper halves.

    Args:
        low: Lower corners, shape (box_count, input_count).
        high: Upper corners, in the same shape.
        axes: The axis along which to bisect each box, shape (box_count,).
    """
    is_split = np.arange(low.shape[1]) == axes[:, None]
    midpoint = (low + high) / 2
    halves_low = np.vstack([low, np.where(is_split, midpoint, low)])
    halves_high = np.vstack([np.where(is_split, midpoint, high), high])
    return halves_low, halves_high
