"""Random torch programs against their traces."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from ctrl_rl.compilation.tracing.operators import CASTS, DECOMPOSED, REARRANGING, get_operator_name
from ctrl_rl.compilation.tracing.tape import Tape
from ctrl_rl.compilation.tracing.tracer import trace_call
from ctrl_rl.verification.bounds.enclosure import Enclosure, compute_lower_bound, compute_upper_bound
from verification.exact_evaluation import evaluate_tape

SHAPE = (2, 3)
SIZE = 6
MATRIX = torch.tensor([[2, 0, -1], [0.5, 1, 0], [0, -0.25, 1]], dtype=torch.float64)
ROW_INDICES = torch.tensor([[2, 0, 0], [1, 1, 2]])


def write_through_views(a, b):
    result = torch.ones(3, 2, dtype=a.dtype)
    column = result.T[1]
    alias = result.data.view(-1)
    column.mul_(a[0])
    result[1] -= b[:, 2]
    alias[::4] = 2
    result[:, 0].add_(result[:, 1], alpha=-2)
    return result.t_()


def write_to_out(a, b):
    result = torch.empty_like(a)
    torch.maximum(a, b, out=result)
    return result.clamp_(max=1).unsqueeze_(0)[0]


def write_to_boolean(a, b):
    result = torch.zeros(SHAPE, dtype=torch.bool)
    result[...] = a
    result[0] |= b[1] < 0
    return result


def write_by_index(a, b):
    result = a.clone()
    result[:, [2, 0]] = b[:, :2]
    result[0, 1].fill_(b[1, 1])
    result[1, :1].zero_()
    return result.masked_fill_(b > a, 0.5)


def write_to_integer(a, b):
    result = torch.zeros(SHAPE, dtype=torch.int32)
    result[...] = a > b
    result[0, 0] = 2.75
    return result


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient


def differentiate(function):
    def compute_gradient(a, b):
        x = a.detach().requires_grad_()
        return torch.autograd.grad((function(x) * b).sum(), x)[0]

    return compute_gradient


EXACT_OPERATIONS = [
    *(torch.add, torch.mul, torch.maximum, torch.minimum, torch.heaviside),
    *(torch.gt, torch.ge, torch.lt, torch.le, torch.eq, torch.ne),
    *(torch.logical_and, torch.logical_or, torch.logical_xor),
    *(write_through_views, write_to_out, write_to_boolean, write_by_index, write_to_integer),
    lambda a, b: torch.sub(a, b, alpha=0.5),
    lambda a, b: torch.rsub(a, b, alpha=2),
    lambda a, b: a.relu().sign() - b.sgn(),
    lambda a, b: a.abs() - (-b).relu(),
    lambda a, b: a.round() - (b + 0.5).floor(),
    lambda a, b: StraightThrough.apply(a) + b.ceil(),
    lambda a, b: a % -0.5 + b // 2 + torch.div(a, -2, rounding_mode="floor"),
    lambda a, b: a.clamp(b, b.flip(0)) + a.clamp(0.5, -0.5) + b.clamp_min(0) * a.clamp_max(b),
    lambda a, b: functional.hardtanh(a, -0.5, 1.5) + functional.leaky_relu(b, -2) + functional.relu6(4 * a),
    lambda a, b: functional.hardshrink(a) + functional.softshrink(b) + functional.threshold(a, 0.5, -1),
    lambda a, b: functional.prelu(a, MATRIX[0]) + torch.lerp(a, b, 0.75) + torch.addcmul(a, a, b, value=-2),
    lambda a, b: torch.where(a > 0, b, 0.5) + torch.addcdiv(a, b, MATRIX[0, 0]),
    lambda a, b: ((a > 0) + (b > 0)) ^ ((a <= 1) * ~b.bool()),
    lambda a, b: 2 * (a > 0) - (b >= 0).int().sum(0) + (-(a < b).long()).abs(),
    lambda a, b: a.any(0) * 2 + (b > 0).all(1, keepdim=True) + a.logical_not() + (a > 0).amax(0),
    lambda a, b: a.any() + a.all(dim=(0, 1)) + b.any(dim=()) * 2,
    lambda a, b: a.argmax(1, keepdim=True) + 3 * b.argmin(0) + a.argmin(),
    lambda a, b: sum(a.max(0)) - sum(b.min(-1, keepdim=True)) + a.max() * b.amin((0, 1)),
    lambda a, b: sum(a.aminmax(dim=0)) + b.mean(0) + a[:, :0].sum() + a[:, :0].prod() + b[0, 0].sum(0),
    lambda a, b: functional.embedding(a.argmax(1), MATRIX) + functional.embedding(ROW_INDICES[1, :2], b),
    lambda a, b: a.norm(-torch.inf, 0) + b.norm(torch.inf, 1, True) + a.norm(0) + b.norm(1, 0),
    lambda a, b: a.prod(0) + a @ MATRIX + b[0] @ MATRIX + MATRIX @ b[1] + a[0] @ b[1],
    lambda a, b: torch.addmm(a, b, MATRIX, beta=-2, alpha=0.5) + torch.addmv(a[0], MATRIX, b[0], beta=0),
    lambda a, b: torch.baddbmm(a[None], b[None], MATRIX[None], beta=0.5)[0] + torch.addr(a, b[:, 0], b[1]),
    lambda a, b: a.cross(b, 1) + torch.einsum("ij,kj->ik", a, b).trace(),
    lambda a, b: a.roll(1, 1) + b.roll(-2) + a.T.rot90() + b.tril() - a.triu(1),
    lambda a, b: a.gather(1, ROW_INDICES) + b.take(ROW_INDICES) + a.index_select(1, ROW_INDICES[0]),
    lambda a, b: torch.cat([a > 0, b], 1)[:, 1::2] + torch.stack([a, b], -1).reshape(4, 3)[1:3],
    lambda a, b: functional.pad(a, (2, -2), value=1.5) + b.repeat(2, 2)[1:3, 2:5],
    lambda a, b: a[0].diag_embed(1)[:2, 1:] + a.diag()[:, None] + torch.block_diag(a, b)[1:3, 2:5],
    lambda a, b: a.slice_scatter(b[:, :1], 1, 2) + a.select_scatter(b[0], 0, 1) + a.diagonal_scatter(b[:, 0]),
    lambda a, b: a[:, [2, 2, 0]] + a.clone().as_strided(SHAPE, (1, 2)) + b.flatten().unfold(0, 3, 2),
    lambda a, b: a.new_full(SHAPE, 2) * torch.ones_like(b) + a.new_tensor([1, 2, 3]).sum().item(),
    *map(differentiate, [torch.relu, torch.abs, functional.hardtanh, StraightThrough.apply]),
    differentiate(lambda x: x.clamp(-0.5, 1) + x.maximum(x.flip(0)) + functional.leaky_relu(x, 0.25)),
    differentiate(lambda x: x[0] * x[:, 1:2] + x.diagonal()[:, None]),
]
"""On small dyadic numbers, float64 computes these without rounding, so ties are real."""

ROUNDED_OPERATIONS = [
    *(torch.div, torch.atan2, torch.hypot),
    lambda a, b: a.sin() * b.cos() + a.tan() + b.sinc(),
    lambda a, b: a.tanh().asin() + b.sin().acos() + (a / 4).atanh() + b.asinh(),
    lambda a, b: a.sqrt() + 0 * b.log(),
    lambda a, b: torch.where(a > 0, a**1.5, b**-2) + b.abs() ** a.tanh(),
    lambda a, b: a.sinh().atan() + b.cosh().log() + a.erf().expm1() + b.square().log1p(),
    lambda a, b: functional.softplus(a, 2, 1) + functional.softplus(b, -0.5) + functional.mish(a),
    lambda a, b: functional.elu(a, 0.3) + functional.selu(b) + functional.celu(a, 2) + functional.silu(b),
    lambda a, b: functional.gelu(a) - functional.gelu(b, approximate="tanh") + functional.logsigmoid(a),
    lambda a, b: functional.hardsigmoid(a) + functional.hardswish(b) + functional.glu(torch.cat([a, b], 1)),
    lambda a, b: a.softmax(0) + b.log_softmax(1) + a.sigmoid().logit(0.1) + a.deg2rad() * b.rad2deg(),
    lambda a, b: a.norm(3, 0) + b.norm(-1, 0) + a.norm(0.5) + b.norm(dim=1, keepdim=True) ** 2,
    lambda a, b: functional.layer_norm(a, (3,), b[0], b[1], 0.1) + functional.layer_norm(b, SHAPE),
    lambda a, b: functional.normalize(a, dim=0) + torch._weight_norm(a, b[:, :1]),
    lambda a, b: torch.linalg.solve(4 * MATRIX + a.T.tanh() @ b.tanh(), b.T).T,
    lambda a, b: a @ (4 * MATRIX + b[0].tanh().diag()).inverse() + torch.linalg.solve(MATRIX, b[0]),
    *map(differentiate, [torch.tanh, torch.sigmoid, functional.softplus, functional.elu, functional.silu]),
    *map(differentiate, [functional.gelu, lambda x: x.softmax(1)]),
    differentiate(lambda x: functional.layer_norm(x, (3,))),
]


def compose_program(steps):
    def run_program(x):
        values = [x, x.flip(0, 1)]
        for operation, first, second in steps:
            result = operation(values[first], values[second]).double().expand(SHAPE)
            values.append(result.clamp(-4, 4).contiguous())
        return torch.stack(values[2:])

    return run_program


def draw_program(random, operations, max_length):
    length = random.integers(1, max_length + 1)
    return compose_program(
        [(random.choice(operations), *random.integers(2 + i, size=2)) for i in range(length)]
    )


def trace_program(random, program):
    tape = Tape(SIZE)
    example = torch.tensor(random.normal(size=SHAPE))
    return tape, trace_call(tape, program, example, is_opaque=random.random() < 0.5).outputs


def check_exact_program(random, program):
    tape, outputs = trace_program(random, program)
    for point in random.integers(-3, 4, (6, SIZE)) / 2:
        values = evaluate_tape(tape, point)
        expected = program(torch.tensor(point).reshape(SHAPE)).flatten().tolist()
        assert [values[output] for output in outputs] == expected


def check_rounded_program(random, program):
    """Return the fraction of outputs whose bounds at a point are narrow."""
    tape, outputs = trace_program(random, program)
    points = np.vstack([random.normal(size=(8, SIZE)), random.integers(-3, 4, (4, SIZE)) / 2])
    expected = np.array([program(torch.tensor(x).reshape(SHAPE)).detach().flatten() for x in points])
    widths = random.random(points.shape) * 10 ** random.uniform(-6, 0, (len(points), 1))
    for low, high in ((points - widths, points + widths / 2), (points, points)):
        models = Enclosure(tape, outputs)(low, high)
        is_enclosed = (compute_lower_bound(models) <= expected) & (expected <= compute_upper_bound(models))
        assert (is_enclosed | np.isinf(compute_upper_bound(models))).all()
    return np.mean(compute_upper_bound(models) - compute_lower_bound(models) < 1e-6)


@pytest.mark.parametrize("index", range(len(EXACT_OPERATIONS)))
def test_each_operation_is_exact_at_ties(index):
    check_exact_program(np.random.default_rng(index), compose_program([(EXACT_OPERATIONS[index], 0, 1)]))


@pytest.mark.parametrize("index", range(len(ROUNDED_OPERATIONS)))
def test_each_rounded_operation_is_enclosed(index):
    program = compose_program([(ROUNDED_OPERATIONS[index], 0, 1)])
    assert check_rounded_program(np.random.default_rng(index), program) > 0.1


def test_the_operations_above_cover_the_allowlist():
    x = torch.ones(SHAPE, dtype=torch.float64)
    called = set()

    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            called.add(get_operator_name(func).removesuffix("_"))
            return func(*args, **(kwargs or {}))

    with OperatorRecorder():
        for operation in EXACT_OPERATIONS + ROUNDED_OPERATIONS:
            operation(x, x)
    assert not sorted((CASTS | REARRANGING | DECOMPOSED) - called)


@pytest.mark.fuzz
def test_a_random_program_is_exact_at_ties(check_property):
    check_property(lambda random: check_exact_program(random, draw_program(random, EXACT_OPERATIONS, 3)), 40)


@pytest.mark.fuzz
def test_a_random_program_is_enclosed(check_property):
    def check(random):
        return check_rounded_program(
            random, draw_program(random, EXACT_OPERATIONS + 2 * ROUNDED_OPERATIONS, 5)
        )

    assert np.mean(check_property(check, 40)) > 0.6
