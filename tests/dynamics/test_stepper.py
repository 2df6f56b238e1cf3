"""The compiled step kernel, against torchdiffeq and against the eager step."""

import math
import pickle
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest
import torch
from torch import nn
from torchdiffeq import odeint

from ctrl_envs.pendulum import pendulum
from ctrl_rl import InputError, System, SystemEnv
from ctrl_rl.compilation.tracing.tape import Op, Tape
from ctrl_rl.dynamics.riccati import get_input_range
from ctrl_rl.dynamics.stepper import SystemStepper
from ctrl_rl.dynamics.tape_interpreter import evaluate_program
from ctrl_rl.tasks.registry import get_registered_tasks, make_task

PERIOD = 0.05
PLANT_MODULES = {f"ctrl_envs.{name}" for name in ("attraction", "exact", "pendulum", "quadrotor", "swingup")}
BUILT_IN_NAMES = [name for name, entry in get_registered_tasks().items() if entry.module in PLANT_MODULES]


class NeuralPlant(nn.Module):
    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        self.network = nn.Sequential(
            nn.Linear(3, width, bias=False),
            nn.Tanh(),
            nn.Linear(width, width, bias=False),
            nn.SiLU(),
            nn.Linear(width, 2, bias=False),
        )

    def forward(self, x, u):
        return 5 * self.network(torch.cat([x, u], -1))


def make_plant(dynamics, state_size=1, **arguments):
    defaults = {
        "state_cost": lambda x: x.square().sum(-1),
        "input_cost": 1,
        "state_bounds": ([-1] * state_size, [1] * state_size),
        "input_bounds": (-1, 1),
        "control_period": PERIOD,
        "episode_seconds": 2,
    }
    return System(dynamics=dynamics, **defaults | arguments)


def make_compiled_stepper(system, **arguments):
    stepper = SystemStepper(system, **arguments)
    assert stepper.is_compiled, stepper.fallback_reason
    return stepper


def sample_states_and_inputs(system, count, factor=1):
    random = np.random.default_rng(1)
    states = system.wrap_array(system.domain.enlarge(factor).sample_uniform(count, random))
    return states, get_input_range(system).sample_uniform(count, random)


@torch.no_grad()
def assert_matches_dopri5(stepper, states, inputs, tolerance):
    system = stepper.system
    u = torch.tensor(inputs)

    def compute_rate(_, augmented):
        x = system.wrap(augmented[:, :-1])
        return torch.cat([system.dynamics(x, u), system.cost_rate(x, u)[:, None]], -1)

    times = torch.tensor([0, system.control_period], dtype=torch.float64)
    initial = torch.tensor(np.pad(states, ((0, 0), (0, 1))))
    expected = odeint(compute_rate, initial, times, method="dopri5", rtol=1e-8, atol=1e-9)[-1].numpy()
    actual = stepper.step(states, inputs)
    assert not actual.terminated.any()
    errors = system.wrap_array(actual.next_states - expected[:, :-1]) / system.scale
    assert np.abs(errors).max() < tolerance
    np.testing.assert_allclose(actual.costs, expected[:, -1], rtol=10 * tolerance)


def assert_matches_eager_step(stepper, states, inputs):
    actual = stepper.step(states, inputs, np.random.default_rng(0))
    expected = SystemStepper(stepper.system, compile=False).step(states, inputs, np.random.default_rng(0))
    np.testing.assert_array_equal(actual.terminated, expected.terminated)
    np.testing.assert_allclose(actual.next_states, expected.next_states, rtol=1e-8, atol=1e-10)
    np.testing.assert_allclose(actual.costs, expected.costs, rtol=1e-8, atol=1e-10)
    return actual


@pytest.mark.parametrize("name", BUILT_IN_NAMES)
def test_a_built_in_plant_matches_dopri5_and_the_eager_step(name):
    system = make_task(name).system
    stepper = make_compiled_stepper(system)
    assert_matches_dopri5(stepper, *sample_states_and_inputs(system, 16), tolerance=2e-4)
    assert_matches_eager_step(stepper, *sample_states_and_inputs(system, 70, factor=3))


@pytest.mark.parametrize(
    ("dynamics", "state_size", "factor"),
    [
        (lambda x, u: torch.stack([x[..., 1], 2000 * (u[..., 0] - x[..., 1])], -1), 2, 1),
        (lambda x, u: 300 * (u - x**3), 1, 1),
        (lambda x, u: u - x**7, 1, 2.9),
    ],
    ids=["stiff at the goal", "stiff away from the goal", "stiff outside the domain"],
)
def test_a_stiff_plant_matches_dopri5_and_the_eager_step(dynamics, state_size, factor):
    stepper = make_compiled_stepper(make_plant(dynamics, state_size))
    states, inputs = sample_states_and_inputs(stepper.system, 70, factor)
    assert_matches_dopri5(stepper, states, inputs, tolerance=2e-3)  # the errors of tens of steps add up
    assert_matches_eager_step(stepper, states, inputs)


@pytest.mark.parametrize(("width", "is_compiled"), [(16, True), (256, False)])
def test_a_network_matches_dopri5_and_a_wide_one_steps_eagerly(width, is_compiled):
    stepper = SystemStepper(make_plant(NeuralPlant(width), 2))
    assert stepper.is_compiled == is_compiled
    assert_matches_dopri5(stepper, *sample_states_and_inputs(stepper.system, 16), tolerance=1e-5)


def test_the_interpreter_computes_every_operation():
    functions = {
        Op.EXP: np.exp,
        Op.LOG: np.log,
        Op.SIN: np.sin,
        Op.COS: np.cos,
        Op.TANH: np.tanh,
        Op.ATAN: np.arctan,
        Op.ERF: np.vectorize(math.erf),
        Op.RELU: lambda a: np.maximum(a, 0),
        Op.STEP: lambda a: a > 0,
        Op.FLOOR: np.floor,
    }
    exponents = (-1, 0.5, -0.5, 1.7, -2)
    tape = Tape(2)
    outputs = [tape.apply(op, 0) for op in functions] + [tape.power(0, exponent) for exponent in exponents]
    outputs += [tape.sum([(2, 0), (-3, 1)], 4), tape.multiply(0, 1), tape.select(tape.exceeds(0, 1), 0, 1)]
    program = tape.pack(outputs)
    assert set(program.ops.tolist()) == set(Op)
    a = np.array([-1.5, 0, 0.3, 2, math.inf, math.nan])
    b = np.linspace(-1, 1, len(a))
    with np.errstate(all="ignore"):
        expected = [function(a) for function in functions.values()] + [a**exponent for exponent in exponents]
        expected += [2 * a - 3 * b + 4, a * b, np.where(a > b, a, b)]
    np.testing.assert_allclose(evaluate_program(program, np.stack([a, b], -1)).T, expected, rtol=1e-14)


@pytest.mark.parametrize(("op", "function"), [(Op.SIN, np.sin), (Op.COS, np.cos), (Op.TANH, np.tanh)])
def test_a_vectorized_function_matches_numpy_at_every_magnitude(op, function):
    random = np.random.default_rng(0)
    magnitudes = np.concatenate(
        [
            10 ** random.uniform(-300, 300, 2000),
            10 ** random.uniform(-3, 6, 20_000),
            math.pi / 2 * np.arange(500),
        ]
    )
    x = np.concatenate([magnitudes, -magnitudes])
    tape = Tape(1)
    actual = evaluate_program(tape.pack([tape.apply(op, 0)]), x[:, None])[:, 0]
    np.testing.assert_allclose(actual, function(x), rtol=2e-15)


def test_a_row_does_not_depend_on_its_batch():
    stepper = make_compiled_stepper(make_plant(lambda x, u: u + x**3 * (4 * x).sin()))
    states, inputs = sample_states_and_inputs(stepper.system, 150, factor=4)
    batch = stepper.step(states, inputs)
    assert 10 < batch.terminated.sum() < 140
    rows = [stepper.step(states[[row]], inputs[[row]]) for row in range(len(states))]
    for actual, expected in zip(batch, zip(*rows, strict=True), strict=True):
        np.testing.assert_array_equal(actual, np.concatenate(expected))


@pytest.mark.parametrize("compile", [True, False])
def test_a_terminated_row_keeps_its_state_and_costs_a_whole_episode(compile):
    """ẋ = x³ leaves the termination bounds from 2.5, and has a pole within the step from 4."""
    stepper = SystemStepper(make_plant(lambda x, u: u + x**3), max_cost=1e4, compile=compile)
    states = np.array([[0.5], [2.5], [4], [0.5], [math.nan]])
    inputs = np.array([[0], [0], [1], [math.nan], [0]])
    output = stepper.step(states, inputs)
    assert output.terminated.tolist() == [False, True, True, True, True]
    np.testing.assert_array_equal(output.next_states[1:], states[1:])
    np.testing.assert_allclose(output.costs[1:], [12.5, 34, math.nan, math.nan])
    assert output.next_states[0, 0] == pytest.approx(0.5 / math.sqrt(1 - 2 * PERIOD * 0.25))


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize(("max_cost", "expected"), [(None, [False, False, False]), (1, [False, True, True])])
def test_max_cost_terminates_a_row_whose_cost_is_large_or_undefined(compile, max_cost, expected):
    system = make_plant(
        lambda x, u: u - x, state_cost=lambda x: -(2 - x).log().sum(-1) * 100 * x.sum(-1) ** 2
    )
    output = SystemStepper(system, max_cost=max_cost, compile=compile).step(
        np.array([[0], [1.9], [2.5]]), np.zeros((3, 1))
    )
    assert output.terminated.tolist() == expected


def test_diffusion_has_the_covariance_of_its_matrix():
    diffusion = np.array([[0.3, 0, 0.1], [-0.2, 0.4, 0]])
    stepper = make_compiled_stepper(make_plant(lambda x, u: u - x, 2, diffusion=diffusion))
    states = np.zeros((20_000, 2))
    inputs = np.zeros((20_000, 1))
    output = stepper.step(states, inputs, np.random.default_rng(0))
    np.testing.assert_allclose(np.cov(output.next_states.T), PERIOD * diffusion @ diffusion.T, rtol=0.06)
    assert not stepper.step(states, inputs).next_states.any()


def test_a_state_where_only_the_trace_is_undefined_advances():
    """The trace of atan2(0, x) divides zero by zero for x < 0."""
    system = make_plant(lambda x, u: u * torch.atan2(x[..., 1:], x[..., :1] + 0.5) - x, 2, diffusion=0.1)
    states = np.array([[0.3, 0.2], [-0.9, 0]])
    output = assert_matches_eager_step(make_compiled_stepper(system), states, np.ones((2, 1)))
    assert not output.terminated.any()


def make_delayed_disturbance():
    calls = []

    def dynamics(x, u):
        calls.append(None)
        return u - x + (1 if len(calls) > 10_000 else 0)

    return dynamics


@pytest.mark.parametrize(
    ("dynamics", "reason"),
    [
        (make_delayed_disturbance(), "stateful"),
        (lambda x, u: u - x * (1 + torch.rand_like(x)), "random"),
        (lambda x, u: u - x if x.abs().max() < 2 else -x, ""),
        (lambda x, u: u - x.mean(0), "differs from its trace"),
        (lambda x, u: u - x.clamp(-1e30, 1e30), "differs from its trace"),
        (lambda x, u: u - 2 * torch.special.i1(x), "i1"),
    ],
    ids=["stateful", "random", "branching", "mixing rows", "cancellation", "unsupported operator"],
)
def test_a_plant_that_its_trace_does_not_represent_steps_eagerly(dynamics, reason):
    system = make_plant(dynamics)
    generator_state = torch.get_rng_state()
    stepper = SystemStepper(system)
    assert torch.get_rng_state().equal(generator_state)
    assert not stepper.is_compiled
    assert reason in stepper.fallback_reason
    assert 0.44 < stepper.step(np.full((2, 1), 0.5), np.zeros((2, 1))).next_states[0, 0] < 0.48


def test_a_changed_parameter_is_read_by_a_new_stepper_and_by_the_next_reset():
    parameters = SimpleNamespace(rate=1.0, gain=torch.ones(1))
    system = make_plant(lambda x, u: parameters.gain * u - parameters.rate * x)
    env = SystemEnv(system)

    def step_from_one():
        env.reset(options={"state": [1]})
        return env.step(np.ones(1))[0][0]

    assert step_from_one() == pytest.approx(1)
    parameters.rate = 2.0
    assert step_from_one() == pytest.approx((1 + math.exp(-2 * PERIOD)) / 2)
    parameters.gain.zero_()
    assert step_from_one() == pytest.approx(math.exp(-2 * PERIOD))
    output = make_compiled_stepper(system).step(np.ones((1, 1)), np.ones((1, 1)))
    assert output.next_states[0, 0] == pytest.approx(math.exp(-2 * PERIOD))


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_any_memory_layout_gives_the_same_new_arrays(compile, dtype):
    stepper = SystemStepper(pendulum(), compile=compile)
    states, inputs = (values.astype(dtype) for values in sample_states_and_inputs(stepper.system, 5))
    expected = stepper.step(states, inputs)
    reversed_states = np.asfortranarray(states)[::-1]
    reversed_states.flags.writeable = False
    actual = stepper.step(reversed_states, inputs[::-1])
    assert actual.next_states.dtype == actual.costs.dtype == dtype
    np.testing.assert_allclose(actual.next_states[::-1], expected.next_states, rtol=1e-6)
    expected.next_states[:] = math.nan
    assert np.isfinite(states).all()


def test_a_pickled_stepper_gives_identical_steps():
    stepper = make_compiled_stepper(pendulum())
    states, inputs = sample_states_and_inputs(stepper.system, 5)
    restored = pickle.loads(cloudpickle.dumps(stepper))
    np.testing.assert_equal(restored.step(states, inputs), stepper.step(states, inputs))


@pytest.mark.parametrize(("state_shape", "input_shape"), [((3, 1), (3, 1)), ((3, 2), (2, 1)), ((2,), (1,))])
def test_a_wrong_shape_is_refused(state_shape, input_shape):
    with pytest.raises(InputError, match="must have the shapes"):
        SystemStepper(pendulum()).step(np.zeros(state_shape), np.zeros(input_shape))
