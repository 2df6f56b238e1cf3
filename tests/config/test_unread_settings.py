"""A setting that a run does not read is refused, is not stored, and is tolerated in a stored config."""

import shutil
from pathlib import Path

import pytest
import yaml

import ctrl_rl
from ctrl_rl import InputError
from ctrl_rl.config.reading import merge_settings, read_config_file
from ctrl_rl.runs.run import Run
from ctrl_rl.workflows.identity.run_record import begin_run, check_same_code
from ctrl_rl.workflows.job import (
    SolveJob,
    check_settings_read,
    list_optional_keys,
    resolve_job,
    resolve_stored_job,
    warn_of_ignored_settings,
)
from fixtures import FILE, make_trainer, run_training_steps, same_weights

FORMAT_1_RUNS = Path(__file__).parents[1] / "stored" / "format-1"
PENDULUM = {"task": "pendulum", "compile": False}


def record_run(directory, settings):
    job = resolve_job(PENDULUM | settings)
    begin_run(Run(directory), job)
    return Run(directory), job


def resolve_with_config(config_file, **settings):
    merged = merge_settings(config_file, settings, None)
    return resolve_job(merged, optional_keys=list_optional_keys(config_file, settings))


@pytest.mark.parametrize(
    ("settings", "key", "value", "reason"),
    [
        ({}, "ddpg.learning_rate", 1e-3, "algo ppo does not read it"),
        ({}, "trust_region.max_kl", 0.1, "algo ppo does not read it"),
        ({}, "time.warmup", 1, "algo ppo does not read it"),
        ({"algo": "trpo"}, "ppo.clip", 0.1, "algo trpo does not read it"),
        ({"algo": "ddpg"}, "ppo.epochs", 2, "algo ddpg does not read it"),
        ({"algo": "ddpg"}, "ddpg.ou_steps", 3, "ddpg.noise ou"),
        ({"algo": "ddpg"}, "time.noise", 3, "ddpg.noise ou"),
        ({"algo": "ddpg", "ddpg.advantage_rate": True}, "ddpg.polyak", 0.1, "ddpg.advantage_rate"),
        ({"algo": "lqr"}, "steps", 100, "does not learn"),
        ({"algo": "lqr"}, "time.total", 100, "does not learn"),
        ({"algo": "lqr"}, "hidden", [8], "algo lqr does not read it"),
        ({"algo": "lqr"}, "phi", "missing.py:phi", "algo lqr does not read it"),
        ({"method": "plain"}, "hjb.weight", 0.1, "HJB loss is disabled"),
        ({"task": "Reacher-v5", "hjb.enabled": False}, "hjb.weight", 0.1, "HJB loss is disabled"),
        ({"hjb.enabled": False}, "hjb.form", "td", "HJB loss is disabled"),
        ({"method": "plain"}, "lqr.input_weight", 2, "neither as its base action"),
        ({"task": "Hopper-v5"}, "lqr.input_weight", 2, "no equilibrium"),
        ({}, "options.rate", 1, "user-defined"),
        ({}, "vary.mass", 0.1, "MuJoCo task"),
        ({"task": "Hopper-v5"}, "robot.escape", 1, "ctrl_rl.Robot"),
        ({}, "solver.effort", 2, "setting of solve, not of train"),
        ({}, "objective", "region", "setting of solve, not of train"),
        ({"algo": "hjb"}, "steps", 100, "setting of train, not of solve"),
        ({"algo": "hjb"}, "evaluation.every", 100, "solve does not train"),
        ({"algo": "hjb"}, "region.effort", 2, "objective region"),
        ({"algo": "hjb", "objective": "region"}, "solver.effort", 2, "objective cost"),
        ({"algo": "hjb", "objective": "region"}, "device", "cuda", "runs on the CPU"),
    ],
)
def test_an_unread_setting_is_refused_unless_it_is_optional(settings, key, value, reason):
    given = PENDULUM | settings | {key: value}
    with pytest.raises(InputError, match=f"^{key} would have no effect: .*{reason}"):
        resolve_job(given)
    job = resolve_job(given, optional_keys=[key])
    assert list(job.ignored_settings) == [key]
    assert job.config == resolve_job(PENDULUM | settings).config


def test_a_config_file_and_keywords_are_checked_alike(tmp_path):
    (tmp_path / "base.yaml").write_text("format_version: 2\nddpg: {batch: 8}\n")
    for arguments in ({"config": tmp_path / "base.yaml"}, {"ddpg": {"batch": 8}}):
        with pytest.raises(InputError, match=r"ddpg\.batch would have no effect"):
            ctrl_rl.train("pendulum", out=tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()


def test_a_user_defined_algorithm_may_read_any_algorithm_setting():
    settings = {"ddpg.batch": 8, "ppo.clip": 0.1, "options.rate": 1}
    job = resolve_job(PENDULUM | settings | {"algo": f"{FILE}:Bandit"})
    assert settings.items() <= job.settings.items()


@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "trpo"},
        {"algo": "a2c", "method": "plain"},
        {"algo": "ddpg"},
        {"algo": "ddpg", "ddpg.advantage_rate": True},
    ],
)
def test_changing_the_unread_settings_does_not_change_training(settings, monkeypatch):
    """Checks the declarations against the algorithms, by letting the unread values through."""
    changes = {
        "ppo.clip": 0.01,
        "ppo.learning_rate": 0.1,
        "trust_region.max_kl": 1e-4,
        "ddpg.ou_steps": 1,
        "ddpg.polyak": 1,
        "ddpg.twin_critics": False,
        "ddpg.target_smoothing": False,
        "ddpg.return_steps": 3,
        "hjb.weight": 9,
        "lqr.trust": 9,
        "lqr.input_weight": 9,
        "reward.bounded": False,
    }
    reference = make_trainer("pendulum", steps=128, **settings)
    unread = {key: value for key, value in changes.items() if key not in reference.job.settings}
    monkeypatch.setattr("ctrl_rl.workflows.resolution.check_given_settings", lambda *_: {})
    monkeypatch.setattr("ctrl_rl.workflows.resolution.reset_settings", lambda config, keys: config)
    changed = make_trainer("pendulum", steps=128, **settings | unread)
    assert changed.config != reference.config
    assert same_weights(run_training_steps(changed).policy, run_training_steps(reference).policy)


@pytest.mark.parametrize(
    ("settings", "stored_keys", "absent_keys"),
    [
        ({}, {"ppo", "hjb", "lqr", "steps"}, {"ddpg", "trust_region", "robot", "vary", "solver", "options"}),
        ({"hjb.weight": 0}, {"hjb"}, {"ddpg"}),
        ({"algo": "ddpg", "method": "plain", "ddpg.advantage_rate": True}, {"ddpg"}, {"ppo", "lqr"}),
        ({"task": "Hopper-v5", "algo": "ddpg", "vary.mass": 0.1}, {"vary"}, {"robot", "episode_seconds"}),
        ({"reward.increment": True, "reward.kernel": True}, {"reward"}, {"ddpg"}),
        ({"algo": "lqr"}, {"lqr"}, {"ppo", "hjb", "hidden", "gamma", "time"}),
        ({"algo": "hjb"}, {"solver", "method"}, {"steps", "ppo", "region"}),
        ({"algo": "hjb", "objective": "region"}, {"region"}, {"solver", "method"}),
    ],
)
def test_config_yaml_holds_only_what_is_read_and_reproduces_the_job(
    settings, stored_keys, absent_keys, tmp_path
):
    run, job = record_run(tmp_path, settings)
    content = yaml.safe_load(run.config_file.read_text())
    assert stored_keys <= content.keys()
    assert not absent_keys & content.keys()
    assert run.config == job.config
    assert resolve_job(run.stored_settings).config == job.config
    resumed_job = resolve_stored_job(run, {})
    assert resumed_job.config == job.config
    check_same_code(run, resumed_job)


@pytest.mark.parametrize("settings", [{}, {"algo": "lqr"}, {"algo": "hjb", "objective": "region"}])
def test_a_config_yaml_that_is_truncated_after_any_line_is_refused(settings, tmp_path):
    run, _ = record_run(tmp_path, settings)
    lines = run.config_file.read_text().splitlines(keepends=True)
    for line_count in range(1, len(lines)):
        run.config_file.write_text("".join(lines[:line_count]))
        with pytest.raises(InputError, match="truncated"):
            read_config_file(run.config_file)


@pytest.mark.parametrize("algo", ["ppo", "ddpg", "trpo", "lqr", "hjb"])
@pytest.mark.parametrize("stored_algo", ["ppo", "lqr", "hjb", "format 1"])
def test_a_stored_config_works_with_any_algorithm(stored_algo, algo, tmp_path):
    if stored_algo == "format 1":
        config_file = shutil.copy(FORMAT_1_RUNS / "trained" / "config.yaml", tmp_path)
    else:
        config_file = record_run(tmp_path, {"algo": stored_algo})[0].config_file
    job = resolve_with_config(config_file, task="pendulum", algo=algo)
    assert isinstance(job, SolveJob) == (algo == "hjb")
    assert (job.settings.get("steps", 0) > 0) == (algo not in ("lqr", "hjb"))


def test_a_stored_config_does_not_excuse_a_flag_and_its_ignored_values_are_logged(tmp_path, caplog):
    run, _ = record_run(tmp_path, {"ppo.clip": 0.1})
    with pytest.raises(InputError, match=r"ppo\.clip would have no effect"):
        resolve_with_config(run.config_file, algo="trpo", ppo={"clip": 0.3})
    warn_of_ignored_settings(resolve_with_config(run.config_file, algo="trpo"), run.stored_settings)
    assert "does not read: ppo.clip." in caplog.text


def test_a_setting_that_several_jobs_were_given_must_be_read_by_one():
    shared = {"ppo.clip": 0.1, "trust_region.max_kl": 0.1}
    ppo, trpo, ddpg = (
        resolve_job(PENDULUM | shared | {"algo": algo}, optional_keys=shared)
        for algo in ("ppo", "trpo", "ddpg")
    )
    check_settings_read([ppo, trpo, ddpg])
    check_settings_read([ppo, ddpg], exempt_keys=["trust_region.max_kl"])
    with pytest.raises(InputError, match=r"trust_region\.max_kl would have no effect: no run"):
        check_settings_read([ppo, ddpg])


def test_a_sweep_agents_trial_ignores_the_parameters_of_other_algorithms(monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "run")
    job = resolve_with_config(PENDULUM, algo="ddpg", ppo={"clip": 0.1})
    assert list(job.ignored_settings) == ["ppo.clip"]
