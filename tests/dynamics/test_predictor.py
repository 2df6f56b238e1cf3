import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from torch.fx.experimental.proxy_tensor import make_fx

from ctrl_rl import InputError
from ctrl_rl.dynamics.predictor import Predictor
from ctrl_rl.tasks.ode import SystemTask
from fixtures import double_integrator

PERIOD = 0.02


def make_lagged_plant(lag, drive=lambda position, u: u):
    def dynamics(x, u):
        position, rate = x.unbind(-1)
        return torch.stack([rate, (drive(position, u[..., 0]) - rate) / lag], -1)

    return double_integrator(dynamics=dynamics, input_bounds=(-1, 1), control_period=PERIOD)


def sample_states_and_inputs(count):
    values = torch.tensor(np.random.default_rng(1).uniform(-1, 1, (count, 3)))
    return values[:, :2], values[:, 2:]


@pytest.mark.parametrize("lag", [1.0, 2e-2, 2e-3, 1e-4])
def test_a_linear_plant_and_its_input_gradient_match_the_matrix_exponential(lag):
    transition = torch.tensor(expm(PERIOD * np.array([[0, 1, 0], [0, -1 / lag, 1 / lag], [0, 0, 0]]))[:2])
    x, u = sample_states_and_inputs(20)
    predicted = SystemTask(make_lagged_plant(lag)).predict(x, u.requires_grad_())
    torch.testing.assert_close(predicted, torch.cat([x, u], -1) @ transition.T, atol=1e-4, rtol=0)
    [gradient] = torch.autograd.grad(predicted[:, 1].sum(), u)
    assert gradient[:, 0].tolist() == pytest.approx([transition[1, 2].item()] * 20, abs=1e-4)


@pytest.mark.parametrize(
    "system",
    [
        make_lagged_plant(1e-3, lambda position, u: (2 * u).tanh() + (3 * position).sin()),
        make_lagged_plant(1).replace(dynamics=lambda x, u: 100 * (u - x**3)),
    ],
    ids=["stiff at the goal", "stiff away from the goal"],
)
def test_a_nonlinear_stiff_plant_agrees_with_an_implicit_solver(system):
    x, u = sample_states_and_inputs(4)
    predicted = Predictor(system, PERIOD)(x.float(), u.float())
    for state, held_input, actual in zip(x, u, predicted, strict=True):

        def compute_rate(_, y, held_input=held_input):
            return system.dynamics(torch.tensor(y), held_input)

        expected = solve_ivp(compute_rate, (0, PERIOD), state, "Radau", rtol=1e-6).y[:, -1]
        np.testing.assert_allclose(actual, expected, atol=1e-2)


def test_the_prediction_and_its_gradient_can_be_traced():
    predict = Predictor(make_lagged_plant(2e-3, lambda position, u: u + position.sin()), PERIOD)

    def compute_input_gradient(x, u):
        u = u.detach().requires_grad_()
        return torch.autograd.grad(predict(x, u).square().sum(), u)[0]

    x, u = sample_states_and_inputs(6)
    graph = make_fx(compute_input_gradient)(x, u)
    torch.testing.assert_close(graph(-x, u / 2), compute_input_gradient(-x, u / 2))


def test_a_state_where_the_dynamics_are_undefined_gives_finite_values_and_gradients():
    system = make_lagged_plant(2e-3, lambda position, u: u * (position + 2).sqrt())
    u = torch.ones(2, 1, requires_grad=True)
    predicted = Predictor(system, PERIOD)(torch.tensor([[-2.5, 0.0], [0.0, 0.0]]), u)
    [gradient] = torch.autograd.grad(predicted[:, 1].sum(), u)
    assert predicted.isfinite().all()
    assert gradient[:, 0].tolist() == pytest.approx([0, 2**0.5], abs=0.05)


def test_a_plant_that_no_scheme_resolves_is_refused_when_it_is_predicted():
    system = make_lagged_plant(1).replace(
        dynamics=lambda x, u: 2000 * (u - x**3), state_bounds=([-2, -2], [2, 2])
    )
    predict = Predictor(system, PERIOD)
    with pytest.raises(InputError, match="Shorten control_period, or use algo ppo or method plain"):
        predict(*sample_states_and_inputs(2))


def test_another_control_period_gets_its_own_prediction():
    task = SystemTask(make_lagged_plant(PERIOD))
    x = torch.zeros(1, 2)
    u = torch.ones(1, 1)
    assert task.predict(x, u)[0, 1] == pytest.approx(1 - np.exp(-1), abs=1e-4)
    assert task.with_control_period(2 * PERIOD).predict(x, u)[0, 1] == pytest.approx(1 - np.exp(-2), abs=1e-4)


def test_the_hjb_loss_of_a_stiff_plant_takes_the_mean_drift_of_the_step():
    task = SystemTask(make_lagged_plant(2e-3))
    transitions = task.make_vec_env(5, np.random.SeedSequence(0)).step(torch.ones(5, 1))
    expected = (1 - transitions.observation[:, 1]) * (1 - np.exp(-10)) / PERIOD
    torch.testing.assert_close(task.compute_motion(transitions).drift[:, 1], expected, rtol=1e-3, atol=0)
