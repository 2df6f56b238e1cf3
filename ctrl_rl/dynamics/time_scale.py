"""The default control period and episode length of a System, from its time scale."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from scipy.linalg import expm

from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.dynamics.riccati import LinearQuadratic, linearize_continuous
from ctrl_rl.errors import InputError

if TYPE_CHECKING:
    from ctrl_rl.dynamics.system import System

SAMPLE_COUNT = 256
SETTLED_COST_FRACTION = 1e-4
"""The loop has settled when this fraction of its mean cost-to-go remains: one mode's 4.6 time constants."""
SETTLING_TIME_CONSTANTS = -math.log(SETTLED_COST_FRACTION) / 2
SETTLING_SEARCH_FACTOR = 1.05
MAX_SATURATION = 2.0
"""Of the LQR input's root mean square over the domain, in half-ranges of input_bounds."""
DETUNING_FACTOR = 16.0
MIN_SATURATION_DECREASE = 1.5
"""The input weight is raised by DETUNING_FACTOR for as long as that divides the saturation by this."""
MAX_DETUNING_STEPS = 12

STANDARD_CONTROL_PERIOD = 0.02
STANDARD_PERIODS_TO_SETTLE = (10, 2000)
"""The standard period is kept for a plant whose settling time is within this range of such periods."""
PERIODS_TO_SETTLE = 100
MAX_PERIOD_IN_TIME_CONSTANTS = 0.1
SETTLING_TIMES_PER_EPISODE = 3
EPISODE_PERIOD_RANGE = (20, 50_000)


class TimeScale(NamedTuple):
    """The rates from which the default timing follows."""

    settling_seconds: float
    """The time until SETTLED_COST_FRACTION of the mean cost-to-go remains."""
    fastest_rate: float
    """Per second, of the open loop, the LQR loop and the drift over the domain."""
    unstable_rate: float
    """Per second, of the open loop's fastest unstable mode at the goal. Zero if there is none."""


def estimate_time_scale(system: System) -> TimeScale:
    """Return the time scale of the LQR loop of `system`, or without one, that of its drift."""
    states = system.sample_domain(SAMPLE_COUNT, np.random.default_rng(0)).double()
    errors = system.error(states).numpy()
    drift_rates = _measure_drift_rates(system, states)
    fastest_rate = max(system.fastest_rate, float(drift_rates.max()))
    try:
        model = linearize_continuous(system)
        designs = _design_detuned_lqrs(system, model, errors)
    except InputError:  # not differentiable at the equilibrium
        designs = []
    if not designs:
        return TimeScale(SETTLING_TIME_CONSTANTS / float(np.median(drift_rates)), fastest_rate, 0.0)
    discounted = model.A - system.discount_rate / 2 * np.eye(system.state_size)
    _, optimal_gain = designs[0]
    closed_loop_rate = float(np.abs(np.linalg.eigvals(discounted - model.B @ optimal_gain)).max())
    P, K = designs[-1]
    return TimeScale(
        settling_seconds=_find_settling_time(discounted - model.B @ K, P, errors),
        fastest_rate=max(fastest_rate, closed_loop_rate),
        unstable_rate=float(np.linalg.eigvals(model.A).real.max(initial=0)),
    )


def choose_control_period(time_scale: TimeScale) -> float:
    """Return STANDARD_CONTROL_PERIOD if it suits `time_scale`, and otherwise a round period that does."""
    min_periods, max_periods = STANDARD_PERIODS_TO_SETTLE
    standard_periods = time_scale.settling_seconds / STANDARD_CONTROL_PERIOD
    is_too_long = standard_periods < min_periods or time_scale.unstable_rate * STANDARD_CONTROL_PERIOD > 1
    if not is_too_long and standard_periods <= max_periods:
        return STANDARD_CONTROL_PERIOD
    period = min(
        time_scale.settling_seconds / PERIODS_TO_SETTLE,
        MAX_PERIOD_IN_TIME_CONSTANTS / time_scale.fastest_rate,
    )
    rounded_period = float(f"{period:.1g}")
    return rounded_period if is_too_long else max(rounded_period, STANDARD_CONTROL_PERIOD)


def choose_episode_seconds(time_scale: TimeScale, control_period: float) -> float:
    """Return a round multiple of the settling time that spans a practical number of control periods."""
    shortest, longest = (count * control_period for count in EPISODE_PERIOD_RANGE)
    seconds = float(f"{SETTLING_TIMES_PER_EPISODE * time_scale.settling_seconds:.2g}")
    return min(max(seconds, shortest), longest)


def _find_settling_time(closed_loop: Array, P: Array, errors: Array) -> float:
    """Return when the mean of eᵀPe under ė = closed_loop·e has fallen to SETTLED_COST_FRACTION."""

    def compute_remaining_cost(seconds: float) -> float:
        remaining_errors = errors @ expm(seconds * closed_loop).T
        return float((remaining_errors @ P * remaining_errors).sum())

    settled_cost = SETTLED_COST_FRACTION * compute_remaining_cost(0)
    seconds = 1 / float(np.abs(np.linalg.eigvals(closed_loop)).max())
    while compute_remaining_cost(seconds) > settled_cost:
        seconds *= SETTLING_SEARCH_FACTOR
    return seconds


def _design_detuned_lqrs(system: System, model: LinearQuadratic, errors: Array) -> list[tuple[Array, Array]]:
    """Return (P, K) of the LQR, then of lower gains that settle as slowly as the saturated plant.

    The list is empty if no gain stabilizes the model, or if its cost-to-go is zero.
    """
    if not system.input_size:  # the Riccati solver needs an input, so it gets one with no effect
        model = replace(model, B=np.zeros((system.state_size, 1)), R=np.eye(1))
    design = model.solve_continuous(system.discount_rate)
    if design is None:
        return []
    P, K = design
    if not (errors @ P * errors).sum() > 0:
        return []
    if not system.input_size:
        return [(P, K[:0])]

    def compute_saturation(gain: Array) -> float:
        return float((np.sqrt(np.square(errors @ gain.T).mean(0)) / system.input_bounds.half_widths).max())

    designs = [design]
    for _ in range(MAX_DETUNING_STEPS):
        if (saturation := compute_saturation(designs[-1][1])) <= MAX_SATURATION:
            break
        model = replace(model, R=DETUNING_FACTOR * model.R)
        design = model.solve_continuous(system.discount_rate)
        if design is None or MIN_SATURATION_DECREASE * compute_saturation(design[1]) > saturation:
            break
        designs.append(design)
    return designs


def _measure_drift_rates(system: System, states: torch.Tensor) -> Array:
    """Return the mean speed of each coordinate that moves, in System.scale per second."""
    low, high = system.input_bounds
    low = np.where(np.isfinite(low), low, system.trim)
    high = np.where(np.isfinite(high), high, system.trim)
    inputs = torch.from_numpy(np.random.default_rng(0).uniform(low, high, (len(states), system.input_size)))
    drift = system.dynamics(states, inputs).detach().nan_to_num(0, 0, 0).numpy()
    rates: Array = np.abs(drift).mean(0) / system.scale
    return rates[rates > 0] if rates.any() else np.ones(1)
