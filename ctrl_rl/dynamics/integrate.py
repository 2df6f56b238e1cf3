"""Simulating a System: batched, differentiable, and on the device of its states."""

# System imports this module. Without string annotations, inspect.signature(simulate) would fail.
from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torchdiffeq import odeint

from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.dynamics.runge_kutta import (
    DIVERGENCE_FACTOR,
    compute_rate,
    count_substeps,
    integrate_adaptive,
    integrate_fixed,
    take_step,
    take_torchdiffeq_step,
)
from ctrl_rl.errors import InputError
from ctrl_rl.memory import check_memory_fits

if TYPE_CHECKING:
    from ctrl_rl.dynamics.system import System

MAX_PERIODS = 10_000_000

Policy = Callable[[Tensor], Tensor]


def _split_state_and_cost(system: System, end: Tensor, u: Tensor, seconds: float) -> tuple[Tensor, Tensor]:
    return end[..., :-1], end[..., -1] + seconds * system.input_cost(u - u.new_tensor(system.trim))


def _integrate_with_torchdiffeq(
    system: System, x: Tensor, u: Tensor, seconds: float, method: str, substeps: int
) -> Tensor:
    times = torch.linspace(0, seconds, substeps + 1, dtype=x.dtype, device=x.device)
    try:
        states: Tensor = odeint(lambda _, y: compute_rate(system, y, u), pad(x, (0, 1)), times, method=method)
    except ValueError as error:
        if "Invalid method" not in str(error):
            raise
        raise InputError(f"method must name one of torchdiffeq's solvers. {error}") from None
    return states[-1]


def replace_rows(values: Tensor, is_replaced: Tensor, replacement: Array) -> Tensor:
    """Return `values` of shape (..., k), with the vector `replacement` wherever `is_replaced` is true."""
    return torch.where(is_replaced[..., None], values.new_tensor(replacement), values)


def advance(
    system: System,
    x: Tensor,
    u: Tensor,
    seconds: float,
    method: str | None = None,
    substeps: int | None = None,
    *,
    divergence_factor: float = DIVERGENCE_FACTOR,
) -> tuple[Tensor, Tensor]:
    """Integrate the drift and the cost rate under a zero-order hold.

    Args:
        system: The plant.
        x: States, shape (..., state_size).
        u: Inputs, shape (..., input_size).
        seconds: The duration of the hold.
        method: One of torchdiffeq's solvers. With "rk4", each row has its own step size. None takes the steps
            of "rk4" without the overhead of torchdiffeq's calls.
        substeps: Take this many equal steps, with no error control and no detection of divergence.
        divergence_factor: A row that needs shorter steps is abandoned as diverged once it is outside the
            domain enlarged by this factor.

    Returns:
        The next states, unwrapped and without diffusion, and the costs, shape (...). A row that diverges
        has the state NaN and the cost infinity, and affects no other row's value or gradient.
    """
    if substeps is not None:
        end = _integrate_with_torchdiffeq(system, x, u, seconds, method or "rk4", substeps)
        return _split_state_and_cost(system, end, u, seconds)
    batch_shape = x.shape[:-1]
    states = x.reshape(-1, system.state_size)
    inputs = u.expand(*batch_shape, system.input_size).reshape(len(states), system.input_size)
    step_function = take_torchdiffeq_step if method == "rk4" else take_step
    end, diverged = integrate_adaptive(
        system, pad(states, (0, 1)), inputs, seconds, divergence_factor, step_function
    )
    has_diverged = bool(diverged.any())
    if has_diverged:
        states = replace_rows(states, diverged, system.goal)
        inputs = replace_rows(inputs, diverged, system.trim)
    if method is not None and method != "rk4":
        substep_count = count_substeps(system, seconds)
        end = _integrate_with_torchdiffeq(system, states, inputs, seconds, method, substep_count)
    next_states, costs = _split_state_and_cost(system, end, inputs, seconds)
    if has_diverged:
        next_states = next_states.masked_fill(diverged[:, None], math.nan)
        costs = costs.masked_fill(diverged, math.inf)
    return next_states.reshape(x.shape), costs.reshape(batch_shape)


def advance_traceably(system: System, x: Tensor, u: Tensor, seconds: float) -> tuple[Tensor, Tensor, Tensor]:
    """Take the equal substeps of `advance` on a flat batch, without reading any value in Python.

    Returns:
        The next states, the costs and the error ratios. A row equals that of `advance` if its ratio is <= 1.
    """
    end, error_ratio = integrate_fixed(system, pad(x, (0, 1)), u, seconds)
    return *_split_state_and_cost(system, end, u, seconds), error_ratio


def sample_diffusion(system: System, x: Tensor, seconds: float, random: torch.Generator) -> Tensor:
    """Return Euler–Maruyama increments over `seconds`, drawn with `random`, in the shape of `x`."""
    if system.diffusion is None:
        return torch.zeros_like(x)
    shape = *x.shape[:-1], system.diffusion.shape[1]
    normal = torch.randn(shape, generator=random, dtype=x.dtype, device=x.device)
    return compute_diffusion_increment(system.diffusion, normal, seconds)


def compute_diffusion_increment[Samples: (Tensor, Array)](
    diffusion: Array, normal: Samples, seconds: float
) -> Samples:
    """Return the Euler–Maruyama increments, shape (..., state_size).

    Args:
        diffusion: σ, shape (state_size, noise_size).
        normal: Standard normal samples, as a tensor or an array of shape (..., noise_size).
        seconds: The duration of the step.
    """
    factor = math.sqrt(seconds) * diffusion.T
    if isinstance(normal, np.ndarray):
        return normal @ factor
    return normal @ normal.new_tensor(factor)


class Trajectory(NamedTuple):
    """The result of `simulate`. Time is the first axis, and the batch shape of the initial states follows.

    Attributes:
        times: In seconds, shape (period_count + 1,).
        states: Shape (period_count + 1, ..., state_size). NaN from the time at which a row diverges.
        inputs: Each is held until the next time, shape (period_count, ..., input_size). NaN once a row has
            diverged.
        cost: The total, discounted at the system's rate, shape (...). Infinite for a row that diverges.
    """

    times: Tensor
    states: Tensor
    inputs: Tensor
    cost: Tensor

    @property
    def diverged(self) -> Tensor:
        """Whether each row diverged: its state left all bounds, or dynamics or policy was not finite."""
        return self.states[-1].isnan().any(-1)


def _evaluate_policy(system: System, policy: Policy | None, x: Tensor) -> Tensor:
    """Return the unclipped inputs, with NaN for each row that the policy refuses with an InputError."""
    expected_shape = *x.shape[:-1], system.input_size
    if policy is None:
        return x.new_tensor(system.trim).expand(expected_shape)

    def evaluate(states: Tensor) -> Tensor:
        return torch.as_tensor(policy(states)).to(x)

    def evaluate_rows(is_selected: Tensor) -> Tensor:
        """Bisect to isolate the refused rows. The batch keeps its shape, which a Controller may need."""
        try:
            return evaluate(replace_rows(x, ~is_selected, system.goal))
        except InputError:
            if (selected_count := int(is_selected.sum())) == 1:
                return x.new_full(expected_shape, math.nan)
        ranks = is_selected.flatten().cumsum(0).view_as(is_selected)
        is_first_half = is_selected & (ranks <= selected_count // 2)
        second_half = evaluate_rows(is_selected & ~is_first_half)
        return evaluate_rows(is_first_half).where(is_first_half[..., None], second_half)

    try:
        u = evaluate(x)
    except InputError:
        evaluate(x.new_tensor(system.goal).repeat(*x.shape[:-1], 1))  # raises if no row is the cause
        u = evaluate_rows(torch.ones_like(x[..., 0], dtype=torch.bool))
    if u.shape != expected_shape:
        raise InputError(f"policy returned shape {tuple(u.shape)} where {expected_shape} was expected.")
    return u


def simulate(
    system: System,
    policy: Policy | None,
    starts: Tensor,
    seconds: float,
    *,
    control_period: float | None = None,
    method: str = "rk4",
    seed: int = 0,
) -> Trajectory:
    """Simulate the closed loop, with each input clipped to its bounds and held for a control period.

    Args:
        system: The plant.
        policy: Maps states to inputs, shape (..., input_size).
            It may be a `Controller`. None applies u*.
        starts: Initial states, shape (..., state_size). They set the precision and the device.
        seconds: The duration. The last period is shortened to end there.
        control_period: In seconds. The default is the system's.
        method: One of torchdiffeq's solvers. With "rk4", each row has its own step size.
        seed: Seeds the diffusion.

    Returns:
        The trajectory. Its `diverged` marks the rows that diverged, which do not affect the others.

    Raises:
        InputError: An argument is invalid, `policy` returns another shape, or the result exceeds the memory.
    """
    x = torch.as_tensor(starts)
    x = x if x.is_floating_point() else x.float()
    period = system.control_period if control_period is None else control_period
    if x.shape[-1:] != (system.state_size,):
        raise InputError(f"starts has shape {tuple(x.shape)}, but must end in {system.state_size}.")
    if not (period > 0 and seconds > 0 and seconds <= MAX_PERIODS * period):
        raise InputError(
            f"seconds and control_period must be positive, with at most {MAX_PERIODS:,} periods."
        )
    if x.is_cpu:
        bytes_per_period = x[..., 0].numel() * (system.state_size + system.input_size) * x.element_size()
        # The lists of steps and their stacked copies exist at the same time.
        check_memory_fits(
            {"the trajectories, by starts and seconds": 2 * seconds / period * bytes_per_period}
        )
    random = torch.Generator(x.device).manual_seed(seed)
    period_count = max(1, math.ceil(round(seconds / period, 9)))
    times = torch.arange(period_count + 1, dtype=torch.float64) * period
    times[-1] = seconds

    # A diverged row continues from the goal, so that no NaN reaches the policy or the others' gradients.
    diverged = system.is_outside_domain(x, DIVERGENCE_FACTOR)
    x = system.wrap(replace_rows(x, diverged, system.goal))
    states = [x.masked_fill(diverged[..., None], math.nan)]
    inputs = []
    total_cost = torch.zeros_like(x[..., 0])
    for time, duration in zip(times.tolist(), times.diff().tolist(), strict=False):
        u = system.clip(_evaluate_policy(system, policy, x))
        inputs.append(u.masked_fill(diverged[..., None], math.nan))
        x, cost = advance(system, x, u, duration, method)
        diverged = diverged | system.is_outside_domain(x, DIVERGENCE_FACTOR)
        if system.diffusion is not None:
            x = x + sample_diffusion(system, x, duration, random)
        x = system.wrap(replace_rows(x, diverged, system.goal))
        states.append(x.masked_fill(diverged[..., None], math.nan))
        total_cost = total_cost + math.exp(-system.discount_rate * (time + duration / 2)) * cost
    total_cost = total_cost.masked_fill(diverged, math.inf)
    return Trajectory(times.to(x), torch.stack(states), torch.stack(inputs), total_cost)
