"""Planning and occupancies: contraction, the kernel, the occupancy measure and the cost of a constraint."""

import numpy as np

from ctrl_rl import tabular
from ctrl_rl.tabular import examples
from publishing import PredictionReport

EPISODE_COUNT = 50_000
MAX_STEPS = 150
BACKUP_COUNT = 80


def measure_contraction(report):
    report.add_panel("Value iteration contracts by γ", xlabel="backups", ylabel="maximum error", yscale="log")
    for gamma in (0.8, 0.9, 0.95):
        mdp = examples.random_mdp(200, 4, gamma=gamma)
        optimal_values = tabular.policy_iteration(mdp).values
        values = np.zeros(mdp.states)
        errors = []
        for _ in range(BACKUP_COUNT):
            errors.append(np.abs(values - optimal_values).max())
            values = mdp.backup(values).max(1)
        backups = np.arange(BACKUP_COUNT)
        report.add_series(f"γ = {gamma}", backups, errors[0] * gamma**backups, errors)
        report.add_row(f"error's ratio in a backup, γ = {gamma}", gamma, float(errors[-1] / errors[-2]))


def measure_occupancy(report):
    grid = examples.gridworld(6, 6, 0.9, slip=0.2)
    solution = tabular.policy_iteration(grid)
    episodes = grid.sample(solution.policy, EPISODE_COUNT, MAX_STEPS)
    stopping_times = np.random.default_rng(1).geometric(1 - grid.gamma, EPISODE_COUNT).clip(max=MAX_STEPS)
    title = "The optimal policy's state at a geometric stopping time"
    report.add_panel(title, xlabel="state", ylabel="probability", yscale="log")
    for label, distribution, times in (
        ("occupancy ρ", grid.occupancy(solution.policy).sum(1), stopping_times - 1),
        ("kernel T", grid.under(solution.policy).discounted_kernel(grid.gamma)[0], stopping_times),
    ):
        states = episodes.states[times, np.arange(EPISODE_COUNT)]
        frequencies = np.bincount(states, minlength=grid.states) / EPISODE_COUNT
        report.add_series(label, range(grid.states), distribution, frequencies)
        report.add_row(f"{label} of the goal", float(distribution[-1]), float(frequencies[-1]))
    report.add_row(
        "the initial state's value", float(solution.values[0]), float(episodes.returns()[0].mean())
    )


def measure_constrained_objective(report):
    mdp = examples.random_mdp(30, 4)
    cost = np.random.default_rng(1).random(mdp.shape)
    min_cost = -mdp.start @ tabular.MDP(mdp.P, -cost, mdp.gamma).solve().values
    limits = np.linspace(min_cost + 0.01, 6, 15)
    programs = [tabular.occupancy_program(mdp, [(cost, limit)]) for limit in limits]
    returns = [mdp.sample(program.policy, 5000, 100).returns()[0].mean() for program in programs]
    report.add_panel("The best objective under a limit on cost", xlabel="limit", ylabel="objective")
    report.add_series("linear program", limits, [program.objective for program in programs], returns)
    report.add_row("objective at the tightest limit", programs[0].objective, float(returns[0]))


def measure_advantage_rate(report):
    rates = np.random.default_rng(2).exponential(size=(5, 2, 5)) * (1 - np.eye(5))[:, None]
    process = tabular.ContinuousMDP(rates, np.random.default_rng(3).random((5, 2)), 0.5)
    time_steps = np.logspace(-3, 0, 10)
    advantage_rate = abs(process.advantage_rates(process.values())[0, 0])
    advantages = [abs(process.discretised(dt).evaluate(None).advantages[0, 0]) for dt in time_steps]
    report.add_panel(
        "Q − V shrinks with the time step", xlabel="dt", ylabel="|Q − V|", xscale="log", yscale="log"
    )
    report.add_series("|q| dt", time_steps, advantage_rate * time_steps, advantages)
    report.add_row(
        "advantage rate, at dt = 0.001", float(advantage_rate), float(advantages[0] / time_steps[0])
    )


def main():
    report = PredictionReport()
    measure_contraction(report)
    measure_occupancy(report)
    measure_constrained_objective(report)
    measure_advantage_rate(report)
    report.publish(
        "mdp",
        f"Probabilities and the initial state's value are from {EPISODE_COUNT:,} episodes on a "
        "slippery 6×6 grid.",
    )


if __name__ == "__main__":
    main()
