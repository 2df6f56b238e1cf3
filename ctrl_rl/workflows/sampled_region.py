"""Simulating a saved controller at its control period, from a region that is proven in continuous time."""

import itertools
import logging
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ctrl_rl.deploy.controller import Controller
from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.dynamics.runge_kutta import DIVERGENCE_FACTOR
from ctrl_rl.dynamics.stepper import SystemStepper
from ctrl_rl.dynamics.system import System
from ctrl_rl.errors import InputError
from ctrl_rl.runs.region_check import CERTIFICATE_NAME, RegionCheck, write_region_check
from ctrl_rl.runs.run import Run
from ctrl_rl.verification.certificate import Certificate
from ctrl_rl.verification.storage import read_certificate
from ctrl_rl.workflows.identity.run_record import check_run_plant
from ctrl_rl.workflows.job import isolate_torch_settings
from ctrl_rl.workflows.stored_solution import load_run_system

BOUNDARY_STATE_COUNT = 256
INTERIOR_STATE_COUNT = 256
INTERIOR_CANDIDATE_COUNT = 4096
DOMAIN_FACTOR = 1.2
"""A trajectory escapes when it leaves the state domain, enlarged by this factor about its center. The margin
admits the small overshoot that zero-order hold causes where the region touches the domain's boundary."""
CONVERGED_FRACTION = 0.01
"""Of the region's extent in each coordinate. Closer to the equilibrium, the spectral radius decides."""
MIN_WINDOW_PERIODS = 20
MAX_WINDOW_PERIODS = 2000
"""Progress is measured over windows of one time constant of the sampled loop, within these limits."""
MIN_RELATIVE_DECREASE = 1e-6
MAX_STALLED_WINDOWS = 5
"""A trajectory escapes when its largest V in a window has reached no new minimum for this many windows."""
MAX_PERIODS = 20_000
MAX_PARTS_PER_PERIOD = 8
"""A period that is longer than the plant's time constant is also checked between the samples."""

Mask = NDArray[np.bool_]

logger = logging.getLogger("ctrl_rl")


def record_region_check(run: Run, system: System) -> None:
    """Simulate the run's stored certificate, and record the result so that `export` needs no System.

    Nothing is recorded if the run has no controller or no proven region.

    Args:
        run: A finished run.
        system: The run's System.
    """
    if run.controller_file.exists() and (certificate := _read_proven_region(run)) is not None:
        check = simulate_region(system, run.controller, certificate)
        write_region_check(run, check)
        if check.failure_reason is not None:
            logger.warning("%s `export` refuses this controller.", check.failure_reason)


def check_stored_region(run: Run, system: Any) -> RegionCheck | None:
    """Simulate the run's stored certificate. Return None if it proves no region.

    Args:
        run: A finished run with a certificate.json.
        system: The run's System if it was a Python object, or else None.

    Raises:
        InputError: The run's System cannot be loaded, or has changed since the run.
    """
    certificate = _read_proven_region(run)
    if certificate is None:
        return None
    try:
        plant = load_run_system(run, system)
        check_run_plant(run, system)
    except InputError as error:
        raise InputError(
            f"The controller must be simulated from its proven region, which needs the run's System. {error} "
            "To export without this check, pass --force."
        ) from error
    return simulate_region(plant, run.controller, certificate)


def _read_proven_region(run: Run) -> Certificate | None:
    file = run.path / CERTIFICATE_NAME
    if not file.exists():
        return None
    certificate = read_certificate(file).certificate
    return certificate if certificate.level > 0 else None


@isolate_torch_settings()
@torch.no_grad()
def simulate_region(system: System, controller: Controller, certificate: Certificate) -> RegionCheck:
    """Run `controller` under zero-order hold from the boundary and interior of the certificate's region.

    Args:
        system: The plant. Its diffusion is ignored.
        controller: The saved controller, which is called once in each of the plant's control periods.
        certificate: A proof with a positive level.

    Returns:
        The number of escaping trajectories, and the initial state with the lowest V among them.
    """
    initial_states = _sample_region(system, certificate)
    escaped = _find_escapes(system, controller, certificate, initial_states)
    if not escaped.any():
        return RegionCheck(system.control_period, len(initial_states), 0)
    levels = certificate.lyapunov(initial_states[escaped])
    return RegionCheck(
        control_period=system.control_period,
        trajectory_count=len(initial_states),
        escape_count=int(escaped.sum()),
        escaping_state=initial_states[escaped][levels.argmin()].tolist(),
        escaping_level=float(levels.min()),
    )


def _sample_region(system: System, certificate: Certificate) -> Array:
    """Return distinct states of the region, shape (state_count, state_dim)."""
    generator = np.random.default_rng(0)
    center = np.array(certificate.equilibrium)
    boundary = certificate.edge(BOUNDARY_STATE_COUNT)
    domain_corners = np.array(list(itertools.product(*np.transpose(system.domain))))
    # Uniform samples cover a region that is not star-shaped. In many dimensions, few of them are inside.
    candidate_shape = (INTERIOR_CANDIDATE_COUNT, system.state_size)
    uniform = generator.uniform(boundary.min(0), boundary.max(0), candidate_shape)
    on_rays = center + generator.random((len(boundary), 1)) * (boundary - center)
    groups = [
        candidates[certificate.contains(candidates)][:INTERIOR_STATE_COUNT]
        for candidates in (domain_corners, uniform, on_rays)
    ]
    return np.unique(np.concatenate([boundary, *groups]), axis=0)


def _find_escapes(
    system: System, controller: Controller, certificate: Certificate, initial_states: Array
) -> Mask:
    """Return whether each trajectory escapes, shape (state_count,)."""
    center = np.array(certificate.equilibrium)
    states = system.wrap_array(initial_states)
    converged_radius = CONVERGED_FRACTION * np.abs(system.wrap_array(states - center)).max(0)
    part_count = min(math.floor(system.control_period * system.fastest_rate) + 1, MAX_PARTS_PER_PERIOD)
    stepper = SystemStepper(
        system,
        system.control_period / part_count,
        bounds=system.enlarge_domain(DOMAIN_FACTOR),
        divergence_factor=DIVERGENCE_FACTOR,
    )
    window_periods = _choose_window_periods(controller)

    escaped = np.zeros(len(states), bool)
    lowest_peaks = np.full(len(states), np.inf)
    stalled_windows = np.zeros(len(states), int)
    active = np.arange(len(states))
    for _ in range(MAX_PERIODS // window_periods):
        window, left_domain = _simulate_window(stepper, part_count, controller, states, window_periods)
        states = window[-1]
        peaks = certificate.lyapunov(window).max(0)
        decreased = peaks < (1 - MIN_RELATIVE_DECREASE) * lowest_peaks[active]
        lowest_peaks[active] = np.minimum(lowest_peaks[active], peaks)
        stalled_windows[active] = np.where(decreased, 0, stalled_windows[active] + 1)
        converged = (np.abs(system.wrap_array(window - center)) <= converged_radius).all(axis=(0, 2))
        escaped[active] = left_domain | (~converged & (stalled_windows[active] >= MAX_STALLED_WINDOWS))
        undecided = ~(escaped[active] | converged)
        active = active[undecided]
        states = states[undecided]
        if not len(active):
            return escaped
    # The loop is too slow to simulate to convergence. A trajectory passes if it is inside and V has fallen.
    descended = certificate.lyapunov(states) < certificate.lyapunov(initial_states[active])
    escaped[active] = ~(descended & certificate.contains(states))
    return escaped


def _choose_window_periods(controller: Controller) -> int:
    loop = controller.sampled_loop
    if loop is None or loop.growth >= 1:
        return MIN_WINDOW_PERIODS
    return min(max(math.ceil(1 / (1 - loop.growth)), MIN_WINDOW_PERIODS), MAX_WINDOW_PERIODS)


def _simulate_window(
    stepper: SystemStepper, part_count: int, controller: Controller, states: Array, period_count: int
) -> tuple[Array, Mask]:
    """Advance `states` by `period_count` periods of `part_count` steps. An escaping state stops moving.

    Returns:
        Evenly spaced samples that end with the final states, shape (sample_count, state_count, state_dim),
        and whether each trajectory left the enlarged state domain, shape (state_count,).
    """
    stride = period_count // MIN_WINDOW_PERIODS
    left_domain = np.zeros(len(states), bool)
    samples = []
    for remaining_periods in reversed(range(period_count)):
        inputs = controller(states)
        for _ in range(part_count):
            output = stepper.step(states, inputs)
            left_domain |= output.terminated
            states = np.where(left_domain[:, None], states, output.next_states)
        if remaining_periods % stride == 0:
            samples.append(states)
    return np.stack(samples), left_domain
