"""Trains and proves a region for each plant, or those named, beside LQR's. Sequential, since it is timed."""

import sys
from pathlib import Path

import numpy as np
import torch
from scipy.linalg import solve_continuous_lyapunov

import ctrl_rl
from ctrl_rl.runs.run import Run
from ctrl_rl.solvers.hjb.problem import Problem
from ctrl_rl.verification.storage import FILE_NAME, read_certificate
from ctrl_rl.workflows.certificate_report import draw_certificate
from ctrl_rl.workflows.user_code import load_system
from publishing import publish_report

PUBLISHED_VOLUMES = {
    "roa-van-der-pol": 57.6,
    "roa-double-integrator": 302.5,
    "roa-strong-pendulum": 2946.5,
    "roa-weak-pendulum": 1169.2,
    "roa-strong-path-tracking": 122.0,
    "roa-weak-path-tracking": 73.8,
    "roa-reversed-van-der-pol": None,
    "roa-cartpole": 306.1,
}
TRUE_VOLUMES = {"roa-double-integrator": 718.848, "roa-reversed-van-der-pol": 13.7222}
SEEDS = (2000, 2001, 2002)
SLOW_PLANT_SEEDS = {"roa-cartpole": (2000,)}
BOUNDARY_STATE_COUNT = 500
SECONDS = 60
TOLERANCE = 1e-3
NOTE = (
    "Our volumes are proven lower bounds, for asymptotic stability in continuous time. The published ones "
    "(Li, Zhong, Hu and Zhang, arXiv 2506.01356) are sampled, are for reaching a small set about the origin, "
    "and have not been confirmed against the paper. LQR's is that of the Riccati function; with no input, "
    "that of the linearization's Lyapunov function. Converged is the fraction of initial states on the "
    f"region's boundary that the saved controller, at its control period, brings within {TOLERANCE} of the "
    f"goal in {SECONDS} s."
)


def certify_quadratic(system):
    if system.input_size:
        problem = Problem(system)
        P = problem.P
        policy = problem.lqr_policy
    else:
        A = system.compute_state_jacobians(torch.tensor(system.goal)[None])[0].numpy()
        P = solve_continuous_lyapunov(A.T, -np.eye(len(A)))
        policy = None
    return ctrl_rl.certify(system, lyapunov=lambda x: (x @ x.new_tensor(P) * x).sum(-1), policy=policy)


def measure_convergence_rate(system, run, certificate):
    controller = run.controller if system.input_size else None
    final_states = ctrl_rl.simulate(
        system, controller, certificate.edge(BOUNDARY_STATE_COUNT), SECONDS
    ).states[-1]
    return float((system.error(final_states).abs().amax(1) < TOLERANCE).double().mean())


def main():
    rows = []
    drawings = []
    torch.set_num_threads(1)
    for name in sys.argv[1:] or PUBLISHED_VOLUMES:
        system = load_system(name)
        lqr_certificate = certify_quadratic(system)
        for seed in SLOW_PLANT_SEEDS.get(name, SEEDS):
            run = Run(Path("runs/certify", f"{name}-seed{seed}"))
            if run.begun:
                ctrl_rl.resume(run)
            else:
                ctrl_rl.solve_hjb(name, objective="region", seed=seed, out=run)
            certificate = read_certificate(run.path / FILE_NAME).certificate
            rows.append(
                {
                    "plant": name,
                    "seed": seed,
                    "status": certificate.status,
                    "volume": certificate.volume,
                    "LQR": lqr_certificate.volume,
                    "published": PUBLISHED_VOLUMES[name],
                    "true": TRUE_VOLUMES.get(name),
                    "converged": measure_convergence_rate(system, run, certificate),
                    "boxes": certificate.boxes,
                    "proof seconds": round(certificate.seconds, 1),
                    "seconds": round(run.summary["seconds"]),
                }
            )
        drawings.append(draw_certificate(name, certificate))
    publish_report("runs/certify/report.html", rows, NOTE, drawings)


if __name__ == "__main__":
    main()
