"""Runs a W&B sweep file locally, with no account, and reports on it."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ctrl_rl.config.reading import flatten
from ctrl_rl.errors import prefix_errors
from ctrl_rl.paths import PathLike, expand_path
from ctrl_rl.runs import files
from ctrl_rl.runs.report import Curve, Plot, Table
from ctrl_rl.studies.launching import Launcher, get_max_threads, raise_failures
from ctrl_rl.studies.publishing import Results, check_study_outputs, write_study
from ctrl_rl.studies.resolving import ArmResolver, get_study_directory
from ctrl_rl.studies.samplers import make_sampler
from ctrl_rl.studies.search import Search
from ctrl_rl.studies.sweep_file import Metric, SweepFile, read_sweep
from ctrl_rl.studies.trials import Trial, TrialState
from ctrl_rl.workflows.progress import show_progress

MAX_PLOTTED_TRIALS = 10
TRIALS_TITLE = "Trials"
TRIALS_NOTE = (
    "Best first, by the metric's last value. The best trial's score has selection bias: confirm it in an "
    "experiment, on other seeds."
)
PRUNING_NOTE = (
    "Pruned trials follow all finished ones, with their value when Hyperband stopped them. Iterations are "
    "logged values of the metric."
)

logger = logging.getLogger("ctrl_rl")


def sweep(
    file: PathLike,
    *,
    out: PathLike | None = None,
    count: int | None = None,
    method: str | None = None,
    seed: int = 0,
    workers: int | None = None,
    launcher: str = "local",
    slurm: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Results:
    """Search the space of a W&B sweep file, with no account, and write the report.

    `method: bayes` and `early_terminate` run through Optuna. Finished and pruned trials are kept, interrupted
    ones are resumed, and failed ones are retried.

    Args:
        file: The sweep's YAML file, in W&B's format.
        out: The directory of the trials and the report. By default runs/sweeps/ and the file's stem.
        count: The number of trials. By default the file's `run_cap`, or else the whole grid or 20.
        method: "grid", "random" or "bayes". By default the file's.
        seed: The seed of a random or Bayesian search. With one worker, it determines every trial.
        workers: The number of concurrent trials. By default one per core.
        launcher: "local" or "slurm".
        slurm: Options for sbatch, by name, such as {"partition": "short"}.
        progress: Whether a progress bar is shown.

    Returns:
        The finished runs by trial name, the path of the report, and its table of trials. That table has the
        best finished trial first, and the pruned trials last.

    Raises:
        InputError: The file is invalid, or `out` holds trials with other settings or code, or foreign files.
        TrainingError: A trial failed. The others have run, and the report has been written.
    """
    file = expand_path(file)
    run_launcher = Launcher(launcher, workers, slurm or {})
    sweep_file = read_sweep(file)
    directory = get_study_directory(file, out, Path("runs", "sweeps"))
    with prefix_errors(file):
        sweep_file.check_command_is_local()
    sampler = make_sampler(sweep_file, method, seed, count)
    check_study_outputs(directory, [TRIALS_TITLE])
    search = Search(sampler, ArmResolver(file, run_launcher, directory), directory)
    with files.lock_directory(directory):
        _run_trials(search, sampler.trial_count, run_launcher, progress)
        search.check_runs()
        results = _publish_sweep(file.stem, sweep_file, search)
    raise_failures(search.failures, search.ended_count, results.report_file)
    return results


def _run_trials(search: Search, trial_count: int, launcher: Launcher, progress: bool) -> None:
    with show_progress(search.directory.name, search.ended_count, trial_count, progress) as update_progress:

        def record_result(run_directory: Path, failure: str | None) -> None:
            search.record_result(run_directory, failure)
            update_progress(search.ended_count, "")

        launcher.run_requests(
            search.generate_requests(),
            record_result,
            search.directory,
            max_request_count=trial_count - search.ended_count,
            max_threads=get_max_threads(search.list_settings()),
            is_adaptive=search.is_adaptive,
        )


def _count_iterations(trial: Trial) -> int:
    return 0 if trial.history is None else len(trial.history.values)


def _rank_trials(trials: Sequence[Trial], metric: Metric) -> list[Trial]:
    """Return the finished trials, best first, and then the pruned ones, longest first."""

    def get_loss(trial: Trial) -> float:
        if trial.value is None or math.isnan(trial.value):
            return math.inf
        return metric.convert_to_loss(trial.value)

    finished = [trial for trial in trials if trial.state is TrialState.FINISHED]
    pruned = [trial for trial in trials if trial.state is TrialState.PRUNED]
    finished.sort(key=get_loss)
    pruned.sort(key=lambda trial: (-_count_iterations(trial), get_loss(trial)))
    return finished + pruned


def _tabulate_trials(trials: Sequence[Trial], sweep_file: SweepFile) -> Table:
    has_pruned_trials = any(trial.state is TrialState.PRUNED for trial in trials)
    shows_state = has_pruned_trials or sweep_file.early_terminate is not None
    rows = []
    for trial in trials:
        row: dict[str, Any] = {"trial": trial.files.name, sweep_file.metric.name: trial.value}
        if shows_state:
            row["state"] = trial.state.value
            row["iterations"] = _count_iterations(trial)
        row |= flatten(trial.point)
        row["seconds"] = None
        if trial.state is TrialState.FINISHED:
            row["seconds"] = round(trial.files.run.summary["seconds"], 1)
        rows.append(row)
    return Table(TRIALS_TITLE, rows, f"{TRIALS_NOTE} {PRUNING_NOTE}" if shows_state else TRIALS_NOTE)


def _plot_trials(trials: Sequence[Trial], metric: Metric) -> list[Plot]:
    curves = []
    for trial in trials[:MAX_PLOTTED_TRIALS]:
        if trial.history is not None and trial.history.values:
            suffix = " (pruned)" if trial.state is TrialState.PRUNED else ""
            curves.append(Curve(trial.files.name + suffix, trial.history.steps, trial.history.values))
    return [Plot("The best trials", metric.name, curves, "steps")] if curves else []


def _publish_sweep(title: str, sweep_file: SweepFile, search: Search) -> Results:
    metric = sweep_file.metric
    trials = [search.trials[index] for index in sorted(search.trials)]
    ranked_trials = _rank_trials(trials, metric)
    if sweep_file.early_terminate and ranked_trials and not any(map(_count_iterations, ranked_trials)):
        logger.warning("early_terminate had no effect: %s is not a column of metrics.csv.", metric.name)
    return write_study(
        title,
        sweep_file.description or "",
        search.directory,
        {trial.files.name: [trial.files.run] for trial in trials if trial.state is TrialState.FINISHED},
        [_tabulate_trials(ranked_trials, sweep_file)],
        _plot_trials(ranked_trials, metric),
        search.failures,
    )
