"""Initial states for training and validation. Uniform samples alone miss those that decide a swing-up."""

import numpy as np
import torch
from torch import Tensor

from ctrl_rl.solvers.hjb.problem import Problem

EQUILIBRIUM_CANDIDATE_COUNT = 512
NEWTON_STEPS = 30
NEWTON_DAMPING = 1e-3
MAX_SUBLEVEL_STD = 0.5
"""The largest standard deviation of a sample around the goal, in semi-axes of a sublevel set of Φ."""


def find_open_loop_equilibria(problem: Problem, random: np.random.Generator) -> Tensor:
    """Return states where the drift under u* is zero, such as a hanging pendulum, by damped Newton steps.

    Args:
        problem: The plant.
        random: Draws the initial guesses. A guess whose iterate ends outside the domain is returned as it is.

    Returns:
        Shape (EQUILIBRIUM_CANDIDATE_COUNT, state_size), with repetitions.
    """
    system = problem.system
    guesses = problem.sample_states(EQUILIBRIUM_CANDIDATE_COUNT, random).double()
    x = guesses
    scale = x.new_tensor(problem.scale)
    trim = x.new_tensor(system.trim).expand(len(x), -1)
    damping = NEWTON_DAMPING * torch.eye(system.state_size, device=x.device)
    for _ in range(NEWTON_STEPS):
        jacobian = problem.time_constant * system.compute_state_jacobians(x) * scale / scale[:, None]
        jacobian = jacobian.nan_to_num(0, 0, 0)
        drift = (problem.time_constant * system.dynamics(x, trim).detach() / scale).nan_to_num(0, 0, 0)
        gradient = (jacobian * drift[..., None]).sum(1)
        update, _ = torch.linalg.solve_ex(jacobian.mT @ jacobian + damping, gradient)
        # A step is at most half the scale long.
        x = system.wrap(x - scale * update / (2 * update.norm(dim=-1, keepdim=True)).clamp(min=1))
    return guesses.where(system.is_outside_domain(x, 1)[:, None], x).float()


class InitialStateSampler:
    """Draws initial states of shape (count, state_size), in float32 on the problem's device.

    Args:
        problem: The plant.
        random: The source of every draw.
    """

    def __init__(self, problem: Problem, random: np.random.Generator) -> None:
        self.problem = problem
        self.random = random
        [self._boundary_random] = random.spawn(1)
        self._equilibria = find_open_loop_equilibria(problem, random)
        eigenvalues, eigenvectors = np.linalg.eigh(problem.P * np.outer(problem.scale, problem.scale))
        lengths = np.sqrt(problem.typical_value / eigenvalues).clip(max=1)
        self._sublevel_axes = (eigenvectors * lengths).T * problem.scale

    def sample_validation_states(self, count: int) -> Tensor:
        """Return `count` states: three quarters uniform in the domain, and the rest near equilibria."""
        quarter = count // 4
        uniform_states = self.problem.sample_states(count - quarter, self.random)
        return torch.cat([uniform_states, self._sample_near_equilibria(quarter)])

    def sample_training_states(self, count: int) -> Tensor:
        """Return `count` shuffled states: a third each uniform, near equilibria, and where Φ is small."""
        third = count // 3
        groups = [
            self.problem.sample_states(count - 2 * third, self.random),
            self._sample_near_equilibria(third),
            self._sample_sublevel_set(third),
        ]
        return torch.cat(groups)[self.random.permutation(count)]

    def sample_boundary_states(self, count: int) -> Tensor:
        """Return `count` states on the boundary of the domain: distinct corners, then states on its faces.

        Every corner is included if the corners are no more than half of `count`.
        """
        system = self.problem.system
        random = self._boundary_random
        size = system.state_size
        corner_count = min(2**size, count // 2)
        corners = np.zeros((0, size))
        while len(corners) < corner_count:
            corners = np.unique(np.vstack([corners, random.integers(2, size=(count, size))]), axis=0)
        face_count = count - corner_count
        face_points = random.random((face_count, size))
        fixed_coordinates = random.integers(size, size=face_count)
        face_points[np.arange(face_count), fixed_coordinates] = random.integers(2, size=face_count)
        fractions = np.vstack([random.permutation(corners)[:corner_count], face_points])
        low, high = system.domain
        return system.wrap(self._equilibria.new_tensor(low + fractions * (high - low)))

    def _sample_near_equilibria(self, count: int) -> Tensor:
        """Real plants start there. J is often nondifferentiable there too, and trajectories leave at once."""
        system = self.problem.system
        uniform_states = self.problem.sample_states(count, self.random)
        equilibria = self._equilibria[self.random.integers(len(self._equilibria), size=count)]
        fractions = equilibria.new_tensor(self.random.uniform(size=(count, 1)) ** 3)
        return system.wrap(equilibria + fractions * system.wrap(uniform_states - equilibria))

    def _sample_sublevel_set(self, count: int) -> Tensor:
        """For a plant that is hard to balance, the set where Φ is small is a tiny fraction of the domain."""
        system = self.problem.system
        std = self.random.uniform(0, MAX_SUBLEVEL_STD, (count, 1))
        offsets = std * self.random.normal(size=(count, system.state_size))
        return system.wrap(self._equilibria.new_tensor(system.goal + offsets @ self._sublevel_axes))
