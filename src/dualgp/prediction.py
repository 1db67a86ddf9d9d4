"""Predictions from a posterior that has been factorised once."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dualgp.arrays import (
    ArrayLike,
    as_columns,
    as_float,
    as_inputs,
    is_tracing,
    require_finite,
)
from dualgp.compilation import compiled
from dualgp.distributions import Marginals
from dualgp.linalg import cholesky, matvec, symmetrise, vecmat
from dualgp.posterior import Basis, Hyperparameters, Posterior, non_negative
from dualgp.row_maps import RowMap, as_rows, once_per_object
from dualgp.rows import Rows
from dualgp.sampling import DEFAULT_NUM_FEATURES, FunctionSamples, latents_last, sample_functions

_LARGEST_JOINT = 20_000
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
        return LatentGaussian(*self.marginals(X), self, X)

    def predict_y(self, X: ArrayLike, *, offset: ArrayLike = None, **options: Any) -> Any:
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


class LatentGaussian(eqx.Module):
    """`q(X)`: the joint Gaussian over the latent function at `X`.

    `covariance`, `sample` and `log_prob` form an `N x N` matrix per latent, up to 20,000 rows.
    """

    mean: Float[Array, "N *L"]
    variance: Float[Array, "N *L"]
    conditioned: ConditionedPosterior
    X: Float[Array, "N D"]

    def stddev(self) -> Float[Array, "N *L"]:
        return jnp.sqrt(self.variance)

    def covariance(self) -> Float[Array, "*L N N"]:
        return self._jointly(_covariance_for_users)

    def sample(self, key: Array, sample_shape: Any = ()) -> Float[Array, "..."]:
        """Joint draws, with shape `(*sample_shape, *mean.shape)`."""
        return self._jointly(_sample, key, tuple(np.atleast_1d(sample_shape).astype(int).tolist()))

    def log_prob(self, values: ArrayLike) -> Float[Array, ""]:
        """The joint log density of one value of the latent function at every row."""
        values = as_inputs("values", values, self.conditioned.basis.hyper.num_latents)
        if len(values) != len(self.X):
            raise ValueError(f"X has {len(self.X)} rows but values has {len(values)}.")
        return self._jointly(_log_prob, values)

    def _jointly(self, function: Callable, *args: Any) -> Array:
        limit = int(_LARGEST_JOINT / math.sqrt(self.conditioned.basis.hyper.num_latents))
        if len(self.X) > limit:
            raise ValueError(
                f"A joint covariance over {len(self.X)} rows is past the limit of {limit}. "
                "Use .variance for marginals, or q.sample_functions for joint samples."
            )
        return function(self, *args)


def _covariance(latent: LatentGaussian) -> Float[Array, "L N N"]:
    basis, posterior = latent.conditioned.basis, latent.conditioned.posterior
    projection = basis.project(Rows.at(latent.X))
    whitened, spread = projection.whitened, posterior.spread(projection)
    prior = basis.hyper.model.prior.gram(latent.X)
    return symmetrise(prior - whitened.mT @ whitened + spread.mT @ spread)


def _factor(latent: LatentGaussian) -> Any:
    # Nearby rows make the covariance singular, to within the rounding of the prior's variance.
    nugget = 1e-10 * latent.conditioned.basis.hyper.model.prior.typical_variance(latent.X)
    return cholesky(_covariance(latent) + nugget[..., None] * jnp.eye(len(latent.X)))


@compiled
def _covariance_for_users(latent: LatentGaussian) -> Array:
    covariance = _covariance(latent)
    return covariance[0] if len(covariance) == 1 else covariance


@compiled
def _sample(latent: LatentGaussian, key: Array, shape: tuple[int, ...]) -> Array:
    lower = _factor(latent).lower
    noise = jax.random.normal(key, (len(lower), math.prod(shape), len(latent.X)))
    return latent.mean + latents_last(noise @ lower.mT).reshape(shape + latent.mean.shape)


@compiled
def _log_prob(latent: LatentGaussian, values: Float[Array, "N L"]) -> Array:
    inverse = _factor(latent).inverse
    whitened = matvec(inverse, (values - latent.mean.reshape(values.shape)).T)
    log_scale = jnp.log(jnp.diagonal(inverse, axis1=-2, axis2=-1)).sum()
    return jax.scipy.stats.norm.logpdf(whitened).sum() + log_scale
