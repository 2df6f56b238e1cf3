"""Conversions between physical units and the ranges that networks work in."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ctrl_rl.dynamics.arguments import round_bounds_inward

MAX_NORMALIZED_VALUE = 10
VARIANCE_EPSILON = 1e-12
MIN_ACTION_RANGE = 1e-30


class AngleEmbedding(nn.Module):
    """Replaces each angle by its sine, and appends its cosine.

    Args:
        input_size: Number of entries of an input.
        angles: Indices of the entries that are angles, in radians.
    """

    is_angle: Tensor
    angles: Tensor

    def __init__(self, input_size: int, angles: Sequence[int]) -> None:
        super().__init__()
        self.output_size = input_size + len(angles)
        self.register_buffer("is_angle", torch.tensor([index in angles for index in range(input_size)]))
        self.register_buffer("angles", torch.tensor(angles, dtype=torch.int64))

    def forward(self, inputs: Tensor, *appended: Tensor) -> Tensor:
        """Embed `inputs`, of shape (..., input_size), and concatenate the tensors `appended` to it."""
        if len(self.angles):
            sines = torch.where(self.is_angle, inputs.sin(), inputs)
            cosines = inputs.index_select(-1, self.angles).cos()
            return torch.cat([sines, cosines, *appended], -1)
        return torch.cat([inputs, *appended], -1) if appended else inputs


class RunningNormalizer(nn.Module):
    """Standardizes by the mean and variance of all the data given to `update`, and clips outliers.

    Args:
        size: Number of entries of an input.
    """

    mean: Tensor
    inverse_std: Tensor
    moments: Tensor
    """The mean and the variance in float64, shape (2, size)."""
    count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("inverse_std", torch.ones(size))
        self.register_buffer("moments", torch.zeros(2, size, dtype=torch.float64))
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))

    def forward(self, inputs: Tensor) -> Tensor:
        """Standardize `inputs`, of shape (..., size)."""
        return ((inputs - self.mean) * self.inverse_std).clamp(-MAX_NORMALIZED_VALUE, MAX_NORMALIZED_VALUE)

    def update(self, inputs: Tensor) -> None:
        """Add `inputs`, of shape (batch_size, size), to the statistics."""
        inputs = inputs.double()
        mean, variance = self.moments
        self.count += len(inputs)
        weight = len(inputs) / self.count
        batch_mean = inputs.mean(0)
        batch_variance = (inputs - batch_mean).square().mean(0)
        variance += weight * (batch_variance - variance + (1 - weight) * (batch_mean - mean).square())
        mean += weight * (batch_mean - mean)
        self.mean.copy_(mean)
        self.inverse_std.copy_((variance + VARIANCE_EPSILON).rsqrt())


class ActionBounds(nn.Module):
    """Converts between actions in physical units and unit actions, whose bounds are ±1.

    Args:
        low: Lower bound of each entry.
        high: Upper bound of each entry. Both are rounded inward to float32.
    """

    low: Tensor
    high: Tensor

    def __init__(self, low: Sequence[float], high: Sequence[float]) -> None:
        super().__init__()
        rounded_low, rounded_high = round_bounds_inward(low, high)
        self.register_buffer("low", torch.tensor(rounded_low, dtype=torch.float32))
        self.register_buffer("high", torch.tensor(rounded_high, dtype=torch.float32))

    @property
    def half_range(self) -> Tensor:
        """Half the distance between the bounds, shape (action_size,)."""
        return (self.high - self.low) / 2

    def clip(self, action: Tensor) -> Tensor:
        """Limit `action`, in physical units, to the bounds."""
        return action.maximum(self.low).minimum(self.high)

    def from_unit(self, unit_action: Tensor) -> Tensor:
        """Convert `unit_action` to physical units, and clip it."""
        return self.clip((self.high + self.low) / 2 + self.half_range * unit_action)

    def to_unit(self, action: Tensor) -> Tensor:
        """Convert `action` from physical units, without clipping."""
        return (2 * action - self.high - self.low) / (self.high - self.low).clamp(min=MIN_ACTION_RANGE)
