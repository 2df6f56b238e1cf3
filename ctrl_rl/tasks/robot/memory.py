"""A controller's state: its integrators, and the inputs that a delayed actuator has not yet applied."""

import numpy as np
import torch
from torch import Tensor, nn

from ctrl_rl.deploy.controller_memory import ControllerMemory
from ctrl_rl.deploy.joints import Array

SATURATION_MARGIN = 1e-4
"""As a fraction of an input's range."""


class Memory(ControllerMemory):
    """The state is the integrators, then the preceding inputs less their trim, the latest first."""

    selection: Tensor
    unsaturated: Tensor
    trim: Tensor

    def __init__(
        self, selection: Array, history_size: int, period: float, max_error: float, trim: Array, ranges: Array
    ) -> None:
        """Store the constants of the update.

        Args:
            selection: Takes the integrated errors out of an observation, shape (observation, integrators).
            history_size: The number of stored inputs, a multiple of nu.
            period: The control period in seconds.
            max_error: A larger error is integrated as if it were this large.
            trim: The input at the goal, shape (nu,).
            ranges: The inputs' lower and upper bounds, shape (2, nu).
        """
        super().__init__()
        self.integrator_count = selection.shape[1]
        self.history_size = history_size
        self.period = period
        self.max_error = max_error
        margin = SATURATION_MARGIN * np.outer([1, -1], ranges[1] - ranges[0])
        # An input whose trim is on a bound does not count as saturated there.
        unsaturated = np.where(np.abs(ranges - trim) > np.abs(margin), ranges + margin, ranges - margin)
        register_tensors(self, selection=selection, unsaturated=unsaturated, trim=trim)

    def forward(
        self, observation: Tensor, state: Tensor, action: Tensor, command: Tensor | None = None
    ) -> Tensor:
        """Return the next state (..., state_size), given the error `observation` and the applied `action`."""
        return self.advance(state, observation @ self.selection, action, action)

    def advance(self, state: Tensor, errors: Tensor, action: Tensor, bounded_action: Tensor) -> Tensor:
        """Return the next state. The integrators stop while any entry of `bounded_action` is saturated."""
        parts = []
        if self.integrator_count:
            integrators = state[..., : self.integrator_count]
            margins = torch.minimum(
                bounded_action - self.unsaturated[0], self.unsaturated[1] - bounded_action
            )
            integrated = integrators + self.period * errors.clamp(-self.max_error, self.max_error)
            parts.append(torch.where(margins.amin(-1, keepdim=True) > 0, integrated, integrators))
        if self.history_size:
            inputs = torch.cat([action - self.trim, state[..., self.integrator_count :]], -1)
            parts.append(inputs[..., : self.history_size])
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


def register_tensors(module: nn.Module, **arrays: Array) -> None:
    """Register each of `arrays` as a float32 buffer of `module`."""
    for name, array in arrays.items():
        module.register_buffer(name, torch.tensor(np.ascontiguousarray(array), dtype=torch.float32))
