"""Textbook models, random models, and those of Gymnasium's toy-text envs. All are sparse."""

from typing import Any

import numpy as np
from scipy import sparse

from ctrl_rl.errors import InputError
from ctrl_rl.tabular import checks
from ctrl_rl.tabular.chains import MRP
from ctrl_rl.tabular.matrices import Array, Matrix
from ctrl_rl.tabular.mdp import MDP

MOVES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])
"""The actions up, right, down and left, as offsets in row and column."""
SLIP_TURNS = (0, 1, 3)
"""The outcomes of a move on a slippery grid, in clockwise quarter turns from the intended direction."""
STEP_REWARD = -1.0
CLIFF_REWARD = -100.0
CLIFF_HEIGHT = 4
CLIFF_WIDTH = 12


def _make_transition_matrix(successors: Array, probabilities: Any, num_states: int) -> Matrix:
    """Return a CSR matrix, given equally many successors of each state and action along the last axis."""
    data = np.broadcast_to(probabilities, successors.shape).flatten()
    columns = successors.astype(np.int32).ravel()
    offsets = np.arange(0, successors.size + 1, successors.shape[-1], dtype=np.int32)
    P = sparse.csr_array((data, columns, offsets), (len(offsets) - 1, num_states))
    P.sum_duplicates()
    P.eliminate_zeros()
    return P


def _compute_grid_neighbors(height: int, width: int) -> Array:
    """Return the cell after each move, shape (height·width, 4). A move into a wall has no effect."""
    rows, columns = np.divmod(np.arange(height * width)[:, None], width)
    next_rows = (rows + MOVES[:, 0]).clip(0, height - 1)
    next_columns = (columns + MOVES[:, 1]).clip(0, width - 1)
    return np.asarray(next_rows * width + next_columns)


def gridworld(
    height: int, width: int, gamma: float = 0.99, slip: float = 0.0, goal: tuple[int, int] | None = None
) -> MDP:
    """Build a gridworld with the reward −1 for each step from the top left cell to a terminal goal.

    Args:
        height: The number of rows.
        width: The number of columns.
        gamma: The discount factor, from 0 to 1.
        slip: The probability that a move is perpendicular to the intended one, half of it to each side.
        goal: The goal's (row, column). By default, the bottom right cell.

    Returns:
        An MDP with the states row·width + column and the actions up, right, down and left.
    """
    height = checks.to_count("height", height)
    width = checks.to_count("width", width)
    slip = checks.to_float("slip", slip, 0, 1)
    num_states = height * width
    num_actions = len(MOVES)
    checks.check_size("The grid's transition matrix", num_states, num_actions, len(SLIP_TURNS))
    if goal is None:
        goal = (height - 1, width - 1)
    row, column = goal
    goal_row = checks.to_indices("The goal's row", row, height)
    goal_column = checks.to_indices("The goal's column", column, width)
    goal_state = goal_row * width + goal_column

    neighbors = _compute_grid_neighbors(height, width)
    neighbors[goal_state] = goal_state
    successors = neighbors[:, np.add.outer(range(num_actions), SLIP_TURNS) % num_actions]
    P = _make_transition_matrix(successors, [1 - slip, slip / 2, slip / 2], num_states)
    R = np.full((num_states, num_actions), STEP_REWARD)
    R[goal_state] = 0
    return MDP(P, R, gamma, start=0)


def cliff_walk(gamma: float = 1.0) -> MDP:
    """Build Sutton and Barto's cliff walking task, from the bottom left to the bottom right of a 4×12 grid.

    A step has the reward −1. One into the cliff between those cells has −100, and leads to the initial state.

    Args:
        gamma: The discount factor, from 0 to 1.

    Returns:
        An MDP with the 48 states row·12 + column and the actions up, right, down and left.
    """
    num_states = CLIFF_HEIGHT * CLIFF_WIDTH
    initial_state = num_states - CLIFF_WIDTH
    goal_state = num_states - 1
    successors = _compute_grid_neighbors(CLIFF_HEIGHT, CLIFF_WIDTH)
    enters_cliff = (successors > initial_state) & (successors < goal_state)
    successors[enters_cliff] = initial_state
    successors[goal_state] = goal_state
    R = np.where(enters_cliff, CLIFF_REWARD, STEP_REWARD)
    R[goal_state] = 0
    return MDP(_make_transition_matrix(successors[..., None], 1.0, num_states), R, gamma, start=initial_state)


def line_walk(states: int = 19, left_reward: float = -1.0, gamma: float = 1.0) -> MRP:
    """Build Sutton and Barto's symmetric random walk from the middle of a line to either end.

    Args:
        states: The number of nonterminal states.
        left_reward: The reward for terminating on the left. On the right it is 1, and all others are 0.
        gamma: The discount factor, from 0 to 1.

    Returns:
        A process with `states` + 2 states, of which the first and the last are terminal.
    """
    num_states = checks.to_count("states", states) + 2
    last_state = num_states - 1
    successors = np.arange(num_states)[:, None] + [-1, 1]
    successors[0] = 0
    successors[last_state] = last_state
    P = _make_transition_matrix(successors, 0.5, num_states)
    R = sparse.csr_array(([left_reward, 1.0], ([1, last_state - 1], [0, last_state])), P.shape)
    return MRP(P, R, gamma, start=last_state // 2)


def random_mdp(states: int, actions: int, successors: int = 5, gamma: float = 0.9, seed: Any = 0) -> MDP:
    """Build a random MDP, with flat Dirichlet transition probabilities and rewards uniform from 0 to 1.

    Args:
        states: The number of states.
        actions: The number of actions.
        successors: The number of next states of each state and action, sampled with replacement.
        gamma: The discount factor, from 0 to 1.
        seed: An integer or a numpy Generator.

    Returns:
        An MDP with a uniform initial distribution.
    """
    num_states = checks.to_count("states", states)
    num_actions = checks.to_count("actions", actions)
    shape = (num_states, num_actions, checks.to_count("successors", successors))
    checks.check_size("The transition matrix", *shape)
    rng = np.random.default_rng(seed)
    probabilities = rng.exponential(size=shape)
    probabilities /= probabilities.sum(-1, keepdims=True)
    P = _make_transition_matrix(
        rng.integers(num_states, size=shape, dtype=np.int32), probabilities, num_states
    )
    return MDP(P, rng.uniform(size=(num_states, num_actions)), gamma)


def from_gymnasium(env: Any, gamma: float) -> MDP:
    """Build the MDP of a Gymnasium toy-text env, such as FrozenLake, CliffWalking or Taxi.

    The env's time limit is ignored. Different rewards for the same transition are averaged.

    Args:
        env: An env with a transition table `P`, or its id.
        gamma: The discount factor, from 0 to 1.

    Returns:
        An MDP with the env's states, followed by a terminal state that every terminating transition enters.

    Raises:
        InputError: The id is unknown, or the env has no transition table.
    """
    if isinstance(env, str):
        import gymnasium

        try:
            env = gymnasium.make(env)
        except gymnasium.error.Error as error:
            raise InputError(f"Gymnasium cannot make {env!r}: {error}") from None
    unwrapped = getattr(env, "unwrapped", env)
    table = getattr(unwrapped, "P", None)
    if not isinstance(table, dict):
        raise InputError("env must have a transition table P, as FrozenLake, CliffWalking and Taxi do.")

    terminal_state = len(table)
    num_states = len(table) + 1
    num_actions = len(table[0])
    transitions = [
        (terminal_state * num_actions + action, terminal_state, 1.0, 0.0) for action in range(num_actions)
    ]
    for state, outcomes_by_action in table.items():
        for action, outcomes in outcomes_by_action.items():
            for probability, next_state, reward, terminated in outcomes:
                if probability != 0:
                    column = terminal_state if terminated else next_state
                    transitions.append((state * num_actions + action, column, probability, reward))

    rows, columns, probabilities, rewards = map(np.array, zip(*transitions, strict=True))
    shape = (num_states * num_actions, num_states)
    P = sparse.csr_array((probabilities, (rows, columns)), shape)
    R = sparse.csr_array((probabilities * rewards / P[rows, columns], (rows, columns)), shape)
    start = getattr(unwrapped, "initial_state_distrib", np.full(len(table), 1 / len(table)))
    return MDP(P, R, gamma, start=np.append(start, 0))
