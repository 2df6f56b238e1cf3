"""Small random MDPs, and brute-force reference solutions."""

import itertools

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from scipy import sparse

from ctrl_rl.tabular import MDP, Softmax, finite_differences

few_examples = settings(max_examples=20, deadline=None, derandomize=True)
seeds = st.integers(0, 2**32)


def selects_sparse(seed):
    """Return whether a test with this seed uses sparse matrices. Half of all seeds do."""
    return seed % 2 == 1


def make_random_problem(seed, num_states=4, num_actions=3, gamma=None):
    """Return a dense or sparse MDP with a reward on each transition, and a policy.

    The MDP has the extra attributes `dense_P` and `dense_R`, of shape (S, A, S).
    """
    rng = np.random.default_rng(seed)
    P = rng.dirichlet(np.full(num_states, 0.5), (num_states, num_actions))
    R = rng.normal(size=P.shape)
    start = rng.dirichlet(np.ones(num_states))
    if gamma is None:
        gamma = rng.uniform(0.3, 0.95)
    tables = [P, R]
    if selects_sparse(seed):
        tables = [sparse.csr_array(table.reshape(-1, num_states)) for table in tables]
    mdp = MDP(*tables, gamma, start=start)
    mdp.dense_P = P
    mdp.dense_R = R
    return mdp, Softmax(rng.normal(size=mdp.shape))


def make_linear_policy(seed, mdp, num_features=3):
    rng = np.random.default_rng(seed)
    return Softmax(rng.normal(size=num_features), rng.normal(size=(*mdp.shape, num_features)))


def make_switch_problem(p):
    """Return an MDP with two states, s' = a and the reward 1{s' ≠ s}, and a policy with one parameter.

    The policy takes action 1 with probability p in both states, so J = 0.5 + 18p(1 − p).
    """
    mdp = MDP(np.tile(np.eye(2), (2, 1, 1)), 1 - np.eye(2), 0.9)
    return mdp, Softmax([np.log(p / (1 - p))], np.tile([[0.0], [1.0]], (2, 1, 1)))


def sum_value_series(mdp, policy, term_count=700):
    """Return V = Σ γᵏPᵏR without a linear solve. The policy need not be normalized."""
    P = np.einsum("sa,sat->st", policy, mdp.dense_P)
    term = np.einsum("sa,sat,sat->s", policy, mdp.dense_P, mdp.dense_R)
    values = np.zeros(mdp.states)
    for _ in range(term_count):
        values += term
        term = mdp.gamma * P @ term
    return values


def enumerate_trajectories(mdp, policy, steps):
    """Return the states, actions and rewards of all N trajectories, time first, and their N probabilities."""
    sequences = itertools.product(*[range(mdp.states)] * (steps + 1), *[range(mdp.actions)] * steps)
    states, actions = np.split(np.array(list(sequences)).T, [steps + 1])
    rewards = mdp.dense_R[states[:-1], actions, states[1:]]
    probabilities = [mdp.path_probability(policy, s, a) for s, a in zip(states.T, actions.T, strict=True)]
    return states, actions, rewards, np.array(probabilities)


def assert_mean(samples, expected, axis=0):
    """Assert that the sample mean is within five standard errors of `expected`."""
    mean = samples.mean(axis)
    tolerance = 5 * samples.std(axis) / np.sqrt(samples.shape[axis]) + 1e-9
    assert (np.abs(mean - expected) <= tolerance).all(), (mean, expected, tolerance)


def compute_numerical_gradient(function, policy):
    """Return the gradient of function(policy) with respect to the parameters, by finite differences."""
    return finite_differences(lambda theta: function(Softmax(theta, policy.features)), policy.theta)
