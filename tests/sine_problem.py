"""A noisy sine, and its sparse posterior in plain NumPy."""

import numpy as np

import dualgp as gp

FAMILIES = gp.variational_families
LENGTHSCALE = 0.7
X = np.sort(np.random.default_rng(0).uniform(-3, 3, 500))
Y = np.sin(2 * X) + 0.1 * np.random.default_rng(1).normal(size=500)
Z = np.linspace(-3, 3, 50)
GRID = np.linspace(-4, 4, 32)


def build(likelihood=None, family=FAMILIES.DualVariationalGaussian, kernel=None, Z=Z, **prior):
    kernel = gp.kernels.RBF(LENGTHSCALE) if kernel is None else kernel
    return family(gp.gps.Prior(kernel, **prior) * (likelihood or gp.likelihoods.Gaussian(0.1)), Z)


def rbf(a, b):
    return np.exp(-0.5 * np.subtract.outer(a, b) ** 2 / LENGTHSCALE**2)


def whitened(x, Z=Z):
    return np.linalg.solve(np.linalg.cholesky(rbf(Z, Z) + 1e-6 * np.eye(len(Z))), rbf(Z, x))


def titsias(test, x=X, y=Y, precision=100.0, Z=Z):
    """The best sparse posterior's mean and covariance at `test`, through a QR factorisation."""
    scale, at_test = np.sqrt(precision) * np.ones(len(x)), whitened(test, Z)
    Q, R = np.linalg.qr(np.vstack([(whitened(x, Z) * scale).T, np.eye(len(Z))]))
    spread = np.linalg.solve(R.T, at_test)
    covariance = rbf(test, test) - at_test.T @ at_test + spread.T @ spread
    return spread.T @ (Q[: len(x)].T @ (scale * y)), covariance


def assert_marginals(found, mean, covariance, atol=1e-8):
    np.testing.assert_allclose(found[0], mean, rtol=0, atol=atol)
    np.testing.assert_allclose(found[1], np.diag(covariance), rtol=0, atol=atol)
