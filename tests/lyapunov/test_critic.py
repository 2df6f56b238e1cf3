"""Φ in the critic, and the Φ-greedy base action."""

import logging

import pytest
import torch
from scipy.optimize import minimize_scalar

from ctrl_rl import InputError
from ctrl_rl.lyapunov.critic import ResidualHead
from fixtures import Clock, double_integrator, make_trainer, run_training_steps, same_weights


def test_with_no_residual_the_value_falls_as_phi_rises_for_any_coefficient():
    head = ResidualHead(torch.nn.Linear(3, 1)).requires_grad_(False)
    head.residual.weight.zero_()
    for log_coefficient in (-2.0, 0.0, 1.0):
        head.log_coefficient.fill_(log_coefficient)
        head.residual.bias.zero_()
        assert head(torch.zeros(3, 2), torch.tensor([0.0, 1.0, 2.0])).diff().max() < 0


def test_the_base_action_minimizes_the_input_cost_plus_phi_after_the_step():
    regulator = make_trainer(double_integrator(), algo="lqr").agent.problem.base_action
    x = torch.tensor([0.7, -0.2])

    def compute_cost(u):
        return 0.1 * u**2 + regulator.compute_next_value(x, torch.tensor([u]).float()).item()

    optimum = minimize_scalar(compute_cost)
    assert regulator(x).action.item() == pytest.approx(optimum.x, abs=5e-3)
    assert regulator.compute_value(x).item() == pytest.approx(
        optimum.fun + 0.1 * x.square().sum().item(), rel=1e-4
    )


def test_the_units_of_phi_do_not_matter():
    small, large = (
        run_training_steps(make_trainer("pendulum", steps=256, phi=lambda x, k=k: k * x.square().sum(-1)))
        for k in (1, 2**20)
    )
    assert same_weights(small.critic.heads, large.critic.heads)


def test_a_network_given_as_phi_is_not_modified():
    class Quadratic(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).square().sum(-1)

    phi = Quadratic(2, 2)
    weight = phi.weight.detach().clone()
    run_training_steps(make_trainer("pendulum", algo="ddpg", steps=256, phi=phi))
    assert torch.equal(phi.weight, weight)
    assert phi.weight.requires_grad


def test_phi_in_ddpgs_critic_depends_on_the_action():
    lyapunov = make_trainer("double-pendulum-recovery", algo="ddpg").agent.problem.lyapunov
    upright = torch.tensor([0, 0, 0, 1, 1, 0, 0, 0, 0.0])
    assert lyapunov(upright, torch.zeros(1)) == 0
    assert lyapunov(upright, torch.ones(1)) > 0


@pytest.mark.parametrize(
    ("phi", "message"), [(lambda x: -x.square().sum(-1), "never negative"), (lambda x: x.square(), "shape")]
)
def test_an_invalid_phi_is_refused(phi, message):
    with pytest.raises(InputError, match=message):
        make_trainer("pendulum", phi=phi)


def test_an_env_without_phi_gets_one_warning_and_the_hjb_loss(caplog):
    with caplog.at_level(logging.WARNING):
        agent = run_training_steps(make_trainer(Clock, steps=128))
    assert caplog.messages == ["This task has no Φ, so the HJB loss alone is used; pass phi to give it one."]
    assert agent.metrics()["hjb_loss"] > 0
    assert "phi_coefficient" not in agent.metrics()
