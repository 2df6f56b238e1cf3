import math

import numpy as np
import pytest
import torch

from ctrl_rl.tasks.registry import describe_tasks, make_task
from ctrl_rl.workflows.evaluate import score
from fixtures import make_trainer, run_training_steps

TASKS = describe_tasks()
PLANTS = [row["task"] for row in TASKS if row.get("solvable") == "yes"]


@pytest.mark.parametrize("name", [row["task"] for row in TASKS if row["actions"]])
def test_every_task_has_a_phi_that_both_algorithms_train_with(name):
    for algo in ("ppo", "ddpg"):
        trainer = make_trainer(name, algo=algo, steps=128, **{"lyapunov.critic": True})
        agent = run_training_steps(trainer)
        phi = agent.problem.lyapunov.phi(trainer.vec_env.observation)
        assert phi.min() >= 0 and phi.std() > 0
        metrics = agent.metrics()
        assert all(map(math.isfinite, metrics.values())) and metrics["phi_coefficient"] > 0
        assert name not in PLANTS or metrics["hjb_loss"] > 0


@pytest.mark.parametrize(
    ("name", "lowest"),
    [("InvertedPendulum-v5", 1000), ("InvertedDoublePendulum-v5", 9300), ("Reacher-v5", -5)],
)
def test_the_greedy_action_alone_solves_balancing_and_reaching(name, lowest):
    trainer = make_trainer(name, algo="lqr")
    scores = score(trainer.agent.policy, trainer.job.task, trainer.config, 16, np.random.SeedSequence(0))
    assert scores.returns.mean() >= lowest


def test_the_linearization_predicts_a_small_step():
    task = make_task("InvertedDoublePendulum-v5")
    task.reset_noise = 1e-3
    equilibrium = task.equilibrium()
    vec_env = task.make_vec_env(8, np.random.SeedSequence(0))
    step = vec_env.step(torch.linspace(-1e-3, 1e-3, 8)[:, None])
    before, after = (equilibrium.error(x).numpy() for x in (step.observation, step.next_observation))
    predicted = before @ equilibrium.model.A.T + step.action.numpy() @ equilibrium.model.B.T
    np.testing.assert_allclose(predicted, after, atol=1e-4 * np.abs(after).max())


@pytest.mark.parametrize("name", ["Ant-v5", "Humanoid-v5"])
def test_a_quaternion_and_its_negative_have_one_phi(name):
    task = make_task(name)
    observation = task.make_vec_env(4, np.random.SeedSequence(0)).observation
    negated = observation.clone()
    negated[:, 1:5] *= -1
    assert torch.equal(task.phi(observation), task.phi(negated))


def test_an_angle_and_its_full_turn_have_one_phi_and_action():
    agent = run_training_steps(make_trainer("pendulum", steps=256))
    state = torch.tensor([[math.pi - 0.1, 1.0], [0.1, -0.5], [-3.0, 2.0]])
    for turned in (state + torch.tensor([2 * math.pi, 0]), state - torch.tensor([2 * math.pi, 0])):
        for function in (agent.policy, agent.problem.lyapunov.phi, agent.value):
            torch.testing.assert_close(function(turned), function(state), rtol=1e-4, atol=1e-4)
