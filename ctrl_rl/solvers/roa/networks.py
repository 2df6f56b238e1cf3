"""A Lyapunov function and a policy that are anchored at the equilibrium whatever their weights are."""

from itertools import pairwise
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor, nn

from ctrl_rl.checkpoint_keys import migrate_format1_keys
from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.dynamics.riccati import get_input_range
from ctrl_rl.dynamics.system import System
from ctrl_rl.verification.loop import compute_proof_domain, make_closed_loop

FIT_SAMPLE_COUNT = 4096
MIN_NONLINEAR_FRACTION = 1e-3
"""A component of the drift is a feature if a linear fit leaves this fraction of its standard deviation."""
INITIAL_BIAS_STD = 0.5
LOG_VALUE_OFFSET = 0.7
"""About log 2, so that the untrained V is 1 where its quadratic is."""


class EncodedState(NamedTuple):
    """The output of `Features`, for the error e from the equilibrium.

    Attributes:
        features: The networks' input, shape (batch_size, Features.size).
        whitened_error: e in coordinates where its squared length is eᵀPe, shape (batch_size, state_dim).
        squared_norm: eᵀPe, shape (batch_size, 1).
    """

    features: Tensor
    whitened_error: Tensor
    squared_norm: Tensor


def _fit_drift_projection(drift: Array, scaled_error: Array) -> Array:
    """Return the matrix that maps [scaled_error, drift] to the drift's normalized nonlinear components."""
    state_size = drift.shape[1]
    if not np.isfinite(drift).all():
        return np.zeros((2 * state_size, 0))
    linear_fit = np.linalg.lstsq(scaled_error, drift)[0]
    residual_std = (drift - scaled_error @ linear_fit).std(0)
    projection = np.vstack([-linear_fit, np.eye(state_size)]) / (2 * residual_std + 1e-300)
    return np.asarray(projection[:, residual_std > MIN_NONLINEAR_FRACTION * drift.std(0)])


class Features(nn.Module):
    """The error at the scale of the domain and of the linear regime, and the drift's nonlinear part.

    The last gives a small network the plant's own nonlinearity, such as a pendulum's sine over several turns.

    Args:
        system: The plant.
        center: The equilibrium, shape (state_dim,).
        P: The linear regime is about eᵀPe < 1. Shape (state_dim, state_dim).

    Attributes:
        size: The number of features.
    """

    center: Tensor
    scale: Tensor
    cholesky_factor: Tensor
    drift_projection: Tensor

    def __init__(self, system: System, center: Array, P: Array) -> None:
        super().__init__()
        low, high = compute_proof_domain(system)
        self._drift = make_closed_loop(system, None)
        self._wrap = system.wrap
        x = np.random.default_rng(0).uniform(low, high, (FIT_SAMPLE_COUNT, len(low)))
        drift = self._drift(system.wrap(torch.tensor(x))).numpy(force=True)
        projection = _fit_drift_projection(drift, 2 * (x - center) / (high - low))
        self.register_buffer("center", torch.tensor(center))
        self.register_buffer("scale", torch.tensor((high - low) / 2))
        self.register_buffer("cholesky_factor", torch.tensor(np.linalg.cholesky(P)))
        self.register_buffer("drift_projection", torch.tensor(projection))
        self.size = 2 * len(low) + projection.shape[1]
        migrate_format1_keys(
            self, {"centre": "center", "root": "cholesky_factor", "mixing": "drift_projection"}
        )

    def forward(self, x: Tensor) -> EncodedState:
        """Encode states `x` of shape (batch_size, state_dim)."""
        error = self._wrap(x - self.center)
        scaled_error = error / self.scale
        whitened_error = error @ self.cholesky_factor
        squared_norm = whitened_error.square().sum(-1, keepdim=True)
        parts = [2 * scaled_error, whitened_error * (1 + squared_norm).rsqrt()]
        if self.drift_projection.shape[1]:
            parts.append(torch.cat([scaled_error, self._drift(self._wrap(x))], -1) @ self.drift_projection)
        return EncodedState(torch.cat(parts, -1), whitened_error, squared_norm)


class TanhNetwork(nn.Module):
    """An MLP whose output begins at zero. Each bias is its matrix's last row, so SOAP has fewer matrices.

    Args:
        *sizes: The widths of the input, the hidden layers and the output.
    """

    def __init__(self, *sizes: int) -> None:
        super().__init__()
        self.layers = nn.ParameterList()
        for input_size, output_size in pairwise(sizes):
            weight = torch.randn(input_size, output_size) / input_size**0.5
            bias = INITIAL_BIAS_STD * torch.randn(1, output_size)
            self.layers.append(torch.cat([weight, bias]))
        nn.init.zeros_(self.layers[-1])

    @override
    def forward(self, x: Tensor) -> Tensor:
        for index, layer in enumerate(self.layers):
            x = torch.addmm(layer[-1], x.tanh() if index > 0 else x, layer[:-1])
        return x


class ZubovFunction(nn.Module):
    """V = q·exp(g)/(1 + q), with q a learned quadratic and g a network. It is zero only at the equilibrium.

    Args:
        features: The encoding of the state.
        width: Of the two hidden layers.
    """

    def __init__(self, features: Features, width: int) -> None:
        super().__init__()
        self.features = features
        self.network = TanhNetwork(features.size, width, width, 1)
        self.quadratic_factor = nn.Parameter(torch.eye(len(features.center)))
        migrate_format1_keys(self, {"bowl": "quadratic_factor"})

    def forward(self, x: Tensor) -> Tensor:
        """Return V, shape (batch_size,), for states `x` of shape (batch_size, state_dim)."""
        features, whitened_error, _ = self.features(x)
        quadratic = (whitened_error @ self.quadratic_factor).square().sum(-1)
        factor = torch.exp(self.network(features)[:, 0] + LOG_VALUE_OFFSET)
        return torch.mul(factor, quadratic / (1 + quadratic))


class SquashedPolicy(nn.Module):
    """LQR next to the equilibrium and a network away from it, squashed into the input bounds by tanh.

    Args:
        system: The plant. Its u* must be strictly inside `input_bounds`.
        features: The encoding of the state.
        K: The LQR gain, shape (input_dim, state_dim).
        width: Of the two hidden layers.
    """

    input_center: Tensor
    input_half_width: Tensor
    offset: Tensor
    gain: Tensor

    def __init__(self, system: System, features: Features, K: Array, width: int) -> None:
        super().__init__()
        low, high = get_input_range(system)
        center = (high + low) / 2
        half_width = (high - low) / 2
        normalized_trim = (system.trim - center) / half_width
        squash_derivative = half_width * (1 - normalized_trim**2)
        gain = np.linalg.solve(features.cholesky_factor.numpy(), -K.T) / squash_derivative
        self.register_buffer("input_center", torch.tensor(center))
        self.register_buffer("input_half_width", torch.tensor(half_width))
        self.register_buffer("offset", torch.tensor(np.arctanh(normalized_trim)))
        self.register_buffer("gain", torch.tensor(gain))
        self.features = features
        self.network = TanhNetwork(features.size, width, width, len(center))
        self._clip = system.clip
        migrate_format1_keys(self, {"middle": "input_center", "span": "input_half_width"})

    def compute_preactivation(self, x: Tensor) -> Tensor:
        """Return the argument of tanh, shape (batch_size, input_dim), for states `x`."""
        features, whitened_error, squared_norm = self.features(x)
        lqr_weight = (1 + squared_norm).rsqrt()
        lqr_term = self.offset + lqr_weight * (whitened_error @ self.gain)
        return torch.addcmul(lqr_term, 1 - lqr_weight.square(), self.network(features))

    def squash_input(self, preactivation: Tensor) -> Tensor:
        """Return the input for `preactivation`, in the same shape."""
        return self.input_center + self.input_half_width * preactivation.tanh()

    def forward(self, x: Tensor) -> Tensor:
        """Return inputs (batch_size, input_dim) for states `x` of shape (batch_size, state_dim)."""
        return self._clip(self.squash_input(self.compute_preactivation(x)))
