"""The Φ-greedy controller alone. Nothing is learned."""

from typing import override

from torch import Tensor

from ctrl_rl.config.workflows import TrainConfig
from ctrl_rl.errors import InputError
from ctrl_rl.rl.algorithm import Algorithm, Problem
from ctrl_rl.rl.policies import GreedyPolicy
from ctrl_rl.tasks.transitions import Transitions


class LQR(Algorithm):
    """Saves the base action as the policy."""

    learns = False
    policy: GreedyPolicy

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.base_action is None:
            raise InputError(
                "algo lqr needs a `solution`, or a task with an equilibrium; `ctrl-rl tasks` shows those."
            )
        self.policy = GreedyPolicy(problem.base_action, problem.task.interface)

    @classmethod
    @override
    def get_used_settings(cls, config: TrainConfig) -> frozenset[str]:
        return frozenset()

    @override
    def act(self, observation: Tensor, tick: int) -> Tensor:
        return self.policy.forward(observation)

    @override
    def learn(self, transitions: Transitions, tick: int) -> None:
        pass
