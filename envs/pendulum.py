"""A pendulum too weak to lift itself without swinging."""

import math

import torch
from torch import Tensor

from ctrl_rl.dynamics.input_cost import LogCosine
from ctrl_rl.dynamics.system import System
from ctrl_rl.tasks.ode import SystemTask


def dynamics(x: Tensor, u: Tensor) -> Tensor:
    """Return the drift of a uniform rod of 1 kg and 1 m. The angle is zero upright."""
    angle, rate = x.unbind(-1)
    return torch.stack([rate, 14.715 * angle.sin() + 3 * u[..., 0]], -1)


def state_cost(x: Tensor) -> Tensor:
    """Return the cost rate of states (..., 2), which is periodic in the angle."""
    angle, rate = x.unbind(-1)
    return (math.pi * (angle / 2).sin()).square() + 0.1 * rate.square()


def pendulum() -> System:
    """Return the System of the task `pendulum`."""
    return System(
        dynamics=dynamics,
        state_cost=state_cost,
        input_cost=0.1,
        state_bounds=([-math.pi, -8.0], [math.pi, 8.0]),
        input_bounds=(-2.5, 2.5),
        angles=[0],
        control_period=0.05,
        episode_seconds=5.0,
    )


def cfvi_pendulum() -> System:
    """Return it with the input cost and rate of continuous fitted value iteration (Lutter et al., 2021)."""
    return pendulum().replace(input_cost=LogCosine(12.5 / (4 * 2.501), margin=4e-4), control_period=1 / 125)


class Pendulum(SystemTask):
    """The task `pendulum`, with its default settings."""

    defaults = {"ppo": {"steps": 300_000, "gamma": 0.97}, "ddpg": {"steps": 20_000, "hidden": [64, 64]}}

    def __init__(self) -> None:
        super().__init__(pendulum())
