"""Detection of actions, observations and rewards that are not finite."""

import numpy as np
import torch
from torch import Tensor

from ctrl_rl.errors import TrainingError
from ctrl_rl.tasks.env_batch import Array
from ctrl_rl.tasks.transitions import Transitions

MAX_MAGNITUDE = 1e15
"""The largest observation or reward whose square, summed over a batch, still fits in float32."""
CHECKED_COLUMNS = {
    "first observation": "observation",
    "action": "action",
    "observation": "next_observation",
    "reward": "reward",
    "cost": "cost",
}
"""Each cause precedes its effects. The keys are the names in messages, the values those in Transitions."""


def is_in_range(values: Array) -> bool:
    """Return whether all `values` are finite and below MAX_MAGNITUDE."""
    if float(np.vdot(values, values)) < MAX_MAGNITUDE**2:  # sufficient, and twice as fast
        return True
    return float(np.abs(values).max(initial=0)) < MAX_MAGNITUDE


def make_fault_error(transitions: Transitions, step_counts: Array) -> TrainingError:
    """Return the error for the earliest faulty value.

    Args:
        transitions: One row per env, of which at least one is faulty.
        step_counts: The steps, summed over envs, before the batched step of each row. Shape (num_envs,).
    """
    transitions = transitions.to(torch.device("cpu"))
    faulty_envs = np.flatnonzero(~_find_valid_rows(transitions.rows).numpy())
    env = int(faulty_envs[step_counts[faulty_envs].argmin()])
    name, value = next(
        (name, value)
        for name, column in CHECKED_COLUMNS.items()
        for value in getattr(transitions[env], column).numpy().ravel()
        if not is_in_range(value)
    )
    return TrainingError(
        f"At step {step_counts[env] + env + 1}, env {env} had the {name} {value!s}. "
        f"It must be finite and below {MAX_MAGNITUDE:.0e}."
    )


class FaultLatch:
    """Keeps each env's first faulty transition on the device, until it is read back."""

    def __init__(self, transitions: Transitions, step_count: int) -> None:
        """Allocate for batches like `transitions`, the first of which follows `step_count` steps."""
        self._latched = Transitions(torch.zeros_like(transitions.rows), transitions.observation_size)
        self._is_valid = _find_valid_rows(self._latched.rows)
        self._step_counts = torch.full_like(self._is_valid, step_count, dtype=torch.int64)

    def record(self, transitions: Transitions) -> None:
        """Latch the faulty rows, and set their values that are not finite to zero in `transitions`."""
        rows = self._latched.rows
        torch.where(self._is_valid[:, None], transitions.rows, rows, out=rows)
        self._is_valid = _find_valid_rows(rows)
        self._step_counts.add_(self._is_valid, alpha=len(rows))
        transitions.rows.nan_to_num_(0, 0, 0)

    def check(self) -> None:
        """Raise TrainingError if a faulty row has been recorded."""
        if not self._is_valid.all():
            raise make_fault_error(self._latched, self._step_counts.numpy(force=True))


def _find_valid_rows(rows: Tensor) -> Tensor:
    return rows.abs().amax(1) < MAX_MAGNITUDE
