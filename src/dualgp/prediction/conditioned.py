"""Predictions from a posterior that has been factorised once."""

import functools
from collections.abc import Callable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dualgp._data.row_maps import RowMap, once_per_object
from dualgp._data.row_sums import Rows
from dualgp._data.tables import as_table, in_order
from dualgp._numerics.arrays import (
    ArrayLike,
    Integer,
    Key,
    as_columns,
    as_float,
    as_inputs,
    is_tracing,
    require_finite,
)
from dualgp._numerics.frames import Names
from dualgp._numerics.jit import compiled
from dualgp._numerics.linalg import vecmat
from dualgp._numerics.modules import Module
from dualgp._sparse.basis import Basis, SparseModel
from dualgp._sparse.posterior import Posterior, non_negative
from dualgp.distributions import Marginals
from dualgp.likelihoods.predictive import Predictive
from dualgp.prediction import functionals
from dualgp.prediction.joint import LatentGaussian
from dualgp.prediction.samples import (
    DEFAULT_NUM_FEATURES,
    FunctionSamples,
    at_inputs,
    latents_last,
    per_call,
    sample_functions,
)

_BULK_ROWS_PER_INDUCING = 32  # From here on, an eigendecomposition pays for itself in one call.
_ROUNDING = 1e-9


@final
class ConditionedPosterior(Module):
    """What `q.condition()` returns: the same predictions as `q`, with no factorisation per call.

    It is a snapshot, for serving. Train, update and save `q` itself.

    Attributes:
        basis: The hyperparameters, with their factor of `Kzz`.
        posterior: The whitened `q(v)`.
        is_reused: Whether further work in the first call, to speed up later ones, is worth while.
        input_names: As for `q`.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> model = gp.gps.Prior(gp.kernels.RBF(1.0)) * gp.likelihoods.Gaussian(1.0)
        >>> q = gp.variational_families.DualVariationalGaussian(model, [0.0, 1.0])
        >>> served = gp.update(q, gp.Dataset([0.0], [1.0])).condition()
        >>> mean, variance = served.marginals([[0.0]])
        >>> print(f"{mean[0]:.2f}, {variance[0]:.2f}")
        0.50, 0.50
    """

    basis: Basis
    posterior: Posterior
    is_reused: bool = eqx.field(static=True, default=False)
    input_names: Names = eqx.field(static=True, default=None)

    @property  # Equinox takes as long to bind a method as XLA takes to predict a row.
    def marginals(self) -> Callable[[ArrayLike], tuple[Array, Array]]:
        """`marginals(X)`: the latent mean and variance, each `(N,)` or `(N, latents)`."""
        return _fastest_map(self) if self.is_reused else functools.partial(_marginals_once, self)

    def __call__(self, X: ArrayLike) -> "LatentGaussian":
        """The joint Gaussian over the latent function.

        Args:
            X: `(N, D)` inputs, or `(N,)` for one column. A frame is matched by name.
        """
        X = as_inputs("X", in_order("X", X, self.input_names), self.basis.sparse.Z.shape[1])
        return LatentGaussian(*self.marginals(X), self.basis, self.posterior, X)

    def predict_y(
        self, X: ArrayLike, *, offset: ArrayLike | None = None, **options: ArrayLike
    ) -> Predictive:
        """The distribution of new observations.

        Args:
            X: `(N, D)` inputs, or `(N,)` for one column. A frame is matched by name.
            offset: Added to the latent function: one number, or one for each row and latent.
            **options: For the likelihood, such as the binomial's `trials`.
        """
        mean, variance = self.marginals(X)
        model = self.basis.sparse.model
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

    def components(self, X: ArrayLike) -> tuple[tuple[Array, Array], ...]:
        """For each summand of the kernel, in order: its `(mean, variance)`.

        Args:
            X: `(N, D)` inputs, or `(N,)` for one column. A frame is matched by name.
        """
        return functionals.components(self.basis, self.posterior, self.input_names, X)

    def gradients(self, X: ArrayLike) -> tuple[Float[Array, "N D *L"], Float[Array, "N D *L"]]:
        """The mean and variance of the latent function's slope along each column.

        Args:
            X: `(N, D)` inputs, or `(N,)` for one column. A frame is matched by name.
        """
        return functionals.gradients(self.basis, self.posterior, self.input_names, X)

    def sample_functions(
        self, key: Key, num_samples: Integer, *, num_features: Integer = DEFAULT_NUM_FEATURES
    ) -> FunctionSamples:
        """Draws of the latent function, as one callable from `X` to `(num_samples, N)`.

        Args:
            key: A JAX random key.
            num_samples: The number of functions.
            num_features: Random features for the part of the prior that the inducing values leave
                unexplained. Means and variances are exact with any number.
        """
        samples = sample_functions(self.basis, self.posterior, key, num_samples, num_features)
        return samples._replace(input_names=self.input_names)


class Diagonalised(eqx.Module):
    """`q(v)` along the axes of its covariance, where one product gives both marginal moments.

    Folding `Kzz⁻¹` into one matrix would also do that, but would square the condition number.
    """

    sparse: SparseModel
    whitener: Float[Array, "L M M"]
    mean: Float[Array, "L M"]
    shrinkage: Float[Array, "L M"]
    is_accurate: Array | bool


@compiled
def _diagonalise(conditioned: ConditionedPosterior) -> Diagonalised:
    basis, posterior = conditioned.basis, conditioned.posterior
    variances, axes = jax.lax.map(jnp.linalg.eigh, posterior.covariance)
    whitener = axes.mT @ basis.factor.inverse
    return Diagonalised(
        basis.sparse,
        whitener,
        vecmat(posterior.mean, axes),
        1 - variances,
        basis.if_delicate(lambda: False, lambda: True),
    )


def _direct_marginals(
    conditioned: ConditionedPosterior, X: Array, near: Array | None = None
) -> tuple:
    projection = conditioned.basis.project(Rows.at(X).with_state(near))
    moments = conditioned.posterior.marginals(projection)
    return _for_users(moments.mean, moments.variance, projection.variance)


def _diagonal_marginals(diagonalised: Diagonalised, X: Float[Array, "N D"]) -> tuple:
    cross, mean, variance = diagonalised.sparse.prior_at(Rows.at(X))
    whitened = diagonalised.whitener @ cross
    explained = jnp.sum(diagonalised.shrinkage[..., None] * whitened**2, axis=-2)
    mean += vecmat(diagonalised.mean, whitened)
    return _for_users(mean, non_negative(variance - explained), variance)


def _for_users(mean: Array, variance: Array, prior_variance: Array) -> tuple[Array, Array]:
    # Only rounding is clipped: outliers under a heavy-tailed likelihood can really add variance.
    excess = jax.lax.stop_gradient(variance - prior_variance)
    is_rounding = (excess > 0) & (excess < _ROUNDING * prior_variance)
    return latents_last(mean), latents_last(variance - jnp.where(is_rounding, excess, 0.0))


def _row_map(conditioned: ConditionedPosterior, diagonalise: bool) -> Callable:
    basis, chunk = conditioned.basis, conditioned.basis.chunk
    # A trace would diagonalise in every call, and repeated eigenvalues have no derivative.
    may_diagonalise = diagonalise and basis.can_diagonalise and not is_tracing()
    if may_diagonalise and (diagonalised := _diagonalise(conditioned)).is_accurate:
        row_map = RowMap(_diagonal_marginals, diagonalised, chunk)
    else:
        row_map = RowMap(_direct_marginals, conditioned, chunk, per_call=per_call(basis, chunk))
    return at_inputs(row_map, basis, conditioned.input_names)


_fastest_map = once_per_object(functools.partial(_row_map, diagonalise=True))


def _marginals_once(conditioned: ConditionedPosterior, X: ArrayLike) -> tuple[Array, Array]:
    X = as_table("X", in_order("X", X, conditioned.input_names))
    is_bulk = len(X) > _BULK_ROWS_PER_INDUCING * len(conditioned.basis.sparse.Z)
    return _row_map(conditioned, diagonalise=is_bulk)(X)
