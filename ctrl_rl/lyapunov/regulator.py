"""The quadratic Φ of a task's equilibrium, from the discrete-time Riccati equation."""

from dataclasses import replace
from typing import override

import numpy as np
import torch
from torch import Tensor

from ctrl_rl.checkpoint_keys import migrate_format1_keys
from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.dynamics.input_cost import quadratic_form
from ctrl_rl.errors import InputError
from ctrl_rl.lyapunov.config import LQRConfig
from ctrl_rl.lyapunov.prior import Prior, PriorOutput, add_level
from ctrl_rl.tasks.task import Equilibrium


class Regulator(Prior):
    """Φ = eᵀPe in the error e, and the action trim − Ke that minimizes the step's cost plus the next Φ.

    Its features are the projections of the error on the eigenvectors of P and on the rows of K.

    Args:
        equilibrium: The goal, with the linear-quadratic model around it.
        config: Factors on the model's cost weights, and the trust.
        initial_observations: A sample of shape (batch_size, observation_size), which gives Φ its scale.

    Raises:
        InputError: `config.state_weights` has the wrong length, or the Riccati equation has no solution.
    """

    A: Tensor
    B: Tensor
    P: Tensor
    trim: Tensor
    projection: Tensor
    """The eigenvectors of P and then Kᵀ, shape (error_size, error_size + action_size)."""
    eigenvalues: Tensor

    def __init__(self, equilibrium: Equilibrium, config: LQRConfig, initial_observations: Tensor) -> None:
        super().__init__()
        model = equilibrium.model
        error_size = len(model.Q)
        if len(config.state_weights) not in (1, error_size):
            raise InputError(f"lqr.state_weights needs 1 or {error_size} values for this task.")
        root_weights = np.sqrt(np.broadcast_to(config.state_weights, error_size))
        Q = model.Q * np.outer(root_weights, root_weights)
        R = model.R * config.input_weight
        P, K = replace(model, Q=Q, R=R).solve()
        eigenvalues, eigenvectors = np.linalg.eigh(P)
        buffers = {
            "A": model.A,
            "B": model.B,
            "P": P,
            "trim": equilibrium.trim,
            "projection": np.hstack([eigenvectors, K.T]),
            "eigenvalues": eigenvalues.clip(min=0),
        }
        for name, array in buffers.items():
            self.register_buffer(name, torch.tensor(array, dtype=torch.float32).contiguous())
        self.error = equilibrium.error
        self.feature_count = error_size + len(K)
        self._fit_levels(initial_observations, config.trust)
        migrate_format1_keys(self, {"axes": "projection", "curvatures": "eigenvalues"})

    @property
    def gain(self) -> Array:
        """K, shape (action_size, error_size)."""
        return np.asarray(self.projection[:, len(self.P) :].T.numpy(force=True), np.float64)

    @override
    def forward(self, observation: Tensor, command: Tensor | None = None) -> PriorOutput:
        error_size = len(self.P)
        projected = self.error(observation) @ self.projection
        value = (self.eigenvalues * projected[..., :error_size].square()).sum(-1, keepdim=True)
        return PriorOutput(
            action=self.trim - projected[..., error_size:],
            residual_gate=self._compute_residual_gate(value),
            features=projected * add_level(value, self.initial_level).rsqrt(),
        )

    @override
    def compute_value(self, observation: Tensor, command: Tensor | None = None) -> Tensor:
        return quadratic_form(self.P, self.error(observation))

    @override
    def compute_next_value(
        self, observation: Tensor, action: Tensor, command: Tensor | None = None
    ) -> Tensor:
        next_error = self.error(observation) @ self.A.T + (action - self.trim) @ self.B.T
        return quadratic_form(self.P, next_error)
