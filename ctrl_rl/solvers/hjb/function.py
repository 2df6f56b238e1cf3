"""A cost-to-go and its greedy policy, as a Lyapunov function."""

from typing import override

from torch import Tensor

from ctrl_rl.lyapunov.function import LyapunovFunction, LyapunovOutput
from ctrl_rl.solvers.hjb.greedy import HamiltonianMinimizer
from ctrl_rl.solvers.hjb.value import CostToGo


class HJBFunction(LyapunovFunction):
    """Φ = J − J(goal), clipped at zero, and the input that minimizes the Hamiltonian of J.

    Args:
        value: The cost-to-go J.
        minimizer: Maps the state and ∇J to the greedy input.
    """

    has_greedy_action = True

    def __init__(self, value: CostToGo, minimizer: HamiltonianMinimizer) -> None:
        super().__init__()
        self.value = value
        self.minimizer = minimizer

    @override
    def compute_value(self, observation: Tensor, command: Tensor | None = None) -> Tensor:
        return self.value.subtract_goal_value(self.value(observation)[0])

    @override
    def compute_gradient(self, observation: Tensor, command: Tensor | None = None) -> Tensor:
        return self.value.forward(observation)[1]

    @override
    def compute_greedy_action(self, observation: Tensor, command: Tensor | None = None) -> Tensor:
        return self.minimizer.forward(observation, self.compute_gradient(observation))

    @override
    def evaluate(self, observation: Tensor, command: Tensor | None = None) -> LyapunovOutput:
        value, gradient = self.value(observation)
        action = self.minimizer(observation, gradient)
        return LyapunovOutput(self.value.subtract_goal_value(value), gradient, action)
