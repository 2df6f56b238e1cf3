"""Certificates for runs: making, storing and checking them."""

import json
import shutil

import numpy as np
import pytest
import torch

import ctrl_rl
from ctrl_rl import InputError
from ctrl_rl.cli import main
from ctrl_rl.runs.run import Run
from ctrl_rl.solvers.hjb.problem import Problem
from ctrl_rl.verification.storage import read_certificate
from ctrl_rl.workflows.run_loop import check_controller_actions, load_run_subject
from fixtures import FILE, double_integrator, quick_solve, quick_train

pytestmark = pytest.mark.slow

QUICK = {"threads": 1, "region": {"effort": 0.015, "width": 12}}


def converges_from_boundary(system, policy, certificate, seconds):
    final_states = ctrl_rl.simulate(system, policy, certificate.edge(), seconds, control_period=0.02).states[
        -1
    ]
    return (final_states - torch.tensor(certificate.equilibrium)).abs().max() < 1e-2


@pytest.fixture(scope="module")
def region_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "<b>région"
    settings = {"effort": 0.06, "width": 16}
    return directory, quick_solve("roa-double-integrator", objective="region", region=settings, out=directory)


def test_a_learned_region_is_far_larger_than_lqrs_and_below_the_physical_limit(region_run):
    directory, region = region_run
    problem = Problem(region.system)
    lqr = ctrl_rl.certify(
        region.system, lyapunov=lambda x: (x @ x.new_tensor(problem.P) * x).sum(-1), policy=problem.lqr_policy
    )
    assert 30 * lqr.volume < region.certificate.volume < 718.848
    assert converges_from_boundary(region.system, ctrl_rl.Controller.load(directory), region.certificate, 80)
    x = region.system.sample_domain(12, np.random.default_rng(0)).reshape(3, 4, 2)
    assert ctrl_rl.Controller.load(directory)(x) == pytest.approx(region.policy(x.numpy()), abs=2e-5)
    assert region.certificate.lyapunov(x) == pytest.approx(region.cost_to_go(x.double().numpy()))


def test_a_stored_certificate_is_proven_again(region_run, capsys):
    directory, region = region_run
    assert main(["certify", str(directory), "--check", "--threads", "1"]) == 0
    assert f"proven: level {region.certificate.level!r}" in capsys.readouterr().out
    page = (directory / "certificate.html").read_text("utf-8")
    assert "continuous time and real arithmetic" in page
    assert "<img" in page
    assert "<b>" not in page


@pytest.mark.parametrize(("field", "status"), [("level", "refuted"), ("volume", "unknown")])
def test_an_inflated_certificate_fails_its_check(region_run, tmp_path, field, status):
    file = shutil.copytree(region_run[0], tmp_path / "copy") / "certificate.json"
    record = json.loads(file.read_bytes())
    file.write_text(json.dumps(record | {field: 1.5 * record[field]}))
    assert ctrl_rl.check_certificate(file.parent, threads=1).status == status
    assert read_certificate(file).certificate.status == status
    [backup] = file.parent.glob("certificate.edited-*.json")
    assert json.loads(backup.read_bytes())[field] == 1.5 * record[field]


def test_another_controller_or_a_corrupt_certificate_is_refused(region_run, finished_run, tmp_path):
    directory = shutil.copytree(region_run[0], tmp_path / "copy")
    shutil.copy(finished_run.controller_file, directory)
    with pytest.raises(InputError, match="not the controller that was certified"):
        ctrl_rl.check_certificate(directory)
    record = json.loads((directory / "certificate.json").read_bytes())
    for change, cause in [({"loop": record["loop"][400:]}, "corrupt"), ({"format_version": 9}, "Upgrade")]:
        (directory / "certificate.json").write_text(json.dumps(record | change))
        with pytest.raises(InputError, match=cause):
            ctrl_rl.check_certificate(directory)


def test_a_smaller_proof_does_not_replace_a_larger_one(region_run, tmp_path):
    directory = shutil.copytree(region_run[0], tmp_path / "copy")
    before = (directory / "certificate.json").read_bytes()
    assert ctrl_rl.certify(directory, level=0.01, threads=1).proven
    assert (directory / "certificate.json").read_bytes() == before


def test_a_plant_with_no_input_gets_a_region_and_no_controller(tmp_path):
    settings = {"effort": 0.03, "width": 12}
    region = quick_solve("roa-reversed-van-der-pol", objective="region", region=settings, out=tmp_path)
    assert 6.5 < region.certificate.volume < 13.7222
    assert not (tmp_path / "controller.onnx").exists()
    assert ctrl_rl.check_certificate(tmp_path, threads=1).proven


@pytest.mark.parametrize("strategy", ["collocation", "rollouts"])
@pytest.mark.usefixtures("short_verdict")
def test_an_hjb_solution_is_certified_by_its_own_cost_to_go(strategy, tmp_path):
    system = double_integrator(
        dynamics=lambda x, u: torch.stack([x[..., 1], u[..., 0] - 0.1 + x[..., 0].sin()], -1),
        input_cost=ctrl_rl.LogCosine(1.0),
        input_bounds=(-2, 3),
        equilibrium=(0, None),
        control_period=0.02,
    )
    solution = quick_solve(system, solver={"strategy": strategy, "effort": 0.1, "width": 8}, out=tmp_path)
    with pytest.raises(InputError, match="Pass it again as system="):
        ctrl_rl.certify(tmp_path)
    certificate = ctrl_rl.certify(tmp_path, system=system, threads=1)
    assert certificate.proven
    assert certificate.volume > 1
    assert converges_from_boundary(system, solution.policy, certificate, 10)
    weaker = system.replace(
        dynamics=lambda x, u: torch.stack([x[..., 1], (u[..., 0] - 0.1) / 9 + x[..., 0]], -1)
    )
    with pytest.raises(InputError, match="has changed"):
        ctrl_rl.check_certificate(tmp_path, system=weaker)


@pytest.mark.usefixtures("short_verdict")
def test_the_controller_of_a_plant_that_is_not_affine_in_u_matches_its_policy(tmp_path):
    """Its greedy input comes from a search, whose finite differences amplify float32's rounding."""
    system = double_integrator(
        dynamics=lambda x, u: torch.stack([x[..., 1], u[..., 0].tanh() + 0.2 * u[..., 0] ** 3], -1),
        input_bounds=(-2, 3),
        control_period=0.02,
    )
    quick_solve(system, solver={"strategy": "collocation", "effort": 0.03, "width": 8}, out=tmp_path)
    assert ctrl_rl.certify(tmp_path, system=system, level=0.01, threads=1).proven

    run = Run(tmp_path)
    subject = load_run_subject(run, {"task": system})
    random = np.random.default_rng(0)
    states = system.sample_domain(20_000, random).numpy() * np.geomspace(1e-5, 1, 20_000)[:, None]
    check_controller_actions(run, subject, states)
    with pytest.raises(InputError, match="not the controller of this checkpoint"):
        check_controller_actions(run, subject._replace(policy=lambda x: 1.01 * subject.policy(x)), states)


@pytest.mark.parametrize("algo", ["ppo", "ddpg"])
def test_a_trained_policy_is_certified_with_a_fitted_v(algo, tmp_path):
    run = quick_train(f"{FILE}:double_integrator", tmp_path, algo=algo, hidden=[8])
    certificate = ctrl_rl.certify(run, **QUICK)
    assert certificate.proven
    assert certificate.volume > 2
    assert converges_from_boundary(double_integrator(), run.controller, certificate, 15)
    assert ctrl_rl.check_certificate(run, threads=1).level == certificate.level


def test_a_policy_that_misses_the_goal_is_certified_about_its_own_equilibrium(tmp_path):
    def policy(x):
        return 0.05 - x[..., :1] - 2 * x[..., 1:]

    certificate = ctrl_rl.certify(double_integrator(), policy=policy, out=tmp_path, **QUICK)
    assert certificate.proven
    assert certificate.equilibrium == pytest.approx([0.05, 0])
    assert certificate.volume > 2
    assert ctrl_rl.check_certificate(tmp_path, threads=1).proven
    with pytest.raises(InputError, match="already holds"):
        ctrl_rl.certify(double_integrator(), policy=policy, out=tmp_path)


def test_an_unstable_loop_is_refuted_before_any_fitting(capsys):
    assert main(["certify", "pendulum"]) == 1
    assert "refuted: level 0.0" in capsys.readouterr().out


def test_a_simulator_cannot_be_certified(finished_run):
    with pytest.raises(InputError, match="needs a plant's equations"):
        ctrl_rl.certify(finished_run)
