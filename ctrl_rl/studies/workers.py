"""Runs in parallel, in worker processes that keep their imports and compiled code from run to run.

They are plain subprocesses: multiprocessing's would run the user's script again, and outlive a killed parent.
"""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NamedTuple

from ctrl_rl.config.reading import Settings
from ctrl_rl.errors import Interrupted, explain_error
from ctrl_rl.runs.edits import MACHINE_SETTINGS
from ctrl_rl.runs.files import wait_until_unlocked
from ctrl_rl.runs.provenance import get_child_environment
from ctrl_rl.runs.run import Run
from ctrl_rl.runs.tracking import SWEEP_VARIABLES, observe_metrics
from ctrl_rl.studies.pruning import TrialPruned, TrialPruner
from ctrl_rl.workflows.interrupts import defer_signals

POLL_SECONDS = 0.25
LOCK_TIMEOUT_SECONDS = 120
"""For the workers of a killed launcher, which may still be compiling or saving."""
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

ResultCallback = Callable[[Path, str | None], None]
"""Takes the directory of a run that has ended, and why it failed, or None if it finished or was pruned."""


class RunRequest(NamedTuple):
    """A run to start or resume."""

    directory: Path
    settings: Settings
    identities: Mapping[str, Any] = {}
    """By role, the `Identity` that the launcher found. The worker refuses to run other code."""
    pruner: TrialPruner | None = None
    """The early termination of a sweep's trial."""

    @property
    def is_done(self) -> bool:
        """Whether the run has finished or has been pruned."""
        return Run(self.directory).finished or (self.pruner is not None and self.pruner.is_pruned)


def describe_settings(settings: Settings) -> dict[str, str]:
    """Return the text of each of the `settings` that determine a run's result, for a JSON record."""
    return {key: repr(value) for key, value in settings.items() if key not in MACHINE_SETTINGS}


def find_changed_key(stored: Mapping[str, str], requested: Mapping[str, str]) -> str | None:
    """Return a key at which two results of `describe_settings` differ, or None if they are equal."""
    return next((key for key in (*stored, *requested) if stored.get(key) != requested.get(key)), None)


class _Worker:
    """A subprocess that takes requests from a pipe, and answers each with the result of `complete_run`."""

    def __init__(self) -> None:
        self.pipe, child_pipe = Pipe()
        with child_pipe:
            arguments = (child_pipe.fileno(), os.getpid(), gc.get_threshold()[0])
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, *map(str, arguments)],
                pass_fds=[child_pipe.fileno()],
                # Each library would otherwise start a thread for every core. A run sets torch's for itself.
                env=dict.fromkeys(THREAD_VARIABLES, "1") | get_child_environment(),
                start_new_session=True,  # Ctrl-C reaches it once, through its parent.
            )

    def receive_failure(self) -> str | None:
        try:
            return self.pipe.recv()  # type: ignore[no-any-return]
        except EOFError, ConnectionError:
            return f"Its process died with status {self.process.wait()}."


def run_locally(requests: Iterable[RunRequest], on_result: ResultCallback, worker_count: int) -> None:
    """Train or resume each run in a worker process. A worker that dies is replaced.

    Args:
        requests: The runs. The next is taken only when a worker is free.
        on_result: Called when a run ends, before its worker takes another.
        worker_count: The number of concurrent runs.

    Raises:
        Interrupted: Ctrl-C or SIGTERM was received. The active runs have saved checkpoints.
    """
    remaining_requests = iter(requests)
    workers: list[_Worker] = []
    active_runs: dict[Any, tuple[_Worker, Path]] = {}

    def start_next_run(worker: _Worker | None) -> None:
        request = next(remaining_requests, None)
        if request is None:
            return
        if worker is None or worker.process.poll() is not None:
            worker = _Worker()
            workers.append(worker)
        active_runs[worker.pipe] = (worker, request.directory)
        worker.pipe.send(request)

    with defer_signals() as signals:
        try:
            for _ in range(worker_count):
                start_next_run(None)
            while active_runs and not signals:
                for pipe in wait(list(active_runs), POLL_SECONDS):
                    worker, directory = active_runs.pop(pipe)
                    failure = worker.receive_failure()
                    if signals:  # The signal may be what ended the run, which is then no result.
                        break
                    on_result(directory, failure)
                    start_next_run(worker)
        finally:
            for worker in workers:
                worker.process.terminate()  # One that is training saves first.
            for worker in workers:
                worker.process.wait()
                worker.pipe.close()
    if signals:
        raise Interrupted("Stopped. The same command continues the study.", signals[0])


def complete_run(request: RunRequest) -> str | None:
    """Train or resume the run of `request`. Return why it failed, or None if it finished or was pruned."""
    from ctrl_rl.workflows.train import continue_run, start_run

    run = Run(request.directory)
    for name in SWEEP_VARIABLES:  # They identify one W&B run, and a study has many.
        os.environ.pop(name, None)
    os.environ.setdefault("WANDB_RUN_GROUP", run.path.resolve().parent.name)
    try:
        wait_until_unlocked(run.path, LOCK_TIMEOUT_SECONDS)
        if request.is_done:  # The worker of a killed launcher has completed it.
            return None
        with observe_metrics(None if request.pruner is None else request.pruner.make_observer(run)):
            if run.begun:
                continue_run(run, {"wandb": request.settings.get("wandb", False)}, progress=False)
            else:
                start_run(run, request.settings, progress=False, expected=request.identities)
    except TrialPruned:
        return None
    except Exception as error:
        return explain_error(error) or traceback.format_exc()
    return None


def _terminate_when_orphaned(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


def _main() -> None:
    pipe_descriptor, parent_pid, gc_threshold = map(int, sys.argv[1:])
    gc.set_threshold(gc_threshold)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Otherwise tqdm's semaphore is reported as leaked.
    threading.Thread(target=_terminate_when_orphaned, args=(parent_pid,), daemon=True).start()
    pipe = Connection(pipe_descriptor)
    with suppress(Interrupted, EOFError, ConnectionError):
        while True:
            pipe.send(complete_run(pipe.recv()))


if __name__ == "__main__":
    _main()
