"""Falls, and the guarantee that a saved controller is no worse than the constant trim input."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import ctrl_rl
from ctrl_rl import Robot
from ctrl_rl.rl.algorithm import Algorithm
from ctrl_rl.tasks.robot.measurement import _build_tilt_form
from ctrl_rl.workflows import baseline
from ctrl_rl.workflows.job import Stream
from fixtures import quick_train
from mjcf import QUADROTOR, build_cart_pole, build_quadruped, build_slider, saved, simulate, track_goal

SEED = np.random.SeedSequence(0)
AT_REST = {"start_distance": 0, "start_angle": 0, "start_speed": 0, "start_spin": 0}
SERVO = build_slider('<position joint="x" kp="400" kv="40" ctrlrange="-2 2"/>')


class Destabilizing(Algorithm):
    """Its policy drives the target away from the goal."""

    learns = False

    def __init__(self, problem):
        super().__init__(problem)
        self.policy = torch.nn.Linear(problem.task.interface.observation_size, 1, bias=False)
        with torch.no_grad():
            self.policy.weight.zero_()[0, 0] = 1.05

    def act(self, observation, tick):
        return self.policy(observation)

    def learn(self, transitions, tick):
        pass


def count_steps_to_termination(robot, ctrl, qpos=None, max_steps=100):
    envs = robot.make_vec_env(1, SEED)
    if qpos is not None:
        envs.backend.simulation.qpos[0] = qpos
    action = torch.tensor(np.array([ctrl]))
    return next((step for step in range(max_steps) if envs.step(action).terminated.item()), None)


def test_a_legged_robot_falls_by_tipping_over_or_by_collapsing(tmp_path):
    robot = Robot(saved(tmp_path, build_quadruped(actuator='motor ctrlrange="-20 20"')), **AT_REST)
    assert count_steps_to_termination(robot, robot.trim.ctrl, max_steps=20) is None
    legs_raised = np.concatenate([[0, 0, 0.16, 1, 0, 0, 0], np.full(8, 1.0)])
    assert count_steps_to_termination(robot, robot.trim.ctrl, legs_raised) == 0
    upside_down = np.concatenate([[0, 0, 1, 0, 1, 0, 0], np.zeros(8)])
    seconds_to_floor = np.sqrt(2 * 0.8 / 9.81)
    steps = count_steps_to_termination(robot, robot.trim.ctrl, upside_down)
    assert steps * robot.dt == pytest.approx(seconds_to_floor, abs=0.06)


def test_a_drone_falls_only_if_it_is_overturned_on_the_floor():
    robot = Robot(QUADROTOR, **AT_REST)
    assert count_steps_to_termination(robot, np.zeros(4)) is None
    steps = count_steps_to_termination(robot, np.zeros(4), [0, 0, 3, 0, 1, 0, 0])
    assert steps * robot.dt == pytest.approx(np.sqrt(2 * 3 / 9.81), abs=0.06)


def test_a_bases_tilt_is_measured_from_its_orientation_at_the_goal():
    up = np.array([2.0, -3.0, 6.0]) / 7
    rotations = Rotation.random(20, rng=0)
    quaternions = rotations.as_quat(scalar_first=True)
    actual = ((quaternions @ _build_tilt_form(up)) * quaternions).sum(1)
    assert actual == pytest.approx(rotations.apply(up)[:, 2])


@pytest.mark.parametrize(("start_angle", "falls"), [(0.2, True), (3.14, False)])
def test_a_balanced_pole_falls_unless_the_task_is_to_swing_it_up(start_angle, falls, tmp_path):
    robot = Robot(saved(tmp_path, build_cart_pole()), start_angle=start_angle)
    assert (count_steps_to_termination(robot, [0.0], [0, 0.1]) is not None) == falls


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"lyapunov.base_action": True}, "base"), ({"method": "plain"}, "trim")],
)
def test_a_policy_that_is_worse_than_the_trim_is_not_saved(settings, expected, tmp_path):
    robot = Robot(saved(tmp_path, SERVO), episode_seconds=2, velocity_weight=0)
    run = quick_train(robot, tmp_path / "run", algo=Destabilizing, **settings)
    summary = run.summary
    assert summary["saved_policy"] == expected
    assert summary["return_mean"] >= summary["trim_return_mean"]
    assert track_goal(robot.file, run.controller, 2, goal=[1.0])[-1] == pytest.approx([1], abs=0.01)
    assert ctrl_rl.export(run).growth <= 1  # the trim leaves its integrators unused, and so neutral


@pytest.mark.slow
def test_a_servo_keeps_integral_action_when_the_configured_gain_would_slow_it(tmp_path):
    robot = Robot(saved(tmp_path, SERVO), episode_seconds=2, velocity_weight=3)
    run = quick_train(robot, tmp_path / "run", algo="lqr", **{"evaluation.final_episodes": 64})
    assert run.summary["saved_policy"] == "retuned"
    assert run.summary["return_mean"] > run.summary["trim_return_mean"]


@pytest.mark.slow
def test_the_trim_is_scored_on_the_reported_episodes_and_selected_on_others(tmp_path, monkeypatch):
    streams = []

    def record_stream(policy, task, config, episodes, seed, *arguments):
        streams.append(seed.spawn_key)
        return score(policy, task, config, episodes, seed, *arguments)

    score = baseline.score
    monkeypatch.setattr(baseline, "score", record_stream)
    robot = Robot(saved(tmp_path, build_cart_pole()), episode_seconds=4)
    summary = quick_train(robot, tmp_path / "run", algo="lqr").summary
    assert streams == [(Stream.SELECTION,), (Stream.SELECTION,), (Stream.TEST,)]
    assert (summary["saved_policy"], summary["survival"], summary["trim_survival"]) == ("trained", 1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["lqr", "ppo"])
def test_a_quadruped_stays_up_as_often_as_with_its_trim(algo, tmp_path):
    robot = Robot(saved(tmp_path, build_quadruped()), episode_seconds=2)
    run = quick_train(robot, tmp_path / "run", algo=algo)
    ctrl_rl.export(run)
    batch = robot.make_vec_env(24, np.random.SeedSequence(7)).backend.simulation
    controller = run.controller
    heights = np.array(
        [
            (
                track_goal(robot.file, controller, 2, qpos=qpos, qvel=qvel)[-1, 2],
                simulate(robot.file, lambda data: robot.trim.ctrl, 2, qpos, qvel)[-1, 2],
            )
            for qpos, qvel in zip(batch.qpos, batch.qvel, strict=True)
        ]
    )
    controller_count, trim_count = (heights > 0.3).sum(0)
    assert controller_count >= trim_count > 12

    distant_goal = robot.trim.qpos + 30 * np.eye(15)[0]
    assert track_goal(robot.file, controller, 2, distant_goal)[:, 2].min() > 0.3


@pytest.mark.slow
def test_a_quadruped_that_cannot_stand_on_constant_torques_is_balanced(tmp_path):
    robot = Robot(saved(tmp_path, build_quadruped(actuator='motor ctrlrange="-20 20"')), episode_seconds=3)
    run = quick_train(robot, tmp_path / "run", algo="lqr")
    ctrl_rl.export(run)
    push = 0.3 * np.eye(14)[0]
    assert simulate(robot.file, lambda data: robot.trim.ctrl, 4, robot.trim.qpos, push)[-1, 2] < 0.3
    assert track_goal(robot.file, run.controller, 4, qvel=push)[-1, 2] == pytest.approx(0.34, abs=0.01)
