"""Runs a study's requests on local workers or on Slurm."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any

from ctrl_rl.config.reading import Settings
from ctrl_rl.errors import InputError, TrainingError
from ctrl_rl.runs.provenance import count_usable_cores
from ctrl_rl.studies.slurm import run_on_slurm
from ctrl_rl.studies.workers import ResultCallback, RunRequest, run_locally
from ctrl_rl.workflows.machine import MAX_DEFAULT_THREADS

DEFAULT_SLURM_BATCH_SIZE = 8
"""Jobs per array, if later requests depend on results and `workers` is not set."""


@dataclass(frozen=True)
class Launcher:
    """Where and how a study's runs are executed.

    Args:
        name: local or slurm.
        workers: The number of concurrent runs. By default one per core, or on Slurm no limit.
        slurm: Options for sbatch, by name.
        wandb: Whether each run is logged to W&B.
    """

    name: str = "local"
    workers: int | None = None
    slurm: Mapping[str, Any] = field(default_factory=dict)
    wandb: bool = False

    def __post_init__(self) -> None:
        if self.name not in ("local", "slurm"):
            raise InputError(f"launcher must be local or slurm, got {self.name!r}.")
        if self.workers is not None and self.workers < 1:
            raise InputError(f"workers must be at least 1, got {self.workers}.")
        if self.slurm and self.name != "slurm":
            raise InputError("Options for Slurm were given, but the launcher is local.")

    def run_requests(
        self,
        requests: Iterable[RunRequest],
        on_result: ResultCallback,
        directory: Path,
        max_request_count: int,
        max_threads: int,
        is_adaptive: bool = False,
    ) -> None:
        """Train or resume each run. One that fails does not stop the others.

        Args:
            requests: The runs. A local worker takes the next when it is free, after `on_result` has been
                called for its last, so a generator can choose each request from the results so far.
            on_result: Called in this process when a run ends.
            directory: The study's directory, which takes Slurm's logs.
            max_request_count: An upper bound on the number of requests.
            max_threads: The highest `threads` setting of the requests. It lowers the default `workers`.
            is_adaptive: Whether requests depend on results. Slurm then runs them in batches of `workers`.

        Raises:
            Interrupted: Ctrl-C or SIGTERM was received.
        """
        if not max_request_count:
            return
        if self.name == "slurm":
            threads = int(self.slurm.get("cpus-per-task", self.slurm.get("cpus_per_task", 1)))
            batch_size = (self.workers or DEFAULT_SLURM_BATCH_SIZE) if is_adaptive else max_request_count
            for batch in batched(_set_default_threads(requests, threads), batch_size, strict=False):
                run_on_slurm(batch, on_result, directory / "slurm", self.slurm, self.workers)
            return
        core_count = count_usable_cores()
        worker_count = max(1, min(self.workers or core_count // max_threads, max_request_count))
        threads = min(max(1, core_count // worker_count), MAX_DEFAULT_THREADS)
        run_locally(_set_default_threads(requests, threads), on_result, worker_count)


def _set_default_threads(requests: Iterable[RunRequest], threads: int) -> Iterable[RunRequest]:
    for request in requests:
        settings = request.settings | {"threads": request.settings.get("threads") or threads}
        yield request._replace(settings=settings)


def get_max_threads(run_settings: Sequence[Settings]) -> int:
    """Return the highest `threads` that any of `run_settings` sets, or else 1."""
    return max((int(float(settings.get("threads") or 1)) for settings in run_settings), default=1)


def raise_failures(failures: Mapping[Path, str], run_count: int, report_file: Path) -> None:
    """Raise TrainingError if there are failures.

    Args:
        failures: The reason for each failed run, by its directory.
        run_count: The number of runs of the study.
        report_file: The report on the others.
    """
    if failures:
        reasons = "".join(f"\n{path}: {reason}" for path, reason in failures.items())
        raise TrainingError(
            f"{len(failures)} of {run_count} runs failed; {report_file} has the others.{reasons}"
        )
