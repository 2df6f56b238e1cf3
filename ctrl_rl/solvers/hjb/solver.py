"""Solving a System's HJB equation: by collocation, and by rollouts if the cost-to-go is not smooth."""

import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ctrl_rl.dynamics.riccati import is_hurwitz, linearize
from ctrl_rl.dynamics.stability import compute_spectral_radius
from ctrl_rl.solvers.hjb.collocation import CollocationSolver
from ctrl_rl.solvers.hjb.config import SolverConfig
from ctrl_rl.solvers.hjb.initial_states import InitialStateSampler
from ctrl_rl.solvers.hjb.problem import NOT_STABILIZABLE, Problem
from ctrl_rl.solvers.hjb.rollouts import RolloutSolver
from ctrl_rl.solvers.hjb.solution import Outcome, Solution
from ctrl_rl.solvers.hjb.validation import validate_solution
from ctrl_rl.solvers.hjb.value import CostToGo
from ctrl_rl.solvers.hjb.verdict import Verdict
from ctrl_rl.solvers.progress import MetricsCallback, ProgressCallback

COLLOCATION_ITERATIONS = 150
FULL_EFFORT_PARAMETER_COUNT = 1200
"""A larger network gets fewer collocation iterations, since their cost grows with the cube of its size."""
ITERATION_REDUCTION_EXPONENT = 0.7
MIN_DEFAULT_COLLOCATION_WIDTH = 24
MAX_DEFAULT_COLLOCATION_WIDTH = 36
MAX_COLLOCATION_WIDTH = 48
MIN_PARAMETERS_PER_THREAD = 1000
"""With less work each, threads gain little on an idle machine and stall on a busy one."""
MAX_SMOOTH_RESIDUAL = 5e-3
"""A collocation result that passes validation with a residual below this needs no rollouts."""
COLLOCATION_PROGRESS = 0.3
"""The fraction of the progress bar that collocation takes."""

ROLLOUT_ITERATIONS = 400
ROLLOUT_WIDTH = 64
ROLLOUT_BRANCH_COUNT = 8
ROLLOUT_VALIDATION_FRACTIONS = (0.8, 0.9, 1.0)
"""The fractions of the iterations after which the cost-to-go is validated as a candidate."""

VALIDATION_STATE_COUNT = 400
BOUNDARY_STATE_COUNT = 128
MAX_HOLDS_PER_STEP = 3
"""The final validation holds each input for control_period, and at least the step divided by this."""


class _Candidate(NamedTuple):
    verdict: Verdict
    strategy: str
    value: CostToGo


class _Search:
    """Runs the strategies, and validates each candidate on one set of initial states."""

    def __init__(
        self,
        problem: Problem,
        config: SolverConfig,
        sampler: InitialStateSampler,
        report_progress: ProgressCallback,
        log_metrics: MetricsCallback,
    ) -> None:
        self._problem = problem
        self._config = config
        self._sampler = sampler
        self._report_progress = report_progress
        self._log_metrics = log_metrics
        self._initial_states = sampler.sample_validation_states(VALIDATION_STATE_COUNT)
        self._boundary_states = sampler.sample_boundary_states(BOUNDARY_STATE_COUNT)
        self.candidates: list[_Candidate] = []
        self.history: list[dict[str, Any]] = []
        self.model_steps = 0

    def run_collocation(self, max_threads: int) -> bool:
        """Return whether the result is accurate enough to skip the rollouts."""
        problem = self._problem
        even_state_size = 2 * (problem.system.state_size // 2)
        default_width = min(MIN_DEFAULT_COLLOCATION_WIDTH + even_state_size, MAX_DEFAULT_COLLOCATION_WIDTH)
        width = min(self._config.width or default_width, MAX_COLLOCATION_WIDTH)
        solver = CollocationSolver(problem, problem.make_value(width, 1), self._sampler.random)
        torch.set_num_threads(max(1, min(max_threads, solver.parameter_count // MIN_PARAMETERS_PER_THREAD)))
        size_ratio = min(1, FULL_EFFORT_PARAMETER_COUNT / solver.parameter_count)
        iteration_count = round(COLLOCATION_ITERATIONS * size_ratio**ITERATION_REDUCTION_EXPONENT)
        for _ in self._iterate("collocation", solver, iteration_count, (0, COLLOCATION_PROGRESS)):
            pass
        torch.set_num_threads(1)
        if solver.radius < 1 and self._config.strategy == "auto":
            return False
        verdict = self._add_candidate("collocation", solver.value)
        return solver.residual < MAX_SMOOTH_RESIDUAL and verdict.failure_reason is None

    def run_rollouts(self) -> None:
        value = self._problem.make_value(self._config.width or ROLLOUT_WIDTH, ROLLOUT_BRANCH_COUNT)
        solver = RolloutSolver(self._problem, value, self._sampler)
        pending_fractions = list(ROLLOUT_VALIDATION_FRACTIONS)
        for fraction in self._iterate("rollouts", solver, ROLLOUT_ITERATIONS, (COLLOCATION_PROGRESS, 1)):
            if fraction >= pending_fractions[0]:
                pending_fractions.pop(0)
                self._add_candidate("rollouts", value)

    def _iterate(
        self,
        strategy: str,
        solver: CollocationSolver | RolloutSolver,
        default_iteration_count: int,
        progress_range: tuple[float, float],
    ) -> Iterator[float]:
        """Record each iteration of `solver`, and yield the completed fraction."""
        iteration_count = math.ceil(self._config.effort * default_iteration_count)
        start, end = progress_range
        counted_steps = 0
        for iteration, error in enumerate(solver.iterate(iteration_count), 1):
            self.model_steps += solver.model_steps - counted_steps
            counted_steps = solver.model_steps
            row = {"step": self.model_steps, f"{strategy}_error": error}
            self.history.append(row)
            self._log_metrics(row)
            fraction = iteration / iteration_count
            self._report_progress(start + (end - start) * fraction, f"{strategy}, error {error:.1e}")
            yield fraction

    def _add_candidate(self, strategy: str, value: CostToGo) -> Verdict:
        verdict = validate_solution(
            self._problem, value, self._initial_states, self._problem.step_seconds, self._boundary_states
        )
        self.model_steps += verdict.model_steps
        self.candidates.append(_Candidate(verdict, strategy, copy.deepcopy(value)))
        return verdict


def find_local_instability(problem: Problem) -> str | None:
    """Return why the greedy policy leaves the goal unstable, or None. Its gain there is the LQR gain."""
    if not problem.has_exact_phi:  # K is then only an initial guess at the policy's gain.
        return None
    system = problem.system
    period = system.control_period
    # A discount keeps the cost finite where errors persist, so it can make an unstable goal optimal.
    allowed_rate = 0.0 if problem.is_cost_least_at_goal else system.discount_rate / 2
    closed_loop_matrix = problem.model.A - problem.model.B @ problem.K
    if not is_hurwitz(closed_loop_matrix - allowed_rate * np.eye(system.state_size)):
        if not problem.is_stabilizable():
            return f"its policy cannot reach the goal, because {NOT_STABILIZABLE}"
        return (
            "its policy leaves the goal unstable, which is optimal at "
            f"discount_rate={system.discount_rate:g}. Lower discount_rate"
        )
    sampled_model = linearize(system, period)
    if compute_spectral_radius(sampled_model.A, sampled_model.B, problem.K) < math.exp(allowed_rate * period):
        return None
    return f"the goal is unstable at a control_period of {period:g} s; try {problem.step_seconds:.1g} s"


def solve(
    problem: Problem,
    config: SolverConfig,
    seed: int,
    threads: int,
    report_progress: ProgressCallback,
    log_metrics: MetricsCallback,
) -> Solution:
    """Solve the HJB equation of `problem`. This seeds torch's global generator and sets its thread count.

    Args:
        problem: The plant and its costs.
        config: The strategy, the network's width and the effort.
        seed: Determines every random draw.
        threads: The most threads that collocation may use.
        report_progress: Called after each iteration.
        log_metrics: Called with each row of the history.

    Returns:
        The best candidate, whether or not it has converged.
    """
    random = np.random.default_rng(seed)
    torch.manual_seed(int(random.integers(2**62)))
    sampler = InitialStateSampler(problem, random)
    search = _Search(problem, config, sampler, report_progress, log_metrics)
    is_solved = False
    if config.strategy != "rollouts":
        is_solved = search.run_collocation(threads)
    if not is_solved and config.strategy != "collocation":
        search.run_rollouts()
    best = min(search.candidates, key=lambda candidate: candidate.verdict.rank)

    # The initial states that selected the candidate would bias its score, so these are new ones.
    initial_states = sampler.sample_validation_states(VALIDATION_STATE_COUNT)
    boundary_states = sampler.sample_boundary_states(BOUNDARY_STATE_COUNT)
    hold_seconds = max(problem.system.control_period, problem.step_seconds / MAX_HOLDS_PER_STEP)
    verdict = validate_solution(problem, best.value, initial_states, hold_seconds, boundary_states)
    report_progress(1, "")
    outcome = Outcome(
        strategy=best.strategy,
        failure_reason=find_local_instability(problem) or verdict.failure_reason,
        verdict=verdict,
        model_steps=search.model_steps + verdict.model_steps,
        history=search.history,
    )
    return Solution(problem, best.value, outcome)
