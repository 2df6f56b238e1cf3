import numpy as np
import pytest
from hypothesis import given
from scipy.optimize import minimize

from ctrl_rl import tabular
from ctrl_rl.tabular import MDP, policies, rewards
from mdps import assert_mean, few_examples, make_random_problem, seeds

PHI = np.array([0.0, 1.0, 4.0, 2.5])


def test_value_of_an_action_penalty_has_a_closed_form_in_the_kernel():
    mdp, policy = make_random_problem(0, gamma=0.7)
    inputs = np.array([[0, 0], [1, 2], [-1, 0]])
    penalized = rewards.with_action_penalty(MDP(mdp.P, 0, 0.7), inputs, 0.5)
    evaluation = penalized.evaluate(policy)
    R = -0.5 * policy.probabilities @ [0, 5, 1]
    T = mdp.under(policy).discounted_kernel(0.7)
    np.testing.assert_allclose(evaluation.values, R + 0.7 / 0.3 * T @ R)
    assert_mean(penalized.sample(policy, 5000, 50).returns()[0], evaluation.objective)


@few_examples
@given(seeds)
def test_shaping_subtracts_the_potential_and_preserves_advantages(seed):
    mdp, policy = make_random_problem(seed)
    original = mdp.evaluate(policy)
    shaped = rewards.shaped(mdp, PHI).evaluate(policy)
    np.testing.assert_allclose(shaped.action_values, original.action_values - PHI[:, None])
    np.testing.assert_allclose(shaped.advantages, original.advantages, atol=1e-10)
    np.testing.assert_allclose(
        policies.boltzmann(original.action_values, 2), policies.boltzmann(shaped.action_values, 2)
    )
    assert (rewards.shaped(mdp, PHI).solve().policy == mdp.solve().policy).all()


def test_shaping_ignores_the_potential_of_terminal_states():
    mdp = MDP(np.eye(3)[[[1, 2], [1, 1], [2, 2]]], [[1, 0], [0, 0], [0, 0]], 0.9)
    assert rewards.shaped(mdp, [0, 0, 2]).R[0].tolist() == [1, 0]


def test_increment_reward_can_change_the_optimal_policy():
    mdp = MDP(np.eye(3)[[[0, 0], [0, 2], [0, 0]]], [[0, 0], [0, 0.1], [0, 0]], 0.9)
    modified = rewards.with_increment_reward(mdp, [0, 1, 3], keep_rewards=True)
    assert mdp.solve().policy[1] == 1
    assert modified.backup(modified.solve().values)[1] == pytest.approx([1, 0.8])


@few_examples
@given(seeds)
def test_increment_critic_is_phi_minus_its_discounted_expectation(seed):
    mdp, policy = make_random_problem(seed)
    increment_mdp = rewards.with_increment_reward(mdp, PHI)
    critic = rewards.increment_critic(mdp, policy, PHI)
    evaluation = increment_mdp.evaluate(policy)
    residual_evaluation = rewards.residual_process(mdp, PHI).evaluate(policy)
    np.testing.assert_allclose(evaluation.values, PHI + critic.residual, atol=1e-10)
    np.testing.assert_allclose(residual_evaluation.values, critic.residual)
    np.testing.assert_allclose(residual_evaluation.advantages, evaluation.advantages, atol=1e-10)

    episodes = increment_mdp.replace(gamma=1).sample(policy, 3, 9, seed)
    total_decrease = PHI[episodes.states[0]] - PHI[episodes.states[-1]]
    np.testing.assert_allclose(episodes.returns()[0], total_decrease, atol=1e-12)


def test_residual_is_nonzero_for_the_optimal_policy():
    mdp = MDP(np.eye(3)[[0, 0, 1]], 0, 0.9)
    assert rewards.increment_critic(mdp, None, [0, 1, 2]).residual[2] == pytest.approx(-0.1)


def test_fitted_critic_finds_the_coefficient_of_a_quadratic_cost():
    phi = np.append(0, 4.0 ** np.arange(-19, 1))  # each step halves s, and Φ = s²
    mdp = MDP(np.eye(21)[[0, *range(20)]], -phi[:, None], 0.9)
    critic = rewards.fitted_critic(mdp, None, phi)
    assert critic.coefficient == pytest.approx(-1 / (1 - 0.9 / 4), abs=1e-9)
    assert np.abs(critic.residual).max() == pytest.approx(0, abs=1e-9)


def test_with_a_baseline_the_increment_reward_only_rescales_the_gradient():
    mdp, policy = make_random_problem(1, gamma=0.9)
    level_mdp = rewards.with_level_reward(mdp, PHI)
    increment_mdp = rewards.with_increment_reward(mdp, PHI)
    level_episodes = level_mdp.sample(policy, 5, 7)
    increment_episodes = increment_mdp.sample(policy, 5, 7)
    boundary_terms = PHI[level_episodes.states[0]] - 0.9**7 * PHI[level_episodes.states[-1]]
    expected_returns = boundary_terms + 0.1 * level_episodes.returns()[0]
    np.testing.assert_allclose(increment_episodes.returns()[0], expected_returns, atol=1e-12)

    def compute_noise(mdp):
        return tabular.gradient_noise(mdp, policy, mdp.return_moments(policy), mdp.evaluate(policy).values)

    level_noise = compute_noise(level_mdp)
    increment_noise = compute_noise(increment_mdp)
    np.testing.assert_allclose(increment_noise.mean, 0.1 * level_noise.mean)
    assert increment_noise.signal_to_noise == pytest.approx(level_noise.signal_to_noise)


def test_increment_reward_reduces_the_variance_of_the_return():
    ratio = tabular.return_variance(1, 0.99, 0.9) / tabular.increment_return_variance(1, 0.99, 0.9)
    assert ratio == pytest.approx(945.5)


def test_descent_action_is_greedy_for_an_underactuated_system():
    input_matrix = np.array([[0.0], [2.0]])
    phi_gradient = np.array([1.0, -3.0])
    action = rewards.descent_action(input_matrix, phi_gradient, 0.5)
    expected = minimize(lambda a: phi_gradient @ input_matrix @ a + 0.5 * a @ a, [0]).x
    assert action == pytest.approx(expected)
    assert phi_gradient @ input_matrix @ action < 0
