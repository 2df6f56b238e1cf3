"""A linear model of the next state and of the cost's residual for each phase, by ridge regression."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctrl_rl.dynamics.arguments import Array

RIDGE = 1e-4
"""Per unit of sample weight."""
MIN_SAMPLES_PER_REGRESSOR = 2.0
"""A phase with fewer samples than this has no model yet."""


class PeriodicModel(NamedTuple):
    """With z = (x, u): x' = dynamics·z at the cost zᵀ·cost·z. The first axis of each array is the phase.

    Attributes:
        dynamics: Shape (phase_count, state_size, state_size + input_size).
        cost: Shape (phase_count, state_size + input_size, state_size + input_size).
        moments: The mean of z·zᵀ over the samples, with the same shape.
        is_fitted: Whether the phase has had enough samples, shape (phase_count,).
    """

    dynamics: Array
    cost: Array
    moments: Array
    is_fitted: Array

    @property
    def fitted_dynamics(self) -> Array:
        """`dynamics`, with zeros for each phase that is not fitted."""
        return np.asarray(self.dynamics * self.is_fitted[:, None, None])


class Regression:
    """The sufficient statistics of the regressions of all phases.

    Args:
        phase_count: Number of phases.
        state_size: Number of entries of x.
        reference_size: Number of last entries of x that do not change in a step.
    """

    def __init__(self, phase_count: int, state_size: int, reference_size: int) -> None:
        self._phase_count = phase_count
        self._state_size = state_size
        self._reference_size = reference_size
        self._weights = np.zeros(phase_count)
        self._products: Array | float = 0.0

    def discount(self, factor: float) -> None:
        """Multiply the weight of all earlier samples by `factor`."""
        self._weights *= factor
        self._products = factor * self._products

    def add_samples(
        self, phases: NDArray[np.int64], regressors: Array, outputs: Array, weights: Array
    ) -> None:
        """Add transitions.

        Args:
            phases: Shape (count,).
            regressors: x and then u, shape (count, state_size + input_size).
            outputs: x' and then y, shape (count, state_size + residual_size).
            weights: Shape (count,).
        """
        columns = np.hstack([regressors, outputs])
        weighted = weights[:, None] * regressors
        masks = [phases == phase for phase in range(self._phase_count)]
        self._products = self._products + np.stack([weighted[mask].T @ columns[mask] for mask in masks])
        self._weights += np.bincount(phases, weights, self._phase_count)

    def fit(self) -> PeriodicModel:
        """Return the least-squares model of the samples so far."""
        means = self._products / self._weights.clip(min=1)[:, None, None]
        size = means.shape[1]
        moments = means[..., :size]
        coefficients = np.linalg.solve(moments + RIDGE * np.eye(size), means[..., size:]).mT
        dynamics, residuals = np.split(coefficients, [self._state_size], axis=1)
        reference = slice(self._state_size - self._reference_size, self._state_size)
        dynamics[:, reference] = np.eye(size)[reference]
        is_fitted = self._weights >= MIN_SAMPLES_PER_REGRESSOR * size
        return PeriodicModel(dynamics, residuals.mT @ residuals, moments, is_fitted)
