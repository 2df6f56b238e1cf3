"""Runs as Slurm job arrays. One that is preempted or reaches its time limit saves, requeues and resumes."""

import getpass
import math
import re
import signal
import subprocess
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import batched
from pathlib import Path
from shutil import which
from types import FrameType
from typing import Any

from ctrl_rl.config.reading import Settings
from ctrl_rl.errors import InputError, Interrupted
from ctrl_rl.runs import files
from ctrl_rl.studies.workers import (
    ResultCallback,
    RunRequest,
    complete_run,
    describe_settings,
    find_changed_key,
)
from ctrl_rl.workflows.interrupts import defer_signals

DEFAULT_MINUTES = 240
MAX_TIMEOUTS = 100
MAX_ARRAY_SIZE = 1000
"""Slurm's default MaxArraySize is 1,001."""
MIN_POLL_SECONDS = 1.0
MAX_POLL_SECONDS = 30.0
POLL_BACKOFF = 0.02
"""The interval between calls of squeue grows by this fraction of the elapsed time."""
SIGNAL_CHECK_SECONDS = 0.1
SIGNAL_EXIT_CODE_OFFSET = 128
SECONDS_PER_MINUTE = 60
SECONDS_PER_HOUR = 3600
SECONDS_PER_DAY = 86_400


class Job:
    """The callable that submitit runs on a node."""

    def __call__(self, request: RunRequest) -> str | None:
        """Return the result of `complete_run` for `request`, or requeue the job before its time limit."""
        is_timing_out = False

        def handle_termination(signal_number: int, _: FrameType | None) -> None:
            raise Interrupted("Stopped.", signal_number)

        def handle_timeout_warning(*_: Any) -> None:
            nonlocal is_timing_out
            is_timing_out = True
            signal.raise_signal(signal.SIGTERM)  # Training defers it until it has saved.

        # Slurm sends SIGUSR2 before the time limit. On SIGTERM it has canceled or requeued the job itself.
        requeue: Any = signal.signal(signal.SIGUSR2, handle_timeout_warning)
        signal.signal(signal.SIGTERM, handle_termination)
        try:
            return complete_run(RunRequest(*request))
        except Interrupted:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if is_timing_out:
                requeue(signal.SIGUSR2, None)
            raise SystemExit(SIGNAL_EXIT_CODE_OFFSET + signal.SIGTERM) from None

    def checkpoint(self, request: RunRequest) -> Any:
        """Return what submitit runs after it requeues the job: the same `request`."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, request)


def _get_queued_ids() -> set[str] | None:
    """Return the ids of the user's pending and running jobs, or None if squeue fails."""
    command = ["squeue", "--noheader", "--all", "--array", "--format=%i", f"--user={getpass.getuser()}"]
    process = subprocess.run(command, capture_output=True, text=True)
    return None if process.returncode else set(process.stdout.split())


def _parse_time_limit(limit: Any) -> int:
    """Return the minutes of a limit in one of sbatch's forms: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    text = str(limit).strip()
    if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return 0
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        raise InputError(f"The Slurm option time must be minutes, H:M:S or D-H:M:S, got {text!r}.")
    days, _, clock = text.rpartition("-")
    fields = [int(field) for field in clock.split(":")]
    units = [SECONDS_PER_HOUR, SECONDS_PER_MINUTE, 1]
    if not days and len(fields) < len(units):
        units = units[1:]
    seconds = int(days or 0) * SECONDS_PER_DAY
    seconds += sum(field * unit for field, unit in zip(fields, units, strict=False))
    return math.ceil(seconds / SECONDS_PER_MINUTE)


def _make_executor(
    directory: Path, options: Mapping[str, Any], worker_count: int | None, settings: Settings
) -> Any:
    import submitit

    flags = {name.lstrip("-").replace("_", "-"): value for name, value in options.items()}
    if multiline_names := [name for name, value in flags.items() if "\n" in f"{name}{value}"]:
        raise InputError(f"The Slurm option {multiline_names[0]!r} has a line break.")
    resources = {"cpus-per-task": settings["threads"]}
    if settings.get("device") == "cuda" and not any(name.startswith(("gpus", "gres")) for name in flags):
        resources["gres"] = "gpu:1"
    executor = submitit.SlurmExecutor(directory, max_num_timeout=MAX_TIMEOUTS)
    executor.update_parameters(
        job_name="ctrl-rl",
        # submitit distinguishes a timeout from a preemption by this parameter. To sbatch, 0 is no limit.
        time=_parse_time_limit(flags.pop("time", DEFAULT_MINUTES)),
        array_parallelism=worker_count or MAX_ARRAY_SIZE,
        stderr_to_stdout=True,
        # From Slurm 22.05, srun does not inherit this from the job.
        setup=["export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK"],
        additional_parameters={"requeue": True} | resources | flags,
    )
    return executor


def _check_queued_settings(name: str, job_id: str, queued: dict[str, str], requested: dict[str, str]) -> None:
    key = find_changed_key(queued, requested)
    if key is not None:
        raise InputError(
            f"Slurm job {job_id} for {name} is still queued with {key} = {queued.get(key, 'unset')}, "
            f"and the file now asks for {requested.get(key, 'unset')}. Restore it, or `scancel {job_id}`."
        )


def _submit_jobs(
    requests: Sequence[RunRequest], directory: Path, options: Mapping[str, Any], worker_count: int | None
) -> dict[Path, str]:
    """Return job ids by run directory. A killed launcher's queued job is adopted if its settings match."""
    from submitit.core.utils import FailedSubmissionError

    queued_ids = _get_queued_ids()
    if queued_ids is None:
        raise InputError("Slurm does not respond: squeue failed.")
    record_file = directory / "jobs.json"
    record = files.read_json(record_file) if record_file.exists() else {}
    job_ids = {name: job_id for name, job_id in record.get("jobs", {}).items() if job_id in queued_ids}
    submitted_settings = record.get("settings", {})
    requests_by_resources = defaultdict(list)
    for request in requests:
        name = request.directory.name
        description = describe_settings(request.settings)
        if name in job_ids:
            _check_queued_settings(
                name, job_ids[name], submitted_settings.get(name, description), description
            )
            continue
        submitted_settings[name] = description
        resources = (request.settings["threads"], request.settings.get("device") == "cuda")
        requests_by_resources[resources].append(request._replace(directory=request.directory.resolve()))
    for group in requests_by_resources.values():
        for batch in batched(group, MAX_ARRAY_SIZE, strict=False):
            try:
                executor = _make_executor(directory, options, worker_count, batch[0].settings)
                jobs = executor.map_array(Job(), batch)
            except (FailedSubmissionError, RuntimeError) as error:
                raise InputError(f"Slurm refused the jobs: {error}") from None
            job_ids |= {request.directory.name: job.job_id for request, job in zip(batch, jobs, strict=True)}
            files.write_json(record_file, {"jobs": job_ids, "settings": submitted_settings})
    return {request.directory: job_ids[request.directory.name] for request in requests}


def _describe_failure(directory: Path, job_id: str) -> str:
    import submitit

    job: Any = submitit.SlurmJob(directory, job_id)
    if job.paths.result_pickle.exists() and (reason := job.exception() or job.result()):
        return str(reason)
    return f"Slurm job {job_id} ended early, as when canceled or out of memory. See {job.paths.stdout}."


def run_on_slurm(
    requests: Sequence[RunRequest],
    on_result: ResultCallback,
    directory: Path,
    options: Mapping[str, Any],
    worker_count: int | None,
) -> None:
    """Train or resume each run as a Slurm job, and wait for all of them.

    Args:
        requests: The runs.
        on_result: Called when a job has left the queue.
        directory: It takes the logs and the record of the submitted jobs.
        options: Options for sbatch, by name.
        worker_count: The number of concurrent jobs, or None for no limit.

    Raises:
        InputError: Slurm is missing, or refused the jobs.
        Interrupted: Ctrl-C or SIGTERM was received. The jobs have been canceled.
    """
    if which("sbatch") is None:
        raise InputError("launcher slurm needs Slurm's sbatch, which is not on this machine's PATH.")
    directory.mkdir(exist_ok=True)
    with defer_signals() as signals:
        job_ids = _submit_jobs(requests, directory, options, worker_count)
        active_requests = {job_ids[request.directory]: request for request in requests}
        start_time = time.monotonic()
        next_poll_time = start_time
        while active_requests and not signals:
            time.sleep(SIGNAL_CHECK_SECONDS)
            if time.monotonic() < next_poll_time:
                continue
            queued_ids = _get_queued_ids()
            now = time.monotonic()
            next_poll_time = now + min(MAX_POLL_SECONDS, MIN_POLL_SECONDS + POLL_BACKOFF * (now - start_time))
            if queued_ids is None:
                continue
            for job_id in [job_id for job_id in active_requests if job_id not in queued_ids]:
                request = active_requests.pop(job_id)
                failure = None if request.is_done else _describe_failure(directory, job_id)
                on_result(request.directory, failure)
    if signals:
        array_ids = sorted({job_id.partition("_")[0] for job_id in active_requests})
        subprocess.run(["scancel", *array_ids], check=False)
        raise Interrupted("Stopped, and the jobs are canceled. The same command continues.", signals[0])
