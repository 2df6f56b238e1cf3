"""A Lyapunov function as a learner takes it: a base action, a residual gate and features."""

from abc import abstractmethod
from typing import NamedTuple, override

import torch
from torch import Tensor

from ctrl_rl.checkpoint_keys import migrate_format1_keys
from ctrl_rl.dynamics.predictor import Predictor
from ctrl_rl.errors import InputError
from ctrl_rl.lyapunov.function import LyapunovFunction
from ctrl_rl.lyapunov.source import LyapunovSource
from ctrl_rl.tasks.task import Task

MIN_LEVEL = 1e-20
"""The smallest scale of Φ. It keeps ratios finite where Φ is zero."""


def add_level(value: Tensor, level: Tensor) -> Tensor:
    """Return `value`, shape (..., 1), plus the scalar `level`, in a form that survives export.

    The ONNX optimizer removes the addition of a scalar below 1e-8, which would leave 0/0 at the goal.
    It keeps that of a vector.
    """
    return value + level[None]


class PriorOutput(NamedTuple):
    """What a prior gives a learner for a batch of observations."""

    action: Tensor
    """The greedy action before the task's action bounds, shape (..., action_size)."""
    residual_gate: Tensor
    """The factor on the residual action: 0 at the goal, and near 1 far from it. Shape (..., 1)."""
    features: Tensor
    """Bounded extra inputs for the networks, shape (..., feature_count)."""


class Prior(LyapunovFunction):
    """A Lyapunov function with a greedy action, scaled to a task. It takes any leading batch shape.

    Attributes:
        feature_count: The size of `PriorOutput.features`.
        initial_level: The median of Φ over the task's initial observations.
        trusted_level: The value of Φ at which the residual gate is 1/2.
    """

    has_greedy_action = True
    feature_count: int
    initial_level: Tensor
    trusted_level: Tensor

    def __init__(self) -> None:
        super().__init__()
        migrate_format1_keys(self, {"start_level": "initial_level"})

    @abstractmethod
    def forward(self, observation: Tensor, command: Tensor | None = None) -> PriorOutput:
        """Return the base action, the residual gate and the features.

        Args:
            observation: Shape (..., observation_size).
            command: Shape (..., command_size). None or empty for a fixed goal.
        """

    @override
    def compute_greedy_action(self, observation: Tensor, command: Tensor | None = None) -> Tensor:
        return self.forward(observation, command).action

    def _fit_levels(self, initial_observations: Tensor, trust: float) -> None:
        """Set `initial_level` from sample observations, and `trusted_level` to `trust` times that."""
        median = self.compute_value(initial_observations).detach().median()
        self.register_buffer("initial_level", median.clamp(min=MIN_LEVEL))
        self.register_buffer("trusted_level", (trust * self.initial_level).clamp(min=MIN_LEVEL))

    def _compute_residual_gate(self, value: Tensor) -> Tensor:
        return value / add_level(value, self.trusted_level)


def _flatten_batch(observation: Tensor, command: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return both arguments with one batch dimension."""
    rows = observation.reshape(-1, observation.shape[-1])
    if command is None:
        return rows, None
    return rows, command.reshape(rows.shape[0], command.shape[-1])


class SystemPrior(Prior):
    """The Lyapunov function of a nominal System, as Φ and the base action for learning on the real plant.

    Its features are the relative value, the relative gradient if that has a closed form, and the action.

    Args:
        source: The System and its function, which is copied and frozen.
        task: Its observation must be the System's state, and its action the System's input.
        trust: `trusted_level` as a fraction of `initial_level`.
        initial_observations: A sample of shape (batch_size, observation_size).

    Raises:
        InputError: The sizes of the task are not those of the System.
    """

    state_scale: Tensor

    def __init__(
        self, source: LyapunovSource, task: Task, trust: float, initial_observations: Tensor
    ) -> None:
        super().__init__()
        system = source.system
        interface = task.interface
        if (interface.observation_size, interface.action_size) != (system.state_size, system.input_size):
            raise InputError(
                f"The solution has {system.state_size} states and {system.input_size} inputs, but the task "
                f"has {interface.observation_size} observations and {interface.action_size} actions."
            )
        self.predictor = Predictor(system, interface.control_period or system.control_period)
        self.function = source.make_function()
        self.register_buffer("state_scale", torch.tensor(system.scale, dtype=torch.float32), persistent=False)
        self._fit_levels(initial_observations, trust)
        self.feature_count = self.forward(initial_observations).features.shape[-1]
        migrate_format1_keys(self, {"feedback": "function"})

    @override
    def forward(self, observation: Tensor, command: Tensor | None = None) -> PriorOutput:
        value, gradient, action = self.function.evaluate(*_flatten_batch(observation, command))
        value = value[:, None]
        value_scale = add_level(value, self.initial_level)
        features = [value / value_scale]
        if gradient is not None:
            relative_gradient = gradient * self.state_scale / value_scale
            squared_norm = relative_gradient.square().sum(-1, keepdim=True)
            features.append(relative_gradient * (1 + squared_norm).rsqrt())
        features.append(action)
        outputs = (action, self._compute_residual_gate(value), torch.cat(features, -1))
        return PriorOutput(*(output.reshape(*observation.shape[:-1], -1) for output in outputs))

    @override
    def compute_value(self, observation: Tensor, command: Tensor | None = None) -> Tensor:
        value = self.function.compute_value(*_flatten_batch(observation, command))
        return value.reshape(observation.shape[:-1])

    @override
    def compute_next_value(
        self, observation: Tensor, action: Tensor, command: Tensor | None = None
    ) -> Tensor:
        return self.compute_value(self.predictor(observation, action), command)
