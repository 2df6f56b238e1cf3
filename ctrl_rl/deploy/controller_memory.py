"""The base class of a controller's state update, which training and the exported graph both run."""

from abc import ABC, abstractmethod

from torch import Tensor, nn


class ControllerMemory(nn.Module, ABC):
    """Integrators, clocks and histories. The state is all zeros at the start of an episode."""

    @abstractmethod
    def forward(
        self, observation: Tensor, state: Tensor, action: Tensor, command: Tensor | None = None
    ) -> Tensor:
        """Return the next state.

        Args:
            observation: The measurement, shape (..., measurement_size).
            state: Shape (..., state_size).
            action: The result of `limit_action`, shape (..., action_size).
            command: Shape (..., command_size). None or empty for a task without commands.
        """

    def limit_action(self, state: Tensor, action: Tensor) -> Tensor:
        """Return the action that is applied, given the `state` and the policy's `action`."""
        return action
