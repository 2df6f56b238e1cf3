import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from ctrl_rl import LogCosine, System
from ctrl_rl.solvers.hjb.greedy import HamiltonianMinimizer

LOW = np.array([0.1, -3.0])
HIGH = np.array([2.0, 0.7])
TRIM = np.array([0.5, -1.0])


def affine_dynamics(x, u):
    v = u - u.new_tensor(TRIM)
    return (2 + x.sin()) * v + 0.5 * v.flip(-1) - x


def nonaffine_dynamics(x, u):
    return affine_dynamics(x, u) + 0.05 * (u - u.new_tensor(TRIM)) ** 3


def compute_quartic_cost(u):
    v = u - u.new_tensor(TRIM)
    return (v**2 + v**4).sum(-1)


@pytest.mark.parametrize(
    ("dynamics", "input_cost", "tolerance"),
    [
        (affine_dynamics, [1.0, 0.5], 1e-7),
        (affine_dynamics, [[1.0, 0.6], [0.6, 0.5]], 1e-7),
        (affine_dynamics, LogCosine([1.0, 0.5]), 1e-7),
        (affine_dynamics, compute_quartic_cost, 1e-4),
        (nonaffine_dynamics, [[1.0, 0.3], [0.3, 0.8]], 1e-4),
    ],
)
def test_no_input_within_asymmetric_bounds_has_a_lower_hamiltonian(dynamics, input_cost, tolerance):
    system = System(
        dynamics=dynamics,
        state_cost=lambda x: x.square().sum(-1),
        input_cost=input_cost,
        state_bounds=([-1, -1], [1, 1]),
        input_bounds=(LOW, HIGH),
        equilibrium=(0, TRIM),
    )
    random = np.random.default_rng(0)
    minimizer = HamiltonianMinimizer(system)
    states = system.sample_domain(12, random).double()
    gradients = torch.tensor(random.normal(size=(12, 2)))
    assert minimizer.is_affine == (dynamics is affine_dynamics)
    for x, gradient, u in zip(states, gradients, minimizer(states, gradients), strict=True):

        def hamiltonian(u, x=x, gradient=gradient):
            return float(
                system.cost_rate(x, torch.as_tensor(u)) + gradient @ system.dynamics(x, torch.as_tensor(u))
            )

        best = minimize(hamiltonian, TRIM, bounds=np.transpose([LOW, HIGH]), tol=1e-13)
        assert hamiltonian(u) <= best.fun + tolerance
    extreme = minimizer.float()(states.float(), 1e6 * gradients.float()).double().numpy()
    assert (extreme >= LOW).all()
    assert (extreme <= HIGH).all()
