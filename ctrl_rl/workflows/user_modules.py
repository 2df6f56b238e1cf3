"""Executing a user's Python file, with the current source of the modules that it imports."""

import ast
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from ctrl_rl.errors import USER_MODULE_PREFIX, InputError
from ctrl_rl.workflows.identity.file_reads import (
    ReadRecorder,
    get_library_directories,
    hash_file,
    is_user_file,
)


@dataclass(frozen=True)
class LoadedFile:
    """An executed user file, with the hashes of the files that it depends on."""

    members: dict[str, Any]
    module_files: dict[str, Path]
    """The user's modules that the file imports, directly or not, by module name."""
    source_hashes: dict[Path, str | None]
    """Of the file itself and of `module_files`."""
    data_hashes: dict[str, str]
    """Of the data files that executing it read, by absolute path."""

    def is_current(self) -> bool:
        """Return whether all its source and data files are unchanged on disk."""
        hashes = self.source_hashes | {Path(path): digest for path, digest in self.data_hashes.items()}
        return all(hash_file(file) == digest for file, digest in hashes.items())


class _UncachedLoader(SourceFileLoader):
    """Ignores .pyc files, which miss an edit that keeps the size and falls in the same second."""

    def get_code(self, fullname: str | None) -> CodeType:
        _hashes_at_import[self.path] = hash_file(Path(self.path))
        return self.source_to_code(self.get_data(self.path), self.path)


class _NeighborFinder:
    """Prefers the modules beside the last loaded file to other user modules, but never to a library."""

    directory: Path | None = None

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or not _is_user_spec(spec):
            return spec
        neighbor = None if path else self.find_neighbor(name)
        if neighbor is not None and neighbor.origin:
            spec = neighbor
        elif neighbor is not None and not spec.origin:  # Both are namespace packages.
            locations = [str(Path(self.directory or "", name)), *(spec.submodule_search_locations or ())]
            spec.submodule_search_locations = list(dict.fromkeys(locations))
        if type(spec.loader) is SourceFileLoader:
            spec.loader = _UncachedLoader(name, spec.loader.path)
        return spec

    def find_neighbor(self, name: str) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(self.directory)])


_finder = _NeighborFinder()
_loaded_files: dict[Path, LoadedFile] = {}
_hashes_at_import: dict[str, str | None] = {}
_imported_modules: dict[str, ModuleType] = {}
"""Those that `load_file` imported. The calling program may have modified the ones that it imported."""


def _list_locations(spec: ModuleSpec) -> list[str]:
    return [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())


def _is_user_spec(spec: ModuleSpec) -> bool:
    locations = _list_locations(spec)
    return bool(locations) and all(Path(path).is_absolute() and is_user_file(path) for path in locations)


def is_user_module(module: Any) -> bool:
    """Return whether `module` is a module outside the standard library and the installed packages."""
    if not isinstance(module, ModuleType):
        return False
    spec = vars(module).get("__spec__")
    return _is_user_spec(spec) if spec else vars(module).get("__name__") in ("__main__", "__mp_main__")


def import_user_module(name: str) -> ModuleType | None:
    """Import a module that a function imports when it is called. None if it is a library's, or fails."""
    with suppress(Exception):
        spec = importlib.util.find_spec(name.partition(".")[0])
        if spec is not None and _is_user_spec(spec):
            return importlib.import_module(name)
    return None


def get_user_directory() -> Path | None:
    """Return the directory of the last loaded file."""
    return _finder.directory


def _get_source_file(name: str) -> Path | None:
    module = sys.modules.get(name)
    file = vars(module).get("__file__") if is_user_module(module) and name != "__main__" else None
    return Path(file) if file and file.endswith(".py") else None


def _list_imported_names(file: Path, package: str | None) -> Iterator[str]:
    """Yield the dotted names in the import statements of `file`, with their parent packages."""
    names = []
    with suppress(OSError, SyntaxError, ValueError, ImportError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{parent}.{alias.name}" for alias in node.names]
    for name in names:
        parts = name.split(".")
        yield from (".".join(parts[:length]) for length in range(1, len(parts) + 1))


def _find_dependencies(file: Path) -> dict[str, Path]:
    """Return the user's modules in `sys.modules` that `file` imports, directly or not."""
    dependencies: dict[str, Path] = {}
    pending = list(_list_imported_names(file, None))
    while pending:
        name = pending.pop()
        if name not in dependencies and (source_file := _get_source_file(name)):
            dependencies[name] = source_file
            pending += _list_imported_names(source_file, sys.modules[name].__package__)
    return dependencies


def _is_outdated(name: str, file: Path) -> bool:
    """Return whether an imported module has been edited, or is another project's module of that name."""
    neighbor = _finder.find_neighbor(name.partition(".")[0])
    relative_stem = Path(_finder.directory or "", *name.split("."))
    has_local_copy = relative_stem.with_suffix(".py").is_file() or (relative_stem / "__init__.py").is_file()
    if neighbor and has_local_copy and not file.resolve().is_relative_to(relative_stem.parent.resolve()):
        return True
    if str(file) in _hashes_at_import:
        return _hashes_at_import[str(file)] != hash_file(file)
    _hashes_at_import[str(file)] = hash_file(file)
    with suppress(OSError):  # Python wrote the .pyc file no later than it imported the module.
        return file.stat().st_mtime_ns > Path(importlib.util.cache_from_source(file)).stat().st_mtime_ns
    return False


def unload_files() -> None:
    """Make `load_file` execute each file again, with the modules that it imported."""
    for name, module in _imported_modules.items():
        if sys.modules.get(name) is module:
            del sys.modules[name]
    _imported_modules.clear()
    _loaded_files.clear()


def _select_directory(directory: Path) -> None:
    _finder.directory = directory
    if _finder not in sys.meta_path:
        get_library_directories()  # Its first call searches sys.meta_path, and _finder calls it.
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _finder)
    if str(directory) not in sys.path:
        sys.path.append(str(directory))  # The processes of an AsyncVectorEnv have no _NeighborFinder.
    importlib.invalidate_caches()


def _is_project_module(module: ModuleType, directory: Path) -> bool:
    """Return whether it is Python code under `directory` or the working directory, which is safe to rerun."""
    if not is_user_module(module) or module.__spec__ is None:
        return False
    path = Path(_list_locations(module.__spec__)[0])
    is_inside = path.is_relative_to(directory) or path.is_relative_to(Path.cwd())
    return is_inside and (path.suffix == ".py" or path.is_dir())


def _execute_file(file: Path) -> dict[str, Any]:
    code = file.read_bytes()
    name = USER_MODULE_PREFIX + hashlib.sha256(code).hexdigest()[:16]
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    cloudpickle.register_pickle_by_value(module)  # The processes of an AsyncVectorEnv cannot import it.
    previous_names = set(sys.modules)
    try:
        exec(compile(code, file, "exec"), vars(module))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Importing {file} failed with {error!r}.") from error
    finally:
        for new_name in sys.modules.keys() - previous_names:
            if _is_project_module(sys.modules[new_name], file.parent):
                _imported_modules[new_name] = sys.modules[new_name]
    return vars(module)


def load_file(file: Path) -> LoadedFile:
    """Execute `file`, unless it is loaded and neither it nor what it imports or reads has changed."""
    _select_directory(file.parent)
    if file in _loaded_files and not _loaded_files[file].is_current():
        unload_files()
    if file in _loaded_files:
        return _loaded_files[file]
    dependencies = _find_dependencies(file)
    if [name for name, source_file in dependencies.items() if _is_outdated(name, source_file)]:
        packages = {name.partition(".")[0] for name in dependencies}
        for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
            del sys.modules[name]
    source_hashes = {file: hash_file(file)}
    recorder = ReadRecorder()
    members = _execute_file(file)
    module_files = _find_dependencies(file)
    source_hashes |= {source_file: hash_file(source_file) for source_file in module_files.values()}
    _loaded_files[file] = LoadedFile(members, module_files, source_hashes, recorder.get_hashes())
    return _loaded_files[file]
