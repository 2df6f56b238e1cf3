"""Stepping a System by one control period on numpy arrays, for training, evaluation and SystemEnv."""

import logging
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ctrl_rl.compilation.tracing.tracer import Unsupported
from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.dynamics.box import Box
from ctrl_rl.dynamics.integrate import advance, compute_diffusion_increment
from ctrl_rl.dynamics.runge_kutta import count_substeps
from ctrl_rl.dynamics.step_kernel import KernelSettings, RowStatus, step_rows
from ctrl_rl.dynamics.system import System
from ctrl_rl.dynamics.tracing import TracedSystem, is_trace_current, trace_system
from ctrl_rl.errors import InputError

EPISODE_DIVERGENCE_FACTOR = 10.0
"""Within a control period, a subdivided row is abandoned outside the domain enlarged by this factor."""

FloatArray = NDArray[np.floating[Any]]

logger = logging.getLogger("ctrl_rl")


class StepOutput(NamedTuple):
    """The result of one control period.

    Attributes:
        next_states: Wrapped, shape (batch_size, state_size). A terminated row keeps its initial state.
        costs: The integrals of the cost rate, shape (batch_size,). A terminated row costs its initial cost
            rate for a whole episode, since an early end would otherwise be rewarded.
        terminated: Whether each row left the termination bounds or diverged, shape (batch_size,).
    """

    next_states: FloatArray
    costs: FloatArray
    terminated: NDArray[np.bool_]


def apply_termination(
    system: System,
    state: Tensor,
    u: Tensor,
    next_state: Tensor,
    cost: Tensor,
    *,
    max_cost: float | None = None,
    bounds: Box | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the fields of a `StepOutput` as tensors, without reading any value in Python.

    Args:
        system: The plant.
        state: The states before the step, shape (batch_size, state_size).
        u: The inputs, shape (batch_size, input_size).
        next_state: The integrated states, with diffusion and unwrapped, shape (batch_size, state_size).
        cost: The integrated costs, shape (batch_size,).
        max_cost: A row terminates unless its cost is below this. With None, the cost may be anything.
        bounds: A row terminates if it ends outside this box. The default is `system.termination_bounds`.
    """
    next_state = system.wrap(next_state)
    terminated = ~(bounds or system.termination_bounds).contains(next_state)
    if max_cost is not None:
        terminated = terminated | ~(cost < max_cost)
    cost = torch.where(terminated, system.cost_rate(state, u) * system.episode_seconds, cost)
    return torch.where(terminated[:, None], state, next_state), cost, terminated


class SystemStepper:
    """Integrates a batch of states under zero-order hold, with a step size for each row.

    The constructor traces the plant, which freezes the tensors and globals that its functions read until
    `refresh`. Steps then run in one compiled kernel, in float64. A plant that cannot be traced, or that is
    too large to gain from it, steps by the same scheme in eager torch, in the precision of the states.

    Args:
        system: The plant.
        seconds: The duration of a step. The default is the system's control period.
        max_cost: A row terminates unless its cost is below this. With None, the cost may be anything.
        bounds: A row terminates if it ends outside this box. The default is `system.termination_bounds`.
        divergence_factor: A row that needs shorter steps is abandoned outside the domain enlarged by this.
        compile: Whether to use the compiled kernel where possible.

    Attributes:
        fallback_reason: Why the plant steps in eager torch, or None if it steps by the kernel.
    """

    def __init__(
        self,
        system: System,
        seconds: float | None = None,
        *,
        max_cost: float | None = None,
        bounds: Box | None = None,
        divergence_factor: float = EPISODE_DIVERGENCE_FACTOR,
        compile: bool = True,
    ) -> None:
        self.system = system
        self.fallback_reason: str | None = "compile is False"
        self._bounds = bounds or system.termination_bounds
        self._max_cost = max_cost
        self._divergence_factor = divergence_factor
        seconds = system.control_period if seconds is None else seconds
        divergence_bounds = system.enlarge_domain(divergence_factor)
        self._settings = KernelSettings(
            seconds=float(seconds),
            substep_count=count_substeps(system, seconds),
            termination_seconds=float(system.episode_seconds),
            limits_cost=max_cost is not None,
            max_cost=math.inf if max_cost is None else float(max_cost),
            is_angle=np.array(system.is_angle),
            goal=system.goal,
            scale=system.scale,
            termination_low=self._bounds.low,
            termination_high=self._bounds.high,
            divergence_low=divergence_bounds.low,
            divergence_high=divergence_bounds.high,
        )
        self._no_increments = np.empty((0, system.state_size))
        self._traced = self._trace() if compile else None

    @property
    def is_compiled(self) -> bool:
        """Whether steps run in the compiled kernel."""
        return self._traced is not None

    def refresh(self) -> None:
        """Trace the plant again if its functions no longer give the outputs that they gave when traced."""
        if self._traced is not None and not is_trace_current(self.system, self._traced):
            self._traced = self._trace()

    def step(
        self, states: FloatArray, inputs: FloatArray, random: np.random.Generator | None = None
    ) -> StepOutput:
        """Advance each row by one step. The results are new arrays, in the dtype of `states`.

        Args:
            states: In float32 or float64, shape (batch_size, state_size).
            inputs: Shape (batch_size, input_size). They are not clipped.
            random: Draws the diffusion increments. With None, there is no diffusion.

        Raises:
            InputError: `states` or `inputs` has another shape.
        """
        system = self.system
        batch_size = len(states)
        if states.shape != (batch_size, system.state_size) or inputs.shape != (batch_size, system.input_size):
            raise InputError(
                f"states and inputs must have the shapes (batch_size, {system.state_size}) and "
                f"(batch_size, {system.input_size}), got {states.shape} and {inputs.shape}."
            )
        increments = self._no_increments
        if system.diffusion is not None and random is not None:
            normal = random.standard_normal((batch_size, system.diffusion.shape[1]))
            increments = compute_diffusion_increment(system.diffusion, normal, self._settings.seconds)
        if self._traced is None:
            return self._step_eagerly(states, inputs, increments)

        # Copies are writable and contiguous, so numba compiles one signature.
        next_states = np.array(states, np.float64, order="C")
        costs = np.empty(batch_size)
        statuses = np.empty(batch_size, np.uint8)
        undefined_count = step_rows(
            tuple(self._traced.rate_program),
            tuple(self._traced.input_cost_program),
            tuple(self._settings),
            next_states,
            np.array(inputs, np.float64, order="C"),
            increments,
            costs,
            statuses,
        )
        terminated = statuses.astype(np.bool_)
        if undefined_count:
            rows = np.flatnonzero(statuses == RowStatus.UNDEFINED)
            row_increments = increments[rows] if len(increments) else increments
            output = self._step_eagerly(states[rows], inputs[rows], row_increments)
            next_states[rows], costs[rows], terminated[rows] = output
        with np.errstate(over="ignore"):
            return StepOutput(next_states.astype(states.dtype), costs.astype(states.dtype), terminated)

    def _trace(self) -> TracedSystem | None:
        try:
            traced = trace_system(self.system)
        except Unsupported as error:
            self.fallback_reason = str(error)
            logger.info("The plant steps in eager torch, because %s.", error)
            return None
        self.fallback_reason = None
        return traced

    @torch.no_grad()
    def _step_eagerly(self, states: FloatArray, inputs: FloatArray, increments: Array) -> StepOutput:
        system = self.system
        state = torch.from_numpy(np.array(states, order="C"))
        u = torch.from_numpy(np.array(inputs, states.dtype, order="C"))
        next_state, cost = advance(
            system, state, u, self._settings.seconds, divergence_factor=self._divergence_factor
        )
        if len(increments):
            next_state = next_state + next_state.new_tensor(increments)
        next_state, cost, terminated = apply_termination(
            system, state, u, next_state, cost, max_cost=self._max_cost, bounds=self._bounds
        )
        return StepOutput(next_state.numpy(), cost.numpy(), terminated.numpy())
