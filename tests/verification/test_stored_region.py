"""A region run in checkpoint format 1 still loads, and is proven again.

Commit fe43499 wrote `stored_region`. Its `expected.json` has that commit's V and policy at a few states.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import ctrl_rl
from ctrl_rl.runs.run import Run
from ctrl_rl.workflows.stored_solution import load_lyapunov_source

STORED = Path(__file__).with_name("stored_region")
EXPECTED = json.loads((STORED / "expected.json").read_bytes())
SUMMARY = json.loads((STORED / "run" / "summary.json").read_bytes())


@pytest.fixture
def run(tmp_path):
    return Run(shutil.copytree(STORED, tmp_path / "project") / "run")


def test_the_checkpoint_gives_the_stored_values_and_actions(run):
    assert {"value/bowl", "policy/features.centre"} <= run.load_checkpoint()[0].keys()
    source = load_lyapunov_source(run)
    states = np.array(EXPECTED["states"])
    assert source.cost_to_go(states) == pytest.approx(EXPECTED["values"], rel=1e-12)
    assert source.policy(states) == pytest.approx(np.array(EXPECTED["actions"]), rel=1e-12)


@pytest.mark.slow
def test_the_stored_level_is_proven_again(run):
    certificate = ctrl_rl.check_certificate(run, threads=1)
    assert certificate.proven
    assert "traced again" in certificate.reason
    assert certificate.level == SUMMARY["level"]


@pytest.mark.slow
def test_the_checkpoints_own_v_is_proven_to_the_stored_level(run, tmp_path):
    certificate = ctrl_rl.certify(run, out=tmp_path / "proof", threads=1)
    assert certificate.proven
    assert certificate.level == pytest.approx(SUMMARY["level"], rel=1e-5)
    assert certificate.volume == pytest.approx(SUMMARY["volume"], rel=1e-3)


def test_a_fitting_setting_is_refused_for_the_runs_own_v(run):
    stored_bytes = (run.path / "certificate.json").read_bytes()
    with pytest.raises(ctrl_rl.InputError, match=r"region\.effort would not be used"):
        ctrl_rl.certify(run, region={"effort": 2})
    with pytest.raises(ctrl_rl.InputError, match="compile would not be used"):
        ctrl_rl.check_certificate(run, compile=False)
    assert (run.path / "certificate.json").read_bytes() == stored_bytes
