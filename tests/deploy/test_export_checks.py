"""What export refuses: controllers that fail at their control period, and files that are not its own."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import ctrl_rl
from ctrl_rl import InputError
from ctrl_rl.cli import main
from ctrl_rl.runs.run import Run
from ctrl_rl.tasks.ode import SystemTask
from ctrl_rl.workflows.sampled_region import simulate_region
from ctrl_rl.workflows.saving import save_controller
from fixtures import double_integrator, quick_solve

STORED = Path(__file__).parents[1] / "stored"
PENDULUM_CONTROLLER = STORED / "format-1" / "trained" / "controller.onnx"
CRANE_CONTROLLER = STORED / "format-2" / "controller.onnx"


class Feedback(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def save_feedback(function, system, directory):
    run = Run(directory)
    save_controller(run, Feedback(function), SystemTask(system))
    return run


def make_scalar_system(dynamics, radius, control_period):
    return ctrl_rl.System(
        dynamics=dynamics,
        state_cost=compute_square,
        input_cost=1.0,
        state_bounds=([-radius], [radius]),
        control_period=control_period,
    )


def compute_square(x):
    return x.square().sum(-1)


@pytest.mark.parametrize("period", [0.1, 1.3])
def test_a_continuous_design_is_refused_at_too_long_a_period(period, tmp_path, capsys):
    gain = [1, 3**0.5]
    system = double_integrator(control_period=period)
    run = save_feedback(lambda x: -x @ torch.tensor(gain)[:, None], system, tmp_path)
    closed_loop = np.array([[1, period], [0, 1]]) - np.outer([period**2 / 2, period], gain)
    spectral_radius = np.abs(np.linalg.eigvals(closed_loop)).max()
    assert run.controller.sampled_loop.growth == pytest.approx(spectral_radius, rel=1e-3)
    assert main(["export", str(tmp_path)]) == (2 if spectral_radius > 1 else 0)
    assert (tmp_path / "controller.c").exists() != ("loop is unstable" in capsys.readouterr().err)
    assert main(["export", str(run.controller_file), "--force"]) == 0


def test_an_unstable_loop_is_refused_however_short_its_period(tmp_path):
    system = make_scalar_system(lambda x, u: x + u, 1, control_period=1e-5)
    run = save_feedback(lambda x: -0.5 * x, system, tmp_path)
    assert run.controller.sampled_loop.growth - 1 == pytest.approx(0.5e-5, rel=1e-2)
    with pytest.raises(InputError, match="unstable"):
        ctrl_rl.export(run)


def test_a_neutral_mode_is_accepted(tmp_path):
    run = save_feedback(lambda x: -x[..., 1:], double_integrator(), tmp_path)
    assert ctrl_rl.export(run).growth == pytest.approx(1, abs=1e-9)


@pytest.mark.usefixtures("short_verdict")
@pytest.mark.slow
def test_an_unconverged_solve_is_refused_also_apart_from_its_run(tmp_path):
    solution = quick_solve("pendulum", solver={"effort": 0.005, "width": 4}, out=tmp_path / "run")
    assert not solution.converged
    copied_file = shutil.copy(tmp_path / "run" / "controller.onnx", tmp_path)
    for source in (tmp_path / "run", copied_file):
        with pytest.raises(InputError, match="has not converged"):
            ctrl_rl.export(source)
        assert ctrl_rl.export(source, force=True).source.exists()


@pytest.mark.parametrize("name", ["", "controller.onnx"])
def test_an_unconverged_solve_of_format_1_is_refused(name, tmp_path):
    with pytest.raises(InputError, match="has not converged"):
        ctrl_rl.export(STORED / "format-1" / "solved" / name, out=tmp_path)
    assert not list(tmp_path.iterdir())


# With ẋ = u and a held input, x ← x + h·u(x) exactly. Each policy is stable at 0, and in continuous time.
SAMPLED_CASES = {
    "converges": (lambda x: -x - x**3, 4.0, None),
    "diverges": (lambda x: -x - x**3, 5.0, 19**0.5),  # |1 − h(1 + x²)| > 1
    "cycles inside the domain": (
        lambda x: -x - 4 * x * (x.abs() > 1) / x.abs().clamp(min=1e-3) * 7,
        4.0,
        1.0,
    ),
}


@pytest.mark.parametrize("case", SAMPLED_CASES)
def test_escapes_agree_with_the_exact_sampled_map(case, tmp_path):
    policy, radius, smallest_escape = SAMPLED_CASES[case]
    system = make_scalar_system(lambda x, u: u, radius, control_period=0.1)
    certificate = ctrl_rl.certify(system, policy=lambda x: -x, lyapunov=compute_square, threads=1)
    check = simulate_region(system, save_feedback(policy, system, tmp_path).controller, certificate)
    assert check.trajectory_count > 500
    if smallest_escape is None:
        assert check.escape_count == 0
        return
    assert abs(check.escaping_state[0]) == pytest.approx(smallest_escape, abs=0.05)
    state = torch.tensor([check.escaping_state], dtype=torch.float64)
    for _ in range(1000):
        state = state + 0.1 * policy(state)
    assert not state.abs() < 0.5


def test_a_slow_loop_is_not_taken_for_a_stalled_one(tmp_path, monkeypatch):
    monkeypatch.setattr("ctrl_rl.workflows.sampled_region.MAX_WINDOW_PERIODS", 40)
    monkeypatch.setattr("ctrl_rl.workflows.sampled_region.MAX_PERIODS", 400)
    system = make_scalar_system(lambda x, u: u, 1, control_period=1e-4)
    certificate = ctrl_rl.certify(system, policy=torch.neg, lyapunov=compute_square, threads=1)
    controller = save_feedback(torch.neg, system, tmp_path).controller
    assert simulate_region(system, controller, certificate).escape_count == 0


@pytest.mark.parametrize(("period", "escapes"), [(0.02, False), (0.2, True)])
@pytest.mark.slow
def test_a_certified_run_is_exported_only_if_its_region_holds_at_the_control_period(
    period, escapes, tmp_path
):
    system = make_scalar_system(lambda x, u: x**3 + u, 3, period)
    quick_solve(system, out=tmp_path)
    assert ctrl_rl.certify(tmp_path, system=system, threads=1).contains([2.99])
    controller = Run(tmp_path).controller
    state = np.array([2.99])
    for _ in range(200):
        action = controller(state)
        state = solve_ivp(lambda _, x, u: x**3 + u, (0, period), state, args=(action,), rtol=1e-8).y[:, -1]
        if abs(state[0]) > 100:
            break
    assert (abs(state[0]) > 0.1) == escapes

    # Without torch and the System from the record, and then without the record from the System.
    code = "import sys; sys.modules['torch'] = None; from ctrl_rl.cli import main; sys.exit(main())"
    process = subprocess.run([sys.executable, "-c", code, "export", tmp_path], capture_output=True, text=True)
    assert process.returncode == (2 if escapes else 0), process.stderr
    assert ("proven region escape:" in process.stderr) == escapes
    (tmp_path / "checkpoint" / "region_check.json").unlink()
    with pytest.raises(InputError, match="needs the run's System"):
        ctrl_rl.export(tmp_path)
    if escapes:
        with pytest.raises(InputError, match="proven region escape:"):
            ctrl_rl.export(tmp_path, system=system)
    else:
        assert ctrl_rl.export(tmp_path, system=system).region_check.escape_count == 0


TWO_CONTROLLERS = r"""
#include <stdio.h>
#include "arm.h"
#include "Crane_2.h"

int main(void) {
    const float observation[4] = {0.1f, -0.2f, 0.3f, 0.0f};
    float torque[ARM_ACTION_SIZE], force[CRANE_2_ACTION_SIZE];
    arm_state arm;
    Crane_2_state crane;
    arm_reset(&arm);
    Crane_2_reset(&crane);
    if (arm_step(&arm, observation, torque) || Crane_2_step(&crane, observation, force)) return 1;
    printf("%.9g %.9g\n", torque[0], force[0]);
    return 0;
}
"""


@pytest.mark.parametrize("compiler", [("cc", "-std=c99"), ("c++", "-std=c++17", "-x", "c++")])
def test_two_controllers_link_into_one_program(compiler, tmp_path):
    assert main(["export", str(PENDULUM_CONTROLLER), "--out", str(tmp_path), "--prefix", "arm"]) == 0
    ctrl_rl.export(CRANE_CONTROLLER, out=tmp_path, prefix="Crane_2")
    (tmp_path / "main.c").write_text(TWO_CONTROLLERS)
    flags = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
    subprocess.run([*compiler, *flags, "main.c", "arm.c", "Crane_2.c", "-lm"], cwd=tmp_path, check=True)
    actual = [float(word) for word in subprocess.check_output(tmp_path / "a.out").split()]
    expected = [
        ctrl_rl.Controller.load(PENDULUM_CONTROLLER)([0.1, -0.2])[0],
        ctrl_rl.Controller.load(CRANE_CONTROLLER)([0.1, -0.2, 0.3, 0.0])[0],
    ]
    assert actual == pytest.approx(expected, abs=1e-4)


def test_two_controllers_with_one_prefix_do_not_compile_together(tmp_path):
    ctrl_rl.export(PENDULUM_CONTROLLER, out=tmp_path / "first")
    ctrl_rl.export(CRANE_CONTROLLER, out=tmp_path / "second")
    for other, compiles in (("first", True), ("second", False)):
        (tmp_path / "main.c").write_text(f'#include "first/controller.h"\n#include "{other}/controller.h"\n')
        process = subprocess.run(["cc", "-fsyntax-only", "main.c"], cwd=tmp_path, capture_output=True)
        assert (process.returncode == 0) == compiles


@pytest.mark.parametrize("prefix", ["", "2arm", "left-arm", "../arm", "bras_é", "arm\n", "math", "a" * 49, 3])
def test_a_prefix_must_be_a_c_name(prefix, tmp_path):
    with pytest.raises(InputError, match="prefix must"):
        ctrl_rl.export(PENDULUM_CONTROLLER, out=tmp_path, prefix=prefix)


def test_export_keeps_a_users_own_file(tmp_path):
    (tmp_path / "controller.c").write_text("int user_variable;")
    with pytest.raises(InputError, match="did not write it"):
        ctrl_rl.export(PENDULUM_CONTROLLER, out=tmp_path, force=True)
    assert [file.name for file in tmp_path.iterdir()] == ["controller.c"]


@pytest.mark.parametrize("name", ["controller.h", "controller.c"])
def test_export_replaces_its_own_files_until_one_is_edited(name, tmp_path):
    ctrl_rl.export(PENDULUM_CONTROLLER, out=tmp_path)
    assert "controller_observe" in ctrl_rl.export(CRANE_CONTROLLER, out=tmp_path).header.read_text()
    with (tmp_path / name).open("a") as stream:
        stream.write("/* interlock */\n")
    expected = {file: file.read_bytes() for file in tmp_path.glob("controller.*")}
    with pytest.raises(InputError, match=f"{name} has been edited"):
        ctrl_rl.export(PENDULUM_CONTROLLER, out=tmp_path, force=True)
    assert {file: file.read_bytes() for file in expected} == expected
