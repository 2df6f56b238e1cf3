"""The tables of an experiment's report. Each function tabulates arms that have finished runs."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ctrl_rl.runs.report import Table
from ctrl_rl.studies.arm_results import ArmResult
from ctrl_rl.studies.statistics import Array, compute_mean_and_margin, find_first_crossing

SUCCESS_THRESHOLD = 0.95
SCORES_TITLE = "Scores"
SCORES_NOTE = (
    "The saved controllers, on initial states that neither trained nor selected them. ± is half of Student's "
    "95% interval over seeds. Survival is the fraction of episodes that reach their time limit. The curve "
    "mean is over all evaluations in training, so it rewards learning early."
)
DIFFERENCES_NOTE = "Paired: for each seed, all arms of a task are scored on the same initial states."
HALFWAY_NOTE = (
    "Env steps until the mean learning curve first gains, over the floor, half of what the rival's saved "
    "controllers gain over it. The range is that of the single seeds' curves."
)
CATCH_UP_NOTE = (
    "When each mean learning curve first reaches the level at which the rival's ends. Ratios are to the "
    "rival's own first time there, which may be before its end. Seconds exclude startup, compilation and "
    "evaluation. The dip is the arm's maximum drawdown, on average over seeds, as a fraction of the rival's "
    "rise from its first evaluation to the level."
)
THRESHOLD_NOTE = (
    "At each seed's first evaluation with a return of at least the threshold. Seconds include startup, "
    "compilation and evaluation."
)
SUCCESS_NOTE = (
    "Success is the fraction of episodes that end at the goal, for the saved "
    f"controllers. Steps are those of each seed's first evaluation with at least {SUCCESS_THRESHOLD:.0%}."
)

ArmGroups = Iterable[Sequence[ArmResult]]
"""The arms of each comparison, with the same seeds: the arm, its rival, and its floor if it has one."""


def tabulate_scores(arms: Iterable[ArmResult]) -> Table:
    """Return the test scores and the cost of each of `arms`."""
    rows = [
        {
            "arm": arm.name,
            **_estimate_mean("return", arm.get_summary_values("return_mean")),
            "median": float(np.median(arm.get_summary_values("return_mean"))),
            **_estimate_mean("survival", arm.get_summary_values("survival")),
            "curve mean": float(arm.curves.values.mean()),
            "episodes": arm.summaries[0]["episodes"],
            "steps": arm.summaries[0]["steps"],
            "simulator steps": round(arm.get_summary_values("simulator_steps").mean()),
            "seconds": round(float(arm.get_summary_values("seconds").mean()), 1),
        }
        for arm in arms
    ]
    return Table(SCORES_TITLE, rows, SCORES_NOTE)


def tabulate_differences(pairs: ArmGroups) -> Table:
    """Return the paired differences of the first arm of each of `pairs` from the second."""
    rows = []
    for arm, other in pairs:
        row: dict[str, Any] = {"arm": arm.name, "less": other.name}
        for column, key in (("return", "return_mean"), ("survival", "survival")):
            row |= _estimate_mean(column, arm.get_summary_values(key) - other.get_summary_values(key))
        if np.array_equal(arm.curves.steps, other.curves.steps):
            row |= _estimate_mean("curve mean", (arm.curves.values - other.curves.values).mean(1))
        rows.append(row)
    return Table("Differences", rows, DIFFERENCES_NOTE)


def tabulate_time_to_threshold(arms: Iterable[ArmResult]) -> Table:
    """Return the steps and seconds until each of `arms` that has a threshold reaches it."""
    rows = []
    for arm in arms:
        threshold = arm.arm.threshold
        if threshold is None:
            continue
        steps = _find_first_evaluations(arm, "eval_return", threshold, "step")
        seconds = _find_first_evaluations(arm, "eval_return", threshold, "seconds")
        rows.append(
            {
                "arm": arm.name,
                "threshold": threshold,
                "reached": f"{np.isfinite(steps).sum()} of {len(steps)}",
                "median steps": _round_finite(float(np.median(steps))),
                "range of steps": _format_range(steps),
                "median seconds": _round_finite(float(np.median(seconds))),
                "range of seconds": _format_range(seconds),
            }
        )
    return Table("Time to the threshold", rows, THRESHOLD_NOTE)


def tabulate_catch_up(groups: ArmGroups) -> Table:
    """Return when the arm of each of `groups` reaches the final return of its rival, if the rival learns."""
    rows = [_compute_catch_up_row(*group) for group in groups if len(group[1].curves.steps) > 1]
    return Table("Catching up", rows, CATCH_UP_NOTE)


def tabulate_steps_to_halfway(groups: ArmGroups) -> Table:
    """Return when the arm and the rival of each of `groups` gain half of the rival's gain over the floor."""
    return Table("Steps to halfway", [_compute_halfway_row(*group) for group in groups], HALFWAY_NOTE)


def tabulate_steps_to_success(arms: Iterable[ArmResult]) -> Table:
    """Return the success rate of each of `arms` whose task has one, and the steps until it is high."""
    rows = []
    for arm in arms:
        if "success" not in arm.summaries[0]:
            continue
        steps = _find_first_evaluations(arm, "eval_success", SUCCESS_THRESHOLD, "step")
        rows.append(
            {
                "arm": arm.name,
                **_estimate_mean("success", arm.get_summary_values("success")),
                "median steps": _round_finite(float(np.median(steps))),
                "range": _format_range(steps),
            }
        )
    return Table("Steps to success", rows, SUCCESS_NOTE)


def _compute_catch_up_row(arm: ArmResult, rival: ArmResult, floor: ArmResult | None = None) -> dict[str, Any]:
    arm_curve = arm.curves.values.mean(0)
    rival_curve = rival.curves.values.mean(0)
    level = float(rival_curve[-1])
    row: dict[str, Any] = {"arm": arm.name, "rival": rival.name, "level": level}
    if floor is not None:
        row["over the floor"] = level - float(floor.curves.values[:, -1].mean())
    for unit, arm_axis, rival_axis in (
        ("steps", arm.curves.steps, rival.curves.steps),
        ("seconds", arm.training_seconds, rival.training_seconds),
    ):
        arm_time = find_first_crossing(arm_axis, arm_curve, level)
        rival_time = find_first_crossing(rival_axis, rival_curve, level)
        row[unit] = _round_finite(arm_time, digits=1)
        row[f"rival's {unit}"] = _round_finite(rival_time, digits=1)
        row[f"{unit} ratio"] = arm_time / rival_time if math.isfinite(arm_time) and rival_time > 0 else None
    drawdowns = np.maximum.accumulate(arm.curves.values, 1) - arm.curves.values
    rival_rise = level - float(rival_curve[0])
    row["dip"] = float(drawdowns.max(1).mean()) / rival_rise if rival_rise > 0 else None
    return row


def _compute_halfway_row(arm: ArmResult, rival: ArmResult, floor: ArmResult) -> dict[str, Any]:
    rival_gains = rival.get_summary_values("return_mean") - floor.get_summary_values("return_mean")
    level = float(rival_gains.mean()) / 2
    row: dict[str, Any] = {"arm": arm.name, "rival": rival.name, "gain to reach": level}
    crossings = {}
    for role, learner in (("arm", arm), ("rival", rival)):
        steps = learner.curves.steps
        gains = learner.curves.values - floor.curves.values[:, -1:]
        crossings[role] = find_first_crossing(steps, gains.mean(0), level)
        row[f"{role}'s steps"] = _round_finite(crossings[role])
        row[f"{role}'s range"] = _format_range([find_first_crossing(steps, curve, level) for curve in gains])
    has_ratio = level > 0 and crossings["rival"] > 0 and all(map(math.isfinite, crossings.values()))
    row["ratio"] = crossings["arm"] / crossings["rival"] if has_ratio else None
    return row


def _estimate_mean(column: str, samples: Array) -> dict[str, float | None]:
    mean, margin = map(float, compute_mean_and_margin(samples))
    return {column: mean, f"{column} ±": None if math.isnan(margin) else margin}


def _find_first_evaluations(arm: ArmResult, metric: str, level: float, column: str) -> list[float]:
    """Return for each seed `column` of the first evaluation whose `metric` reaches `level`, or infinity."""
    values = []
    for rows, summary in zip(arm.evaluations, arm.summaries, strict=True):
        row = next((row for row in rows if row.get(metric, -math.inf) >= level), None)
        # The rows of a solve have no seconds.
        values.append(math.inf if row is None else row.get(column, summary.get(column, 0)))
    return values


def _round_finite(value: float, digits: int | None = None) -> float | str:
    return "never" if math.isinf(value) else round(value, digits)


def _format_range(values: Sequence[float]) -> str:
    if math.isinf(min(values)):
        return "–"
    return f"{min(values):,.0f} to {max(values):,.0f}".replace("inf", "never")
