import csv
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import yaml
from filelock import FileLock

import ctrl_rl
from ctrl_rl import InputError, TrainingError
from ctrl_rl.runs.run import Run
from ctrl_rl.studies.design import read_design
from ctrl_rl.studies.launching import Launcher
from ctrl_rl.studies.resolving import ArmResolver, check_runs
from ctrl_rl.studies.workers import RunRequest, complete_run
from ctrl_rl.workflows.job import resolve_job
from fixtures import COMMAND, QUICK, outcome

PPO_SETTINGS = {key: value for key, value in QUICK.items() if not key.startswith("ddpg.")}
DDPG_SETTINGS = {key: value for key, value in QUICK.items() if not key.startswith("ppo.")}
TASK = {"task": "double-pendulum-recovery"}
SETTINGS = PPO_SETTINGS | TASK | {"steps": 256}
SHIPPED = sorted((Path(__file__).parents[2] / "experiments").glob("*.yaml"))
STORED_PROJECT = Path(__file__).parents[1] / "stored" / "format-1" / "project"


def write_experiment(directory, **content):
    file = directory / "study.yaml"
    file.write_text(yaml.safe_dump({"seeds": [0], "settings": SETTINGS} | content, sort_keys=False))
    return file


def resolve_arms(file, directory=None, wandb=False):
    design = read_design(file)
    arms = ArmResolver(file, Launcher(wandb=wandb), directory).resolve_design(design)
    if directory is not None:
        check_runs(arms, design.seeds, directory)
    return {resolved.arm.name: resolved for resolved in arms}


@pytest.mark.slow
def test_an_experiment_runs_once_reports_and_notices_edits(tmp_path):
    arms = {"=1+1": {"algo": "lqr"}, "../<b>x</b>": {"method": "plain"}, "method": None}
    content = {"seeds": [3, 4], "arms": arms, "comparisons": [{"arm": "method", "rival": "=1+1"}]}
    results = ctrl_rl.experiment(write_experiment(tmp_path, **content), out=tmp_path / "out", workers=1)
    runs = [run for arm_runs in results.runs.values() for run in arm_runs]
    assert [run.config.seed for run in runs] == [3, 4] * 3
    assert {run.path.parent for run in runs} == {tmp_path / "out"}
    assert "<b>" not in results.report_file.read_text()
    rows = list(csv.DictReader((tmp_path / "out" / "results.csv").read_text().splitlines()))
    assert rows[0]["arm"] == "'=1+1"
    assert float(rows[2]["return"]) == pytest.approx(sum(run.summary["return_mean"] for run in runs[4:]) / 2)

    modification_times = [run.summary_file.stat().st_mtime_ns for run in runs]
    assert (
        ctrl_rl.experiment(write_experiment(tmp_path, **content), out=tmp_path / "out").tables
        == results.tables
    )
    assert [run.summary_file.stat().st_mtime_ns for run in runs] == modification_times
    figure = next((tmp_path / "out" / "figures").glob("*.pdf"))
    figure.write_text("annotated")
    with pytest.raises(InputError, match=f"{figure.name} has been edited"):
        ctrl_rl.experiment(write_experiment(tmp_path, **content), out=tmp_path / "out")
    assert figure.read_text() == "annotated"
    with pytest.raises(InputError, match=r"was run with gamma = .* now asks for 0\.5"):
        ctrl_rl.experiment(
            write_experiment(tmp_path, **content, settings=SETTINGS | {"gamma": 0.5}), out=tmp_path / "out"
        )


def test_a_grid_becomes_an_arm_for_each_point(tmp_path):
    grid = {"ppo": {"epochs": [1, 2]}, "hidden": [[8], [8, 8]]}
    arms = read_design(write_experiment(tmp_path, arms={"a": {"gamma": 0.5, "grid": grid}})).arms
    assert arms[1].name == "a ppo.epochs=1 hidden=[8, 8]"
    points = [
        (arm.settings["gamma"], arm.settings["ppo.epochs"], len(arm.settings["hidden"])) for arm in arms
    ]
    assert points == [(0.5, 1, 1), (0.5, 1, 2), (0.5, 2, 1), (0.5, 2, 2)]


@pytest.mark.slow
def test_a_stopped_or_killed_experiment_saves_and_continues(tmp_path):
    file = write_experiment(
        tmp_path, settings=DDPG_SETTINGS | TASK, arms={"slow": {"algo": "ddpg", "steps": 4000}}
    )
    run = Run(tmp_path / "runs/study/slow-seed0")
    saved_tick = 0
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        row_count = len(run.metrics) if run.begun else 0
        with subprocess.Popen([*COMMAND, "experiment", file], cwd=tmp_path) as process:
            while process.poll() is None and not (
                run.metrics_file.exists() and len(run.metrics) > row_count + 1
            ):
                time.sleep(0.02)
            process.send_signal(signal_number)
        with FileLock(run.path / ".lock", timeout=60):  # held until the worker has stopped
            assert not run.finished
            assert run.load_checkpoint()[1]["tick"] > saved_tick
            saved_tick = run.load_checkpoint()[1]["tick"]
    first_row = run.metrics[0]
    ctrl_rl.experiment(file, out=run.path.parent)
    assert run.summary["steps"] == 4000
    assert run.metrics[0] == first_row


@pytest.mark.slow
def test_failed_runs_are_named_and_do_not_stop_the_others(tmp_path):
    (tmp_path / "crash.py").write_text("import os\ndef loss(agent, batch):\n    os._exit(7)\n")
    arms = {
        "dies": {"extra_losses": f"{tmp_path}/crash.py:loss"},
        "odd": {"steps": 9},
        "fine": {"algo": "lqr"},
    }
    with pytest.raises(
        TrainingError, match=r"(?s)2 of 3 runs failed.*dies-seed0: .*status 7.*odd-seed0: PPO"
    ):
        ctrl_rl.experiment(write_experiment(tmp_path, arms=arms), out=tmp_path / "out", workers=1)
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert Run(tmp_path / "out/fine-seed0").finished
    assert "<td>fine</td>" in page
    assert page.index("dies-seed0") < page.index("status 7") < page.index("odd-seed0") < page.index("<img")


@pytest.mark.slow
def test_twelve_runs_survive_kill_9_at_random_moments(tmp_path):
    arms = {
        "ppo": {"steps": 2048},
        "plain": {"steps": 2048, "method": "plain"},
        "ddpg": {"algo": "ddpg", "steps": 384},
    }
    file = write_experiment(
        tmp_path, seeds=[0, 1, 2, 3], arms=arms, settings=QUICK | TASK | {"checkpoint_every": 128}
    )
    directory = tmp_path / "killed"
    random = np.random.default_rng(0)
    interrupted = set()

    def get_metrics_times():
        return {file: file.stat().st_mtime_ns for file in directory.glob("*/metrics.csv")}

    for _ in range(3):
        before = get_metrics_times()
        with psutil.Popen([*COMMAND, "experiment", file, "--out", directory, "--workers", "2"]) as process:
            while process.poll() is None and get_metrics_times() == before:
                time.sleep(0.02)
            time.sleep(random.uniform(0, 2))
            for member in [process, *process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        interrupted |= {file.parent for file in get_metrics_times() if not Run(file.parent).finished}
    assert interrupted
    ctrl_rl.experiment(file, out=directory, progress=False)
    for resolved in resolve_arms(file).values():
        arm = resolved.arm
        for seed in range(4):
            uninterrupted = ctrl_rl.train(
                out=tmp_path / arm.get_directory_name(seed),
                config=resolved.settings,
                seed=seed,
                progress=False,
            )
            assert outcome(Run(directory / arm.get_directory_name(seed))) == outcome(uninterrupted)


@pytest.mark.slow
def test_tasks_are_pooled_and_the_report_comes_with_its_figures_and_data(tmp_path):
    tasks = {
        "InvertedPendulum-v5": {"low": 0, "high": 1000, "threshold": 999},
        "double-pendulum-recovery": {"settings": {"evaluation.final_episodes": 6}},
    }
    arms = {"lqr": {"algo": "lqr"}, "untrained": {"method": "plain", "steps": 0}}
    content = {
        "seeds": [0, 1],
        "settings": PPO_SETTINGS,
        "tasks": tasks,
        "comparisons": [{"arm": "lqr", "rival": "untrained"}],
    }
    results = ctrl_rl.experiment(
        write_experiment(tmp_path, arms=arms, **content), out=tmp_path / "out", workers=1
    )
    tables = {table.title: table.rows for table in results.tables}
    recovery_returns = [
        run.summary["return_mean"]
        for arm in arms
        for run in results.runs[f"{arm} on double-pendulum-recovery"]
    ]
    assert tables["Interquartile mean"][0]["IQM"] == pytest.approx(1)
    assert tables["Interquartile mean"][1]["IQM"] < 0.1
    assert min(recovery_returns[:2]) > max(recovery_returns[2:])
    assert tables["Probability of improvement"][0]["probability"] == 1
    assert [(row["reached"], row["median steps"]) for row in tables["Time to the threshold"]] == [
        ("2 of 2", 0),
        ("0 of 2", "never"),
    ]
    assert [row["episodes"] for row in tables["Scores"]] == [4, 4, 6, 6]
    assert len(tables["Differences"]) == 2
    figures = list((tmp_path / "out/figures").glob("*.pdf"))
    assert len(figures) == results.report_file.read_text("utf-8").count("<img") == 4
    assert all(figure.read_bytes().startswith(b"%PDF") for figure in figures)
    rows = list(csv.DictReader((tmp_path / "out/data/runs.csv").read_text("utf-8").splitlines()))
    assert [float(row["return_mean"]) for row in rows[4:]] == recovery_returns
    assert f"torch {torch.__version__.partition('+')[0]}" in rows[0]["versions"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"arms": {}}, "arms"),
        ({"arms": {"a": {"gama": 0.9}}}, "arm 'a': Unknown setting 'gama'. Did you mean 'gamma'"),
        ({"arms": {"a": {"grid": {"gamma": 0.9}}}}, "list of values"),
        (
            {"arms": {"a": {"grid": {key: list(range(999)) for key in ["steps", "envs", "hidden"]}}}},
            "at most",
        ),
        ({"arms": {"a": {"seed": 1}}}, "from `seeds`"),
        ({"arms": {"a": None}, "tasks": ["pendulum"]}, "neither `settings` nor an arm may name a task"),
        ({"arms": {"a": None}, "seeds": [1, 1]}, "listed twice"),
        ({"arms": {"a": None}, "seeds": 5}, "seeds"),
        ({"arms": {"a": None}, "setting": {}}, "Did you mean 'settings'"),
        ({"arms": {"a b": None, "A-b": None}}, "have the same directory"),
        ({"arms": {"a": {"ddpg.polyak": 0.1}, "b": {"algo": "ddpg"}}}, r"arm 'a': .*ddpg\.polyak"),
        ({"arms": {"a": {"algo": "ddpg"}, "b": {"algo": "lqr"}}}, r"ppo\..*no run of this study reads it"),
        ({"arms": {"a": {"grid": {"ddpg.polyak": [0.1, 0.2]}}}}, r"arm 'a': .*ddpg\.polyak"),
        (
            {"arms": {"plain": None}, "comparisons": [{"arm": "plane", "rival": "plain"}]},
            "Did you mean 'plain'",
        ),
        ({"arms": {"a": None}, "seeds": list(range(10_001))}, "at most 10,000"),
    ],
)
def test_a_faulty_file_is_refused_before_anything_runs(content, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        ctrl_rl.experiment(write_experiment(tmp_path, **content), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: file.stem)
def test_the_shipped_experiments_are_valid(file):
    design = read_design(file)
    assert len({repr(resolved.job.settings) for resolved in resolve_arms(file).values()}) == len(design.arms)


def test_an_arm_omits_the_shared_and_grid_settings_that_only_others_read(tmp_path):
    arms = {"learner": {"ddpg.polyak": 0.1, "grid": {"algo": ["ppo", "ddpg"]}}, "lqr": {"algo": "lqr"}}
    file = write_experiment(tmp_path, settings={"task": "pendulum", "ppo.epochs": 3}, arms=arms)
    keys = [resolved.settings.keys() - {"task", "algo", "wandb"} for resolved in resolve_arms(file).values()]
    assert keys == [{"ppo.epochs"}, {"ddpg.polyak"}, set()]


@pytest.mark.parametrize(
    "name", ["results.csv", "report.html", "data/runs.csv", "data/scores.csv", "a-seed0/summary.json"]
)
def test_a_foreign_file_is_refused_before_anything_runs(name, tmp_path):
    file = tmp_path / "out" / name
    file.parent.mkdir(parents=True)
    file.write_text("the user's")
    with pytest.raises(InputError, match=file.name):
        ctrl_rl.experiment(write_experiment(tmp_path, arms={"a": None}), out=tmp_path / "out")
    assert [path for path in (tmp_path / "out").rglob("*") if path.is_file()] == [file]
    assert file.read_text() == "the user's"


def test_names_keep_their_spelling(tmp_path):
    file = tmp_path / "study.yaml"
    file.write_text("seeds: [0]\narms: {0.1: , 0.10: , on: , yes: }\ncomparisons: [{arm: 0.10, rival: on}]")
    design = read_design(file)
    assert [arm.name for arm in design.arms] == ["0.1", "0.10", "on", "yes"]
    assert design.pairs == (("0.10", "on"),)


@pytest.mark.parametrize("is_requested", [False, True])
def test_only_the_command_turns_wandb_on(is_requested, tmp_path):
    file = write_experiment(tmp_path, settings={"task": "pendulum"}, arms={"a": {"wandb": not is_requested}})
    assert resolve_arms(file, wandb=is_requested)["a"].job.config.wandb == is_requested


def test_a_worker_refuses_code_that_changed_after_the_study_began(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_GROUP", "study")  # A worker sets it.
    project = shutil.copytree(STORED_PROJECT, tmp_path / "project", ignore=shutil.ignore_patterns("runs"))
    settings = {"task": f"{project}/plant.py:system"}
    request = RunRequest(tmp_path / "run", settings, resolve_job(settings).identities)
    (project / "parameters.py").write_text("DAMPING = 7.0\n")
    assert "task.dynamics.DAMPING differs" in complete_run(request)
    assert not request.directory.exists()


def test_a_moved_study_of_format_1_keeps_its_runs_and_their_episode_length(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED_PROJECT, tmp_path / "project"))
    stored_run = shutil.copytree("runs/ppo", "runs/study/a-seed0")
    stored_settings = Run(stored_run).settings | {"task": "plant.py:system"}
    settings = resolve_job(stored_settings, optional_keys=stored_settings.keys()).settings
    for key in ("format_version", "seed", "control_period", "episode_seconds"):
        settings.pop(key, None)
    settings["task"] = "plant.py:system"
    file = write_experiment(tmp_path, settings=settings, arms={"a": None, "new": {"gamma": 0.5}})
    arms = resolve_arms(file, Path("runs/study"))
    assert [resolved.job.config.episode_seconds for resolved in arms.values()] == [5, 5]
    assert resolve_arms(file)["a"].job.config.episode_seconds != 5
    file = write_experiment(tmp_path, settings=settings, arms={"a": {"episode_seconds": 9}})
    with pytest.raises(InputError, match="was run with episode_seconds"):
        resolve_arms(file, Path("runs/study"))
