"""Hashing everything that an object reaches: code, closures, globals, attributes, wrappers and models.

Each value gets its own hash, under a key such as `task.dynamics.GAIN`. A difference can thus be named, and
state that changes in use can be left out. The hash of a container covers which keys it has, so two results
are compared on their common keys. Keys of bytecode and MuJoCo models hold the version that compiled them.
"""

import dataclasses
import dis
import functools
import importlib.util
import inspect
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium
import mujoco
import numpy as np
import torch

from ctrl_rl.deploy.controller import Controller
from ctrl_rl.dynamics.system import System
from ctrl_rl.lyapunov.source import LyapunovSource
from ctrl_rl.tasks.legged.robot import LeggedRobot
from ctrl_rl.tasks.robot.robot import Robot
from ctrl_rl.tasks.task import Task
from ctrl_rl.workflows.identity.file_reads import is_user_file
from ctrl_rl.workflows.identity.value_hashes import (
    SCALAR_TYPES,
    compile_model,
    describe_scalar,
    hash_array,
    hash_code,
    hash_mujoco_model,
    hash_text,
)
from ctrl_rl.workflows.user_modules import import_user_module, is_user_module

ROBOT_TYPES = (Robot, LeggedRobot)
ENV_TYPES = (gymnasium.Env, gymnasium.vector.VectorEnv)
DATA_MODULES = (
    *("gymnasium.spaces", "gymnasium.vector.utils", "gymnasium.wrappers", "torch.jit"),
    *("scipy", "pandas", "sklearn", "control", "numpy.polynomial", "types", "argparse"),
    "ctrl_rl.dynamics.input_cost",
)
"""Libraries whose objects hold parameters. Other objects, such as loggers and sockets, count by type."""
IGNORED_ATTRIBUTES = {"render", "render_mode", "_cached_spec", "_np_random", "_np_random_seed", "_abc_impl"}
IGNORED_ATTRIBUTES |= {"__annotate_func__", "__repr__", "model_steps", "_cache"}
IGNORED_TYPES = (np.random.Generator, np.random.RandomState, torch.Generator, mujoco.MjData, deque)
REFLECTION_NAMES = {"getattr", "vars", "globals", "eval", "exec", "__dict__"}
MAX_ITEMIZED_LENGTH = 64
"""A longer dict of scalars gets one hash."""

Children = Iterator[tuple[str, Any]]
"""Key suffixes and values."""


@dataclasses.dataclass(frozen=True)
class _Hash:
    """A child that is already reduced to its description."""

    text: str


def _list_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_instructions(constant)


@functools.lru_cache(4096)
def _get_names(code: CodeType, *operations: str) -> frozenset[str]:
    """Return the names that these operations take in `code` and in the functions nested in it."""
    return frozenset(step.argval for step in _list_instructions(code) if step.opname in operations)


def _get_methods(cls: type, name: str | None = None) -> list[CodeType]:
    members = [member for base in cls.__mro__ for key, member in vars(base).items() if name in (None, key)]
    functions = [member.fget if isinstance(member, property) else member for member in members]
    unwrapped = [inspect.unwrap(function) for function in functions if isinstance(function, FunctionType)]
    return [function.__code__ for function in unwrapped if isinstance(function, FunctionType)]


def _get_step_state(cls: type) -> set[str]:
    """Return the attributes that `step`, or a method that it calls, assigns."""
    assigned: set[str] = set()
    visited = {"step"}
    pending = ["step"]
    while pending:
        for code in _get_methods(cls, pending.pop()):
            assigned |= _get_names(code, "STORE_ATTR")
            called = _get_names(code, "LOAD_ATTR", "LOAD_SUPER_ATTR") - visited - {"reset", "__init__"}
            visited |= called
            pending += called
    return assigned


def _is_user_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    return module is None or is_user_module(module)


def _describe_plain_data(value: Any, depth: int = 4) -> str | None:
    """Describe scalars in nested sequences and sets. None if `value` holds anything else."""
    if isinstance(value, SCALAR_TYPES):
        return describe_scalar(value) or ""
    if not depth or not isinstance(value, list | tuple | set | frozenset):
        return None
    parts = []
    for item in value:
        if (part := _describe_plain_data(item, depth - 1)) is None:
            return None
        parts.append(part)
    return str(sorted(parts) if isinstance(value, set | frozenset) else parts)


def _list_module_members(module: ModuleType, names: frozenset[str] | None, depth: int = 4) -> Children:
    """Yield the members called `names`, or all if that is None, also of the submodules among them."""
    for name, member in sorted(vars(module).items()):
        if name.startswith("__") or (names is not None and name not in names):
            continue
        if depth and names is not None and is_user_module(member):
            for suffix, value in _list_module_members(member, names, depth - 1):
                yield f".{name}{suffix}", value
        else:
            yield f".{name}", member


def _list_local_imports(function: FunctionType) -> Iterator[tuple[str, ModuleType]]:
    instructions = list(_list_instructions(function.__code__))
    for index, instruction in enumerate(instructions):
        if instruction.opname != "IMPORT_NAME":
            continue
        level, members = (step.argval for step in instructions[index - 2 : index])
        with suppress(ImportError, TypeError):
            package = function.__globals__.get("__package__")
            parent = importlib.util.resolve_name("." * level + instruction.argval, package)
            for name in [parent, *(f"{parent}.{member}" for member in members or ())]:
                if module := import_user_module(name):
                    yield name, module


def _list_function_children(function: FunctionType) -> Children:
    code = function.__code__
    variables = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            variables[name] = cell.cell_contents
    if not is_user_file(code.co_filename):  # A decorator or factory may have been given the user's values.
        yield from ((f".{name}", value) for name, value in variables.items())
        return
    yield f".<code {sys.implementation.cache_tag}>", _Hash(hash_code(code))
    yield ".<defaults>", (function.__defaults__, function.__kwdefaults__)
    yield from ((f".{name}", value) for name, value in vars(function).items() if not name.startswith("__"))
    global_names = _get_names(code, "LOAD_GLOBAL", "LOAD_NAME")
    attribute_names = _get_names(code, "LOAD_ATTR", "IMPORT_FROM")
    if "globals" in global_names or "eval" in global_names:
        global_names = frozenset(function.__globals__)
    variables |= {
        name: function.__globals__[name] for name in sorted(global_names & function.__globals__.keys())
    }
    variables |= dict(_list_local_imports(function))
    uses_reflection = REFLECTION_NAMES & (global_names | attribute_names)
    for name, value in variables.items():
        members = []
        if is_user_module(value) and not uses_reflection:
            members = list(_list_module_members(value, attribute_names))
        if members:
            yield from ((f".{name}{suffix}", member) for suffix, member in members)
        elif not name.startswith("__"):
            yield f".{name}", value


def _list_class_children(cls: type) -> Children:
    members = {
        name: member
        for name, member in sorted(vars(cls).items())
        if name not in IGNORED_ATTRIBUTES and (not name.startswith("__") or isinstance(member, FunctionType))
    }
    yield ".<members>", _Hash(" ".join(name for name in members if not name.startswith("_")))
    yield ".<bases>", cls.__bases__
    yield from ((f".{name}", member) for name, member in members.items())


def _get_attributes(instance: Any) -> dict[str, Any]:
    attributes = dict(getattr(instance, "__dict__", {}))
    for cls in type(instance).__mro__:
        for name, member in vars(cls).items():
            if inspect.ismemberdescriptor(member) and hasattr(instance, name):
                attributes[name] = getattr(instance, name)
            elif isinstance(member, functools.cached_property):
                attributes.pop(name, None)
    return {
        name: value
        for name, value in attributes.items()
        if isinstance(name, str) and name not in IGNORED_ATTRIBUTES and not name.startswith("__")
    }


def _list_instance_children(instance: Any, includes_env_state: bool) -> Children:
    cls = type(instance)
    attributes = _get_attributes(instance)
    if _is_user_class(cls) or isinstance(instance, ENV_TYPES):
        assigned = {name for code in _get_methods(cls) for name in _get_names(code, "STORE_ATTR")}
        added = sorted(name for name in attributes.keys() - assigned if not name.startswith("_"))
        yield ".<added attributes>", _Hash(" ".join(added))
        # An instance's attribute may override its class's default.
        for base in cls.__mro__:
            for name in vars(base).keys() & assigned - IGNORED_ATTRIBUTES:
                if isinstance(vars(base)[name], SCALAR_TYPES):
                    attributes.setdefault(name, vars(base)[name])
    is_used_env = isinstance(instance, ENV_TYPES) and not includes_env_state
    for name in sorted(attributes.keys() - (_get_step_state(cls) if is_used_env else set())):
        yield f".{name}", attributes[name]


def _list_mapping_children(mapping: Mapping[Any, Any]) -> Children:
    keys = [repr(key) if isinstance(key, int) else _describe_plain_data(key) or "?" for key in mapping]
    yield ".<keys>", _Hash(str(sorted(keys)))
    if len(mapping) > MAX_ITEMIZED_LENGTH and _describe_plain_data(list(mapping.values())) is not None:
        yield ".<values>", [value for _, value in sorted(zip(keys, mapping.values(), strict=True), key=str)]
        return
    for index, (key, value) in enumerate(zip(keys, mapping.values(), strict=True)):
        yield f"[{index if key == '?' else key}]", value


def _list_model_children(model: mujoco.MjModel) -> Children:
    for group, digest in hash_mujoco_model(model).items():
        yield f".<MuJoCo {mujoco.__version__}>.{group}", _Hash(digest)


def _list_children(value: Any, includes_env_state: bool) -> Children:
    cls = type(value)
    if isinstance(value, FunctionType):
        yield from _list_function_children(value)
    elif isinstance(value, type):
        yield from _list_class_children(value) if _is_user_class(value) else ()
    elif isinstance(value, ModuleType):
        yield from _list_module_members(value, None) if is_user_module(value) else ()
    elif isinstance(value, MethodType):
        yield from {".<function>": value.__func__, ".self": value.__self__}.items()
    elif isinstance(value, functools.partial):
        yield from {".func": value.func, ".args": value.args, ".keywords": value.keywords}.items()
    elif isinstance(value, property | functools.cached_property):
        yield ".<getter>", value.fget if isinstance(value, property) else value.func
    elif isinstance(value, mujoco.MjModel):
        yield from _list_model_children(value)
    elif isinstance(value, list | tuple | np.ndarray):
        items = value.ravel() if isinstance(value, np.ndarray) else value
        yield ".<length>", _Hash(str(len(items)))
        yield from ((f"[{index}]", item) for index, item in enumerate(items))
    elif isinstance(value, Mapping) and not isinstance(value, gymnasium.Space):
        yield from _list_mapping_children(value) if not cls.__module__.startswith(("os", "weakref")) else ()
    elif isinstance(value, System):
        yield from ((f".{name}", argument) for name, argument in value.definition.items())
        yield from _list_instance_children(value, includes_env_state) if _is_user_class(cls) else ()
    elif isinstance(value, LyapunovSource):
        yield from {".weights": value.function.state_dict(), ".system": value.system}.items()
    elif isinstance(value, Controller):
        yield ".onnx_model", value.onnx_model
    elif isinstance(value, ROBOT_TYPES):  # Its settings are in the config, and its own model is modified.
        yield from _list_model_children(compile_model(str(value.file)))
        if value.user_terms:
            yield from {
                ".rewards": value.user_terms.rewards,
                ".termination": value.user_terms.termination,
            }.items()
    elif (
        _is_user_class(cls)
        or isinstance(value, (*ENV_TYPES, Task, torch.nn.Module))
        or dataclasses.is_dataclass(value)
        or cls.__module__.startswith(DATA_MODULES)
    ):
        yield from _list_instance_children(value, includes_env_state)
    elif (wrapped := getattr(value, "__wrapped__", None)) is not None:  # staticmethod, cache or a JIT
        yield ".<wrapped>", wrapped
    if _is_user_class(cls):
        yield ".<class>", cls


def _describe(value: Any) -> tuple[str | None, bool]:
    """Return a description of `value`, or None to leave it out, and whether it has children."""
    if isinstance(value, _Hash):
        return value.text, False
    if isinstance(value, IGNORED_TYPES):
        return None, False
    if isinstance(value, SCALAR_TYPES):
        return describe_scalar(value), False
    if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
        return hash_array(value), False
    if (plain_data := _describe_plain_data(value)) is not None:
        return plain_data, False
    if isinstance(value, FunctionType) and is_user_file(value.__code__.co_filename):
        return "function", True
    if isinstance(value, mujoco.MjModel) or type(value) in ROBOT_TYPES:
        return "MuJoCo model", True
    if is_user_module(value):
        return "module", True
    is_named = isinstance(value, type | ModuleType | np.ufunc) or inspect.isroutine(value)
    return str(getattr(value, "__name__", "")) if is_named else type(value).__name__, True


def hash_objects(roots: Mapping[str, Any], includes_env_state: bool = False) -> dict[str, str]:
    """Return a hash for each value that `roots` reach, by a key that begins with the name of its root.

    Args:
        roots: Objects by name.
        includes_env_state: Also hash the attributes that an env's `step` assigns. For an unused env.
    """
    hashes = {}
    visited = {}  # It keeps the objects alive, so that no id is reused.
    pending = deque(roots.items())
    while pending:
        key, value = pending.popleft()
        # Inspecting an object can run its code, as for a proxy or a closed file. That must not stop a run.
        with suppress(Exception):
            description, has_children = _describe(value)
            if description is not None:
                hashes[key] = hash_text(description)
            if has_children and id(value) not in visited:
                visited[id(value)] = value
                pending.extend(
                    (key + suffix, child) for suffix, child in _list_children(value, includes_env_state)
                )
    return hashes


def find_changed_keys(before: Mapping[str, str], after: Mapping[str, str]) -> set[str]:
    """Return the keys that differ between two results of `hash_objects`, or are in only one."""
    return {key for key in before.keys() | after.keys() if before.get(key) != after.get(key)}
