import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from scipy import sparse

from ctrl_rl import InputError
from ctrl_rl.tabular import MDP, examples
from mdps import (
    assert_mean,
    enumerate_trajectories,
    few_examples,
    make_random_problem,
    make_switch_problem,
    seeds,
    sum_value_series,
)


@few_examples
@given(seeds)
def test_values_match_the_power_series_and_both_induced_processes(seed):
    mdp, policy = make_random_problem(seed)
    evaluation = mdp.evaluate(policy)
    probabilities = policy.probabilities
    np.testing.assert_allclose(evaluation.values, sum_value_series(mdp, probabilities))
    np.testing.assert_allclose(mdp.under(policy).values(), evaluation.values)
    np.testing.assert_allclose(mdp.pairs_under(policy).values(), evaluation.action_values.ravel())
    np.testing.assert_allclose((probabilities * evaluation.action_values).sum(1), evaluation.values)
    np.testing.assert_allclose((probabilities * evaluation.advantages).sum(1), 0, atol=1e-12)


def test_trajectory_probabilities_give_the_finite_horizon_value():
    mdp, policy = make_random_problem(1, 2, 2)
    _, _, rewards, probabilities = enumerate_trajectories(mdp, policy, 3)
    returns = mdp.gamma ** np.arange(3) @ rewards
    assert probabilities.sum() == pytest.approx(1)
    assert probabilities @ returns == pytest.approx(mdp.start @ mdp.under(policy).values(3))


@few_examples
@given(seeds)
def test_occupancy_conserves_flow_and_determines_the_values_and_the_policy(seed):
    mdp, policy = make_random_problem(seed)
    gamma = mdp.gamma
    occupancy = mdp.occupancy(policy)
    state_occupancy = occupancy.sum(1)
    assert occupancy.sum() == pytest.approx(1)
    np.testing.assert_allclose(occupancy / state_occupancy[:, None], policy.probabilities)

    chain = mdp.under(policy)
    partial_sum = (1 - gamma) * sum(gamma**k * mdp.start @ chain.kernel(k) for k in range(20))
    np.testing.assert_allclose(state_occupancy, partial_sum + gamma**20 * state_occupancy @ chain.kernel(20))
    f = np.arange(4.0) ** 2
    assert (1 - gamma) * mdp.start @ f == pytest.approx(state_occupancy @ (f - gamma * chain.P @ f))

    def compute_return(occupancy):
        return (occupancy * mdp.R).sum() / (1 - gamma)

    evaluation = mdp.evaluate(policy)
    assert compute_return(occupancy) == pytest.approx(evaluation.objective)
    assert compute_return(mdp.occupancy(policy, first=(2, 1))) == pytest.approx(
        evaluation.action_values[2, 1]
    )
    assert compute_return(mdp.replace(start=2).occupancy(policy)) == pytest.approx(evaluation.values[2])


def test_moments_of_td_errors_and_returns_match_samples():
    mdp, policy = make_random_problem(3, gamma=0.7)
    evaluation = mdp.evaluate(policy)
    episodes = mdp.replace(start=1).sample(policy, 60_000, 40)
    is_selected = episodes.actions[0] == 2
    td_errors = episodes.td_errors(evaluation.values)[:, is_selected]
    returns = episodes.returns()[0, is_selected]
    td_moments = mdp.td_error_moments(evaluation.values)
    return_moments = mdp.return_moments(policy)
    np.testing.assert_allclose(td_moments.mean, evaluation.advantages, atol=1e-12)
    assert_mean(td_errors[:3], [evaluation.advantages[1, 2], 0, 0], axis=1)
    assert_mean(td_errors[1] * td_errors[2], 0)
    assert_mean((td_errors[0] - td_moments.mean[1, 2]) ** 2, td_moments.variance[1, 2])
    assert_mean((returns - return_moments.mean[1, 2]) ** 2, return_moments.variance[1, 2])


def test_mean_td_error_is_not_the_value_error():
    mdp, _ = make_switch_problem(0.5)
    assert mdp.td_error_moments(0).mean.mean() == 0.5  # the value error is 5


@pytest.mark.parametrize("convert", [np.asarray, lambda P: sparse.coo_matrix(P.reshape(-1, 3))])
@pytest.mark.parametrize(
    ("row", "message"),
    [([0.3, 0.3, 0.3], "sum to 0.9"), ([-1, 1, 1], "include -1"), ([np.nan, 0, 1], "include nan")],
)
def test_an_invalid_row_is_rejected_with_its_state_and_action(convert, row, message):
    P = np.full((3, 2, 3), 1 / 3)
    P[2, 1] = row
    with pytest.raises(InputError, match=f"state 2 and action 1 {message}"):
        MDP(convert(P), np.zeros((3, 2)), 0.9)


def test_float32_rows_are_rescaled_without_modifying_the_argument():
    P = np.full((3, 2, 3), (1 - 1e-7) / 3, np.float32)
    original = P.copy()
    assert MDP(P, np.ones((3, 2)), 0.9999).solve().values == pytest.approx(10_000, abs=1e-6)
    assert (original == P).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"P": np.full((2, 3, 3), 1 / 3)}, r"must have \(S, A, S\)"),
        ({"P": [[1], [0, 1]]}, "rectangular"),
        ({"R": np.zeros((2, 3))}, "R has shape"),
        ({"R": np.full((3, 2), np.nan)}, "NaN"),
        ({"R": np.full((3, 2), -np.inf)}, "State 0 has no available action"),
        ({"gamma": 1.1}, "gamma must be"),
        ({"start": 3}, "start must be"),
        ({"start": [0.5, 0, 0]}, "sum to 0.5"),
    ],
)
def test_invalid_arguments_are_rejected(overrides, message):
    arguments = {"P": np.full((3, 2, 3), 1 / 3), "R": np.zeros((3, 2)), "gamma": 0.9}
    with pytest.raises(InputError, match=message):
        MDP(**arguments | overrides)


@pytest.mark.parametrize(
    ("policy", "message"), [([0, 1], "unavailable"), ([0, 2], "from 0 to 1"), (np.ones((2, 2)), "sum to 2")]
)
def test_invalid_policies_are_rejected(policy, message):
    with pytest.raises(InputError, match=message):
        MDP(np.full((2, 2, 2), 0.5), [[0, 0], [0, -np.inf]], 0.9).evaluate(policy)


@pytest.mark.slow
def test_a_large_sparse_model_is_never_made_dense():
    mdp = examples.random_mdp(1_000_000, 2, 3)  # a dense P would take 16 TB
    solution = mdp.solve()
    np.testing.assert_allclose(mdp.evaluate(solution.policy).values, solution.values, atol=2e-6, rtol=0)
    assert (mdp.occupancy(solution.policy) * mdp.R).sum() * 10 == pytest.approx(solution.values.mean())
    with pytest.raises(InputError, match="limit"):
        mdp.under(None).discounted_kernel(0.9)


def test_cliff_walk_matches_gymnasium():
    actual = examples.cliff_walk().solve().values
    expected = examples.from_gymnasium("CliffWalking-v1", 1).solve().values
    assert actual[:37] == pytest.approx(expected[:37])
    assert actual[36] == pytest.approx(-13)


def run_episode(env, policy, gamma, seed):
    """Return the discounted return of a deterministic policy in a Gymnasium env."""
    state, _ = env.reset(seed=seed)
    discounted_return = 0
    discount = 1
    terminated = False
    while not terminated:
        state, reward, terminated, *_ = env.step(policy[state])
        discounted_return += discount * reward
        discount *= gamma
    return discounted_return


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "Taxi-v4"])
def test_an_imported_model_predicts_the_returns_of_the_env(env_id):
    env = gymnasium.make(env_id).unwrapped
    mdp = examples.from_gymnasium(env, 0.95)
    policy = mdp.solve().policy
    returns = np.array([run_episode(env, policy, 0.95, seed) for seed in range(500)])
    assert_mean(returns, mdp.evaluate(policy).objective)


def test_tabular_does_not_import_torch():
    code = (
        "import ctrl_rl, sys; ctrl_rl.tabular.MDP([[[1]]], 1, 0.5).solve(); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
