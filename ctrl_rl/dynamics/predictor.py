"""A model of one control period for compiled losses: a fixed sequence of differentiable operations."""

import logging
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.linalg import expm
from torch import Tensor

from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.dynamics.integrate import advance
from ctrl_rl.dynamics.riccati import get_input_range
from ctrl_rl.dynamics.system import System
from ctrl_rl.errors import InputError

CALIBRATION_SAMPLES = 256
CALIBRATION_QUANTILE = 0.99
TOLERANCES = {1.0: 1e-2, 3.0: 0.2}
"""By the factor on the domain in which the states lie. Relative to System.scale times that factor."""
SUBSTEP_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128)
MAX_ERROR_RATIO = 50.0
"""A scheme that exceeds TOLERANCES by more than this factor is refused. Less is logged as a warning."""
MAX_EXCURSION = 1e3
"""Predictions are clipped to this many half-widths from the goal, so that Φ of them is finite."""

logger = logging.getLogger("ctrl_rl")


class _FiniteGradient(torch.autograd.Function):
    """The identity, with a zero in place of each gradient entry that is not finite."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.nan_to_num(0, 0, 0)


class _ExponentialScheme(NamedTuple):
    """Krogstad's exponential Runge–Kutta method of fourth order. Matrices multiply rows from the right."""

    substep_count: int
    jacobian: Array
    half_step_weights: Array
    """h/2·φ₁(hA/2) and h·φ₂(hA/2), shape (2, state_size, state_size)."""
    full_step_weights: Array
    """h·φₖ(hA) for k = 1, 2, 3, shape (3, state_size, state_size)."""


class Predictor:
    """The state after one control period, differentiable in the state and the input, and traceable.

    The cheapest scheme that agrees with `advance` on samples is chosen once: a midpoint step, or substeps of
    an exponential integrator. That one is exact for the linearization at the goal, however stiff it is.

    Args:
        system: The plant.
        seconds: The duration of the zero-order hold.

    Attributes:
        error_ratio: The scheme's error on the samples, at CALIBRATION_QUANTILE, over TOLERANCES.
    """

    def __init__(self, system: System, seconds: float) -> None:
        self.system = system
        self.seconds = seconds
        self.error_ratio, self._scheme = self._choose_scheme()
        self._is_accuracy_checked = False

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        """Return the unwrapped next states, for x of shape (..., state_size) and u of (..., input_size).

        An entry that would not be finite stays at x, and has no gradient.

        Raises:
            InputError: `error_ratio` exceeds MAX_ERROR_RATIO. Only a learner that predicts is refused.
        """
        if not self._is_accuracy_checked:
            self._check_accuracy()
        next_state = self._predict(self._scheme, _FiniteGradient.apply(x), _FiniteGradient.apply(u))
        next_state = next_state.where(next_state.isfinite(), x.detach())
        margin = MAX_EXCURSION * self.system.scale
        return next_state.clamp(
            x.new_tensor(self.system.goal - margin), x.new_tensor(self.system.goal + margin)
        )

    def _check_accuracy(self) -> None:
        if self.error_ratio > 1:
            message = (
                f"The one-step prediction that DDPG's critic evaluates Φ at is off by {self.error_ratio:.3g} "
                f"times its tolerance at control_period={self.seconds:g} s, with up to {max(SUBSTEP_COUNTS)} "
                "substeps. Shorten control_period, or use algo ppo or method plain, which need no prediction."
            )
            if self.error_ratio > MAX_ERROR_RATIO:
                raise InputError(message)
            logger.warning(message)
        self._is_accuracy_checked = True

    def _predict(self, scheme: _ExponentialScheme | None, x: Tensor, u: Tensor) -> Tensor:
        system = self.system

        def compute_drift(state: Tensor) -> Tensor:
            return system.dynamics(system.wrap(state), u)

        if scheme is None:
            return x + self.seconds * compute_drift(x + self.seconds / 2 * compute_drift(x))
        jacobian = x.new_tensor(scheme.jacobian)
        half_first, half_second = x.new_tensor(scheme.half_step_weights)
        first, second, third = x.new_tensor(scheme.full_step_weights)

        def compute_remainder(state: Tensor, drift: Tensor, change: Tensor) -> Tensor:
            """Return the part of the drift at state + change that the linearization does not explain."""
            return compute_drift(state + change) - drift - change @ jacobian

        for _ in range(scheme.substep_count):
            drift = compute_drift(x)
            half_change = drift @ half_first
            full_change = drift @ first
            first_middle = compute_remainder(x, drift, half_change)
            second_middle = compute_remainder(x, drift, half_change + first_middle @ half_second)
            end = compute_remainder(x, drift, full_change + 2 * second_middle @ second)
            middle = first_middle + second_middle
            x = x + full_change + (2 * middle - end) @ second + 4 * (end - middle) @ third
        return x

    @torch.no_grad()
    def _choose_scheme(self) -> tuple[float, _ExponentialScheme | None]:
        """Return the error ratio and the first scheme within TOLERANCES, or else the most accurate one.

        The scheme None is the midpoint step.
        """
        system = self.system
        x, u, tolerance = self._sample_transitions()
        expected = advance(system, x, u, self.seconds, divergence_factor=MAX_EXCURSION)[0]
        is_kept = ~system.is_outside_domain(expected, max(TOLERANCES))
        if not is_kept.any():
            is_kept = expected.isfinite().all(-1)
        if not is_kept.any():
            return torch.inf, None

        def compute_error_ratio(scheme: _ExponentialScheme | None) -> float:
            ratios = ((self._predict(scheme, x, u) - expected).abs() / tolerance).amax(-1)[is_kept]
            return float(ratios.nan_to_num(torch.inf).quantile(CALIBRATION_QUANTILE, interpolation="higher"))

        candidates: list[tuple[float, _ExponentialScheme | None]] = [(compute_error_ratio(None), None)]
        jacobian = (
            system.compute_state_jacobians(torch.tensor(system.goal)[None])[0].nan_to_num(0, 0, 0).numpy()
        )
        for substep_count in SUBSTEP_COUNTS:
            # A zero Jacobian gives the classical method, which suits a plant far from its linearization.
            for linear_part in (jacobian, np.zeros_like(jacobian)):
                if candidates[-1][0] <= 1:
                    return candidates[-1]
                scheme = _make_scheme(linear_part, self.seconds, substep_count)
                candidates.append((compute_error_ratio(scheme), scheme))
        return min(candidates, key=lambda candidate: candidate[0])

    def _sample_transitions(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return states in and around the domain, inputs, and the tolerance of each entry, in float64."""
        system = self.system
        random = np.random.default_rng(0)
        factors = np.repeat(list(TOLERANCES), CALIBRATION_SAMPLES)[:, None]
        tolerances = np.repeat(list(TOLERANCES.values()), CALIBRATION_SAMPLES)[:, None]
        offsets = (
            factors * system.domain.half_widths * random.uniform(-1, 1, (len(factors), system.state_size))
        )
        x = system.wrap(torch.tensor(system.domain.center + offsets))
        u = torch.tensor(random.uniform(*get_input_range(system), (len(x), system.input_size)))
        return x, u, torch.tensor(tolerances * factors * system.scale)


def _compute_phi_functions(matrix: Array) -> Array:
    """Return φ₁, φ₂ and φ₃ of `matrix`, where φₖ(z) = Σ zʲ/(j + k)!, as blocks of one matrix exponential."""
    size = len(matrix)
    augmented = np.eye(4 * size, k=size)
    augmented[:size, :size] = matrix
    return np.stack(np.split(expm(augmented)[:size, size:], 3, axis=1))


def _make_scheme(jacobian: Array, seconds: float, substep_count: int) -> _ExponentialScheme:
    step = seconds / substep_count
    half_first, half_second, _ = _compute_phi_functions(step / 2 * jacobian.T)
    half_step_weights = np.stack([step / 2 * half_first, step * half_second])
    full_step_weights = step * _compute_phi_functions(step * jacobian.T)
    return _ExponentialScheme(substep_count, jacobian.T.copy(), half_step_weights, full_step_weights)
