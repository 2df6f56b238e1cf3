"""Bellman backups and Gauss-Seidel sweeps, compiled by numba."""

import numpy as np
from scipy import sparse

from ctrl_rl.jit import compiled
from ctrl_rl.tabular.linear import ROUNDING
from ctrl_rl.tabular.matrices import Array, search_backward
from ctrl_rl.tabular.model import Model

CsrArrays = tuple[Array, Array, Array]
"""The row offsets, column indices and entries of a CSR matrix."""

TIE_TOLERANCE = 4 * ROUNDING
"""Action values that differ by less than this fraction of max |V| are tied."""


@compiled
def maximize_over_actions(
    expected_values: Array, rewards: Array, gamma: float, previous_values: Array, previous_policy: Array
) -> tuple[Array, Array, float, float, float]:
    """Complete a Bellman optimality backup.

    Args:
        expected_values: P·previous_values, shape (S·A,).
        rewards: Shape (S, A), with −∞ for unavailable actions.
        gamma: The discount factor.
        previous_values: Shape (S,).
        previous_policy: Actions that win ties, so that policy iteration cannot cycle. It may be empty.

    Returns:
        The values, a greedy policy, the minimum and maximum change in a value, and max |values|.
    """
    num_states, num_actions = rewards.shape
    values = np.empty(num_states)
    policy = np.empty(num_states, np.intp)
    min_change = np.inf
    max_change = -np.inf
    max_norm = 0.0
    for state in range(num_states):
        best_value = -np.inf
        best_action = 0
        for action in range(num_actions):
            action_value = rewards[state, action] + gamma * expected_values[state * num_actions + action]
            best_action = action if action_value > best_value else best_action
            best_value = max(best_value, action_value)
        change = best_value - previous_values[state]
        values[state] = best_value
        policy[state] = best_action
        min_change = min(min_change, change)
        max_change = max(max_change, change)
        max_norm = max(max_norm, abs(best_value))
    for state, action in enumerate(previous_policy):
        action_value = rewards[state, action] + gamma * expected_values[state * num_actions + action]
        if action_value >= values[state] - TIE_TOLERANCE * max_norm:
            policy[state] = action
    return values, policy, min_change, max_change, max_norm


@compiled
def add_rewards(
    expected_values: Array, rewards: Array, gamma: float, previous_values: Array
) -> tuple[Array, float]:
    """Return rewards + γ·expected_values, computed in place, and the span of its change.

    The span is the maximum minus the minimum of the difference from `previous_values`.
    """
    min_change = np.inf
    max_change = -np.inf
    for state in range(len(previous_values)):
        value = rewards[state] + gamma * expected_values[state]
        expected_values[state] = value
        change = value - previous_values[state]
        min_change = min(min_change, change)
        max_change = max(max_change, change)
    return expected_values, max_change - min_change


class GaussSeidel:
    """In-place backups, ordered by distance to the best states so that one sweep propagates a reward.

    Args:
        model: The decision process.
        values: An estimate of the values, shape (S,), whose maximizers are the best states.
    """

    def __init__(self, model: Model, values: Array) -> None:
        entries = model.entries
        self._gamma = model.gamma
        adjacency = sparse.csr_array(
            (entries.data, entries.indices, entries.indptr[:: model.actions]), (model.states, model.states)
        )
        connected_states, successors = search_backward(adjacency, values == values.max())
        self._order = np.concatenate([connected_states, np.flatnonzero(successors < 0)])
        # The states are renumbered in that order. With unsigned indices, numba omits the wraparound check.
        self._positions = np.empty(model.states, np.uint32)
        self._positions[self._order] = np.arange(model.states)
        rows = entries[(self._order[:, None] * model.actions + np.arange(model.actions)).ravel()]
        columns = self._positions.take(rows.indices)
        self._P = (rows.indptr.astype(np.uint64), columns, rows.data)
        self._rewards = model.masked_rewards.take(self._order, 0)
        self._policy_weights = (
            np.zeros(model.states + 1, np.uint64),
            np.empty_like(columns),
            np.empty_like(rows.data),
        )

    def improve_values(self, values: Array, max_sweeps: int, tolerance: float) -> Array:
        """Return `values` after one greedy sweep and up to `max_sweeps` sweeps of policy evaluation.

        The evaluation stops once no value changes by more than `tolerance`.
        """
        ordered_values = values.take(self._order)
        rewards = _run_greedy_sweep(self._P, self._rewards, self._gamma, ordered_values, self._policy_weights)
        _run_evaluation_sweeps(self._policy_weights, rewards, ordered_values, max_sweeps, tolerance)
        return np.asarray(ordered_values.take(self._positions))


@compiled
def _run_greedy_sweep(
    P: CsrArrays, rewards: Array, gamma: float, values: Array, policy_weights: CsrArrays
) -> Array:
    """Update `values` in place, fill `policy_weights` with W, and return b.

    V = b + W·V is the Bellman equation of the greedy policy, with self-transitions summed in closed form.
    """
    offsets, successors, probabilities = P
    policy_offsets, policy_successors, weights = policy_weights
    num_states, num_actions = rewards.shape
    entry_count = 0
    policy_rewards = np.empty(len(values))
    # Tracking the best action's factor in a variable instead compiles to an unpredictable branch.
    factors = np.empty(num_actions)
    for state in range(num_states):
        best_value = -np.inf
        best_action = 0
        for action in range(num_actions):
            row = state * num_actions + action
            next_value = 0.0
            self_probability = 0.0
            for entry in range(offsets[row], offsets[row + 1]):
                if successors[entry] == state:
                    self_probability = probabilities[entry]
                else:
                    next_value += probabilities[entry] * values[successors[entry]]
            factor = 1 / (1 - gamma * self_probability) if self_probability != 0 else 1.0
            action_value = factor * (rewards[state, action] + gamma * next_value)
            factors[action] = factor
            best_action = action if action_value > best_value else best_action
            best_value = max(best_value, action_value)
        best_factor = factors[best_action]
        row = state * num_actions + best_action
        for entry in range(offsets[row], offsets[row + 1]):
            if successors[entry] != state:
                weight = best_factor * gamma * probabilities[entry]
                policy_successors[entry_count] = successors[entry]
                weights[entry_count] = weight
                entry_count += 1
        values[state] = best_value
        policy_offsets[state + 1] = entry_count
        policy_rewards[state] = best_factor * rewards[state, best_action]
    return policy_rewards


@compiled
def _run_evaluation_sweeps(
    policy_weights: CsrArrays, rewards: Array, values: Array, max_sweeps: int, tolerance: float
) -> None:
    """Iterate values = rewards + policy_weights·values in place, until no change exceeds `tolerance`."""
    offsets, successors, weights = policy_weights
    for _ in range(max_sweeps):
        max_change = 0.0
        for state in range(len(values)):
            value = rewards[state]
            for entry in range(offsets[state], offsets[state + 1]):
                value += weights[entry] * values[successors[entry]]
            max_change = max(max_change, abs(value - values[state]))
            values[state] = value
        if max_change <= tolerance:
            break
