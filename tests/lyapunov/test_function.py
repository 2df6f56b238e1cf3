"""The protocol of Lyapunov functions, on each of its sources."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.linalg import solve_discrete_are

import ctrl_rl
from ctrl_rl import InputError
from ctrl_rl.deploy.onnx_writer import export_onnx
from ctrl_rl.lyapunov.config import LQRConfig
from ctrl_rl.lyapunov.function import CallableLyapunovFunction, LyapunovFunction
from ctrl_rl.lyapunov.prior import SystemPrior
from ctrl_rl.lyapunov.regulator import Regulator
from ctrl_rl.lyapunov.scaled_phi import ScaledPhi
from ctrl_rl.lyapunov.source import LyapunovSource
from ctrl_rl.solvers.hjb.function import HJBFunction
from ctrl_rl.solvers.hjb.greedy import HamiltonianMinimizer
from ctrl_rl.solvers.hjb.problem import Problem
from ctrl_rl.solvers.roa.config import RegionConfig
from ctrl_rl.solvers.roa.solver import make_networks
from ctrl_rl.tasks.ode import SystemTask
from fixtures import double_integrator, make_trainer, run_training_steps

STORED = Path(__file__).parents[1] / "stored" / "format-1"
SYSTEM = double_integrator()
STATES = SYSTEM.sample_domain(64, np.random.default_rng(0))
RICCATI_MATRIX = np.array([[3**0.5, 1], [1, 3**0.5]])


class OptimalQuadratic(LyapunovFunction):
    """A user's source: the cost-to-go of the double integrator, written by hand."""

    has_greedy_action = True

    def compute_value(self, observation, command=None):
        return (observation @ observation.new_tensor(RICCATI_MATRIX) * observation).sum(-1)

    def compute_greedy_action(self, observation, command=None):
        return -observation @ observation.new_tensor(RICCATI_MATRIX[:, 1:])


def make_regulator():
    return Regulator(SystemTask(SYSTEM).equilibrium(), LQRConfig(), STATES)


def make_hjb_function():
    return HJBFunction(Problem(SYSTEM).make_value(4, 1), HamiltonianMinimizer(SYSTEM))


def make_zubov_function():
    value, policy, _ = make_networks(SYSTEM, RegionConfig(width=4), None, learns_policy=True)
    return CallableLyapunovFunction(value, policy)


@pytest.fixture(
    scope="module", params=[make_regulator, make_hjb_function, make_zubov_function, OptimalQuadratic]
)
def source(request):
    return LyapunovSource(SYSTEM, request.param())


def test_the_value_is_zero_at_the_goal_and_decreases_under_the_greedy_action(source):
    function = source.make_function(dtype=torch.float64)
    x = 0.1 * STATES.double()
    assert function.compute_value(0 * x).abs().max() == 0
    assert function.compute_value(x).min() > 0
    drift = SYSTEM.dynamics(x, function.compute_greedy_action(x))
    assert (function.compute_gradient(x) * drift).sum(-1).max() < 0


@torch.no_grad()
def test_the_gradient_matches_finite_differences(source):
    function = source.make_function(dtype=torch.float64)
    x = STATES.double()
    step = 1e-6
    offsets = step * torch.eye(2, dtype=torch.float64)
    differences = [
        function.compute_value(x + offset) - function.compute_value(x - offset) for offset in offsets
    ]
    torch.testing.assert_close(function.compute_gradient(x), torch.stack(differences, -1) / (2 * step))


def test_an_empty_command_is_the_same_as_none(source):
    prior = SystemPrior(source, SystemTask(SYSTEM), 0.3, STATES)
    x = STATES.reshape(8, 8, 2)
    command = torch.zeros(8, 8, 0)
    torch.testing.assert_close(prior(x, command), prior(x))
    torch.testing.assert_close(prior.compute_value(x, command), source.cost_to_go(x))
    torch.testing.assert_close(prior.compute_greedy_action(x, command), source.policy(x))
    assert prior(x).features.shape == (8, 8, prior.feature_count)


def test_every_source_guides_a_learner(source):
    problem = run_training_steps(make_trainer(SYSTEM, solution=source, steps=128)).problem
    torch.testing.assert_close(problem.lyapunov.phi(STATES), source.cost_to_go(STATES))
    torch.testing.assert_close(problem.base_action(STATES).action, source.policy(STATES))


@pytest.mark.slow
def test_every_source_is_exported_and_certified(source, tmp_path):
    run = ctrl_rl.train(SYSTEM, out=tmp_path, algo="lqr", solution=source, threads=1, progress=False)
    np.testing.assert_allclose(run.controller(STATES.numpy()), source.policy(STATES.numpy()), atol=1e-5)
    assert ctrl_rl.export(run).growth < 1
    certificate = ctrl_rl.certify(
        SYSTEM, lyapunov=source.cost_to_go, policy=source.policy, threads=1, progress=False
    )
    assert certificate.proven


@pytest.mark.slow
def test_the_exported_prior_keeps_levels_that_are_close_to_zero(tmp_path):
    class GateAndFeatures(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.prior = Regulator(SystemTask(SYSTEM).equilibrium(), LQRConfig(trust=0), 1e-6 * STATES)

        def forward(self, observation):
            output = self.prior(observation)
            return output.residual_gate + output.features[:, :1]

    module = GateAndFeatures()
    controller_file = tmp_path / "controller.onnx"
    controller_file.write_bytes(export_onnx(module, SystemTask(SYSTEM).interface))
    x = torch.cat([torch.zeros(1, 2), 1e-6 * STATES])
    np.testing.assert_allclose(ctrl_rl.Controller.load(controller_file)(x.numpy()), module(x), atol=1e-5)


def test_a_prior_passes_each_observation_its_command():
    class SetpointQuadratic(OptimalQuadratic):
        def compute_value(self, observation, command=None):
            return super().compute_value(observation if command is None else observation - command)

    task = SystemTask(SYSTEM)
    prior = SystemPrior(LyapunovSource(SYSTEM, SetpointQuadratic()), task, 0.3, STATES)
    x = STATES.reshape(8, 8, 2)
    assert prior(x).residual_gate.min() > 0
    assert prior(x, command=x).residual_gate.max() == 0
    assert ScaledPhi(task, None, prior)(x, command=x).max() == 0


def test_the_regulator_is_the_solution_of_the_discrete_riccati_equation():
    period = SYSTEM.control_period
    A = np.array([[1, period], [0, 1]])
    B = np.array([[period**2 / 2], [period]])
    P = solve_discrete_are(A, B, period * np.eye(2), period * np.eye(1))
    x = STATES.numpy()
    np.testing.assert_allclose(make_regulator().compute_value(STATES), (x @ P * x).sum(-1), rtol=1e-4)


def test_a_users_phi_has_a_gradient_and_no_greedy_action():
    function = CallableLyapunovFunction(lambda x: x.square().sum(-1))
    torch.testing.assert_close(function.compute_gradient(STATES), 2 * STATES)
    assert not function.has_greedy_action
    with pytest.raises(InputError, match="no greedy action"):
        function.compute_greedy_action(STATES)


def test_a_prior_loads_the_keys_of_a_solution_in_format_1():
    solution = ctrl_rl.load_solution(STORED / "solved")
    task = SystemTask(solution.system)
    x = solution.system.sample_domain(8, np.random.default_rng(0))
    scaled_phi = ScaledPhi(task, None, SystemPrior(solution, task, 0.3, x))
    for parameter in scaled_phi.parameters():
        parameter.zero_()
    stored = load_file(STORED / "solved" / "checkpoint" / "state.safetensors")
    state = {
        key.replace("value/", "regulator.feedback.value."): tensor
        for key, tensor in stored.items()
        if key.startswith("value/")
    }
    levels = {"unit": 2.0, "regulator.start_level": 3.0, "regulator.trusted_level": 4.0}
    scaled_phi.load_state_dict(state | {key: torch.tensor(level) for key, level in levels.items()})
    torch.testing.assert_close(scaled_phi.phi(x), solution.cost_to_go(x))
    assert scaled_phi.function.initial_level == 3


def test_a_users_module_loads_its_keys_of_format_1_and_ignores_the_unused_prior():
    module = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False), torch.nn.Flatten(0))
    scaled_phi = ScaledPhi(SystemTask(SYSTEM), module, make_regulator())
    state = {"unit": torch.ones(()), "_own_phi.0.weight": torch.ones(1, 2), "regulator.P": torch.eye(2)}
    scaled_phi.load_state_dict(state)
    torch.testing.assert_close(scaled_phi.phi(STATES), STATES.sum(-1))
