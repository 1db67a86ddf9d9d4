"""Components, slopes, coefficients, effects and scores, against a dense GP in NumPy.

Each model is made exact: every row is a neighbour, or an inducing input with a jitter of 1e-12.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from local.problems import LENGTHSCALE, NOISE, TEST, VARIANCE, N, X, Y, assert_close, given, matern
from scipy import stats

import dualgp as gp
from dualgp import kernels
from dualgp.parameters import Real

WEIGHTS, SLOPES, BIAS = 1.0 + np.arange(N) % 3, np.array([0.3, -0.2]), 0.4
DATA = gp.Dataset(X, Y + X[:, 0] ** 2, weights=WEIGHTS, offset=X[:, 0] ** 2)
KERNEL = kernels.Matern32(LENGTHSCALE, VARIANCE) + kernels.RBF(0.9, 0.6, active_dims=[1])
KINDS = ["exact", "neighbours", "inducing"]


def rbf(A, B):
    return 0.6 * np.exp(-0.5 * ((A[:, 1:] - B[:, 1]) / 0.9) ** 2)


def whole(A, B):
    return matern(A, B) + rbf(A, B)


NOISY = whole(X, X) + np.diag(NOISE**2 / WEIGHTS)
RESIDUAL = Y - X @ SLOPES - BIAS


def posterior(cross, variance):
    gain = np.linalg.solve(NOISY, cross.T).T
    return gain @ RESIDUAL, variance - np.sum(gain * cross, axis=1)


def joint(kernel=KERNEL, mean=None, likelihood=None):
    prior = gp.gps.Prior(kernel, mean or gp.mean_functions.Linear(SLOPES, BIAS), jitter=1e-12)
    return prior * (likelihood or gp.likelihoods.Gaussian(NOISE))


def conditioned(kind, model, data=DATA):
    if kind == "inducing":
        return gp.update(gp.variational_families.DualVariationalGaussian(model, data.X), data)
    if kind == "exact":
        return given(gp.fit_exact, data, model)
    return given(gp.fit_neighbours, data, model, num_neighbours=N, num_inducing=5)


@functools.cache
def fitted(kind):
    return conditioned(kind, joint())


@pytest.mark.parametrize("kind", KINDS)
def test_components(kind):
    found = fitted(kind).components(TEST)
    for own, kernel, variance in zip(found, (matern, rbf), (VARIANCE, 0.6), strict=True):
        assert_close(own, posterior(kernel(TEST, X), variance))


def test_no_rows_still_have_components():
    assert np.shape(fitted("exact").components(TEST[:0])) == (2, 2, 0)


@pytest.mark.parametrize("kind", KINDS)
def test_slopes(kind):
    gaps = TEST[:, None] - X
    r = np.sqrt(3 * np.sum((gaps / LENGTHSCALE) ** 2, axis=-1))
    cross = -3 * VARIANCE * np.exp(-r)[..., None] * gaps / LENGTHSCALE**2
    cross[..., 1] -= rbf(TEST, X) * gaps[..., 1] / 0.9**2
    prior = 3 * VARIANCE / LENGTHSCALE**2 + [0, 0.6 / 0.9**2]
    mean, variance = np.stack([posterior(cross[..., d], prior[d]) for d in (0, 1)], axis=-1)
    assert_close(fitted(kind).gradients(TEST), (mean + SLOPES, variance))


@pytest.mark.parametrize("size", [0, 2])
def test_with_few_neighbours_they_still_agree_with_the_mean(size):
    y = np.c_[Y, np.where(X[:, 0] > 1, np.nan, -Y)]
    model = joint(likelihood=gp.likelihoods.Gaussian([0.3, 0.5], 2))
    q = given(gp.fit_neighbours, gp.Dataset(X, y), model, num_neighbours=size, num_inducing=4)
    mean, slope = jax.jvp(lambda X: q.marginals(X)[0], (TEST,), (np.tile([0.0, 1.0], (7, 1)),))
    total = sum(own for own, _ in q.components(TEST)) + (TEST @ SLOPES + BIAS)[:, None]
    assert_close((total, q.gradients(TEST)[0][:, 1]), (mean, slope))


class Laplacian(kernels.AbstractKernel):
    def __call__(self, x1, x2):
        return jnp.exp(-jnp.abs(x1 - x2).sum())


def at_prior(kernel):
    return gp.variational_families.DualVariationalGaussian(joint(kernel), TEST)


@pytest.mark.parametrize(
    "rough", [kernels.Matern12(1e3, 1e-2), kernels.White(1e-6), Laplacian()], ids=type
)
def test_a_kernel_with_no_derivative_refuses_slopes(rough):
    q = at_prior(kernels.RBF() + kernels.Sum([rough], active_dims=[1]))
    with pytest.raises(ValueError, match="has none along column"):
        q.gradients(TEST)


def test_slopes_are_refused_under_jit_too():
    with pytest.raises(eqx.EquinoxRuntimeError, match="has none"):
        eqx.filter_jit(lambda q: q.gradients(TEST))(at_prior(kernels.Matern12()))


def test_the_prior_slope_of_a_product_with_levels():
    periodic = kernels.Periodic(0.5, 2.0, 3e-4, active_dims=[0])
    mean, variance = at_prior(periodic * kernels.Categorical(active_dims=[1])).gradients(TEST)
    np.testing.assert_allclose(variance, np.tile([2 * (np.pi / 3e-4 / 0.5) ** 2, 0], (7, 1)), 1e-6)
    np.testing.assert_allclose(mean, np.tile(SLOPES, (7, 1)), atol=1e-8)


def least_squares(design, target, precision=0.0):
    solved = np.linalg.solve(NOISY, design)
    covariance = np.linalg.inv(design.T @ solved + np.diag(precision * np.ones(design.shape[1])))
    return covariance @ solved.T @ target, covariance


@pytest.mark.parametrize("kind", KINDS)
def test_coefficients_are_generalised_least_squares(kind):
    values, covariance = least_squares(np.c_[X, np.ones(N)], Y)
    found = gp.coefficients(fitted(kind), DATA)
    assert_close(found, (values[:2], covariance[:2, :2]))
    assert_close((found.bias, found.bias_stddev), (values[2], covariance[2, 2] ** 0.5))


def test_coefficients_take_priors_and_leave_what_is_frozen():
    line = gp.mean_functions.Linear(Real(SLOPES, prior=gp.priors.Normal(0.0, 0.2)), BIAS)
    q = conditioned("exact", joint(mean=gp.freeze(line, lambda line: line.bias)))
    found = gp.coefficients(q, DATA)
    assert_close(found, least_squares(X, Y - BIAS, 25.0))
    assert (found.bias, found.bias_stddev) == (BIAS, 0)


def test_with_next_to_no_kernel_they_are_those_of_a_poisson_regression():
    """A kernel variance of 1e-10 moves them by less than 1e-6."""
    design, counts = np.c_[X, np.ones(N)], np.random.default_rng(1).poisson(np.exp(X @ SLOPES + 2))
    values = np.array([0.0, 0.0, 2.0])
    for _ in range(30):
        rates = np.exp(design @ values)
        covariance = np.linalg.inv(design.T * rates @ design)
        values += covariance @ design.T @ (counts - rates)
    line, data = gp.mean_functions.Linear(values[:2], values[2]), gp.Dataset(X, counts)
    model = joint(kernels.Matern32(1.0, 1e-10), line, gp.likelihoods.Poisson())
    for kind in KINDS:
        found = gp.coefficients(conditioned(kind, model, data), data)
        assert_close(found, (values[:2], covariance[:2, :2]), atol=1e-6)


def test_coefficients_name_what_they_cannot_do():
    data = gp.Dataset(np.c_[X[:, 0], 2 * X[:, 0] + 1], Y, weights=WEIGHTS, offset=Y)
    with pytest.raises(ValueError, match=r"\[0, 1\] cannot be told apart"):
        gp.coefficients(conditioned("exact", joint(), data), data)
    with pytest.raises(ValueError, match="rows that q was fitted to"):
        gp.coefficients(fitted("exact"), data)
    with pytest.raises(TypeError, match="needs a Linear mean"):
        gp.coefficients(at_prior(KERNEL)._replace(model=joint(mean=gp.mean_functions.Zero())), data)


@pytest.mark.parametrize("kind", KINDS)
def test_a_summary_has_the_evidence_and_the_left_out_density(kind):
    data, noisy = gp.Dataset(X, Y), whole(X, X) + NOISE**2 * np.eye(N)
    q, inverse = conditioned(kind, joint(), data), np.linalg.inv(noisy)
    rows = gp.summary(q, data).rows
    evidence = stats.multivariate_normal.logpdf(RESIDUAL, cov=noisy)
    left_out = stats.norm.logpdf(
        inverse @ RESIDUAL / inverse.diagonal(), 0, inverse.diagonal() ** -0.5
    )
    assert rows["log evidence"].value == pytest.approx(evidence, abs=1e-7)
    assert rows["left-out log density"].value == pytest.approx(left_out.mean(), abs=1e-7)
    alone = gp.summary(q).rows["log evidence"].value
    assert alone == ("needs the training data" if kind == "inducing" else pytest.approx(evidence))


@pytest.mark.parametrize("kind", KINDS)
def test_an_effect_is_the_average_change_over_the_rows(kind):
    """The band of a neighbour model is from 256 draws and as many features, so good to 25%."""
    rows, grid = np.c_[np.repeat([-1, 0, 1.5], 16), np.linspace(-2, 2, 48)], [-1, 0, 1.5]
    points = np.r_[rows, np.c_[np.repeat(grid, 48), np.tile(rows[:, 1], 3)]]
    contrasts = np.c_[-np.ones(3), np.eye(3)].repeat(48, axis=1) / 48
    prior = np.diag(contrasts @ whole(points, points) @ contrasts.T)
    mean, variance = posterior(contrasts @ whole(points, X), prior)
    found = gp.effect(fitted(kind), rows, 0)
    assert_close((found.values, found.mean), (grid, mean + contrasts @ points @ SLOPES))
    np.testing.assert_allclose(found.stddev, variance**0.5, 0.25 if kind == "neighbours" else 1e-6)


def test_importance_is_each_columns_share_of_the_variance():
    """A mean of 512 squares has a relative error of about 6%."""
    line = gp.mean_functions.Linear([1.0, 0.0, -2.0])
    rows = np.random.default_rng(0).normal(size=(2000, 3))
    q = gp.variational_families.DualVariationalGaussian(joint(kernels.RBF(), line), rows[:2])
    found = gp.importance(q, rows)
    assert list(found) == [2, 0, 1] and found == gp.importance(q, rows[::-1])
    assert list(found.values()) == pytest.approx([0.8, 0.2, 0.0], rel=0.25)
    counts = np.arange(2000) % 3
    weighted = gp.importance(q, gp.Dataset(rows, counts, weights=counts))
    assert weighted == gp.importance(q, rows.repeat(counts, axis=0))
