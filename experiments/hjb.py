"""Solves the problems of hjb.yaml, then measures each solution against the exact answer."""

import math
import statistics

import numpy as np
import torch
from torchdiffeq import odeint

import ctrl_rl
from ctrl_rl.tasks.registry import make_task
from ctrl_rl.workflows.solution_report import draw_solution
from publishing import publish_report

SAMPLE_COUNT = 20_000
INITIAL_STATE_COUNT = 64
SECONDS = 150.0
STOCHASTIC_SECONDS = 20
NOTE = (
    "On the inner half of the state domain. The error is the cost-to-go's, relative and in L2. The excess "
    "is the mean closed-loop cost's over the optimum, with continuous feedback; with noise, over the exact "
    "policy's on the same noise. Each figure but the median is the worst over seeds."
)


def sample_inner_half(system, count):
    return system.sample_domain(count, np.random.default_rng(2027)).double() / 2


def compute_relative_error(system, cost_to_go):
    x = sample_inner_half(system, SAMPLE_COUNT)
    exact = system.exact_cost_to_go(x)
    return float((cost_to_go(x) - exact).norm() / exact.norm())


def compute_excess_cost(system, solution):
    initial_states = sample_inner_half(system, INITIAL_STATE_COUNT)
    if system.diffusion is not None:
        actual = ctrl_rl.simulate(system, solution.policy, initial_states, STOCHASTIC_SECONDS).cost.mean()
        optimal = ctrl_rl.simulate(
            system, system.exact_policy, initial_states, STOCHASTIC_SECONDS
        ).cost.mean()
        return float(actual / optimal - 1)

    def compute_derivatives(_, state_and_cost):
        x = state_and_cost[:, :-1]
        u = solution.policy(x)
        return torch.cat([system.dynamics(x, u), system.cost_rate(x, u)[:, None]], 1)

    initial = torch.nn.functional.pad(initial_states, (0, 1))
    times = torch.tensor([0, SECONDS])
    try:
        final = odeint(
            compute_derivatives, initial, times, rtol=1e-8, atol=1e-10, options={"max_num_steps": 5000}
        )[-1]
    except AssertionError:  # torchdiffeq raises it when a trajectory diverges.
        return math.inf
    cost = final[:, -1] + system.exact_cost_to_go(final[:, :-1])
    return float(cost.mean() / system.exact_cost_to_go(initial_states).mean() - 1)


def main():
    results = ctrl_rl.experiment("experiments/hjb.yaml")
    rows = []
    drawings = []
    torch.set_num_threads(1)
    for arm, runs in results.runs.items():
        task = runs[0].config.task
        label = arm.partition(" task=")[0]
        system = make_task(task).system
        solutions = [ctrl_rl.load_solution(run) for run in runs]
        errors = [compute_relative_error(system, solution.cost_to_go) for solution in solutions]
        excess_costs = [compute_excess_cost(system, solution) for solution in solutions]
        converged_runs = [solution for solution in solutions if solution.converged]
        rows.append(
            {
                "problem": task,
                "arm": label,
                "converged": f"{len(converged_runs)} of {len(runs)}",
                "error": f"{max(errors):.1e}",
                "median error": f"{statistics.median(errors):.1e}",
                "excess cost": f"{max(excess_costs):.1e}",
                "iterations": max(len(solution.outcome.history) for solution in solutions),
                "seconds": round(max(run.summary["seconds"] for run in runs)),
            }
        )
        if label == "Φ":
            drawings.append(draw_solution(task, solutions[0], system.exact_cost_to_go))
    publish_report("runs/hjb/accuracy.html", rows, NOTE, drawings)


if __name__ == "__main__":
    main()
