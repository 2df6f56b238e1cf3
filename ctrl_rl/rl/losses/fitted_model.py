"""A model of one step, fitted to transitions in closed form. Only its Jacobians are used."""

import math

import torch
from torch import Tensor, nn

from ctrl_rl.checkpoint_keys import migrate_format1_keys
from ctrl_rl.nn.normalization import AngleEmbedding
from ctrl_rl.tasks.task import Task
from ctrl_rl.tasks.transitions import Transitions

FOURIER_FEATURE_COUNT = 256
FREQUENCY = 0.5
"""In radians per standard deviation of the inputs."""
RIDGE = 1e-4
MIN_RELATIVE_STD = 1e-6
MIN_ABSOLUTE_STD = 1e-12
"""An input that varies less than these two allow is constant up to rounding, and is ignored."""

FORMAT1_KEYS = {
    "is_angle": "embedding.is_angle",
    "angles": "embedding.angles",
    "shift": "input_mean",
    "gain": "input_inverse_std",
}


class FittedModel(nn.Module):
    """Ridge regression on the inputs and their random Fourier features.

    It is as accurate as a small network after a thousand steps of Adam, and takes milliseconds.

    Args:
        task: Gives the sizes and the angles.
    """

    frequencies: Tensor
    phases: Tensor
    input_mean: Tensor
    input_inverse_std: Tensor
    weights: Tensor

    def __init__(self, task: Task) -> None:
        super().__init__()
        self._task = task
        observation_size = task.interface.observation_size
        self.embedding = AngleEmbedding(observation_size, task.angles)
        input_size = self.embedding.output_size + task.interface.action_size
        frequencies = torch.randn(input_size, FOURIER_FEATURE_COUNT) * FREQUENCY / math.sqrt(input_size)
        self.register_buffer("frequencies", frequencies)
        self.register_buffer("phases", torch.rand(FOURIER_FEATURE_COUNT) * math.tau)
        self.register_buffer("input_mean", torch.zeros(input_size))
        self.register_buffer("input_inverse_std", torch.ones(input_size))
        self.register_buffer("weights", torch.zeros(FOURIER_FEATURE_COUNT + input_size, observation_size + 1))
        migrate_format1_keys(self, FORMAT1_KEYS)

    def forward(self, observation: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Predict one step, up to additive constants.

        Args:
            observation: Shape (..., observation_size).
            action: Shape (..., action_size).

        Returns:
            The observation's change, shape (..., observation_size), and the reward, shape (...).
        """
        outcome = self._compute_basis(self.embedding(observation, action)) @ self.weights
        return outcome[..., :-1], outcome[..., -1]

    @torch.no_grad()
    def fit(self, batch: Transitions) -> None:
        """Replace the model by a fit to the smooth transitions of `batch`."""
        inputs = self.embedding(batch.observation, batch.action)
        std = inputs.std(0, correction=0)
        self.input_mean.copy_(inputs.mean(0))
        is_varying = std > MIN_RELATIVE_STD * self.input_mean.abs() + MIN_ABSOLUTE_STD
        self.input_inverse_std.copy_(torch.where(is_varying, 1 / std, 0))

        mask = batch.smooth[:, None]
        sample_count = mask.sum().clamp(min=1)

        def center(values: Tensor) -> Tensor:
            return mask * (values - (mask * values).sum(0) / sample_count)

        basis = center(self._compute_basis(inputs))
        outcome = center(torch.cat([self._task.compute_change(batch), batch.reward[:, None]], -1))
        gram = (basis.T @ basis).double()
        gram.diagonal().add_(RIDGE * sample_count)
        # Unlike solve, solve_ex does not synchronize with a GPU.
        self.weights.copy_(torch.linalg.solve_ex(gram, (basis.T @ outcome).double())[0])

    def _compute_basis(self, inputs: Tensor) -> Tensor:
        standardized = (inputs - self.input_mean) * self.input_inverse_std
        return torch.cat([(standardized @ self.frequencies + self.phases).sin(), standardized], -1)
