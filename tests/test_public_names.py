"""Every public name explains itself: to `help` by its docstring, and to an editor by its types."""

import importlib
import inspect
import pkgutil
import re
import types
import typing

import dualgp


def is_ours(item):
    return (getattr(item, "__module__", None) or "").startswith("dualgp")


def public_names():
    """Each function, class and method that the `__all__` of a public module leads to."""
    paths = [module.name for module in pkgutil.iter_modules(dualgp.__path__, "dualgp.")]
    found = {}
    for module in [dualgp, *(importlib.import_module(p) for p in paths if "._" not in p)]:
        for name in getattr(module, "__all__", ()):
            item = getattr(module, name)
            if callable(item) and is_ours(item):
                found[f"{item.__module__}.{name}"] = item
    for kind in [item for item in found.values() if inspect.isclass(item)]:
        for base in filter(is_ours, kind.__mro__):
            for name in vars(base):
                member = getattr(base, name, None)
                member = getattr(member, "fget", getattr(member, "func", member))  # A property's.
                is_public = name == "__call__" or not name.startswith("_")
                if is_public and inspect.isfunction(member) and is_ours(member):
                    found[f"{base.__module__}.{base.__name__}.{name}"] = member
    return found


PUBLIC = public_names()


def arguments(item):
    function = item.__init__ if inspect.isclass(item) else item
    if not inspect.isfunction(inspect.unwrap(function)):
        return []
    parameters = inspect.signature(function).parameters.values()
    return [each for each in parameters if each.name != "self" and not each.name.startswith("_")]


def docstring(name):
    """A class needs its own. An override is explained by the method that it overrides."""
    item = PUBLIC[name]
    if inspect.isclass(item):
        text = vars(item).get("__doc__") or ""
        return "" if text.startswith(f"{item.__name__}(") else text  # A dataclass's stand-in.
    return inspect.getdoc(item) or ""


def test_the_walk_reaches_functions_classes_methods_and_the_extras():
    ends = ".fit_natgrads", ".RBF", ".marginals", ".GPRegressor.predict", ".ep_logit", ".surface"
    assert all(any(name.endswith(end) for name in PUBLIC) for end in ends)


def test_every_name_has_a_docstring_with_its_arguments():
    faults = [f"{name} has no docstring" for name in PUBLIC if not docstring(name)]
    faults += [
        f"{name} does not explain {argument.name}"
        for name, item in PUBLIC.items()
        for argument in arguments(item)
        if docstring(name) and not re.search(rf"\b{argument.name}\b", docstring(name))
    ]
    assert not faults, "\n".join(faults)


def test_every_argument_has_a_real_type():
    faults = [
        f"{name}({argument.name})"
        for name, item in PUBLIC.items()
        for argument in arguments(item)
        if is_vague(argument.annotation)
    ]
    assert not faults, "\n".join(faults)


def is_vague(annotation):
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    options = typing.get_args(annotation) if is_union else [annotation]
    return any(option in (typing.Any, "Any", inspect.Parameter.empty) for option in options)
