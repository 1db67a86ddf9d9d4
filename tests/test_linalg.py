"""Factors and products against NumPy and SciPy, at sizes that take each route.

Inversion is by halves from 384 rows and by quarters from 768, and products have up to four panels.
"""

import jax
import numpy as np
import pytest
from scipy.linalg import solve_triangular

from dualgp._numerics import linalg, small_factors

SIZES = [5, 384, 401, 800]


def random(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def positive_definite(count, size):
    """Its eigenvalues are from 1 to about 5, so no step here magnifies rounding."""
    root = random(count, size, size)
    return np.eye(size) + root @ root.mT / size


def inverse_of(lower):
    return np.stack([solve_triangular(each, np.eye(len(each)), lower=True) for each in lower])


def assert_close(found, expected, tolerance=1e-12):
    """The default is the rounding of a sum of 800 terms, 800 eps, times that condition number."""
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(("count", "size"), [(3, 5), (1, 384), (2, 401), (1, 800)])
def test_the_factor_its_inverse_and_their_derivatives(count, size):
    matrix, right = positive_definite(count, size), random(count, size, 3)
    change = random(count, size, size, seed=1) / size**0.5
    change = change + change.mT

    def results(matrix):
        factor = linalg.cholesky(matrix)
        solved = factor.solve(jax.device_put(right)), factor.solve_upper(jax.device_put(right))
        return factor.lower, factor.inverse, linalg.invert_lower(factor.lower), *solved

    def expected(matrix):
        inverse = inverse_of(lower := np.linalg.cholesky(matrix))
        return lower, inverse, inverse, inverse @ right, inverse.mT @ right

    values, slopes = jax.jit(lambda a, b: jax.jvp(results, (a,), (b,)))(matrix, change)
    step = 1e-5  # A central difference errs by about step² + 1e-15 / step, or 2e-10.
    oracle = (expected(matrix + k * step * change) for k in (0, 1, -1))
    for value, slope, at, above, below in zip(values, slopes, *oracle, strict=True):
        assert_close(value, at)
        assert_close(slope, (above - below) / (2 * step), 1e-8)


def test_a_matrix_that_fails_only_in_its_second_half_gives_nan():
    matrix = positive_definite(1, 384)
    matrix[0, -1, -1] = -1.0
    assert np.isnan(linalg.cholesky(jax.device_put(matrix)).inverse[0, -1]).all()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("counts", [(1, 1), (1, 2), (2, 1), (2, 2)], ids=str)
def test_products_that_skip_zeros_or_one_triangle(size, counts):
    square, right = random(counts[0], size, size), random(counts[1], size, 7, seed=1)
    shared = random(1, size, 7)
    left, other = (shared * random(count, 1, 7, seed=count) for count in counts)

    @jax.jit
    def products(lower, upper, right, left, other):
        triangular = linalg.lower_matmul(lower, right), linalg.upper_matmul(upper, right)
        return *triangular, linalg.symmetric_matmul(left, other)

    lower, upper = np.tril(square), np.triu(square)
    expected = lower @ right, upper @ right, left @ other.mT
    for found, wanted in zip(products(lower, upper, right, left, other), expected, strict=True):
        assert_close(found, wanted)


@pytest.mark.parametrize("count", [1, 3, 33])
def test_undoing_a_broadcast_sums_every_latent(count):
    array = jax.device_put(random(count, 2, 2))
    assert_close(linalg.sum_to(array, 1), np.sum(np.asarray(array), 0, keepdims=True))
    assert_close(linalg.sum_to(array, count), array)


@pytest.mark.parametrize("size", [1, 2, 25, 33])
def test_many_small_factors(size):
    """Rows of sizes from 1e-6 to 1e6 only rescale the factor, so they must cost no accuracy."""
    matrices, units = positive_definite(7, size), np.logspace(6, -6, size)[:, None]
    expected, scaled = inverse_of(np.linalg.cholesky(matrices)).mT, units * matrices * units.T
    assert_close(units * jax.jit(small_factors.inverse_factors)(scaled), expected)
    assert_close(units.T * jax.jit(small_factors.last_of_inverse)(scaled), expected[..., -1])
    assert np.isnan(jax.jit(small_factors.last_of_inverse)(-matrices)).all()
