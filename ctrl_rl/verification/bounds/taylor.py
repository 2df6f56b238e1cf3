"""Runs a program on second-order Taylor models, which enclose each node over a box.

With the box as center + radius·ε, and each |εᵢ| ≤ 1, a model is a row of coefficients: of 1, of each εᵢ, of
each 2εᵢ² − 1, of each εᵢεⱼ, and last of an unknown remainder. All those lie in [−1, 1]. The remainder shrinks
with the cube of the radius, and what cancels between a network's units cancels in the coefficients.

A remainder of NaN or infinity says that the node may be undefined somewhere in the box. It propagates.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ctrl_rl.compilation.tracing.tape import AMBIGUOUS_STEP, Op
from ctrl_rl.jit import compiled, inlined

LANES = 64
"""Boxes that are processed together, for the processor's vector units."""
ROUNDING = 2.0**-40
"""Each remainder grows by this fraction of its node's size: 8,192 roundings. That covers the node's own
arithmetic, libm's few ulps, and the roundings of any sum that the node enters."""
UNDERFLOW = 1e-150
"""Absolute term of each remainder. Its square is a normal float, so it also covers underflow in products."""
MAX_MAGNITUDE = 1e300
"""An elementary function of a larger argument has no bounds: the width of the interval could overflow."""
LARGE_RADIUS = 1e50
DERIVATIVE_UNDERFLOW = 1e-305
"""Absolute error of a derivative that underflows. Up to LARGE_RADIUS, UNDERFLOW covers its effect."""


def _compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function`. Fusing a product with a sum only omits a rounding; nothing is reordered."""
    return compiled(function, fastmath={"contract"})


@inlined
def _expand_series(op: int, power: float, c: float, radius: float) -> tuple[float, ...]:
    """Return f(c), f′(c), f″(c), f‴(c)·radius², and a bound on |f⁗|·radius⁴ within `radius` of c.

    For log and powers, the last two are formed from the ratio radius / c. The derivatives alone overflow or
    underflow at magnitudes where these products are of order 1.
    """
    square = radius * radius
    quartic = square * square
    if op == Op.TANH:
        t = math.tanh(c)
        s = 1 - t * t
        exp_bound = 1 + radius + square  # at least exp(radius), for radius ≤ 1.79
        fourth = min(4.1, 8 * (s + 1e-15) * exp_bound * exp_bound) if radius < 1.5 else 4.1
        return t, s, -2 * t * s, s * (6 * t * t - 2) * square, fourth * quartic
    if op == Op.EXP:
        e = math.exp(c)
        return e, e, e, e * square, math.exp(c + radius) * quartic
    if op == Op.SIN or op == Op.COS:
        value = math.sin(c) if op == Op.SIN else math.cos(c)
        first = math.cos(c) if op == Op.SIN else -math.sin(c)
        return value, first, -value, -first * square, min(1.0, abs(value) + radius) * quartic
    if op == Op.ERF:
        s = 2 / math.sqrt(math.pi) * math.exp(-c * c)
        return math.erf(c), s, -2 * c * s, (4 * c * c - 2) * s * square, 4.5 * quartic
    nearest = max(0.0, abs(c) - radius)
    if op == Op.ATAN:
        s = 1 / (1 + c * c)
        fourth_term = 6 * (square / (1 + nearest * nearest)) ** 2
        return math.atan(c), s, -2 * (c * s) * s, (6 - 8 * s) * s * (s * square), fourth_term
    ratio = radius / c
    if op == Op.LOG:
        first = 1 / c
        return math.log(c), first, -first * first, 2 * first * ratio * ratio, 6 * (radius / nearest) ** 4
    value = c**power
    first = power * value / c
    factor = (power - 1) * (power - 2)
    extreme = nearest if power < 4 else abs(c) + radius
    fourth_term = abs(power * factor * (power - 3)) * (radius / extreme) ** 4 * extreme**power
    return value, first, (power - 1) * first / c, factor * ratio * ratio * first, fourth_term


@inlined
def _approximate_unary(op: int, power: float, c: float, radius: float, residual: float) -> tuple[float, ...]:
    """Return k₀, k₁, k₂ and e such that |f(c + d) − k₀ − k₁d − k₂d²| ≤ e for all |d| ≤ radius.

    `residual` is the part of d² that a model cannot represent. e is NaN where f may be undefined.
    """
    low = c - radius
    high = c + radius
    if not abs(c) + radius < MAX_MAGNITUDE:
        return np.nan, 0.0, 0.0, np.nan
    if op == Op.RELU:
        if low > 0 or high < 0:
            return max(c, 0.0), 1.0 if low > 0 else 0.0, 0.0, 0.0
        gradient = high / (2 * radius)
        return gradient * (c - low / 2), gradient, 0.0, -gradient * low / 2 + ROUNDING * radius
    if op == Op.STEP:
        at_low = 1.0 if low > 0 else 0.0
        at_high = 0.0 if high < 0 else 1.0
    elif op == Op.FLOOR:
        at_low = np.floor(low)
        at_high = np.floor(high)
    else:
        accepts_negative = op == Op.POWER and power % 1 == 0
        if (op == Op.LOG or op == Op.POWER) and not (low > 0 or (high < 0 and accepts_negative)):
            return np.nan, 0.0, 0.0, np.nan
        value, first, second, third_term, fourth_term = _expand_series(op, power, c, radius)
        # Chebyshev economization: d³ is within radius³/4 of ¾·radius²·d.
        gradient = first + third_term / 8
        error = (abs(third_term) * radius + fourth_term) / 24
        if radius > LARGE_RADIUS:
            error += DERIVATIVE_UNDERFLOW * radius * (radius + power * power)
        total_error = error + abs(second) * residual / 2
        # A NaN or an infinity in any term fails both comparisons with total_error.
        if total_error <= abs(gradient) * radius / 4 < np.inf:
            return value, gradient, second / 2, error
        at_low = -1.0
        at_high = 1.0
        if op != Op.SIN and op != Op.COS:  # the others are monotone between low and high
            at_low = _expand_series(op, power, low, 0.0)[0]
            at_high = _expand_series(op, power, high, 0.0)[0]
        if total_error < abs(at_high - at_low) / 2:
            return value, gradient, second / 2, error
    return (at_low + at_high) / 2, 0.0, 0.0, abs(at_high - at_low) / 2


@_compile_kernel
def _add_rounding(model: Any, sizes: Any, n: int) -> None:
    """Add the rounding allowance, and write the radii of the linear terms and of the others to `sizes`."""
    last = len(model) - 1
    for lane in range(LANES):
        sizes[0, lane] = sizes[1, lane] = 0.0
    for row in range(1, last + 1):
        part = 0 if row <= n else 1
        for lane in range(LANES):
            sizes[part, lane] += abs(model[row, lane])
    for lane in range(LANES):
        allowance = ROUNDING * (abs(model[0, lane]) + sizes[0, lane] + sizes[1, lane]) + UNDERFLOW
        model[last, lane] += allowance
        sizes[1, lane] += 2 * allowance


@_compile_kernel
def _sum_models(flat: Any, node: int, arguments: Any, weights: Any) -> None:
    """Write the weighted sum of the models `arguments` to the model `node`."""
    out = flat[node]
    width = flat.shape[1] - LANES
    count = len(arguments)
    out[:] = 0.0
    # Four terms a pass, since loading and storing the sum dominates. Padding terms have the weight 0.
    for start in range(0, count, 4):
        a = flat[arguments[start]]
        b = flat[arguments[min(start + 1, count - 1)]]
        c = flat[arguments[min(start + 2, count - 1)]]
        d = flat[arguments[min(start + 3, count - 1)]]
        p = weights[start]
        q = weights[start + 1] if start + 1 < count else 0.0
        r = weights[start + 2] if start + 2 < count else 0.0
        s = weights[start + 3] if start + 3 < count else 0.0
        for i in range(width):
            out[i] += p * a[i] + q * b[i] + r * c[i] + s * d[i]
        for lane in range(LANES):
            k = np.uint64(width + lane)
            out[k] += abs(p) * a[k] + abs(q) * b[k] + abs(r) * c[k] + abs(s) * d[k]


@_compile_kernel
def _combine_models(out: Any, x: Any, y: Any, x_sizes: Any, y_sizes: Any, k: Any, n: int) -> None:
    """Write k₀ + k₁·dx + k₂·dy + k₃·dx·dy ± k₄, where dx and dy are x and y less their constant terms."""
    last = len(out) - 1
    row = 2 * n + 1
    for each in range(1, last):
        for lane in range(LANES):
            out[each, lane] = k[1, lane] * x[each, lane] + k[2, lane] * y[each, lane]
    for lane in range(LANES):
        linear_x = x_sizes[0, lane]
        rest_x = x_sizes[1, lane]
        linear_y = y_sizes[0, lane]
        rest_y = y_sizes[1, lane]
        truncated = linear_x * rest_y + rest_x * (linear_y + rest_y) + ROUNDING * linear_x * linear_y
        propagated = abs(k[1, lane]) * x[last, lane] + abs(k[2, lane]) * y[last, lane]
        out[0, lane] = k[0, lane]
        out[last, lane] = k[4, lane] + propagated + abs(k[3, lane]) * truncated
    for i in range(1, n + 1):
        for lane in range(LANES):
            half_square = k[3, lane] * x[i, lane] * y[i, lane] / 2
            out[0, lane] += half_square
            out[n + i, lane] += half_square
        for j in range(i + 1, n + 1):
            for lane in range(LANES):
                out[row, lane] += k[3, lane] * (x[i, lane] * y[j, lane] + x[j, lane] * y[i, lane])
            row += 1


@_compile_kernel
def _select_models(out: Any, condition: Any, condition_sizes: Any, a: Any, b: Any) -> None:
    """Write a or b, or where the condition is undecided, a model that encloses both."""
    last = len(out) - 1
    for lane in range(LANES):
        uncertainty = condition_sizes[0, lane] + condition_sizes[1, lane]
        if abs(condition[0, lane] - 0.5) > uncertainty + 0.25:
            out[:, lane] = a[:, lane] if condition[0, lane] > 0.5 else b[:, lane]
            continue
        nan_if_undefined = 0 * (a[last, lane] + b[last, lane] + uncertainty)
        out[last, lane] = max(a[last, lane], b[last, lane]) + nan_if_undefined
        for row in range(last):
            out[row, lane] = (a[row, lane] + b[row, lane]) / 2
            out[last, lane] += abs(a[row, lane] - b[row, lane]) / 2


@_compile_kernel
def run_program(program: Any, low: Any, high: Any, cases: Any, results: Any) -> None:
    """Compute the Taylor models of a program's outputs.

    Args:
        program: A `Program` as a plain tuple.
        low: Lower corners, shape (box_count, input_count).
        high: Upper corners, in the same shape.
        cases: Shape (box_count,). The bits below the leading 1, lowest first, are the values of the box's
            undecided steps. The steps that are left over enclose both values.
        results: Receives the models, shape (box_count, output_count, coefficient_count).
    """
    ops, offsets, arguments, weights, numbers, outputs = program
    count, n = low.shape
    rows = results.shape[2]
    models = np.zeros((len(ops), rows, LANES))
    sizes = np.zeros((len(ops), 2, LANES))
    k = np.zeros((5, LANES))
    flat = models.reshape(len(ops), rows * LANES)
    for first in range(0, count, LANES):
        bits = cases[np.minimum(first + np.arange(LANES), count - 1)]
        for node in range(len(ops)):
            op = ops[node]
            start = offsets[node]
            end = offsets[node + 1]
            out = models[node]
            if op == Op.INPUT:
                for lane in range(LANES):
                    box = min(first + lane, count - 1)
                    out[0, lane] = (high[box, node] + low[box, node]) / 2
                    out[1 + node, lane] = (high[box, node] - low[box, node]) / 2
                    out[rows - 1, lane] = 0.0
            elif op == Op.CONSTANT:
                out[0] = numbers[node]
                out[rows - 1] = 0.0
            elif op == Op.SUM:
                _sum_models(flat, node, arguments[start:end], weights[start:end])
            elif op == Op.SELECT:
                condition, a, b = arguments[start:end]
                _select_models(out, models[condition], sizes[condition], models[a], models[b])
            else:
                x = arguments[start]
                y = arguments[end - 1]
                for lane in range(LANES):
                    c = models[x, 0, lane]
                    linear = sizes[x, 0, lane]
                    rest = sizes[x, 1, lane]
                    if op == Op.PRODUCT:
                        other = models[y, 0, lane]
                        k[0, lane] = c * other
                        k[1, lane] = other
                        k[2, lane] = c
                        k[3, lane] = 1
                        k[4, lane] = 0
                    else:
                        k[2, lane] = 0.0
                        k[0, lane], k[1, lane], k[3, lane], k[4, lane] = _approximate_unary(
                            op, numbers[node], c, linear + rest, rest * (2 * linear + rest)
                        )
                        is_switch = op == Op.STEP and numbers[node] != AMBIGUOUS_STEP
                        if is_switch and k[4, lane] > 0 and bits[lane] > 1:
                            k[0, lane] = bits[lane] % 2
                            k[4, lane] = 0.0
                            bits[lane] = bits[lane] // 2
                _combine_models(out, models[x], models[y], sizes[x], sizes[y], k, n)
            _add_rounding(out, sizes[node], n)
        for lane in range(min(LANES, count - first)):
            for index in range(len(outputs)):
                for row in range(rows):
                    results[first + lane, index, row] = models[outputs[index], row, lane]
