"""Whole runs on a GPU. All of these skip without one."""

from importlib.util import find_spec
from unittest.mock import Mock

import pytest
import torch

import ctrl_rl
from ctrl_rl.workflows.job import Stream
from fixtures import Aim, make_trainer, quick_solve, quick_train, run_training_steps
from resuming import assert_resumes_exactly

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
needs_warp = pytest.mark.skipif(find_spec("mujoco_warp") is None, reason="no MuJoCo Warp")

COMPILED = {
    "ppo-gradient": ("cartpole", {"hjb.form": "slope"}),
    "ppo-kernel": ("Reacher-v5", {"reward.increment": True, "reward.kernel": True}),
    "ppo-robot": ("quadrotor-mujoco", {}),
    "ddpg-gradient": ("cartpole-mujoco", {"algo": "ddpg", "hjb.form": "slope"}),
    "ddpg-rate": ("pendulum", {"algo": "ddpg", "ddpg.advantage_rate": True, "ddpg.noise": "ou"}),
    "ddpg-runner": ("Hopper-v5", {"algo": "ddpg", "reward.shaping": 1}),
}
OTHERS = {
    **{algo: ("stochastic-lq", {"algo": algo}) for algo in ("trpo", "npg", "a2c", "reinforce")},
    "lqr": ("Reacher-v5", {"algo": "lqr"}),
    "gymnasium": (Aim, {}),
    "penalty": ("pendulum", {"algo": "ddpg", "reward.action_penalty": 0.1, "hjb.form": "td"}),
}


@pytest.mark.parametrize("case", COMPILED)
def test_replayed_graphs_follow_eager_training(case):
    task, settings = COMPILED[case]
    untrained, replayed, eager = (
        make_trainer(task, steps=384, device="cuda", compile=compiles, **settings)
        for compiles in (False, True, False)
    )
    agents = untrained.agent, run_training_steps(replayed), run_training_steps(eager)
    assert all(step.is_compiled for step in replayed.agent.compiled_steps)
    initial, actual, expected = (dict(agent.named_parameters()) for agent in agents)
    # A softmax ignores the last of these biases, so Adam moves it by rounding errors alone.
    for name in initial:
        if "destination" in name and name.endswith("bias"):
            continue
        change = (expected[name] - initial[name]).norm()
        assert (actual[name] - expected[name]).norm() <= 0.05 * change + 1e-6, name


@pytest.mark.parametrize("case", COMPILED | OTHERS)
def test_the_saved_controller_scores_on_the_cpu_as_its_policy_did_on_the_gpu(case, tmp_path, monkeypatch):
    task, settings = (COMPILED | OTHERS)[case]
    monkeypatch.setattr("ctrl_rl.workflows.evaluate.Stream", Mock(TEST=Stream.SELECTION))
    run = quick_train(task, tmp_path, device="cuda", **settings)
    best = next(row for row in run.metrics if row["step"] == run.summary["best_step"])
    assert run.summary["device"] == "cuda"
    assert run.summary["return_mean"] == pytest.approx(best["eval_return"], rel=0.02)


def test_a_solution_from_the_cpu_guides_training_on_the_gpu(tmp_path):
    solution = quick_solve("pendulum", solver={"effort": 0.05})
    runs = [
        quick_train("pendulum", tmp_path / device, solution=solution, device=device, compile=device == "cuda")
        for device in ("cpu", "cuda")
    ]
    on_cpu, on_gpu = (run.metrics[0]["eval_return"] for run in runs)
    assert on_gpu == pytest.approx(on_cpu, rel=1e-2)
    assert runs[1].finished


def test_a_solution_from_the_gpu_is_saved_for_the_cpu(tmp_path):
    solved = quick_solve("double-integrator", out=tmp_path, device="cuda")
    x = torch.tensor([[0.3, -0.2]])
    torch.testing.assert_close(ctrl_rl.load_solution(tmp_path).policy(x), solved.policy(x.cuda()).cpu())


@pytest.mark.parametrize(("algo", "task"), [("ppo", "pendulum"), ("ddpg", "pendulum"), ("ppo", "Hopper-v5")])
def test_a_run_resumes_exactly(algo, task, tmp_path):
    settings = {"algo": algo, "device": "cuda", "compile": True, "steps": 384, "checkpoint_every": 160}
    assert_resumes_exactly(task, tmp_path, **settings)


@needs_warp
def test_a_policy_learned_on_warp_runs_on_mujoco(tmp_path):
    settings = {"envs": 2048, "steps": 4_000_000, "ppo": {"horizon": 16, "minibatch": 4096, "epochs": 4}}
    run = ctrl_rl.train("HalfCheetah-v5", out=tmp_path, simulator="warp", progress=False, **settings)
    assert run.summary["device"] == "cuda"
    assert run.summary["return_mean"] > 1000
