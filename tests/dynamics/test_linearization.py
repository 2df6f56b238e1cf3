"""Central differences and the spectral radius of a sampled loop, against closed forms."""

import math

import numpy as np
import pytest

from ctrl_rl.dynamics.linearization import compute_jacobian
from ctrl_rl.dynamics.stability import compute_spectral_radius


@pytest.mark.parametrize("step", [1e-6, [1e-5, 1e-7]])
def test_the_jacobian_matches_the_derivatives(step):
    def compute_outputs(offsets):
        a, b = (offsets + np.array([0.3, 2.0])).T
        return np.stack([a * b, np.sin(a), b**3], -1)

    expected = [[2, 0.3], [math.cos(0.3), 0], [0, 12]]
    np.testing.assert_allclose(compute_jacobian(compute_outputs, 2, step), expected, atol=1e-7)


@pytest.mark.parametrize(("gain", "expected"), [(0, 1.5), (2, 0.5), (3, 0), (6, 1.5)])
def test_the_spectral_radius_of_a_scalar_loop_is_the_size_of_its_pole(gain, expected):
    assert compute_spectral_radius(np.array([[1.5]]), np.array([[0.5]]), np.array([[gain]])) == expected


@pytest.mark.parametrize(
    ("tolerances", "expected"),
    [
        ({}, 1.001),
        ({"absolute_tolerance": 2e-3}, 1),
        ({"relative_tolerance": 2e-2}, 1),
        ({"relative_tolerance": 2e-3}, 1.001),
    ],
)
def test_a_pole_within_the_tolerance_of_the_unit_circle_is_neutral(tolerances, expected):
    zeros = np.zeros((2, 1))
    assert compute_spectral_radius(np.diag([1.001, 0.9]), zeros, zeros.T, **tolerances) == expected
