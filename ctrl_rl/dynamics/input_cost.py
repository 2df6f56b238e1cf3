"""Input costs, and the inputs that minimize a cost plus a linear term."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import override

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.autograd.functional import hessian, jacobian

from ctrl_rl.dynamics.arguments import Array, TorchFunction, as_array, wrap_user_function
from ctrl_rl.dynamics.box import Box
from ctrl_rl.errors import InputError

MAX_SWEEPS = 40
SWEEP_TOLERANCE = 1e-7
"""The relative error at which coordinate descent stops, which is float32's resolution."""
STATIONARITY_TOLERANCE = 1e-5
"""For the value and the gradient of a user's input cost at the equilibrium's input."""


@dataclass(frozen=True)
class LogCosine:
    """An input cost that is `weights`·(u − u*)² for small inputs, and grows without limit at the bounds.

    With a the distance from u* to a bound, times 1 + `margin`, it is −weights·(8a²/π²)·ln cos(π(u − u*)/2a).

    Args:
        weights: Positive. One number, or one for each input, in cost per second per squared unit of input.
        margin: How far past each bound the cost becomes infinite, as a fraction of its distance from u*.
    """

    weights: ArrayLike
    margin: float = 4e-4


def quadratic_form(matrix: Tensor, vector: Tensor) -> Tensor:
    """Return vᵀMv, shape (...), for `matrix` M of shape (size, size) and `vector` v of shape (..., size)."""
    return ((vector @ matrix) * vector).sum(-1)


class InputCost(ABC):
    """A cost rate as a function of the input offset v = u − u*.

    Args:
        weights: R, half the Hessian at v = 0, shape (input_size, input_size).
        offset_bounds: The bounds of v.
    """

    def __init__(self, weights: Array, offset_bounds: Box) -> None:
        self.weights = weights
        self.offset_bounds = offset_bounds

    @abstractmethod
    def __call__(self, v: Tensor) -> Tensor:
        """Return the cost per second, shape (...), for offsets of shape (..., input_size)."""


class ClosedFormCost(InputCost):
    """An input cost whose greedy input needs no search."""

    @abstractmethod
    def compute_minimizer(self, gradient: Tensor) -> Tensor:
        """Return the v within bounds that minimizes cost(v) + gradient·v. Both are (..., input_size)."""


class QuadraticCost(ClosedFormCost):
    """The cost vᵀRv. The arguments are those of `InputCost`."""

    def __init__(self, weights: Array, offset_bounds: Box) -> None:
        super().__init__(weights, offset_bounds)
        self._half_inverse = np.linalg.inv(weights) / 2
        self._sweep_count = self._count_sweeps()

    @override
    def __call__(self, v: Tensor) -> Tensor:
        return quadratic_form(v.new_tensor(self.weights), v)

    @override
    def compute_minimizer(self, gradient: Tensor) -> Tensor:
        v = self.offset_bounds.clip(-gradient @ gradient.new_tensor(self._half_inverse))
        if not self._sweep_count:
            return v
        weights = v.new_tensor(self.weights)
        coordinate_steps = v.new_tensor(np.diag(1 / self.weights.diagonal())).unbind()
        for _ in range(self._sweep_count):
            for step in coordinate_steps:
                v = self.offset_bounds.clip(v - step * (v @ weights + gradient / 2))
        return v

    def _count_sweeps(self) -> int:
        """Return the sweeps of coordinate descent that follow clipping, which is exact for a diagonal R."""
        if not np.isfinite(self.offset_bounds).any():
            return 0
        gauss_seidel_matrix = np.linalg.solve(np.tril(self.weights), np.triu(self.weights, 1))
        contraction = np.abs(np.linalg.eigvals(gauss_seidel_matrix)).max(initial=0)
        if contraction == 0:
            return 0
        return min(MAX_SWEEPS, 1 + math.ceil(math.log(SWEEP_TOLERANCE) / math.log(contraction)))


class LogCosineCost(ClosedFormCost):
    """The cost that a `LogCosine` describes.

    Args:
        weights: A diagonal R, shape (input_size, input_size).
        offset_bounds: Finite bounds of v, with zero strictly inside.
        margin: As in `LogCosine`.
    """

    def __init__(self, weights: Array, offset_bounds: Box, margin: float) -> None:
        super().__init__(weights, offset_bounds)
        if not (np.isfinite(offset_bounds).all() and np.all(offset_bounds) and margin > 0):
            raise InputError("LogCosine needs finite input_bounds, u* strictly inside them, and margin > 0.")
        if np.triu(weights, 1).any():
            raise InputError("LogCosine takes one weight for each input, not a full matrix.")
        # 2a/π below and above u*, shape (2, input_size).
        self._scales = np.abs(offset_bounds) * (1 + margin) * 2 / math.pi

    @override
    def __call__(self, v: Tensor) -> Tensor:
        scale = torch.where(v < 0, v.new_tensor(self._scales[0]), v.new_tensor(self._scales[1]))
        # ln(1 + tan²) equals −2 ln cos, without its cancellation for small inputs.
        return (scale.square() * (v / scale).tan().square().log1p()) @ v.new_tensor(self.weights.diagonal())

    @override
    def compute_minimizer(self, gradient: Tensor) -> Tensor:
        unconstrained = -gradient / gradient.new_tensor(2 * self.weights.diagonal())
        # Split by clamp and not by where, so that the verifier can prove the result continuous.
        positive_part = unconstrained.clamp(min=0)
        negative_part = unconstrained - positive_part
        lower_scale, upper_scale = gradient.new_tensor(self._scales)
        negative_offset = lower_scale * (negative_part / lower_scale).atan()
        positive_offset = upper_scale * (positive_part / upper_scale).atan()
        return self.offset_bounds.clip(negative_offset + positive_offset)


class UserCost(InputCost):
    """An input cost that the user gives as a function.

    Args:
        function: Maps u of shape (..., input_size) to a cost rate, shape (...).
        trim: u*, at which `function` must be zero and have a strict minimum, shape (input_size,).
        offset_bounds: The bounds of v.
    """

    def __init__(self, function: TorchFunction, trim: Array, offset_bounds: Box) -> None:
        u = torch.tensor(trim)
        self._trim = trim
        self._function = wrap_user_function("input_cost", function, u.expand(len(u) + 1, -1), tail=())
        zero = torch.zeros_like(u)[None]
        weights = hessian(self, zero)[0, :, 0].numpy() / 2
        residual = max(abs(float(self(zero))), float(jacobian(self, zero).abs().max()))
        is_positive_definite = np.isfinite(weights).all() and np.linalg.eigvalsh(weights).min() > 0
        if not (residual < STATIONARITY_TOLERANCE and is_positive_definite):
            raise InputError(
                f"input_cost must be zero at the equilibrium's input {trim}, with a zero gradient and a "
                "positive definite Hessian there. Add a small quadratic term to a cost whose Hessian is "
                "singular, and smooth one that is not differentiable."
            )
        super().__init__(weights, offset_bounds)

    @override
    def __call__(self, v: Tensor) -> Tensor:
        return self._function(v + v.new_tensor(self._trim))


def make_weight_matrix(weights: ArrayLike, size: int) -> Array:
    """Return R from `weights`: a matrix, its diagonal, or one number for each of `size` inputs.

    Raises:
        InputError: R is not symmetric and positive definite.
    """
    given = as_array("input_cost", weights)
    if given.ndim == 0:
        R = given * np.eye(size)
    elif given.ndim == 2:
        R = given
    else:
        R = np.diag(given.ravel())
    if R.shape != R.T.shape or not np.allclose(R, R.T) or np.linalg.eigvalsh(R).min(initial=1) <= 0:
        raise InputError("input_cost must be a symmetric, positive definite matrix.")
    return R
