"""Tables on the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ctrl_rl.runs.text import format_cell

REDIRECTED_WIDTH = 250
"""Width in characters where stdout is not a terminal."""


def print_table(title: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Print `rows` under `title`, with a column for each key of any row."""
    console = Console()
    if not console.is_terminal:
        console.width = REDIRECTED_WIDTH
    table = Table(title=Text(title), title_justify="left", box=None, min_width=len(title))
    columns = list(dict.fromkeys(column for row in rows for column in row))
    for column in columns:
        table.add_column(Text(column), overflow="fold")
    for row in rows:
        table.add_row(*(Text(format_cell(row.get(column))) for column in columns))
    console.print(table)
    console.print()
