"""Conditions that are added to a proof through the protocol alone."""

import math

import numpy as np
import pytest

from ctrl_rl import System
from ctrl_rl.verification.conditions.base import Condition
from ctrl_rl.verification.frame import make_whitened_frame
from ctrl_rl.verification.loop import trace_loop
from ctrl_rl.verification.neighborhood import NeighborhoodError
from ctrl_rl.verification.prover import prove_region

P = np.array([[2.0, 0.5], [0.5, 1.0]])
NORMAL = np.array([1.0, -2.0])


class HalfSpace(Condition):
    """The state constraint NORMAL·x < offset."""

    failure_message = "the half-space constraint is violated"
    requires_continuous_value = False

    def __init__(self, offset):
        self.offset = offset

    def make_frame(self, loop, neighborhood):
        return make_whitened_frame(loop, neighborhood.whitening)

    def build_residual(self, loop):
        return loop.tape.sum(zip(NORMAL, loop.tape.inputs, strict=True), -self.offset)

    def prove_locally(self, loop, neighborhood):
        return None


class SpeedLimit(HalfSpace):
    """The constraint |dx/dt|² < offset, which reads the closed loop."""

    def build_residual(self, loop):
        return loop.tape.scale(1, loop.tape.dot(loop.drift, loop.drift), -self.offset)


class FailingLocalProof(HalfSpace):
    def prove_locally(self, loop, neighborhood):
        raise NeighborhoodError("the local proof fails", is_certain=True)


def compute_tangent_level(offset):
    """Return the minimum of xᵀPx on the line NORMAL·x = offset."""
    return offset**2 / (NORMAL @ np.linalg.solve(P, NORMAL))


@pytest.fixture(scope="module")
def loop():
    """ẋ = −3x with V = xᵀPx. Without a further condition, the region is the whole domain."""
    system = System(dynamics=lambda x: -3 * x, state_bounds=([-2, -2], [2, 2]))
    return trace_loop(system, lambda x: (x @ x.new_tensor(P) * x).sum(-1), None)


@pytest.mark.parametrize("offset", [2.5, 0.01], ids=["far", "inside the local proof's neighborhood"])
def test_an_extra_condition_limits_the_level_to_its_known_value(loop, offset):
    certificate = prove_region(loop, extra_conditions=[HalfSpace(offset)])
    expected_level = compute_tangent_level(offset)
    assert certificate.proven
    assert (1 - 1e-5) * expected_level < certificate.level < expected_level
    assert certificate.reason.startswith(HalfSpace.failure_message)
    assert NORMAL @ certificate.counterexample >= offset
    ellipse_area = math.pi * expected_level / math.sqrt(np.linalg.det(P))
    assert 0.999 * ellipse_area < certificate.volume < ellipse_area


def test_the_most_restrictive_condition_sets_the_level(loop):
    assert prove_region(loop).volume == pytest.approx(16, rel=1e-3)
    certificate = prove_region(loop, extra_conditions=[HalfSpace(2.5), SpeedLimit(1.0)])
    expected_level = np.linalg.eigvalsh(P)[0] / 9
    assert (1 - 1e-5) * expected_level < certificate.level < expected_level


@pytest.mark.parametrize(("factor", "status"), [(0.999, "proven"), (1.001, "refuted")])
def test_a_requested_level_is_decided_by_an_extra_condition(loop, factor, status):
    level = factor * compute_tangent_level(1.0)
    assert prove_region(loop, level, extra_conditions=[HalfSpace(1.0)]).status == status


@pytest.mark.parametrize("condition", [HalfSpace(-0.1), FailingLocalProof(1.0)])
def test_a_condition_that_fails_at_the_equilibrium_refutes_every_level(loop, condition):
    certificate = prove_region(loop, timeout_seconds=10, extra_conditions=[condition])
    assert (certificate.status, certificate.level, certificate.volume) == ("refuted", 0, 0)
