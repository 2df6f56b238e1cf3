"""The validation, on cost-to-go functions whose closed loops are known."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from ctrl_rl import InputError, System
from ctrl_rl.solvers.hjb.initial_states import InitialStateSampler
from ctrl_rl.solvers.hjb.problem import Problem
from ctrl_rl.solvers.hjb.solver import find_local_instability
from ctrl_rl.solvers.hjb.validation import validate_solution
from fixtures import double_integrator

HOLD_SECONDS = 0.02
INITIAL_STATES = torch.cat([torch.linspace(-1, -0.5, 20), torch.linspace(0.5, 1, 20)])[:, None]


def make_integrator(**changes):
    """ẋ = u at the cost x² + u². Its cost-to-go is x², and the gain k costs x²·(1 + k²)/2k."""
    definition = {
        "dynamics": lambda x, u: u + 0 * x,
        "state_cost": lambda x: x.square().sum(-1),
        "input_cost": 1,
        "state_bounds": ([-1], [1]),
    }
    return System(**definition | changes)


def validate_gains(negative_gain, positive_gain):
    """J = k·x² has the greedy gain k, which here depends on the sign of x."""

    def value(x):
        gain = torch.where(x < 0, negative_gain, positive_gain)
        return (gain * x**2)[:, 0], 2 * gain * x

    return validate_solution(Problem(make_integrator()), value, INITIAL_STATES, HOLD_SECONDS)


def test_the_exact_cost_to_go_passes():
    verdict = validate_gains(1.0, 1.0)
    assert verdict.failure_reason is None
    assert verdict.prediction_error < 1e-3
    assert (verdict.mispredicted_rate, verdict.worse_than_lqr_rate, verdict.bounds_exit_rate) == (0, 0, 0)


def test_prediction_errors_of_opposite_sign_do_not_cancel():
    gains = (0.82, 1.22)
    verdict = validate_gains(*gains)
    errors = [abs(2 * gain**2 / (1 + gain**2) - 1) for gain in gains]
    assert verdict.prediction_error == pytest.approx(sum(errors) / 2, rel=0.03)
    assert abs(verdict.prediction_bias) < 0.01
    assert "off the realized cost" in verdict.failure_reason


def test_a_cost_to_go_that_is_too_high_everywhere_fails():
    verdict = validate_gains(1.13, 1.13)
    assert verdict.prediction_bias == pytest.approx(1 - 2 * 1.13**2 / (1 + 1.13**2), rel=0.03)
    assert "12% off the realized cost" in verdict.failure_reason


def test_a_policy_that_is_worse_than_lqr_from_half_of_the_initial_states_fails():
    verdict = validate_gains(1.0, 2.0)
    assert verdict.worse_than_lqr_rate == verdict.mispredicted_rate == 0.5
    assert "more than LQR from 50.0%" in verdict.failure_reason


def test_a_policy_that_is_worse_than_lqr_only_from_the_boundary_fails():
    """The gain is 3 beyond x = 0.9, so the cost from x = 1 is 0.81 + 0.19·5/3 against LQR's 1."""

    def value(x):
        gain = torch.where(x > 0.9, 3.0, 1.0)
        return (gain * x**2)[:, 0], 2 * gain * x

    arguments = (Problem(make_integrator()), value, 0.8 * INITIAL_STATES, HOLD_SECONDS)
    assert validate_solution(*arguments).failure_reason is None
    verdict = validate_solution(*arguments, boundary_states=torch.tensor([[-1.0], [1.0]]))
    assert verdict.worse_than_lqr_rate == 0
    assert verdict.boundary_worse_than_lqr_rate == 0.5
    assert "50.0% of the initial states on the boundary" in verdict.failure_reason


def test_a_boundary_state_that_no_input_can_stabilize_is_reported_and_accepted():
    """ẋ = x + u diverges beyond x = 0.99 at u ≥ −0.99. Below x = 0.4, LQR is feasible and optimal."""
    problem = Problem(make_integrator(dynamics=lambda x, u: x + u, input_bounds=(-0.99, 5)))
    boundary_states = torch.tensor([[-1.0], [1.0]])
    value = problem.make_value(4, 1)
    verdict = validate_solution(problem, value, 0.4 * INITIAL_STATES, HOLD_SECONDS, boundary_states)
    assert verdict.boundary_failure_rate == 0.5
    assert verdict.failure_reason is None


@pytest.mark.parametrize(("state_size", "expected_corner_count"), [(2, 4), (5, 32), (12, 32)])
def test_boundary_states_are_distinct_corners_and_points_on_faces(state_size, expected_corner_count):
    low = np.full(state_size, -1.0)
    high = np.arange(1.0, state_size + 1)
    system = make_integrator(input_cost=np.ones(state_size), state_bounds=(low, high))
    states = InitialStateSampler(Problem(system), np.random.default_rng(0)).sample_boundary_states(64).numpy()
    is_at_bound = (states == low) | (states == high)
    assert ((states >= low) & (states <= high)).all()
    assert is_at_bound.any(1).sum() == 64
    assert len(np.unique(states[is_at_bound.all(1)], axis=0)) == expected_corner_count


def test_a_passing_candidate_ranks_before_a_cheaper_one_that_fails():
    passing = validate_gains(1.0, 1.0)
    assert passing.rank < replace(passing, cost=passing.cost / 2, mispredicted_rate=0.5).rank


def test_the_excursion_is_that_of_the_closed_form():
    """From (1, 1), the optimal position is exp(−√3·t/2)·(cos(t/2) + (2 + √3)·sin(t/2))."""
    problem = Problem(double_integrator())
    value = problem.make_value(4, 1)
    verdict = validate_solution(problem, value, torch.tensor([[1.0, 1.0], [0.5, 0.0]]), 0.01)
    times = torch.linspace(0, 2, 2000)
    position = (-math.sqrt(3) * times / 2).exp() * (
        (times / 2).cos() + (2 + math.sqrt(3)) * (times / 2).sin()
    )
    assert verdict.bounds_exit_rate == 0.5
    assert verdict.state_max == pytest.approx([position.max().item(), 1], abs=5e-3)
    assert verdict.max_excursion == pytest.approx(position.max().item() - 1, abs=5e-3)


def test_a_discount_does_not_hide_a_trajectory_that_stalls(monkeypatch):
    """Beyond x = 0.4 the input has no effect, and J = x²/ρ is the true discounted cost."""
    monkeypatch.setattr("ctrl_rl.solvers.hjb.validation.MAX_STEPS", 200)
    system = make_integrator(dynamics=lambda x, u: u * (x < 0.4), discount_rate=1.0)
    riccati_gain = (math.sqrt(5) - 1) / 2

    def value(x):
        gain = torch.where(x < 0.4, riccati_gain, 1.0)
        return (gain * x**2)[:, 0], 2 * gain * x

    verdict = validate_solution(Problem(system), value, INITIAL_STATES, 0.05)
    assert verdict.lost == 0.5
    assert "fails to reach the goal" in verdict.failure_reason


def test_a_plant_that_is_stiff_outside_the_bounds_does_not_fail_by_integration_error():
    problem = Problem(make_integrator(dynamics=lambda x, u: u - x**7))
    verdict = validate_solution(problem, problem.make_value(4, 1), 4 * INITIAL_STATES, HOLD_SECONDS)
    assert verdict.lost == verdict.lqr_lost == 0


def make_unicycle(discount_rate):
    def dynamics(x, u):
        speed, turn_rate = u.unbind(-1)
        return torch.stack([speed * x[..., 2].cos(), speed * x[..., 2].sin(), turn_rate], -1)

    return make_integrator(
        dynamics=dynamics, input_cost=[1, 1], state_bounds=(-1, [1, 1, 1]), discount_rate=discount_rate
    )


def test_an_unstabilizable_plant_is_refused_without_advising_a_discount():
    with pytest.raises(InputError, match="not stabilizable") as error:
        Problem(make_unicycle(0))
    assert "discount" not in str(error.value)


@pytest.mark.parametrize(
    ("system", "cause"),
    [
        (make_unicycle(0.5), "not stabilizable"),
        (make_unicycle(0.5).replace(diffusion=0.1), "not stabilizable"),
        (make_integrator(dynamics=lambda x, u: x + 0.1 * u, discount_rate=4), "Lower discount_rate"),
    ],
)
def test_a_discount_does_not_hide_an_unstable_goal(system, cause):
    assert cause in find_local_instability(Problem(system))


def test_a_discounted_plant_with_a_stable_goal_is_accepted():
    assert find_local_instability(Problem(make_integrator(discount_rate=1))) is None
