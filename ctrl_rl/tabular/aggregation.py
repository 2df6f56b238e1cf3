"""The stationary distribution of any irreducible chain, with a small relative error in every entry.

Where elimination would fill the matrix, multilevel aggregation is used. Sweeps equilibrate the states that
exchange much probability, and a coarser chain balances the aggregates, however weakly they are coupled.
"""

import math

import numpy as np
from scipy.sparse.csgraph import connected_components

from ctrl_rl.jit import compiled
from ctrl_rl.tabular.elimination import find_hubs, has_small_fill, make_pattern, solve_by_elimination
from ctrl_rl.tabular.extended import ZERO_EXPONENT, ExtendedArray, RateGraph, add_extended
from ctrl_rl.tabular.matrices import Array

COARSEST_SIZE = 200
SWEEPS_PER_LEVEL = 6
STRONG_FLOW_FRACTION = 0.5
"""A strong flow of a state is at least this fraction of its mean flow."""
NOISE_BITS = 3
"""The range of the uniform noise on the log₂ score of a neighbor."""
MUTUAL_FLOW_BITS = 6
"""A flow is mutual if its log₂ is at most this far below the neighbor's threshold for strong flows."""
MAX_COARSENING_RATIO = 0.75
TOLERANCE = 1e-11
"""Aggregation has converged when the span of the log₂ changes in one cycle is below this."""
STALL_CYCLES = 8
"""Aggregation stops if this many cycles do not reduce the change by STALL_FACTOR."""
STALL_FACTOR = 0.25
MAX_PRUNING_ROUNDS = 64


@compiled
def _sweep_states(
    edges: tuple[Array, Array, Array, Array], mantissas: Array, exponents: Array, sweep_count: int
) -> None:
    """Run symmetric Gauss-Seidel sweeps on the balance equations, in place.

    `edges` contains the offsets by target, the sources, and each rate over its target's exit rate.
    """
    offsets, sources, edge_mantissas, edge_exponents = edges
    size = len(mantissas)
    for sweep in range(sweep_count):
        for index in range(size):
            state = size - 1 - index if sweep % 2 == 1 else index
            total = 0.0
            exponent = ZERO_EXPONENT
            for edge in range(offsets[state], offsets[state + 1]):
                source = sources[edge]
                total, exponent = add_extended(
                    total,
                    exponent,
                    mantissas[source] * edge_mantissas[edge],
                    exponents[source] + edge_exponents[edge],
                )
            mantissas[state], shift = math.frexp(total)
            exponents[state] = exponent + shift


def _find_aggregates(
    graph: RateGraph, flows: ExtendedArray, is_hub: Array, rng: np.random.Generator
) -> tuple[int, Array]:
    """Join each state to one neighbor, and return the number of aggregates and each state's label.

    Only a state's strong flows qualify, so that no aggregate contains a bottleneck. Among those, a flow that
    is also strong for the neighbor is preferred. Noise varies the aggregates from one cycle to the next.
    """
    states = np.append(graph.sources, graph.targets)
    neighbors = np.append(graph.targets, graph.sources)
    throughputs = ExtendedArray.concatenate(flows, flows).sum_by_group(states, graph.size).to_log2()
    thresholds = throughputs + np.log2(STRONG_FLOW_FRACTION / np.bincount(states))
    strengths = np.tile(flows.to_log2(), 2)
    strong = np.flatnonzero(strengths >= thresholds[states])
    states = states[strong]
    neighbors = neighbors[strong]
    scores = strengths[strong] - np.maximum(throughputs[states], throughputs[neighbors])
    scores += rng.uniform(0, NOISE_BITS, len(scores))
    best_scores = np.full(graph.size, -np.inf)
    np.maximum.at(best_scores, states, scores)
    is_chosen = scores == best_scores[states]
    # Joining a hub, or a neighbor with far more throughput, merges separate clusters, so both come last.
    is_mutual = strengths[strong] >= thresholds[neighbors] - MUTUAL_FLOW_BITS
    is_local = is_chosen & ~is_hub[states] & ~is_hub[neighbors]
    for is_joined in (is_local & is_mutual, is_local, is_chosen):
        aggregate_count, labels = connected_components(
            make_pattern(graph.size, states[is_joined], neighbors[is_joined])
        )
        if aggregate_count <= MAX_COARSENING_RATIO * graph.size:
            break
    return aggregate_count, labels


def _run_cycle(
    graph: RateGraph, initial_weights: ExtendedArray, is_hub: Array, rng: np.random.Generator
) -> ExtendedArray:
    """Return the stationary weights after one V-cycle from `initial_weights`."""
    if graph.size <= COARSEST_SIZE:
        return solve_by_elimination(graph)
    scaled_rates = graph.rates / graph.compute_exit_rates()[graph.targets]
    edges = (graph.compute_target_offsets(), graph.sources, scaled_rates.mantissa, scaled_rates.exponent)
    weights = ExtendedArray(initial_weights.mantissa.copy(), initial_weights.exponent.copy())
    _sweep_states(edges, weights.mantissa, weights.exponent, SWEEPS_PER_LEVEL)
    flows = weights[graph.sources] * graph.rates
    aggregate_count, labels = _find_aggregates(graph, flows, is_hub, rng)
    coarse_graph = RateGraph.from_edges(aggregate_count, labels[graph.sources], labels[graph.targets], flows)
    is_coarse_hub = np.bincount(labels, is_hub) > 0
    unit_weights = ExtendedArray.from_floats(np.ones(aggregate_count))
    weights *= _run_cycle(coarse_graph, unit_weights, is_coarse_hub, rng)[labels]
    _sweep_states(edges, weights.mantissa, weights.exponent, SWEEPS_PER_LEVEL)
    return weights


def _solve_by_aggregation(graph: RateGraph) -> ExtendedArray | None:
    """Return stationary weights, or None if the cycles converge too slowly."""
    rng = np.random.default_rng(0)
    weights = ExtendedArray.from_floats(np.ones(graph.size))
    is_hub = find_hubs(make_pattern(graph.size, graph.sources, graph.targets))
    changes: list[float] = []
    while len(changes) <= STALL_CYCLES or min(changes) < STALL_FACTOR * min(changes[:-STALL_CYCLES]):
        previous_weights = weights
        weights = _run_cycle(graph, weights, is_hub, rng)
        ratios = weights / previous_weights
        changes.append(float(np.ptp((ratios / ratios[:1]).to_log2())))
        if changes[-1] < TOLERANCE:
            return weights
    return None


def _select_path_states(graph: RateGraph, rng: np.random.Generator) -> Array:
    """Return a mask of states, no two adjacent, that have at most two neighbors apart from hubs."""
    pattern = make_pattern(graph.size, graph.sources, graph.targets)
    is_hub = find_hubs(pattern)
    is_candidate = ~is_hub & (pattern @ (~is_hub).astype(float) <= 2)
    priorities = np.where(is_candidate, rng.permutation(graph.size), -1)
    source_has_priority = priorities[graph.sources] > priorities[graph.targets]
    is_candidate[np.where(source_has_priority, graph.targets, graph.sources)] = False
    return np.asarray(is_candidate)


def _censor_states(graph: RateGraph, is_removed: Array) -> RateGraph:
    """Return the chain censored to the other states. No two removed states may be adjacent."""
    offsets = graph.compute_target_offsets()
    exits = np.flatnonzero(is_removed[graph.sources])
    entry_counts = np.diff(offsets)[graph.sources[exits]]
    exits = exits.repeat(entry_counts)
    ranks = np.arange(len(exits)) - (entry_counts.cumsum() - entry_counts).repeat(entry_counts)
    entries = offsets[graph.sources[exits]] + ranks
    bypass_rates = (
        graph.rates[entries] * graph.rates[exits] / graph.compute_exit_rates()[graph.sources[exits]]
    )
    kept = np.flatnonzero(~is_removed[graph.sources] & ~is_removed[graph.targets])
    new_indices = np.cumsum(~is_removed) - 1
    return RateGraph.from_edges(
        int(np.count_nonzero(~is_removed)),
        new_indices[graph.sources[np.append(kept, entries)]],
        new_indices[graph.targets[np.append(kept, exits)]],
        ExtendedArray.concatenate(graph.rates[kept], bypass_rates),
    )


def _solve_without_paths(graph: RateGraph) -> ExtendedArray:
    """Eliminate paths and trees first: they cause no fill, and sweeps converge slowly along them."""
    rng = np.random.default_rng(0)
    removals = []
    for _ in range(MAX_PRUNING_ROUNDS):
        is_removed = _select_path_states(graph, rng)
        if graph.size <= COARSEST_SIZE or not is_removed.any():
            break
        entries = np.flatnonzero(is_removed[graph.targets])
        factors = graph.rates[entries] / graph.compute_exit_rates()[graph.targets[entries]]
        removals.append((is_removed, graph.sources[entries], graph.targets[entries], factors))
        graph = _censor_states(graph, is_removed)
    weights = _solve_by_aggregation(graph) or solve_by_elimination(graph)
    for is_removed, sources, targets, factors in reversed(removals):
        new_indices = np.cumsum(~is_removed) - 1
        restored = (weights[new_indices[sources]] * factors).sum_by_group(targets, len(is_removed))
        restored[~is_removed] = weights
        weights = restored
    return weights


def compute_stationary_weights(graph: RateGraph) -> ExtendedArray:
    """Return weights proportional to the stationary distribution of an irreducible chain.

    Raises:
        NotConverged: The chain is too large for elimination, and aggregation stalls.
    """
    if has_small_fill(make_pattern(graph.size, graph.sources, graph.targets)):
        return solve_by_elimination(graph)
    return _solve_without_paths(graph)
