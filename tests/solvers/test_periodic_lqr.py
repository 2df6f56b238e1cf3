"""The periodic Riccati recursion and the regression, against closed forms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag, solve_discrete_are

from ctrl_rl.solvers.periodic_lqr.models import PeriodicModel, Regression
from ctrl_rl.solvers.periodic_lqr.riccati import improve_gains, solve_riccati

STATE_SIZE = 3
INPUT_SIZE = 2
SIZE = STATE_SIZE + INPUT_SIZE
NEXT_PHASES = np.array([0, 2, 3, 1])
PHASE_COUNT = len(NEXT_PHASES)
DISCOUNT = 0.97


def sample_problem(random):
    """Return [A B] and the matrix of the cost's residual, for each phase."""
    return 0.7 * random.normal(size=(PHASE_COUNT, STATE_SIZE, SIZE)), random.normal(
        size=(PHASE_COUNT, 9, SIZE)
    )


@given(st.integers(0, 2**32))
def test_the_recursion_solves_the_riccati_equation_of_the_lifted_system(seed):
    dynamics, residuals = sample_problem(np.random.default_rng(seed))
    cost = residuals.mT @ residuals
    shift = np.sqrt(DISCOUNT) * np.kron(np.eye(PHASE_COUNT)[:, NEXT_PHASES], np.eye(STATE_SIZE))
    x = slice(STATE_SIZE)
    u = slice(STATE_SIZE, None)
    expected = solve_discrete_are(
        shift @ block_diag(*dynamics[..., x]),
        shift @ block_diag(*dynamics[..., u]),
        block_diag(*cost[:, x, x]),
        block_diag(*cost[:, u, u]),
        s=block_diag(*cost[:, x, u]),
    )
    P, K = solve_riccati(dynamics, cost, NEXT_PHASES, DISCOUNT)
    assert block_diag(*P) == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert solve_riccati(dynamics, cost, NEXT_PHASES, DISCOUNT, K)[0] == pytest.approx(P, rel=1e-4)


def test_the_regression_recovers_a_periodic_linear_system_and_ignores_samples_of_weight_zero():
    random = np.random.default_rng(0)
    dynamics, residuals = sample_problem(random)
    phases = random.integers(PHASE_COUNT - 1, size=600)
    regressors = random.normal(size=(len(phases), SIZE))
    outputs = (np.concatenate([dynamics, residuals], 1)[phases] @ regressors[..., None])[..., 0]
    regression = Regression(PHASE_COUNT, STATE_SIZE, reference_size=1)
    regression.add_samples(phases, regressors, outputs, random.uniform(0.5, 1, len(phases)))
    regression.add_samples(phases, regressors, -outputs, np.zeros(len(phases)))
    model = regression.fit()
    assert model.is_fitted.tolist() == [True, True, True, False]
    assert model.dynamics[:3, :-1] == pytest.approx(dynamics[:3, :-1], abs=1e-3)
    assert (model.dynamics[:, -1] == np.eye(SIZE)[STATE_SIZE - 1]).all()
    assert model.cost[:3] == pytest.approx((residuals.mT @ residuals)[:3], abs=1e-2)


@pytest.mark.parametrize("limit", [1e-3, 1e-2, 1e-1])
def test_an_improvement_lowers_the_cost_within_the_trust_region(limit):
    dynamics, residuals = sample_problem(np.random.default_rng(1))
    dynamics *= 0.5
    moments = np.tile(np.eye(SIZE), (PHASE_COUNT, 1, 1))
    model = PeriodicModel(dynamics, residuals.mT @ residuals, moments, np.ones(PHASE_COUNT, bool))
    gains = np.zeros((PHASE_COUNT, INPUT_SIZE, STATE_SIZE))
    improved = improve_gains(model, gains, NEXT_PHASES, DISCOUNT, 1, 0.0, limit)
    before, after = (
        solve_riccati(dynamics, model.cost, NEXT_PHASES, DISCOUNT, K)[0] for K in (gains, improved)
    )
    assert 0.7 * limit < np.square(improved).sum((1, 2)).mean() <= limit
    assert np.linalg.eigvalsh(before - after).min() > 0
