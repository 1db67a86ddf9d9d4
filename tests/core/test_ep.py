"""Sparse power EP against closed forms, dense EP, variational inference and the reference."""

import equinox as eqx
import numpy as np
import paramax
import pytest
from dense import Dual, fixed, gap, log_normal
from scipy import optimize, stats
from sine_problem import GRID, X, Y, assert_marginals, build, rbf, titsias, whitened

import dualgp as gp
from dualgp.reference import ep_logit

COARSE = np.linspace(-3, 3, 7)
DATA = gp.Dataset(X, Y)
FEW = X[::10]
LABELS = np.random.default_rng(2).random(50) < stats.norm.cdf(2 * np.sin(2 * FEW))


def ep(q, data, power=0.5, **options):
    return gp.fit_ep(model=q, train_data=data, power=power, verbose=False, **options)


def gaussian_energy(power, variance=1.0, noise=0.01):
    nystrom = variance * whitened(X, COARSE).T @ whitened(X, COARSE)
    residual = variance - np.diag(nystrom)
    penalty = (1 - power) / (2 * power) * np.log1p(power * residual / noise).sum()
    return log_normal(Y, nystrom + np.diag(power * residual + noise)) - penalty, residual


@pytest.mark.parametrize("power", [0.5, 1.0])
def test_gaussian_noise_has_a_closed_form(power):
    q, history = ep(fixed(build(Z=COARSE)), DATA, power)
    energy, residual = gaussian_energy(power)
    assert type(q) is Dual
    assert -history[-1] == pytest.approx(energy, abs=1e-8)
    expected = titsias(GRID, precision=1 / (power * residual + 0.01), Z=COARSE)
    assert_marginals(q.marginals(GRID), *expected)


def test_free_parameters_maximise_the_energy_and_frozen_ones_stay(in_chunks_of):
    in_chunks_of(128)
    start = gp.freeze(
        build(Z=COARSE), lambda q: (q.inducing_inputs, q.model.prior.kernel.lengthscale)
    )
    q, history = ep(start, DATA, tolerance=1e-9)
    best = optimize.minimize(lambda p: -gaussian_energy(0.5, *np.exp(p))[0], [0.0, -4.0])
    assert history[-1] == pytest.approx(best.fun, abs=1e-5)
    model = paramax.unwrap(q).model
    found = [model.prior.kernel.variance, model.likelihood.obs_stddev**2]
    np.testing.assert_allclose(np.log(found), best.x, atol=1e-3)
    assert eqx.tree_equal(q.inducing_inputs, start.inducing_inputs)
    assert eqx.tree_equal(q.model.prior.kernel.lengthscale, start.model.prior.kernel.lengthscale)


def probit(Z=FEW):
    return fixed(build(gp.likelihoods.Bernoulli(), Z=Z, jitter=1e-9)), gp.Dataset(FEW, LABELS)


def test_a_small_power_is_variational_inference():
    start, data = probit(np.linspace(-3, 0, 50))
    q, history = ep(start, data, 1e-5)
    expected, losses = gp.fit_lbfgs(model=start, train_data=data, verbose=False)
    assert history[-1] == pytest.approx(float(losses[-1]), abs=1e-3)
    assert gap(q.marginals(GRID), expected.marginals(GRID)) < 1e-4


def test_inducing_inputs_at_the_data_give_dense_ep():
    """Rasmussen and Williams (2006), section 3.6."""
    K, sign = rbf(FEW, FEW), 2 * LABELS - 1
    shift, precision = np.zeros((2, 50))
    for i in np.tile(np.arange(50), 20):
        covariance = np.linalg.solve(np.eye(50) + K * precision, K)
        variance = 1 / (1 / covariance[i, i] - precision[i])
        mean = variance * (covariance[i] @ shift / covariance[i, i] - shift[i])
        z = sign[i] * mean / np.sqrt(1 + variance)
        ratio = stats.norm.pdf(z) / stats.norm.cdf(z)
        tilted_mean = mean + sign[i] * variance * ratio / np.sqrt(1 + variance)
        tilted_variance = variance - variance**2 * ratio * (z + ratio) / (1 + variance)
        precision[i] = 1 / tilted_variance - 1 / variance
        shift[i] = tilted_mean / tilted_variance - mean / variance
    q, _ = ep(*probit(), power=1.0)
    assert_marginals(q.marginals(FEW), covariance @ shift, covariance, atol=1e-6)


@pytest.mark.parametrize("trials", [10, 5000])
def test_a_linear_kernel_gives_the_reference_logistic_regression(trials):
    successes = np.array([3, 4, 4, 6, 6, 7, 7]) * trials // 10
    design = np.c_[np.ones(7), np.arange(7)]
    expected = ep_logit(successes, trials, design, prior_covariance=4.0, tol=1e-10)
    # With the unit vectors as inducing inputs, u is the vector of coefficients.
    kernel = gp.kernels.Linear(variance=4.0)
    start = fixed(build(gp.likelihoods.Binomial(), kernel=kernel, Z=np.eye(2), jitter=1e-12))
    q, _ = ep(start, gp.Dataset(design, np.c_[successes, np.full(7, trials)]), 1.0)
    mean, covariance = q.moments()
    np.testing.assert_allclose(mean[:, 0], expected.mean, rtol=1e-5)
    np.testing.assert_allclose(covariance, expected.covariance, rtol=1e-5)


def test_huge_counts_from_a_zero_mean():
    counts = np.random.default_rng(0).poisson(1e4 * np.exp(np.sin(2 * X) / 2))
    q, _ = ep(build(gp.likelihoods.Poisson(), Z=np.linspace(-3, 3, 20)), gp.Dataset(X, counts))
    assert np.abs(q.marginals(X)[0] - np.log(1e4) - np.sin(2 * X) / 2).mean() < 0.003


@pytest.mark.parametrize("power", [0.5, 1.0])
def test_outliers_leave_every_cavity_proper(power):
    start = build(gp.likelihoods.StudentT(4, 0.1), Z=np.linspace(-3, 3, 20))
    q, history = ep(start, gp.Dataset(X, Y + 5 * (np.arange(500) % 10 == 0)), power)
    assert np.isfinite(history).all()
    assert np.abs(q.marginals(X)[0] - np.sin(2 * X)).mean() < 0.03


def test_a_weight_of_two_is_two_rows():
    start, _ = probit()
    weights = np.tile([2, 0], 25)
    weighted = ep(start, gp.Dataset(FEW, LABELS, weights=weights), 1.0)
    repeated = ep(start, gp.Dataset(FEW.repeat(weights), LABELS.repeat(weights)), 1.0)
    assert gap(*((q.marginals(GRID), history[-1]) for q, history in (weighted, repeated))) < 1e-6
