"""What a family holds fixed while the hyperparameters move.

That choice decides two things: how whitened sites change with the basis, and the part of the
bound's gradient that comes through `Kzz`. docs/maths.md derives both.
"""

import abc

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from dualgp._numerics.linalg import matvec, upper_matmul
from dualgp._sparse.basis import Basis
from dualgp._sparse.posterior import Posterior
from dualgp._sparse.sites import Sites


class Linearisation(eqx.Module):
    """What one pass shares between its parts. `gain` is `L⁻ᵀ (I - S)`."""

    basis: Basis
    posterior: Posterior
    covariance: Float[Array, "L M M"]
    gain: Float[Array, "L M M"]

    @staticmethod
    def at(basis: Basis, posterior: Posterior) -> "Linearisation":
        covariance = posterior.covariance
        explained = jnp.eye(covariance.shape[-1])[None] - covariance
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

    def carry_about(self, sites: Sites, mean: Float[Array, "L M"], old: Basis, new: Basis) -> Sites:
        """`carry`, for one of many small moves from `old` to `new` of `sites` near this `mean`."""
        return self.carry(sites, old, new)

    @abc.abstractmethod
    def adjoints(self, point: Linearisation, slope: Sites) -> InducingAdjoints:
        """At `point`. `slope` ties each row's `α` and `β` into `g = W α` and `G = W β W'`."""
