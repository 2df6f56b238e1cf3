"""Users' own MJCF models: trim, observation, design, and domain randomization."""

from importlib.resources import files

import mujoco
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.transform import Rotation

import ctrl_rl
import mjcf
from ctrl_rl import InputError, Robot
from ctrl_rl.cli import main
from ctrl_rl.tasks.mujoco import Data
from ctrl_rl.tasks.registry import make_task
from ctrl_rl.tasks.robot.design import compute_spectral_radius, delay_inputs
from ctrl_rl.tasks.robot.linearization import LinearPlant
from ctrl_rl.workflows.evaluate import score
from fixtures import make_trainer, quick_train
from mjcf import QUADROTOR, arm, arm_torques, fly, saved

SEED = np.random.SeedSequence(0)


def compute_lqr_success(robot, on=None):
    trainer = make_trainer(robot, algo="lqr")
    return score(trainer.agent.policy, on or robot, trainer.config, 16, SEED).get_rates()["success"]


@pytest.fixture(scope="module")
def hovering(tmp_path_factory):
    return quick_train(Robot(QUADROTOR), tmp_path_factory.mktemp("hover"), algo="lqr")


@pytest.fixture(scope="module")
def every_joint(tmp_path_factory):
    return Robot(saved(tmp_path_factory.mktemp("joints"), mjcf.EVERY_JOINT))


@pytest.mark.parametrize(
    ("text", "ctrl", "act"),
    [
        pytest.param(arm(), arm_torques(0.3, 0.6), [], id="a keyframe with no ctrl"),
        pytest.param(arm(mjcf.MOTORS.format("")), arm_torques(0.3, 0.6), [], id="no ctrlrange"),
        pytest.param(arm(mjcf.FILTERED), arm_torques(0.3, 0.6), arm_torques(0.3, 0.6), id="filters"),
        pytest.param(arm(mjcf.SERVOS), [0.3, 0.6] + arm_torques(0.3, 0.6) / [60, 30], [], id="servos"),
        pytest.param(arm(scene=mjcf.LOOSE_BOX), arm_torques(0.3, 0.6), [], id="a loose object"),
        pytest.param(arm(joint='frictionloss="0.2"'), arm_torques(0.3, 0.6), [], id="dry friction"),
        pytest.param(
            arm().replace("<default>", '<option integrator="RK4"/><default>'),
            arm_torques(0.3, 0.6),
            [],
            id="RK4",
        ),
    ],
)
def test_the_trim_is_found_and_the_pose_is_held(text, ctrl, act, tmp_path):
    robot = Robot(saved(tmp_path, text))
    assert robot.trim.ctrl == pytest.approx(ctrl, rel=1e-5) and robot.trim.act == pytest.approx(act, rel=1e-5)
    assert robot.layout.names[:4] == ["shoulder error", "elbow error", "shoulder velocity", "elbow velocity"]
    assert compute_lqr_success(robot) == 1


def test_a_robot_on_a_soft_floor_settles_to_its_equilibrium(tmp_path):
    robot = Robot(saved(tmp_path, mjcf.STANDING), joints=["pole"])
    assert compute_lqr_success(robot) == 1
    whole = Robot(tmp_path / "robot.xml", start_distance=0.3)
    assert 0.049 < whole.trim.qpos[2] < 0.05
    assert whole.make_vec_env(50, SEED).backend.simulation.qpos[:, 2].min() > 0.03


@pytest.mark.parametrize(
    ("settings", "goal"),
    [
        ({"keyframe": "up"}, [1.5708, 0]),
        ({"pose": {"elbow": -1}}, [0.3, -1]),
        ({"pose": np.array([1, 2])}, [1, 2]),
    ],
)
def test_the_goal_is_a_keyframe_or_a_pose(settings, goal, tmp_path):
    assert Robot(saved(tmp_path, arm()), **settings).trim.ctrl == pytest.approx(arm_torques(*goal), abs=1e-5)


@pytest.mark.parametrize(
    ("text", "settings", "cause"),
    [
        (arm(mjcf.MOTORS.format('ctrlrange="-5 5"')), {}, "shoulder velocity changes.*upper.* at a limit"),
        (arm(scene=mjcf.LOOSE_BOX), {"joints": ["shoulder", "elbow", "box"]}, "box.z velocity changes"),
        (arm(), {"keyframe": "home"}, r"no keyframe 'home'; it has \['out', 'up'\]"),
        (arm(), {"joints": ["elbo"]}, "Did you mean 'elbow'"),
        (arm(), {"pose": {"elbow": 90}}, "Angles are in radians"),
        (arm(), {"pose": [1, 2, 3]}, "qpos has 2"),
        (arm(), {"weights": {"elbow": [1, 2]}}, "robot.weights needs"),
        (arm(), {"tolerence": 1}, "Did you mean 'robot.tolerance'"),
        (arm(), {"vary": {"delay": 10}}, "in seconds"),
        (arm(" "), {}, "no actuators"),
        (arm()[:-20], {}, "MuJoCo cannot load"),
    ],
)
def test_what_cannot_be_controlled_is_refused_with_the_cause(text, settings, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        Robot(saved(tmp_path, text), **settings)


def test_an_unstable_uncontrollable_joint_is_named(tmp_path):
    stick = '<body pos="2 0 0"><joint name="stick"/><geom pos="0 0 .3" size=".1"/></body>'
    text = arm().replace("</worldbody>", stick + "</worldbody>").partition("<keyframe>")[0] + "</mujoco>"
    with pytest.raises(InputError, match=r"stick .* is unstable, and no actuator can control it"):
        Robot(saved(tmp_path, text), joints=["shoulder", "elbow", "stick"]).equilibrium()


@pytest.mark.slow
def test_a_legged_robot_stands_though_its_position_on_the_floor_is_uncontrollable(caplog):
    perturbations = {"start_distance": 0, "start_angle": 0.02, "start_speed": 0.05, "episode_seconds": 3}
    pose = [0, 0, 0.555, 1, 0, 0, 0, 0, 1, 0, -1, 0, -1, 0, 1]
    ant = Robot(files("gymnasium") / "envs/mujoco/assets/ant.xml", pose=pose, **perturbations)
    assert compute_lqr_success(ant) == 1
    assert "does not walk or drive" in caplog.text


def test_settings_for_a_robot_are_refused_elsewhere(tmp_path):
    with pytest.raises(InputError, match=r"vary\.mass"):
        quick_train("pendulum", tmp_path, vary={"mass": 0.3})
    with pytest.raises(InputError, match=r"vary\.mass is for robot\.xml"):
        make_task("pendulum").with_settings({"vary.mass": 0.3})
    with pytest.raises(InputError, match=r"robot\.tolerance is for robot\.xml"):
        make_task("Hopper-v5").with_settings({"robot.tolerance": 0.3})


@pytest.mark.parametrize("period", [0.002, 0.01, 0.033])
def test_the_gain_is_designed_for_the_control_period(period, tmp_path):
    stiff = {"position_weight": 1e4, "episode_seconds": 3}
    assert compute_lqr_success(Robot(saved(tmp_path, arm()), control_period=period, **stiff)) == 1


def test_the_gain_is_reduced_for_the_delay(tmp_path):
    prompt = Robot(saved(tmp_path, arm()), control_period=0.01, position_weight=1e3, tolerance=0.002)
    late = prompt.with_settings({"vary.delay": 0.02})
    assert compute_lqr_success(prompt, on=late) < 0.7 and compute_lqr_success(late) == 1


@pytest.mark.parametrize(("periods", "limit"), [(0, 2), (1, 1), (0.5, 2), (2, (5**0.5 - 1) / 2)])
def test_a_delayed_integrator_has_its_known_gain_limit(periods, limit):
    one = np.eye(1)
    plant = delay_inputs(LinearPlant(one, one[None]), periods)
    assert compute_spectral_radius(plant, 0.99 * limit * one) < 1
    assert compute_spectral_radius(plant, 1.01 * limit * one) > 1


@given(seed=st.integers(0, 2**32))
def test_the_observation_is_the_contract(every_joint, seed):
    model = every_joint.model
    layout = every_joint.layout
    random = np.random.default_rng(seed)
    qpos, goal = 3 * random.normal(size=(2, model.nq))
    qvel = random.normal(size=model.nv)
    flipped = qpos * np.repeat([1, -1, 1, -2, 1], [2, 4, 3, 4, 1])
    observation = layout.observe(qpos, qvel, goal, [0.5])
    assert layout.observe(flipped, qvel, goal, [0.5]) == pytest.approx(observation)

    error = np.zeros(model.nv)
    velocity = qvel.copy()
    mujoco.mj_normalizeQuat(model, qpos)
    mujoco.mj_normalizeQuat(model, goal)
    mujoco.mj_differentiatePos(model, error, 1, goal, qpos)
    error[1] = np.angle(np.exp(1j * error[1]))
    yaw = Rotation.from_quat(goal[9:13], scalar_first=True).as_euler("ZYX")[0]
    for vector in (error, velocity):
        vector[5:8] = Rotation.from_euler("z", -yaw).apply(vector[5:8])
    assert observation == pytest.approx([*error, *velocity, 0.5])


@pytest.mark.parametrize("yaw", [0.0, 2.0])
def test_the_training_observation_is_the_saved_controllers(yaw, tmp_path):
    pose = {"float": [0.1, 0.2, 2, np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)], "wrist": [0.6, 0, 0.8, 0]}
    robot = Robot(saved(tmp_path, mjcf.EVERY_JOINT), pose=pose)
    random = np.random.default_rng(0)
    sizes = {"qpos": robot.model.nq, "qvel": robot.model.nv, "act": robot.model.na}
    state = {name: 3 * random.normal(size=(50, size)) for name, size in sizes.items()}
    state["qpos"][0] = robot.trim.qpos
    actual = robot.observe(Data(**{name: torch.tensor(values) for name, values in state.items()}))
    np.testing.assert_allclose(actual, robot.layout.compute_error(**state), atol=1e-12)


def test_every_kind_of_joint_is_regulated(every_joint):
    assert every_joint.interface.state_size == 11 and compute_lqr_success(every_joint) == 1


def make_mass_scaler(factor):
    def prepare(model, data):
        model.body_mass *= factor

    return prepare


@pytest.mark.slow
@pytest.mark.parametrize("factor", [0.7, 1.3])
def test_integral_action_removes_the_error_of_a_wrong_mass(hovering, factor, tmp_path):
    without = quick_train(Robot(QUADROTOR, integral_rate=0), tmp_path, algo="lqr").controller
    errors = [
        abs(fly(QUADROTOR, each, 6, prepare=make_mass_scaler(factor)).qpos[2] - 3)
        for each in (hovering.controller, without)
    ]
    assert errors[0] < 1e-3 and errors[1] > 0.05


@pytest.mark.slow
def test_the_goal_can_move_and_turn_at_run_time(hovering):
    goal = np.array([1, -1, 2, np.cos(1.2), 0, 0, np.sin(1.2)])
    assert fly(QUADROTOR, hovering.controller, 8, goal).qpos == pytest.approx(goal, abs=2e-3)


@pytest.mark.slow
def test_integrators_keep_state_until_reset_and_stand_still_in_saturation(hovering):
    controller = hovering.controller
    low = -0.1 * np.eye(16)[2]
    first = controller(low)
    with pytest.raises(InputError, match="NaN"):
        controller(low * np.nan)
    with pytest.raises(InputError, match="Call reset"):
        controller(np.stack([low, low]))
    assert (controller(low) > first).all() and controller.state[0] == pytest.approx([0, 0, -0.004, 0])
    falling = low - 10 * np.eye(16)[8]
    assert (controller(falling) == 6).all()
    assert controller.state[0, 2] == pytest.approx(-0.004)
    controller.reset()
    assert (controller(low) == first).all()


def test_each_env_has_its_own_mass_gain_and_friction(tmp_path):
    """One step from rest, against a model that is changed by hand."""
    file = saved(tmp_path, arm(joint='damping="0.5"'))
    still = {"start_angle": 0, "start_spin": 0}
    robot = Robot(file, vary={"mass": 0.3, "gain": 0.2, "friction": 0.5}, **still)
    vec_env = robot.make_vec_env(200, SEED)
    factors = vec_env.get_state()["factors"]
    assert np.abs(factors - 1).max(0) == pytest.approx([0.3, 0.5, 0.2, 0.2], abs=0.02)
    vec_env.step(torch.full((200, 2), 4.0))
    model = mujoco.MjModel.from_xml_path(str(file))
    model.body_mass = model.body_mass * factors[7, 0]
    model.body_inertia = model.body_inertia * factors[7, 0]
    model.dof_damping *= factors[7, 1]
    data = mujoco.MjData(model)
    mujoco.mj_setConst(model, data)
    data.qpos = [0.3, 0.6]
    data.ctrl = 4 * factors[7, 2:]
    mujoco.mj_step(model, data, 10)
    assert vec_env.backend.simulation.qvel[7] == pytest.approx(data.qvel, rel=1e-9)


def test_actions_arrive_late_by_each_envs_delay(tmp_path):
    slider = (
        '<mujoco><worldbody><body><joint name="x" type="slide" axis="1 0 0"/><geom size="1" mass="1"/></body>'
    )
    file = saved(tmp_path, slider + '</worldbody><actuator><motor joint="x"/></actuator></mujoco>')
    vec_env = Robot(file, vary={"delay": 0.05}, start_speed=0).make_vec_env(100, SEED)
    delays = 0.002 * vec_env.get_state()["delays"]
    for _ in range(4):
        vec_env.step(torch.ones(100, 1))
    assert delays.min() < 0.005 < 0.045 < delays.max() and vec_env.backend.simulation.qvel[
        :, 0
    ] == pytest.approx(0.08 - delays)


def test_noise_reaches_the_controller_but_not_the_success_test_and_pushes_stop_in_time(tmp_path):
    robot = Robot(saved(tmp_path, arm()), vary={"noise": 0.03, "push": 2})
    vec_env = robot.make_vec_env(400, SEED)
    step = vec_env.step(torch.zeros(400, 2))
    assert (step.next_observation.numpy() - vec_env.noiseless_observation)[:, :4].std() == pytest.approx(
        0.03, rel=0.1
    )
    assert 0 < (step.smooth == 0).sum() < 20 and compute_lqr_success(robot) == 1


def test_envs_resume_exactly():
    changes = {"mass": 0.3, "gain": 0.1, "friction": 0.2, "push": 1, "noise": 0.01, "delay": 0.03}
    robot = Robot(QUADROTOR, vary=changes, episode_seconds=1)
    one = robot.make_vec_env(4, SEED)
    other = robot.make_vec_env(4, np.random.SeedSequence(1))
    actions = 5 * torch.rand(90, 4, 4)
    for action in actions[:20]:
        one.step(action)
    other.restore_state(one.get_state())
    assert all(torch.equal(one.step(action).rows, other.step(action).rows) for action in actions[20:])


@pytest.mark.slow
def test_a_model_is_trained_scored_and_recorded_with_no_python(tmp_path, capsys):
    file = tmp_path / "mon bras é.xml"
    run = str(tmp_path / "run")
    file.write_bytes(arm().replace("\n", "\r\n").encode("utf-8-sig"))
    flags = "--steps 512 --envs 8 --threads 1 --evaluation.episodes 4 --evaluation.final-episodes 2"
    flags += " --robot.episode-seconds 2"
    assert (
        main(
            ["train", *flags.split(), "--robot.pose", "1", "-0.5", str(file), "--out", run, "--vary.mass=0.2"]
        )
        == 0
    )
    assert ctrl_rl.Controller.load(run).interface.robot.goal == [1, -0.5]
    scores = ctrl_rl.evaluate(run, episodes=20, vary={"delay": 0.3})
    assert (
        scores["success_by_change"]["none"] == 1
        and scores["success_by_change"]["delay"] < 0.5 > scores["success"]
    )
    capsys.readouterr()
    status = main(["evaluate", run, "--episodes", "1", "--video", str(tmp_path / "arm.gif")])
    printed = capsys.readouterr()
    if "could not be drawn" in printed.err:
        pytest.skip(printed.err)
    assert status == 0 and "randomization at a time" in printed.out
    with Image.open(tmp_path / "arm.gif") as video:
        assert video.n_frames > 2 and np.array(video.convert("L")).std() > 1


@pytest.mark.slow
def test_an_edited_model_is_not_resumed(tmp_path):
    run = quick_train(saved(tmp_path, arm()), tmp_path / "run", algo="lqr")
    run.summary_file.unlink()
    saved(tmp_path, arm().replace('mass="1"', 'mass="1.00000001"'))
    with pytest.raises(InputError, match="code of task has changed"):
        ctrl_rl.resume(run)
