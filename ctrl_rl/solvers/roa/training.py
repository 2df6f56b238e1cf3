"""Enlarging {V < 1} under Zubov's equation, relaxed to an inequality so that a proof has a margin.

With ℓ = log V and time in the plant's own unit, it requires dℓ/dt ≤ −margin + OUTSIDE_RELAXATION·max(ℓ, 0),
and ℓ > 0 where trajectories leave the domain. Among such V the least has the largest region. So the loss
lowers ℓ at the region's boundary, and penalizes each violation with a weight that increases.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ctrl_rl.compilation.compiled_step import CompiledStep, Step
from ctrl_rl.dynamics.system import System
from ctrl_rl.solvers.hjb.soap import Soap
from ctrl_rl.solvers.roa.networks import SquashedPolicy, ZubovFunction
from ctrl_rl.solvers.roa.samples import BATCH_PART_SIZES, TrainingSamples
from ctrl_rl.verification.loop import StateFunction, compute_proof_domain

OUTSIDE_RELAXATION = 2.0
LEVEL_MARGIN = 0.02
"""In ℓ. The conditions extend this far beyond V = 1."""
INWARD_MARGIN = 0.04
"""The speed at which trajectories must enter the domain, in half-widths per unit of the plant's time."""
VOLUME_LOSS_WIDTH = 0.1
"""In ℓ. The loss that enlarges the region vanishes over about this distance inside its boundary."""
POLICY_LOSS_WEIGHT = 0.03
"""The weight on making V decrease everywhere, and not only where a condition fails."""
SATURATION_THRESHOLD = 3
SATURATION_WEIGHT = 0.3
"""On the squared excess of the policy's preactivation over SATURATION_THRESHOLD."""
HINGE_SMOOTHING = 0.02
MAX_RAISED_LOG_VALUE = 0.1
"""A violation raises V only where ℓ is below this."""
MAX_SEARCHED_LOG_VALUE = 0.15
"""Where ℓ is higher or undefined, adversarial samples see MIN_VIOLATION."""
MIN_VIOLATION = -9
MAX_VIOLATION = 0.3
LOG_EPSILON = 1e-30
SPEED_SAMPLE_COUNT = 4096
LEARNING_RATE = 4e-3
WARMUP_SEARCHES = 10
STEPS_PER_SEARCH = 16
"""Gradient steps between two updates of the samples."""


class PenaltySchedule(NamedTuple):
    """Higher penalties cost volume, but save boxes in the proof and keep second equilibria from forming.

    Attributes:
        margin: The largest rate of decrease of ℓ that is required, per unit of the plant's time.
        penalty_weights: The first and the last weight on violations, which increases geometrically.
        adversarial_weights: The same for the adversarial samples.
    """

    margin: float
    penalty_weights: tuple[float, float]
    adversarial_weights: tuple[float, float]


CONSERVATIVE = PenaltySchedule(0.1, (10, 50), (10, 10))
AGGRESSIVE = PenaltySchedule(0.04, (1, 30), (0.1, 10))
"""For a loop in the plane with no policy to learn."""


class LossTerms(NamedTuple):
    """Functions of a batch of states, each of shape (batch_size,).

    Attributes:
        log_value: ℓ.
        decrease_violation: Positive where the condition on dℓ/dt fails.
        boundary_violation: Positive where the condition on the domain's faces fails.
        policy_loss: A normalized dℓ/dt that trains only the policy, plus the penalty on its saturation.
    """

    log_value: Tensor
    decrease_violation: Tensor
    boundary_violation: Tensor
    policy_loss: Tensor


def _compute_hinge(violation: Tensor) -> Tensor:
    positive = violation.relu()
    return torch.log1p(positive.square() / (positive + HINGE_SMOOTHING))


def _interpolate_geometrically(ends: tuple[float, float], fraction: float) -> float:
    first, last = ends
    return float(first * (last / first) ** fraction)


class RegionTrainer:
    """Trains V in place, in float32, together with the policy if that is a SquashedPolicy.

    Args:
        system: The plant.
        value: V.
        policy: Maps states to inputs.
        slowest_rate: The decay rate of the linearized loop's slowest mode, in 1/s.
        use_compile: Whether to compile the steps.

    Attributes:
        model_steps: The number of states at which the dynamics have been evaluated.
    """

    def __init__(
        self,
        system: System,
        value: ZubovFunction,
        policy: StateFunction,
        slowest_rate: float,
        use_compile: bool,
    ) -> None:
        self.system = system
        self.value = value
        self.policy = policy
        learns_policy = isinstance(policy, SquashedPolicy)
        modules = nn.ModuleList([value, policy] if isinstance(policy, SquashedPolicy) else [value])
        self.weights = list(modules.parameters())
        self._initial_weights = [weight.detach().clone() for weight in self.weights]
        self.optimizer = Soap(self.weights)
        low, high = (torch.tensor(corner, dtype=torch.float32) for corner in compute_proof_domain(system))
        features = value.features
        self.samples = TrainingSamples(low, high, features.center, features.cholesky_factor.inverse())

        x = system.wrap(self.samples.sample_uniform(SPEED_SAMPLE_COUNT))
        drift = system.dynamics(x, x.new_tensor(system.trim).expand(len(x), -1)).detach()
        median_speed = (drift / self.samples.half_widths).norm(dim=1).nanmedian()
        self.time_unit = 1 / median_speed.clamp(min=slowest_rate / 10)
        self.schedule = CONSERVATIVE if system.state_size > 2 or learns_policy else AGGRESSIVE
        self.margin = (0.6 * slowest_rate * self.time_unit).clamp(max=self.schedule.margin)

        def prepare_step(step: Step) -> Step:
            return CompiledStep(step, modules) if use_compile else step

        self._gradient_step = prepare_step(self._compute_gradient)
        self._violation_step = prepare_step(self._compute_violation)
        self._log_value_step = prepare_step(self._compute_log_value)
        self.model_steps = 0

    @torch.no_grad()
    def reset_training(self) -> None:
        """Restore the initial weights, and draw other samples. The compiled steps stay valid."""
        for weight, initial_weight in zip(self.weights, self._initial_weights, strict=True):
            weight.copy_(initial_weight)
        self.optimizer = Soap(self.weights)
        self.samples.reset_samples()

    @property
    def has_violation(self) -> bool:
        """Whether an adversarial sample has found a state where V does not decrease at all."""
        return bool((self.samples.violations > self.margin).any())

    def train(self, step_count: int, initial_progress: float = 0.0) -> Iterator[float]:
        """Take gradient steps, and yield the completed fraction after each update of the samples.

        Args:
            step_count: The number of gradient steps.
            initial_progress: The fraction of the penalty and learning-rate schedules to begin at.
        """
        samples = self.samples
        search_count = max(1, step_count // STEPS_PER_SEARCH)
        weight_sizes = [weight.numel() for weight in self.weights]
        for search in range(search_count):
            samples.step_mcmc(self._log_value_step)
            samples.step_adversarial(self._violation_step)
            progress = initial_progress + (1 - initial_progress) * search / search_count
            loss_weights = self._make_loss_weights(progress)
            learning_rate = LEARNING_RATE * min(1, (search + 1) / WARMUP_SEARCHES, 2 * (1 - progress))
            for batch in samples.sample_batches(STEPS_PER_SEARCH):
                gradient = self._gradient_step(batch, loss_weights)
                self.optimizer.descend(gradient.split(weight_sizes), learning_rate)
            self.model_steps += STEPS_PER_SEARCH * sum(BATCH_PART_SIZES)
            self.model_steps += 3 * len(samples.adversarial_samples)
            yield (search + 1) / search_count
        samples.step_adversarial(self._violation_step)

    def _make_loss_weights(self, progress: float) -> Tensor:
        """Return each state's weight on the decrease, boundary and volume losses, shape (3, batch_size)."""
        penalty = _interpolate_geometrically(self.schedule.penalty_weights, progress)
        adversarial = _interpolate_geometrically(self.schedule.adversarial_weights, progress)
        adversarial *= float(self.samples.priorities.mean())
        part_weights = torch.tensor(
            [
                [penalty, penalty / 10, 0, adversarial],
                [0, 0, penalty, adversarial],
                [1, 0, 0, 0],
            ]
        )
        part_sizes = torch.tensor(BATCH_PART_SIZES)
        return (part_weights / part_sizes).repeat_interleave(part_sizes, 1)

    def _compute_terms(self, x: Tensor, create_graph: bool) -> LossTerms:
        system = self.system
        samples = self.samples
        x = x.detach().requires_grad_()
        log_value = (self.value(x) + LOG_EPSILON).log()
        [gradient] = torch.autograd.grad(log_value.sum(), x, create_graph=create_graph)
        x = x.detach()
        if isinstance(self.policy, SquashedPolicy):
            preactivation = self.policy.compute_preactivation(x)
            u = self.policy.squash_input(preactivation)
            saturation = (preactivation.abs() - SATURATION_THRESHOLD).relu().square().sum(1)
        else:
            u = system.clip(self.policy(system.wrap(x))).detach()
            saturation = torch.zeros_like(log_value)
        drift = (self.time_unit * system.dynamics(system.wrap(x), u)).nan_to_num(0, 0, 0)
        log_value_rate = (gradient * drift).sum(1)
        relaxation = OUTSIDE_RELAXATION * (log_value - LEVEL_MARGIN).relu()
        decrease_violation = log_value_rate + self.margin - relaxation

        # On an axis where the state is not at a face, the outward speed counts as −1.
        velocity = drift / samples.half_widths
        outward_speeds = velocity.where(x >= samples.high, -velocity.where(x <= samples.low, 1))
        outward_speed = outward_speeds.amax(1) + INWARD_MARGIN
        exit_violation = (3 * LEVEL_MARGIN - log_value) * (50 * outward_speed).clamp(0, 1)
        boundary_violation = exit_violation + 10 * outward_speed.clamp(max=0)

        gradient = gradient.detach()
        normalized_rate = (gradient * drift).sum(1) / ((gradient * samples.half_widths).norm(dim=1) + 1)
        policy_loss = normalized_rate + SATURATION_WEIGHT * saturation
        return LossTerms(log_value, decrease_violation, boundary_violation, policy_loss)

    def _compute_gradient(self, x: Tensor, loss_weights: Tensor) -> Tensor:
        terms = self._compute_terms(x, create_graph=True)
        log_value = terms.log_value
        hinge = _compute_hinge(terms.decrease_violation)
        # At a second equilibrium the hinge has no gradient, so a violation also raises V there.
        decrease_loss = hinge - (hinge.detach() * log_value).where(log_value < MAX_RAISED_LOG_VALUE, 0)
        volume_loss = VOLUME_LOSS_WIDTH * nn.functional.softplus(log_value / VOLUME_LOSS_WIDTH + 2)
        volume_loss = volume_loss + POLICY_LOSS_WEIGHT * terms.policy_loss
        boundary_loss = _compute_hinge(terms.boundary_violation)
        loss = (loss_weights * torch.stack([decrease_loss, boundary_loss, volume_loss])).sum()
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, self.weights)])

    def _compute_violation(self, x: Tensor) -> Tensor:
        terms = self._compute_terms(x, create_graph=False)
        violation = terms.decrease_violation.detach().maximum(terms.boundary_violation.detach())
        violation = violation.where(terms.log_value.detach() < MAX_SEARCHED_LOG_VALUE, MIN_VIOLATION)
        return violation.nan_to_num(MIN_VIOLATION).clamp(max=MAX_VIOLATION)

    @torch.no_grad()
    def _compute_log_value(self, x: Tensor) -> Tensor:
        return torch.log(self.value(x) + LOG_EPSILON)
