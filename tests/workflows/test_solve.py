import numpy as np
import pytest
import torch

import ctrl_rl
from ctrl_envs import exact, swingup
from ctrl_rl import InputError, LogCosine
from ctrl_rl.cli import main
from ctrl_rl.lyapunov.prior import SystemPrior
from ctrl_rl.runs.run import Run
from ctrl_rl.tasks.ode import SystemTask
from fixtures import (
    FILE,
    double_integrator,
    make_trainer,
    quick_solve,
    quick_train,
    run_training_steps,
    same_weights,
)

PLANT = f"{FILE}:double_integrator"
SHORT_SOLVE = {"strategy": "rollouts", "effort": 0.01, "width": 8}


@pytest.fixture(scope="module")
def solved(tmp_path_factory):
    directory = tmp_path_factory.mktemp("solve") / "run"
    assert main(["solve", PLANT, "--out", str(directory), "--threads", "1"]) == 0
    return Run(directory)


def test_a_solve_fills_an_ordinary_run_directory(solved):
    summary = solved.summary
    x = np.array([0.5, -0.2])
    assert summary["converged"]
    assert summary["cost"] == pytest.approx(summary["lqr_cost"], rel=1e-4)
    assert solved.controller(x) == pytest.approx(-x[0] - 3**0.5 * x[1], abs=1e-5)
    assert (
        ctrl_rl.evaluate(solved)["return_mean"] == summary["return_mean"] == solved.metrics[-1]["eval_return"]
    )
    assert solved.report_file.read_text("utf-8").count("<img") == 2
    with pytest.raises(InputError, match="already holds a run"):
        quick_solve(PLANT, out=solved.path)


@pytest.mark.slow
def test_its_config_repeats_it_and_a_kill_while_writing_is_resumed(solved, tmp_path):
    repeated = ctrl_rl.train(out=tmp_path, config=solved.config_file, progress=False)
    repeated.summary_file.unlink()
    repeated.controller_file.unlink()
    assert (
        ctrl_rl.resume(repeated, progress=False).controller_file.read_bytes()
        == solved.controller_file.read_bytes()
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64, torch.float32, torch.float64])
@pytest.mark.parametrize("batch", [(), (0,), (3, 4), (3, 2000)])
def test_the_functions_take_any_batch_shape_and_precision(solved, dtype, batch):
    solution = ctrl_rl.load_solution(solved)
    library = torch if isinstance(dtype, torch.dtype) else np
    x = library.ones((*batch, 2), dtype=dtype)
    value = solution.cost_to_go(x)
    action = solution.policy(x)
    assert (value.shape, action.shape, value.dtype, action.dtype) == (batch, (*batch, 1), dtype, dtype)
    np.testing.assert_allclose(value, 2 + 2 * 3**0.5, rtol=1e-6)
    with pytest.raises(InputError, match="must have or end in"):
        solution.policy(x[..., :1])


@pytest.mark.parametrize(
    "system",
    [
        swingup.acrobot().replace(input_cost=LogCosine(0.1), input_bounds=(-0.84, 12)),
        exact.converse(3).replace(input_cost=[[1, 0.3], [0.3, 1]], input_bounds=([-1, -np.inf], [0.3, 2])),
        exact.stochastic_lq().replace(dynamics=lambda x, u: torch.cat([x[..., 1:], u + u**3], -1)),
    ],
    ids=["angles", "coupled inputs", "not affine"],
)
@pytest.mark.usefixtures("short_verdict")
@pytest.mark.slow
def test_the_controller_and_the_loaded_solution_are_the_solvers(system, tmp_path):
    solution = quick_solve(system, out=tmp_path, solver=SHORT_SOLVE)
    x = system.sample_domain(50, np.random.default_rng(0))
    actions = Run(tmp_path).controller(x)
    np.testing.assert_allclose(actions, solution.policy(x), atol=2e-3, rtol=1e-3)
    assert (actions >= system.input_bounds[0]).all()
    assert (actions <= system.input_bounds[1]).all()
    assert torch.equal(ctrl_rl.load_solution(tmp_path, system).policy(x), solution.policy(x))
    with pytest.raises(InputError, match="Python object"):
        ctrl_rl.load_solution(tmp_path)
    with pytest.raises(InputError, match="has changed"):
        ctrl_rl.load_solution(tmp_path, system.replace(state_cost=lambda x: 1.001 * system.state_cost(x)))


def mass_matrix_dynamics(x, u):
    """As roboticists write it: by assignment, a solve and an inverse. The first pivot is zero at the goal."""
    matrix = x.new_zeros(*x.shape[:-1], 2, 2)
    matrix[..., 0, 0] = x[..., 0].sin() / 2
    matrix[..., 0, 1] = 1
    matrix[..., 1, 0] = 2 + x[..., 1].cos()
    forces = torch.stack([u[..., 0], x[..., 1]], -1)
    return torch.linalg.solve(matrix, forces) + (torch.linalg.inv(matrix) @ forces[..., None])[..., 0]


@pytest.mark.usefixtures("short_verdict")
@pytest.mark.slow
def test_a_plant_that_solves_with_its_mass_matrix_is_exported(tmp_path):
    system = double_integrator(dynamics=mass_matrix_dynamics)
    solution = quick_solve(system, out=tmp_path, solver=SHORT_SOLVE)
    x = system.sample_domain(50, np.random.default_rng(0))
    np.testing.assert_allclose(Run(tmp_path).controller(x), solution.policy(x), atol=1e-4)


@pytest.mark.usefixtures("short_verdict")
@pytest.mark.slow
def test_a_plant_that_cannot_be_exported_is_named_and_its_solution_kept(tmp_path):
    system = double_integrator(dynamics=lambda x, u: torch.stack([x[..., 1], u[..., 0] * x[..., 0].i0()], -1))
    with pytest.raises(InputError, match=r"cannot be written as ONNX.*i0"):
        quick_solve(system, out=tmp_path, solver=SHORT_SOLVE)
    assert ctrl_rl.load_solution(tmp_path, system).cost_to_go(np.ones(2)) > 0


@pytest.mark.slow
def test_the_command_fails_when_it_has_not_converged(tmp_path, capsys):
    assert main(["solve", PLANT, "--out", str(tmp_path), "--control-period", "2", "--threads", "1"]) == 1
    assert "has not converged" in capsys.readouterr().err
    assert not Run(tmp_path).summary["converged"]


def test_only_equations_are_solved(tmp_path):
    with pytest.raises(InputError, match="equations"):
        quick_solve("Hopper-v5", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def make_heavier_plant():
    return double_integrator(dynamics=lambda x, u: torch.stack([x[..., 1], u[..., 0] / 2], -1))


@pytest.mark.parametrize("algo", ["lqr", "ppo", "ddpg"])
def test_learning_starts_from_the_nominal_policy_and_phi(solved, algo):
    settings = {} if algo == "lqr" else {"steps": 256}
    agent = make_trainer(make_heavier_plant(), algo=algo, solution=solved.path, **settings).agent
    solution = ctrl_rl.load_solution(solved)
    x = torch.tensor([[0.5, -0.2], [1.0, 1.0]])
    torch.testing.assert_close(agent.policy(x), solution.policy(x), atol=0.1, rtol=0)
    torch.testing.assert_close(agent.problem.lyapunov.phi(x), solution.cost_to_go(x))


@pytest.mark.parametrize("algo", ["ppo", "ddpg"])
def test_learning_changes_neither_the_solution_nor_the_action_at_a_trusted_goal(solved, algo):
    agent = run_training_steps(
        make_trainer(make_heavier_plant(), algo=algo, solution=solved.path, steps=512, lqr={"trust": 0.3})
    )
    assert same_weights(agent.problem.base_action.function, ctrl_rl.load_solution(solved).make_function())
    assert agent.policy(torch.zeros(1, 2)).item() == 0


def test_ddpgs_prior_cache_matches_the_solution_after_the_replay_wraps_and_after_restoring(solved):
    settings = {"algo": "ddpg", "solution": solved.path, "steps": 400, "ddpg.replay_size": 80}
    first = make_trainer(make_heavier_plant(), **settings)
    second = make_trainer(make_heavier_plant(), **settings)
    second.agent.load_state_dict(run_training_steps(first, 25).state_dict())
    second.step(25)
    for agent in (first.agent, second.agent):
        indices = torch.arange(80)
        stored = agent.replay.stored
        torch.testing.assert_close(agent.prior_cache.encode(indices), agent.encoder(stored.observation))
        torch.testing.assert_close(
            agent.prior_cache.encode_next(indices), agent.encoder(stored.next_observation)
        )
        psi = agent.problem.lyapunov(stored.observation, stored.action)
        torch.testing.assert_close(agent.prior_cache.get_psi(indices), psi)


@pytest.mark.usefixtures("short_verdict")
@pytest.mark.slow
def test_a_run_on_a_solution_exports_and_resumes_with_that_solution_only(solved, tmp_path):
    solution = ctrl_rl.load_solution(solved)
    run = quick_train(PLANT, tmp_path, solution=solution)
    summary = run.summary
    run.summary_file.unlink()
    with pytest.raises(InputError, match="Pass it again"):
        ctrl_rl.resume(run)
    with pytest.raises(InputError, match="solution has changed"):
        ctrl_rl.resume(run, solution=quick_solve(make_heavier_plant()))
    assert (
        ctrl_rl.resume(run, solution=solved.path, progress=False).summary["return_mean"]
        == summary["return_mean"]
    )


def test_a_solution_of_another_shape_is_refused(solved):
    with pytest.raises(InputError, match="2 states and 1 inputs, but the task has 4"):
        make_trainer("cartpole-mujoco", solution=solved.path)


@pytest.mark.slow
def test_the_constant_that_noise_adds_is_no_part_of_phi():
    solution = quick_solve("stochastic-lq")
    x = torch.tensor([[0.0, 0.0], [1.0, 0.0]])
    assert solution.cost_to_go(x).tolist() == pytest.approx([2.25, 4.75], rel=1e-5)
    phi = SystemPrior(solution, SystemTask(solution.system), 0.3, x).compute_value(x)
    assert phi.tolist() == pytest.approx([0, 2.5], abs=1e-5)


def test_the_range_of_the_states_is_in_the_result_the_summary_and_the_report(solved):
    solution = ctrl_rl.load_solution(solved)
    summary = solved.summary
    # From the corner (1, 1), the optimal trajectory overshoots to 1.23.
    assert 1.02 < summary["state_max"][0] < 1.23
    assert summary["max_excursion"] == solution.verdict.max_excursion > 0.02
    assert f"x[0] reaches {summary['state_max'][0]:.4g} against 1" in repr(solution)
    assert f">{summary['state_max'][0]:.4g}<" in solved.report_file.read_text("utf-8")


@pytest.mark.usefixtures("short_verdict")
@pytest.mark.slow
def test_a_goal_that_float32_cannot_represent_is_exact_in_float64(tmp_path):
    goal = [12.3, 0.0]
    system = double_integrator(
        dynamics=lambda x, u: torch.stack([x[..., 1], u[..., 0] - 0.7], -1),
        state_cost=lambda x: (x - x.new_tensor(goal)).square().sum(-1),
        state_bounds=([11, -1], [13, 1]),
        equilibrium=(goal, 0.7),
    )
    quick_solve(system, out=tmp_path, solver=SHORT_SOLVE)
    solution = ctrl_rl.load_solution(tmp_path, system)
    assert solution.cost_to_go(np.array(goal)) == 0
    assert solution.policy(np.array(goal)) == 0.7
    assert solution.make_policy().double()(torch.tensor([goal], dtype=torch.float64)) == 0.7


def test_the_summary_has_the_statistics_of_the_boundary_states(solved):
    assert solved.summary["boundary_failure_rate"] == 0
    assert solved.summary["boundary_worse_than_lqr_rate"] == 0


def test_a_source_that_is_no_solution_is_refused():
    with pytest.raises(InputError, match="solution must be what solve_hjb returned"):
        make_trainer(PLANT, solution=3)


PLANT_FILE = """
import ctrl_rl

system = ctrl_rl.System(
    dynamics=lambda x, u: x.sin() + 1.0 * u,
    state_cost=lambda x: x.square().sum(-1),
    input_cost=1.0,
    state_bounds=([-1], [1]),
    input_bounds=(-3, 3),
    control_period=0.05,
    episode_seconds=2.0,
)
"""


@pytest.fixture(scope="module")
def region_solve(tmp_path_factory):
    """A Region, its run, and the name of its System."""
    directory = tmp_path_factory.mktemp("region")
    (directory / "plant.py").write_text(PLANT_FILE)
    name = f"{directory / 'plant.py'}:system"
    region = quick_solve(name, out=directory / "run", objective="region", region={"effort": 0.002})
    return region, Run(directory / "run"), name


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "ddpg"])
@pytest.mark.parametrize("is_stored", [True, False])
def test_a_region_is_phi_and_the_base_action_of_a_learner(region_solve, algo, is_stored):
    region, run, name = region_solve
    trainer = make_trainer(name, algo=algo, solution=run.path if is_stored else region, steps=256)
    problem = run_training_steps(trainer).problem
    x = torch.linspace(-1, 1, 12).reshape(3, 4, 1)
    torch.testing.assert_close(problem.lyapunov.phi(x), region.cost_to_go(x))
    torch.testing.assert_close(problem.base_action(x).action, region.policy(x))


@pytest.mark.slow
def test_a_run_on_a_region_is_trained_by_the_command_and_exported(region_solve, tmp_path):
    region, run, name = region_solve
    flags = [
        "--algo",
        "lqr",
        "--solution",
        str(run.path),
        "--threads",
        "1",
        "--evaluation.final-episodes",
        "4",
    ]
    assert main(["train", name, "--out", str(tmp_path / "base"), *flags]) == 0
    x = np.linspace(-1, 1, 9)[:, None]
    np.testing.assert_allclose(Run(tmp_path / "base").controller(x), region.policy(x), atol=1e-5)
    learned = quick_train(name, tmp_path / "learned", solution=run.path)
    assert ctrl_rl.export(learned).growth < 1


@pytest.mark.slow
def test_a_region_is_no_hjb_solution_and_is_refused_once_its_plant_changes(region_solve):
    _, run, _ = region_solve
    with pytest.raises(InputError, match="holds no HJB solution"):
        ctrl_rl.load_solution(run)
    plant_file = run.path.parent / "plant.py"
    plant_file.write_text(PLANT_FILE.replace("1.0 * u", "1.25 * u"))
    try:
        with pytest.raises(InputError, match="has changed"):
            make_trainer("scalar-cubic", solution=run.path)
    finally:
        plant_file.write_text(PLANT_FILE)
