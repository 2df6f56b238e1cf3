"""A sweep file in W&B's format."""

import os
import re
import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import ConfigDict, Field, model_validator

from ctrl_rl.config.fields import Count, Number, Section
from ctrl_rl.config.flags import read_flags
from ctrl_rl.config.reading import Settings, flatten, list_stored_keys, merge_settings, read_yaml, validate
from ctrl_rl.errors import InputError, prefix_errors
from ctrl_rl.studies.design import MAX_RUNS
from ctrl_rl.studies.grid import expand_grid
from ctrl_rl.studies.search_space import Parameter, read_parameters

SUBCOMMANDS = ("train", "solve")
ARGUMENT_MACROS = ("${args}", "${args_no_equals}", "${args_json_file}")
"""The forms in which W&B can pass a trial's parameters to ctrl-rl."""
ENVIRONMENT_MACRO = re.compile(r"\$\{envvar:([A-Z0-9_]*)\}")
MAX_BRACKETS = 100
"""As in W&B."""


class Metric(Section):
    """The quantity that a sweep optimizes."""

    name: str
    """A column of metrics.csv, or a key of summary.json."""
    goal: Literal["minimize", "maximize"] = "minimize"
    """The direction in which it improves."""
    target: Number | None = None
    """No new trial starts once a finished trial has reached this value."""
    impute: Any = None
    """Only W&B reads it. A local search treats a failed trial as the worst."""

    def convert_to_loss(self, value: float) -> float:
        """Return `value` with the sign for which lower is better."""
        return -value if self.goal == "maximize" else value

    def reaches_target(self, value: float) -> bool:
        """Return whether there is a target, and `value` is at least as good."""
        return self.target is not None and self.convert_to_loss(value) <= self.convert_to_loss(self.target)


class Hyperband(Section):
    """A sweep's `early_terminate`. An iteration is one logged value of the metric."""

    type: Literal["hyperband"]
    """The only algorithm that W&B has."""
    min_iter: Count | None = None
    """The first bracket. Each later one is `eta` times the previous."""
    max_iter: Count | None = None
    """The brackets are this divided by `eta`, `eta`², and so on."""
    s: Count | None = None
    """The number of brackets below `max_iter`."""
    eta: Annotated[Number, Field(gt=1)] = 3.0
    """The ratio of successive brackets. At each, the best 1 / `eta` of the trials continue."""
    strict: bool = False
    """Compare a trial's latest value at a bracket, and not its best value so far."""

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if (self.min_iter is None) == (self.max_iter is None):
            raise ValueError("give exactly one of min_iter and max_iter")
        if self.max_iter is not None and self.s is None:
            raise ValueError("max_iter needs s, the number of brackets")
        if not self.list_brackets():
            raise ValueError(f"max_iter={self.max_iter} is below eta={self.eta:g}, which leaves no bracket")
        return self

    def list_brackets(self) -> list[int]:
        """Return the iteration counts at which a trial may be pruned, in ascending order."""
        brackets = set()
        if self.min_iter is not None:
            bracket = float(self.min_iter)
            for _ in range(MAX_BRACKETS):
                brackets.add(int(bracket))
                bracket = min(bracket * self.eta, sys.maxsize)
        elif self.max_iter is not None and self.s is not None:
            bracket = float(self.max_iter)
            for _ in range(min(self.s, MAX_BRACKETS)):
                bracket /= self.eta
                brackets.add(int(bracket))
        return sorted(brackets - {0})


class SweepFile(Section):
    """The content of a sweep file."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    method: Literal["grid", "random", "bayes"]
    """How the trials' parameters are chosen."""
    parameters: Annotated[dict[str, Any], Field(min_length=1)]
    """The distribution of each searched setting, by dotted or nested key."""
    metric: Metric = Metric(name="return_mean", goal="maximize")
    """What ranks the trials."""
    early_terminate: Hyperband | None = None
    """When trials are pruned. By default none is."""
    command: tuple[Any, ...] = ()
    """The command line of a trial, with W&B's macros. It gives the settings that are not searched."""
    program: str | None = None
    """The value of `${program}` in `command`."""
    run_cap: Count | None = None
    """The number of trials."""
    description: str | None = None
    """Shown in the report."""
    project: str | None = None
    """The W&B project."""
    # Only W&B reads these.
    name: Any = None
    entity: Any = None
    controller: Any = None
    scheduler: Any = None

    @model_validator(mode="after")
    def _check_pruning_has_metric(self) -> Self:
        if self.early_terminate is not None and "metric" not in self.model_fields_set:
            raise ValueError("early_terminate needs a metric, such as {name: eval_return, goal: maximize}")
        return self

    @cached_property
    def space(self) -> dict[str, Parameter]:
        """The distribution of each parameter, by its dotted name as the file spells it."""
        return dict(read_parameters(self.parameters))

    def sample_point(self, seed: int, trial_index: int) -> Settings:
        """Return the parameters of a random search's trial. They depend only on `seed` and `trial_index`."""
        generator = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(trial_index,)))
        return {name: parameter.sample_value(generator) for name, parameter in self.space.items()}

    def iterate_grid(self) -> Iterator[Settings]:
        """Return the points of a grid search. A parameter that has no grid raises InputError."""
        axes = {}
        for name, parameter in self.space.items():
            values = parameter.list_grid_values()
            if not values:
                raise InputError(f"A grid needs `values` for {name!r}. Give those, or use method random.")
            check_trial_count(len(values))
            if parameter.probabilities and self.method == "grid":
                raise InputError(f"A grid takes no probabilities, which {name!r} has.")
            axes[name] = values
        return expand_grid(axes)

    def get_fixed_settings(self) -> Settings:
        """Return the settings that `command` gives to every trial, with those of its `--config` file."""
        config_file, flags = self._parse_command()
        algo: Settings = {"algo": "hjb"} if self._get_subcommand() == "solve" else {}
        return algo | merge_settings(config_file, flags, None)

    def list_stored_keys(self) -> frozenset[str]:
        """Return the keys that come from a run's stored config.yaml. No trial need read them."""
        config_file, flags = self._parse_command()
        return frozenset(list_stored_keys(config_file, flags | flatten(dict.fromkeys(self.space))))

    def check_command_is_local(self) -> None:
        """Refuse a command that does more than call ctrl-rl, since a local search does not execute it."""
        words = self._expand_command()
        if words and self._get_subcommand() is None:
            raise InputError("command must call `ctrl-rl train` or `ctrl-rl solve`. Others need --wandb.")
        for word in takewhile(lambda word: word not in SUBCOMMANDS, words):
            if re.match(r"\w+=", word):
                raise InputError(f"command sets {word}, which a local search does not. Export it instead.")

    def _get_subcommand(self) -> str | None:
        return next((word for word in self._expand_command() if word in SUBCOMMANDS), None)

    def _parse_command(self) -> tuple[str | None, Settings]:
        """Return the command's `--config` file, and the settings of its flags."""
        subcommand = self._get_subcommand()
        if subcommand is None:
            return None, {}
        words = self._expand_command()
        arguments = words[words.index(subcommand) + 1 :]
        if macros := [word for word in arguments if "${" in word and word not in ARGUMENT_MACROS]:
            raise InputError(f"command: {macros[0]} cannot be used. Pass the parameters as ${{args}}.")
        if not set(arguments) & set(ARGUMENT_MACROS):
            raise InputError("command has no ${args}, so W&B would not pass the parameters to any trial.")
        parser = ArgumentParser(add_help=False, allow_abbrev=False)
        for flag in ("--out", "--config"):
            parser.add_argument(flag, nargs="?")
        options, setting_words = parser.parse_known_args(arguments)
        flags = read_flags([word for word in setting_words if word not in ARGUMENT_MACROS])
        if repeated_keys := flags.keys() & flatten(dict.fromkeys(self.space)).keys():
            raise InputError(f"{min(repeated_keys)!r} is set twice: as a parameter, and in the command.")
        return None if options.config in ARGUMENT_MACROS else options.config, flags

    def _expand_command(self) -> list[str]:
        """Substitute ${program} and each ${envvar:NAME}, as W&B's agent does."""

        def get_variable(match: re.Match[str]) -> str:
            if match[1] not in os.environ:
                raise InputError(f"command has {match[0]}, but {match[1]} is not set.")
            return os.environ[match[1]]

        words = [ENVIRONMENT_MACRO.sub(get_variable, str(word)) for word in self.command]
        return [(self.program or word) if word == "${program}" else word for word in words]


def check_trial_count(trial_count: int) -> None:
    """Raise InputError if `trial_count` exceeds `MAX_RUNS`."""
    if trial_count > MAX_RUNS:
        raise InputError(f"A sweep may have at most {MAX_RUNS:,} runs.")


def read_sweep(file: Path) -> SweepFile:
    """Read and validate the sweep file `file`. An invalid one raises InputError."""
    content = read_yaml(file)
    with prefix_errors(file):
        sweep_file = validate(SweepFile, content)
        flatten(dict.fromkeys(sweep_file.space))  # It refuses unknown settings.
        sweep_file.get_fixed_settings()
    return sweep_file
