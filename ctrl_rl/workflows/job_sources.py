"""The code that a run uses: naming it for config.yaml, loading it, and tracking its identity."""

import inspect
import os
from collections.abc import Callable
from typing import Any

from ctrl_rl.config.reading import Settings
from ctrl_rl.config.workflows import SOLVE_ALGO, TrainConfig
from ctrl_rl.errors import InputError, format_suggestion
from ctrl_rl.lyapunov.function import StateFunction
from ctrl_rl.lyapunov.source import LyapunovSource
from ctrl_rl.paths import expand_path
from ctrl_rl.rl.algorithm import Algorithm, ExtraLoss
from ctrl_rl.rl.registry import ALGORITHMS
from ctrl_rl.tasks.task import Task
from ctrl_rl.workflows import user_code
from ctrl_rl.workflows.identity.tracker import IdentityTracker
from ctrl_rl.workflows.stored_solution import load_lyapunov_source
from ctrl_rl.workflows.user_modules import unload_files

CODE_ROLES = ("task", "algo", "phi", "extra_losses", "solution")
"""The settings whose values may be Python objects."""
DEFAULT_ALGO = TrainConfig.model_fields["algo"].default

TrackerCache = dict[tuple[str, str], IdentityTracker]
"""By role and the name of the source."""


def load_algorithm(source: Any) -> type[Algorithm]:
    """Return the algorithm class for `source`: a built-in name, file.py:name or a class."""
    algorithm = user_code.load_object(source, "algo")
    if isinstance(algorithm, str):
        if algorithm not in ALGORITHMS:
            names = [*ALGORITHMS, SOLVE_ALGO]
            suggestion = format_suggestion(algorithm, names)
            raise InputError(f"Unknown algo {algorithm!r}; choose from {', '.join(names)}.{suggestion}")
        return ALGORITHMS[algorithm]
    if not (isinstance(algorithm, type) and issubclass(algorithm, Algorithm)):
        raise InputError(f"algo must be a name or a subclass of ctrl_rl.Algorithm, not {algorithm!r}.")
    if inspect.isabstract(algorithm):
        missing_methods = " and ".join(sorted(algorithm.__abstractmethods__))
        raise InputError(f"{algorithm.__name__} must define {missing_methods}.")
    return algorithm


def load_phi(source: Any) -> StateFunction | None:
    """Return the user's Φ for `source`: a function, file.py:name or None."""
    return None if source is None else user_code.load_function(source, "phi")


def load_extra_losses(sources: list[Any]) -> list[ExtraLoss]:
    """Return the loss function for each of `sources`: a function or file.py:name."""
    return [user_code.load_function(source, "extra_losses", ("agent", "batch")) for source in sources]


def load_solution_source(source: Any) -> LyapunovSource | None:
    """Return the source of Φ for `source`: the result of a solve, its run directory, or None."""
    return None if source is None else load_lyapunov_source(user_code.load_object(source, "solution"))


def _name_source(role: str, source: Any) -> str | list[str] | None:
    if source is None:
        return None
    if role == "extra_losses":
        return [user_code.get_source_name(loss) for loss in source]
    if role == "solution" and isinstance(source, str) and not source.startswith(user_code.OBJECT_PREFIX):
        return str(expand_path(source).resolve())
    return user_code.get_source_name(source)


class SourceLoader:
    """Loads the code that a run's settings refer to, while recording what determines its identity.

    Args:
        settings: By dotted key. The values of the `CODE_ROLES` may be Python objects.
        tracker_cache: Shared by the jobs of one study, which then identify each named source once.

    Attributes:
        sources: The name or object of each of the `CODE_ROLES`. That of extra_losses is a list.
        settings: The settings, with each source replaced by the name that config.yaml stores.
        trackers: The identity tracker of each role that has been loaded.
    """

    def __init__(self, settings: Settings, tracker_cache: TrackerCache | None) -> None:
        if not tracker_cache:
            unload_files()  # A file may read something that no hash covers, such as an environment variable.
        task = settings.get("task")
        if task is None:
            raise InputError("No task was given. `ctrl-rl tasks` lists the built-in ones.")
        if isinstance(task, Task) and (defining_settings := task.get_defining_settings()) is not None:
            task.with_settings(
                {key: settings[key] for key in settings.keys() & {"command.type"}}
            )  # may raise
            settings = defining_settings | settings
            task = task.model_file
        if isinstance(task, os.PathLike):
            task = user_code.get_source_name(task)
        losses = settings.get("extra_losses") or []
        self.sources = {role: settings.get(role) for role in CODE_ROLES} | {
            "task": task,
            "algo": settings.get("algo", DEFAULT_ALGO),
            "extra_losses": list(losses) if isinstance(losses, list | tuple) else [losses],
        }
        self.settings = settings | {role: _name_source(role, source) for role, source in self.sources.items()}
        self.trackers: dict[str, IdentityTracker] = {}
        self._cache = {} if tracker_cache is None else tracker_cache

    def load_role[Loaded](self, role: str, load: Callable[[Any], Loaded]) -> Loaded:
        """Return `load(source)` for the source of `role`, and record the files that it reads."""
        tracker = IdentityTracker(role, self.sources[role])
        loaded = load(self.sources[role])
        key = (role, str(self.settings[role]))
        if key not in self._cache:
            tracker.identify(loaded)
            self._cache[key] = tracker
        self.trackers[role] = self._cache[key]
        return loaded

    def finish_loading(self) -> dict[str, IdentityTracker]:
        """Return the trackers, which from now on record the files that the run itself reads."""
        for tracker in self.trackers.values():
            tracker.restart_recording()
        return self.trackers
