"""From what a user names or passes to a Task."""

from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import gymnasium

from ctrl_rl.dynamics.system import System
from ctrl_rl.errors import InputError, format_suggestion
from ctrl_rl.tasks.gym import GymTask, make_env_copier
from ctrl_rl.tasks.gym_structure import ENV_TYPES as ENV_TYPES
from ctrl_rl.tasks.ode import SystemTask
from ctrl_rl.tasks.task import Task


def get_registered_tasks() -> Mapping[str, EntryPoint]:
    """Return the entry points of the group `ctrl_rl.tasks`, by task name."""
    return {entry.name: entry for entry in entry_points(group="ctrl_rl.tasks")}


def _make_named_task(name: str) -> Task:
    if name in (registered := get_registered_tasks()):
        return make_task(registered[name].load())
    try:
        sample = gymnasium.make(name)
    except gymnasium.error.UnregisteredEnv:
        hint = format_suggestion(name, [*registered, *gymnasium.registry])
        raise InputError(f"Unknown task {name!r}.{hint} `ctrl-rl tasks` lists the built-in ones.") from None
    except Exception as error:
        raise InputError(f"Gymnasium cannot make {name!r}: {error}") from error
    return GymTask(lambda: gymnasium.make(name, disable_env_checker=True), sample)


def make_task(source: Any) -> Task:
    """Return the Task for `source`.

    Args:
        source: A name, a Task, a System, a Gymnasium env, or a class or function that builds one of those.

    Raises:
        InputError: `source` is none of those, or building it fails.
    """
    if isinstance(source, str):
        return _make_named_task(source)
    if isinstance(source, ENV_TYPES):
        copy_env = make_env_copier(source)
        return GymTask(copy_env, copy_env())
    try:
        built = source() if callable(source) else source
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Building the task, with no arguments, failed with {error!r}.") from error
    if isinstance(built, ENV_TYPES):
        return GymTask(source, built)
    if isinstance(built, System):
        return SystemTask(built)
    if isinstance(built, Task):
        return built
    raise InputError(f"A task must be a Gymnasium env, a System or a Task, not {type(built).__name__}.")


def describe_tasks() -> list[dict[str, Any]]:
    """Return a table row for each registered task."""
    rows = []
    for name, entry in sorted(get_registered_tasks().items(), key=lambda item: item[0].lower()):
        task = make_task(entry.load())
        interface = task.interface.as_deployed()
        rows.append(
            {
                "task": name,
                "observations": interface.observation_size,
                "actions": interface.action_size,
                "period (s)": round(task.dt, 9),
                "episode steps": task.episode_steps,
                "base action": "yes" if interface.action_size and task.equilibrium() else "no",
                "solvable": "yes" if task.has_equations else "no",
            }
        )
    return rows
