"""The trials of a local sweep, and their states on disk."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from ctrl_rl.config.reading import Settings
from ctrl_rl.errors import InputError, format_suggestion
from ctrl_rl.runs.run import Run
from ctrl_rl.studies.design import Arm
from ctrl_rl.studies.pruning import HISTORY_SUFFIX, MetricHistory

STATE_DIRECTORY = ".sweep"
"""In a sweep's directory. It holds each trial's Bayesian proposal and metric history."""
TRIAL_SEED = 0
"""The seed of a trial whose settings have none."""


class TrialState(StrEnum):
    """How far a trial has run."""

    PENDING = "pending"
    FINISHED = "finished"
    PRUNED = "pruned"
    FAILED = "failed"


@dataclass(frozen=True)
class TrialFiles:
    """The paths of the trial with the index `index` of the sweep in `directory`."""

    directory: Path
    index: int

    @property
    def name(self) -> str:
        """The trial's name in the report."""
        return f"trial-{self.index}"

    @property
    def run(self) -> Run:
        """The trial's run directory."""
        return Run(self.directory / Arm(self.name, {}).get_directory_name(TRIAL_SEED))

    @property
    def history_file(self) -> Path:
        """Its `MetricHistory`. The path is absolute, since a Slurm job may have another working directory."""
        return self.directory.resolve() / STATE_DIRECTORY / f"{self.name}{HISTORY_SUFFIX}"

    @property
    def proposal_file(self) -> Path:
        """The parameters that a Bayesian search chose for it."""
        return self.directory / STATE_DIRECTORY / f"{self.name}.proposal.json"

    @property
    def has_started(self) -> bool:
        """Whether a process has run the trial far enough to leave a file."""
        return self.run.begun or self.history_file.exists()


@dataclass
class Trial:
    """A point of the search space, and its result so far."""

    files: TrialFiles
    point: Settings
    """The value of each parameter, by its name in `SweepFile.space`."""
    state: TrialState = TrialState.PENDING
    value: float | None = None
    """The metric's last value, once the trial is finished or pruned."""
    history: MetricHistory | None = None
    """The metric's logged values, once the trial is finished or pruned."""

    def load_result(self, metric_name: str) -> None:
        """Update `state`, `value` and `history` from the trial's files, if it is finished or pruned.

        Args:
            metric_name: The sweep's metric.

        Raises:
            InputError: The finished run lacks that metric, or the trial was pruned by another.
        """
        run = self.files.run
        if run.finished:
            rows = run.metrics
            # As in W&B's summary, the latest value of each key counts.
            last_values = {key: value for row in (*rows, run.summary) for key, value in row.items()}
            if not isinstance(last_values.get(metric_name), int | float):
                suggestion = format_suggestion(metric_name, last_values)
                raise InputError(
                    f"The sweep's metric {metric_name!r} is not among those of {run.path}.{suggestion}"
                )
            self.state = TrialState.FINISHED
            self.value = last_values[metric_name]
            self.history = MetricHistory(metric_name)
            for row in rows:
                self.history.append_row(row)
        elif self.files.history_file.exists():
            history = MetricHistory.read(self.files.history_file)
            if not history.is_pruned:
                return
            if history.metric_name != metric_name:
                raise InputError(
                    f"{run.path} was pruned by the metric {history.metric_name!r}, and the file now asks for "
                    f"{metric_name!r}. Restore it, or choose another `out`."
                )
            self.state = TrialState.PRUNED
            self.value = history.values[-1]
            self.history = history
