"""The whole proof: the local argument, branch and bound over the conditions, and the volume."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from ctrl_rl.verification.bounds.enclosure import Enclosure
from ctrl_rl.verification.box_checker import Violation
from ctrl_rl.verification.branch_and_bound import LevelSearch
from ctrl_rl.verification.certificate import Certificate, Status
from ctrl_rl.verification.conditions.base import Condition
from ctrl_rl.verification.conditions.registry import list_conditions
from ctrl_rl.verification.frame import make_whitened_frame
from ctrl_rl.verification.grid import ConnectivityGrid
from ctrl_rl.verification.loop import TracedLoop
from ctrl_rl.verification.neighborhood import NeighborhoodError, prove_neighborhood
from ctrl_rl.verification.volume import bound_volume


def make_failed_certificate(error: NeighborhoodError, loop: TracedLoop | None = None) -> Certificate:
    """Return the certificate of level 0 that `error` implies, for `loop` if that was traced."""
    return Certificate("refuted" if error.is_certain else "unknown", str(error), loop=loop)


def _explain_level(
    search: LevelSearch,
    level: float,
    requested_level: float | None,
    has_finished: bool,
    counterexample: Violation | None,
) -> tuple[Status, str]:
    """Return a certificate's status and reason."""
    is_proven = has_finished and level > 0 and requested_level in (None, level)
    status: Status = "proven" if is_proven else "unknown"
    if level == requested_level:
        return status, "no higher level was requested"
    if search.level >= search.grid.max_value:
        return status, "the region is the whole of state_bounds"
    if not has_finished:
        return status, "time or memory ran out before a higher level was decided"
    if counterexample is None or counterexample.value > search.level_limit:
        return status, "above it, V has another basin, or V or the loop jumps, is stationary or is undefined"
    state, value, failure_message = counterexample
    if not level or (requested_level is not None and value <= requested_level):
        status = "refuted"
    return status, f"{failure_message} at x = {state}, where V = {value:.7g}"


def prove_region(
    loop: TracedLoop,
    requested_level: float | None = None,
    timeout_seconds: float = np.inf,
    threads: int = 1,
    report: Callable[[str], None] = lambda status: None,
    violations: list[Violation] | None = None,
    extra_conditions: Sequence[Condition] = (),
) -> Certificate:
    """Prove that the equilibrium's component of a sublevel set of V is a region of attraction.

    Args:
        loop: The closed loop and V.
        requested_level: The level to prove. None asks for the largest.
        timeout_seconds: After this, the level proven so far is returned.
        threads: Number of threads that compute bounds.
        report: Called with a status line after each batch of boxes.
        violations: If given, the violations that the search finds are appended to it.
        extra_conditions: These must also hold in the region. A stored certificate does not record them.
    """
    start_time = time.perf_counter()
    conditions = [*list_conditions(loop), *extra_conditions]
    try:
        neighborhood = prove_neighborhood(loop)
        grid = ConnectivityGrid(loop, Enclosure(loop.tape, [loop.value], threads))
        search = LevelSearch(loop, conditions, grid, neighborhood, threads)
    except NeighborhoodError as error:
        return make_failed_certificate(error, loop)
    has_finished = search.run(requested_level, start_time + timeout_seconds, report)
    if violations is not None:
        violations.extend(search.violations)

    level = min(search.level, grid.max_value if requested_level is None else requested_level)
    if level > max(0, neighborhood.core_level):
        volume = bound_volume(loop, make_whitened_frame(loop, neighborhood.whitening), grid, level, threads)
    else:
        level = 0.0
        volume = 0.0
    counterexamples = [each for each in search.violations if each.failure_message and each.value > level]
    counterexample = min(counterexamples, key=lambda violation: violation.value, default=None)
    status, reason = _explain_level(search, level, requested_level, has_finished, counterexample)
    return Certificate(
        status,
        reason,
        level,
        volume,
        counterexample=None if counterexample is None else counterexample.state.tolist(),
        counterexample_level=None if counterexample is None else counterexample.value,
        equilibrium=loop.center.tolist(),
        equilibrium_error=float(neighborhood.core_radii.max()),
        boxes=search.box_count,
        seconds=time.perf_counter() - start_time,
        loop=loop,
    )
