"""Self-contained HTML reports."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import EngFormatter
from numpy.typing import ArrayLike

from ctrl_rl.runs import files
from ctrl_rl.runs.outputs import write_output
from ctrl_rl.runs.run import Run
from ctrl_rl.runs.text import format_cell

FIGURE_WIDTH_INCHES = 6.4
AXES_HEIGHT_INCHES = 3.6
LEGEND_ROW_INCHES = 0.18
TRUETYPE_FONT_TYPE = 42
"""Publishers reject PDFs with matplotlib's default Type 3 fonts."""


@dataclass(frozen=True)
class Curve:
    """One line of a `Plot`.

    Args:
        label: Its entry in the legend.
        steps: x coordinates, shape (point_count,).
        values: y coordinates, shape (point_count,).
        band: Lower and upper bounds of a shaded interval, each of shape (point_count,).
    """

    label: str
    steps: Sequence[float]
    values: ArrayLike
    band: tuple[ArrayLike, ArrayLike] | None = None


@dataclass(frozen=True)
class Plot:
    """A line chart.

    Args:
        title: The chart's title.
        y_label: The quantity that is plotted.
        curves: Its lines.
        x_label: What the curves' steps count.
    """

    title: str
    y_label: str
    curves: Sequence[Curve]
    x_label: str = "env steps"

    def draw(self, figure: Figure) -> None:
        """Draw the chart on an empty `figure`."""
        figure.set_size_inches(FIGURE_WIDTH_INCHES, AXES_HEIGHT_INCHES + LEGEND_ROW_INCHES * len(self.curves))
        axes = figure.subplots()
        axes.set_prop_cycle(cycler(linestyle=["-", "--", ":"]) * matplotlib.rcParams["axes.prop_cycle"])
        lines = []
        for curve in self.curves:
            [line] = axes.plot(curve.steps, curve.values, marker="o" if len(curve.steps) == 1 else "")
            lines.append(line)
            if curve.band:
                axes.fill_between(curve.steps, *curve.band, color=line.get_color(), alpha=0.15, linewidth=0)
        axes.set(title=self.title, xlabel=self.x_label, ylabel=self.y_label)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        labels = [curve.label for curve in self.curves]
        figure.legend(lines, labels, loc="outside lower left", fontsize="small", frameon=False)


@dataclass(frozen=True)
class Drawing:
    """A figure that a function draws.

    Args:
        title: The figure's alternative text and file name.
        draw: Draws on an empty matplotlib figure.
        has_math: Whether `$` starts math text, as logarithmic axes require. Otherwise it is a character.
    """

    title: str
    draw: Callable[[Figure], None]
    has_math: bool = False


@dataclass(frozen=True)
class Table:
    """A table of a report.

    Args:
        title: Its heading.
        rows: Each row's cells by column name.
        note: A paragraph that explains the columns.
    """

    title: str
    rows: Sequence[files.Row]
    note: str = ""


def render_figure(plot: Plot | Drawing, image_format: str) -> bytes:
    """Return the content of an image file of `plot`. `image_format` is svg, pdf or png."""
    has_math = isinstance(plot, Drawing) and plot.has_math
    with matplotlib.rc_context({"text.parse_math": has_math, "pdf.fonttype": TRUETYPE_FONT_TYPE}):
        figure = Figure(layout="constrained")
        plot.draw(figure)
        image = io.BytesIO()
        figure.savefig(image, format=image_format)
    return image.getvalue()


def is_report(path: Path) -> bool:
    """Return whether a file has the layout of report.jinja. It is the `Recognizer` of reports."""
    content = path.read_bytes()
    return content.startswith(b"<!doctype html>") and b'<div class="alarm">' in content


def write_report(
    path: Path,
    title: str,
    plots: Sequence[Plot | Drawing],
    tables: Sequence[Table],
    error_table: Table | None = None,
) -> None:
    """Write an HTML report.

    Args:
        path: The file to write.
        title: The page's heading.
        plots: Figures, which are embedded as SVG.
        tables: Shown below the figures. Those without rows are omitted.
        error_table: Shown in red above the figures.

    Raises:
        InputError: `path` is a file that ctrl_rl did not write, or that has been edited.
    """
    templates = jinja2.Environment(loader=jinja2.PackageLoader("ctrl_rl.runs", "."), autoescape=True)
    templates.filters |= {
        "cell": format_cell,
        "base64_svg": lambda plot: base64.b64encode(render_figure(plot, "svg")).decode(),
    }
    template = templates.get_template("report.jinja")
    page = template.render(title=title, plots=plots, tables=tables, error_table=error_table)
    write_output(path, page, is_report)


def make_key_value_table(title: str, values: files.Row) -> Table:
    """Return a table with the columns `name` and `value`, and a row for each entry of `values`."""
    return Table(title, [{"name": name, "value": value} for name, value in values.items()])


def make_metric_curve(label: str, rows: Sequence[files.Row], column: str) -> Curve:
    """Return `column` against `step`, over those of the metrics `rows` that have the column."""
    logged_rows = [row for row in rows if column in row]
    return Curve(label, [row["step"] for row in logged_rows], [row[column] for row in logged_rows])


def write_run_report(run: Run, summary: files.Row) -> None:
    """Write a training run's report.html: its learning curves, `summary` and settings."""
    metrics = run.metrics
    config = run.config
    curves = [
        make_metric_curve("training", metrics, "train_return"),
        make_metric_curve("evaluation", metrics, "eval_return"),
    ]
    tables = [
        make_key_value_table("Summary", summary),
        make_key_value_table("Settings", run.stored_settings),
    ]
    title = f"{run.path.resolve().name}: {config.algo} on {config.task}"
    write_report(run.report_file, title, [Plot("Learning", "return", curves)], tables)
