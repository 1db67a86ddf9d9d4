"""The numbers that an optimiser moves, and the model that they stand for."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from dualgp._initialise.sample import Sample
from dualgp._numerics.modules import Module
from dualgp._sparse.basis import SparseModel
from dualgp.kernels.columns import discrete_columns
from dualgp.natural_gradients.ascent import Ascent
from dualgp.parameters import (
    LowerTriangular,
    Real,
    is_free,
    log_prior,
    trainable_mask,
)
from dualgp.training.steps.units import Units
from dualgp.variational_families import VariationalGaussian, WhitenedVariationalGaussian
from dualgp.variational_families.base import AbstractVariationalFamily


class Coordinates(Module):
    """The trainable arrays of `start`, either as they are stored or freed of their units.

    Free of units, positive parameters move in their logarithm, inducing inputs in proportion to
    their spread, and the rest as their parts' `step_units` say, so one step size suits any data.
    The moments of `u`, whose scales span those of `Kzz`, then move as those of `v`.
    """

    start: AbstractVariationalFamily
    moves_q: bool = eqx.field(static=True)
    whitens: bool = eqx.field(static=True)
    units: Units | None

    def __init__(self, start: AbstractVariationalFamily, sample: Sample | None, *, moves_q: bool):
        """With no `sample` of the data to take units from, the arrays move as they are stored."""
        self.start, self.moves_q = start, moves_q
        self.units = None if sample is None else Units.of(start, trainable(start, moves_q), sample)
        is_plain = all(map(is_free, start.stored_nodes(), (Real, LowerTriangular), strict=True))
        self.whitens = bool(sample) and moves_q and is_plain and type(start) is VariationalGaussian

    def initial(self) -> PyTree:
        return self.of(self.start)

    def of(self, q: AbstractVariationalFamily) -> PyTree:
        if self.whitens:
            posterior = q.posterior(q.sparse_model().factorise())
            q = q.with_stored(posterior.mean, posterior.factor)
        raw = trainable(q, self.moves_q)
        return raw if self.units is None else self.units.removed(raw)

    def model(self, params: PyTree) -> AbstractVariationalFamily:
        q = self.filled(params)
        if not self.whitens:
            return q
        basis = q.sparse_model().factorise()
        return q.with_stored(*VariationalGaussian.unwhitened(basis, *q.stored()))

    def held(self, params: PyTree) -> AbstractVariationalFamily:
        """The model, in the family that stores what the optimiser holds."""
        q = self.filled(params)
        held = object.__new__(WhitenedVariationalGaussian if self.whitens else type(q))
        vars(held).update(vars(q))
        return held

    def sparse_model(self, params: PyTree) -> SparseModel:
        return self.filled(params).sparse_model()

    def loss(self, params: PyTree, ascent: Ascent, bound: Array, gradient: PyTree) -> tuple:
        """The loss over its scale, less the log priors, and the gradient of that in `params`.

        `bound` is the value of `ascent`, and `gradient` is its gradient in the hyperparameters.
        """

        def others(params: PyTree) -> tuple[SparseModel, Array]:
            q, loss, data = self.filled(params), ascent.loss, ascent.data
            return q.sparse_model(), log_prior(q) - loss.penalty(q, data) / loss.scale(data)

        (_, extra), pullback = eqx.filter_vjp(others, params)
        (total,) = pullback((gradient, jnp.ones(())))
        return jax.tree.map(jnp.negative, (bound + extra, total))

    def filled(self, params: PyTree) -> AbstractVariationalFamily:
        first, rest = eqx.partition(self.start, _mask(self.start, self.moves_q))
        raw = params if self.units is None else self.units.restored(params, first)
        width = self.start.num_columns
        levels = discrete_columns(self.start.prior.kernels, width)
        if levels and isinstance(raw.inducing_inputs, Real):  # No optimiser may move a level.
            pinned = functools.partial(jnp.where, np.isin(np.arange(width), levels)[None])
            Z = jax.tree.map(pinned, first.inducing_inputs, raw.inducing_inputs)
            raw = raw._replace(inducing_inputs=Z)
        return eqx.combine(raw, rest)


def trainable(q: AbstractVariationalFamily, moves_q: bool) -> PyTree:
    return eqx.filter(q, _mask(q, moves_q))


def _mask(q: AbstractVariationalFamily, moves_q: bool) -> PyTree:
    mask = trainable_mask(q)
    if moves_q:
        return mask
    return eqx.tree_at(lambda q: q.stored_nodes(), mask, [False] * 2)
