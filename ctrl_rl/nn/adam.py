"""Adam as plain tensor operations, so that it is traced into the same graph as the loss."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ctrl_rl.checkpoint_keys import migrate_format1_keys

BETA_1 = 0.9
BETA_2 = 0.999
EPSILON = 1e-8
NORM_EPSILON = 1e-6


class Adam(nn.Module):
    """Adam with gradient norm clipping. A gradient that is not finite changes no parameter.

    Args:
        parameters: The tensors to optimize. Those that require no gradient are skipped.
        learning_rate: The step size, before the factor that `minimize` takes.
        max_norm: The gradient is scaled down to this Euclidean norm.
    """

    learning_rate: Tensor
    """A tensor, so that a sweep over it compiles once."""
    first_moment: Tensor
    second_moment: Tensor
    count: Tensor
    first_bias_correction: Tensor
    second_bias_correction: Tensor
    loss: Tensor
    """The latest loss. It stays NaN once a gradient was not finite, so that the run is stopped."""

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float, max_norm: float) -> None:
        super().__init__()
        self._trained = [parameter for parameter in parameters if parameter.requires_grad]
        self._sizes = [parameter.numel() for parameter in self._trained]
        self.max_norm = max_norm
        self.register_buffer("learning_rate", torch.tensor(learning_rate), persistent=False)
        self.register_buffer("first_moment", torch.zeros(sum(self._sizes)))
        self.register_buffer("second_moment", torch.zeros(sum(self._sizes)))
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("first_bias_correction", 1 - torch.tensor(BETA_1))
        self.register_buffer("second_bias_correction", 1 - torch.tensor(BETA_2))
        self.register_buffer("loss", torch.zeros(()))
        renamed = {
            "mean": "first_moment",
            "mean_square": "second_moment",
            "first_bias": "first_bias_correction",
            "second_bias": "second_bias_correction",
        }
        migrate_format1_keys(self, renamed)

    def minimize(self, loss: Tensor, learning_rate_factor: Tensor | float = 1.0) -> None:
        """Differentiate `loss` and update the parameters once.

        Args:
            loss: A scalar.
            learning_rate_factor: Multiplies the learning rate of this step.
        """
        gradients = torch.autograd.grad(loss, self._trained, materialize_grads=True)
        with torch.no_grad():
            gradient = torch.cat([part.flatten() for part in gradients])
            norm = gradient.square().sum().sqrt()
            is_finite = norm.isfinite()
            clip_factor = (self.max_norm / (norm + NORM_EPSILON)).clamp(max=1)
            gradient = torch.where(is_finite, gradient * clip_factor, 0)
            self.loss.copy_(torch.where(is_finite & self.loss.isfinite(), loss, torch.nan))

            self.first_moment.mul_(BETA_1).add_(gradient, alpha=1 - BETA_1)
            self.second_moment.mul_(BETA_2).add_(gradient.square(), alpha=1 - BETA_2)
            learning_rate = torch.where(is_finite, learning_rate_factor * self.learning_rate, 0)
            step_size = learning_rate * self.second_bias_correction.sqrt() / self.first_bias_correction
            step = step_size * self.first_moment / (self.second_moment.sqrt() + EPSILON)
            for parameter, change in zip(self._trained, step.split(self._sizes), strict=True):
                parameter.sub_(change.view_as(parameter))

            # Stored for the next step: the compiler would otherwise take these powers once for each weight.
            self.count += 1
            self.first_bias_correction.copy_(1 - BETA_1 ** (self.count + 1))
            self.second_bias_correction.copy_(1 - BETA_2 ** (self.count + 1))
