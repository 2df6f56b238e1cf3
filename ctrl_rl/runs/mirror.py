"""The process that reads a run's spool file and uploads it to W&B. Its failure does not affect the run."""

import json
import os
import signal
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from ctrl_rl.runs import files
from ctrl_rl.runs.run import Run
from ctrl_rl.runs.tracking import SWEEP_VARIABLES, get_sweep_run

POLL_SECONDS = 0.2
INIT_TIMEOUT_SECONDS = 15
FINISH_TIMEOUT_SECONDS = 120
KILLED_EXIT_CODE = 255
"""W&B shows a run with this exit code as killed, and not as failed."""


def _read_messages(spool_file: Path, parent_pid: int) -> Iterator[dict[str, Any]]:
    """Yield each message as it is appended, until the end message or the death of the parent."""
    with spool_file.open(encoding="utf-8") as stream:
        line = ""
        while True:
            is_orphan = os.getppid() != parent_pid
            line += stream.readline()
            if line.endswith("\n"):
                message = json.loads(line)
                if "end" in message:
                    return
                yield message
                line = ""
            elif is_orphan:
                return
            else:
                time.sleep(POLL_SECONDS)


def _init_wandb_run(run: Run, record: dict[str, Any], config: dict[str, Any], parent_pid: int) -> Any:
    """Return the W&B run, which is offline if the server cannot be reached."""
    import wandb

    def stop_training() -> None:
        if os.getppid() == parent_pid and not run.finished:
            os.kill(parent_pid, signal.SIGTERM)

    def init_run(**options: Any) -> Any:
        settings = wandb.Settings(
            init_timeout=INIT_TIMEOUT_SECONDS,
            finish_timeout=FINISH_TIMEOUT_SECONDS,
            finish_timeout_raises=True,
            stop_fn=stop_training,
            silent=True,
            console="off",
            disable_git=True,
            save_code=False,
        )
        ids = {key: record[key] for key in ("id", "project", "entity")}
        name = os.environ.get("WANDB_NAME") or (None if get_sweep_run() else run.path.name)
        return wandb.init(**ids, name=name, dir=run.path, config=config, settings=settings, **options)

    try:
        return init_run(resume="allow")
    except Exception as error:  # No login, no network, or a server error.
        cause = str(error).splitlines()[0] if str(error) else type(error).__name__
        print(f"W&B is unreachable, so the run is logged offline, for `wandb sync`: {cause}", file=sys.stderr)
        wandb.teardown()  # Otherwise the failed attempt keeps the run id in use.
        return init_run(mode="offline")


def _upload_results(wandb_run: Any, run: Run) -> None:
    import wandb

    summary = run.summary
    report = wandb.Html(run.report_file.read_text("utf-8"), inject=False)
    wandb_run.summary.update(summary | {"report": report})
    artifact = wandb.Artifact(f"controller-{wandb_run.id}", "model", metadata=summary)
    for file in (run.controller_file, run.config_file, run.path / "certificate.json"):
        if file.exists():
            artifact.add_file(str(file))
    wandb_run.log_artifact(artifact)


def _load_upload_record(record_file: Path) -> dict[str, Any]:
    """Return the W&B ids and row counts that an earlier process stored, or else those of a new run."""
    sweep_ids = get_sweep_run()
    new_id = uuid.uuid4().hex[:12] if sweep_ids is None else sweep_ids[1]
    if not record_file.exists():
        return {
            "id": new_id,
            "project": os.environ.get("WANDB_PROJECT", "ctrl_rl"),
            "entity": os.environ.get("WANDB_ENTITY"),
            "offline rows": 0,
            "uploaded rows": 0,
        }
    record = files.read_json(record_file)
    if record["id"] != new_id:  # The agent's variables describe another run.
        for name in SWEEP_VARIABLES:
            os.environ.pop(name, None)
    return record


def mirror_run(spool_file: Path, parent_pid: int) -> None:
    """Upload the messages of a spool file, and the run's results if it finishes.

    Args:
        spool_file: The JSON Lines file in the run's wandb/ directory.
        parent_pid: The training process, which is sent SIGTERM when the run is stopped in W&B.
    """
    run = Run(spool_file.parents[1])
    messages = _read_messages(spool_file, parent_pid)
    record_file = spool_file.with_name("run.json")
    record = _load_upload_record(record_file)
    files.write_json(record_file, record)
    wandb_run = _init_wandb_run(run, record, next(messages)["config"], parent_pid)
    if not wandb_run.offline:
        print(f"W&B: {wandb_run.url}", file=sys.stderr)
    wandb_run.define_metric("*", step_metric="step")
    # A resumed run repeats all its rows. Known repeats are skipped here, and the client drops others.
    count_key = "offline rows" if wandb_run.offline else "uploaded rows"
    logged_row_count = max(record[count_key], record["uploaded rows"])
    row_count = 0
    for row_count, message in enumerate(messages, 1):
        if row_count > logged_row_count:
            wandb_run.log(message["row"], step=row_count - 1, commit=True)
    if run.finished:
        _upload_results(wandb_run, run)
    wandb_run.finish(exit_code=0 if run.finished else KILLED_EXIT_CODE)
    files.write_json(record_file, record | {count_key: max(row_count, record[count_key])})


def _main() -> None:
    for signal_number in (signal.SIGTERM, signal.SIGUSR2):  # Slurm sends these to every process of a job.
        signal.signal(signal_number, signal.SIG_IGN)
    os.environ.pop("WANDB_SERVICE", None)  # An agent stops its service as soon as the run's process ends.
    spool_file = Path(sys.argv[1])
    try:
        with FileLock(spool_file.with_name(".lock")):  # The previous process's mirror may still be uploading.
            mirror_run(spool_file, int(sys.argv[2]))
    except Exception as error:
        print(f"Logging to W&B failed with {error!r}. The run's own files are not affected.", file=sys.stderr)
    spool_file.unlink(missing_ok=True)


if __name__ == "__main__":
    _main()
