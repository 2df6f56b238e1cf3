"""The input that minimizes the Hamiltonian, input_cost(u) + ∇J·dynamics(x, u), within the bounds."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.dynamics.input_cost import ClosedFormCost
from ctrl_rl.dynamics.riccati import get_input_range
from ctrl_rl.dynamics.system import System

AFFINE_TOLERANCE = 1e-5
AFFINE_SAMPLE_COUNT = 256
CHORD_FRACTION = 0.3
"""The point of each chord at which the dynamics are compared with their linear interpolation."""
GRID_POINT_COUNT = 17
REFINEMENT_SPACINGS = (1.0, 0.3, 0.1)
"""The spacings of successive parabolic interpolations, in grid steps."""
COUPLED_SWEEP_COUNT = 4
"""Extra sweeps at the last spacing, for plants with several inputs."""
MIN_SECOND_DIFFERENCE = 1e-30


def is_control_affine(system: System, input_range: tuple[Array, Array]) -> bool:
    """Return whether the dynamics are affine in u, along random chords of `input_range` at random states."""
    random = np.random.default_rng(0)
    x = system.sample_domain(AFFINE_SAMPLE_COUNT, random).double()
    shape = (2, AFFINE_SAMPLE_COUNT, system.input_size)
    start_input, end_input = torch.from_numpy(random.uniform(*input_range, shape))
    start_drift = system.dynamics(x, start_input)
    end_drift = system.dynamics(x, end_input)
    middle_drift = system.dynamics(x, start_input.lerp(end_input, CHORD_FRACTION))
    error = middle_drift - start_drift.lerp(end_drift, CHORD_FRACTION)
    magnitude = start_drift.abs() + end_drift.abs()
    return bool((error.abs().nanmean(0) <= AFFINE_TOLERANCE * magnitude.nanmean(0)).all())


class HamiltonianMinimizer(nn.Module):
    """The greedy input: in closed form for a control-affine plant with a built-in input cost, else by search.

    Neither method differentiates the dynamics, so both can be exported.

    Args:
        system: The plant. Where an input has no bound, the search covers `get_input_range(system)`.
    """

    trim: Tensor
    input_steps: Tensor
    """The finite-difference step of each input, on the diagonal."""
    low: Tensor
    high: Tensor

    def __init__(self, system: System) -> None:
        super().__init__()
        low, high = get_input_range(system)
        self.system = system
        self.is_affine = is_control_affine(system, (low, high))
        # The longest steps within the bounds. For an affine plant they are exact, and round the least.
        step_down = low - system.trim
        step_up = high - system.trim
        input_steps = np.diag(np.where(step_up >= -step_down, step_up, step_down))
        buffers = {"trim": system.trim, "input_steps": input_steps, "low": low, "high": high}
        for name, array in buffers.items():
            self.register_buffer(name, torch.tensor(array), persistent=False)

    def forward(self, x: Tensor, gradient: Tensor) -> Tensor:
        """Return the greedy input, shape (batch_size, input_size).

        Args:
            x: States, shape (batch_size, state_size).
            gradient: ∇J at those states, with the same shape.
        """
        x = self.system.wrap(x)
        if not self.is_affine:
            return self._search(lambda u: (self._compute_drifts(x, u) * gradient).sum(-1), x)
        inputs = self.trim + nn.functional.pad(self.input_steps, (0, 0, 1, 0))
        drifts = self._compute_drifts(x, inputs[:, None].expand(-1, x.shape[0], -1))
        input_gradient = ((drifts[1:] - drifts[:1]) * gradient).sum(-1).T / self.input_steps.sum(0)
        cost = self.system.input_cost
        if isinstance(cost, ClosedFormCost):
            # The buffer may have passed through float32, and the goal is an equilibrium only for u* itself.
            trim = x.new_tensor(self.system.trim) if x.dtype == torch.float64 else self.trim
            return self.system.clip(trim + cost.compute_minimizer(input_gradient))
        return self._search(lambda u: (input_gradient * (u - self.trim)).sum(-1), x)

    def _compute_drifts(self, x: Tensor, inputs: Tensor) -> Tensor:
        """Return the drift for inputs of shape (candidate_count, batch_size, input_size).

        The plant gets one flat batch, since some dynamics take no other.
        """
        candidate_count = inputs.shape[0]
        drifts = self.system.dynamics(x.repeat(candidate_count, 1), inputs.flatten(0, 1))
        return drifts.reshape(candidate_count, x.shape[0], x.shape[1])

    def _search(self, compute_value_rate: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Minimize by coordinate descent: first on a grid, then by successive parabolic interpolation."""

        def compute_hamiltonian(u: Tensor) -> Tensor:
            costs = self.system.input_cost((u - self.trim).flatten(0, 1))
            return costs.reshape(u.shape[0], x.shape[0]) + compute_value_rate(u)

        input_size = len(self.trim)
        span = self.high - self.low
        u = self.trim.expand(x.shape[0], -1)
        unit_vectors = torch.eye(input_size, dtype=x.dtype, device=x.device)
        grid = torch.linspace(0, 1, GRID_POINT_COUNT, dtype=x.dtype, device=x.device)[:, None, None]
        stencil = x.new_tensor([-1, 0, 1])[:, None, None]
        for axis in unit_vectors:
            other_inputs = u * (1 - axis)
            best_index = compute_hamiltonian(other_inputs + axis * (self.low + span * grid)).argmin(0)
            u = other_inputs + axis * (self.low + span * best_index[:, None] / (GRID_POINT_COUNT - 1))

        spacings = list(REFINEMENT_SPACINGS)
        if input_size > 1:
            spacings += [REFINEMENT_SPACINGS[-1]] * COUPLED_SWEEP_COUNT
        for spacing in spacings:
            for axis in unit_vectors:
                step = axis * span * spacing / (GRID_POINT_COUNT - 1)
                center = u.maximum(self.low + step).minimum(self.high - step)
                lower, middle, upper = compute_hamiltonian(center + stencil * step)[..., None]
                second_difference = (lower + upper - 2 * middle).clamp(min=MIN_SECOND_DIFFERENCE)
                vertex = (lower - upper) / (2 * second_difference)
                u = center + step * vertex.clamp(-1 / spacing, 1 / spacing)
                u = u.maximum(self.low).minimum(self.high)
        return self.system.clip(u)
