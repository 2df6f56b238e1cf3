"""Validating a cost-to-go by its closed loop from each initial state. A small residual proves nothing."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctrl_rl.solvers.hjb.closed_loop import iterate_closed_loop
from ctrl_rl.solvers.hjb.greedy import HamiltonianMinimizer
from ctrl_rl.solvers.hjb.problem import Problem
from ctrl_rl.solvers.hjb.residual import hjb_residual
from ctrl_rl.solvers.hjb.value import CostToGo
from ctrl_rl.solvers.hjb.verdict import LQR_TOLERANCE, MISPREDICTION_TOLERANCE, Verdict
from ctrl_rl.tasks.ode import compute_exact_motion

MAX_STEPS = 2000
STEPS_PER_CHECK = 25
SETTLED_FRACTION = 1e-3
"""A trajectory has settled when its remaining cost-to-go is this fraction of the initial mean."""
COST_LIMIT_FACTOR = 3.0
COST_LIMIT_MARGIN = 0.5
"""An unsettled trajectory fails once it has cost COST_LIMIT_FACTOR times its J, plus this many mean J."""
MIN_PROGRESS = 0.05
"""Over the second half of the horizon, J must fall by this fraction of itself or of the cost incurred."""
COST_FLOOR_FRACTION = 0.01
"""An initial state's errors are relative to its own cost plus this fraction of the mean cost."""
BOUNDS_TOLERANCE = 1e-4
"""In half-widths. A smaller excursion is rounding in float32."""


class _Results(NamedTuple):
    """The trajectories of one policy, with one row for each initial state."""

    simulated_cost: Tensor
    total_cost: Tensor
    """With J for the rest of the trajectory."""
    has_failed: Tensor
    state_min: Tensor
    state_max: Tensor

    def split(self, index: int) -> tuple[_Results, _Results]:
        """Return the rows before `index`, and the others."""
        return _Results(*(field[:index] for field in self)), _Results(*(field[index:] for field in self))


def compute_greedy_residual(
    value: CostToGo, minimizer: HamiltonianMinimizer, x: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the HJB residual by autodiff and the cost rate, both in cost per second.

    Args:
        value: The cost-to-go J.
        minimizer: Gives the greedy input, and the plant.
        x: States, shape (batch_size, state_size).
    """
    system = minimizer.system
    motion = compute_exact_motion(system, x, minimizer(x, value(x)[1]))
    return -hjb_residual(lambda x: -value(x)[0], motion, system.discount_rate), -motion.reward_rate


def _compute_mean(values: Tensor) -> float | None:
    return float(values.double().mean()) if len(values) else None


def _compute_rate(flags: Tensor) -> float:
    return float(flags.double().mean())


def _simulate_both_policies(
    problem: Problem, value: CostToGo, initial_states: Tensor, hold_seconds: float, typical_cost: Tensor
) -> tuple[_Results, _Results, int]:
    """Return the results of the greedy policy and of LQR, and the number of steps taken."""
    system = problem.system
    count = len(initial_states)
    x = initial_states.repeat(2, 1)
    predicted = value(x)[0]
    cost_limit = COST_LIMIT_FACTOR * predicted.abs() + COST_LIMIT_MARGIN * typical_cost

    def apply_both_policies(x: Tensor, gradient: Tensor) -> Tensor:
        return torch.cat([problem.minimizer(x[:count], gradient[:count]), problem.lqr_policy(x[count:])])

    generator = torch.Generator(problem.device).manual_seed(0)
    loop = iterate_closed_loop(problem, value, x, generator, hold_seconds, policy=apply_both_policies)
    center = x.new_tensor(system.domain.center)
    simulated_cost = torch.zeros_like(predicted)
    late_cost = torch.zeros_like(predicted)
    min_value = predicted
    early_min_value = predicted
    min_offset = system.wrap(x - center)
    max_offset = min_offset
    for step_index, step in enumerate(loop):
        discount = math.exp(-system.discount_rate * hold_seconds * step_index)
        offset = system.wrap(step.state - center)
        min_offset = min_offset.minimum(offset)
        max_offset = max_offset.maximum(offset)
        min_value = min_value.minimum(step.value)
        if step_index % STEPS_PER_CHECK == 0:
            # The discount alone would settle a trajectory that never reaches the goal.
            remaining = step.value if problem.is_centered else discount * step.value
            has_settled = remaining.abs() <= SETTLED_FRACTION * typical_cost
            # A trajectory that has cost too much may still settle, so it is followed for longer.
            is_decided = has_settled | ~step.is_active | (simulated_cost > COST_LIMIT_FACTOR * cost_limit)
            if step_index == MAX_STEPS or is_decided.all():
                break
        simulated_cost += discount * step.cost
        if step_index < MAX_STEPS // 2:
            early_min_value = min_value
        else:
            late_cost += step.cost
    total_cost = simulated_cost + discount * step.value
    is_failing = ~(total_cost <= cost_limit)
    if problem.is_centered and step_index == MAX_STEPS:
        has_progressed = early_min_value - min_value > MIN_PROGRESS * late_cost.minimum(early_min_value)
        is_costly = late_cost / (hold_seconds * MAX_STEPS / 2) > SETTLED_FRACTION * problem.typical_cost_rate
        is_failing |= is_costly & ~has_progressed
    has_failed = ~step.is_active | (is_failing & ~has_settled)
    results = _Results(simulated_cost, total_cost, has_failed, center + min_offset, center + max_offset)
    return *results.split(count), step_index


def _compute_worse_than_lqr_rate(greedy: _Results, lqr: _Results, cost_floor: Tensor) -> float:
    """Return the fraction of initial states where LQR succeeds, and the greedy policy fails or costs more."""
    excess_cost = greedy.total_cost - lqr.total_cost
    is_costlier = excess_cost > LQR_TOLERANCE * (lqr.simulated_cost.abs() + cost_floor)
    return _compute_rate(~lqr.has_failed & (greedy.has_failed | is_costlier))


def _measure_excursions(problem: Problem, results: _Results) -> dict[str, Any]:
    """Return the fields of a Verdict that say how far trajectories leave state_bounds."""
    if results.has_failed.all():
        return {}
    system = problem.system
    state_min = results.state_min[~results.has_failed].double().numpy(force=True)
    state_max = results.state_max[~results.has_failed].double().numpy(force=True)
    low, high = system.domain
    excursions = (np.maximum(low - state_min, state_max - high) / system.domain.half_widths).max(1)
    excursions = np.where(excursions > BOUNDS_TOLERANCE, excursions, 0)
    return {
        "bounds_exit_rate": float((excursions > 0).mean()),
        "max_excursion": float(excursions.max()),
        "state_min": state_min.min(0).tolist(),
        "state_max": state_max.max(0).tolist(),
    }


@torch.no_grad()
def validate_solution(
    problem: Problem,
    value: CostToGo,
    initial_states: Tensor,
    hold_seconds: float,
    boundary_states: Tensor | None = None,
) -> Verdict:
    """Compare the greedy policy's cost with J and with LQR's cost, from each initial state.

    J estimates the remaining cost of any trajectory that is cut short, LQR's too, which can only favor LQR.

    Args:
        problem: The plant and its costs.
        value: The cost-to-go J.
        initial_states: Shape (count, state_size).
        hold_seconds: The time for which each input is held.
        boundary_states: Further initial states on the boundary of the domain, with their own statistics.
    """
    count = len(initial_states)
    all_states = initial_states if boundary_states is None else torch.cat([initial_states, boundary_states])
    predicted = value(initial_states)[0]
    greedy, lqr, step_count = _simulate_both_policies(
        problem, value, all_states, hold_seconds, predicted.abs().mean()
    )
    greedy, boundary_greedy = greedy.split(count)
    lqr, boundary_lqr = lqr.split(count)

    is_stabilized = ~greedy.has_failed
    is_stabilized_by_both = is_stabilized & ~lqr.has_failed
    cost_magnitude = greedy.simulated_cost.abs()
    # An uncentered J has an arbitrary zero, so an initial state's own cost is no measure of its error.
    floor_fraction = COST_FLOOR_FRACTION if problem.is_centered else 1.0
    cost_floor = floor_fraction * cost_magnitude[is_stabilized].mean().nan_to_num()
    prediction_errors = (greedy.total_cost - predicted) / (cost_magnitude + cost_floor)
    is_mispredicted = is_stabilized & (prediction_errors.abs() > MISPREDICTION_TOLERANCE)
    residual, cost_rate = compute_greedy_residual(value, problem.minimizer, initial_states)
    verdict = Verdict(
        hold=hold_seconds,
        starts=count,
        residual=float(residual.abs().mean() / cost_rate.abs().mean()),
        lost=_compute_rate(greedy.has_failed),
        cost=_compute_mean(greedy.total_cost[is_stabilized]),
        prediction_error=_compute_mean(prediction_errors[is_stabilized].abs()),
        lqr_lost=_compute_rate(lqr.has_failed),
        lqr_cost=_compute_mean(lqr.total_cost[is_stabilized_by_both]),
        cost_beside_lqr=_compute_mean(greedy.total_cost[is_stabilized_by_both]),
        model_steps=2 * len(all_states) * step_count,
        prediction_bias=_compute_mean(prediction_errors[is_stabilized]),
        mispredicted_rate=_compute_rate(is_mispredicted),
        worse_than_lqr_rate=_compute_worse_than_lqr_rate(greedy, lqr, cost_floor),
        **_measure_excursions(problem, greedy),
    )
    if boundary_states is None:
        return verdict
    return replace(
        verdict,
        boundary_failure_rate=_compute_rate(boundary_greedy.has_failed),
        boundary_worse_than_lqr_rate=_compute_worse_than_lqr_rate(boundary_greedy, boundary_lqr, cost_floor),
    )
