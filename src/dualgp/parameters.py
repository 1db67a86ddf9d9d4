"""Trainable parameters: paramax wrappers that hold a constraint and, optionally, a prior."""

import abc
import dataclasses
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, final, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float, PyTree

from dualgp._numerics.arrays import (
    AnyArray,
    ArrayLike,
    as_float,
    is_traced,
    numpy_for,
    require,
    require_finite,
    to_device,
)
from dualgp._numerics.modules import Module

#: A number or an array, or a wrapper that holds one, such as `PositiveReal`.
type ParameterLike = ArrayLike | paramax.AbstractUnwrappable

if TYPE_CHECKING:

    class Learnable:
        """A field that is given as a `ParameterLike`, and that methods see as a plain array."""

        def __get__(self, instance: object, owner: type) -> Array: ...
        def __set__(self, instance: object, value: ParameterLike | None) -> None: ...
else:
    Learnable = ParameterLike


@runtime_checkable
class SupportsLogProb(Protocol):
    """A prior on a parameter: any hashable object with this method."""

    def log_prob(self, value: Array) -> ArrayLike: ...


type _Prior = SupportsLogProb | None


class Default(float):
    """A number that stands in for an argument that was left out."""

    def __repr__(self) -> str:
        return f"unset({float(self)})"


class AbstractParameter(Module, paramax.AbstractUnwrappable):
    """An unconstrained array `raw`, which optimisers move, and its map to a valid value.

    A `prior` is any hashable object with `log_prob(value)`, such as those of `dualgp.priors`.
    It is a density on the constrained value.

    Attributes:
        unset: The default `raw` of a parameter that was left out, until a fit sets it, or `None`.
    """

    raw: Array
    prior: _Prior = eqx.field(static=True)
    unset: tuple[float, ...] | None = eqx.field(static=True, default=None, init=False)

    @abc.abstractmethod
    def unwrap(self) -> Float[Array, "..."]:
        """The constrained value."""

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


@final
class Real(AbstractParameter):
    """A parameter with no constraint.

    Args:
        value: A finite number or array.
        prior: A density on the value, such as one of `dualgp.priors`.
        name: What error messages call the value.
    """

    def __init__(self, value: ArrayLike, prior: _Prior = None, *, name: str = "value"):
        self.raw = to_device(_finite(name, value))
        self.prior, self.unset = prior, None

    def unwrap(self) -> Float[Array, "..."]:
        return self.raw


@final
class PositiveReal(AbstractParameter):
    """A parameter above zero, through softplus.

    Args:
        value: A positive number or array.
        prior: A density on the value, such as one of `dualgp.priors`.
        name: What error messages call the value.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> lengthscale = gp.parameters.PositiveReal(2.0, prior=gp.priors.LogNormal(0.0, 1.0))
        >>> kernel = gp.kernels.RBF(lengthscale)
        >>> print(f"{kernel.lengthscale.unwrap():.1f}")
        2.0
    """

    def __init__(self, value: ArrayLike, prior: _Prior = None, *, name: str = "value"):
        value = _finite(name, value)
        require(name, value, value > 0, "positive")
        self.raw = to_device(inverse_softplus(value))
        self.prior, self.unset = prior, None

    def unwrap(self) -> Float[Array, "..."]:
        return jax.nn.softplus(self.raw)


@final
class SigmoidBounded(AbstractParameter):
    """A parameter strictly between `low` and `high`, through the logistic function.

    Args:
        value: A number or array between the bounds.
        low: The lower bound.
        high: The upper bound.
        prior: A density on the value, such as one of `dualgp.priors`.
        name: What error messages call the value.
    """

    low: float = eqx.field(static=True)
    high: float = eqx.field(static=True)

    def __init__(
        self,
        value: ArrayLike,
        low: ArrayLike = 0.0,
        high: ArrayLike = 1.0,
        prior: _Prior = None,
        *,
        name: str = "value",
    ):
        value, (low, high) = _finite(name, value), _finite("low and high", [low, high])
        self.low, self.high, self.prior, self.unset = float(low), float(high), prior, None
        require(name, value, (low < value) & (value < high), f"between {low} and {high}")
        self.raw = to_device(numpy_for(value).log((value - low) / (high - value)))

    def unwrap(self) -> Float[Array, "..."]:
        return self.low + (self.high - self.low) * jax.nn.sigmoid(self.raw)


@final
class LowerTriangular(AbstractParameter):
    """A lower-triangular matrix, or a stack of them.

    Args:
        value: An array whose last two axes are zero above the diagonal.
        prior: A density on the value, such as one of `dualgp.priors`.
        name: What error messages call the value.
    """

    def __init__(self, value: ArrayLike, prior: _Prior = None, *, name: str = "value"):
        value = _finite(name, value)
        is_lower = numpy_for(value).triu(value, 1) == 0
        require(name, value, is_lower, "lower triangular", "Pass a Cholesky factor.")
        self.raw = to_device(value)
        self.prior, self.unset = prior, None

    def unwrap(self) -> Float[Array, "..."]:
        return jnp.tril(self.raw)


def inverse_softplus(value: AnyArray | float) -> AnyArray | np.floating:
    numpy = numpy_for(value)
    return value + numpy.log(-numpy.expm1(-value))


def _finite(name: str, value: ArrayLike) -> AnyArray:
    array = as_float(name, value)
    require_finite(name, array)
    return array


def is_wrapper(node: object) -> bool:
    return isinstance(node, paramax.AbstractUnwrappable)


def is_free(node: object, kind: type[AbstractParameter] = PositiveReal) -> bool:
    """Whether `node` is a parameter of this `kind` that is not frozen and has no prior."""
    return isinstance(node, kind) and eqx.is_array(node.raw) and node.prior is None


def left_out[Parameter: AbstractParameter](
    kind: Callable[..., Parameter], value: ArrayLike, name: str
) -> Parameter:
    """A parameter that reads as `value` until a fit sets it from the data."""
    with jax.ensure_compile_time_eval():  # A model may be built under jit.
        parameter = kind(value, name=name)
    return parameter._replace(unset=tuple(np.asarray(parameter.raw).ravel().tolist()))


def as_given[Tree](tree: Tree) -> Tree:
    """`tree` with no parameter unset."""

    def is_unset(node: object) -> bool:
        return isinstance(node, AbstractParameter) and node.unset is not None

    return jax.tree.map(
        lambda node: node._replace(unset=None) if is_unset(node) else node, tree, is_leaf=is_unset
    )


def parameter_shape(parameter: ParameterLike) -> tuple[int, ...]:
    return jax.eval_shape(lambda: paramax.unwrap(parameter)).shape


def learnable(
    kind: Callable[..., AbstractParameter], name: str, *, scalar: bool = False, **field_options: Any
) -> Any:
    """A module field that wraps plain values in `kind` and keeps a user's own wrapper.

    Args:
        kind: The constraint, such as `PositiveReal`.
        name: What error messages call the value.
        scalar: Whether to refuse anything but one number.
        **field_options: Passed to `equinox.field`, such as `default`. A field that is left at a
            number given as its `default` is unset, and the first fit sets it from the data.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> from dualgp.parameters import Learnable, PositiveReal, learnable
        >>> class Wave(gp.mean_functions.AbstractMeanFunction):
        ...     height: Learnable = learnable(PositiveReal, "height", default=1.0)
        ...
        ...     def at_row(self, x):
        ...         return self.height * jax.numpy.sin(x[0])
        >>> Wave(2.0).height
        PositiveReal(2.0)
    """

    def wrap(value: ParameterLike | None) -> paramax.AbstractUnwrappable:
        if isinstance(value, Default):
            value = left_out(kind, float(value), name)
        elif not isinstance(value, paramax.AbstractUnwrappable):
            value = kind(value, name=name)
        elif type(value) is not kind:
            kind(paramax.unwrap(value), name=name)  # Its value must still be valid here.
        if scalar and (shape := parameter_shape(value)):
            raise ValueError(f"{name} must be one number, but has shape {shape}.")
        return value

    if isinstance(default := field_options.get("default"), int | float):
        field_options["default"] = Default(default)
    return eqx.field(converter=wrap, metadata={"wrap": wrap}, **field_options)


def in_float64[Tree](tree: Tree) -> Tree:
    """`tree` with no narrower floats, such as those of a pretrained network."""
    narrow, rest = eqx.partition(tree, lambda a: eqx.is_inexact_array(a) and a.itemsize < 8)
    return eqx.combine(jax.tree.map(lambda a: to_device(a.astype(float)), narrow), rest)


def rewrap[Tree](tree: Tree) -> Tree:
    """`tree` as its constructors would have built it, whatever was put into it afterwards.

    Each `learnable` field has its constraint, and a module is frozen by its arrays, in float64.
    """

    def visit(node: PyTree) -> PyTree:
        if isinstance(node, paramax.NonTrainable) and isinstance(node.tree, Module):
            return node if is_wrapper(node.tree) else freeze_inside(node)
        if is_wrapper(node) or not is_module(node):
            return node
        for field in dataclasses.fields(node):
            value = getattr(node, field.name)
            if "wrap" in field.metadata and not is_wrapper(value):
                wrapped = field.metadata["wrap"](value)
                node = eqx.tree_at(operator.attrgetter(field.name), node, wrapped)
        return jax.tree.map(visit, node, is_leaf=lambda n: n is not node and is_module(n))

    def is_module(node: object) -> bool:
        return isinstance(node, eqx.Module)

    return in_float64(jax.tree.map(visit, tree, is_leaf=is_module))


def freeze[Tree](tree: Tree, where: Callable[[Tree], PyTree]) -> Tree:
    """Hold a part of a model fixed: `freeze(q, lambda q: q.inducing_inputs)`.

    Args:
        tree: A model, a variational family, or any part of one. It is not changed.
        where: Picks one node or a tuple of nodes, each a parameter or a whole module.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> kernel = gp.freeze(gp.kernels.RBF(), lambda kernel: kernel.variance)
        >>> kernel.variance.raw
        NonTrainable(tree=f64[])
    """
    return eqx.tree_at(where, tree, replace_fn=paramax.non_trainable)


def freeze_inside[Tree](part: Tree | paramax.NonTrainable) -> Tree:
    """Turn `NonTrainable(module)` into the module with its arrays frozen, which has its methods."""
    if isinstance(part, paramax.NonTrainable):
        return paramax.non_trainable(freeze_inside(part.tree))
    return part


def trainable_mask(tree: PyTree) -> PyTree:
    """A prefix of `tree` that is true at the arrays an optimiser may move.

    `paramax.non_trainable` only stops gradients, and weight decay moves a value without one.
    """
    return jax.tree.map(
        eqx.is_inexact_array, tree, is_leaf=lambda node: isinstance(node, paramax.NonTrainable)
    )


def log_prior(tree: PyTree) -> Float[Array, ""]:
    """The summed log density of the priors in a wrapped model.

    Args:
        tree: A model or any part of one, with its parameters still wrapped.
    """
    total = jnp.zeros(())
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, AbstractParameter)):
        if isinstance(node, AbstractParameter) and node.prior is not None:
            total += jnp.asarray(node.prior.log_prob(paramax.unwrap(node))).sum()
    return total
