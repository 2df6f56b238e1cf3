"""A walking controller from training to plain MuJoCo, in Python and in C."""

import subprocess

import mujoco
import numpy as np
import pytest
from legged_models import QUADRUPED, build_walker

import ctrl_rl
import mjcf
from ctrl_rl import InputError
from ctrl_rl.cli import main
from fixtures import quick_train
from native import CompiledController

SHORT_RUN = {"command.type": "velocity", "gait.iterations": 2, "robot.episode_seconds": 1}


@pytest.fixture(scope="module")
def short_run(tmp_path_factory):
    settings = SHORT_RUN | {"observation.type": "proprioceptive"}
    return quick_train(QUADRUPED, tmp_path_factory.mktemp("walking") / "run", **settings)


class Simulation:
    def __init__(self, file, controller):
        self.model = mujoco.MjModel.from_xml_path(str(file))
        self.data = mujoco.MjData(self.model)
        self.data.qpos = controller.interface.legged.stance
        self.controller = controller

    def step(self, command):
        """Advance one control period, and return the action."""
        data = self.data
        action = self.controller(self.controller.observe(data.qpos, data.qvel), command=command)
        for _ in range(round(self.controller.interface.control_period / self.model.opt.timestep)):
            data.ctrl = self.controller.compute_ctrl(action, data.qpos, data.qvel)
            mujoco.mj_step(self.model, data)
        return action

    def measure_velocity(self, command):
        """Return the mean forward speed, sideways speed and yaw rate over four strides, after 1.5 s."""
        velocities = []
        for _ in range(75 + 4 * self.controller.interface.legged.stride_steps):
            self.step(command)
            direction = complex(*self.data.body("trunk").xmat[[0, 3]])
            planar = complex(*self.data.qvel[:2]) / direction * abs(direction)
            velocities.append([planar.real, planar.imag, self.data.qvel[5]])
        return np.mean(velocities[75:], 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "observation_type", "tolerance"),
    [(QUADRUPED.read_text(), "proprioceptive", 0.15), (build_walker(leg_count=6), "state", 0.07)],
    ids=["quadruped with motors", "hexapod with servos"],
)
def test_the_riccati_controller_follows_commands_and_comes_to_rest(
    model, observation_type, tolerance, tmp_path
):
    file = mjcf.saved(tmp_path, model)
    settings = {"command.type": "velocity", "observation.type": observation_type, "gait.iterations": 12}
    run = quick_train(file, tmp_path / "run", algo="lqr", **settings)
    assert run.summary["survival"] == 1
    assert run.summary["velocity_error"] < 0.25
    simulation = Simulation(file, run.controller)
    for command in ([0.7, 0.0, 0.0], [0.0, -0.3, 0.0], [-0.4, 0.0, 0.8]):
        assert simulation.measure_velocity(command) == pytest.approx(command, abs=tolerance)
    for _ in range(200):
        simulation.step([0, 0, 0])
    assert np.abs(simulation.data.qvel).max() < 0.05
    assert simulation.data.qpos[2] == pytest.approx(run.controller.interface.legged.stance[2], rel=0.15)


def test_the_c_follows_the_controller_through_a_start_and_a_stop(short_run, tmp_path):
    controller = short_run.controller
    native = CompiledController(short_run.path, tmp_path)
    simulation = Simulation(QUADRUPED, controller)
    data = simulation.data
    ctrl = np.zeros(simulation.model.nu)
    actions = []
    for command in [[9.0, -0.2, 0.5]] * 20 + [[0.0, 0.0, 0.0]] * 40:
        assert native.library.controller_set_command(native.state.ctypes, np.float32(command).ctypes) == 0
        actual = native(native.observe(data.qpos, data.qvel, None, None))
        actions.append(simulation.step(command))
        assert actual == pytest.approx(actions[-1], abs=1e-4)
        native.library.controller_compute_ctrl(actual.ctypes, data.qpos.ctypes, data.qvel.ctypes, ctrl.ctypes)
        assert ctrl == pytest.approx(controller.compute_ctrl(actual, data.qpos, data.qvel), abs=1e-4)
    assert np.ptp(actions, axis=0).max() > 0.3
    assert native.library.controller_set_command(native.state.ctypes, np.float32([np.nan] * 3).ctypes) == 1
    subprocess.run(
        ["c++", "-std=c++17", "-fsyntax-only", "-x", "c++", "controller.c"], cwd=tmp_path, check=True
    )
    header = (tmp_path / "controller.h").read_text()
    assert "front_left_knee velocity" in header
    assert f"kp = {controller.interface.legged.pd_servos[0].kp}" in header


def test_a_proprioceptive_controller_ignores_position_heading_and_linear_velocity(short_run):
    controller = short_run.controller
    qpos = np.array(controller.interface.legged.stance)
    qpos[3:7] = [0.9, 0.1, -0.2, 0.3]
    qvel = np.random.default_rng(0).normal(size=18)
    expected = controller.observe(qpos, qvel)
    mujoco.mju_mulQuat(qpos[3:7], np.array([np.cos(1), 0, 0, np.sin(1)]), qpos[3:7].copy())
    qpos[:3] = np.nan
    qvel[:3] = np.nan
    assert controller.observe(qpos, qvel) == pytest.approx(expected)


def test_a_command_is_clipped_held_and_cleared_by_reset(short_run):
    controller = short_run.controller
    observation = controller.observe(controller.interface.legged.stance, np.zeros(18))

    def compute_last_action(first_command, later_command):
        controller.reset()
        controller(observation, command=first_command)
        return [controller(observation, command=later_command) for _ in range(40)][-1].tolist()

    at_limit = compute_last_action([1, 0, 0], [1, 0, 0])
    assert compute_last_action([5, 0, 0], None) == at_limit
    assert compute_last_action(None, None) == compute_last_action([0, 0, 0], [0, 0, 0]) != at_limit


@pytest.mark.parametrize(
    ("command", "message"),
    [([1, 0], "must end in 3"), ([np.nan, 0, 0], "NaN"), ([[0, 0, 0]] * 2, "2 commands")],
)
def test_an_invalid_command_is_refused(short_run, command, message):
    with pytest.raises(InputError, match=message):
        short_run.controller(np.zeros(30), command=command)


@pytest.mark.slow
def test_the_command_line_takes_velocity_limits_that_may_be_zero(tmp_path):
    flags = (
        "--command.type velocity --command.max-velocity 0.6 0 1 --algo lqr --gait.iterations 1 --threads 1"
    )
    flags += " --robot.episode-seconds 1 --evaluation.episodes 2 --evaluation.final-episodes 2"
    assert main(["train", *flags.split(), str(QUADRUPED), "--out", str(tmp_path)]) == 0
    assert ctrl_rl.Controller.load(tmp_path).interface.command_high == [0.6, 0, 1]


def test_a_controller_without_commands_refuses_one(finished_run):
    controller = finished_run.controller
    with pytest.raises(InputError, match="takes no command"):
        controller(np.zeros(controller.interface.observation_size), command=[0, 0, 0])


def test_evaluate_repeats_the_summary_with_its_tracking_errors_and_limits(short_run):
    scores = ctrl_rl.evaluate(short_run.path)
    for name in (
        "return_mean",
        "velocity_error",
        "yaw_rate_error",
        "force_saturation_rate",
        "max_joint_violation",
    ):
        assert scores[name] == short_run.summary[name]
    assert 0 < scores["max_action_rate"] <= 20.001
    assert ctrl_rl.evaluate(short_run.path, vary={"push": 3})["velocity_error"] > scores["velocity_error"]
