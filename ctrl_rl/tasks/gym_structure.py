"""What a Gymnasium env consists of: its wrappers, its sub-envs, and the objects that hold its state."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv, VectorWrapper

AnyEnv = gymnasium.Env[Any, Any] | VectorEnv[Any, Any, Any]
ENV_TYPES = (gymnasium.Env, VectorEnv)
STATELESS_TYPES = (type, ModuleType, Enum, EnvSpec)
MAX_SEARCH_DEPTH = 5
MAX_SEARCHED_ITEMS = 1000
"""Of one container."""


def is_from_gymnasium(layer: AnyEnv) -> bool:
    """Return whether Gymnasium itself defines the class of `layer`."""
    return type(layer).__module__.partition(".")[0] == "gymnasium"


def list_layers(env: AnyEnv) -> list[Any]:
    """Return the wrappers of `env` from the outermost to the innermost, followed by the base env."""
    layers: list[Any] = [env]
    while isinstance(layers[-1], gymnasium.Wrapper | VectorWrapper):
        layers.append(layers[-1].env)
    return layers


def find_nested_envs(env: AnyEnv) -> list[Any]:
    """Return `env` and each env in this process that it holds as an attribute or in a list, at any depth."""
    found = {id(env): env}
    pending = [env]
    while pending:
        for value in vars(pending.pop()).values():
            for item in value if isinstance(value, list | tuple) else [value]:
                if not isinstance(item, ENV_TYPES):
                    break
                if id(item) not in found:
                    found[id(item)] = item
                    pending.append(item)
    return list(found.values())


def get_attributes(value: Any) -> dict[str, Any]:
    """Return the instance attributes of `value`, without calling a proxy's `__getattr__`."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError, TypeError:
        return {}


def _list_references(value: Any) -> list[Any]:
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, FunctionType):
        references = [value.__globals__.get(name) for name in value.__code__.co_names]
        references += value.__defaults__ or ()
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # the cell is empty
                references.append(cell.cell_contents)
        return references
    if isinstance(value, dict):
        return list(islice(value.values(), MAX_SEARCHED_ITEMS))
    if isinstance(value, list | tuple | deque):
        return list(islice(value, MAX_SEARCHED_ITEMS))
    return list(get_attributes(value).values())


def iterate_state(layer: AnyEnv) -> Iterator[Any]:
    """Yield the objects that one layer can reach through attributes, containers, closures and globals.

    Other envs are yielded, and not searched.
    """
    values = list(vars(layer).values())
    for kind in type(layer).__mro__:
        if kind.__module__.partition(".")[0] not in ("gymnasium", "builtins", "typing", "abc"):
            values += [value for name, value in vars(kind).items() if not name.startswith(("__", "_abc"))]
    seen = {id(layer), id(layer.metadata)}
    for _ in range(MAX_SEARCH_DEPTH):
        next_values = []
        for value in values:
            if isinstance(value, float):
                yield value
            elif id(value) not in seen and not isinstance(value, STATELESS_TYPES):
                seen.add(id(value))
                yield value
                if isinstance(value, gymnasium.Space):
                    next_values.append(value._np_random)
                elif not isinstance(value, ENV_TYPES):
                    next_values += _list_references(value)
        values = next_values
