"""The joint Gaussian over the latent function at some inputs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dualgp._data.row_maps import RowMap
from dualgp._data.row_sums import Rows
from dualgp._numerics.arrays import AnyArray, ArrayLike, Integer, Key, as_inputs, as_shape
from dualgp._numerics.jit import compiled
from dualgp._numerics.linalg import Cholesky, cholesky, matvec, symmetrise
from dualgp._numerics.modules import Module
from dualgp._sparse.basis import Basis
from dualgp._sparse.posterior import Posterior
from dualgp.prediction.samples import latents_last, per_call

_LARGEST_JOINT = 20_000


@final
class LatentGaussian(Module):
    """`q(X)`: the joint Gaussian over the latent function at `X`.

    `covariance`, `sample` and `log_prob` form an `N x N` matrix per latent, up to 20,000 rows.

    Attributes:
        mean: `(N,)`, or `(N, L)` for several latent functions.
        variance: The marginal variances, of the same shape.
        basis: The hyperparameters, with their factor of `Kzz`.
        posterior: The whitened `q(v)`.
        X: The inputs.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> model = gp.gps.Prior(gp.kernels.RBF(1.0)) * gp.likelihoods.Gaussian(1.0)
        >>> q = gp.variational_families.DualVariationalGaussian(model, [0.0, 1.0])
        >>> print(q([0.0, 1.0]).covariance().round(2))
        [[1.   0.61]
         [0.61 1.  ]]
    """

    mean: Float[Array, "N *L"]
    variance: Float[Array, "N *L"]
    basis: Basis
    posterior: Posterior
    X: Float[Array, "N D"]

    def stddev(self) -> Float[Array, "N *L"]:
        """The square root of `variance`."""
        return jnp.sqrt(self.variance)

    def covariance(self) -> Float[Array, "*L N N"]:
        """`(N, N)`, or `(L, N, N)` for several latent functions, which are independent."""
        return self._jointly(_covariance_for_users)

    def sample(
        self, key: Key, sample_shape: Integer | Sequence[Integer] = ()
    ) -> Float[Array, "..."]:
        """Joint draws, with shape `(*sample_shape, *mean.shape)`.

        Args:
            key: A JAX random key.
            sample_shape: The number of draws, or their shape.
        """
        return self._jointly(_sample, key, as_shape("sample_shape", sample_shape))

    def log_prob(self, values: ArrayLike) -> Float[Array, ""]:
        """The joint log density of one value of the latent function at every row.

        Args:
            values: With the shape of `mean`.
        """
        values = as_inputs("values", values, self.basis.sparse.num_latents)
        if len(values) != len(self.X):
            raise ValueError(f"X has {len(self.X)} rows but values has {len(values)}.")
        return self._jointly(_log_prob, values)

    def _jointly(self, function: Callable, *args: object) -> Array:
        limit = int(_LARGEST_JOINT / math.sqrt(self.basis.sparse.num_latents))
        if len(self.X) > limit:
            raise ValueError(
                f"A joint covariance over {len(self.X)} rows is past the limit of {limit}. "
                "Use .variance for marginals, or q.sample_functions for joint samples."
            )
        return function(self, *args)


def _covariance(latent: LatentGaussian) -> Float[Array, "L N N"]:
    near = jnp.asarray(latent.basis.locate(latent.X))
    return _between(latent.basis, latent.posterior, latent.X, near)


def _between(basis: Basis, posterior: Posterior, X: Array, near: Array) -> Float[Array, "L N N"]:
    projection = basis.project(rows := Rows.at(X).with_state(near))
    spread = posterior.spread(projection)
    return symmetrise(basis.residual_covariance(rows, projection) + spread.mT @ spread)


def covariance_within(
    basis: Basis, posterior: Posterior, X: Float[AnyArray, "N G D"]
) -> Float[Array, "N G G"]:
    """Of the first latent function, within each group of `G` rows, at a cost linear in `N`."""

    def with_neighbours(_: str, part: AnyArray) -> tuple:
        near = basis.locate(part.reshape(-1, part.shape[-1]))
        return part, near.reshape(*part.shape[:2], near.shape[-1])

    chunk = max(1, basis.chunk // X.shape[1])
    row_map = RowMap(_within, (basis, posterior), chunk, per_call=per_call(basis, chunk))
    return row_map(X, prepare=with_neighbours)


def _within(state: tuple, X: Array, near: Array) -> Array:
    basis, posterior = state
    return jax.vmap(functools.partial(_between, basis, posterior))(X, near)[:, 0]


def _factor(latent: LatentGaussian) -> Cholesky:
    # Nearby rows make the covariance singular, to within the rounding of the prior's variance.
    nugget = 1e-10 * latent.basis.sparse.prior.typical_variance(latent.X)
    return cholesky(_covariance(latent) + nugget[..., None] * jnp.eye(len(latent.X))[None])


@compiled
def _covariance_for_users(latent: LatentGaussian) -> Array:
    covariance = _covariance(latent)
    return covariance[0] if len(covariance) == 1 else covariance


@compiled
def _sample(latent: LatentGaussian, key: Array, shape: tuple[int, ...]) -> Array:
    lower = _factor(latent).lower
    noise = jax.random.normal(key, (len(lower), math.prod(shape), len(latent.X)))
    draws = latent.mean[None] + latents_last(noise @ lower.mT)
    return draws.reshape(shape + latent.mean.shape)


@compiled
def _log_prob(latent: LatentGaussian, values: Float[Array, "N L"]) -> Array:
    inverse = _factor(latent).inverse
    whitened = matvec(inverse, (values - latent.mean.reshape(values.shape)).T)
    log_scale = jnp.log(jnp.diagonal(inverse, axis1=-2, axis2=-1)).sum()
    return jax.scipy.stats.norm.logpdf(whitened).sum() + log_scale
