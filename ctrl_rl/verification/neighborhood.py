"""The local proof around the equilibrium, where V and dV/dt vanish and no bound on them has a sign.

Over a box about the center c, let H and J range over the bounds on V's Hessian and the drift's generalized
Jacobian, and write x − c = Sy. Suppose that each SᵀHS is within a factor 2 of the identity, and that
yᵀSᵀHJSy ≤ −μ|y|². Then the loop contracts in the metric of V's Hessian at c. By the mean-value theorem,

    dV/dt ≤ −μ|y|² + |y|·(|SᵀH f(c)| + |SᵀJᵀ∇V(c)|) + |∇V(c)|·|f(c)|,

and the same bound holds for the derivative of that metric's square. So both decrease outside a core whose
size the rounding of c sets. The core then holds exactly one equilibrium, which attracts it exponentially.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctrl_rl.compilation.tracing.tape import Tape
from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.verification.bounds.enclosure import (
    MAX_CONTINUOUS_RADIUS,
    Enclosure,
    compute_radius,
    compute_upper_bound,
)
from ctrl_rl.verification.loop import TracedLoop

BOX_SCALES = 0.7 ** np.arange(1, 60)
"""The boxes that are tried, as fractions of the largest that fits in the domain."""
MAX_CORE_FRACTION = 1e-5
"""Of the domain. V's minimizer and the equilibrium may differ by float32's rounding, and no more."""
MAX_HESSIAN_DEVIATION = 0.49
"""On |SᵀHS − I|, which keeps SᵀHS within a factor 2 of the identity."""
LAPACK_ALLOWANCE = 1e-10
"""Relative error allowed for matrix products and eigenvalues."""
SIGN_TOLERANCE = 1e-9
"""Relative. The sign of an eigenvalue that is nearer to zero is uncertain."""
MIN_CURVATURE_RATIO = 1e-12
"""Of the Hessian's smallest eigenvalue to its largest."""


class Neighborhood(NamedTuple):
    """A box about the equilibrium in which V decreases. The vectors have shape (state_dim,).

    Attributes:
        low: The box's lower corner.
        high: Its upper corner.
        core_radii: The true equilibrium is within these distances of the center.
        core_level: An upper bound on V in the core.
        whitening: S, shape (state_dim, state_dim).
    """

    low: Array
    high: Array
    core_radii: Array
    core_level: float
    whitening: Array


class NeighborhoodError(Exception):
    """The local proof fails, so no level can be proven.

    Args:
        reason: What fails, as a certificate's `reason`.
        is_certain: Whether this refutes every level, rather than leaving them undecided.
    """

    def __init__(self, reason: str, is_certain: bool) -> None:
        super().__init__(reason)
        self.is_certain = is_certain


def _compute_norm(array: Array) -> float:
    return float(np.linalg.norm(array, 2))


def check_interior(center: Array, low: Array, high: Array) -> None:
    """Raise NeighborhoodError unless the equilibrium `center` is strictly between `low` and `high`."""
    if not ((low < center) & (center < high)).all():
        raise NeighborhoodError(
            f"the closed loop's equilibrium {center} is not strictly inside state_bounds", is_certain=False
        )


def check_poles(jacobian: Array) -> float:
    """Return the largest real part of the eigenvalues of the closed loop's `jacobian`, in 1/s.

    Raises:
        NeighborhoodError: It is not negative.
    """
    if not np.isfinite(jacobian).all():
        raise NeighborhoodError("the closed loop is not smooth at the equilibrium", is_certain=False)
    poles = np.linalg.eigvals(jacobian)
    abscissa = float(poles.real.max())
    if abscissa >= 0:
        raise NeighborhoodError(
            f"the closed loop's linearization has a pole of real part {abscissa:.3g}",
            is_certain=abscissa > SIGN_TOLERANCE * np.abs(poles).max(),
        )
    return abscissa


def _compute_whitening(hessian: Array, jacobian: Array, half_widths: Array) -> Array:
    """Return S with SᵀHS = I, after checking the linearization at the equilibrium."""
    check_poles(jacobian)
    if not np.isfinite(hessian).all():
        raise NeighborhoodError("V is not smooth at the equilibrium", is_certain=False)
    curvatures, axes = np.linalg.eigh(hessian * np.outer(half_widths, half_widths))
    if curvatures[0] <= MIN_CURVATURE_RATIO * curvatures[-1]:
        raise NeighborhoodError(
            "V's Hessian is not positive definite at the equilibrium",
            is_certain=curvatures[0] < -SIGN_TOLERANCE * np.abs(curvatures).max(),
        )
    S: Array = half_widths[:, None] * axes / np.sqrt(curvatures)
    rate = S.T @ hessian @ jacobian @ S
    max_rate = np.linalg.eigvalsh(rate + rate.T)[-1]
    tolerance = SIGN_TOLERANCE * _compute_norm(rate)
    if max_rate >= -tolerance:
        raise NeighborhoodError(
            "V does not decrease in every direction next to the equilibrium", is_certain=max_rate > tolerance
        )
    return S


def _multiply_nodes(tape: Tape, nodes: NDArray[np.int64], matrix: Array) -> NDArray[np.int64]:
    """Return the nodes of the matrix product of `nodes` and the constant `matrix`."""
    return np.array(
        [[tape.sum(zip(column, row, strict=True)) for column in matrix.T] for row in nodes.tolist()]
    )


def _bound_core_radius(
    midpoints: Array, radii: Array, gradient_bound: Array, drift_bound: Array
) -> float | None:
    """Return the |y| beyond which V decreases in a box, or None if the loop may not contract there.

    Args:
        midpoints: Of the bounds on SᵀHS, A = SᵀH and B = JS, shape (3, state_dim, state_dim).
        radii: Of the same bounds.
        gradient_bound: On |∇V(c)|, shape (state_dim,).
        drift_bound: On |f(c)|, shape (state_dim,).
    """
    whitened_hessian, A, B = midpoints
    hessian_radius, A_radius, B_radius = radii
    A_bound = np.abs(A) + A_radius
    B_bound = np.abs(B) + B_radius
    product_error = _compute_norm(A_radius @ B_bound + np.abs(A) @ B_radius)
    product_error += LAPACK_ALLOWANCE * _compute_norm(A_bound @ B_bound)
    decay_rate = -np.linalg.eigvalsh(A @ B + B.T @ A.T)[-1] / 2 - product_error
    hessian_deviation = _compute_norm(whitened_hessian - np.eye(len(A))) + _compute_norm(hessian_radius)
    if not (decay_rate > 0 and hessian_deviation < MAX_HESSIAN_DEVIATION):
        return None
    linear_term = _compute_norm(A_bound @ drift_bound) + _compute_norm(B_bound.T @ gradient_bound)
    return float(linear_term / decay_rate + np.sqrt(gradient_bound @ drift_bound / decay_rate))


def prove_neighborhood(loop: TracedLoop) -> Neighborhood:
    """Return the largest box about the equilibrium of `loop` in which the local proof holds.

    Raises:
        NeighborhoodError: It holds in none.
    """
    check_interior(loop.center, loop.low, loop.high)
    tape = loop.tape
    n = loop.state_size
    center = loop.center[None]
    half_widths = (loop.high - loop.low) / 2
    gradient = tape.gradient(loop.value)
    H = np.array([tape.gradient(node) for node in gradient])
    J = np.array([tape.gradient(node) for node in loop.drift])
    at_center = Enclosure(tape, [loop.value, *gradient, *loop.drift, *H.flat, *J.flat])(center, center)[0]
    if compute_upper_bound(at_center[0]) < 0:
        raise NeighborhoodError(
            f"V is {at_center[0, 0]:.3g} at the equilibrium, and must not be negative", is_certain=True
        )
    magnitudes = np.abs(at_center[:, 0]) + compute_radius(at_center)
    gradient_bound, drift_bound = magnitudes[1 : 2 * n + 1].reshape(2, n)
    hessian, jacobian = at_center[2 * n + 1 :, 0].reshape(2, n, n)
    S = _compute_whitening(hessian, jacobian, half_widths)

    HS = _multiply_nodes(tape, H, S)
    outputs = [
        *_multiply_nodes(tape, HS.T, S).flat,
        *HS.T.flat,
        *_multiply_nodes(tape, J, S).flat,
        tape.switches([loop.value, *gradient, *loop.drift]),
    ]
    extent = np.linalg.norm(S, axis=1)
    margin = np.minimum(loop.high - loop.center, loop.center - loop.low)
    all_box_radii = BOX_SCALES[:, None] * extent * (margin / extent).min()
    models = Enclosure(tape, outputs)(center - all_box_radii, center + all_box_radii)
    reason = "V or the closed loop jumps, or has too large a curvature, next to the equilibrium"
    for box_radii, midpoints, radii in zip(
        all_box_radii, models[..., 0], compute_radius(models), strict=True
    ):
        if not (radii[-1] < MAX_CONTINUOUS_RADIUS and np.isfinite(radii).all()):
            continue
        whitened_radius = _bound_core_radius(
            midpoints[:-1].reshape(3, n, n), radii[:-1].reshape(3, n, n), gradient_bound, drift_bound
        )
        if whitened_radius is None:
            continue
        core_radii = 2 * extent * whitened_radius
        if (core_radii < np.minimum(box_radii / 2, MAX_CORE_FRACTION * half_widths)).all():
            core_value = Enclosure(tape, [loop.value])(center - core_radii, center + core_radii)
            core_level = float(compute_upper_bound(core_value)[0, 0])
            return Neighborhood(loop.center - box_radii, loop.center + box_radii, core_radii, core_level, S)
        reason = f"V's minimum is not an equilibrium of the closed loop; the nearest is about {loop.center}"
    raise NeighborhoodError(reason, is_certain=False)
