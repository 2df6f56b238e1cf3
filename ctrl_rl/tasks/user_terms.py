"""A user's reward terms and termination condition for a robot."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mujoco
from torch import Tensor

from ctrl_rl.errors import InputError, format_suggestion
from ctrl_rl.tasks.backends.mujoco_base import Data, Measurement

type DataFunction = Callable[[Data], Tensor]


@dataclass(frozen=True)
class UserTerms:
    """Functions of the state after a step, each with a result of shape (num_envs,).

    Attributes:
        rewards: Their results are added to the reward.
        termination: Where it is true, the episode fails.
        fields: The fields of MjData that they read, besides qpos, qvel, act and ctrl.
    """

    rewards: Sequence[DataFunction] = ()
    termination: DataFunction | None = None
    fields: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not (isinstance(self.rewards, Sequence) and all(map(callable, self.rewards))):
            raise InputError(f"rewards must be a list of functions of data, got {self.rewards!r}.")
        if not (self.termination is None or callable(self.termination)):
            raise InputError(f"termination must be a function of data, got {self.termination!r}.")
        if isinstance(self.fields, str):
            raise InputError(f"fields must be a list of names, such as [{self.fields!r}].")
        known_fields = [name for name in dir(mujoco.MjData) if not name.startswith("_")]
        for name in self.fields:
            if name not in known_fields:
                raise InputError(
                    f"fields names {name!r}, which MjData lacks.{format_suggestion(name, known_fields)}"
                )

    def __bool__(self) -> bool:
        return bool(self.rewards) or self.termination is not None

    def apply(self, measurement: Measurement, data: Data) -> Measurement:
        """Return `measurement` with the terms evaluated on `data` added to its reward and termination."""
        reward = measurement.reward
        terminated = measurement.terminated
        for term in self.rewards:
            reward = reward + _call_function("rewards", term, data).to(reward.dtype)
        if self.termination is not None:
            has_failed = _call_function("termination", self.termination, data).bool()
            terminated = has_failed if terminated is None else terminated | has_failed
        return measurement._replace(reward=reward, terminated=terminated)


def _call_function(role: str, function: DataFunction, data: Data) -> Tensor:
    try:
        result = function(data)
    except AttributeError as error:
        if error.obj is not data:
            raise
        raise InputError(f"A function in {role} reads data.{error.name}. Add it to fields.") from error
    expected_shape = (len(data.qpos),)
    if not isinstance(result, Tensor) or result.shape != expected_shape:
        actual = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise InputError(
            f"A function in {role} must return a tensor of shape {expected_shape}, got {actual}."
        )
    return result
