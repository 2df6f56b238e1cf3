import os
import resource
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
from safetensors import safe_open

import ctrl_rl
from ctrl_rl import InputError, TrainingError
from ctrl_rl.compilation.compiled_step import has_compiler
from ctrl_rl.runs.run import Run
from fixtures import COMMAND, Steady, quick_train, select_quick_settings, untimed


def assert_same_run(run, reference):
    assert untimed(run) == untimed(reference)
    np.testing.assert_equal(run.load_checkpoint()[0], reference.load_checkpoint()[0])
    assert run.controller_file.read_bytes() == reference.controller_file.read_bytes()
    assert run.summary["simulator_steps"] == reference.summary["simulator_steps"]


def fail_at_checkpoint(checkpoint_number, monkeypatch):
    """Write that checkpoint under a file size limit, so that it fails as on a full disk."""
    save = Run.save_checkpoint
    saves = []

    def save_with_limit(*arguments):
        saves.append(1)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(
            resource.RLIMIT_FSIZE, (2000, limits[1]) if len(saves) == checkpoint_number else limits
        )
        try:
            save(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(Run, "save_checkpoint", save_with_limit)


@pytest.mark.parametrize(
    ("task", "settings", "failing_checkpoint"),
    [
        ("Hopper-v5", {}, 3),
        pytest.param("double-pendulum-recovery", {}, 1, marks=pytest.mark.slow),
        pytest.param(
            "pendulum",
            {"algo": "ddpg", "ddpg": {"noise": "ou", "replay_size": 200}},
            4,
            marks=pytest.mark.slow,
        ),
        pytest.param("Hopper-v5", {"algo": "ddpg", "ddpg": {"replay_size": 200}}, 4, marks=pytest.mark.slow),
        pytest.param(
            "pendulum", {"hjb": {"form": "slope"}, "reward": {"shaping": 1}}, 2, marks=pytest.mark.slow
        ),
        pytest.param("pendulum", {"algo": "ddpg", "hjb": {"form": "slope"}}, 3, marks=pytest.mark.slow),
        pytest.param("pendulum", {"reward": {"increment": True, "kernel": True}}, 2, marks=pytest.mark.slow),
        pytest.param("double-pendulum-recovery", {"compile": has_compiler()}, 3, marks=pytest.mark.slow),
    ],
)
def test_resuming_after_a_full_disk_is_exact(task, settings, failing_checkpoint, tmp_path, monkeypatch):
    settings = settings | {"steps": 512, "checkpoint_every": 104}
    reference = quick_train(task, tmp_path / "reference", **settings)
    fail_at_checkpoint(failing_checkpoint, monkeypatch)
    with pytest.raises(OSError, match="Cannot write"):
        quick_train(task, tmp_path / "interrupted", **settings)
    assert_same_run(ctrl_rl.resume(tmp_path / "interrupted", progress=False), reference)


@pytest.mark.slow
def test_resuming_after_signals_and_kills_is_exact(tmp_path):
    settings = {"algo": "ddpg", "steps": 6000, "checkpoint_every": 200}
    reference = quick_train("Hopper-v5", tmp_path / "reference", **settings)
    run = Run(tmp_path / "interrupted")
    flags = [f"--{key}={value}" for key, value in select_quick_settings("Hopper-v5", **settings).items()]
    command = ["train", "Hopper-v5", "--out", run, *flags]
    for signal_number in (signal.SIGINT, signal.SIGKILL, signal.SIGTERM):
        rows = len(run.metrics) if run.begun else 0
        with subprocess.Popen([*COMMAND, *command], stderr=subprocess.PIPE, text=True) as process:
            while process.poll() is None and not (run.metrics_file.exists() and len(run.metrics) > rows + 3):
                time.sleep(0.01)
            process.send_signal(signal_number)
            message = process.communicate()[1]
        if signal_number != signal.SIGKILL:
            assert process.returncode == 128 + signal_number and "Traceback" not in message
            assert f"Saved at step {run.load_checkpoint()[1]['tick'] * 8:,}." in message
        assert not run.finished
        command = ["resume", run]
    assert_same_run(ctrl_rl.resume(run, progress=False), reference)


class Flaky(Steady):
    """Returns a NaN reward at the step FLAKY_STEP of an instance, which only a training env reaches."""

    step_count = 0

    def step(self, action):
        self.step_count += 1
        observation, reward, *rest = super().step(action)
        return observation, np.nan if str(self.step_count) == os.environ.get("FLAKY_STEP") else reward, *rest


def test_a_faulty_env_leaves_a_checkpoint_that_resumes_with_the_object_given_again(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAKY_STEP", "38")
    with pytest.raises(TrainingError, match=f"At step {37 * 8 + 1}, env 0 had the reward nan"):
        quick_train(Flaky, tmp_path, steps=512, checkpoint_every=128, evaluation={"every": 512})
    arrays, record = Run(tmp_path).load_checkpoint()
    assert record["tick"] == 32 and all(np.isfinite(array).all() for array in arrays.values())
    with pytest.raises(InputError, match="Pass it again"):
        ctrl_rl.resume(tmp_path)
    with pytest.raises(InputError, match="has changed"):
        ctrl_rl.resume(tmp_path, task=Steady)
    monkeypatch.delenv("FLAKY_STEP")
    steps = [row["step"] for row in ctrl_rl.resume(tmp_path, task=Flaky, progress=False).metrics]
    assert steps == sorted(set(steps)) and steps[-1] == 512


def test_an_edited_file_is_noticed(tmp_path, monkeypatch):
    code = tmp_path / "my phi.py"
    code.write_text("def phi(x):\n    return x.square().sum(-1)\n")
    fail_at_checkpoint(1, monkeypatch)
    with pytest.raises(OSError, match="Cannot write"):
        quick_train("pendulum", tmp_path / "run", phi=f"{code}:phi")
    code.write_text(code.read_text().replace("square", "abs"))
    with pytest.raises(InputError, match="code of phi has changed"):
        ctrl_rl.resume(tmp_path / "run")


def test_a_corrupt_checkpoint_or_edited_config_is_named(finished_run, tmp_path):
    run = Run(shutil.copytree(finished_run, tmp_path / "run"))
    run.summary_file.unlink()
    config_text = run.config_file.read_text()
    run.config_file.write_text(config_text.replace("- 16", "- 17"))
    with pytest.raises(InputError, match=r"does not fit the run: hidden was \[16, 16\]"):
        ctrl_rl.resume(run)
    run.config_file.write_text(config_text)
    run.checkpoint_file.write_bytes(run.checkpoint_file.read_bytes()[:999])
    with pytest.raises(InputError, match="corrupt"):
        ctrl_rl.resume(run)


@pytest.mark.parametrize(("fraction", "is_rare"), [(1e-9, True), (1e9, False)])
def test_checkpoints_that_are_slow_to_write_come_less_often(fraction, is_rare, tmp_path, monkeypatch):
    save = Run.save_checkpoint
    saves = []
    monkeypatch.setattr("ctrl_rl.workflows.trainer.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr("ctrl_rl.workflows.trainer.MAX_CHECKPOINT_TIME_FRACTION", fraction)
    monkeypatch.setattr(Run, "save_checkpoint", lambda *arguments: saves.append(save(*arguments)))
    quick_train(Steady, tmp_path)
    assert len(saves) == 2 if is_rare else len(saves) > 10


def test_a_checkpoint_has_format_2(finished_run):
    with safe_open(finished_run.checkpoint_file, "numpy") as checkpoint:
        assert checkpoint.metadata()["format_version"] == "2"
