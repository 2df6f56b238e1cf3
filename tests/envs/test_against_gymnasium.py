import gymnasium
import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp

from ctrl_rl.tasks.registry import get_registered_tasks, make_task

REFERENCE_ENVS = {name: (name, {}) for name in get_registered_tasks() if name.endswith("-v5")}
RECOVERY = {"reset_noise_scale": 0.3, "max_episode_steps": 60}
REFERENCE_ENVS["double-pendulum-recovery"] = "InvertedDoublePendulum-v5", RECOVERY

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def make_reference_env(name):
    return gymnasium.make(REFERENCE_ENVS[name][0], **REFERENCE_ENVS[name][1])


def test_every_v5_mujoco_task_is_built_in():
    expected = {name for name, spec in gymnasium.registry.items() if "envs.mujoco" in str(spec.entry_point)}
    assert {name for name in expected if name.endswith("-v5")} == REFERENCE_ENVS.keys() - {
        "double-pendulum-recovery"
    }


@pytest.mark.parametrize("name", REFERENCE_ENVS)
def test_steps_match(name):
    task = make_task(name)
    env = make_reference_env(name)
    random = np.random.default_rng(0)
    vec_env = task.make_vec_env(4, np.random.SeedSequence(0), threads=2)
    low = env.action_space.low
    high = env.action_space.high
    assert np.allclose([task.interface.action_low, task.interface.action_high], [low, high])
    assert (task.dt, task.episode_steps) == (env.unwrapped.dt, env.spec.max_episode_steps)
    endings = 0
    ended = True
    for _ in range(1010):
        if ended:
            env.reset(seed=0)
            env.unwrapped.set_state(
                vec_env.backend.simulation.qpos[3].copy(), vec_env.backend.simulation.qvel[3].copy()
            )
            np.testing.assert_allclose(vec_env.observation[3], env.unwrapped._get_obs(), 1e-6, 1e-6)
        actions = random.uniform(low, high, (4, len(low))).astype(np.float32)
        actual = vec_env.step(torch.from_numpy(actions))[3]
        observation, reward, terminated, truncated, _ = env.step(actions[3])
        np.testing.assert_allclose(actual.next_observation, observation, 1e-6, 1e-6)
        assert actual.reward.item() == pytest.approx(reward, rel=1e-5, abs=1e-5)
        ended = bool(actual.ended)
        assert (bool(actual.terminated), ended) == (terminated, terminated or truncated)
        if (endings := endings + ended) == 10:
            break
    assert endings


@pytest.mark.parametrize("name", REFERENCE_ENVS)
def test_initial_states_have_the_same_distribution(name):
    batch = make_task(name).make_vec_env(300, np.random.SeedSequence(0)).backend.simulation
    env = make_reference_env(name).unwrapped
    expected = []
    for seed in range(300):
        env.reset(seed=seed)
        expected.append(env.state_vector())
    assert ks_2samp(np.hstack([batch.qpos, batch.qvel]), np.array(expected)).pvalue.min() > 1e-5
