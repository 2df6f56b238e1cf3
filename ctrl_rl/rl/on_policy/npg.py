"""Natural policy gradient."""

from collections.abc import Callable
from typing import override

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from ctrl_rl.checkpoint_keys import migrate_format1_keys
from ctrl_rl.config.workflows import TrainConfig
from ctrl_rl.numerics import compute_trust_region_scale, solve_conjugate_gradients
from ctrl_rl.rl.actor_critic import list_group_keys
from ctrl_rl.rl.algorithm import Problem
from ctrl_rl.rl.on_policy.base import OnPolicy

FISHER_STRIDE = 4
"""The Fisher matrix is estimated on one sample in this many."""
STEP_METRICS = ("surrogate_gain", "kl")

StepEvaluator = Callable[[float], tuple[float, float]]
"""Moves the actor by a fraction of the step. Returns the surrogate's improvement and the KL divergence."""


class NPG(OnPolicy):
    """One step along F⁻¹g for each rollout, whose length in KL divergence is `trust_region.max_kl`."""

    defaults = {"ppo": {"horizon": 64, "epochs": 5}}
    step_metrics: Tensor
    """The STEP_METRICS of the latest step. They stay NaN once a step was not finite, which stops the run."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.trust_region = self.config.trust_region
        self.register_buffer("step_metrics", torch.zeros(len(STEP_METRICS)))
        migrate_format1_keys(self, {"latest": "step_metrics"})

    @classmethod
    @override
    def get_used_settings(cls, config: TrainConfig) -> frozenset[str]:
        return super().get_used_settings(config) | list_group_keys("trust_region", config.trust_region)

    def choose_step_fraction(self, evaluate_step: StepEvaluator, max_kl: float) -> float:
        """Return the fraction of the natural step to take, given `evaluate_step` and the limit `max_kl`."""
        return 1.0

    @override
    def update_actor(self, minibatches: list[Tensor], old_log_prob: Tensor, advantage: Tensor) -> None:
        batch = self.rollout.get_samples()
        residual_actions = self.rollout.get_residual_actions()
        initial_mean = self.policy.residual(self.features)
        old_mean = initial_mean.detach()
        old_log_std = self.distribution.log_std.detach().clone()
        # Recomputed, since the observation statistics have changed since the actions were drawn.
        old_log_prob = self.distribution.compute_log_prob(old_mean, residual_actions).detach()

        def compute_surrogate(mean: Tensor) -> Tensor:
            ratio = (self.distribution.compute_log_prob(mean, residual_actions) - old_log_prob).exp()
            return (ratio * advantage).mean() - self.compute_extra_loss(batch)

        initial_surrogate = compute_surrogate(initial_mean)
        gradient = self._compute_flat_gradient(initial_surrogate)
        direction = self._solve_fisher_system(gradient, old_mean, old_log_std)
        max_kl = self.trust_region.max_kl * float(self.learning_rate_factor)
        step = compute_trust_region_scale(float(gradient @ direction), max_kl) * direction
        initial_parameters = parameters_to_vector(self.actor_parameters).detach()

        @torch.no_grad()
        def evaluate_step(fraction: float) -> tuple[float, float]:
            self._set_flat_parameters(initial_parameters + fraction * step)
            mean = self.policy.residual(self.features)
            improvement = compute_surrogate(mean) - initial_surrogate
            return float(improvement), float(self.distribution.compute_kl(old_mean, old_log_std, mean))

        if all(tensor.isfinite().all() for tensor in (step, gradient, self.step_metrics)):
            fraction = self.choose_step_fraction(evaluate_step, max_kl)
            self.step_metrics.copy_(torch.tensor(evaluate_step(fraction)))
        else:
            self.step_metrics.fill_(torch.nan)

    @override
    def get_actor_metrics(self) -> dict[str, float]:
        return dict(zip(STEP_METRICS, self.step_metrics.tolist(), strict=True))

    def _solve_fisher_system(self, gradient: Tensor, old_mean: Tensor, old_log_std: Tensor) -> Tensor:
        """Return (F + damping·I)⁻¹·gradient, where F is the Hessian of the KL divergence."""
        mean = self.policy.residual(self.features[::FISHER_STRIDE])
        kl = self.distribution.compute_kl(old_mean[::FISHER_STRIDE], old_log_std, mean)
        kl_gradient = self._compute_flat_gradient(kl, create_graph=True)

        def multiply_by_fisher(vector: Tensor) -> Tensor:
            return self._compute_flat_gradient(kl_gradient @ vector) + self.trust_region.damping * vector

        return solve_conjugate_gradients(multiply_by_fisher, gradient, self.trust_region.iterations)

    def _compute_flat_gradient(self, scalar: Tensor, create_graph: bool = False) -> Tensor:
        gradients = torch.autograd.grad(
            scalar, self.actor_parameters, retain_graph=True, create_graph=create_graph
        )
        return torch.cat([gradient.flatten() for gradient in gradients])

    def _set_flat_parameters(self, vector: Tensor) -> None:
        """Copy in place: torch's vector_to_parameters would rebind storage that compiled steps read."""
        parts = vector.split([parameter.numel() for parameter in self.actor_parameters])
        for parameter, part in zip(self.actor_parameters, parts, strict=True):
            parameter.copy_(part.view_as(parameter))
