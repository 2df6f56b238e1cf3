import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ctrl_envs.pendulum import Pendulum
from ctrl_rl import Task
from ctrl_rl.dynamics.generator import apply_generator
from ctrl_rl.numerics import discount_rate
from ctrl_rl.solvers.hjb.residual import hjb_residual
from ctrl_rl.tasks.transitions import Motion


@given(st.floats(-2, 2), st.floats(0.1, 2), st.floats(0, 1), st.floats(-3, 3))
def test_the_residual_of_the_exact_value_is_the_advantage_rate(a, alpha, sigma, deviation):
    # dx = (ax + u) dt + σ dW at the cost x² + u²: V = −p x² − pσ²/α, u* = −p x, and q = −(u − u*)².
    p = a - alpha / 2 + math.sqrt((a - alpha / 2) ** 2 + 1)
    x = torch.linspace(-2, 2, 7, dtype=torch.float64)[:, None]
    u = -p * x + deviation
    motion = Motion(x, a * x + u, -(x**2 + u**2)[:, 0], torch.full((1, 1), sigma, dtype=torch.float64))

    def value(x):
        return -p * x[:, 0] ** 2 - p * sigma**2 / alpha

    assert hjb_residual(value, motion, alpha, -(deviation**2)).abs().max() < 1e-9
    assert hjb_residual(lambda x: 1.1 * value(x), motion, alpha, -(deviation**2)).abs().max() > 1e-3


def test_the_generator_matches_finite_differences():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).double()
    x = torch.randn(5, 3).double()
    drift = torch.randn(5, 3).double()
    sigma = torch.randn(3, 2).double()

    def V(x):
        return network(x)[:, 0]

    h = 1e-4
    expected = (V(x + h * drift) - V(x - h * drift)) / (2 * h)
    expected += sum(V(x + h * column) - 2 * V(x) + V(x - h * column) for column in sigma.T) / (2 * h**2)
    torch.testing.assert_close(apply_generator(V, x, drift, sigma)[1], expected, rtol=1e-5, atol=1e-5)


def test_the_discount_rate_compounds_to_gamma():
    assert math.exp(-discount_rate(0.97, 0.05) * 0.05) == pytest.approx(0.97)


def test_rates_from_a_simulator_approach_the_exact_ones_at_second_order():
    def compute_error(period):
        task = Pendulum().with_control_period(period)
        step = task.make_vec_env(50, np.random.SeedSequence(0)).step(torch.ones(50, 1))
        step = step[step.observation[:, 0].abs() < 2]  # differencing knows nothing of wrapping
        return (task.compute_motion(step).drift - Task.compute_motion(task, step).drift).abs().max()

    assert compute_error(0.04) / compute_error(0.02) == pytest.approx(4, rel=0.15)
