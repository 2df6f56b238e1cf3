"""The cost-to-go J = Φ + f_θ, in a form that is positive definite for every θ."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor, nn

from ctrl_rl.checkpoint_keys import migrate_format1_keys
from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.dynamics.system import System

MIN_CURVATURE_FRACTION = 0.01
"""ε, as a fraction of the smallest eigenvalue of the scaled P."""
OUTPUT_GAIN = 0.6

FORMAT_1_KEYS = {
    "root": "quadratic_factor",
    "first": "first_weights",
    "second": "second_weights",
    "lever": "input_projection",
    "bend": "output_projection",
    "stretch": "log_scale_weights",
    "branches": "branch_weights",
    "shift": "offset_weights",
    "floor": "min_curvature",
    "level": "typical_value",
}


@dataclass(frozen=True)
class Architecture:
    """The sizes and the structure of a `CostToGo`."""

    width: int
    """The size of each of the two hidden layers."""
    branch_count: int
    """J is the minimum of this many smooth functions, so that it can have nondifferentiable points."""
    is_anchored: bool
    """Whether the Hessian at the goal is fixed at that of Φ. Otherwise Φ only initializes it."""
    is_centered: bool
    """Whether J is zero at the goal and positive elsewhere. It is not with diffusion, for example."""
    branch_offset: float = 0.0
    """Added to log J in every branch but the first. It keeps J smooth around the goal, as a proof needs."""


def _apply_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return σ(x) and its derivative. σ is bounded, so J grows at most quadratically outside the domain."""
    output = x.sigmoid()
    return output, torch.addcmul(output, output, output, value=-1)


def _make_parameter(*shape: int, std: float) -> nn.Parameter:
    return nn.Parameter(std * torch.randn(shape, dtype=torch.float32))


class CostToGo(nn.Module):
    """J = S·exp(g), with S = |Lz + n(z)|² + ε|z|².

    z is the scaled error, with each angle as its sine and 1 − cosine, and |Lz|² + ε|z|² is Φ. The networks n
    and g are zero at the goal, and so is the Jacobian of n, so J and Φ agree there to second order.

    With h the last hidden layer less its value at the goal:

    - L is `quadratic_factor`, and ε is `min_curvature`.
    - n = (h ⊙ z `input_projection`) `output_projection`.
    - g = h `log_scale_weights`. Each column of `branch_weights` is added to give one branch.
    - An uncentered J adds `typical_value` · (h `offset_weights` + `offset`).

    The constructor draws from torch's global generator.

    Args:
        system: Gives the goal, the scale and the angles.
        architecture: The sizes and the structure.
    """

    goal: Tensor
    scale: Tensor
    is_angle: Tensor
    angle_columns: Tensor
    axis_gains: Tensor
    min_curvature: Tensor
    typical_value: Tensor
    branch_offsets: Tensor

    def __init__(self, system: System, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.has_angles = bool(system.angles)
        self._exact_goal = system.goal
        size = system.state_size + sum(system.is_angle)
        width = architecture.width
        branch_count = architecture.branch_count

        # A format-1 run that learned on a solution hashed these tensors in the order of registration.
        self.register_buffer("goal", torch.tensor(system.goal))
        self.register_buffer("scale", torch.tensor(system.scale))
        self.register_buffer("is_angle", torch.tensor(system.is_angle))
        self.register_buffer("angle_columns", torch.eye(system.state_size)[:, system.is_angle].contiguous())
        self.register_buffer("axis_gains", torch.ones(size))
        self.register_buffer("min_curvature", torch.ones(()))
        self.register_buffer("typical_value", torch.ones(()))
        branch_offsets = architecture.branch_offset * torch.arange(branch_count).sign()
        self.register_buffer("branch_offsets", branch_offsets, persistent=False)

        self.quadratic_factor = nn.Parameter(torch.eye(size), requires_grad=not architecture.is_anchored)
        self.first_weights = _make_parameter(size, width, std=1.5 * size**-0.5)
        self.first_bias = _make_parameter(width, std=0.75)
        self.second_weights = _make_parameter(width, width, std=0.6 * width**-0.5)
        self.second_bias = _make_parameter(width, std=0.1)
        self.input_projection = _make_parameter(size, width, std=size**-0.5)
        self.output_projection = _make_parameter(width, size, std=0)
        self.log_scale_weights = _make_parameter(width, std=0)
        self.branch_weights = _make_parameter(width, branch_count, std=0.02) if branch_count > 1 else None
        self.offset_weights = None if architecture.is_centered else _make_parameter(width, std=0)
        self.offset = None if architecture.is_centered else _make_parameter(1, std=0)
        migrate_format1_keys(self, FORMAT_1_KEYS)

    @torch.no_grad()
    def initialize(self, P: Array, typical_value: float, offset: float) -> None:
        """Make J equal to eᵀPe + offset near the goal.

        Args:
            P: Positive definite, shape (state_size, state_size).
            typical_value: The order of magnitude of J over the domain.
            offset: J at the goal. A centered J ignores it.
        """
        scale = self.scale.numpy()
        scaled_P = P * np.outer(scale, scale)
        # 1 − cos gets the weight of its angle, so that Φ measures the angle by its chord.
        angle_weights = np.diag(scaled_P.diagonal()[self.is_angle.numpy()])
        eigenvalues, eigenvectors = np.linalg.eigh(block_diag(scaled_P, angle_weights))
        min_curvature = MIN_CURVATURE_FRACTION * eigenvalues[0]
        gains = (typical_value * eigenvalues.clip(min=typical_value)) ** 0.25
        self.quadratic_factor.copy_(torch.tensor(eigenvectors * np.sqrt(eigenvalues - min_curvature) / gains))
        self.axis_gains.copy_(torch.tensor(gains))
        self.min_curvature.fill_(min_curvature)
        self.typical_value.fill_(typical_value)
        if self.offset is not None:
            self.offset.fill_(offset / typical_value)

    def subtract_goal_value(self, value: Tensor) -> Tensor:
        """Return `value` less J at the goal, and at least zero. Diffusion adds that constant to J."""
        if self.offset is None:
            return value
        return (value - self.typical_value * self.offset[0]).clamp(min=0)

    def compute_features(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return z, and the cosine of each scaled error if the state has an angle.

        Args:
            x: States, shape (..., state_size).
        """
        # The buffer is stored in float32, and a proof in float64 needs J centered on the goal itself.
        goal = x.new_tensor(self._exact_goal) if x.dtype == torch.float64 else self.goal
        error = (x - goal) / self.scale
        if not self.has_angles:
            return error, None
        cosine = error.cos()
        half_angle_sine = (error @ self.angle_columns / 2).sin()
        z = torch.cat([torch.where(self.is_angle, error.sin(), error), 2 * half_angle_sine.square()], -1)
        return z, cosine

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return J and ∇J. The gradient is written out, so that export and tracing see plain arithmetic.

        Args:
            x: States, shape (..., state_size).

        Returns:
            J with shape (...), and ∇J with the shape of `x`.
        """
        z, cosine = self.compute_features(x)

        # tanh(a) = 2σ(2a) − 1, with the factors folded into the weights: torch's tanh is far slower.
        first_weights = 2 * self.first_weights
        first_bias = 2 * self.first_bias
        second_weights = 4 * self.second_weights
        second_bias = 2 * (self.second_bias - self.second_weights.sum(0))
        first_layer, first_derivative = _apply_sigmoid(nn.functional.linear(z, first_weights.T, first_bias))
        second_layer, second_derivative = _apply_sigmoid(
            nn.functional.linear(first_layer, second_weights.T, second_bias)
        )
        hidden = second_layer - (first_bias.sigmoid() @ second_weights + second_bias).sigmoid()

        output_projection = OUTPUT_GAIN * self.output_projection * self.axis_gains
        quadratic_factor = self.quadratic_factor * self.axis_gains
        projected = z @ self.input_projection
        embedding = z @ quadratic_factor + (hidden * projected) @ output_projection
        S = embedding.square().sum(-1, keepdim=True) + self.min_curvature * z.square().sum(-1, keepdim=True)
        factor, grad_S, log_scale_weights = self._compute_factor(hidden, S)
        value = factor * S

        # The backward pass. grad_NAME is the derivative of J by NAME.
        grad_embedding = 2 * grad_S * embedding
        grad_product = grad_embedding @ output_projection.T
        grad_hidden = torch.addcmul(grad_product * projected, value, log_scale_weights)
        if self.offset_weights is not None and self.offset is not None:
            value = value + self.typical_value * (hidden @ self.offset_weights[:, None] + self.offset)
            grad_hidden = grad_hidden + self.typical_value * self.offset_weights
        grad_first_layer = (grad_hidden * second_derivative) @ second_weights.T
        grad_z = (grad_first_layer * first_derivative) @ first_weights.T
        grad_z = grad_z + (grad_product * hidden) @ self.input_projection.T
        grad_z = grad_z + grad_embedding @ quadratic_factor.T
        grad_z = grad_z + 2 * self.min_curvature * grad_S * z
        grad_error = grad_z if cosine is None else self._backpropagate_angles(grad_z, z, cosine)
        return value[..., 0], grad_error / self.scale

    def _compute_factor(self, hidden: Tensor, S: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return J / S, the derivative of J by S, and the weights of g in the active branch."""
        if self.branch_weights is None:
            log_scale_weights = 2 * self.log_scale_weights
            factor = (hidden @ log_scale_weights)[..., None].exp()
            return factor, factor, log_scale_weights
        branch_weights = 2 * (self.log_scale_weights[:, None] + self.branch_weights)
        # A nonsmooth J levels off far from the goal, while Φ keeps growing.
        saturation = self.typical_value / (self.typical_value + S)
        log_scale, branch_index = (hidden @ branch_weights + self.branch_offsets).min(-1, keepdim=True)
        factor = log_scale.exp() * saturation
        return factor, factor * saturation, nn.functional.embedding(branch_index[..., 0], branch_weights.T)

    def _backpropagate_angles(self, grad_z: Tensor, z: Tensor, cosine: Tensor) -> Tensor:
        """Return the derivative of J by the scaled error, through the sine and 1 − cosine of each angle."""
        state_size = len(self.goal)
        grad_error = grad_z[..., :state_size]
        grad_versine = grad_z[..., state_size:] @ self.angle_columns.T
        return torch.where(
            self.is_angle, grad_error * cosine + grad_versine * z[..., :state_size], grad_error
        )
