"""Each directory of examples/ is a whole job, run as its users would. `make check-wheel` repeats them."""

import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ctrl_rl.verification.storage import read_certificate


def run_example(name, tmp_path):
    source = Path(__file__).parents[1] / "examples" / name
    directory = shutil.copytree(source, tmp_path / name, ignore=shutil.ignore_patterns("runs"))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    process = subprocess.run(
        ["./run.sh"], cwd=directory, env=os.environ | {"PATH": path}, capture_output=True
    )
    assert process.returncode == 0, process.stderr.decode()
    return directory / "runs", process.stdout.decode()


def read_rows(file):
    return list(csv.DictReader(file.read_text("utf-8").splitlines()))


@pytest.mark.slow
def test_a_plant_is_solved_proven_and_run_in_c(tmp_path):
    runs, output = run_example("plant", tmp_path)
    certificate = read_certificate(runs / "ball/certificate.json").certificate
    assert "gap is 20.000 mm" in output and certificate.contains([0.021, 0])
    assert certificate.equilibrium == pytest.approx([0.02, 0], abs=1e-6)


@pytest.mark.slow
def test_an_env_with_its_phi_and_loss_is_swept_and_compared_over_five_seeds(tmp_path):
    runs, _ = run_example("env", tmp_path)
    trials = read_rows(runs / "sweeps/sweep/results.csv")
    assert [float(trials[0][key]) for key in ("ppo.learning_rate", "options.effort")] == [3e-3, 0.01]
    assert len({trial["eval_return"] for trial in trials}) == 4
    assert len(read_rows(runs / "study/data/runs.csv")) == 10
    assert (runs / "study/figures/1-method-and-plain.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
def test_a_robot_beside_an_envs_package_is_trained_and_driven_without_torch(tmp_path):
    assert "trolley is at 1.00" in run_example("robot", tmp_path)[1]
