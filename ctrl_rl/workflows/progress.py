"""A progress bar with the time left."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

LINES_WITHOUT_TERMINAL = 10


@contextmanager
def show_progress(label: str, done: int, total: int, shown: bool) -> Iterator[Callable[[int, str], None]]:
    """Show a progress bar on stderr, or a few lines if stderr is not a terminal.

    Args:
        label: Text in front of the bar.
        done: Initial number of completed units.
        total: Total number of units.
        shown: False suppresses all output.

    Yields:
        A function that takes the number of completed units and a status text.
    """
    console = Console(stderr=True, quiet=not shown)
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left  {task.fields[status]}", markup=False),
        console=console,
        refresh_per_second=2,
        disable=not (shown and console.is_terminal),
    )
    task_id = bar.add_task(label, total=total, completed=done, status="")
    last_line_index = -1

    def update_progress(done: int, status: str) -> None:
        nonlocal last_line_index
        bar.update(task_id, completed=done, status=status)
        line_index = LINES_WITHOUT_TERMINAL * done // max(total, 1)
        if not console.is_terminal and line_index > last_line_index:
            last_line_index = line_index
            console.print(bar.get_renderable())

    with bar:
        update_progress(done, "starting")
        yield update_progress
