"""A study's outputs: an HTML report, its figures as PDF, and its data as CSV."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ctrl_rl.runs import files
from ctrl_rl.runs.outputs import Recognizer, check_replaceable, remove_output, write_output
from ctrl_rl.runs.report import (
    Drawing,
    Plot,
    Table,
    is_report,
    make_key_value_table,
    render_figure,
    write_report,
)
from ctrl_rl.runs.run import Run
from ctrl_rl.runs.text import format_cell

PROVENANCE_KEYS = ("commit", "versions", "hardware")
REPORT_FILE = "report.html"
RESULTS_FILE = "results.csv"
RUNS_FILE = "data/runs.csv"
CURVES_FILE = "data/curves.csv"
FAILURES_FILE = "data/failed-runs.csv"
MANIFEST_FILE = ".written.json"
"""Lists the last report's tables and figures, so that the next can remove those that it no longer has."""
MAX_SLUG_LENGTH = 60
FAILURES_NOTE = "They are excluded from everything below. Running the command again retries them."


@dataclass(frozen=True)
class Results:
    """What an experiment or a sweep found.

    Args:
        runs: The finished runs by arm or trial name, in the order of the seeds.
        tables: The report's tables, each with a `title` and `rows`.
        report_file: The path of report.html.
    """

    runs: Mapping[str, Sequence[Run]]
    tables: list[Table]
    report_file: Path


def make_slug(title: str) -> str:
    """Return the words of `title` in lower case, joined by hyphens, for a file name."""
    return "-".join(re.findall(r"\w+", title.lower()))[:MAX_SLUG_LENGTH]


def write_study(
    title: str,
    description: str,
    directory: Path,
    runs: Mapping[str, Sequence[Run]],
    tables: Sequence[Table],
    plots: Sequence[Plot | Drawing],
    failures: Mapping[Path, str],
) -> Results:
    """Write a study's report, figures and data, and remove those of its last report that it no longer has.

    Args:
        title: The report's heading.
        description: The study's description.
        directory: The study's directory.
        runs: The finished runs by arm.
        tables: The report's tables. The first that has rows is also results.csv.
        plots: The report's figures.
        failures: The reason for each failed run, by its directory.

    Returns:
        The runs, the tables that have rows, and the path of the report.

    Raises:
        InputError: An output file is foreign or edited. Nothing has been written.
    """
    summary_rows, metric_rows = _collect_run_rows(runs)
    failure_rows = [{"run": path.name, "reason": reason.strip()} for path, reason in failures.items()]
    tables = [table for table in tables if table.rows]
    csv_rows = {_get_table_file(table.title): table.rows for table in tables}
    csv_rows |= {
        RUNS_FILE: summary_rows,
        CURVES_FILE: metric_rows,
        FAILURES_FILE: failure_rows,
        RESULTS_FILE: tables[0].rows if tables else [],
    }
    figures = {f"figures/{index}-{make_slug(plot.title)}.pdf": plot for index, plot in enumerate(plots, 1)}
    names = [*csv_rows, *figures]

    previous_names, recognize = _read_manifest(directory)
    check_replaceable([directory / name for name in (*names, REPORT_FILE)], recognize)
    for name in set(previous_names) - set(names):
        remove_output(directory / name, recognize)
    for name, rows in csv_rows.items():
        write_output(directory / name, files.format_csv(rows), recognize)
    for name, plot in figures.items():
        write_output(directory / name, render_figure(plot, "pdf"), recognize)
    report_tables = [*tables, _tabulate_provenance(description, summary_rows)]
    failure_table = Table("Failed runs", failure_rows, FAILURES_NOTE)
    write_report(directory / REPORT_FILE, title, plots, report_tables, failure_table)
    files.write_json(directory / MANIFEST_FILE, {"files": names, "hashed": True})
    return Results(runs, tables, directory / REPORT_FILE)


def check_study_outputs(directory: Path, table_titles: Sequence[str]) -> None:
    """Raise InputError, before any run starts, if a file that the report always has is foreign or edited.

    Which other tables and figures it has depends on the results. `write_study` checks all before it writes.

    Args:
        directory: The study's directory.
        table_titles: The tables that the report always has.
    """
    names = [REPORT_FILE, RESULTS_FILE, RUNS_FILE, CURVES_FILE, FAILURES_FILE]
    names += map(_get_table_file, table_titles)
    _, recognize = _read_manifest(directory)
    check_replaceable([directory / name for name in names], recognize)


def _collect_run_rows(runs: Mapping[str, Sequence[Run]]) -> tuple[list[files.Row], list[files.Row]]:
    """Return each run's summary, and each row of its metrics, labeled with the arm and the seed."""
    summary_rows: list[files.Row] = []
    metric_rows: list[files.Row] = []
    for arm_name, arm_runs in runs.items():
        for run in arm_runs:
            label = {"arm": arm_name, "seed": run.config.seed}
            summary = run.summary
            summary_rows.append(label | summary | {"versions": format_cell(summary["versions"])})
            metric_rows += [label | row for row in run.metrics]
    return summary_rows, metric_rows


def _tabulate_provenance(description: str, summary_rows: Sequence[files.Row]) -> Table:
    values = {
        "description": description,
        "seeds": ", ".join(dict.fromkeys(str(row["seed"]) for row in summary_rows)),
    }
    for key in PROVENANCE_KEYS:
        values[key] = "; ".join(dict.fromkeys(format_cell(row[key]) for row in summary_rows))
    return make_key_value_table("About", values)


def _get_table_file(title: str) -> str:
    return f"data/{make_slug(title)}.csv"


def _read_manifest(directory: Path) -> tuple[list[str], Recognizer | None]:
    """Return the last report's tables and figures, and a recognizer if it recorded no hashes."""
    if not (directory / MANIFEST_FILE).exists():
        return [], None
    manifest = files.read_json(directory / MANIFEST_FILE)
    names = [name for name in manifest["files"] if re.fullmatch(r"(data|figures)/[\w-]+\.\w+", name)]
    paths = {directory / name for name in (*names, RESULTS_FILE)}

    def recognize_output(path: Path) -> bool:
        return is_report(path) if path.name == REPORT_FILE else path in paths

    return names, None if manifest.get("hashed") else recognize_output
