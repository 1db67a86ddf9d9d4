"""The coordinates in which the inducing values are measured, and the rows in them.

With `L L' = Kzz`, the inducing values are `u = μ(Z) + L v`, so the prior on `v` is `N(0, I)`.
Arrays lead with a latent axis: `L` latent functions, and `K` kernels, where `K` is 1 or `L`.
"""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from dualgp._data.row_sums import Rows, chunk_size, sum_rows
from dualgp._numerics.linalg import Cholesky, cholesky, lower_matmul
from dualgp.gps import JointModel, Prior
from dualgp.likelihoods import AbstractLikelihood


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
    """The model and `Z` in `sparse`, with the `factor` of `Kzz`: the coordinates of `v`."""

    sparse: SparseModel
    factor: Cholesky

    def project(self, rows: Rows) -> Projection:
        """The prior at `rows`, and their covariance with `v`."""
        cross, mean, variance = self.sparse.prior_at(rows)
        factor = self.factor
        whitened = factor.solve(cross) if self.is_delicate else lower_matmul(factor.inverse, cross)
        return Projection(cross, whitened, mean, variance)

    @property
    def is_delicate(self) -> bool:
        """Whether a product with `L⁻¹`, which errs by `ε / √jitter`, could rival the jitter."""
        return self.sparse.prior.jitter < 1e-9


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
