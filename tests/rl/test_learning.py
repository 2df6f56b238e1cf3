"""PPO and DDPG on tasks whose values and optimal policies are known."""

from functools import partial

import numpy as np
import pytest
import torch

from ctrl_rl import InputError, System
from ctrl_rl.config.reading import flatten
from ctrl_rl.dynamics.riccati import linearize
from ctrl_rl.runs.run import Run
from ctrl_rl.tabular import LinearQuadraticMDP
from ctrl_rl.workflows.evaluate import score
from ctrl_rl.workflows.job import resolve_train_job
from ctrl_rl.workflows.trainer import Trainer
from fixtures import Aim, Clock, Steady, double_integrator, make_trainer, run_training_steps, same_weights

FAST_LEARNING = {
    "ppo": {"steps": 6000, "ppo.epochs": 6, "ppo.learning_rate": 0.01, "ppo.critic_learning_rate": 0.01},
    "ddpg": {
        "steps": 3000,
        "ddpg.polyak": 0.3,
        "ddpg.learning_rate": 0.01,
        "ddpg.critic_learning_rate": 0.01,
    },
}
INTEGRATOR = System(
    dynamics=lambda x, u: u,
    state_cost=lambda x: x.square().sum(-1),
    input_cost=1,
    state_bounds=([-1], [1]),
    input_bounds=(-2, 2),
    control_period=0.25,
    episode_seconds=5,
)
ppo_and_ddpg = pytest.mark.parametrize("algo", ["ppo", "ddpg"])
ppo_and_slow_ddpg = pytest.mark.parametrize("algo", ["ppo", pytest.param("ddpg", marks=pytest.mark.slow)])


def run_trainer(task, algo, **settings):
    trainer = make_trainer(task, algo=algo, **FAST_LEARNING[algo] | settings)
    run_training_steps(trainer)
    return trainer


def train_on_pendulum(algo, **settings):
    return run_training_steps(make_trainer("pendulum", algo=algo, steps=256, **settings))


@ppo_and_slow_ddpg
def test_the_critic_bootstraps_through_a_time_limit(algo):
    agent = run_trainer(Steady, algo, gamma=0.9).agent
    assert agent.value(torch.zeros(1)).item() == pytest.approx(10, abs=0.3)


@ppo_and_slow_ddpg
def test_the_critic_does_not_bootstrap_through_termination(algo):
    agent = run_trainer(partial(Clock, terminates=True), algo, gamma=0.9).agent
    expected = [(1 - 0.9**remaining_steps) / 0.1 for remaining_steps in (5, 4, 3, 2, 1)]
    assert agent.value(torch.arange(5.0)[:, None]).tolist() == pytest.approx(expected, abs=0.15)


@ppo_and_slow_ddpg
def test_both_extremes_of_offset_action_bounds_are_learned_from_badly_scaled_observations(algo):
    policy = run_trainer(Aim, algo, steps=2000).agent.policy  # Aim asserts that each action is in bounds.
    actions = policy(torch.tensor([[1e4 - 1, 7], [1e4 + 1, 7]]))
    torch.testing.assert_close(actions, torch.tensor([[2.0, -1.0], [5.0, 0.0]]), atol=0.05, rtol=0)


@pytest.mark.slow
@ppo_and_ddpg
def test_the_critic_and_the_hjb_loss_approach_the_optimal_cost_without_a_base_action(algo):
    def compute_mean_cost(trainer):
        scores = score(trainer.agent.policy, trainer.job.task, trainer.config, 50, np.random.SeedSequence(0))
        return -scores.returns.mean()

    system = double_integrator(input_bounds=(-2, 2))
    settings = {"steps": 12_000} if algo == "ppo" else {"ddpg.polyak": 0.05, "ddpg.learning_rate": 0.002}
    trainer = run_trainer(system, algo, gamma=0.97, lyapunov={"base_action": False}, **settings)
    optimal_cost = compute_mean_cost(make_trainer(system, algo="lqr"))
    untrained_cost = compute_mean_cost(make_trainer(system, method="plain"))
    assert compute_mean_cost(trainer) - optimal_cost < 0.05 * (untrained_cost - optimal_cost)


@pytest.mark.slow
@pytest.mark.parametrize("period", [0.1, 0.004])
def test_the_advantage_rate_is_that_of_the_riccati_equation_at_any_control_period(period):
    """For ẋ = u at the cost x² + u², discounted at rate 1, V = −px² and q = −(u + px)² with p = 0.618."""
    settings = {
        "task": INTEGRATOR,
        "algo": "ddpg",
        "method": "plain",
        "envs": 200,
        "hidden": [32],
        "threads": 1,
        "control_period": period,
        "time": {"total": 200, "discount_rate": 1, "warmup": 40, "updates_per_second": 8},
        "ddpg": {
            "advantage_rate": True,
            "noise_scale": 0.4,
            "learning_rate": 0.003,
            "critic_learning_rate": 0.003,
        },
    }
    agent = run_training_steps(Trainer(resolve_train_job(flatten(settings)), Run("unused"), 0))
    x = torch.tensor([[-0.6], [0.6]])
    p = (5**0.5 - 1) / 2
    torch.testing.assert_close(agent.policy(x), -p * x, atol=0.1, rtol=0)
    torch.testing.assert_close(agent.value(x), -p * x[:, 0] ** 2, atol=0.06, rtol=0)


@pytest.mark.slow
def test_ddpg_approaches_the_riccati_gain():
    settings = {
        "ddpg.polyak": 0.05,
        "ddpg.learning_rate": 0.002,
        "ddpg.delayed_actor": False,
        "ddpg.noise_scale": 0.3,
    }
    agent = run_trainer(INTEGRATOR, "ddpg", steps=6000, gamma=0.8, method="plain", **settings).agent
    model = linearize(INTEGRATOR, 0.25)
    optimal_gain = LinearQuadraticMDP(model.A, model.B, model.Q, model.R, 0.8).optimal_gain()
    x = torch.tensor([[0.5]])
    np.testing.assert_allclose((agent.policy(-x) - agent.policy(x)).detach(), optimal_gain, rtol=0.2)


@pytest.mark.parametrize(("delayed_actor", "remaining_fraction"), [(False, 0.95), (True, 0.95**2)])
def test_target_networks_approach_the_online_ones_by_polyak_per_critic_update(
    delayed_actor, remaining_fraction
):
    agent = make_trainer(Steady, algo="ddpg", ddpg={"polyak": 0.05, "delayed_actor": delayed_actor}).agent
    online = [*agent.critic.heads.parameters(), *agent.policy.parameters()]
    targets = [*agent.critic.target_heads.parameters(), *agent.target_policy.parameters()]
    for parameter in online:
        parameter.data += 1
    agent.update_targets()
    for parameter, target in zip(online, targets, strict=True):
        torch.testing.assert_close(parameter - target, torch.full_like(target, remaining_fraction))


def test_the_advantage_rate_takes_phi_and_the_hjb_loss():
    agent = train_on_pendulum("ddpg", ddpg={"advantage_rate": True})
    assert agent.metrics()["hjb_loss"] > 0
    assert agent.critic.rate_head.log_coefficient != 0


def test_the_advantage_rate_needs_a_discount():
    with pytest.raises(InputError, match="gamma below 1"):
        make_trainer(Steady, algo="ddpg", gamma=1, ddpg={"advantage_rate": True})


@ppo_and_ddpg
def test_an_untrained_policy_is_near_the_base_action(algo):
    trainer = make_trainer("double-pendulum-recovery", algo=algo)
    base_policy = make_trainer("double-pendulum-recovery", algo="lqr").agent.policy
    observation = trainer.vec_env.observation
    assert (trainer.agent.policy(observation) - base_policy(observation)).abs().max() < 0.05


@ppo_and_ddpg
def test_method_plain_equals_the_three_switches_off_and_each_switch_has_an_effect(algo):
    switches_off = {"lyapunov.critic": False, "lyapunov.base_action": False, "hjb.enabled": False}
    plain = train_on_pendulum(algo, method="plain")
    assert same_weights(plain, train_on_pendulum(algo, **switches_off))
    for switch in switches_off:
        changed = train_on_pendulum(algo, method="plain", **{switch: True})
        assert not same_weights(plain.policy.residual, changed.policy.residual)


@pytest.mark.parametrize(
    "switch", ["twin_critics", "target_smoothing", "delayed_actor", "layer_norm", "noise"]
)
def test_each_ddpg_switch_has_an_effect(switch):
    values = ("gaussian", "ou") if switch == "noise" else (True, False)
    actions = [train_on_pendulum("ddpg", ddpg={switch: value}).policy(torch.ones(2) / 9) for value in values]
    assert not torch.equal(*actions)


@ppo_and_slow_ddpg
def test_the_hjb_loss_lowers_the_residual(algo):
    def measure_residual(weight):
        hjb = {"weight": weight, "fraction": 1}
        return run_trainer(double_integrator(), algo, steps=1024, hjb=hjb).agent.metrics()["hjb_loss"]

    assert measure_residual(10) < measure_residual(1e-9)


@ppo_and_ddpg
def test_an_extra_loss_trains_the_policy(algo):
    def penalize_distance(agent, batch):
        return 100 * (agent.policy(batch.observation) - 0.5).square().mean()

    policy = run_trainer(Steady, algo, steps=1024, extra_losses=[penalize_distance]).agent.policy
    assert policy(torch.zeros(1)).item() == pytest.approx(0.5, abs=0.05)


def test_an_extra_loss_must_be_a_scalar():
    with pytest.raises(InputError, match="scalar tensor"):
        run_trainer(Steady, "ppo", extra_losses=[lambda agent, batch: batch.reward])


@ppo_and_ddpg
def test_too_few_steps_to_learn_from_are_refused(algo):
    with pytest.raises(InputError, match="steps"):
        make_trainer("pendulum", algo=algo, steps=50)
