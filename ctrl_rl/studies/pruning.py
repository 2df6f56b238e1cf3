"""Hyperband early termination.

Each trial decides in its own process whether it continues. At a bracket it writes its metric history to a
file and compares it with the other trials' files, so local workers and Slurm jobs need no coordinator.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from ctrl_rl.errors import InputError
from ctrl_rl.runs import files
from ctrl_rl.runs.run import Run
from ctrl_rl.runs.tracking import Log
from ctrl_rl.studies.optuna_study import create_study
from ctrl_rl.studies.sweep_file import Hyperband, Metric

HISTORY_SUFFIX = ".history.json"
PERCENTILE_TOLERANCE = 1e-9
"""Keeps a trial that is exactly at the percentile, which is rounded when eta is 3."""


class TrialPruned(Exception):
    """Hyperband stopped the trial."""


@dataclass
class MetricHistory:
    """The finite values of a sweep's metric that one trial has logged, in order."""

    metric_name: str
    steps: list[float] = field(default_factory=list)
    """The `step` of each value's row."""
    values: list[float] = field(default_factory=list)
    is_pruned: bool = False
    """Whether the trial was stopped after its last value."""
    settings: dict[str, str] = field(default_factory=dict)
    """The trial's settings, as text. A pruned solve leaves no config.yaml to compare a later file with."""

    @classmethod
    def read(cls, file: Path) -> Self:
        """Return the history that `write` stored in `file`."""
        try:
            return cls(**files.read_json(file))
        except TypeError as error:
            raise InputError(f"{file} is corrupt: {error}. Delete it.") from None

    def write(self, file: Path) -> None:
        """Replace `file` atomically."""
        file.parent.mkdir(exist_ok=True)
        files.write_json(file, asdict(self))

    def append_row(self, row: files.Row) -> bool:
        """Append the metric of `row` if it has a finite one, and return whether it had."""
        value = row.get(self.metric_name)
        if value is None or not math.isfinite(value):
            return False
        self.steps.append(float(row["step"]))
        self.values.append(float(value))
        return True


def should_prune(hyperband: Hyperband, losses: Sequence[float], other_losses: Iterable[float]) -> bool:
    """Return whether a trial that has reached a bracket is outside the best 1 / eta of the trials there.

    Args:
        hyperband: The sweep's `early_terminate`.
        losses: The trial's loss at each iteration up to the bracket. Lower is better.
        other_losses: The loss at that bracket of each other trial that has reached it.
    """
    import optuna

    bracket = len(losses)
    percentile = min(100 / hyperband.eta + PERCENTILE_TOLERANCE, 100)
    study = create_study(pruner=optuna.pruners.PercentilePruner(percentile, n_startup_trials=0))
    for loss in (*other_losses, losses[-1]):
        study.add_trial(optuna.trial.create_trial(value=loss, intermediate_values={bracket: loss}))
    trial = study.ask()
    trial.report(losses[-1] if hyperband.strict else min(losses), bracket)
    return bool(trial.should_prune())


@dataclass(frozen=True)
class TrialPruner:
    """The early termination of one trial. It is pickled to the process that runs the trial."""

    hyperband: Hyperband
    metric: Metric
    history_file: Path
    """The trial's `MetricHistory`. Those of the other trials are in the same directory."""
    settings: dict[str, str]
    """Stored in the history."""

    @property
    def is_pruned(self) -> bool:
        """Whether the trial has been pruned."""
        return self.history_file.exists() and MetricHistory.read(self.history_file).is_pruned

    def make_observer(self, run: Run) -> Log:
        """Return the function that takes each row of the metrics of `run`, and raises TrialPruned."""
        brackets = set(self.hyperband.list_brackets())
        history = MetricHistory(self.metric.name, settings=self.settings)
        # A resumed run repeats its rows. The brackets that it has passed are not decided again.
        passed_count = len(self._read_values(self.history_file)) if self.history_file.exists() else 0

        def observe_row(row: files.Row) -> None:
            if not history.append_row(row):
                return
            iteration = len(history.values)
            if iteration not in brackets or iteration <= passed_count:
                return
            history.is_pruned = not _is_final_row(run, row) and self._is_below_threshold(history.values)
            history.write(self.history_file)
            if history.is_pruned:
                raise TrialPruned

        return observe_row

    def _read_values(self, file: Path) -> list[float]:
        history = MetricHistory.read(file)
        return history.values if history.metric_name == self.metric.name else []

    def _is_below_threshold(self, values: Sequence[float]) -> bool:
        bracket = len(values)
        other_files = set(self.history_file.parent.glob(f"*{HISTORY_SUFFIX}")) - {self.history_file}
        other_losses = [
            self.metric.convert_to_loss(other_values[bracket - 1])
            for other_values in map(self._read_values, other_files)
            if len(other_values) >= bracket
        ]
        return should_prune(self.hyperband, list(map(self.metric.convert_to_loss, values)), other_losses)


def _is_final_row(run: Run, row: files.Row) -> bool:
    """Return whether pruning would save no work. A solve has no steps, and begins only when it is done."""
    return run.begun and bool(row["step"] >= run.stored_settings.get("steps", 0))
