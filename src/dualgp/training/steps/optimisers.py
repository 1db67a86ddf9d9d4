"""An Optax optimiser, bound to the coordinates of a model."""

import functools
from typing import TypeAlias

import equinox as eqx
import jax
import optax
from jaxtyping import Array, PyTree
from optax.contrib import ScheduleFreeState

from dualgp._data.dataset import Dataset
from dualgp._numerics.programs import Program
from dualgp.training.steps.coordinates import Coordinates, trainable
from dualgp.variational_families.base import AbstractVariationalFamily

Optax: TypeAlias = optax.GradientTransformation | optax.MultiSteps


class _UnitFree(eqx.Module):
    """A mark in an optimiser's state, where it survives chaining and wrapping."""


def unit_free(optim: Optax) -> optax.GradientTransformation:
    """Make an Optax optimiser step in coordinates that are free of the data's units.

    Positive parameters then move in their logarithms, inducing inputs in proportion to their
    spread, and means in prior standard deviations. A learning rate of 0.02 suits any data.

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


class Optimiser(eqx.Module):
    coordinates: Coordinates
    init: Program
    update: Program

    def __init__(
        self, optim: Optax | None, model: AbstractVariationalFamily, data: Dataset, moves_q: bool
    ):
        # A user's masks are shaped like their model, before it takes its names from the data.
        leaves, structure = jax.tree.flatten(trainable(model, moves_q))
        shapes = structure, tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        programs = _default(*shapes) if optim is None else _programs(_checked(optim), *shapes)
        self.init, self.update = programs
        is_marked = bool(_nodes(self.init.code.outputs, _UnitFree))
        self.coordinates = Coordinates(model.for_data(data), moves_q=moves_q, unit_free=is_marked)

    def step(self, params: PyTree, state: PyTree, gradient: PyTree, loss: Array) -> tuple:
        updates, state = self.update(gradient, state, params, loss)
        return optax.apply_updates(params, updates._replace(input_names=params.input_names)), state

    def result(self, params: PyTree, state: PyTree) -> PyTree:
        """A schedule-free optimiser takes its gradients at another point than its answer."""
        for own in _nodes(state, ScheduleFreeState):
            params = jax.tree.map(
                lambda y, z, b1=own.b1: (y - (1 - b1) * z) / b1 if eqx.is_array(z) else y,
                params,
                own.z._replace(input_names=params.input_names),
            )
        return params


def _nodes(tree: PyTree, kind: type) -> list:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


@functools.lru_cache(maxsize=16)
def _default(structure: PyTree, shapes: tuple) -> tuple[Program, Program]:
    # A short memory, so that the huge gradients of a poor start do not slow later steps.
    return _programs(unit_free(optax.adam(0.02, b2=0.99)), structure, shapes)


def _programs(optim: PyTree, structure: PyTree, shapes: tuple) -> tuple[Program, Program]:
    def update(gradient: PyTree, state: PyTree, params: PyTree, loss: Array) -> tuple:
        updates, new = optim.update(gradient, state, params, value=loss)
        # Some states start in float32, and a loop must carry one type.
        return updates, jax.tree.map(lambda new, old: new.astype(old.dtype), new, state)

    params = jax.tree.unflatten(structure, shapes)
    init, loss = Program(optim.init, params), jax.ShapeDtypeStruct((), float)
    try:
        return init, Program(update, params, init.code.outputs, params, loss)
    except TypeError as error:
        error.add_note("optim gets gradients, parameters and the loss. For L-BFGS, use fit_lbfgs.")
        raise
