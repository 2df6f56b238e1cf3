"""A System with a Lyapunov function of its state: what the solvers return and the loader reads."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ctrl_rl.dynamics.arguments import Array, apply_to_batch
from ctrl_rl.dynamics.system import System
from ctrl_rl.lyapunov.function import LyapunovFunction


class _GreedyAction(nn.Module):
    """A module whose forward pass is the greedy action of `function`."""

    def __init__(self, function: LyapunovFunction) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function.compute_greedy_action(x)


class LyapunovSource:
    """A Lyapunov function of a System's state, in the forms that learners, export and proofs take.

    A learner takes `make_function()` through `SystemPrior`, export takes `make_policy()`, and a proof takes
    `cost_to_go` and `policy`.

    Args:
        system: The plant.
        function: Its observation is the state of `system`, and its greedy action is a bounded input. It is
            never called directly: each precision and device gets a frozen copy.
    """

    def __init__(self, system: System, function: LyapunovFunction) -> None:
        self.system = system
        self.function = function
        self._copies: dict[tuple[torch.device, torch.dtype], LyapunovFunction] = {}

    def cost_to_go[States: (Tensor, Array)](self, x: States) -> States:
        """Return the value of the Lyapunov function. It is differentiable in `x`.

        Args:
            x: States of shape (..., state_size), as a tensor or an array in float32 or float64.

        Returns:
            Shape (...), with the type, precision and device of `x`.
        """
        return self._apply(x, lambda function, rows: function.compute_value(rows))

    def policy[States: (Tensor, Array)](self, x: States) -> States:
        """Return the greedy input, within input_bounds. It is differentiable in `x`.

        Args:
            x: States of shape (..., state_size), as a tensor or an array in float32 or float64.

        Returns:
            Shape (..., input_size), with the type, precision and device of `x`.
        """
        return self._apply(x, lambda function, rows: function.compute_greedy_action(rows))

    def make_function(
        self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> LyapunovFunction:
        """Return a frozen copy of the Lyapunov function.

        Args:
            device: The device of the copy.
            dtype: Its precision.
        """
        uncopied_objects = {id(self.system): self.system}
        return copy.deepcopy(self.function, uncopied_objects).to(device, dtype).requires_grad_(False)

    def make_policy(
        self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> nn.Module:
        """Return a frozen module that maps states (batch_size, state_size) to greedy inputs.

        Args:
            device: The device of the module.
            dtype: Its precision.
        """
        return _GreedyAction(self.make_function(device, dtype))

    def _apply[States: (Tensor, Array)](
        self, x: States, method: Callable[[LyapunovFunction, Tensor], Tensor]
    ) -> States:
        """Call `method` on the rows of `x`, with the copy that has their device and precision."""

        def apply_to_rows(rows: Tensor) -> Tensor:
            key = (rows.device, rows.dtype)
            if key not in self._copies:
                with torch.inference_mode(False):
                    self._copies[key] = self.make_function(*key)
            return method(self._copies[key], rows)

        return apply_to_batch(x, self.system.state_size, apply_to_rows)
