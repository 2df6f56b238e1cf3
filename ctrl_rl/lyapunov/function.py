"""The protocol that every source of Φ implements: its value, its gradient and its greedy action."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, override

import torch
from torch import Tensor, nn

from ctrl_rl.dynamics.arguments import check_torch_function
from ctrl_rl.errors import InputError

StateFunction = Callable[[Tensor], Tensor]
"""A batched function of observations."""

NEGATIVE_VALUE_TOLERANCE = 1e-6


class LyapunovOutput(NamedTuple):
    """The results of one pass through a Lyapunov function that has a greedy action."""

    value: Tensor
    """Φ, shape (batch_size,)."""
    gradient: Tensor | None
    """∇Φ, shape (batch_size, observation_size). None if it needs autodiff, which ONNX cannot express."""
    action: Tensor
    """The greedy action, shape (batch_size, action_size)."""


class LyapunovFunction(nn.Module, ABC):
    """A function Φ of the observation that is zero at the goal and positive elsewhere.

    A subclass defines `compute_value`. If it has a policy that decreases Φ, it also defines
    `compute_greedy_action` and sets `has_greedy_action`. The other methods have defaults.

    Every method takes the command, which selects the goal. A function for one fixed goal ignores it.

    Attributes:
        has_greedy_action: Whether `compute_greedy_action` and `evaluate` are available.
    """

    has_greedy_action: bool = False

    @abstractmethod
    def compute_value(self, observation: Tensor, command: Tensor | None = None) -> Tensor:
        """Return Φ.

        Args:
            observation: Shape (batch_size, observation_size).
            command: Shape (batch_size, command_size). None or empty for a fixed goal.

        Returns:
            Shape (batch_size,).
        """

    def compute_gradient(self, observation: Tensor, command: Tensor | None = None) -> Tensor:
        """Return the gradient of Φ in the observation. The default uses autodiff.

        Args:
            observation: Shape (batch_size, observation_size).
            command: Shape (batch_size, command_size). None or empty for a fixed goal.

        Returns:
            Shape (batch_size, observation_size).
        """
        gradient: Tensor = torch.func.grad(lambda x: self.compute_value(x, command).sum())(observation)
        return gradient

    def compute_greedy_action(self, observation: Tensor, command: Tensor | None = None) -> Tensor:
        """Return the action of the policy that Φ belongs to.

        Args:
            observation: Shape (batch_size, observation_size).
            command: Shape (batch_size, command_size). None or empty for a fixed goal.

        Returns:
            Shape (batch_size, action_size).

        Raises:
            InputError: `has_greedy_action` is false.
        """
        raise InputError("This Lyapunov function has no greedy action.")

    def compute_next_value(
        self, observation: Tensor, action: Tensor, command: Tensor | None = None
    ) -> Tensor:
        """Return Φ after one step of the function's own model. The default has no model, and returns Φ.

        Args:
            observation: Shape (batch_size, observation_size).
            action: Shape (batch_size, action_size).
            command: Shape (batch_size, command_size). None or empty for a fixed goal.

        Returns:
            Shape (batch_size,).
        """
        return self.compute_value(observation, command)

    def evaluate(self, observation: Tensor, command: Tensor | None = None) -> LyapunovOutput:
        """Return Φ and the greedy action together. Override it if they have intermediate results in common.

        Args:
            observation: Shape (batch_size, observation_size).
            command: Shape (batch_size, command_size). None or empty for a fixed goal.

        Returns:
            The value and the action, and the gradient if it has a closed form.
        """
        value = self.compute_value(observation, command)
        return LyapunovOutput(value, None, self.compute_greedy_action(observation, command))


class CallableLyapunovFunction(LyapunovFunction):
    """Φ for a fixed goal, from plain callables: a user's or a task's phi, or a Zubov function and its policy.

    Args:
        value_function: Maps observations to Φ. If it is a module, it becomes a submodule.
        policy: Maps observations to the greedy action, likewise. None if there is none.
    """

    def __init__(self, value_function: StateFunction, policy: StateFunction | None = None) -> None:
        super().__init__()
        self.value_function = value_function
        self.policy = policy
        self.has_greedy_action = policy is not None

    @override
    def compute_value(self, observation: Tensor, command: Tensor | None = None) -> Tensor:
        return self.value_function(observation)

    @override
    def compute_greedy_action(self, observation: Tensor, command: Tensor | None = None) -> Tensor:
        if self.policy is None:
            return super().compute_greedy_action(observation, command)
        return self.policy(observation)


def check_phi(phi: StateFunction, observations: Tensor) -> None:
    """Check a user's Φ on sample observations.

    Args:
        phi: The function to check.
        observations: Shape (batch_size, observation_size).

    Raises:
        InputError: `phi` is not batched, not differentiable, or negative at one of the observations.
    """
    min_value = float(check_torch_function("phi", phi, observations, tail=()).min())
    if min_value < -NEGATIVE_VALUE_TOLERANCE:
        raise InputError(
            f"phi must be a cost, zero at the goal and never negative, but it returned {min_value:.3g}."
        )
