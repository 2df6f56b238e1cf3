"""Choosing a standing robot's LQR weights in simulation, since its linear model ignores lost contacts."""

from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np
import torch

from ctrl_rl.deploy.joints import Array
from ctrl_rl.dynamics.riccati import LinearQuadratic
from ctrl_rl.errors import InputError

if TYPE_CHECKING:
    from ctrl_rl.tasks.robot.robot import Robot

CANDIDATES = ((1.0, 1.0), (10.0, 0.0), (100.0, 0.0), (1e3, 0.0), (1e4, 0.0))
"""Factors on the costs of the inputs and of the integrators."""
INITIAL_STATE_SCALES = (1.0, 0.25)
"""A standing robot is also tried near its goal: from far away, every policy may fall."""
EPISODES = 24
EPISODE_SECONDS = 3.0
FALL_PENALTY = 1.0
"""In units of the return of an episode that is spent at the goal."""


def select_problem(robot: Robot) -> LinearQuadratic:
    """Return the robot's linear-quadratic problem: as the settings give it, or the best one if it stands."""
    if not robot.is_standing:
        return robot.build_problem()
    problems = []
    errors = []
    for input_weight, integral_weight in CANDIDATES:
        try:
            problems.append(robot.build_problem(input_weight, integral_weight))
        except InputError as error:
            errors.append(error)
    if not problems:
        raise errors[0]
    return max(problems, key=lambda problem: _score_gain(robot, problem.solve()[1]))


def _score_gain(robot: Robot, gain: Array) -> float:
    """Return the mean reward less a penalty for falls, on initial states that are the same for every gain."""
    step_count = min(robot.episode_steps, round(EPISODE_SECONDS / robot.dt) or 1)
    total = 0.0
    for scale in INITIAL_STATE_SCALES:
        is_running = np.ones(EPISODES, bool)
        with closing(
            robot.scale_initial_states(scale).make_vec_env(EPISODES, np.random.SeedSequence(0))
        ) as envs:
            for _ in range(step_count):
                action = (robot.trim.ctrl - envs.observation.numpy() @ gain.T).clip(*robot.input_ranges)
                transitions = envs.step(torch.from_numpy(action))
                total += transitions.reward.numpy()[is_running].sum() / step_count
                is_running &= (transitions.terminated.numpy() == 0) & ~envs.diverged
                if not is_running.any():
                    break
            robot.model_steps += envs.steps
        total -= FALL_PENALTY * (~is_running).sum()
    return total / (EPISODES * len(INITIAL_STATE_SCALES))
