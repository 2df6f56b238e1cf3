"""The walking task's steps: observations, the controller's state, limits and the user's terms."""

from importlib.util import find_spec

import mujoco
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from legged_models import QUADRUPED

import mjcf
from ctrl_rl import InputError, LeggedRobot, Robot
from ctrl_rl.tasks.legged.gait import REST_PHASE
from fixtures import make_trainer
from resuming import assert_resumes_exactly

SEED = np.random.SeedSequence(0)
NOMINAL = {"mass": 0, "friction": 0, "delay": 0, "push": 0}
SHORT_RUN = {"command.type": "velocity", "gait.iterations": 1, "robot.episode_seconds": 1}


@pytest.fixture(scope="module")
def robot():
    return LeggedRobot(QUADRUPED, vary=NOMINAL)


def make_stance_action(task, env_count):
    return torch.tensor(task.servos.stance_ctrl, dtype=torch.float32).repeat(env_count, 1)


def test_the_task_the_controller_and_mujoco_agree_on_the_observation(robot):
    vec_env = robot.make_vec_env(4, SEED)
    generator = torch.Generator().manual_seed(0)
    for _ in range(8):
        vec_env.step(make_stance_action(robot, 4) + 0.3 * torch.randn(4, 12, generator=generator))
    qpos, qvel = map(vec_env.backend.simulation.bind, ("qpos", "qvel"))
    observation = robot.layout.observe(qpos, qvel)
    assert vec_env.observation[:, : observation.shape[1]].numpy() == pytest.approx(observation, abs=1e-5)

    data = mujoco.MjData(robot.model)
    data.qpos = qpos[0]
    data.qvel = qvel[0]
    mujoco.mj_forward(robot.model, data)
    velocity = np.zeros(6)
    mujoco.mj_objectVelocity(robot.model, data, mujoco.mjtObj.mjOBJ_XBODY, 1, velocity, flg_local=True)
    columns = robot.columns
    assert observation[0, columns.angular_velocity] == pytest.approx(velocity[:3])
    assert observation[0, columns.linear_velocity] == pytest.approx(velocity[3:])
    assert observation[0, columns.gravity] == pytest.approx(-data.xmat[1, 6:])


@given(commands=st.lists(st.tuples(st.floats(-1, 1), st.integers(1, 30)), min_size=1, max_size=3))
def test_the_reference_is_rate_limited_and_the_clock_stops_with_all_feet_down(robot, commands):
    observation = torch.zeros(1, robot.observation_size)
    state = torch.zeros(1, robot.interface.state_size)
    action = make_stance_action(robot, 1)
    rows = [torch.cat([observation, state], 1)]
    for speed, step_count in [*commands, (0.0, 60)]:
        for _ in range(step_count):
            state = robot.memory(observation, state, action, torch.tensor([[speed, 0.0, 0.0]]))
            rows.append(torch.cat([observation, state], 1))
    rows = torch.cat(rows).numpy()
    phases = rows[:, robot.columns.phase.start].astype(int)
    assert phases[-1] == REST_PHASE
    assert np.abs(np.diff(rows[:, robot.columns.reference], axis=0)).max() <= 2 * robot.dt + 1e-6
    is_resting = phases[1:] == REST_PHASE
    assert not robot.gait.is_swinging[phases[:-1][is_resting]].any()
    assert (phases[1:] == phases[:-1] % robot.gait.stride_steps + 1)[~is_resting].all()


def test_the_joint_targets_are_rate_limited():
    task = LeggedRobot(QUADRUPED, gait={"max_action_rate": 5})
    vec_env = task.make_vec_env(2, SEED)
    for step_count in (1, 2):
        step = vec_env.step(make_stance_action(task, 2) + 0.7)
        targets = step.next_observation[:, task.columns.previous_targets]
        assert targets.numpy() == pytest.approx(5 * task.dt * step_count, abs=1e-5)


def test_a_proprioceptive_actor_ignores_the_privileged_entries_that_its_critic_reads():
    trainer = make_trainer(QUADRUPED, **SHORT_RUN, **{"observation.type": "proprioceptive"})
    columns = trainer.job.task.columns
    observation = trainer.vec_env.observation.clone()
    observation[:, columns.phase] = 1
    observation.requires_grad_()
    privileged = slice(columns.linear_velocity.start, columns.phase.start)
    (actor_gradient,) = torch.autograd.grad(trainer.agent.policy(observation).sum(), observation)
    (critic_gradient,) = torch.autograd.grad(
        trainer.agent.critic.compute_value(observation).sum(), observation
    )
    assert actor_gradient[:, : privileged.start].any(0).all()
    assert not actor_gradient[:, privileged].any()
    assert critic_gradient[:, privileged].any(0).all()


@pytest.mark.parametrize(("task_type", "file"), [(LeggedRobot, QUADRUPED), (Robot, mjcf.QUADROTOR)])
def test_the_users_terms_add_to_the_reward_and_to_the_termination(task_type, file):
    terms = {
        "rewards": [lambda data: data.qpos[:, 2], lambda data: 2 * data.xpos[:, 0, 0] + 1],
        "termination": lambda data: torch.arange(len(data.qpos)) == 1,
        "fields": ["xpos"],
    }
    tasks = [task_type(file, **options) for options in ({}, terms)]
    vec_envs = [task.make_vec_env(3, SEED) for task in tasks]
    plain, extended = (vec_env.step(torch.zeros(3, tasks[0].model.nu)) for vec_env in vec_envs)
    heights = vec_envs[0].backend.simulation.bind("qpos")[:, 2]
    assert (extended.reward - plain.reward).numpy() == pytest.approx(heights + 1, abs=1e-5)
    assert plain.terminated.tolist() == [0, 0, 0]
    assert extended.terminated.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("term", "message"),
    [
        (lambda data: data.qpos, r"shape \(2,\), got shape \(2, 19\)"),
        (lambda data: data.xmat, "Add it to fields"),
    ],
)
def test_a_faulty_reward_term_is_refused(term, message):
    task = LeggedRobot(QUADRUPED, rewards=[term])
    with pytest.raises(InputError, match=message):
        task.make_vec_env(2, SEED).step(make_stance_action(task, 2))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"hjb.form": "slope"}, {"algo": "ddpg", "hjb.form": "slope"}])
def test_a_walking_run_resumes_exactly(settings, tmp_path):
    assert_resumes_exactly(QUADRUPED, tmp_path, steps=256, checkpoint_every=96, **SHORT_RUN, **settings)


@pytest.mark.slow
@pytest.mark.skipif(find_spec("mujoco_warp") is None, reason="no MuJoCo Warp")
@pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def test_the_walking_task_steps_on_warp_as_on_the_host(robot, device):
    vec_env = robot.make_vec_env(4, SEED, simulator="warp", device=torch.device(device))
    host = robot.make_vec_env(4, SEED)
    state = vec_env.get_state()
    host.restore_state(host.get_state() | {key: state[key] for key in state if key != "random"})
    for field in ("qpos", "qvel"):
        host.backend.simulation.bind(field)[:] = state[field]
    action = make_stance_action(robot, 4) + 0.1
    actual = vec_env.step(action.to(device))
    expected = host.step(action)
    torch.testing.assert_close(actual.reward.cpu(), expected.reward, rtol=0, atol=2e-3)
    torch.testing.assert_close(actual.next_observation.cpu(), expected.next_observation, rtol=2e-3, atol=2e-2)
