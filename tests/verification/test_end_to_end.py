"""Proven regions of random systems against an independent simulation."""

import math
from typing import NamedTuple

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.linalg import solve_continuous_lyapunov

import ctrl_rl

DOMAIN_RADIUS = 2.0
HORIZONS_SECONDS = 40 * 8.0 ** np.arange(8)
"""Trajectories that have not converged continue for the next one: an injected equilibrium slows them."""
TRAJECTORY_COUNT = 40
NONLINEARITIES = (
    lambda z, xp: z**2,
    lambda z, xp: z**3,
    lambda z, xp: z * xp.sin(3 * z),
    lambda z, xp: z * xp.abs(z),
    lambda z, xp: z - xp.tanh(z),
    lambda z, xp: z - xp.clip(z, -0.4, 0.6),
    lambda z, xp: xp.exp(z) - 1 - z,
    lambda z, xp: z * xp.log(xp.cosh(60 * z)) / 60,
    lambda z, xp: z * xp.sqrt(1.5 + z) - z * math.sqrt(1.5),
)
"""Each has the value and the derivative 0 at 0. `xp` is numpy or torch."""


class RandomSystem(NamedTuple):
    """ẋ = Ax + B·φ(Cx), where xᵀPx is a Lyapunov function of A, with an injected obstacle."""

    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    P: np.ndarray
    nonlinearities: list
    obstacle: str
    obstacle_state: np.ndarray
    obstacle_width: float

    def compute_value(self, x, xp):
        return (x @ xp.asarray(self.P, dtype=x.dtype) * x).sum(-1)

    def compute_drift(self, x, xp):
        A, B, C, center = (xp.asarray(each, dtype=x.dtype) for each in (*self[:3], self.obstacle_state))
        z = x @ C.T
        features = [function(z[..., index], xp) for index, function in enumerate(self.nonlinearities)]
        drift = x @ A.T + xp.stack(features, -1) @ B.T
        ratio = (self.compute_value(x, xp) / float(self.compute_value(self.obstacle_state, np)))[..., None]
        if self.obstacle == "equilibrium":
            return drift * (1 - xp.exp(-(((x - center) / self.obstacle_width) ** 2).sum(-1)))[..., None]
        if self.obstacle == "limit cycle":  # on the obstacle's level set, the flow is a rotation along it
            skew = np.triu(np.ones_like(self.P), 1) - np.tril(np.ones_like(self.P), -1)
            return (1 - ratio) * drift + ratio * (x @ xp.asarray(self.P @ skew, dtype=x.dtype))
        if self.obstacle == "plateau":
            return drift * xp.sign(xp.clip(1 - ratio, 0, None)) ** 2
        return drift


def draw_system(random):
    size = random.integers(1, 4)
    A = random.normal(size=(size, size))
    A -= (np.linalg.eigvals(A).real.max() + random.uniform(0.5, 1.5)) * np.eye(size)
    direction = random.normal(size=size)
    return RandomSystem(
        A,
        random.normal(size=(size, 2)) * 10 ** random.uniform(-1.5, 0.3),
        random.uniform(-1, 1, (2, size)),
        solve_continuous_lyapunov(A.T, -np.diag(random.uniform(0.5, 2, size))),
        random.choice(NONLINEARITIES, 2).tolist(),
        random.choice(["none", "equilibrium", "limit cycle", "plateau"]),
        direction / np.linalg.norm(direction) * random.uniform(0.3, 1.2),
        10 ** random.uniform(-4, -1),
    )


def simulate_batch(system, states, seconds):
    """Return the trajectories, shape (time_count, state_count, state_dim)."""

    def compute_rates(_, flat):
        return system.compute_drift(flat.reshape(states.shape), np).ravel()

    solution = solve_ivp(compute_rates, (0, seconds), states.ravel(), "LSODA", rtol=1e-9, atol=1e-11)
    assert solution.success
    return solution.y.T.reshape(-1, *states.shape)


def check_region(random):
    """Return the system's obstacle, and the ratio of the proven level to the obstacle's."""
    system = draw_system(random)
    size = len(system.A)
    certificate = ctrl_rl.certify(
        ctrl_rl.System(
            dynamics=lambda x: system.compute_drift(x, torch),
            state_bounds=([-DOMAIN_RADIUS] * size, [DOMAIN_RADIUS] * size),
        ),
        lyapunov=lambda x: system.compute_value(x, torch),
        threads=1,
        region={"proof_seconds": 2},
    )
    if not certificate.level:
        return system.obstacle, 0.0
    assert system.obstacle == "none" or not certificate.contains(system.obstacle_state)
    candidates = random.uniform(-DOMAIN_RADIUS, DOMAIN_RADIUS, (2000, size))
    interior = candidates[certificate.contains(candidates)][:TRAJECTORY_COUNT]
    states = np.vstack([certificate.edge(TRAJECTORY_COUNT), interior])
    for seconds in HORIZONS_SECONDS:
        trajectories = simulate_batch(system, states, seconds)
        assert np.abs(trajectories).max() <= DOMAIN_RADIUS + 1e-7
        assert system.compute_value(trajectories, np).max() <= certificate.level * (1 + 1e-7)
        states = trajectories[-1][np.abs(trajectories[-1]).max(1) > 1e-6]
        if not len(states):
            return system.obstacle, certificate.level / system.compute_value(system.obstacle_state, np)
    raise AssertionError(f"These states do not converge: {states}")


@pytest.mark.fuzz
@pytest.mark.slow
def test_every_state_in_a_proven_region_converges(check_property):
    obstacles, level_ratios = map(np.array, zip(*check_property(check_region, 40), strict=True))
    assert (level_ratios > 0).mean() > 0.9
    for obstacle in ("equilibrium", "limit cycle", "plateau"):
        assert 0.95 < level_ratios[obstacles == obstacle].max() < 1
