"""SOAP (Vyas et al., 2024): Adam in the eigenbases of each weight matrix's gradient covariances."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

BETA1 = 0.9
BETA2 = 0.99
EPSILON = 1e-12
STEPS_PER_BASIS = 20
MAX_RELATIVE_NORM = 3.0
"""A gradient is clipped to this multiple of the running mean of the gradient norms."""
NORM_WINDOW = 20
"""The number of steps that the running mean covers."""


class _MatrixState:
    """The moments of one parameter, which is viewed as a matrix."""

    def __init__(self, parameter: Tensor) -> None:
        self.matrix = parameter.detach().view(len(parameter), -1)
        self.first_moment = torch.zeros_like(self.matrix)
        self.second_moment = torch.zeros_like(self.matrix)  # In the eigenbases.
        self.covariances = [parameter.new_zeros(size, size) for size in self.matrix.shape]
        self.bases = [torch.eye(size).to(parameter) for size in self.matrix.shape]

    def update(self, gradient: Tensor, step_size: float, updates_bases: bool) -> None:
        gradient = gradient.reshape_as(self.matrix)
        self.covariances[0].addmm_(gradient, gradient.T, beta=BETA2)
        self.covariances[1].addmm_(gradient.T, gradient, beta=BETA2)
        if updates_bases:
            self._update_bases()
        left, right = self.bases
        self.first_moment.lerp_(gradient, 1 - BETA1)
        self.second_moment.lerp_((left.T @ gradient @ right).square(), 1 - BETA2)
        direction = (left.T @ self.first_moment @ right) / (self.second_moment.sqrt() + EPSILON)
        self.matrix.addmm_(left @ direction, right.T, alpha=-step_size)

    def _update_bases(self) -> None:
        """Compute the eigenbases again, and express the second moment in them."""
        bases = [torch.linalg.eigh(covariance.double())[1].float() for covariance in self.covariances]
        left, right = ((new.T @ old).square() for new, old in zip(bases, self.bases, strict=True))
        self.second_moment = left @ self.second_moment @ right.T
        self.bases = bases


class Soap:
    """The SOAP optimizer, with adaptive gradient clipping.

    Args:
        parameters: Tensors in float32 with at least one dimension. Frozen ones are left out.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._states = [_MatrixState(parameter) for parameter in self._parameters]
        self._step_count = 0
        self._mean_norm = 0.0

    def minimize(self, loss: Tensor, learning_rate: float) -> None:
        """Take one step of size `learning_rate` on the scalar `loss`."""
        self.descend(torch.autograd.grad(loss, self._parameters, materialize_grads=True), learning_rate)

    def descend(self, gradients: Sequence[Tensor], learning_rate: float) -> None:
        """Take one step, unless the gradient is zero or not finite.

        Args:
            gradients: One for each trainable parameter, in their order.
            learning_rate: The step size.
        """
        norm = float(torch.nn.utils.get_total_norm(gradients))
        if norm == 0 or not math.isfinite(norm):
            return
        clipped_norm = min(norm, MAX_RELATIVE_NORM * self._mean_norm) if self._step_count else norm
        self._step_count += 1
        self._mean_norm += (clipped_norm - self._mean_norm) / min(self._step_count, NORM_WINDOW)
        step_size = learning_rate * math.sqrt(1 - BETA2**self._step_count) / (1 - BETA1**self._step_count)
        updates_bases = self._step_count % STEPS_PER_BASIS == 1
        for state, gradient in zip(self._states, gradients, strict=True):
            state.update(gradient * (clipped_norm / norm), step_size, updates_bases)
