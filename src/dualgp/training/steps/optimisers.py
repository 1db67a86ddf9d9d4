"""An Optax optimiser, bound to the coordinates of a model."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import optax

from dualgp._numerics.arrays import is_tracing
from dualgp._numerics.programs import Program
from dualgp.training.steps.coordinates import Coordinates, trainable
from dualgp.variational_families.base import AbstractVariationalFamily


class _UnitFree(eqx.Module):
    """A mark in an optimiser's state, where it survives chaining and wrapping."""


def unit_free(optim: Any) -> optax.GradientTransformation:
    """Make an Optax optimiser step in coordinates that are free of the data's units.

    Positive parameters then move in their logarithms, inducing inputs in proportion to their
    spread, and means in prior standard deviations. A learning rate of 0.02 suits any data. Used
    anywhere in a chain, it applies to the whole chain.
    """
    mark = optax.GradientTransformation(lambda params: _UnitFree(), optax.identity().update)
    return optax.chain(mark, _checked(optim))


def _checked(optim: Any) -> optax.GradientTransformation:
    if not isinstance(optim, optax.GradientTransformation):
        raise TypeError(f"optim must be an Optax optimiser like optax.adam(0.01), not {optim!r}.")
    return optim


# A short memory, so that the huge gradients of a poor start do not slow later steps.
_DEFAULT = unit_free(optax.adam(0.02, b2=0.99))


class Optimiser(eqx.Module):
    coordinates: Coordinates
    init: Program
    update: Program

    def __init__(self, optim: Any, model: AbstractVariationalFamily, moves_q: bool):
        optim = _DEFAULT if optim is None else _checked(optim)
        leaves, structure = jax.tree.flatten(trainable(model, moves_q))
        shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        # What is built under a trace may hold its tracers, so it must not be remembered.
        build = _programs.__wrapped__ if is_tracing() else _programs
        self.init, self.update, is_marked = build(optim.init, optim.update, structure, shapes)
        self.coordinates = Coordinates(model, moves_q=moves_q, unit_free=is_marked)

    def step(self, params: Any, state: Any, gradient: Any) -> tuple[Any, Any]:
        updates, state = self.update(gradient, state, params)
        return optax.apply_updates(params, updates), state


@functools.lru_cache(maxsize=16)
def _programs(init: Callable, update: Callable, structure: Any, shapes: tuple) -> tuple:
    def is_mark(node: Any) -> bool:
        return isinstance(node, _UnitFree)

    params = jax.tree.unflatten(structure, shapes)
    state = jax.eval_shape(init, params)
    is_marked = any(map(is_mark, jax.tree.leaves(state, is_leaf=is_mark)))
    try:
        return Program(init, params), Program(update, params, state, params), is_marked
    except TypeError as error:
        error.add_note("optim gets only gradients and parameters. For L-BFGS, use fit_lbfgs.")
        raise
