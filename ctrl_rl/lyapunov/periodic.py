"""The Φ of a gait: a quadratic form and a linear feedback for each phase."""

import copy
from typing import override

import numpy as np
import torch
from torch import Tensor

from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.lyapunov.prior import Prior, PriorOutput
from ctrl_rl.tasks.periodic import PeriodicProblem


def _apply_matrices(matrices: Tensor, phase: Tensor, vectors: Tensor) -> Tensor:
    """Multiply each of `vectors`, shape (..., columns), by the one of `matrices` that its `phase` selects."""
    if vectors.requires_grad or torch.compiler.is_compiling():
        return (matrices[phase] @ vectors[..., None]).squeeze(-1)
    # A weighted sum of columns copies no matrix. It has no second derivative, and ONNX needs a loop for it.
    _, row_count, column_count = matrices.shape
    indices = phase.reshape(-1, 1) * column_count + torch.arange(column_count, device=phase.device)
    products = torch.nn.functional.embedding_bag(
        indices,
        matrices.mT.reshape(-1, row_count),
        per_sample_weights=vectors.reshape(-1, column_count),
        mode="sum",
    )
    return products.reshape(*phase.shape, row_count)


class PeriodicRegulator(Prior):
    """Φ = xᵀP[phase]x, and the base action of u = K[phase]·x, with its feedback part saturated.

    `solvers.periodic_lqr` fits both.

    The command is part of the observation, and so of x. The features are u.
    The residual gate is zero at rest, so that a learned residual cannot keep the robot moving.

    Args:
        problem: Gives the coordinates, the phases and the first gains.

    Attributes:
        simulator_steps: The steps that the fit took.
    """

    K: Tensor
    feedforward: Tensor
    """Predicts K·x from the reference entries of x."""
    P: Tensor
    dynamics: Tensor
    """[A B] of each phase."""
    simulator_steps: Tensor
    trim: Tensor
    output_map: Tensor
    input_map: Tensor
    next_phases: Tensor
    gates: Tensor

    def __init__(self, problem: PeriodicProblem) -> None:
        super().__init__()
        phase_count, input_size, state_size = problem.initial_gains.shape
        self.coordinates = copy.deepcopy(problem.coordinates)
        self.register_buffer("K", torch.tensor(problem.initial_gains, dtype=torch.float32))
        self.register_buffer("feedforward", self.K[..., -problem.reference_size :].clone())
        self.max_feedback = problem.max_feedback
        self.register_buffer("P", torch.zeros(phase_count, state_size, state_size))
        self.register_buffer("dynamics", torch.zeros(phase_count, state_size, state_size + input_size))
        self.register_buffer("simulator_steps", torch.zeros((), dtype=torch.int64))
        self.register_buffer("next_phases", torch.tensor(problem.next_phases), persistent=False)
        is_moving = problem.next_phases != np.arange(phase_count)
        constants = {
            "trim": problem.trim,
            "output_map": problem.output_map,
            "input_map": np.linalg.pinv(problem.output_map),
            "gates": is_moving[:, None],
        }
        for name, array in constants.items():
            self.register_buffer(name, torch.tensor(array, dtype=torch.float32), persistent=False)
        self.feature_count = input_size

    def set_gains(self, gains: Array, feedforward: Array) -> None:
        """Replace K by `gains`, and its part that depends on the reference alone by that of `feedforward`.

        Both have the shape (phase_count, input_size, state_size).
        """
        self.K.copy_(torch.from_numpy(gains))
        self.feedforward.copy_(torch.from_numpy(feedforward[..., -self.feedforward.shape[-1] :]))

    def set_value(self, dynamics: Array, P: Array) -> None:
        """Replace the models by `dynamics`, and the quadratic forms by `P`."""
        self.dynamics.copy_(torch.from_numpy(dynamics))
        self.P.copy_(torch.from_numpy(P))

    @override
    def forward(self, observation: Tensor, command: Tensor | None = None) -> PriorOutput:
        phase, state = self.coordinates(observation)
        linear_inputs = _apply_matrices(self.K, phase, state)
        feedforward = _apply_matrices(self.feedforward, phase, state[..., -self.feedforward.shape[-1] :])
        inputs = feedforward + self.max_feedback * ((linear_inputs - feedforward) / self.max_feedback).tanh()
        return PriorOutput(self.trim + inputs @ self.output_map, self.gates[phase], inputs)

    @override
    def compute_value(self, observation: Tensor, command: Tensor | None = None) -> Tensor:
        return self._evaluate_form(*self.coordinates(observation))

    @override
    def compute_next_value(
        self, observation: Tensor, action: Tensor, command: Tensor | None = None
    ) -> Tensor:
        phase, state = self.coordinates(observation)
        regressors = torch.cat([state, (action - self.trim) @ self.input_map], -1)
        return self._evaluate_form(self.next_phases[phase], _apply_matrices(self.dynamics, phase, regressors))

    def _evaluate_form(self, phase: Tensor, state: Tensor) -> Tensor:
        return (state * _apply_matrices(self.P, phase, state)).sum(-1)
