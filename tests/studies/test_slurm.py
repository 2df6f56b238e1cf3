"""Against a real one-node Slurm. The test runs this file again, as a script, beside the cluster."""

import os
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

import ctrl_rl
from ctrl_rl.runs.run import Run
from ctrl_rl.studies.pruning import MetricHistory, TrialPruner
from ctrl_rl.studies.slurm import _submit_jobs, run_on_slurm
from ctrl_rl.studies.sweep_file import Hyperband, Metric
from ctrl_rl.studies.workers import RunRequest
from fixtures import COMMAND, QUICK, outcome

ROOT = Path(__file__).parents[2]
QUICK_PPO = {key: value for key, value in QUICK.items() if not key.startswith("ddpg.")}
LONG = QUICK_PPO | {"task": "double-pendulum-recovery", "steps": 40_000, "compile": False}


def wait_until(condition):
    deadline = time.monotonic() + 150
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def run_slurm_command(*command):
    return subprocess.check_output(command, text=True).split()


def run_scenario(directory):
    arms = {"long": LONG, "faulty": LONG | {"steps": 9}}
    (directory / "study.yaml").write_text(yaml.safe_dump({"seeds": [5], "arms": arms}, sort_keys=False))
    command = [*COMMAND, "experiment", "study.yaml", "--launcher", "slurm", "--slurm", "partition=main"]
    run = Run(directory / "runs/study/long-seed5")
    saved_ticks = [0]

    def is_training():
        return run.metrics_file.exists() and run.metrics[-1]["step"] > 8 * saved_ticks[-1]

    def has_saved():
        return run.checkpoint_file.exists() and run.load_checkpoint()[1]["tick"] > saved_ticks[-1]

    def is_waiting():
        return run_slurm_command("squeue", "-h", "-j", job, "-o", "%T") == ["PENDING"]

    with subprocess.Popen(command, cwd=directory) as launcher:
        wait_until(is_training)
        launcher.kill()
    with subprocess.Popen(command, cwd=directory, stderr=subprocess.PIPE, text=True) as launcher:
        job = "1_0"
        warning = ["scancel", "--signal=USR2", job]
        preemption = ["sbatch", "-p", "urgent", "-c", "2", "-o", os.devnull, "--wrap", "true"]
        for interruption in (warning, preemption):
            wait_until(is_training)
            run_slurm_command(*interruption)
            wait_until(has_saved)
            wait_until(is_waiting)
            saved_ticks.append(run.load_checkpoint()[1]["tick"])
            assert not run.finished
            run_slurm_command("scontrol", "update", f"JobId={job}", "StartTime=now")
        errors = launcher.communicate()[1]
    assert launcher.returncode == 1, errors
    assert "1 of 2 runs failed" in errors
    assert "faulty-seed5: PPO" in errors
    assert "Restarts=2" in run_slurm_command("scontrol", "show", "job", job), (
        "the second launcher must adopt the first's job"
    )


@pytest.mark.slow
def test_a_requeued_and_preempted_run_ends_as_an_uninterrupted_one(tmp_path):
    if (
        os.geteuid()
        or not shutil.which("slurmctld")
        or subprocess.run(["unshare", "--net", "true"]).returncode
    ):
        pytest.skip("needs root, network namespaces and Debian's Slurm")
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    subprocess.run(
        [ROOT / ".ci/with-slurm", sys.executable, __file__, tmp_path],
        env=environment,
        check=True,
        timeout=400,
    )
    uninterrupted = ctrl_rl.train(out=tmp_path / "uninterrupted", config=LONG, seed=5, progress=False)
    assert outcome(Run(tmp_path / "runs/study/long-seed5")) == outcome(uninterrupted)
    assert "faulty-seed5" in (tmp_path / "runs/study/report.html").read_text("utf-8")


def test_without_slurm_the_cause_is_named(tmp_path, monkeypatch):
    (tmp_path / "study.yaml").write_text(
        yaml.safe_dump({"seeds": [0], "arms": {"a": LONG | {"device": "cuda"}}})
    )
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ctrl_rl.InputError, match="needs Slurm's sbatch"):
        ctrl_rl.experiment(tmp_path / "study.yaml", out=tmp_path / "out", launcher="slurm")


@pytest.fixture
def queue_file(tmp_path, monkeypatch):
    """The output of a mock squeue. The mock sbatch gives each submission the id 42."""
    for name, script in {
        "sbatch": "echo Submitted batch job 42",
        "srun": "",
        "squeue": 'cat "$0.txt"',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    (tmp_path / "squeue.txt").touch()
    return tmp_path / "squeue.txt"


@pytest.mark.parametrize(
    ("limit", "minutes"), [(45, 45), ("10:30", 11), ("2:05:00", 125), ("1-2", 1560), ("1-0:07", 1447)]
)
@pytest.mark.usefixtures("queue_file")
def test_submitit_and_sbatch_get_the_same_time_limit(limit, minutes, tmp_path):
    _submit_jobs([RunRequest(tmp_path / "run", {"threads": 1})], tmp_path, {"time": limit}, None)
    [pickle_file] = tmp_path.glob("42*_submitted.pkl")
    assert pickle.loads(pickle_file.read_bytes())._timeout_min == minutes
    script_lines = (tmp_path / "42_submission.sh").read_text().splitlines()
    assert [line for line in script_lines if "--time" in line] == [f"#SBATCH --time={minutes}"]


def test_a_queued_job_is_adopted_only_with_the_same_settings(queue_file, tmp_path):
    def submit(**settings):
        return _submit_jobs([RunRequest(tmp_path / "run", settings)], tmp_path, {}, None)

    job_ids = submit(threads=1, gamma=0.9)
    queue_file.write_text("42\n")
    (tmp_path / "sbatch").write_text("#!/bin/sh\nexit 1\n")
    assert submit(threads=2, gamma=0.9) == job_ids
    with pytest.raises(ctrl_rl.InputError, match=r"queued with gamma = 0\.9, and the file now asks for 0\.5"):
        submit(threads=1, gamma=0.5)


@pytest.mark.usefixtures("queue_file")
def test_a_job_that_left_the_queue_unfinished_failed_unless_it_was_pruned(tmp_path):
    history_file = tmp_path / "history.json"
    MetricHistory("loss", [0], [1], is_pruned=True).write(history_file)
    pruner = TrialPruner(Hyperband(type="hyperband", min_iter=1), Metric(name="loss"), history_file, {})
    requests = [
        RunRequest(tmp_path / "pruned", {"threads": 1}, pruner=pruner),
        RunRequest(tmp_path / "killed", {"threads": 1}),
    ]
    failures = {}
    run_on_slurm(requests, failures.__setitem__, tmp_path / "slurm", {}, None)
    assert failures[tmp_path / "pruned"] is None
    assert "Slurm job 42_1 ended early" in failures[tmp_path / "killed"]
    assert pickle.loads((tmp_path / "slurm/42_0_submitted.pkl").read_bytes()).args[0].pruner == pruner


if __name__ == "__main__":
    run_scenario(Path(sys.argv[1]))
