"""Torch's elementwise operations in terms of a tape's primitives, exact at ties.

Each formula takes the tape, then one node for every numeric argument of the operator's schema.
"""

import math
from collections.abc import Callable

from ctrl_rl.compilation.tracing.tape import Op, Tape

SOFTPLUS_CLAMP_MARGIN = 20.0
"""Past its threshold plus this, the unselected branch of softplus is clamped so that exp cannot overflow."""


def _make_primitive(op: Op) -> Callable[[Tape, int], int]:
    return lambda t, x: t.apply(op, x)


def _trace_abs(t: Tape, x: int) -> int:
    return t.sum([(2.0, t.apply(Op.RELU, x)), (-1.0, x)])


def _trace_log1p(t: Tape, x: int) -> int:
    return t.apply(Op.LOG, t.scale(1, x, 1))


def _trace_hyperbolic(t: Tape, x: int, sign: float) -> int:
    return t.sum([(0.5, t.apply(Op.EXP, x)), (sign / 2, t.apply(Op.EXP, t.scale(-1, x)))])


def _trace_power(t: Tape, base: int, exponent: int) -> int:
    if (known := t.value_of(exponent)) is not None:
        return t.power(base, known)
    return t.apply(Op.EXP, t.multiply(exponent, t.apply(Op.LOG, base)))


def _trace_asin(t: Tape, x: int) -> int:
    return t.apply(Op.ATAN, t.multiply(x, t.power(t.scale(-1, t.power(x, 2), 1), -0.5)))


def _trace_hypot(t: Tape, a: int, b: int) -> int:
    return t.power(t.dot([a, b], [a, b]), 0.5)


def _trace_clamp(t: Tape, x: int, low: int | None, high: int | None) -> int:
    x = x if low is None else t.maximum(x, low)
    return x if high is None else t.maximum(x, high, -1)


def _trace_not(t: Tape, condition: int) -> int:
    return t.scale(-1, condition, 1)


def _trace_equal(t: Tape, a: int, b: int) -> int:
    return t.multiply(_trace_not(t, t.exceeds(a, b)), _trace_not(t, t.exceeds(b, a)))


def _trace_not_equal(t: Tape, a: int, b: int) -> int:
    return _trace_not(t, _trace_equal(t, a, b))


def _trace_sign(t: Tape, x: int) -> int:
    return t.add(t.exceeds(x, t.zero), t.exceeds(t.zero, x), -1)


def _trace_ceil(t: Tape, x: int) -> int:
    return t.scale(-1, t.apply(Op.FLOOR, t.scale(-1, x)))


def _trace_round(t: Tape, x: int) -> int:
    """Round half to even: the steps at 2k − ½ include their tie, and those at 2k + ½ exclude it."""
    return t.add(t.apply(Op.FLOOR, t.scale(0.5, x, 0.25)), _trace_ceil(t, t.scale(0.5, x, -0.25)))


def _trace_floor_divide(t: Tape, a: int, b: int) -> int:
    return t.apply(Op.FLOOR, t.divide(a, b))


def _trace_sigmoid(t: Tape, x: int) -> int:
    return t.scale(0.5, t.apply(Op.TANH, t.scale(0.5, x)), 0.5)


def _trace_softplus(t: Tape, x: int, beta: int, threshold: int) -> int:
    """Torch returns x itself where beta·x > threshold, which is a jump."""
    scaled = t.multiply(beta, x)
    if t.value_of(threshold) == math.inf:
        return t.divide(_trace_log1p(t, t.apply(Op.EXP, scaled)), beta)
    excess = t.sum([(1.0, scaled), (-1.0, threshold)], -SOFTPLUS_CLAMP_MARGIN)
    clamped = t.add(scaled, t.apply(Op.RELU, excess), -1)
    return t.select(
        t.exceeds(scaled, threshold), x, t.divide(_trace_log1p(t, t.apply(Op.EXP, clamped)), beta)
    )


def _trace_elu(t: Tape, x: int, alpha: int, scale: int, input_scale: int) -> int:
    above = t.apply(Op.RELU, x)
    below = t.scale(1, t.apply(Op.EXP, t.multiply(input_scale, t.add(x, above, -1))), -1)
    return t.multiply(scale, t.add(above, t.multiply(alpha, below)))


def _trace_gelu_tanh(t: Tape, x: int) -> int:
    inner = t.scale(math.sqrt(2 / math.pi), t.add(x, t.power(x, 3), 0.044715))
    return t.multiply(x, t.scale(0.5, t.apply(Op.TANH, inner), 0.5))


def _trace_leaky_relu(t: Tape, x: int, negative_gain: int) -> int:
    above = t.apply(Op.RELU, x)
    return t.add(above, t.multiply(negative_gain, t.add(x, above, -1)))


ELEMENTWISE: dict[str, Callable[..., int]] = {
    **{op.name.lower(): _make_primitive(op) for op in Op if op >= Op.EXP and op not in (Op.STEP, Op.SELECT)},
    "add": lambda t, a, b, alpha: t.add(a, t.multiply(alpha, b)),
    "sub": lambda t, a, b, alpha: t.add(a, t.multiply(alpha, b), -1),
    "rsub": lambda t, a, b, alpha: t.add(b, t.multiply(alpha, a), -1),
    "mul": Tape.multiply,
    "div": Tape.divide,
    "div_floor": _trace_floor_divide,
    "floor_divide": _trace_floor_divide,
    "neg": lambda t, x: t.scale(-1, x),
    "pow": _trace_power,
    "reciprocal": lambda t, x: t.power(x, -1),
    "sqrt": lambda t, x: t.power(x, 0.5),
    "rsqrt": lambda t, x: t.power(x, -0.5),
    "hypot": _trace_hypot,
    "expm1": lambda t, x: t.scale(1, t.apply(Op.EXP, x), -1),
    "log1p": _trace_log1p,
    "log2": lambda t, x: t.scale(1 / math.log(2), t.apply(Op.LOG, x)),
    "log10": lambda t, x: t.scale(1 / math.log(10), t.apply(Op.LOG, x)),
    "sigmoid": _trace_sigmoid,
    "silu": lambda t, x: t.multiply(x, _trace_sigmoid(t, x)),
    "softplus": _trace_softplus,
    "gelu_none": lambda t, x: t.multiply(x, t.scale(0.5, t.apply(Op.ERF, t.scale(0.5**0.5, x)), 0.5)),
    "gelu_tanh": _trace_gelu_tanh,
    "elu": _trace_elu,
    "leaky_relu": _trace_leaky_relu,
    "tan": lambda t, x: t.divide(t.apply(Op.SIN, x), t.apply(Op.COS, x)),
    "asin": _trace_asin,
    "acos": lambda t, x: t.scale(-1, _trace_asin(t, x), math.pi / 2),
    "atan2": lambda t, y, x: t.scale(2, t.apply(Op.ATAN, t.divide(y, t.add(_trace_hypot(t, x, y), x)))),
    "sinh": lambda t, x: _trace_hyperbolic(t, x, -1),
    "cosh": lambda t, x: _trace_hyperbolic(t, x, 1),
    "asinh": lambda t, x: t.apply(Op.LOG, t.add(x, _trace_hypot(t, x, t.one))),
    "atanh": lambda t, x: t.sum([(0.5, _trace_log1p(t, x)), (-0.5, _trace_log1p(t, t.scale(-1, x)))]),
    "abs": _trace_abs,
    "sign": _trace_sign,
    "sgn": _trace_sign,
    "maximum": Tape.maximum,
    "minimum": lambda t, a, b: t.maximum(a, b, -1),
    "clamp": _trace_clamp,
    "clamp_min": lambda t, x, low: _trace_clamp(t, x, low, None),
    "clamp_max": lambda t, x, high: _trace_clamp(t, x, None, high),
    "hardtanh": _trace_clamp,
    "ceil": _trace_ceil,
    "round": _trace_round,
    "remainder": lambda t, a, b: t.add(a, t.multiply(b, _trace_floor_divide(t, a, b)), -1),
    "where": Tape.select,
    "gt": Tape.exceeds,
    "ge": lambda t, a, b: _trace_not(t, t.exceeds(b, a)),
    "lt": lambda t, a, b: t.exceeds(b, a),
    "le": lambda t, a, b: _trace_not(t, t.exceeds(a, b)),
    "eq": _trace_equal,
    "ne": _trace_not_equal,
    "isnan": lambda t, x: _trace_not_equal(t, x, x),
    "logical_and": Tape.multiply,
    "logical_or": lambda t, a, b: t.select(a, t.one, b),
    "logical_xor": lambda t, a, b: t.select(a, _trace_not(t, b), b),
    "logical_not": _trace_not,
}
"""By operator name, with the value of a string argument as a suffix. Logical operands are 0 or 1."""
