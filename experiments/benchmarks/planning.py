"""The default `solve()` beside each of QuantEcon's methods, and the sampled learners' rates."""

import itertools
import signal
import statistics
import time

import numpy as np
from quantecon.markov import DiscreteDP
from scipy import sparse

from ctrl_rl import tabular
from ctrl_rl.runs.report import Table
from ctrl_rl.tabular import examples

TOLERANCE = 1e-6
PEER_TIMEOUT_FACTOR = 3
"""A peer's method is dropped once it has taken this many times as long as its best so far."""
MAX_STATES_TO_FACTORIZE = 5000
"""Of a random sparse model, whose factors are dense. A factorization cannot be interrupted."""
SOLVE_NOTE = (
    "Median seconds to build the model from its tables and solve it to 1e-6, interleaved. QuantEcon "
    "gets the fastest of value, policy and modified policy iteration (20 and 100 sweeps). The gap is between "
    "the two sets of values."
)


def get_arrays(mdp, dense=False):
    P = mdp.P.toarray().reshape(mdp.states, mdp.actions, -1) if dense else mdp.P
    return P, mdp.R, mdp.gamma


def shuffle_states(mdp):
    order = np.random.default_rng(0).permutation(mdp.states)
    rows = (order[:, None] * mdp.actions + np.arange(mdp.actions)).ravel()
    return mdp.P[rows][:, order].sorted_indices(), mdp.R[order], mdp.gamma


def make_queue(size, gamma):
    """Arrivals at 0.3; three speeds of service at rising cost."""
    states = np.arange(size).repeat(3)
    service = np.tile([0.2, 0.35, 0.6], size)
    rows = np.arange(3 * size)
    columns = np.concatenate([(states + 1).clip(max=size - 1), (states - 1).clip(min=0), states])
    probabilities = np.concatenate([np.full(3 * size, 0.3), service, 0.7 - service])
    P = sparse.csr_array((probabilities, (np.tile(rows, 3), columns)))
    return P, -(states / 100 + 5 * service**2).reshape(size, 3), gamma


def generate_problems():
    grid = examples.gridworld
    yield "random, 10 × 3, dense", *get_arrays(examples.random_mdp(10, 3, 5, 0.95), dense=True)
    yield "random, 50 × 20, dense", *get_arrays(examples.random_mdp(50, 20, 50, 0.9), dense=True)
    yield "random, 100 × 5, dense", *get_arrays(examples.random_mdp(100, 5, 100, 0.99), dense=True)
    yield "random, 1,000 × 10, dense", *get_arrays(examples.random_mdp(1000, 10, 1000, 0.99), dense=True)
    yield "random, 2,000 × 4", *get_arrays(examples.random_mdp(2000, 4, 3, 0.999))
    yield "random, 100,000 × 8", *get_arrays(examples.random_mdp(100_000, 8, 5, 0.99))
    yield "cliff", *get_arrays(examples.cliff_walk(0.99))
    yield "Taxi", *get_arrays(examples.from_gymnasium("Taxi-v4", 0.99))
    yield "queue, 10,000 × 3", *make_queue(10_000, 0.999)
    yield "grid, 30 × 30", *get_arrays(grid(30, 30, 0.99, 0.2))
    yield "grid, 300 × 300", *get_arrays(grid(300, 300, 0.99, 0.2))
    yield "grid, 300 × 300", *get_arrays(grid(300, 300, 0.999, 0.2))
    yield "grid, 300 × 300, goal inside", *get_arrays(grid(300, 300, 0.999, 0.4, goal=(100, 170)))
    yield "grid, 200 × 200, shuffled", *shuffle_states(grid(200, 200, 0.999, 0.2))
    yield (
        "grid, 200 × 200, random rewards",
        grid(200, 200, slip=0.2).P,
        np.random.default_rng(0).random((40_000, 4)),
        0.999,
    )


def time_call(function, timeout=0.0):
    """Return the seconds and the result, or infinity and None after `timeout` seconds. 0 is no timeout."""

    def raise_timeout(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, timeout)
    start_time = time.perf_counter()
    try:
        result = function()
        return time.perf_counter() - start_time, result
    except TimeoutError, SystemError:  # numba converts an exception inside its calls to SystemError.
        return np.inf, None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def make_peer_methods(P, R, gamma, can_factorize):
    pairs = np.divmod(np.arange(R.size), R.shape[1])
    arguments = (R.ravel(), sparse.csr_matrix(P), gamma, *pairs) if sparse.issparse(P) else (R, P, gamma)

    def make_method(name, **options):
        # Its values are within half of epsilon.
        return lambda: DiscreteDP(*arguments).solve(name, epsilon=2 * TOLERANCE, max_iter=10**6, **options).v

    methods = {f"modified, {sweeps}": make_method("mpi", k=sweeps) for sweeps in (20, 100)}
    if can_factorize:
        methods["policy"] = make_method("pi")
    methods["value"] = make_method("vi")
    return methods


def compare_solvers(name, P, R, gamma, repeats):
    def solve_with_ctrl_rl():
        return tabular.MDP(P, R, gamma).solve(TOLERANCE).values

    best_seconds = np.inf
    best_method = None
    methods = make_peer_methods(P, R, gamma, "random," not in name or len(R) <= MAX_STATES_TO_FACTORIZE)
    for label, solve_with_peer in methods.items():
        timeout = 0 if best_method is None else max(1, PEER_TIMEOUT_FACTOR * best_seconds)
        seconds = time_call(solve_with_peer, timeout)[0]
        if seconds < 1:
            seconds = min(time_call(solve_with_peer)[0] for _ in range(3))
        if seconds < best_seconds:
            best_seconds = seconds
            best_method = label
    solve_with_ctrl_rl()
    round_count = max(repeats, min(200, int(1 / best_seconds)))
    timings = []
    peer_timings = []
    for _ in range(round_count):
        seconds, values = time_call(solve_with_ctrl_rl)
        timings.append(seconds)
        seconds, peer_values = time_call(methods[best_method])
        peer_timings.append(seconds)
    median_seconds = statistics.median(timings)
    peer_median_seconds = statistics.median(peer_timings)
    row = {
        "problem": name,
        "γ": gamma,
        "ours": median_seconds,
        "QuantEcon": peer_median_seconds,
        "its method": best_method,
    }
    return row | {
        "times faster": round(peer_median_seconds / median_seconds, 2),
        "gap": f"{np.abs(values - peer_values).max():.0e}",
    }


def measure_learner_rates():
    learners = {
        "Monte Carlo": (tabular.monte_carlo, {}),
        "TD(0)": (tabular.td, {}),
        "4-step TD": (tabular.td, {"n": 4}),
        "TD(0.8)": (tabular.td_lambda, {"lam": 0.8}),
        "SARSA": (tabular.sarsa, {}),
        "Q-learning": (tabular.q_learning, {}),
    }
    sizes = {
        "cliff, 1 run": (examples.cliff_walk(0.99), 1),
        "cliff, 500 runs": (examples.cliff_walk(0.99), 500),
        "random 10,000 × 4, 20 runs": (examples.random_mdp(10_000, 4), 20),
    }
    rows = {name: {"learner": name} for name in learners}
    for (name, (learner, options)), (label, (mdp, runs)) in itertools.product(
        learners.items(), sizes.items()
    ):
        learner(mdp, episodes=1, **options)
        start_time = time.perf_counter()
        steps = learner(mdp, episodes=20_000 // runs, runs=runs, max_steps=100, **options).steps
        rows[name][label] = round(steps / (time.perf_counter() - start_time) / 1e6, 1)
    return list(rows.values())


def measure(repeats):
    rows = [compare_solvers(*problem, repeats) for problem in generate_problems()]
    return [
        Table("Solving MDPs", rows, SOLVE_NOTE),
        Table(
            "Sampled learners",
            measure_learner_rates(),
            "Millions of steps per second, each with its update, on one core.",
        ),
    ]
