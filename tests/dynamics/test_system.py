import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

from ctrl_envs import attraction, quadrotor
from ctrl_envs.pendulum import Pendulum
from ctrl_rl import InputError, LogCosine, System
from ctrl_rl.dynamics.integrate import advance
from ctrl_rl.dynamics.riccati import linearize, linearize_continuous
from ctrl_rl.dynamics.system import wrap_angle
from fixtures import double_integrator, make_trainer


def compute_drift_with_gravity(x, u):
    return torch.stack([x[..., 1], u[..., 0] - 2], -1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dynamics": compute_drift_with_gravity}, r"no equilibrium: dynamics\(x, u\) = \[ 0. -2.\]"),
        ({"dynamics": lambda x, u: np.stack([x[..., 1], np.sin(u[..., 0])], -1)}, "not numpy"),
        ({"dynamics": lambda x, u: torch.stack([x[1], x[0]], -1)}, "returned shape"),
        ({"state_cost": lambda x: x.square()}, "state_cost returned shape"),
        ({"input_cost": 0.0}, "positive definite"),
        ({"state_bounds": ([1, 1], [-1, -1])}, "low < high"),
        ({"equilibrium": ([0, 0], 9)}, "outside input_bounds"),
        ({"angles": [2]}, "angles"),
        ({"input_cost": None}, "needs a state_cost and an input_cost"),
        ({"input_cost": lambda u: u.abs().sum(-1)}, "positive definite Hessian"),
        ({"input_cost": lambda u: (u - 1).square().sum(-1)}, "zero at the equilibrium"),
        ({"input_cost": LogCosine(1), "input_bounds": None}, "finite input_bounds"),
        ({"diffusion": [1, 2, 3]}, "diffusion"),
        ({"control_period": "fast"}, "control_period"),
        ({"episode_seconds": 0}, "episode_seconds must be a positive number"),
        ({"discount_rate": math.nan}, "discount_rate"),
        ({"angles": [True, False]}, "angles must be indices"),
        ({"dynamics": None}, "dynamics must be a function"),
        ({"equilibrium": [0, 0, 0]}, "pair"),
        (
            {"dynamics": compute_drift_with_gravity, "input_bounds": (-1, 1), "equilibrium": (0, None)},
            "No input within",
        ),
    ],
)
def test_an_invalid_system_is_refused(change, cause):
    with pytest.raises(InputError, match=cause):
        double_integrator(**change)


class OptionalInput(torch.nn.Module):
    def forward(self, x, control=None):
        return -x if control is None else control - x


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"dynamics": lambda x, u=0.5: u - x}, "takes the input 'u'"),
        ({"dynamics": lambda x, force: force - x}, "takes the input 'force'"),
        ({"dynamics": OptionalInput()}, "takes the input 'control'"),
        ({"input_bounds": (-1, 1)}, "input_bounds is given"),
        ({"equilibrium": (0, 2.0)}, "equilibrium has the input 2.0"),
    ],
)
def test_an_input_without_an_input_cost_is_refused(arguments, cause):
    with pytest.raises(InputError, match=cause):
        System(**{"dynamics": lambda x: -x, "state_bounds": ([-1], [1])} | arguments)


@pytest.mark.parametrize("dynamics", [lambda x, damping=1.0: -damping * x, torch.neg])
def test_a_default_parameter_or_a_built_in_function_is_no_input(dynamics):
    system = System(dynamics=dynamics, state_bounds=([-1], [1]))
    assert system.input_size == 0
    assert system.dynamics(torch.ones(1), torch.ones(0)).item() == -1


@pytest.mark.parametrize("input_cost", [None, 1.0])
def test_an_input_that_defaults_to_zero_is_used(input_cost):
    system = double_integrator(dynamics=lambda x, u=0.0: u - x, input_cost=input_cost)
    assert system.input_cost.weights.tolist() == [[1]]
    assert system.dynamics(torch.ones(2), torch.tensor([3.0])).tolist() == [2, 2]


def test_state_bounds_sets_the_domain_the_initial_states_the_scale_and_the_termination_bounds():
    system = double_integrator(state_bounds=([-4, -1], [4, 3]), angles=[0])
    assert np.array(system.domain).tolist() == [[-4, -1], [4, 3]]
    assert system.scale.tolist() == [1, 2]
    states = torch.tensor([[100, 7], [0, 7.1], [0, -5], [0, -5.1], [math.nan, 0], [math.inf, 0]])
    assert system.termination_bounds.contains(states).tolist() == [True, False, True, False, False, False]
    expected = system.wrap(torch.tensor(np.random.default_rng(3).uniform([-4, -1], [4, 3], (50, 2)))).float()
    assert system.sample_domain(50, np.random.default_rng(3)).equal(expected)
    np.testing.assert_array_equal(system.sample_initial_states(50, np.random.default_rng(3)), expected)


def test_riccati_tends_to_the_continuous_time_solution():
    P, K = linearize(double_integrator(), 1e-3).solve()
    np.testing.assert_allclose(P, [[3**0.5, 1], [1, 3**0.5]], rtol=2e-3)
    np.testing.assert_allclose(K, [[1, 3**0.5]], rtol=2e-3)


def test_the_discounted_continuous_riccati_solution_is_the_known_one():
    system = double_integrator(state_cost=lambda x: 2.25 * x[..., 0] ** 2 + 3 * x[..., 1] ** 2)
    P, K = linearize_continuous(system).solve_continuous(discount_rate=0.5)
    np.testing.assert_allclose(np.vstack([P, K]), [[2.5, 1], [1, 2], [1, 2]], atol=1e-9)


@pytest.mark.parametrize("plant", [quadrotor.quadrotor, attraction.weak_path_tracking])
def test_the_trim_input_is_found(plant):
    system = plant()
    np.testing.assert_allclose(system.replace(equilibrium=(0, None)).trim, system.trim, atol=1e-7)


@pytest.mark.parametrize("native_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("requested_dtype", [torch.float32, torch.float64])
def test_matrices_of_one_precision_serve_both(native_dtype, requested_dtype):
    A = torch.tensor([[0, 0], [1, 0]], dtype=native_dtype)
    B = torch.tensor([[0, 1]], dtype=native_dtype)
    drift = double_integrator(dynamics=lambda x, u: x @ A + u @ B).dynamics
    result = drift(torch.tensor([[1, 2]], dtype=requested_dtype), torch.tensor([[3]], dtype=requested_dtype))
    assert (result.dtype, result.tolist()) == (requested_dtype, [[2, 3]])


def test_one_number_weights_every_input_that_the_bounds_name():
    system = System(
        dynamics=lambda x, u: u - x,
        state_cost=lambda x: x.square().sum(-1),
        input_cost=2,
        state_bounds=([-1, -1], [1, 1]),
        input_bounds=([0, -math.inf], [1, 3]),
    )
    assert system.input_cost.weights.tolist() == [[2, 0], [0, 2]]


def test_a_plant_that_cannot_be_stabilized_is_refused():
    system = double_integrator(dynamics=lambda x, u: torch.stack([x[..., 0], u[..., 0]], -1))
    with pytest.raises(InputError, match="not stabilizable"):
        linearize(system, 0.1).solve()


def test_the_greedy_action_stabilizes_an_offset_goal_of_a_plant_not_affine_in_u():
    system = double_integrator(
        dynamics=lambda x, u: torch.stack([x[..., 1], u[..., 0] ** 3 - 1], -1),
        state_cost=lambda x: (x[..., 0] - 0.5).square() + x[..., 1].square(),
        equilibrium=([0.5, 0], 1),
    )
    policy = make_trainer(system, algo="lqr").agent.policy
    x = torch.zeros(1, 2)
    for _ in range(150):
        x, _ = advance(system, x, policy(x), 0.1)
    assert [*x[0].tolist(), policy(x).item()] == pytest.approx([0.5, 0, 1], abs=1e-3)


def test_the_pendulum_agrees_with_an_adaptive_solver():
    system = Pendulum().system
    x = torch.tensor([2.0, 3.0]).double()
    u = torch.tensor([1.5]).double()
    reference = solve_ivp(
        lambda _, y: [y[1], 14.715 * math.sin(y[0]) + 4.5], (0, 0.5), x, rtol=1e-11, atol=1e-11
    )
    np.testing.assert_allclose(advance(system, x, u, 0.5)[0], reference.y[:, -1], atol=2e-5)


@given(st.floats(-100, 100))
def test_wrapping_keeps_the_direction(angle):
    wrapped = wrap_angle(torch.tensor(angle, dtype=torch.float64)).item()
    assert abs(wrapped) <= math.pi + 1e-12
    assert [math.sin(wrapped), math.cos(wrapped)] == pytest.approx(
        [math.sin(angle), math.cos(angle)], abs=1e-9
    )
