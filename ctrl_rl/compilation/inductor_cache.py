"""Inductor's disk cache, with one private and checksummed directory per graph.

Inductor loads whatever file has the expected name, so a truncated library would crash the process.
"""

import hashlib
import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import torch
from filelock import FileLock

from ctrl_rl.private_directories import make_private_directory, make_process_directory, select_cache_directory

MANIFEST_NAME = "checksums.txt"
HEADER_DIRECTORY_NAME = "precompiled_headers"


def was_interrupted(error: BaseException | None) -> bool:
    """Return whether `error` stems from a compiler process that SIGINT or SIGTERM killed."""
    if error is None:
        return False
    if isinstance(error, subprocess.CalledProcessError):
        return -error.returncode in (signal.SIGINT, signal.SIGTERM)
    return was_interrupted(error.__cause__ or error.__context__)


def build_with_cache[Result](build: Callable[[], Result], graph_key: str) -> Result:
    """Call `build` with Inductor's cache set to the graph's directory. On failure, retry with an empty one.

    Args:
        build: Compiles the graph and loads the result.
        graph_key: Text that identifies the graph across processes.
    """
    from torch._inductor import codecache
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir
    from torch._inductor.utils import clear_caches

    preferred = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default_cache_dir())
    root = select_cache_directory(preferred, "inductor")
    # Code built for one instruction set gives wrong results on another, as with a cluster's shared disk.
    graph_hash = hashlib.sha256(f"{torch.__version__} {graph_key}".encode()).hexdigest()[:24]
    graph_directory = root / f"{torch.backends.cpu.get_cpu_capability()}-{graph_hash}"
    header_directory = root / HEADER_DIRECTORY_NAME
    try:
        with _verify_directory(graph_directory), _redirect_inductor(graph_directory, header_directory):
            return build()
    except Exception as error:
        if was_interrupted(error):
            raise
    # Precompiled headers are shared between graphs and too large to hash, so they may be the cause.
    shutil.rmtree(header_directory, ignore_errors=True)
    codecache._precompile_header.cache_clear()
    clear_caches()
    empty_directory = make_process_directory()
    with _redirect_inductor(empty_directory, empty_directory / HEADER_DIRECTORY_NAME):
        return build()


@contextmanager
def _redirect_inductor(directory: Path, header_directory: Path) -> Iterator[None]:
    from torch._inductor import codecache

    variables = {"TORCHINDUCTOR_CACHE_DIR": str(directory), "TRITON_CACHE_DIR": str(directory / "triton")}
    previous_values = {name: os.environ.get(name) for name in variables}
    headers = make_private_directory(header_directory)
    os.environ.update(variables)
    try:
        # Inductor keeps these in its default directory, whatever TORCHINDUCTOR_CACHE_DIR is.
        with patch.multiple(codecache, _HEADER_DIR=str(headers), _HEADER_LOCK_DIR=str(headers / "locks")):
            yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _compute_manifest(directory: Path) -> bytes:
    lines = []
    for path in sorted(directory.rglob("*")):
        if path.is_file() and path.name != MANIFEST_NAME and path.suffix != ".lock":
            lines.append(f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(directory)}\n")
    return "".join(lines).encode()


def _write_manifest(directory: Path) -> None:
    with suppress(OSError):  # a full disk only costs a recompilation
        (directory / MANIFEST_NAME).write_bytes(_compute_manifest(directory))


def _matches_manifest(directory: Path) -> bool:
    try:
        make_private_directory(directory)
        return (directory / MANIFEST_NAME).read_bytes() == _compute_manifest(directory)
    except OSError:
        return False


@contextmanager
def _verify_directory(directory: Path) -> Iterator[None]:
    """Empty `directory` unless it matches its manifest, and write the manifest after a successful build."""
    lock = FileLock(directory.with_suffix(".lock"))
    with lock:
        if not _matches_manifest(directory):
            shutil.rmtree(directory)
            make_private_directory(directory)
            yield
            _write_manifest(directory)
            return
    try:
        yield  # without the lock, so that parallel workers load concurrently
    except Exception:
        (directory / MANIFEST_NAME).unlink(missing_ok=True)
        raise
    with lock:
        _write_manifest(directory)  # a different compiler version adds files
