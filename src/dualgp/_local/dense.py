"""The exact posterior: one Cholesky factor of all the rows."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dualgp._data.row_sums import Rows
from dualgp._local.observations import Observations, noisy, observe, remainders
from dualgp._numerics.linalg import Cholesky, cholesky, outer, substitute
from dualgp._sparse.basis import Basis, SparseModel
from dualgp._sparse.posterior import Posterior, non_negative
from dualgp.gps import JointModel, Prior

MOST_ENTRIES = 10_000**2  # In one (L, N, N) array, of which a fit holds about eight.


def require_size(caller: str, num_rows: int, num_latents: int) -> None:
    if num_latents * num_rows**2 > MOST_ENTRIES:
        raise ValueError(
            f"{caller} takes at most {int((MOST_ENTRIES / num_latents) ** 0.5):,} rows with "
            f"{num_latents} latent function(s), but got {num_rows:,}: its time is cubic in them. "
            "Use fit_neighbours, which is nearly as accurate at a linear cost."
        )


def _system(prior: Prior, X: Float[Array, "N D"], seen: Observations) -> tuple[Array, Array]:
    root = seen.root.T
    return noisy(prior.gram(X), root, len(X)), root * (seen.target.T - prior.mean(X))


@jax.custom_jvp
def _log_density(matrix: Float[Array, "L N N"], residual: Float[Array, "L N"]) -> Array:
    """Of `residual` under `N(0, matrix)`, without the powers of 2π."""
    return _with_factor(cholesky(matrix), residual)[0]


def _with_factor(factor: Cholesky, residual: Array) -> tuple[Array, Array]:
    whitened = substitute(factor.upper, residual[..., None], transpose=True)
    log_scale = -jnp.log(jnp.diagonal(factor.upper, axis1=-2, axis2=-1)).sum()
    solved = substitute(factor.upper, whitened, transpose=False)[..., 0]
    return log_scale - jnp.sum(whitened**2) / 2, solved


@_log_density.defjvp
def _log_density_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """One product gives the inverse, where differentiating the factorisation would take four."""
    factor = cholesky(primals[0])
    value, solved = _with_factor(factor, primals[1])
    slope = outer(solved, solved) - factor.inverse_of_product()
    return value, jnp.sum(slope * tangents[0]) / 2 - jnp.sum(solved * tangents[1])


def evidence(model: JointModel, rows: Rows) -> Float[Array, ""]:
    """The log marginal likelihood for Gaussian noise, and otherwise the ELBO of `rows.state`."""
    system = _system(model.prior, rows.X, observe(model.likelihood, rows))
    return _log_density(*system) + remainders(model.likelihood, rows).sum()


def cavities(prior: Prior, X: Float[Array, "N D"], seen: Observations) -> tuple[Array, Array]:
    """Each row's latent mean and variance `(N, L)` given the others. `seen.root` must not be 0."""
    matrix, residual = _system(prior, X, seen)
    factor = cholesky(matrix)
    solved, kept = _with_factor(factor, residual)[1].T, jnp.sum(factor.inverse_upper**2, -1).T
    return seen.target - solved / (kept * seen.root), non_negative((1 / kept - 1) / seen.root**2)


def condition(model: JointModel, X: Float[Array, "N D"], seen: Observations) -> tuple:
    """As a sparse posterior, whose inducing values are the observations and are known exactly."""
    matrix, residual = _system(model.prior, X, seen)
    upper = cholesky(matrix).upper
    mean = substitute(upper, residual[..., None], transpose=True)[..., 0]
    basis = ObservedBasis(SparseModel(model, X), Cholesky(upper, upper[:, :0, :0]), seen.root.T)
    return basis, Posterior(mean, jnp.zeros((*mean.shape, 0)), is_upper=True)


class ObservedBasis(Basis):
    """Whitens noisy observations at `sparse.Z`. `factor` is of `I + T K T`, with no inverse."""

    root: Float[Array, "L N"]

    can_diagonalise = False

    def whiten(self, covariance: Float[Array, "_ M N"]) -> Float[Array, "L M N"]:
        return substitute(self.factor.upper, self.root[..., None] * covariance, transpose=True)

    @property
    def chunk(self) -> int:
        return max(256, 2**21 // self.root.size)

    def noise_stddev(self) -> Float[Array, "L N"]:
        return jnp.where(self.root > 0, 1 / jnp.where(self.root > 0, self.root, 1.0), 0.0)
