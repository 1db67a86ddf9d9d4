"""The coordinates in which the inducing values are measured, and the rows in them.

With `L L' = Kzz`, the inducing values are `u = μ(Z) + L v`, so the prior on `v` is `N(0, I)`.
Arrays lead with a latent axis: `L` latent functions, and `K` kernels, where `K` is 1 or `L`.
"""

import abc
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from dualgp._data.row_sums import Rows, chunk_size, sum_rows
from dualgp._numerics.arrays import AnyArray
from dualgp._numerics.linalg import Cholesky, cholesky, lower_matmul
from dualgp.gps import JointModel, Prior
from dualgp.likelihoods import AbstractLikelihood

_NOISE_SHARE, _LEAST_JITTER = 1e-3, 1e-12  # Jitter costs the bound half of that share a row.
_DELICATE_JITTER = 1e-9


class SparseModel(eqx.Module):
    """Everything in an unwrapped family that is not `q(u)`."""

    model: JointModel
    Z: Float[Array, "M D"]

    @property
    def prior(self) -> Prior:
        return self.model.prior

    @property
    def likelihood(self) -> AbstractLikelihood:
        return self.model.likelihood

    def prior_at(self, rows: Rows) -> tuple[Array, Array, Array]:
        """`Kzx`, and the prior's mean and variance at each row."""
        mean = self.mean(rows.X) if rows.offset is None else self.mean(rows.X) + rows.offset.T
        return self.prior.cross(self.Z, rows.X), mean, self.prior.variance(rows.X)

    def mean(self, X: Float[Array, "N D"]) -> Float[Array, "L N"]:
        return jnp.broadcast_to(self.model.prior.mean(X), (self.num_latents, len(X)))

    @property
    def num_latents(self) -> int:
        return self.model.likelihood.num_latents

    @property
    def chunk(self) -> int:
        return chunk_size(len(self.Z), self.num_latents)

    @property
    def jitter(self) -> Float[Array, "K 1"] | float:
        """Relative to each kernel's variance. The default must not compete with the noise."""
        prior, field = self.prior, self.likelihood.noise_field
        if not prior.follows_noise or field is None:
            return prior.jitter
        count = self.likelihood.num_target_columns
        noise = jnp.broadcast_to(getattr(self.likelihood, field) ** 2, count)
        noise = jnp.pad(noise, (0, max(0, self.num_latents - count)), constant_values=np.inf)
        noise = noise.reshape(len(prior.kernels), -1).min(1, keepdims=True)
        variance = prior.typical_variance(self.Z)
        is_less = _NOISE_SHARE * noise < prior.jitter * variance
        share = _NOISE_SHARE * jnp.where(is_less, noise, 1.0) / variance
        return jnp.where(is_less, jnp.maximum(share, _LEAST_JITTER), prior.jitter)

    def gram(self) -> Float[Array, "K M M"]:
        """`Kzz`, with its jitter."""
        return self.prior.jittered_gram(self.Z, self.jitter)

    def factorise(self) -> "Basis":
        return Basis(self, cholesky(self.gram()))


class Projection(eqx.Module):
    """The prior at some rows. `whitened` is `W = L⁻¹ Kzx`, so that `E[f | v] = mean + W'v`."""

    cross: Float[Array, "_ M N"]
    whitened: Float[Array, "_ M N"]
    mean: Float[Array, "L N"]
    variance: Float[Array, "K N"]

    @property
    def residual(self) -> Float[Array, "_ N"]:
        """The prior variance that the inducing values do not explain."""
        return self.variance - jnp.sum(self.whitened**2, axis=-2)


class AbstractFunctional(eqx.Module):
    """`G` quantities at each row that are linear in the latent function, such as its slopes."""

    @abc.abstractmethod
    def cross(
        self, prior: Prior, Z: Float[Array, "M D"], X: Float[Array, "N D"]
    ) -> Float[Array, "K M N G"]:
        """The prior covariance of the function at `Z` with the quantities at `X`."""

    @abc.abstractmethod
    def moments(
        self, prior: Prior, X: Float[Array, "N D"]
    ) -> tuple[Float[Array, "_ N G"], Float[Array, "K N G"]]:
        """Their prior means and variances."""


class Basis(eqx.Module):
    """The model and `Z` in `sparse`, with the `factor` of `Kzz`: the coordinates of `v`."""

    sparse: SparseModel
    factor: Cholesky

    can_diagonalise: ClassVar[bool] = True

    def project(self, rows: Rows) -> Projection:
        """The prior at `rows`, and their covariance with `v`."""
        cross, mean, variance = self.sparse.prior_at(rows)
        return Projection(cross, self.whiten(cross), mean, variance)

    def whiten(self, covariance: Float[Array, "_ M N"]) -> Float[Array, "_ M N"]:
        """From something's `covariance` with the inducing values, its covariance with `v`."""
        return self.if_delicate(
            lambda: self.factor.solve(covariance),
            lambda: lower_matmul(self.factor.inverse, covariance),
        )

    @property
    def jitter(self) -> Float[Array, "K 1"] | float:
        """That in the factorised matrix, relative to the prior variance."""
        return self.sparse.jitter

    def if_delicate(self, careful: Callable, quick: Callable) -> PyTree:
        """`quick()`, or `careful()` if the `ε / √jitter` error of `L⁻¹` could rival the jitter."""
        if isinstance(jitter := self.jitter, float):
            return careful() if jitter < _DELICATE_JITTER else quick()
        return lax.cond(jitter.min() < _DELICATE_JITTER, careful, quick)

    @property
    def num_neighbours(self) -> int:
        """How many training rows a new row is conditioned on, beside the inducing values."""
        return 0

    @property
    def chunk(self) -> int:
        """How many rows to predict at a time."""
        return self.sparse.chunk

    def noise_stddev(self) -> Float[Array, "K M"]:
        """Of what is added to the function to give each inducing value: here, the jitter."""
        prior, Z = self.sparse.prior, self.sparse.Z
        return jnp.sqrt(self.jitter * prior.typical_variance(Z)) * jnp.ones((1, len(Z)))

    # A basis that also conditions each row on its neighbours replaces the rest.

    def project_functional(self, functional: AbstractFunctional, rows: Rows) -> Projection:
        """As `project`, with the quantities of `functional` at each of `rows` side by side."""
        sparse = self.sparse
        cross, mean, variance = (
            part.reshape(*part.shape[:-2], -1)
            for part in (
                functional.cross(sparse.prior, sparse.Z, rows.X),
                *functional.moments(sparse.prior, rows.X),
            )
        )
        mean = jnp.broadcast_to(mean, (sparse.num_latents, mean.shape[1]))
        return Projection(cross, self.whiten(cross), mean, variance)

    def locate(self, X: AnyArray) -> AnyArray:
        """The neighbours of each row of `X`, which `project` takes as the rows' state."""
        return np.zeros((len(X), 0), np.int32)

    def residual_covariance(self, rows: Rows, projection: Projection) -> Float[Array, "K N N"]:
        """Between `rows`, of which `projection.residual` is the diagonal."""
        return self.sparse.prior.gram(rows.X) - projection.whitened.mT @ projection.whitened

    def filtered(self, function: Callable, rows: Rows, projection: Projection) -> Array:
        """`function` at `rows`, less what its values at the neighbours in `projection` predict."""
        return function(rows.X)

    def row_noise(self, key: Array, count: int, projection: Projection) -> tuple:
        """`count` draws by `key` of the neighbours' noise in `projection`, and its variance."""
        return 0.0, 0.0


class Design:
    """Rows in a basis, for summing over them more than once.

    Rows that fit in one chunk are projected once. More rows are projected afresh in each sum.
    """

    def __init__(self, basis: Basis, rows: Rows):
        self.basis, self.rows, self.likelihood = basis, rows, basis.sparse.likelihood
        fits = len(rows.weight) <= basis.sparse.chunk
        self._projection = basis.project(rows) if fits else None

    def sum(self, visit: Callable[[Rows, Projection], tuple], state: PyTree = None) -> tuple:
        """As `sum_rows`, with the per-row `state` passed along as `rows.state`."""
        return sum_rows(
            lambda rows: visit(rows, self._projection or self.basis.project(rows)),
            self.rows.with_state(state),
            self.basis.sparse.chunk,
        )
