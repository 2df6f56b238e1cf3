"""Training, proving, and training again on the proof's counterexamples."""

import copy
import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.linalg import solve_continuous_lyapunov
from torch import Tensor, nn
from torch.autograd.functional import jacobian

from ctrl_rl.dynamics.arguments import Array, apply_to_batch
from ctrl_rl.dynamics.system import System
from ctrl_rl.errors import InputError
from ctrl_rl.solvers.hjb.problem import Problem
from ctrl_rl.solvers.progress import ProgressCallback
from ctrl_rl.solvers.roa.config import RegionConfig
from ctrl_rl.solvers.roa.networks import Features, SquashedPolicy, ZubovFunction
from ctrl_rl.solvers.roa.samples import ADVERSARIAL_SAMPLE_COUNT
from ctrl_rl.solvers.roa.training import RegionTrainer
from ctrl_rl.verification.box_checker import Violation
from ctrl_rl.verification.certificate import Certificate
from ctrl_rl.verification.loop import (
    StateFunction,
    check_certifiable,
    compute_proof_domain,
    find_equilibrium,
    make_closed_loop,
    trace_loop,
)
from ctrl_rl.verification.neighborhood import check_interior, check_poles
from ctrl_rl.verification.prover import prove_region

STEP_COUNT = 32_000
ROUND_FRACTIONS = (1.0, 0.1, 0.1, 0.05) * 3
"""The final fraction of the training that each round runs: three attempts, each with three fine-tunings."""
SUFFICIENT_LEVEL = 0.8
"""With this proven, no new attempt is made."""
MAX_COUNTEREXAMPLES = ADVERSARIAL_SAMPLE_COUNT // 4
REGIME_SAMPLE_COUNT = 50_000
REGIME_FACTOR = 10.0
"""The networks' inner scale is this many times the level up to which the quadratic alone seems to hold."""
PLANAR_WIDTH = 32
DEFAULT_WIDTH = 24
FIRST_ROUND_PROGRESS = 0.9
"""The fraction of the progress bar that the first round fills."""


@dataclass(frozen=True)
class Region:
    """A policy and its Lyapunov function, with the proof of their region of attraction.

    Attributes:
        system: The plant.
        value: V as a module, in float64.
        feedback: The policy as a module, in float64. None if no policy was learned.
        certificate: The proof.
        model_steps: The number of states at which training evaluated the dynamics.
    """

    system: System
    value: ZubovFunction
    feedback: SquashedPolicy | None
    certificate: Certificate
    model_steps: int = 0

    def cost_to_go[States: (Tensor, Array)](self, x: States) -> States:
        """Evaluate V, which is about 1 on the region's boundary. It is no integral of the System's cost.

        Args:
            x: States, shape (..., state_dim), as a tensor or an array.

        Returns:
            Shape (...), with the type, dtype and device of `x`.
        """
        return self._apply_module(self.value, x)

    def policy[States: (Tensor, Array)](self, x: States) -> States:
        """Evaluate the policy.

        Args:
            x: States, shape (..., state_dim), as a tensor or an array.

        Returns:
            Inputs, shape (..., input_dim), with the type, dtype and device of `x`.
        """
        return self._apply_module(self.feedback or (lambda rows: rows[:, :0]), x)

    def _apply_module[States: (Tensor, Array)](self, module: StateFunction, x: States) -> States:
        return apply_to_batch(x, self.system.state_size, lambda rows: module(rows.cpu().double()).to(rows))


def _scale_to_linear_regime(system: System, drift: StateFunction, center: Array, P: Array) -> Array:
    """Return P over the lowest level at which eᵀPe meets a face, or fails to decrease at a sampled state."""
    low, high = compute_proof_domain(system)
    margin = np.minimum(high - center, center - low)
    random = np.random.default_rng(0)
    errors = random.normal(size=(REGIME_SAMPLE_COUNT, len(P))) @ np.linalg.inv(np.linalg.cholesky(P))
    fractions = np.exp(-6 * random.random((len(errors), 1)) ** 2)
    errors *= (margin / np.abs(errors)).min(1, keepdims=True) * fractions
    rates = (errors @ P * drift(system.wrap(torch.tensor(center + errors))).numpy(force=True)).sum(1)
    values = (errors @ P * errors).sum(1)
    face_level = (margin**2 / np.linalg.inv(P).diagonal()).min()
    return np.asarray(P / values[~(rates < 0)].min(initial=face_level))


def make_networks(
    system: System, settings: RegionConfig, policy: StateFunction | None, learns_policy: bool
) -> tuple[ZubovFunction, SquashedPolicy | None, float]:
    """Build the untrained networks in float64, with weights from torch's global generator.

    Args:
        system: The plant.
        settings: Gives the width.
        policy: The fixed policy, if none is learned. With None, the input is u*.
        learns_policy: Whether to build a policy, which begins as LQR.

    Returns:
        V, the policy or None, and the decay rate of the linearized loop's slowest mode in 1/s.

    Raises:
        NeighborhoodError: The loop's equilibrium is outside the domain, or is not stable.
        InputError: A policy is to be learned, and u* is on its bounds.
    """
    problem = Problem(system.replace(discount_rate=0.0)) if learns_policy else None
    drift = make_closed_loop(system, policy if problem is None else problem.lqr_policy)
    center = system.goal if learns_policy else find_equilibrium(system, drift)
    low, high = compute_proof_domain(system)
    check_interior(center, low, high)
    input_low, input_high = system.input_bounds
    if learns_policy and not ((input_low < system.trim) & (system.trim < input_high)).all():
        raise InputError("objective region needs the equilibrium's input strictly inside input_bounds.")
    A = jacobian(lambda x: drift(x[None])[0], torch.tensor(center)).numpy()
    slowest_rate = -check_poles(A)
    P = solve_continuous_lyapunov(A.T, -np.diag((high - low) ** -2.0)) if problem is None else problem.P
    features = Features(system, center, _scale_to_linear_regime(system, drift, center, P) / REGIME_FACTOR)
    width = settings.width or (PLANAR_WIDTH if system.state_size <= 2 else DEFAULT_WIDTH)
    feedback = None
    if problem is not None:
        feedback = SquashedPolicy(system, features, problem.K, math.ceil(2 * width / 3)).double()
    return ZubovFunction(features, width).double(), feedback, slowest_rate


def _compute_quadratic_volume(features: Features) -> float:
    """Return the volume of the ellipsoid in which the initial quadratic seems to hold."""
    n = len(features.center)
    ball_volume = (math.pi / REGIME_FACTOR) ** (n / 2) / math.gamma(n / 2 + 1)
    return float(ball_volume / float(features.cholesky_factor.det()))


def grow_region(
    system: System,
    settings: RegionConfig,
    seed: int,
    *,
    policy: StateFunction | None = None,
    learns_policy: bool,
    use_compile: bool,
    threads: int,
    report: ProgressCallback,
) -> Region:
    """Train V, and a policy if requested, and return the largest region that was proven on the way.

    Args:
        system: The plant.
        settings: The training's length, the networks' width, and the timeout of all proofs together.
        seed: Seeds torch's global generator.
        policy: The fixed policy, if none is learned. With None, the input is u*.
        learns_policy: Whether to train a policy with V.
        use_compile: Whether to compile the training steps.
        threads: Number of threads for the proofs.
        report: Receives the progress.

    Raises:
        NeighborhoodError: Before training, if no level can be proven.
        Unsupported: Before training, if the closed loop cannot be traced.
    """
    check_certifiable(system)
    torch.manual_seed(int(np.random.default_rng(seed).integers(2**62)))
    value, feedback, slowest_rate = make_networks(system, settings, policy, learns_policy)
    trace_loop(system, value, feedback or policy)

    def get_trim(x: Tensor) -> Tensor:
        return x.new_tensor(system.trim).expand(len(x), -1)

    def report_proof(status: str) -> None:
        report(FIRST_ROUND_PROGRESS, f"proving: {status}")

    float64_modules = nn.ModuleList([value] if feedback is None else [value, feedback]).requires_grad_(False)
    float32_modules: Any = copy.deepcopy(float64_modules).float().requires_grad_()
    training_policy = float32_modules[1] if feedback else policy or get_trim
    trainer = RegionTrainer(system, float32_modules[0], training_policy, slowest_rate, use_compile)
    step_count = math.ceil(settings.effort * STEP_COUNT)
    # Training can collapse, to a far smaller region than that of the initial quadratic.
    min_volume = _compute_quadratic_volume(value.features) / 2
    remaining_seconds = settings.proof_seconds
    best: Certificate | None = None
    best_weights: dict[str, Any] = {}
    for index, fraction in enumerate(ROUND_FRACTIONS):
        is_new_attempt = fraction == 1
        if is_new_attempt and best is not None:
            if best.level >= SUFFICIENT_LEVEL and best.volume > min_volume:
                break
            trainer.reset_training()
        for progress in trainer.train(round(fraction * step_count), 1 - fraction):
            report(FIRST_ROUND_PROGRESS * (progress if index == 0 else 1), f"training, round {index + 1}")
        if is_new_attempt and trainer.has_violation:
            continue
        for target, source in zip(float64_modules.parameters(), float32_modules.parameters(), strict=True):
            target.copy_(source.detach())

        violations: list[Violation] = []
        start_time = time.perf_counter()
        loop = trace_loop(system, value, feedback or policy)
        certificate = prove_region(loop, None, remaining_seconds, threads, report_proof, violations)
        remaining_seconds -= time.perf_counter() - start_time
        if best is None or certificate.volume > best.volume:
            best = certificate
            best_weights = copy.deepcopy(float64_modules.state_dict())
        if (certificate.level >= 1 and certificate.volume > min_volume) or remaining_seconds <= 0:
            break
        if violations:
            violations.sort(key=lambda violation: violation.value)
            states = np.array([violation.state for violation in violations[:MAX_COUNTEREXAMPLES]])
            trainer.samples.add_counterexamples(torch.tensor(states).float())
    assert best is not None
    float64_modules.load_state_dict(best_weights)
    report(1, "")
    return Region(system, value, feedback, best, trainer.model_steps)
