"""Step sizes follow each row's trajectory, and a diverging row affects no other."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

from ctrl_rl import InputError, System, SystemEnv, simulate
from ctrl_rl.dynamics.integrate import advance
from ctrl_rl.tasks.ode import SystemTask

PERIOD = 0.05


def make_scalar_plant(dynamics):
    return System(
        dynamics=dynamics,
        state_cost=lambda x: x.square().sum(-1),
        input_cost=1,
        state_bounds=([-1], [1]),
        input_bounds=(-1, 1),
        control_period=PERIOD,
    )


STIFFENING = make_scalar_plant(lambda x, u: u - x**7)
"""Its rate is 7 per second on the boundary of state_bounds, and 4,000 at 2.9."""
EXPLODING = make_scalar_plant(lambda x, u: u + x**3)


def solve_stiffening(initial_state, seconds):
    return initial_state / (1 + 6 * seconds * initial_state**6) ** (1 / 6)


@settings(max_examples=15)
@given(st.lists(st.floats(-8, 8), min_size=1, max_size=4), st.sampled_from([torch.float32, torch.float64]))
def test_states_outside_the_bounds_follow_the_closed_form(values, dtype):
    x = torch.tensor(values, dtype=dtype)[:, None]
    trajectory = simulate(STIFFENING, None, x, 2 * PERIOD)
    assert not trajectory.diverged.any()
    torch.testing.assert_close(trajectory.states[-1], solve_stiffening(x, 2 * PERIOD), rtol=1e-3, atol=1e-6)


def test_an_ignition_far_outside_the_bounds_agrees_with_an_implicit_solver():
    def dynamics(x):
        fuel, temperature = x.unbind(-1)
        reaction = fuel * temperature.exp()
        return torch.stack([-reaction, 8 * reaction - temperature], -1)

    system = System(dynamics=dynamics, state_bounds=([0, -1], [1, 1]), control_period=PERIOD)
    initial_state = torch.tensor([1.0, 0.5], dtype=torch.float64)
    trajectory = simulate(system, None, initial_state, 0.5)

    def compute_rate(_, augmented):
        state = torch.tensor(augmented[:2])
        return [*dynamics(state), system.state_cost(state)]

    expected = solve_ivp(
        compute_rate, (0, 0.5), [*initial_state, 0], "Radau", trajectory.times, rtol=1e-8, atol=1e-10
    ).y.T
    assert expected[:, 1].max() > 7
    np.testing.assert_allclose(trajectory.states, expected[:, :2], atol=5e-3)
    assert trajectory.cost.item() == pytest.approx(expected[-1, 2], rel=2e-3)


def test_the_env_and_both_training_simulators_subdivide_their_steps():
    states = torch.tensor([[2.9], [0.5], [-2.0]])
    expected = solve_stiffening(states, PERIOD)
    task = SystemTask(STIFFENING)
    seed = np.random.SeedSequence(0)
    host_envs = task.make_vec_env(3, seed)
    host_envs.observation[:] = states
    device_envs = task.make_vec_env(3, seed, simulator="torch", device=torch.device("cpu"))
    device_envs.observation[:] = states
    for envs in (host_envs, device_envs):
        transitions = envs.step(torch.zeros(3, 1))
        assert not transitions.ended.any()
        torch.testing.assert_close(transitions.next_observation, expected, rtol=1e-3, atol=0)

    env = SystemEnv(STIFFENING)
    env.reset(options={"state": [2.9]})
    assert env.step(np.zeros(1))[0] == pytest.approx(expected[0].numpy(), rel=1e-3)


@pytest.mark.parametrize("method", ["rk4", "dopri5"])
def test_a_finite_escape_time_is_reported_for_its_row(method):
    """ẋ = x³ escapes at t = 1/(2x₀²)."""
    x = torch.tensor([[[0.5], [1.5]], [[math.nan], [-0.9]]], dtype=torch.float64)
    trajectory = simulate(EXPLODING, None, x, 0.4, method=method)
    assert trajectory.diverged.tolist() == [[False, True], [True, False]]
    assert trajectory.cost.isinf().equal(trajectory.diverged)
    assert trajectory.states[:, 0, 1, 0].isnan().equal(trajectory.times > 1 / (2 * 1.5**2))
    survivors = x[~trajectory.diverged]
    expected = survivors / (1 - 0.8 * survivors**2).sqrt()
    torch.testing.assert_close(trajectory.states[-1][~trajectory.diverged], expected, rtol=1e-4, atol=0)


def test_a_row_that_the_policy_refuses_does_not_abort_the_batch():
    def policy(x):
        assert x.shape == (5, 1)
        if not (x.abs() < 2).all():
            raise InputError("The observation is out of range.")
        return -x

    x = torch.tensor([[0.3], [1.9], [-0.6], [2.5], [0.1]])
    trajectory = simulate(EXPLODING, policy, x, 0.3)
    assert trajectory.diverged.tolist() == [False, True, False, True, False]
    expected = simulate(EXPLODING, lambda x: -x, x[::2], 0.3)
    torch.testing.assert_close(trajectory.states[:, ::2], expected.states)


def test_an_error_that_no_row_causes_is_raised():
    def policy(x):
        raise InputError("The observation has the wrong size.")

    with pytest.raises(InputError, match="wrong size"):
        simulate(EXPLODING, policy, torch.zeros(3, 1), 0.1)


def test_a_diverging_row_does_not_change_the_gradient_of_the_others():
    def compute_gradient(x):
        gain = torch.tensor(0.5, requires_grad=True)
        trajectory = simulate(EXPLODING, lambda x: -gain * x, torch.tensor(x), 0.3)
        return torch.autograd.grad(trajectory.cost[~trajectory.diverged].sum(), gain)[0].item()

    assert compute_gradient([[0.5], [3.0], [-1.1]]) == pytest.approx(compute_gradient([[0.5], [-1.1]]))


def test_subdivided_steps_have_the_gradient_of_the_closed_form():
    x = torch.tensor([[0.5], [1.8]], dtype=torch.float64, requires_grad=True)
    actual = torch.autograd.grad(advance(STIFFENING, x, torch.zeros_like(x), PERIOD)[0].sum(), x)
    expected = torch.autograd.grad(solve_stiffening(x, PERIOD).sum(), x)
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-3)


def test_an_unknown_method_is_refused():
    with pytest.raises(InputError, match="method must name"):
        simulate(EXPLODING, None, torch.zeros(1), 0.1, method="rk5")
