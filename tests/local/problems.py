"""A small table, and the GP on it in plain NumPy."""

import numpy as np
from scipy import stats

import dualgp as gp

RNG = np.random.default_rng(0)
N = 40
X, TEST = RNG.uniform(-2, 2, (N, 2)), RNG.uniform(-2.5, 2.5, (7, 2))
F = np.sin(2 * X[:, 0]) + X[:, 1] / 2
Y = F + 0.3 * RNG.normal(size=N)
LENGTHSCALE, VARIANCE, LEVEL, NOISE = np.array([0.7, 1.6]), 1.3, 0.4, 0.3
OTHERS = {
    "probit": (gp.likelihoods.Bernoulli, RNG.random(N) < stats.norm.cdf(F)),
    "poisson": (gp.likelihoods.Poisson, RNG.poisson(5 * np.exp(F))),
    "softmax": (lambda: gp.likelihoods.Softmax(3), np.digitize(Y, [-0.5, 0.5])),
}


def model(likelihood=None, kernel=None, **prior):
    kernel = kernel or gp.kernels.Matern32(LENGTHSCALE, VARIANCE)
    prior = gp.gps.Prior(kernel, gp.mean_functions.Constant(LEVEL), **prior)
    return prior * (likelihood or gp.likelihoods.Gaussian(NOISE))


def matern(A, B):
    r = np.sqrt(3 * np.sum(((A[:, None] - B) / LENGTHSCALE) ** 2, axis=-1))
    return VARIANCE * (1 + r) * np.exp(-r)


def dense(test, x=X, y=Y, noise=NOISE**2, kernel=matern):
    """The posterior's mean and covariance at `test`."""
    gain = np.linalg.solve(kernel(x, x) + np.diag(noise * np.ones(len(x))), kernel(x, test)).T
    return LEVEL + gain @ (y - LEVEL), kernel(test, test) - gain @ kernel(x, test)


def given(fit, data=None, joint=None, **options):
    """The model conditioned on the data, with no training."""
    data = gp.Dataset(X, Y) if data is None else data
    return fit(model=joint or model(), train_data=data, num_iters=0, **options)[0]


def assert_close(found, expected, atol=1e-8):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=atol)
