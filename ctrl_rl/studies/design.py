"""An experiment file: arms, seeds, and which arms to compare."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from pydantic import BeforeValidator, ConfigDict, Field

from ctrl_rl.config.fields import Many, Number, Section, Whole
from ctrl_rl.config.reading import Settings, flatten, list_stored_keys, merge_settings, read_yaml, validate
from ctrl_rl.errors import InputError, format_suggestion, prefix_errors
from ctrl_rl.studies.grid import expand_grid, format_point_name

MAX_RUNS = 10_000
MAX_DIRECTORY_NAME_BYTES = 200


def _convert_task_list(tasks: Any) -> Any:
    return dict.fromkeys(map(str, tasks)) if isinstance(tasks, list) else tasks


class Comparison(Section):
    """An entry of an experiment's `comparisons`."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    arm: str
    """The arm under test."""
    rival: str
    """The arm that it is compared with."""
    floor: str | None = None
    """A baseline arm that both should beat, such as a controller that learns nothing."""


class TaskEntry(Section):
    """An entry of an experiment's `tasks`."""

    low: Number | None = None
    """The return that is normalized to 0 when tasks are pooled. By default that of the worst run."""
    high: Number | None = None
    """The return that is normalized to 1 when tasks are pooled. By default that of the best run."""
    threshold: Number | None = None
    """The return to which steps and seconds are reported. It overrides the file's."""
    settings: dict[Any, Any] | None = None
    """They override the shared settings, and an arm's settings override them."""


class _ExperimentFile(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    description: str = ""
    seeds: Annotated[tuple[Whole, ...], Field(min_length=1)]
    config: str | None = None
    """A file of settings, which `settings` overrides. Its seed is not used."""
    settings: dict[Any, Any] | None = None
    tasks: Annotated[dict[str, TaskEntry | None], BeforeValidator(_convert_task_list)] = {}
    threshold: Number | None = None
    arms: Annotated[dict[str, dict[Any, Any] | None], Field(min_length=1)]
    comparisons: Annotated[tuple[Comparison, ...], Many] = ()


@dataclass(frozen=True)
class Arm:
    """One configuration of a study, which is run on each seed."""

    name: str
    """Unique in the study. It includes the grid point and the task."""
    settings: Settings
    """All of its settings, by dotted key."""
    shared_keys: frozenset[str] = frozenset()
    """The keys of the settings that other arms are given too. This arm need not read them."""
    grid: str | None = None
    """The name of the grid that it is a point of."""
    family: str | None = None
    """If the file lists `tasks`: its name without the task."""
    task: str | None = None
    """If the file lists `tasks`: its task."""
    threshold: float | None = None
    """The return to which steps and seconds are reported."""

    def get_directory_name(self, seed: int) -> str:
        """Return the name of the directory of its run with `seed`, with unsafe characters percent-encoded."""
        characters = "-".join(self.name.split())
        encoded = "".join(char if char.isalnum() else quote(char, safe="=,+") for char in characters)
        return f"{encoded}-seed{seed}"


@dataclass(frozen=True)
class Design:
    """A validated experiment, with its grids and tasks expanded."""

    arms: list[Arm]
    seeds: tuple[int, ...]
    comparisons: tuple[Comparison, ...] = ()
    """The file's comparisons, once for each task."""
    description: str = ""
    tasks: dict[str, TaskEntry] = field(default_factory=dict)
    pairs: tuple[tuple[str, str], ...] = ()
    """Each compared arm with its rival, then with its floor, by the names in the file."""
    stored_keys: frozenset[str] = frozenset()
    """The keys that come from a run's stored config.yaml. No arm need read them."""


def _check_run_count(run_count: int) -> None:
    if run_count > MAX_RUNS:
        raise InputError(f"an experiment may have at most {MAX_RUNS:,} runs.")


def _expand_arm(name: str, entry: dict[Any, Any]) -> Iterator[Arm]:
    """Yield the arm itself, or one arm for each point of its `grid`."""
    grid = entry.get("grid") or {}
    with prefix_errors(f"arm {name!r}"):
        settings = flatten({key: value for key, value in entry.items() if key != "grid"})
        axes = flatten(grid) if isinstance(grid, dict) else None
        if axes is None or not all(isinstance(values, list) and values for values in axes.values()):
            raise InputError("grid must give each of its settings a list of values.")
    _check_run_count(math.prod(map(len, axes.values())))
    for point in expand_grid(axes):
        yield Arm(format_point_name(name, point), settings | point, grid=name if point else None)


def _append_task(name: str, task: str) -> str:
    return f"{name} on {task}"


def _add_shared_settings(arm: Arm, shared_settings: Settings, threshold: float | None) -> Arm:
    return replace(
        arm,
        settings=shared_settings | arm.settings,
        shared_keys=frozenset(shared_settings.keys() - arm.settings.keys()),
        threshold=threshold,
    )


def _expand_tasks(arms: list[Arm], file: _ExperimentFile, tasks: dict[str, TaskEntry]) -> Iterator[Arm]:
    """Yield each arm with the shared settings, once for each task if the file lists tasks."""
    base_settings = merge_settings(file.config, {}, None)
    base_settings.pop("seed", None)
    shared_settings = base_settings | flatten(file.settings or {})
    if not tasks:
        yield from (_add_shared_settings(arm, shared_settings, file.threshold) for arm in arms)
    for (name, task), arm in product(tasks.items(), arms):
        if "task" in shared_settings | arm.settings:
            raise InputError("with `tasks`, neither `settings` nor an arm may name a task.")
        if task.low is not None and task.high is not None and task.low >= task.high:
            raise InputError(f"task {name!r}: low must be below high, got {task.low:g} and {task.high:g}.")
        task_settings = shared_settings | {"task": name} | flatten(task.settings or {})
        threshold = file.threshold if task.threshold is None else task.threshold
        yield replace(
            _add_shared_settings(arm, task_settings, threshold),
            name=_append_task(arm.name, name),
            grid=None if arm.grid is None else _append_task(arm.grid, name),
            family=arm.name,
            task=name,
        )


def _check_arms(arms: list[Arm], seed: int) -> None:
    directory_names = set()
    for arm in arms:
        if "seed" in arm.settings:
            raise InputError("an experiment takes its seeds from `seeds`, not from a `seed` setting.")
        directory_name = arm.get_directory_name(seed).casefold()  # Some file systems ignore case.
        if directory_name in directory_names:
            raise InputError(f"two arms would have the same directory, {directory_name!r}.")
        if len(directory_name.encode()) > MAX_DIRECTORY_NAME_BYTES:
            raise InputError(f"the name {arm.name!r} is too long for a directory.")
        directory_names.add(directory_name)


def _check_comparisons(comparisons: tuple[Comparison, ...], arm_names: set[str]) -> None:
    for comparison in comparisons:
        for name in (comparison.arm, comparison.rival, comparison.floor):
            if name is not None and name not in arm_names:
                suggestion = format_suggestion(name, arm_names)
                raise InputError(f"a comparison names the unknown arm {name!r}.{suggestion}")


def _expand_comparisons(file: _ExperimentFile) -> tuple[Comparison, ...]:
    if not file.tasks:
        return file.comparisons
    return tuple(
        Comparison(**{role: _append_task(name, task) for role, name in comparison if name is not None})
        for task in file.tasks
        for comparison in file.comparisons
    )


def _build_design(file: _ExperimentFile) -> Design:
    tasks = {name: task or TaskEntry() for name, task in file.tasks.items()}
    file_arms: list[Arm] = []
    for name, entry in file.arms.items():
        file_arms += _expand_arm(name, entry or {})
        _check_run_count(len(file.seeds) * len(file_arms) * max(1, len(tasks)))
    if len(set(file.seeds)) < len(file.seeds):
        raise InputError("a seed is listed twice.")
    arms = list(_expand_tasks(file_arms, file, tasks))
    _check_arms(arms, file.seeds[0])
    _check_comparisons(file.comparisons, {arm.name for arm in file_arms})
    pairs = tuple(
        (comparison.arm, other)
        for comparison in file.comparisons
        for other in (comparison.rival, comparison.floor)
        if other
    )
    explicit_settings = flatten(file.settings or {})
    for task in tasks.values():
        explicit_settings |= flatten(task.settings or {})
    stored_keys = frozenset(list_stored_keys(file.config, explicit_settings))
    return Design(arms, file.seeds, _expand_comparisons(file), file.description, tasks, pairs, stored_keys)


def read_design(path: Path) -> Design:
    """Read and validate the experiment file at `path`. An invalid file raises InputError."""
    content = read_yaml(path)
    with prefix_errors(path):
        return _build_design(validate(_ExperimentFile, content))
