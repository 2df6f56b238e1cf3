"""Solving for the largest proven region, and saving the result as an ordinary run."""

import copy
import time
from pathlib import Path

from ctrl_rl.compilation.tracing.tracer import Unsupported
from ctrl_rl.errors import InputError
from ctrl_rl.runs.run import Run
from ctrl_rl.solvers.roa.solver import Region
from ctrl_rl.tasks.ode import get_system
from ctrl_rl.verification.neighborhood import NeighborhoodError
from ctrl_rl.verification.storage import StoredCertificate
from ctrl_rl.workflows.certificate_store import (
    check_outputs_replaceable,
    store_certificate,
    summarize_certificate,
)
from ctrl_rl.workflows.certify import grow_with_progress
from ctrl_rl.workflows.evaluate import score_controller
from ctrl_rl.workflows.identity.run_record import begin_run
from ctrl_rl.workflows.job import SolveJob, isolate_torch_settings
from ctrl_rl.workflows.results import write_results
from ctrl_rl.workflows.run_loop import hash_controller
from ctrl_rl.workflows.sampled_region import record_region_check
from ctrl_rl.workflows.saving import save_controller
from ctrl_rl.workflows.stored_solution import save_region


@isolate_torch_settings()
def find_region(job: SolveJob, progress: bool) -> Region:
    """Fit a Lyapunov function and a policy, and prove their region of attraction.

    Args:
        job: The System and the settings.
        progress: Whether to show a progress bar.

    Returns:
        The region. It has no policy if the System has no input.

    Raises:
        InputError: The System cannot be traced, or no neighborhood of its equilibrium can be proven.
    """
    config = job.config
    system = get_system(job.task)
    label = f"growing the region of {Path(config.task).name}"
    try:
        return grow_with_progress(label, system, config, progress, None, learns_policy=system.input_size > 0)
    except (NeighborhoodError, Unsupported) as error:
        raise InputError(f"No region can be proven: {error}.") from None


def complete_region(run: Run, job: SolveJob, start_time: float, progress: bool) -> Region:
    """Find the region, and write it as a run with a certificate.

    Args:
        run: The run to write, whose directory the caller has locked.
        job: The System and the settings.
        start_time: The value of `time.perf_counter()` when the command began.
        progress: Whether to show a progress bar.

    Returns:
        The result of `find_region`.
    """
    from ctrl_rl.workflows.certificate_report import write_region_report  # matplotlib is slow to import

    check_outputs_replaceable(run.path)
    region = find_region(job, progress)
    certificate = region.certificate
    begin_run(run, job)
    metrics = {"step": region.model_steps, "level": certificate.level, "volume": certificate.volume}
    entries = summarize_certificate(certificate)
    simulator_steps = region.model_steps
    if region.feedback is not None:
        save_controller(run, copy.deepcopy(region.feedback).float(), job.task)
        scores = score_controller(run.controller, job.task, job.config)
        entries |= scores.summary()
        metrics["eval_return"] = float(scores.returns.mean())
        simulator_steps += scores.simulator_steps
    save_region(run, region)
    store_certificate(run.path, StoredCertificate(certificate, hash_controller(run), is_trace_verified=True))
    record_region_check(run, region.system)
    run.write_metrics([metrics])
    entries |= {"steps": 0, "simulator_steps": simulator_steps, "seconds": time.perf_counter() - start_time}
    write_results(
        run, job.config, entries, lambda run, summary: write_region_report(run, certificate, summary)
    )
    return region
