"""The exact and the neighbour model, which hold their training rows."""

from typing import final

import equinox as eqx
import numpy as np
import paramax
from jaxtyping import PyTree

from dualgp._data.dataset import Dataset
from dualgp._local import conditional, dense
from dualgp._local.neighbours import LocalBasis
from dualgp._local.observations import Observations
from dualgp._numerics.arrays import AnyArray
from dualgp._sparse.basis import Basis, SparseModel
from dualgp._sparse.posterior import Posterior
from dualgp._sparse.sites import Sites
from dualgp.prediction.fitted import AbstractFittedModel

#: A new row has this many times the neighbours of a training row: it pays, and is done only once.
_WIDER = 4


def _fixed(array: AnyArray | paramax.NonTrainable) -> paramax.NonTrainable:
    return paramax.non_trainable(array)


class AbstractRowPosterior(AbstractFittedModel):
    """Each row's site, as an observation of its latent values with Gaussian noise."""

    inputs: PyTree = eqx.field(converter=_fixed)
    targets: PyTree = eqx.field(converter=_fixed)
    root_precisions: PyTree = eqx.field(converter=_fixed)
    log_evidence: PyTree = eqx.field(converter=_fixed)

    _keeps_rows = True

    @property
    def num_columns(self) -> int:
        """The number of input columns, `D`."""
        return paramax.unwrap(self.inputs).shape[1]

    def _parts(self) -> tuple:
        """The model, the inputs and the observations, unwrapped."""
        model, X, *seen = paramax.unwrap(
            (self.model, self.inputs, self.targets, self.root_precisions)
        )
        return model, X, Observations(*seen)


@final
class ExactPosterior(AbstractRowPosterior):
    """The dense GP, from `fit_exact`. Each call factorises it, so `condition` it for many.

    Args:
        model: `prior * likelihood`.
        inputs: The training inputs, `(N, D)`.
        targets: What each row observes of each latent function, `(N, L)`, without its offset.
        root_precisions: One over the standard deviation of each of those observations.
        log_evidence: Of all the training rows, as `summary` shows it.
    """

    @staticmethod
    def before(model: PyTree, data: Dataset) -> "ExactPosterior":
        """The prior of `model`, on inputs like those of `data`: its one row says nothing."""
        X, zero = np.zeros((1, data.X.shape[1])), np.zeros((1, 1))
        q = ExactPosterior(model, X, zero, zero, np.zeros(()))
        return q.for_data(data)

    def _factorised(self) -> tuple[Basis, Posterior]:
        return dense.condition(*self._parts())


@final
class NeighbourPosterior(AbstractRowPosterior):
    """Inducing values, and a residual kept among near neighbours: from `fit_neighbours`.

    Args:
        model: `prior * likelihood`.
        inputs: As for `ExactPosterior`.
        targets: As for `ExactPosterior`.
        root_precisions: As for `ExactPosterior`.
        log_evidence: As for `ExactPosterior`.
        inducing_inputs: `(M, D)`.
        site_vector: What the rows say of the whitened inducing values, `(L, M)`.
        site_matrix: The precision that they add to those, `(L, M, M)`.
        num_neighbours: Of a training row. A new row is given four times as many.
    """

    inducing_inputs: PyTree = eqx.field(converter=_fixed)
    site_vector: PyTree = eqx.field(converter=_fixed)
    site_matrix: PyTree = eqx.field(converter=_fixed)
    num_neighbours: int = eqx.field(static=True)

    def _factorised(self) -> tuple[LocalBasis, Posterior]:
        model, X, seen = self._parts()
        Z, *sites = paramax.unwrap((self.inducing_inputs, self.site_vector, self.site_matrix))
        basis = conditional.factorise(SparseModel(model, Z))
        return LocalBasis.of(basis, X, seen, _WIDER * self.num_neighbours), Sites(
            *sites
        ).posterior()
