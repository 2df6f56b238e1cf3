"""A reference evaluator for tapes, in 60-digit arithmetic with an unlimited exponent range."""

import mpmath

from ctrl_rl.compilation.tracing.tape import Op

mpmath.mp.dps = 60
OVERFLOW = mpmath.mpf(2) ** 1024
SATURATION = 5000
"""Beyond this argument, exp, tanh and erf are indistinguishable from their limits in float64."""


def saturate(function):
    return lambda x: function(max(-SATURATION, min(x, SATURATION)))


UNARY = {
    Op.EXP: saturate(mpmath.exp),
    Op.TANH: saturate(mpmath.tanh),
    Op.ERF: saturate(mpmath.erf),
    Op.LOG: mpmath.log,
    Op.SIN: mpmath.sin,
    Op.COS: mpmath.cos,
    Op.ATAN: mpmath.atan,
    Op.FLOOR: mpmath.floor,
    Op.RELU: lambda x: max(x, mpmath.mpf(0)),
    Op.STEP: lambda x: mpmath.mpf(x > 0),
}


def evaluate_or_none(function, *arguments):
    """Return None where the result is undefined, complex or beyond float64."""
    try:
        value = function(*arguments)
    except ZeroDivisionError:
        return None
    return value if not isinstance(value, mpmath.mpc) and abs(value) < OVERFLOW else None


def evaluate_node(node, operands):
    match node.op:
        case Op.CONSTANT:
            return mpmath.mpf(node.number)
        case Op.SUM:
            return mpmath.fdot(node.weights, operands)
        case Op.PRODUCT:
            return operands[0] * operands[1]
        case Op.POWER:
            return operands[0] ** node.number
    return UNARY[node.op](operands[0])


def evaluate_tape(tape, point):
    """Return every node's value at `point`, or None as `evaluate_or_none` does."""
    values = [mpmath.mpf(float(coordinate)) for coordinate in point]
    for node in tape.nodes[len(values) :]:
        operands = [values[index] for index in node.arguments]
        if node.op == Op.SELECT and operands[0] is not None:
            values.append(operands[1] if operands[0] else operands[2])
        elif any(operand is None for operand in operands):
            values.append(None)
        else:
            values.append(evaluate_or_none(evaluate_node, node, operands))
    return values
