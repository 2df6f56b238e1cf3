"""Loading user-defined tasks, algorithms, Φ and losses, and naming them in a config."""

import inspect
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium

from ctrl_rl.config.reading import flatten, validate_settings
from ctrl_rl.config.workflows import RunConfig
from ctrl_rl.dynamics.system import System
from ctrl_rl.errors import InputError, format_suggestion
from ctrl_rl.paths import expand_path
from ctrl_rl.tasks.config import TaskConfig, TimingConfig
from ctrl_rl.tasks.legged.robot import LeggedRobot
from ctrl_rl.tasks.ode import get_system
from ctrl_rl.tasks.registry import make_task
from ctrl_rl.tasks.robot.robot import Robot
from ctrl_rl.tasks.task import Task
from ctrl_rl.workflows.user_modules import load_file

FORMAT_1_CONTROL_PERIOD = 0.02
FORMAT_1_EPISODE_SECONDS = 5.0
"""The defaults of a System in runs of format 1, which do not store them."""
OBJECT_PREFIX = "python object "


def _split_source(name: str) -> tuple[Path, str] | None:
    file, _, attribute = name.rpartition(":")
    if name.endswith(".py"):
        raise InputError(f"Say which object of {name} to use, as {name}:name.")
    return (expand_path(file).resolve(), attribute) if file.endswith(".py") else None


def is_model_file(source: Any) -> bool:
    """Return whether the task `source` is the path of an MJCF file."""
    return isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith(".xml")


def get_source_name(source: Any) -> str:
    """Return the name that config.yaml stores for `source`. Paths are absolute, to resume from anywhere."""
    if isinstance(source, os.PathLike) or is_model_file(source):
        return str(expand_path(source).resolve())
    if not isinstance(source, str):
        return OBJECT_PREFIX + str(getattr(source, "__qualname__", type(source).__qualname__))
    return f"{parts[0]}:{parts[1]}" if (parts := _split_source(source)) else source


def load_object(source: Any, role: str) -> Any:
    """Load the object that `file.py:name` refers to.

    Args:
        source: Such a name. Objects and other names are returned unchanged.
        role: The setting that `source` was given as, for error messages.

    Raises:
        InputError: The file or its attribute does not exist, or `source` is the stored name of an object.
    """
    if isinstance(source, str) and source.startswith(OBJECT_PREFIX):
        raise InputError(
            f"This run's {role} was the {source}, which cannot be stored. Pass it again, as in "
            f"ctrl_rl.resume(directory, {role}=...), or train with file.py:name."
        )
    if not isinstance(source, str) or not (parts := _split_source(source)):
        return source
    file, attribute = parts
    if not file.is_file():
        raise InputError(f"The {role} file {file} does not exist.")
    members = load_file(file).members
    if attribute not in members:
        raise InputError(f"{file} defines no {attribute!r}.{format_suggestion(attribute, members)}")
    return members[attribute]


def load_function(source: Any, role: str, arguments: tuple[str, ...] = ("x",)) -> Any:
    """Load a function, and check its signature.

    Args:
        source: A function, or file.py:name of one.
        role: The setting that `source` was given as, for error messages.
        arguments: Names of the positional arguments that the function must accept.
    """
    if not callable(function := load_object(source, role)):
        raise InputError(f"{role} must be a function, or file.py:name of one, not {function!r}.")
    try:
        with suppress(ValueError):  # a built-in function may have no signature
            inspect.signature(function).bind(*arguments)
    except TypeError:
        raise InputError(f"{role} must be a function of ({', '.join(arguments)}).") from None
    return function


def load_base_task(source: Any) -> Task | None:
    """Return the task as `source` defines it, or None for an MJCF file, which needs settings to be one."""
    if is_model_file(source) and not expand_path(source).is_file():
        raise InputError(f"The robot file {get_source_name(source)} does not exist.")
    return None if is_model_file(source) else make_task(load_object(source, "task"))


def load_task(source: Any, config: TimingConfig) -> Task:
    """Return the task `source`, with the timing, robot and domain randomization settings of `config`."""
    is_format1 = isinstance(config, RunConfig) and config.format_version == 1
    return configure_task(source, load_base_task(source), config, is_format1)


def configure_task(source: Any, base_task: Task | None, config: TimingConfig, is_format1: bool) -> Task:
    """Apply task settings to a loaded task.

    Args:
        source: The task's name or object.
        base_task: The result of `load_base_task(source)`.
        config: The task settings that were set explicitly in it override the task's own.
        is_format1: Whether a System has the default timing of runs of format 1.

    Returns:
        The configured task.
    """
    given = config.model_dump(include=set(TaskConfig.model_fields), exclude_unset=True)
    task = base_task
    if task is None and given.get("command", {}).get("type") == "velocity":
        settings = flatten(given)
        used_keys = settings.keys() - LeggedRobot.unused_settings.keys() - {"episode_seconds"}
        task = LeggedRobot(source, **{key: settings[key] for key in used_keys})
    elif task is None:
        robot_settings = given.get("robot", {})
        task = Robot(source, control_period=config.control_period, vary=given.get("vary"), **robot_settings)
    if is_format1:
        task = task.with_default_timing(FORMAT_1_CONTROL_PERIOD, FORMAT_1_EPISODE_SECONDS)
    return task.with_settings(flatten(given))


def make_env(source: Any) -> Any:
    """Build one env from `source`: a Gymnasium id, a class or a function."""
    return gymnasium.make(source, disable_env_checker=True) if isinstance(source, str) else source()


def load_system(source: Any, control_period: float | None = None) -> System:
    """Load a System, which may have no input.

    Args:
        source: A built-in name, file.py:name, a System, a function that returns one, or a task that has one.
        control_period: In seconds. None keeps the task's.
    """
    return get_system(load_task(source, validate_settings(TimingConfig, {"control_period": control_period})))
