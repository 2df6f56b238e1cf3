"""Trims near a goal that is no exact equilibrium. Each is checked by holding its input in plain MuJoCo."""

import numpy as np
import pytest

from ctrl_rl import InputError, Robot
from mjcf import QUADRUPED_HEIGHT, build_quadruped, build_slider, saved, simulate

SOFT_STOP = """<mujoco><compiler angle="radian"/>
  <worldbody><body><joint name="wrist" axis="0 0 1" damping=".2"/><geom size=".05"/>
    <body><joint name="latch" axis="0 1 0" range="-.5 0" damping=".1" solreflimit="{} 1"/>
      <geom type="capsule" fromto=".1 0 0 .3 0 0" size=".02"/></body></body></worldbody>
  <actuator><position joint="wrist" kp="5"/></actuator>
</mujoco>"""
UNASSEMBLED_LINKAGE = """<mujoco><compiler angle="radian"/>
  <default><joint damping=".1" armature=".01"/><geom size=".02" contype="0"/></default>
  <worldbody><body><joint name="driver"/><geom/>
    <body pos=".1 0 0"><joint name="follower"/><geom/></body></body></worldbody>
  <equality><joint joint1="follower" joint2="driver" polycoef=".6 -1 0 0 0"/></equality>
  <actuator><position joint="driver" kp="3"/></actuator>
</mujoco>"""


def measure_drift(robot):
    trim = robot.trim
    trajectory = simulate(robot.file, lambda data: trim.ctrl, 1, trim.qpos, act=trim.act)
    return np.abs(trajectory - trim.qpos).max()


@pytest.mark.parametrize("height_error", [-0.05, -0.015, 0.0, 0.03, 0.6])
def test_a_legged_robot_is_placed_on_the_floor(height_error, tmp_path):
    robot = Robot(saved(tmp_path, build_quadruped(QUADRUPED_HEIGHT + height_error)))
    assert robot.is_standing
    assert robot.trim.qpos[2] == pytest.approx(QUADRUPED_HEIGHT, abs=0.003)
    assert np.abs(robot.trim.qpos[7:]).max() < 0.02
    assert measure_drift(robot) < 1e-5


@pytest.mark.slow
def test_a_tilted_robot_settles_onto_all_its_feet(tmp_path, caplog):
    text = build_quadruped(0.4).replace('name="torso"', 'name="torso" euler="4 3 0"')
    robot = Robot(saved(tmp_path, text))
    assert measure_drift(robot) < 1e-5
    assert "nearby one is used" in caplog.text


@pytest.mark.parametrize("time_constant", [0.02, 0.2])
def test_a_pose_at_a_soft_joint_limit_is_an_equilibrium(time_constant, tmp_path):
    file = saved(tmp_path, SOFT_STOP.format(time_constant))
    resting_pose = simulate(file, lambda data: 0, 10, [0, 0])[-1]
    assert resting_pose[1] > 1e-4
    for settings in ({"pose": resting_pose}, {}):
        robot = Robot(file, **settings)
        assert robot.trim.qpos == pytest.approx(resting_pose, abs=1e-5)
    assert np.abs(robot.make_vec_env(50, np.random.SeedSequence(0)).backend.simulation.qpos[:, 0]).max() > 0.1


def test_a_linkage_is_assembled(tmp_path):
    robot = Robot(saved(tmp_path, UNASSEMBLED_LINKAGE))
    assert robot.trim.qpos == pytest.approx([0, 0.6], abs=0.021)
    assert measure_drift(robot) < 1e-5


def test_a_default_pose_outside_a_joint_range_is_moved_into_it(tmp_path):
    text = build_slider('<position joint="x" kp="50" kv="10"/>', 'range="0.5 1"')
    assert Robot(saved(tmp_path, text)).trim.qpos == pytest.approx([0.5])


def test_a_keyframes_mocap_pose_holds_in_every_env(tmp_path):
    text = build_slider('<motor joint="x"/>', extra='<keyframe><key mpos="0 0 3"/></keyframe>')
    text = text.replace("</worldbody>", '<body mocap="true"><geom size=".3"/></body></worldbody>')
    batch = Robot(saved(tmp_path, text)).make_vec_env(2, np.random.SeedSequence(0)).backend.simulation
    assert batch.mocap_pos[:, 0, 2].tolist() == [3, 3]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (build_quadruped(floor=False), "no floor"),
        (build_quadruped(actuator='motor ctrlrange="-.2 .2"'), "actuator 1, .* at a limit"),
    ],
    ids=["no floor", "weak motors"],
)
@pytest.mark.slow
def test_a_robot_that_cannot_stand_is_refused_with_the_cause(text, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        Robot(saved(tmp_path, text))
