import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from dualgp.likelihoods import quadrature
from dualgp.likelihoods.quadrature import Bend

seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@jax.jit
def quartic(mean, variance, location, width):
    return quadrature.expectation(lambda f: f**4, mean, variance, Bend(location, width, 48))


@seeded
@given(st.floats(-5, 5), st.floats(0, 100), st.floats(-100, 100), st.floats(0.1, 100))
def test_a_misplaced_bend_does_no_harm(mean, variance, location, width):
    used = max(variance, 1e-13 * width**2)  # The rule's floor, which keeps its derivatives finite.
    exact = mean**4 + 6 * mean**2 * used + 3 * used**2
    assert quartic(mean, variance, location, width) == pytest.approx(exact, rel=1e-6, abs=1e-12)


@jax.jit
def absolute(mean, variance):
    return quadrature.expectation(jnp.abs, mean, variance, Bend(17.0))


@seeded
@given(st.floats(-5, 5), st.floats(1e-2, 1e2))
def test_subdivision_finds_a_kink_it_was_not_told_about(mean, stddev):
    exact = stats.foldnorm.mean(abs(mean) / stddev, scale=stddev)
    assert absolute(mean, stddev**2) == pytest.approx(exact, rel=1e-8)


@jax.jit
def gaussian_product(y, variance, noise):
    def log_density(f):
        return jax.scipy.stats.norm.logpdf(y, f, noise)

    return quadrature.log_expectation(log_density, jnp.zeros(()), variance, Bend(0.0))


@seeded
@given(st.floats(-1e3, 1e3), st.floats(-6, 4), st.floats(-4, 2))
def test_a_narrow_peak_is_found_however_far_out(y, log_variance, log_noise):
    variance, noise = 10**log_variance, 10**log_noise
    exact = stats.norm.logpdf(y, 0, np.sqrt(variance + noise**2))
    assert gaussian_product(y, variance, noise) == pytest.approx(exact, rel=1e-9, abs=1e-8)


@pytest.mark.parametrize(("dimension", "tolerance"), [(2, 1e-12), (5, 1e-6), (9, 2e-3)])
def test_cubature_gives_a_lognormal_mean(dimension, tolerance):
    mean, variance = np.linspace(-1, 1, dimension), np.linspace(0, 0.2, dimension)
    f, weights = jax.jit(quadrature.cubature)(mean, variance)
    found = np.asarray(weights) @ np.exp(np.asarray(f).sum(axis=1))
    assert found == pytest.approx(np.exp(mean.sum() + variance.sum() / 2), rel=tolerance)
