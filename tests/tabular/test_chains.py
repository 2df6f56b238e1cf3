import itertools

import numpy as np
import pytest
from hypothesis import given
from scipy import sparse

from ctrl_rl import InputError
from ctrl_rl.tabular import MRP, MarkovChain, examples
from mdps import assert_mean, few_examples, make_random_problem, seeds, sum_value_series

ABSORBING_P = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [0.2, 0.1, 0.3, 0.4], [0, 0.3, 0.5, 0.2]])


@few_examples
@given(seeds)
def test_path_probabilities_marginals_and_kernels_match_enumeration(seed):
    mdp, _ = make_random_problem(seed, 3, 1)
    chain = MarkovChain(mdp.P, mdp.start)
    f = np.arange(3.0)
    joint = np.zeros((3, 3))
    for path in itertools.product(range(3), repeat=4):
        joint[path[0], path[-1]] += chain.path_probability(path)
    np.testing.assert_allclose(chain.marginal(3), joint.sum(0))
    np.testing.assert_allclose(chain.kernel(3) @ np.eye(3), joint / chain.start[:, None])
    np.testing.assert_allclose(chain.kernel(1) @ chain.kernel(2) @ f, chain.expectation(f, 3))
    assert joint.sum() == pytest.approx(1)
    assert_mean(f[chain.sample(5000, 3, seed).states[-1]], chain.start @ chain.expectation(f, 3))


def test_stationary_distribution_is_a_left_eigenvector_and_not_a_hitting_probability():
    chain = MarkovChain([[0.9, 0.1], [0.5, 0.5]], start=0)
    assert chain.marginal(1) == pytest.approx([0.9, 0.1])
    assert chain.stationary() == pytest.approx([5 / 6, 1 / 6])
    assert chain.hitting_probability([1]) == pytest.approx([1, 1])


@few_examples
@given(seeds)
def test_stationary_distribution_of_a_reducible_or_periodic_chain_is_the_limit_of_the_lazy_chain(seed):
    successor_count = 1 + seed % 2
    successors = np.random.default_rng(seed).integers(8, size=(successor_count, 8))
    P = np.eye(8)[successors].mean(0)
    limit = np.linalg.matrix_power((P + np.eye(8)) / 2, 2**14)
    np.testing.assert_allclose(MarkovChain(sparse.csr_array(P)).stationary(), limit.mean(0), atol=1e-9)


def test_hitting_probability_of_gamblers_ruin_is_linear():
    assert examples.line_walk(999).hitting_probability([1000]) == pytest.approx(np.linspace(0, 1, 1001))


@few_examples
@given(seeds)
def test_values_match_the_power_series_and_the_mean_return(seed):
    mdp, _ = make_random_problem(seed, 4, 1, gamma=0.7)
    process = MRP(mdp.P, mdp.dense_R[:, 0], 0.7, mdp.start)
    np.testing.assert_allclose(process.values(), sum_value_series(mdp, np.ones((4, 1))))
    np.testing.assert_allclose(process.values(horizon=3), sum_value_series(mdp, np.ones((4, 1)), 3))

    episodes = process.sample(4000, 50, seed)
    returns = episodes.returns()
    expected_return = mdp.start @ process.values()
    np.testing.assert_allclose(returns[0], 0.7 ** np.arange(50) @ episodes.rewards)
    assert np.abs(returns).max() <= np.abs(mdp.dense_R).max() / 0.3
    assert_mean(returns[0], expected_return)

    stopping_times = np.random.default_rng(seed + 1).geometric(0.3, 4000)
    is_before_stop = np.arange(50)[:, None] < stopping_times
    assert_mean(episodes.rewards.sum(0, where=is_before_stop), expected_return)


def test_discounted_kernel_matches_the_power_series():
    chain = MarkovChain(ABSORBING_P)
    T = chain.discounted_kernel(0.9)
    f = np.array([3, -1, 0, 0])
    np.testing.assert_allclose(T, sum(0.1 * 0.9**k * chain.kernel(k + 1) for k in range(400)), atol=1e-12)
    np.testing.assert_allclose(chain.discounted_expectation(f, 0.9), T @ f)


def test_terminal_rewards_have_closed_form_values():
    chain = MarkovChain(ABSORBING_P)
    rewards = np.array([3, -1, 0, 0])
    discounted = MRP.with_terminal_rewards(ABSORBING_P, {0: 3, 1: -1}, 0.9)
    undiscounted = MRP.with_terminal_rewards(ABSORBING_P, {0: 3, 1: -1}, 1)
    expected = chain.discounted_kernel(0.9) @ rewards - rewards
    np.testing.assert_allclose(discounted.values(), expected, atol=1e-12)
    np.testing.assert_allclose(undiscounted.values(5), chain.kernel(5) @ rewards - rewards)
    with pytest.raises(InputError, match="State 2 is not absorbing"):
        MRP.with_terminal_rewards(ABSORBING_P, {2: 1}, 0.9)


def test_a_constant_reward_has_closed_form_values():
    chain = MarkovChain(ABSORBING_P)
    T = chain.discounted_kernel(0.9)
    discounted = MRP.with_constant_reward(ABSORBING_P, 2, [0, 1], 0.9)
    undiscounted = MRP.with_constant_reward(ABSORBING_P, 2, [0, 1], 1)
    np.testing.assert_allclose(discounted.values(), 2 * (1 - T[:, :2].sum(1)) / 0.1, atol=1e-12)
    terminal_steps = sum(chain.kernel(k)[:, :2].sum(1) for k in range(1, 6))
    np.testing.assert_allclose(undiscounted.values(5), 2 * (5 - terminal_steps))


def test_discounted_kernel_discounts_the_hitting_time():
    assert MarkovChain(np.eye(3)[[0, 0, 1]]).discounted_kernel(0.9)[2, 0] == pytest.approx(0.9)


def test_horizon_is_the_number_of_rewards():
    assert MRP([[1.0]], [1.0], 1).values(horizon=3) == pytest.approx([3])


def test_undiscounted_values_require_termination():
    assert examples.line_walk(19).values()[1:-1] == pytest.approx(np.linspace(-0.9, 0.9, 19), abs=1e-12)
    with pytest.raises(InputError, match="from state 1 it never does"):
        MRP(np.eye(2), [0, 1], 1).values()
