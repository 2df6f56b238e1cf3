"""Statistics pooled over seeds and tasks, as Agarwal et al. (2021) recommend for few runs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ctrl_rl.runs.report import FIGURE_WIDTH_INCHES, Drawing, Table
from ctrl_rl.studies.arm_results import ArmResult
from ctrl_rl.studies.design import Design
from ctrl_rl.studies.statistics import (
    Array,
    compute_improvement_probability,
    compute_interquartile_mean,
    compute_stratified_interval,
)

MAX_PLOTTED_ROWS = 40
MAX_LABEL_LENGTH = 60
INTERVAL_NOTE = (
    "Low and high bound the 95% stratified bootstrap interval, which is too narrow below about five seeds."
)
IQM_NOTE = "The mean of the middle half of the saved controllers' returns."
NORMALIZATION_NOTE = (
    "Each task's are normalized from its low (0) to its high (1), by default its worst and best run."
)
IMPROVEMENT_NOTE = "That a run of the arm has a higher return than a run of its rival, on average over tasks."

Scores = dict[str, dict[str | None, Array]]
"""By arm, then by task, the score of each seed."""


def _normalize_scores(arms: Sequence[ArmResult], design: Design) -> Scores:
    scores: Scores = defaultdict(dict)
    for result in arms:
        scores[result.arm.family or result.name][result.arm.task] = result.get_summary_values("return_mean")
    for task_name, task in design.tasks.items():
        arms_with_task = [by_task for by_task in scores.values() if task_name in by_task]
        if not arms_with_task:
            continue
        returns = np.concatenate([by_task[task_name] for by_task in arms_with_task])
        low = returns.min() if task.low is None else task.low
        high = returns.max() if task.high is None else task.high
        for by_task in arms_with_task:
            by_task[task_name] = (by_task[task_name] - low) / (high - low or 1)
    # An arm that lacks a task is not comparable with the others.
    task_count = max(1, len(design.tasks))
    return {name: by_task for name, by_task in scores.items() if len(by_task) == task_count}


def _estimate_with_interval(
    name: str, statistic: Callable[..., Array], strata: list[Array]
) -> dict[str, Any]:
    low, high = compute_stratified_interval(statistic, strata) or (None, None)
    return {name: float(statistic(*strata)), "low": low, "high": high, "runs": sum(map(len, strata))}


def _plot_intervals(table: Table, labels: list[str], column: str) -> list[Drawing]:
    rows = table.rows
    if not rows or len(rows) > MAX_PLOTTED_ROWS:
        return []

    def draw(figure: Figure) -> None:
        figure.set_size_inches(FIGURE_WIDTH_INCHES, 1.1 + 0.3 * len(rows))
        axes = figure.subplots()
        for index, row in enumerate(rows):
            if row["low"] is not None:
                width = row["high"] - row["low"]
                axes.barh(index, width, height=0.5, left=row["low"], color=f"C{index}", alpha=0.5)
            axes.plot(row[column], index, "k|", markersize=14)
        axes.use_sticky_edges = False
        axes.set_yticks(range(len(rows)), [label[-MAX_LABEL_LENGTH:] for label in labels])
        axes.set(title=table.title, ylim=(len(rows) - 0.4, -0.6))
        if column == "probability":
            axes.set_xlim(-0.02, 1.02)
        axes.grid(axis="x", alpha=0.3)

    return [Drawing(table.title, draw)]


def aggregate_scores(arms: Sequence[ArmResult], design: Design) -> tuple[list[Table], list[Drawing]]:
    """Return the tables and figures of the interquartile means and the probabilities of improvement.

    Args:
        arms: The arms that have finished runs.
        design: The experiment, which gives the tasks' ranges and the compared pairs.
    """
    scores = _normalize_scores(arms, design)
    mean_rows = [
        {"arm": name} | _estimate_with_interval("IQM", compute_interquartile_mean, list(by_task.values()))
        for name, by_task in scores.items()
    ]
    probability_rows = []
    for arm, rival in design.pairs:
        if arm in scores and rival in scores:
            strata = [scores[name][task] for name in (arm, rival) for task in scores[arm]]
            estimate = _estimate_with_interval("probability", compute_improvement_probability, strata)
            probability_rows.append({"arm": arm, "rival": rival} | estimate)
    iqm_note = f"{IQM_NOTE} {NORMALIZATION_NOTE}" if design.tasks else IQM_NOTE
    means = Table("Interquartile mean", mean_rows, f"{iqm_note} {INTERVAL_NOTE}")
    probabilities = Table(
        "Probability of improvement", probability_rows, f"{IMPROVEMENT_NOTE} {INTERVAL_NOTE}"
    )
    pair_labels = [f"{row['arm']} over {row['rival']}" for row in probability_rows]
    drawings = _plot_intervals(means, list(scores), "IQM")
    drawings += _plot_intervals(probabilities, pair_labels, "probability")
    return [means, probabilities], drawings
