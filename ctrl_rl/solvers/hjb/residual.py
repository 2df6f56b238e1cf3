"""The HJB residual, defined once for the solver and for every learner."""

from collections.abc import Callable

from torch import Tensor

from ctrl_rl.dynamics.generator import apply_generator
from ctrl_rl.tasks.transitions import Motion


def assemble_hjb_residual(
    V: Tensor,
    LV: Tensor,
    running_rate: Tensor | float,
    discount_rate: Tensor | float,
    advantage_rate: Tensor | float = 0.0,
) -> Tensor:
    """Return e = r + LV − αV − q. It is the same expression for a value with rewards and for J with costs.

    Args:
        V: The value, shape (batch_size,).
        LV: Its expected rate of change ∇V·ṡ + ½tr(σσᵀ∇²V), shape (batch_size,).
        running_rate: r, the reward or cost per second.
        discount_rate: α, per second.
        advantage_rate: q, the advantage of the action per second.
    """
    return running_rate + LV - discount_rate * V - advantage_rate


def hjb_residual(
    value: Callable[[Tensor], Tensor],
    motion: Motion,
    alpha: Tensor | float,
    advantage_rate: Tensor | float = 0.0,
) -> Tensor:
    """Return the HJB residual of a value function, with its derivatives by autodiff.

    Args:
        value: V, from states to shape (batch_size,).
        motion: The states, with the drift, diffusion and reward rate there.
        alpha: The discount rate, per second.
        advantage_rate: The advantage of the action per second.

    Returns:
        In reward per second, shape (batch_size,).
    """
    V, LV = apply_generator(value, motion.state, motion.drift, motion.diffusion)
    return assemble_hjb_residual(V, LV, motion.reward_rate, alpha, advantage_rate)
