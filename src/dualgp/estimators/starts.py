"""Where the estimators put the inducing inputs and the first lengthscales, on standardised data."""

import math
from collections.abc import Callable

import numpy as np
import paramax
from scipy.linalg import solve_triangular
from scipy.spatial.distance import cdist

from dualgp import inducing, kernels
from dualgp._data.dataset import Dataset
from dualgp._inference.online import update
from dualgp._numerics.arrays import AnyArray, ArrayLike, bucket_size, spread_over
from dualgp._numerics.blas import one_blas_thread
from dualgp.gps import Prior
from dualgp.kernels import AbstractKernel
from dualgp.kernels.stationary import usual_lengthscale
from dualgp.likelihoods import AbstractLikelihood
from dualgp.mean_functions import Constant
from dualgp.parameters import PositiveReal, freeze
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

_SCORED_ROWS = 1024
_NOISE_SHARES = np.geomspace(1e-3, 0.99, 12)
_JITTER = 1e-6


def initial_model(
    kernel: AbstractKernel | Callable,
    likelihood: AbstractLikelihood,
    mean: ArrayLike,
    data: Dataset,
    num_inducing: int,
    seed: int,
) -> DualVariationalGaussian:
    """`kernel` is one to start from, or a class from `KERNELS`."""
    data = data.on_host()
    centres = inducing.kmeans(data.X, num_inducing, key=seed)
    if not isinstance(kernel, AbstractKernel):
        with one_blas_thread():
            shrink = _best_shrink(*_scored_rows(data, likelihood), centres)
        kernel = default_kernel(kernel, data.X.shape[1], shrink)
    model = Prior(kernel, Constant(mean)) * likelihood
    q = DualVariationalGaussian(model, _filled_up(centres, num_inducing))
    # With an inducing input on every distinct row the model is exact, and moving one cannot help.
    return freeze(q, lambda q: q.inducing_inputs) if len(centres) < num_inducing else q


def default_kernel(kind: Callable, num_columns: int, shrink: float = 1.0) -> AbstractKernel:
    """A lengthscale for each column. They are pooled, or a small table would overfit them."""
    usual = usual_lengthscale(num_columns)
    pooled = Pooled(math.log(usual), 2.0, 0.3)
    # Its mode is 1, and it keeps the variance finite on constant targets and separable classes.
    variance = PositiveReal(1.0, LogNormal(4.0, 2.0))
    return kind(PositiveReal(np.full(num_columns, shrink * usual), pooled), variance)


def _scored_rows(data: Dataset, likelihood: AbstractLikelihood) -> tuple[AnyArray, AnyArray]:
    """Some inputs, and targets that a regression of unit variance can stand in for."""
    rows = spread_over(data.n, min(data.n, _SCORED_ROWS))
    y = data.y[rows]
    y = y == np.unique(y) if hasattr(likelihood, "num_classes") else y
    y = y - y.mean(0)
    return data.X[rows], y / (y.std() or 1.0)


def _best_shrink(X: AnyArray, y: AnyArray, Z: np.ndarray) -> float:
    """The factor on the usual lengthscale that gives the best tight bound.

    From a start that is much too long, a quick signal looks like noise and has no gradient. This
    is in NumPy because compiling it would take far longer than running it.
    """
    within, across = (cdist(Z, other, "sqeuclidean") for other in (Z, X))
    noise, bounds = _NOISE_SHARES[:, None], {}
    for shrink in 3.0 ** -np.arange(6):
        rate = -0.5 / (shrink * usual_lengthscale(X.shape[1])) ** 2
        features, residual = _explain(np.exp(rate * within), np.exp(rate * across), 1.0)
        power, axes = np.linalg.eigh(features @ features.T)
        ratio, signal = (1 - noise) / noise, np.mean((axes.T @ (features @ y)) ** 2, axis=1)
        misfit = len(X) * np.mean(y**2) - np.sum(signal / (power + 1 / ratio), axis=1)
        spread = np.log1p(ratio * np.append(power, residual)).sum(1) + len(X) * np.log(noise[:, 0])
        # A shorter start must win clearly, since training can lengthen or shorten a good one.
        bounds[shrink] = np.max(-misfit / noise[:, 0] - spread) / 2 + 3 * np.log(shrink)
        if residual.mean() > 0.5:  # The inducing inputs cannot follow anything quicker.
            break
    return max(bounds, key=bounds.__getitem__)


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
