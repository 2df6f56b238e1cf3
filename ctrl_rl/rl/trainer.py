"""The training loop of every algorithm: act, step the envs, learn."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctrl_rl.errors import InputError, TrainingError
from ctrl_rl.rl.algorithm import Algorithm
from ctrl_rl.tasks.vec_env import VecEnv


def check_actions(source: str, actions: Any, shape: tuple[int, int]) -> None:
    """Raise InputError unless `actions`, which the algorithm's `source` returned, is a tensor of `shape`."""
    if not isinstance(actions, Tensor) or actions.shape != shape:
        found = f"shape {tuple(actions.shape)}" if isinstance(actions, Tensor) else type(actions).__name__
        raise InputError(f"The algorithm's {source} must return a tensor of shape {shape}, not {found}.")


class LoopProgress(NamedTuple):
    """The result of `TrainingLoop.run`.

    Attributes:
        next_tick: Index of the first step that was not taken.
        training_seconds: Wall time, without compilation.
        compile_seconds: Wall time of compilation.
    """

    next_tick: int
    training_seconds: float
    compile_seconds: float


class TrainingLoop:
    """Connects an agent to its envs. It writes no files, and does not evaluate.

    Args:
        agent: The learner.
        vec_env: Its training envs, on the agent's device or on the CPU.
    """

    def __init__(self, agent: Algorithm, vec_env: VecEnv) -> None:
        self.agent = agent
        self.vec_env = vec_env
        vec_env.compile_step(agent.compiled)
        reward = agent.problem.reward
        self._compute_reward = None if reward is None else agent.compiled(reward.forward)
        self._action_shape = (vec_env.num_envs, agent.problem.task.interface.action_size)
        self._is_same_device = vec_env.observation.device.type == agent.device.type

    @property
    def is_compiling(self) -> bool:
        """Whether a compiled step has yet to be called for the first time."""
        return not all(step.is_ready for step in self.agent.compiled_steps)

    def step(self, tick: int) -> None:
        """Take the step with the index `tick` in every env, and let the agent learn from it."""
        agent = self.agent
        observation = self.vec_env.observation
        if not self._is_same_device:
            observation = observation.to(agent.device)
        action = agent.act(observation, tick)
        check_actions("act", action, self._action_shape)
        transitions = self.vec_env.step(action)
        if not self._is_same_device:
            transitions = transitions.to(agent.device)
        if self._compute_reward is not None:
            transitions.reward.copy_(self._compute_reward(transitions.rows))
        agent.learn(transitions, tick)

    def run(self, ticks: range, timeout: float, is_interrupted: Callable[[], bool]) -> LoopProgress:
        """Take steps, and wait until the agent's updates are complete.

        Args:
            ticks: Indices of the steps to take.
            timeout: Seconds after which no further step is started.
            is_interrupted: Called after each step. True stops the loop.
        """
        previous_compile_seconds = self._sum_compile_seconds()
        start_time = time.perf_counter()
        next_tick = ticks.start
        for tick in ticks:
            self.step(tick)
            next_tick = tick + 1
            if is_interrupted() or time.perf_counter() - start_time > timeout:
                break
        self.agent.wait_for_updates()
        if self.agent.device.type == "cuda":
            torch.cuda.synchronize()  # Otherwise queued kernels would be timed as the caller's next work.
        compile_seconds = self._sum_compile_seconds() - previous_compile_seconds
        return LoopProgress(next_tick, time.perf_counter() - start_time - compile_seconds, compile_seconds)

    def collect_metrics(self, steps: int) -> dict[str, float]:
        """Return the agent's metrics, after checking that training is in a valid state.

        Args:
            steps: The number of env steps so far, for the error message.

        Raises:
            TrainingError: An env has reported a fault, or a metric is not finite.
        """
        self.vec_env.check_faults()
        metrics = self.agent.metrics()
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise TrainingError(
                    f"By step {steps:,}, {name} or its gradient was not finite. Check phi and any extra "
                    "loss (a square root or norm has no gradient at zero), or lower the learning rate."
                )
        return metrics

    def _sum_compile_seconds(self) -> float:
        return sum(step.compile_seconds for step in self.agent.compiled_steps)
