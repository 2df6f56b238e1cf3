"""Agents of checkpoint format 1 load, and train on to the numbers that the release gave.

Commit fe43499 wrote `format1_agents.safetensors.gz`. For each variant it has the agent's state dict after 20
ticks, the rows that `learn` was given in the next 12, and the final actions and values at their observations.
"""

import gzip
from pathlib import Path

import pytest
import safetensors.torch
import torch

from ctrl_rl.runs.run import Run
from ctrl_rl.tasks.transitions import Transitions, widen_format1_rows
from ctrl_rl.workflows.job import resolve_stored_job, resolve_train_job
from ctrl_rl.workflows.trainer import Trainer

STORED_TICKS = 20
SOLUTION = {"solution": str(Path(__file__).parents[1] / "stored" / "format-1" / "solved")}
COMMON = {"task": "pendulum", "envs": 2, "hidden": [4], "steps": 64, "threads": 1, "compile": False}
PPO = {"algo": "ppo", "ppo.horizon": 8, "ppo.minibatch": 8, "ppo.epochs": 2, "ppo.critic_warmup": 1}
DDPG = {
    "algo": "ddpg",
    "ddpg.batch": 8,
    "ddpg.warmup_steps": 16,
    "ddpg.critic_warmup": 2,
    "ddpg.updates_per_step": 0.5,
}
KERNEL = {"reward.increment": True, "reward.kernel": True}
VARIANTS = {
    "ppo": PPO,
    "ppo-gradient": PPO | {"hjb.form": "slope"},
    "ppo-kernel": PPO | KERNEL,
    "ppo-increment": PPO | {"reward.increment": True},
    "ppo-solution": PPO | SOLUTION,
    "trpo": PPO | {"algo": "trpo"},
    "a2c": PPO | {"algo": "a2c", "method": "plain"},
    "ddpg": DDPG | {"ddpg.noise": "ou", "ddpg.return_steps": 3},
    "ddpg-gradient": DDPG | {"hjb.form": "slope"},
    "ddpg-kernel": DDPG | KERNEL,
    "ddpg-rate": DDPG | {"ddpg.advantage_rate": True},
    "ddpg-increment": DDPG | {"reward.increment": True},
    "ddpg-solution": DDPG | SOLUTION,
    "lqr": {"algo": "lqr"},
}


@pytest.fixture(scope="module")
def stored_tensors():
    content = Path(__file__).with_name("format1_agents.safetensors.gz").read_bytes()
    return safetensors.torch.load(gzip.decompress(content))


def select_tensors(prefix, tensors):
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_format1_agent_trains_on_as_it_did_in_the_release(variant, stored_tensors):
    stored = select_tensors(f"{variant}/", stored_tensors)
    history = Transitions(widen_format1_rows(stored["rows"], Transitions.width(2, 1)), 2)
    observations = history.observation.flatten(0, 1)
    agent = resolve_train_job(COMMON | VARIANTS[variant], optional_keys=COMMON).build_agent(observations)

    agent.load_state_dict(select_tensors("agent/", stored))
    for index in range(len(history)):
        agent.act(history[index].observation, STORED_TICKS + index)
        agent.learn(history[index], STORED_TICKS + index)

    torch.testing.assert_close(agent.policy(observations), stored["actions"], rtol=1e-4, atol=1e-5)
    if agent.learns:
        torch.testing.assert_close(agent.value(observations), stored["values"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("algo", ["ppo", "ddpg"])
def test_a_format1_run_is_saved_again_with_only_the_present_keys(algo, tmp_path):
    stored = Run(Path(__file__).parents[1] / "stored" / "format-1" / "project" / "runs" / algo)
    old_arrays, old_record = stored.load_checkpoint()
    assert any(key.startswith("worlds/") for key in old_arrays)
    run = Run(tmp_path)
    run.save_checkpoint(old_arrays, old_record)
    trainer = Trainer(resolve_stored_job(stored, {}), run, 0.0)

    trainer.restore()
    trainer.save()

    arrays = run.load_checkpoint()[0]
    assert {key.partition("/")[0] for key in arrays} == {"agent", "best", "vec_env", "torch_random"}
    assert select_tensors("best/", arrays).keys() == trainer.agent.policy.state_dict().keys()
    assert (arrays["best/residual.0.weight"] == old_arrays["best/residual.0.weight"]).all()
    assert (arrays["agent/policy.residual.0.weight"] == old_arrays["agent/policy.residual.0.weight"]).all()
