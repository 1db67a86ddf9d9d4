"""The family that stores the likelihood's sites."""

from typing import ClassVar, final

from jaxtyping import Array, Float

from dualgp._numerics.arrays import AnyArray
from dualgp._numerics.linalg import (
    lower_matmul,
    matmul,
    matmul_transposed,
    matvec,
    outer,
    sum_to,
    symmetric_matmul,
    symmetrise,
    vecmat,
)
from dualgp._sparse.basis import Basis
from dualgp._sparse.posterior import Posterior
from dualgp._sparse.sites import Sites
from dualgp._sparse.transport import AbstractTransport, InducingAdjoints, Linearisation
from dualgp.gps import JointModel
from dualgp.parameters import Learnable, Real, learnable
from dualgp.variational_families.base import AbstractVariationalFamily, Stored, Value


@final
class HoldSites(AbstractTransport):
    """The sites stay what they were, projected onto the inducing values at the new inputs."""

    def carry(self, sites: Sites, old: Basis, new: Basis, pairs: Array | None = None) -> Sites:
        """`sites`, whitened in `old`, projected onto the inducing values of `new`.

        `pairs` marks which new inducing value is which old one. By default each is its own.
        """
        return sites.transformed(_projection(old, new, pairs))

    def carry_about(self, sites: Sites, mean: Float[Array, "L M"], old: Basis, new: Basis) -> Sites:
        """`carry` from `old`, with the part of `mean` that `new` cannot express held as known.

        Otherwise the sites ask for that part too, and the mean grows to supply it. Under a rough
        kernel it does so in proportion to the move, whatever its direction, so moves compound.
        """
        prior, change, inverse = new.sparse.prior, _projection(old, new), old.factor.inverse_upper
        # That part is the old values' covariance given the new, times the mean's weights. Both of
        # its terms are under the new kernel, so they cancel however the hyperparameters have moved.
        weights, Z, moved = matvec(inverse, mean), old.sparse.Z, new.sparse.Z
        whole = vecmat(matvec(new.factor.upper, weights), new.factor.upper)
        whole += matvec(prior.cross(Z, Z) - prior.cross(moved, moved), weights)
        lost = vecmat(whole, inverse) - vecmat(matvec(change, mean), change)
        return sites.recentred(-lost).transformed(change)

    def adjoints(self, point: Linearisation, slope: Sites) -> InducingAdjoints:
        inverse_upper, gain = point.basis.factor.inverse_upper, point.gain
        count = len(inverse_upper)
        weights = point.unwhiten(point.posterior.mean)
        error = slope.vector - point.posterior.mean
        curved = matmul(gain, slope.matrix)
        quadratic = sum_to(symmetric_matmul(curved + gain, gain), count)
        pull = matvec(gain, error)
        gram = -quadratic / 2 - sum_to(outer(pull + weights / 2, weights), count)
        exchange = outer(pull, weights) - outer(weights, point.unwhiten(error) - pull)
        linear = matmul_transposed(sum_to(curved, count), inverse_upper)
        return InducingAdjoints(gram, moved=quadratic - linear + sum_to(exchange, count))


def _projection(old: Basis, new: Basis, pairs: Array | None = None) -> Float[Array, "K P M"]:
    """The matrix whose transpose predicts the old `v` from the new."""

    def paired(matrices: Array) -> Array:
        return matrices if pairs is None else matmul(matrices, pairs[None].astype(float))

    prior, Z = new.sparse.prior, new.sparse.Z
    # As a correction to Kzz = L L', an input that stays put keeps its jitter and white noise.
    moved = prior.cross(Z, old.sparse.Z) - paired(prior.cross(Z, Z))
    whitened = paired(new.factor.upper) + lower_matmul(new.factor.inverse, moved)
    return matmul(whitened, old.factor.inverse_upper)


@final
class DualVariationalGaussian(AbstractVariationalFamily):
    """t-SVGP (Adam et al., 2021): `q(u) ∝ p(u) exp(λ1'ũ - ũ'Λ2 ũ / 2)`, with `ũ = u - μ(Z)`.

    The sites start at zero, which is the prior.

    Args:
        model: `prior * likelihood`.
        inducing_inputs: `(M, D)`, or `(M,)` for one column. A frame's names become `input_names`.
        dual_vector: `λ1`: `(M, L)` for `L` latent functions, or `(M,)` for one.
        dual_matrix: `Λ2`: `(M, M)`, or `(L, M, M)` for several latents.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> model = gp.gps.Prior(gp.kernels.RBF(1.0)) * gp.likelihoods.Gaussian(1.0)
        >>> q = gp.variational_families.DualVariationalGaussian(model, [0.0, 1.0])
        >>> mean, variance = gp.update(q, gp.Dataset([0.0], [1.0])).marginals([0.0])
        >>> print(f"{mean[0]:.2f}, {variance[0]:.2f}")
        0.50, 0.50
    """

    dual_vector: Learnable = learnable(Real, "dual_vector")
    dual_matrix: Learnable = learnable(Real, "dual_matrix")

    stored_fields: ClassVar[tuple[str, str]] = ("dual_vector", "dual_matrix")
    transport: ClassVar[AbstractTransport] = HoldSites()
    stores_sites: ClassVar[bool] = True
    holds_any_gaussian: ClassVar[bool] = True

    def __init__(
        self,
        model: JointModel,
        inducing_inputs: Value,
        dual_vector: Value | None = None,
        dual_matrix: Value | None = None,
    ):
        super().__init__(model, inducing_inputs, dual_vector, dual_matrix)

    def sites(self, basis: Basis) -> Sites:
        return Sites(*self.stored()).transformed(basis.factor.upper)

    def posterior(self, basis: Basis) -> Posterior:
        return self.sites(basis).posterior()

    def store(self, basis: Basis, sites: Sites) -> Stored:
        solve = basis.factor.solve_upper
        return solve(sites.vector[..., None])[..., 0], symmetrise(solve(solve(sites.matrix).mT))

    def stored_prior(self) -> tuple[AnyArray, AnyArray]:
        return self._zeros()
