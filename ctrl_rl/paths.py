"""Paths as users give them."""

import os
from pathlib import Path

PathLike = str | os.PathLike[str]


def expand_path(given: PathLike) -> Path:
    """Expand a leading ~. As in a shell, one that names no user stays as it is."""
    return Path(os.path.expanduser(given))  # noqa: PTH111
