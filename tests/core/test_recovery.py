"""Every likelihood recovers the parameters of simulated data, and its intervals cover."""

import numpy as np
import paramax
import pytest
from scipy.special import expit, softmax
from scipy.stats import norm
from sine_problem import build, rbf

import dualgp as gp
from dualgp import likelihoods as lk

pytestmark = [pytest.mark.optimised, pytest.mark.slow]

N = 2000
X = np.random.default_rng(0).uniform(-3, 3, 2 * N)
F, G = np.sin(2 * X), np.cos(X)
EXPOSURE = np.random.default_rng(1).uniform(1, 10, 2 * N)
CLASSES = 2 * np.c_[F, G, -F - G]

# The starting likelihood, a simulator from the latent functions, and the true parameters.
CASES = {
    "gaussian": (lk.Gaussian, lambda r, f, g: r.normal(f, 0.3), {"obs_stddev": 0.3}),
    "student": (
        lambda: lk.StudentT(8.0),
        lambda r, f, g: f + 0.2 * r.standard_t(3, len(f)),
        {"scale": 0.2, "degrees_of_freedom": 3.0},
    ),
    "uneven": (lk.HeteroscedasticGaussian, lambda r, f, g: r.normal(f, 0.2 * np.exp(g)), {}),
    "gamma": (lk.Gamma, lambda r, f, g: r.gamma(5, np.exp(f) / 5), {"concentration": 5.0}),
    "beta": (
        lk.Beta,
        lambda r, f, g: r.beta(30 * expit(f), 30 * expit(-f)),
        {"concentration": 30.0},
    ),
    "poisson": (lk.Poisson, lambda r, f, g: r.poisson(np.exp(f)), {}),
    "negative binomial": (
        lk.NegativeBinomial,
        lambda r, f, g: r.negative_binomial(4, 4 / (4 + np.exp(f))),
        {"concentration": 4.0},
    ),
    "binomial": (lk.Binomial, lambda r, f, g: np.c_[r.binomial(40, expit(f)), 40 + 0 * f], {}),
    "ordinal": (
        lambda: lk.Ordinal(4),
        lambda r, f, g: np.digitize(2 * f + r.logistic(size=len(f)), [-2.0, -0.5, 2.0]),
        {"gaps": [1.5, 2.5]},
    ),
    "probit": (lk.Bernoulli, lambda r, f, g: r.random(len(f)) < norm.cdf(f), {}),
    "softmax": (
        lambda: lk.Softmax(3),
        lambda r, f, g: np.argmax(CLASSES + r.gumbel(size=CLASSES.shape), 1),
        {},
    ),
}
TRUE_PROBS = {"probit": norm.cdf(np.c_[-F, F]), "softmax": softmax(CLASSES, 1)}


@pytest.mark.parametrize("name", CASES)
def test_parameters_are_recovered_and_intervals_cover(name):
    make, simulate, truth = CASES[name]
    offset = np.log(EXPOSURE) if name in ("poisson", "negative binomial") else np.zeros(2 * N)
    y = simulate(np.random.default_rng(2), F + offset, G)
    offset = np.tile(offset[:, None], make().num_latents)
    start = build(make(), kernel=gp.kernels.RBF(), Z=np.linspace(-3, 3, 16))
    data = gp.Dataset(X[:N], y[:N], offset=offset[:N])
    q, _ = gp.fit_lbfgs(model=start, train_data=data, verbose=False)
    for parameter, value in truth.items():
        found = getattr(paramax.unwrap(q.model.likelihood), parameter)
        np.testing.assert_allclose(found, value, rtol=0.15)

    options = {"trials": 40} if name == "binomial" else {}
    predictive = q.predict_y(X[N:], offset=offset[N:], **options)
    if name in TRUE_PROBS:
        assert np.abs(predictive.probs - TRUE_PROBS[name][N:]).mean() < 0.03
        return
    lower, upper = predictive.interval(0.9)
    held_out = y[N:].reshape(N, -1)[:, 0]
    # Three standard errors. A whole-number interval covers less without its ends, and more with.
    assert np.mean((lower < held_out) & (held_out < upper)) < 0.925
    assert np.mean((lower <= held_out) & (held_out <= upper)) > 0.875
    if name == "uneven":
        assert np.abs(np.log(predictive.variance / 0.04) / 2 - G[N:]).mean() < 0.06


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("ordinal", "softmax")])
def test_functions_drawn_from_the_prior_lie_where_the_posterior_says(name):
    """The whitened error of an exact posterior has unit variance in each of its directions."""
    make, simulate, truth = CASES[name]
    likelihood = type(make())(**{"obs_stddev": 0.2} if name == "uneven" else truth)
    size, repeats, draws = 32, 32, 32
    Z = np.arange(size, dtype=float)
    prior = build(likelihood, kernel=gp.kernels.RBF(0.7, 0.5), Z=Z)
    rng, total = np.random.default_rng(3), 0.0
    for f, g in rng.multivariate_normal(0 * Z, 0.5 * rbf(Z, Z), (draws, 2), method="cholesky"):
        x, *latents = (np.repeat(values, repeats) for values in (Z, f, g))
        moments = gp.update(prior, gp.Dataset(x, simulate(rng, *latents))).moments()
        error = np.asarray(moments[0])[:, 0] - f
        total += error @ np.linalg.solve(np.reshape(moments[1], (-1, size, size))[0], error)
    # Three standard errors of a chi-squared, and a Gaussian's misfit to a posterior of 32 rows.
    freedom = size * draws
    assert total / freedom == pytest.approx(1, abs=3 * np.sqrt(2 / freedom) + 1 / repeats)
