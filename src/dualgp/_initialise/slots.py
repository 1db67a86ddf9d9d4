"""The parameters that a start can move, as one vector in which positive ones are logarithms."""

import functools
import math
from collections.abc import Callable

import equinox as eqx
import jax
import numpy as np
import paramax
from jaxtyping import Bool, Float, PyTree

from dualgp._numerics.arrays import AnyArray, as_float, current_numpy, to_device
from dualgp.clues import Values
from dualgp.parameters import PositiveReal, Real, SigmoidBounded, inverse_softplus, is_wrapper

Vector = Float[AnyArray, " P"]
Mask = Bool[AnyArray, " P"]
_KINDS = Real, PositiveReal, SigmoidBounded


def is_movable(node: object) -> bool:
    return isinstance(node, _KINDS) and eqx.is_array(node.raw)


def by_name(tree: PyTree) -> dict[str, PyTree]:
    """The parameters and arrays in `tree`, by names such as `kernels.0.lengthscale`."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=is_wrapper)
    return {jax.tree_util.keystr(path, simple=True, separator="."): node for path, node in leaves}


def map_named(function: Callable, tree: PyTree) -> PyTree:
    """`tree` with `function(name, parameter)` in place of each parameter that can move."""
    nodes = [function(name, n) if is_movable(n) else n for name, n in by_name(tree).items()]
    return jax.tree.unflatten(jax.tree.structure(tree, is_leaf=is_wrapper), nodes)


def check_names(tree: PyTree, values: Values) -> None:
    if unknown := values.keys() - (known := by_name(tree)).keys():
        raise ValueError(f"A hook names {min(unknown)!r}, but the parameters are {list(known)}.")


def unwrapped(tree: PyTree) -> PyTree:
    """`paramax.unwrap`, with nothing to compile for our own parameters."""
    xp = current_numpy()

    def value(node: PyTree) -> PyTree:
        if not isinstance(node, _KINDS):
            return node
        raw = xp.asarray(paramax.unwrap(node.raw))
        if isinstance(node, SigmoidBounded):
            raw = node.low + (node.high - node.low) / (1 + xp.exp(-raw))
        return to_device(xp.logaddexp(0.0, raw) if isinstance(node, PositiveReal) else raw)

    return paramax.unwrap(jax.tree.map(value, tree, is_leaf=lambda n: isinstance(n, _KINDS)))


def widened(tree: PyTree, first: Values) -> PyTree:
    """`tree`, in which an unset number has become as many as its `first` proposal has."""

    def widen(name: str, node: PyTree) -> PyTree:
        shape = np.shape(as_float(name, first.get(name, 0.0)))
        if node.unset is None or node.raw.ndim or math.prod(shape) == 1:
            return node
        return node._replace(raw=to_device(current_numpy().broadcast_to(node.raw, shape)))

    return map_named(widen, tree)


class Slots:
    """The movable parameters of `tree`, side by side."""

    def __init__(self, tree: PyTree):
        self.tree = tree
        self.nodes = {name: node for name, node in by_name(tree).items() if is_movable(node)}

    @functools.cached_property
    def point(self) -> Vector:
        """Where the parameters are now."""
        xp, raw = current_numpy(), self._join(lambda _, node: jax.lax.stop_gradient(node.raw))
        return xp.where(self._is_a(PositiveReal), xp.log(xp.logaddexp(0.0, raw)), raw)

    @property
    def is_unset(self) -> Mask:
        """A default that has been changed since, as by a user's own loop, counts as given."""
        xp = current_numpy()
        defaults = self._join(lambda _, node: np.resize(node.unset or np.nan, node.raw.shape))
        return defaults == self._join(lambda _, node: xp.asarray(node.raw))

    @property
    def has_given(self) -> bool:
        return any(node.unset is None for node in self.nodes.values())

    def masks(self) -> list[Bool[np.ndarray, " P"]]:
        """Each parameter's own entries."""
        owners = np.repeat(list(self.nodes), [node.raw.size for node in self.nodes.values()])
        return [owners == name for name in self.nodes]

    def proposed(self, values: Values) -> Vector:
        """The point that has these `values`, and NaN for the parameters that they leave out."""
        check_names(self.tree, values)
        xp = current_numpy()

        def coordinate(name: str, node: PyTree) -> PyTree:
            value = as_float(name, values.get(name, np.nan))
            if isinstance(node, SigmoidBounded):
                share = xp.clip((value - node.low) / (node.high - node.low), 1e-9, 1 - 1e-3)
                value = share / (1 - share)
            value = value if isinstance(node, Real) else xp.log(value)
            return fitted_to(name, xp.where(xp.isfinite(value), value, np.nan), node.raw.shape)

        return self._join(coordinate)

    def changed(self, point: Vector | float, values: Values, free: Mask) -> Vector:
        """`point`, with those of `values` that are for `free` entries."""
        xp, proposed = current_numpy(), self.proposed(values)
        return xp.where(free & ~xp.isnan(proposed), proposed, point)

    def units(self, given: Values) -> Vector:
        """The `given` step units, and 1 for the others. A `Real` has no known unit, and gets 0."""
        units = self._join(lambda name, node: fitted_to(name, given.get(name, 1.0), node.raw.shape))
        return units * ~self._is_a(Real)

    def at(self, point: Vector, moved: Mask | bool = True) -> PyTree:
        """The tree at `point`. What has not `moved` stays as it is, bit for bit."""
        xp, is_log = current_numpy(), self._is_a(PositiveReal)
        raw = xp.where(is_log, inverse_softplus(xp.exp(xp.where(is_log, point, 0.0))), point)
        if moved is not True:
            raw = xp.where(moved, raw, self._join(lambda _, node: node.raw))
        ends = np.cumsum([node.raw.size for node in self.nodes.values()], dtype=int)
        pieces = dict(zip(self.nodes, xp.split(raw, ends), strict=False))
        return map_named(
            lambda name, node: node._replace(raw=to_device(pieces[name].reshape(node.raw.shape))),
            self.tree,
        )

    def _is_a(self, kind: type) -> Bool[np.ndarray, " P"]:
        sizes = [node.raw.size for node in self.nodes.values()]
        return np.repeat([isinstance(n, kind) for n in self.nodes.values()], sizes).astype(bool)

    def _join(self, function: Callable) -> Vector:
        xp = current_numpy()
        parts = [
            xp.broadcast_to(function(k, n), n.raw.shape).ravel() for k, n in self.nodes.items()
        ]
        return xp.concatenate([np.zeros(0), *parts])


def fitted_to(name: str, value: PyTree, shape: tuple[int, ...]) -> AnyArray:
    """`value` for a parameter of this `shape`. One that several values share takes their mean."""
    value = as_float(name, value)
    while value.ndim > len(shape):
        value = value.mean(-1)
    value = value.reshape(value.shape + (1,) * (len(shape) - value.ndim))
    if shape[-1:] == (1,):
        value = value.mean(-1, keepdims=True)
    try:
        return current_numpy().broadcast_to(value, shape)
    except ValueError as error:
        raise ValueError(f"A hook gives {name} the shape {value.shape}, not {shape}.") from error
