"""Cache directories that no other user can write to. Cached machine code is executed, so it needs one."""

import atexit
import functools
import logging
import os
import shutil
import stat
import tempfile
from pathlib import Path

PRIVATE_MODE = 0o700

logger = logging.getLogger("ctrl_rl")


def _is_user_private_group(group_id: int) -> bool:
    """Return whether the group has the user's name and no other member, as is usual with umask 002."""
    import grp
    import pwd

    try:
        group = grp.getgrgid(group_id)
        user_name = pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return False
    return group.gr_name == user_name and set(group.gr_mem) <= {user_name}


def _is_writable_by_others(status: os.stat_result) -> bool:
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and not _is_user_private_group(status.st_gid)


def _check_private(directory: Path, allow_sticky: bool) -> None:
    status = directory.stat()
    # In a sticky directory such as the system's temporary one, only its owner can replace an entry.
    is_protected = allow_sticky and status.st_mode & stat.S_ISVTX and status.st_uid in (0, os.geteuid())
    if not is_protected and _is_writable_by_others(status):
        raise PermissionError(f"another user can write to {directory}")


def make_private_directory(directory: Path) -> Path:
    """Create `directory` if it is missing, and return its resolved path.

    Raises:
        OSError: It is not writable, or another user can modify or replace it.
    """
    directory = directory.resolve()
    for ancestor in (*reversed(directory.parents), directory):
        if not ancestor.is_dir():
            ancestor.mkdir(PRIVATE_MODE, exist_ok=True)
        if os.name == "posix":
            _check_private(ancestor, allow_sticky=ancestor != directory)
    if not os.access(directory, os.W_OK):
        raise PermissionError(f"{directory} is read-only")
    return directory


def make_process_directory() -> Path:
    """Create a private temporary directory, which is removed when the process exits."""
    directory = tempfile.mkdtemp(prefix="ctrl_rl-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


@functools.cache
def _get_fallback_directory(name: str, user_cache: str) -> Path:
    try:
        return make_private_directory(Path(user_cache).expanduser() / "ctrl_rl" / name)
    except OSError, RuntimeError:  # expanduser raises the latter for a user without a home directory
        return make_process_directory()


@functools.cache
def _log_once(level: int, message: str) -> None:
    logger.log(level, message)


def select_cache_directory(preferred: Path, name: str, log_level: int = logging.WARNING) -> Path:
    """Return `preferred` if it is private, else `~/.cache/ctrl_rl/<name>`, else a temporary directory.

    Args:
        preferred: The directory that the compiler would use.
        name: Name of the fallback directory.
        log_level: Level of the message that reports a fallback.
    """
    try:
        return make_private_directory(preferred)
    except OSError as error:
        fallback = _get_fallback_directory(name, os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        _log_once(log_level, f"The compilation cache {preferred} is not used ({error}). Using {fallback}.")
        return fallback
