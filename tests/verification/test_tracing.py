"""Traces against torch, and what cannot be traced."""

import ctypes
import math
import pickle
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from ctrl_rl import System
from ctrl_rl.compilation.tracing.tape import Tape
from ctrl_rl.compilation.tracing.tracer import Unsupported, record
from ctrl_rl.verification.angles import is_periodic
from ctrl_rl.verification.bounds.enclosure import Enclosure, compute_radius
from ctrl_rl.verification.trace_validation import trace_function


def assign_in_place(x):
    out = torch.zeros_like(x)
    out[..., 0], out[..., 1:] = x[..., 2].sin(), x[..., :2] ** 3
    out *= 2
    return out


def differentiate_by_autograd(x):
    with torch.enable_grad():
        y = x.clone().requires_grad_()
        return torch.autograd.grad((y.tanh() * y.roll(1, -1)).square().sum(), y, create_graph=True)[0]


def compute_mass_matrix(x):
    return 3 * torch.eye(3) + x.cos()[..., None] * x.cos()[..., None, :]


def make_network(*activations):
    torch.manual_seed(0)
    return nn.Sequential(*(part for each in activations for part in (nn.Linear(3, 3), each))).double()


FUNCTIONS = {
    "arithmetic": lambda x: (2 - x) * x.flip(-1) / (1 + x**2) - torch.add(x, x.exp(), alpha=3) + 2**x,
    "trigonometry": lambda x: (
        x.tan() + (x / 2).asin() * (x / 3).acos() + torch.atan2(x, x.flip(-1)) + x.atan()
    ),
    "hyperbolic": lambda x: x.sinh() * x.cosh() + x.asinh() + (x / 2).atanh() + x.expm1() + (2 + x).log1p(),
    "roots": lambda x: (2 + x).sqrt() + (2 + x).rsqrt() + (3 + x).log2() * (3 + x).log10() + x.hypot(x + 1),
    "norms": lambda x: torch.stack(
        [x.norm(dim=-1) ** 2, x.norm(p=1, dim=-1), x.norm(p=torch.inf, dim=-1)], -1
    ),
    "piecewise linear": lambda x: (
        x.abs() + x.clamp(-0.2, 0.4) + x.clamp(max=0.1) + x.maximum(x.flip(-1)) * x.minimum(-x)
    ),
    "jumps": lambda x: (
        x.sign() + (3 * x).floor() + (3 * x).ceil() + (3 * x).round() + x % 0.7 + (x > 0.2) * x
    ),
    "logic": lambda x: torch.where((x > 0) & ~(x >= 0.5) | (x < -0.6), x.abs().sqrt(), x * x),
    "guarded root": lambda x: torch.where(x > 0, x.sqrt(), 0)[:, :1],
    "reductions": lambda x: torch.stack([x.mean(-1), x.prod(-1), x.amin(-1), *x.max(-1)], -1),
    "shapes": lambda x: torch.cat(
        [x[..., [2, 0]], *x.split(2, -1), nn.functional.pad(x, (1, 0), value=2.0)], -1
    ),
    "products": lambda x: (
        torch.einsum("bi,bij,bj->b", x, compute_mass_matrix(x), x)[:, None] + x.cross(x.exp(), -1)
    ),
    "matrix by vector": lambda x: x @ x.new_tensor([1, 2, 3]),
    "solve": lambda x: (
        torch.linalg.solve(compute_mass_matrix(x), x[..., None])[..., 0]
        + compute_mass_matrix(x).inverse()[:, 0]
    ),
    "default limits": lambda x: nn.functional.hardtanh(3 * x) + nn.functional.relu6(9 * x),
    "assignment": assign_in_place,
    "autograd": differentiate_by_autograd,
    "smooth layers": make_network(
        nn.Tanh(), nn.Sigmoid(), nn.SiLU(), nn.GELU(), nn.GELU("tanh"), nn.Softplus(2), nn.LayerNorm(3)
    ),
    "piecewise layers": make_network(nn.ELU(), nn.LeakyReLU(0.2), nn.Hardtanh(), nn.ReLU()),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_trace_has_torchs_values_and_gradients(name):
    tape = Tape(3)
    function = FUNCTIONS[name]
    outputs = record(tape, function, [0.1, 0.2, 0.3])
    x = np.random.default_rng(0).uniform(-1, 1, (50, 3))

    def compute_expected(x):
        return function(torch.tensor(x)).detach().reshape(50, -1).numpy()

    assert Enclosure(tape, outputs).evaluate_points(x) == pytest.approx(compute_expected(x), abs=1e-9)
    gradients = Enclosure(tape, tape.gradient(tape.sum((1.0, output) for output in outputs))).evaluate_points(
        x
    )
    differences = [
        (compute_expected(x + step) - compute_expected(x - step)).sum(1) / 2e-6 for step in 1e-6 * np.eye(3)
    ]
    is_defined = np.isfinite(gradients).all(1)
    assert is_defined.sum() > 4
    assert gradients[is_defined] == pytest.approx(np.transpose(differences)[is_defined], 1e-5, 1e-6)


def write_to_integers(x):
    counts = torch.zeros(x.shape, dtype=torch.int32)
    counts[...] = x
    return counts.double()


def write_to_numpy_memory(x):
    array = np.zeros(x.shape)
    torch.from_numpy(array).copy_(x)
    return torch.tensor(array)


def write_after_export(x):
    buffer = torch.zeros_like(x)
    array = buffer.numpy()
    buffer += x
    return torch.tensor(array)


def read_after_write(x):
    buffer = torch.zeros_like(x)
    view = buffer[0]
    buffer.copy_(x)
    return x * view.tolist()[0]


def write_with_overlap(x):
    y = x.repeat(2, 2)
    y[:, 1:].add_(y[:, :-1])
    return y


def assign_data(x):
    y = torch.zeros_like(x)
    y.data = x
    return y


def run_in_thread(function):
    def call(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, x).result()

    return call


def catch_exceptions(function):
    def call(x):
        try:
            return function(x)
        except Exception:
            return x

    return call


class NumpySine(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return torch.from_numpy(np.sin(x.detach().numpy()))


@torch.library.custom_op("tracing_test::sin", mutates_args=())
def custom_sine(x: torch.Tensor) -> torch.Tensor:
    return 2 * x.sin()


UNSUPPORTED_FUNCTIONS = [
    (lambda x: x.lgamma(), "lgamma"),
    (lambda x: x.sort(-1).values, "sort"),
    (custom_sine, "custom operator"),
    (lambda x: x.round(decimals=2), "decimals"),
    (lambda x: x.div(2, rounding_mode="trunc"), "div_trunc"),
    (lambda x: torch.linalg.solve(compute_mass_matrix(x), x[:, None], left=False), "left=False"),
    (lambda x: x.index_put((torch.tensor([0, 0]),), x[0], accumulate=True), "accumulates"),
    (lambda x: x.gather(-1, x.argmax(-1, keepdim=True)), "indexes by a value"),
    (lambda x: x[x > 0], "indexes by a value"),
    (lambda x: x + 1e-9 * torch.randn(x.shape), "random"),
    (lambda x: nn.functional.dropout(x, 1e-9), "random"),
    (lambda x: x.long() * 1.0, "_to_copy"),
    (write_to_integers, "truncates"),
    (lambda x: torch.zeros(1, 3, dtype=torch.int64).slice_scatter(x), "truncates"),
    (lambda x: x.sum(dtype=torch.int64), "truncates"),
    (lambda x: x.half(), "float16"),
    (lambda x: (x > 0).to(torch.uint8) - 1, "uint8"),
    (lambda x: (x > 0).int() * 2**30 * 4, "overflow"),
    (lambda x: (x > 0).long() // -2, "int64"),
    (lambda x: (x * 1j).real, "complex"),
    (lambda x: x.view(torch.int64).double(), "reinterprets"),
    (lambda x: torch.add(x, x, out=torch.empty(0, dtype=x.dtype)), "out has shape"),
    (write_with_overlap, "overlaps"),
    (lambda x: x if x.sum() > 0 else -x, "torch.where"),
    (lambda x: x * math.sin(x[0, 0]), "torch.where"),
    (lambda x: x if torch.equal(x, -x) else -x, "torch.where"),
    (lambda x: torch.tensor([x[0, 0], x[0, 1]]), "torch.where|cannot trace|outside the trace"),
    (lambda x: x * len(x.nonzero()), "nonzero"),
    (lambda x: torch.tensor(x.tolist()), "by tolist"),
    (lambda x: torch.tensor(x.data.numpy()), "by numpy"),
    (lambda x: torch.tensor(np.asarray(x)), "by __array__"),
    (lambda x: torch.tensor(np.from_dlpack(x)), "by __dlpack__"),
    (lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)), "cannot trace"),
    (lambda x: x * ctypes.c_double.from_address(x.data_ptr()).value, "by data_ptr"),
    (lambda x: x * x.untyped_storage()[0], "by untyped_storage"),
    (lambda x: x * len(str(x)), "by __repr__"),
    (lambda x: pickle.loads(pickle.dumps(x)), "by __reduce_ex__"),
    (lambda x: x.clone().apply_(math.sin), "by apply_"),
    (NumpySine.apply, "by numpy"),
    (read_after_write, "by tolist"),
    (write_to_numpy_memory, "shared outside torch"),
    (write_after_export, "shared outside torch"),
    (assign_data, r"\.data"),
    (lambda x: x.mul_(2), "writes to the state"),
    (run_in_thread(torch.sin), "another thread"),
    (run_in_thread(lambda x: torch.tensor(x.numpy())), "by numpy"),
    (catch_exceptions(lambda x: x * x[0, 0].item()), "torch.where"),
    (catch_exceptions(lambda x: torch.tensor(torch.Tensor.numpy(x))), "by numpy"),
    (catch_exceptions(run_in_thread(torch.sin)), "another thread"),
]


@pytest.mark.parametrize(("function", "cause"), UNSUPPORTED_FUNCTIONS)
def test_an_unsupported_operation_is_named(function, cause):
    with pytest.raises(Unsupported, match=cause):
        record(Tape(3), function, [0.1, 0.2, 0.3])


@pytest.mark.parametrize(
    "function", [lambda x: 0 * x.sqrt(), lambda x: x.log() - x.log(), lambda x: x + torch.empty_like(x)]
)
def test_simplification_keeps_a_function_undefined(function):
    tape = Tape(1)
    point = np.array([[-1.0]])
    assert compute_radius(Enclosure(tape, record(tape, function, [1.0]))(point, point)) == np.inf


def trace_on_unit_box(function):
    system = System(dynamics=lambda x: -x, state_bounds=([-1, -1], [1, 1]))
    return trace_function(function, system, *system.domain, system.goal)


def add_narrow_bump(x):
    """No probe falls on it."""
    return x + torch.exp(-1e12 * (x - 0.3).square().sum(-1, keepdim=True))


class Filter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(2, dtype=torch.float64))

    def forward(self, x):
        self.average.data.mul_(1.0)
        return x - self.average


def make_countdown():
    calls = {"count": 0}

    def compute_drift(x):
        calls["count"] += 1
        return x if calls["count"] > 10_000 else -x

    return compute_drift


def make_rare_glitch(draw):
    return lambda x: x if draw() < 1e-9 else -x


def make_hidden_latch():
    """The state is kept in a library's object, which the search for changed variables does not enter."""
    memory = threading.local()

    def compute_drift(x):
        is_high = (x > 0.999999).any()
        memory.has_tripped = is_high | getattr(memory, "has_tripped", False)
        return torch.where(memory.has_tripped, x, -x)

    return compute_drift


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (Filter(), "stateful"),
        (make_countdown(), "changes 'count'"),
        (make_hidden_latch(), "earlier call"),
        (make_rare_glitch(random.random), "changes 'random'"),
        (make_rare_glitch(np.random.rand), "changes 'np.random'"),
        (make_rare_glitch(np.random.default_rng(0).random), "stateful or random"),
        (lambda x: x * time.perf_counter_ns(), "stateful or random"),
        (lambda x: add_narrow_bump(x) if type(x) is torch.Tensor else x, "argument's type"),
        (lambda x: add_narrow_bump(x) if x.dtype == torch.float32 else x, "how it is called"),
        (lambda x: add_narrow_bump(x) if x.requires_grad else x, "how it is called"),
        (lambda x: x if torch.is_grad_enabled() else -x, "how it is called"),
        (lambda x: -x if x.ndim == 1 else x, "how it is called"),
        (lambda x: x if x.numel() == 2 else add_narrow_bump(x), "how it is called"),
        (lambda x: x + 1e-12 * x.flip(0), "mixes the rows"),
        (lambda x: x * (1 - 2 * (len(x) > 100) * (x.abs() < 1e-6)), "differs from its trace"),
    ],
)
def test_a_function_that_is_not_pure_is_refused(function, cause):
    with pytest.raises(Unsupported, match=cause):
        trace_on_unit_box(function)


def make_cached_gain():
    gains = {}
    return lambda x: x * gains.setdefault(x.dtype, torch.tensor([1.0, 2.0], dtype=x.dtype))


@pytest.mark.parametrize(
    "function",
    [
        make_cached_gain(),
        lambda x: x * torch.from_numpy(np.cumsum(torch.ones(2).numpy())),
        lambda x: x.detach() * x.new_tensor(torch.arange(1, 3).tolist()),
        lambda x: torch.func.grad(lambda y: (y.square() @ x.new_tensor([0.5, 1])).sum())(x),
        lambda x: torch.vmap(lambda a, b: a * b, (-1, 0), -1)(x, x.new_tensor([1, 2])),
        lambda x: torch.inference_mode()(lambda: x.reshape(-1, 2) @ x.new_tensor([1, 2]).diag())(),
    ],
)
def test_constants_may_be_cached_and_read_and_transforms_are_traced(function):
    tape = Tape(2)
    outputs = tape.replay(trace_on_unit_box(function), tape.inputs)
    assert Enclosure(tape, outputs).evaluate_points(np.array([[0.5, -0.25]]))[0] == pytest.approx([0.5, -0.5])


@pytest.mark.slow
def test_a_compiled_function_is_traced_eagerly():
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    tape = Tape(2)
    compiled = torch.compile(lambda x: x.sin() * x, backend=record_graph)
    assert record(tape, compiled, [0.1, 0.2]) == record(tape, lambda x: x.sin() * x, [0.1, 0.2])
    assert not graphs
    compiled(torch.ones(2))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x.sin() * (3 * x + 1).cos().exp(), True),
        (lambda x: (x / 2).sin().square() + (x / 2).tan(), True),
        (lambda x: torch.remainder(x - 1, 2 * math.pi), True),
        (lambda x: torch.atan2(x.sin(), x.cos()), True),
        (lambda x: x, False),
        (lambda x: (x / 2).sin(), False),
        (lambda x: ((x / 2).sin() + 1).square(), False),
        (lambda x: (1.000000001 * x).sin(), False),
        (lambda x: x.square().sin(), False),
        (lambda x: torch.remainder(x, 6.28), False),
    ],
)
def test_periodicity_is_decided_from_the_structure(function, expected):
    tape = Tape(1)
    assert is_periodic(tape, record(tape, function, [0.5]), 0) == expected
