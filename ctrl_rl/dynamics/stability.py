"""The local stability of a feedback loop that is sampled at the control period."""

import numpy as np

from ctrl_rl.dynamics.arguments import Array


def compute_spectral_radius(
    A: Array, B: Array, K: Array, *, relative_tolerance: float = 0.0, absolute_tolerance: float = 0.0
) -> float:
    """Return the spectral radius of the sampled loop e[t + 1] = (A − B K) e[t]. Below 1, it is stable.

    A radius that exceeds 1 by no more than either tolerance is a neutral mode's, and is returned as 1.

    Args:
        A: The state matrix of one control period, shape (state_size, state_size).
        B: The input matrix under zero-order hold, shape (state_size, input_size).
        K: The gain of the feedback v = −K e, shape (input_size, state_size).
        relative_tolerance: The error of the poles, as a fraction of their largest distance from 1. At a short
            control period, every pole is close to 1.
        absolute_tolerance: The error of the poles.
    """
    poles = np.linalg.eigvals(A - B @ K)
    radius = float(np.abs(poles).max())
    tolerance = max(relative_tolerance * np.abs(poles - 1).max(), absolute_tolerance)
    if 1 < radius <= 1 + tolerance:
        return 1.0
    return radius
