from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from ctrl_rl import InputError, TrainingError
from ctrl_rl.tasks.registry import make_task
from ctrl_rl.workflows import user_code
from fixtures import Clock

ForkedVectorEnv = partial(AsyncVectorEnv, context="fork")  # new processes would each import torch


def run_steps(source, count):
    vec_env = make_task(source).make_vec_env(2, np.random.SeedSequence(0))
    steps = [vec_env.step(torch.zeros(2, 1))[0] for _ in range(count)]
    vec_env.close()
    return steps


def make_vector_factory(kind, mode):
    return lambda: kind([Clock] * 2, autoreset_mode=mode)


class CopyingClock(Clock):
    """In its SAME_STEP mode Gymnasium keeps the last observation by reference."""

    def step(self, action):
        observation, *rest = super().step(action)
        return observation.copy(), *rest


@pytest.mark.parametrize(
    "source",
    [
        Clock,
        Clock(),
        make_vector_factory(SyncVectorEnv, AutoresetMode.NEXT_STEP),
        make_vector_factory(SyncVectorEnv, AutoresetMode.DISABLED),
        make_vector_factory(ForkedVectorEnv, AutoresetMode.NEXT_STEP),
        SyncVectorEnv([Clock] * 2),
        lambda: SyncVectorEnv([CopyingClock] * 2, autoreset_mode=AutoresetMode.SAME_STEP),
        lambda: ForkedVectorEnv([CopyingClock] * 2, autoreset_mode=AutoresetMode.SAME_STEP),
    ],
)
def test_no_transition_spans_a_reset_or_changes_afterwards(source):
    steps = run_steps(source, 12)
    assert [(step.observation.item(), step.next_observation.item()) for step in steps] == [
        (tick % 5, tick % 5 + 1) for tick in range(12)
    ]
    assert [tick for tick, step in enumerate(steps) if step.ended] == [4, 9]
    assert all(step.reward == 1 and not step.terminated for step in steps)


@pytest.mark.parametrize(
    ("attribute", "space", "cause"),
    [
        ("action_space", spaces.Box(-np.inf, np.inf, (1,)), "finite"),
        ("action_space", spaces.Discrete(3), "discrete"),
        ("observation_space", spaces.Discrete(3), "Box"),
        ("observation_space", spaces.Box(0, 255, (8, 8, 3), np.uint8), "Image"),
    ],
)
def test_unsupported_spaces_are_refused(attribute, space, cause):
    with pytest.raises(InputError, match=cause):
        make_task(type("Odd", (Clock,), {attribute: space}))


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_truncated_episodes_reset_while_one_env_runs_full_ones(mode):
    task = make_task(lambda: SyncVectorEnv([CopyingClock] * 2, autoreset_mode=mode))
    vec_env = task.make_vec_env(2, np.random.SeedSequence(0))
    vec_env.limit_episodes(2)
    steps = [vec_env.step(torch.zeros(2, 1)) for _ in range(12)]
    assert [step.observation[:, 0].tolist() for step in steps] == [[tick % 5, tick % 2] for tick in range(12)]
    assert not any(step.terminated.any() for step in steps)
    assert (vec_env.episodes, vec_env.finished_returns) == (2, 10)


def test_a_nan_reward_is_reported_with_its_step():
    class Faulty(Clock):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, np.nan if observation[0] == 3 else reward, *rest

    with pytest.raises(TrainingError, match="At step 5, env 0 had the reward nan"):
        run_steps(Faulty, 4)


def test_one_env_cannot_stand_for_many():
    env = Clock()
    with pytest.raises(InputError, match="new one on each call"):
        run_steps(lambda: env, 1)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_an_edit_that_a_copy_would_lose_is_refused():
    env = gymnasium.make("InvertedPendulum-v5")
    env.unwrapped.model.body_mass[1] *= 2
    with pytest.raises(InputError, match="behaves differently"):
        make_task(env)


def test_an_unknown_name_gets_the_nearest_one():
    with pytest.raises(InputError, match="Did you mean 'Hopper-v5'"):
        make_task("hoper-v5")


@pytest.mark.slow
def test_an_env_from_a_users_file_runs_in_processes_of_its_own(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import gymnasium\n"
        "from gymnasium.envs.classic_control import PendulumEnv\n"
        "class Mine(PendulumEnv):\n"
        "    def step(self, action): return super().step(action)[0], 7.0, False, False, {}\n"
        "def make(): return gymnasium.vector.AsyncVectorEnv([Mine] * 2)\n"
    )
    steps = run_steps(user_code.load_object(f"{tmp_path}/mine.py:make", "task"), 3)
    assert [step.reward.item() for step in steps] == [7, 7, 7]
