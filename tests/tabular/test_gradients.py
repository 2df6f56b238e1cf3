import numpy as np
import pytest
from hypothesis import given

from ctrl_rl import InputError, tabular
from ctrl_rl.tabular import MDP, Softmax, examples, finite_differences
from ctrl_rl.tabular.sampling import Episodes
from mdps import (
    assert_mean,
    compute_numerical_gradient,
    enumerate_trajectories,
    few_examples,
    make_linear_policy,
    make_random_problem,
    make_switch_problem,
    seeds,
    sum_value_series,
)


@few_examples
@given(seeds)
def test_every_exact_form_matches_finite_differences(seed):
    mdp, tabular_policy = make_random_problem(seed, 3, 2)
    for policy in (tabular_policy, make_linear_policy(seed, mdp)):
        expected = compute_numerical_gradient(lambda policy: mdp.evaluate(policy).objective, policy)
        for form in ("advantage", "q", "occupancy", "values"):
            np.testing.assert_allclose(tabular.policy_gradient(mdp, policy, form), expected, atol=1e-7)
        expected = compute_numerical_gradient(lambda policy: mdp.evaluate(policy).values[1], policy)
        np.testing.assert_allclose(tabular.value_gradient(mdp, policy)[1], expected.ravel(), atol=1e-7)
        expected = compute_numerical_gradient(lambda policy: mdp.occupancy(policy)[1, 0], policy)
        np.testing.assert_allclose(tabular.occupancy_gradient(mdp, policy)[1, 0], expected.ravel(), atol=1e-7)

    probabilities = tabular_policy.probabilities
    expected = finite_differences(lambda table: mdp.start @ sum_value_series(mdp, table), probabilities)
    actual = tabular.functional_derivative(mdp, tabular_policy)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-7)


def test_policy_gradient_matches_a_closed_form():
    assert tabular.policy_gradient(*make_switch_problem(0.2)) == pytest.approx([18 * 0.6 * 0.16])


def test_undiscounted_policy_gradient_matches_finite_differences():
    grid = examples.gridworld(2, 2, gamma=1)
    policy = Softmax(np.arange(16).reshape(4, 4) / 9)
    expected = compute_numerical_gradient(lambda policy: grid.evaluate(policy).objective, policy)
    np.testing.assert_allclose(tabular.policy_gradient(grid, policy), expected, atol=1e-7)


def enumerate_episodes(mdp, policy, steps=3):
    """Return all possible episodes, and their probabilities."""
    states, actions, rewards, probabilities = enumerate_trajectories(mdp, policy, steps)
    running = np.ones_like(rewards, bool)
    terminated = np.zeros_like(rewards, bool)
    return Episodes(states, actions, rewards, running, terminated, mdp.gamma), probabilities


@pytest.mark.parametrize("form", ["reinforce", "reward_to_go"])
def test_sampled_forms_are_unbiased_over_all_trajectories(form):
    mdp, policy = make_random_problem(4, 2, 2)
    episodes, probabilities = enumerate_episodes(mdp, policy)
    gradients = tabular.sampled_gradients(episodes, policy, form, baseline=[3, -1])
    expected = compute_numerical_gradient(lambda policy: mdp.start @ mdp.under(policy).values(3), policy)
    np.testing.assert_allclose(np.tensordot(probabilities, gradients, 1), expected, atol=1e-8)


def test_critic_forms_are_unbiased_with_true_values():
    mdp, policy = make_switch_problem(0.2)
    evaluation = mdp.evaluate(policy)
    episodes = mdp.sample(policy, 20_000, 100)
    for form, critic in (
        ("critic", evaluation.action_values),
        ("critic", evaluation.advantages),
        ("gae", evaluation.values),
    ):
        assert_mean(tabular.sampled_gradients(episodes, policy, form, critic=critic), 1.728)


@pytest.mark.parametrize(("form", "critic"), [("gae", None), ("reinforce", [0, 0]), ("other", [0, 0])])
def test_a_form_that_does_not_match_the_critic_is_rejected(form, critic):
    mdp, policy = make_switch_problem(0.2)
    with pytest.raises(InputError, match=f"not '{form}'"):
        tabular.sampled_gradients(mdp.sample(policy, 1, 1), policy, form, critic=critic)


@pytest.mark.parametrize("per_decision", [False, True])
def test_importance_sampling_is_unbiased_over_all_trajectories(per_decision):
    mdp, behavior = make_random_problem(4, 2, 2)
    _, target = make_random_problem(6, 2, 2)
    episodes, probabilities = enumerate_episodes(mdp, behavior)
    mean = probabilities @ tabular.importance_sampled_returns(episodes, behavior, target, per_decision)
    assert mean == pytest.approx(mdp.start @ mdp.under(target).values(3))
    with pytest.raises(InputError, match="never takes action 1 in state 0"):
        tabular.importance_sampled_returns(episodes, np.eye(2), target)


def test_the_value_as_baseline_can_increase_the_variance():
    bandit = MDP(np.ones((1, 2, 1)), [[1, 0]], 0)
    policy = Softmax([np.log(9)], [[[1], [0]]])
    moments = bandit.return_moments(policy)
    variances = [tabular.gradient_noise(bandit, policy, moments, b).variance for b in (0, 0.9, 0.1)]
    assert variances == pytest.approx([0.0009, 0.0576, 0])
    assert tabular.optimal_baseline(bandit, policy) == pytest.approx(0.1)


@few_examples
@given(seeds)
def test_optimal_baseline_preserves_the_mean_and_minimizes_the_variance(seed):
    mdp, policy = make_random_problem(seed)
    baseline = tabular.optimal_baseline(mdp, policy)
    moments = mdp.return_moments(policy)
    mean = tabular.gradient_noise(mdp, policy, moments, baseline).mean
    np.testing.assert_allclose(mean, tabular.policy_gradient(mdp, policy), atol=1e-10)
    variance_gradient = finite_differences(
        lambda b: tabular.gradient_noise(mdp, policy, moments, b).variance, baseline, 1e-3
    )
    np.testing.assert_allclose(variance_gradient, 0, atol=1e-7)


def test_actor_critic_gradients_match_finite_differences_of_the_loss():
    mdp, policy = make_random_problem(8, gamma=0.8)
    episodes = mdp.sample(policy, 6, 5)
    values = np.arange(4.0)
    advantages = episodes.advantages(values, 0.5)
    states = episodes.states[:-1]

    def compute_loss(policy, V):
        log_probabilities = np.log(policy.probabilities[states, episodes.actions])
        actor_loss = -(0.8 ** np.arange(5) @ (advantages * log_probabilities))
        critic_loss = ((advantages + values[states] - V[states]) ** 2).sum(0) / 2
        return (actor_loss + critic_loss).mean()

    actor_gradient, critic_gradient = tabular.actor_critic_gradients(episodes, policy, values, 0.5)
    expected = compute_numerical_gradient(lambda policy: compute_loss(policy, values), policy)
    np.testing.assert_allclose(actor_gradient, expected, atol=1e-7)
    expected = finite_differences(lambda V: compute_loss(policy, V), values)
    np.testing.assert_allclose(critic_gradient, expected, atol=1e-7)


def test_actor_critic_approaches_the_optimum():
    mdp, initial_policy = make_random_problem(8, gamma=0.8)
    policies, _ = tabular.actor_critic(mdp, initial_policy, 500, steps=30, actor_rate=1)
    optimum = mdp.start @ mdp.solve().values
    initial_gap = optimum - mdp.evaluate(initial_policy).objective
    assert optimum - mdp.evaluate(policies[-1]).objective < 0.05 * initial_gap


def test_gateaux_derivative_satisfies_the_chain_rule():
    mdp, policy = make_random_problem(1)
    direction = np.random.default_rng(0).normal(size=mdp.shape)
    variation = policy.probabilities * policy.scores_along(direction)
    derivative = tabular.directional_derivative(
        lambda table: mdp.evaluate(table).objective, policy, variation
    )
    assert derivative == pytest.approx((tabular.functional_derivative(mdp, policy) * variation).sum())
    assert derivative == pytest.approx((tabular.policy_gradient(mdp, policy) * direction).sum())
