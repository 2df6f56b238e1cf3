"""Underactuated plants that start hanging. Angles are zero upright."""

import math

import torch
from torch import Tensor

from ctrl_rl.dynamics.system import System

GRAVITY = 9.81


def cart_and_pole(x: Tensor, force: Tensor, cart: float, pole: float, length: float) -> Tensor:
    """Return the drift of a cart that carries a point mass on a massless rod.

    Args:
        x: Position, angle and their rates, shape (..., 4).
        force: On the cart, in newtons, shape (...).
        cart: Its mass in kg.
        pole: The point mass in kg.
        length: Of the rod, in meters.
    """
    _, angle, speed, rate = x.unbind(-1)
    sine = angle.sin()
    cosine = angle.cos()
    acceleration = (force + pole * sine * (length * rate * rate - GRAVITY * cosine)) / (
        cart + pole * sine * sine
    )
    return torch.stack([speed, rate, acceleration, (GRAVITY * sine - acceleration * cosine) / length], -1)


def cartpole() -> System:
    """Return the System of the task `cartpole`."""

    def state_cost(x: Tensor) -> Tensor:
        position, angle, speed, rate = x.unbind(-1)
        return position**2 + 4 * (angle / 2).sin() ** 2 + 0.1 * speed**2 + 0.02 * rate**2

    return System(
        dynamics=lambda x, u: cart_and_pole(x, u[..., 0], cart=1.0, pole=0.3, length=0.5),
        state_cost=state_cost,
        input_cost=0.02,
        state_bounds=([-1.5, -math.pi, -3, -10], [1.5, math.pi, 3, 10]),
        input_bounds=(-10, 10),
        angles=[1],
        episode_seconds=5.0,
    )


def acrobot() -> System:
    """Two links of 1 kg, 1 m and 1 kg m² about their middles, with a motor at the elbow alone."""

    def dynamics(x: Tensor, u: Tensor) -> Tensor:
        shoulder, elbow, shoulder_rate, elbow_rate = x.unbind(-1)
        cosine = elbow.cos()
        coupling = elbow.sin() / 2
        total = 3.5 + cosine
        cross = 1.25 + cosine / 2
        lower = 1.25
        lower_weight = GRAVITY / 2 * (shoulder + elbow).sin()
        first = 1.5 * GRAVITY * shoulder.sin() + lower_weight
        first = first + coupling * elbow_rate * (2 * shoulder_rate + elbow_rate)
        second = u[..., 0] + lower_weight - coupling * shoulder_rate * shoulder_rate
        shoulder_acceleration = (lower * first - cross * second) / (total * lower - cross * cross)
        return torch.stack(
            [
                shoulder_rate,
                elbow_rate,
                shoulder_acceleration,
                (second - cross * shoulder_acceleration) / lower,
            ],
            -1,
        )

    def state_cost(x: Tensor) -> Tensor:
        return 4 * (x[..., :2] / 2).sin().square().sum(-1) + 0.1 * x[..., 2:].square().sum(-1)

    return System(
        dynamics=dynamics,
        state_cost=state_cost,
        input_cost=0.02,
        state_bounds=([-math.pi, -math.pi, -5, -8], [math.pi, math.pi, 5, 8]),
        input_bounds=(-15, 15),
        angles=[0, 1],
        control_period=0.01,
        episode_seconds=5.0,
    )
