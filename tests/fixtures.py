"""Tiny envs and plants with known answers. Tests also name them as file.py:name."""

import sys
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import ctrl_rl
from ctrl_rl.config.reading import flatten, merge_settings
from ctrl_rl.runs.run import Run
from ctrl_rl.workflows.job import resolve_job, resolve_train_job
from ctrl_rl.workflows.train import start_run
from ctrl_rl.workflows.trainer import Trainer

FILE = Path(__file__)
COMMAND = [sys.executable, "-m", "ctrl_rl"]
QUICK = {
    "threads": 1,
    "envs": 8,
    "hidden": [16, 16],
    "ppo.horizon": 16,
    "ppo.minibatch": 64,
    "ppo.epochs": 2,
    "ddpg.batch": 32,
    "ddpg.warmup_steps": 64,
    "ddpg.critic_warmup": 4,
    "ddpg.updates_per_step": 0.25,
    "evaluation.episodes": 4,
    "evaluation.final_episodes": 4,
}


def quick_train(task, out, **settings):
    """Train with those of the QUICK settings that the run reads. The caller's settings must all be read."""
    defaults = QUICK | {"steps": 256}
    run = Run(out)
    merged = merge_settings(defaults, settings, task)
    start_run(run, merged, progress=False, optional_keys=defaults.keys() - flatten(settings).keys())
    return run


def select_quick_settings(task, **settings):
    """Return `settings` over those of the QUICK settings that the run reads, for a config file or a study."""
    given = flatten(settings)
    job = resolve_job(QUICK | given | {"task": task}, optional_keys=QUICK.keys() - given.keys())
    return {key: value for key, value in QUICK.items() if key not in job.ignored_settings} | given


def quick_solve(system, **settings):
    return ctrl_rl.solve_hjb(system, threads=1, progress=False, **settings)


def make_trainer(task, **settings):
    given = flatten(settings)
    job = resolve_train_job(QUICK | given | {"task": task}, optional_keys=QUICK.keys() - given.keys())
    return Trainer(job, Run("unused"), 0.0)


def run_training_steps(trainer, ticks=None):
    """Run the training loop without evaluation or files, and return the agent."""
    for tick in range(ticks or trainer.last_tick):
        trainer.step(tick)
    trainer.agent.wait_for_updates()
    return trainer.agent


def same_weights(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values(), strict=True))


class Clock(gymnasium.Env):
    """Reward 1 per step for five steps. The observation is the step count, in one reused array."""

    observation_space = spaces.Box(0, 5, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, terminates=False):
        self.terminates = terminates
        self.time = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time[:] = 0
        return self.time, {}

    def step(self, action):
        self.time += 1
        is_done = bool(self.time[0] >= 5)
        return self.time, 1.0, is_done and self.terminates, is_done and not self.terminates, {}


class Steady(Clock):
    """A Clock whose observation is always zero."""

    def step(self, action):
        return np.zeros(1, np.float32), *super().step(action)[1:]


class Aim(gymnasium.Env):
    """One step: the best action is the corner of an off-center box that the observation indicates."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(np.float32([2, -1]), np.float32([5, 0]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.choice([-1.0, 1.0])
        return self.observe(), {}

    def observe(self):
        return np.array([1e4 + self.side, 7.0])

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observe(), float(self.side * (action[0] - 3.5 + 3 * action[1] + 1.5)), True, False, {}


class Keyed(Aim):
    observation_space = spaces.Dict(
        [("speed", spaces.Box(-9, 9, (2,))), ("angle", spaces.Box(-9, 9, (1,)))], sort_keys=False
    )

    def observe(self):
        return {"speed": np.float32([self.side, 2 * self.side]), "angle": np.float32([-self.side])}


def double_integrator(**changes):
    """ẍ = u at the cost x² + ẋ² + u², whose continuous-time Riccati matrix is [[√3, 1], [1, √3]]."""
    definition = {
        "dynamics": lambda x, u: torch.stack([x[..., 1], u[..., 0]], -1),
        "state_cost": lambda x: x.square().sum(-1),
        "input_cost": 1.0,
        "state_bounds": ([-1, -1], [1, 1]),
        "input_bounds": (-5, 5),
        "control_period": 0.1,
        "episode_seconds": 5.0,
    }
    return ctrl_rl.System(**definition | changes)


class Bandit(ctrl_rl.Algorithm):
    """A user's algorithm: it moves a constant action toward the mean of the better half of its samples."""

    def __init__(self, problem):
        super().__init__(problem)
        self.policy = torch.nn.Linear(problem.task.interface.observation_size, 1).requires_grad_(False)
        self.policy.weight.zero_()

    def act(self, observation, tick):
        return self.policy(observation) + 0.1 * self.normal(len(observation), 1)

    def learn(self, transitions, tick):
        better = transitions.reward >= transitions.reward.median()
        self.policy.bias.lerp_(transitions.action[better].mean(0), self.config.options["rate"])


class Peak(Steady):
    """The best action is 0.3."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, -float(abs(action[0] - 0.3)), *rest


def untimed(run):
    """Return the run's metrics with the timing columns zeroed."""
    return [row | {"seconds": 0, "training_seconds": 0} for row in run.metrics]


def outcome(run):
    """Return a run's metrics without timings, its weights and its mean return."""
    metrics = untimed(run)
    weights = {name: array.tobytes() for name, array in run.load_checkpoint()[0].items()}
    return metrics, weights, run.summary["return_mean"]
