"""Builds an experiment's report from its finished runs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ctrl_rl.runs.report import Curve, Drawing, Plot
from ctrl_rl.runs.run import Run
from ctrl_rl.studies import tables
from ctrl_rl.studies.aggregates import aggregate_scores
from ctrl_rl.studies.arm_results import ArmResult, select_common_seeds
from ctrl_rl.studies.design import Comparison, Design
from ctrl_rl.studies.publishing import Results, write_study
from ctrl_rl.studies.statistics import compute_mean_and_margin


def publish_experiment(title: str, design: Design, directory: Path, failures: Mapping[Path, str]) -> Results:
    """Write an experiment's report, from the runs that have finished.

    Args:
        title: The report's heading.
        design: The experiment.
        directory: The directory of its runs, which takes the report.
        failures: The reason for each failed run, by its directory.

    Returns:
        The finished runs, the tables and the path of the report.
    """
    results = _load_arm_results(design, directory)
    arms = list(results.values())
    compared_names = [_list_compared_names(comparison) for comparison in design.comparisons]
    groups = _select_groups(results, compared_names)
    pairs = _select_groups(results, [(names[0], other) for names in compared_names for other in names[1:]])
    groups_with_floor = _select_groups(
        results, [_list_compared_names(comparison) for comparison in design.comparisons if comparison.floor]
    )
    pooled_tables, pooled_drawings = aggregate_scores(arms, design)
    report_tables = [
        tables.tabulate_scores(arms),
        *pooled_tables,
        tables.tabulate_differences(pairs),
        tables.tabulate_time_to_threshold(arms),
        tables.tabulate_catch_up(groups),
        tables.tabulate_steps_to_halfway(groups_with_floor),
        tables.tabulate_steps_to_success(arms),
    ]
    plots: list[Plot | Drawing] = [*_plot_learning_curves(results, design), *pooled_drawings]
    runs = {arm.name: list(arm.runs.values()) for arm in arms}
    return write_study(title, design.description, directory, runs, report_tables, plots, failures)


def _load_arm_results(design: Design, directory: Path) -> dict[str, ArmResult]:
    """Return each arm that has a finished run, by name."""
    results = {}
    for arm in design.arms:
        runs = {seed: Run(directory / arm.get_directory_name(seed)) for seed in design.seeds}
        finished_runs = {seed: run for seed, run in runs.items() if run.finished}
        if finished_runs:
            results[arm.name] = ArmResult(arm, finished_runs)
    return results


def _list_compared_names(comparison: Comparison) -> list[str]:
    return [name for name in (comparison.arm, comparison.rival, comparison.floor) if name is not None]


def _select_groups(
    results: Mapping[str, ArmResult], name_groups: Iterable[Sequence[str]]
) -> list[list[ArmResult]]:
    """Return the groups whose arms have a finished seed in common, with only those seeds."""
    groups = [
        select_common_seeds([results[name] for name in names])
        for names in name_groups
        if all(name in results for name in names)
    ]
    return [group for group in groups if group]


def _plot_arms(title: str, arms: Sequence[ArmResult]) -> Plot:
    last_step = max(1, *(arm.curves.steps[-1] for arm in arms))
    curves = []
    for arm in arms:
        steps = arm.curves.steps
        values = arm.curves.values
        if len(steps) == 1:  # An arm that does not learn is a horizontal line.
            steps = np.array([0, last_step])
            values = values.repeat(2, 1)
        mean, margin = compute_mean_and_margin(values)
        label = (arm.arm.family or arm.name).removeprefix(f"{title} ")
        curves.append(Curve(label, steps.tolist(), mean, (mean - margin, mean + margin)))
    return Plot(title, "return on the selection episodes", curves)


def _plot_learning_curves(results: Mapping[str, ArmResult], design: Design) -> list[Plot]:
    """Return a plot for each comparison, then one for each grid or task with the arms that are in none."""
    plots = []
    plotted_names = set()
    for comparison in design.comparisons:
        arms = [results[name] for name in _list_compared_names(comparison) if name in results]
        if arms:
            plots.append(_plot_arms(arms[0].arm.task or f"{comparison.arm} and {comparison.rival}", arms))
        plotted_names |= {arm.name for arm in arms}
    groups = defaultdict(list)
    for name, result in results.items():
        if name not in plotted_names:
            groups[result.arm.grid or Path(result.summaries[0]["task"]).name].append(result)
    return plots + [_plot_arms(title, group) for title, group in groups.items()]
