"""A System as the solver takes it: validated, with its Riccati solution and its natural scales."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.dynamics.riccati import linearize_continuous
from ctrl_rl.dynamics.system import System
from ctrl_rl.errors import InputError
from ctrl_rl.solvers.hjb.greedy import HamiltonianMinimizer
from ctrl_rl.solvers.hjb.value import Architecture, CostToGo

MAX_DIMENSION = 64
"""Of the state and of the input."""
SCALE_SAMPLE_COUNT = 4096
ESCAPE_FACTOR = 10.0
"""A trajectory has escaped once it leaves the domain enlarged by this factor."""
BRANCH_OFFSET = 0.02
STEPS_PER_TIME_CONSTANT = 14
MAX_STEP_RATE_PRODUCT = 0.5
"""The largest product of the step and the fastest rate of the plant or the LQR loop."""
VALUE_HORIZON = 3.5
"""A typical cost-to-go is at most the mean state cost over this many time constants."""
MIN_EIGENVALUE_RATIO = 1e-9
COST_TOLERANCE = 1e-6
"""As a fraction of the mean magnitude of the state cost."""
COST_HINT = (
    "To regulate to the equilibrium, make state_cost zero there and positive elsewhere. "
    "With a discount_rate this cost can be solved, but the policy need not go to the equilibrium"
)
NOT_STABILIZABLE = (
    "its linearization is not stabilizable: at the equilibrium, the input has no effect on a mode that does "
    "not decay by itself. Check dynamics and equilibrium. No smooth feedback parks a nonholonomic vehicle, "
    "so regulate its error from a moving reference instead"
)


class Problem:
    """An optimal control problem, with the scales in which every constant of the solver is stated.

    Args:
        system: The plant and its costs.
        uses_phi: Whether J starts from the Riccati solution. Otherwise it starts from an isotropic quadratic.
        device: Where the solver computes.

    Attributes:
        model: The continuous-time linearization at the goal.
        P: The Riccati solution, shape (state_size, state_size).
        K: The LQR gain, shape (input_size, state_size).
        has_exact_phi: Whether P belongs to the System's own costs. Otherwise P and K are an initial guess.
        is_cost_least_at_goal: Whether no sampled state costs less than the goal.
        is_centered: Whether J is zero at the goal and never negative.
        typical_cost_rate: The mean magnitude of the state cost over the domain, per second.
        typical_value: The order of magnitude of J over the domain.
        time_constant: The geometric mean of the LQR loop's time constants, in seconds.
        step_seconds: The step of the solver's simulations.
        minimizer: Maps states and ∇J to the greedy input, in float32 on `device`.

    Raises:
        InputError: The plant is too large or not stabilizable, or its cost has no finite integral.
    """

    def __init__(self, system: System, uses_phi: bool = True, device: str = "cpu") -> None:
        if not system.input_size or max(system.input_size, system.state_size) > MAX_DIMENSION:
            raise InputError(f"The solver takes plants with 1 to {MAX_DIMENSION} inputs, and as many states.")
        self.system = system
        self.uses_phi = uses_phi
        self.device = torch.device(device)
        self.scale = system.scale
        states = system.sample_domain(SCALE_SAMPLE_COUNT, np.random.default_rng(0)).double()
        self.is_cost_least_at_goal, self.is_centered = self._check_costs(states)
        self.typical_cost_rate = float(system.state_cost(states).detach().abs().mean())
        self.model = linearize_continuous(system)
        self.P, self.K, self.has_exact_phi = self._solve_riccati()

        poles = np.linalg.eigvals(self.model.A - self.model.B @ self.K)
        rates = np.abs(poles - system.discount_rate / 2)
        self.time_constant = float(np.exp(-np.log(rates).mean()))
        fastest_rate = max(rates.max(), system.fastest_rate)
        self.step_seconds: float = min(
            self.time_constant / STEPS_PER_TIME_CONSTANT, MAX_STEP_RATE_PRODUCT / fastest_rate
        )
        errors = system.error(states).numpy()
        mean_phi = float(((errors @ self.P) * errors).sum(1).mean())
        self.typical_value = min(VALUE_HORIZON * self.time_constant * self.typical_cost_rate, mean_phi)
        self.minimizer = HamiltonianMinimizer(system).to(self.device, torch.float32)

    def make_value(self, width: int, branch_count: int) -> CostToGo:
        """Return an initial cost-to-go, in float32 on `device`.

        Args:
            width: The size of each hidden layer.
            branch_count: The number of smooth functions whose minimum is J.
        """
        system = self.system
        is_anchored = self.uses_phi and self.has_exact_phi and self.is_centered
        architecture = Architecture(width, branch_count, is_anchored, self.is_centered, BRANCH_OFFSET)
        value = CostToGo(system, architecture)
        # The mean square of a uniform scaled error is 1/3, so the isotropic form averages typical_value.
        P = self.P if self.uses_phi else np.diag(3 * self.typical_value / system.state_size / self.scale**2)
        goal_cost_rate = float(system.state_cost(torch.tensor(system.goal)[None]).detach())
        if system.diffusion is not None:
            goal_cost_rate += np.trace(system.diffusion.T @ P @ system.diffusion)
        value.initialize(P, self.typical_value, goal_cost_rate / (system.discount_rate or math.inf))
        return value.to(self.device, torch.float32)

    def sample_states(self, count: int, random: np.random.Generator) -> Tensor:
        """Return `count` states drawn uniformly from the domain, in float32 on `device`."""
        return self.system.sample_domain(count, random).to(self.device)

    def has_escaped(self, x: Tensor) -> Tensor:
        """Return whether each state of `x` is outside the domain enlarged by ESCAPE_FACTOR."""
        return self.system.is_outside_domain(x, ESCAPE_FACTOR)

    def is_stabilizable(self) -> bool:
        """Return whether some gain makes the linearization asymptotically stable, whatever the discount."""
        return replace(self.model, Q=self._make_isotropic_weights()).solve_continuous() is not None

    def lqr_policy(self, x: Tensor) -> Tensor:
        """Return the LQR input for states of shape (..., state_size), clipped to the input bounds."""
        system = self.system
        return system.clip(x.new_tensor(system.trim) - system.error(x) @ x.new_tensor(self.K.T))

    def _make_isotropic_weights(self) -> Array:
        """Return state weights that are equal in scaled coordinates, with the magnitude of the state cost."""
        return np.diag(self.typical_cost_rate / self.scale**2)

    def _solve_riccati(self) -> tuple[Array, Array, bool]:
        """Return P, K, and whether they belong to the System's own state cost."""
        discount_rate = self.system.discount_rate
        solution = self.model.solve_continuous(discount_rate)
        if solution is not None and self._is_positive_definite(solution[0]):
            return *solution, True
        # The Hessian of the state cost does not define Φ, so a convex cost gives an initial guess.
        eigenvalues, eigenvectors = np.linalg.eigh(self.model.Q)
        convex_Q = (eigenvectors * np.abs(eigenvalues)) @ eigenvectors.T
        Q = (convex_Q + convex_Q.T) / 2 + self._make_isotropic_weights()
        solution = replace(self.model, Q=Q).solve_continuous(discount_rate)
        if solution is None:
            raise InputError(f"The solver cannot regulate this plant, because {NOT_STABILIZABLE}.")
        return *solution, False

    def _is_positive_definite(self, P: Array) -> bool:
        eigenvalues = np.linalg.eigvalsh(P * np.outer(self.scale, self.scale))
        return bool(eigenvalues[-1] > 0 and eigenvalues[0] > MIN_EIGENVALUE_RATIO * eigenvalues[-1])

    def _check_costs(self, states: Tensor) -> tuple[bool, bool]:
        """Return whether state_cost is least at the goal, and whether J is zero there and never negative."""
        system = self.system
        goal = torch.tensor(system.goal)
        costs = system.state_cost(states).detach()
        trim = states.new_tensor(system.trim).expand(len(states), -1)
        is_finite = costs.isfinite() & system.dynamics(states, trim).isfinite().all(-1)
        if not is_finite.all():
            state = states[~is_finite][0].numpy()
            raise InputError(f"dynamics or state_cost is not finite at x = {state}, inside state_bounds.")
        if not costs.any():
            raise InputError("state_cost is zero all over state_bounds, so there is nothing to solve.")
        if system.is_outside_domain(goal, 1 + 1e-9):
            raise InputError(f"The equilibrium's state {system.goal} lies outside state_bounds.")
        goal_cost = float(system.state_cost(goal[None]).detach())
        tolerance = COST_TOLERANCE * float(costs.abs().mean())
        is_least_at_goal = bool(costs.min() >= goal_cost - tolerance)
        if system.diffusion is not None:
            cause = "the diffusion keeps the state away from the equilibrium. Give the System a discount_rate"
        elif abs(goal_cost) > tolerance:
            cause = f"state_cost is {goal_cost:.4g} at the equilibrium, not zero. {COST_HINT}"
        elif not is_least_at_goal:
            cause = f"state_cost is negative at x = {states[costs.argmin()].numpy()}. {COST_HINT}"
        else:
            return True, True
        if not system.discount_rate:
            raise InputError(f"The undiscounted cost may be infinite: {cause}.")
        return is_least_at_goal, False
