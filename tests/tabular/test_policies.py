import numpy as np
import pytest
from hypothesis import given
from scipy.optimize import minimize
from scipy.special import softmax
from scipy.stats import norm

from ctrl_rl.tabular import Gaussian, directional_derivative, policies
from mdps import (
    assert_mean,
    compute_numerical_gradient,
    few_examples,
    make_linear_policy,
    make_random_problem,
    seeds,
)

Q = np.array([2, 2, 1, -np.inf])
GREEDY = [0.5, 0.5, 0, 0]
UNIFORM = [1 / 3, 1 / 3, 1 / 3, 0]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (policies.uniform([True, True, True, False]), UNIFORM),
        (policies.deterministic(1, 3), [0, 1, 0]),
        (policies.greedy(Q), GREEDY),
        (policies.epsilon_greedy(Q, 0), GREEDY),
        (policies.epsilon_greedy(Q, 0.3), [0.45, 0.45, 0.1, 0]),
        (policies.epsilon_greedy(Q, 1), UNIFORM),
        *[(policies.boltzmann(Q, temperature), GREEDY) for temperature in (0, 1e-300)],
        *[(policies.boltzmann(Q, temperature), UNIFORM) for temperature in (1e12, np.inf)],
        (policies.from_counts([4, 4, 1, 0], 2), [0.4, 0.4, 0.2, 0]),
        (policies.from_counts([4e6, 4e6, 1, 0], 1e-3), GREEDY),
        (policies.from_counts([4, 4, 1, 0], np.inf), UNIFORM),
        (policies.from_counts([0, 0]), [0.5, 0.5]),
        (policies.kl_regularised([0, 1], [0.5, 0.5], 2), [0.377541, 0.622459]),
    ],
)
def test_ties_masks_and_limits(policy, expected):
    assert policy == pytest.approx(expected, abs=1e-6)


def test_partition_function_generates_the_boltzmann_moments():
    q = np.array([0.0, 1.0, -0.5])
    beta = 1.3
    policy = policies.boltzmann(q, 1 / beta)
    mean = policy @ q
    partition_derivative = directional_derivative(lambda b: b * policies.soft_value(q, 1 / float(b)), beta, 1)
    mean_derivative = directional_derivative(lambda b: policies.boltzmann(q, 1 / float(b)) @ q, beta, 1)
    assert partition_derivative == pytest.approx(mean)
    assert mean_derivative == pytest.approx(policy @ q**2 - mean**2)
    assert np.exp(beta * (q - mean)).sum() == pytest.approx(np.exp(policies.entropy(policy)))


@few_examples
@given(seeds)
def test_regularized_policies_match_numerical_maximization(seed):
    rng = np.random.default_rng(seed)
    q = rng.normal(size=3)
    old = rng.dirichlet(np.full(3, 3))
    tau = rng.uniform(0.7, 2)
    entropy_optimum = minimize(lambda z: -softmax(z) @ q - tau * policies.entropy(softmax(z)), np.zeros(3))
    kl_optimum = minimize(
        lambda z: -softmax(z) @ q + tau * policies.kl_divergence(softmax(z), old), np.zeros(3)
    )
    np.testing.assert_allclose(policies.boltzmann(q, tau), softmax(entropy_optimum.x), atol=1e-4)
    np.testing.assert_allclose(policies.kl_regularised(q, old, tau), softmax(kl_optimum.x), atol=1e-4)
    assert policies.soft_value(q, tau) == pytest.approx(-entropy_optimum.fun)


@few_examples
@given(seeds)
def test_scores_match_finite_differences_and_have_mean_zero(seed):
    mdp, tabular_policy = make_random_problem(seed)
    for policy in (tabular_policy, make_linear_policy(seed, mdp)):
        scores = policy.scores()
        expected = compute_numerical_gradient(lambda policy: np.log(policy.probabilities[1, 2]), policy)
        np.testing.assert_allclose(scores[1, 2], expected.ravel(), atol=1e-8)
        np.testing.assert_allclose(policy.probabilities[:, None] @ scores, 0, atol=1e-12)
        expected = np.tensordot(mdp.R, scores, 2)
        np.testing.assert_allclose(policy.sum_scores(mdp.R).ravel(), expected, atol=1e-12)
        direction = np.arange(policy.theta.size, dtype=float)
        np.testing.assert_allclose(policy.scores_along(direction), scores @ direction, atol=1e-12)
        np.testing.assert_allclose(policy.squared_score_norms(), (scores**2).sum(-1))


def test_gaussian_density_and_gradient_estimators():
    policy = Gaussian([0.5, -1], [0.3, 2])
    actions = policy.sample(100_000)
    expected_log_density = norm(policy.mean, policy.std).logpdf(actions).sum(1)
    np.testing.assert_allclose(policy.log_density(actions), expected_log_density)
    payoffs = (actions**2).sum(1)
    assert_mean(payoffs, policy.mean_square())
    exact_gradients = 2 * np.array([policy.mean, policy.std])
    assert_mean(np.array(policy.score_gradients(actions, payoffs)), exact_gradients, axis=1)
    assert_mean(np.array(policy.pathwise_gradients(actions, 2 * actions)), exact_gradients, axis=1)
