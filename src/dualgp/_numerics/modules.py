"""The base of every public class."""

import dataclasses
import inspect
import sys
from collections.abc import Callable

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from dualgp._numerics.arrays import is_traced

_WIDE = "float64", "int64", "uint64", "complex128"


@dataclasses.dataclass(frozen=True)
class _Exact:
    """The value of a 64-bit JAX array, which JAX itself would unpickle in 32 bits with x64 off."""

    value: np.ndarray


class Module(eqx.Module):
    """An Equinox module that is pickled and copied bit for bit, whether or not x64 is on.

    It enforces `typing.final`, so that no override is used only in part.
    """

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        for base in cls.__mro__[1:]:
            if vars(base).get("__final__"):
                parent = next(filter(_is_extension_point, base.__mro__), None)
                remedy = f"Subclass {parent.__name__}" if parent else "Hold one in a field"
                raise TypeError(
                    f"{cls.__name__} cannot subclass {base.__name__}, which is final: its fast "
                    f"paths would ignore an override. {remedy} instead."
                )
            for name, member in vars(base).items():
                is_final = getattr(getattr(member, "fget", member), "__final__", False)
                if is_final and inspect.getattr_static(cls, name) is not member:
                    raise TypeError(
                        f"{cls.__name__} cannot override {base.__name__}.{name}, which is final: "
                        f"training would not use the override. See help({base.__name__})."
                    )

    def _replace[Own: "Module"](self: Own, **changes: object) -> Own:
        """A copy with other fields, which are taken on trust."""
        if unknown := changes.keys() - {field.name for field in dataclasses.fields(self)}:
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}.")
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes)
        return copy

    def __copy__[Own: "Module"](self: Own) -> Own:
        return self._replace()

    def __reduce__(self) -> tuple:
        # Equinox's own __new__ would keep the object alive, and open to changes, for good.
        return object.__new__, (type(self),), self.__getstate__()

    def __getstate__(self) -> dict[str, PyTree]:
        def exact(leaf: object) -> object:
            is_wide = isinstance(leaf, jax.Array) and leaf.dtype.name in _WIDE
            return _Exact(np.asarray(leaf)) if is_wide and not is_traced(leaf) else leaf

        return _map_own(exact, vars(self))

    def __setstate__(self, state: dict[str, PyTree]) -> None:
        def restored(leaf: object) -> object:
            return jax.device_put(leaf.value) if isinstance(leaf, _Exact) else leaf

        with jax.enable_x64(True):
            vars(self).update(_map_own(restored, state))
        for field in dataclasses.fields(self):  # A pickle can be older than a field.
            if field.default is not dataclasses.MISSING:
                vars(self).setdefault(field.name, field.default)


def _map_own(function: Callable, fields: dict[str, PyTree]) -> dict[str, PyTree]:
    """Map over the leaves of `fields`, such as a network's, that no inner `Module` looks after."""
    return jax.tree.map(function, fields, is_leaf=lambda node: isinstance(node, Module))


def _is_extension_point(kind: type) -> bool:
    """Whether `kind` is an abstract class that its package exports."""
    package = sys.modules.get(".".join(kind.__module__.split(".")[:2]))
    return kind.__name__.startswith("Abstract") and hasattr(package, kind.__name__)
