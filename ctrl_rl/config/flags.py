"""Settings as command-line flags, in the forms that users type and that W&B sweeps write."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_origin

import yaml
from pydantic.fields import FieldInfo

from ctrl_rl.config.reading import FIELDS, OPTIONS, Settings, add_once, flatten, list_fields, read_yaml
from ctrl_rl.config.workflows import COMMAND_CONFIGS, TRAINING_EVALUATION_KEYS
from ctrl_rl.config.yaml_files import parse_yaml
from ctrl_rl.errors import InputError

STRING_LIST_KEYS = {key for key, info in FIELDS.items() if info.annotation == tuple[str, ...]}
UNION_LIST_KEYS = {"robot.pose", "command.max_velocity"}
LIST_KEYS = {key for key, info in FIELDS.items() if get_origin(info.annotation) is tuple} | UNION_LIST_KEYS
BOOLEAN_KEYS = {key for key, info in FIELDS.items() if info.annotation in (bool, bool | None)}
BOOLEAN_WORDS = {"true", "false", "yes", "no", "on", "off", "1", "0", "none", "null"}
UNLISTED_KEYS = {
    "train": ("format_version",),
    "solve": ("format_version", "algo", *TRAINING_EVALUATION_KEYS),
}
"""By command, the settings of its config class that users have no reason to set."""
HELP_WIDTH = 100
FLAG_COLUMN_WIDTH = 32


@dataclass
class _Flag:
    key: str
    words: list[str] = field(default_factory=list)

    def accepts_word(self, word: str) -> bool:
        """Return whether `word` is a value of this flag. Otherwise it is a positional argument."""
        if self.key in BOOLEAN_KEYS:
            return not self.words and word.lower() in BOOLEAN_WORDS
        if not self.words:
            return True
        if self.key == "extra_losses":
            return _is_object_name(word)
        if self.key in STRING_LIST_KEYS:
            return not _is_object_name(word) and not word.lower().endswith((".json", ".xml"))
        return self.key in LIST_KEYS and _is_number(word)

    def parse_settings(self) -> Settings:
        """Return the flag's setting, or those of the group that it gives as a mapping."""
        values = [_parse_value(self.key, word) for word in self.words]
        settings = flatten({self.key: values[0] if len(values) == 1 else values or True})
        if not values and self.key not in BOOLEAN_KEYS:
            raise InputError(f"--{self.key} needs a value.")
        return settings


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def _is_object_name(word: str) -> bool:
    return word.rpartition(":")[0].endswith(".py")


def _parse_value(key: str, word: str) -> Any:
    """Parse null, lists, mappings and options. Other values stay strings, which the config class converts."""
    if word.lower() in ("none", "null"):
        return None
    if not word.startswith(("[", "{")) and not key.startswith(f"{OPTIONS}."):
        return word
    try:
        return parse_yaml(word)
    except (ValueError, yaml.YAMLError) as error:
        problem = getattr(error, "problem", error)
        raise InputError(f"--{key} was given {word!r}, which is no well-formed value: {problem}.") from None


def _pop_task_from_list(flags: Sequence[_Flag]) -> Settings:
    """Take the last word of the last list of names as the task, whose name can have the same form."""
    for flag in reversed(flags):
        if flag.key in STRING_LIST_KEYS and len(flag.words) > 1:
            return {"task": flag.words.pop()}
    return {}


def read_flags(words: Sequence[str], needs_task: bool = False) -> Settings:
    """Parse `--key value`, `--key=value`, `--list 1 2` and a bare `--switch`.

    Args:
        words: The command's arguments. A positional one is the task, or a JSON file of settings.
        needs_task: Whether the task must be among `words`. If so, it may directly follow a list of names.

    Returns:
        The values by dotted key. They are not validated.

    Raises:
        InputError: A flag is unknown, repeated or lacks a value, or there is a second positional argument.
    """
    flags: list[_Flag] = []
    open_flag = None
    settings: Settings = {}
    for word in words:
        if word.startswith("--"):
            name, equals, value = word.removeprefix("--").partition("=")
            key = name if name.startswith(f"{OPTIONS}.") else name.replace("-", "_")
            open_flag = _Flag(key, [value] if equals else [])
            flags.append(open_flag)
        elif open_flag is not None and open_flag.accepts_word(word):
            open_flag.words.append(word)
        elif word.endswith(".json"):  # a sweep's ${args_json_file}
            add_once(settings, flatten(read_yaml(Path(word))))
            open_flag = None
        elif "task" in settings or any(flag.key == "task" for flag in flags):
            raise InputError(f"Unexpected argument {word!r}. Settings are given as --key value.")
        else:
            settings["task"] = word
            open_flag = None
    if needs_task and "task" not in settings and all(flag.key != "task" for flag in flags):
        settings |= _pop_task_from_list(flags)
    for flag in flags:
        add_once(settings, flag.parse_settings())
    return settings


def list_command_fields(command: str) -> dict[str, FieldInfo]:
    """Return the pydantic field of each setting that the help of `command` lists, by dotted key."""
    fields = list_fields(COMMAND_CONFIGS[command])
    return {key: info for key, info in fields.items() if key not in UNLISTED_KEYS.get(command, ())}


def format_flag_help(command: str, positional_name: str) -> str:
    """Format the settings of a command for `--help`.

    Args:
        command: A key of `COMMAND_CONFIGS`.
        positional_name: What the usage line calls the argument that gives the setting `task`.

    Returns:
        A heading, and a paragraph for each setting with its description and general default.
    """
    lines = ["settings (general defaults in brackets; an algorithm, task or run may override them):"]
    for key, info in list_command_fields(command).items():
        default = " ".join(map(str, info.default)) if isinstance(info.default, tuple) else info.default
        has_default = not info.is_required() and default not in (None, "", {})
        name = positional_name if key == "task" else f"--{key.replace('_', '-')}"
        text = f"  {name} ".ljust(FLAG_COLUMN_WIDTH) + f"{info.description}"
        if has_default:
            text += f" [{default}]"
        lines.append(textwrap.fill(text, HELP_WIDTH, subsequent_indent=" " * FLAG_COLUMN_WIDTH))
    return "\n".join(lines)
