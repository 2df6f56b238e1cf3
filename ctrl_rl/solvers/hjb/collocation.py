"""For a smooth cost-to-go: Levenberg-Marquardt steps on the HJB residual at sampled states.

The greedy input minimizes the Hamiltonian, so the residual's derivative is taken with that input fixed. An
undamped step is therefore one of policy iteration, with a least-squares evaluation. The sampled region grows
outward from the goal, where Φ is accurate, which keeps the iterates on the stabilizing solution.
"""

import math
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, grad, vjp, vmap
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from ctrl_rl.compilation.matmul import multiply_matrices
from ctrl_rl.dynamics.generator import compute_generator
from ctrl_rl.solvers.hjb.closed_loop import iterate_closed_loop
from ctrl_rl.solvers.hjb.problem import Problem
from ctrl_rl.solvers.hjb.residual import assemble_hjb_residual
from ctrl_rl.solvers.hjb.value import CostToGo

SAMPLES_PER_PARAMETER = 3
JACOBIAN_CHUNK_SIZE = 2048
MAX_RADIAL_DRAW = 1.6
"""A sample is scaled toward the goal by min(1, U(0, MAX_RADIAL_DRAW)), so that all distances are covered."""

INITIAL_RADIUS = 0.1
RADIUS_FACTOR = 1.2
MAX_RESIDUAL_TO_EXPAND = 0.03
"""The region grows only while the residual is below this, and twice as fast below a tenth of it."""
ACCEPTABLE_RESIDUAL = 1e-3
MIN_RESIDUAL = 2e-5
"""About what float32 resolves."""
IMPROVEMENT_FACTOR = 0.9
"""An iteration has stalled unless its residual is below this multiple of the lowest one so far."""
MAX_STALLED_ITERATIONS = 20

TRAJECTORY_COUNT = 256
TRAJECTORY_STEPS = 150
ITERATIONS_PER_SIMULATION = 10
SETTLED_FRACTION = 0.01
"""A trajectory is sampled until J has fallen to this fraction of its initial value."""

DISTANCE_FLOOR = 0.05
CENTERED_FLOOR = 0.01
UNCENTERED_FLOOR = 0.05
"""The terms of the floor under the cost rate that residuals are divided by, in typical cost rates."""

INITIAL_DAMPING = 1e-2
DAMPING_DECREASE = 3
DAMPING_INCREASE = 4
MAX_DAMPING_TRIALS = 12


class CollocationSolver:
    """Fits a smooth cost-to-go in place.

    Args:
        problem: The plant and its costs.
        value: The cost-to-go to fit, with one branch.
        random: Draws the collocation points.

    Attributes:
        parameter_count: The number of trainable scalars.
        radius: The size of the sampled region, as a fraction of the domain.
        residual: The latest root mean square of the relative residual.
        model_steps: The evaluations and steps of the plant so far.
    """

    def __init__(self, problem: Problem, value: CostToGo, random: np.random.Generator) -> None:
        self.problem = problem
        self.value = value
        self._random = random
        self._generator = torch.Generator(problem.device).manual_seed(int(random.integers(2**62)))
        self._parameters = {name: tensor for name, tensor in value.named_parameters() if tensor.requires_grad}
        self._damping = INITIAL_DAMPING
        self._trajectory_states = value.goal[None]
        self.parameter_count = sum(parameter.numel() for parameter in self._parameters.values())
        self.radius = INITIAL_RADIUS
        self.residual = math.inf
        self.model_steps = 0

    @torch.no_grad()
    def iterate(self, iteration_count: int) -> Iterator[float]:
        """Yield the relative residual on fresh samples, until it reaches MIN_RESIDUAL or stalls.

        Args:
            iteration_count: The most iterations to run.
        """
        lowest_residual = math.inf
        stalled_count = 0
        next_simulation = 0
        for iteration in range(iteration_count):
            if iteration >= next_simulation:
                self._trajectory_states = self._simulate_trajectories()
                next_simulation = iteration + ITERATIONS_PER_SIMULATION
            self.residual = self._step(self._sample_collocation_points())
            yield self.residual
            if self.radius < 1 and self.residual < MAX_RESIDUAL_TO_EXPAND:
                exponent = 2 if self.residual < MAX_RESIDUAL_TO_EXPAND / 10 else 1
                self.radius = min(1.0, RADIUS_FACTOR**exponent * self.radius)
                lowest_residual = math.inf
                stalled_count = 0
                if self.radius == 1:
                    next_simulation = iteration + 1
                continue
            if self.residual < IMPROVEMENT_FACTOR * lowest_residual:
                lowest_residual = self.residual
                stalled_count = 0
            else:
                stalled_count += 1
            # Between these residuals, a stall usually comes from new trajectories that leave the domain.
            is_stall_transient = ACCEPTABLE_RESIDUAL < lowest_residual < MAX_RESIDUAL_TO_EXPAND
            stall_limit = MAX_STALLED_ITERATIONS if self.radius == 1 else MAX_STALLED_ITERATIONS // 2
            if self.residual < MIN_RESIDUAL or (stalled_count >= stall_limit and not is_stall_transient):
                return

    def _sample_region(self, count: int, fractions: Tensor | float = 1.0) -> Tensor:
        """Return uniform states of the present region, scaled toward the goal by `fractions`."""
        errors = self.problem.system.error(self.problem.sample_states(count, self._random))
        return self.value.goal + self.radius * fractions * errors

    def _sample_collocation_points(self) -> Tensor:
        """Return states of the region, and of trajectories: J at a state depends on its whole trajectory."""
        sample_count = SAMPLES_PER_PARAMETER * self.parameter_count
        trajectory_sample_count = sample_count // 4
        region_sample_count = sample_count - trajectory_sample_count
        fractions = self._random.uniform(0, MAX_RADIAL_DRAW, (region_sample_count, 1)).clip(max=1)
        indices = self._random.integers(len(self._trajectory_states), size=trajectory_sample_count)
        region_states = self._sample_region(region_sample_count, self.value.goal.new_tensor(fractions))
        return self.problem.system.wrap(torch.cat([region_states, self._trajectory_states[indices]]))

    def _simulate_trajectories(self) -> Tensor:
        """Return the unsettled states of trajectories along which J decreases, in or out of the domain."""
        problem = self.problem
        initial_states = self._sample_region(TRAJECTORY_COUNT)
        seconds = 2 * problem.step_seconds
        loop = iterate_closed_loop(problem, self.value, initial_states, self._generator, seconds)
        steps = list(islice(loop, TRAJECTORY_STEPS))
        self.model_steps += TRAJECTORY_COUNT * TRAJECTORY_STEPS
        states = torch.stack([step.state for step in steps])
        values = torch.stack([step.value for step in steps])
        is_kept = steps[-1].is_active.expand_as(values)
        if self.value.architecture.is_centered:
            is_kept = is_kept & (values[-1] < values[0]) & (values > SETTLED_FRACTION * values[0])
        return torch.cat([initial_states, states[is_kept]])

    def _compute_value_terms(
        self, value: Callable[[Tensor], tuple[Tensor, Tensor]], x: Tensor, drift: Tensor
    ) -> Tensor:
        """Return the HJB residual at a zero cost rate, which is the part that depends on the parameters."""
        system = self.problem.system

        def multiply_hessian(column: Tensor) -> Tensor:
            # The Hessian is symmetric, so reverse mode serves. Forward mode needs the retired torch.jit.
            product: Tensor = vjp(lambda x: value(x)[1], x)[1](column.expand_as(x))[0]
            return product

        J, gradient = value(x)
        diffusion = None if system.diffusion is None else x.new_tensor(system.diffusion)
        LJ = compute_generator(gradient, multiply_hessian, drift, diffusion)
        return assemble_hjb_residual(J, LJ, 0.0, system.discount_rate)

    def _compute_residual(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the HJB residual, the drift and the cost rate under the greedy input."""
        system = self.problem.system
        u = self.problem.minimizer(x, self.value(x)[1])
        drift = system.dynamics(x, u)
        cost_rate = system.cost_rate(x, u)
        self.model_steps += len(x)
        return cost_rate + self._compute_value_terms(self.value, x, drift), drift, cost_rate

    def _compute_sample_weights(self, x: Tensor, cost_rate: Tensor) -> Tensor:
        """Return factors that make each residual relative to its cost rate, and so J's error relative to J.

        The floor under the cost rate is for semidefinite costs.
        """
        squared_distance = 3 * self.value.compute_features(x)[0].square().mean(-1)  # About 1 over the domain.
        is_centered = self.value.architecture.is_centered
        constant_floor = CENTERED_FLOOR * self.radius**2 if is_centered else UNCENTERED_FLOOR
        floor = DISTANCE_FLOOR * squared_distance + constant_floor
        weights: Tensor = 1 / (cost_rate.abs() + self.problem.typical_cost_rate * floor) / len(x) ** 0.5
        return weights

    def _build_normal_equations(
        self, x: Tensor, drift: Tensor, sample_weights: Tensor, errors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the lower triangle of GᵀG, and Gᵀ·errors, for the Jacobian G of the weighted residual."""

        def compute_error(parameters: dict[str, Tensor], x: Tensor, drift: Tensor, weight: Tensor) -> Tensor:
            def value(x: Tensor) -> tuple[Tensor, Tensor]:
                outputs: tuple[Tensor, Tensor] = functional_call(self.value, parameters, (x,))
                return outputs

            return weight * self._compute_value_terms(value, x, drift)

        compute_jacobian = vmap(grad(compute_error), (None, 0, 0, 0))
        parameters = {name: parameter.detach() for name, parameter in self._parameters.items()}
        size = self.parameter_count
        half = size // 2
        gram = x.new_zeros(size, size)
        gradient = x.new_zeros(size)
        chunks = (tensor.split(JACOBIAN_CHUNK_SIZE) for tensor in (x, drift, sample_weights, errors))
        for *inputs, chunk_errors in zip(*chunks, strict=True):
            blocks = compute_jacobian(parameters, *inputs).values()
            transposed = torch.cat([block.flatten(1).T for block in blocks])
            # The Cholesky factorization reads only the lower triangle.
            gram[:, :half] += multiply_matrices(transposed, transposed[:half].T)
            gram[half:, half:] += multiply_matrices(transposed[half:], transposed[half:].T)
            gradient.addmv_(transposed, chunk_errors)
        return gram.double(), gradient.double()

    def _step(self, x: Tensor) -> float:
        """Take one Levenberg-Marquardt step at the states `x`, and return the relative residual before it."""
        residual, drift, cost_rate = self._compute_residual(x)
        sample_weights = self._compute_sample_weights(x, cost_rate)
        errors = sample_weights * residual
        loss = float(errors.norm())
        if not math.isfinite(loss):
            return math.inf
        if loss < MIN_RESIDUAL:
            return loss
        previous_parameters = parameters_to_vector(self._parameters.values())
        gram, gradient = self._build_normal_equations(x, drift, sample_weights, errors)
        diagonal = gram.diagonal().clone()
        for _ in range(MAX_DAMPING_TRIALS):
            gram.diagonal().copy_(diagonal + self._damping)
            cholesky_factor, error_code = torch.linalg.cholesky_ex(gram)
            if error_code == 0:
                update = torch.cholesky_solve(gradient[:, None], cholesky_factor)[:, 0].to(x)
                vector_to_parameters(previous_parameters - update, self._parameters.values())
                if (sample_weights * self._compute_residual(x)[0]).norm() < loss:
                    self._damping /= DAMPING_DECREASE
                    return loss
            self._damping *= DAMPING_INCREASE
        vector_to_parameters(previous_parameters, self._parameters.values())
        return loss
