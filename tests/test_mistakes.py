"""How the command line reports a user's error: its cause, the user's source lines, and no traceback."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save

from ctrl_rl import memory
from ctrl_rl.cli import main

CODE = """\
import torch
import ctrl_rl
from fixtures import Bandit, Clock, double_integrator

class OldReset(Clock):
    def reset(self):
        return self.time

class Crashing(Clock):
    def step(self, action):
        return 1 / 0

class NeedsArguments(Clock):
    def __init__(self, mass):
        pass

class Abstract(ctrl_rl.Algorithm):
    pass

class WrongAction(Bandit):
    def act(self, observation, tick):
        return observation.repeat(1, 3)

class WrongPolicy(Bandit):
    def __init__(self, problem):
        super().__init__(problem)
        self.policy = torch.nn.Linear(5, 1)

def misspelled(agent, batch):
    return batch.rewards

def forgets_the_agent(batch):
    return 0

def invalid_bounds():
    return double_integrator(state_bounds=3)
"""
SMALL = "--steps 32 --envs 2 --ppo.horizon 8 --evaluation.episodes 1"


@pytest.fixture
def run_failing_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(CODE)

    def run_command(line):
        assert main(shlex.split(line)) in (1, 2)
        return capsys.readouterr().err.partition("error: ")[2]

    return run_command


@pytest.mark.parametrize(
    ("words", "causes"),
    [
        ("mine.py:OldReset", ["reset(seed, options)"]),
        ("mine.py:Crashing", ["ZeroDivisionError", 'mine.py", line 11']),
        ("mine.py:NeedsArguments", ["no arguments", "mass"]),
        ("mine.py:invalid_bounds", ["state_bounds", 'mine.py", line 36']),
        ("mine.py:Clock --algo mine.py:Abstract", ["act and learn"]),
        ("mine.py:Clock --algo mine.py:WrongAction", ["act must return", "(2, 1)"]),
        ("mine.py:Clock --algo mine.py:WrongPolicy", ["The policy failed"]),
        ("mine.py:Clock --extra-losses mine.py:misspelled", ["Your code raised", "return batch.rewards"]),
        ("mine.py:Clock --extra-losses mine.py:forgets_the_agent", ["(agent, batch)"]),
    ],
)
def test_a_fault_in_your_code_is_named(words, causes, run_failing_command):
    message = run_failing_command(f"train {words} --out run {SMALL}")
    assert all(cause in message for cause in causes) and "site-packages" not in message


def test_a_fault_in_ctrl_rl_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr("ctrl_rl.tasks.registry.describe_tasks", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main(["tasks"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("pendulum --hidden" + " 16384" * 20, "the networks"),
        ("pendulum --envs 1e6 --ppo.horizon 1e4 --steps 1e11", "a rollout"),
        ("pendulum --algo ddpg --ddpg.batch 1e9", "a gradient step"),
        ("pendulum --algo ddpg --steps 1e12 --ddpg.replay-size 1e12", "the replay buffer"),
        ("Ant-v5 --envs 1e5 --ppo.horizon 1", "the simulator"),
        ("Pendulum-v1 --envs 1e5 --ppo.horizon 1", "Gymnasium envs"),
        ("pendulum --control-period 1e-12", "An episode may have"),
        ("pendulum --evaluation.episodes 1e12", "evaluation.episodes"),
        ("pendulum --time.total 1e308", "time.total"),
    ],
)
def test_too_large_a_request_is_refused_before_it_starts(
    words, cause, run_failing_command, tmp_path, monkeypatch
):
    monkeypatch.setattr(memory, "get_host_bytes", lambda: 8 * 10**9)
    assert cause in run_failing_command(f"train {words} --out run") and not (tmp_path / "run").exists()


def test_a_limit_on_any_enclosing_cgroup_counts(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    for name, text in {
        "process": "0::/job/step",
        "job/memory.max": "5000",
        "job/step/memory.max": "max",
    }.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "PROCESS_CGROUP", tmp_path / "process")
    assert memory.get_host_bytes() == 5000


def checkpoint(**metadata):
    return save({"weights": np.zeros(3)}, metadata)


@pytest.mark.parametrize(
    ("name", "command", "content", "cause"),
    [
        ("checkpoint/state.safetensors", "resume", None, "corrupt"),
        ("checkpoint/state.safetensors", "resume", checkpoint(), "not written by ctrl_rl"),
        ("checkpoint/state.safetensors", "resume", checkpoint(format_version="1"), "not written by ctrl_rl"),
        ("checkpoint/state.safetensors", "resume", checkpoint(format_version="1", record="{}"), "not fit"),
        ("checkpoint/state.safetensors", "resume", checkpoint(format_version="99"), "Upgrade"),
        ("controller.onnx", "export", None, "not a readable"),
        ("controller.onnx", "evaluate", checkpoint(), "not a readable"),
        ("config.yaml", "resume", b"name: another tool", "Unknown setting"),
        ("config.yaml", "evaluate", b"format_version: 99", "Upgrade"),
        ("certificate.json", "certify --check", b'{"format_version": 1, "level": 0.', "Cannot read"),
        ("certificate.json", "certify --check", json.dumps({"level": 1}).encode(), "not written by ctrl_rl"),
        ("certificate.json", "certify --check", json.dumps({"format_version": 99}).encode(), "Upgrade"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_truncated_foreign_or_later_file_is_refused_by_name(
    name, command, content, cause, finished_run, run_failing_command, tmp_path
):
    directory = shutil.copytree(finished_run, tmp_path / "run")
    (directory / "summary.json").unlink()
    file = directory / name
    file.write_bytes(corrupt_content := content or file.read_bytes()[:-100])
    message = run_failing_command(f"{command} run")
    assert f"run/{name}" in message and cause in message and file.read_bytes() == corrupt_content


def test_a_terminal_without_greek_letters_still_gets_the_help():
    command = [sys.executable, "-m", "ctrl_rl", "train", "--help"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert rb"\u03a6" in output
