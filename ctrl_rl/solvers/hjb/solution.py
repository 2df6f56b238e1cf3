"""What the HJB solver returns."""

from dataclasses import dataclass
from typing import cast

from torch import Tensor

from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.lyapunov.source import LyapunovSource
from ctrl_rl.solvers.hjb.function import HJBFunction
from ctrl_rl.solvers.hjb.greedy import HamiltonianMinimizer
from ctrl_rl.solvers.hjb.problem import Problem
from ctrl_rl.solvers.hjb.validation import BOUNDS_TOLERANCE
from ctrl_rl.solvers.hjb.value import CostToGo
from ctrl_rl.solvers.hjb.verdict import Verdict


@dataclass(frozen=True)
class Outcome:
    """The record of one solve."""

    strategy: str
    """Which of collocation and rollouts gave the cost-to-go."""
    failure_reason: str | None
    """Why the solution has not converged, or None if it has."""
    verdict: Verdict
    """The statistics of the final validation."""
    model_steps: int
    """The evaluations and steps of the plant, including those of validation."""
    history: list[dict[str, float]]
    """For each iteration, the model steps so far and the strategy's relative error."""


class Solution(LyapunovSource):
    """A cost-to-go and its greedy policy, with the result of their validation.

    `solve_hjb` and `load_solution` return one. `train` takes it as `solution`.

    Args:
        problem: The System, with its linearization and scales.
        value: The fitted cost-to-go. It is moved to the CPU and frozen.
        outcome: The record of the solve.

    Attributes:
        system: The System that was solved.
        verdict: The statistics of the closed loop from the validation's initial states.
    """

    def __init__(self, problem: Problem, value: CostToGo, outcome: Outcome) -> None:
        self.value = value.cpu().requires_grad_(False)
        super().__init__(problem.system, HJBFunction(self.value, HamiltonianMinimizer(problem.system)))
        self.problem = problem
        self.outcome = outcome
        self.verdict = outcome.verdict

    @property
    def converged(self) -> bool:
        """Whether the solution passed validation. If not, `print(solution)` gives the cause."""
        return self.outcome.failure_reason is None

    def cost_to_go[States: (Tensor, Array)](self, x: States) -> States:
        """Return J, the expected discounted cost under the greedy policy. It is differentiable in `x`.

        With diffusion, J is not zero at the goal.

        Args:
            x: States of shape (..., state_size), as a tensor or an array in float32 or float64.

        Returns:
            Shape (...), with the type, precision and device of `x`.
        """
        return self._apply(x, lambda function, rows: cast(HJBFunction, function).value(rows)[0])

    def __repr__(self) -> str:
        verdict = self.verdict
        sentences = [
            "Converged." if self.converged else f"NOT CONVERGED: {self.outcome.failure_reason}.",
            f"Relative residual {verdict.residual:.1e}.",
        ]
        if verdict.cost is not None:
            sentences.append(f"Mean cost {verdict.cost:.5g}; {verdict.lost:.1%} of initial states fail.")
        sentences.append(f"Under LQR, {verdict.lqr_lost:.1%} fail.")
        if rate := verdict.boundary_failure_rate:
            sentences.append(f"The policy fails from {rate:.1%} of the boundary states.")
        if verdict.lqr_cost is not None:
            costs = f"{verdict.lqr_cost:.5g} against {verdict.cost_beside_lqr:.5g}"
            sentences.append(f"Where both succeed, LQR costs {costs}.")
        if excursions := self.describe_excursions():
            exit_rate = f"{verdict.bounds_exit_rate:.1%} of trajectories leave state_bounds"
            sentences.append(f"{exit_rate}: {', '.join(excursions)}.")
        return " ".join(sentences)

    def describe_excursions(self) -> list[str]:
        """Return a phrase for each side of state_bounds that the validation's trajectories crossed."""
        verdict = self.verdict
        if verdict.state_min is None or verdict.state_max is None:
            return []
        low, high = self.system.domain
        phrases = []
        for index, tolerance in enumerate(BOUNDS_TOLERANCE * self.system.domain.half_widths):
            if verdict.state_min[index] < low[index] - tolerance:
                phrases.append(f"x[{index}] reaches {verdict.state_min[index]:.4g} against {low[index]:.4g}")
            if verdict.state_max[index] > high[index] + tolerance:
                phrases.append(f"x[{index}] reaches {verdict.state_max[index]:.4g} against {high[index]:.4g}")
        return phrases
