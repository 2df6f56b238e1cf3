"""Backends for a System. Its state is the observation, so they store none of their own."""

from collections.abc import Callable
from typing import override

import numpy as np
import torch
from torch import Tensor

from ctrl_rl.dynamics.integrate import advance, advance_traceably, compute_diffusion_increment
from ctrl_rl.dynamics.riccati import get_input_range
from ctrl_rl.dynamics.stepper import EPISODE_DIVERGENCE_FACTOR, SystemStepper, apply_termination
from ctrl_rl.dynamics.system import TERMINATION_FACTOR, System
from ctrl_rl.tasks.backends.base import Backend, Compiler, StepResult
from ctrl_rl.tasks.env_batch import Array, EnvBatch, HostBatch
from ctrl_rl.tasks.faults import MAX_MAGNITUDE

PROBE_COUNT = 4096
MAX_PROBED_ERROR_RATIO = 10.0
"""If equal substeps exceed the integrator's tolerance by more on any probe, steps are subdivided."""
MAX_ERROR_RATIO = 1000.0
"""Where steps are not subdivided, an env that exceeds the tolerance by more has diverged."""


class HostOdeBackend(Backend[HostBatch]):
    """Steps a System with its compiled kernel."""

    def __init__(self, system: System, batch: HostBatch) -> None:
        super().__init__(batch)
        self._system = system
        self._state_size = system.state_size
        self._stepper = SystemStepper(system, max_cost=MAX_MAGNITUDE)

    @override
    def step(self, action: Array) -> StepResult:
        states = self.batch.observation[:, : self._state_size]
        inputs = action.astype(np.float32, copy=False)
        next_states, costs, terminated = self._stepper.step(states, inputs, self.batch.random)
        return StepResult(next_states, -costs, terminated)

    @override
    def reset(self, selection: Array) -> Array:
        return self._system.sample_initial_states(len(selection), self.batch.random)


class DeviceOdeBackend(Backend[EnvBatch]):
    """Steps a System in torch, by one function of tensors that may be compiled and takes equal substeps.

    Only for a plant that needs shorter steps somewhere are the error estimates read back, so that the
    inaccurate rows can be integrated again.
    """

    def __init__(self, system: System, batch: EnvBatch) -> None:
        super().__init__(batch)
        self._system = system
        self._initial_state_bounds = batch.from_numpy(system.initial_state_bounds, torch.float32)
        self._noise_size = 0 if system.diffusion is None else system.diffusion.shape[1]
        self._subdivides = _needs_subdivision(system)
        self._transition: Callable[..., Tensor] = self._compute_transition
        self._next_initial_states: Tensor | None = None

    @override
    def compile_step(self, compiler: Compiler) -> None:
        self._transition = compiler(self._compute_transition)

    @override
    def step(self, action: Tensor) -> StepResult:
        state_size = self._system.state_size
        state = self.batch.observation[:, :state_size]
        normal = self.batch.sample_normal(1, len(state), self._noise_size)
        packed = self._transition(state, action, normal, self._sample_uniform())
        outcome, self._next_initial_states, error_ratio = packed.split([state_size + 2, state_size, 1], 1)
        error_ratio = error_ratio[:, 0]
        diverged = None
        if not self._subdivides:
            diverged = error_ratio > MAX_ERROR_RATIO
        elif len(rows := (~(error_ratio <= 1)).nonzero()[:, 0]):
            corrected = self._step_adaptively(state[rows], action[rows], normal[rows])
            outcome = outcome.index_copy(0, rows, corrected)
        reward, terminated = outcome[:, state_size:].unbind(1)
        return StepResult(outcome[:, :state_size], reward, terminated > 0, diverged=diverged)

    @override
    def reset(self, selection: Tensor) -> Tensor:
        if self._next_initial_states is None:
            return self._make_initial_states(self._sample_uniform())
        return self._next_initial_states

    def _sample_uniform(self) -> Tensor:
        uniform: Tensor = self.batch.sample_uniform(0, 1, self.batch.num_envs, self._system.state_size)
        return uniform

    def _make_initial_states(self, uniform: Tensor) -> Tensor:
        low, high = self._initial_state_bounds
        return self._system.wrap(low.lerp(high, uniform))

    @torch.no_grad()
    def _compute_transition(self, state: Tensor, u: Tensor, normal: Tensor, uniform: Tensor) -> Tensor:
        """Return the columns of `_finish_step`, then initial states for resets, then the error ratio."""
        system = self._system
        next_state, cost, error_ratio = advance_traceably(system, state, u, system.control_period)
        outcome = self._finish_step(state, u, normal, next_state, cost)
        return torch.cat([outcome, self._make_initial_states(uniform), error_ratio[:, None]], 1)

    @torch.no_grad()
    def _step_adaptively(self, state: Tensor, u: Tensor, normal: Tensor) -> Tensor:
        system = self._system
        next_state, cost = advance(
            system, state, u, system.control_period, divergence_factor=EPISODE_DIVERGENCE_FACTOR
        )
        return self._finish_step(state, u, normal, next_state, cost)

    def _finish_step(
        self, state: Tensor, u: Tensor, normal: Tensor, next_state: Tensor, cost: Tensor
    ) -> Tensor:
        """Return the next state, the reward and the termination flag, shape (batch_size, state_size + 2)."""
        system = self._system
        if system.diffusion is not None:
            increment = compute_diffusion_increment(system.diffusion, normal, system.control_period)
            next_state = next_state + increment
        next_state, cost, terminated = apply_termination(
            system, state, u, next_state, cost, max_cost=MAX_MAGNITUDE
        )
        return torch.cat([next_state, -cost[:, None], terminated[:, None]], 1)


@torch.no_grad()
def _needs_subdivision(system: System) -> bool:
    """Return whether equal substeps are inaccurate for a sampled state and input of an episode."""
    random = np.random.default_rng(0)
    factors = random.uniform(1, TERMINATION_FACTOR, (PROBE_COUNT, 1))
    offsets = factors * system.domain.half_widths * random.uniform(-1, 1, (PROBE_COUNT, system.state_size))
    x = system.wrap(torch.tensor(system.domain.center + offsets))
    u = torch.tensor(random.uniform(*get_input_range(system), (PROBE_COUNT, system.input_size)))
    error_ratio = advance_traceably(system, x, u, system.control_period)[2]
    return not bool((error_ratio <= MAX_PROBED_ERROR_RATIO).all())
