"""Plants whose cost-to-go and optimal policy are known in closed form. Each has the input cost |u|²."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctrl_rl.dynamics.system import System

StateFunction = Callable[[Tensor], Tensor]


class Solved(System):
    """A System with its exact solution, for tests. The solver never reads it.

    Args:
        half_widths: Of the state domain, which is centered at the origin.
        cost_to_go: Maps states (..., state_size) to the optimal cost (...). It becomes `exact_cost_to_go`.
        policy: Maps states to the optimal input (..., inputs). It becomes `exact_policy`.
        inputs: Number of inputs.
        **arguments: Those of System. The state cost defaults to |x|².
    """

    def __init__(
        self,
        half_widths: list[float],
        cost_to_go: StateFunction,
        policy: StateFunction,
        inputs: int = 1,
        **arguments: Any,
    ) -> None:
        arguments = {"state_cost": _squared_norm, "episode_seconds": 5.0, **arguments}
        super().__init__(
            state_bounds=(-np.array(half_widths), half_widths), input_cost=np.eye(inputs), **arguments
        )
        self.exact_cost_to_go = cost_to_go
        self.exact_policy = policy


def _squared_norm(x: Tensor) -> Tensor:
    return x.square().sum(-1)


def integrator_chain(x: Tensor, u: Tensor) -> Tensor:
    """Return the drift of a chain of integrators whose last one is driven by `u`."""
    return torch.cat([x[..., 1:], u], -1)


def double_integrator() -> Solved:
    """Return a linear plant for which a negative definite function also has zero HJB residual."""
    return Solved(
        [2, 2],
        cost_to_go=lambda x: math.sqrt(3) * _squared_norm(x) + 2 * x[..., 0] * x[..., 1],
        policy=lambda x: -x[..., :1] - math.sqrt(3) * x[..., 1:],
        dynamics=integrator_chain,
    )


def scalar_cubic() -> Solved:
    """Return dx/dt = u − x³, whose cost-to-go LQR overestimates by far."""
    return Solved(
        [2],
        cost_to_go=lambda x: (x**2 * (1 + x**4).sqrt() + (x**2).asinh() - x**4)[..., 0] / 2,
        policy=lambda x: x**3 - x * (1 + x**4).sqrt(),
        dynamics=lambda x, u: u - x**3,
    )


def nevistic_primbs() -> Solved:
    """Return a plant with a semidefinite state cost, whose optimal loop is very slow where x₁ < 0."""

    def stiffness(position: Tensor) -> Tensor:
        return math.pi / 2 + (5 * position).atan()

    def dynamics(x: Tensor, u: Tensor) -> Tensor:
        x1, x2 = x.unbind(-1)
        force = -x1 * stiffness(x1) - 5 * x1**2 / (2 + 50 * x1**2) + 4 * x2
        return torch.stack([x2, force + 3 * u[..., 0]], -1)

    return Solved(
        [2, 2],
        cost_to_go=lambda x: stiffness(x[..., 0]) * x[..., 0] ** 2 + x[..., 1] ** 2,
        policy=lambda x: -3 * x[..., 1:],
        dynamics=dynamics,
        state_cost=lambda x: x[..., 1] ** 2,
    )


def vamvoudakis_lewis() -> Solved:
    """Return a nonlinear plant with a quadratic cost-to-go."""

    def gain(x1: Tensor) -> Tensor:
        return (2 * x1).cos() + 2

    def dynamics(x: Tensor, u: Tensor) -> Tensor:
        x1, x2 = x.unbind(-1)
        c = gain(x1)
        return torch.stack([x2 - x1, -x1 / 2 - x2 * (1 - c**2) / 2 + c * u[..., 0]], -1)

    return Solved(
        [1, 1],
        cost_to_go=lambda x: x[..., 0] ** 2 / 2 + x[..., 1] ** 2,
        policy=lambda x: -gain(x[..., :1]) * x[..., 1:],
        dynamics=dynamics,
    )


def vrabie_lewis() -> Solved:
    """Return a plant with a quartic cost-to-go, whose input has no effect at the goal."""

    def dynamics(x: Tensor, u: Tensor) -> Tensor:
        x1, x2 = x.unbind(-1)
        coupling = x2 + 2 * x2**3
        gain = x1.sin()
        return torch.stack([coupling - x1, -(x1 + x2) / 2 + coupling * gain**2 / 2 + gain * u[..., 0]], -1)

    return Solved(
        [1, 1],
        cost_to_go=lambda x: x[..., 0] ** 2 / 2 + x[..., 1] ** 2 + x[..., 1] ** 4,
        policy=lambda x: -x[..., :1].sin() * (x[..., 1:] + 2 * x[..., 1:] ** 3),
        dynamics=dynamics,
        state_cost=lambda x: _squared_norm(x) + 2 * x[..., 1] ** 4,
    )


def stochastic_lq(sigma: float = 0.5) -> Solved:
    """Return a discounted double integrator with diffusion `sigma` on each state."""

    def cost_to_go(x: Tensor) -> Tensor:
        x1, x2 = x.unbind(-1)
        return 2.5 * x1**2 + 2 * x1 * x2 + 2 * x2**2 + 9 * sigma**2

    return Solved(
        [2, 2],
        cost_to_go=cost_to_go,
        policy=lambda x: -x[..., :1] - 2 * x[..., 1:],
        dynamics=integrator_chain,
        state_cost=lambda x: 2.25 * x[..., 0] ** 2 + 3 * x[..., 1] ** 2,
        discount_rate=0.5,
        diffusion=sigma,
    )


def converse(n: int, seed: int = 0) -> Solved:
    """Return a random, open-loop unstable plant that is built backward from its cost-to-go.

    Args:
        n: Number of states. There are ⌈n/2⌉ inputs.
        seed: Selects the plant.
    """
    random = np.random.default_rng(seed)
    m = math.ceil(n / 2)

    def sample_orthogonal_matrix() -> Any:
        Q, R = np.linalg.qr(random.standard_normal((n, n)))
        return Q * np.sign(R.diagonal())

    a = random.uniform(0.5, 1, n)
    b = random.uniform(1, 2, n)
    c = random.uniform(0.5, 1)
    U = sample_orthogonal_matrix()
    B = 2 * sample_orthogonal_matrix()[:, :m]
    M = random.standard_normal((n, n))
    S = (M - M.T) / (4 * math.sqrt(n))
    W = random.standard_normal((m, n)) / math.sqrt(n)

    def cost_to_go(x: Tensor) -> Tensor:
        y2 = (x @ x.new_tensor(U.T)).square()
        ridges = y2 @ x.new_tensor(a) + (y2 - (2 * y2).log1p() / 2) @ x.new_tensor(b)
        return ridges + c * _squared_norm(x) ** 2 / (2 * n)

    def compute_terms(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the drift that offsets the state cost, half the cost-to-go's gradient, and input gains."""
        rotation = x.new_tensor(U)
        y = x @ rotation.T
        s = (
            x.new_tensor(a)
            + x.new_tensor(b) * (1 - 1 / (1 + 2 * y * y))
            + c / n * _squared_norm(x)[..., None]
        )
        return -(y / (2 * s)) @ rotation, (s * y) @ rotation, 1 + (x @ x.new_tensor(W.T)).sin() / 2

    def policy(x: Tensor) -> Tensor:
        _, p, gains = compute_terms(x)
        return -gains * (p @ x.new_tensor(B))

    def dynamics(x: Tensor, u: Tensor) -> Tensor:
        descent, p, gains = compute_terms(x)
        inputs = x.new_tensor(B)
        return descent + p @ x.new_tensor(S.T) + (gains * (u + gains * (p @ inputs) / 2)) @ inputs.T

    return Solved([1.0] * n, cost_to_go, policy, inputs=m, dynamics=dynamics)


def converse_2() -> Solved:
    """Return `converse(2)`."""
    return converse(2)


def converse_3() -> Solved:
    """Return `converse(3)`."""
    return converse(3)


def converse_4() -> Solved:
    """Return `converse(4)`."""
    return converse(4)


def converse_12() -> Solved:
    """Return `converse(12)`."""
    return converse(12)
