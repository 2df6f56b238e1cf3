"""Monte Carlo and temporal-difference learning from sampled episodes, in many independent runs at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from ctrl_rl.errors import InputError, NotConverged
from ctrl_rl.tabular import checks, updates
from ctrl_rl.tabular.chains import MRP
from ctrl_rl.tabular.matrices import Array
from ctrl_rl.tabular.model import Model

DEFAULT_STEP_SIZE = 0.1
DEFAULT_HORIZON_COUNT = 10
"""By default, an episode is truncated after this many effective horizons 1/(1 − γ)."""
MAX_DEFAULT_STEPS = 100_000
KERNEL_TD_DECAY = 0.7


class LearnerOptions(TypedDict, total=False):
    """The keyword arguments that every learner takes.

    Attributes:
        runs: The number of independent runs. 1 by default.
        step_size: One step size, or one for each run, shape (runs,). 0.1 by default.
        decay: From 0, the default, to 1. The n-th update of an estimate uses step_size / n^decay.
        max_steps: The number of steps after which an episode is truncated, with bootstrapping. By default
            10/(1 − γ), and at most 100,000.
        initial: The initial estimates: one number, or an array with the shape of one run's. 0 by default.
        snapshots: How many times the estimates are recorded, evenly over the episodes. 1 by default.
        seed: An integer or a numpy Generator. 0 by default.
    """

    runs: int
    step_size: ArrayLike
    decay: float
    max_steps: int
    initial: ArrayLike
    snapshots: int
    seed: Any


@dataclass(frozen=True)
class LearningResult:
    """The estimates and learning curves of independent runs.

    Attributes:
        values: The final estimates, shape (runs, S) for V, (runs, S, A) for Q, or (runs, S, S) for T.
        history: The estimates at each snapshot, shape (snapshots, *values.shape).
        returns: The undiscounted return of each episode, shape (runs, episodes).
        steps: The number of steps in all episodes of all runs.
    """

    values: Array
    history: Array
    returns: Array
    steps: int


def _get_model(process: Model | MRP) -> Model:
    return process.model if isinstance(process, MRP) else process


def _compute_default_max_steps(gamma: float) -> int:
    if gamma == 1:
        return MAX_DEFAULT_STEPS
    return min(MAX_DEFAULT_STEPS, math.ceil(DEFAULT_HORIZON_COUNT / (1 - gamma)))


def _run_learner(
    model: Model,
    episodes: int,
    shape: tuple[int, ...],
    options: LearnerOptions,
    run_updates: Callable[..., int],
    *rule_arguments: Any,
) -> LearningResult:
    """Validate the options, and call a function of `updates` between snapshots of estimates of `shape`."""
    option_names = LearnerOptions.__annotations__.keys()
    if unknown_names := options.keys() - option_names:
        raise InputError(f"Unknown option {min(unknown_names)!r}; choose from {', '.join(option_names)}.")
    episodes = checks.to_count("episodes", episodes)
    runs = checks.to_count("runs", options.get("runs", 1))
    snapshots = min(episodes, checks.to_count("snapshots", options.get("snapshots", 1)))
    max_steps = checks.to_count(
        "max_steps", options.get("max_steps", _compute_default_max_steps(model.gamma))
    )
    checks.check_size("The results of these runs", runs, max((snapshots + 2) * math.prod(shape), episodes))
    checks.check_size("An episode of max_steps steps", 3, max_steps)
    step_sizes = checks.to_finite_array("step_size", options.get("step_size", DEFAULT_STEP_SIZE), (runs,))
    if (step_sizes < 0).any():
        raise InputError("step_size must not be negative.")
    decay = checks.to_float("decay", options.get("decay", 0), 0, 1)

    values = checks.to_finite_array("initial", options.get("initial", 0), shape)[None].repeat(runs, axis=0)
    if run_updates is updates.run_kernel_learning:
        values[:, model.terminal] = np.eye(model.states)[model.terminal]
    else:
        values[:, model.terminal] = 0
    if run_updates is updates.run_control:
        values[:, ~model.available] = -np.inf

    visits = np.zeros(values.shape)
    returns = np.zeros((runs, episodes))
    tables = model.sampling_tables
    rng = np.random.default_rng(options.get("seed", 0))
    history = []
    step_count = 0
    for begin, end in pairwise(np.arange(snapshots + 1) * episodes // snapshots):
        config = updates.UpdateConfig(tables, model.gamma, max_steps, step_sizes, decay, int(begin), int(end))
        step_count += run_updates(config, values, visits, returns, rng, *rule_arguments)
        history.append(values.copy())
    if np.isnan(values).any() or np.isposinf(values).any():
        raise NotConverged("The estimates overflowed. Reduce step_size.")
    return LearningResult(values, np.stack(history), returns, step_count)


def _learn_state_values(
    process: Model | MRP,
    policy: Any,
    episodes: int,
    options: LearnerOptions,
    rule: int,
    rule_parameter: float = 0.0,
) -> LearningResult:
    model = _get_model(process)
    rule_arguments = (model.probabilities(policy), rule, float(rule_parameter))
    return _run_learner(model, episodes, (model.states,), options, updates.run_prediction, *rule_arguments)


def _learn_action_values(
    mdp: Model, policy: Any, episodes: int, epsilon: float, options: LearnerOptions, off_policy: bool
) -> LearningResult:
    flat_policy = np.empty(0) if policy is None else mdp.probabilities(policy).ravel()
    epsilon = checks.to_float("epsilon", epsilon, 0, 1)
    return _run_learner(
        mdp, episodes, mdp.shape, options, updates.run_control, flat_policy, epsilon, off_policy
    )


def monte_carlo(
    process: Model | MRP,
    policy: Any = None,
    *,
    episodes: int,
    first_visit: bool = True,
    **options: Unpack[LearnerOptions],
) -> LearningResult:
    """Estimate a policy's V by Monte Carlo prediction: V(sₜ) ← V(sₜ) + α[Gₜ − V(sₜ)].

    Args:
        process: An `MDP` or an `MRP`.
        policy: Probabilities of shape (S, A), actions of shape (S,), a `Softmax`, or None for uniform.
        episodes: The number of episodes in each run.
        first_visit: Whether only the first visit to a state in an episode updates it, or every visit.
        **options: `runs`, `step_size`, `decay`, `max_steps`, `initial`, `snapshots` and `seed`, as for `td`.
            Without `step_size`, α = 1/n at the n-th update, so V is the sample mean of the returns.

    Returns:
        The `values` of shape (runs, S), their `history` of shape (snapshots, runs, S), the undiscounted
        `returns` of shape (runs, episodes), and the total number of `steps`.

    Raises:
        NotConverged: The estimates overflowed.
    """
    if "step_size" not in options:
        sample_mean_options: LearnerOptions = {"step_size": 1, "decay": 1}
        options = sample_mean_options | options
    rule = updates.FIRST_VISIT_MONTE_CARLO if first_visit else updates.EVERY_VISIT_MONTE_CARLO
    return _learn_state_values(process, policy, episodes, options, rule)


def td(
    process: Model | MRP, policy: Any = None, *, episodes: int, n: int = 1, **options: Unpack[LearnerOptions]
) -> LearningResult:
    """Estimate a policy's V by n-step TD: V(sₜ) ← V(sₜ) + α[Σ_{k<n} γᵏ rₜ₊ₖ + γⁿV(sₜ₊ₙ) − V(sₜ)].

    Args:
        process: An `MDP` or an `MRP`.
        policy: Probabilities of shape (S, A), actions of shape (S,), a `Softmax`, or None for uniform.
        episodes: The number of episodes in each run.
        n: The number of rewards before bootstrapping. 1 is TD(0).
        **options: `runs` is the number of independent runs (default 1). The k-th update of an estimate has
            α = `step_size` / k^`decay` (0.1 and 0), and `step_size` may have shape (runs,). An episode is
            truncated, with bootstrapping, after `max_steps` steps (10/(1 − γ), at most 100,000). `initial`
            is the initial estimate, a number or an array (0); terminal states stay at 0. The estimates are
            recorded `snapshots` times (1). `seed` is an integer or a numpy Generator (0).

    Returns:
        The `values` of shape (runs, S), their `history` of shape (snapshots, runs, S), the undiscounted
        `returns` of shape (runs, episodes), and the total number of `steps`.

    Raises:
        NotConverged: The estimates overflowed.
    """
    return _learn_state_values(process, policy, episodes, options, updates.N_STEP_TD, checks.to_count("n", n))


def td_lambda(
    process: Model | MRP,
    policy: Any = None,
    *,
    episodes: int,
    lam: float,
    online: bool = True,
    **options: Unpack[LearnerOptions],
) -> LearningResult:
    """Estimate a policy's V by TD(λ) with accumulating traces: z ← γλz + α·1{s = sₜ}, then V ← V + δₜz.

    Args:
        process: An `MDP` or an `MRP`.
        policy: Probabilities of shape (S, A), actions of shape (S,), a `Softmax`, or None for uniform.
        episodes: The number of episodes in each run.
        lam: The trace decay λ, from 0 to 1.
        online: Whether each TD error δ uses the current V. Otherwise it uses V from the beginning of the
            episode, which is the offline λ-return algorithm.
        **options: `runs`, `step_size`, `decay`, `max_steps`, `initial`, `snapshots` and `seed`, as for `td`.

    Returns:
        The `values` of shape (runs, S), their `history` of shape (snapshots, runs, S), the undiscounted
        `returns` of shape (runs, episodes), and the total number of `steps`.

    Raises:
        NotConverged: The estimates overflowed.
    """
    rule = updates.ONLINE_TD_LAMBDA if online else updates.OFFLINE_TD_LAMBDA
    return _learn_state_values(process, policy, episodes, options, rule, checks.to_float("lam", lam, 0, 1))


def sarsa(
    mdp: Model, policy: Any = None, *, episodes: int, epsilon: float = 0.1, **options: Unpack[LearnerOptions]
) -> LearningResult:
    """Estimate Q of the behavior policy by SARSA: Q(s, a) ← Q(s, a) + α[r + γQ(s', a') − Q(s, a)].

    Args:
        mdp: An `MDP`.
        policy: The behavior policy: probabilities of shape (S, A), actions of shape (S,), or a `Softmax`.
            None is ε-greedy with respect to the current Q, with ties broken at random.
        episodes: The number of episodes in each run.
        epsilon: The probability ε of a uniformly random action, if `policy` is None.
        **options: `runs`, `step_size`, `decay`, `max_steps`, `initial`, `snapshots` and `seed`, as for `td`.

    Returns:
        The `values` of shape (runs, S, A), with −∞ for unavailable actions, their `history` of shape
        (snapshots, runs, S, A), the undiscounted `returns` of shape (runs, episodes), and the total `steps`.

    Raises:
        NotConverged: The estimates overflowed.
    """
    return _learn_action_values(mdp, policy, episodes, epsilon, options, off_policy=False)


def q_learning(
    mdp: Model, policy: Any = None, *, episodes: int, epsilon: float = 0.1, **options: Unpack[LearnerOptions]
) -> LearningResult:
    """Estimate the optimal Q by Q-learning: Q(s, a) ← Q(s, a) + α[r + γ maxₐ' Q(s', a') − Q(s, a)].

    Args:
        mdp: An `MDP`.
        policy: The behavior policy: probabilities of shape (S, A), actions of shape (S,), or a `Softmax`.
            None is ε-greedy with respect to the current Q, with ties broken at random.
        episodes: The number of episodes in each run.
        epsilon: The probability ε of a uniformly random action, if `policy` is None.
        **options: `runs`, `step_size`, `decay`, `max_steps`, `initial`, `snapshots` and `seed`, as for `td`.

    Returns:
        The `values` of shape (runs, S, A), with −∞ for unavailable actions, their `history` of shape
        (snapshots, runs, S, A), the undiscounted `returns` of shape (runs, episodes), and the total `steps`.

    Raises:
        NotConverged: The estimates overflowed.
    """
    return _learn_action_values(mdp, policy, episodes, epsilon, options, off_policy=True)


def learn_kernel(
    process: Model | MRP,
    policy: Any = None,
    *,
    episodes: int,
    bootstrap: bool = True,
    **options: Unpack[LearnerOptions],
) -> LearningResult:
    """Estimate a policy's discounted kernel T = (1 − γ)P + γPT.

    Args:
        process: An `MDP` or an `MRP`, with γ < 1.
        policy: Probabilities of shape (S, A), actions of shape (S,), a `Softmax`, or None for uniform.
        episodes: The number of episodes in each run.
        bootstrap: Whether the target of the row T[sₜ] is the TD target (1 − γ)·1{s = sₜ₊₁} + γT[sₜ₊₁].
            Otherwise it is 1{s = sₜ₊ₖ} for a geometric k ≥ 1, which maximizes the likelihood.
        **options: `runs`, `step_size`, `decay`, `max_steps`, `initial`, `snapshots` and `seed`, as for `td`.
            By default `initial` is 1/S, `step_size` is 1, and `decay` is 0.7 with `bootstrap` and 1 without.

    Returns:
        T as the `values`, of shape (runs, S, S), their `history` of shape (snapshots, runs, S, S), the
        undiscounted `returns` of shape (runs, episodes), and the total number of `steps`.

    Raises:
        NotConverged: The estimates overflowed.
    """
    model = _get_model(process)
    checks.check_discounted(model.gamma)
    shape = (model.states, model.states)
    checks.check_size("The dense kernel", *shape)
    defaults: LearnerOptions = {
        "initial": 1 / model.states,
        "step_size": 1,
        "decay": KERNEL_TD_DECAY if bootstrap else 1,
    }
    probabilities = model.probabilities(policy)
    return _run_learner(
        model, episodes, shape, defaults | options, updates.run_kernel_learning, probabilities, bootstrap
    )
