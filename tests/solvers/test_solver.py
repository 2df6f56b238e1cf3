import math

import numpy as np
import pytest
import torch

import ctrl_rl
from ctrl_envs import exact
from ctrl_envs.pendulum import cfvi_pendulum
from ctrl_rl import InputError, System
from ctrl_rl.solvers.hjb.problem import Problem
from ctrl_rl.solvers.hjb.validation import compute_greedy_residual, validate_solution
from fixtures import double_integrator, quick_solve


def compute_relative_error(solution, cost_to_go):
    system = solution.system
    x = (system.sample_domain(2000, np.random.default_rng(1)).double() + torch.tensor(system.goal)) / 2
    return (solution.cost_to_go(x) - cost_to_go(x)).norm() / cost_to_go(x).norm()


@pytest.mark.parametrize(
    "plant", [exact.scalar_cubic, exact.vrabie_lewis, exact.stochastic_lq, exact.converse_2]
)
@pytest.mark.slow
def test_a_smooth_problem_is_solved_to_its_closed_form(plant):
    system = plant()
    solution = quick_solve(system, solver={"effort": 0.4})
    assert solution.converged
    assert solution.outcome.strategy == "collocation"
    assert solution.verdict.boundary_failure_rate == 0
    assert compute_relative_error(solution, system.exact_cost_to_go) < 1e-3
    x = system.sample_domain(100, np.random.default_rng(1)) / 2
    assert (solution.policy(x) - system.exact_policy(x)).abs().max() < 1e-2


def make_converse_problem(discount_rate, sigma):
    """With an offset equilibrium and asymmetric bounds. The state cost makes `cost_to_go` the answer."""

    def cost_to_go(x):
        return (x[..., 0] - 3) ** 2 + (x[..., 0] - 3) ** 4 / 2

    def state_cost(x):
        e = x[..., 0] - 3
        gradient = 2 * e + 2 * e**3
        v = (-gradient / 2).clamp(-0.3, 1)
        return discount_rate * cost_to_go(x) - v**2 - gradient * (v - e) - sigma**2 * (1 + 3 * e**2)

    system = System(
        dynamics=lambda x, u: u - x + 1,
        state_cost=state_cost,
        input_cost=1,
        state_bounds=([1.5], [4.5]),
        input_bounds=(1.7, 3),
        equilibrium=(3, 2),
        discount_rate=discount_rate,
        diffusion=sigma,
    )
    return system, cost_to_go


@pytest.mark.parametrize(("discount_rate", "sigma"), [(0, 0), (1, 0), (0.5, 0.5)])
@pytest.mark.slow
def test_limits_discount_and_noise_on_a_nonlinear_problem(discount_rate, sigma):
    system, cost_to_go = make_converse_problem(discount_rate, sigma)
    solution = quick_solve(system, solver={"effort": 0.3})
    assert solution.converged
    assert compute_relative_error(solution, cost_to_go) < 1e-3


@pytest.mark.slow
def test_rollouts_agree_with_the_closed_form_under_discount_and_noise():
    system, cost_to_go = make_converse_problem(0.5, 0.5)
    solution = quick_solve(system, solver={"strategy": "rollouts", "effort": 0.15, "width": 16})
    assert compute_relative_error(solution, cost_to_go) < 0.1


@pytest.mark.slow
def test_a_plant_that_is_not_affine_is_solved_as_its_affine_equivalent():
    reference = exact.scalar_cubic()
    system = reference.replace(
        dynamics=lambda x, u: u.sinh() - x**3, input_cost=lambda u: u.sinh().square().sum(-1)
    )
    solution = quick_solve(system, solver={"effort": 0.3})
    assert compute_relative_error(solution, reference.exact_cost_to_go) < 1e-3


@pytest.mark.parametrize(("length", "seconds"), [(1e3, 1e-3), (1e-3, 1e4)])
@pytest.mark.slow
def test_the_units_do_not_matter(length, seconds):
    reference = exact.scalar_cubic()
    system = reference.replace(
        dynamics=lambda x, u: length / seconds * reference.dynamics(x / length, 50 * u),
        state_cost=lambda x: reference.state_cost(x / length),
        input_cost=50**2,
        state_bounds=([-2 * length], [2 * length]),
        control_period=0.02 * seconds,
    )
    solution = quick_solve(system, solver={"effort": 0.2})
    assert solution.converged
    assert compute_relative_error(solution, lambda x: seconds * reference.exact_cost_to_go(x / length)) < 1e-3


@pytest.mark.slow
def test_without_phi_the_positive_solution_is_found():
    system = exact.double_integrator()
    solution = quick_solve(system, method="plain", solver={"effort": 0.3})
    assert solution.outcome.history[0]["collocation_error"] > 0.1
    assert compute_relative_error(solution, system.exact_cost_to_go) < 1e-3


@pytest.mark.slow
def test_the_pendulum_swings_up_where_lqr_cannot():
    solution = quick_solve(cfvi_pendulum(), solver={"effort": 0.25})
    trajectory = ctrl_rl.simulate(solution.system, solution.policy, torch.tensor([math.pi, 0.0]), 6)
    assert solution.converged
    assert solution.verdict.lqr_lost > 0.2
    assert trajectory.states[-1].abs().max() < 0.05
    assert trajectory.cost < 34


@pytest.mark.slow
def test_unstabilizable_initial_states_are_reported(caplog):
    """ẋ = x + u with |u| ≤ 1 diverges beyond |x| = 1, which is half of the domain."""
    system = exact.scalar_cubic().replace(dynamics=lambda x, u: x + u, input_bounds=(-1, 1))
    solution = quick_solve(system, solver={"effort": 0.05})
    assert not solution.converged
    assert 0.35 < solution.verdict.lost < 0.55
    assert "NOT CONVERGED" in repr(solution)
    assert "has not converged" in caplog.text


@pytest.mark.slow
def test_a_control_period_that_destabilizes_the_goal_is_reported():
    assert (
        "unstable at a control_period of 2 s"
        in quick_solve(double_integrator(), control_period=2).outcome.failure_reason
    )


def test_the_verdict_rejects_a_solution_with_zero_residual_that_destabilizes():
    class Spurious(torch.nn.Module):
        def forward(self, x):
            P = x.new_tensor([[-(3**0.5), 1], [1, -(3**0.5)]])
            return (x @ P * x).sum(-1), 2 * x @ P

    problem = Problem(exact.double_integrator())
    verdict = validate_solution(
        problem, Spurious(), problem.sample_states(50, np.random.default_rng(0)), 0.05
    )
    assert verdict.residual < 1e-5
    assert verdict.lost == 1
    assert "fails to reach the goal" in verdict.failure_reason


@pytest.mark.slow
def test_the_reported_costs_are_those_of_a_simulation():
    system = exact.vrabie_lewis()
    solution = quick_solve(system, solver={"effort": 0.2})
    problem = Problem(system)
    initial_states = system.sample_domain(20, np.random.default_rng(0))
    verdict = validate_solution(problem, solution.value, initial_states, 0.02)
    costs = [
        ctrl_rl.simulate(system, policy, initial_states, 15).cost.mean()
        for policy in (solution.policy, problem.lqr_policy)
    ]
    assert [verdict.cost, verdict.lqr_cost] == pytest.approx(list(map(float, costs)), rel=2e-3)
    assert compute_greedy_residual(solution.value, problem.minimizer, initial_states)[0].abs().max() < 0.05


@pytest.mark.slow
def test_torchs_default_precision_and_gradient_mode_do_not_matter(tmp_path):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            system, _ = make_converse_problem(1, 0)
            solution = quick_solve(system, out=tmp_path, solver={"effort": 0.02})
    finally:
        torch.set_default_dtype(torch.float32)
    assert "rollouts_error" in solution.outcome.history[-1]
    assert solution.verdict.lost == 0


@pytest.mark.usefixtures("short_verdict")
@pytest.mark.slow
def test_a_seed_repeats_exactly_and_preserves_the_global_generator():
    state = torch.get_rng_state()
    x = torch.ones(1)
    values = [
        quick_solve("scalar-cubic", seed=seed, solver={"effort": 0.15}).cost_to_go(x) for seed in (0, 0, 1)
    ]
    assert values[0] == values[1] != values[2]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dynamics": lambda x, u: torch.stack([x[..., 0], u[..., 0]], -1)}, "not stabilizable"),
        ({"diffusion": 0.1}, "discount_rate"),
        ({"state_cost": lambda x: (x - 1).square().sum(-1)}, "is 2 at the equilibrium"),
        ({"state_cost": lambda x: x[..., 0] * x[..., 1]}, "negative at"),
        ({"state_cost": lambda x: -(1 - 2 * x.square().sum(-1)).log()}, "not finite at"),
        ({"state_cost": lambda x: 0 * x.sum(-1)}, "nothing to solve"),
        ({"state_bounds": ([1, 1], [2, 2])}, "outside state_bounds"),
    ],
)
def test_a_problem_with_no_solution_is_refused(change, cause):
    with pytest.raises(InputError, match=cause):
        quick_solve(double_integrator(**change))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize(("strategy", "tolerance"), [("collocation", 1e-3), ("rollouts", 0.1)])
def test_a_solve_on_a_gpu_matches_the_closed_form(strategy, tolerance):
    system, cost_to_go = make_converse_problem(0.5, 0.5)
    solution = quick_solve(system, device="cuda", solver={"strategy": strategy, "effort": 0.3})
    assert compute_relative_error(solution, cost_to_go) < tolerance
