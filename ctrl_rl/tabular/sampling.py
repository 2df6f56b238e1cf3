"""Sampling of episodes, in loops that numba compiles."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ctrl_rl import numerics
from ctrl_rl.jit import compiled, inlined
from ctrl_rl.tabular import checks
from ctrl_rl.tabular.matrices import Array


class SamplingTables(NamedTuple):
    """A model as flat arrays, with one entry for each transition.

    Attributes:
        offsets: The entries of (s, a) are those from offsets[s·A + a] to offsets[s·A + a + 1].
        successors: The next state of each entry.
        probabilities: The probability of each entry.
        rewards: The reward of each entry.
        terminal: Mask of the terminal states, shape (S,).
        cumulative_start: The cumulative sum of the initial distribution, shape (S,).
    """

    offsets: Array
    successors: Array
    probabilities: Array
    rewards: Array
    terminal: Array
    cumulative_start: Array


@inlined
def sample_index(probabilities: Array, begin: int, end: int, rng: np.random.Generator) -> int:
    """Sample an index from `begin` to `end` − 1. An index with probability 0 is never returned."""
    remainder = rng.random()
    sampled_index = begin
    for index in range(begin, end):
        if probabilities[index] > 0:
            sampled_index = index
            remainder -= probabilities[index]
            if remainder < 0:
                break
    return sampled_index


@inlined
def sample_initial_state(cumulative_start: Array, rng: np.random.Generator) -> int:
    """Sample a state, given the cumulative sum of the initial distribution."""
    return int(np.searchsorted(cumulative_start, rng.random() * cumulative_start[-1], side="right"))


@compiled
def fill_episode(
    tables: SamplingTables,
    policy: Array,
    states: Array,
    actions: Array,
    rewards: Array,
    rng: np.random.Generator,
) -> int:
    """Sample one episode into the buffers until it terminates or they are full, and return its length.

    Args:
        tables: The model.
        policy: Action probabilities, shape (S, A).
        states: Output buffer, shape (max_steps + 1,).
        actions: Output buffer, shape (max_steps,).
        rewards: Output buffer, shape (max_steps,).
        rng: The source of randomness.
    """
    offsets, successors, probabilities, entry_rewards, terminal, cumulative_start = tables
    num_actions = policy.shape[1]
    flat_policy = policy.ravel()
    state = sample_initial_state(cumulative_start, rng)
    states[0] = state
    for step in range(len(rewards)):
        if terminal[state]:
            return step
        pair = sample_index(flat_policy, state * num_actions, (state + 1) * num_actions, rng)
        entry = sample_index(probabilities, offsets[pair], offsets[pair + 1], rng)
        actions[step] = pair - state * num_actions
        rewards[step] = entry_rewards[entry]
        state = successors[entry]
        states[step + 1] = state
    return len(rewards)


@compiled
def _fill_episodes(
    tables: SamplingTables,
    policy: Array,
    states: Array,
    actions: Array,
    rewards: Array,
    rng: np.random.Generator,
) -> Array:
    """Sample an episode into each row of the buffers, and return the lengths."""
    lengths = np.empty(len(states), np.int64)
    for episode in range(len(states)):
        length = fill_episode(tables, policy, states[episode], actions[episode], rewards[episode], rng)
        lengths[episode] = length
        states[episode, length:] = states[episode, length]
    return lengths


@dataclass(frozen=True)
class Episodes:
    """A batch of episodes. One that has terminated is padded with its last state, action 0 and reward 0.

    Attributes:
        states: Shape (steps + 1, episodes).
        actions: Shape (steps, episodes).
        rewards: Shape (steps, episodes).
        running: Mask of the steps that are not padding, shape (steps, episodes).
        terminated: Mask of the steps whose next state is terminal, shape (steps, episodes).
        gamma: The discount factor γ.
    """

    states: Array
    actions: Array
    rewards: Array
    running: Array
    terminated: Array
    gamma: float

    def returns(self) -> Array:
        """Return Gₜ = Σₖ γᵏ rₜ₊ₖ up to the last step, without bootstrapping.

        Returns:
            G, shape (steps, episodes).
        """
        return numerics.compute_discounted_sums(self.rewards, self.gamma)

    def td_errors(self, values: Array) -> Array:
        """Return the TD errors δₜ = rₜ + γV(sₜ₊₁) − V(sₜ), with V = 0 in terminal states.

        Args:
            values: V, shape (S,).

        Returns:
            δ, shape (steps, episodes), with 0 for padding.
        """
        return self.advantages(values, lam=0)

    def advantages(self, values: Array, lam: float) -> Array:
        """Return the generalized advantage estimates Âₜ = Σₖ (γλ)ᵏ δₜ₊ₖ, the λ-returns minus V.

        They bootstrap from V at truncation, and from 0 at termination.

        Args:
            values: V, shape (S,).
            lam: The trace decay λ, from 0 to 1.

        Returns:
            Â, shape (steps, episodes), with 0 for padding.
        """
        visited_values = checks.to_finite_array("values", values)[self.states]
        terminated = self.terminated.astype(float)
        lam = checks.to_float("lam", lam, 0, 1)
        estimates = numerics.compute_gae(
            self.rewards, visited_values[:-1], visited_values[1:], terminated, terminated, self.gamma, lam
        )
        return np.where(self.running, estimates, 0)

    def n_step_advantages(self, values: Array, n: int) -> Array:
        """Return Âₜ = Σ_{k<n} γᵏ rₜ₊ₖ + γⁿV(sₜ₊ₙ) − V(sₜ), with fewer rewards near the last step.

        Args:
            values: V, shape (S,).
            n: The number of rewards before bootstrapping, at least 1.

        Returns:
            Â, shape (steps, episodes), with 0 for padding.
        """
        n = checks.to_count("n", n)
        advantages = self.advantages(values, lam=1)
        advantages[:-n] -= self.gamma**n * advantages[n:]
        return advantages


def sample_episodes(
    tables: SamplingTables, policy: Array, gamma: float, episodes: int, steps: int, seed: Any
) -> Episodes:
    """Sample `episodes` episodes of at most `steps` steps, under action probabilities of shape (S, A)."""
    episodes = checks.to_count("episodes", episodes)
    steps = checks.to_count("steps", steps)
    checks.check_size("The states, actions and rewards", 3, episodes, steps)
    states = np.zeros((episodes, steps + 1), np.intp)
    actions = np.zeros((episodes, steps), np.intp)
    rewards = np.zeros((episodes, steps))
    lengths = _fill_episodes(tables, policy, states, actions, rewards, np.random.default_rng(seed))
    return Episodes(
        states=states.T.copy(),
        actions=actions.T.copy(),
        rewards=rewards.T.copy(),
        running=np.arange(steps)[:, None] < lengths,
        terminated=tables.terminal[states.T[1:]],
        gamma=gamma,
    )
