import math

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from torchdiffeq import odeint

from ctrl_envs import attraction
from ctrl_envs.pendulum import pendulum
from ctrl_rl import InputError, System, simulate
from ctrl_rl.dynamics import runge_kutta
from ctrl_rl.dynamics.integrate import advance
from fixtures import double_integrator


@pytest.mark.parametrize(("method", "order"), [("euler", 1), ("midpoint", 2), ("rk4", 4)])
def test_state_and_cost_converge_at_the_order_of_the_method(method, order):
    system = pendulum()
    x = torch.tensor([0.3, -1.0]).double()
    u = torch.tensor([0.5]).double()

    def compute_rate(_, y):
        state = torch.tensor(y[:2])
        return [*system.dynamics(state, u), system.cost_rate(state, u)]

    reference = torch.tensor(
        solve_ivp(compute_rate, (0, 0.4), [*x, 0], rtol=1e-13, atol=1e-13).y[:, -1]
    ).split(2)
    coarse, fine = (advance(system, x, u, 0.4, method, substeps) for substeps in (64, 128))
    for exact, first, second in zip(reference, coarse, fine, strict=True):
        assert math.log2((first - exact).norm() / (second - exact).norm()) == pytest.approx(order, abs=0.15)


@pytest.mark.parametrize("initial_value", [0.5, 2.9], ids=["equal substeps", "subdivided"])
def test_simulate_takes_its_steps_with_torchdiffeq(monkeypatch, initial_value):
    """With a solver that integrates half the rate, the trajectory must cover half the time."""
    system = System(dynamics=lambda x: -(x**7), state_bounds=([-1], [1]), control_period=0.05)
    x = torch.tensor([[initial_value]], dtype=torch.float64)
    inlined_state, _ = advance(system, x, x[:, :0], 0.05)
    torch.testing.assert_close(simulate(system, None, x, 0.05).states[-1], inlined_state, rtol=1e-10, atol=0)

    def compute_half_step(function, state, times, method):
        return odeint(lambda time, y: function(time, y) / 2, state, times, method=method)

    monkeypatch.setattr(runge_kutta, "odeint", compute_half_step)
    expected = x / (1 + 6 * 0.025 * x**6) ** (1 / 6)
    torch.testing.assert_close(simulate(system, None, x, 0.05).states[-1], expected, rtol=1e-3, atol=0)


def test_a_stiff_plant_gets_short_enough_steps():
    system = double_integrator(
        dynamics=lambda x, u: torch.stack([x[..., 1], 900 * (u[..., 0] - x[..., 1])], -1)
    )
    x, _ = advance(system, torch.zeros(2).double(), torch.ones(1).double(), 0.1)
    assert x.tolist() == pytest.approx([0.1 - 1 / 900, 1])


def test_inputs_are_clipped_and_held_and_the_last_period_is_shortened():
    initial_states = torch.tensor([[[1.0, 0.0], [9.0, 0.0]]]).double()
    trajectory = simulate(double_integrator(), lambda x: -x[..., :1], initial_states, 0.25)
    assert trajectory.times.tolist() == pytest.approx([0, 0.1, 0.2, 0.25])
    expected = initial_states[0].numpy()
    for duration in (0.1, 0.1, 0.05):
        augmented = np.hstack([expected, (-expected[:, :1]).clip(-5, 5)])
        expected = (augmented @ expm(duration * np.eye(3, k=1)).T)[:, :2]
    np.testing.assert_allclose(trajectory.states[-1, 0], expected, atol=1e-12)


def test_the_cost_is_differentiable_in_the_policy_and_the_initial_state():
    def compute_cost(gain, initial_state):
        return simulate(pendulum(), lambda x: -(x * gain).sum(-1, keepdim=True), initial_state, 0.2).cost

    arguments = (torch.tensor(pair).double().requires_grad_() for pair in ([0.5, 0.2], [3.0, 2.0]))
    assert torch.autograd.gradcheck(compute_cost, tuple(arguments))


def test_noise_and_discount_give_the_ornstein_uhlenbeck_moments():
    system = System(dynamics=lambda x: -x, state_bounds=([-1], [1]), diffusion=0.5, discount_rate=1.0)
    trajectory = simulate(system, None, torch.zeros(20_000, 1), 6)
    assert trajectory.states[-1].var() == pytest.approx(0.25 / 2, rel=0.05)
    assert trajectory.cost.mean() == pytest.approx(0.25 / 2 * (1 - 1 / 3), rel=0.05)
    assert not torch.equal(*(simulate(system, None, torch.zeros(1), 1, seed=seed).cost for seed in (0, 1)))


def test_the_reversed_van_der_pol_attracts_only_states_inside_its_limit_cycle():
    trajectory = simulate(attraction.reversed_van_der_pol(), None, torch.tensor([[1.9, 0], [2.1, 0]]), 20)
    assert trajectory.states[-1, 0].norm() < 0.01
    assert not trajectory.states[-1, 1].norm() < 10


@pytest.mark.parametrize(
    ("policy", "initial_states", "seconds", "cause"),
    [
        (None, torch.zeros(3), 1, "starts has shape"),
        (lambda x: x[..., 0], torch.zeros(3, 2), 1, "policy returned shape"),
        (None, torch.zeros(2), 1e12, "at most"),
    ],
)
def test_an_invalid_request_is_refused(policy, initial_states, seconds, cause):
    with pytest.raises(InputError, match=cause):
        simulate(double_integrator(), policy, initial_states, seconds)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_gives_the_same_trajectories():
    initial_states = torch.tensor([[1.0, 2.0]])
    trajectories = [
        simulate(pendulum(), lambda x: -x[..., 1:], x, 1) for x in (initial_states, initial_states.cuda())
    ]
    torch.testing.assert_close(trajectories[0].states, trajectories[1].states.cpu(), atol=1e-3, rtol=1e-3)
