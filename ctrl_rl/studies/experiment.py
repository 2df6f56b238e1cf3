"""Runs an experiment file, and reports on it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ctrl_rl.paths import PathLike, expand_path
from ctrl_rl.runs import files
from ctrl_rl.studies.design import read_design
from ctrl_rl.studies.launching import Launcher, get_max_threads, raise_failures
from ctrl_rl.studies.publishing import Results, check_study_outputs
from ctrl_rl.studies.resolving import ArmResolver, check_runs, get_study_directory
from ctrl_rl.studies.results import publish_experiment
from ctrl_rl.studies.tables import SCORES_TITLE
from ctrl_rl.studies.workers import RunRequest
from ctrl_rl.workflows.progress import show_progress


def experiment(
    file: PathLike,
    *,
    out: PathLike | None = None,
    workers: int | None = None,
    launcher: str = "local",
    slurm: Mapping[str, Any] | None = None,
    wandb: bool = False,
    progress: bool = True,
) -> Results:
    """Run each arm of an experiment file on each seed, and write the report.

    Finished runs are skipped, and interrupted ones are resumed.

    Args:
        file: The experiment's YAML file.
        out: The directory of the runs and the report. By default runs/ and the file's stem.
        workers: The number of concurrent runs. By default one per core, or on Slurm no limit.
        launcher: "local" or "slurm".
        slurm: Options for sbatch, by name, such as {"partition": "short"}.
        wandb: Whether each run is also logged to Weights & Biases.
        progress: Whether a progress bar is shown.

    Returns:
        The finished runs by arm, the report's tables, and the path of the report.

    Raises:
        InputError: The file is invalid, or `out` holds runs with other settings or code, or foreign files.
        TrainingError: A run failed. The others have finished, and the report has been written.
    """
    file = expand_path(file)
    run_launcher = Launcher(launcher, workers, slurm or {}, wandb)
    design = read_design(file)
    directory = get_study_directory(file, out, Path("runs"))
    check_study_outputs(directory, [SCORES_TITLE])
    arms = ArmResolver(file, run_launcher, directory).resolve_design(design)
    check_runs(arms, design.seeds, directory)
    requests = [arm.make_request(directory, seed) for seed in design.seeds for arm in arms]
    with files.lock_directory(directory):
        failures = _complete_runs(requests, run_launcher, directory, progress)
        # An earlier launcher's worker or Slurm job may have finished a run, or a data file may have changed.
        check_runs(arms, design.seeds, directory, skipped=failures.keys())
        results = publish_experiment(file.stem, design, directory, failures)
    raise_failures(failures, len(requests), results.report_file)
    return results


def _complete_runs(
    requests: Sequence[RunRequest], launcher: Launcher, directory: Path, progress: bool
) -> dict[Path, str]:
    """Run the unfinished requests. Return the reason for each failure, by run directory."""
    pending = [request for request in requests if not request.is_done]
    ended_count = len(requests) - len(pending)
    failures: dict[Path, str] = {}
    with show_progress(directory.name, ended_count, len(requests), progress) as update_progress:

        def record_result(run_directory: Path, failure: str | None) -> None:
            nonlocal ended_count
            if failure is not None:
                failures[run_directory] = failure
            ended_count += 1
            update_progress(ended_count, "")

        max_threads = get_max_threads([request.settings for request in pending])
        launcher.run_requests(pending, record_result, directory, len(pending), max_threads)
    return failures
