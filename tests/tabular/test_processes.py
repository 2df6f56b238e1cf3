import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad

from ctrl_rl import InputError, tabular
from mdps import assert_mean, few_examples


@pytest.mark.parametrize("process", [tabular.random_walk(0.3, 0.5), tabular.ar1(2, -0.6, 0.5)])
def test_gaussian_processes_match_their_samples(process):
    paths = process.sample(1.0, 40_000, 60)
    assert_mean(paths[4], process.mean(1.0, 4))
    assert_mean((paths[4] - process.mean(1.0, 4)) ** 2, process.variance(4))
    assert quad(lambda x: process.density(x, 1.0, 4), -20, 20)[0] == pytest.approx(1)
    assert_mean((paths[4] < 2).astype(float), quad(lambda x: process.density(x, 1.0, 4), -20, 2)[0])
    discounts = 0.7 ** np.arange(60)
    assert_mean(discounts @ paths[:-1], process.value(1.0, 0.7))
    assert_mean(discounts @ paths[1:], process.value(1.0, 0.7, on_arrival=True))


def test_ar1_has_its_stationary_covariance_and_values():
    process = tabular.ar1(0, 0.5, 2)
    paths = process.sample(0, 40_000, 30)
    assert_mean(paths[-1] * paths[-3], process.stationary_covariance(2))
    assert process.value(1, 0.9) == pytest.approx(1.818, abs=1e-3)
    assert process.value(1, 0.9, on_arrival=True) == pytest.approx(0.909, abs=1e-3)


def test_an_explosive_process_has_no_stationary_covariance_or_value():
    process = tabular.ar1(0, 2, 1)
    with pytest.raises(InputError, match="persistence=2"):
        process.stationary_covariance()
    with pytest.raises(InputError, match=r"gamma·persistence=1\.8"):
        process.value(0, 0.9)


@few_examples
@given(st.floats(0, 0.95), st.floats(-1, 1))
def test_return_variances_are_quadratic_forms_of_the_covariance(gamma, correlation):
    times = np.arange(500)
    lags = np.abs(times[:, None] - times)
    covariance = 2 * correlation**lags
    discounts = gamma**times
    assert tabular.return_variance(2, gamma, correlation) == pytest.approx(discounts @ covariance @ discounts)

    expected = discounts[:7] @ covariance[:7, :7] @ discounts[:7]
    assert tabular.return_variance(2, gamma, correlation, horizon=7) == pytest.approx(expected)

    rounded = round(correlation, 2)
    expected = (2 * rounded ** lags[:7, :7]).sum()
    assert tabular.return_variance(2, 1, rounded, horizon=7) == pytest.approx(expected, abs=1e-9)

    increment_weights = np.diff(discounts, prepend=0)
    expected = increment_weights @ covariance @ increment_weights
    assert tabular.increment_return_variance(2, gamma, correlation) == pytest.approx(expected, abs=1e-8)

    gae_weights = (gamma / 2) ** times
    expected = gae_weights @ covariance @ gae_weights
    assert tabular.gae_variance(2, gamma, 0.5, correlation) == pytest.approx(expected)


def test_undiscounted_signal_to_noise_grows_with_the_horizon():
    assert tabular.return_signal_to_noise(1, 1, 1, horizon=100) == pytest.approx(100)
    assert tabular.return_signal_to_noise(1, 1, 0.9, 0.5) == pytest.approx(19 * 0.55 / 1.45)
