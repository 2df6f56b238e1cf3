"""Functions of a state whose angles the simulator wraps into [−π, π).

A proof's domain is centered on the goal, so it may extend past ±π. There a function gets the wrapped angle.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctrl_rl.compilation.tracing.tape import Node, Op, Program, Tape
from ctrl_rl.dynamics.arguments import Array

TURN = 2 * math.pi
SHIFT_TOLERANCE = 2.0**-48
"""Relative. It admits the rounding of π and of weights, and is far below each node's rounding allowance."""
SEAM_MARGIN = 1e-12
"""In turns. A domain that ends this close to ±π is taken to include it."""


class Symmetry(NamedTuple):
    """Adding one turn to an angle maps a node's value v to sign·v + shift. One of the two is trivial."""

    sign: int = 1
    shift: float = 0.0


INVARIANT = Symmetry()
NEGATED = Symmetry(sign=-1)


def _count_periods(shift: float, period: float) -> int | None:
    count = round(shift / period)
    return count if abs(shift - count * period) <= SHIFT_TOLERANCE * abs(shift) else None


def _infer_sum_symmetry(weights: tuple[float, ...], operands: list[Symmetry]) -> Symmetry | None:
    pairs = [(weight, operand) for weight, operand in zip(weights, operands, strict=True) if weight]
    if any(operand == NEGATED for _, operand in pairs):
        return NEGATED if all(operand == NEGATED for _, operand in pairs) else None
    shifts = [weight * operand.shift for weight, operand in pairs]
    magnitude = sum(map(abs, shifts))
    if not math.isfinite(magnitude):
        return None
    total = math.fsum(shifts)
    return Symmetry(shift=total) if abs(total) > SHIFT_TOLERANCE * magnitude else INVARIANT


def _infer_symmetry(node: Node, operands: list[Symmetry]) -> Symmetry | None:
    if all(operand == INVARIANT for operand in operands):
        return INVARIANT
    first = operands[0]
    match node.op:
        case Op.SUM:
            return _infer_sum_symmetry(node.weights, operands)
        case Op.PRODUCT if not first.shift and not operands[1].shift:
            return Symmetry(sign=first.sign * operands[1].sign)
        case Op.POWER if first == NEGATED and node.number % 1 == 0:
            return NEGATED if node.number % 2 else INVARIANT
        case Op.SIN | Op.COS if first.shift and (count := _count_periods(first.shift, math.pi)):
            return NEGATED if count % 2 else INVARIANT
        case Op.FLOOR if first.shift and (count := _count_periods(first.shift, 1.0)):
            return Symmetry(shift=count)
        case Op.SIN | Op.TANH | Op.ATAN | Op.ERF if first == NEGATED:
            return NEGATED
        case Op.COS if first == NEGATED:
            return INVARIANT
        case Op.SELECT if first == INVARIANT and operands[1] == operands[2]:
            return operands[1]
    return None


def is_periodic(tape: Tape, outputs: list[int], axis: int) -> bool:
    """Return whether the structure of `outputs` on `tape` shows the period 2π in input `axis`."""
    symmetries: dict[int, Symmetry | None] = {axis: Symmetry(shift=TURN)}
    for index in tape.find_dependencies(outputs):
        if index != axis:
            node = tape.nodes[index]
            known = [each for operand in node.arguments if (each := symmetries[operand]) is not None]
            symmetries[index] = _infer_symmetry(node, known) if len(known) == len(node.arguments) else None
    return all(symmetries[output] == INVARIANT for output in outputs)


def wrap_inputs(program: Program, low: Array, high: Array, is_angle: NDArray[np.bool_]) -> Program:
    """Return a program composed with the wrapping of its angles.

    An angle in which the program is periodic is left unwrapped, so that there is no jump to bound.

    Args:
        program: A function of the wrapped state.
        low: The lower corner of the domain on which the result is valid, shape (state_dim,).
        high: Its upper corner.
        is_angle: Which coordinates are wrapped.
    """
    tape = Tape(len(low))
    outputs = tape.replay(program, tape.inputs)
    inputs = list(tape.inputs)
    for axis in np.flatnonzero(is_angle).tolist():
        first_turn = math.floor(low[axis] / TURN + 0.5 - SEAM_MARGIN)
        last_turn = math.floor(high[axis] / TURN + 0.5 + SEAM_MARGIN)
        if (first_turn or last_turn) and not is_periodic(tape, outputs, axis):
            seams = [tape.constant((turn + 0.5) * TURN) for turn in range(first_turn, last_turn)]
            before_seams = [(TURN, tape.exceeds(seam, axis)) for seam in seams]
            inputs[axis] = tape.sum([(1.0, axis), *before_seams], -TURN * last_turn)
    return tape.pack(tape.replay(program, inputs))
