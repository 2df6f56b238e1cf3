"""The infinitesimal generator: the expected rate of change of a function along the dynamics."""

from collections.abc import Callable

import torch
from torch import Tensor


def _compute_gradient(outputs: Tensor, state: Tensor) -> Tensor:
    """Return each row's gradient. The rows of a batch are independent, so one backward pass suffices."""
    if not outputs.requires_grad:
        return torch.zeros_like(state)
    return torch.autograd.grad(outputs.sum(), state, create_graph=True, materialize_grads=True)[0]


def compute_generator(
    gradient: Tensor, multiply_hessian: Callable[[Tensor], Tensor], drift: Tensor, diffusion: Tensor | None
) -> Tensor:
    """Return LV = ∇V·drift + ½ tr(σσᵀ∇²V) from the derivatives of V, shape (batch_size,).

    Args:
        gradient: ∇V, shape (batch_size, state_size).
        multiply_hessian: Maps a column of σ, shape (state_size,), to ∇²V times it for each row.
        drift: Per second, shape (batch_size, state_size).
        diffusion: σ, shape (state_size, noise_size), or None for a deterministic plant.
    """
    rate = (gradient * drift).sum(-1)
    if diffusion is not None:
        for column in diffusion.unbind(-1):
            rate = rate + 0.5 * (multiply_hessian(column) * column).sum(-1)
    return rate


def apply_generator(
    function: Callable[[Tensor], Tensor], state: Tensor, drift: Tensor, diffusion: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return V and LV = ∇V·drift + ½ tr(σσᵀ∇²V), both differentiable in the parameters of V.

    Args:
        function: V, from states to shape (batch_size,).
        state: Shape (batch_size, state_size).
        drift: Per second, shape (batch_size, state_size).
        diffusion: σ, shape (state_size, noise_size), or None for a deterministic plant.
    """
    state = state.detach().requires_grad_()
    with torch.enable_grad():
        value = function(state)
        gradient = _compute_gradient(value, state)
        rate = compute_generator(
            gradient, lambda column: _compute_gradient((gradient * column).sum(-1), state), drift, diffusion
        )
    return value, rate
