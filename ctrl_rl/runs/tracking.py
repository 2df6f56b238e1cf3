"""Forwards a run's metrics to Weights & Biases, and to an observer in the same process.

For W&B, training only appends to a spool file. The process in `mirror` reads that file and uploads it.
"""

import atexit
import json
import os
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Any

from ctrl_rl.config.reading import flatten
from ctrl_rl.config.workflows import RunConfig
from ctrl_rl.errors import InputError
from ctrl_rl.runs.files import Row
from ctrl_rl.runs.provenance import get_child_environment
from ctrl_rl.runs.run import Run

SWEEP_VARIABLES = ("WANDB_SWEEP_ID", "WANDB_RUN_ID", "WANDB_SWEEP_PARAM_PATH")
QUIET = {
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": "http://127.0.0.1:9",
}
"""Default environment variables, with which the client contacts the W&B server and nothing else."""
UPLOAD_TIMEOUT_SECONDS = 15
"""How long a call waits for the upload, once the local files are complete."""
EXIT_TIMEOUT_SECONDS = 30
"""How long the process waits for the upload again when it exits."""

Log = Callable[[Row], None]
"""Takes one row of a run's metrics."""

_metrics_observer: ContextVar[Log | None] = ContextVar("metrics_observer", default=None)


def get_sweep_run() -> tuple[str, str] | None:
    """Return the ids of the sweep and the run if a W&B agent started this process, or else None."""
    sweep_id = os.environ.get("WANDB_SWEEP_ID")
    run_id = os.environ.get("WANDB_RUN_ID")
    return (sweep_id, run_id) if sweep_id and run_id else None


def check_wandb() -> None:
    """Raise InputError if the wandb package is not installed."""
    if find_spec("wandb") is None:
        raise InputError("W&B logging was requested, but its package is not installed: pip install wandb.")


@contextmanager
def observe_metrics(observer: Log | None) -> Iterator[None]:
    """Pass each row of metrics of the run that is trained or solved in this context to `observer`.

    A resumed run first repeats its stored rows. An exception from `observer` stops the run and propagates.
    """
    with _metrics_observer.set(observer):
        yield


@contextmanager
def track_run(run: Run, config: RunConfig) -> Iterator[Log]:
    """Yield the function that must be called with each row of the run's metrics, from its first.

    Args:
        run: The run, whose directory holds the spool file.
        config: Its settings. Nothing is sent to W&B unless `config.wandb` is set.
    """
    observer = _metrics_observer.get() or (lambda row: None)
    if not config.wandb:
        yield observer
        return
    with _start_mirror(run, config) as send_message:

        def log_row(row: Row) -> None:
            send_message({"row": dict(row)})
            observer(row)

        yield log_row


@contextmanager
def _start_mirror(run: Run, config: RunConfig) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Start the upload process, and yield the function that appends a message to its spool file."""
    spool_file = run.path.resolve() / "wandb" / f"{uuid.uuid4().hex}.jsonl"
    spool_file.parent.mkdir(exist_ok=True)
    with spool_file.open("w", encoding="utf-8") as stream:

        def send_message(message: dict[str, Any]) -> None:
            print(json.dumps(message), file=stream, flush=True)

        send_message({"config": flatten(config.model_dump(mode="json"))})
        process = subprocess.Popen(
            [sys.executable, "-m", "ctrl_rl.runs.mirror", spool_file, str(os.getpid())],
            stdin=subprocess.DEVNULL,
            env=QUIET | get_child_environment(),
            start_new_session=True,  # It must finish its upload after Ctrl-C.
        )
        try:
            yield send_message
        finally:
            with suppress(OSError):  # On a full disk, the run's own error is the one to report.
                send_message({"end": True})
            atexit.register(_wait_for_process, process, EXIT_TIMEOUT_SECONDS)
            _wait_for_process(process, UPLOAD_TIMEOUT_SECONDS)


def _wait_for_process(process: subprocess.Popen[bytes], timeout_seconds: float) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(timeout_seconds)
