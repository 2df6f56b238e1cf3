"""A steel ball that hangs 20 mm under an electromagnet, which can only pull."""

import torch

import ctrl_rl

GRAVITY, PULL, GAP = 9.81, 0.004, 0.02


def dynamics(x, u):
    """The gap in m and its rate. The input is the squared current, in A²."""
    gap, rate = x[..., 0], x[..., 1]
    return torch.stack([rate, GRAVITY - PULL * u[..., 0] / gap**2], -1)


plant = ctrl_rl.System(
    dynamics=dynamics,
    state_cost=lambda x: ((x[..., 0] - GAP) / 0.005) ** 2 + (x[..., 1] / 0.3) ** 2,
    input_cost=1.0,
    state_bounds=([0.015, -0.1], [0.025, 0.1]),
    input_bounds=(0, 3),
    equilibrium=([GAP, 0], None),
    control_period=0.002,
)
