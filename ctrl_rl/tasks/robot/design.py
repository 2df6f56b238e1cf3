"""A robot's linear-quadratic problem: with integrators and delayed inputs, and detuned for randomization."""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag, qr

from ctrl_rl.deploy.joints import Array
from ctrl_rl.dynamics import stability
from ctrl_rl.dynamics.riccati import LinearQuadratic
from ctrl_rl.errors import InputError
from ctrl_rl.tasks.config import VaryConfig
from ctrl_rl.tasks.robot.linearization import LinearPlant

GAIN_MARGIN = 1.25
"""Beyond the strongest plant that the randomization allows."""
MAX_DOUBLINGS = 20
NEUTRAL_TOLERANCE = 1e-5
"""A mode that decays by less in a period counts as neutral."""
DISCOUNT = 2e-3
"""Per period. It lets the Riccati equation ignore uncontrollable neutral modes."""


def _normalize_columns(matrix: Array) -> Array:
    return np.asarray(matrix / np.linalg.norm(matrix, axis=0).clip(min=1e-300))


def find_uncontrollable_modes(A: Array, B: Array) -> list[tuple[float, Array]]:
    """Return the magnitudes of the eigenvalue and left eigenvector of each such mode that does not decay."""
    modes = []
    for pole in np.unique(np.linalg.eigvals(A).round(7)):
        if abs(pole) > 1 - NEUTRAL_TOLERANCE:
            hautus_matrix = np.hstack([A - pole * np.eye(len(A)), _normalize_columns(B)])
            left_vectors, singular_values, _ = np.linalg.svd(hautus_matrix)
            null_vectors = left_vectors.T[singular_values < NEUTRAL_TOLERANCE / 10]
            modes += [(float(abs(pole)), np.abs(vector)) for vector in null_vectors]
    return modes


def find_steady_positions(A: Array, B: Array, dof_count: int) -> tuple[list[int], Array]:
    """Select the position errors that constant inputs can set independently: a quadrotor's x, y, z and yaw.

    Returns:
        Their indices, and the steady change of all positions per unit of each, shape (count, dof_count).
    """
    balance = np.hstack([A - np.eye(len(A)), _normalize_columns(B)])
    uncontrollable = [
        vector[:dof_count] > 0.3 * vector.max() for _, vector in find_uncontrollable_modes(A, B)
    ]
    null_space = np.linalg.svd(balance)[2][len(A) - len(uncontrollable) :]
    positions = null_space[:, :dof_count] * ~np.any(uncontrollable, 0)
    triangle, order = qr(positions, mode="r", pivoting=True)
    rank = int((np.abs(triangle.diagonal()) > 1e-5).sum())
    indices = sorted(order[: min(B.shape[1], rank)].tolist())
    return indices, np.linalg.pinv(positions[:, indices]) @ positions


def list_uncontrollable_errors(plant: LinearPlant, names: list[str]) -> list[str]:
    """Name the errors that have an uncontrollable neutral mode. An unstable one is an InputError."""
    modes = sorted(find_uncontrollable_modes(plant.A, plant.steady_B), key=lambda mode: -mode[0])
    errors = list(dict.fromkeys(names[vector.argmax()] for _, vector in modes))
    if modes and modes[0][0] > 1 + DISCOUNT / 2:
        raise InputError(
            f"Near the goal, {errors[0]} is unstable, and no actuator can control it. "
            "Leave its joint out of robot.joints, or use method plain."
        )
    return errors


def ignore_motions(plant: LinearPlant, Q: Array, motions: Array) -> tuple[LinearPlant, Array]:
    """Return the plant and Q with no dependence on the orthonormal rows `motions`, so that K has none."""
    directions = np.pad(motions, ((0, 0), (0, len(Q) - motions.shape[1])))
    ignored = directions.T @ directions
    retained = np.eye(len(Q)) - ignored
    return plant._replace(A=plant.A @ retained + ignored), retained @ Q @ retained


def add_integrators(plant: LinearPlant, indices: list[int], period: float) -> LinearPlant:
    """Append the integrals of the errors `indices` to the state."""
    size = len(plant.A)
    A = block_diag(plant.A, np.eye(len(indices)))
    A[size:, :size] = period * np.eye(size)[indices]
    return LinearPlant(A, np.pad(plant.B_by_age, ((0, 0), (0, len(indices)), (0, 0))))


def add_input_history(plant: LinearPlant) -> tuple[Array, Array]:
    """Return A and B for the state followed by the inputs of the preceding periods, the latest first."""
    _, size, input_size = plant.B_by_age.shape
    history_size = plant.delay_periods * input_size
    A = block_diag(plant.A, np.eye(history_size, k=-input_size))
    A[:size] = np.hstack([plant.A, *plant.B_by_age[1:]])
    return A, np.vstack([plant.B_by_age[0], np.eye(history_size, input_size)])


def delay_inputs(plant: LinearPlant, periods: float) -> LinearPlant:
    """Delay all inputs further. A fraction of a period divides the step between two inputs."""
    whole, fraction = divmod(periods, 1)
    if not periods:
        return plant
    earlier = np.pad(plant.B_by_age, ((int(whole), 1), (0, 0), (0, 0)))
    return plant._replace(B_by_age=(1 - fraction) * earlier + fraction * np.roll(earlier, 1, axis=0))


def compute_spectral_radius(plant: LinearPlant, K: Array) -> float:
    """Of the loop with v = −K (state, preceding inputs). K may leave out the oldest inputs."""
    A, B = add_input_history(plant)
    gain = np.pad(K, ((0, 0), (0, len(A) - K.shape[1])))
    return stability.compute_spectral_radius(A, B, gain)


def detune(problem: LinearQuadratic, plant: LinearPlant, vary: VaryConfig, period: float) -> LinearQuadratic:
    """Return `problem` with R doubled until it stabilizes the lightest, strongest and latest `plant`."""
    strength = GAIN_MARGIN * (1 + vary.gain) / (1 - vary.mass)
    worst_plant = delay_inputs(plant._replace(B_by_age=strength * plant.B_by_age), vary.delay / period)
    radii: list[float] = []
    for doublings in range(MAX_DOUBLINGS):
        detuned = replace(problem, R=problem.R * 2**doublings)
        try:
            gain = detuned.solve()[1]
        except InputError:
            if not radii:
                raise
            break
        radii.append(compute_spectral_radius(worst_plant, gain))
        if radii[-1] < 1 + problem.discount / 2:
            return detuned
    raise InputError(
        f"No LQR gain stabilizes the robot with {strength:.3g} times its input gain (a margin of "
        f"{GAIN_MARGIN}, vary.mass={vary.mass:g} and vary.gain={vary.gain:g}) and vary.delay={vary.delay:g} "
        f"s: the smallest spectral radius is {min(radii):.5g}. Reduce those, the actuators' delay or "
        "control_period, or use method plain."
    )
