"""Chains whose probabilities span many orders of magnitude, against rational arithmetic and closed forms."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from scipy import sparse
from scipy.special import softmax

from ctrl_rl import NotConverged
from ctrl_rl.tabular import MDP, MRP, ContinuousMDP, MarkovChain, aggregation, elimination
from mdps import few_examples, seeds, selects_sparse

to_fractions = np.vectorize(Fraction, otypes=[object])


def solve_exactly(matrix, right_side):
    """Gauss-Jordan elimination on fractions, for a nonsingular M-matrix."""
    rows = np.column_stack([matrix, to_fractions(right_side)])
    for pivot in range(len(rows)):
        rows[pivot] /= rows[pivot, pivot]
        for row in set(range(len(rows))) - {pivot}:
            rows[row] -= rows[row, pivot] * rows[pivot]
    return rows[:, -1]


def make_exact_laplacian(P):
    """Return I − P, with the diagonal that makes each row sum to exactly 0."""
    matrix = -to_fractions(P - np.diag(np.diag(P)))
    return matrix - np.diag(matrix.sum(1))


def add_self_transitions(rates):
    return rates + sparse.diags_array(1 - rates.sum(1))


def make_irreducible_chain(seed, size=7):
    rng = np.random.default_rng(seed)
    has_edge = (rng.random((size, size)) < 0.3) | np.roll(np.eye(size, dtype=bool), 1, 1)
    is_rare = rng.random((size, size)) < 0.5
    rates = np.where(is_rare, 10 ** -rng.uniform(0, 40, (size, size)), 1) / size
    rates[~has_edge] = 0
    np.fill_diagonal(rates, 0)
    return np.asarray(add_self_transitions(rates))


def assert_relative_error(actual, expected, tolerance=1e-10):
    np.testing.assert_allclose(actual, np.asarray(expected, float), rtol=tolerance, atol=1e-300)


@few_examples
@given(seeds)
def test_every_quantity_of_a_small_chain_has_a_small_relative_error(seed):
    P = make_irreducible_chain(seed)
    convert = sparse.csr_array if selects_sparse(seed) else np.asarray
    laplacian = make_exact_laplacian(P)
    weights = np.append(Fraction(1), solve_exactly(laplacian[1:, 1:].T, P[0, 1:]))
    assert_relative_error(MarkovChain(convert(P)).stationary(), weights / weights.sum())

    for gamma in (0.9, 1 - 1e-12):
        discounted = Fraction(gamma) * laplacian + np.diag([1 - Fraction(gamma)] * 7)
        unit_vector = np.eye(7)[0]
        assert_relative_error(
            MRP(convert(P), unit_vector, gamma).values(), solve_exactly(discounted, unit_vector)
        )
        occupancy = MDP(convert(P), 0, gamma, start=0).occupancy(None)[:, 0]
        assert_relative_error(occupancy / (1 - gamma), solve_exactly(discounted.T, unit_vector))

    P[:2] = np.eye(7)[:2]
    absorbing = MarkovChain(convert(P), start=2)
    probabilities = [solve_exactly(laplacian[2:, 2:], P[2:, target]) for target in (0, 1)]
    assert_relative_error(absorbing.hitting_probability([0]), [1, 0, *probabilities[0]])
    assert_relative_error(absorbing.stationary(), [probabilities[0][0], probabilities[1][0], 0, 0, 0, 0, 0])
    hitting_times = solve_exactly(laplacian[2:, 2:], np.ones(5))
    assert_relative_error(MRP(convert(P), [0, 0, -1, -1, -1, -1, -1], 1).values(), [0, 0, *-hitting_times])


def test_a_state_that_is_left_rarely_is_not_terminal():
    P = [[1, 1e-20, 0], [0, 0, 1], [0, 0, 1]]
    assert MRP(P, [0, 5, 0], 1).values() == pytest.approx([5, 5, 0])


def test_a_discount_rate_far_below_the_jump_rates_is_not_rounded():
    chain = ContinuousMDP([[0, 3e12], [1e12, 0]], [4, 0], discount_rate=1e-5, start=0)
    assert_relative_error(chain.values(), [1e5, 1e5])
    assert_relative_error(chain.occupancy()[:, 0], [0.25, 0.75])


def make_metropolis_chain(sources, targets, energies, conductances=1.0):
    """Return a chain on an undirected graph whose stationary distribution is softmax(−energies)."""
    size = len(energies)
    weights = np.where(sources == targets, 0, conductances)
    proposals = sparse.coo_array((weights, (sources, targets)), (size, size))
    proposals = (proposals + proposals.T).tocoo()
    proposals.data *= np.exp(np.minimum(energies[proposals.row] - energies[proposals.col], 0))
    return sparse.csr_array(add_self_transitions(proposals.tocsr() / (2 * proposals.sum(1).max())))


def make_double_well(size, energy_step):
    """Return energies on a line with a minimum at each end, the second higher by 1."""
    positions = np.arange(size)
    return energy_step * np.minimum(positions, positions[::-1]) + np.where(positions >= size // 2, 1.0, 0.0)


def test_wells_are_balanced_across_a_barrier_whose_probability_underflows():
    size = 20_000
    states = np.random.default_rng(0).permutation(size)
    energies = make_double_well(size, 2.0)[np.argsort(states)]
    P = make_metropolis_chain(states[:-1], states[1:], energies)
    assert_relative_error(MarkovChain(P).stationary(), softmax(-energies))


def test_a_walk_that_drifts_away_from_both_ends_reaches_each_with_equal_probability():
    states = np.arange(4001)
    P = make_metropolis_chain(states[:-1], states[1:], -1.0 * np.minimum(states, states[::-1])).tolil()
    P[[0, -1]] = sparse.eye_array(4001).tocsr()[[0, -1]]
    assert_relative_error(MarkovChain(P).hitting_probability([0])[100:-100], 0.5)


def test_a_double_well_on_a_grid_has_its_boltzmann_distribution():
    grid = np.arange(60 * 60).reshape(60, 60)
    sources = np.append(grid[:-1], grid[:, :-1])
    targets = np.append(grid[1:], grid[:, 1:])
    energies = (make_double_well(60, 3.0)[:, None] + np.arange(60) / 7).ravel()
    assert_relative_error(
        MarkovChain(make_metropolis_chain(sources, targets, energies)).stationary(), softmax(-energies)
    )


def make_coupled_clusters(cluster_size, cluster_count=3, path_length=300):
    """Return a chain and its energies: random graphs joined by rare transitions, and one by a long path."""
    rng = np.random.default_rng(0)
    size = cluster_size * cluster_count
    sources = np.arange(size).repeat(4)
    targets = sources - sources % cluster_size + rng.integers(cluster_size, size=len(sources))
    bridges = cluster_size * np.arange(cluster_count - 1)
    path = np.array([0, *range(size, size + path_length), size - 1])
    conductances = np.concatenate(
        [np.ones(len(sources)), np.full(len(bridges) - 1, 1e-30), np.ones(len(path) - 1)]
    )
    energies = np.append(
        rng.random(size) + 2 * (np.arange(size) // cluster_size), make_double_well(path_length, 1.0)
    )
    sources = np.concatenate([sources, bridges[:-1], path[:-1]])
    targets = np.concatenate([targets, bridges[1:], path[1:]])
    return make_metropolis_chain(sources, targets, energies, conductances), energies


@pytest.mark.slow
def test_weakly_coupled_random_graphs_are_solved_without_fill(monkeypatch):
    monkeypatch.setattr(elimination, "MAX_FILL_ENTRIES", aggregation.COARSEST_SIZE**2)
    P, energies = make_coupled_clusters(2000)
    stationary = softmax(-energies)
    assert_relative_error(MarkovChain(P).stationary(), stationary, 1e-9)
    # By Kac's formula, the mean return time of a state is the reciprocal of its stationary probability.
    absorbing = P.tolil()
    absorbing[5] = np.eye(1, len(energies), 5)
    step_rewards = np.ones(len(energies))
    step_rewards[5] = 0
    hitting_times = MRP(absorbing, step_rewards, 1).values()
    assert_relative_error(1 + (P @ hitting_times)[5], 1 / stationary[5], 1e-9)


def test_a_chain_that_no_method_can_solve_raises(monkeypatch):
    monkeypatch.setattr(elimination, "MAX_FILL_ENTRIES", aggregation.COARSEST_SIZE**2)
    monkeypatch.setattr(aggregation, "TOLERANCE", 0)
    with pytest.raises(NotConverged, match="mixes too slowly"):
        MarkovChain(make_coupled_clusters(700)[0]).stationary()
