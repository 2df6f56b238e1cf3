"""Detecting that a call changes Python objects that the function can reach."""

import functools
import itertools
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GeneratorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
from torch import Tensor, nn

LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
PLAIN_VALUES = (type(None), int, float, complex, str, bytes, bytearray, np.generic, itertools.count)
SEQUENCES = (list, tuple, set, frozenset, deque)


@functools.cache
def _is_library(module_name: str | None) -> bool:
    """Return whether a module is a third party's, whose loggers, locks and caches are no plant's state."""
    package = (module_name or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package != "ctrl_rl" and (
        package in sys.builtin_module_names or file.startswith(LIBRARY_DIRECTORIES)
    )


def _find_names(code: CodeType) -> set[str]:
    nested = (_find_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)


def _describe_value(value: Any) -> Any:
    """Return what changes when `value` itself does, apart from its members."""
    if isinstance(value, PLAIN_VALUES):
        return repr(value)
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    if isinstance(value, Tensor):
        return id(value), None if value.is_inference() else value._version
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return hash(tuple(np.hstack(value.get_state()[1:])))
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return hash(value.getstate())
    return len(value) if isinstance(value, (*SEQUENCES, dict)) else None


def _list_function_members(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is empty
            yield name, cell.cell_contents
    yield "defaults", (function.__defaults__, function.__kwdefaults__)
    yield from vars(function).items()
    if _is_library(function.__globals__.get("__name__")):
        return
    names = sorted(_find_names(function.__code__))
    for name in names:
        value = function.__globals__.get(name)
        yield name, value
        if isinstance(value, ModuleType) and not _is_library(value.__name__):
            yield from ((f"{name}.{attribute}", vars(value).get(attribute)) for attribute in names)


def _list_members(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, FunctionType):
        yield from _list_function_members(value)
    elif isinstance(value, MethodType):
        yield from (("self", value.__self__), (value.__name__, value.__func__))
    elif isinstance(value, BuiltinMethodType | MethodWrapperType):
        yield value.__name__, value.__self__
    elif isinstance(value, functools.partial):
        yield "partial", (value.func, value.args, value.keywords)
    elif isinstance(value, GeneratorType):
        yield from dict(value.gi_frame.f_locals if value.gi_frame else {}).items()
    elif isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, SEQUENCES):
        yield from enumerate(value)
    elif isinstance(value, type):
        if not _is_library(value.__module__):
            yield from (*vars(value).items(), ("bases", value.__bases__))
    elif isinstance(value, nn.Module | SimpleNamespace) or not _is_library(type(value).__module__):
        attributes: Mapping[str, Any] = getattr(value, "__dict__", {})
        yield from (*attributes.items(), ("class", type(value)))
        yield from ((name, getattr(value, name, None)) for name in getattr(value, "__slots__", ()))


def _take_snapshot(function: Callable[..., Any]) -> list[tuple[Any, Any]]:
    snapshot = []
    visited = {}  # by id; it keeps temporary members alive, so that no id is reused
    pending = deque[tuple[Any, Any]](
        [("function", function), ("random", random.random.__self__), ("np.random", np.random.mtrand._rand)]  # type: ignore[attr-defined]
    )
    while pending:
        name, value = pending.popleft()
        if isinstance(value, PLAIN_VALUES):
            snapshot.append((name, _describe_value(value)))
        elif id(value) not in visited:
            visited[id(value)] = value
            snapshot.append((name, _describe_value(value)))
            pending.extend(_list_members(value))
    return snapshot


def find_changed_variable(function: Callable[[Tensor], Tensor], x: Tensor) -> str | None:
    """Call `function(x)`, and return the name of a variable or generator that this changes, if any.

    The search covers closures, the globals that the code names, and the attributes and items of both.
    """
    before = _take_snapshot(function)
    function(x)
    pairs = itertools.zip_longest(before, _take_snapshot(function))
    return next((str((old or new)[0]) for old, new in pairs if old != new), None)
