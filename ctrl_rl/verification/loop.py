"""A closed loop and a Lyapunov candidate, traced onto one tape."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import root
from torch import Tensor
from torch.autograd.functional import jacobian

from ctrl_rl.compilation.tracing.tape import AMBIGUOUS_STEP, Op, Program, Tape
from ctrl_rl.compilation.tracing.tracer import Unsupported
from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.dynamics.system import System
from ctrl_rl.errors import InputError
from ctrl_rl.verification.angles import TURN, wrap_inputs
from ctrl_rl.verification.trace_validation import StateFunction as StateFunction
from ctrl_rl.verification.trace_validation import trace_function

MAX_STATE_SIZE = 12
MAX_ANGLE_ERROR = math.pi * (1 - 1e-9)
"""In radians: just short of where a wrapped angle error jumps."""
FULL_TURN_TOLERANCE = 1e-4
"""In radians. Bounds that span a turn to within this do not limit an angle."""


@dataclass(frozen=True)
class TracedLoop:
    """What a proof is about. The arrays have shape (state_dim,).

    Attributes:
        tape: Has the state as its inputs.
        value: The node of V.
        drift: The node of each component of the closed loop's dx/dt.
        low: The lower corner of the domain.
        high: The upper corner of the domain.
        center: The equilibrium, as nearly as Newton's method finds it.
        is_angle: Which coordinates are wrapped.
    """

    tape: Tape
    value: int
    drift: list[int]
    low: Array
    high: Array
    center: Array
    is_angle: NDArray[np.bool_]

    @property
    def state_size(self) -> int:
        """The dimension of the state."""
        return len(self.low)

    def is_in_domain(self, states: Array) -> NDArray[np.bool_]:
        """Return whether each row of `states`, of shape (batch_size, state_dim), is in the domain."""
        return np.asarray(((self.low <= states) & (states <= self.high)).all(1))

    def has_same_dynamics(self, other: TracedLoop) -> bool:
        """Return whether `other` has the same closed loop, node for node, on the same domain."""
        for name in ("low", "high", "is_angle"):
            if not np.array_equal(getattr(self, name), getattr(other, name)):
                return False
        tape = Tape(self.state_size)
        drifts = [tape.replay(loop.tape.pack(loop.drift), tape.inputs) for loop in (self, other)]
        return drifts[0] == drifts[1]


def check_certifiable(system: System) -> None:
    """Raise InputError if `system` has diffusion or too many states."""
    if system.diffusion is not None:
        raise InputError(
            "A System with diffusion has no region of attraction: its trajectories leave every bounded set. "
            "Certify system.replace(diffusion=None)."
        )
    if system.state_size > MAX_STATE_SIZE:
        raise InputError(
            f"Proofs take up to {MAX_STATE_SIZE} states, and this System has {system.state_size}."
        )


def compute_proof_domain(system: System) -> tuple[Array, Array]:
    """Return the corners of `system.domain`, with each angle within half a turn of the goal."""
    low, high = system.domain
    spans_turn = system.is_angle & (high - low >= TURN - FULL_TURN_TOLERANCE)
    low = np.where(spans_turn, -np.inf, low)
    high = np.where(spans_turn, np.inf, high)
    max_error = np.where(system.is_angle, MAX_ANGLE_ERROR, np.inf)
    return np.maximum(low, system.goal - max_error), np.minimum(high, system.goal + max_error)


def make_closed_loop(system: System, policy: StateFunction | None) -> StateFunction:
    """Return x ↦ dynamics(x, u).

    Args:
        system: The plant.
        policy: Gives u, which is clipped to `input_bounds`. With None, u is u*.
    """

    def compute_drift(x: Tensor) -> Tensor:
        trim = x.new_tensor(system.trim).expand(*x.shape[:-1], -1)
        return system.dynamics(x, trim if policy is None else system.clip(policy(x)))

    return compute_drift


def find_equilibrium(system: System, drift: StateFunction) -> Array:
    """Return the closed loop's equilibrium next to the goal, which a learned policy may miss slightly.

    Args:
        system: Gives the goal, where the search begins.
        drift: The closed loop.
    """

    def compute_drift(x: Tensor) -> Tensor:
        return drift(system.wrap(x[None]))[0]

    result = root(
        lambda x: compute_drift(torch.tensor(x)).numpy(force=True),
        system.goal,
        jac=lambda x: jacobian(compute_drift, torch.tensor(x)).numpy(),
        tol=1e-15,
    )
    return np.asarray(result.x if np.isfinite(result.x).all() else system.goal)


def _merge_programs(value: Program, drift: Program) -> tuple[Tape, int, list[int]]:
    tape = Tape(len(drift.outputs))
    [value_node] = tape.replay(value, tape.inputs)
    return tape, value_node, tape.replay(drift, tape.inputs)


def trace_loop(system: System, lyapunov: StateFunction | Program, policy: StateFunction | None) -> TracedLoop:
    """Trace V and the closed loop, each as a function of the state with its angles wrapped.

    Args:
        system: The plant.
        lyapunov: A torch function, or the program of a stored certificate's V.
        policy: With None, the input is u*.

    Raises:
        Unsupported: One of the two cannot be traced.
    """
    drift = make_closed_loop(system, policy)
    low, high = compute_proof_domain(system)
    center = find_equilibrium(system, drift)

    def trace_named(name: str, function: StateFunction) -> Program:
        try:
            return trace_function(function, system, low, high, center)
        except Unsupported as error:
            raise Unsupported(f"{name} cannot be bounded: {error}") from error

    value_program = lyapunov if isinstance(lyapunov, Program) else trace_named("V", lyapunov)
    drift_program = trace_named("the closed loop", drift)
    is_angle = np.array(system.is_angle)
    return TracedLoop(*_merge_programs(value_program, drift_program), low, high, center, is_angle)


def harden_unverified_loop(loop: TracedLoop) -> TracedLoop:
    """Return `loop`, from a format 1 certificate, with what its program leaves open made explicit.

    That program has one step for >, ≥ and sign, so a tie may have any value, and it does not wrap angles.
    """
    drift = loop.tape.pack(loop.drift)
    drift = drift._replace(numbers=np.where(drift.ops == Op.STEP, AMBIGUOUS_STEP, drift.numbers))
    drift = wrap_inputs(drift, loop.low, loop.high, loop.is_angle)
    value = loop.tape.pack([loop.value])
    return TracedLoop(*_merge_programs(value, drift), loop.low, loop.high, loop.center, loop.is_angle)
