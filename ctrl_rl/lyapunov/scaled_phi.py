"""Φ as a critic or a reward takes it: in units of its mean, and on a logarithmic scale."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ctrl_rl.checkpoint_keys import migrate_format1_keys
from ctrl_rl.lyapunov.function import CallableLyapunovFunction, LyapunovFunction, StateFunction
from ctrl_rl.lyapunov.prior import MIN_LEVEL, Prior
from ctrl_rl.tasks.task import Task


def _drop_format1_prior(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """A load_state_dict pre-hook. Format 1 stored the prior here even where `phi` took its place."""
    for key in [key for key in state_dict if key.startswith(f"{prefix}regulator.")]:
        del state_dict[key]


class ScaledPhi(nn.Module):
    """ψ = log(1 + Φ / unit). A quadratic Φ keeps growing where returns do not, and the logarithm limits that.

    Args:
        task: Its model, if it has one, predicts the next observation.
        phi: The user's or the task's Φ. A module is copied and frozen.
        prior: The source of Φ if `phi` is None.

    Attributes:
        function: The Lyapunov function in use.
        unit: The scale of Φ, which `fit_unit` sets.
    """

    function: LyapunovFunction
    unit: Tensor

    def __init__(self, task: Task, phi: StateFunction | None, prior: Prior | None) -> None:
        super().__init__()
        if phi is not None:
            if isinstance(phi, nn.Module):
                phi = copy.deepcopy(phi).requires_grad_(False)
            self.function = CallableLyapunovFunction(phi)
            self.register_load_state_dict_pre_hook(_drop_format1_prior)  # type: ignore[no-untyped-call]
            migrate_format1_keys(self, {"_own_phi": "function.value_function"})
        elif prior is not None:
            self.function = prior
            migrate_format1_keys(self, {"regulator": "function"})
        else:
            raise ValueError("ScaledPhi needs phi or prior, but both are None.")
        self._predict = task.predict
        self.register_buffer("unit", torch.ones(()))

    def phi(self, observation: Tensor, action: Tensor | None = None, command: Tensor | None = None) -> Tensor:
        """Return Φ in its original units.

        Args:
            observation: Shape (..., observation_size).
            action: Shape (..., action_size). If given, Φ is evaluated after the step that the task's model
                predicts, or else the function's own model. With neither, the action is ignored.
            command: Shape (..., command_size). None or empty for a fixed goal.

        Returns:
            Shape (...).
        """
        if action is None:
            return self.function.compute_value(observation, command)
        if self._predict is not None:
            return self.function.compute_value(self._predict(observation, action), command)
        return self.function.compute_next_value(observation, action, command)

    def forward(
        self, observation: Tensor, action: Tensor | None = None, command: Tensor | None = None
    ) -> Tensor:
        """Return ψ, with shape (...). The arguments are those of `phi`."""
        return self.compute_psi(self.phi(observation, action, command))

    def compute_psi(self, phi: Tensor) -> Tensor:
        """Return ψ = log(1 + phi / unit), with the shape of `phi`."""
        return torch.log1p(phi.clamp(min=0) / self.unit)

    @torch.no_grad()
    def fit_unit(self, observations: Tensor) -> None:
        """Set `unit` to the mean of Φ over `observations`, so that ψ does not depend on the units of Φ."""
        self.unit.copy_(self.phi(observations).mean().clamp(min=MIN_LEVEL))
