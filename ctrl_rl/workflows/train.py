"""Training and resuming."""

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ctrl_rl.config.reading import ConfigSource, Settings, merge_settings
from ctrl_rl.errors import Interrupted
from ctrl_rl.paths import PathLike
from ctrl_rl.runs import files
from ctrl_rl.runs.edits import check_settings_unedited
from ctrl_rl.runs.outputs import check_replaceable
from ctrl_rl.runs.report import is_report
from ctrl_rl.runs.run import Run
from ctrl_rl.runs.tracking import track_run
from ctrl_rl.workflows.identity.run_record import (
    begin_run,
    check_expected_code,
    check_same_code,
    record_new_data_files,
    record_state_on_exit,
)
from ctrl_rl.workflows.identity.tracker import Identity
from ctrl_rl.workflows.interrupts import defer_signals
from ctrl_rl.workflows.job import (
    SolveJob,
    TrainJob,
    isolate_torch_settings,
    list_optional_keys,
    resolve_job,
    resolve_stored_job,
    warn_of_ignored_settings,
)
from ctrl_rl.workflows.progress import show_progress
from ctrl_rl.workflows.publish import publish_run
from ctrl_rl.workflows.solve import complete_solve
from ctrl_rl.workflows.trainer import Trainer


def train(
    task: Any = None,
    *,
    out: PathLike,
    config: ConfigSource = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train a controller, and write it to a run directory with its metrics, report and checkpoint.

    Args:
        task: A built-in name, a Gymnasium id, `file.py:name`, an MJCF file, a `System`, a `Robot`, a `Task`,
            or a Gymnasium env, its class or a function that builds it. None uses the task of `config`.
        out: The run directory. It must not hold a run.
        config: A YAML file or a mapping of settings, such as the config.yaml of an earlier run.
        progress: Whether to show a progress bar on stderr.
        **settings: Settings that override `config`, with groups as dicts (`ppo={"epochs": 5}`). `algo`,
            `phi`, `extra_losses` and `solution` also take Python objects. `algo="hjb"` solves instead.

    Returns:
        The finished run.

    Raises:
        InputError: A setting is invalid or would have no effect, or the task or `out` cannot be used.
        TrainingError: Training cannot continue. The last checkpoint is intact.
        Interrupted: SIGINT or SIGTERM stopped the run, which `resume` continues.
    """
    start_time = time.perf_counter()
    run = Run(out)
    merged = merge_settings(config, settings, task)
    run.check_unoccupied()
    job = resolve_job(merged, optional_keys=list_optional_keys(config, settings))
    warn_of_ignored_settings(job, merged)
    _run_job(run, job, start_time, progress)
    return run


def start_run(
    run: Run,
    settings: Settings,
    progress: bool,
    expected: Mapping[str, Identity] = {},
    optional_keys: Collection[str] = (),
) -> None:
    """Train or solve into an unused run directory.

    Args:
        run: The run to create.
        settings: By dotted key.
        progress: Whether to show a progress bar.
        expected: By role, the identities that the run's code must have.
        optional_keys: Dotted keys that are ignored, instead of refused, if the run does not read them.
    """
    start_time = time.perf_counter()
    run.check_unoccupied()
    job = resolve_job(settings, optional_keys=optional_keys)
    check_expected_code(job, expected)
    _run_job(run, job, start_time, progress)


def _run_job(run: Run, job: TrainJob | SolveJob, start_time: float, progress: bool) -> None:
    if isinstance(job, SolveJob):
        with run.lock_unoccupied():
            complete_solve(run, job, start_time, progress)
        return
    with _open_trainer(job, run, start_time, progress) as trainer, run.lock_unoccupied():
        begin_run(run, job)
        _complete_training(trainer, progress)


def resume(
    folder: PathLike,
    *,
    task: Any = None,
    algo: Any = None,
    phi: Any = None,
    extra_losses: Any = None,
    solution: Any = None,
    progress: bool = True,
) -> Run:
    """Continue a run from its last checkpoint. A finished run is returned as it is.

    config.yaml cannot store Python objects, so each one that was passed to `train` must be passed again.

    Args:
        folder: The run directory.
        task: The run's task, if it was a Python object.
        algo: The run's algorithm class, if it was a Python object.
        phi: The run's Φ, if it was a Python object.
        extra_losses: The run's loss functions, if they were Python objects.
        solution: The run's HJB solution, if it was a Python object.
        progress: Whether to show a progress bar on stderr.

    Returns:
        The finished run.

    Raises:
        InputError: The directory holds no run or is in use, or the run's settings or code have changed.
        TrainingError: Training cannot continue. The last checkpoint is intact.
        Interrupted: SIGINT or SIGTERM stopped the run again.
    """
    run = Run(folder)
    objects = {"task": task, "algo": algo, "phi": phi, "extra_losses": extra_losses, "solution": solution}
    continue_run(run, {role: given for role, given in objects.items() if given is not None}, progress)
    return run


def continue_run(run: Run, overrides: Settings, progress: bool) -> None:
    """Continue a run, unless its settings or code have changed.

    Args:
        run: The run to continue.
        overrides: Settings that replace the stored ones, by dotted key.
        progress: Whether to show a progress bar.
    """
    start_time = time.perf_counter()
    run.check_begun()
    with files.lock_directory(run.path):
        check_settings_unedited(run)
        if run.finished:
            return
        run.check_outputs()
        check_replaceable([run.report_file], is_report)
        job = resolve_stored_job(run, overrides)
        check_same_code(run, job)
        if isinstance(job, SolveJob):
            complete_solve(run, job, start_time, progress)
            return
        with _open_trainer(job, run, start_time, progress) as trainer:
            if run.checkpoint_file.exists():
                trainer.restore()
            _complete_training(trainer, progress)


@contextmanager
def _open_trainer(job: TrainJob, run: Run, start_time: float, progress: bool) -> Iterator[Trainer]:
    with isolate_torch_settings():
        trainer = Trainer(job, run, start_time, progress)
        with closing(trainer.vec_env):
            yield trainer


def _complete_training(trainer: Trainer, progress: bool) -> None:
    with (
        record_state_on_exit(trainer.run, trainer.job),
        track_run(trainer.run, trainer.config) as trainer.track,
    ):
        _run_training_loop(trainer, progress)
        publish_run(trainer)


def _run_training_loop(trainer: Trainer, progress: bool) -> None:
    run = trainer.run
    config = trainer.config
    label = f"{config.algo} on {Path(config.task).name}"
    with defer_signals() as signals:
        try:
            with show_progress(label, trainer.steps, trainer.last_tick * config.envs, progress) as show:

                def report_progress(steps: int, status: str) -> None:
                    record_new_data_files(run, trainer.job)
                    show(steps, status)

                trainer.train(signals, report_progress)
        except Exception as error:
            if not signals:
                raise
            # Ctrl-C also kills the compiler and an env's worker processes, in the middle of a step.
            raise Interrupted(f"Stopped. `ctrl-rl resume` continues {run.path}.", signals[0]) from error
