"""Writing a controller as C, after checking that it works at its control period."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from ctrl_rl.deploy.c_writer import DEFAULT_PREFIX, check_prefix, generate_c
from ctrl_rl.deploy.controller import Controller, get_controller_file
from ctrl_rl.errors import InputError
from ctrl_rl.paths import PathLike, expand_path
from ctrl_rl.runs import outputs
from ctrl_rl.runs.region_check import CERTIFICATE_NAME, RegionCheck, read_region_check
from ctrl_rl.runs.run import Run

logger = logging.getLogger("ctrl_rl")


class Export(NamedTuple):
    """What `export` wrote and checked."""

    header: Path
    """The C header."""
    source: Path
    """The C source file."""
    growth: float | None
    """The spectral radius of the sampled loop at its equilibrium. None if the task has no model."""
    region_check: RegionCheck | None
    """The simulation from the run's proven region. None if there is no region, or with `force`."""


def export(
    folder: PathLike,
    *,
    out: PathLike | None = None,
    prefix: str = DEFAULT_PREFIX,
    system: Any = None,
    force: bool = False,
) -> Export:
    """Write a controller as a C header and source file.

    Args:
        folder: A run directory, or a controller.onnx.
        out: The output directory. By default, the directory of controller.onnx.
        prefix: The name of the two files, and the prefix of every C function, type and macro. Controllers
            with different prefixes link into one program.
        system: The run's System, if it was a Python object and the run's certificate has not been
            simulated at the control period yet.
        force: Export even if a check fails. It never replaces a foreign or edited file.

    Returns:
        The paths of the files and the results of the checks.

    Raises:
        InputError: The controller comes from an unconverged solve, its sampled loop is unstable, a trajectory
            from its proven region escapes, or an output file was not written by `export` or has been edited.
    """
    check_prefix(prefix)
    controller_file = get_controller_file(folder)
    controller = Controller.load(controller_file)
    output_directory = controller_file.parent if out is None else expand_path(out)
    header_file = output_directory / f"{prefix}.h"
    source_file = output_directory / f"{prefix}.c"
    outputs.check_replaceable([header_file, source_file], _refuse_unrecorded_export)

    run = _find_run(controller_file)
    failures = [_find_solver_failure(controller, run)]
    region_check = None if force or run is None else _get_region_check(run, system)
    failures.append(_find_instability(controller, is_certified=region_check is not None))
    failures.append(None if region_check is None else region_check.failure_reason)
    if message := " ".join(filter(None, failures)):
        if not force:
            raise InputError(f"{message} To export it regardless, pass --force.")
        logger.warning("%s", message)

    code = generate_c(controller.onnx_model, controller.interface, prefix)
    outputs.write_output(header_file, code.header)
    outputs.write_output(source_file, code.source)
    loop = controller.sampled_loop
    return Export(header_file, source_file, None if loop is None else loop.growth, region_check)


def _refuse_unrecorded_export(file: Path) -> bool:
    """Accept no file without a recorded hash. One with export's banner gets an error that says why."""
    if b"written by ctrl_rl" in file.read_bytes().partition(b"\n")[0]:
        raise InputError(
            f"{file} is from an earlier export that has no recorded hash here, so it may have been edited. "
            "It was not replaced. Move or delete it, or choose another output path."
        )
    return False


def _find_run(controller_file: Path) -> Run | None:
    """Return the run that `controller_file` belongs to, or None for a file on its own."""
    run = Run(controller_file.resolve().parent)
    return run if run.begun and run.controller_file == controller_file.resolve() else None


def _find_solver_failure(controller: Controller, run: Run | None) -> str | None:
    reason = controller.failure_reason
    if reason is None and run is not None and run.finished:
        reason = run.summary.get("flaw")  # ONNX formats 1 and 2 do not record it.
    return None if reason is None else f"The HJB solution has not converged: {reason}."


def _find_instability(controller: Controller, is_certified: bool) -> str | None:
    """Report an unstable sampled loop, if the controller is built or proven to stabilize its equilibrium."""
    loop = controller.sampled_loop
    if loop is None or loop.growth <= 1:
        return None
    message = (
        f"With control_period={controller.interface.control_period:g} s, the loop is unstable: its spectral "
        f"radius exceeds 1 by {loop.growth - 1:.3g}."
    )
    if loop.holds_goal or is_certified:
        return f"{message} Solve or train again with a shorter control_period."
    logger.warning("%s The plant will not rest at the goal.", message)
    return None


def _get_region_check(run: Run, system: Any) -> RegionCheck | None:
    """Return the check that `certify` recorded, or else simulate now. Only the latter imports torch."""
    if not (run.path / CERTIFICATE_NAME).exists():
        return None
    if system is None and (recorded := read_region_check(run)) is not None:
        return recorded
    from ctrl_rl.workflows.sampled_region import check_stored_region

    return check_stored_region(run, system)
