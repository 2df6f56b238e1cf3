"""The local stability of a saved controller on its task's linear model of one control period."""

import numpy as np
import torch
from scipy.optimize import root

from ctrl_rl.deploy.controller import NEUTRAL_TOLERANCE, Controller, SampledLoop
from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.dynamics.linearization import compute_jacobian
from ctrl_rl.dynamics.stability import compute_spectral_radius
from ctrl_rl.tasks.task import Equilibrium

RELATIVE_STEP = 3e-4
"""The finite-difference step, as a fraction of each error's typical size."""
MAX_RELATIVE_OFFSET = 0.1
"""The goal is an equilibrium if the input there is within this fraction of one step's effect from u*."""


def measure_sampled_loop(controller: Controller, equilibrium: Equilibrium) -> SampledLoop | None:
    """Linearize `controller` by finite differences at the closed loop's equilibrium.

    Args:
        controller: The saved controller. Its state is overwritten.
        equilibrium: The task's linear model of one control period, at the goal.

    Returns:
        The spectral radius and whether the equilibrium is the goal. None if `equilibrium` cannot map errors
        to observations.
    """
    observe = equilibrium.observe
    if observe is None:
        return None
    A = equilibrium.model.A
    B = equilibrium.model.B
    state_size = len(A)
    identity = np.eye(state_size)
    steps = RELATIVE_STEP * equilibrium.scale
    goal = np.zeros(state_size)

    def compute_response(errors: Array) -> tuple[Array, Array]:
        """Return the errors as float32 observations represent them, and the inputs minus the trim."""
        rows = observe(torch.tensor(errors)).float()
        observations, controller.state = controller.interface.split_task_observation(rows.numpy())
        inputs = controller.act(observations).astype(np.float64) - equilibrium.trim
        return equilibrium.error(rows.double()).numpy(), inputs

    def compute_gain(error: Array) -> Array:
        """Return K of v = −Ke at `error`, by the chain rule through the rounded errors."""
        jacobian = compute_jacobian(
            lambda offsets: np.hstack(compute_response(error + offsets)), state_size, steps
        )
        error_jacobian, input_jacobian = np.split(jacobian * steps, [state_size])
        return np.asarray(-np.linalg.lstsq(error_jacobian.T, input_jacobian.T)[0].T)

    def compute_drift(error: Array) -> Array:
        return np.asarray(A @ error + B @ compute_response(error[None])[1][0] - error)

    input_offset = np.abs(compute_response(goal[None])[1]).max()
    step_effect = np.abs(compute_response(steps * identity)[1]).max()
    is_goal_equilibrium = bool(input_offset <= MAX_RELATIVE_OFFSET * step_effect)
    operating_point = goal
    if not is_goal_equilibrium:
        candidate = root(compute_drift, goal, jac=lambda error: A - B @ compute_gain(error) - identity).x
        if np.abs(compute_drift(candidate)).max() < RELATIVE_STEP * np.abs(compute_drift(goal)).max():
            operating_point = candidate
    spectral_radius = compute_spectral_radius(
        A,
        B,
        compute_gain(operating_point),
        relative_tolerance=NEUTRAL_TOLERANCE,
        absolute_tolerance=equilibrium.neutral_margin,
    )
    return SampledLoop(spectral_radius, is_goal_equilibrium)
