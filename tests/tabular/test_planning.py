import itertools

import numpy as np
import pytest
from hypothesis import given
from quantecon.markov import DiscreteDP
from scipy import sparse

from ctrl_rl import InputError, NotConverged, tabular
from ctrl_rl.tabular import MDP, examples, policies
from mdps import few_examples, make_random_problem, make_switch_problem, seeds, sum_value_series

METHODS = [MDP.solve, tabular.value_iteration, tabular.policy_iteration, tabular.modified_policy_iteration]
PROGRAMS = [tabular.occupancy_program, tabular.value_program]


@few_examples
@given(seeds)
def test_every_method_matches_the_best_deterministic_policy(seed):
    mdp, policy = make_random_problem(seed, 3, 2)
    deterministic_policies = np.eye(2)[list(itertools.product(range(2), repeat=3))]
    optimal_values = np.max([sum_value_series(mdp, candidate) for candidate in deterministic_policies], 0)
    for method in METHODS:
        solution = method(mdp)
        assert np.abs(solution.values - optimal_values).max() <= solution.error_bound + 1e-12
        assert solution.error_bound + 1e-12 <= 1.01e-6
        np.testing.assert_allclose(mdp.evaluate(solution.policy).values, optimal_values)
    for solve_program in PROGRAMS:
        result = solve_program(mdp)
        assert result.objective == pytest.approx(mdp.start @ optimal_values)
        assert mdp.evaluate(result.policy).objective == pytest.approx(mdp.start @ optimal_values)
        np.testing.assert_allclose(result.occupancy, mdp.occupancy(result.policy), atol=1e-9)
        np.testing.assert_allclose(result.values, optimal_values, atol=1e-6)

    # A greedy step improves the policy, and a backup is a contraction.
    evaluation = mdp.evaluate(policy)
    improved = mdp.evaluate(policies.greedy(evaluation.action_values))
    assert (improved.values >= evaluation.values - 1e-12).all()
    error_before = np.abs(evaluation.values - optimal_values).max()
    error_after = np.abs(evaluation.action_values.max(1) - optimal_values).max()
    assert error_after <= mdp.gamma * error_before + 1e-12


@few_examples
@given(seeds)
def test_evaluation_program_gives_the_action_values_and_the_occupancy(seed):
    mdp, policy = make_random_problem(seed, 3, 2)
    result = tabular.evaluation_program(mdp, policy)
    np.testing.assert_allclose(result.values, mdp.evaluate(policy).action_values, atol=1e-6)
    np.testing.assert_allclose(result.occupancy, mdp.occupancy(policy), atol=1e-7)


@pytest.mark.parametrize("tolerance", [1e-1, 1e-7])
@pytest.mark.parametrize(
    "make_mdp",
    [
        lambda: examples.random_mdp(700, 3, 2, 0.999),
        lambda: examples.gridworld(30, 30, 0.999, 0.3, goal=(7, 20)),
        lambda: MDP(examples.gridworld(28, 28, slip=0.2).P, np.random.default_rng(0).random((784, 4)), 0.999),
        lambda: MDP(examples.gridworld(9, 9).P.toarray(), np.random.default_rng(0).random((81, 4)), 0.99),
        lambda: examples.from_gymnasium("Taxi-v4", 0.99),
        lambda: MDP(examples.gridworld(99, 3, slip=0.4).P, np.random.default_rng(0).random((297, 4)), 0.999),
    ],
    ids=["random", "grid", "cycles", "dense", "taxi", "banded"],
)
def test_values_match_quantecon_to_the_tolerance(make_mdp, tolerance):
    mdp = make_mdp()
    states, actions = np.divmod(np.arange(mdp.R.size), mdp.actions)
    reference = DiscreteDP(mdp.R.ravel(), sparse.csr_matrix(mdp.P), mdp.gamma, states, actions)
    expected = reference.solve("pi", max_iter=300).v
    solution = mdp.solve(tolerance)
    assert np.abs(solution.values - expected).max() <= solution.error_bound + 1e-9
    assert solution.error_bound <= tolerance
    np.testing.assert_allclose(tabular.policy_iteration(mdp).values, expected, atol=1e-8)


@pytest.mark.parametrize("method", METHODS)
def test_reaching_max_iterations_raises(method):
    with pytest.raises(NotConverged, match="2 iterations"):
        method(examples.gridworld(20, 20, slip=0.2), max_iterations=2)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_default_tolerance_scales_with_the_rewards(scale):
    mdp = examples.gridworld(12, 12, 0.999, 0.2)
    scaled_values = MDP(mdp.P, scale * mdp.R, 0.999).solve().values
    np.testing.assert_allclose(scaled_values / scale, mdp.solve().values, atol=3e-6)
    with pytest.raises(NotConverged, match="raise the tolerance"):
        mdp.solve(1e-20)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("gamma", [0, 0.99])
def test_ties_zero_rewards_and_masks(method, gamma):
    grid = examples.gridworld(10, 10, gamma)
    assert not method(MDP(grid.P, 0, gamma)).values.any()
    assert method(grid).values[0] == pytest.approx(-(1 - gamma**18) / (1 - gamma))

    available = np.tile([False, True, True, False], (100, 1))
    P = sparse.diags_array(available.ravel().astype(float)) @ grid.P  # unavailable actions have empty rows
    solution = method(MDP(P, np.where(available, grid.R, 9), gamma, available=available))
    assert set(solution.policy) <= {1, 2}
    assert solution.values == pytest.approx(method(grid).values, abs=2e-6)


@pytest.mark.parametrize("slip", [0.1, 0.2, 0.3, 0.7])
def test_terminal_states_are_detected_despite_rounding(slip):
    grid = examples.gridworld(3, 3, 1, slip)
    assert MDP(grid.P * (1 - 1e-7), grid.R, 1).solve().values == pytest.approx(grid.solve().values)
    assert MDP([[[0.7 + 0.2 + 0.1]]], 0, 1).solve().values == 0


def test_undiscounted_values_are_exact():
    assert examples.gridworld(30, 30, 1).solve().values[[0, 29, 899]] == pytest.approx([-58, -29, 0])
    assert examples.from_gymnasium("FrozenLake-v1", 1).solve().values[0] == pytest.approx(14 / 17)


@pytest.mark.parametrize(
    ("successors", "rewards", "message"),
    [
        ([[0, 0], [1, 1]], [-1, -1], "from state 1 it never does"),
        ([[0, 0], [0, 1]], [0, 1], "the optimal policy never terminates from state 1"),
        ([[0, 0], [0, 1]], [-1, 0], "the optimal policy never terminates from state 1"),
    ],
)
def test_undiscounted_error_names_the_nonterminating_state(successors, rewards, message):
    with pytest.raises(InputError, match=message):
        MDP(np.eye(2)[successors], [[0, 0], rewards], 1).solve()


@pytest.mark.parametrize("solve_program", PROGRAMS)
def test_a_program_is_optimal_in_unvisited_states(solve_program):
    grid = examples.gridworld(3, 4, 0.9)
    result = solve_program(grid)
    optimal_values = grid.solve().values
    np.testing.assert_allclose(result.values, optimal_values, atol=1e-6)
    np.testing.assert_allclose(grid.evaluate(result.policy).values, optimal_values, atol=1e-6)


@pytest.mark.parametrize("solve_program", PROGRAMS)
def test_an_active_constraint_gives_a_stochastic_policy_and_a_positive_multiplier(solve_program):
    mdp, _ = make_switch_problem(0.5)
    assert solve_program(mdp).objective == pytest.approx(10)
    result = solve_program(mdp, [(2 * mdp.R, 8)])  # each change of state costs 2
    assert result.objective == pytest.approx(4)
    assert mdp.evaluate(result.policy).objective == pytest.approx(4)
    assert result.multipliers == pytest.approx([0.5])
    with pytest.raises(InputError, match="No policy satisfies"):
        solve_program(mdp, [(mdp.R, -1)])


@few_examples
@given(seeds)
def test_constrained_programs_have_no_duality_gap(seed):
    mdp, policy = make_random_problem(seed)
    cost = np.random.default_rng(seed).random(mdp.shape)
    limit = mdp.start @ mdp.accumulate(policy, cost)
    primal = tabular.occupancy_program(mdp, [(cost, limit)])
    dual = tabular.value_program(mdp, [(cost, limit)])
    lagrangian = mdp.start @ primal.values + primal.multipliers[0] * limit
    assert dual.objective == pytest.approx(primal.objective, abs=1e-5)
    assert lagrangian == pytest.approx(primal.objective, abs=1e-5)
    assert mdp.start @ mdp.accumulate(primal.policy, cost) <= limit + 1e-7
    assert mdp.evaluate(primal.policy).objective == pytest.approx(primal.objective)
