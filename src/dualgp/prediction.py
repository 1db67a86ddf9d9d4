"""Predictions from a posterior that has been factorised once."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dualgp.arrays import ArrayLike, as_columns, as_inputs, check_inputs, require_finite
from dualgp.compilation import compiled
from dualgp.distributions import Marginals
from dualgp.linalg import cholesky, matvec, symmetrise
from dualgp.posterior import Basis, Posterior
from dualgp.rows import Rows, map_rows

_LARGEST_JOINT = 20_000


class ConditionedPosterior(eqx.Module):
    """What `q.condition()` returns: the same predictions as `q`, with no factorisation per call.

    It is a snapshot, for serving. Train, update and save `q` itself.
    """

    basis: Basis
    posterior: Posterior

    def marginals(self, X: ArrayLike) -> tuple[Float[Array, "N *L"], Float[Array, "N *L"]]:
        """The latent mean and variance at each row: `(N,)`, or `(N, L)` for several latents."""
        hyper = self.basis.hyper
        return map_rows(_marginals, self, check_inputs("X", X, hyper.Z.shape[1]), hyper.chunk)

    def __call__(self, X: ArrayLike) -> "LatentGaussian":
        X = as_inputs("X", X, self.basis.hyper.Z.shape[1])
        return LatentGaussian(*self.marginals(X), self, X)

    def predict_y(self, X: ArrayLike, *, offset: ArrayLike = None, **options: Any) -> Any:
        """The distribution of new observations. `options`, such as `trials`, go to the likelihood."""
        mean, variance = self.marginals(X)
        model = self.basis.hyper.model
        if offset is not None:
            if np.ndim(offset) == 0:
                offset = jnp.full(mean.shape, offset)
            offset = as_columns("offset", offset)
            model.check_offset(offset)
            require_finite("offset", offset)
            if len(offset) != len(mean):
                raise ValueError(f"X has {len(mean)} rows but offset has {len(offset)}.")
            mean = mean + offset.reshape(mean.shape)
        return model.likelihood(Marginals(mean, variance), **options)


def _marginals(conditioned: ConditionedPosterior, X: Float[Array, "N D"]) -> tuple[Array, Array]:
    moments = conditioned.posterior.marginals(conditioned.basis.project(Rows.at(X)))
    return latents_last(moments.mean), latents_last(moments.variance)


def latents_last(values: Float[Array, "L ..."]) -> Float[Array, "..."]:
    """Users see the latent axis last, and not at all when there is one latent function."""
    return values[0] if len(values) == 1 else jnp.moveaxis(values, 0, -1)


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
                f"A joint covariance over {len(self.X)} rows is past this model's limit of {limit}. "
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
