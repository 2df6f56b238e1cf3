"""A quadrotor as a rigid body."""

import numpy as np
import torch
from torch import Tensor

from ctrl_rl.dynamics.system import System

from .swingup import GRAVITY

MASS = 1.0
ARM = 0.2
DRAG_ARM = 0.05
"""A rotor's thrust acts at ARM, and its drag twists the body as if it acted at DRAG_ARM."""
INERTIA = (0.02, 0.02, 0.04)
MAX_THRUST = 6.0


def dynamics(x: Tensor, u: Tensor) -> Tensor:
    """Return the drift.

    Args:
        x: Position, roll, pitch, yaw, world velocity and body rates, shape (..., 12).
        u: The rotors' thrusts in newtons, shape (..., 4).
    """
    sin_roll, sin_pitch, sin_yaw = x[..., 3:6].sin().unbind(-1)
    cos_roll, cos_pitch, cos_yaw = x[..., 3:6].cos().unbind(-1)
    p, q, r = x[..., 9:].unbind(-1)
    front, left, back, right = u.unbind(-1)
    Ix, Iy, Iz = INERTIA
    lift = u.sum(-1) / MASS
    yaw_rate = (q * sin_roll + r * cos_roll) / cos_pitch
    rates = [
        p + yaw_rate * sin_pitch,
        q * cos_roll - r * sin_roll,
        yaw_rate,
        lift * (cos_yaw * sin_pitch * cos_roll + sin_yaw * sin_roll),
        lift * (sin_yaw * sin_pitch * cos_roll - cos_yaw * sin_roll),
        lift * cos_pitch * cos_roll - GRAVITY,
        (ARM * (left - right) + (Iy - Iz) * q * r) / Ix,
        (ARM * (back - front) + (Iz - Ix) * r * p) / Iy,
        (DRAG_ARM * (front - left + back - right) + (Ix - Iy) * p * q) / Iz,
    ]
    return torch.cat([x[..., 6:9], torch.stack(rates, -1)], -1)


def quadrotor() -> System:
    """Return the System of the task `quadrotor`."""
    weights = np.repeat([1.0, 1.0, 0.2, 0.05], 3)
    half_widths = np.repeat([1.0, 0.6, 1.0, 1.5], 3)
    return System(
        dynamics=dynamics,
        state_cost=lambda x: x.square() @ x.new_tensor(weights),
        input_cost=[0.1] * 4,
        state_bounds=(-half_widths, half_widths),
        input_bounds=(0, MAX_THRUST),
        equilibrium=(0, MASS * GRAVITY / 4),
        episode_seconds=5.0,
    )
