"""The summaries and learning curves of an arm's finished runs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ctrl_rl.runs.run import Run
from ctrl_rl.studies.design import Arm
from ctrl_rl.studies.statistics import Array, Curves

Evaluations = list[dict[str, float]]
"""The rows of a run's metrics that have `eval_return`."""


def read_evaluations(run: Run) -> Evaluations:
    """Return the evaluations of `run`."""
    return [row for row in run.metrics if "eval_return" in row]


def make_return_curves(evaluations: Iterable[Evaluations]) -> Curves:
    """Return the `eval_return` of each run's `evaluations`, on common steps."""
    return Curves.interpolate(
        [([row["step"] for row in rows], [row["eval_return"] for row in rows]) for rows in evaluations]
    )


@dataclass(frozen=True)
class ArmResult:
    """An arm and its finished runs, by seed."""

    arm: Arm
    runs: Mapping[int, Run]

    @property
    def name(self) -> str:
        """The arm's name."""
        return self.arm.name

    @cached_property
    def summaries(self) -> list[dict[str, Any]]:
        """The content of each run's summary.json."""
        return [run.summary for run in self.runs.values()]

    @cached_property
    def evaluations(self) -> list[Evaluations]:
        """The evaluations of each run."""
        return [read_evaluations(run) for run in self.runs.values()]

    @cached_property
    def curves(self) -> Curves:
        """The `eval_return` of each run."""
        return make_return_curves(self.evaluations)

    @cached_property
    def training_seconds(self) -> Array:
        """The median training time at each step of `curves`, shape (point_count,)."""
        seconds_by_run = []
        for rows in self.evaluations:
            steps = [row["step"] for row in rows]
            seconds = [row.get("training_seconds", 0) for row in rows]
            seconds_by_run.append(np.interp(self.curves.steps, steps, seconds))
        return np.asarray(np.median(seconds_by_run, 0))

    def get_summary_values(self, key: str) -> Array:
        """Return the value of `key` in each run's summary, shape (seed_count,)."""
        return np.array([summary[key] for summary in self.summaries])


def select_common_seeds(arms: Sequence[ArmResult]) -> list[ArmResult]:
    """Return `arms` with only the seeds that all of them finished. The list is empty if there are none."""
    seeds = [seed for seed in arms[0].runs if all(seed in arm.runs for arm in arms)]
    if not seeds:
        return []
    return [ArmResult(arm.arm, {seed: arm.runs[seed] for seed in seeds}) for arm in arms]
