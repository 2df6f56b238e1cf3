"""Batches of transitions."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

SCALAR_COLUMNS = ("reward", "terminated", "ended", "smooth", "cost")
"""The columns that follow the action, in order."""


@dataclass(frozen=True, slots=True)
class Transitions:
    """One float32 row per transition, so that storing, sampling or moving a batch is one operation.

    The columns are the observation, the next observation, the action and SCALAR_COLUMNS. Flags are 0 or 1.
    Each property is a view of `rows`.

    Args:
        rows: Shape (..., `Transitions.width(observation_size, action_size)`).
        observation_size: Number of entries of an observation.
    """

    rows: Tensor
    observation_size: int

    @staticmethod
    def width(observation_size: int, action_size: int) -> int:
        """Return the number of columns for these sizes."""
        return 2 * observation_size + action_size + len(SCALAR_COLUMNS)

    def __getitem__(self, index: Any) -> Transitions:
        return Transitions(self.rows[index], self.observation_size)

    def __len__(self) -> int:
        return len(self.rows)

    def to(self, device: torch.device) -> Transitions:
        """Return the same transitions on `device`."""
        return Transitions(self.rows.to(device), self.observation_size)

    @property
    def observation(self) -> Tensor:
        """The observation before the step, shape (..., observation_size)."""
        return self.rows[..., : self.observation_size]

    @property
    def next_observation(self) -> Tensor:
        """The observation after the step and before any reset, shape (..., observation_size)."""
        return self.rows[..., self.observation_size : 2 * self.observation_size]

    @property
    def action(self) -> Tensor:
        """The action in the task's units, shape (..., action_size)."""
        return self.rows[..., 2 * self.observation_size : self._first_scalar_column]

    @property
    def reward(self) -> Tensor:
        """The reward of the step, shape (...)."""
        return self._get_scalar("reward")

    @property
    def terminated(self) -> Tensor:
        """1 where the next state is terminal, so that its value is zero, shape (...)."""
        return self._get_scalar("terminated")

    @property
    def ended(self) -> Tensor:
        """1 where the episode was terminated or truncated, shape (...)."""
        return self._get_scalar("ended")

    @property
    def smooth(self) -> Tensor:
        """1 where the step had no termination, contact switch or push, shape (...)."""
        return self._get_scalar("smooth")

    @property
    def cost(self) -> Tensor:
        """The constraint cost of the step, shape (...). It is 0 for a task without constraints."""
        return self._get_scalar("cost")

    @property
    def _first_scalar_column(self) -> int:
        return self.rows.shape[-1] - len(SCALAR_COLUMNS)

    def _get_scalar(self, name: str) -> Tensor:
        return self.rows[..., self._first_scalar_column + SCALAR_COLUMNS.index(name)]


def widen_format1_rows(rows: Tensor, width: int) -> Tensor:
    """Append a zero cost column to stored rows of checkpoint format 1. Other rows are returned unchanged.

    Args:
        rows: Stored rows, shape (..., width - 1) in format 1.
        width: The current number of columns, from `Transitions.width`.
    """
    if rows.shape[-1] != width - 1:
        return rows
    return torch.nn.functional.pad(rows, (0, 1))


class Motion(NamedTuple):
    """A transition in continuous time: the rates at one point of it.

    Attributes:
        state: Shape (..., state_size).
        drift: The state's time derivative, shape (..., state_size).
        reward_rate: Reward per second, shape (...).
        diffusion: Shape (state_size, noise_size), or None for a deterministic plant.
    """

    state: Tensor
    drift: Tensor
    reward_rate: Tensor
    diffusion: Tensor | None = None
