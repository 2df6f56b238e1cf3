"""Alternating between rollouts, linear models of each phase, and the periodic Riccati recursion."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.lyapunov.periodic import PeriodicRegulator
from ctrl_rl.nn.normalization import ActionBounds
from ctrl_rl.solvers.periodic_lqr.models import PeriodicModel, Regression
from ctrl_rl.solvers.periodic_lqr.riccati import compute_feedforward, improve_gains, solve_riccati
from ctrl_rl.tasks.periodic import PeriodicProblem
from ctrl_rl.tasks.task import Task
from ctrl_rl.tasks.transitions import Transitions
from ctrl_rl.tasks.vec_env import VecEnv

ENV_COUNT = 160
SAMPLES_PER_PHASE = 500
"""In each iteration."""
EPISODE_STEPS = 200
RETENTION = 0.5
"""The factor on the weight of earlier samples in each iteration."""
FEEDBACK_WEIGHT = 10.0
MAX_KL = 1.5
"""The limit on the mean KL divergence between the exploring policies of successive iterations."""
INITIAL_COMMAND_SCALE = 0.3
COMMAND_RAMP_FRACTION = 0.3
"""The scale of the commands grows by 1 in this fraction of the iterations, up to 1."""
OUTLIER_COST_FACTOR = 4.0
"""A sample whose cost is this many times the median has half the weight, since the model is local."""
FINAL_NOISE_FACTOR = 0.6


class Iteration(NamedTuple):
    """The rollouts of one iteration.

    Attributes:
        number: From 1.
        simulator_steps: So far, summed over envs.
        mean_cost: Of a step, with exploration noise.
        failure_count: Episodes that terminated.
    """

    number: int
    simulator_steps: int
    mean_cost: float
    failure_count: int


class _Iterate(NamedTuple):
    """Gains, and the model that their own rollouts gave. A lower rank is better."""

    rank: tuple[float, float]
    gains: Array
    feedforward: Array
    model: PeriodicModel


@torch.no_grad()
def fit_regulator(
    regulator: PeriodicRegulator,
    task: Task,
    iteration_count: int,
    seed: np.random.SeedSequence,
    threads: int = 1,
    report: Callable[[Iteration], None] = lambda iteration: None,
) -> None:
    """Fit the gains, the models and the quadratic forms of `regulator`, in place.

    The models are only local, so an iteration can make the gains worse. The result is the iterate whose
    rollouts had the lowest cost over the whole command range.

    Args:
        regulator: Built for the task's periodic problem.
        task: Its training task is simulated.
        iteration_count: Rounds of rollouts and improvement.
        seed: Determines the rollouts.
        threads: For the simulator.
        report: Is called after each iteration's rollouts.
    """
    problem = task.get_periodic_problem()
    task = task.get_training_task()
    assert problem is not None and task.command_sampler is not None
    gains = problem.initial_gains
    phase_count, input_size, state_size = gains.shape
    regression = Regression(phase_count, state_size, problem.reference_size)
    env_seed, noise_seed = seed.spawn(2)
    random = np.random.default_rng(noise_seed)
    step_count = round(SAMPLES_PER_PHASE * phase_count / ENV_COUNT)
    task.command_sampler.scale = INITIAL_COMMAND_SCALE
    feedforward = gains
    best: _Iterate | None = None
    with closing(task.make_vec_env(ENV_COUNT, env_seed, threads)) as vec_env:
        vec_env.limit_episodes(EPISODE_STEPS)
        for index in range(iteration_count):
            progress = (index + 1) / iteration_count
            task.command_sampler.scale = min(1.0, INITIAL_COMMAND_SCALE + progress / COMMAND_RAMP_FRACTION)
            noise_scale = problem.noise_scale * (1 + progress * (FINAL_NOISE_FACTOR - 1))
            noise = random.normal(0, noise_scale, (step_count, ENV_COUNT, input_size)) @ problem.output_map
            batch = _collect_transitions(task, vec_env, regulator, torch.tensor(noise, dtype=torch.float32))
            regression.discount(RETENTION)
            mean_cost = _add_transitions(regression, problem, batch)
            report(Iteration(index + 1, vec_env.steps, mean_cost, int(batch.terminated.sum())))
            model = regression.fit()
            rank = (-task.command_sampler.scale, mean_cost)
            if best is None or rank < best.rank:
                best = _Iterate(rank, gains, feedforward, model)
            gains = improve_gains(
                model,
                gains,
                problem.next_phases,
                problem.discount,
                problem.reference_size,
                FEEDBACK_WEIGHT,
                max_mean_squared_change=2 * MAX_KL * noise_scale**2,
            )
            feedforward = compute_feedforward(model, gains, problem.reference_size)
            regulator.set_gains(gains, feedforward)
        regulator.simulator_steps.fill_(vec_env.steps)
    assert best is not None
    dynamics = best.model.fitted_dynamics
    P, _ = solve_riccati(dynamics, best.model.cost, problem.next_phases, problem.discount, best.gains)
    regulator.set_gains(best.gains, best.feedforward)
    regulator.set_value(dynamics, P)


def _collect_transitions(
    task: Task, vec_env: VecEnv, regulator: PeriodicRegulator, noise: Tensor
) -> Transitions:
    """Return the transitions of the base action plus `noise`, with the actions that the task applied."""
    interface = task.interface
    bounds = ActionBounds(interface.action_low, interface.action_high)
    rows = []
    for action_noise in noise:
        action = bounds.clip(regulator.compute_greedy_action(vec_env.observation) + action_noise)
        if task.memory is not None:
            action = task.memory.limit_action(vec_env.get_observation("controller_state"), action)
        step = vec_env.step(action)
        rows.append(step.rows[torch.from_numpy(~vec_env.diverged)])
    return Transitions(torch.cat(rows), interface.observation_size)


def _add_transitions(regression: Regression, problem: PeriodicProblem, batch: Transitions) -> float:
    """Add the transitions that did not terminate, and return their mean cost."""
    batch = batch[batch.terminated == 0]
    phases, states = problem.coordinates(batch.observation)
    _, next_states = problem.coordinates(batch.next_observation)
    inputs = (batch.action.numpy() - problem.trim) @ np.linalg.pinv(problem.output_map)
    residuals: Array = problem.compute_residuals(batch).double().numpy()
    costs = np.square(residuals).sum(1)
    weights = 1 / (1 + np.square(costs / (OUTLIER_COST_FACTOR * np.median(costs))))
    regressors = np.hstack([states.numpy(), inputs])
    regression.add_samples(phases.numpy(), regressors, np.hstack([next_states.numpy(), residuals]), weights)
    return float(costs.mean())
