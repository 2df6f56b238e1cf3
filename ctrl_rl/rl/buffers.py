"""Storage for transitions, on the device that learns from them."""

from typing import Any, NamedTuple, override

import torch
from torch import Tensor, nn

from ctrl_rl.tasks.transitions import Transitions, widen_format1_rows

ALL_SAMPLES = slice(None)


class RolloutBuffer(nn.Module):
    """The latest `horizon` steps of each env. Samples are indexed by time·num_envs + env.

    Args:
        horizon: Number of steps of each env.
        num_envs: Number of envs.
        observation_size: Number of entries of an observation.
        action_size: Number of entries of an action.
    """

    rows: Tensor
    """The transitions, shape (horizon, num_envs, width)."""
    noise: Tensor
    """The standard normal exploration noise, shape (horizon, num_envs, action_size)."""
    residual_actions: Tensor
    """The sampled residual actions, shape (horizon, num_envs, action_size)."""

    def __init__(self, horizon: int, num_envs: int, observation_size: int, action_size: int) -> None:
        super().__init__()
        self.observation_size = observation_size
        width = Transitions.width(observation_size, action_size)
        self.register_buffer("rows", torch.zeros(horizon, num_envs, width))
        self.register_buffer("noise", torch.zeros(horizon, num_envs, action_size))
        self.register_buffer("residual_actions", torch.zeros(horizon, num_envs, action_size))
        self.register_load_state_dict_pre_hook(_widen_stored_rollout)  # type: ignore[no-untyped-call]

    def get_trajectories(self) -> Transitions:
        """Return a view of the transitions, with the batch shape (horizon, num_envs)."""
        return Transitions(self.rows, self.observation_size)

    def get_samples(self, indices: Tensor | slice = ALL_SAMPLES) -> Transitions:
        """Return the transitions at the sample `indices`."""
        return Transitions(self.rows.flatten(0, 1)[indices], self.observation_size)

    def get_residual_actions(self, indices: Tensor | slice = ALL_SAMPLES) -> Tensor:
        """Return the residual actions at the sample `indices`, shape (batch_size, action_size)."""
        return self.residual_actions.flatten(0, 1)[indices]


def _widen_stored_rollout(buffer: RolloutBuffer, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    key = f"{prefix}rows"
    if key in state_dict:
        state_dict[key] = widen_format1_rows(state_dict[key], buffer.rows.shape[-1])


class NStepReturn(NamedTuple):
    """The sampled part of an n-step target. Each tensor has shape (batch_size,).

    Attributes:
        last_indices: The index of the last transition, whose next observation the target bootstraps from.
        rewards: The discounted sum of the rewards up to and including that transition.
        discount: The discount after it, or 0 if it terminated.
    """

    last_indices: Tensor
    rewards: Tensor
    discount: Tensor


class ReplayBuffer(nn.Module):
    """A ring buffer of transitions. Only its filled part takes memory, or space in a checkpoint.

    Args:
        capacity: Number of transitions kept. It must be a multiple of the size of each added batch.
        observation_size: Number of entries of an observation.
        action_size: Number of entries of an action.
        device: Where the transitions are stored.
    """

    def __init__(self, capacity: int, observation_size: int, action_size: int, device: torch.device) -> None:
        super().__init__()
        width = Transitions.width(observation_size, action_size)
        self.stored = Transitions(torch.empty(capacity, width, device=device), observation_size)
        self.capacity = capacity
        self.size = 0
        self._total_count = 0
        self._next_index = torch.zeros((), dtype=torch.int64, device=device)
        """A tensor, so that compiled steps can read it."""

    def add(self, transitions: Transitions, previous_count: int) -> None:
        """Store `transitions`, which follow `previous_count` others in the run."""
        start = previous_count % self.capacity
        self.stored.rows[start : start + len(transitions)] = transitions.rows
        self._total_count = previous_count + len(transitions)
        self.size = min(self._total_count, self.capacity)
        self._next_index.fill_(self._total_count % self.capacity)

    def sample_indices(self, count: int, generator: torch.Generator, favor_recent: bool = False) -> Tensor:
        """Draw indices into `stored`, with replacement.

        Args:
            count: Number of indices.
            generator: The source of randomness.
            favor_recent: Whether the probabilities fall linearly with age. Otherwise they are uniform.
        """
        if not favor_recent:
            return torch.randint(self.size, (count,), generator=generator, device=generator.device)
        ranks = torch.randint(self.size, (2, count), generator=generator, device=generator.device).amax(0)
        if self._total_count <= self.capacity:
            return ranks
        return (ranks + self._total_count) % self.capacity

    def compute_n_step_return(self, indices: Tensor, steps: int, num_envs: int, gamma: Tensor) -> NStepReturn:
        """Sum rewards along each transition's episode, until it ends or reaches the newest transition.

        Args:
            indices: The first transitions, shape (batch_size,).
            steps: The largest number of rewards, n.
            num_envs: The distance between the indices of one env's consecutive transitions.
            gamma: The discount factor, a scalar.
        """
        last = self.stored[indices]
        rewards = last.reward
        discount = gamma
        for _ in range(steps - 1):
            has_successor = (self._next_index - 1 - indices) % self.capacity >= num_envs
            continues = (last.ended == 0) & has_successor
            indices = torch.where(continues, (indices + num_envs) % self.capacity, indices)
            last = self.stored[indices]
            rewards = torch.where(continues, rewards + discount * last.reward, rewards)
            discount = torch.where(continues, discount * gamma, discount)
        return NStepReturn(indices, rewards, discount * (1 - last.terminated))

    @override
    def get_extra_state(self) -> Tensor:
        return self.stored.rows[: self.size]

    @override
    def set_extra_state(self, state: Any) -> None:
        self.size = len(state)
        self.stored.rows[: self.size] = widen_format1_rows(state, self.stored.rows.shape[-1])
