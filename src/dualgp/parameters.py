"""Trainable parameters: paramax wrappers that hold a constraint and, optionally, a prior."""

import abc
import dataclasses
import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float

from dualgp._numerics.arrays import (
    ArrayLike,
    as_float,
    is_traced,
    numpy_for,
    require,
    require_finite,
    to_device,
)

#: A field that takes a number, an array or a wrapper, and is a plain array once unwrapped.
Learnable: TypeAlias = Any

Tree = TypeVar("Tree")


class AbstractParameter(paramax.AbstractUnwrappable):
    """An unconstrained array `raw`, which optimisers move, and its map to a valid value.

    A `prior` is any hashable object with `log_prob(value)`, such as those of `dualgp.priors`.
    It is a density on the constrained value.
    """

    raw: eqx.AbstractVar[Any]
    prior: eqx.AbstractVar[Any]

    @abc.abstractmethod
    def unwrap(self) -> Float[Array, "..."]: ...

    def __repr__(self) -> str:
        if is_traced(self) or not all(map(eqx.is_array, jax.tree.leaves(self) or [None])):
            return super().__repr__()
        prior = "" if self.prior is None else f", prior={self.prior}"
        return f"{type(self).__name__}({np.asarray(paramax.unwrap(self))}{prior})"

    def __check_init__(self) -> None:
        if self.prior is not None and not hasattr(self.prior, "log_prob"):
            raise TypeError(
                f"prior must have a log_prob method, but got {self.prior!r}. "
                "Use one of dualgp.priors, such as LogNormal(0.0, 1.0)."
            )


class Real(AbstractParameter):
    """A parameter with no constraint."""

    raw: Any
    prior: Any = eqx.field(static=True)

    def __init__(self, value: ArrayLike, prior: Any = None, *, name: str = "value"):
        self.raw = to_device(_finite(name, value))
        self.prior = prior

    def unwrap(self) -> Float[Array, "..."]:
        return self.raw


class PositiveReal(AbstractParameter):
    """A parameter above zero, through softplus."""

    raw: Any
    prior: Any = eqx.field(static=True)

    def __init__(self, value: ArrayLike, prior: Any = None, *, name: str = "value"):
        value = _finite(name, value)
        require(name, value, value > 0, "positive")
        self.raw = to_device(inverse_softplus(value))
        self.prior = prior

    def unwrap(self) -> Float[Array, "..."]:
        return jax.nn.softplus(self.raw)


class SigmoidBounded(AbstractParameter):
    """A parameter strictly between `low` and `high`, through the logistic function."""

    raw: Any
    low: float = eqx.field(static=True)
    high: float = eqx.field(static=True)
    prior: Any = eqx.field(static=True)

    def __init__(self, value: ArrayLike, low: Any = 0.0, high: Any = 1.0, prior: Any = None):
        value = _finite("value", value)
        self.low, self.high, self.prior = float(low), float(high), prior
        require_finite("low and high", np.array([self.low, self.high]))
        require("value", value, (low < value) & (value < high), f"between {low} and {high}")
        self.raw = to_device(numpy_for(value).log((value - low) / (high - value)))

    def unwrap(self) -> Float[Array, "..."]:
        return self.low + (self.high - self.low) * jax.nn.sigmoid(self.raw)


class LowerTriangular(AbstractParameter):
    """A lower-triangular matrix, or a stack of them."""

    raw: Any
    prior: Any = eqx.field(static=True)

    def __init__(self, value: ArrayLike, prior: Any = None, *, name: str = "value"):
        value = _finite(name, value)
        is_lower = numpy_for(value).triu(value, 1) == 0
        require(name, value, is_lower, "lower triangular", "Pass a Cholesky factor.")
        self.raw = to_device(value)
        self.prior = prior

    def unwrap(self) -> Float[Array, "..."]:
        return jnp.tril(self.raw)


def inverse_softplus(value: Any) -> Any:
    numpy = numpy_for(value)
    return value + numpy.log(-numpy.expm1(-value))


def _finite(name: str, value: ArrayLike) -> Any:
    array = as_float(name, value)
    require_finite(name, array)
    return array


def is_wrapper(node: Any) -> bool:
    return isinstance(node, paramax.AbstractUnwrappable)


def is_free(node: Any, kind: type[AbstractParameter] = PositiveReal) -> bool:
    """Whether `node` is a parameter of this `kind` that is not frozen and has no prior."""
    return isinstance(node, kind) and eqx.is_array(node.raw) and node.prior is None


def learnable(kind: Callable[..., AbstractParameter], name: str, **field_options: Any) -> Any:
    """A module field that wraps plain values in `kind` and keeps a user's own wrapper."""

    def wrap(value: Any) -> Any:
        if not is_wrapper(value):
            return kind(value, name=name)
        if type(value) is not kind:
            kind(paramax.unwrap(value), name=name)  # Its value must still be valid here.
        return value

    return eqx.field(converter=wrap, metadata={"wrap": wrap}, **field_options)


def rewrap(tree: Tree) -> Tree:
    """Restore the constraint of each `learnable` field that holds a bare array."""

    def visit(node: Any) -> Any:
        if is_wrapper(node) or not isinstance(node, eqx.Module):
            return node
        for field in dataclasses.fields(node):
            value = getattr(node, field.name)
            if "wrap" in field.metadata and not is_wrapper(value):
                wrapped = field.metadata["wrap"](value)
                node = eqx.tree_at(operator.attrgetter(field.name), node, wrapped)
        return jax.tree.map(visit, node, is_leaf=lambda n: n is not node and is_module(n))

    def is_module(node: Any) -> bool:
        return isinstance(node, eqx.Module)

    return jax.tree.map(visit, tree, is_leaf=is_module)


def freeze(tree: Tree, where: Callable[[Tree], Any]) -> Tree:
    """Hold a part of a model fixed: `freeze(q, lambda q: q.inducing_inputs)`.

    `where` may return one node or a tuple of nodes, each a parameter or a whole module.
    """
    return eqx.tree_at(where, tree, replace_fn=paramax.non_trainable)


def trainable_mask(tree: Any) -> Any:
    """A prefix of `tree` that is true at the arrays an optimiser may move.

    `paramax.non_trainable` only stops gradients, and weight decay moves a value without one.
    """
    return jax.tree.map(
        eqx.is_inexact_array, tree, is_leaf=lambda node: isinstance(node, paramax.NonTrainable)
    )


def log_prior(tree: Any) -> Float[Array, ""]:
    """The summed log density of the priors in a wrapped model."""
    total = jnp.zeros(())
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, AbstractParameter)):
        if isinstance(node, AbstractParameter) and node.prior is not None:
            total += jnp.sum(node.prior.log_prob(paramax.unwrap(node)))
    return total
