"""Short trial episodes that reveal what an env's wrappers do, and what its instances share."""

import random
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from gymnasium import Space, wrappers
from gymnasium.vector import VectorEnv

from ctrl_rl.compilation.pytree import list_leaves
from ctrl_rl.errors import InputError
from ctrl_rl.tasks.env_batch import Array
from ctrl_rl.tasks.gym_structure import (
    AnyEnv,
    find_nested_envs,
    get_attributes,
    is_from_gymnasium,
    iterate_state,
    list_layers,
)

PROBE_STEPS = 12
PROBE_EPISODES = 4
HISTORY_STEPS = 1024
"""Between two replays of an episode. Some statistics are updated only periodically."""
RELATIVE_TOLERANCE = 1e-5
PASSIVE_WRAPPERS = (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)
OBSERVATION_NORMALIZERS = (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)
REWARD_NORMALIZERS = (wrappers.NormalizeReward, wrappers.vector.NormalizeReward)
IMMUTABLE_TYPES = (type(None), int, float, complex, str, bytes, tuple, frozenset, np.generic, property, Space)


def _flatten_numbers(values: Any) -> Array:
    return np.concatenate([np.zeros(0), *(np.ravel(leaf).astype(float) for leaf in list_leaves(values))])


def _is_close(first: Array, second: Array) -> bool:
    return first.shape == second.shape and np.allclose(first, second, RELATIVE_TOLERANCE, 0, equal_nan=True)


def _make_restorer(value: Any) -> Callable[[], Any] | None:
    """Return a function that resets `value` to its present state, if it is a random number generator."""
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if value is np.random or isinstance(value, np.random.RandomState):
        return partial(value.set_state, value.get_state())
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    if value is random or type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    return None


@contextmanager
def _fork_generators(*envs: AnyEnv) -> Iterator[None]:
    """Restore the global random number generators on exit, and those that `envs` hold."""
    candidates = [np.random, random, torch.default_generator]
    candidates += [value for env in envs for value in iterate_state(env)]
    with ExitStack() as stack:
        for restore in filter(None, map(_make_restorer, candidates)):
            stack.callback(restore)
        yield


@contextmanager
def _ignore_env_errors() -> Iterator[None]:
    """Training reports a faulty env with its step number, so a probe just gives up."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"), _fork_generators():
        yield


def _has_moments(value: Any) -> bool:
    names = " ".join(map(str, get_attributes(value))).lower()
    return "mean" in names and ("var" in names or "std" in names)


def _read_float_state(layer: AnyEnv) -> Array:
    arrays = (value.numpy(force=True) if torch.is_tensor(value) else value for value in iterate_state(layer))
    return _flatten_numbers(
        [
            x
            for x in arrays
            if isinstance(x, float | np.floating | np.ndarray) and np.result_type(x).kind == "f"
        ]
    )


def _read_moments(layer: AnyEnv) -> Array:
    """Return the numbers in each object like `RunningMeanStd` that `layer` holds."""
    holders = [value for value in iterate_state(layer) if _has_moments(value) and hasattr(value, "update")]
    attributes = [value for holder in holders for value in vars(holder).values()]
    return _flatten_numbers([value for value in attributes if isinstance(value, float | np.ndarray)])


def _make_statistics_error(layer: AnyEnv) -> InputError:
    return InputError(
        f"{type(layer).__name__} keeps running statistics across episodes. They are not part of the saved "
        "controller and differ in evaluation, so the controller or its score would be wrong. Remove it: "
        "training normalizes observations and returns itself, and the controller takes raw observations."
    )


def check_normalizers(env: AnyEnv) -> Array:
    """Refuse Gymnasium's normalizing wrappers, except a `NormalizeObservation` with frozen statistics.

    Returns:
        The frozen statistics, which must be equal in all instances of the env.
    """
    statistics = []
    for layer in find_nested_envs(env):
        if isinstance(layer, OBSERVATION_NORMALIZERS) and not layer.update_running_mean:
            statistics.append(_flatten_numbers([layer.obs_rms.mean, layer.obs_rms.var]))
        elif isinstance(layer, OBSERVATION_NORMALIZERS + REWARD_NORMALIZERS):
            raise _make_statistics_error(layer)
    return np.unique(_flatten_numbers(statistics))


class Prober:
    """Runs the trials, and counts their env steps in `step_count`."""

    def __init__(self) -> None:
        self.step_count = 0

    def check_running_statistics(self, env: AnyEnv) -> None:
        """Refuse a layer whose outputs depend on episodes before the previous one.

        One episode is replayed with the same random numbers, before and after several others. A wrapper is
        the cause if its outputs and its state differ although its inputs do not. For an env that does not
        repeat its episodes, and for the base env, only objects like `RunningMeanStd` are recognized.
        """
        layers = list_layers(env)
        # Of Gymnasium's own wrappers, only TransformObservation and the like call the user's code.
        has_custom_code = any(
            not is_from_gymnasium(x) or "Transform" in type(x).__name__ for x in layers[:-1]
        )
        cause = None
        with _ignore_env_errors():
            if has_custom_code or _read_moments(layers[-1]).size:
                cause = self._find_layer_with_history(layers)
        if cause is not None:
            raise _make_statistics_error(cause)

    def measure_action_repeat(self, env: AnyEnv) -> int | None:
        """Return the number of base env steps in one step of `env`, or None if it varies or is unknown."""
        *outer_layers, base = list_layers(env)
        if all(type(layer) in PASSIVE_WRAPPERS for layer in outer_layers):
            return 1
        repeats = set()
        with _ignore_env_errors(), patch.object(base, "step", wraps=base.step) as base_step:
            for seed in range(PROBE_EPISODES):
                for _, has_ended in self._iterate_episode(env, seed):
                    if base_step.call_count and not has_ended:  # the last step of an episode may be shorter
                        repeats.add(base_step.call_count)
                    base_step.reset_mock()
        if not repeats and all(map(is_from_gymnasium, outer_layers)):  # each episode has a single step
            repeating = (wrappers.RepeatAction, wrappers.MaxAndSkipObservation)
            return None if any(isinstance(layer, repeating) for layer in outer_layers) else 1
        return repeats.pop() if len(repeats) == 1 else None

    def reuses_observation_memory(self, env: AnyEnv) -> bool:
        """Return whether `reset` overwrites the observation that the last `step` returned."""
        with _ignore_env_errors():
            *_, (output, _) = self._iterate_episode(env, 0)
            previous_values = _flatten_numbers(output)
            env.reset(seed=1)
            return not _is_close(previous_values, _flatten_numbers(output))
        return False

    def has_interference(self, env: AnyEnv, other: AnyEnv) -> bool:
        """Return whether stepping `other` changes an episode of `env`, as when both wrap one simulator."""
        if not _find_mutable_state(env).keys() & _find_mutable_state(other).keys():
            return False
        with _ignore_env_errors():
            expected = self._replay_episode(env)
            if not _is_close(expected, self._replay_episode(env)):
                return False
            outputs = []
            with _fork_generators(*find_nested_envs(env)):
                for output, _ in self._iterate_episode(env, 0):
                    outputs.append(_flatten_numbers(output))
                    with _fork_generators(*find_nested_envs(env)):  # a shared generator is harmless
                        self._run_episode(other, len(outputs), len(outputs) % 3)
            return not _is_close(expected, np.concatenate(outputs))
        return False

    def behaves_like(self, env_copy: AnyEnv, original: AnyEnv, must_repeat: bool) -> bool:
        """Compare one episode. Unless `must_repeat`, an original that is not deterministic passes."""
        with _ignore_env_errors():
            actual = self._replay_episode(env_copy)
            expected = self._replay_episode(original)
            if _is_close(actual, expected):
                return True
            return not must_repeat and not _is_close(expected, self._replay_episode(original))
        return True

    def _iterate_episode(
        self, env: AnyEnv, seed: int, max_steps: int = PROBE_STEPS
    ) -> Iterator[tuple[Any, bool]]:
        """Yield the output of `reset` and of each step, and whether an episode ended there."""
        is_vector = isinstance(env, VectorEnv)
        space: Any = env.single_action_space if isinstance(env, VectorEnv) else env.action_space
        shape = (env.num_envs, *space.shape) if isinstance(env, VectorEnv) else space.shape
        generator = np.random.default_rng(seed)
        yield env.reset(seed=seed)[0], False
        for _ in range(max_steps):
            action = generator.uniform(space.low, space.high, shape).astype(space.dtype)
            self.step_count += shape[0] if is_vector else 1
            observation, reward, terminated, truncated, _ = env.step(action)
            has_ended = bool(_flatten_numbers([terminated, truncated]).any())
            yield (observation, reward), has_ended
            if has_ended:
                return

    def _run_episode(self, env: AnyEnv, seed: int, max_steps: int = PROBE_STEPS) -> Array:
        episode = self._iterate_episode(env, seed, max_steps)
        return np.concatenate([_flatten_numbers(output) for output, _ in episode])

    def _replay_episode(self, env: AnyEnv) -> Array:
        with _fork_generators(*find_nested_envs(env)):
            return self._run_episode(env, 0)

    def _record_layer_outputs(self, layers: list[Any]) -> list[Array]:
        """Return the observations and rewards of each layer in one episode."""
        outputs = defaultdict(list)

        def call_and_record(index: int, method: Any, length: int, *args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            with suppress(TypeError, ValueError):  # an inner layer's observations need not be numbers
                outputs[index].append(_flatten_numbers(result[:length]))
            return result

        self._run_episode(layers[0], 0)  # state that only remembers the previous episode is then equal
        with ExitStack() as stack:
            for index, layer in enumerate(layers):
                for name, length in (("reset", 1), ("step", 2)):
                    recorder = partial(call_and_record, index, getattr(layer, name), length)
                    stack.enter_context(patch.object(layer, name, recorder))
            self._run_episode(layers[0], 0)
        return [_flatten_numbers(outputs[index]) for index in range(len(layers))]

    def _find_layer_with_history(self, layers: list[Any]) -> AnyEnv | None:
        self._run_episode(layers[0], 0)  # creates the generators that are created on first use
        snapshots = []
        for history_steps in (0, HISTORY_STEPS):
            last_step = self.step_count + history_steps
            with _fork_generators(*layers):
                while self.step_count < last_step:
                    self._run_episode(layers[0], self.step_count, last_step - self.step_count)
            with _fork_generators(*layers):
                outputs = self._record_layer_outputs(layers)
            snapshots.append([*outputs, *map(_read_float_state, layers), *map(_read_moments, layers)])
        is_equal = [_is_close(first, second) for first, second in zip(*snapshots, strict=True)]
        same_outputs, same_state, same_moments = np.reshape(is_equal, (3, len(layers)))
        for index in reversed(range(len(layers))):
            same_inputs = index + 1 < len(layers) and same_outputs[index + 1]
            if not same_outputs[index] and (
                not same_moments[index] or (same_inputs and not same_state[index])
            ):
                return layers[index]  # type: ignore[no-any-return]
        return None


def _find_mutable_state(env: AnyEnv) -> dict[int, Any]:
    """Return, by id, the objects through which `env` could be affected from outside."""
    values = (value for layer in find_nested_envs(env) for value in iterate_state(layer))
    return {
        id(value): value for value in values if not (isinstance(value, IMMUTABLE_TYPES) or callable(value))
    }
