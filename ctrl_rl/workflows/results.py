"""The last step of every run: its report and summary.json."""

from collections.abc import Callable, Mapping
from typing import Any

from ctrl_rl.config.workflows import RunConfig
from ctrl_rl.runs import files
from ctrl_rl.runs.provenance import collect_provenance
from ctrl_rl.runs.run import Run


def write_results(
    run: Run,
    config: RunConfig,
    entries: Mapping[str, Any],
    write_report: Callable[[Run, dict[str, Any]], None],
) -> None:
    """Write report.html and then summary.json, which marks the run as finished.

    Args:
        run: The run, whose other files must be complete.
        config: Supplies the summary's task and device.
        entries: The workflow's own entries of the summary. The provenance is appended to them.
        write_report: Writes the report, given the run and the complete summary.
    """
    summary = {"task": config.task, **entries, "device": config.device, **collect_provenance()}
    write_report(run, summary)
    files.write_json(run.summary_file, summary)
