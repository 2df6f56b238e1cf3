"""Tracing a function, and checking that the trace is the function however that is called."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ctrl_rl.compilation.tracing.hidden_state import find_changed_variable
from ctrl_rl.compilation.tracing.tape import Op, Program, Tape
from ctrl_rl.compilation.tracing.tracer import Unsupported, trace_call
from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.dynamics.system import System
from ctrl_rl.verification.angles import wrap_inputs
from ctrl_rl.verification.bounds.enclosure import Enclosure, compute_radius

StateFunction = Callable[[Tensor], Tensor]

UNIFORM_PROBE_COUNT = 1024
PROBE_SCALES = 10.0 ** -np.arange(0.5, 9, 0.5)
"""Distances of the probes from the equilibrium, as fractions of the state domain."""
RANDOM_DIRECTION_COUNT = 8
SMALL_BATCH_SIZES = (1, 3, 7, 32)


class Tolerance(NamedTuple):
    """Factors on the three terms of the difference that rounding may cause at a probe.

    Attributes:
        radius: On the radius of the bounds there, which is a running error bound for 2⁻⁴⁰ per operation.
        value: On the output's magnitude there.
        typical_value: On the output's median magnitude over all probes.
    """

    radius: float
    value: float
    typical_value: float


FLOAT64_TOLERANCE = Tolerance(16.0, 1e-9, 1e-9)
FLOAT32_TOLERANCE = Tolerance(2.0**22, 1e-3, 1e-5)


class CallVariant(NamedTuple):
    """A way of calling the function other than with one row in float64, which the proof is about."""

    description: str
    batch_shape: tuple[int, ...]
    dtype: torch.dtype
    uses_autograd: bool


CALL_VARIANTS = (
    CallVariant("two states in float32 that require gradients", (2,), torch.float32, True),
    CallVariant("an unbatched state under no_grad", (), torch.float64, False),
)


def _make_probes(low: Array, high: Array, center: Array) -> Array:
    """Return states near `center`, nearest last, after uniform ones. Those on its axes test the Jacobian."""
    random = np.random.default_rng(0)
    size = len(low)
    directions = np.vstack(
        [np.eye(size), -np.eye(size), random.uniform(-1, 1, (RANDOM_DIRECTION_COUNT, size))]
    )
    nearby = center + (PROBE_SCALES[:, None, None] * directions * (high - low)).reshape(-1, size)
    return np.vstack([random.uniform(low, high, (UNIFORM_PROBE_COUNT, size)), nearby, center]).clip(low, high)


def _evaluate_program(program: Program, states: Tensor) -> Array:
    tape = Tape(states.shape[1])
    return Enclosure(tape, tape.replay(program, tape.inputs))(states.numpy(), states.numpy())


def _count_nonlinear_operations(program: Program) -> Counter[int]:
    return Counter(op for op in program.ops.tolist() if op >= Op.POWER)


def _find_mismatches(models: Array, values: Array, tolerance: Tolerance) -> NDArray[np.intp]:
    """Return the rows at which both the Taylor models and the values are finite, and they differ."""
    is_finite = np.isfinite(values)
    magnitudes = np.abs(np.where(is_finite, values, 0))
    allowed = tolerance.radius * compute_radius(models) + tolerance.value * magnitudes
    allowed += tolerance.typical_value * np.median(magnitudes, 0)
    return np.flatnonzero((is_finite & (np.abs(models[..., 0] - values) > allowed)).any(1))


def _trace_rows(function: StateFunction, x: Tensor, is_opaque: bool) -> tuple[list[Program], bool]:
    """Return a program for each state in `x`, and whether the function rounds to float32."""
    size = x.shape[-1]
    tape = Tape(x.numel())
    trace = trace_call(tape, function, x, is_opaque)
    programs = []
    for row, outputs in enumerate(np.reshape(trace.outputs, (x.numel() // size, -1)).tolist()):
        if any(node // size != row for node in tape.find_dependencies(outputs) if node < x.numel()):
            raise Unsupported("it mixes the rows of a batch")
        row_tape = Tape(size)
        programs.append(
            row_tape.pack(row_tape.replay(tape.pack(outputs), row_tape.inputs * (x.numel() // size)))
        )
    return programs, trace.uses_float32


def _check_stateless(function: StateFunction, states: Tensor) -> None:
    first_output = function(states[:1].clone()).detach().clone()  # this call may fill caches of constants
    if (variable := find_changed_variable(function, states[1:2].clone())) is not None:
        raise Unsupported(f"it is stateful or random: a call changes {variable!r}")
    if not torch.allclose(first_output, function(states[:1].clone()), rtol=0, atol=0, equal_nan=True):
        raise Unsupported("it is stateful or random: two calls with one state give different results")


def _check_variant(
    function: StateFunction, variant: CallVariant, program: Program, states: Tensor, models: Array
) -> None:
    x = states[:2] if variant.batch_shape else states[0]
    x = x.to(variant.dtype, copy=True).requires_grad_(variant.uses_autograd)
    with torch.set_grad_enabled(variant.uses_autograd):
        try:
            output_size = function(x.clone()).numel()
        except Exception:  # a function that cannot be called so has no other behavior there
            return
        if output_size != len(program.outputs) * x[..., 0].numel():
            return
        row_programs, _ = _trace_rows(function, x, is_opaque=False)
    for row_program in row_programs:
        values = _evaluate_program(row_program, states)[..., 0]
        has_same_operations = _count_nonlinear_operations(row_program) == _count_nonlinear_operations(program)
        if not has_same_operations or len(_find_mismatches(models, values, FLOAT32_TOLERANCE)):
            raise Unsupported(
                f"it branches on how it is called: with {variant.description}, it is another function than "
                "with a batch of one state in float64"
            )


def _check_values(function: StateFunction, states: Tensor, models: Array, uses_float32: bool) -> None:
    batches = [np.arange(len(states))]
    batches += [
        np.linspace(len(states) - 1, UNIFORM_PROBE_COUNT, size, dtype=int) for size in SMALL_BATCH_SIZES
    ]
    values = np.vstack([function(states[rows]).numpy(force=True).reshape(len(rows), -1) for rows in batches])
    rows = np.concatenate(batches)
    tolerance = FLOAT32_TOLERANCE if uses_float32 else FLOAT64_TOLERANCE
    mismatches = _find_mismatches(models[rows], values, tolerance)
    if not (len(mismatches) or uses_float32):  # float32 may overflow where real arithmetic is defined
        mismatches = np.flatnonzero((np.isnan(values) & np.isfinite(compute_radius(models[rows]))).any(1))
    if len(mismatches):
        row = rows[mismatches[0]]
        raise Unsupported(
            f"it differs from its trace at x = {states[row].numpy()}, where it returns "
            f"{values[mismatches[0]]} and the trace {models[row, :, 0]}"
        )


@np.errstate(all="ignore")
@torch.inference_mode(False)
def trace_function(
    function: StateFunction, system: System, low: Array, high: Array, center: Array
) -> Program:
    """Return the program of x ↦ function(system.wrap(x)), for states from `low` to `high`.

    Args:
        function: Maps states of shape (batch_size, state_dim) to one row of outputs each.
        system: Wraps the angles.
        low: The lower corner of the domain, shape (state_dim,).
        high: Its upper corner.
        center: The equilibrium, near which the program is compared with the function most densely.

    Raises:
        Unsupported: The function cannot be traced, or is not a pure function of each state.
    """
    probes = torch.tensor(_make_probes(low, high, center))
    states = system.wrap(probes)
    _check_stateless(function, states)
    [program], uses_float32 = _trace_rows(function, states[:1], is_opaque=True)
    [plain_program], _ = _trace_rows(function, states[-1:], is_opaque=False)
    if any(a.tobytes() != b.tobytes() for a, b in zip(program, plain_program, strict=True)):
        raise Unsupported("two traces of it differ: it is stateful, or branches on its argument's type")
    models = _evaluate_program(program, states)
    for variant in CALL_VARIANTS:
        _check_variant(function, variant, program, states, models)
    wrapped_program = wrap_inputs(program, low, high, np.array(system.is_angle))
    _check_values(function, states, _evaluate_program(wrapped_program, probes), uses_float32)
    return wrapped_program
