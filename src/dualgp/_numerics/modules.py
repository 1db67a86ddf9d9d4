"""The base of every public class."""

import inspect
import sys

import equinox as eqx


class Module(eqx.Module):
    """An Equinox module that enforces `typing.final`, so that no override is used only in part."""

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


def _is_extension_point(kind: type) -> bool:
    """Whether `kind` is an abstract class that its package exports."""
    package = sys.modules.get(".".join(kind.__module__.split(".")[:2]))
    return kind.__name__.startswith("Abstract") and hasattr(package, kind.__name__)
