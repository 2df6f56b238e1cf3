"""From the user's settings to a run's config: merge the defaults, validate, and refuse what is not read."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ctrl_rl.config.reading import (
    FORMAT_1_SETTINGS,
    Settings,
    flatten,
    reset_settings,
    select_settings,
    validate_settings,
)
from ctrl_rl.config.seconds import check_time_settings, convert_seconds_to_steps
from ctrl_rl.config.workflows import FORMAT_VERSION, RunConfig, SolveConfig, TrainConfig
from ctrl_rl.errors import InputError
from ctrl_rl.rl.algorithm import Algorithm
from ctrl_rl.rl.registry import ALGORITHMS
from ctrl_rl.runs.tracking import get_sweep_run
from ctrl_rl.tasks.config import TaskConfig
from ctrl_rl.tasks.gym import GymTask
from ctrl_rl.tasks.registry import get_registered_tasks
from ctrl_rl.tasks.task import Task
from ctrl_rl.workflows import unread_settings, user_code
from ctrl_rl.workflows.machine import choose_solver_machine, choose_training_machine
from ctrl_rl.workflows.unread_settings import Reasons, check_given_settings


@dataclass(frozen=True)
class Resolution[ConfigT: RunConfig]:
    """A run's config, and what became of the user's settings."""

    config: ConfigT
    """The settings that the run does not read have their general defaults."""
    unread_keys: frozenset[str]
    """The dotted keys of those settings."""
    ignored_settings: Reasons
    """The optional settings that were given and are not read."""


def _is_format1(given: Settings) -> bool:
    version = str(given.get("format_version", FORMAT_VERSION))
    if version not in ("1", str(FORMAT_VERSION)):
        raise InputError(f"format_version must be from 1 to {FORMAT_VERSION}, got {version}.")
    return version == "1"


def resolve_task(source: Any, base_task: Task | None, given: Settings) -> Task:
    """Apply the user's task settings. This comes first, since the task supplies defaults for the others.

    Args:
        source: The task's name or object.
        base_task: The result of `user_code.load_base_task(source)`.
        given: The user's settings by dotted key. Those that this task does not read are skipped.

    Returns:
        The task of the run.
    """
    is_format1 = _is_format1(given)
    settings = select_settings(TaskConfig, FORMAT_1_SETTINGS | given if is_format1 else given)
    unread = unread_settings.find_unread_task_settings(base_task)
    config = validate_settings(TaskConfig, {key: settings[key] for key in settings if key not in unread})
    return user_code.configure_task(source, base_task, config, is_format1)


def _merge_defaults(given: Settings, task: Task, algorithm_defaults: Mapping[str, Any]) -> Settings:
    # A nominal model may be wrong at the goal too, so the residual action is not attenuated there.
    defaults: Settings = {} if given["solution"] is None else {"lqr.trust": 0}
    for layer in (algorithm_defaults, task.defaults.get("all", {}), task.defaults.get(given["algo"], {})):
        defaults |= flatten(layer)
    if any(key.startswith("hjb.") for key in given):
        defaults.pop("hjb.enabled", None)  # Configuring the loss enables it on a task that disables it.
    if given["phi"] is not None:
        defaults.pop("lyapunov.critic", None)
    if _is_format1(given):
        defaults |= FORMAT_1_SETTINGS
    return defaults


def _get_fixed_settings(task: Task) -> Settings:
    """Return the settings that override the user's. A System's computed timing is stored, to keep it."""
    fixed = task.get_timing_settings() | {"format_version": FORMAT_VERSION}
    if get_sweep_run():
        fixed["wandb"] = True
    return fixed


def _runs_user_torch_code(config: TrainConfig, task: Task) -> bool:
    is_builtin_task = (
        config.task in get_registered_tasks()
        or type(task) is GymTask
        or task.get_defining_settings() is not None
    )
    return not is_builtin_task or config.algo not in ALGORITHMS or bool(config.phi or config.extra_losses)


def resolve_train_config(
    given: Settings, task: Task, algorithm: type[Algorithm], optional_keys: Collection[str]
) -> Resolution[TrainConfig]:
    """Build the config of a training run.

    Args:
        given: The user's settings by dotted key, with a name or None for each of the code roles.
        task: Its defaults override the algorithm's.
        algorithm: Its defaults override the general ones.
        optional_keys: Dotted keys that are ignored, instead of refused, if the run does not read them.

    Returns:
        The config, with its machine settings chosen.

    Raises:
        InputError: A setting is invalid, or the run does not read it.
    """
    defaults = _merge_defaults(given, task, algorithm.defaults)
    converted = convert_seconds_to_steps(defaults | given, task.interface.control_period)
    if task.fixed_envs:
        defaults["envs"] = task.fixed_envs
    merged = defaults | given | {key: value for key, value in converted.items() if given.get(key) is None}
    config = validate_settings(TrainConfig, select_settings(TrainConfig, merged | _get_fixed_settings(task)))

    unread = unread_settings.find_unread_train_settings(config, algorithm, task)
    refusable = unread | unread_settings.find_foreign_settings(TrainConfig, given)
    if not algorithm.learns and config.steps > 0:
        refusable["steps"] = unread_settings.explain_no_learning(config)
        config = config.model_copy(update={"steps": 0})
    ignored = check_given_settings(given, refusable, optional_keys)
    check_time_settings(config, converted, unread)
    if task.fixed_envs and config.envs != task.fixed_envs:
        raise InputError(f"envs is {config.envs}, but this vector env has {task.fixed_envs}.")

    config = reset_settings(config, unread)
    config = choose_training_machine(config, algorithm, _runs_user_torch_code(config, task))
    return Resolution(config, frozenset(unread), ignored)


def resolve_solve_config(
    given: Settings, task: Task, optional_keys: Collection[str]
) -> Resolution[SolveConfig]:
    """Build the config of a solve.

    Args:
        given: The user's settings by dotted key, with a name or None for each of the code roles.
        task: Its defaults override the general ones.
        optional_keys: Dotted keys that are ignored, instead of refused, if the solve does not read them.

    Returns:
        The config, with its machine settings chosen.

    Raises:
        InputError: A setting is invalid, or the solve does not read it.
    """
    merged = _merge_defaults(given, task, {}) | given | _get_fixed_settings(task)
    config = validate_settings(SolveConfig, select_settings(SolveConfig, merged))
    unread = unread_settings.find_unread_solve_settings(config)
    refusable = unread | unread_settings.find_foreign_settings(SolveConfig, given)
    if config.objective == "region" and config.device == "cuda":
        refusable["device"] = "objective region runs on the CPU"
    ignored = check_given_settings(given, refusable, optional_keys)
    return Resolution(choose_solver_machine(reset_settings(config, unread)), frozenset(unread), ignored)
