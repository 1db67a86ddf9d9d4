"""Correlated outputs, against a dense GP in NumPy that is built from what the model reports."""

import functools

import jax
import numpy as np
import paramax
import pytest
from local.problems import LENGTHSCALE, TEST, VARIANCE, assert_close, matern
from local.problems import X as ALL_X
from scipy import stats

import dualgp as gp
from dualgp import kernels

RNG, X = np.random.default_rng(3), ALL_X[:14]
UNITS = np.array([1.0, 30.0, 0.02])
Y = 5 + UNITS * (np.outer(np.sin(X[:, 0]), [1, -1, 0.5]) + 0.4 * RNG.normal(size=(14, 3)))
Y[RNG.random(Y.shape) < 0.3] = np.nan
DATA, SEEN = gp.Dataset(X, Y), ~np.isnan(Y).ravel()
KERNEL = kernels.Matern32(LENGTHSCALE, VARIANCE) + kernels.RBF(0.9, 1.0, active_dims=[1])
KINDS = ["exact", "neighbours", "inducing"]


def correlations(A, B):
    return matern(A, B) / VARIANCE, np.exp(-0.5 * ((A[:, 1:] - B[:, 1]) / 0.9) ** 2)


def differing(fit, **options):
    """Conditions on the rows, with a noise, a mean and loadings that differ between the outputs."""

    def run(model, train_data, verbose):
        rng, is_family = np.random.default_rng(0), hasattr(model, "inducing_inputs")
        joint = model.model if is_family else model
        nudged = jax.tree.map(
            lambda raw: raw + 0.3 * rng.normal(size=raw.shape) * (raw.size > 2), joint
        )
        nudged = nudged._replace(prior=nudged.prior._replace(jitter=1e-12))
        if is_family:
            return gp.update(model._replace(model=nudged), train_data), jax.numpy.zeros(0)
        return fit(model=nudged, train_data=train_data, num_iters=0, **options)

    return run


@functools.cache
def fitted(kind):
    options = {
        "exact": {"fit": differing(gp.fit_exact)},
        "neighbours": {"fit": differing(gp.fit_neighbours, num_neighbours=84, num_inducing=4)},
        "inducing": {"fit": differing(None), "inducing_inputs": X},
    }
    return gp.fit_outputs(kernel=KERNEL, train_data=DATA, **options[kind])[0]


class Dense:
    def __init__(self, q):
        self.between, self.means = np.array(q.covariances), np.asarray(q.means)
        noise = np.tile(paramax.unwrap(q.likelihood).obs_stddev, len(X)) ** 2
        self.noisy = (sum(self.parts(X, X)) + np.diag(noise))[np.ix_(SEEN, SEEN)]
        self.residual = (Y - self.means).ravel()[SEEN]

    def parts(self, A, B):
        return [np.kron(*each) for each in zip(correlations(A, B), self.between, strict=True)]

    def posterior(self, test, part=slice(None)):
        cross = sum(self.parts(test, X)[part])[:, SEEN]
        gain = np.linalg.solve(self.noisy, cross.T).T
        covariance = sum(self.parts(test, test)[part]) - gain @ cross.T
        return (gain @ self.residual).reshape(-1, 3), covariance.reshape(len(test), 3, -1, 3)


def standardised(mean, variance):
    return mean / UNITS, variance / UNITS**2


@pytest.mark.parametrize("kind", KINDS)
def test_means_and_covariances_between_outputs(kind):
    dense, units = Dense(q := fitted(kind)), np.outer(UNITS, UNITS)
    mean, covariance = dense.posterior(TEST)
    expected = standardised(mean + dense.means, np.einsum("ipip->ip", covariance))
    assert_close(standardised(*q.marginals(TEST)), expected)
    assert_close([q(TEST).covariance() / units[:, None]], [covariance / units[:, None]])
    assert_close([q.output_covariance(TEST) / units], [np.einsum("ipir->ipr", covariance) / units])


@pytest.mark.parametrize("kind", KINDS)
def test_evidence_and_left_out_values(kind):
    dense = Dense(q := fitted(kind))
    inverse, found = np.linalg.inv(dense.noisy), gp.leave_one_out(q, DATA)
    errors = (Y - found.mean).ravel()[SEEN] * inverse.diagonal() ** 0.5
    assert_close([errors], [inverse @ dense.residual / inverse.diagonal() ** 0.5], atol=1e-7)
    np.testing.assert_allclose(np.ravel(found.variance)[SEEN], 1 / inverse.diagonal(), rtol=1e-7)
    evidence = stats.multivariate_normal.logpdf(dense.residual, cov=dense.noisy)
    assert gp.summary(q, DATA).rows["log evidence"].value == pytest.approx(evidence, abs=1e-6)


def test_the_rest_of_the_interface(tmp_path):
    """A central difference of step 1e-5 is good to 1e-8, and 4,000 draws' correlations to 0.08."""
    gp.save(tmp_path / "q", fitted("exact"))
    dense = Dense(q := gp.load(tmp_path / "q").condition())
    mean, covariance = dense.posterior(TEST, slice(1, 2))
    expected = standardised(mean, np.einsum("ipip->ip", covariance))
    assert_close(standardised(*q.components(TEST)[1]), expected)
    ahead, behind = (dense.posterior(TEST + np.array([0, step]))[0] for step in (1e-5, -1e-5))
    assert_close([q.gradients(TEST)[0][:, 1] / UNITS], [(ahead - behind) / 2e-5 / UNITS], 1e-7)
    mean, covariance = dense.posterior(TEST)
    covariance, latent = covariance.reshape(21, 21), q(TEST)
    sizes = np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))
    key = jax.random.key(0)
    for draws in latent.sample(key, 4000), q.sample_functions(key, 4000, num_features=8192)(TEST):
        assert_close([np.cov(draws.reshape(-1, 21).T) / sizes], [covariance / sizes], atol=0.12)
    log_prob = stats.multivariate_normal.logpdf(mean.ravel(), cov=covariance)
    assert latent.log_prob(2 * mean + dense.means) == pytest.approx(log_prob, rel=1e-5)


def test_updating_in_two_parts_is_one_fit():
    q, new = fitted("inducing"), gp.Dataset(TEST[:2], [[1.0, np.nan, 5.0], [np.nan, 9.0, 5.1]])
    parts = (gp.Dataset(new.X[i : i + 1], new.y[i : i + 1]) for i in (0, 1))
    whole, split = gp.update(q, new), functools.reduce(gp.update, parts, q)
    assert_close(standardised(*whole.marginals(TEST)), standardised(*split.marginals(TEST)))
    assert (whole.marginals(TEST)[1][:2] < q.marginals(TEST)[1][:2]).all()


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (Y[:, :2] * [1, np.nan], "Output 1 of y has fewer than two"),
        (X * [0, 1], "Output 0 of y never varies"),
        (X[:, 0], "two or more columns"),
    ],
)
def test_bad_outputs_are_named(y, message):
    with pytest.raises(ValueError, match=message):
        gp.fit_outputs(kernel=KERNEL, train_data=gp.Dataset(X, y))


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("kind", KINDS)
def test_outputs_fill_each_others_gaps_and_learn_their_own_noise(kind):
    """Without sharing, the error in the gap would be the function's own deviation of 0.7.

    A noise level from 200 rows has a standard error of 5%.
    """
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 20, 900 if kind == "neighbours" else 300)
    f, noise = np.outer(np.sin(x + np.sin(x / 3)), [1, -1, 1]), np.array([0.05, 0.2, 0.1])
    y = 7 + UNITS * (f + noise * rng.normal(size=f.shape))
    y[(is_gap := (x > 8) & (x < 14)), 1] = np.nan
    Z = np.linspace(0, 20, 24) if kind == "inducing" else None
    data = gp.Dataset(x, y)
    q, _ = gp.fit_outputs(
        kernel=kernels.Matern52(), train_data=data, inducing_inputs=Z, verbose=False
    )
    assert isinstance(q.stacked, gp.row_posteriors.NeighbourPosterior) == (kind == "neighbours")
    errors = (q.marginals(x[is_gap])[0][:, 1] - 7) / UNITS[1] - f[is_gap, 1]
    assert np.sqrt(np.mean(errors**2)) < 0.1
    np.testing.assert_allclose(paramax.unwrap(q.likelihood).obs_stddev, UNITS * noise, rtol=0.2)
    if Z is not None:
        assert paramax.unwrap(q.stacked.inducing_inputs)[:, 1].tolist() == [0, 1, 2] * 24
