"""Rewards from Φ, and the kernel T, against sums along trajectories."""

from functools import cache, partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ctrl_rl
from ctrl_rl import InputError
from ctrl_rl.tasks.transitions import Transitions
from fixtures import Clock, Peak, double_integrator, make_trainer, quick_train, run_training_steps

TerminatingClock = partial(Clock, terminates=True)
KERNEL = {"reward.kernel": True}
FAST_ON_POLICY = {"ppo.epochs": 6, "ppo.critic_learning_rate": 0.01}
FAST_OFF_POLICY = {"algo": "ddpg", "ddpg.critic_learning_rate": 0.01}
CRITICS = {
    "ppo-plain": FAST_ON_POLICY | {"lyapunov.critic": False},
    "ppo-residual": FAST_ON_POLICY,
    "ppo-successor": FAST_ON_POLICY | KERNEL,
    "a2c-successor": FAST_ON_POLICY | KERNEL | {"algo": "a2c"},
    "trpo-successor": FAST_ON_POLICY | KERNEL | {"algo": "trpo"},
    "ddpg-plain": FAST_OFF_POLICY | {"ddpg.polyak": 0.3, "lyapunov.critic": False},
    "ddpg-residual": FAST_OFF_POLICY | {"ddpg.polyak": 0.3},
    "ddpg-successor": FAST_OFF_POLICY | KERNEL,
}


def clock_phi(time):
    return (6 - time[..., 0]).square()


@cache
def make_clock_reward(**reward_settings):
    return make_trainer(Clock, phi=clock_phi, gamma=0.9, reward=reward_settings).agent.problem.reward


@settings(max_examples=15)
@given(st.integers(0, 2**31), st.integers(1, 9), st.booleans(), st.booleans())
def test_shaping_and_increments_telescope(seed, length, terminates, bounded):
    torch.manual_seed(seed)
    states = 5 * torch.rand(length + 1, 1)
    batch = Transitions(torch.randn(length, Transitions.width(1, 1)), 1)
    batch.observation.copy_(states[:-1])
    batch.next_observation.copy_(states[1:])
    batch.terminated.zero_()
    batch.terminated[-1] = float(terminates)
    potentials = clock_phi(states[[0, -1]]) / 36
    first, last = (potentials.log1p() if bounded else potentials).tolist()

    shaping = make_clock_reward(shaping=2, bounded=bounded)(batch.rows) - batch.reward
    final_term = 0 if terminates else 0.9**length * last
    assert (shaping @ 0.9 ** torch.arange(length)).item() == pytest.approx(2 * (first - final_term), abs=1e-4)
    increments = make_clock_reward(increment=True, bounded=bounded)(batch.rows)
    assert increments.sum().item() == pytest.approx(first - last, abs=1e-5)


@pytest.mark.parametrize(
    "critic", [pytest.param(name, marks=[pytest.mark.slow] if "ddpg" in name else []) for name in CRITICS]
)
def test_each_critic_learns_the_value_of_the_increment_reward(critic):
    common = {"reward.increment": True, "reward.bounded": False, "gamma": 0.7, "steps": 2000}
    agent = run_training_steps(make_trainer(TerminatingClock, phi=clock_phi, **common | CRITICS[critic]))
    increments = -np.diff((6.0 - np.arange(6)) ** 2) / 36
    expected = [increments[time:] @ 0.7 ** np.arange(5 - time) for time in range(5)]
    assert agent.value(torch.arange(5.0)[:, None]).tolist() == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("algo", ["ppo", "ddpg"])
def test_the_increment_rewards_critic_contains_phi_with_the_coefficient_one(algo):
    trainer = make_trainer(TerminatingClock, algo=algo, phi=clock_phi, steps=256, reward={"increment": True})
    agent = run_training_steps(trainer)
    agent.critic.heads[0].forward = lambda features, psi: torch.zeros_like(psi)
    time = torch.arange(5.0)[:, None]
    torch.testing.assert_close(agent.value(time), torch.log1p(clock_phi(time) / 36))


PENALIZED = {"ppo.learning_rate": 0.01, "ppo.epochs": 6, "reward.action_penalty": 5}


@pytest.mark.slow
def test_the_action_penalty_changes_the_policy():
    agent = run_training_steps(make_trainer(Peak, steps=4000, **PENALIZED))
    assert agent.policy(torch.zeros(1)).item() == pytest.approx(0.1, abs=0.05)  # where 1 = 2·5·a


@pytest.mark.slow
def test_the_action_penalty_is_not_in_the_score(tmp_path):
    run = quick_train(Clock, tmp_path, **PENALIZED)
    assert run.summary["return_mean"] == 5
    assert max(row.get("train_return", 0) for row in run.metrics) == 5


def test_the_action_penalty_is_zero_at_the_trim():
    trainer = make_trainer("quadrotor-payload", reward={"action_penalty": 2})
    batch = trainer.vec_env.step(torch.tensor([9.81 / 4 + 0.5] + [9.81 / 4] * 3).expand(8, 4))
    torch.testing.assert_close(trainer.agent.problem.reward(batch.rows), batch.reward - 0.5)


def test_the_hjb_loss_uses_the_changed_reward_on_a_system():
    trainer = make_trainer(double_integrator(), gamma=1, reward={"increment": True})
    reward = trainer.agent.problem.reward
    batch = trainer.vec_env.step(torch.zeros(8, 1))
    batch.reward.copy_(reward(batch.rows))
    # Without a discount, the value of the increment reward is Φ itself.
    assert trainer.agent.auxiliary_losses["hjb"](reward.compute_potential, batch.reward.std(), batch) < 1e-4


@pytest.mark.parametrize(
    ("reward", "message"), [({"shaping": 1}, "need a Φ"), ({"kernel": True}, "reward.increment alone")]
)
def test_invalid_rewards_are_refused(reward, message):
    with pytest.raises(InputError, match=message):
        make_trainer(Clock, reward=reward)


@pytest.mark.slow
def test_one_fitted_kernel_values_a_controller_under_any_phi(tmp_path):
    system = double_integrator()
    run = quick_train(system, tmp_path, algo="lqr")
    kernel = ctrl_rl.fit_kernel(run, task=system, gamma=0.8, updates=700, episodes=300)
    initial_states = system.sample_domain(100, np.random.default_rng(0)) * 0.7
    states = ctrl_rl.simulate(system, run.controller, initial_states, 5).states.float()
    for phi in (lambda x: x.square().sum(-1), lambda x: (x[..., 0] - 0.2).abs() + x[..., 1].exp()):
        expected = 0.8 ** torch.arange(len(states) - 1) @ -phi(states).diff(dim=0)
        assert (kernel.value(phi, initial_states) - expected).norm() < 0.3 * expected.norm()
    total_probability = kernel.expectation(lambda x: 1 + 0 * x[..., 0], initial_states.numpy())
    assert total_probability == pytest.approx(1, abs=1e-4)
    with pytest.raises(InputError, match="gamma below 1"):
        ctrl_rl.fit_kernel(run, task=system, gamma=1)
    with pytest.raises(InputError, match="gamma"):
        ctrl_rl.fit_kernel(run, task=system, gamma=-1)
    # An lqr run stores no gamma, so the default applies.
    assert (
        ctrl_rl.fit_kernel(run, task=system, updates=1, episodes=2)
        .value(phi, initial_states)
        .isfinite()
        .all()
    )
