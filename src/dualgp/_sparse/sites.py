"""Likelihood sites, tied to the inducing values (Adam, Chang, Khan and Solin, 2021)."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dualgp._data.row_sums import Rows
from dualgp._numerics.linalg import cholesky, invert_lower, matmul, matvec, symmetric_matmul, vecmat
from dualgp._sparse.basis import Design, Projection, SparseModel
from dualgp._sparse.posterior import Posterior

#: The least precision of a row's site, relative to the prior's: the default `beta_floor`.
LEAST_PRECISION = 1e-8


class Sites(eqx.Module):
    """The factor `exp(vector'v - v' matrix v / 2)` that turns the prior on `v` into `q(v)`."""

    vector: Float[Array, "L M"]
    matrix: Float[Array, "L M M"]

    @staticmethod
    def flat(sparse: SparseModel) -> "Sites":
        """The factor that changes nothing, in the shape that `sparse` calls for."""
        shape = (sparse.num_latents, len(sparse.Z))
        return Sites(jnp.zeros(shape), jnp.zeros((*shape, shape[-1])))

    @staticmethod
    def tie(
        projection: Projection, shift: Float[Array, "L N"], precision: Float[Array, "L N"]
    ) -> "Sites":
        """The product over `projection`'s rows of `exp(shift g - precision g² / 2)`, `g = w'v`."""
        whitened = projection.whitened
        matrix = symmetric_matmul(whitened * precision[:, None], whitened)
        return Sites(matvec(whitened, shift), matrix)

    @staticmethod
    def of(posterior: Posterior) -> "Sites":
        """The factor that turns the prior into `posterior`."""
        factor = posterior.factor
        inverse = invert_lower(factor.mT) if posterior.is_upper else invert_lower(factor).mT
        precision = symmetric_matmul(inverse, inverse)
        vector = matvec(inverse, vecmat(posterior.mean, inverse))
        return Sites(vector, precision - jnp.eye(precision.shape[-1])[None])

    def posterior(self) -> Posterior:
        """The prior times this factor, normalised."""
        factor = cholesky(self.matrix + jnp.eye(self.matrix.shape[-1])[None]).inverse_upper
        return Posterior(matvec(factor, vecmat(self.vector, factor)), factor, is_upper=True)

    def log_normaliser(self) -> Float[Array, ""]:
        """The log of the factor's expectation under the prior."""
        posterior = self.posterior()
        mean = posterior.mean
        # Equal to vector'mean, but stationary in the mean, whose rounding error then drops out.
        peak = jnp.sum(mean * (self.vector + self.slope_at(mean) - mean))
        return (peak + posterior.logdet()) / 2

    def expected_log(self, posterior: Posterior) -> Float[Array, ""]:
        """The expectation of the factor's logarithm under `posterior`."""
        linear = jnp.sum(posterior.mean * (self.vector + self.slope_at(posterior.mean)))
        return (linear - jnp.sum(self.matrix * posterior.covariance)) / 2

    def __add__(self, other: "Sites") -> "Sites":
        return jax.tree.map(jnp.add, self, other)

    def __sub__(self, other: "Sites") -> "Sites":
        return jax.tree.map(jnp.subtract, self, other)

    def slope_at(self, point: Float[Array, "L M"]) -> Float[Array, "L M"]:
        """The gradient of the factor's logarithm at `point`."""
        return self.vector - matvec(self.matrix, point)

    def recentred(self, mean: Float[Array, "L M"]) -> "Sites":
        """The same factor as a function of `v`, if it was one of `v - mean`."""
        return Sites(self.vector + matvec(self.matrix, mean), self.matrix)

    def transformed(self, change: Float[Array, "K P M"]) -> "Sites":
        """The same factor as a function of `v_new`, where `v = change' v_new`."""
        matrix = symmetric_matmul(matmul(change, self.matrix), change)
        return Sites(matvec(change, self.vector), matrix)


class RowSites(eqx.Module):
    """One site for each row and latent, `exp(shift f - precision f² / 2)`, before tying.

    They do not mention the kernel or the inducing inputs, so they survive a change in either.
    """

    shift: Float[Array, "N L"]
    precision: Float[Array, "N L"]

    @staticmethod
    def flat(num_rows: int, num_latents: int) -> "RowSites":
        return RowSites(*jnp.zeros((2, num_rows, num_latents)))

    @staticmethod
    def matching(
        mean: Float[Array, "L N"], alpha: Float[Array, "L N"], beta: Float[Array, "L N"]
    ) -> "RowSites":
        """The sites whose log has slope `alpha` and curvature `-beta` at `mean`."""
        return RowSites((alpha + beta * mean).T, beta.T)

    def tie(self, rows: Rows, projection: Projection) -> Sites:
        centred = self.shift.T - self.precision.T * projection.mean
        return Sites.tie(projection, rows.weight * centred, rows.weight * self.precision.T)

    def tie_all(self, design: Design) -> Sites:
        return design.sum(lambda rows, projection: (rows.state.tie(rows, projection), None), self)[
            0
        ]

    def without_negative(self) -> "RowSites":
        """Sites that give a proper posterior under any prior."""
        return jax.tree.map(lambda part: jnp.where(self.precision < 0, 0.0, part), self)


def towards[AnySites: (Sites, RowSites)](
    sites: AnySites, target: AnySites, rate: Array
) -> AnySites:
    """The convex combination with `target` that is a natural step of size `rate`."""
    return jax.tree.map(lambda old, new: (1 - rate) * old + rate * new, sites, target)
