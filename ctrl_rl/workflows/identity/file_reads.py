"""Which code is the user's, and which data files it reads when ctrl_rl calls it."""

import functools
import hashlib
import itertools
import os
import site
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from typing import Any

PACKAGE_DIRECTORY = f"{Path(__file__).parents[2]}{os.sep}"
SYSTEM_DIRECTORIES = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/", "/usr/lib/")
CODE_SUFFIXES = (".py", ".pyc")
CACHING_MODULES = ("importlib.", "_frozen_importlib", "torch._", "numba.", "warp.", "matplotlib.", "wandb.")
"""Files that these open are their own caches and settings."""
CHUNK_CHARACTERS = 2**20

_clock = itertools.count()
_last_read: dict[str, int] = {}
_written: set[str] = set()


@functools.cache
def get_library_directories() -> tuple[str, ...]:
    """Return the path prefixes of the standard library, the installed packages and ctrl_rl."""
    directories = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    if builtin_tasks := find_spec("ctrl_envs"):
        directories += builtin_tasks.submodule_search_locations or []
    prefixes = {f"{path}{os.sep}" for name in directories for path in (name, Path(name).resolve())}
    return (PACKAGE_DIRECTORY, "<frozen ", *prefixes)


def is_user_file(file: str) -> bool:
    """Return whether `file` is outside the standard library, the installed packages and ctrl_rl."""
    is_installed = any(f"{os.sep}{name}{os.sep}" in file for name in ("site-packages", "dist-packages"))
    return not is_installed and not file.startswith(get_library_directories())


def hash_file(file: Path) -> str | None:
    """Return a SHA-256 that ignores line endings and a byte-order mark, or None if `file` is unreadable."""
    digest = hashlib.sha256()
    try:
        with file.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
            while chunk := stream.read(CHUNK_CHARACTERS):
                digest.update(chunk.encode(errors="surrogateescape"))
    except OSError:
        return None
    return digest.hexdigest()


def _is_called_by_user_code(frame: FrameType | None) -> bool:
    """Return whether the stack leads from ctrl_rl to user code, and from there only through libraries."""
    has_user_frame = False
    while frame is not None:
        file = frame.f_code.co_filename
        if file.startswith(PACKAGE_DIRECTORY):
            return has_user_frame
        if not has_user_frame and str(frame.f_globals.get("__name__")).startswith(CACHING_MODULES):
            return False
        has_user_frame = has_user_frame or is_user_file(file)
        frame = frame.f_back
    return False


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if (
        event != "open"
        or isinstance(arguments[0], int)
        or not _is_called_by_user_code(sys._getframe().f_back)
    ):
        return
    file, _, flags = arguments
    path = os.path.abspath(os.fsdecode(file))  # noqa: PTH100
    if flags & (os.O_WRONLY | os.O_CREAT):
        _written.add(path)
    else:
        _last_read[path] = next(_clock)


@functools.cache
def _install_audit_hook() -> None:
    get_library_directories()
    sys.addaudithook(_audit)


def _is_data_file(path: str) -> bool:
    is_excluded = path in _written or path.endswith(CODE_SUFFIXES) or path.startswith(SYSTEM_DIRECTORIES)
    return not is_excluded and is_user_file(path) and Path(path).is_file()


class ReadRecorder:
    """Collects the files that user code opens for reading from now on. Those that it also writes are logs."""

    def __init__(self) -> None:
        _install_audit_hook()
        self._start = next(_clock)
        self._hashes: dict[str, str] = {}

    def get_hashes(self) -> dict[str, str]:
        """Return the hash of each file by its absolute path, as of the first call after it was read."""
        for path, time in list(_last_read.items()):
            is_new = time > self._start and path not in self._hashes and _is_data_file(path)
            if is_new and (digest := hash_file(Path(path))):
                self._hashes[path] = digest
        return {path: digest for path, digest in self._hashes.items() if path not in _written}
