"""Every likelihood recovers the parameters of simulated data, and its intervals cover."""

import numpy as np
import paramax
import pytest
from scipy.special import expit, softmax
from scipy.stats import norm
from sine_problem import build

import dualgp as gp
from dualgp import likelihoods as lk

N = 2000
X = np.random.default_rng(0).uniform(-3, 3, 2 * N)
F, G = np.sin(2 * X), np.cos(X)
EXPOSURE = np.random.default_rng(1).uniform(1, 10, 2 * N)
CLASSES = 2 * np.c_[F, G, -F - G]

# The starting likelihood, a simulator, and the true parameters.
CASES = {
    "gaussian": (lk.Gaussian, lambda r: r.normal(F, 0.3), {"obs_stddev": 0.3}),
    "student": (
        lambda: lk.StudentT(8.0),
        lambda r: F + 0.2 * r.standard_t(3, 2 * N),
        {"scale": 0.2, "degrees_of_freedom": 3.0},
    ),
    "uneven": (lk.HeteroscedasticGaussian, lambda r: r.normal(F, 0.2 * np.exp(G)), {}),
    "gamma": (lk.Gamma, lambda r: r.gamma(5, np.exp(F) / 5), {"concentration": 5.0}),
    "beta": (lk.Beta, lambda r: r.beta(30 * expit(F), 30 * expit(-F)), {"concentration": 30.0}),
    "poisson": (lk.Poisson, lambda r: r.poisson(EXPOSURE * np.exp(F)), {}),
    "negative binomial": (
        lk.NegativeBinomial,
        lambda r: r.negative_binomial(4, 4 / (4 + EXPOSURE * np.exp(F))),
        {"concentration": 4.0},
    ),
    "binomial": (lk.Binomial, lambda r: np.c_[r.binomial(40, expit(F)), np.full(2 * N, 40)], {}),
    "ordinal": (
        lambda: lk.Ordinal(4),
        lambda r: np.digitize(2 * F + r.logistic(size=2 * N), [-2.0, -0.5, 2.0]),
        {"gaps": [1.5, 2.5]},
    ),
    "probit": (lk.Bernoulli, lambda r: r.random(2 * N) < norm.cdf(F), {}),
    "softmax": (
        lambda: lk.Softmax(3),
        lambda r: np.argmax(CLASSES + r.gumbel(size=CLASSES.shape), 1),
        {},
    ),
}
TRUE_PROBS = {"probit": norm.cdf(np.c_[-F, F]), "softmax": softmax(CLASSES, 1)}


@pytest.mark.parametrize("name", CASES)
def test_parameters_are_recovered_and_intervals_cover(name):
    make, simulate, truth = CASES[name]
    y = simulate(np.random.default_rng(2))
    offset = np.log(EXPOSURE) if name in ("poisson", "negative binomial") else np.zeros(2 * N)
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
    if name != "ordinal":  # Its latent function is identified only up to a shift.
        mean, variance = (np.reshape(part, (N, -1))[:, 0] for part in q.marginals(X[N:]))
        assert 0.2 < np.mean((mean - F[N:]) ** 2 / variance) < 2.5
    lower, upper = predictive.interval(0.9)
    held_out = y[N:].reshape(N, -1)[:, 0]
    # Three standard errors. A whole-number interval covers less without its ends, and more with.
    assert np.mean((lower < held_out) & (held_out < upper)) < 0.925
    assert np.mean((lower <= held_out) & (held_out <= upper)) > 0.875
    if name == "uneven":
        assert np.abs(np.log(predictive.variance / 0.04) / 2 - G[N:]).mean() < 0.06
