"""Scoring a policy over whole episodes."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctrl_rl.config.reading import Settings, flatten, override_config, validate_settings
from ctrl_rl.config.workflows import RunConfig
from ctrl_rl.deploy.controller import Controller
from ctrl_rl.errors import InputError, TrainingError
from ctrl_rl.paths import PathLike, expand_path
from ctrl_rl.rl.trainer import check_actions
from ctrl_rl.runs.run import Run
from ctrl_rl.runs.video import check_video_file, write_video
from ctrl_rl.tasks.config import TaskConfig, TimingConfig
from ctrl_rl.tasks.env_batch import Array
from ctrl_rl.tasks.monitor import EpisodeMonitor
from ctrl_rl.tasks.task import Task
from ctrl_rl.tasks.vec_env import VecEnv
from ctrl_rl.workflows.identity.run_record import check_run_plant
from ctrl_rl.workflows.job import Stream, make_seed_sequence
from ctrl_rl.workflows.user_code import load_task

HOLD_SECONDS = 1.0
SHORT_EPISODE_HOLD_FRACTION = 1 / 5
LONG_EPISODE_HOLD_FRACTION = 1 / 60
RECORDED_EPISODES = 3


@dataclass(frozen=True)
class Scores:
    """The results of a policy's episodes.

    Attributes:
        returns: Each episode's return, shape (episodes,).
        survived: Whether each episode reached its time limit.
        succeeded: Whether it also ended at the goal, or its last `info["is_success"]`. None with neither.
        simulator_steps: The steps that scoring took, summed over envs.
        task_metrics: The task's own metrics over all the episodes.
    """

    returns: Array
    survived: Array
    succeeded: Array | None
    simulator_steps: int
    task_metrics: dict[str, float] = field(default_factory=dict)

    def get_rates(self) -> dict[str, float]:
        """Return the fraction of episodes with "survival" and, where it is defined, "success"."""
        flags = {"survival": self.survived, "success": self.succeeded}
        return {name: float(flag.mean()) for name, flag in flags.items() if flag is not None}

    def summary(self) -> dict[str, Any]:
        """Return the scores under their keys in summary.json."""
        return {
            "return_mean": float(self.returns.mean()),
            "return_std": float(self.returns.std()),
            **self.get_rates(),
            **self.task_metrics,
            "episodes": len(self.returns),
        }


def compute_hold_steps(task: Task) -> int:
    """Return how many of an episode's last observations must be at the goal for it to be a success.

    They cover 1 s of an episode of 1 to 60 s, a fifth of a shorter one, and a sixtieth of a longer one.
    """
    hold_seconds = HOLD_SECONDS
    if task.episode_steps:
        episode_seconds = round(task.episode_steps * task.dt, 12)
        if episode_seconds < HOLD_SECONDS:
            hold_seconds = SHORT_EPISODE_HOLD_FRACTION * episode_seconds
        else:
            hold_seconds = max(HOLD_SECONDS, LONG_EPISODE_HOLD_FRACTION * episode_seconds)
    return max(1, round(hold_seconds / task.dt))


def _run_episodes(
    policy: Callable[[Tensor], Tensor],
    task: Task,
    vec_env: VecEnv,
    max_steps: int,
    keep: Callable[[Tensor], None] | None,
    monitor: EpisodeMonitor,
) -> tuple[Array, Array, Array]:
    """Return the return, survival and success of each env's first episode. An unknown success is NaN."""
    returns = np.zeros(vec_env.num_envs)
    running = np.ones(vec_env.num_envs, bool)
    failed = np.zeros(vec_env.num_envs, bool)
    steps_at_goal = np.zeros(vec_env.num_envs)
    success = np.full(vec_env.num_envs, np.nan)
    monitor.begin_episodes()
    for _ in range(max_steps):
        action = policy(vec_env.observation)
        check_actions("policy", action, (vec_env.num_envs, task.interface.action_size))
        try:
            step = vec_env.step(action)
        except TrainingError as error:
            raise TrainingError(f"In evaluation: {error}") from error
        if keep is not None:
            keep(step.rows[torch.from_numpy(running)])
        monitor.record(step, running)
        returns += np.where(running, step.reward.numpy(), 0)
        failed |= running & ((step.terminated.numpy() > 0) | vec_env.diverged)
        if task.at_goal is not None:
            noiseless = vec_env.noiseless_observation
            true_observation = step.next_observation if noiseless is None else torch.tensor(noiseless)
            streak = np.where(task.at_goal(true_observation).numpy(), steps_at_goal + 1, 0)
            steps_at_goal = np.where(running, streak, steps_at_goal)
        elif (reported := vec_env.reported_success) is not None:
            success = np.where(running & ~np.isnan(reported), reported, success)
        running &= step.ended.numpy() == 0
        if not running.any():
            break
    if task.at_goal is not None:
        success[:] = ~failed & (steps_at_goal >= compute_hold_steps(task))
    return returns, ~failed, success


def score(
    policy: Callable[[Tensor], Tensor],
    task: Task,
    config: RunConfig,
    episodes: int,
    seed: np.random.SeedSequence,
    reset: Callable[[], None] = lambda: None,
    keep: Callable[[Tensor], None] | None = None,
) -> Scores:
    """Run `episodes` episodes. Only each env's first one counts, or short ones would be over-represented.

    Args:
        policy: Maps observations (num_envs, observation_size) to actions (num_envs, action_size).
        task: The task to run it on.
        config: Supplies `threads` and `evaluation.max_steps`.
        episodes: Number of episodes.
        seed: With `episodes`, it determines the initial states, so policies can be compared in pairs.
        reset: Clears the policy's state before each batch of episodes.
        keep: Receives the rows of the transitions that count.
    """
    env_count = task.fixed_envs or min(episodes, task.evaluation_envs)
    max_steps = task.episode_steps or config.evaluation.max_steps
    monitor = task.make_episode_monitor()
    batches = []
    step_count = 0
    for batch_seed in seed.spawn(math.ceil(episodes / env_count)):
        reset()
        with closing(task.make_vec_env(env_count, batch_seed, config.threads or 1)) as vec_env:
            batches.append(_run_episodes(policy, task, vec_env, max_steps, keep, monitor))
            step_count += vec_env.steps
    returns, survived, success = (np.concatenate(parts)[:episodes] for parts in zip(*batches, strict=True))
    succeeded = None if np.isnan(success).all() else success == 1
    return Scores(returns, survived, succeeded, step_count, monitor.summarize())


def make_policy(controller: Controller) -> Callable[[Tensor], Tensor]:
    """Return `controller` as a policy on a task's observations. It keeps its own state, not the task's."""
    interface = controller.interface

    def compute_action(observation: Tensor) -> Tensor:
        rows = observation.numpy()
        if interface.command_size:
            controller.set_command(rows[:, -interface.command_size :])
        return torch.from_numpy(controller.act(interface.split_task_observation(rows)[0]))

    return compute_action


def score_controller(controller: Controller, task: Task, config: RunConfig) -> Scores:
    """Score `controller` on episodes of `task` that neither trained nor selected it."""
    episodes = config.evaluation.final_episodes
    seed = make_seed_sequence(config.seed, Stream.TEST)
    return score(make_policy(controller), task, config, episodes, seed, controller.reset)


def _score_each_randomization(controller: Controller, task: Task, config: RunConfig) -> dict[str, float]:
    """Return the success rate with no domain randomization, and with each `vary` setting alone."""
    nominal = {f"vary.{name}": 0.0 for name, _ in task.vary}
    cases = {name: nominal | {f"vary.{name}": size} for name, size in task.vary if size}
    if not cases:
        return {}
    return {
        name: score_controller(controller, task.with_settings(settings), config).get_rates()["success"]
        for name, settings in ({"none": nominal} | cases).items()
    }


def _record_video(controller: Controller, task: Task, config: RunConfig, file: Path) -> None:
    model = task.get_render_model()
    check_video_file(file)
    policy = make_policy(controller)
    poses = []
    for seed in make_seed_sequence(config.seed, Stream.TEST).spawn(
        min(RECORDED_EPISODES, config.evaluation.final_episodes)
    ):
        controller.reset()
        with closing(task.make_vec_env(1, seed)) as vec_env:
            for _ in range(task.episode_steps or config.evaluation.max_steps):
                poses.append(vec_env.backend.get_qpos()[0].copy())
                if vec_env.step(policy(vec_env.observation)).ended.item():
                    break
    write_video(file, model, np.array(poses), task.dt)


def load_evaluation_task(
    controller: Controller, config: RunConfig, task: Any, given: Settings | None = None
) -> Task:
    """Return the task to evaluate a run's controller on.

    Args:
        controller: The run's controller.
        config: The run's config, with any changed settings.
        task: A task to use instead of the run's, or None.
        given: The changed settings. A Robot object keeps its own settings, except for these.

    Raises:
        InputError: The task's shapes differ from the controller's.
    """
    task_config: TimingConfig = config
    if isinstance(task, Task) and task.model_file is not None:
        task_config = validate_settings(TaskConfig, (given or {}) | {"control_period": config.control_period})
    loaded = load_task(config.task if task is None else task, task_config)
    if not controller.interface.has_same_shapes(loaded.interface.as_deployed()):
        raise InputError("The task's observations or actions differ in shape from those of the controller.")
    return loaded


def evaluate(
    folder: PathLike,
    *,
    episodes: int | None = None,
    seed: int | None = None,
    task: Any = None,
    video: PathLike | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Score a run's saved controller. By default this repeats the score in its summary.json.

    Args:
        folder: The run's directory.
        episodes: Number of episodes. The default is the run's `evaluation.final_episodes`.
        seed: Determines the episodes. The default is the run's.
        task: Required if the run's task was a Python object. It may also be a variant of that task.
        video: A .mp4, .gif or .webp file in which to record episodes of a MuJoCo task.
        **settings: Changes to the group `vary` of a MuJoCo task, and to the group `robot` of a robot.

    Returns:
        "return_mean", "return_std", "survival" and "episodes". A task with a goal adds "success", and under
        domain randomization "success_by_change": the success rate with each `vary` setting alone.

    Raises:
        InputError: A setting cannot be changed, the task's code has changed since the run, or the task does
            not fit the controller.
    """
    run = Run(folder)
    given = flatten(settings)
    if others := [key for key in given if not key.startswith(("vary.", "robot."))]:
        raise InputError(f"{others[0]} cannot be changed in an evaluation; settings of vary and robot can.")
    changes = given | {"evaluation.final_episodes": episodes, "seed": seed}
    config = override_config(run.config, {key: value for key, value in changes.items() if value is not None})
    if task is None:
        check_run_plant(run)
    controller = run.controller
    loaded = load_evaluation_task(controller, config, task, given)
    if video is not None:
        _record_video(controller, loaded, config, expand_path(video))
    summary = score_controller(controller, loaded, config).summary()
    if "success" in summary and (by_change := _score_each_randomization(controller, loaded, config)):
        summary["success_by_change"] = by_change
    return summary
