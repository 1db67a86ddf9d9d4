"""The estimators' choices, for standardised data: where a model starts, and how it is trained."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import numpy as np
import optax
import paramax

from dualgp import inducing, kernels
from dualgp.arrays import bucket_size
from dualgp.dataset import Dataset
from dualgp.gps import Prior
from dualgp.mean_functions import Constant
from dualgp.natural_gradients import natural_gradient_step, partition_variational
from dualgp.objectives import elbo, tight_elbo
from dualgp.online import update
from dualgp.parameters import PositiveReal, freeze
from dualgp.priors import LogNormal, Pooled
from dualgp.training import fit_lbfgs, fit_natgrads, unit_free
from dualgp.variational_families import DualVariationalGaussian

KERNELS = {
    "rbf": kernels.RBF,
    "matern12": kernels.Matern12,
    "matern32": kernels.Matern32,
    "matern52": kernels.Matern52,
    "rational_quadratic": kernels.RationalQuadratic,
}

_MOST_FOR_LBFGS = 2048  # Rows times latent functions. Beyond it, mini-batches get there sooner.
_MOST_AVERAGED = 65_536  # About how many rows the sites remember once their rate has decayed.


def default_kernel(kind: Callable, num_columns: int) -> Any:
    """A lengthscale for each column. They are pooled, or a small table would overfit them."""
    typical = 0.7 * math.sqrt(num_columns)
    lengthscale = PositiveReal(np.full(num_columns, typical), Pooled(math.log(typical), 1.0, 0.5))
    # Its mode is 1, and it keeps the variance finite on constant targets and separable classes.
    return kind(lengthscale, PositiveReal(1.0, LogNormal(4.0, 2.0)))


def initial_model(
    kernel: Any, likelihood: Any, mean: Any, X: np.ndarray, num_inducing: int, seed: int
) -> DualVariationalGaussian:
    centres = inducing.kmeans(X, num_inducing, key=seed)
    model = Prior(kernel, Constant(mean)) * likelihood
    q = DualVariationalGaussian(model, _filled_up(centres, num_inducing))
    # With an inducing input on every distinct row the model is exact, and moving one cannot help.
    return freeze(q, lambda q: q.inducing_inputs) if len(centres) < num_inducing else q


def _filled_up(Z: np.ndarray, num_inducing: int) -> np.ndarray:
    """`Z` and points scattered about it, so that folds with few distinct rows share a shape."""
    spare = min(num_inducing, bucket_size(len(Z))) - len(Z)
    scatter = np.random.default_rng(0).normal(size=(spare, Z.shape[1]))
    return np.vstack([Z, Z[np.arange(spare) % len(Z)] + scatter])


def train(
    q: DualVariationalGaussian, data: Dataset, num_iters: Any, seed: int, callback: Any
) -> tuple[Any, Any]:
    likelihood = q.model.likelihood
    bound = tight_elbo if likelihood.conjugate else elbo
    padded = data.padded(_shared_size(data.n))
    options: dict[str, Any] = {
        "model": q,
        "train_data": padded,
        "objective": lambda q, data: -bound(q, data),
        "callback": callback,
        "verbose": False,
    }
    batch_size = max(512, 2 * q.num_inducing)
    if padded.n * likelihood.num_latents <= _MOST_FOR_LBFGS or padded.n <= batch_size:
        return fit_lbfgs(**options, tolerance=3e-4, num_iters=num_iters or 1000)

    num_iters = num_iters or int(np.clip(padded.n // batch_size, 600, 5000))
    half = num_iters // 2
    # The hyperparameters come to rest just before the end, while the sites average ever more rows.
    step_size = optax.linear_schedule(0.05, 0.0, 1 + num_iters * 9 // 20, transition_begin=half)
    return fit_natgrads(
        **options,
        optim=unit_free(optax.adam(step_size, b2=0.99)),
        natgrad_lr=optax.exponential_decay(0.3, num_iters - half, 1 / 30, transition_begin=half),
        num_iters=num_iters,
        batch_size=batch_size,
        key=np.array([0, seed], np.uint32),
        check_every=max(1, num_iters // 12),
    )


def settle(q: DualVariationalGaussian, data: Dataset) -> Any:
    """Give sites that have only averaged recent batches one full step on all of a long table."""
    if data.n <= _MOST_AVERAGED:
        return q
    variational, hyper = partition_variational(q)
    padded = data.padded(_shared_size(data.n))
    return eqx.combine(natural_gradient_step(variational, hyper, padded, None, 1.0)[0], hyper)


def _shared_size(num_rows: int) -> int:
    """A size with room for `num_rows` that the other folds of a table are likely to share."""
    step = max(256, bucket_size(num_rows) // 16)
    return min(bucket_size(num_rows), -(-num_rows // step) * step)


def absorb(q: DualVariationalGaussian, data: Dataset, num_inducing: int) -> Any:
    """`update`, moving the inducing inputs if the new rows lie where they explain too little."""
    kernel, Z = q.model.prior.kernels[0], np.asarray(paramax.unwrap(q.inducing_inputs))
    X = np.asarray(data.X)
    if len(Z) >= num_inducing and not _has_drifted(kernel, Z, X):
        return update(q, data)
    chosen = inducing.greedy_variance(np.vstack([Z, _sample(X)]), num_inducing, kernel)
    return update(q, data, inducing_inputs=_filled_up(chosen, num_inducing))


def _sample(X: np.ndarray) -> np.ndarray:
    """Always 256 rows, with repeats if need be, so that the kernel compiles once."""
    return X[np.linspace(0, len(X) - 1, 256).astype(int)]


def _has_drifted(kernel: Any, Z: np.ndarray, X: np.ndarray) -> bool:
    """Whether `Z` explains the rows of `X` worse than it explains each of its own, left out."""
    X, gram = _sample(X), np.asarray(kernel.gram(Z).as_matrix())
    scale = np.diag(gram).mean()
    precision = np.linalg.inv(gram + 1e-6 * scale * np.eye(len(Z)))
    cross = np.asarray(kernel.cross_covariance(Z, X))
    residual = np.asarray(kernel.diagonal(X)) - np.sum(cross * (precision @ cross), axis=0)
    return bool(residual.mean() > max(2 * np.mean(1 / np.diag(precision)), 1e-3 * scale))
