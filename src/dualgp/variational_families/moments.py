"""The families that store a mean and a covariance."""

from typing import ClassVar, final

import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float, PyTree

from dualgp._numerics.arrays import AnyArray
from dualgp._numerics.jit import compiled
from dualgp._numerics.linalg import (
    cholesky,
    lower_half,
    matmul_transposed,
    matvec,
    outer,
    sum_to,
    upper_matmul,
    vecmat,
)
from dualgp._sparse.basis import Basis, SparseModel
from dualgp._sparse.posterior import Posterior
from dualgp._sparse.sites import Sites
from dualgp._sparse.transport import AbstractTransport, InducingAdjoints, Linearisation
from dualgp.gps import JointModel
from dualgp.parameters import Learnable, LowerTriangular, Real, learnable
from dualgp.variational_families.base import AbstractVariationalFamily, Stored, Value


@final
class HoldWhitened(AbstractTransport):
    """`q(v)` stays what it was."""

    def carry(self, sites: Sites, old: Basis, new: Basis) -> Sites:
        return sites

    def adjoints(self, point: Linearisation, slope: Sites) -> InducingAdjoints:
        return InducingAdjoints(_through_whitening(point, _whitening_adjoint(point, slope)))


@final
class HoldMoments(AbstractTransport):
    """`q(u)` stays what it was, so the prior's share of it changes basis too."""

    def carry(self, sites: Sites, old: Basis, new: Basis) -> Sites:
        identity = jnp.eye(len(new.sparse.Z))[None]
        change = upper_matmul(new.factor.upper, old.factor.inverse_upper)
        shift = old.sparse.mean(old.sparse.Z) - new.sparse.mean(new.sparse.Z)
        whole = Sites(sites.vector, sites.matrix + identity).transformed(change)
        whole = whole.recentred(vecmat(shift, new.factor.inverse_upper))
        return Sites(whole.vector, whole.matrix - identity)

    def adjoints(self, point: Linearisation, slope: Sites) -> InducingAdjoints:
        mean = point.posterior.mean
        error = slope.vector - mean
        adjoint = _whitening_adjoint(point, slope) + outer(error, mean)
        # B S = I - S, and G S is the transpose of a product that the line above already needs.
        identity = jnp.eye(mean.shape[-1])[None]
        adjoint += identity - point.covariance - (point.covariance @ slope.matrix).mT
        return InducingAdjoints(_through_whitening(point, adjoint), mean=-point.unwhiten(error))


def _whitening_adjoint(point: Linearisation, slope: Sites) -> Float[Array, "L M M"]:
    """The derivative of the rows' terms in `X`, where `W` becomes `(I + X) W`."""
    mean = point.posterior.mean
    return outer(mean, slope.vector) + slope.matrix - point.covariance @ slope.matrix


def _through_whitening(point: Linearisation, adjoint: Array) -> Float[Array, "K M M"]:
    inverse_upper = point.basis.factor.inverse_upper
    half = lower_half(sum_to(adjoint, len(inverse_upper)))
    return -matmul_transposed(upper_matmul(inverse_upper, half), inverse_upper)


class AbstractMomentFamily(AbstractVariationalFamily):
    """Stores a mean, and the lower Cholesky factor of a covariance.

    A subclass defines `posterior`, `store`, `stored_prior` and `transport`.

    Args:
        model: `prior * likelihood`.
        inducing_inputs: `(M, D)`, or `(M,)` for one column. A frame's names become `input_names`.
        variational_mean: `(M, L)` for `L` latent functions, or `(M,)` for one.
        variational_root_covariance: Lower triangular: `(M, M)`, or `(L, M, M)` for several latents.
    """

    variational_mean: Learnable = learnable(Real, "variational_mean")
    variational_root_covariance: Learnable = learnable(
        LowerTriangular, "variational_root_covariance"
    )

    stored_fields: ClassVar[tuple[str, str]] = ("variational_mean", "variational_root_covariance")

    def __init__(
        self,
        model: JointModel,
        inducing_inputs: Value,
        variational_mean: Value | None = None,
        variational_root_covariance: Value | None = None,
    ):
        super().__init__(model, inducing_inputs, variational_mean, variational_root_covariance)


@final
class WhitenedVariationalGaussian(AbstractMomentFamily):
    """The moments of `v`, where `u = μ(Z) + chol(Kzz) v`. They start at the prior.

    Args:
        model: `prior * likelihood`.
        inducing_inputs: `(M, D)`, or `(M,)` for one column. A frame's names become `input_names`.
        variational_mean: `(M, L)` for `L` latent functions, or `(M,)` for one.
        variational_root_covariance: Lower triangular: `(M, M)`, or `(L, M, M)` for several latents.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> model = gp.gps.Prior(gp.kernels.RBF(1.0)) * gp.likelihoods.Gaussian(1.0)
        >>> q = gp.variational_families.WhitenedVariationalGaussian(model, [0.0, 1.0])
        >>> mean, variance = gp.update(q, gp.Dataset([0.0], [1.0])).marginals([0.0])
        >>> print(f"{mean[0]:.2f}, {variance[0]:.2f}")
        0.50, 0.50
    """

    transport: ClassVar[AbstractTransport] = HoldWhitened()
    holds_any_gaussian: ClassVar[bool] = True

    def posterior(self, basis: Basis) -> Posterior:
        mean, root = self.stored()
        return Posterior(mean, root, is_upper=False)

    def store(self, basis: Basis, sites: Sites) -> Stored:
        return _whitened_moments(sites)

    def stored_prior(self) -> tuple[AnyArray, AnyArray]:
        vector, matrix = self._zeros()
        return vector, matrix + np.eye(matrix.shape[-1])


@final
class VariationalGaussian(AbstractMomentFamily):
    """SVGP (Hensman et al., 2013): the moments of `u` itself. They start at the prior.

    Args:
        model: `prior * likelihood`.
        inducing_inputs: `(M, D)`, or `(M,)` for one column. A frame's names become `input_names`.
        variational_mean: `(M, L)` for `L` latent functions, or `(M,)` for one.
        variational_root_covariance: Lower triangular: `(M, M)`, or `(L, M, M)` for several latents.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> model = gp.gps.Prior(gp.kernels.RBF(1.0)) * gp.likelihoods.Gaussian(1.0)
        >>> q = gp.variational_families.VariationalGaussian(model, [0.0, 1.0])
        >>> mean, variance = gp.update(q, gp.Dataset([0.0], [1.0])).marginals([0.0])
        >>> print(f"{mean[0]:.2f}, {variance[0]:.2f}")
        0.50, 0.50
    """

    transport: ClassVar[AbstractTransport] = HoldMoments()
    holds_any_gaussian: ClassVar[bool] = True

    def posterior(self, basis: Basis) -> Posterior:
        mean, root = self.stored()
        centred = mean - basis.sparse.mean(basis.sparse.Z)
        solve = basis.factor.solve
        return Posterior(solve(centred[..., None])[..., 0], solve(root), is_upper=False)

    def store(self, basis: Basis, sites: Sites) -> Stored:
        return self.unwhitened(basis, *_whitened_moments(sites))

    @staticmethod
    def unwhitened(basis: Basis, mean: Array, root: Array) -> Stored:
        """The moments of `u`, from the `mean` and covariance `root` of `v` in `basis`."""
        lower = basis.factor.lower
        return basis.sparse.mean(basis.sparse.Z) + matvec(lower, mean), lower @ root

    def stored_prior(self) -> tuple[AnyArray, AnyArray]:
        return _prior_moments(self.model, self.inducing_inputs)


def _whitened_moments(sites: Sites) -> Stored:
    posterior = sites.posterior()
    return posterior.mean, cholesky(posterior.covariance).lower


@compiled
def _prior_moments(model: PyTree, inducing_inputs: Value) -> Stored:
    sparse = SparseModel(*paramax.unwrap((model, inducing_inputs)))
    mean, lower = sparse.mean(sparse.Z), sparse.factorise().factor.lower
    return mean, jnp.broadcast_to(lower, (len(mean), *lower.shape[1:]))
