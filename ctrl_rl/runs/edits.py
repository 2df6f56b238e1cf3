"""Detecting settings that were edited in a run's config.yaml after the run began."""

import html
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ctrl_rl.config.reading import build_stored_config, dump_settings, flatten, read_stored_config
from ctrl_rl.config.workflows import TrainConfig
from ctrl_rl.errors import InputError
from ctrl_rl.runs.relocation import PATH_SETTINGS
from ctrl_rl.runs.run import Run
from ctrl_rl.runs.text import format_cell

MACHINE_SETTINGS = ("device", "compile", "threads", "wandb")
EDITABLE_SETTINGS = (*MACHINE_SETTINGS, *PATH_SETTINGS, "checkpoint_every", "format_version")
"""`resume` honors these. What a path names must still have the run's identity."""

Edit = tuple[str, Any, Any]
"""A setting's key, its value when the run began, and its value now."""


def _list_format1_edits(run: Run) -> Iterator[Edit]:
    """Format 1 has no record of the settings, but a finished run's report and summary show them."""
    if not run.finished:
        return
    page = run.report_file.read_text("utf-8", "replace") if run.report_file.exists() else ""
    table = page.partition("<h2>Settings</h2>")[2]
    reported = dict(re.findall(r"<tr><td>(\w+)</td><td>(.*?)</td></tr>", table))
    for key, value in read_stored_config(run.config_file).items():
        if key in reported and html.unescape(reported[key]) != format_cell(value):
            yield key, html.unescape(reported[key]), format_cell(value)
    config = run.config
    trained_steps = run.summary["steps"]
    if isinstance(config, TrainConfig) and not 0 <= trained_steps - config.steps < config.envs:
        yield "steps", trained_steps, config.steps


def _list_edits(run: Run) -> Iterator[Edit]:
    record = run.read_code_record() if run.code_file.exists() else {}
    if "settings" not in record:
        yield from _list_format1_edits(run)
        return
    recorded = dump_settings(build_stored_config(flatten(record["settings"])))
    current = run.settings
    for key in recorded | current:
        if recorded.get(key) != current.get(key):
            yield key, recorded.get(key), current.get(key)


def check_settings_unedited(run: Run, groups: Sequence[str] | None = None) -> None:
    """Raise InputError if config.yaml no longer has the settings that produced the run's checkpoint.

    Args:
        run: The run to check.
        groups: The top-level keys to compare. By default, all but the `EDITABLE_SETTINGS`.
    """
    for key, recorded, current in _list_edits(run):
        is_compared = key not in EDITABLE_SETTINGS if groups is None else key.partition(".")[0] in groups
        if is_compared:
            raise InputError(
                f"{run.config_file} does not fit the run: {key} was {recorded}, and has been edited to "
                f"{current}. Restore it. To use the edited file, start a new run with it as --config."
            )
