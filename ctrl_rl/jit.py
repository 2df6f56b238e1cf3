"""Compiling loops with numba: cached on disk, without the GIL, and with numpy's division semantics."""

import functools
import hashlib
import inspect
import logging
import os
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import numba
import numpy as np
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

from ctrl_rl.private_directories import select_cache_directory

DIGEST_BYTES = hashlib.sha256().digest_size
PACKAGE_IMPORT = re.compile(r"^from (ctrl_rl[\w.]*) import", re.MULTILINE)


@functools.cache
def _read_source(module_name: str) -> str:
    return Path(inspect.getfile(sys.modules[module_name])).read_text(encoding="utf-8")


def _hash_sources(module_name: str) -> str:
    """Hash a module and the package modules that it imports, since numba inlines their code and constants."""
    module_names = [module_name]
    for name in module_names:
        modules = [value for value in vars(sys.modules[name]).values() if isinstance(value, ModuleType)]
        imported = {module.__name__ for module in modules if module.__name__.startswith("ctrl_rl.")}
        imported.update(PACKAGE_IMPORT.findall(_read_source(name)))
        module_names.extend(imported.difference(module_names))
    return hashlib.sha256("".join(map(_read_source, sorted(module_names))).encode()).hexdigest()


class _ChecksummedCache(NullCache):  # type: ignore[misc]
    """A disk cache with one file per signature. A stale, truncated or corrupt file is a cache miss.

    numba's own cache has no checksum, accepts any directory, and tracks only the function's own source file.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._source_path = Path(inspect.getfile(function))
        _read_source(function.__module__)  # as imported, in case the file is edited before the first call

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        target_context.refresh()
        try:
            content = self._get_path(signature, target_context.codegen()).read_bytes()
        except OSError:
            return None
        payload = content[DIGEST_BYTES:]
        if content[:DIGEST_BYTES] != self._compute_digest(payload):
            return None
        return CompileResult._rebuild(target_context, *pickle.loads(payload))

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # the code contains addresses of this process
            return
        payload = dumps(result._reduce())
        with suppress(OSError):  # a full disk only costs a recompilation
            self._get_path(signature, result.codegen).write_bytes(self._compute_digest(payload) + payload)

    def _get_path(self, signature: Any, codegen: Any) -> Path:
        function = self._function
        closure = dumps([cell.cell_contents for cell in function.__closure__ or ()])
        key = (self._source_path, function.__qualname__, closure, signature, codegen.magic_tuple())
        key_hash = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        configured = os.environ.get("NUMBA_CACHE_DIR")
        preferred = Path(configured) if configured else self._source_path.with_name("__pycache__")
        directory = select_cache_directory(
            preferred, "numba", logging.WARNING if configured else logging.INFO
        )
        return directory / f"{self._source_path.stem}.{function.__name__}-{key_hash}.nbc"

    def _compute_digest(self, payload: bytes) -> bytes:
        function = self._function
        versions = (sys.version, numba.__version__, np.__version__)
        dependencies = (versions, _hash_sources(function.__module__), function.__code__.co_firstlineno)
        return hashlib.sha256(repr(dependencies).encode() + payload).digest()


def compiled[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Compile `function` on its first call. `options` are passed to `numba.njit`."""
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", **options)
    with suppress(KeyError, OSError, TypeError):  # a module without a source file is not cached
        dispatcher._cache = _ChecksummedCache(function)
    return cast(Function, dispatcher)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `compiled`, and inline `function` into its compiled callers."""
    return compiled(function, inline="always")
