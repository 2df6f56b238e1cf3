"""What a task with a periodic goal, such as a gait, tells the solver of its Φ."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from ctrl_rl.tasks.env_batch import Array
from ctrl_rl.tasks.transitions import Transitions


@dataclass(frozen=True)
class PeriodicProblem:
    """A cost ‖y‖² to minimize with the action trim + u·output_map, where u = K[phase]·x.

    Attributes:
        coordinates: Maps observations (..., observation_size) to the int64 phase, shape (...), and to x,
            shape (..., state_size), whose entries are of order 1.
        next_phases: The usual successor of each phase, shape (phase_count,). A phase at rest is its own.
        reference_size: The number of last entries of x that depend only on the command. One is constant.
        trim: The action for u = 0, shape (action_size,).
        output_map: Shape (input_size, action_size), with orthogonal rows.
        initial_gains: A first K, shape (phase_count, input_size, state_size).
        discount: Of the cost, per step.
        noise_scale: The standard deviation of the exploration noise on u.
        max_feedback: The part of u that does not follow from the command saturates at this size, where
            the linear models no longer hold.
        compute_residuals: Maps transitions to y, shape (..., residual_size).
    """

    coordinates: nn.Module
    next_phases: Array
    reference_size: int
    trim: Array
    output_map: Array
    initial_gains: Array
    discount: float
    noise_scale: float
    max_feedback: float
    compute_residuals: Callable[[Transitions], Tensor]
