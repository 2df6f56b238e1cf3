"""Linearization by central differences, for functions that autograd cannot differentiate."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from ctrl_rl.dynamics.arguments import Array

DEFAULT_STEP = 1e-6
"""The finite-difference step for float64 functions whose arguments are of order 1."""


def compute_jacobian(function: Callable[[Array], Array], size: int, step: ArrayLike = DEFAULT_STEP) -> Array:
    """Return the Jacobian of `function` at zero, by central differences.

    Args:
        function: Maps offsets from the operating point, shape (2 * size, size), to one row of outputs each.
            It is called once. The positive offsets come first, in the order of the coordinates.
        size: The number of coordinates.
        step: The finite-difference step, as one number or one for each coordinate.

    Returns:
        The derivative of output i by coordinate j at [i, j], shape (output_size, size).
    """
    steps = np.broadcast_to(np.asarray(step, np.float64), size)
    offsets = np.diag(steps)
    upper_outputs, lower_outputs = np.split(function(np.concatenate([offsets, -offsets])), 2)
    return np.asarray((upper_outputs - lower_outputs).T / (2 * steps))
