"""Simulating the greedy policy of a cost-to-go, for training data and for validation."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ctrl_rl.dynamics.integrate import advance, replace_rows, sample_diffusion
from ctrl_rl.solvers.hjb.problem import ESCAPE_FACTOR, Problem
from ctrl_rl.solvers.hjb.value import CostToGo


class ClosedLoopStep(NamedTuple):
    """One step of a batch of trajectories. Each field has one row for each trajectory."""

    state: Tensor
    """The state at the start of the step."""
    value: Tensor
    """J at that state."""
    gradient: Tensor
    """∇J at that state."""
    input: Tensor
    """The input that is held during the step."""
    cost: Tensor
    """The cost of the step, discounted to its start, less a control variate for the diffusion."""
    is_active: Tensor
    """False from the step on in which the state escapes or diverges. It is then frozen."""


def _compute_control_variate(
    value: CostToGo, drift_state: Tensor, noisy_state: Tensor, diffusion_columns: Tensor
) -> Tensor:
    """Return J(noisy_state) − E[J], with the expectation expanded to second order about drift_state.

    Args:
        value: The cost-to-go J.
        drift_state: The next state without diffusion, shape (batch_size, state_size).
        noisy_state: The next state with diffusion, with the same shape.
        diffusion_columns: √dt·σᵀ, shape (noise_size, state_size).
    """
    sigma_points = drift_state + torch.cat([diffusion_columns, -diffusion_columns])[:, None]
    values: Tensor = value(torch.cat([torch.stack([drift_state, noisy_state]), sigma_points]))[0]
    return values[1] - values[0] - (values[2:] - values[0]).sum(0) / 2


def iterate_closed_loop(
    problem: Problem,
    value: CostToGo,
    x: Tensor,
    random: torch.Generator,
    seconds: float,
    is_adaptive: bool = True,
    policy: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Iterator[ClosedLoopStep]:
    """Yield steps of `seconds` under a zero-order hold, without end.

    Args:
        problem: The plant and its costs.
        value: The cost-to-go J.
        x: Initial states, shape (batch_size, state_size).
        random: Draws the diffusion increments.
        seconds: The length of a step.
        is_adaptive: If false, each step is one midpoint step, whose adjoint is cheap.
        policy: Maps x and ∇J to the input. The default is the greedy policy.
    """
    system = problem.system
    policy = policy or problem.minimizer
    is_active = torch.ones_like(x[:, 0], dtype=torch.bool)
    half_step_discount = math.exp(-system.discount_rate * seconds / 2)
    while True:
        cost_to_go, gradient = value(x)
        u = policy(x, gradient)
        if is_adaptive:  # A frozen row would have its last step subdivided in every later step.
            active_state = replace_rows(x, ~is_active, system.goal)
            active_input = replace_rows(u, ~is_active, system.trim)
            next_state, cost = advance(
                system, active_state, active_input, seconds, divergence_factor=ESCAPE_FACTOR
            )
        else:
            next_state, cost = advance(system, x, u, seconds, "midpoint", 1)
        cost = half_step_discount * cost
        if system.diffusion is not None:
            noisy_state = next_state + sample_diffusion(system, x, seconds, random)
            columns = x.new_tensor(math.sqrt(seconds) * system.diffusion.T)
            control_variate = _compute_control_variate(value, next_state, noisy_state, columns)
            cost = cost - half_step_discount**2 * control_variate
            next_state = noisy_state
        is_active = is_active & ~problem.has_escaped(next_state) & cost.isfinite()
        yield ClosedLoopStep(x, cost_to_go, gradient, u, cost.where(is_active, 0), is_active)
        x = system.wrap(next_state).where(is_active[:, None], x)
