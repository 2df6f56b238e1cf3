"""Goals other than the trained one: distant ones, and those that move a servo's target."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import mjcf
from ctrl_rl import Robot
from ctrl_rl.tasks.robot.tracking import HeadingLimiter
from fixtures import quick_train
from mjcf import QUADROTOR, build_cart_pole, build_slider, saved, simulate, track_goal
from native import CompiledController

TENDON = '<tendon><fixed name="cable"><joint joint="x" coef="0.5"/></fixed></tendon>'
BALL = """<mujoco><option gravity="0 0 0" integrator="implicitfast"/>
  <worldbody><body><joint name="ball" type="ball"/><geom size=".1"/></body></worldbody>
  <actuator><orientation joint="ball" kp="5" dampratio="1"/></actuator>
  <keyframe><key qpos="0.8 0.6 0 0"/></keyframe>
</mujoco>"""
SERVOS = {
    "position": build_slider('<position joint="x" kp="400" kv="40" ctrlrange="-2 2"/>'),
    "geared": build_slider('<position joint="x" gear="3" kp="50" kv="5" ctrlrange="-6 6"/>'),
    "tendon": build_slider(
        '<general tendon="cable" biastype="affine" gainprm="8" biasprm="0 -1600 -160" ctrlrange="0 255"/>',
        extra=TENDON,
    ),
    "filtered": build_slider('<position joint="x" kp="400" kv="40" timeconst=".02"/>'),
    "integrated velocity": build_slider('<intvelocity joint="x" kp="400" kv="40" actrange="-2 2"/>'),
    "pid": build_slider('<pid joint="x" kp="400" kv="40" ki="100" input="pos vel ff"/>'),
    "spring": build_slider('<motor joint="x" ctrlrange="-900 900"/>', 'stiffness="400" damping="40"'),
}


def build_pose(position, yaw=0.0):
    return np.array([*position, np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)])


@pytest.fixture(scope="module")
def quadrotor():
    return Robot(QUADROTOR)


@pytest.fixture(scope="module")
def quadrotor_run(quadrotor, tmp_path_factory):
    return quick_train(quadrotor, tmp_path_factory.mktemp("quadrotor"), algo="lqr")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("position", "yaw", "seconds"),
    [((3, 0, 3), 0, 8), ((20, -20, 23), 3.1, 30), ((0, 0, 0.3), -3.1, 8), ((-40, 0, 3), 1.5, 50)],
)
def test_a_drone_reaches_a_goal_at_any_distance_and_heading(quadrotor_run, position, yaw, seconds):
    goal = build_pose(position, yaw)
    trajectory = track_goal(QUADROTOR, quadrotor_run.controller, seconds, goal)
    assert trajectory[-1] == pytest.approx(goal, abs=0.01)
    tilts = np.arccos(1 - 2 * np.square(trajectory[:, 4:6]).sum(1))
    assert tilts.max() < 1
    direction = goal[:3] - trajectory[0, :3]
    assert ((trajectory[:, :3] - goal[:3]) @ direction / np.linalg.norm(direction)).max() < 0.3


@pytest.mark.slow
def test_the_c_of_a_learned_policy_reaches_a_distant_goal(quadrotor, tmp_path):
    native = CompiledController(quick_train(quadrotor, tmp_path / "run"), tmp_path / "c")
    goal = build_pose((10, 5, 6), 2.8)
    assert track_goal(QUADROTOR, native, 20, goal)[-1] == pytest.approx(goal, abs=0.01)


@given(seed=st.integers(0, 2**32))
def test_the_heading_limiter_gives_the_error_from_a_turned_goal(quadrotor, seed):
    random = np.random.default_rng(seed)
    layout = quadrotor.layout
    limiter = HeadingLimiter(quadrotor, layout.joints[0], np.full(6, 0.3))
    yaw = random.uniform(-3, 3)
    attitude = Rotation.from_euler("z", yaw) * Rotation.from_rotvec([*random.uniform(-1.5, 1.5, 2), 0])
    qpos = [*random.normal(size=3), *attitude.as_quat(scalar_first=True)]
    qvel = random.normal(size=6)
    error, expected = (
        layout.compute_error(qpos, qvel, build_pose((1, 2, 3), goal_yaw), np.zeros(4))
        for goal_yaw in (0, yaw - np.clip(yaw, -0.3, 0.3))
    )
    actual = limiter(torch.tensor(np.pad(error, (0, 4)), dtype=torch.float32))
    assert actual[:16].numpy() == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "actuator", ['<motor joint="x" ctrlrange="-20 20"/>', '<position joint="x" kp="100" kv="20"/>']
)
def test_a_cart_carries_its_pole_to_a_distant_goal(actuator, tmp_path):
    file = saved(tmp_path, build_cart_pole(actuator))
    controller = quick_train(file, tmp_path / "run", algo="lqr").controller
    trajectory = track_goal(file, controller, 25, [10, 0])
    assert trajectory[-1] == pytest.approx([10, 0], abs=0.01)
    assert np.abs(trajectory[:, 1]).max() < 0.7


@pytest.mark.parametrize("name", SERVOS)
def test_the_trim_at_a_new_goal_is_that_of_a_robot_built_for_it(name, tmp_path):
    file = saved(tmp_path, SERVOS[name])
    robot = Robot(file, pose=[0.2])
    expected = Robot(file, pose=[0.9]).trim
    layout = robot.layout
    error, offsets = np.split(layout.observe([0.9], [0], [0.9], expected.act), [2 + robot.model.na])
    ctrl = robot.trim.ctrl.copy()
    ctrl[layout.offset_inputs] += offsets
    assert ctrl == pytest.approx(expected.ctrl, abs=1e-4)
    assert np.abs(error).max() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", SERVOS)
def test_a_servo_settles_at_a_new_goal_within_a_second_in_python_and_c(name, tmp_path):
    file = saved(tmp_path, SERVOS[name])
    run = quick_train(Robot(file, episode_seconds=2), tmp_path / "run", algo="lqr")
    trajectory = track_goal(file, run.controller, 3, [1.0])
    assert np.abs(trajectory[50:] - 1).max() < 0.02
    assert track_goal(file, CompiledController(run, tmp_path / "c"), 3, [1.0]) == pytest.approx(
        trajectory, abs=1e-4
    )


@pytest.mark.slow
def test_a_servo_with_no_range_reaches_any_goal_and_takes_an_observation_without_offsets(tmp_path):
    file = saved(tmp_path, SERVOS["filtered"])
    controller = quick_train(Robot(file, episode_seconds=2), tmp_path / "run", algo="lqr").controller
    assert track_goal(file, controller, 3, [40.0])[-1] == pytest.approx([40], abs=0.01)
    actions = []
    for observation in ([0.1, 0.2, 0.3], controller.observe([0.1], [0.2], act=[0.3])):
        controller.reset()
        actions.append(controller(observation))
    assert actions[0] == actions[1]


@pytest.mark.slow
def test_an_orientation_servo_follows_its_goal_in_python_and_c(tmp_path):
    file = saved(tmp_path, BALL)
    run = quick_train(Robot(file, episode_seconds=2), tmp_path / "run", algo="lqr")
    goal = Rotation.from_rotvec([-0.5, 1.2, 0.8]).as_quat(scalar_first=True)
    for controller in (run.controller, CompiledController(run, tmp_path / "c")):
        assert track_goal(file, controller, 1, goal)[-1] == pytest.approx(goal, abs=0.01)


@pytest.mark.slow
def test_integrators_remove_the_sag_of_soft_servos_at_a_new_goal(tmp_path):
    file = saved(tmp_path, mjcf.arm(mjcf.SERVOS, joint='damping="3"'))
    robot = Robot(file, episode_seconds=2)
    goal = np.array([1.5, -0.4])
    shifted_trim = robot.trim.ctrl + goal - robot.trim.qpos
    assert np.abs(simulate(file, lambda data: shifted_trim, 4, robot.trim.qpos)[-1] - goal).max() > 0.05
    controller = quick_train(robot, tmp_path / "run", algo="lqr").controller
    assert track_goal(file, controller, 4, goal)[-1] == pytest.approx(goal, abs=1e-3)
