"""The Lyapunov-residual form of a value function."""

import torch
from torch import Tensor, nn

INITIAL_COEFFICIENT = 0.3
COEFFICIENT_GAIN = 5.0
"""Lets c move by orders of magnitude within a short run, at the network's learning rate."""


class ResidualHead(nn.Module):
    """−c·ψ + f_θ, with c ≥ 0 fitted alongside θ. The sign is negative because Φ is a cost.

    ψ is also an input of f_θ, so that the dependence on Φ can be nonlinear.

    Args:
        residual: The network f_θ, with one output. Its inputs are the features, and then ψ if there is one.
    """

    def __init__(self, residual: nn.Module) -> None:
        super().__init__()
        self.residual = residual
        self.log_coefficient = nn.Parameter(torch.zeros(()))

    @property
    def coefficient(self) -> Tensor:
        """The scalar c."""
        return INITIAL_COEFFICIENT * (COEFFICIENT_GAIN * self.log_coefficient).exp()

    def forward(self, features: Tensor, psi: Tensor | None) -> Tensor:
        """Return the value, shape (...).

        Args:
            features: Shape (..., feature_count).
            psi: ψ = log(1 + Φ / unit), shape (...). With None, the value is f_θ alone.
        """
        if psi is None:
            return torch.squeeze(self.residual(features), -1)
        residual = torch.squeeze(self.residual(torch.cat([features, psi[..., None]], -1)), -1)
        return residual - self.coefficient * psi
