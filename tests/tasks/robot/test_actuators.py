"""Actuator delays, actuators with several inputs, and other valid MJCF."""

import numpy as np
import pytest
import torch

import ctrl_rl
from ctrl_rl import InputError, Robot
from ctrl_rl.workflows.evaluate import score
from fixtures import make_trainer, quick_train
from mjcf import arm, build_cart_pole, build_slider, saved, simulate, track_goal

SEED = np.random.SeedSequence(0)
AT_REST = {"start_distance": 0, "start_angle": 0, "start_speed": 0, "start_spin": 0}
DELAYED_ARM = arm(
    '<motor joint="shoulder" ctrlrange="-30 30" delay=".03" nsample="15"/>'
    '<motor joint="elbow" ctrlrange="-30 30"/>'
)
BALL = """<mujoco><option integrator="implicitfast"/>
  <worldbody><body><joint name="ball" type="ball"/><geom pos=".05 0 -.1" size=".1"/></body></worldbody>
  <actuator>{}</actuator>
</mujoco>"""
DC_MOTOR = '<dcmotor joint="x" name="drive" motorconst="2" resistance="1" {}/>'
MODELS = {
    "pid": build_slider('<pid joint="x" kp="50" kv="5"/>'),
    "pid with states": build_slider('<pid joint="x" kp="50" kv="5" ki="20" slewmax="5"/>'),
    "delayed pid": build_slider('<pid joint="x" kp="50" kv="10" delay=".01" nsample="5"/>'),
    "orientation": BALL.format('<orientation joint="ball" kp="20" kv="2"/>'),
    "quaternion orientation": BALL.format('<orientation joint="ball" kp="20" kv="2" input="quat"/>'),
    "dcmotor": build_slider(DC_MOTOR.format('inductance="0.01"')),
    "dcmotor servo": build_slider(DC_MOTOR.format('input="pos vel" controller="40 0 5"')),
    "passive dcmotor": build_slider(DC_MOTOR.format('input="none"') + '<motor joint="x"/>'),
    "velocity": build_slider('<velocity joint="x" kv="10"/>'),
    "damper": build_slider('<damper joint="x" kv="3" ctrlrange="0 1"/><motor joint="x"/>'),
    "cylinder": build_slider('<cylinder joint="x" timeconst=".02" area="2"/>'),
    "sleep": build_slider('<motor joint="x"/>', extra='<option><flag sleep="enable"/></option>').replace(
        "</worldbody>", '<body pos="0 2 0" sleep="init"><joint/><geom size=".1"/></body></worldbody>'
    ),
}


def build_delayed_slider(delay, options=""):
    return build_slider(f'<motor joint="x" ctrlrange="-200 200" delay="{delay}" nsample="40" {options}/>')


@pytest.mark.parametrize("name", MODELS)
def test_a_valid_model_is_regulated(name, tmp_path):
    robot = Robot(saved(tmp_path, MODELS[name]), episode_seconds=3, vary={"mass": 0.1})
    trainer = make_trainer(robot, algo="lqr")
    assert score(trainer.agent.policy, robot, trainer.config, 8, SEED).succeeded.all()


def test_gain_randomization_scales_the_force_of_each_pid_and_names_a_dcmotor(tmp_path):
    envs = Robot(
        saved(tmp_path, MODELS["pid"]), vary={"gain": 0.3}, control_period=0.002, **AT_REST
    ).make_vec_env(4, SEED)
    envs.step(torch.tensor([[1.0, 0.0]] * 4))
    assert envs.backend.simulation.qvel[:, 0] == pytest.approx(
        0.002 * 50 * envs.get_state()["factors"][:, 2], rel=0.02
    )
    with pytest.raises(InputError, match=r"vary\.gain.*drive.*dcmotor"):
        Robot(saved(tmp_path, MODELS["dcmotor"]), vary={"gain": 0.1})


def test_the_suffix_may_be_in_upper_case_beside_an_included_file(tmp_path):
    (tmp_path / "part.xml").write_text(MODELS["velocity"])
    (tmp_path / "scene.XML").write_text('<mujoco><include file="part.xml"/></mujoco>')
    assert Robot(tmp_path / "scene.XML").layout.names == ["x error", "x velocity"]


@pytest.mark.parametrize(
    ("delay", "options"),
    [(0.01, ""), (0.02, ""), (0.046, ""), (0.033, 'interp="linear"'), (0.033, 'interp="cubic"')],
)
def test_the_linear_model_predicts_a_delayed_plant(delay, options, tmp_path):
    file = saved(tmp_path, build_delayed_slider(delay, options))
    model = Robot(file).equilibrium().model
    inputs = np.random.default_rng(0).normal(size=(12, 1))
    remaining_inputs = iter(inputs)
    actual = simulate(file, lambda data: next(remaining_inputs), 12 * 0.02, [0])
    state = np.zeros(len(model.A))
    for ctrl, position in zip(inputs, actual, strict=True):
        state = model.A @ state + model.B @ ctrl
        assert state[0] == pytest.approx(position[0], abs=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0.016, 0.08])
def test_export_reports_the_decay_that_a_delayed_loop_has_in_plain_mujoco(delay, tmp_path):
    file = saved(tmp_path, build_delayed_slider(delay))
    run = quick_train(file, tmp_path / "run", algo="lqr")
    positions = track_goal(file, run.controller, 3, qpos=[1e-3])[:, 0]
    assert ctrl_rl.export(run).growth == pytest.approx((positions[-1] / positions[-51]) ** (1 / 50), abs=1e-3)


def test_a_delay_keeps_its_length_when_the_timestep_is_shortened(tmp_path):
    text = build_slider('<motor joint="x" delay=".03" nsample="2"/>', extra='<option timestep=".015"/>')
    envs = Robot(saved(tmp_path, text), **AT_REST).make_vec_env(1, SEED)
    for _ in range(3):
        envs.step(torch.ones(1, 1))
    assert envs.backend.simulation.qvel[0, 0] == pytest.approx(0.06 - 0.03)


def test_a_delayed_arm_starts_at_its_trim_and_resumes_exactly(tmp_path):
    robot = Robot(saved(tmp_path, DELAYED_ARM), episode_seconds=1, **AT_REST)
    envs = robot.make_vec_env(2, SEED)
    trim = torch.tensor(robot.trim.ctrl).expand(2, 2)
    assert envs.step(trim).next_observation.abs().max() < 1e-6

    actions = trim + torch.randn(70, 2, 2, generator=torch.Generator().manual_seed(0))
    for action in actions[:10]:
        envs.step(action)
    restored = robot.make_vec_env(2, np.random.SeedSequence(1))
    restored.restore_state(envs.get_state())
    assert all(torch.equal(envs.step(action).rows, restored.step(action).rows) for action in actions[10:])


@pytest.mark.slow
def test_delay_compensation_balances_a_pole_that_no_detuned_gain_can(tmp_path):
    file = saved(tmp_path, build_cart_pole('<motor joint="x" ctrlrange="-50 50" delay=".16" nsample="80"/>'))
    with pytest.raises(InputError, match="No LQR gain stabilizes"):
        Robot(file, delay_compensation=False).equilibrium()
    controller = quick_train(Robot(file, start_angle=0.05), tmp_path / "run", algo="lqr").controller
    assert np.abs(track_goal(file, controller, 10, qpos=[0, 0.05])[-1]).max() < 1e-3


def test_randomization_that_no_gain_survives_is_an_error(tmp_path):
    robot = Robot(saved(tmp_path, build_cart_pole()), vary={"delay": 0.6})
    with pytest.raises(InputError, match=r"No LQR gain stabilizes.*vary\.delay=0\.6"):
        robot.equilibrium()


def test_an_excessive_delay_is_named(tmp_path):
    text = build_slider('<motor name="slow" joint="x" delay="2" nsample="1000"/>')
    with pytest.raises(InputError, match="slow has delay=2 s"):
        Robot(saved(tmp_path, text))
