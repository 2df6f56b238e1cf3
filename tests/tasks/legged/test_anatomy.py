"""What is found from a legged robot's model, against MuJoCo's own kinematics and dynamics."""

import mujoco
import numpy as np
import pytest
from legged_models import FLOOR, FOOT_RADIUS, MOTOR, QUADRUPED, SEGMENT_LENGTH, build_walker

import mjcf
from ctrl_rl import InputError, LeggedRobot

LOOSE_BOX = '<body pos="3 0 .1"><freejoint/><geom type="box" size=".1 .1 .1"/></body>'


def load_robot(directory, settings=None, **options):
    return LeggedRobot(mjcf.saved(directory, build_walker(**options)), **(settings or {}))


def get_foot_positions(robot, joint_offsets=0.0):
    data = mujoco.MjData(robot.model)
    data.qpos = robot.anatomy.qpos
    data.qpos[robot.layout.joint_qpos] += joint_offsets
    mujoco.mj_kinematics(robot.model, data)
    return data.geom_xpos[[leg.foot_geom for leg in robot.anatomy.legs]]


def get_foot_names(robot):
    return np.array([robot.model.geom(leg.foot_geom).name for leg in robot.anatomy.legs])


@pytest.mark.parametrize("leg_count", [2, 4, 6])
def test_straight_legs_are_bent_and_placed_on_the_floor(leg_count, tmp_path):
    robot = load_robot(tmp_path, leg_count=leg_count, scene=LOOSE_BOX)
    assert len(robot.anatomy.legs) == leg_count
    assert get_foot_positions(robot)[:, 2] == pytest.approx(FOOT_RADIUS, abs=1e-4)
    assert robot.anatomy.leg_length == pytest.approx(0.75 * (2 * SEGMENT_LENGTH + FOOT_RADIUS), rel=0.01)
    assert robot.anatomy.mass == pytest.approx(5 + 1.33 * leg_count)


@pytest.mark.parametrize(
    ("leg_count", "expected"), [(2, {"left0"}), (4, {"left0", "right1"}), (6, {"left0", "right1", "left2"})]
)
def test_the_legs_swing_as_a_walk_a_trot_or_a_tripod_gait(leg_count, expected, tmp_path):
    robot = load_robot(tmp_path, leg_count=leg_count)
    names = get_foot_names(robot)
    swinging_sets = {frozenset(names[flags > 0]) for flags in robot.gait.is_swinging}
    assert swinging_sets == {frozenset(), frozenset(expected), frozenset(names) - expected}


@pytest.mark.parametrize("yaw", [0.0, 2.0])
def test_the_feedforward_moves_a_foot_in_stance_against_the_command(yaw, tmp_path):
    robot = load_robot(tmp_path, yaw=yaw)
    command = np.array([0.02, -0.01, 0.05])
    phase = 2
    before, after = (
        get_foot_positions(robot, robot.gait.feedforward[index, :, :3] @ command)
        for index in (phase, phase + 1)
    )
    planar_velocity = np.exp(1j * yaw) * complex(*command[:2])
    feet = before[:, 0] + 1j * before[:, 1]
    expected = -(planar_velocity + 1j * command[2] * feet)
    actual = ((after - before) @ [1, 1j, 0]) / robot.dt
    in_stance = robot.gait.is_swinging[phase] == 0
    assert in_stance.sum() == 2
    assert actual[in_stance] == pytest.approx(expected[in_stance], abs=5e-4)


def test_the_servo_of_a_motor_gives_the_force_of_the_exported_pd_loop(tmp_path):
    robot = load_robot(tmp_path, actuator=MOTOR)
    original = mujoco.MjModel.from_xml_path(str(robot.file))
    random = np.random.default_rng(0)
    qpos = robot.anatomy.qpos
    qvel = random.normal(size=original.nv)
    targets = robot.servos.stance_ctrl + random.uniform(-1, 1, original.nu)
    ctrl = robot.layout.compute_ctrl(targets, qpos, qvel)
    forces = []
    for model, inputs in ((robot.model, targets), (original, ctrl)):
        data = mujoco.MjData(model)
        data.qpos = qpos
        data.qvel = qvel
        data.ctrl = inputs
        mujoco.mj_forward(model, data)
        forces.append(data.qfrc_actuator)
    assert 0 < np.isin(ctrl, [-5, 6]).sum() < original.nu
    assert forces[0] == pytest.approx(forces[1])


def test_the_action_bounds_keep_the_targets_within_the_joint_ranges():
    robot = LeggedRobot(QUADRUPED)
    low, high = robot.model.jnt_range[1:].T
    assert (robot.interface.action_low >= low - 1e-6).all()
    assert (robot.interface.action_high <= high + 1e-6).all()
    assert np.isclose(robot.interface.action_high, high).any()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (build_walker(floor=""), "no floor"),
        (build_walker(floor=FLOOR.replace('conaffinity="1"', 'conaffinity="0"')), "no floor"),
        (build_walker(base_joint=""), "free base"),
        (build_walker(actuator='velocity kv="1"'), "left0_roll'? is neither"),
        (build_walker().replace("<option", '<option gravity="0 0 0"'), "needs gravity"),
        (mjcf.STANDING, "0 feet"),
        (mjcf.QUADROTOR.read_text(), "0 feet"),
    ],
    ids=["no floor", "no contact", "fixed base", "velocity servos", "no gravity", "no legs", "drone"],
)
def test_a_model_that_cannot_walk_is_refused_with_the_cause(model, message, tmp_path):
    with pytest.raises(InputError, match=message):
        LeggedRobot(mjcf.saved(tmp_path, model))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gait": {"period": 0.05}}, "must last 8 to 200 control periods"),
        ({"command": {"max_velocity": [1, 1]}}, "command.max_velocity"),
        ({"start_angle": 1}, "robot.start_angle.*command.type pose"),
        ({"rewards": [1]}, "rewards must be a list of functions"),
        ({"fields": ["xpso"]}, "MjData lacks"),
    ],
)
def test_an_invalid_setting_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        LeggedRobot(QUADRUPED, **settings)
