"""The one whitened Gaussian that every variational family maps to.

With `L L' = Kzz`, the inducing values are `u = μ(Z) + L v`, so the prior on `v` is `N(0, I)`.
Arrays lead with a latent axis: `L` latent functions, and `K` kernels, where `K` is 1 or `L`.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dualgp.gps import JointModel
from dualgp.linalg import (
    Cholesky,
    cholesky,
    lower_matmul,
    symmetric_matmul,
    upper_matmul,
    vecmat,
)
from dualgp.rows import Rows, chunk_size, sum_rows


class Hyperparameters(eqx.Module):
    """Everything in an unwrapped family that is not `q(u)`."""

    model: JointModel
    Z: Float[Array, "M D"]

    def prior_at(self, rows: Rows) -> tuple[Array, Array, Array]:
        """`Kzx`, and the prior's mean and variance at each row."""
        prior = self.model.prior
        mean = self.mean(rows.X) if rows.offset is None else self.mean(rows.X) + rows.offset.T
        return prior.cross(self.Z, rows.X), mean, prior.variance(rows.X)

    def mean(self, X: Float[Array, "N D"]) -> Float[Array, "L N"]:
        return jnp.broadcast_to(self.model.prior.mean(X), (self.num_latents, len(X)))

    @property
    def num_latents(self) -> int:
        return self.model.likelihood.num_latents

    @property
    def chunk(self) -> int:
        return chunk_size(len(self.Z), self.num_latents)

    def factorise(self) -> "Basis":
        return Basis(self, cholesky(self.model.prior.jittered_gram(self.Z)))


class Projection(eqx.Module):
    """The prior at some rows. `whitened` is `W = L⁻¹ Kzx`, so that `E[f | v] = mean + W'v`."""

    cross: Float[Array, "K M N"]
    whitened: Float[Array, "K M N"]
    mean: Float[Array, "L N"]
    variance: Float[Array, "K N"]

    @property
    def residual(self) -> Float[Array, "K N"]:
        """The prior variance that the inducing values do not explain."""
        return self.variance - jnp.sum(self.whitened**2, axis=-2)


class Basis(eqx.Module):
    """Hyperparameters with their factor of `Kzz`: the coordinates in which `v` is measured."""

    hyper: Hyperparameters
    factor: Cholesky

    def project(self, rows: Rows) -> Projection:
        cross, mean, variance = self.hyper.prior_at(rows)
        factor = self.factor
        whitened = factor.solve(cross) if self.is_delicate else lower_matmul(factor.inverse, cross)
        return Projection(cross, whitened, mean, variance)

    @property
    def is_delicate(self) -> bool:
        """Whether a product with `L⁻¹`, which errs by `ε / √jitter`, could rival the jitter."""
        return self.hyper.model.prior.jitter < 1e-9


class Design:
    """Rows in a basis, for summing over them more than once.

    Rows that fit in one chunk are projected once. More rows are projected afresh in each sum.
    """

    def __init__(self, basis: Basis, rows: Rows):
        self.basis, self.rows = basis, rows
        fits = len(rows.weight) <= basis.hyper.chunk
        self._projection = basis.project(rows) if fits else None

    def sum(self, visit: Callable[[Rows, Projection], tuple], state: Any = None) -> tuple:
        """As `sum_rows`, with the per-row `state` passed along as `rows.state`."""
        return sum_rows(
            lambda rows: visit(rows, self._projection or self.basis.project(rows)),
            self.rows.with_state(state),
            self.basis.hyper.chunk,
        )


class Moments(eqx.Module):
    """`q(f)` at some rows, with the parts of the prior that a row's term may depend on."""

    mean: Float[Array, "L N"]
    variance: Float[Array, "L N"]
    residual: Float[Array, "K N"]


class Posterior(eqx.Module):
    """`q(v) = N(mean, factor factor')`, where `factor` is upper or else lower triangular."""

    mean: Float[Array, "L M"]
    factor: Float[Array, "L M M"]
    is_upper: bool = eqx.field(static=True)

    @property
    def root(self) -> Float[Array, "L M M"]:
        """The transpose of `factor`."""
        return self.factor.mT

    @property
    def covariance(self) -> Float[Array, "L M M"]:
        return symmetric_matmul(self.factor, self.factor)

    def logdet(self) -> Float[Array, ""]:
        """Of the covariance, summed over the latents."""
        return 2 * jnp.log(jnp.abs(jnp.diagonal(self.factor, axis1=-2, axis2=-1))).sum()

    def kl(self) -> Float[Array, ""]:
        """The divergence from the prior."""
        return (
            jnp.sum(self.factor**2) + jnp.sum(self.mean**2) - self.mean.size - self.logdet()
        ) / 2

    def spread(self, projection: Projection) -> Float[Array, "L M N"]:
        """A root of the covariance that uncertainty in `v` gives to `f`."""
        return (lower_matmul if self.is_upper else upper_matmul)(self.root, projection.whitened)

    def mean_at(self, projection: Projection) -> Float[Array, "L N"]:
        return projection.mean + vecmat(self.mean, projection.whitened)

    def marginals(self, projection: Projection) -> Moments:
        variance = projection.residual + jnp.sum(self.spread(projection) ** 2, axis=-2)
        return Moments(self.mean_at(projection), non_negative(variance), projection.residual)


def non_negative(variance: Array) -> Array:
    """Clip rounding errors, and leave the derivative alone."""
    return variance - jax.lax.stop_gradient(jnp.minimum(variance, 0.0))
