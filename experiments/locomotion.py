"""Plain learning and the method on four locomotion tasks, with the shipped defaults for all else."""

import argparse

import numpy as np

from ctrl_rl.cli.tables import print_table
from ctrl_rl.runs.report import Table
from ctrl_rl.studies.statistics import compute_stratified_interval
from publishing import plot_learning_curves, run_design, save_to_docs, select_tables

TASKS = ["HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5"]
ARMS = {"method": {"lyapunov.critic": True, "hjb.enabled": True}, "plain": {"method": "plain"}}
FULL_SIZES = {"ppo": (1_000_000, [20, 21, 22, 23, 24]), "ddpg": (100_000, [20, 21, 22])}
QUICK_SIZES = {"ppo": (200_000, [20, 21]), "ddpg": (15_000, [20, 21])}
"""Steps and seeds."""


def compute_return_ratio(*strata, axis=-1):
    """Return method ÷ plain, averaged over tasks. `strata` are the method's returns, then plain's."""
    means = np.array([stratum.mean(axis) for stratum in strata])
    method_means, plain_means = np.split(means, 2)
    return np.mean(method_means / plain_means, 0)


def tabulate_return_ratio(runs, tasks):
    strata = [
        np.array([run.summary["return_mean"] for run in runs[f"{arm} on {task}"]])
        for arm in ARMS
        for task in tasks
    ]
    low, high = compute_stratified_interval(compute_return_ratio, strata)
    return Table(
        "Pooled", [{"method ÷ plain": float(compute_return_ratio(*strata)), "low": low, "high": high}]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="HalfCheetah alone, briefly, with two seeds")
    parser.add_argument("--algos", nargs="+", choices=FULL_SIZES, default=FULL_SIZES)
    arguments = parser.parse_args()
    tasks = TASKS[:1] if arguments.quick else TASKS
    sizes = QUICK_SIZES if arguments.quick else FULL_SIZES
    for algo in arguments.algos:
        name = f"locomotion-{algo}-quick" if arguments.quick else f"locomotion-{algo}"
        steps, seeds = sizes[algo]
        design = {"description": __doc__, "seeds": seeds, "settings": {"algo": algo, "steps": steps}}
        design |= {"tasks": tasks, "arms": ARMS, "comparisons": [{"arm": "method", "rival": "plain"}]}
        results = run_design(name, design)
        ratio_table = tabulate_return_ratio(results.runs, tasks)
        print_table(ratio_table.title, ratio_table.rows)
        if not arguments.quick:
            panels = {
                f"{task}, {algo.upper()}": {arm: results.runs[f"{arm} on {task}"] for arm in ARMS}
                for task in tasks
            }
            tables = [*select_tables(results, "Scores", "Differences"), ratio_table]
            save_to_docs(name, tables, [plot_learning_curves("Curves", panels, column_count=4)])


if __name__ == "__main__":
    main()
