"""The time for which an episode must stay at the goal to count as a success."""

import numpy as np
import pytest
import torch

from ctrl_rl.config.reading import build_config
from ctrl_rl.deploy.interface import Interface
from ctrl_rl.tasks.backends.base import Backend, StepResult
from ctrl_rl.tasks.task import Task
from ctrl_rl.workflows.evaluate import score


class CountdownBackend(Backend):
    """Env i reaches the goal, where the observation is at most 0, for the last i steps of its episode."""

    def __init__(self, batch, episode_steps):
        super().__init__(batch)
        self.distance = episode_steps + 1.0 - np.arange(batch.num_envs)[:, None]

    def step(self, action):
        self.distance = self.distance - 1
        return StepResult(self.distance, self.batch.make_zeros())

    def reset(self, selection):
        return self.distance[selection]


class Countdown(Task):
    def __init__(self, control_period, episode_steps):
        self.interface = Interface.of_vectors(1, -np.ones(1), np.ones(1), control_period)
        self.episode_steps = episode_steps

    def make_backend(self, batch):
        return CountdownBackend(batch, self.episode_steps)

    def at_goal(self, observation):
        return observation[:, 0] <= 0


@pytest.mark.parametrize(
    ("control_period", "episode_steps", "expected_hold_steps"),
    [
        (0.02, 250, 50),
        (0.04, 150, 25),
        (0.02, 50, 50),
        (1e-5, 250, 50),
        (2.0, 10, 1),
        (60.0, 600, 10),
    ],
)
def test_success_needs_the_goal_held_at_any_time_scale(control_period, episode_steps, expected_hold_steps):
    task = Countdown(control_period, episode_steps)
    scores = score(torch.zeros_like, task, build_config({"task": ""}), 52, np.random.SeedSequence(0))
    assert scores.succeeded.tolist() == [steps >= expected_hold_steps for steps in range(52)]
