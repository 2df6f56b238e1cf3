"""The gradient form of the HJB loss, against closed forms on linear plants."""

import numpy as np
import pytest
import torch
from scipy.linalg import solve_discrete_lyapunov

from ctrl_rl import InputError
from ctrl_rl.dynamics.riccati import linearize
from ctrl_rl.rl.losses.base import RolloutContext
from ctrl_rl.rl.losses.costates import compute_gradient
from ctrl_rl.rl.losses.fitted_model import FittedModel
from ctrl_rl.tasks.registry import make_task
from ctrl_rl.tasks.transitions import Transitions
from fixtures import Aim, double_integrator, make_trainer, run_training_steps

GRADIENT_LOSS = {"hjb.form": "slope", "hjb.weight": 1, "hjb.fraction": 0.5}


def compute_cost_matrix(system, gamma):
    """Return P, such that xᵀPx is the discounted cost of the undiscounted LQR."""
    model = linearize(system, 0.1)
    _, K = model.solve()
    closed_loop = model.A - model.B @ K
    P = solve_discrete_lyapunov(gamma**0.5 * closed_loop.T, model.Q + K.T @ model.R @ K)
    return torch.tensor(P).float()


def test_the_fitted_model_has_the_jacobians_of_a_wrapping_step_and_ignores_nonsmooth_steps():
    torch.manual_seed(0)
    task = make_task("pendulum")
    batch = Transitions(torch.zeros(3000, Transitions.width(2, 1)), 2)
    batch.observation.uniform_(-np.pi, np.pi)
    batch.action.uniform_(-1, 1)

    def step(x, u):
        return torch.stack([0.2 * x[:, 1], x[:, 0].sin() + u[:, 0] * x[:, 0].cos()], 1), -u[:, 0].square()

    def compute_jacobians(function):
        inputs = (batch.observation[:200] * 0.8, batch.action[:200] * 0.8)
        return torch.autograd.functional.jacobian(
            lambda x, u: tuple(y.sum(0) for y in function(x, u)), inputs
        )

    change, reward = step(batch.observation, batch.action)
    batch.next_observation.copy_(task.system.wrap(batch.observation + change))
    batch.reward.copy_(reward)
    batch.smooth[100:] = 1
    batch.reward[:100] = 1e3
    model = FittedModel(task)
    model.fit(batch)
    torch.testing.assert_close(compute_jacobians(model), compute_jacobians(step), atol=0.1, rtol=0)


@pytest.fixture(scope="module")
def lqr_rollout():
    """An agent that holds one rollout of the LQR, and that policy's discounted cost matrix."""
    system = double_integrator(input_bounds=(-50, 50))
    settings = {"steps": 10**6, "compile": False, "envs": 64, "gamma": 0.9, "lqr.trust": 0}
    settings |= {"ppo.noise_scale": 0.003, "ppo.horizon": 48, "ppo.critic_warmup": 0}
    trainer = make_trainer(system, **GRADIENT_LOSS | settings)
    trainer.agent.policy.residual[-1].weight.data.zero_()
    trainer.agent.update_actor = lambda *_: None
    return run_training_steps(trainer, 48), compute_cost_matrix(system, 0.9)


def estimate_costates(agent, value, lam):
    """Return the costates and advantages of the agent's rollout, with `value` in place of its critic."""
    context = RolloutContext(agent.rollout, agent.policy, agent.distribution, value, lam, agent.compiled)
    return agent.auxiliary_losses["hjb"].make_rollout_estimator(context)(torch.zeros(agent.sample_count))


@pytest.mark.parametrize(("lam", "critic_factor"), [(0.0, 1.0), (0.7, 1.0), (1.0, 2.0)])
def test_costates_are_the_true_gradients_given_the_true_critic_or_a_long_trace(
    lam, critic_factor, lqr_rollout
):
    agent, P = lqr_rollout
    indices = slice(320, 640)
    costates, _ = estimate_costates(agent, lambda x: -critic_factor * (x @ P * x).sum(-1), lam)
    expected = -2 * agent.rollout.get_samples(indices).observation @ P
    assert (costates[indices] - expected).norm() < 0.1 * expected.norm()


def test_the_advantage_from_gradients_is_the_td_error_of_the_true_critic(lqr_rollout):
    agent, P = lqr_rollout
    batch = agent.rollout.get_samples()

    def compute_value(x):
        return -(x @ P * x).sum(-1)

    _, actual = estimate_costates(agent, compute_value, 0.0)
    expected = batch.reward + 0.9 * compute_value(batch.next_observation) - compute_value(batch.observation)
    assert torch.corrcoef(torch.stack([actual, expected]))[0, 1] > 0.85


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "algo_settings"),
    [("ppo", {"noise_scale": 0.2, "epochs": 8}), ("ddpg", {"polyak": 0.2})],
    ids=["ppo", "ddpg"],
)
def test_the_gradient_loss_reduces_the_error_of_the_critics_gradient(algo, algo_settings):
    system = double_integrator()
    x = system.sample_domain(300, np.random.default_rng(0)) / 2
    expected = -2 * x @ compute_cost_matrix(system, 0.8)

    def measure_error(weight):
        settings = {"gamma": 0.8, "lyapunov.critic": False, "episode_steps": 8, "hjb.weight": weight}
        settings[algo] = algo_settings | {"learning_rate": 1e-9, "critic_learning_rate": 0.01}
        agent = run_training_steps(make_trainer(system, algo=algo, steps=1536, **GRADIENT_LOSS | settings))
        return (compute_gradient(agent.value, x) - expected).norm()

    assert measure_error(3) < 0.7 * measure_error(1e-9)


def test_a_task_with_no_smooth_step_still_learns_from_sampled_advantages():
    settings = {"steps": 2000, "ppo.epochs": 6, "ppo.learning_rate": 0.01}
    policy = run_training_steps(make_trainer(Aim, **GRADIENT_LOSS | settings)).policy
    assert policy(torch.tensor([1e4 + 1, 7])).tolist() == pytest.approx([5, 0], abs=0.1)


def test_the_td_form_converges_to_the_residual_form_as_the_control_period_shrinks():
    def compute_loss(period, form):
        trainer = make_trainer("pendulum", control_period=period, gamma=1 - period, hjb={"form": form})
        batch = trainer.vec_env.step(torch.ones(8, 1))
        loss = trainer.agent.auxiliary_losses["hjb"]
        return loss(lambda x: x.sin().sum(-1), torch.tensor(1.0), batch).item()

    def compute_log_ratio(period):
        return abs(np.log(compute_loss(period, "residual") / compute_loss(period, "td")))

    assert 0 < compute_log_ratio(0.01) < compute_log_ratio(0.1) / 4


def test_the_advantage_rate_refuses_the_gradient_loss():
    with pytest.raises(InputError, match="advantage_rate"):
        make_trainer("pendulum", algo="ddpg", ddpg={"advantage_rate": True}, **GRADIENT_LOSS)
