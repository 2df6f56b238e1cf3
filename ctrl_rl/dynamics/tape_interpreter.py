"""Evaluation of a traced program in float64, for many rows at once.

The registers have one row for each node and one column, a lane, for each row of the batch. Each node is one
loop over the lanes, which amortizes its dispatch and lets LLVM vectorize it.
"""

import math

import numpy as np

from ctrl_rl.compilation.tracing.tape import Op, Program
from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.dynamics.elementary import MAX_REDUCED_ANGLE, compute_shifted_sine, compute_tanh
from ctrl_rl.jit import compiled


@compiled
def allocate_registers(program: Program, lane_count: int) -> Array:
    """Return the registers of `program` with its constants filled in, shape (node_count, lane_count)."""
    registers = np.empty((len(program.ops), lane_count))
    for node in range(len(program.ops)):
        if program.ops[node] == Op.CONSTANT:
            for lane in range(lane_count):
                registers[node, lane] = program.numbers[node]
    return registers


@compiled
def run_program(program: Program, registers: Array, lane_count: int) -> None:
    """Compute every node of `program` in the first `lane_count` lanes of `registers`.

    The first rows of `registers` hold the inputs. Output i is then in row `program.outputs[i]`.
    """
    ops, starts, arguments, weights, numbers, _ = program
    for node in range(len(ops)):
        op = ops[node]
        if op <= Op.CONSTANT:
            continue
        start = starts[node]
        # Indices are unsigned, since numba's test for a negative index prevents vectorization.
        first = np.uint64(arguments[start])
        if op == Op.SUM:
            weight = weights[start]
            for lane in range(lane_count):
                registers[node, lane] = weight * registers[first, lane]
            end = starts[node + 1]
            unrolled_start = start + 1 + (end - start - 1) % 4
            for index in range(start + 1, unrolled_start):
                term = np.uint64(arguments[index])
                weight = weights[index]
                for lane in range(lane_count):
                    registers[node, lane] += weight * registers[term, lane]
            # Four terms in each pass, which saves loads and stores in a network's long sums.
            for index in range(unrolled_start, end, 4):
                terms = (
                    np.uint64(arguments[index]),
                    np.uint64(arguments[index + 1]),
                    np.uint64(arguments[index + 2]),
                    np.uint64(arguments[index + 3]),
                )
                factors = (weights[index], weights[index + 1], weights[index + 2], weights[index + 3])
                for lane in range(lane_count):
                    total = registers[node, lane]
                    total += factors[0] * registers[terms[0], lane]
                    total += factors[1] * registers[terms[1], lane]
                    total += factors[2] * registers[terms[2], lane]
                    total += factors[3] * registers[terms[3], lane]
                    registers[node, lane] = total
        elif op == Op.PRODUCT:
            second = np.uint64(arguments[start + 1])
            for lane in range(lane_count):
                registers[node, lane] = registers[first, lane] * registers[second, lane]
        elif op == Op.POWER:
            exponent = numbers[node]
            if exponent == -1:
                for lane in range(lane_count):
                    registers[node, lane] = 1 / registers[first, lane]
            elif exponent == 0.5:
                for lane in range(lane_count):
                    registers[node, lane] = np.sqrt(registers[first, lane])
            else:
                for lane in range(lane_count):
                    registers[node, lane] = registers[first, lane] ** exponent
        elif op == Op.SIN or op == Op.COS:
            shift = 0.5 if op == Op.COS else 0.0
            has_large_angle = False
            for lane in range(lane_count):
                angle = registers[first, lane]
                registers[node, lane] = compute_shifted_sine(angle, shift)
                has_large_angle |= abs(angle) > MAX_REDUCED_ANGLE
            if has_large_angle:
                for lane in range(lane_count):
                    angle = registers[first, lane]
                    if abs(angle) > MAX_REDUCED_ANGLE:
                        registers[node, lane] = math.cos(angle) if op == Op.COS else math.sin(angle)
        elif op == Op.EXP:
            for lane in range(lane_count):
                registers[node, lane] = math.exp(registers[first, lane])
        elif op == Op.LOG:
            for lane in range(lane_count):
                registers[node, lane] = math.log(registers[first, lane])
        elif op == Op.TANH:
            for lane in range(lane_count):
                registers[node, lane] = compute_tanh(registers[first, lane])
        elif op == Op.ATAN:
            for lane in range(lane_count):
                registers[node, lane] = math.atan(registers[first, lane])
        elif op == Op.ERF:
            for lane in range(lane_count):
                registers[node, lane] = math.erf(registers[first, lane])
        elif op == Op.FLOOR:
            for lane in range(lane_count):
                registers[node, lane] = np.floor(registers[first, lane])
        elif op == Op.RELU:
            for lane in range(lane_count):
                value = registers[first, lane]
                registers[node, lane] = 0.0 if value < 0 else value  # NaN propagates
        elif op == Op.STEP:
            for lane in range(lane_count):
                registers[node, lane] = 1.0 if registers[first, lane] > 0 else 0.0
        elif op == Op.SELECT:
            if_true = np.uint64(arguments[start + 1])
            if_false = np.uint64(arguments[start + 2])
            for lane in range(lane_count):
                true_value = registers[if_true, lane]
                false_value = registers[if_false, lane]
                registers[node, lane] = true_value if registers[first, lane] != 0 else false_value
        else:  # an operation that is not implemented here fails the comparison with torch
            for lane in range(lane_count):
                registers[node, lane] = math.nan


def evaluate_program(program: Program, inputs: Array) -> Array:
    """Return the outputs of `program`, shape (batch_size, output_count), for one row of `inputs` each."""
    batch_size, input_count = inputs.shape
    registers = allocate_registers(program, batch_size)
    registers[:input_count] = inputs.T
    run_program(program, registers, batch_size)
    return registers[program.outputs].T
