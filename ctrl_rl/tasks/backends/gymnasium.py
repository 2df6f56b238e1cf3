"""Stepping Gymnasium envs. An episode's end is followed by an immediate reset, which no transition spans."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, override

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.async_vector_env import AsyncState

from ctrl_rl.deploy.interface import Interface
from ctrl_rl.errors import InputError, TrainingError
from ctrl_rl.tasks.backends.base import Backend, StepResult
from ctrl_rl.tasks.env_batch import Array, HostBatch
from ctrl_rl.tasks.gym_structure import AnyEnv, is_from_gymnasium, list_layers

Info = Mapping[str, Any]
FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation", "terminal_observation")
"""Under which an env that resets itself returns the last observation: Gymnasium 1, 0.29, and SB3."""
INFO_KEYS = ("is_success", "final_info", *FINAL_OBSERVATION_KEYS)
MAX_SEED = 2**32
"""Envs may pass their seed to numpy's 32-bit seeding."""
MAX_ENVPOOL_SEED = 2**31


def is_envpool(env: AnyEnv) -> bool:
    """Return whether `env` is an unwrapped EnvPool."""
    return any(kind.__module__.startswith("envpool.") for kind in type(env).__mro__)


def get_autoreset_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    """Return the mode that `env` declares, or else Gymnasium's default."""
    return AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


def _to_scalar(value: Any, name: str) -> Any:
    if isinstance(value, float | int | np.generic):
        return value
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be a single number, got {value!r}.")
    return array.item()


def _to_success(value: Any) -> float:
    """Return 1 if `value` is true, or all its entries are, else 0. None gives NaN."""
    return np.nan if value is None else float(np.all(np.asarray(value, float) > 0))


def _read_success(info: Info) -> float:
    """Return 0 or 1, or NaN if one env's `info` does not say."""
    return _to_success((info.get("final_info") or info).get("is_success"))


def _get_final_observation(info: Info) -> Any:
    return next((info[key] for key in FINAL_OBSERVATION_KEYS if info.get(key) is not None), None)


def _select_env(batched: Any, index: int) -> Any:
    """Return one env's part of a vector env's info, in which `_key` masks the entries of `key`."""
    if not isinstance(batched, Mapping):
        return batched[index]
    keys = [key for key in batched if not key.startswith("_")]
    present = [key for key in keys if f"_{key}" not in batched or batched[f"_{key}"][index]]
    return {key: _select_env(batched[key], index) for key in present}


def _filter_info(info: Info) -> Info:
    """Keep the entries that are read here, since others need not have one value per env."""
    kept = {key: value for key, value in info.items() if key.removeprefix("_") in INFO_KEYS}
    if isinstance(kept.get("final_info"), Mapping):
        kept["final_info"] = _filter_info(kept["final_info"])
    return kept


class GymBackend(Backend[HostBatch]):
    """What lists of envs and vector envs share. Their state cannot be saved, so resuming resets them."""

    is_resumable = False

    def __init__(self, interface: Interface, batch: HostBatch) -> None:
        super().__init__(batch)
        self._num_envs = batch.num_envs
        self._interface = interface
        self._needs_seed = True
        self._latest = batch.make_zeros(interface.observation_size, dtype=np.float32)
        self._has_reset_itself = batch.make_zeros(dtype=bool)

    @abstractmethod
    def _step_envs(self, action: Array) -> tuple[Array, Array, Array, Sequence[Info]]:
        """Set `_latest`, and return reward, terminated, truncated, and each env's info or no infos."""

    @abstractmethod
    def _seed_envs(self, seed: int) -> None:
        """Reset env i with `seed + i`, and set `_latest`."""

    @abstractmethod
    def _reset_envs(self, mask: Array) -> None:
        """Reset the envs where `mask` is true, and set their rows of `_latest`."""

    @override
    def step(self, action: Array) -> StepResult:
        step_number = self.batch.step_count + 1
        try:
            reward, terminated, truncated, infos = self._step_envs(action)
            observation = self._latest.copy()
            self._has_reset_itself[:] = False
            for index in np.flatnonzero(terminated | truncated).tolist() if infos else ():
                if (final_observation := _get_final_observation(infos[index])) is not None:
                    observation[index] = self._interface.flatten(final_observation)
                    self._has_reset_itself[index] = True
            success = np.array([_read_success(info) for info in infos]) if infos else None
        except InputError as error:
            raise TrainingError(f"At step {step_number}, the env's output is invalid: {error}") from error
        except Exception as error:
            raise TrainingError(f"At step {step_number}, the env raised {error!r}.") from error
        return StepResult(observation, reward, terminated, truncated, success=success)

    @override
    def reset(self, selection: Array) -> Array:
        if self._needs_seed:
            # Envs get consecutive seeds, so the first is drawn far from those of any other run.
            self._seed_envs(int(self.batch.random.integers(MAX_SEED - self._num_envs)))
            self._needs_seed = False
        else:
            mask = np.zeros(self._num_envs, bool)
            mask[selection] = ~self._has_reset_itself[selection]
            if mask.any():
                self._reset_envs(mask)
        return np.asarray(self._latest[selection])

    @override
    def restore_state(self, state: Mapping[str, Array]) -> None:
        self._needs_seed = True

    def _call_reset(self, env: AnyEnv, **arguments: Any) -> Array:
        try:
            observation, _ = env.reset(**arguments)
            return self._interface.flatten(observation)
        except Exception as error:
            raise TrainingError(
                f"The env's reset(seed, options) must return (observation, info), but gave {error!r}."
            ) from error


class SequentialBackend(GymBackend):
    """Single envs, stepped in turn."""

    def __init__(
        self, envs: Sequence[gymnasium.Env[Any, Any]], interface: Interface, batch: HostBatch
    ) -> None:
        self._envs = envs
        self._action_dtype = envs[0].action_space.dtype
        super().__init__(interface, batch)

    @override
    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _step_envs(self, action: Array) -> tuple[Array, Array, Array, Sequence[Info]]:
        actions = action.reshape(self._num_envs, *self._interface.action_shape).astype(self._action_dtype)
        results = []
        infos = []
        for index, env in enumerate(self._envs):
            observation, reward, terminated, truncated, info = env.step(actions[index])
            self._latest[index] = self._interface.flatten(observation)
            reward = _to_scalar(reward, "The reward")
            results.append((reward, _to_scalar(terminated, "terminated"), _to_scalar(truncated, "truncated")))
            infos.append(info or {})
        rewards, terminations, truncations = np.array(results, float).T
        is_relevant = any(key in info for info in infos for key in INFO_KEYS)
        return rewards, terminations != 0, truncations != 0, infos if is_relevant else ()

    def _seed_envs(self, seed: int) -> None:
        for index, env in enumerate(self._envs):
            self._latest[index] = self._call_reset(env, seed=seed + index, options=None)

    def _reset_envs(self, mask: Array) -> None:
        for index in np.flatnonzero(mask).tolist():
            self._latest[index] = self._call_reset(self._envs[index], seed=None, options=None)


class ScalarOutputs(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gives a SyncVectorEnv what it assumes: scalar rewards, and observations that a reset leaves intact."""

    @override
    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        terminated = _to_scalar(terminated, "terminated")
        truncated = _to_scalar(truncated, "truncated")
        if terminated or truncated:
            observation = copy.deepcopy(observation)
        return observation, _to_scalar(reward, "The reward"), terminated, truncated, info


def _skip_ragged_infos(env: VectorEnv[Any, Any, Any]) -> None:
    """Make `env` drop an info entry whose type or shape differs between sub-envs, where it would raise."""
    add_info = env._add_info

    def add_each_entry(vector_infos: dict[str, Any], env_info: dict[str, Any], index: int) -> dict[str, Any]:
        for key, value in env_info.items():
            if key == "is_success" and value is not None:  # the first value sets the dtype for all
                value = _to_success(value)
            with suppress(TypeError, ValueError, IndexError, AttributeError):
                vector_infos = add_info(vector_infos, {key: value}, index)
        return vector_infos

    env._add_info = add_each_entry  # type: ignore[assignment, method-assign]


def adapt_vector_env(env: VectorEnv[Any, Any, Any]) -> None:
    """Make `env` accept sub-envs whose rewards are arrays of one entry, or whose infos differ in shape."""
    base = list_layers(env)[-1]
    _skip_ragged_infos(base)
    if isinstance(base, SyncVectorEnv):
        base.envs = [ScalarOutputs(sub_env) for sub_env in base.envs]


def close_env(env: AnyEnv) -> None:
    """Close `env`. After a failed step an AsyncVectorEnv would wait for its workers without a timeout."""
    base = list_layers(env)[-1]
    if isinstance(base, AsyncVectorEnv) and base._state != AsyncState.DEFAULT:
        base.close(terminate=True)
    env.close()


class VectorBackend(GymBackend):
    """A vector env in any autoreset mode and with any vector wrappers, after `adapt_vector_env`."""

    def __init__(self, env: VectorEnv[Any, Any, Any], interface: Interface, batch: HostBatch) -> None:
        self._env = env
        self._layers = list_layers(env)
        self._mode = get_autoreset_mode(env)
        self._ended = np.zeros(env.num_envs, bool)
        base = self._layers[-1]
        self._supports_reset_mask = isinstance(base, SyncVectorEnv | AsyncVectorEnv) and all(
            map(is_from_gymnasium, self._layers)
        )
        self._base_outputs: tuple[Any, Any] | None = None
        if self._mode == AutoresetMode.SAME_STEP and not all(map(is_from_gymnasium, self._layers[:-1])):
            base.step = partial(self._record_base_step, base.step)
        super().__init__(interface, batch)

    @override
    def close(self) -> None:
        close_env(self._env)

    def _step_envs(self, action: Array) -> tuple[Array, Array, Array, Sequence[Info]]:
        dtype = self._env.single_action_space.dtype
        actions = action.reshape(self._num_envs, *self._interface.action_shape).astype(dtype)
        observation, reward, terminated, truncated, info = self._env.step(actions)
        self._latest[:] = self._interface.flatten(observation)
        terminated = self._to_vector(terminated, "terminated") != 0
        truncated = self._to_vector(truncated, "truncated") != 0
        self._ended = terminated | truncated
        infos: Any = info
        if isinstance(info, Mapping):
            entries = _filter_info(info)
            infos = [_select_env(entries, index) for index in range(self._num_envs)] if entries else ()
        if self._mode == AutoresetMode.SAME_STEP:
            for index in np.flatnonzero(self._ended).tolist():
                self._check_final_observation(observation, infos[index] if infos else {}, index)
        return self._to_vector(reward, "The reward"), terminated, truncated, infos

    def _record_base_step(self, step: Callable[[Any], Any], actions: Any) -> Any:
        outputs = step(actions)
        observation, *_, info = outputs
        final_observations = _get_final_observation(info)
        self._base_outputs = None
        if final_observations is not None:
            self._base_outputs = copy.deepcopy((observation, final_observations))
        return outputs

    def _check_final_observation(self, observation: Any, info: Info, index: int) -> None:
        final_observation = _get_final_observation(info)
        if final_observation is None:
            raise InputError('A vector env in the SAME_STEP mode must return info["final_obs"].')
        if self._base_outputs is None or not self._interface.flatten(final_observation).any():
            return  # zero is a fixed point of a scaling
        base_observation, base_final_observations = self._base_outputs
        is_transformed = not data_equivalence(
            _select_env(observation, index), _select_env(base_observation, index), exact=True
        )
        base_final_observation = _select_env(base_final_observations, index)
        if is_transformed and data_equivalence(final_observation, base_final_observation, exact=True):
            names = ", ".join(type(layer).__name__ for layer in self._layers[:-1])
            raise InputError(
                f'A vector wrapper ({names}) transforms observations but not info["final_obs"]. '
                "Use the default autoreset mode."
            )

    def _to_vector(self, values: Any, name: str) -> Array:
        array = np.asarray(values).astype(float)
        if array.size != self._num_envs:
            raise InputError(
                f"{name} must be one number for each of {self._num_envs} envs, got shape {array.shape}."
            )
        return array.ravel()

    def _seed_envs(self, seed: int) -> None:
        if is_envpool(self._layers[-1]):
            self._reseed_envpool(seed % (MAX_ENVPOOL_SEED - self._num_envs))
            self._latest[:] = self._call_reset(self._env)
        else:
            self._latest[:] = self._call_reset(self._env, seed=seed)

    def _reseed_envpool(self, seed: int) -> None:
        """An EnvPool takes its seed only at construction, so all instances would have the same episodes."""
        pool = self._layers[-1]
        spec_class = type(pool.spec)
        config = spec_class.gen_config(**pool.config | {"seed": seed, "env_seed": []})
        self._layers[-1] = type(pool)(spec_class(config))
        if len(self._layers) > 1:
            self._layers[-2].env = self._layers[-1]
        self._env = self._layers[0]
        pool.close()

    def _reset_envs(self, mask: Array) -> None:
        base = self._layers[-1]
        if (
            isinstance(base, AsyncVectorEnv)
            and not base.shared_memory
            and self._mode == AutoresetMode.NEXT_STEP
        ):
            # Such a worker keeps its pending autoreset after a reset, and would waste its next step on it.
            for index in np.flatnonzero(mask & self._ended):
                base.parent_pipes[index].send(("step", None))
                base.parent_pipes[index].recv()
        observation = self._call_reset(self._env, options={"reset_mask": mask.copy()})
        if len(observation) < self._num_envs:  # EnvPool returns only the envs that it has reset
            self._latest[mask] = observation
            return
        if not self._supports_reset_mask and not np.array_equal(observation[~mask], self._latest[~mask]):
            names = ", ".join(type(layer).__name__ for layer in self._layers)
            raise InputError(
                f"The vector env ({names}) ignores the reset option reset_mask, so its envs cannot be reset "
                "one at a time. Build it with the SAME_STEP autoreset mode, or pass a single env."
            )
        self._latest[mask] = observation[mask]
