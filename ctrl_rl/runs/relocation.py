"""Finding the files that a run names by absolute path, after its project was moved or copied."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ctrl_rl.config.reading import Settings

PATH_SETTINGS = ("task", "algo", "phi", "extra_losses", "solution")


def split_source_name(name: str) -> tuple[Path | None, str]:
    """Split `/path/file.py:name` or `/path` into the path and the rest. Other names have no path."""
    file, _, attribute = name.rpartition(":")
    if not Path(name).is_absolute():
        return None, name
    return (Path(file), f":{attribute}") if file.endswith(".py") else (Path(name), "")


def _search_ancestors(path: Path, directory: Path) -> Iterator[Path]:
    """Yield existing paths that end as `path` does: by distance from `directory`, then longest first."""
    for ancestor in (directory, *directory.parents):
        for start in range(1, len(path.parts)):
            candidate = ancestor.joinpath(*path.parts[start:])
            if os.path.exists(candidate):  # noqa: PTH110 (Path.exists raises PermissionError)
                yield candidate


def _find_first(path: Path, starts: Sequence[Path], run_directory: Path) -> Path:
    candidates = (candidate for start in starts for candidate in _search_ancestors(path, start))
    return next((candidate for candidate in candidates if candidate != run_directory), path)


def relocate_path(path: Path, run_directory: Path, original_directory: Path | None) -> Path:
    """Return where a file or directory that a run used is now, or `path` if it is nowhere else.

    A copy that moved with the run has priority over the original. Callers verify the content by its hash.

    Args:
        path: The absolute path when the run began.
        run_directory: Where the run is now.
        original_directory: Where the run began. Runs of format 1 do not record it.
    """
    directory = run_directory.resolve()
    if original_directory is not None:
        moved_path = Path(os.path.normpath(directory / path.relative_to(original_directory, walk_up=True)))
        if moved_path.exists():
            return moved_path
    if path.exists():
        # A file in the run directory itself is a backup, without the modules that it imports.
        return path if original_directory else _find_first(path, [directory.parent], directory)
    # The run directory may be behind a symbolic link, or outside the project.
    starts = (directory.parent, run_directory.absolute(), Path.cwd())
    return _find_first(path, starts, directory)


def relocate_settings(settings: Settings, run_directory: Path, original_directory: Path | None) -> Settings:
    """Apply `relocate_path` to each of the `PATH_SETTINGS` that names a file or directory."""

    def relocate(name: Any) -> Any:
        if isinstance(name, list):
            return [relocate(item) for item in name]
        path, attribute = split_source_name(name) if isinstance(name, str) else (None, "")
        return (
            name if path is None else f"{relocate_path(path, run_directory, original_directory)}{attribute}"
        )

    return settings | {key: relocate(settings[key]) for key in PATH_SETTINGS if key in settings}
