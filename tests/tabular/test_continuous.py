import numpy as np
import pytest
from hypothesis import given
from scipy import sparse
from scipy.integrate import quad_vec

from ctrl_rl import InputError, tabular
from ctrl_rl.tabular import ContinuousMDP, LinearQuadraticMDP, finite_differences
from mdps import assert_mean, few_examples, seeds, selects_sparse

ALPHA = 0.7


def make_continuous_problem(seed):
    """Return a random ContinuousMDP with the discount rate ALPHA, and a policy."""
    rng = np.random.default_rng(seed)
    rates = rng.exponential(size=(3, 2, 3)) * (1 - np.eye(3))[:, None]
    if selects_sparse(seed):
        rates = sparse.csr_array(rates.reshape(-1, 3))
    return ContinuousMDP(rates, rng.normal(size=(3, 2)), ALPHA), rng.dirichlet([1, 1], 3)


def test_a_two_state_chain_matches_its_closed_form():
    chain = ContinuousMDP([[-2, 2], [1, -1]], [1, 0], 0.5, start=0)
    assert chain.marginal(0.4)[0] == pytest.approx(1 / 3 + 2 / 3 * np.exp(-1.2))
    assert chain.values()[0] == pytest.approx(1 / 3 / 0.5 + 2 / 3 / 3.5)
    assert ContinuousMDP([[0, 2], [0, 0]], [1, 0], 0).values() == pytest.approx([0.5, 0])
    with pytest.raises(InputError, match="state 1"):
        ContinuousMDP([[-2, 2], [1, -3]], [1, 0], 0.5)


@few_examples
@given(seeds)
def test_values_and_occupancy_are_integrals_of_the_semigroup(seed):
    process, policy = make_continuous_problem(seed)
    L = process.generator(policy).toarray()
    R = (policy * process.R).sum(1)
    composed_kernel = process.kernel(0.2, policy) @ process.kernel(0.5, policy)
    np.testing.assert_allclose(composed_kernel, process.kernel(0.7, policy))
    np.testing.assert_allclose((process.kernel(1e-7, policy) - np.eye(3)) / 1e-7, L, atol=1e-4)

    values = process.values(policy)
    integral = quad_vec(lambda t: np.exp(-ALPHA * t) * process.kernel(t, policy), 0, 1, epsrel=1e-9)[0]
    np.testing.assert_allclose(process.values(policy, end=1), integral @ R, atol=1e-9)
    sum_over_intervals = integral @ R + process.values(policy, 1, 2) + process.values(policy, 2)
    np.testing.assert_allclose(sum_over_intervals, values, atol=1e-9)
    np.testing.assert_allclose((ALPHA * np.eye(3) - L) @ values, R, atol=1e-9)
    np.testing.assert_allclose((policy * process.advantage_rates(values)).sum(1), 0, atol=1e-9)

    occupancy = process.occupancy(policy).sum(1)
    remainder = np.exp(-ALPHA) * occupancy @ process.kernel(1, policy)
    np.testing.assert_allclose(ALPHA * process.start @ integral + remainder, occupancy)
    assert occupancy.sum() == pytest.approx(1)
    assert occupancy @ R / ALPHA == pytest.approx(process.start @ values)


def test_expected_return_satisfies_its_differential_equation():
    process, policy = make_continuous_problem(0)
    returns = [np.exp(ALPHA * time) * process.values(policy, begin=time) for time in (0.999, 1, 1.001)]
    reward = process.kernel(1, policy) @ (policy * process.R).sum(1)
    np.testing.assert_allclose((returns[2] - returns[0]) / 0.002, ALPHA * returns[1] - reward, atol=1e-5)


def test_mean_of_sampled_returns_is_the_value():
    process, policy = make_continuous_problem(0)
    assert_mean(process.sample_returns(policy, 20_000, 3), process.start @ process.values(policy, end=3))


@few_examples
@given(seeds)
def test_hjb_solution_is_the_limit_of_small_time_steps(seed):
    process, _ = make_continuous_problem(seed)
    optimal_values = process.solve().values
    advantage_rates = process.advantage_rates(optimal_values)
    np.testing.assert_allclose(advantage_rates.max(1), 0, atol=1e-5)

    dt = 1e-4
    discrete = process.discretised(dt)
    solution = tabular.policy_iteration(discrete)
    np.testing.assert_allclose(solution.values, optimal_values, atol=1e-3)
    np.testing.assert_allclose(discrete.evaluate(solution.policy).advantages / dt, advantage_rates, atol=0.02)
    assert tabular.discount_rate(discrete.gamma, dt) == pytest.approx(ALPHA)


def test_deterministic_policy_gradient_is_the_limit_of_the_gaussian_one():
    A = np.array([[1, 0.2], [0, 1]])
    B = np.array([[0], [0.2]])
    K = np.array([[1.0, 1.5]])
    problem = LinearQuadraticMDP(A, B, np.eye(2), 0.5, 0.8)
    for std in (0, 0.5):
        expected = finite_differences(lambda K, std=std: problem.objective(K, std), K)
        np.testing.assert_allclose(problem.policy_gradient(K, std), expected, rtol=1e-6)
    np.testing.assert_allclose(problem.policy_gradient(K, 1e-4), problem.policy_gradient(K), rtol=1e-6)
    np.testing.assert_allclose(problem.policy_gradient(problem.optimal_gain()), 0, atol=1e-10)

    rng = np.random.default_rng(0)
    states = rng.normal(size=(20_000, 2))
    returns = np.zeros(len(states))
    for step in range(70):
        actions = -states @ K.T + 0.5 * rng.normal(size=(len(states), 1))
        returns -= 0.8**step * ((states**2).sum(1) + 0.5 * actions[:, 0] ** 2)
        states = states @ A.T + actions @ B.T
    assert_mean(returns, problem.objective(K, 0.5))


def test_an_unstable_gain_is_rejected_with_its_spectral_radius():
    with pytest.raises(InputError, match=r"spectral radius .* is 1\.5,"):
        LinearQuadraticMDP(4, 1, 1, 1, 0.25).objective(1)
