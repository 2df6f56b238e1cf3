"""Transitions and success rates through every kind of vector env."""

from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector as vector_wrappers

import ctrl_rl
from ctrl_rl import InputError, TrainingError
from ctrl_rl.config.reading import build_config
from ctrl_rl.tasks.registry import make_task
from ctrl_rl.workflows.evaluate import score
from fixtures import Clock, quick_train

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")  # new processes would each import torch
SEED = np.random.SeedSequence(0)
LENGTHS = (2, 3, 5)


class Counter(gymnasium.Env):
    """Its rewards and flags are arrays, and its infos are ragged. Episodes of odd length succeed."""

    observation_space = spaces.Dict({"count": spaces.Box(0, 9, (1,))})
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return {"count": np.zeros(1, np.float32)}, {"is_success": 0}

    def step(self, action):
        self.count += 1
        info = {"contacts": np.zeros(self.length), "is_success": np.bool_(self.count % 2)}
        return (
            {"count": np.float32([self.count])},
            np.array([self.count]),
            self.count == self.length,
            False,
            info,
        )


class SubclassedVectorEnv(SyncVectorEnv):
    pass


class PassThrough(VectorWrapper):
    pass


VECTOR_ENVS = {
    "sync": SyncVectorEnv,
    "subclass": SubclassedVectorEnv,
    "async": partial(AsyncVectorEnv, context="fork"),
    "async with pipes": partial(AsyncVectorEnv, context="fork", shared_memory=False),
}


@pytest.mark.parametrize("wrap", [None, vector_wrappers.DictInfoToList, PassThrough])
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", VECTOR_ENVS)
def test_transitions_and_success_are_those_of_the_sub_envs(kind, mode, wrap):
    def make_env():
        env = VECTOR_ENVS[kind]([partial(Counter, length) for length in LENGTHS], autoreset_mode=mode)
        return env if wrap is None else wrap(env)

    task = make_task(make_env)
    with closing(task.make_vec_env(3, SEED)) as vec_env:
        for tick in range(11):
            step = vec_env.step(torch.zeros(3, 1))
            counts = [tick % length + 1 for length in LENGTHS]
            assert (step.observation[:, 0] + 1).tolist() == counts
            assert step.next_observation[:, 0].tolist() == step.reward.tolist() == counts
            assert step.terminated.tolist() == np.equal(counts, LENGTHS).tolist()
    scores = score(torch.zeros_like, task, build_config({"task": ""}), 3, SEED)
    assert scores.returns.tolist() == [3, 6, 15]
    assert scores.succeeded.tolist() == [False, True, True]


@pytest.mark.slow
def test_success_is_in_the_summary_the_metrics_and_evaluate(tmp_path):
    def make_env():
        return SyncVectorEnv([partial(Counter, length) for length in (2, 3, 5, 7)])

    run = quick_train(make_env, tmp_path, envs=4, steps=64)
    assert run.summary["success"] == run.metrics[-1]["eval_success"] == 0.75
    assert ctrl_rl.evaluate(tmp_path, task=lambda: Counter(4))["success"] == 0


def test_an_env_without_is_success_has_no_success_rate():
    assert (
        "success"
        not in score(torch.zeros_like, make_task(Clock), build_config({"task": ""}), 2, SEED).summary()
    )


def test_a_reward_with_several_entries_is_refused_by_name():
    task = make_task(lambda: gymnasium.wrappers.TransformReward(Clock(), lambda reward: np.ones(2)))
    with pytest.raises(TrainingError, match="The reward must be a single number"):
        task.make_vec_env(2, SEED).step(torch.zeros(2, 1))


def test_an_async_env_closes_after_a_step_whose_results_cannot_be_batched():
    def make_env(reward):
        return gymnasium.wrappers.TransformReward(Clock(), lambda _: reward)

    task = make_task(lambda: VECTOR_ENVS["async"]([partial(make_env, 1.0), partial(make_env, np.ones(2))]))
    with pytest.raises(TrainingError, match="At step 1"):
        score(torch.zeros_like, task, build_config({"task": ""}), 2, SEED)


def test_a_reused_observation_array_survives_a_same_step_reset_or_is_refused():
    task = make_task(lambda: SubclassedVectorEnv([Clock] * 2, autoreset_mode=AutoresetMode.SAME_STEP))
    vec_env = task.make_vec_env(2, SEED)
    assert [vec_env.step(torch.zeros(2, 1)).next_observation[0, 0] for _ in range(6)] == [1, 2, 3, 4, 5, 1]
    with pytest.raises(InputError, match="Clock reuses its observation array"):
        make_task(lambda: VECTOR_ENVS["async"]([Clock] * 2, autoreset_mode=AutoresetMode.SAME_STEP))


def test_a_wrapper_that_skips_the_final_observation_is_refused():
    class Shift(VectorWrapper):
        def step(self, actions):
            observation, *rest = super().step(actions)
            return observation + 1, *rest

    task = make_task(lambda: Shift(SyncVectorEnv([Clock] * 2, autoreset_mode=AutoresetMode.SAME_STEP)))
    with pytest.raises(TrainingError, match=r"\(Shift\) transforms observations but not"):
        score(torch.zeros_like, task, build_config({"task": ""}), 2, SEED)


def test_a_wrapper_that_resets_all_envs_together_is_refused():
    class DropOptions(VectorWrapper):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)

    task = make_task(lambda: DropOptions(SyncVectorEnv([partial(Counter, length) for length in LENGTHS])))
    with pytest.raises(InputError, match=r"DropOptions.*ignores the reset option reset_mask"):
        score(torch.zeros_like, task, build_config({"task": ""}), 3, SEED)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("wrap", [lambda env: env, vector_wrappers.RecordEpisodeStatistics])
def test_envpool_follows_the_seed_and_gives_gymnasiums_transitions(wrap):
    envpool = pytest.importorskip("envpool")
    task = make_task(
        lambda: wrap(envpool.make_gymnasium("Pendulum-v1", num_envs=3, num_threads=1, max_episode_steps=5))
    )
    vec_env, same, other = (task.make_vec_env(3, np.random.SeedSequence(seed)) for seed in (0, 0, 1))
    assert torch.equal(vec_env.observation, same.observation)
    assert not torch.isin(vec_env.observation, other.observation).any()
    vec_env.limit_episodes(2)
    reference = gymnasium.make("Pendulum-v1").unwrapped
    for tick in range(1, 12):
        step = vec_env.step(torch.tensor([[-1.0], [0.5], [2.0]]))
        assert step.ended.tolist() == [tick % 5 == 0, tick % 2 == 0, tick % 2 == 0]
        for index, (cosine, sine, speed) in enumerate(step.observation.numpy()):
            reference.state = np.array([np.arctan2(sine, cosine), speed])
            observation, reward, *_ = reference.step(step.action[index].numpy())
            np.testing.assert_allclose(step.next_observation[index], observation, atol=1e-5)
            assert step.reward[index] == pytest.approx(reward, abs=1e-4)
    with pytest.raises(InputError, match="batch_size"):
        make_task(lambda: envpool.make_gymnasium("Pendulum-v1", num_envs=4, batch_size=2, num_threads=1))
