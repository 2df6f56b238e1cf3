"""Bounds against 60-digit arithmetic, over the whole float64 range."""

import functools
import math

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from ctrl_rl.compilation.tracing.tape import Op, Tape
from ctrl_rl.compilation.tracing.tracer import record
from ctrl_rl.verification.bounds.enclosure import (
    Enclosure,
    compute_lower_bound,
    compute_radius,
    compute_upper_bound,
)
from ctrl_rl.verification.volume import _bound_fraction_below
from verification.exact_evaluation import UNARY, evaluate_or_none, evaluate_tape, saturate

LARGEST = np.finfo(np.float64).max
SPECIAL_VALUES = (0, 0, 0.5, 1, 1, 1.5, 2, 2.5, 20, math.pi / 2, math.pi, 709.78, 745.1, 2.0**53, LARGEST)
EXPONENTS = (
    -7,
    -3,
    -2,
    -1,
    -0.5,
    -0.01,
    1e-200,
    0.25,
    0.5,
    1.5,
    2.5,
    3.999,
    4.5,
    40.5,
    1000.5,
    -300,
    2.0**40,
)


def draw_number(random):
    """Return a tie, zero or pole, a number of ordinary size, or one from anywhere in float64's range."""
    magnitudes = (
        random.choice(SPECIAL_VALUES),
        10 ** random.uniform(-3, 3),
        10 ** random.uniform(-110, 110),
        10 ** random.uniform(-323.5, 308.2),
    )
    return float(random.choice([-1, 1]) * random.choice(magnitudes))


def draw_ordinary_number(random):
    return random.normal() * 10.0 ** random.integers(-2, 2)


@np.errstate(over="ignore")
def draw_interval(random, draw=draw_number):
    """Return a point, an interval that is narrow or wide relative to an end, or any other interval."""
    end = draw(random)
    relative_widths = (0, 10 ** random.uniform(-16, 0), random.random(), 1 - 10 ** random.uniform(-14, 0))
    candidates = [*(end - end * width for width in relative_widths), end + draw(random), draw(random)]
    return sorted([end, float(np.clip(random.choice(candidates), -LARGEST, LARGEST))])


@np.errstate(over="ignore")
def draw_points(random, low, high):
    """Return two opposite corners, a random corner, the point nearest zero, and interior points."""
    fractions = [0, 1, random.integers(2, size=len(low)), 0.5, *random.random((2, len(low)))]
    points = [(1 - fraction) * low + fraction * high for fraction in fractions]
    return np.clip([*points, np.zeros(len(low))], low, high)


def compute_basis(point, low, high):
    """Return the monomials that a Taylor model's coefficients multiply."""
    offsets = []
    for x, a, b in zip(*(map(mpmath.mpf, each.tolist()) for each in (point, low, high)), strict=True):
        offsets.append(((x - a) - (b - x)) / (b - a) if b > a else 0)
    pairs = [offsets[i] * offsets[j] for i, j in zip(*np.triu_indices(len(point), 1), strict=True)]
    return [1, *offsets, *(2 * offset**2 - 1 for offset in offsets), *pairs]


def check_enclosure(random, tape, low, high):
    """Assert that each node's bounds and Taylor model hold, and return whether the last node has bounds."""
    models = Enclosure(tape, range(len(tape.nodes)))(low[None], high[None])[0]
    lows = compute_lower_bound(models).tolist()
    highs = compute_upper_bound(models).tolist()
    bounded = np.flatnonzero(np.isfinite(compute_radius(models)))
    for point in draw_points(random, low, high):
        values = evaluate_tape(tape, point)
        basis = compute_basis(point, low, high)
        for index in bounded:
            *coefficients, remainder = models[index].tolist()
            assert values[index] is not None, tape.nodes[index]
            assert lows[index] <= values[index] <= highs[index], tape.nodes[index]
            assert abs(values[index] - mpmath.fdot(coefficients, basis)) <= remainder, tape.nodes[index]
    return len(models) - 1 in bounded


def build_random_tape(random, size, draw):
    tape = Tape(size)
    nodes = list(tape.inputs)
    for op in random.choice([*list(Op)[2:], Op.SUM, Op.SUM, Op.PRODUCT], random.integers(2, 13)):
        a, b, c, d = random.choice(nodes, 4).tolist()
        if op == Op.SUM:
            nodes.append(tape.sum([(draw(random), node) for node in (a, b, c)], draw(random)))
        elif op == Op.PRODUCT:
            nodes.append(tape.multiply(a, b))
        elif op == Op.POWER:
            nodes.append(tape.power(a, random.choice([*EXPONENTS, 3])))
        else:
            nodes.append(tape.select(tape.exceeds(a, b), c, d) if op == Op.SELECT else tape.apply(Op(op), a))
    tape.gradient(nodes[-1])
    return tape


@pytest.mark.fuzz
def test_each_primitive_is_enclosed_at_every_magnitude(check_property):
    def check(random):
        tape = Tape(1)
        if random.random() < 0.4:
            tape.power(tape.inputs[0], random.choice([*EXPONENTS, draw_number(random)]))
        else:
            tape.apply(Op(random.choice(list(UNARY))), tape.inputs[0])
        return check_enclosure(random, tape, *np.array([draw_interval(random)]).T)

    assert np.mean(check_property(check, 1500)) > 0.5


@pytest.mark.fuzz
@pytest.mark.parametrize("draw", [draw_ordinary_number, draw_number])
def test_every_model_of_a_random_tape_encloses_the_exact_value(check_property, draw):
    def check(random):
        size = random.integers(1, 5)
        tape = build_random_tape(random, size, draw)
        return check_enclosure(random, tape, *np.array([draw_interval(random, draw) for _ in range(size)]).T)

    assert np.mean(check_property(check, 200)) > 0.2


def compute_softplus(x, beta, threshold):
    return x if beta * x > threshold else mpmath.log1p(saturate(mpmath.exp)(beta * x)) / beta


def compute_sigmoid(x):
    return 1 / (1 + saturate(mpmath.exp)(-x))


def compute_remainder(a, b):
    with mpmath.workprec(2200):
        return a - b * mpmath.floor(a / b)


TRIGONOMETRIC = ("sin", "cos", "tan", "asin", "acos", "atan", "asinh", "atanh")
SAME_NAME = (*TRIGONOMETRIC, "log", "log10", "log1p", "sqrt", "floor", "ceil", "sign")
SAME_NAME_SATURATING = ("exp", "expm1", "sinh", "cosh", "tanh", "erf")
FORMULAS = {
    **{name: (getattr(torch, name), getattr(mpmath, name)) for name in SAME_NAME},
    **{name: (getattr(torch, name), saturate(getattr(mpmath, name))) for name in SAME_NAME_SATURATING},
    "abs": (torch.abs, abs),
    "round": (torch.round, mpmath.nint),
    "log2": (torch.log2, lambda x: mpmath.log(x, 2)),
    "rsqrt": (torch.rsqrt, lambda x: 1 / mpmath.sqrt(x)),
    "seventh power": (lambda x: x**7, lambda x: x**7),
    "sigmoid": (torch.sigmoid, compute_sigmoid),
    "silu": (functional.silu, lambda x: x * compute_sigmoid(x)),
    "gelu": (functional.gelu, lambda x: x * saturate(mpmath.ncdf)(x)),
    "elu": (functional.elu, lambda x: x if x > 0 else saturate(mpmath.expm1)(x)),
    "softplus": (lambda x: functional.softplus(x, 100), lambda x: compute_softplus(x, 100, 20)),
    "low softplus": (lambda x: functional.softplus(x, -2, 1), lambda x: compute_softplus(x, -2, 1)),
    "log cosh": (lambda x: x.cosh().log(), lambda x: mpmath.log(saturate(mpmath.cosh)(x))),
}
BINARY_FORMULAS = {
    "div": (torch.div, lambda a, b: a / b),
    "pow": (torch.pow, lambda a, b: saturate(mpmath.exp)(b * mpmath.log(a))),
    "atan2": (torch.atan2, mpmath.atan2),
    "hypot": (torch.hypot, mpmath.hypot),
    "maximum": (torch.maximum, max),
    "minimum": (torch.minimum, min),
    "remainder": (torch.remainder, compute_remainder),
    "eq": (torch.eq, lambda a, b: int(a == b)),
    "ge": (torch.ge, lambda a, b: int(a >= b)),
}


@functools.cache
def trace_formula(name):
    size = 1 if name in FORMULAS else 2
    function, reference = (FORMULAS | BINARY_FORMULAS)[name]
    tape = Tape(size)
    return size, Enclosure(tape, record(tape, lambda x: function(*x.unbind(-1)), [0.5] * size)), reference


@pytest.mark.fuzz
def test_each_traced_formula_is_enclosed_at_every_magnitude(check_property):
    def check(random):
        name = random.choice([*FORMULAS, *BINARY_FORMULAS])
        size, enclosure, reference = trace_formula(name)
        low, high = np.array([draw_interval(random) for _ in range(size)]).T
        model = enclosure(low[None], high[None])[0, 0]
        if not np.isfinite(compute_radius(model)):
            return False
        for point in draw_points(random, low, high).tolist():
            expected = evaluate_or_none(reference, *map(mpmath.mpf, point))
            assert expected is not None, name
            assert float(compute_lower_bound(model)) <= expected <= float(compute_upper_bound(model)), name
        return True

    assert np.mean(check_property(check, 2000)) > 0.5


@pytest.mark.parametrize("center", [1e-90, 1e90, 1e120])
@pytest.mark.parametrize("function", [torch.log, torch.sqrt, torch.reciprocal])
def test_bounds_are_tight_far_from_one(function, center):
    tape = Tape(1)
    ends = np.array([[0.9 * center], [1.1 * center]])
    model = Enclosure(tape, record(tape, function, [1.0]))(ends[:1], ends[1:])[0, 0]
    expected = sorted(function(torch.tensor(ends[:, 0])).tolist())
    assert compute_lower_bound(model) <= expected[0]
    assert expected[1] <= compute_upper_bound(model)
    assert compute_upper_bound(model) - compute_lower_bound(model) < 1.1 * (expected[1] - expected[0])


def test_the_cases_of_a_box_include_the_value_on_a_plateau():
    """Where relu(x) is 0, > and ≥ disagree, so they cannot share one case."""
    tape = Tape(1)
    outputs = record(tape, lambda x: (x.relu() >= 0) & ~(x.relu() > 0), [1.0])
    box = np.full((4, 1), -1.0)
    models = Enclosure(tape, outputs)(box, box, np.arange(4, 8))[:, 0]
    assert ((compute_lower_bound(models) <= 1) & (compute_upper_bound(models) >= 1)).any()
    assert (compute_radius(models) < 0.25).all()


def test_rounding_is_outward():
    tape = Tape(2)
    tenth = tape.scale(0.1, tape.inputs[0])
    canceled = tape.add(tape.add(tenth, tape.inputs[1]), tape.inputs[1], -1)
    model = Enclosure(tape, [canceled])(*[np.array([[3.0, 1e17]])] * 2)[0, 0]
    assert model[0] == 0
    assert compute_upper_bound(model) > 0.3


def test_the_remainder_shrinks_with_the_cube_of_the_box():
    torch.manual_seed(0)
    tape = Tape(3)
    network = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 32), nn.SiLU()).double()
    half_widths = np.array([[0.1], [0.01]]) * np.ones(3)
    remainders = Enclosure(tape, record(tape, network, [0, 0, 0]))(0.3 - half_widths, 0.3 + half_widths)[
        ..., -1
    ]
    assert (remainders[0] > 900 * remainders[1]).all()


@given(st.integers(0, 2**32), st.integers(1, 6))
def test_the_fraction_under_a_plane_is_a_close_lower_bound(seed, size):
    random = np.random.default_rng(seed)
    gradients = random.normal(size=size) * 10.0 ** random.integers(-4, 1, size)
    margin = random.normal()
    sampled = (random.uniform(-1, 1, (40_000, size)) @ gradients <= margin * np.abs(gradients).max()).mean()
    fraction = _bound_fraction_below(gradients[None], np.array([margin * np.abs(gradients).max()]))[0]
    assert fraction <= sampled + 0.01
    assert size > 4 or fraction >= sampled - 0.03
