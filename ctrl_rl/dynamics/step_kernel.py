"""One control period of a traced System, compiled with numba.

It is the scheme of `runge_kutta.integrate_adaptive`, followed by `stepper.apply_termination`, in float64.
Rows are integrated in blocks, one row to a lane. Each lane has its own step size, so no row affects another.
"""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctrl_rl.compilation.tracing.tape import Program
from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.dynamics.runge_kutta import (
    ERROR_EXPONENT,
    MAX_STEP_FACTOR,
    MAX_SUBSTEPS,
    MIN_STEP_FACTOR,
    MIN_STEP_FRACTION,
    STEP_SAFETY_FACTOR,
    TOLERANCE,
)
from ctrl_rl.dynamics.tape_interpreter import allocate_registers, run_program
from ctrl_rl.jit import compiled, inlined

BLOCK_SIZE = 64
"""Lanes in a block. The registers of a typical plant then fit in the first-level cache."""
STAGE_COEFFICIENTS = np.array(
    [
        [0, 0, 0, 0],
        [1 / 3, 0, 0, 0],
        [-1 / 3, 1, 0, 0],
        [1, -1, 1, 0],
        [1 / 8, 3 / 8, 3 / 8, 1 / 8],
    ]
)
"""The Butcher tableau of the 3/8 rule. The last stage is at the step's end, and is the next step's first."""
ERROR_COEFFICIENTS = np.array([1, -3, 3, 3, -4]) / 24
"""The rule's weights minus those of the embedded third-order rule."""
STAGE_COUNT = len(ERROR_COEFFICIENTS)


class RowStatus(IntEnum):
    """The result of a row's step."""

    ADVANCED = 0
    TERMINATED = 1
    UNDEFINED = 2
    """The program's rate is not finite at the initial state. Torch's may be, as for atan2(0, −1)."""


class KernelSettings(NamedTuple):
    """The constants of a step. Arrays have the shape (state_size,).

    Attributes:
        seconds: The duration of the step.
        substep_count: The number of equal substeps, each of which may be subdivided.
        termination_seconds: A terminated row costs its initial cost rate for this long.
        limits_cost: Whether `max_cost` applies.
        max_cost: A row terminates unless its cost is below this.
        is_angle: Whether each coordinate wraps at ±π.
        goal: x*, from which the error tolerance grows.
        scale: `System.scale`.
        termination_low: A row terminates if it ends below this.
        termination_high: A row terminates if it ends above this.
        divergence_low: A subdivided row is abandoned below this.
        divergence_high: A subdivided row is abandoned above this.
    """

    seconds: float
    substep_count: int
    termination_seconds: float
    limits_cost: bool
    max_cost: float
    is_angle: NDArray[np.bool_]
    goal: Array
    scale: Array
    termination_low: Array
    termination_high: Array
    divergence_low: Array
    divergence_high: Array


@inlined
def _wrap_angle(angle: float) -> float:
    turns: float = np.floor(angle * (0.5 / math.pi) + 0.5)
    return angle - 2 * math.pi * turns


@compiled
def _compute_stage(
    program: Program,
    is_angle: NDArray[np.bool_],
    registers: Array,
    state: Array,
    step_sizes: Array,
    stage: int,
    lane_count: int,
    stage_state: Array,
    rates: Array,
) -> None:
    """Write the augmented state of a Runge–Kutta stage to `stage_state`, and its rate to `rates[stage]`."""
    state_size = len(is_angle)
    stage_index = np.uint64(stage)
    for coordinate in range(state_size + 1):
        for lane in range(lane_count):
            stage_state[coordinate, lane] = state[coordinate, lane]
        for previous in range(stage):
            coefficient = STAGE_COEFFICIENTS[stage, previous]
            for lane in range(lane_count):
                stage_state[coordinate, lane] += (
                    coefficient * step_sizes[lane] * rates[previous, coordinate, lane]
                )
    for coordinate in range(state_size):
        if is_angle[coordinate]:
            for lane in range(lane_count):
                registers[coordinate, lane] = _wrap_angle(stage_state[coordinate, lane])
        else:
            for lane in range(lane_count):
                registers[coordinate, lane] = stage_state[coordinate, lane]
    run_program(program, registers, lane_count)
    for coordinate in range(state_size + 1):
        output = np.uint64(program.outputs[coordinate])
        for lane in range(lane_count):
            rates[stage_index, coordinate, lane] = registers[output, lane]


@compiled
def _estimate_errors(
    goal: Array, scale: Array, state: Array, rates: Array, step_sizes: Array, lane_count: int, ratios: Array
) -> None:
    """Write each lane's error estimate over the tolerance to `ratios`, or infinity for a NaN."""
    for lane in range(lane_count):
        ratios[lane] = 0.0
    for coordinate in range(len(goal)):
        center = goal[coordinate]
        typical_size = scale[coordinate]
        for lane in range(lane_count):
            error_rate = 0.0
            for stage in range(STAGE_COUNT):
                error_rate += ERROR_COEFFICIENTS[stage] * rates[stage, coordinate, lane]
            allowed_error = TOLERANCE * (typical_size + abs(state[coordinate, lane] - center))
            ratio = abs(step_sizes[lane] * error_rate) / allowed_error
            ratio = math.inf if math.isnan(ratio) else ratio
            ratios[lane] = max(ratios[lane], ratio)


@compiled
def step_rows(
    rate_fields: tuple[Any, ...],
    input_cost_fields: tuple[Any, ...],
    settings_fields: tuple[Any, ...],
    states: Array,
    inputs: Array,
    increments: Array,
    costs: Array,
    statuses: NDArray[np.uint8],
) -> int:
    """Advance `states` in place, and return the number of rows whose status is UNDEFINED.

    The first three arguments are plain tuples, since numba takes microseconds to type a named one.

    Args:
        rate_fields: Those of `TracedSystem.rate_program`.
        input_cost_fields: Those of `TracedSystem.input_cost_program`.
        settings_fields: Those of a `KernelSettings`.
        states: Shape (batch_size, state_size). A row that does not advance is left as it is.
        inputs: Shape (batch_size, input_size).
        increments: The diffusion's, in the shape of `states`, or with no rows for none.
        costs: Receives the costs, shape (batch_size,).
        statuses: Receives a `RowStatus` for each row, shape (batch_size,).
    """
    rate_program = Program(*rate_fields)
    input_cost_program = Program(*input_cost_fields)
    settings = KernelSettings(*settings_fields)
    batch_size, state_size = states.shape
    input_size = inputs.shape[1]
    is_angle = settings.is_angle
    substep = settings.seconds / settings.substep_count
    capacity = min(batch_size, BLOCK_SIZE)

    # Indexed by lane. The last coordinate of an augmented state is the integral of state_cost.
    registers = allocate_registers(rate_program, capacity)
    state = np.empty((state_size + 1, capacity))
    stage_state = np.empty((state_size + 1, capacity))
    rates = np.empty((STAGE_COUNT, state_size + 1, capacity))
    error_ratios = np.empty(capacity)
    step_sizes = np.empty(capacity)
    remaining_seconds = np.empty(capacity)
    remaining_substeps = np.empty(capacity, np.int64)
    attempt_counts = np.empty(capacity, np.int64)
    offsets = np.empty(capacity, np.int64)
    # Indexed by a row's offset in its block.
    cost_registers = allocate_registers(input_cost_program, capacity)
    input_cost_node = input_cost_program.outputs[0]

    undefined_count = 0
    for first_row in range(0, batch_size, BLOCK_SIZE):
        lane_count = min(BLOCK_SIZE, batch_size - first_row)
        for lane in range(lane_count):
            for coordinate in range(state_size):
                state[coordinate, lane] = states[first_row + lane, coordinate]
                cost_registers[coordinate, lane] = states[first_row + lane, coordinate]
            state[state_size, lane] = 0.0
            for index in range(input_size):
                registers[state_size + index, lane] = inputs[first_row + lane, index]
                cost_registers[state_size + index, lane] = inputs[first_row + lane, index]
            offsets[lane] = lane
            step_sizes[lane] = substep
            remaining_seconds[lane] = substep
            remaining_substeps[lane] = settings.substep_count
            attempt_counts[lane] = 0
        run_program(input_cost_program, cost_registers, lane_count)
        first_stage: Any = np.int64(0)  # not a literal, for which numba would compile the function again
        _compute_stage(
            rate_program, is_angle, registers, state, step_sizes, first_stage, lane_count, stage_state, rates
        )

        # Each row counts as terminated until it has advanced.
        for lane in range(lane_count):
            row = first_row + lane
            initial_cost_rate = rates[0, state_size, lane] + cost_registers[input_cost_node, lane]
            costs[row] = initial_cost_rate * settings.termination_seconds
            is_defined = math.isfinite(initial_cost_rate)
            for coordinate in range(state_size):
                is_defined &= math.isfinite(rates[0, coordinate, lane])
            statuses[row] = RowStatus.TERMINATED.value
            if not is_defined:
                statuses[row] = RowStatus.UNDEFINED.value
                undefined_count += 1

        while lane_count > 0:
            for stage in range(1, STAGE_COUNT):
                _compute_stage(
                    rate_program,
                    is_angle,
                    registers,
                    state,
                    step_sizes,
                    stage,
                    lane_count,
                    stage_state,
                    rates,
                )
            _estimate_errors(
                settings.goal, settings.scale, state, rates, step_sizes, lane_count, error_ratios
            )

            # In descending order, so that the last lane is up to date when it replaces a finished one.
            for lane in range(lane_count - 1, -1, -1):
                row = first_row + offsets[lane]
                if error_ratios[lane] <= 1:
                    for coordinate in range(state_size + 1):
                        state[coordinate, lane] = stage_state[coordinate, lane]
                        rates[0, coordinate, lane] = rates[STAGE_COUNT - 1, coordinate, lane]
                    remaining_seconds[lane] -= step_sizes[lane]

                has_diverged = statuses[row] == RowStatus.UNDEFINED.value
                if remaining_seconds[lane] <= 0:
                    remaining_substeps[lane] -= 1
                    remaining_seconds[lane] = substep
                    step_sizes[lane] = substep
                    attempt_counts[lane] = 0
                elif attempt_counts[lane] == 0:
                    step_sizes[lane] = substep / 2
                    attempt_counts[lane] = 1
                else:
                    factor = STEP_SAFETY_FACTOR * error_ratios[lane] ** ERROR_EXPONENT
                    step_size = step_sizes[lane] * min(max(factor, MIN_STEP_FACTOR), MAX_STEP_FACTOR)
                    has_diverged |= step_size < MIN_STEP_FRACTION * substep
                    has_diverged |= attempt_counts[lane] >= MAX_SUBSTEPS
                    for coordinate in range(state_size):
                        has_diverged |= state[coordinate, lane] < settings.divergence_low[coordinate]
                        has_diverged |= state[coordinate, lane] > settings.divergence_high[coordinate]
                    step_sizes[lane] = min(step_size, remaining_seconds[lane])
                    attempt_counts[lane] += 1
                if remaining_substeps[lane] > 0 and not has_diverged:
                    continue

                if not has_diverged:
                    input_cost = settings.seconds * cost_registers[input_cost_node, offsets[lane]]
                    cost = state[state_size, lane] + input_cost
                    has_advanced = cost < settings.max_cost or not settings.limits_cost
                    for coordinate in range(state_size):
                        value = state[coordinate, lane]
                        if len(increments):
                            value += increments[row, coordinate]
                        if is_angle[coordinate]:
                            value = _wrap_angle(value)
                        has_advanced &= value >= settings.termination_low[coordinate]
                        has_advanced &= value <= settings.termination_high[coordinate]
                        state[coordinate, lane] = value
                    if has_advanced:
                        for coordinate in range(state_size):
                            states[row, coordinate] = state[coordinate, lane]
                        costs[row] = cost
                        statuses[row] = RowStatus.ADVANCED.value

                lane_count -= 1
                if lane < lane_count:
                    for coordinate in range(state_size + 1):
                        state[coordinate, lane] = state[coordinate, lane_count]
                        rates[0, coordinate, lane] = rates[0, coordinate, lane_count]
                    for index in range(state_size, state_size + input_size):
                        registers[index, lane] = registers[index, lane_count]
                    offsets[lane] = offsets[lane_count]
                    step_sizes[lane] = step_sizes[lane_count]
                    remaining_seconds[lane] = remaining_seconds[lane_count]
                    remaining_substeps[lane] = remaining_substeps[lane_count]
                    attempt_counts[lane] = attempt_counts[lane_count]
    return undefined_count
