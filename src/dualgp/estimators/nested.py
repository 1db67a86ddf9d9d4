"""The parameters of a kernel or a likelihood, as scikit-learn's `name__part` arguments."""

import equinox as eqx
import jax
import numpy as np
import paramax
from jaxtyping import PyTree

from dualgp._initialise.slots import by_name, unwrapped
from dualgp.parameters import AbstractParameter, SigmoidBounded, is_wrapper


def nested_values(part: object) -> dict[str, np.ndarray]:
    nodes = by_name(part) if isinstance(part, eqx.Module) else {}
    with jax.enable_x64(True):
        return {
            name.replace(".", "__"): np.asarray(unwrapped(node))
            for name, node in nodes.items()
            if isinstance(node, AbstractParameter)
        }


def with_nested_value(argument: str, part: PyTree, key: str, value: PyTree) -> PyTree:
    """A copy of `part`. The parameter keeps its constraint and its prior, and stays frozen."""
    if key not in (known := nested_values(part)):
        remedy = f"It has {list(known)}." if known else f"Pass an instance as {argument} first."
        raise ValueError(f"Invalid parameter {key!r} for the {argument} {part!r}. {remedy}")
    old = by_name(part)[name := key.replace("__", ".")]
    with jax.enable_x64(True):
        if not is_wrapper(value):
            bounds = (old.low, old.high) if isinstance(old, SigmoidBounded) else ()
            value = type(old)(value, *bounds, old.prior, name=f"{argument}__{key}")
            value = paramax.non_trainable(value) if is_wrapper(old.raw) else value
        nodes = (by_name(part) | {name: value}).values()
        return jax.tree.unflatten(jax.tree.structure(part, is_leaf=is_wrapper), nodes)
