"""What a family holds fixed while the hyperparameters move.

That choice decides two things: how whitened sites change with the basis, and the part of the
bound's gradient that comes through `Kzz`. docs/maths.md derives both.
"""

import abc

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from dualgp.linalg import (
    lower_half,
    lower_matmul,
    matmul,
    matmul_transposed,
    matvec,
    outer,
    sum_to,
    symmetric_matmul,
    upper_matmul,
    vecmat,
)
from dualgp.posterior import Basis, Posterior
from dualgp.sites import Sites


class Linearisation(eqx.Module):
    """What one pass shares between its parts. `gain` is `L⁻ᵀ (I - S)`."""

    basis: Basis
    posterior: Posterior
    covariance: Float[Array, "L M M"]
    gain: Float[Array, "L M M"]

    @staticmethod
    def at(basis: Basis, posterior: Posterior) -> "Linearisation":
        covariance = posterior.covariance
        explained = jnp.eye(covariance.shape[-1]) - covariance
        gain = upper_matmul(basis.factor.inverse_upper, explained)
        return Linearisation(basis, posterior, covariance, gain)

    def unwhiten(self, vector: Float[Array, "L M"]) -> Float[Array, "L M"]:
        return matvec(self.basis.factor.inverse_upper, vector)


class InducingAdjoints(eqx.Module):
    """The bound's derivatives in `Kzz`, in `μ(Z)`, and in `k(Z_new, Z)` through `Z_new` alone."""

    gram: Float[Array, "_ M M"]
    mean: Float[Array, "L M"] | None = None
    moved: Float[Array, "_ M M"] | None = None


class AbstractTransport(eqx.Module):
    @abc.abstractmethod
    def carry(self, sites: Sites, old: Basis, new: Basis) -> Sites:
        """`sites`, whitened in `old`, after the hyperparameters have moved to `new`."""

    @abc.abstractmethod
    def adjoints(self, point: Linearisation, slope: Sites) -> InducingAdjoints:
        """From `slope`, which ties each row's `α` and `β` into `g = W α` and `G = W β W'`."""


class HoldSites(AbstractTransport):
    """The sites stay what they were, projected onto the inducing values at the new inputs."""

    def carry(self, sites: Sites, old: Basis, new: Basis) -> Sites:
        prior, Z = new.hyper.model.prior, new.hyper.Z
        # As a correction to Kzz = L L', the projection is exactly the identity while Z stays put.
        moved = prior.cross(Z, old.hyper.Z) - prior.cross(Z, Z)
        whitened = new.factor.upper + lower_matmul(new.factor.inverse, moved)
        return sites.transformed(matmul(whitened, old.factor.inverse_upper))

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


class HoldWhitened(AbstractTransport):
    """`q(v)` stays what it was."""

    def carry(self, sites: Sites, old: Basis, new: Basis) -> Sites:
        return sites

    def adjoints(self, point: Linearisation, slope: Sites) -> InducingAdjoints:
        return InducingAdjoints(_through_whitening(point, _whitening_adjoint(point, slope)))


class HoldMoments(AbstractTransport):
    """`q(u)` stays what it was, so the prior's share of it changes basis too."""

    def carry(self, sites: Sites, old: Basis, new: Basis) -> Sites:
        identity = jnp.eye(len(new.hyper.Z))
        change = upper_matmul(new.factor.upper, old.factor.inverse_upper)
        shift = old.hyper.mean(old.hyper.Z) - new.hyper.mean(new.hyper.Z)
        whole = Sites(sites.vector, sites.matrix + identity).transformed(change)
        whole = whole.recentred(vecmat(shift, new.factor.inverse_upper))
        return Sites(whole.vector, whole.matrix - identity)

    def adjoints(self, point: Linearisation, slope: Sites) -> InducingAdjoints:
        mean = point.posterior.mean
        error = slope.vector - mean
        adjoint = _whitening_adjoint(point, slope) + outer(error, mean)
        # B S = I - S, and G S is the transpose of a product that the line above already needs.
        adjoint += jnp.eye(mean.shape[-1]) - point.covariance - (point.covariance @ slope.matrix).mT
        return InducingAdjoints(_through_whitening(point, adjoint), mean=-point.unwhiten(error))


def _whitening_adjoint(point: Linearisation, slope: Sites) -> Float[Array, "L M M"]:
    """The derivative of the rows' terms in `X`, where `W` becomes `(I + X) W`."""
    mean = point.posterior.mean
    return outer(mean, slope.vector) + slope.matrix - point.covariance @ slope.matrix


def _through_whitening(point: Linearisation, adjoint: Array) -> Float[Array, "K M M"]:
    inverse_upper = point.basis.factor.inverse_upper
    half = lower_half(sum_to(adjoint, len(inverse_upper)))
    return -matmul_transposed(upper_matmul(inverse_upper, half), inverse_upper)
