"""The linear-quadratic problem around an equilibrium, in continuous time or for one control period."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from scipy.linalg import solve_continuous_are, solve_discrete_are
from torch.autograd.functional import hessian, jacobian

from ctrl_rl.dynamics.arguments import Array, TorchFunction
from ctrl_rl.dynamics.box import Box
from ctrl_rl.dynamics.integrate import advance
from ctrl_rl.errors import InputError

if TYPE_CHECKING:
    from ctrl_rl.dynamics.system import System

INPUT_RANGE_SAMPLE_COUNT = 1000
INPUT_RANGE_FACTOR = 2
HURWITZ_TOLERANCE = 1e-9
"""Relative to the largest eigenvalue."""


@dataclass(frozen=True)
class LinearQuadratic:
    """e' = A e + B v, at the cost eᵀQe + vᵀRv, where e is the state's error and v the input minus its trim.

    e' is the next error, and the cost is that of one step. In continuous time, both are rates.

    Attributes:
        A: Shape (state_size, state_size).
        B: Shape (state_size, input_size).
        Q: Shape (state_size, state_size).
        R: Shape (input_size, input_size).
        discount: `solve` weights the errors as if they decayed by this fraction in each step.
    """

    A: Array
    B: Array
    Q: Array
    R: Array
    discount: float = 0.0

    def solve(self) -> tuple[Array, Array]:
        """Return P and K in discrete time: the optimal cost-to-go is eᵀPe, and the optimal input v = −Ke.

        Raises:
            InputError: The Riccati equation has no stabilizing solution.
        """
        A = (1 - self.discount) * self.A
        B = (1 - self.discount) * self.B
        try:
            P = solve_discrete_are(A, B, self.Q, self.R)
        except np.linalg.LinAlgError, ValueError:
            raise InputError(
                "The Riccati equation has no solution: the plant's linearization is not stabilizable, or the "
                "state cost does not observe a marginally stable mode. Pass your own phi with "
                "lyapunov.base_action off, or use method plain."
            ) from None
        return P, np.linalg.solve(self.R + B.T @ P @ B, B.T @ P @ A)

    def solve_continuous(self, discount_rate: float = 0.0) -> tuple[Array, Array] | None:
        """Return P and K in continuous time, or None if no gain makes the discounted error decay.

        Args:
            discount_rate: The exponential discount of the cost, per second.
        """
        A = self.A - discount_rate / 2 * np.eye(len(self.A))
        try:
            P = solve_continuous_are(A, self.B, self.Q, self.R)
        except np.linalg.LinAlgError, ValueError:
            return None
        K = np.linalg.solve(self.R, self.B.T @ P)
        return (P, K) if is_hurwitz(A - self.B @ K) else None


def is_hurwitz(matrix: Array) -> bool:
    """Return whether every eigenvalue of `matrix` has a negative real part, by more than rounding."""
    poles = np.linalg.eigvals(matrix)
    return bool(poles.real.max() < -HURWITZ_TOLERANCE * np.abs(poles).max())


def _expand_at_equilibrium(system: System, transition: TorchFunction, cost_factor: float) -> LinearQuadratic:
    goal = torch.tensor(system.goal)
    trim = torch.tensor(system.trim)
    A, B = jacobian(lambda x, u: transition(x[None], u[None])[0], (goal, trim))
    Q = hessian(lambda x: system.state_cost(x[None])[0], goal) / 2
    if not all(matrix.isfinite().all() for matrix in (A, B, Q)):
        raise InputError(
            "dynamics or state_cost has no derivative at the equilibrium. A norm or a square root has none "
            "at zero: write x.square().sum(-1) for x.norm(dim=-1) ** 2."
        )
    return LinearQuadratic(
        A=A.numpy(),
        B=B.numpy(),
        Q=(Q + Q.T).numpy() / 2 * cost_factor,
        R=system.input_cost.weights * cost_factor,
    )


def linearize(system: System, seconds: float) -> LinearQuadratic:
    """Return the problem of `system` under a zero-order hold of `seconds`, by autograd through the step.

    Raises:
        InputError: The dynamics or the state cost is not differentiable at the equilibrium.
    """
    return _expand_at_equilibrium(system, lambda x, u: advance(system, x, u, seconds)[0], seconds)


def linearize_continuous(system: System) -> LinearQuadratic:
    """Return the continuous-time problem of `system` at its equilibrium, by autograd.

    Raises:
        InputError: The dynamics or the state cost is not differentiable at the equilibrium.
    """
    return _expand_at_equilibrium(system, system.dynamics, 1.0)


def get_input_range(system: System) -> Box:
    """Return the input bounds of `system`, with a finite substitute for each infinite one.

    A substitute is twice as far from u* as the largest LQR input in the domain, or as the input that costs as
    much as the most expensive state, whichever is further.
    """
    if np.isfinite(system.input_bounds).all():
        return system.input_bounds
    x = system.sample_domain(INPUT_RANGE_SAMPLE_COUNT, np.random.default_rng(0)).double()
    model = linearize_continuous(system)
    largest_state_cost = float(system.state_cost(x).detach().nan_to_num().abs().max())
    magnitudes = np.sqrt(largest_state_cost / model.R.diagonal())
    if (design := model.solve_continuous(system.discount_rate)) is not None:
        _, K = design
        magnitudes = np.maximum(magnitudes, np.abs(system.error(x).numpy() @ K.T).max(0))
    radii = np.where(magnitudes > 0, INPUT_RANGE_FACTOR * magnitudes, 1)
    low, high = system.input_bounds
    return Box(
        np.where(np.isinf(low), system.trim - radii, low),
        np.where(np.isinf(high), system.trim + radii, high),
    )
