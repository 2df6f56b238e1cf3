import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrl_rl import numerics, tabular
from ctrl_rl.tabular import MDP, Softmax, Surrogate
from mdps import (
    compute_numerical_gradient,
    few_examples,
    make_linear_policy,
    make_random_problem,
    make_switch_problem,
    seeds,
    sum_value_series,
)


@few_examples
@given(seeds, st.floats(0.01, 5))
def test_performance_difference_lemma_and_its_bounds(seed, distance):
    mdp, old = make_random_problem(seed)
    new = old.moved(distance * np.random.default_rng(seed).normal(size=mdp.shape))
    comparison = Surrogate(mdp, old).compare(new)
    value_differences = sum_value_series(mdp, new.probabilities) - sum_value_series(mdp, old.probabilities)
    assert comparison.gain == pytest.approx((1 - mdp.gamma) * mdp.start @ value_differences)
    assert comparison.remainder == pytest.approx(comparison.gain - comparison.surrogate, abs=1e-12)
    assert abs(comparison.remainder) <= comparison.mean_bound
    assert comparison.mean_bound <= comparison.max_bound + 1e-15
    assert comparison.max_bound <= comparison.kl_bound + 1e-15


def test_surrogate_matches_the_objective_only_at_the_old_policy():
    mdp, old = make_switch_problem(0.2)
    _, new = make_switch_problem(0.5)
    surrogate = Surrogate(mdp, old)
    assert surrogate(old) == pytest.approx(0)
    assert compute_numerical_gradient(surrogate, old) == pytest.approx([0.1728])
    assert compute_numerical_gradient(surrogate, new) == pytest.approx([0.27])
    comparison = surrogate.compare(new)
    assert abs(comparison.remainder) == pytest.approx(0.162, abs=1e-3)
    assert comparison.max_bound == pytest.approx(2.495, abs=1e-3)


@few_examples
@given(seeds)
def test_fisher_matrix_is_the_kl_hessian_and_gives_the_natural_gradient(seed):
    mdp, tabular_policy = make_random_problem(seed)
    for policy in (tabular_policy, make_linear_policy(seed, mdp)):
        F = tabular.fisher(mdp, policy)
        surrogate = Surrogate(mdp, policy)
        direction = np.random.default_rng(seed).normal(size=len(F))
        curvature = sum(surrogate.kl(policy.moved(step * direction)) for step in (1e-4, -1e-4)) / 1e-8
        assert curvature == pytest.approx(direction @ F @ direction, rel=1e-4)

        gradient = tabular.policy_gradient(mdp, policy).ravel()
        expected = np.linalg.pinv(F, 1e-12) @ gradient
        natural_gradient = tabular.natural_gradient(mdp, policy).ravel()
        np.testing.assert_allclose(natural_gradient, expected, rtol=1e-5, atol=1e-6)
        iterative_solution = numerics.solve_conjugate_gradients(F.__matmul__, gradient, 200)
        np.testing.assert_allclose(iterative_solution, expected, rtol=1e-4, atol=1e-5)
        assert surrogate.kl(tabular.natural_gradient_step(mdp, policy, 1e-8)) == pytest.approx(1e-8, rel=0.02)


def test_fisher_matrix_is_the_negative_mean_hessian_of_the_log_probability():
    mdp, _ = make_random_problem(0)
    policy = make_linear_policy(0, mdp)
    direction = np.array([1.0, -2.0, 0.5])
    log_probabilities = [np.log(policy.moved(step * direction).probabilities) for step in (-1e-4, 0, 1e-4)]
    curvature = (mdp.occupancy(policy) * np.diff(log_probabilities, 2, axis=0)[0]).sum() / 1e-8
    assert -curvature == pytest.approx(direction @ tabular.fisher(mdp, policy) @ direction, rel=1e-5)


@few_examples
@given(seeds, st.floats(1e-4, 2))
def test_trpo_step_improves_the_surrogate_within_the_trust_region(seed, max_kl):
    mdp, tabular_policy = make_random_problem(seed)
    for policy in (make_linear_policy(seed, mdp), tabular_policy):
        surrogate = Surrogate(mdp, policy)
        new = tabular.trpo_step(mdp, policy, max_kl)
        assert surrogate(new) > 0
        assert surrogate.kl(new) <= max_kl
        if policy is tabular_policy:
            assert mdp.evaluate(new).objective > mdp.evaluate(policy).objective


def test_trpo_step_can_decrease_the_objective_with_tied_parameters():
    mdp, old = make_switch_problem(0.48)
    assert mdp.evaluate(tabular.trpo_step(mdp, old, 0.01)).objective < mdp.evaluate(old).objective


@few_examples
@given(seeds)
def test_clipped_objective_is_a_lower_bound_and_matches_its_gradient(seed):
    mdp, old = make_random_problem(seed)
    _, new = make_random_problem(seed + 1)
    surrogate = Surrogate(mdp, old)
    assert surrogate.clipped(new) <= surrogate(new) + 1e-15
    assert surrogate.clipped(new, 1e9) == pytest.approx(surrogate(new))
    expected = compute_numerical_gradient(surrogate.clipped, new)
    np.testing.assert_allclose(surrogate.clipped_gradient(new), expected, atol=1e-8)
    assert surrogate.clipped(tabular.ppo_step(mdp, old, learning_rate=0.1)) > 0


def test_clipped_gradient_is_zero_where_the_clip_is_active():
    surrogate = Surrogate(MDP(np.ones((1, 2, 1)), [[1, 0]], 0), Softmax([[0, 0]]))
    gradients = [surrogate.clipped_gradient(Softmax([[logit, 0]]))[0, 0] for logit in (-1, 0, 1)]
    assert gradients[0] > 0
    assert gradients[1] > 0
    assert gradients[2] == 0
