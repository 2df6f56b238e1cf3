"""Runs that earlier releases stored still open, give the numbers that they gave then, and train on.

`format-1/project` is a user's project that was at /project when commit fe43499 wrote its runs. Its
`expected.json` has what that commit computed, for the stopped runs from the same run left uninterrupted.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import ctrl_rl
from ctrl_rl.runs.run import Run
from ctrl_rl.workflows.job import resolve_job, resolve_stored_job

STORED = Path(__file__).parents[1] / "stored" / "format-1"
EXPECTED = json.loads((STORED / "expected.json").read_bytes())
PROJECT_EXPECTED = json.loads((STORED / "project" / "expected.json").read_bytes())


@pytest.fixture
def project_runs(tmp_path):
    """The directory of runs in a copy of the stored project."""
    return shutil.copytree(STORED / "project", tmp_path / "project") / "runs"


@pytest.mark.parametrize("name", ["ppo", "ddpg", "robot-ppo"])
def test_a_stopped_run_trains_on_to_the_weights_of_an_uninterrupted_one(name, project_runs):
    run, expected = Run(project_runs / name), PROJECT_EXPECTED[name]
    stored_rows = run.metrics
    stored_weights = {key: array.copy() for key, array in run.load_checkpoint()[0].items()}
    assert stored_rows[-1]["step"] == 320

    ctrl_rl.resume(run, progress=False)

    assert run.summary["steps"] == 640
    assert run.metrics[: len(stored_rows)] == stored_rows
    final_weights = run.load_checkpoint()[0]
    assert expected["final_weights"]
    for key, values in expected["final_weights"].items():
        expected_change = np.abs(values - stored_weights[key]).max()
        assert np.abs(final_weights[key] - values).max() < 0.05 * expected_change
    assert run.summary["return_mean"] == pytest.approx(expected["return_mean"], rel=0.02)


def test_a_robot_run_acts_evaluates_and_exports(project_runs):
    run, expected = Run(project_runs / "robot"), PROJECT_EXPECTED["robot"]
    controller = run.controller
    for qpos, action in zip(expected["qpos"], expected["actions"], strict=True):
        observation = controller.observe(qpos, [0.1, 0.0], goal=[0.1, 0.0])
        assert controller(observation) == pytest.approx(action, abs=1e-4)
    assert ctrl_rl.evaluate(run)["return_mean"] == pytest.approx(expected["return_mean"], rel=1e-3)
    with pytest.raises(ctrl_rl.InputError, match="may have been edited"):
        ctrl_rl.export(run)
    assert ctrl_rl.export(run, out=run.path / "c").growth < 1


def test_a_certified_solution_loads_is_proven_again_and_exports(project_runs):
    run, expected = Run(project_runs / "certified"), PROJECT_EXPECTED["certified"]
    states = np.array(expected["states"])
    assert run.controller(states) == pytest.approx(np.array(expected["actions"]), abs=1e-5)
    assert ctrl_rl.load_solution(run).cost_to_go(states) == pytest.approx(expected["cost_to_go"], rel=1e-5)
    certificate = ctrl_rl.check_certificate(run, threads=1)
    assert certificate.proven
    assert certificate.level == expected["level"]
    assert certificate.volume == pytest.approx(expected["volume"], rel=0.02)
    assert ctrl_rl.export(run).growth < 1


@pytest.mark.parametrize("name", ["trained", "solved"])
def test_a_controller_acts_and_exports(name, tmp_path):
    actions = ctrl_rl.Controller.load(STORED / name)(EXPECTED["states"])
    assert actions == pytest.approx(np.array(EXPECTED[name]), abs=1e-5)
    is_unconverged = name == "solved"
    assert ctrl_rl.export(STORED / name, out=tmp_path, force=is_unconverged).growth is None


def test_a_solution_has_the_same_cost_to_go():
    actual = ctrl_rl.load_solution(STORED / "solved").cost_to_go(np.array(EXPECTED["states"]))
    assert actual == pytest.approx(EXPECTED["cost_to_go"], rel=1e-6)


def test_a_run_that_stopped_after_its_last_step_is_published(tmp_path):
    directory = shutil.copytree(STORED / "trained", tmp_path / "run")
    expected = json.loads((directory / "summary.json").read_bytes())
    (directory / "summary.json").unlink()
    actual = ctrl_rl.resume(directory, progress=False).summary
    assert actual["return_mean"] == pytest.approx(expected["return_mean"], rel=1e-3)


def test_a_setting_that_is_newer_than_a_run_does_not_take_its_tasks_tuned_value(tmp_path):
    directory = shutil.copytree(STORED / "trained", tmp_path / "run")
    assert " form:" not in (directory / "config.yaml").read_text()
    assert resolve_job({"task": "cartpole-mujoco"}).config.hjb.form == "slope"
    assert resolve_stored_job(Run(directory), {"task": "cartpole-mujoco"}).config.hjb.form == "residual"


def test_a_robots_controller_observes_acts_and_exports(tmp_path):
    directory = STORED.with_name("format-2")
    expected = json.loads((directory / "expected.json").read_bytes())
    controller = ctrl_rl.Controller.load(directory / "controller.onnx")
    for qpos, action in zip(expected["qpos"], expected["actions"], strict=True):
        observation = controller.observe(qpos, expected["qvel"], goal=expected["goal"])
        assert controller(observation) == pytest.approx(action, abs=1e-4)
    ctrl_rl.export(directory / "controller.onnx", out=tmp_path)
    assert "controller_observe" in (tmp_path / "controller.h").read_text("utf-8")


def test_a_certificate_is_proven_again(tmp_path):
    directory = shutil.copytree(STORED / "proven", tmp_path / "proven")
    certificate = ctrl_rl.check_certificate(directory, threads=1)
    assert certificate.proven
    assert certificate.level == 2
    assert certificate.volume == pytest.approx(5.6195, rel=0.02)
