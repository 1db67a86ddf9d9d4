"""The one whitened Gaussian that every variational family maps to."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dualgp._numerics.linalg import lower_matmul, symmetric_matmul, upper_matmul, vecmat
from dualgp._sparse.basis import Projection


class Moments(eqx.Module):
    """`q(f)` at some rows, with the parts of the prior that a row's term may depend on."""

    mean: Float[Array, "L N"]
    variance: Float[Array, "L N"]
    residual: Float[Array, "K N"]


class Posterior(eqx.Module):
    """`q(v) = N(mean, factor factor')`, where `factor` is triangular: upper if `is_upper`."""

    mean: Float[Array, "L M"]
    factor: Float[Array, "L M rank"]
    is_upper: bool = eqx.field(static=True)

    @property
    def root(self) -> Float[Array, "L rank M"]:
        """The transpose of `factor`."""
        return self.factor.mT

    @property
    def covariance(self) -> Float[Array, "L M M"]:
        """The covariance of `v`, for each latent function."""
        return symmetric_matmul(self.factor, self.factor)

    def logdet(self) -> Float[Array, ""]:
        """Of the covariance, summed over the latents."""
        return 2 * jnp.log(jnp.abs(jnp.diagonal(self.factor, axis1=-2, axis2=-1))).sum()

    def kl(self) -> Float[Array, ""]:
        """The divergence from the prior."""
        return (
            jnp.sum(self.factor**2) + jnp.sum(self.mean**2) - self.mean.size - self.logdet()
        ) / 2

    def spread(self, projection: Projection) -> Float[Array, "L rank N"]:
        """A root of the covariance that uncertainty in `v` gives to `f` at `projection`."""
        if self.factor.size == 0:  # `v` is known exactly.
            return projection.whitened[:, :0]
        return (lower_matmul if self.is_upper else upper_matmul)(self.root, projection.whitened)

    def mean_at(self, projection: Projection) -> Float[Array, "L N"]:
        """The mean of `f` at the rows of `projection`."""
        return projection.mean + vecmat(self.mean, projection.whitened)

    def marginals(self, projection: Projection) -> Moments:
        """The mean and variance of `f` at the rows of `projection`."""
        variance = projection.residual + jnp.sum(self.spread(projection) ** 2, axis=-2)
        return Moments(self.mean_at(projection), non_negative(variance), projection.residual)


def non_negative(variance: Array) -> Array:
    """Clip rounding errors, and leave the derivative alone."""
    return variance - jax.lax.stop_gradient(jnp.minimum(variance, 0.0))
