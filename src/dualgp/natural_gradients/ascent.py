"""A loss as a function of the sites: its value, and where a natural step would take them."""

import equinox as eqx
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Float

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import AnyArray
from dualgp._numerics.linalg import matvec, outer, symmetrise
from dualgp._sparse.basis import Basis, Design, SparseModel
from dualgp._sparse.one_pass import Pass, one_pass
from dualgp._sparse.posterior import Posterior
from dualgp._sparse.sites import Sites
from dualgp._sparse.transport import AbstractTransport, Linearisation
from dualgp.objectives.losses import Loss
from dualgp.variational_families.base import AbstractVariationalFamily


class Ascent:
    """The part of `loss` that the sites affect, negated and over its scale, as a bound is.

    `family` gives only the type and structure of `q`.
    """

    def __init__(self, loss: Loss, family: AbstractVariationalFamily, basis: Basis, data: Dataset):
        self.loss, self.family, self.basis, self.data = loss, family, basis, data
        self.design = Design(basis, loss.rows(data))
        self.is_elbo = loss.term is not None and loss.term.is_elbo

    def value(self, sites: Sites, posterior: Posterior) -> Float[Array, ""]:
        if self.loss.term is None:
            return self._value_in(self.basis, sites)
        return self.loss.term.bound(self.design, posterior)

    def at(
        self,
        sites: Sites | None,
        posterior: Posterior,
        transport: AbstractTransport,
        beta_floor: AnyArray | None = None,
        optimal: Sites | None = None,
    ) -> Pass:
        """What `one_pass` gives: from it if the loss has a row term, and by autodiff if not."""
        if self.loss.term is not None:
            point = Linearisation.at(self.basis, posterior)
            return one_pass(
                self.design, point, self.loss.term, transport, beta_floor, None, optimal
            )

        assert sites is not None

        def moving(arguments: tuple[SparseModel, Sites]) -> Float[Array, ""]:
            moved = arguments[0].factorise()
            return self._value_in(moved, transport.carry(arguments[1], self.basis, moved))

        value, (gradient, slope) = eqx.filter_value_and_grad(moving)((self.basis.sparse, sites))
        # Multiply by the inverse Fisher information, which in these coordinates is the precision.
        precision = sites.matrix + jnp.eye(sites.vector.shape[-1])[None]
        curvature = symmetrise(slope.matrix + outer(slope.vector, posterior.mean))
        step = Sites(
            matvec(precision, slope.vector), symmetrise(2 * precision @ curvature @ precision)
        )
        target = sites + step.recentred(posterior.mean)
        return Pass(value, target, None, jnp.zeros((), int), gradient, None)

    def _value_in(self, basis: Basis, sites: Sites) -> Float[Array, ""]:
        q = paramax.unwrap(self.family)._replace(
            model=basis.sparse.model, inducing_inputs=basis.sparse.Z
        )
        return -self.loss(q.with_sites(basis, sites), self.data) / self.loss.scale(self.data)
