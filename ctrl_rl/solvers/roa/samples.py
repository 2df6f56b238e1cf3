"""The training states: all over the region as it grows, and where the conditions fail."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

MCMC_SAMPLE_COUNT = 8192
ADVERSARIAL_SAMPLE_COUNT = 2048
BATCH_PART_SIZES = (576, 128, 128, 192)
"""Of a batch: in and around the region, next to the equilibrium, on the faces, and adversarial."""
MCMC_EDGE_WIDTH = 0.15
"""In log V. The chains' target density falls from 1 to 0 over about this distance."""
PRIORITY_TEMPERATURE = 0.02
MIN_LOG_PRIORITY = -5
RESTART_PROBABILITY = 0.02
"""Of replacing an adversarial sample by a fresh one, whatever their violations are."""
FACE_CHOICE_NOISE = 0.3
"""In half-widths. The noise on a state's distances to the faces, before it is projected to the nearest."""
FRESH_CANDIDATE = 2
"""The index of the fresh state among an adversarial sample's candidates, after itself and its step."""


class TrainingSamples:
    """MCMC samples cover {log V < 1} uniformly. Adversarial samples search for the largest violations.

    States have shape (count, state_dim), and come from torch's global generator.

    Args:
        low: The lower corner of the domain, shape (state_dim,).
        high: Its upper corner.
        center: The equilibrium.
        ellipsoid: Maps the unit sphere to the boundary of the linear regime, shape (state_dim, state_dim).

    Attributes:
        violations: Of each adversarial sample. It is positive where a condition fails.
    """

    def __init__(self, low: Tensor, high: Tensor, center: Tensor, ellipsoid: Tensor) -> None:
        self.low = low
        self.high = high
        self.half_widths = (high - low) / 2
        self.center = center
        self.ellipsoid = ellipsoid
        self.reset_samples()

    def reset_samples(self) -> None:
        """Draw both populations again."""
        half_count = MCMC_SAMPLE_COUNT // 2
        self.mcmc_samples = torch.cat([self._sample_near_center(half_count), self.sample_uniform(half_count)])
        self.adversarial_samples = self._sample_near_center(ADVERSARIAL_SAMPLE_COUNT)
        self.violations = torch.zeros(ADVERSARIAL_SAMPLE_COUNT)

    def sample_uniform(self, count: int) -> Tensor:
        """Return `count` states, uniform over the domain."""
        return self.low.lerp(self.high, torch.rand(count, len(self.low)))

    def step_mcmc(self, compute_log_value: Callable[[Tensor], Tensor]) -> None:
        """Take one Metropolis step with each MCMC sample. `compute_log_value` returns log V."""

        def compute_log_density(x: Tensor) -> Tensor:
            return nn.functional.logsigmoid((1 - compute_log_value(x)) / MCMC_EDGE_WIDTH)

        proposals = self.mcmc_samples + self._sample_steps(self.mcmc_samples, -4, 0)
        log_ratio = compute_log_density(proposals) - compute_log_density(self.mcmc_samples)
        is_inside = ((self.low < proposals) & (proposals < self.high)).all(1)
        is_accepted = is_inside & (torch.rand(MCMC_SAMPLE_COUNT).log() < log_ratio)
        self.mcmc_samples = proposals.where(is_accepted[:, None], self.mcmc_samples)

    def step_adversarial(self, compute_violation: Callable[[Tensor], Tensor]) -> None:
        """Move each adversarial sample by a random step, if that increases `compute_violation`.

        One that violates nothing moves to a fresh state if that is nearer to a violation.
        """
        stepped = (self.adversarial_samples + self._sample_adversarial_steps()).clamp(self.low, self.high)
        # Each sample keeps its kind of fresh state. Otherwise all would move to the region's boundary.
        eighth = ADVERSARIAL_SAMPLE_COUNT // 8
        near_center = self._sample_near_center(3 * eighth)
        in_region = self._sample_region(4 * eighth)
        on_faces = self._project_to_faces(self._sample_region(eighth))
        fresh = torch.cat([near_center, in_region, on_faces])
        candidates = torch.stack([self.adversarial_samples, stepped, fresh])
        violations = compute_violation(candidates.flatten(0, 1)).view(len(candidates), -1)
        best_violation, choice = violations[:FRESH_CANDIDATE].max(0)
        is_fresh_better = (best_violation < 0) & (violations[FRESH_CANDIDATE] > best_violation)
        is_restarted = torch.rand(ADVERSARIAL_SAMPLE_COUNT) < RESTART_PROBABILITY
        choice[is_fresh_better | is_restarted] = FRESH_CANDIDATE
        indices = torch.arange(ADVERSARIAL_SAMPLE_COUNT)
        self.adversarial_samples = candidates[choice, indices]
        self.violations = violations[choice, indices]

    def add_counterexamples(self, states: Tensor) -> None:
        """Replace the adversarial samples that have the smallest violations by `states`."""
        self.adversarial_samples[self.violations.argsort()[: len(states)]] = states.clamp(self.low, self.high)

    @property
    def priorities(self) -> Tensor:
        """1 for an adversarial sample at a violation, and less the further it is from one."""
        return (self.violations / PRIORITY_TEMPERATURE).clamp(MIN_LOG_PRIORITY, 0).exp()

    def sample_batches(self, batch_count: int) -> Tensor:
        """Return states of shape (batch_count, batch_size, state_dim), in the parts of BATCH_PART_SIZES."""
        region_count, center_count, face_count, adversarial_count = (
            batch_count * size for size in BATCH_PART_SIZES
        )
        adversarial_indices = torch.multinomial(self.priorities, adversarial_count, replacement=True)
        parts = [
            self._sample_region(region_count),
            self._sample_near_center(center_count),
            self._project_to_faces(self._sample_region(face_count)),
            self.adversarial_samples[adversarial_indices],
        ]
        return torch.cat([part.unflatten(0, (batch_count, -1)) for part in parts], 1)

    def _sample_near_center(self, count: int) -> Tensor:
        """Return states at e⁻⁵ to e² times the size of the linear regime."""
        directions = nn.functional.normalize(torch.randn(count, len(self.low)), dim=1) @ self.ellipsoid
        distances = torch.exp(2 - 7 * torch.rand(count, 1).square())
        return (self.center + directions * distances).clamp(self.low, self.high)

    def _sample_region(self, count: int) -> Tensor:
        return self.mcmc_samples[torch.randint(MCMC_SAMPLE_COUNT, (count,))]

    def _sample_steps(self, x: Tensor, min_log_length: float, max_log_length: float) -> Tensor:
        """Return a Gaussian step for each state, whose scale is log-uniform in half-widths of the domain."""
        directions = torch.randn_like(x) * self.half_widths
        return directions * torch.empty(len(x), 1).uniform_(min_log_length, max_log_length).exp()

    def _sample_adversarial_steps(self) -> Tensor:
        """Return steps that shrink near the equilibrium.

        Half of them are along the linear regime's principal axes, which may be far from the domain's.
        """
        errors = self.adversarial_samples - self.center
        step_scales = (3 * (errors / self.half_widths).norm(dim=1, keepdim=True)).clamp(max=1)
        domain_steps = step_scales * self._sample_steps(self.adversarial_samples, -7, -2)
        distances = (errors @ self.ellipsoid.inverse()).norm(dim=1, keepdim=True)
        lengths = distances * torch.empty(ADVERSARIAL_SAMPLE_COUNT, 1).uniform_(-5, -1).exp()
        whitened_steps: Tensor = lengths * torch.randn_like(domain_steps) @ self.ellipsoid
        return whitened_steps.where(torch.rand(ADVERSARIAL_SAMPLE_COUNT, 1) < 0.5, domain_steps)

    def _project_to_faces(self, x: Tensor) -> Tensor:
        normalized = (x - self.low) / self.half_widths - 1
        axes = (normalized.abs() + FACE_CHOICE_NOISE * torch.rand_like(normalized)).argmax(1, keepdim=True)
        corners = torch.where(normalized > 0, self.high, self.low)
        return corners.where(torch.arange(len(self.low)) == axes, x)
