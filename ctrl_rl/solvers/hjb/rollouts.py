"""For a nonsmooth cost-to-go: value iteration on λ-returns of short rollouts, and on their gradients.

No pointwise residual holds where J is nondifferentiable, but the cost of a trajectory is defined everywhere.
The greedy input depends only on ∇J, so the returns' gradients, from the adjoint equation, are fitted too.
"""

import math
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctrl_rl.dynamics.integrate import advance
from ctrl_rl.solvers.hjb.closed_loop import ClosedLoopStep, iterate_closed_loop
from ctrl_rl.solvers.hjb.initial_states import InitialStateSampler
from ctrl_rl.solvers.hjb.problem import Problem
from ctrl_rl.solvers.hjb.soap import Soap
from ctrl_rl.solvers.hjb.value import CostToGo

TRAJECTORY_COUNT = 512
ROLLOUT_STEPS = 30
REPLAYED_ROLLOUT_COUNT = 4
UPDATES_PER_ITERATION = 16
BATCH_SIZE = 512
LEARNING_RATE = 6e-3
WARMUP_ITERATIONS = 5
RETURN_HORIZON = 2.0
"""The time constant of the λ-return's weights, in time constants of the problem."""
MAX_TRAJECTORY_AGE = 10.0
"""In time constants of the problem."""
VALUE_FLOOR = 0.1
"""Errors are relative to J plus this fraction of the typical cost-to-go."""
SETTLED_FRACTION = 0.005
"""A trajectory is reset once J is below this fraction of the typical cost-to-go."""
GRADIENT_WEIGHT = 0.3
HUBER_THRESHOLD = 0.02
"""A relative error above this counts linearly. Returns are discontinuous where trajectories bifurcate."""


class _Targets(NamedTuple):
    """Regression targets, with one row for each state."""

    state: Tensor
    value: Tensor
    gradient: Tensor
    input_sensitivity: Tensor
    """Maps ∇J to the unbounded greedy input, in units whose square is its cost rate.

    Its shape is (batch_size, state_size, input_size).
    """


class RolloutSolver:
    """Fits a cost-to-go in place.

    Args:
        problem: The plant and its costs.
        value: The cost-to-go to fit.
        sampler: Draws the initial states.

    Attributes:
        model_steps: The steps of the plant so far.
    """

    def __init__(self, problem: Problem, value: CostToGo, sampler: InitialStateSampler) -> None:
        self.problem = problem
        self.value = value
        self.model_steps = 0
        self._sampler = sampler
        self._generator = torch.Generator(problem.device).manual_seed(int(sampler.random.integers(2**62)))
        self._optimizer = Soap(value.parameters())
        self._states = sampler.sample_training_states(TRAJECTORY_COUNT)
        self._ages = self._states.new_tensor(sampler.random.uniform(0, MAX_TRAJECTORY_AGE, TRAJECTORY_COUNT))
        self._input_units = self._states.new_tensor(np.linalg.inv(np.linalg.cholesky(problem.model.R)).T / 2)

    def iterate(self, iteration_count: int) -> Iterator[float]:
        """Yield the mean relative error of J against fresh returns.

        Args:
            iteration_count: The number of iterations. The learning rate decays over their second half.
        """
        replay = deque[_Targets](maxlen=REPLAYED_ROLLOUT_COUNT)
        for iteration in range(iteration_count):
            targets, error = self._compute_targets(self._collect_rollout())
            replay.append(targets)
            warmup = (iteration + 1) / WARMUP_ITERATIONS
            decay = 2 * (1 - iteration / iteration_count)
            for batch in self._sample_batches(replay):
                self._update_value(batch, LEARNING_RATE * min(1, warmup, decay))
            yield error

    def _sample_batches(self, replay: deque[_Targets]) -> Iterator[_Targets]:
        """Yield UPDATES_PER_ITERATION batches with equal parts of each rollout, or none if all are empty."""
        count = UPDATES_PER_ITERATION * BATCH_SIZE // len(replay)
        samples = [self._sample_rows(targets, count) for targets in replay if len(targets.state)]
        if not samples:
            return
        fields = [torch.cat(parts) for parts in zip(*samples, strict=True)]
        for index in range(UPDATES_PER_ITERATION):
            yield _Targets(*(field[index::UPDATES_PER_ITERATION].contiguous() for field in fields))

    def _sample_rows(self, targets: _Targets, count: int) -> _Targets:
        generator = self._generator
        indices = torch.randint(len(targets.state), (count,), generator=generator, device=generator.device)
        return _Targets(*(field[indices] for field in targets))

    @torch.no_grad()
    def _collect_rollout(self) -> ClosedLoopStep:
        """Return ROLLOUT_STEPS + 1 steps of each trajectory, stacked, and reset those that have ended."""
        problem = self.problem
        loop = iterate_closed_loop(
            problem, self.value, self._states, self._generator, problem.step_seconds, is_adaptive=False
        )
        steps = list(islice(loop, ROLLOUT_STEPS + 1))
        self.model_steps += TRAJECTORY_COUNT * len(steps)
        self._ages += ROLLOUT_STEPS * problem.step_seconds / problem.time_constant
        last_step = steps[-1]
        has_ended = ~last_step.is_active | (self._ages > MAX_TRAJECTORY_AGE)
        if self.value.architecture.is_centered:
            has_ended |= last_step.value < SETTLED_FRACTION * problem.typical_value
        initial_states = self._sampler.sample_training_states(TRAJECTORY_COUNT)
        self._states = initial_states.where(has_ended[:, None], last_step.state)
        self._ages.masked_fill_(has_ended, 0)
        return ClosedLoopStep(*map(torch.stack, zip(*steps, strict=True)))

    @torch.enable_grad()
    def _linearize_steps(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """Return the Jacobians in x and in u of each step's next state, with its cost as a last row."""
        inputs = (x.flatten(0, 1).requires_grad_(), u.flatten(0, 1).requires_grad_())
        next_state, cost = advance(self.problem.system, *inputs, self.problem.step_seconds, "midpoint", 1)
        outputs = (*next_state.T, cost)
        rows = [torch.autograd.grad(output.sum(), inputs, retain_graph=True) for output in outputs]
        state_rows, input_rows = zip(*rows, strict=True)
        state_jacobians = torch.stack(state_rows, 1).unflatten(0, x.shape[:2])
        input_jacobians = torch.stack(input_rows, 1).unflatten(0, x.shape[:2])
        return state_jacobians, input_jacobians

    @torch.no_grad()
    def _compute_targets(self, rollout: ClosedLoopStep) -> tuple[_Targets, float]:
        """Return the λ-returns with their gradients, and the mean relative error of J against them.

        The inputs are greedy, so the adjoint equation takes them as fixed.
        """
        problem = self.problem
        state_jacobians, input_jacobians = self._linearize_steps(rollout.state[:-1], rollout.input[:-1])
        discount = math.exp(-problem.system.discount_rate * problem.step_seconds)
        trace_decay = math.exp(-problem.step_seconds / (RETURN_HORIZON * problem.time_constant))
        returns = rollout.value.clone()
        costates = rollout.gradient.clone()
        for t in reversed(range(ROLLOUT_STEPS)):
            returns[t] = rollout.cost[t] + discount * rollout.value[t + 1].lerp(returns[t + 1], trace_decay)
            next_costate = discount * rollout.gradient[t + 1].lerp(costates[t + 1], trace_decay)
            cost_gradient = discount**0.5 * state_jacobians[t, :, -1]
            costate = cost_gradient + (next_costate[..., None] * state_jacobians[t, :, :-1]).sum(-2)
            costates[t] = costate.where(rollout.is_active[t, :, None], rollout.gradient[t])
        input_sensitivity = input_jacobians[..., :-1, :] @ self._input_units / problem.step_seconds
        is_finite = (returns[:-1] + costates[:-1].sum(-1) + input_sensitivity.sum((-2, -1))).isfinite()
        is_kept = rollout.is_active[:-1] & is_finite
        indices = is_kept.flatten().nonzero()[:, 0]
        fields = (rollout.state, returns, costates, input_sensitivity)
        targets = _Targets(*(field.flatten(0, 1).index_select(0, indices) for field in fields))
        errors = self._compute_relative_error(rollout.value, returns)[:-1]
        return targets, float(errors[is_kept].abs().mean())

    def _compute_relative_error(self, value: Tensor, target: Tensor) -> Tensor:
        floor = VALUE_FLOOR * self.problem.typical_value
        return (value / floor).asinh() - (target / floor).asinh()

    @torch.enable_grad()
    def _update_value(self, targets: _Targets, learning_rate: float) -> None:
        """Take one step on the pseudo-Huber loss of the relative errors of J, ∇J and the greedy input."""
        problem = self.problem
        value, gradient = self.value(targets.state)
        value_scale = targets.value.abs() + VALUE_FLOOR * problem.typical_value
        error_and_gradient = torch.stack([gradient - targets.gradient, gradient.detach()])
        scaled = GRADIENT_WEIGHT * self.value.scale * error_and_gradient
        squared_gradient_error, squared_gradient = scaled.square().sum(-1)
        # On a weakly controllable plant a tiny component of ∇J sets the input, so the input has its own term.
        inputs = (error_and_gradient[..., None] * targets.input_sensitivity).sum(-2)
        squared_input_error, input_cost = inputs.square().sum(-1)
        cost_rate_scale = value_scale * problem.typical_cost_rate / problem.typical_value
        squared_errors = [
            self._compute_relative_error(value, targets.value).square(),
            squared_gradient_error / (value_scale + squared_gradient.detach().sqrt()).square(),
            squared_input_error / (cost_rate_scale + input_cost.detach()),
        ]
        loss = (torch.stack(squared_errors) + HUBER_THRESHOLD**2).sqrt().mean()
        self._optimizer.minimize(loss, learning_rate)
