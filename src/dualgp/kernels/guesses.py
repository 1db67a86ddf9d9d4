"""Starts for a kernel that proposes none of its own."""

import contextlib

import jax
import numpy as np
from jaxtyping import PyTree

from dualgp.clues import Clues, Values, joined

#: The lengthscales that a fit tries, as multiples of the usual one.
FACTORS = 1 / 3, 3, 1 / 9, 1 / 27, 1 / 81


def usual_lengthscale(num_columns: int) -> float:
    """A start for standardised inputs, at which two typical rows are two lengthscales apart."""
    return 0.7 * num_columns**0.5


def guesses(kernel: PyTree, clues: Clues) -> list[Values]:
    """Those of the kernels that it holds, and for any other `lengthscale` or `variance`."""
    xp, usual = clues.numpy, usual_lengthscale(clues.X.shape[1]) * clues.spread
    inner = joined({name: k.propose(k._own(clues)) for name, k in held(kernel, clues).items()})
    values, each = _by_name(kernel), {}
    for name in (name for name in values if name not in inner[0]):
        if name.rpartition(".")[2] == "variance":
            each[name] = list(clues.variances)
        elif name.rpartition(".")[2] == "lengthscale":
            is_each = np.shape(values[name]) == usual.shape  # Its shape must stay.
            unit = usual if is_each else xp.exp(xp.log(usual).mean())
            each[name] = [unit, *(factor * unit for factor in FACTORS)]
    first = {**inner[0], **{name: own[0] for name, own in each.items()}}
    others = [{name: value} for name, own in each.items() for value in own[1:]]
    # The inputs may be warped, and then the defaults can suit them better than the data do.
    defaults = [{name: values[name]} for name in first if name in values]
    return [first, *defaults, *inner[1:], *others]


def held(kernel: PyTree, clues: Clues) -> dict[str, PyTree]:
    """The kernels in its fields that can have a parameter for each of its own columns."""
    found, width = {}, clues.X.shape[1]
    for name, inner in vars(kernel).items():
        if hasattr(inner, "cross_covariance"):
            with contextlib.suppress(ValueError, TypeError):  # Then it is given other columns.
                inner._validate(width)
                first: dict = dict(*inner.propose(inner._own(clues))[:1])
                leaves = [first.get(key, value) for key, value in _by_name(inner).items()]
                widened = jax.tree.unflatten(jax.tree.structure(inner), leaves)
                kernel._replace(**{name: widened})._check(width)
                found[name] = inner
    return found


def _by_name(kernel: PyTree) -> dict[str, PyTree]:
    leaves = jax.tree.leaves_with_path(kernel)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
