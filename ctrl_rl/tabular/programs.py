"""The linear programming formulations of an MDP: over occupancy measures, and its dual over values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.optimize import linprog

from ctrl_rl.errors import InputError, NotConverged
from ctrl_rl.tabular import checks
from ctrl_rl.tabular.matrices import Array, Matrix
from ctrl_rl.tabular.mdp import MDP
from ctrl_rl.tabular.policies import from_occupancy

Constraints = Sequence[tuple[ArrayLike, float]]
"""Pairs of a cost of shape (S, A) and a limit on its expected discounted sum from the initial state."""

STATUS_INFEASIBLE = 2
STATUS_UNBOUNDED = 3


@dataclass(frozen=True)
class ProgramResult:
    """The primal and dual solutions of a linear program.

    Attributes:
        objective: The expected return J from the initial distribution.
        occupancy: The occupancy measure, shape (S, A). It sums to 1.
        policy: Probabilities, shape (S, A). Under a constraint, the optimal policy may be stochastic.
        values: The optimal values of the Lagrangian reward R − Σₖ λₖcₖ in every state, shape (S,).
        multipliers: The Lagrange multiplier λₖ = ∂J/∂limitₖ of each constraint, shape (K,).
    """

    objective: float
    occupancy: Array
    policy: Array
    values: Array
    multipliers: Array


class _Coefficients(NamedTuple):
    """The data of the linear programs, for N available state-action pairs and K constraints.

    Attributes:
        flow: The matrix of the flow conservation constraints, shape (S, N).
        rewards: Shape (N,).
        costs: Shape (K, N).
        limits: Shape (K,).
    """

    flow: Matrix
    rewards: Array
    costs: Array
    limits: Array


def _make_coefficients(mdp: MDP, constraints: Constraints) -> _Coefficients:
    checks.check_discounted(mdp.gamma)
    flow = mdp.make_policy_matrix(np.ones(mdp.shape)) - mdp.gamma * mdp.entries.T
    rewards = mdp.R[mdp.available]
    costs = [checks.to_finite_array("A cost", cost, mdp.shape)[mdp.available] for cost, _ in constraints]
    limits = checks.to_finite_array("The array of limits", [limit for _, limit in constraints])
    return _Coefficients(
        flow=sparse.csc_array(flow)[:, mdp.available.ravel()],
        rewards=rewards,
        costs=np.reshape(costs, (len(limits), len(rewards))),
        limits=limits,
    )


def _check_status(result: Any) -> None:
    if result.status in (STATUS_INFEASIBLE, STATUS_UNBOUNDED):  # an infeasible primal has an unbounded dual
        raise InputError("No policy satisfies all of the constraints.")
    if not result.success:
        raise NotConverged(f"The linear program failed: {result.message}")


def _make_result(mdp: MDP, visits: Array, values: Array, multipliers: Array, costs: Array) -> ProgramResult:
    occupancy = np.zeros(mdp.shape)
    occupancy[mdp.available] = (1 - mdp.gamma) * visits.clip(min=0)
    policy = from_occupancy(occupancy)
    is_visited = occupancy.any(1, keepdims=True)
    if not is_visited.all():
        # The program does not determine the policy or the values of states with no occupancy.
        lagrangian_rewards = np.full(mdp.shape, -np.inf)
        lagrangian_rewards[mdp.available] = mdp.R[mdp.available] - multipliers @ costs
        solution = MDP(mdp.P, lagrangian_rewards, mdp.gamma).solve()
        values = solution.values
        policy = np.where(is_visited, policy, mdp.probabilities(solution.policy))
    return ProgramResult(float(mdp.R[mdp.available] @ visits), occupancy, policy, values, multipliers)


def occupancy_program(mdp: MDP, constraints: Constraints = ()) -> ProgramResult:
    """Solve a constrained MDP as a linear program over occupancy measures ρ ≥ 0.

    It maximizes ρ·R/(1 − γ) subject to Σₐ ρ(s, a) = (1 − γ)ρ₀(s) + γ(Pᵀρ)(s) and ρ·cₖ/(1 − γ) ≤ dₖ.

    Args:
        mdp: The decision process, with γ < 1.
        constraints: K pairs of a cost cₖ, shape (S, A), and a limit dₖ on its expected discounted sum.

    Returns:
        The `objective`, the `occupancy` and the `policy` of shape (S, A), the Lagrange `multipliers` λ of
        shape (K,), and the optimal `values` of the reward R − Σₖ λₖcₖ, shape (S,).

    Raises:
        InputError: The constraints are infeasible.
        NotConverged: The solver failed.
    """
    flow, rewards, costs, limits = _make_coefficients(mdp, constraints)
    result = linprog(-rewards, A_ub=costs, b_ub=limits, A_eq=flow, b_eq=mdp.start)
    _check_status(result)
    return _make_result(mdp, result.x, -result.eqlin.marginals, -result.ineqlin.marginals, costs)


def value_program(mdp: MDP, constraints: Constraints = ()) -> ProgramResult:
    """Solve a constrained MDP by the dual of `occupancy_program`, over values V and multipliers λ ≥ 0.

    It minimizes ρ₀·V + λ·d subject to V(s) ≥ R(s, a) − Σₖ λₖcₖ(s, a) + γ(PV)(s, a).

    Args:
        mdp: The decision process, with γ < 1.
        constraints: K pairs of a cost cₖ, shape (S, A), and a limit dₖ on its expected discounted sum.

    Returns:
        The `objective`, the `occupancy` and the `policy` of shape (S, A), the Lagrange `multipliers` λ of
        shape (K,), and the optimal `values` of the reward R − Σₖ λₖcₖ, shape (S,).

    Raises:
        InputError: The constraints are infeasible.
        NotConverged: The solver failed.
    """
    flow, rewards, costs, limits = _make_coefficients(mdp, constraints)
    bounds = [(None, None)] * mdp.states + [(0, None)] * len(limits)
    bellman_matrix = -sparse.hstack([flow.T, sparse.csr_array(costs.T)])
    result = linprog(np.concatenate([mdp.start, limits]), A_ub=bellman_matrix, b_ub=-rewards, bounds=bounds)
    _check_status(result)
    values, multipliers = np.split(result.x, [mdp.states])
    return _make_result(mdp, -result.ineqlin.marginals, values, multipliers, costs)


def evaluation_program(mdp: MDP, policy: Any) -> ProgramResult:
    """Evaluate a policy by the linear program with the constraint ρ = π·[(1 − γ)ρ₀ + γPᵀρ].

    Args:
        mdp: The decision process, with γ < 1.
        policy: Probabilities of shape (S, A), actions of shape (S,), a `Softmax`, or None for uniform.

    Returns:
        The `objective`, the `occupancy` and the `policy` of shape (S, A), and as `values` the dual
        variables, which are Q, shape (S, A). `multipliers` is empty.

    Raises:
        NotConverged: The solver failed.
    """
    pair_process = mdp.pairs_under(policy)
    result = occupancy_program(MDP(pair_process.P, pair_process.R, mdp.gamma, start=pair_process.start))
    return ProgramResult(
        objective=result.objective,
        occupancy=result.occupancy.reshape(mdp.shape),
        policy=mdp.probabilities(policy),
        values=result.values.reshape(mdp.shape),
        multipliers=result.multipliers,
    )
