"""A robot's constant trim input as a baseline: it is always scored, and no worse controller is saved."""

import copy
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ctrl_rl.config.workflows import TrainConfig
from ctrl_rl.deploy.controller_memory import ControllerMemory
from ctrl_rl.lyapunov.regulator import Regulator
from ctrl_rl.rl.algorithm import Algorithm
from ctrl_rl.rl.policies import GreedyPolicy
from ctrl_rl.tasks.robot.robot import Robot
from ctrl_rl.tasks.robot.tracking import TrackingController, TrimPolicy
from ctrl_rl.tasks.robot.tuning import INITIAL_STATE_SCALES
from ctrl_rl.tasks.task import Task
from ctrl_rl.workflows.evaluate import Scores, score
from ctrl_rl.workflows.job import Stream, make_seed_sequence

MIN_SELECTION_EPISODES = 64
MIN_RELATIVE_GAIN = 0.005
"""By which a standing robot's return must exceed the trim's. Its contacts make small differences random."""
MIN_STANDARD_ERRORS = 2.0
RETUNED_VELOCITY_WEIGHT = 0.03
"""A factor on robot.velocity_weight, whose damping can make a fast servo slower than it is by itself."""
FALLBACK_DESCRIPTIONS = {
    "base": "its base action",
    "retuned": "an LQR controller with less weight on velocities",
    "trim": "the trim",
}

logger = logging.getLogger("ctrl_rl")


class Selection(NamedTuple):
    """The policy that a run saves.

    Attributes:
        name: The summary's `saved_policy`: "trained", "base", "retuned" or "trim".
        policy: Maps the saved controller's observation and state to the action.
        memory: The update of the controller's state, if it replaces the task's.
        simulator_steps: The steps that the selection took.
    """

    name: str
    policy: nn.Module
    memory: ControllerMemory | None = None
    simulator_steps: int = 0


def select_policy(task: Task, agent: Algorithm, config: TrainConfig) -> Selection:
    """Return the agent's policy, or for a task with a trim baseline, a controller that is no worse."""
    robot = task.get_robot()
    if robot is None:
        return Selection("trained", agent.policy)
    return _select_robot_controller(robot, agent, config)


def score_baseline(
    selection: Selection, scores: Scores, task: Task, config: TrainConfig
) -> tuple[dict[str, Any], int]:
    """Score the constant trim input on the episodes that the saved controller was scored on.

    Args:
        selection: What was saved.
        scores: The saved controller's scores.
        task: The run's task.
        config: The run's config.

    Returns:
        The entries for summary.json, and the simulator steps of both the selection and this scoring. They
        are empty and 0 for a task with no baseline.
    """
    robot = task.get_robot()
    if robot is None:
        return {}, 0
    simulator_steps = selection.simulator_steps
    if selection.name != "trim":
        seed = make_seed_sequence(config.seed, Stream.TEST)
        scores = score(TrimPolicy(robot), robot, config, config.evaluation.final_episodes, seed)
        simulator_steps += scores.simulator_steps
    summary = scores.summary()
    entries = {f"trim_{key}": summary[key] for key in ("return_mean", "survival", "success")}
    return {"saved_policy": selection.name, **entries}, simulator_steps


def _select_robot_controller(robot: Robot, agent: Algorithm, config: TrainConfig) -> Selection:
    """Return the first candidate that is no worse than the trim, or else the trim.

    They are compared on the same episodes of the selection stream, never on those that are reported.
    """
    episodes = max(config.evaluation.episodes, MIN_SELECTION_EPISODES)
    variants = (
        [robot.scale_initial_states(scale) for scale in INITIAL_STATE_SCALES]
        if robot.is_standing
        else [robot]
    )
    simulator_steps = 0

    def score_variants(controller: TrackingController) -> list[Scores]:
        nonlocal simulator_steps
        results = [
            score(
                controller,
                variant,
                config,
                episodes,
                make_seed_sequence(config.seed, Stream.SELECTION),
                controller.reset,
            )
            for variant in variants
        ]
        simulator_steps += sum(result.simulator_steps for result in results)
        return results

    trim = TrackingController(robot, TrimPolicy(robot))
    trim_scores = score_variants(trim)
    accepted = (
        (name, controller)
        for name, controller in _list_candidates(robot, agent, config)
        if _is_at_least_as_good(score_variants(controller), trim_scores, robot)
    )
    name, controller = next(accepted, ("trim", trim))
    if name in FALLBACK_DESCRIPTIONS:
        logger.warning(
            "The policy does no better than the constant trim input, so %s is saved.",
            FALLBACK_DESCRIPTIONS[name],
        )
    return Selection(name, controller.policy, controller.memory, simulator_steps)


def _list_candidates(
    robot: Robot, agent: Algorithm, config: TrainConfig
) -> Iterator[tuple[str, TrackingController]]:
    policy = copy.deepcopy(agent.policy).cpu().eval()
    base = None if agent.problem.base_action is None else copy.deepcopy(agent.problem.base_action).cpu()
    is_learned = not isinstance(policy, GreedyPolicy)
    gain = base.gain if isinstance(base, Regulator) else None
    yield "trained", TrackingController(robot, policy, base, gain, is_learned)
    if is_learned and base is not None:
        yield "base", TrackingController(robot, GreedyPolicy(base, robot.interface), base, gain)
    if isinstance(base, Regulator) and not robot.is_standing:
        problem = robot.build_problem(velocity_weight=RETUNED_VELOCITY_WEIGHT)
        equilibrium = replace(robot.equilibrium(), model=problem)
        retuned = Regulator(equilibrium, config.lqr, torch.ones(1, len(problem.A)))
        yield (
            "retuned",
            TrackingController(robot, GreedyPolicy(retuned, robot.interface), retuned, retuned.gain),
        )


def _is_at_least_as_good(actual: list[Scores], baseline: list[Scores], robot: Robot) -> bool:
    """Compare by success and then return.

    Where the trim is a real alternative, a policy must be no worse in any metric, and significantly better in
    return, so that its advantage carries over to other episodes.
    """
    pairs = list(zip(actual, baseline, strict=True))
    if not (robot.is_standing or robot.is_stable):
        return all(_get_metrics(scores)[1:] >= _get_metrics(trim)[1:] for scores, trim in pairs)
    if any(np.less(_get_metrics(scores), _get_metrics(trim)).any() for scores, trim in pairs):
        return False
    differences = np.concatenate([scores.returns - trim.returns for scores, trim in pairs])
    uncertainty = MIN_STANDARD_ERRORS * differences.std() / math.sqrt(len(differences))
    min_gain = MIN_RELATIVE_GAIN * baseline[0].returns.mean() if robot.is_standing else 0.0
    return bool(differences.mean() - uncertainty >= min_gain)


def _get_metrics(scores: Scores) -> tuple[float, float, float]:
    summary = scores.summary()
    return summary["survival"], summary["success"], summary["return_mean"]
