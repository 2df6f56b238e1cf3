"""Any Gymnasium env, or vector env, with Box actions."""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, override

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import EzPickle
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from ctrl_rl.deploy.interface import Interface
from ctrl_rl.dynamics.integrate import MAX_PERIODS
from ctrl_rl.errors import InputError
from ctrl_rl.tasks.backends.gymnasium import (
    GymBackend,
    ScalarOutputs,
    SequentialBackend,
    VectorBackend,
    adapt_vector_env,
    close_env,
    get_autoreset_mode,
    is_envpool,
)
from ctrl_rl.tasks.env_batch import EnvBatch, HostBatch
from ctrl_rl.tasks.gym_probes import Prober, check_normalizers
from ctrl_rl.tasks.gym_structure import AnyEnv, find_nested_envs, iterate_state, list_layers
from ctrl_rl.tasks.task import Task

MAX_PYTHON_ENVS = 16_384
DEFAULT_ENV_COUNT = 8
"""Python envs gain little from a wide batch, and a narrow one finishes more episodes."""
DEFAULT_ROLLOUT_STEPS = 2048
FACTORY_HINT = "Pass a function that builds it, as in `lambda: gymnasium.make(...)`."
DIFFERENT_STATISTICS_MESSAGE = (
    "The frozen statistics of NormalizeObservation differ between instances of the env, so one controller "
    "cannot fit them all. Remove the wrapper: training normalizes observations itself."
)
SHARED_INSTANCE_MESSAGE = (
    "The function that builds the env must return a new one on each call, with new sub-envs and a new "
    "simulator, because training and evaluation step their envs independently."
)


def _iterate_observation_parts(
    space: spaces.Space[Any], keys: list[str]
) -> Iterator[tuple[list[str], list[int]]]:
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces):
            yield from _iterate_observation_parts(space[key], [*keys, key])
    elif not isinstance(space, spaces.Box):
        raise InputError(f"Observations must be a Box or a Dict of Boxes, not {space}.")
    elif len(space.shape) > 2 or (len(space.shape) == 2 and space.dtype == np.uint8):
        raise InputError(f"Image observations are not supported, and this one has shape {space.shape}.")
    else:
        yield keys, list(space.shape)


def _describe_spaces(observations: spaces.Space[Any], actions: spaces.Space[Any]) -> Interface:
    if not isinstance(actions, spaces.Box) or not np.issubdtype(actions.dtype, np.floating):
        raise InputError(f"Actions must be continuous, a Box of floats, not the discrete space {actions}.")
    if not actions.is_bounded():
        raise InputError(f"Action bounds must be finite, but {actions} has infinite ones.")
    low = actions.low.ravel().tolist()
    high = actions.high.ravel().tolist()
    return Interface(list(_iterate_observation_parts(observations, [])), list(actions.shape), low, high, None)


def _describe_env(env: AnyEnv) -> Interface:
    """Return the env's interface, without a control period."""
    base = list_layers(env)[-1]
    if is_envpool(base) and base.is_async:
        raise InputError("An EnvPool must step all its envs together: leave batch_size at num_envs.")
    prefix = "single_" if isinstance(env, VectorEnv) else ""
    names = (f"{prefix}observation_space", f"{prefix}action_space")
    if missing := [name for name in names if not hasattr(env, name)]:
        raise InputError(f"The env has no {missing[0]}.")
    return _describe_spaces(*(getattr(env, name) for name in names))


def _get_time_limit(env: AnyEnv) -> int | None:
    """Return an upper bound on the length of an episode of a single env, if it states one."""
    limits = [x._max_episode_steps for x in list_layers(env) if isinstance(x, gymnasium.wrappers.TimeLimit)]
    return min(limits) if limits else getattr(env.spec, "max_episode_steps", None)


def make_env_copier(env: AnyEnv) -> Callable[[], AnyEnv]:
    """Return a function that makes deep copies of `env`.

    Raises:
        InputError: `env` cannot be copied, or a copy behaves differently.
    """
    _describe_env(env)
    check_normalizers(env)
    try:
        env_copy = copy.deepcopy(env)
    except Exception as error:
        raise InputError(f"This env cannot be copied ({error}). {FACTORY_HINT}") from error
    originals = find_nested_envs(env)
    # EzPickle copies an env from its constructor's arguments, and so drops any later edit.
    drops_edits = any(isinstance(original, EzPickle) for original in originals)
    # Functions are not copied, so a wrapper's callback may still read the original.
    referenced_ids = {id(value) for layer in find_nested_envs(env_copy) for value in iterate_state(layer)}
    reads_original = not referenced_ids.isdisjoint(map(id, originals))
    if (drops_edits or reads_original) and not Prober().behaves_like(env_copy, env, must_repeat=drops_edits):
        raise InputError(f"A copy of this env behaves differently from the original. {FACTORY_HINT}")
    return lambda: copy.deepcopy(env)


class GymTask(Task):
    """A task whose envs a function builds."""

    evaluation_envs = 8

    def __init__(self, make_env: Callable[[], AnyEnv], sample: AnyEnv) -> None:
        """Inspect and close `sample`, which is one result of `make_env`."""
        self._make_env = make_env
        self._instances: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._space_interface = _describe_env(sample)
        self._frozen_statistics = check_normalizers(sample)
        self._register_env(sample)
        if isinstance(sample, VectorEnv):
            self.fixed_envs = sample.num_envs
        prober = Prober()
        second_sample = self._build_env()
        with ExitStack() as stack:
            stack.callback(close_env, sample)
            stack.callback(close_env, second_sample)
            prober.check_running_statistics(sample)
            self.interface = replace(self._space_interface, control_period=_measure_period(sample, prober))
            if prober.has_interference(sample, second_sample):
                raise InputError(SHARED_INSTANCE_MESSAGE)
            if not isinstance(sample, VectorEnv):
                self.episode_steps = _get_time_limit(sample)
            elif not isinstance(sample.unwrapped, AsyncVectorEnv):
                self.episode_steps = _inspect_vector_env(sample.unwrapped, prober)
        if isinstance(sample.unwrapped, AsyncVectorEnv):  # after its workers have released their resources
            self.episode_steps = _inspect_vector_env(sample.unwrapped, prober)
        self.model_steps = prober.step_count
        horizon = max(1, DEFAULT_ROLLOUT_STEPS // (self.fixed_envs or DEFAULT_ENV_COUNT))
        self.defaults = {"ppo": {"envs": DEFAULT_ENV_COUNT, "ppo.horizon": horizon}}

    @override
    def make_backend(self, batch: EnvBatch) -> GymBackend:
        assert isinstance(batch, HostBatch)
        count = batch.num_envs
        if self.fixed_envs:
            if count != self.fixed_envs:
                raise InputError(f"num_envs must be {self.fixed_envs} for this vector env, got {count}.")
            env = self._build_env()
            if type(env) is SyncVectorEnv:
                return SequentialBackend(_get_sub_envs(env), self.interface, batch)
            return VectorBackend(env, self.interface, batch)
        if count > MAX_PYTHON_ENVS:
            raise InputError(f"envs is {count:,}, and up to {MAX_PYTHON_ENVS:,} Gymnasium envs are taken.")
        return SequentialBackend([self._build_env() for _ in range(count)], self.interface, batch)

    def _build_env(self) -> Any:
        env = self._make_env()
        self._register_env(env)
        return env

    def _register_env(self, env: AnyEnv) -> None:
        """Adapt a new env. Refuse it if it shares a part with an earlier one, or differs from the first."""
        nested_envs = find_nested_envs(env)
        sub_envs = env.unwrapped.envs if isinstance(env.unwrapped, SyncVectorEnv) else []
        has_duplicates = len({id(sub_env.unwrapped) for sub_env in sub_envs}) < len(sub_envs)
        if has_duplicates or any(id(nested) in self._instances for nested in nested_envs):
            raise InputError(SHARED_INSTANCE_MESSAGE)
        self._instances.update({id(nested): nested for nested in nested_envs})
        if _describe_env(env) != self._space_interface:
            raise InputError("The function that builds the env returns envs with different spaces.")
        if not np.array_equal(check_normalizers(env), self._frozen_statistics):
            raise InputError(DIFFERENT_STATISTICS_MESSAGE)
        if isinstance(env, VectorEnv):
            adapt_vector_env(env)


def _measure_period(env: AnyEnv, prober: Prober) -> float | None:
    """Return the duration of one step of the wrapped env in seconds, if the base env has a `dt`."""
    dt = getattr(env.unwrapped, "dt", None)
    if not (isinstance(dt, float) and dt > 0):
        return None
    repeat = prober.measure_action_repeat(env)
    return None if repeat is None else float(dt) * repeat


def _get_sub_envs(env: SyncVectorEnv[Any, Any]) -> list[gymnasium.Env[Any, Any]]:
    return [adapter.env for adapter in env.envs if isinstance(adapter, ScalarOutputs)]


def _iterate_sub_envs(env: Any) -> Iterator[AnyEnv]:
    """Yield the sub-envs of an unwrapped vector env. Those in worker processes are built again here."""
    if isinstance(env, SyncVectorEnv):
        yield from _get_sub_envs(env)
    elif isinstance(env, AsyncVectorEnv):
        for make_sub_env in dict.fromkeys(env.env_fns):
            with closing(make_sub_env()) as sub_env:
                yield sub_env


def _inspect_vector_env(env: Any, prober: Prober) -> int | None:
    """Check the sub-envs of an unwrapped vector env, and return their time limit if all state one."""
    if is_envpool(env):
        time_limit = int(env.config["max_episode_steps"])  # the largest int32 if there is none
        return time_limit if time_limit <= MAX_PERIODS else None
    resets_in_worker = isinstance(env, AsyncVectorEnv) and get_autoreset_mode(env) == AutoresetMode.SAME_STEP
    time_limits = []
    statistics = set()
    probed_layer_types = set()
    for sub_env in _iterate_sub_envs(env):
        statistics.add(check_normalizers(sub_env).tobytes())
        if len(statistics) > 1:
            raise InputError(DIFFERENT_STATISTICS_MESSAGE)
        layer_types = tuple(map(type, list_layers(sub_env)))
        if layer_types not in probed_layer_types:
            probed_layer_types.add(layer_types)
            prober.check_running_statistics(sub_env)
        if resets_in_worker and prober.reuses_observation_memory(sub_env):
            raise InputError(
                f"{type(sub_env.unwrapped).__name__} reuses its observation array, so an AsyncVectorEnv "
                "in the SAME_STEP mode loses each episode's last observation. Use the default autoreset mode."
            )
        time_limits.append(_get_time_limit(sub_env))
    return None if None in time_limits else max(filter(None, time_limits), default=None)
