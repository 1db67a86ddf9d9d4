"""Predictions from a posterior that has been factorised once."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dualgp._data.row_maps import RowMap, as_rows, once_per_object
from dualgp._data.row_sums import Rows
from dualgp._numerics.arrays import (
    ArrayLike,
    as_columns,
    as_float,
    as_inputs,
    is_tracing,
    require_finite,
)
from dualgp._numerics.jit import compiled
from dualgp._numerics.linalg import vecmat
from dualgp._sparse.basis import Basis, Hyperparameters
from dualgp._sparse.posterior import Posterior, non_negative
from dualgp.distributions import Marginals
from dualgp.prediction.joint import LatentGaussian
from dualgp.prediction.samples import (
    DEFAULT_NUM_FEATURES,
    FunctionSamples,
    latents_last,
    sample_functions,
)

_BULK_ROWS_PER_INDUCING = 32  # From here on, an eigendecomposition pays for itself in one call.
_ROUNDING = 1e-9


class ConditionedPosterior(eqx.Module):
    """What `q.condition()` returns: the same predictions as `q`, with no factorisation per call.

    It is a snapshot, for serving. Train, update and save `q` itself. `is_reused` says that
    further work in the first call, to speed up the later ones, is worth while.
    """

    basis: Basis
    posterior: Posterior
    is_reused: bool = eqx.field(static=True, default=False)

    @property  # Equinox takes as long to bind a method as XLA takes to predict a row.
    def marginals(self) -> Callable[[ArrayLike], tuple[Array, Array]]:
        """`marginals(X)`: the latent mean and variance, each `(N,)` or `(N, latents)`."""
        return _fastest_map(self) if self.is_reused else functools.partial(_marginals_once, self)

    def __call__(self, X: ArrayLike) -> "LatentGaussian":
        """The joint Gaussian over the latent function at `X`."""
        X = as_inputs("X", X, self.basis.hyper.Z.shape[1])
        return LatentGaussian(*self.marginals(X), self.basis, self.posterior, X)

    def predict_y(self, X: ArrayLike, *, offset: ArrayLike | None = None, **options: Any) -> Any:
        """The distribution of new observations. `options`, like `trials`, go to the likelihood."""
        mean, variance = self.marginals(X)
        model = self.basis.hyper.model
        if offset is not None:
            offset = as_float("offset", offset)
            require_finite("offset", offset)
            if offset.ndim:
                offset = as_columns("offset", offset)
                model.check_offset(offset)
                if len(offset) != len(mean):
                    raise ValueError(f"X has {len(mean)} rows but offset has {len(offset)}.")
                offset = offset.reshape(mean.shape)
            # On the host where possible: an eager sum would compile for each number of rows.
            mean = jax.device_put(as_float("mean", mean) + offset)
        return model.likelihood(Marginals(mean, variance), **options)

    def sample_functions(
        self, key: Any, num_samples: Any, *, num_features: Any = DEFAULT_NUM_FEATURES
    ) -> FunctionSamples:
        """Draws of the latent function, as one callable from `X` to `(num_samples, N)`."""
        return sample_functions(self.basis, self.posterior, key, num_samples, num_features)


class Diagonalised(eqx.Module):
    """`q(v)` along the axes of its covariance, where one product gives both marginal moments.

    Folding `Kzz⁻¹` into one matrix would also do that, but would square the condition number.
    """

    hyper: Hyperparameters
    whitener: Float[Array, "L M M"]
    mean: Float[Array, "L M"]
    shrinkage: Float[Array, "L M"]


@compiled
def _diagonalise(conditioned: ConditionedPosterior) -> Diagonalised:
    basis, posterior = conditioned.basis, conditioned.posterior
    variances, axes = jax.lax.map(jnp.linalg.eigh, posterior.covariance)
    whitener = axes.mT @ basis.factor.inverse
    return Diagonalised(basis.hyper, whitener, vecmat(posterior.mean, axes), 1 - variances)


def _direct_marginals(conditioned: ConditionedPosterior, X: Float[Array, "N D"]) -> tuple:
    projection = conditioned.basis.project(Rows.at(X))
    moments = conditioned.posterior.marginals(projection)
    return _for_users(moments.mean, moments.variance, projection.variance)


def _diagonal_marginals(diagonalised: Diagonalised, X: Float[Array, "N D"]) -> tuple:
    cross, mean, variance = diagonalised.hyper.prior_at(Rows.at(X))
    whitened = diagonalised.whitener @ cross
    explained = jnp.sum(diagonalised.shrinkage[..., None] * whitened**2, axis=-2)
    mean += vecmat(diagonalised.mean, whitened)
    return _for_users(mean, non_negative(variance - explained), variance)


def _for_users(mean: Array, variance: Array, prior_variance: Array) -> tuple[Array, Array]:
    # Only rounding is clipped: outliers under a heavy-tailed likelihood can really add variance.
    excess = jax.lax.stop_gradient(variance - prior_variance)
    is_rounding = (excess > 0) & (excess < _ROUNDING * prior_variance)
    return latents_last(mean), latents_last(variance - jnp.where(is_rounding, excess, 0.0))


def _direct_map(conditioned: ConditionedPosterior) -> RowMap:
    hyper = conditioned.basis.hyper
    return RowMap(_direct_marginals, conditioned, hyper.Z.shape[1], hyper.chunk)


@once_per_object
def _fastest_map(conditioned: ConditionedPosterior) -> RowMap:
    # A trace would diagonalise in every call, and repeated eigenvalues have no derivative.
    if is_tracing():
        return _direct_map(conditioned)
    hyper = conditioned.basis.hyper
    return RowMap(_diagonal_marginals, _diagonalise(conditioned), hyper.Z.shape[1], hyper.chunk)


def _marginals_once(conditioned: ConditionedPosterior, X: ArrayLike) -> tuple[Array, Array]:
    X = as_rows(X)
    is_bulk = len(X) > _BULK_ROWS_PER_INDUCING * len(conditioned.basis.hyper.Z)
    return (_fastest_map if is_bulk else _direct_map)(conditioned)(X)
