"""Atomic file writes, so that a crash or a full disk leaves the previous file intact, and locks."""

import csv
import io
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ctrl_rl.errors import InputError, check_format

FORMAT_VERSION = 1
"""Of the JSON files, the checkpoint and metrics.csv."""

Row = Mapping[str, Any]


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` once it is complete and on disk.

    The temporary path is in a directory with a fixed name, so the next write also removes whatever a killed
    process left there, including the temporary files that a library creates beside its target.
    """
    temporary_directory = path.with_name(f".{path.name}.partial")
    _remove_tree(temporary_directory)
    temporary_directory.mkdir()
    temporary_path = temporary_directory / path.name
    try:
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode
        yield temporary_path
        if temporary_path.stat().st_mode != default_mode:  # safetensors ignores the umask.
            temporary_path.chmod(default_mode)
        with temporary_path.open("rb+") as stream:
            os.fsync(stream.fileno())
        temporary_path.replace(path)
    finally:
        _remove_tree(temporary_directory)


def _remove_tree(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def write(path: Path, content: str | bytes) -> None:
    """Replace `path` unconditionally. Files that users see are written by `outputs.write_output`."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


def format_json(content: Row, version: int = FORMAT_VERSION) -> str:
    """Return `content` as JSON text, with `version` as its first key, `format_version`."""
    return json.dumps({"format_version": version, **content}, indent=2, ensure_ascii=False) + "\n"


def write_json(path: Path, content: Row, version: int = FORMAT_VERSION) -> None:
    """Replace `path` with the text that `format_json` returns for `content` and `version`."""
    write(path, format_json(content, version))


def read_json(path: Path, max_version: int = FORMAT_VERSION) -> dict[str, Any]:
    """Return the content of a file that `write_json` wrote, without its `format_version`.

    Args:
        path: The file.
        max_version: The highest format version that the caller reads.

    Raises:
        InputError: The file is missing or corrupt, or has no format version or a higher one.
    """
    try:
        content = dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    check_format(path, content.pop("format_version", None), max_version)
    return content


def _escape_formula(cell: Any) -> Any:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def format_csv(rows: Sequence[Row]) -> str:
    """Return `rows` as CSV text, with a column for each key that occurs in any row."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    table: list[list[Any]] = [columns, *([row.get(column) for column in columns] for row in rows)]
    text = io.StringIO()
    csv.writer(text).writerows(map(_escape_formula, line) for line in table)
    return text.getvalue()


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    """Replace `path` with the text that `format_csv` returns for `rows`."""
    write(path, format_csv(rows))


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create the directory and lock it. The operating system releases the lock if the process dies."""
    lock = FileLock(directory / ".lock", blocking=False)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"{directory} is in use by another process.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {directory}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


def wait_until_unlocked(directory: Path, timeout_seconds: float) -> None:
    """Wait until no process locks the directory, or for `timeout_seconds` at most."""
    if (directory / ".lock").exists():
        with suppress(Timeout), FileLock(directory / ".lock", timeout=timeout_seconds):
            pass
