"""The base of every public class."""

import equinox as eqx


class Module(eqx.Module):
    """An Equinox module that enforces `typing.final`, so that no override is used only in part."""

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        for base in cls.__mro__[1:]:
            if vars(base).get("__final__"):
                parent = next(k for k in base.__mro__[1:] if k.__name__.startswith("Abstract"))
                raise TypeError(
                    f"{cls.__name__} cannot subclass {base.__name__}, which is final: its fast "
                    f"paths would ignore an override. Subclass {parent.__name__} instead."
                )
            for name in vars(base).keys() & vars(cls).keys():
                member = getattr(base, name, None)
                if getattr(getattr(member, "fget", member), "__final__", False):
                    raise TypeError(
                        f"{cls.__name__} cannot override {base.__name__}.{name}, which is final: "
                        f"training would not use the override. See help({base.__name__})."
                    )
