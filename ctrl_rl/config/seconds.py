"""Converting the group `time` to the settings that count env steps."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from ctrl_rl.config.fields import Section
from ctrl_rl.config.reading import Settings, dump_settings, select_settings, validate_settings
from ctrl_rl.config.workflows import TimeConfig, TrainConfig
from ctrl_rl.errors import InputError

MAX_SECONDS = 1e12


class Conversion(NamedTuple):
    """How one setting of the group `time` determines a setting in env steps."""

    step_key: str
    convert: Callable[[float, float], float]
    """Maps the setting's value and the control period, in seconds, to the value of `step_key`."""


CONVERSIONS = {
    "time.total": Conversion("steps", lambda seconds, dt: round(seconds / dt)),
    "time.discount_rate": Conversion("gamma", lambda rate, dt: math.exp(-rate * dt)),
    "time.warmup": Conversion("ddpg.warmup_steps", lambda seconds, dt: round(seconds / dt)),
    "time.noise": Conversion("ddpg.ou_steps", lambda seconds, dt: seconds / dt),
    "time.updates_per_second": Conversion("ddpg.updates_per_step", lambda rate, dt: rate * dt),
    "time.between_evaluations": Conversion(
        "evaluation.every", lambda seconds, dt: max(1, round(seconds / dt))
    ),
}


class _TimeSettings(Section):
    time: TimeConfig = TimeConfig()


def convert_seconds_to_steps(settings: Settings, control_period: float | None) -> Settings:
    """Convert the settings of the group `time`.

    Args:
        settings: Unvalidated values by dotted key. Those of other groups are ignored.
        control_period: In seconds, or None if the task has none.

    Returns:
        The settings in env steps that they determine. Empty without a control period.
    """
    values = dump_settings(validate_settings(_TimeSettings, select_settings(_TimeSettings, settings)))
    converted = {}
    for key, conversion in CONVERSIONS.items():
        if values[key] is None or control_period is None:
            continue
        if values[key] > MAX_SECONDS:
            raise InputError(f"{key} may be at most {MAX_SECONDS:.0e}.")
        converted[conversion.step_key] = conversion.convert(values[key], control_period)
    return converted


def check_time_settings(config: TrainConfig, converted: Settings, unread_keys: Collection[str]) -> None:
    """Raise InputError if a setting of the group `time` was not converted, or was contradicted.

    Args:
        config: Built from `converted`, overridden by the user's settings.
        converted: The result of `convert_seconds_to_steps`.
        unread_keys: Dotted keys of the settings that the run does not read, which are not checked.
    """
    values = dump_settings(config)
    for key, (step_key, _) in CONVERSIONS.items():
        if values[key] is None or key in unread_keys:
            continue
        if step_key not in converted:
            raise InputError(f"{key} needs a control period, and this env states no dt. Set {step_key}.")
        if not math.isclose(values[step_key], converted[step_key]):
            raise InputError(
                f"{key} makes {step_key} {converted[step_key]:g}, not {values[step_key]:g}. Set only one."
            )
