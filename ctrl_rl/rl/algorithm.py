"""The protocol that an algorithm implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ctrl_rl.compilation.compiled_step import CompiledStep
from ctrl_rl.config.workflows import TrainConfig
from ctrl_rl.deploy.interface import Interface
from ctrl_rl.errors import InputError
from ctrl_rl.lyapunov.prior import Prior
from ctrl_rl.lyapunov.rewards import Reward
from ctrl_rl.lyapunov.scaled_phi import ScaledPhi
from ctrl_rl.tasks.task import Task
from ctrl_rl.tasks.transitions import Transitions

ExtraLoss = Callable[[Any, Transitions], Tensor]
"""Maps (agent, batch) to a scalar, which is added to the losses of both the actor and the critic."""

ALGORITHM_SETTINGS = (
    "hidden",
    "activation",
    "gamma",
    "extra_losses",
    "phi",
    "ppo",
    "trust_region",
    "ddpg",
    "hjb",
    "reward",
    "lyapunov.critic",
    "time.discount_rate",
    "time.warmup",
    "time.noise",
    "time.updates_per_second",
)
"""The settings and groups that have an effect only if the algorithm reads them."""

SEED_LIMIT = 2**62


@dataclass(frozen=True)
class Problem:
    """What an algorithm is given. The parts that the settings switch off are None.

    Args:
        task: The task, whose `interface` has the sizes and the action bounds.
        config: The run's settings.
        lyapunov: Φ for the critic. Calling it on observations gives ψ = log(1 + Φ / unit).
        base_action: Maps observations to an output whose `action` is the Φ-greedy action.
        extra_losses: The user's loss terms.
        reward: The changed reward. The training loop has applied it to the transitions that `learn` gets.
    """

    task: Task
    config: TrainConfig
    lyapunov: ScaledPhi | None = None
    base_action: Prior | None = None
    extra_losses: Sequence[ExtraLoss] = ()
    reward: Reward | None = None


class Workload(NamedTuple):
    """The size of a run's optimization, which decides its device and whether it is compiled."""

    gradient_steps: float
    batch_size: int


class Algorithm(nn.Module, ABC):
    """The base class of learners. A subclass sets `policy`, and implements `act` and `learn`.

    A checkpoint holds `state_dict()`. Resuming is exact if all mutable state is in parameters and buffers,
    time is counted by `tick`, and noise is drawn from `random`. Observations and actions are in the task's
    units.

    Args:
        problem: The task, the settings, Φ and the base action.

    Attributes:
        problem: The argument.
        config: The run's settings. `config.options` has the user's.
        device: The device of the parameters, observations and transitions.
        random: A seeded `torch.Generator` on that device, whose state is in the checkpoint.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    """Settings that replace the general defaults for this algorithm."""
    learns: ClassVar[bool] = True
    """False makes `steps` zero: the policy is evaluated and saved as it is constructed."""
    policy: nn.Module
    """Maps raw observations to bounded actions, without exploration. This is what is saved."""

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.problem = problem
        self.config = problem.config
        self.device = torch.device(problem.config.device)
        self.random = torch.Generator(self.device).manual_seed(int(torch.randint(SEED_LIMIT, ())))
        self.compiled_steps: list[CompiledStep] = []

    @abstractmethod
    def act(self, observation: Tensor, tick: int) -> Tensor:
        """Choose an exploratory action for each env.

        Args:
            observation: Shape (num_envs, observation_size).
            tick: Index of this step of the envs in the run, from 0.

        Returns:
            Actions within the task's bounds, shape (num_envs, action_size).
        """

    @abstractmethod
    def learn(self, transitions: Transitions, tick: int) -> None:
        """Store the results of the latest actions, and update the networks if an update is due.

        Args:
            transitions: One transition for each env.
            tick: The value that the preceding `act` was given.
        """

    def wait_for_updates(self) -> None:
        """Finish any update that runs in the background. It is called before the agent is read or saved."""

    def truncate_episodes(self, tick: int) -> None:
        """Record that all episodes were truncated, as happens on resuming an env whose state is not saved.

        Args:
            tick: Index of the first step of the new episodes.
        """

    def metrics(self) -> dict[str, float]:
        """Return columns for metrics.csv, by name. A value that is not finite stops the run."""
        return {}

    @classmethod
    def get_used_settings(cls, config: TrainConfig) -> frozenset[str] | None:
        """Declare which of ALGORITHM_SETTINGS the algorithm reads. Giving any other of them is an error.

        Args:
            config: The run's settings, since one setting may decide whether another is read.

        Returns:
            Dotted keys, or None to accept all.
        """
        return None

    @classmethod
    def estimate_workload(cls, config: TrainConfig) -> Workload:
        """Return the number of gradient steps in the run, and the number of samples in each.

        Args:
            config: The run's settings.
        """
        return Workload(0, 0)

    @classmethod
    def estimate_float_counts(cls, config: TrainConfig, interface: Interface) -> dict[str, float]:
        """Estimate the memory that training needs. A run that would not fit is refused before it starts.

        Args:
            config: The run's settings.
            interface: The task's observation and action sizes.

        Returns:
            The number of floats in each large allocation, by a description that names its settings.
        """
        return {}

    @classmethod
    def choose_torch_threads(cls, config: TrainConfig) -> int:
        """Return the number of intra-op threads for training.

        Args:
            config: The run's settings.
        """
        return 1

    def compiled(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Compile a step, with its gradients and in-place updates, into one graph if `config.compile` is set.

        Args:
            step: Takes tensors, and returns one tensor or None. It may update parameters and buffers in
                place. Python values in it are frozen at the first call.

        Returns:
            A function with the same arguments and effects.
        """
        if not self.config.compile:
            return step
        self.compiled_steps.append(CompiledStep(step, self))
        return self.compiled_steps[-1]

    def compute_extra_loss(self, batch: Transitions) -> Tensor | float:
        """Return the sum of the user's loss terms, or 0.0 if there are none.

        Args:
            batch: The transitions that each term is given.

        Raises:
            InputError: A term is not a scalar tensor.
        """
        terms = [loss(self, batch) for loss in self.problem.extra_losses]
        if not all(isinstance(term, Tensor) and term.numel() == 1 for term in terms):
            raise InputError("An extra loss must return a scalar tensor, such as a mean over the batch.")
        return sum((term.sum() for term in terms), 0.0)

    def make_scalar_tensors(self, *values: float) -> tuple[Tensor, ...]:
        """Return scalar tensors on `device`. A compiled step takes them as inputs, so a sweep compiles once.

        Args:
            *values: The value of each tensor.
        """
        return tuple(torch.tensor(float(value), device=self.device) for value in values)

    def normal(self, *shape: int) -> Tensor:
        """Draw standard normal noise on `device` from `random`.

        Args:
            *shape: The size of each dimension.
        """
        return torch.randn(shape, generator=self.random, device=self.device)

    def get_extra_state(self) -> Tensor:
        """Return the state of `random`, which torch adds to `state_dict()`."""
        return self.random.get_state()

    def set_extra_state(self, state: Tensor) -> None:
        """Restore `random`. Torch calls this from `load_state_dict`.

        Args:
            state: A result of `get_extra_state`.
        """
        self.random.set_state(state.cpu())
