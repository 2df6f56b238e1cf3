"""Wrappers: running statistics, control periods, and state that instances share."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers.utils import RunningMeanStd

from ctrl_rl import InputError
from ctrl_rl.tasks.registry import make_task
from fixtures import Clock

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")  # new processes would each import torch
make_pendulum = partial(gymnasium.make, "Pendulum-v1")


class SubtractMovingAverage(gymnasium.ObservationWrapper):
    average = 0.0

    def observation(self, observation):
        self.average = 0.999 * self.average + 0.001 * observation
        return observation - self.average


class ScaleByLargestReward(gymnasium.RewardWrapper):
    largest = 1e-6

    def reward(self, reward):
        self.largest = max(self.largest, abs(reward))
        return reward / self.largest


class PeriodicWhitening(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.history = []
        self.scale = torch.ones(3)

    def observation(self, observation):
        self.history.append(observation)
        if len(self.history) % 1000 == 0:
            self.scale = torch.tensor(np.std(self.history, 0))
        return observation / self.scale.numpy()


def normalize_by_closure(env):
    moments = RunningMeanStd(shape=(3,))

    def subtract_mean(observation):
        moments.update(observation[None])
        return observation - moments.mean

    return wrappers.TransformObservation(env, subtract_mean, None)


class SelfNormalizingEnv(Clock):
    """It is not reproducible, and has no wrapper."""

    def __init__(self):
        super().__init__()
        self.moments = RunningMeanStd()

    def step(self, action):
        observation, _, *rest = super().step(action)
        reward = np.random.default_rng().normal()
        self.moments.update(np.array([reward]))
        return observation, reward - self.moments.mean, *rest


EMBEDDINGS = {
    "factory": lambda make_env: make_env,
    "instance": lambda make_env: make_env(),
    "nested": lambda make_env: (
        lambda: wrappers.RecordEpisodeStatistics(wrappers.ClipReward(make_env(), -9, 9))
    ),
    "sync": lambda make_env: lambda: SyncVectorEnv([make_pendulum, make_env], observation_mode="different"),
    "async": lambda make_env: lambda: AsyncVectorEnv([make_env] * 2, context="fork"),
}


@pytest.mark.parametrize("embedding", EMBEDDINGS)
@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (wrappers.NormalizeObservation, "NormalizeObservation"),
        (wrappers.NormalizeReward, "NormalizeReward"),
        (SubtractMovingAverage, "SubtractMovingAverage"),
        (ScaleByLargestReward, "ScaleByLargestReward"),
        (PeriodicWhitening, "PeriodicWhitening"),
        (normalize_by_closure, "TransformObservation"),
    ],
)
def test_running_statistics_are_refused_by_name(wrap, name, embedding):
    with pytest.raises(InputError, match=f"^{name} keeps running statistics"):
        make_task(EMBEDDINGS[embedding](lambda: wrap(make_pendulum())))


@pytest.mark.parametrize("wrap", [wrappers.vector.NormalizeObservation, wrappers.vector.NormalizeReward])
def test_vector_normalizers_are_refused_by_name(wrap):
    with pytest.raises(InputError, match=f"^{wrap.__name__} keeps running statistics"):
        make_task(lambda: wrappers.vector.DictInfoToList(wrap(SyncVectorEnv([make_pendulum] * 2))))


def test_running_statistics_inside_a_nondeterministic_env_are_refused():
    with pytest.raises(InputError, match=r"^SelfNormalizingEnv keeps running statistics"):
        make_task(SelfNormalizingEnv)


def make_frozen_normalizer(mean):
    env = wrappers.NormalizeObservation(Clock())
    env.obs_rms.mean[:] = mean
    env.update_running_mean = False
    return env


def test_frozen_observation_statistics_must_be_equal_in_all_instances():
    vec_env = make_task(lambda: make_frozen_normalizer(2)).make_vec_env(2, np.random.SeedSequence(0))
    assert vec_env.step(torch.zeros(2, 1)).next_observation.tolist() == [[-1], [-1]]
    means = iter(range(99))
    with pytest.raises(InputError, match="differ between instances"):
        make_task(lambda: make_frozen_normalizer(next(means)))


class DriftingSensorBias(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.generator = np.random.default_rng()

    def reset(self, **arguments):
        self.bias = np.random.normal() + torch.randn(()).item()
        return super().reset(**arguments)

    def observation(self, observation):
        self.bias += self.generator.normal()
        return observation + self.bias


class ActionRatePenalty(gymnasium.Wrapper):
    """It remembers the last action of the previous episode, and logs statistics that it does not use."""

    def __init__(self, env):
        super().__init__(env)
        self.previous_action = 0.0
        self.moments = RunningMeanStd()

    def step(self, action):
        observation, reward, *rest = super().step(action)
        reward -= abs(action[0] - self.previous_action)
        self.previous_action = action[0]
        self.moments.update(np.array([reward]))
        return observation, reward, *rest


class RandomActionRepeat(gymnasium.Wrapper):
    def __init__(self, env, low, high):
        super().__init__(env)
        self.repeat_range = (low, high + 1)

    def step(self, action):
        return [self.env.step(action) for _ in range(self.np_random.integers(*self.repeat_range))][-1]


@pytest.mark.parametrize(
    ("wrap", "expected_period"),
    [
        (DriftingSensorBias, 0.05),
        (ActionRatePenalty, 0.05),
        (partial(wrappers.FrameStackObservation, stack_size=3), 0.05),
        (partial(wrappers.StickyAction, repeat_action_probability=0.5), 0.05),
        (partial(wrappers.RepeatAction, num_repeats=4), 0.2),
        (lambda env: wrappers.RepeatAction(wrappers.TimeLimit(env, 10), 4), 0.2),
        (lambda env: wrappers.RepeatAction(wrappers.MaxAndSkipObservation(env, 2), 3), 0.3),
        (partial(RandomActionRepeat, low=5, high=5), 0.25),
        (partial(RandomActionRepeat, low=1, high=3), None),
    ],
)
def test_wrappers_without_statistics_are_accepted_with_the_period_of_their_step(wrap, expected_period):
    task = make_task(lambda: wrap(make_pendulum()))
    assert task.interface.control_period == pytest.approx(expected_period)


def test_inspection_leaves_the_global_generators_unchanged():
    np.random.seed(0)
    make_task(lambda: DriftingSensorBias(make_pendulum()))
    assert np.random.random() == np.random.RandomState(0).random()


def test_a_time_limit_is_found_without_a_spec_and_inside_a_vector_env():
    def make_env():
        return wrappers.TimeLimit(Clock(), 20_000)

    assert make_task(make_env).episode_steps == 20_000
    assert make_task(lambda: SyncVectorEnv([make_env] * 2)).episode_steps == 20_000


class ClockAdapter(Clock):
    def __init__(self, time):
        super().__init__()
        self.time = time


class ClassLevelClock(Clock):
    time = np.zeros(1, np.float32)

    def __init__(self):
        self.terminates = False


def make_sharing_sources():
    env = Clock()
    envs = [Clock(), Clock()]
    vector_env = SyncVectorEnv([Clock] * 2)
    time = np.zeros(1, np.float32)
    return {
        "wrapped": lambda: wrappers.TimeLimit(env, 3),
        "vector": lambda: vector_env,
        "wrapped vector": lambda: wrappers.vector.RecordEpisodeStatistics(vector_env),
        "sub-envs": lambda: SyncVectorEnv([lambda env=env: env for env in envs]),
        "duplicate sub-envs": SyncVectorEnv([lambda: env] * 2),
        "simulator": lambda: ClockAdapter(time),
        "class attribute": ClassLevelClock,
    }


@pytest.mark.parametrize("name", make_sharing_sources())
def test_instances_with_shared_state_are_refused(name):
    with pytest.raises(InputError, match="must return a new one on each call"):
        make_task(make_sharing_sources()[name])


def test_shared_constants_and_a_shared_generator_are_accepted():
    table = np.arange(3.0)
    generator = np.random.default_rng(0)

    def make_env():
        return wrappers.TransformReward(Clock(), lambda reward: table[2] + generator.random())

    rewards = make_task(make_env).make_vec_env(2, np.random.SeedSequence(0)).step(torch.zeros(2, 1)).reward
    assert ((rewards >= 2) & (rewards < 3)).all()


def test_an_instance_whose_callback_reads_the_original_is_refused():
    env = make_pendulum()
    harmless = wrappers.TransformReward(env, lambda reward: reward / env.unwrapped.max_speed)
    assert make_task(harmless).episode_steps == 200
    with pytest.raises(InputError, match="behaves differently"):
        make_task(wrappers.TransformReward(env, lambda _: env.unwrapped.state[0]))
