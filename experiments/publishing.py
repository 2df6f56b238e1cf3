"""Reports for experiments that are scripts."""

import math
from functools import partial
from pathlib import Path

import yaml
from matplotlib.ticker import EngFormatter, NullFormatter

import ctrl_rl
from ctrl_rl.cli.tables import print_table
from ctrl_rl.runs import files
from ctrl_rl.runs.report import Drawing, Table, render_figure, write_report
from ctrl_rl.studies.arm_results import make_return_curves, read_evaluations
from ctrl_rl.studies.publishing import make_slug
from ctrl_rl.studies.statistics import compute_mean_and_margin

DOCS_RESULTS_DIRECTORY = Path("docs/results")
HIGHLIGHTED_ARM_COUNT = 2


def publish_report(report_file, rows, note, drawings):
    """Write an HTML report with one table, and that table as CSV beside it."""
    report_file = Path(report_file)
    report_file.parent.mkdir(parents=True, exist_ok=True)
    write_report(report_file, report_file.parent.name, drawings, [Table("Figures", rows, note)])
    files.write_csv(report_file.with_suffix(".csv"), rows)
    print_table(report_file.parent.name, rows)
    print(f"Report: {report_file}")


def run_design(name, design):
    """Run an experiment that a script has built. Its file is written beside its directory."""
    file = Path("runs") / f"{name}.yaml"
    file.parent.mkdir(exist_ok=True)
    files.write(file, yaml.safe_dump(design, allow_unicode=True, sort_keys=False))
    results = ctrl_rl.experiment(file)
    for table in results.tables:
        print_table(table.title, table.rows)
    print(f"Report: {results.report_file}")
    return results


def save_to_docs(name, tables, drawings=()):
    """Write a full study's tables and figures where the docs show them."""
    directory = DOCS_RESULTS_DIRECTORY / name
    directory.mkdir(parents=True, exist_ok=True)
    for table in tables:
        rows = [
            {key: float(f"{value:.5g}") if isinstance(value, float) else value for key, value in row.items()}
            for row in table.rows
        ]
        files.write_csv(directory / f"{make_slug(table.title)}.csv", rows)
    for drawing in drawings:
        files.write(directory / f"{make_slug(drawing.title)}.png", render_figure(drawing, "png"))


def select_tables(results, *titles):
    return [table for table in results.tables if table.title in titles]


def plot_learning_curves(title, panels, column_count, floor=None):
    """Return a grid of learning curves.

    Args:
        title: The figure's title.
        panels: By each panel's title, the runs of each arm. The first arms are drawn on top.
        column_count: Panels in a row.
        floor: The name of an arm that learns nothing. Its return is subtracted seed by seed, which removes
            the variance due to the initial states, and steps are then on a log scale.
    """

    def draw(figure):
        grid = figure.subplots(math.ceil(len(panels) / column_count), column_count, squeeze=False)
        figure.set_size_inches(3.2 * column_count, 2.6 * len(grid) + 0.4)
        for axes, (name, arms) in zip(grid.flat, panels.items(), strict=False):
            baseline = make_return_curves(map(read_evaluations, arms[floor])).values if floor else 0
            means = [
                _draw_arm(axes, label, runs, index, baseline)
                for index, (label, runs) in enumerate(arms.items())
            ]
            axes.set(title=name, xlabel="env steps", xscale="log" if floor else "linear")
            if floor:  # The first evaluations of a plain learner would dominate the axis.
                top = max(map(max, means))
                bottom = min(mean[-1] for mean in means)
                axes.set_ylim(bottom - 0.5 * (top - bottom), top + 0.2 * (top - bottom))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.xaxis.set_minor_formatter(NullFormatter())
            axes.grid(alpha=0.3)
        for row in grid:
            row[0].set_ylabel(f"return less {floor}'s" if floor else "return")
        legend = axes.get_legend_handles_labels()
        figure.legend(*legend, loc="outside lower center", ncols=column_count**2 // 2, frameon=False)

    return Drawing(title, draw)


def _draw_arm(axes, label, runs, index, baseline):
    """Draw one arm's mean curve less `baseline`, and return it."""
    curves = make_return_curves(map(read_evaluations, runs))
    mean, margin = compute_mean_and_margin(curves.values - baseline)
    if len(mean) == 1:
        axes.axhline(mean[0], color="black", linestyle=":", label=label)
        return mean
    steps = curves.steps[1:]
    color = f"C{index}"
    is_highlighted = index < HIGHLIGHTED_ARM_COUNT
    axes.plot(
        steps, mean[1:], color=color, label=label, linewidth=2 if is_highlighted else 1, zorder=20 - index
    )
    if is_highlighted:
        axes.fill_between(steps, (mean - margin)[1:], (mean + margin)[1:], color=color, alpha=0.15, lw=0)
    return mean


class PredictionReport:
    """Panels that draw predictions as lines and measurements as points, and a table that compares them."""

    def __init__(self):
        self.panels = []
        self.rows = []

    def add_panel(self, title, **axes_settings):
        self.panels.append((axes_settings | {"title": title}, []))

    def add_series(self, label, x, predicted=None, measured=None):
        """Add to the last panel."""
        _, series = self.panels[-1]
        series.append((label, x, predicted, measured))

    def add_row(self, quantity, predicted, measured):
        self.rows.append({"quantity": quantity, "predicted": predicted, "measured": measured})

    def publish(self, name, note):
        drawings = [
            Drawing(axes_settings["title"], partial(_draw_panel, axes_settings, series), has_math=True)
            for axes_settings, series in self.panels
        ]
        note = f"Lines are predicted, and points measured. {note}"
        publish_report(f"runs/{name}/report.html", self.rows, note, drawings)


def _draw_panel(axes_settings, series, figure):
    figure.set_size_inches(6.4, 4)
    axes = figure.subplots()
    for index, (label, x, predicted, measured) in enumerate(series):
        if predicted is not None:
            axes.plot(x, predicted, color=f"C{index}", label=label)
        if measured is not None:
            axes.plot(x, measured, ".", color=f"C{index}", label=label if predicted is None else None)
    axes.set(**axes_settings)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
