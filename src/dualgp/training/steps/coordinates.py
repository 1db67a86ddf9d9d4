"""The numbers that an optimiser moves, and the model that they stand for."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from dualgp._numerics.jit import compiled
from dualgp._numerics.modules import Module
from dualgp._sparse.basis import SparseModel
from dualgp.inducing import grid_spacing
from dualgp.mean_functions import Constant, Linear
from dualgp.natural_gradients.ascent import Ascent
from dualgp.parameters import (
    LowerTriangular,
    PositiveReal,
    Real,
    inverse_softplus,
    is_free,
    log_prior,
    trainable_mask,
)
from dualgp.variational_families import VariationalGaussian, WhitenedVariationalGaussian
from dualgp.variational_families.base import AbstractVariationalFamily


class Coordinates(Module):
    """The trainable arrays of `start`, either as they are stored or freed of their units.

    Free of units, positive parameters move in their logarithm, inducing inputs in proportion to
    their spread, and means in prior standard deviations, so one step size suits data on any scale.
    The moments of `u`, whose scales span those of `Kzz`, then move as those of `v`.
    """

    start: AbstractVariationalFamily
    moves_q: bool = eqx.field(static=True)
    whitens: bool = eqx.field(static=True)
    units: PyTree

    def __init__(self, start: AbstractVariationalFamily, *, moves_q: bool, unit_free: bool):
        self.start, self.moves_q = start, moves_q
        is_plain = all(map(is_free, start.stored_nodes(), (Real, LowerTriangular)))
        self.whitens = unit_free and moves_q and is_plain and type(start) is VariationalGaussian
        self.units = _units(start, _mask(start, moves_q)) if unit_free else None

    def initial(self) -> PyTree:
        return self.of(self.start)

    def of(self, q: AbstractVariationalFamily) -> PyTree:
        if self.whitens:
            posterior = q.posterior(q.sparse_model().factorise())
            q = q.with_stored(posterior.mean, posterior.factor)
        raw = trainable(q, self.moves_q)
        if self.units is None:
            return raw
        logged = _map_positive(lambda raw: jnp.log(jax.nn.softplus(raw)), raw)
        return jax.tree.map(jnp.divide, logged, self.units)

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
        if self.units is not None:
            scaled = jax.tree.map(jnp.multiply, params, self.units)
            params = _map_positive(lambda logged: inverse_softplus(jnp.exp(logged)), scaled)
        return eqx.combine(params, eqx.filter(self.start, _mask(self.start, self.moves_q), True))


def trainable(q: AbstractVariationalFamily, moves_q: bool) -> PyTree:
    return eqx.filter(q, _mask(q, moves_q))


def _mask(q: AbstractVariationalFamily, moves_q: bool) -> PyTree:
    mask = trainable_mask(q)
    if moves_q:
        return mask
    return eqx.tree_at(lambda q: q.stored_nodes(), mask, [False] * 2)


def _map_positive(function: Callable, params: PyTree) -> PyTree:
    def is_positive(node: object) -> bool:
        return isinstance(node, PositiveReal)

    return jax.tree.map(
        lambda node: jax.tree.map(function, node) if is_positive(node) else node,
        params,
        is_leaf=is_positive,
    )


@compiled
def _units(q: AbstractVariationalFamily, mask: PyTree) -> PyTree:
    sparse = q.sparse_model()
    num_columns = sparse.Z.shape[1]
    spread = jnp.std(sparse.Z, axis=0)
    spread = jnp.where(spread > 1e-14 * jnp.abs(sparse.Z).max(0), spread, 1.0)
    # Between the spacing, which suits fine adjustments, and the spread, which a poor start needs.
    stride = spread * min(1.0, grid_spacing(*sparse.Z.shape)) ** 0.5
    stddev = jnp.sqrt(sparse.prior.typical_variance(sparse.Z))[:, 0]

    def fill(tree: PyTree, unit: Array) -> PyTree:
        """Only a `Real` is stored in the data's units. Other parameters are logarithms or such."""

        def at(node: object) -> PyTree:
            return jax.tree.map(lambda _: unit if isinstance(node, Real) else jnp.ones(()), node)

        return jax.tree.map(at, tree, is_leaf=lambda node: isinstance(node, Real))

    def mean_units(mean: PyTree, unit: Array) -> PyTree:
        if not isinstance(mean, Linear):
            return fill(mean, unit if isinstance(mean, Constant) else jnp.ones(()))
        size = jnp.sqrt(spread**2 + sparse.Z.mean(0) ** 2)
        shape = next((leaf.shape for leaf in jax.tree.leaves(mean.weights)), (num_columns,))
        per_column = (unit / size).reshape((*shape[:1], *(1,) * len(shape[1:])))
        return eqx.tree_at(lambda m: m.weights, fill(mean, unit), fill(mean.weights, per_column))

    params = eqx.filter(q, mask)
    means = params.model.prior.mean_functions
    scales = stddev if len(stddev) == len(means) else [stddev.max()] * len(means)
    by_mean = tuple(mean_units(mean, unit) for mean, unit in zip(means, scales, strict=True))
    is_tuple = isinstance(params.model.prior.mean_function, tuple)
    return eqx.tree_at(
        lambda q: (q.inducing_inputs, q.model.prior.mean_function),
        fill(params, jnp.ones(())),
        (fill(params.inducing_inputs, stride), by_mean if is_tuple else by_mean[0]),
    )
