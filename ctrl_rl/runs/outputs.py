"""Output files that replace only what ctrl_rl wrote and nobody has edited since.

The SHA-256 of each output is recorded in `.ctrl_rl/NAME.sha256` beside it. A record is written before its
file and holds both the previous and the new hash, so a crash at any point leaves the file replaceable.
Each file has its own record, so processes that share a directory need no lock.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ctrl_rl.errors import InputError
from ctrl_rl.runs import files

RECORD_DIRECTORY = ".ctrl_rl"

Recognizer = Callable[[Path], bool]
"""Whether ctrl_rl wrote a file that has no record, as the files of format 1 have none."""


def _get_record_file(path: Path) -> Path:
    return path.parent / RECORD_DIRECTORY / f"{path.name}.sha256"


def _hash_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _find_conflict(path: Path, recognize: Recognizer | None) -> str | None:
    """Return why `path` must not be replaced, or None."""
    if path.is_symlink():
        return "is a symbolic link, which ctrl_rl did not create"
    if not path.exists():
        is_blocked = any(parent.exists() and not parent.is_dir() for parent in path.parents)
        return "cannot be created, because a parent is not a directory" if is_blocked else None
    if not path.is_file():
        return "exists and is not a regular file"
    record_file = _get_record_file(path)
    if record_file.is_file():
        is_unedited = _hash_file(path).encode() in record_file.read_bytes().split()
        return None if is_unedited else "has been edited since ctrl_rl wrote it"
    return None if recognize is not None and recognize(path) else "exists, and ctrl_rl did not write it"


def check_replaceable(paths: Iterable[Path], recognize: Recognizer | None = None) -> None:
    """Check all outputs of a command, before it does any work. Nothing is written.

    Args:
        paths: The files that the command may write or remove.
        recognize: Accepts an existing file that has no record. By default none is accepted.

    Raises:
        InputError: A file exists that ctrl_rl did not write, or that has been edited. It names each one.
    """
    conflicts = [f"{path} {reason}." for path in paths if (reason := _find_conflict(path, recognize))]
    if conflicts:
        raise InputError(
            f"{' '.join(conflicts)} It was not replaced. Move or delete it, or choose another output path."
        )


@contextmanager
def replace_output(path: Path, recognize: Recognizer | None = None) -> Iterator[Path]:
    """Yield a temporary path, which is then recorded and atomically replaces `path`.

    Missing parent directories are created. Arguments and errors are as for `check_replaceable`.
    """
    check_replaceable([path], recognize)
    record_file = _get_record_file(path)
    record_file.parent.mkdir(parents=True, exist_ok=True)
    with files.replace_atomically(path) as temporary_path:
        yield temporary_path
        check_replaceable([path], recognize)  # Producing the content may have taken minutes.
        hashes = [_hash_file(file) for file in (path, temporary_path) if file.exists()]
        files.write(record_file, "\n".join(hashes) + "\n")


def write_output(path: Path, content: str | bytes, recognize: Recognizer | None = None) -> None:
    """Write `content` as `replace_output` does. Text is encoded as UTF-8."""
    with replace_output(path, recognize) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


def remove_output(path: Path, recognize: Recognizer | None = None) -> bool:
    """Delete an obsolete output, unless it is foreign or edited. Return whether `path` is now absent."""
    if _find_conflict(path, recognize):
        return False
    path.unlink(missing_ok=True)
    _get_record_file(path).unlink(missing_ok=True)
    return True
