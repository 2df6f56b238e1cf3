"""Distributions around a network's output. They take standard normal noise as an input, so they compile."""

import math

import torch
from torch import Tensor, nn

from ctrl_rl.checkpoint_keys import migrate_format1_keys


class DiagonalGaussian(nn.Module):
    """A Gaussian whose standard deviations are learned, and do not depend on the state.

    Means, samples and noise have shape (..., size). Log densities omit the constant −size·log(2π)/2.

    Args:
        size: Number of dimensions.
        initial_std: The standard deviation of each dimension before training.
    """

    def __init__(self, size: int, initial_std: float) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.full((size,), initial_std).log())

    @property
    def std(self) -> Tensor:
        """The standard deviations, shape (size,)."""
        return self.log_std.exp()

    def compute_sample(self, mean: Tensor, noise: Tensor) -> Tensor:
        """Return the sample around `mean` that corresponds to the standard normal `noise`."""
        return mean + self.std * noise

    def compute_log_prob(self, mean: Tensor, sample: Tensor) -> Tensor:
        """Return the log density of `sample` around `mean`, shape (...)."""
        return self.compute_log_prob_of_noise((sample - mean) * (-self.log_std).exp())

    def compute_log_prob_of_noise(self, noise: Tensor) -> Tensor:
        """Return the log density of the sample that corresponds to `noise`, shape (...)."""
        return -(noise.square() / 2 + self.log_std).sum(-1)

    def compute_kl(self, old_mean: Tensor, old_log_std: Tensor, mean: Tensor) -> Tensor:
        """Return the mean over the batch of KL(old ‖ this), a scalar.

        Args:
            old_mean: Means of the old distribution, shape (..., size).
            old_log_std: Its log standard deviations, shape (size,).
            mean: Means of this distribution, shape (..., size).
        """
        second_moment = ((2 * old_log_std).exp() + (mean - old_mean).square()) * (-2 * self.log_std).exp()
        return (self.log_std - old_log_std + (second_moment - 1) / 2).sum(-1).mean()


class ExplorationNoise(nn.Module):
    """An Ornstein-Uhlenbeck process of unit variance for each env.

    Args:
        num_envs: Number of independent processes.
        size: Number of dimensions of each.
        correlation_steps: The correlation time, in steps. None gives white noise.
    """

    state: Tensor
    continues: Tensor
    """1 for an env whose episode continues from the previous step, shape (num_envs, 1)."""

    def __init__(self, num_envs: int, size: int, correlation_steps: float | None) -> None:
        super().__init__()
        self._correlation = math.exp(-1 / correlation_steps) if correlation_steps else 0.0
        self.register_buffer("state", torch.zeros(num_envs, size))
        self.register_buffer("continues", torch.zeros(num_envs, 1))
        migrate_format1_keys(self, {"level": "state", "running": "continues"})

    def forward(self, noise: Tensor) -> Tensor:
        """Advance by one step, driven by the standard normal `noise` of shape (num_envs, size)."""
        if not self._correlation:
            return noise
        correlation = self._correlation * self.continues
        return self.state.copy_(correlation * self.state + (1 - correlation.square()).sqrt() * noise)

    def reset_envs(self, ended: Tensor) -> None:
        """Make the next value independent of the past where `ended`, of shape (num_envs,), is 1."""
        if self._correlation:
            self.continues.copy_(1 - ended[:, None])
