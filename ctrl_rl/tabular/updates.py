"""The update rules of the learners, compiled by numba.

Each `run_*` function takes the same first five arguments, and returns the number of steps that it took:

- `config`: the model, the step sizes and the range of episodes.
- `values`: the estimates, shape (runs, S, ...), updated in place.
- `visits`: the number of updates of each estimate, of the same shape, updated in place.
- `returns`: receives the undiscounted return of each episode, shape (runs, episodes).
- `rng`: the source of randomness.
"""

from typing import NamedTuple

import numpy as np

from ctrl_rl.jit import compiled, inlined
from ctrl_rl.tabular.matrices import Array
from ctrl_rl.tabular.sampling import SamplingTables, fill_episode, sample_index, sample_initial_state

FIRST_VISIT_MONTE_CARLO = 0
EVERY_VISIT_MONTE_CARLO = 1
N_STEP_TD = 2
ONLINE_TD_LAMBDA = 3
OFFLINE_TD_LAMBDA = 4

NEGLIGIBLE_TRACE = 1e-16
"""An eligibility trace at or below this is set to 0."""


class UpdateConfig(NamedTuple):
    """The settings of one call of a `run_*` function.

    Attributes:
        tables: The model.
        gamma: The discount factor.
        max_steps: The number of steps after which an episode is truncated.
        step_sizes: The initial step size of each run, shape (runs,).
        decay: The n-th update of an estimate has the step size step_sizes[run] / n^decay.
        begin_episode: The index of the first episode.
        end_episode: One more than the index of the last episode.
    """

    tables: SamplingTables
    gamma: float
    max_steps: int
    step_sizes: Array
    decay: float
    begin_episode: int
    end_episode: int


@inlined
def _allocate_episode(max_steps: int) -> tuple[Array, Array, Array]:
    """Return buffers for the states, actions and rewards of one episode."""
    return np.empty(max_steps + 1, np.intp), np.empty(max_steps, np.intp), np.empty(max_steps)


@inlined
def _advance_step_size(step_size: float, decay: float, visits: Array, index: int) -> float:
    """Increment visits[index], and return the step size of that visit."""
    visits[index] += 1
    return step_size / visits[index] ** decay if decay != 0 else step_size


@compiled
def _update_monte_carlo(
    V: Array,
    visits: Array,
    states: Array,
    rewards: Array,
    gamma: float,
    step_size: float,
    decay: float,
    visited: Array | None,
) -> None:
    """Apply the Monte Carlo updates of one episode, and overwrite `rewards` with the returns.

    `visited` is None for every-visit updates. For first-visit ones it is a buffer of S zeros.
    """
    discounted_return = V[states[-1]]
    for step in range(len(rewards) - 1, -1, -1):
        discounted_return = rewards[step] + gamma * discounted_return
        rewards[step] = discounted_return
    for step, state in enumerate(states[:-1]):
        if visited is not None:
            if visited[state]:
                continue
            visited[state] = 1
        V[state] += _advance_step_size(step_size, decay, visits, state) * (rewards[step] - V[state])
    if visited is not None:
        visited[states] = 0


@compiled
def _update_n_step_td(
    V: Array,
    visits: Array,
    states: Array,
    rewards: Array,
    gamma: float,
    step_size: float,
    decay: float,
    n: int,
) -> None:
    """Apply the n-step TD updates of one episode."""
    for step, state in enumerate(states[:-1]):
        bootstrap_step = min(step + n, len(rewards))
        target = V[states[bootstrap_step]]
        for reward_step in range(bootstrap_step - 1, step - 1, -1):
            target = rewards[reward_step] + gamma * target
        V[state] += _advance_step_size(step_size, decay, visits, state) * (target - V[state])


@compiled
def _update_td_lambda(
    V: Array,
    visits: Array,
    states: Array,
    rewards: Array,
    gamma: float,
    step_size: float,
    decay: float,
    lam: float,
    online: bool,
    traces: Array,
    active_states: Array,
) -> None:
    """Apply the TD(λ) updates of one episode. Offline, `rewards` is overwritten with the TD errors.

    `traces` is zero before and after the call. `active_states` is a buffer for the states with a nonzero
    trace, so that a step does not cost O(S).
    """
    active_count = 0
    if not online:
        for step in range(len(rewards)):
            rewards[step] += gamma * V[states[step + 1]] - V[states[step]]
    for step, state in enumerate(states[:-1]):
        td_error = rewards[step] + gamma * V[states[step + 1]] - V[state] if online else rewards[step]
        if traces[state] == 0:
            active_states[active_count] = state
            active_count += 1
        traces[state] += _advance_step_size(step_size, decay, visits, state) + NEGLIGIBLE_TRACE**2
        kept_count = 0
        for index in range(active_count):
            active_state = active_states[index]
            V[active_state] += td_error * traces[active_state]
            traces[active_state] *= gamma * lam
            if traces[active_state] > NEGLIGIBLE_TRACE:
                active_states[kept_count] = active_state
                kept_count += 1
            else:
                traces[active_state] = 0
        active_count = kept_count
    traces[active_states[:active_count]] = 0


@compiled
def run_prediction(
    config: UpdateConfig,
    values: Array,
    visits: Array,
    returns: Array,
    rng: np.random.Generator,
    policy: Array,
    rule: int,
    rule_parameter: float,
) -> int:
    """Learn V for `policy`, of shape (S, A). The policy is fixed, so each episode is sampled in advance.

    `rule` is one of the constants of this module. `rule_parameter` is n for n-step TD, and λ for TD(λ).
    """
    state_buffer, action_buffer, reward_buffer = _allocate_episode(config.max_steps)
    scratch = np.zeros(values.shape[1])
    active_states = np.empty(values.shape[1], np.intp)
    step_count = 0
    for run in range(len(values)):
        V = values[run]
        run_visits = visits[run]
        step_size = config.step_sizes[run]
        for episode in range(config.begin_episode, config.end_episode):
            length = fill_episode(config.tables, policy, state_buffer, action_buffer, reward_buffer, rng)
            states = state_buffer[: length + 1]
            rewards = reward_buffer[:length]
            returns[run, episode] = rewards.sum()
            step_count += length
            arguments = (V, run_visits, states, rewards, config.gamma, step_size, config.decay)
            if rule == N_STEP_TD:
                _update_n_step_td(*arguments, int(rule_parameter))
            elif rule == FIRST_VISIT_MONTE_CARLO:
                _update_monte_carlo(*arguments, scratch)
            elif rule == EVERY_VISIT_MONTE_CARLO:
                _update_monte_carlo(*arguments, None)
            else:
                _update_td_lambda(
                    *arguments, rule_parameter, rule == ONLINE_TD_LAMBDA, scratch, active_states
                )
    return step_count


@inlined
def _sample_pair(
    Q: Array, begin: int, end: int, policy: Array, epsilon: float, rng: np.random.Generator
) -> int:
    """Sample an index from `begin` to `end` − 1 into the flat Q.

    It follows the flat `policy`. If that is empty, it is ε-greedy with ties broken uniformly at random.
    """
    if len(policy) > 0:
        return sample_index(policy, begin, end, rng)
    explores = rng.random() < epsilon
    best_value = -np.inf
    tie_count = 0
    best_pair = begin
    for pair in range(begin, end):
        if Q[pair] > -np.inf:
            value = 0.0 if explores else Q[pair]
            if value > best_value:
                best_value = value
                tie_count = 1
                best_pair = pair
            elif value == best_value:
                tie_count += 1
                best_pair = pair if rng.random() * tie_count < 1 else best_pair
    return best_pair


@compiled
def run_control(
    config: UpdateConfig,
    values: Array,
    visits: Array,
    returns: Array,
    rng: np.random.Generator,
    policy: Array,
    epsilon: float,
    off_policy: bool,
) -> int:
    """Learn Q by Q-learning if `off_policy`, and otherwise by SARSA.

    `policy` is the behavior policy, shape (S·A,). If it is empty, the behavior is `epsilon`-greedy.
    """
    offsets, successors, probabilities, rewards, terminal, cumulative_start = config.tables
    num_actions = values.shape[2]
    step_count = 0
    for run in range(len(values)):
        Q = values[run].ravel()
        run_visits = visits[run].ravel()
        step_size = config.step_sizes[run]
        for episode in range(config.begin_episode, config.end_episode):
            state = sample_initial_state(cumulative_start, rng)
            pair = _sample_pair(Q, state * num_actions, (state + 1) * num_actions, policy, epsilon, rng)
            for _ in range(config.max_steps):
                if terminal[state]:
                    break
                entry = sample_index(probabilities, offsets[pair], offsets[pair + 1], rng)
                state = successors[entry]
                begin = state * num_actions
                end = (state + 1) * num_actions
                next_value = -np.inf
                next_pair = 0
                if off_policy:
                    for index in range(begin, end):
                        next_value = max(next_value, Q[index])
                else:
                    next_pair = _sample_pair(Q, begin, end, policy, epsilon, rng)
                    next_value = Q[next_pair]
                alpha = _advance_step_size(step_size, config.decay, run_visits, pair)
                Q[pair] += alpha * (rewards[entry] + config.gamma * next_value - Q[pair])
                pair = _sample_pair(Q, begin, end, policy, epsilon, rng) if off_policy else next_pair
                returns[run, episode] += rewards[entry]
                step_count += 1
    return step_count


@compiled
def run_kernel_learning(
    config: UpdateConfig,
    values: Array,
    visits: Array,
    returns: Array,
    rng: np.random.Generator,
    policy: Array,
    bootstrap: bool,
) -> int:
    """Learn the discounted kernel T of `policy`, by TD if `bootstrap`, and otherwise by Monte Carlo."""
    states, actions, rewards = _allocate_episode(config.max_steps)
    step_count = 0
    for run in range(len(values)):
        T = values[run]
        run_visits = visits[run, 0]
        for episode in range(config.begin_episode, config.end_episode):
            length = fill_episode(config.tables, policy, states, actions, rewards, rng)
            returns[run, episode] = rewards[:length].sum()
            step_count += length
            for step in range(length):
                # The target mixes the indicator of the state at target_step with that state's row of T.
                target_step = step + 1
                indicator_weight = 1 - config.gamma
                if not bootstrap:
                    stop_step = step + rng.geometric(1 - config.gamma)
                    target_step = min(stop_step, length)
                    indicator_weight = 1.0 if stop_step <= length else 0.0
                state = states[step]
                target_state = states[target_step]
                alpha = _advance_step_size(config.step_sizes[run], config.decay, run_visits, state)
                for column in range(len(T)):
                    indicator = 1.0 if column == target_state else 0.0
                    target = indicator_weight * indicator + (1 - indicator_weight) * T[target_state, column]
                    T[state, column] += alpha * (target - T[state, column])
    return step_count
