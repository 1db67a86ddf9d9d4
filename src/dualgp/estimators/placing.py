"""Where the inducing inputs of the estimators' small model go, at first and as rows arrive."""

import numpy as np
import paramax
from scipy.linalg import solve_triangular

from dualgp import inducing
from dualgp._data.dataset import Dataset
from dualgp._inference.online import update
from dualgp._numerics.arrays import bucket_size, spread_over
from dualgp.gps import JointModel
from dualgp.kernels import AbstractKernel
from dualgp.kernels.columns import discrete_columns
from dualgp.parameters import freeze
from dualgp.variational_families import AbstractVariationalFamily as Family
from dualgp.variational_families import DualVariationalGaussian

_JITTER = 1e-6


def untrained(model: JointModel, X: np.ndarray, num_inducing: int, seed: int) -> Family:
    """The dual family, on the centres of clusters of the shuffled rows `X`."""
    kernel = model.prior.kernels[0]
    centres = inducing.kmeans(X, num_inducing, kernel=kernel, key=seed)
    q = DualVariationalGaussian(model, _filled_up(centres, num_inducing, kernel))
    # With an inducing input on every distinct row the model is exact, and moving one cannot help.
    return freeze(q, lambda q: q.inducing_inputs) if len(centres) < num_inducing else q


def _explain(gram: np.ndarray, cross: np.ndarray, variance: np.ndarray | float) -> tuple:
    """The whitened features of some rows, and the prior variance that they leave unexplained."""
    lower = np.linalg.cholesky(gram + _JITTER * np.diag(gram).mean() * np.eye(len(gram)))
    features = solve_triangular(lower, cross, lower=True)
    return features, variance - np.sum(features**2, axis=0)


def _filled_up(Z: np.ndarray, num_inducing: int, kernel: AbstractKernel) -> np.ndarray:
    """`Z` and points scattered about it, so that folds with few distinct rows share a shape."""
    spare = min(num_inducing, bucket_size(len(Z))) - len(Z)
    scatter = np.random.default_rng(0).normal(size=(spare, Z.shape[1]))
    scatter[:, discrete_columns([kernel], Z.shape[1])] = 0.0
    return np.vstack([Z, Z[np.arange(spare) % len(Z)] + scatter])


def absorb(q: Family, data: Dataset, num_inducing: int) -> Family:
    """`update`, moving the inducing inputs if the new rows lie where they explain too little."""
    kernel, Z = q.prior.kernels[0], np.asarray(paramax.unwrap(q.inducing_inputs))
    X = np.asarray(data.X)[spread_over(data.n, 256)]  # Always this many, to compile once.
    if len(Z) >= num_inducing and not _has_drifted(kernel, Z, X):
        return update(q, data)
    chosen = inducing.greedy_variance(np.vstack([Z, X]), num_inducing, kernel)
    return update(q, data, inducing_inputs=_filled_up(chosen, num_inducing, kernel))


def _has_drifted(kernel: AbstractKernel, Z: np.ndarray, X: np.ndarray) -> bool:
    """Whether `Z` explains the rows of `X` much worse than it explains its own, each left out."""
    gram, variance = np.asarray(kernel.gram(Z).as_matrix()), np.asarray(kernel.diagonal(X))
    residual = _explain(gram, np.asarray(kernel.cross_covariance(Z, X)), variance)[1]
    left_out = 1 / np.sum(_explain(gram, np.eye(len(Z)), 0.0)[0] ** 2, axis=0)
    return bool(residual.mean() > max(2 * left_out.mean(), 1e-3 * variance.mean()))
