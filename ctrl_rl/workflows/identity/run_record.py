"""Recording what determines a run's result, and checking it before the run is used again."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ctrl_rl.config.reading import config_to_yaml, dump_stored_config
from ctrl_rl.config.workflows import SolveConfig
from ctrl_rl.errors import InputError
from ctrl_rl.runs import files
from ctrl_rl.runs.edits import check_settings_unedited
from ctrl_rl.runs.run import Run
from ctrl_rl.tasks.registry import get_registered_tasks
from ctrl_rl.tasks.task import Task
from ctrl_rl.workflows import user_code
from ctrl_rl.workflows.identity import format1_hashes
from ctrl_rl.workflows.identity.tracker import Identity, IdentityTracker
from ctrl_rl.workflows.job import Job, logger
from ctrl_rl.workflows.stored_solution import load_solution
from ctrl_rl.workflows.user_modules import unload_files

PLANT_SETTINGS = ("control_period", "episode_seconds", "robot", "vary")


def _update_trackers(job: Job) -> None:
    for tracker in job.trackers.values():
        tracker.update_data_files()
        tracker.update_state_keys()


def begin_run(run: Run, job: Job) -> None:
    """Write code.json, and then config.yaml, which marks the run as begun."""
    _update_trackers(job)  # A solve begins its run after it has used the plant.
    record = {
        "identities": {role: asdict(identity) for role, identity in job.identities.items()},
        "settings": dump_stored_config(job.config, job.resolution.unread_keys),
        "run_directory": str(run.path.resolve()),
    }
    run.write_code_record(job.code_hashes | record)
    files.write(run.config_file, config_to_yaml(job.config, job.resolution.unread_keys))


def _extend_record(run: Run, job: Job) -> None:
    """Add the state keys and data files that `job` has found. Recorded hashes never change."""
    record = run.read_code_record()
    if "identities" not in record:
        return
    for role, identity in job.identities.items():
        stored = record["identities"][role]
        stored["state_keys"] = sorted({*stored["state_keys"], *identity.state_keys})
        known_files = {run.locate_file(Path(path)) for path in stored["data_files"]}
        stored["data_files"] |= {
            path: digest for path, digest in identity.data_files.items() if Path(path) not in known_files
        }
    if record != run.read_code_record():
        run.write_code_record(record)


def record_new_data_files(run: Run, job: Job) -> None:
    """Record the files that the user's code has read since the last call. It is cheap if there are none."""
    if [tracker for tracker in job.trackers.values() if tracker.update_data_files()]:
        _extend_record(run, job)


@contextmanager
def record_state_on_exit(run: Run, job: Job) -> Iterator[None]:
    """Mark what training changes in the user's objects as state, so that they can be passed to `resume`."""
    try:
        yield
    finally:
        _update_trackers(job)
        _extend_record(run, job)


def _matches_format1_hash(stored_hash: Any, source: Any, task: Task | None) -> bool:
    model_file = None if task is None else task.model_file
    if model_file is not None and isinstance(source, str) and source in get_registered_tasks():
        return True  # Its model file is part of a package, and config.yaml has its name.
    if model_file is not None or user_code.is_model_file(source):
        file = model_file or Path(user_code.get_source_name(source))
        return bool(stored_hash == format1_hashes.hash_robot_file(file))
    return bool(stored_hash == format1_hashes.hash_source(source))


def _raise_changed(run: Run, role: str, source: Any, difference: str | None, hint: str) -> None:
    name = f" ({source})" if isinstance(source, str) else ""
    detail = f": {difference} differs" if difference else ""
    raise InputError(f"The code of {role} has changed since {run.path} began{name}{detail}. {hint}")


def check_same_code(run: Run, job: Job) -> None:
    """Raise InputError unless the task, algo, phi, extra_losses and solution of `job` are those of `run`."""
    record = run.read_code_record()
    hint = "Restore it, or start a new run."
    for role, identity in job.identities.items():
        source = job.sources[role]
        if "identities" in record:
            if role not in record["identities"]:  # Another algo reads this role.
                _raise_changed(run, "algo", job.sources["algo"], None, hint)
            stored = Identity(**record["identities"][role])
            if difference := stored.find_difference(identity, run.locate_file):
                _raise_changed(run, role, source, difference, hint)
        elif role == "solution" and (source is None or role not in record):
            if source is not None or role in record:
                _raise_changed(run, role, source, None, hint)
        elif not _matches_format1_hash(record.get(role), source, job.task if role == "task" else None):
            _raise_changed(run, role, source, None, hint)


def check_expected_code(job: Job, expected: Mapping[str, Identity]) -> None:
    """Raise InputError unless a worker's `job` has the identities that its study began with."""
    for role, identity in expected.items():
        if difference := identity.find_difference(job.identities[role]):
            raise InputError(
                f"The code of {role} has changed since the study began: {difference} differs. Restore it and "
                "run the study again. Values that are drawn when a file is imported need a fixed seed."
            )


def check_run_plant(run: Run, task: Any = None) -> None:
    """Raise InputError unless the task that `run.config` names, or `task`, is the plant that `run` used.

    Only what the plant reaches counts, so a comment or a Lyapunov function may be added to its file.
    """
    check_settings_unedited(run, PLANT_SETTINGS)
    config = run.config
    if not run.code_file.exists():
        if config.task not in get_registered_tasks():
            logger.warning("%s is missing, so the task cannot be compared with the run's.", run.code_file)
        return
    record = run.read_code_record()
    was_object = config.task.startswith(user_code.OBJECT_PREFIX)
    if task is None and was_object:
        return  # Loading it tells the user to pass it again.
    source = config.task if task is None else task
    hint = "Restore it, or start a new run. `evaluate` scores another plant if it is given as task."
    unload_files()
    tracker = IdentityTracker("task", source)
    base_task = user_code.load_base_task(source)
    if "identities" in record:
        stored = Identity(**record["identities"]["task"])
        if difference := stored.find_difference(tracker.identify(base_task), run.locate_file, False):
            _raise_changed(run, "task", source, difference, hint)
        return
    # The checkpoint of a solution has probes of its System, which `load_solution` compares.
    if isinstance(config, SolveConfig) and config.objective == "cost":
        load_solution(run, task)
    elif isinstance(source, str) != was_object and not _matches_format1_hash(
        record.get("task"), source, base_task
    ):
        _raise_changed(run, "task", source, None, hint)
