import json
import shutil

import numpy as np
import pytest
import torch

import ctrl_rl
from ctrl_rl import InputError, TrainingError
from ctrl_rl.runs import files
from ctrl_rl.tasks.ode import SystemTask
from ctrl_rl.workflows.evaluate import Scores, score
from ctrl_rl.workflows.job import Stream, make_seed_sequence
from fixtures import (
    FILE,
    Peak,
    Steady,
    double_integrator,
    make_trainer,
    quick_train,
    run_training_steps,
    same_weights,
    untimed,
)


def test_the_run_directory_is_complete(finished_run):
    names = {path.name for path in finished_run.path.iterdir()} - {".lock"}
    assert names == {
        ".ctrl_rl",
        "config.yaml",
        "metrics.csv",
        "summary.json",
        "controller.onnx",
        "checkpoint",
        "report.html",
    }
    summary = json.loads(finished_run.summary_file.read_text())
    assert (summary["format_version"], summary["steps"], summary["episodes"]) == (1, 256, 4)
    assert summary["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]


def test_the_stored_config_repeats_the_run(finished_run, tmp_path):
    repeated = ctrl_rl.train(config=finished_run.config_file, out=tmp_path, progress=False)
    assert untimed(repeated) == untimed(finished_run)
    assert repeated.controller_file.read_bytes() == finished_run.controller_file.read_bytes()


def test_evaluate_repeats_the_summary_and_accepts_other_initial_states(finished_run):
    assert ctrl_rl.evaluate(finished_run)["return_mean"] == finished_run.summary["return_mean"]
    other = ctrl_rl.evaluate(finished_run, episodes=7, seed=5)
    assert other["episodes"] == 7
    assert other["return_mean"] != finished_run.summary["return_mean"]
    with pytest.raises(InputError, match="differ in shape"):
        ctrl_rl.evaluate(finished_run, task="Hopper-v5")


def test_every_simulator_step_is_counted(tmp_path):
    class Counting(Steady):
        steps = 0

        def step(self, action):
            Counting.steps += 1
            return super().step(action)

    assert quick_train(Counting, tmp_path).summary["simulator_steps"] == Counting.steps > 256


def test_the_best_evaluated_policy_is_saved_not_the_last(tmp_path):
    def degrade_policy(agent, batch):
        return 100 * (agent.policy(batch.observation) + 1).square().mean()

    run = quick_train(Peak, tmp_path, extra_losses=degrade_policy, ppo={"learning_rate": 0.03})
    returns = [row["eval_return"] for row in run.metrics if "eval_return" in row]
    assert run.summary["return_mean"] == pytest.approx(max(returns), abs=1e-4)
    assert returns[-1] < max(returns) - 0.1


def test_a_users_algorithm_runs_from_a_file(tmp_path):
    run = quick_train(f"{FILE}:Peak", tmp_path, algo=f"{FILE}:Bandit", steps=1600, options={"rate": 0.5})
    assert run.controller([0.0]).item() == pytest.approx(0.3, abs=0.05)


@pytest.mark.parametrize("task", ["double-pendulum-recovery", "Pendulum-v1"])
def test_a_seed_is_reproducible_and_its_streams_have_distinct_initial_states(task):
    first, repeated, other = (make_trainer(task, steps=128, seed=seed) for seed in (0, 0, 1))
    initial_states = [first.vec_env.observation, other.vec_env.observation]
    initial_states += [
        first.job.task.make_vec_env(8, make_seed_sequence(0, stream)).observation
        for stream in (Stream.SELECTION, Stream.TEST)
    ]
    assert len(np.unique(np.concatenate(initial_states), axis=0)) == 32
    assert same_weights(run_training_steps(first), run_training_steps(repeated))
    assert not same_weights(first.agent, run_training_steps(other))


@pytest.mark.parametrize(
    ("given", "has_loss"),
    [
        ({}, False),
        ({"hjb.enabled": True}, True),
        ({"hjb": {"weight": 0.1}}, True),
        ({"hjb.enabled": False}, False),
        ({"hjb.weight": 0}, False),
    ],
)
def test_a_setting_of_the_hjb_loss_turns_it_on_where_the_task_has_it_off(given, has_loss):
    assert (make_trainer("Reacher-v5", **given).agent.auxiliary_losses.keys() == {"hjb"}) == has_loss


@pytest.mark.parametrize("phi", [None, lambda x: x.square().sum(-1)])
def test_a_given_phi_is_used_where_the_task_has_its_own_off(phi):
    agent = make_trainer("Hopper-v5", algo="ddpg", phi=phi).agent
    assert (agent.critic.lyapunov is None) == (phi is None)


def test_training_leaves_the_callers_torch_as_it_was(tmp_path):
    random_state = torch.get_rng_state()
    with torch.no_grad():
        quick_train(Steady, tmp_path)
    assert torch.equal(random_state, torch.get_rng_state())


def test_a_directory_that_holds_a_run_is_refused_and_untouched(finished_run, tmp_path):
    directory = shutil.copytree(finished_run, tmp_path / "run")
    before = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match="already holds a run"):
        quick_train("pendulum", directory)
    assert before == {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_directory_in_use_is_refused(tmp_path):
    with files.lock_directory(tmp_path), pytest.raises(InputError, match="in use"):
        quick_train("pendulum", tmp_path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"algo": "ddgp"}, "Did you mean 'ddpg'"),
        ({"task": "CartPole-v1"}, "discrete"),
        ({"task": "Hopper-v5", "algo": "lqr"}, "equilibrium"),
        ({"task": f"{FILE}:Clok"}, "Did you mean 'Clock'"),
        ({"task": "missing.py:Env"}, "does not exist"),
        ({"lqr": {"state_weights": [1, 2, 3]}}, "1 or 2 values"),
    ],
)
def test_a_refused_run_leaves_no_directory(settings, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        quick_train(out=tmp_path / "run", **{"task": "pendulum"} | settings)
    assert not list(tmp_path.iterdir())


def test_a_loss_that_turns_nan_stops_the_run(tmp_path):
    with pytest.raises(TrainingError, match="not finite"):
        quick_train(
            Steady,
            tmp_path,
            extra_losses=lambda agent, batch: (-agent.distribution.log_std.exp()).sqrt().sum(),
        )
    assert not (tmp_path / "controller.onnx").exists()


@pytest.mark.parametrize(("steps_at_goal", "success"), [(10, 1), (9, 0)])
def test_success_takes_the_whole_last_second_at_the_goal(steps_at_goal, success):
    task = SystemTask(double_integrator())
    calls = iter(range(49, -1, -1))
    task.at_goal = lambda x: torch.full((len(x),), next(calls) != steps_at_goal)
    trainer = make_trainer(task, algo="lqr")
    scores = score(trainer.agent.policy, task, trainer.config, 3, np.random.SeedSequence(0))
    assert scores.summary()["success"] == success


def test_the_policy_with_the_highest_success_is_preferred_to_the_one_with_the_highest_return(monkeypatch):
    outcomes = iter([(1, 0), (2, 1), (3, 1), (9, 0)])

    def return_scripted_scores(*_):
        total, success = next(outcomes)
        return Scores(np.array([total]), np.array([True]), np.array([success]), 0)

    monkeypatch.setattr("ctrl_rl.workflows.trainer.score", return_scripted_scores)
    trainer = make_trainer(Steady, steps=256)
    for _ in range(4):
        trainer._evaluate()
    assert trainer.record.best_return == 3
