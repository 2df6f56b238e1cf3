import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrl_rl import InputError, NotConverged, tabular
from ctrl_rl.tabular import MDP, examples, rewards
from mdps import assert_mean, few_examples, make_random_problem, seeds

WALK = examples.line_walk(5, gamma=0.9)
INITIAL_VALUES = np.array([0, 0.3, -0.2, 0.5, 0.1, -0.4, 0])
CONVERGENT_OPTIONS = {"episodes": 600, "runs": 8, "step_size": 1, "decay": 0.7}


@pytest.mark.parametrize(
    ("learner", "options"),
    [
        (tabular.monte_carlo, {}),
        (tabular.monte_carlo, {"first_visit": False}),
        (tabular.td, {}),
        (tabular.td, {"n": 3}),
        (tabular.td_lambda, {"lam": 0.6}),
        (tabular.td_lambda, {"lam": 0.6, "online": False, "max_steps": 5, "episodes": 4000}),
    ],
)
def test_prediction_converges_to_the_exact_values(learner, options):
    mdp, policy = make_random_problem(5, gamma=0.7)
    result = learner(mdp, policy, **CONVERGENT_OPTIONS | options)
    np.testing.assert_allclose(result.values.mean(0), mdp.evaluate(policy).values, atol=0.08)
    assert len(np.unique(result.values[:, 0])) == 8


def test_control_converges_to_the_exact_action_values():
    mdp, _ = make_random_problem(5, gamma=0.7)
    sarsa = tabular.sarsa(mdp, mdp.probabilities(None), **CONVERGENT_OPTIONS)
    q_learning = tabular.q_learning(mdp, epsilon=0.5, **CONVERGENT_OPTIONS)
    np.testing.assert_allclose(sarsa.values.mean(0), mdp.evaluate(None).action_values, atol=0.1)
    np.testing.assert_allclose(q_learning.values.mean(0), mdp.backup(mdp.solve().values), atol=0.1)


def test_monte_carlo_is_the_sample_mean():
    returns = WALK.sample(50, 1000, seed=3).returns()[0]
    assert tabular.monte_carlo(WALK, episodes=50, seed=3).values[0, 3] == pytest.approx(returns.mean())


@few_examples
@given(seeds, st.floats(0, 1), st.sampled_from([3, 500]))
def test_offline_backward_view_equals_the_forward_view(seed, lam, steps):
    episode = WALK.sample(1, steps, seed)
    advantages = episode.advantages(INITIAL_VALUES, lam)[:, 0]
    forward_values = INITIAL_VALUES + 0.1 * np.bincount(episode.states[:-1, 0], advantages, 7)
    backward = tabular.td_lambda(
        WALK, episodes=1, lam=lam, online=False, initial=INITIAL_VALUES, seed=seed, max_steps=steps
    )
    np.testing.assert_allclose(backward.values[0], forward_values, atol=1e-12)


def test_limiting_cases_are_td0_and_monte_carlo():
    options = {"episodes": 20, "step_size": 0.1, "initial": INITIAL_VALUES}
    td0 = tabular.td(WALK, **options)
    monte_carlo = tabular.monte_carlo(WALK, first_visit=False, **options)
    np.testing.assert_allclose(tabular.td_lambda(WALK, lam=0, **options).values, td0.values)
    np.testing.assert_allclose(tabular.td(WALK, n=10**6, **options).values, monte_carlo.values)


@few_examples
@given(seeds, st.floats(0, 1))
def test_gae_is_a_mixture_of_n_step_advantages_and_a_shaped_return(seed, lam):
    steps = 6
    episodes = WALK.sample(5, steps, seed)
    n_step_advantages = [episodes.n_step_advantages(INITIAL_VALUES, n) for n in range(1, steps + 1)]
    values = INITIAL_VALUES[episodes.states]
    for n in (1, 4):
        expected = 0.9 ** np.arange(n) @ episodes.rewards[:n] + 0.9**n * values[n] - values[0]
        np.testing.assert_allclose(n_step_advantages[n - 1][0], expected, atol=1e-12)

    advantages = episodes.advantages(INITIAL_VALUES, lam)
    weights = [(1 - lam) * lam**k for k in range(steps - 1)] + [lam ** (steps - 1)]
    np.testing.assert_allclose(advantages, np.tensordot(weights, n_step_advantages, 1), atol=1e-12)

    mdp = MDP(WALK.P, WALK.model.entries * 0, 0.9, start=3).with_rewards(lambda *_: WALK.model.entry_rewards)
    shaped_episodes = (
        rewards.shaped(mdp, INITIAL_VALUES).replace(gamma=0.9 * lam).sample(None, 5, steps, seed)
    )
    np.testing.assert_allclose(advantages, shaped_episodes.returns(), atol=1e-12)


def test_advantages_ignore_the_value_of_a_terminal_state():
    episodes = tabular.MRP([[1, 0], [1, 0]], [0, 1], 0.9, start=1).sample(1, 3)
    assert episodes.advantages([5, 0], 0.5)[:, 0].tolist() == [1, 0, 0]


@pytest.mark.parametrize("critic_error", [0, 1])
def test_gae_moments_match_samples(critic_error):
    mdp, policy = make_random_problem(2, gamma=0.8)
    evaluation = mdp.evaluate(policy)
    critic = evaluation.values + critic_error * np.arange(4)
    moments = tabular.gae_moments(mdp, policy, critic, 0.6)
    episodes = mdp.replace(start=0).sample(policy, 40_000, 25)
    samples = episodes.advantages(critic, 0.6)[0, episodes.actions[0] == 1]
    assert_mean(samples, moments.mean[0, 1])
    assert_mean((samples - moments.mean[0, 1]) ** 2, moments.variance[0, 1])
    is_unbiased = np.allclose(moments.mean, evaluation.advantages)
    assert is_unbiased == (critic_error == 0)


def test_on_the_cliff_q_learning_finds_the_optimum_and_sarsa_has_higher_online_returns():
    cliff = examples.cliff_walk()
    options = {"episodes": 500, "runs": 20, "step_size": 0.5}
    q_learning = tabular.q_learning(cliff, **options)
    sarsa = tabular.sarsa(cliff, **options)
    assert q_learning.values[:, 36].max(1) == pytest.approx(-13, abs=0.01)
    assert sarsa.returns[:, 200:].mean() > q_learning.returns[:, 200:].mean() + 10


@pytest.mark.parametrize("learner", [tabular.sarsa, tabular.q_learning])
def test_an_unavailable_action_is_never_taken(learner):
    mdp = MDP(np.full((2, 3, 2), 0.5), [[-1, 9, -1], [9, -1, -1]], 0.5, available=[[1, 0, 1], [0, 1, 1]])
    result = learner(mdp, episodes=50, epsilon=1)
    assert (result.returns == -20).all()
    assert np.isneginf(result.values[0, ~mdp.available]).all()


@pytest.mark.parametrize("bootstrap", [True, False])
def test_learned_kernel_converges_to_the_exact_kernel(bootstrap):
    kernels = tabular.learn_kernel(WALK, episodes=4000, runs=4, bootstrap=bootstrap).values
    np.testing.assert_allclose(kernels.mean(0), WALK.discounted_kernel(0.9), atol=0.03)
    np.testing.assert_allclose(kernels.sum(-1), 1)


def test_snapshots_and_per_run_step_sizes():
    result = tabular.td(WALK, episodes=10, runs=2, step_size=[0, 0.5], snapshots=5)
    assert result.history.shape == (5, 2, 7)
    assert (result.history[-1] == result.values).all()
    assert not result.values[0].any()
    assert result.values[1].any()


def test_the_seed_determines_the_result():
    values = tabular.td(WALK, episodes=10, seed=1).values
    assert (tabular.td(WALK, episodes=10, seed=1).values == values).all()
    assert (tabular.td(WALK, episodes=10, seed=2).values != values).any()


def test_invalid_options_are_rejected():
    with pytest.raises(InputError, match="Unknown option 'alpha'"):
        tabular.td(WALK, episodes=1, alpha=0.1)
    with pytest.raises(InputError, match="limit"):
        tabular.td(WALK, episodes=10**6, runs=10**6)
    with pytest.raises(NotConverged, match="step_size"):
        tabular.td(WALK, episodes=5000, step_size=50)
