"""Solves the plants of swingup.yaml and simulates each saved controller from the hanging position."""

import math

import numpy as np
import torch

import ctrl_rl
from ctrl_rl.workflows.solution_report import draw_solution
from publishing import publish_report

TRAJECTORY_COUNT = 500
INITIAL_NOISE = 0.1
SECONDS = 10
SETTLED_SECONDS = 2
TOLERANCE = 0.1
NORMAL_QUANTILE_95 = 1.96
CFVI_SECONDS = 5
CFVI_CONTROL_HZ = 125
CFVI_SUBSTEP_COUNT = 2
CFVI_MAX_RATE = 8
CFVI_SETTLED_STEP_COUNT = 63
NOTE = (
    "The pendulum follows the protocol of cFVI: 5 s at 125 Hz by Euler steps of 4 ms, the rate clipped to "
    "±8, from Gaussian initial states about (π, 0.01). The others start within 0.1 of hanging in every "
    "state, and run for 10 s. Held: every state stays within 0.1 of the goal for the last 2 s (pendulum: "
    "0.5 s)."
)


def simulate_cfvi_protocol(system, controller, generator):
    x = torch.tensor(generator.normal([math.pi, 0.01], np.sqrt([1e-3, 1e-6]), (TRAJECTORY_COUNT, 2)))
    cost = 0
    states = []
    for _ in range(CFVI_SECONDS * CFVI_CONTROL_HZ):
        u = torch.tensor(controller(system.wrap(x))).double()
        cost += system.cost_rate(x, u) / CFVI_CONTROL_HZ
        for _ in range(CFVI_SUBSTEP_COUNT):
            x = x + system.dynamics(x, u) / (CFVI_CONTROL_HZ * CFVI_SUBSTEP_COUNT)
            x[:, 1].clamp_(-CFVI_MAX_RATE, CFVI_MAX_RATE)
        states.append(system.wrap(x))
    return cost, torch.stack(states[-CFVI_SETTLED_STEP_COUNT:])


def simulate_from_hanging(system, controller, generator):
    initial_states = torch.tensor(
        generator.uniform(-INITIAL_NOISE, INITIAL_NOISE, (TRAJECTORY_COUNT, system.state_size))
    )
    initial_states[:, system.angles[0]] += math.pi
    trajectory = ctrl_rl.simulate(system, controller, initial_states, SECONDS)
    return trajectory.cost, trajectory.states[trajectory.times >= SECONDS - SETTLED_SECONDS]


def main():
    results = ctrl_rl.experiment("experiments/swingup.yaml")
    rows = []
    drawings = []
    torch.set_num_threads(1)
    for plant, runs in results.runs.items():
        simulate_plant = simulate_cfvi_protocol if plant == "pendulum-cfvi" else simulate_from_hanging
        for run in runs:
            solution = ctrl_rl.load_solution(run)
            cost, last_states = simulate_plant(solution.system, run.controller, np.random.default_rng(2027))
            rows.append(
                {
                    "plant": plant,
                    "seed": run.config.seed,
                    "converged": solution.converged,
                    "cost": float(cost.mean()),
                    "cost ±": float(NORMAL_QUANTILE_95 * cost.std() / TRAJECTORY_COUNT**0.5),
                    "held": float((last_states.abs().amax((0, 2)) < TOLERANCE).double().mean()),
                    "seconds": round(run.summary["seconds"]),
                }
            )
        drawings.append(draw_solution(plant, solution))
    publish_report("runs/swingup/hanging.html", rows, NOTE, drawings)


if __name__ == "__main__":
    main()
