"""The estimators' model, and where its inducing inputs go, on standardised data."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import paramax
from scipy.linalg import solve_triangular

from dualgp import inducing, kernels
from dualgp._data.dataset import Dataset
from dualgp._inference.online import update
from dualgp._initialise.start import initialise
from dualgp._numerics.arrays import bucket_size, spread_over
from dualgp.gps import Prior
from dualgp.kernels import AbstractKernel
from dualgp.kernels.guesses import usual_lengthscale
from dualgp.likelihoods import AbstractLikelihood
from dualgp.mean_functions import Constant
from dualgp.parameters import PositiveReal, freeze, left_out
from dualgp.priors import LogNormal, Pooled
from dualgp.variational_families import AbstractVariationalFamily as Family
from dualgp.variational_families import DualVariationalGaussian

KERNELS = {
    "rbf": kernels.RBF,
    "matern12": kernels.Matern12,
    "matern32": kernels.Matern32,
    "matern52": kernels.Matern52,
    "rational_quadratic": kernels.RationalQuadratic,
}

_JITTER = 1e-6


def initial_model(
    kernel: AbstractKernel | Callable,
    likelihood: AbstractLikelihood,
    data: Dataset,
    num_inducing: int,
    seed: int,
) -> DualVariationalGaussian:
    """`kernel` is one to start from, or a class from `KERNELS`."""
    centres = inducing.kmeans(data.on_host().X, num_inducing, key=seed)
    if not isinstance(kernel, AbstractKernel):
        kernel = default_kernel(kernel, data.X.shape[1])
    model = Prior(kernel, Constant()) * likelihood
    q = DualVariationalGaussian(model, _filled_up(centres, num_inducing))
    # With an inducing input on every distinct row the model is exact, and moving one cannot help.
    q = freeze(q, lambda q: q.inducing_inputs) if len(centres) < num_inducing else q
    return initialise(q, data)


def default_kernel(kind: Callable, num_columns: int) -> AbstractKernel:
    """A lengthscale for each column. They are pooled, or a small table would overfit them."""
    pooled = Pooled(math.log(usual_lengthscale(num_columns)), 2.0, 0.3)
    lengthscale = left_out(partial(PositiveReal, prior=pooled), np.ones(num_columns), "lengthscale")
    # Its mode is 1, and it keeps the variance finite on separable classes.
    variance = left_out(partial(PositiveReal, prior=LogNormal(4.0, 2.0)), 1.0, "variance")
    return kind(lengthscale, variance)


def _explain(gram: np.ndarray, cross: np.ndarray, variance: np.ndarray | float) -> tuple:
    """The whitened features of some rows, and the prior variance that they leave unexplained."""
    lower = np.linalg.cholesky(gram + _JITTER * np.diag(gram).mean() * np.eye(len(gram)))
    features = solve_triangular(lower, cross, lower=True)
    return features, variance - np.sum(features**2, axis=0)


def _filled_up(Z: np.ndarray, num_inducing: int) -> np.ndarray:
    """`Z` and points scattered about it, so that folds with few distinct rows share a shape."""
    spare = min(num_inducing, bucket_size(len(Z))) - len(Z)
    scatter = np.random.default_rng(0).normal(size=(spare, Z.shape[1]))
    return np.vstack([Z, Z[np.arange(spare) % len(Z)] + scatter])


def absorb(q: Family, data: Dataset, num_inducing: int) -> Family:
    """`update`, moving the inducing inputs if the new rows lie where they explain too little."""
    kernel, Z = q.prior.kernels[0], np.asarray(paramax.unwrap(q.inducing_inputs))
    X = np.asarray(data.X)[spread_over(data.n, 256)]  # Always this many, to compile once.
    if len(Z) >= num_inducing and not _has_drifted(kernel, Z, X):
        return update(q, data)
    chosen = inducing.greedy_variance(np.vstack([Z, X]), num_inducing, kernel)
    return update(q, data, inducing_inputs=_filled_up(chosen, num_inducing))


def _has_drifted(kernel: AbstractKernel, Z: np.ndarray, X: np.ndarray) -> bool:
    """Whether `Z` explains the rows of `X` much worse than it explains its own, each left out."""
    gram, variance = np.asarray(kernel.gram(Z).as_matrix()), np.asarray(kernel.diagonal(X))
    residual = _explain(gram, np.asarray(kernel.cross_covariance(Z, X)), variance)[1]
    left_out = 1 / np.sum(_explain(gram, np.eye(len(Z)), 0.0)[0] ** 2, axis=0)
    return bool(residual.mean() > max(2 * left_out.mean(), 1e-3 * variance.mean()))
