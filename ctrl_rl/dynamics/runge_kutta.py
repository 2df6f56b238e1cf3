"""Kutta's 3/8 rule under a zero-order hold, with a step size for each row of a batch.

torchdiffeq's adaptive solvers share one step size over the batch, and stall on a diverging row. The step-size
control is therefore here, and takes the steps either with torchdiffeq's "rk4" or with the same rule inlined.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torchdiffeq import odeint

from ctrl_rl.errors import InputError

if TYPE_CHECKING:
    from ctrl_rl.dynamics.system import System

SUBSTEP_SECONDS = 0.025
FINE_SUBSTEP = 0.05
"""In the plant's fastest time constant. A slow plant needs no shorter substep."""
COARSE_SUBSTEP = 0.7
"""In the plant's fastest time constant. A stiff plant gets no longer substep."""
MIN_FINE_SUBSTEPS = 4
MAX_SUBSTEPS = 10_000
TOLERANCE = 1e-4
"""For a step's error estimate, relative to System.scale plus the state's distance from the goal."""
STEP_SAFETY_FACTOR = 0.85
ERROR_EXPONENT = -0.25
"""The error estimate grows with the fourth power of the step size."""
MIN_STEP_FACTOR = 0.2
MAX_STEP_FACTOR = 4.0
MIN_STEP_FRACTION = 1e-9
"""Of a substep. A row that needs a shorter step is at a singularity."""
DIVERGENCE_FACTOR = 1e6
"""A state has diverged once it is this many half-widths from the center of the domain."""


class StepResult(NamedTuple):
    """The end of one Runge–Kutta step."""

    state: Tensor
    """Augmented with the integral of state_cost, shape (batch_size, state_size + 1)."""
    rate: Tensor
    """The derivative of `state`, which is the next step's first stage."""
    error_ratio: Tensor
    """The error estimate over the tolerance, shape (batch_size,). NaN if a stage was not finite."""


StepFunction = Callable[["System", Tensor, Tensor, Tensor, Tensor | float], StepResult]


class _AcceptedStep(NamedTuple):
    rows: Tensor
    seconds: Tensor
    """Shape (len(rows), 1)."""


def count_substeps(system: System, seconds: float) -> int:
    """Return the number of equal substeps that `seconds` needs inside the domain of `system`.

    Raises:
        InputError: The number exceeds MAX_SUBSTEPS.
    """
    time_constants = seconds * system.fastest_rate
    fine_count = max(MIN_FINE_SUBSTEPS, time_constants / FINE_SUBSTEP)
    count = max(time_constants / COARSE_SUBSTEP, min(seconds / SUBSTEP_SECONDS, fine_count))
    if count > MAX_SUBSTEPS:
        raise InputError(
            f"A zero-order hold of {seconds:g} s takes over {MAX_SUBSTEPS:,} steps: the plant's fastest rate "
            f"is {system.fastest_rate:.3g} per second. Shorten control_period, or remove the fastest modes."
        )
    return max(1, math.ceil(round(count, 9)))


def compute_rate(system: System, augmented: Tensor, u: Tensor) -> Tensor:
    """Return the derivative of a state that is augmented with the integral of state_cost."""
    state = system.wrap(augmented[..., :-1])
    return torch.cat([system.dynamics(state, u), system.state_cost(state)[..., None]], -1)


def take_step(system: System, state: Tensor, rate: Tensor, u: Tensor, seconds: Tensor | float) -> StepResult:
    """Take one step of the 3/8 rule. It can be traced.

    Args:
        system: The plant.
        state: Augmented states, shape (batch_size, state_size + 1).
        rate: Their derivative.
        u: Inputs, shape (batch_size, input_size).
        seconds: The step size, as one number or with the shape (batch_size, 1).
    """
    second = compute_rate(system, state + seconds / 3 * rate, u)
    third = compute_rate(system, state + seconds * (second - rate / 3), u)
    fourth = compute_rate(system, state + seconds * (rate - second + third), u)
    next_state = state + seconds / 8 * (rate + 3 * (second + third) + fourth)
    return _finish_step(system, state, next_state, [rate, second, third, fourth], u, seconds)


def take_torchdiffeq_step(
    system: System, state: Tensor, rate: Tensor, u: Tensor, seconds: Tensor | float
) -> StepResult:
    """Take the step of `take_step` with torchdiffeq. Time is normalized, so that step sizes can differ."""
    stages: list[Tensor] = []

    def compute_normalized_rate(_: Tensor, stage_state: Tensor) -> Tensor:
        stages.append(compute_rate(system, stage_state, u) if stages else rate)
        return seconds * stages[-1]

    next_state = odeint(compute_normalized_rate, state, state.new_tensor([0, 1]), method="rk4")[-1]
    return _finish_step(system, state, next_state, stages, u, seconds)


def _finish_step(
    system: System,
    state: Tensor,
    next_state: Tensor,
    stages: list[Tensor],
    u: Tensor,
    seconds: Tensor | float,
) -> StepResult:
    """Estimate the step's error by the embedded third-order rule."""
    first, second, third, fourth = stages
    next_rate = compute_rate(system, next_state, u)
    with torch.no_grad():
        error = seconds / 24 * (first + 3 * (third + fourth - second) - 4 * next_rate)
        magnitude = state.new_tensor(system.scale) + (state[:, :-1] - state.new_tensor(system.goal)).abs()
        error_ratio = (error[:, :-1].abs() / magnitude).amax(-1) / TOLERANCE
    return StepResult(next_state, next_rate, error_ratio)


def integrate_fixed(system: System, state: Tensor, u: Tensor, seconds: float) -> tuple[Tensor, Tensor]:
    """Take equal substeps. It can be traced, and has the arguments of `integrate_adaptive`.

    Returns:
        The augmented end states, and each row's largest error ratio, shape (batch_size,).
    """
    substep_count = count_substeps(system, seconds)
    rate = compute_rate(system, state, u)
    largest_ratio = torch.zeros_like(state[:, 0])
    for _ in range(substep_count):
        state, rate, error_ratio = take_step(system, state, rate, u, seconds / substep_count)
        largest_ratio = largest_ratio.maximum(error_ratio)
    return state, largest_ratio


def integrate_adaptive(
    system: System,
    state: Tensor,
    u: Tensor,
    seconds: float,
    divergence_factor: float,
    step_function: StepFunction,
) -> tuple[Tensor, Tensor]:
    """Take equal substeps, and subdivide a substep for the rows whose error exceeds the tolerance.

    Args:
        system: The plant.
        state: Augmented initial states, shape (batch_size, state_size + 1).
        u: Inputs, shape (batch_size, input_size).
        seconds: The duration of the zero-order hold.
        divergence_factor: A subdivided row is abandoned outside the domain enlarged by this factor.
        step_function: `take_step` or `take_torchdiffeq_step`.

    Returns:
        The augmented end states, and whether each row diverged. A diverged row's state is a placeholder.
    """
    substep_count = count_substeps(system, seconds)
    substep = seconds / substep_count
    diverged = torch.zeros_like(state[:, 0], dtype=torch.bool)
    rate = compute_rate(system, state, u)
    for _ in range(substep_count):
        step = step_function(system, state, rate, u, substep)
        is_accurate = step.error_ratio <= 1
        if is_accurate.all():
            state = step.state
            rate = step.rate
            continue
        end_state, has_failed, schedule = _subdivide(
            system, state, step.state, is_accurate, u, substep, divergence_factor, step_function
        )
        if step.state.requires_grad:
            end_state = _replay(system, state, u, schedule, has_failed, step_function)
        diverged = diverged | has_failed
        state = end_state.where(~diverged[:, None], state.new_tensor([*system.goal, 0.0]))
        u = u.where(~diverged[:, None], u.new_tensor(system.trim))
        rate = compute_rate(system, state, u)
    return state, diverged


@torch.no_grad()
def _subdivide(
    system: System,
    initial_state: Tensor,
    trial_state: Tensor,
    is_accurate: Tensor,
    u: Tensor,
    seconds: float,
    divergence_factor: float,
    step_function: StepFunction,
) -> tuple[Tensor, Tensor, list[_AcceptedStep]]:
    """Integrate the inaccurate rows again. Return the end states, the diverged rows and the steps taken."""
    end_state = trial_state.clone()
    has_failed = ~is_accurate
    accurate_rows = is_accurate.nonzero()[:, 0]
    schedule = [_AcceptedStep(accurate_rows, end_state.new_full((len(accurate_rows), 1), seconds))]

    rows = has_failed.nonzero()[:, 0]
    state = initial_state[rows]
    u = u[rows]
    rate = compute_rate(system, state, u)
    remaining = torch.full_like(rows, seconds, dtype=torch.float64)
    step_size = remaining / 2
    divergence_bounds = system.enlarge_domain(divergence_factor)
    for _ in range(MAX_SUBSTEPS):
        step_size = step_size.minimum(remaining)
        step_column = step_size.to(state)[:, None]
        step = step_function(system, state, rate, u, step_column)
        is_accepted = step.error_ratio <= 1
        schedule.append(_AcceptedStep(rows[is_accepted], step_column[is_accepted]))
        state = step.state.where(is_accepted[:, None], state)
        rate = step.rate.where(is_accepted[:, None], rate)
        remaining = (remaining - step_size).where(is_accepted, remaining)
        step_factor = STEP_SAFETY_FACTOR * step.error_ratio**ERROR_EXPONENT
        step_size = step_size * step_factor.nan_to_num(0).clamp(MIN_STEP_FACTOR, MAX_STEP_FACTOR)

        is_finished = remaining <= 0
        is_singular = step_size < MIN_STEP_FRACTION * seconds
        is_active = divergence_bounds.contains(state[:, :-1]) & ~(is_finished | is_singular)
        if is_active.all():
            continue
        end_state[rows[is_finished]] = state[is_finished]
        has_failed[rows[is_finished]] = False
        if not is_active.any():
            break
        columns = (rows, state, rate, u, remaining, step_size)
        rows, state, rate, u, remaining, step_size = (column[is_active] for column in columns)
    return end_state, has_failed, schedule


def _replay(
    system: System,
    state: Tensor,
    u: Tensor,
    schedule: list[_AcceptedStep],
    has_failed: Tensor,
    step_function: StepFunction,
) -> Tensor:
    """Repeat the accepted steps under autograd, where a rejected step's NaN would reach shared parameters."""
    for step in schedule:
        is_kept = ~has_failed[step.rows]
        rows = step.rows[is_kept]
        if len(rows):
            rate = compute_rate(system, state[rows], u[rows])
            next_state = step_function(system, state[rows], rate, u[rows], step.seconds[is_kept]).state
            state = state.index_copy(0, rows, next_state)
    return state
