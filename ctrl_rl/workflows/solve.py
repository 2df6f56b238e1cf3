"""Solving a System's HJB equation, and saving the result as an ordinary run."""

import math
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from ctrl_rl.config.reading import ConfigSource, merge_settings
from ctrl_rl.config.workflows import SOLVE_ALGO
from ctrl_rl.deploy.controller import Controller
from ctrl_rl.errors import InputError
from ctrl_rl.paths import PathLike
from ctrl_rl.runs.run import Run
from ctrl_rl.runs.tracking import Log, track_run
from ctrl_rl.solvers.hjb import solver
from ctrl_rl.solvers.hjb.problem import Problem
from ctrl_rl.solvers.hjb.solution import Solution
from ctrl_rl.solvers.roa.solver import Region
from ctrl_rl.tasks.ode import get_system
from ctrl_rl.workflows.evaluate import score_controller
from ctrl_rl.workflows.identity.run_record import begin_run
from ctrl_rl.workflows.job import (
    SolveJob,
    isolate_torch_settings,
    list_optional_keys,
    logger,
    resolve_solve_job,
    warn_of_ignored_settings,
)
from ctrl_rl.workflows.progress import show_progress
from ctrl_rl.workflows.region import complete_region, find_region
from ctrl_rl.workflows.results import write_results
from ctrl_rl.workflows.saving import save_controller
from ctrl_rl.workflows.stored_solution import save_solution

LARGEST_ACTION = float(np.finfo(np.float32).max)
"""Represents an unbounded input in a controller's metadata, since JSON has no infinity."""


def solve_hjb(
    system: Any = None,
    *,
    out: PathLike | None = None,
    config: ConfigSource = None,
    progress: bool = True,
    **settings: Any,
) -> Solution | Region:
    """Solve a System's Hamilton-Jacobi-Bellman equation for its cost-to-go and optimal feedback.

    Args:
        system: A `System`, a built-in name or `file.py:name`. None uses the task of `config`.
        out: A run directory for the controller, report and checkpoint. None writes no file.
        config: A YAML file or a mapping of settings, such as the config.yaml of an earlier solve.
        progress: Whether to show a progress bar on stderr.
        **settings: Settings that override `config`, with groups as dicts (`solver={"effort": 2}`).
            `objective="region"` maximizes the proven region of attraction instead of minimizing the cost.

    Returns:
        A `Solution`, whose `converged` says whether it passed validation. For objective region, an object
        with `policy`, `cost_to_go` (the Lyapunov function) and `certificate`.

    Raises:
        InputError: A setting is invalid or would have no effect, or the System or `out` cannot be used.
    """
    start_time = time.perf_counter()
    given = {"algo": SOLVE_ALGO} | merge_settings(config, settings, system)
    if given["algo"] != SOLVE_ALGO:
        raise InputError(
            f"algo is {given['algo']!r}, which trains: use `ctrl-rl train`, or set algo to {SOLVE_ALGO}."
        )
    job = resolve_solve_job(given, optional_keys=list_optional_keys(config, settings))
    warn_of_ignored_settings(job, given)
    if out is not None:
        run = Run(out)
        with run.lock_unoccupied():
            return complete_solve(run, job, start_time, progress)
    if job.config.wandb and "wandb" in given:
        raise InputError("wandb needs a run directory, since the local files are the record. Pass out.")
    if job.config.objective == "region":
        return find_region(job, progress)
    return _find_solution(job, progress)


@isolate_torch_settings()
def complete_solve(run: Run, job: SolveJob, start_time: float, progress: bool) -> Solution | Region:
    """Solve, and then write the run. An interrupted solve therefore leaves the directory unoccupied.

    Args:
        run: The run to write, whose directory the caller has locked.
        job: The System and the settings.
        start_time: The value of `time.perf_counter()` when the command began.
        progress: Whether to show a progress bar.

    Returns:
        The result for the job's objective.
    """
    result: Solution | Region
    with track_run(run, job.config) as log_metrics:
        if job.config.objective == "region":
            result = complete_region(run, job, start_time, progress)
        else:
            result = _find_solution(job, progress, log_metrics)
            _save_solution_run(run, job, result, start_time)
        log_metrics(run.metrics[-1])
        return result


def _save_solution_run(run: Run, job: SolveJob, solution: Solution, start_time: float) -> None:
    from ctrl_rl.workflows.solution_report import write_solution_report  # matplotlib is slow to import

    outcome = solution.outcome
    low, high = np.clip(solution.system.input_bounds, -LARGEST_ACTION, LARGEST_ACTION).tolist()
    interface = replace(job.task.interface, action_low=low, action_high=high)
    begin_run(run, job)
    save_solution(run, solution)
    save_controller(run, solution.make_policy(), job.task, interface, failure_reason=outcome.failure_reason)
    scores = score_controller(Controller.load(run), job.task, job.config)
    rows = [{name: value for name, value in row.items() if math.isfinite(value)} for row in outcome.history]
    rows.append({"step": outcome.model_steps, "eval_return": float(scores.returns.mean())})
    run.write_metrics(rows)
    validation = {name: value for name, value in asdict(solution.verdict).items() if name != "model_steps"}
    entries = {
        "converged": solution.converged,
        "flaw": outcome.failure_reason,
        "strategy": outcome.strategy,
        **validation,
        **scores.summary(),
        "steps": 0,
        "simulator_steps": outcome.model_steps + scores.simulator_steps,
        "seconds": time.perf_counter() - start_time,
    }
    write_results(
        run, job.config, entries, lambda run, summary: write_solution_report(run, solution, summary)
    )


@isolate_torch_settings()
def _find_solution(job: SolveJob, progress: bool, log_metrics: Log = lambda row: None) -> Solution:
    config = job.config
    problem = Problem(get_system(job.task), config.method == "lyapunov", config.device)
    with show_progress(f"solving {Path(config.task).name}", 0, 100, progress) as update_progress:
        solution = solver.solve(
            problem,
            config.solver,
            config.seed,
            config.threads or 1,
            lambda fraction, status: update_progress(int(100 * fraction), status),
            log_metrics,
        )
    if not solution.converged:
        logger.warning("The HJB solution has not converged: %s.", solution.outcome.failure_reason)
    return solution
