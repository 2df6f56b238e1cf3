"""Tracing a System's functions to programs for the step kernel, and checking those against torch."""

from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor

from ctrl_rl.compilation.tracing.hidden_state import find_changed_variable
from ctrl_rl.compilation.tracing.tape import Node, Op, Program, Tape
from ctrl_rl.compilation.tracing.tracer import Unsupported, trace_call
from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.dynamics.box import Box
from ctrl_rl.dynamics.system import TERMINATION_FACTOR, System
from ctrl_rl.dynamics.tape_interpreter import evaluate_program

MAX_TAPE_COST = 12_000
"""In multiply-adds, with one more for each constant. Torch's matrix products outrun a costlier tape."""
LIBRARY_CALL_COST = 40
"""Of one call of a function such as exp, in multiply-adds."""
LIBRARY_CALL_OPS = frozenset((Op.POWER, Op.EXP, Op.LOG, Op.SIN, Op.COS, Op.TANH, Op.ATAN, Op.ERF))
PROBE_COUNT = 256
FLOAT64_TOLERANCE = 1e-7
FLOAT32_TOLERANCE = 1e-3
"""Both are relative to an output's magnitude plus its median magnitude over the probes."""


class TracedSystem(NamedTuple):
    """A System's functions, with the values that their tensors and globals had when they were traced.

    Attributes:
        rate_program: From the wrapped state and the input, to the drift followed by the state cost.
        input_cost_program: From the state and the input, to the input cost.
        probes: States followed by inputs, shape (PROBE_COUNT, state_size + input_size).
        probe_outputs: Torch's drift, state cost and input cost there, shape (PROBE_COUNT, state_size + 2).
    """

    rate_program: Program
    input_cost_program: Program
    probes: Array
    probe_outputs: Array


class _CostLimitedTape(Tape):
    """Aborts the trace at MAX_TAPE_COST, so that a large network is rejected in bounded time."""

    cost = 0

    @override
    def _add(self, node: Node) -> int:
        node_count = len(self.nodes)
        index = super()._add(node)
        if index == node_count:
            self.cost += LIBRARY_CALL_COST if node.op in LIBRARY_CALL_OPS else max(1, len(node.arguments))
        if self.cost > MAX_TAPE_COST:
            raise Unsupported(f"it costs over {MAX_TAPE_COST:,} operations, so torch evaluates it faster")
        return index


def _compute_outputs(system: System, points: Tensor) -> Tensor:
    """Return the drift, the state cost and the input cost, for rows of states followed by inputs."""
    x = points[:, : system.state_size].clone()
    u = points[:, system.state_size :].clone()
    drift = system.dynamics(x, u)
    state_cost = system.state_cost(x)
    if system.input_size:
        input_cost = system.input_cost(u - u.new_tensor(system.trim))
    else:
        input_cost = torch.zeros_like(state_cost)
    return torch.cat([drift, state_cost[:, None], input_cost[:, None]], -1)


def _sample_probes(system: System) -> Array:
    """Return states in and around the domain, followed by inputs."""
    random = np.random.default_rng(0)
    sampled_boxes = (system.domain, system.domain.enlarge(TERMINATION_FACTOR))
    states = np.concatenate([box.sample_uniform(PROBE_COUNT // 2, random) for box in sampled_boxes])
    low, high = system.input_bounds
    radii = 1 + np.abs(system.trim)
    input_range = Box(
        np.where(np.isinf(low), system.trim - radii, low),
        np.where(np.isinf(high), system.trim + radii, high),
    )
    return np.hstack([system.wrap_array(states), input_range.sample_uniform(PROBE_COUNT, random)])


@np.errstate(invalid="ignore", over="ignore")
def _check_against_torch(traced: TracedSystem, tolerance: float) -> None:
    programs = (traced.rate_program, traced.input_cost_program)
    actual = np.hstack([evaluate_program(program, traced.probes) for program in programs])
    expected = traced.probe_outputs
    is_finite = np.isfinite(expected)
    magnitudes = np.abs(np.where(is_finite, expected, 0))
    is_close = np.abs(actual - expected) <= tolerance * (magnitudes + np.median(magnitudes, 0))
    is_matching = np.where(is_finite, is_close, ~np.isfinite(actual)).all(1)
    if not is_matching.all():
        raise Unsupported(f"it differs from its trace at (x, u) = {traced.probes[is_matching.argmin()]}")


@torch.inference_mode(False)
@torch.no_grad()
def trace_system(system: System) -> TracedSystem:
    """Trace the dynamics and the costs of `system`. Torch's global generator is left as it was.

    Raises:
        Unsupported: A function cannot be traced, is stateful or random, differs from its trace at a probe, or
            is too large to gain from tracing.
    """

    def compute_outputs(points: Tensor) -> Tensor:
        return _compute_outputs(system, points)

    probes = _sample_probes(system)
    example = torch.tensor(probes[:1])
    tape = _CostLimitedTape(probes.shape[1])
    with torch.random.fork_rng(devices=[]):
        try:
            probe_outputs = compute_outputs(torch.tensor(probes)).numpy()
            compute_outputs(example)  # this call may fill caches, which is not a change of state
            changed_variable = find_changed_variable(compute_outputs, example)
        except Exception as error:
            raise Unsupported(f"it raises {type(error).__name__} at a probe: {error}") from error
        if changed_variable is not None:
            raise Unsupported(f"it is stateful or random: a call changes {changed_variable!r}")
        trace = trace_call(tape, compute_outputs, example, is_opaque=True)
    traced = TracedSystem(tape.pack(trace.outputs[:-1]), tape.pack(trace.outputs[-1:]), probes, probe_outputs)
    _check_against_torch(traced, FLOAT32_TOLERANCE if trace.uses_float32 else FLOAT64_TOLERANCE)
    return traced


@torch.no_grad()
def is_trace_current(system: System, traced: TracedSystem) -> bool:
    """Return whether the functions of `system` still give exactly the outputs in `traced` at its probes."""
    outputs = _compute_outputs(system, torch.tensor(traced.probes)).numpy()
    return np.array_equal(outputs, traced.probe_outputs, equal_nan=True)
