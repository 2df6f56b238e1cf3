"""The identity of a run's task, algorithm, Φ, losses and solution: all that determines what they do."""

import copy
import json
import random
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ctrl_rl.dynamics.system import System
from ctrl_rl.lyapunov.source import LyapunovSource
from ctrl_rl.runs.relocation import split_source_name
from ctrl_rl.tasks.gym import GymTask
from ctrl_rl.tasks.ode import SystemTask
from ctrl_rl.tasks.registry import get_registered_tasks
from ctrl_rl.tasks.task import Task
from ctrl_rl.workflows import user_code
from ctrl_rl.workflows.identity.file_reads import ReadRecorder, hash_file
from ctrl_rl.workflows.identity.object_hashes import ENV_TYPES, find_changed_keys, hash_objects
from ctrl_rl.workflows.identity.value_hashes import compile_model, hash_text
from ctrl_rl.workflows.user_modules import load_file

BUILTIN_PACKAGE = "ctrl_envs."
RESET_COUNT = 3
PROBE_COUNT = 8
PROBE_TOLERANCE = 1e-5


@dataclass
class Identity:
    """The hashes that identify one role's code. JSON values only, to be stored and sent to workers."""

    values: dict[str, str] = field(default_factory=dict)
    """The result of `hash_objects`."""
    state_keys: list[str] = field(default_factory=list)
    """Keys of `values` that change in use, such as counters. They and their children are not compared."""
    source_files: dict[str, str | None] = field(default_factory=dict)
    """Hashes of the whole file of `file.py:name` and of the user's modules that it imports."""
    data_files: dict[str, str] = field(default_factory=dict)
    """Hashes of the files that the user's code read, by absolute path."""
    probe_outputs: list[float] = field(default_factory=list)
    """A System's dynamics and cost at fixed points. They cover what cannot be inspected, such as C code."""

    @property
    def digest(self) -> str:
        """A summary that leaves out paths and state."""
        values = {key: self.values[key] for key in _exclude_state(self.values, self.state_keys)}
        parts = [values, self.source_files, sorted(self.data_files.values())]
        return hash_text(json.dumps(parts, sort_keys=True))

    def find_difference(
        self, current: Identity, locate_file: Callable[[Path], Path] = Path, compares_sources: bool = True
    ) -> str | None:
        """Name something that differs in `current`, or return None.

        Args:
            current: The identity of the code as it is now.
            locate_file: Maps the recorded path of a data file to its present one.
            compares_sources: Also count edits to the source files that the object does not reach.
        """
        common_keys = {key: digest for key, digest in self.values.items() if key in current.values}
        for key in _exclude_state(common_keys, self.state_keys + current.state_keys):
            if self.values[key] != current.values[key]:
                return _format_key(key)
        for path, digest in self.data_files.items():
            name = Path(path).name
            hashes = [value for other, value in current.data_files.items() if Path(other).name == name]
            # A file that is only read during a run has not been read by `current` yet.
            if digest not in (hashes or [hash_file(locate_file(Path(path))) or digest]):
                return f"the data file {name}"
        for name, source_hash in self.source_files.items() if compares_sources else ():
            if current.source_files.get(name, source_hash) != source_hash:
                return name
        if (
            self.probe_outputs
            and current.probe_outputs
            and not _are_close(self.probe_outputs, current.probe_outputs)
        ):
            return "the output of its dynamics or cost"
        return None


def _format_key(key: str) -> str:
    """Shorten a key of `hash_objects` to the names that the user wrote."""
    owner, is_model, _ = key.partition(".<MuJoCo")
    name = re.sub(r"\.<(code|class|function|wrapped)[^>]*>", "", owner)
    return f"the MuJoCo model of {name}" if is_model else name


def _exclude_state(values: dict[str, str], state_keys: list[str]) -> list[str]:
    prefixes = tuple(key + separator for key in state_keys for separator in ".[")
    return [key for key in values if not f"{key}.".startswith(prefixes)]


def _are_close(first: list[float], second: list[float]) -> bool:
    tolerance = PROBE_TOLERANCE * np.median(np.abs(first))
    return len(first) == len(second) and np.allclose(first, second, PROBE_TOLERANCE, tolerance)


@contextmanager
def _seed_global_generators() -> Iterator[None]:
    """Make user code that draws from them repeatable, and restore their states afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _probe_system(system: System) -> list[float]:
    generator = random.Random(0)

    def sample_uniform(low: Any, high: Any) -> torch.Tensor:
        fractions = np.array([[generator.random() for _ in low] for _ in range(PROBE_COUNT)])
        return torch.tensor(low + fractions * (high - low))

    input_low = np.maximum(system.input_bounds[0], system.trim - 1)
    input_high = np.minimum(system.input_bounds[1], system.trim + 1)
    states = sample_uniform(*system.domain)
    inputs = sample_uniform(input_low, input_high)
    with _seed_global_generators():
        outputs = [system.dynamics(states, inputs).ravel(), system.state_cost(states)]
    return list(torch.cat(outputs).nan_to_num(0, 0, 0).tolist())


def _is_builtin(role: str, source: Any) -> bool:
    if not isinstance(source, str):
        return source is None or (isinstance(source, list) and not source)
    if role == "task" and source in (tasks := get_registered_tasks()):
        return tasks[source].module.startswith(BUILTIN_PACKAGE)
    return user_code.is_model_file(source) or (role == "algo" and ":" not in source)


class IdentityTracker:
    """Computes the identity of one role's source, and completes it with what a run shows."""

    def __init__(self, role: str, source: Any) -> None:
        """`source` is a name or an object, or a list of them for extra_losses."""
        self.identity = Identity()
        self._role = role
        self._source = source
        # Recording slows the interpreter slightly, so runs without user code do not start it.
        self._recorder = None if _is_builtin(role, source) else ReadRecorder()
        self._objects: dict[str, Any] = {}
        self._includes_env_state = False
        self._initial_values: dict[str, str] = {}

    def identify(self, loaded: Any = None) -> Identity:
        """Compute `identity`. `loaded` is the result of `load_base_task`, or the Solution."""
        if isinstance(loaded, LyapunovSource):
            self._add_objects({self._role: loaded})
        elif self._role == "task":
            self._identify_task(loaded)
        elif isinstance(self._source, list):
            self._add_objects({self._role: [self._load_source(source) for source in self._source]})
        else:
            self._add_objects({self._role: [] if self._source is None else self._load_source(self._source)})
        self._initial_values = self._hash_objects()
        self.update_data_files()
        return self.identity

    def update_data_files(self) -> bool:
        """Add the files that the user's code has read meanwhile. Return whether there were any."""
        hashes = self._recorder.get_hashes() if self._recorder else {}
        has_new_files = not hashes.keys() <= self.identity.data_files.keys()
        self.identity.data_files = hashes | self.identity.data_files
        return has_new_files

    def restart_recording(self) -> None:
        """Forget the files that were read since `identify`, which belong to the other roles."""
        if self._recorder:
            self._recorder = ReadRecorder()

    def update_state_keys(self) -> bool:
        """Mark what has changed since `identify` as state. Return whether anything has."""
        return self._mark_state(self._initial_values, self._hash_objects())

    def _hash_objects(self) -> dict[str, str]:
        return hash_objects(self._objects, self._includes_env_state)

    def _mark_state(self, before: dict[str, str], after: dict[str, str]) -> bool:
        changed_keys = find_changed_keys(before, after)
        self.identity.state_keys = sorted(changed_keys.union(self.identity.state_keys))
        return bool(changed_keys)

    def _add_objects(self, roots: dict[str, Any]) -> None:
        self._objects |= roots
        self.identity.values |= hash_objects(roots)

    def _load_source(self, source: Any) -> Any:
        """Return the object that `source` names, and record the files that it comes from."""
        loaded = user_code.load_object(source, self._role)
        file = split_source_name(user_code.get_source_name(source))[0] if isinstance(source, str) else None
        if file is not None:
            loaded_file = load_file(file)
            names = {f"the module {name}": path for name, path in loaded_file.module_files.items()}
            for name, path in ({f"the file {file.name}": file} | names).items():
                self.identity.source_files[name] = loaded_file.source_hashes[path]
            self.identity.data_files |= loaded_file.data_hashes
        return loaded

    def _identify_task(self, task: Task | None) -> None:
        if user_code.is_model_file(self._source):
            with suppress(ValueError):  # Building the Robot reports what MuJoCo cannot load.
                self._add_objects({"task": compile_model(user_code.get_source_name(self._source))})
            return
        source = self._load_source(self._source)
        if _is_builtin("task", source):
            self._add_objects({"task": source})
            return
        entry_point = get_registered_tasks().get(source) if isinstance(source, str) else None
        source = source if entry_point is None else entry_point.load()
        if isinstance(source, ENV_TYPES):
            self._identify_used_env(source)
        elif isinstance(task, GymTask):
            self._identify_env_factory(source)
        else:
            self._add_objects({"task": task.system if type(task) is SystemTask else task})
        if isinstance(task, SystemTask):
            self.identity.probe_outputs = _probe_system(task.system)

    def _identify_used_env(self, env: Any) -> None:
        """The user may have reset or stepped it. What resetting a copy changes is state."""
        self._add_objects({"task": env})
        with suppress(Exception), _seed_global_generators():  # Training reports a faulty reset.
            env_copy = copy.deepcopy(env)
            previous_values = hash_objects({"task": env_copy})
            for seed in range(RESET_COUNT):
                env_copy.reset(seed=seed)
                values = hash_objects({"task": env_copy})
                self._mark_state(previous_values, values)
                previous_values = values

    def _identify_env_factory(self, source: Any) -> None:
        """What differs between two new envs, such as an id or an unseeded draw, is state."""
        self._includes_env_state = True
        results = []
        for _ in range(2):
            with _seed_global_generators():
                env = user_code.make_env(source)
                # The envs of an AsyncVectorEnv are in other processes.
                makers = [] if hasattr(env.unwrapped, "envs") else getattr(env.unwrapped, "env_fns", [])
                sub_envs = [make() for make in makers[:1]]
            self._objects = {"task": env, "task factory": source, "task sub-envs": sub_envs}
            results.append(self._hash_objects())
            for instance in (env, *sub_envs):
                instance.close()
        self.identity.values = results[-1]
        self._mark_state(*results)
