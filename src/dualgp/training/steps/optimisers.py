"""An Optax optimiser, bound to the coordinates of a model."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree
from optax.contrib import ScheduleFreeState

from dualgp._data.dataset import Dataset
from dualgp._initialise.start import sample_of, started
from dualgp._numerics.arrays import is_traced
from dualgp._numerics.programs import Program
from dualgp.training.steps.coordinates import Coordinates, trainable
from dualgp.variational_families.base import AbstractVariationalFamily

type Optax = optax.GradientTransformation | optax.MultiSteps


class _UnitFree(eqx.Module):
    """A mark in an optimiser's state, where it survives chaining and wrapping."""


def unit_free(optim: Optax) -> optax.GradientTransformation:
    """Make an Optax optimiser step in coordinates that are free of the data's units.

    Positive parameters then move in their logarithms, inducing inputs in proportion to their
    spread, means in prior standard deviations, and periods by a share of one cycle over the data.
    A learning rate of 0.02 suits any data.

    Args:
        optim: Any Optax optimiser. Used anywhere in a chain, this applies to the whole chain.
    """
    mark = optax.GradientTransformation(lambda params: _UnitFree(), optax.identity().update)
    return optax.chain(mark, _checked(optim))


def _checked(optim: Optax) -> optax.GradientTransformationExtraArgs:
    if isinstance(optim, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(optim.init, optim.update)
    if not isinstance(optim, optax.GradientTransformation):
        raise TypeError(f"optim must be an Optax optimiser like optax.adam(0.01), not {optim!r}.")
    return optax.with_extra_args_support(optim)


class Rule(eqx.Module):
    """An optimiser as programs on lists of arrays, so that alike models share compiled code."""

    init: Program
    update: Program
    answer: Program | None
    is_unit_free: bool = eqx.field(static=True)


class Optimiser(eqx.Module):
    coordinates: Coordinates
    rule: Rule

    def __init__(
        self,
        optim: Optax | None,
        model: AbstractVariationalFamily,
        data: Dataset,
        moves_q: bool,
        keep_given: bool,
    ):
        """`data` is what the start and the units are chosen by."""
        # A user's masks are shaped like their model, as it was before it met the data.
        structure, shapes = _shapes(trainable(model, moves_q))
        own = None if optim is None else _rule(_checked(optim), structure, shapes)
        if own is not None and own.is_unit_free and not is_traced(own):
            own = None if eqx.tree_equal(own, _default(shapes)) else own  # However it was written.
        sample = sample_of(data)
        start = started(model.for_data(data), sample, keep_given or own is not None)
        widened = _shapes(trainable(start, moves_q))[1]
        if own is not None and optim is not None and widened != shapes:
            own = _rule(_checked(optim), structure, widened)
        self.rule = own or _default(widened)
        self.coordinates = Coordinates(
            start, sample if self.rule.is_unit_free else None, moves_q=moves_q
        )

    def init(self, params: PyTree) -> PyTree:
        return self.rule.init(params)

    def step(self, params: PyTree, state: PyTree, gradient: PyTree, loss: Array) -> tuple:
        updates, state = self.rule.update(gradient, state, params, loss)
        return optax.apply_updates(params, _like(params, updates)), state

    def result(self, params: PyTree, state: PyTree) -> PyTree:
        answer = self.rule.answer
        return params if answer is None else _like(params, answer(params, state))


def _like(tree: PyTree, leaves: list) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _shapes(params: PyTree) -> tuple:
    leaves, structure = jax.tree.flatten(params)
    return structure, tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)


def _nodes(tree: PyTree, kind: type) -> list:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


@functools.lru_cache(maxsize=16)
def _default(shapes: tuple) -> Rule:
    # A short memory, so that the huge gradients of a poor start do not slow later steps.
    return _rule(unit_free(optax.adam(0.02, b2=0.99)), jax.tree.structure(shapes), shapes)


def _rule(optim: PyTree, structure: PyTree, shapes: tuple) -> Rule:
    params, blank = jax.tree.unflatten(structure, shapes), []

    def init(params: PyTree) -> list[Array]:
        state = optim.init(params)
        blank.append(
            jax.tree.map(lambda a: jax.ShapeDtypeStruct(np.shape(a), jnp.result_type(a)), state)
        )
        return jax.tree.leaves(state)

    def update(gradient: PyTree, state: PyTree, params: PyTree, loss: Array) -> tuple:
        updates, new = optim.update(gradient, state, params, value=loss)
        # Some states start in float32, and a loop must carry one type.
        new = jax.tree.map(lambda new, old: new.astype(old.dtype), new, state)
        return jax.tree.leaves(updates), jax.tree.leaves(new)

    def answer(params: PyTree, state: PyTree) -> list[Array]:
        """A schedule-free optimiser takes its gradients at another point than its answer."""
        for own in _nodes(state, ScheduleFreeState):
            params = jax.tree.map(
                lambda y, z, b1=own.b1: (y - (1 - b1) * z) / b1 if eqx.is_array(z) else y,
                params,
                own.z,
            )
        return jax.tree.leaves(params)

    first, (state,) = Program(init, params), blank
    try:
        step = Program(update, params, state, params, jax.ShapeDtypeStruct((), float))
    except TypeError as error:
        error.add_note("optim gets gradients, parameters and the loss. For L-BFGS, use fit_lbfgs.")
        raise
    last = Program(answer, params, state) if _nodes(state, ScheduleFreeState) else None
    return Rule(first, step, last, bool(_nodes(state, _UnitFree)))
