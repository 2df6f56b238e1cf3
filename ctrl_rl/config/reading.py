"""Normalizing, merging and validating settings."""

import logging
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from ctrl_rl.config.fields import Section
from ctrl_rl.config.workflows import (
    COMMAND_CONFIGS,
    FORMAT_VERSION,
    SOLVE_ALGO,
    RunConfig,
    SolveConfig,
    TrainConfig,
)
from ctrl_rl.config.yaml_files import read_mapping
from ctrl_rl.errors import InputError, check_format, format_suggestion, prefix_errors
from ctrl_rl.paths import PathLike, expand_path

OPTIONS = "options"
"""The group whose keys users choose."""

Settings = dict[str, Any]
"""Values by dotted key. A later layer overrides an earlier one with `|`."""

ConfigSource = PathLike | Mapping[str, Any] | None
"""The argument `config` of a workflow: a YAML file, a mapping of settings, or None."""

FORMAT_1_SETTINGS: Settings = {"robot.delay_compensation": False}
"""The values in runs of format 1 of those settings that it lacks and whose default has changed."""
FIRST_STORED_KEYS = ("format_version", "task", "algo", "seed", "device", "threads", "compile", "wandb")
FORMAT_1_FIRST_STORED_KEYS = (
    "format_version",
    "task",
    "algo",
    "method",
    "steps",
    "seed",
    "device",
    "threads",
)
FORMAT_1_OPTIONAL_KEYS = ("objective", "simulator")
"""Later runs of format 1 have these among their first keys."""
LAST_STORED_KEY = "evaluation.max_steps"
"""Every stored config.yaml ends with this setting, so a file without it is truncated."""

logger = logging.getLogger("ctrl_rl")


def list_fields(config_class: type[BaseModel]) -> dict[str, FieldInfo]:
    """List the settings of a config class.

    Args:
        config_class: A workflow's or a component's config class.

    Returns:
        The pydantic field of each setting, by dotted key, with the ungrouped settings first.
    """
    ungrouped = {}
    grouped: dict[str, FieldInfo] = {}
    for name, field in config_class.model_fields.items():
        if isinstance(field.default, Section):
            grouped |= {f"{name}.{key}": leaf for key, leaf in list_fields(type(field.default)).items()}
        else:
            ungrouped[name] = field
    first = {key: ungrouped[key] for key in FIRST_STORED_KEYS if key in ungrouped}
    return first | ungrouped | grouped


FIELDS = {
    key: field
    for config_class in COMMAND_CONFIGS.values()
    for key, field in list_fields(config_class).items()
}
"""The settings of all commands, by dotted key."""
SECTIONS = {key.partition(".")[0] for key in FIELDS if "." in key}


def get_group(key: str) -> str:
    """Return the group of a dotted key, or the key itself if it has no group."""
    return key.partition(".")[0]


def add_once(settings: Settings, entries: Settings) -> None:
    """Add `entries` to `settings` in place, and raise InputError if a key is in both."""
    if repeated := settings.keys() & entries.keys():
        raise InputError(f"{min(repeated)!r} is set twice.")
    settings.update(entries)


def flatten(settings: Mapping[Any, Any], prefix: str = "") -> Settings:
    """Normalize nested, dotted and hyphenated keys to dotted keys with underscores.

    Args:
        settings: Settings in any of those forms.
        prefix: The group that holds `settings`, with a trailing dot.

    Returns:
        The values by dotted key. They are not validated.

    Raises:
        InputError: A key is repeated, or is a setting of no command.
    """
    flat: Settings = {}
    for name, value in settings.items():
        key = prefix + str(name).replace("-", "_")
        if key == OPTIONS and isinstance(value, Mapping):
            entries = {f"{OPTIONS}.{option}": entry for option, entry in value.items()}
        elif key.startswith(f"{OPTIONS}."):
            entries = {str(name): value}
        elif key == OPTIONS:
            raise InputError(f"options must hold `name: value` pairs, not {value!r}.")
        elif key in FIELDS:
            entries = {key: value}
        elif key not in SECTIONS:
            same_leaf = [known for known in FIELDS if known.endswith(f".{key}")]
            suggestion = format_suggestion(key, same_leaf) or format_suggestion(key, FIELDS)
            raise InputError(f"Unknown setting {key!r}.{suggestion}")
        elif value is None or isinstance(value, Mapping):
            entries = flatten(value or {}, f"{key}.")
        else:
            raise InputError(f"{key!r} is a group of settings, and cannot be {value!r}.")
        add_once(flat, entries)
    return flat


def _get_keys(model: type[BaseModel], location: tuple[int | str, ...]) -> list[str]:
    """Return the keys of the section that holds `location`."""
    section = getattr(model.model_fields.get(str(location[0])), "default", None)
    return list((type(section) if isinstance(section, Section) else model).model_fields)


def validate[Model: BaseModel](model: type[Model], values: Mapping[str, Any]) -> Model:
    """Build a pydantic model from nested values.

    Args:
        model: The model's class.
        values: The values by field name.

    Returns:
        The validated model.

    Raises:
        InputError: It names each invalid, missing or unknown key.
    """
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"]))
            message = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                hint = format_suggestion(key.rpartition(".")[2], _get_keys(model, problem["loc"]))
                problems.append(f"Unknown key {key!r}.{hint}")
            elif problem["type"] == "missing":
                problems.append(f"{key!r} is missing.")
            else:
                problems.append(f"{key}: {message} (got {problem['input']!r})." if key else f"{message}.")
        raise InputError(" ".join(problems)) from None


def select_settings(config_class: type[BaseModel], settings: Settings) -> Settings:
    """Return those of the dotted `settings` that `config_class` has."""
    return {key: value for key, value in settings.items() if get_group(key) in config_class.model_fields}


def explain_foreign_setting(key: str, config_class: type[BaseModel]) -> str:
    """Return why `config_class` has no setting `key`, as a clause that names the commands that have it."""
    owners = [name for name, other in COMMAND_CONFIGS.items() if get_group(key) in other.model_fields]
    command = next(
        (name for name, other in COMMAND_CONFIGS.items() if other is config_class), "this function"
    )
    return f"it is a setting of {' and '.join(owners)}, not of {command}"


def format_unread_setting(key: str, reason: str) -> str:
    """Return the error message for the setting `key`, which would have no effect because of `reason`."""
    return f"{key} would have no effect: {reason}."


def validate_settings[ConfigT: Section](config_class: type[ConfigT], settings: Settings) -> ConfigT:
    """Build a config from dotted settings.

    Args:
        config_class: The class to build.
        settings: Values by dotted key, as `flatten` returns them.

    Returns:
        The validated config, with defaults for the settings that were not given.

    Raises:
        InputError: A value is invalid, or a setting belongs to another command.
    """
    if str(settings.get("format_version")) == "1":
        settings = select_settings(config_class, FORMAT_1_SETTINGS) | settings
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        group, dot, name = key.partition(".")
        if group not in config_class.model_fields:
            raise InputError(format_unread_setting(key, explain_foreign_setting(key, config_class)))
        if dot:
            nested.setdefault(group, {})[name] = value
        else:
            nested[key] = value
    return validate(config_class, nested)


def get_config_class(settings: Settings) -> type[TrainConfig | SolveConfig]:
    """Return the config class of the workflow that `settings` select by their `algo`."""
    return SolveConfig if settings.get("algo") == SOLVE_ALGO else TrainConfig


def build_config(settings: Settings) -> TrainConfig | SolveConfig:
    """Build a run's config from dotted settings, without the defaults of its algorithm or task."""
    return validate_settings(get_config_class(settings), settings)


def build_stored_config(settings: Settings) -> TrainConfig | SolveConfig:
    """Build a run's config from its stored settings, which in format 1 include those of other commands."""
    return build_config(select_settings(get_config_class(settings), settings))


def override_config[ConfigT: Section](config: ConfigT, settings: Settings) -> ConfigT:
    """Return a validated copy of `config` with the dotted `settings` applied."""
    return validate_settings(type(config), dump_settings(config) | settings)


def reset_settings[ConfigT: Section](config: ConfigT, keys: Collection[str]) -> ConfigT:
    """Return a copy of `config` in which the settings with the dotted `keys` have their general defaults."""
    updates = {}
    for name, field in type(config).model_fields.items():
        member_keys = [key.partition(".")[2] for key in keys if get_group(key) == name]
        if member_keys and isinstance(field.default, Section):
            updates[name] = reset_settings(getattr(config, name), member_keys)
        elif member_keys:
            updates[name] = field.get_default()
    return config.model_copy(update=updates)


def dump_settings(config: Section) -> Settings:
    """Return every setting of `config` by its dotted key, as JSON values."""
    return flatten(config.model_dump(mode="json"))


def dump_stored_config(config: RunConfig, unread_keys: Collection[str] = ()) -> dict[str, Any]:
    """Return the content of config.yaml.

    Args:
        config: The run's config.
        unread_keys: Dotted keys of the settings to omit.

    Returns:
        JSON values with groups as dicts, from the `FIRST_STORED_KEYS` to the `LAST_STORED_KEY`.
    """
    values = config.model_dump(mode="json")
    content: dict[str, Any] = {}
    for key in list_fields(type(config)):
        if key in unread_keys:
            continue
        group, dot, name = key.partition(".")
        if dot:
            content.setdefault(group, {})[name] = values[group][name]
        else:
            content[key] = values[key]
    last_group = get_group(LAST_STORED_KEY)
    content[last_group] = content.pop(last_group)
    return content


def config_to_yaml(config: RunConfig, unread_keys: Collection[str] = ()) -> str:
    """Return the text of config.yaml for `config`, without the settings with the dotted `unread_keys`."""
    return yaml.safe_dump(dump_stored_config(config, unread_keys), sort_keys=False, allow_unicode=True)


def read_yaml(path: Path) -> dict[str, Any]:
    """Read the experiment, sweep or other file at `path`, in which `format_version` selects no defaults."""
    content = read_mapping(path)
    check_format(path, content.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
    return content


def _is_complete(path: Path, content: Mapping[str, Any]) -> bool:
    """Return whether a stored config has its last setting, with all its digits."""
    section, name = LAST_STORED_KEY.split(".")
    value = content[section].get(name) if isinstance(content.get(section), dict) else None
    ends_with_newline = path.read_bytes().rstrip(b"\0").endswith((b"\n", b"\r"))
    return value is not None and (ends_with_newline or value == FIELDS[LAST_STORED_KEY].default)


def _begins_like_stored_config(content: Mapping[str, Any]) -> bool:
    keys = tuple(key for key in content if key not in FORMAT_1_OPTIONAL_KEYS)
    return bool(keys) and any(
        keys[: len(first_keys)] == first_keys[: len(keys)]
        for first_keys in (FIRST_STORED_KEYS, FORMAT_1_FIRST_STORED_KEYS)
    )


def read_config_file(path: Path) -> dict[str, Any]:
    """Read the settings file at `path`, and raise InputError if it is a truncated config.yaml of a run."""
    content = read_mapping(path)
    check_format(path, content.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
    if _begins_like_stored_config(content) and not _is_complete(path, content):
        raise InputError(
            f"{path} is truncated: a stored config ends with a line for {LAST_STORED_KEY}. If the rest was "
            "deleted on purpose, delete its format_version line too."
        )
    return content


def read_stored_config(path: Path) -> dict[str, Any]:
    """Read a run's config.yaml at `path`, and raise InputError unless it is complete."""
    content = read_mapping(path)
    version = content.get("format_version", 1)
    check_format(path, version, FORMAT_VERSION)
    with prefix_errors(path):
        flatten(content)  # A foreign file is reported by its first unknown key.
    if not _is_complete(path, content):
        raise InputError(
            f"{path} is truncated or is no run's: it must end with a line for {LAST_STORED_KEY}."
        )
    return content | {"format_version": int(version)}


def warn_of_ignored_wandb(settings: Settings, origin: object) -> None:
    """Log a warning if `settings`, which come from the file or arm `origin`, try to enable W&B."""
    if str(settings.get("wandb", False)).lower() not in ("false", "no", "off", "0", "none"):
        logger.warning("wandb in %s is ignored. Pass --wandb, or wandb=True, to log to W&B.", origin)


def read_base_settings(config: ConfigSource) -> Settings:
    """Return the settings of a call's argument `config`, by dotted key."""
    if isinstance(config, str | os.PathLike):
        return flatten(read_config_file(expand_path(config)))
    return flatten(config or {})


def _is_stored_config(settings: Settings) -> bool:
    return "format_version" in settings and LAST_STORED_KEY in settings


def list_stored_keys(config: ConfigSource, settings: Mapping[str, Any]) -> set[str]:
    """List the settings that a call inherits from an earlier run, and that the new run need not read.

    Args:
        config: The call's config file or mapping.
        settings: The settings that override it.

    Returns:
        The dotted keys of `config` that are not overridden, if it is a run's config.yaml. Otherwise none.
    """
    base = read_base_settings(config)
    return base.keys() - flatten(settings).keys() if _is_stored_config(base) else set()


def merge_settings(config: ConfigSource, settings: Mapping[str, Any], task: Any) -> Settings:
    """Merge a call's keyword arguments over its config.

    Args:
        config: A config file, a mapping or None. Its `wandb` is ignored, so that it cannot start an upload.
        settings: The keyword arguments.
        task: The task argument, or None to use the config's.

    Returns:
        The values by dotted key. They are not validated.
    """
    base = read_base_settings(config)
    given = flatten(settings if task is None else {**settings, "task": task})
    if "wandb" not in given:
        warn_of_ignored_wandb(base, "the config")
    base.pop("wandb", None)
    changes_algo = given.get("algo", base.get("algo")) != base.get("algo")
    if changes_algo and _is_stored_config(base) and base.get("steps") == 0:
        del base["steps"]  # The stored algorithm does not learn, so 0 was not the user's choice.
    return base | given
