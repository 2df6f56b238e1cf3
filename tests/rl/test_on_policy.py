"""REINFORCE, A2C, NPG and TRPO."""

import numpy as np
import pytest

from ctrl_rl import TrainingError
from ctrl_rl.workflows.evaluate import score
from fixtures import Steady, double_integrator, make_trainer, quick_train, run_training_steps, same_weights


def compute_mean_cost(trainer):
    scores = score(trainer.agent.policy, trainer.job.task, trainer.config, 50, np.random.SeedSequence(0))
    return -scores.returns.mean()


@pytest.mark.parametrize("algo", ["reinforce", "a2c", "npg", "trpo"])
def test_the_cost_approaches_the_optimum_with_the_lyapunov_critic(algo):
    system = double_integrator(input_bounds=(-2, 2))
    ppo = {"critic_learning_rate": 0.01, "minibatch": 256}
    if algo in ("reinforce", "a2c"):
        ppo["learning_rate"] = 0.02
    trainer = make_trainer(
        system, algo=algo, steps=30_000, envs=32, gamma=0.97, ppo=ppo, lyapunov={"base_action": False}
    )
    assert run_training_steps(trainer).metrics()["phi_coefficient"] > 0
    optimal_cost = compute_mean_cost(make_trainer(system, algo="lqr"))
    untrained_cost = compute_mean_cost(make_trainer(system, method="plain"))
    assert compute_mean_cost(trainer) - optimal_cost < 0.05 * (untrained_cost - optimal_cost)


def measure_first_step(algo, max_kl):
    trust_region = {"max_kl": max_kl, "damping": 1e-3, "iterations": 3}
    trainer = make_trainer(
        "pendulum", algo=algo, method="plain", envs=256, steps=4096, trust_region=trust_region
    )
    return run_training_steps(trainer).metrics()


def test_a_natural_step_has_the_requested_length_and_trpo_shortens_one_that_overshoots():
    assert measure_first_step("npg", 1e-3)["kl"] == pytest.approx(1e-3, rel=0.25)
    assert measure_first_step("npg", 1000)["surrogate_gain"] < 1e-6
    assert measure_first_step("trpo", 1000)["surrogate_gain"] > 1e-6
    assert 0 < measure_first_step("trpo", 0.01)["kl"] <= 0.01


@pytest.mark.parametrize("algo", ["a2c", "trpo"])
def test_a_checkpoint_holds_all_mutable_state(algo):
    uninterrupted, stopped, resumed = (make_trainer("pendulum", algo=algo, steps=512) for _ in range(3))
    run_training_steps(uninterrupted)
    run_training_steps(stopped, 40)
    resumed.agent.load_state_dict(stopped.agent.state_dict())
    resumed.vec_env.restore_state(stopped.vec_env.get_state())
    for tick in range(40, 64):
        resumed.step(tick)
    assert same_weights(uninterrupted.agent, resumed.agent)


def test_a_gradient_that_is_not_finite_stops_trpo(tmp_path):
    def compute_nondifferentiable_loss(agent, batch):
        log_std = agent.distribution.log_std
        return (log_std - log_std.detach()).abs().sqrt().sum()

    with pytest.raises(TrainingError, match="not finite"):
        quick_train(Steady, tmp_path, algo="trpo", extra_losses=[compute_nondifferentiable_loss])
