"""Plants on which regions of attraction are customarily compared. No angle wraps, and costs are quadratic.

Those with an input follow Li, Zhong, Hu and Zhang (arXiv 2506.01356).
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctrl_rl.dynamics.arguments import TorchFunction
from ctrl_rl.dynamics.system import System

from .exact import integrator_chain
from .swingup import GRAVITY, cart_and_pole

TIMING: dict[str, Any] = {"control_period": 0.02, "episode_seconds": 5.0}


def _make_system(
    dynamics: TorchFunction, max_input: float, half_widths: list[float], **arguments: Any
) -> System:
    return System(
        dynamics=dynamics,
        state_cost=lambda x: x.square().sum(-1),
        input_cost=1.0,
        state_bounds=(-np.array(half_widths), half_widths),
        input_bounds=(-max_input, max_input),
        **TIMING | arguments,
    )


def van_der_pol() -> System:
    """Return the Van der Pol oscillator, with a force of up to 1."""

    def dynamics(x: Tensor, u: Tensor) -> Tensor:
        x1, x2 = x.unbind(-1)
        return torch.stack([x2, -x1 + (1 - x1**2) * x2 + u[..., 0]], -1)

    return _make_system(dynamics, 1, [4.8, 10.8])


def reversed_van_der_pol() -> System:
    """Return the Van der Pol oscillator in reverse time. It has no input."""

    def dynamics(x: Tensor) -> Tensor:
        x1, x2 = x.unbind(-1)
        return torch.stack([-x2, x1 - (1 - x1**2) * x2], -1)

    return System(dynamics=dynamics, state_bounds=([-2.5, -3.5], [2.5, 3.5]), **TIMING)


def double_integrator() -> System:
    """Return a unit mass with a force of up to 1."""
    return _make_system(integrator_chain, 1, [26.4, 9.6])


def _pendulum(x: Tensor, u: Tensor) -> Tensor:
    angle, rate = x.unbind(-1)
    mass = 0.15
    length = 0.5
    friction = 0.1
    acceleration = GRAVITY / length * angle.sin() + (u[..., 0] - friction * rate) / (mass * length**2)
    return torch.stack([rate, acceleration], -1)


def strong_pendulum() -> System:
    """Return an inverted pendulum with a torque of up to 6 N·m."""
    return _make_system(_pendulum, 6, [20, 100], control_period=0.002)


def weak_pendulum() -> System:
    """Return the same pendulum with a torque of up to 0.75 N·m."""
    return _make_system(_pendulum, 0.75, [19.2, 64.8], control_period=0.002)


def _path_tracking(x: Tensor, u: Tensor) -> Tensor:
    heading = x[..., 1]
    speed = 2.0
    wheelbase = 1.0
    radius = 10.0
    heading_rate = speed * u[..., 0] / wheelbase - heading.cos() / (radius / speed - heading.sin())
    return torch.stack([speed * heading.sin(), heading_rate], -1)


def strong_path_tracking() -> System:
    """Return a vehicle's offset and heading error on a circle, with a steering input of up to 0.84."""
    return _make_system(_path_tracking, 0.84, [10, 10], equilibrium=(0, 0.1))


def weak_path_tracking() -> System:
    """Return the same vehicle with a steering input of up to 0.5."""
    return _make_system(_path_tracking, 0.5, [10, 10], equilibrium=(0, 0.1))


def cartpole() -> System:
    """Return a cart of 1 kg with a pole of 0.1 kg and 1 m, and a force of up to 30 N."""
    return _make_system(
        lambda x, u: cart_and_pole(x, u[..., 0], cart=1, pole=0.1, length=1), 30, [3.6, 2.4, 12, 12]
    )
