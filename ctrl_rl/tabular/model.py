"""The validated tables of a finite decision process, on which chains, MDPs, planners and learners build."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from ctrl_rl.errors import InputError
from ctrl_rl.tabular import checks
from ctrl_rl.tabular.matrices import Array, Matrix, compute_entry_rows
from ctrl_rl.tabular.sampling import SamplingTables

RewardFunction = Callable[[Array, Array, Array, Array], Array]
"""Maps the states, actions, next states and rewards of all transitions to new rewards."""


class Model:
    """The transition probabilities, rewards, discount factor and initial distribution of an MDP.

    `MDP` documents the arguments and the attributes.
    """

    def __init__(
        self, P: Any, R: Any, gamma: float, *, start: Any = None, available: ArrayLike | None = None
    ) -> None:
        rows, self.states, self.actions = checks.to_stacked_rows("P", P)
        shape = (self.states, self.actions)
        self.shape = shape
        self.gamma = checks.to_float("gamma", gamma, 0, 1)
        self.start = checks.to_distribution("start", start, self.states)
        if available is None:
            self.available: Array = np.ones(shape, bool)
        else:
            self.available = checks.to_finite_array("available", available, shape) > 0

        rewards = checks.to_matrix("R", R)
        if rewards.shape == rows.shape[:1]:
            rewards = rewards.reshape(shape)
        has_transition_rewards = sparse.issparse(rewards) or rewards.ndim == 3
        if not has_transition_rewards and rewards.shape == shape:
            is_unavailable = rewards == -np.inf
            if is_unavailable.any():
                self.available = self.available & ~is_unavailable
                rewards = np.where(is_unavailable, 0, rewards)

        self.is_masked = not self.available.all()
        if self.is_masked and not (has_action := self.available.any(1)).all():
            raise InputError(f"State {int(has_action.argmin())} has no available action.")
        is_used = self.available.ravel() if self.is_masked else None
        self.P = checks.to_stochastic_matrix(rows, self._describe_row, is_used)

        self._transition_rewards: Array | None = None
        if not has_transition_rewards:
            self.R = checks.to_finite_array("R", rewards, shape)
            if self.is_masked:
                self.R = self.R * self.available
        elif rewards.shape in ((*shape, self.states), rows.shape):
            self._set_rewards(rewards.reshape(rows.shape)[self.entry_rows, self.entries.indices])
        else:
            raise InputError(f"R has shape {rewards.shape}, but must have {shape}, or the shape of P.")

    @cached_property
    def entries(self) -> Matrix:
        """P as a CSR array, shape (S·A, S). Each stored entry is one transition."""
        return sparse.csr_array(self.P)

    @cached_property
    def entry_rows(self) -> Array:
        """The row s·A + a of each transition in `entries`, shape (entries.nnz,)."""
        return compute_entry_rows(self.entries)

    @property
    def entry_rewards(self) -> Array:
        """The reward of each transition in `entries`, shape (entries.nnz,)."""
        if self._transition_rewards is None:
            return np.asarray(self.R.ravel()[self.entry_rows])
        return self._transition_rewards

    @property
    def masked_rewards(self) -> Array:
        """R with −∞ for unavailable actions, shape (S, A)."""
        return np.where(self.available, self.R, -np.inf) if self.is_masked else np.ascontiguousarray(self.R)

    @cached_property
    def terminal(self) -> Array:
        """Mask of the states that are absorbing with reward 0 under every available action, shape (S,)."""
        rows = np.arange(self.P.shape[0])
        is_absorbing = self.P[rows, rows // self.actions] > 0.5
        # Successors are counted, since P[s, s] rounds to 1 if the probability of leaving is small enough.
        is_absorbing[is_absorbing] = (self.P[is_absorbing] > 0).sum(axis=1) == 1
        is_terminal_pair = is_absorbing.reshape(self.shape) & (self.R == 0)
        return np.asarray((is_terminal_pair | ~self.available).all(1))

    @property
    def sampling_tables(self) -> SamplingTables:
        """The model as the flat arrays that the compiled samplers read."""
        return SamplingTables(
            offsets=self.entries.indptr.astype(np.intp),
            successors=self.entries.indices.astype(np.intp),
            probabilities=self.entries.data,
            rewards=self.entry_rewards,
            terminal=self.terminal,
            cumulative_start=self.start.cumsum(),
        )

    def average_over_successors(self, entry_values: Array) -> Array:
        """Return Σₛ' P(s'|s, a)·x(s, a, s') for a quantity x of each transition.

        Args:
            entry_values: x for each transition in `entries`, shape (entries.nnz,).

        Returns:
            The conditional expectations, shape (S, A), with 0 for unavailable actions.
        """
        sums = np.bincount(self.entry_rows, self.entries.data * entry_values, self.P.shape[0])
        return np.asarray(sums.reshape(self.shape) * self.available)

    def backup(self, values: ArrayLike) -> Array:
        """Return the Bellman backup Q(s, a) = R(s, a) + γ Σₛ' P(s'|s, a) V(s').

        Args:
            values: V, shape (S,).

        Returns:
            Q, shape (S, A), with −∞ for unavailable actions.
        """
        discounted_values = self.gamma * checks.to_finite_array("values", values, (self.states,))
        action_values: Array = (self.P @ discounted_values).reshape(self.shape)
        action_values += self.masked_rewards
        return action_values

    def probabilities(self, policy: Any) -> Array:
        """Validate a policy and return its action probabilities π(a|s).

        Args:
            policy: Probabilities of shape (S, A), an action for each state of shape (S,), a `Softmax`, or
                None for the uniform distribution over the available actions.

        Returns:
            π, shape (S, A).

        Raises:
            InputError: A row is not a distribution, or the policy takes an unavailable action.
        """
        if policy is None:
            return np.asarray(self.available / self.available.sum(1, keepdims=True))
        if np.shape(policy) == (self.states,):
            probabilities = np.eye(self.actions)[checks.to_indices("policy", policy, self.actions)]
        else:
            probabilities = checks.to_stochastic_matrix(
                checks.to_finite_array("policy", policy, self.shape, (self.states,)),
                lambda state: f"The policy's probabilities in state {state}",
            )
        if self.is_masked:
            invalid_pairs = np.argwhere((probabilities > 0) & ~self.available)
            if len(invalid_pairs) > 0:
                state, action = invalid_pairs[0]
                raise InputError(
                    f"The policy takes action {action} in state {state}, where it is unavailable."
                )
        return np.ascontiguousarray(probabilities)

    def make_policy_matrix(self, probabilities: Array) -> Matrix:
        """Return Π with Π[s, s·A + a] = π(a|s), so that ΠP is the policy's transition matrix and ΠQ = V.

        Args:
            probabilities: π, shape (S, A).

        Returns:
            A CSR array, shape (S, S·A).
        """
        pairs = np.flatnonzero(probabilities)
        return sparse.csr_array(
            (probabilities.flat[pairs], (pairs // self.actions, pairs)), self.P.shape[::-1]
        )

    def replace(self, *, gamma: float | None = None, start: Any = None) -> Self:
        """Return a copy with another discount factor or initial distribution.

        Args:
            gamma: The discount factor, from 0 to 1. None keeps the current one.
            start: Probabilities of shape (S,), or a state. None keeps the current distribution.

        Returns:
            A model that uses the same P and R arrays.
        """
        model = copy.copy(self)
        if gamma is not None:
            model.gamma = checks.to_float("gamma", gamma, 0, 1)
        if start is not None:
            model.start = checks.to_distribution("start", start, self.states)
        return model

    def with_rewards(self, reward: RewardFunction) -> Self:
        """Return a copy whose reward on each transition is r' = reward(s, a, s', r).

        Args:
            reward: Is called once, with arrays of the states, actions, next states and current rewards of
                all transitions, and returns an array of the same length.

        Returns:
            A model with the same dynamics. Its terminal states are determined from the new rewards.
        """
        model = copy.copy(self)
        states, actions = np.divmod(self.entry_rows, self.actions)
        model._set_rewards(reward(states, actions, self.entries.indices, self.entry_rewards))
        vars(model).pop("terminal", None)
        return model

    def _set_rewards(self, entry_rewards: Array) -> None:
        self._transition_rewards = checks.to_finite_array("R", entry_rewards, self.entries.data.shape)
        self.R = self.average_over_successors(self._transition_rewards)

    def _describe_row(self, row: int) -> str:
        action = f" and action {row % self.actions}" if self.actions > 1 else ""
        return f"The transition probabilities of state {row // self.actions}{action}"
