"""Temporal differences: the 19-state random walk and the cliff walk of Sutton and Barto's textbook."""

import numpy as np

from ctrl_rl import tabular
from ctrl_rl.tabular import examples, policies
from publishing import PredictionReport

RUN_COUNT = 400
WALK_STATE_COUNT = 19
WALK_EPISODE_COUNT = 10
CLIFF_EPISODE_COUNT = 1000
PLOT_INTERVAL = 10
POLICY_ITERATION_COUNT = 30
TIE_DIGITS = 9
EPSILON = 0.1


def measure_convergence(report, walk):
    exact = walk.values()
    learned = tabular.td(walk, episodes=2000, runs=100, step_size=1, decay=0.6).values.mean(0)
    report.add_panel("TD(0) finds the walk's values", xlabel="state", ylabel="value")
    report.add_series("V", range(1, WALK_STATE_COUNT + 1), exact[1:-1], learned[1:-1])
    last_state = WALK_STATE_COUNT
    report.add_row(f"value of state {last_state}", float(exact[last_state]), float(learned[last_state]))


def measure_early_error(report, walk, title, learner, parameter, parameter_values):
    exact = walk.values()
    step_sizes = np.linspace(0.025, 1, 40)
    panel_title = f"{title}: the first {WALK_EPISODE_COUNT} episodes"
    report.add_panel(panel_title, xlabel="step size", ylabel="RMS error", ylim=(0.25, 0.56))
    min_errors = {}
    for value in parameter_values:
        history = learner(
            walk,
            episodes=WALK_EPISODE_COUNT,
            snapshots=WALK_EPISODE_COUNT,
            runs=RUN_COUNT * len(step_sizes),
            step_size=step_sizes.repeat(RUN_COUNT),
            **{parameter: value},
        ).history
        with np.errstate(over="ignore"):  # Traces diverge at large step sizes.
            rms_errors = np.sqrt(((history - exact)[..., 1:-1] ** 2).mean(-1))
            errors = rms_errors.reshape(WALK_EPISODE_COUNT, len(step_sizes), RUN_COUNT).mean((0, 2))
        min_errors[value] = errors.min()
        report.add_series(f"{parameter} = {value}", step_sizes, measured=errors.clip(max=1))
    report.add_row(f"{title}: the best {parameter}", "between the ends", min(min_errors, key=min_errors.get))


def measure_cliff_walk(report):
    cliff = examples.cliff_walk()
    title = f"The cliff walk, with ε = {EPSILON}"
    report.add_panel(title, xlabel="episode", ylabel="reward while learning", ylim=(-100, 0))
    # SARSA converges to the best ε-greedy policy. Q-learning converges to the optimal Q, and explores.
    sarsa_policy = cliff.probabilities(None)
    for _ in range(POLICY_ITERATION_COUNT):
        action_values = cliff.evaluate(sarsa_policy).action_values
        sarsa_policy = policies.epsilon_greedy(action_values.round(TIE_DIGITS), EPSILON)
    optimal_action_values = cliff.backup(cliff.solve().values)
    q_learning_policy = policies.epsilon_greedy(optimal_action_values.round(TIE_DIGITS), EPSILON)
    episodes = range(0, CLIFF_EPISODE_COUNT, PLOT_INTERVAL)
    for label, learner, limit_policy in (
        ("SARSA", tabular.sarsa, sarsa_policy),
        ("Q-learning", tabular.q_learning, q_learning_policy),
    ):
        result = learner(cliff, episodes=CLIFF_EPISODE_COUNT, runs=RUN_COUNT, step_size=0.1, epsilon=EPSILON)
        returns = result.returns.mean(0)
        predicted = cliff.evaluate(limit_policy).objective
        smoothed_returns = returns.reshape(-1, PLOT_INTERVAL).mean(1)
        report.add_series(label, episodes, np.full(len(episodes), predicted), smoothed_returns)
        report.add_row(f"{label}: reward in the last 200 episodes", predicted, float(returns[-200:].mean()))


def main():
    report = PredictionReport()
    walk = examples.line_walk(WALK_STATE_COUNT)
    measure_convergence(report, walk)
    measure_early_error(report, walk, "n-step TD", tabular.td, "n", (1, 2, 4, 8, 32, 128))
    measure_early_error(report, walk, "Online TD(λ)", tabular.td_lambda, "lam", (0, 0.4, 0.8, 0.9, 0.95))
    measure_cliff_walk(report)
    report.publish("td", f"Points are means over {RUN_COUNT} runs; the walk's values over 100.")


if __name__ == "__main__":
    main()
