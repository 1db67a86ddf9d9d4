import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from likelihoods import oracles
from scipy import special, stats
from scipy.special import expit, ndtr

from dualgp import likelihoods as lk
from dualgp.distributions import Marginals

MEAN = np.array([0.3, -2.0, 1.5, 0.0, 4.0])
VARIANCE = np.array([0.5, 1e-3, 0.0, 4.0, 0.05])
TRIALS = np.array([10, 5000, 1, 200, 0])
NUM_DRAWS = 4000


class Labels:
    """The part of a SciPy distribution that these tests use, for cumulative class chances."""

    def __init__(self, cumulative):
        self.cumulative = np.stack([0 * cumulative[0], *cumulative], axis=-1)
        self.probs, self.labels = np.diff(self.cumulative), np.arange(len(cumulative))

    def cdf(self, y):
        return self.cumulative[:, np.arange(len(y)), y.astype(int) + 1]

    def pmf(self, y):
        return self.cdf(y) - self.cdf(y - 1)

    def mean(self):
        return self.probs @ self.labels

    def var(self):
        return self.probs @ self.labels**2 - self.mean() ** 2


# Each likelihood, and the distribution of y given f.
MODELS = {
    "gaussian": (lk.Gaussian(0.3), lambda f: stats.norm(f, 0.3)),
    "probit": (lk.Bernoulli("probit", 0.01), lambda f: Labels([0.01 + 0.98 * ndtr(-f), f * 0 + 1])),
    "logit": (lk.Bernoulli("logit"), lambda f: Labels([expit(-f), f * 0 + 1])),
    "ordinal": (
        lk.Ordinal(4, -1.0, [0.5, 3.0]),
        lambda f: Labels([expit(cut - f) for cut in (-1, -0.5, 2.5, np.inf)]),
    ),
    "binomial logit": (lk.Binomial(), lambda f: stats.binom(TRIALS, expit(f))),
    "binomial probit": (lk.Binomial("probit"), lambda f: stats.binom(TRIALS, ndtr(f) + 1e-100)),
    "poisson": (lk.Poisson(), lambda f: stats.poisson(np.exp(f))),
    "negative binomial": (
        lk.NegativeBinomial(2.5),
        lambda f: stats.nbinom(2.5, expit(np.log(2.5) - f)),
    ),
    "student": (lk.StudentT(3.0, 0.1), lambda f: stats.t(3, f, 0.1)),
    "gamma": (lk.Gamma(0.5), lambda f: stats.gamma(0.5, scale=2 * np.exp(f))),
    "beta": (lk.Beta(60.0), lambda f: stats.beta(60 * expit(f), 60 * expit(-f))),
    "own laplace": (oracles.Laplace(0.5), lambda f: stats.laplace(f, 0.5)),
    "own poisson": (oracles.OwnPoisson(), lambda f: stats.poisson(np.exp(f))),
}


def latent(mean, variance):
    return Marginals(*jax.device_put((np.asarray(mean, float), np.asarray(variance, float))))


@pytest.mark.parametrize("name", MODELS)
def test_predictions_integrate_the_latent_function_out(name):
    likelihood, conditional = MODELS[name]
    z = np.linspace(-9, 11, 6001)[:, None]
    weights, given_f = special.softmax(-(z[:, 0] ** 2) / 2), conditional(MEAN + VARIANCE**0.5 * z)
    options = {"trials": TRIALS} if "binomial " in name else {}
    predictive = likelihood(latent(MEAN, VARIANCE), **options)

    mean = weights @ given_f.mean()
    np.testing.assert_allclose(predictive.mean, mean, rtol=1e-7, atol=1e-10)
    variance = weights @ (given_f.var() + (given_f.mean() - mean) ** 2)
    np.testing.assert_allclose(predictive.variance, variance, rtol=1e-5)

    draws = np.asarray(predictive.sample(jax.random.key(0), (NUM_DRAWS,)))
    for probability, end in zip(
        (0.05, 0.95), jax.device_get(predictive.interval(0.9)), strict=True
    ):
        covered = weights @ given_f.cdf(end)
        if likelihood.discrete:
            assert np.all(end == np.round(end))
            assert np.all((weights @ given_f.cdf(end - 1) < probability) & (probability <= covered))
        else:
            np.testing.assert_allclose(covered, probability, atol=2e-6)
        stderr = np.sqrt(np.abs(covered * (1 - covered)) / NUM_DRAWS)
        assert np.all(np.abs(np.mean(draws <= end, axis=0) - covered) <= 4.5 * stderr + 1e-9)

    y = draws[0]
    density = weights @ (given_f.pmf(y) if likelihood.discrete else given_f.pdf(y))
    found = predictive.log_prob(np.column_stack([y, TRIALS]) if options else y.tolist())
    np.testing.assert_allclose(found, np.log(density), atol=1e-5)
    if isinstance(given_f, Labels):
        np.testing.assert_allclose(predictive.probs, np.tensordot(weights, given_f.probs, 1), 1e-8)


def test_the_poisson_mean_includes_the_latent_variance():
    assert lk.Poisson()(latent(MEAN, VARIANCE)).mean[3] == pytest.approx(7.389, abs=1e-3)


def test_very_large_counts_have_exact_intervals_and_unbiased_draws():
    rate = np.array([1e-9, 1e4, 1e6, 1e8, 1e10])
    predictive = lk.Poisson()(latent(np.log(rate), np.zeros(5)))
    np.testing.assert_array_equal(predictive.interval(), stats.poisson.interval(0.95, rate))
    draws = np.asarray(predictive.sample(jax.random.key(1), NUM_DRAWS))[:, 1:]
    np.testing.assert_allclose((draws.mean(axis=0) - rate[1:]) / np.sqrt(rate[1:]), 0, atol=0.07)
    np.testing.assert_allclose(draws.var(axis=0), rate[1:], rtol=0.1)


def test_a_very_wide_latent_gives_lognormal_quantiles():
    variance = np.array([30.0, 50, 100, 400, 1000])
    lower, upper = lk.Poisson()(latent(np.zeros(5), variance)).interval()
    np.testing.assert_array_equal(lower, 0)
    np.testing.assert_allclose(np.log(upper), special.ndtri(0.975) * np.sqrt(variance), atol=1e-3)


@pytest.mark.parametrize("degrees", [0.5, 1.0, 2.0])
def test_student_t_has_intervals_even_with_no_variance(degrees):
    predictive = lk.StudentT(degrees, 0.1)(latent(MEAN, np.zeros(5)))
    assert np.isposinf(np.asarray(predictive.variance)).all()
    np.testing.assert_allclose(
        predictive.interval(), stats.t.interval(0.95, degrees, MEAN, 0.1), 1e-6
    )


def test_an_interval_can_be_differentiated():
    def upper(scale):
        certain = Marginals(jnp.zeros(1), jnp.zeros(1))
        return lk.StudentT(4.0, scale)(certain).interval()[1][0]

    assert jax.jit(jax.grad(upper))(2.0) == pytest.approx(stats.t.ppf(0.975, 4), rel=1e-6)


def test_many_rows_are_worked_through_in_blocks():
    mean = np.linspace(-3, 3, 100_001)
    marginals = latent(mean, np.ones_like(mean))
    compiled = jax.jit(lambda m: lk.Bernoulli("logit")(m).mean).lower(marginals).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 6 * mean.nbytes
    z, weights = np.polynomial.hermite_e.hermegauss(40)
    true = expit(mean[:, None] + z) @ weights / weights.sum()
    np.testing.assert_allclose(compiled(marginals), true, rtol=1e-9)


def test_the_latent_is_read_once_and_samples_take_any_shape():
    reads = []

    class Joint:
        def __getattr__(self, name):
            reads.append(name)
            return {"mean": MEAN, "variance": VARIANCE}[name]

    predictive = inspect.unwrap(lk.Gaussian.__call__)(lk.Gaussian(), Joint())  # Without beartype.
    assert predictive.sample(jax.random.key(0)).shape == (5,)
    assert predictive.sample(jax.random.PRNGKey(0), (2, 3)).shape == (2, 3, 5)
    assert reads == ["mean", "variance"]
