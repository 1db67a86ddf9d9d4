"""Work out what a user's `objective` is, so that it is neither ignored nor needlessly slow.

The objective is traced. If all it does is scale one of our bounds, on the model and data it was
given, the closed forms apply. Anything else is differentiated as it stands.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jax.extend.core import Jaxpr, Literal, subjaxprs
from jaxtyping import Array, Float

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import is_traced
from dualgp._numerics.jit import compiled
from dualgp._sparse.sites import Sites
from dualgp._sparse.terms import AbstractRowTerm, Tight, Variational
from dualgp.objectives.bounds import collapsed_bound, uncollapsed_bound
from dualgp.variational_families.base import AbstractVariationalFamily


class Loss(eqx.Module):
    """Either `-scale` times the bound that `term` defines, or a `custom` function."""

    term: AbstractRowTerm | None
    scale: Any
    custom: Callable | None = None
    is_collapsed: bool = eqx.field(static=True, default=False)

    def __call__(self, q: AbstractVariationalFamily, data: Dataset) -> Float[Array, ""]:
        if self.custom is not None:
            return self.custom(paramax.unwrap(q), data)
        if self.is_collapsed:
            return -self.scale * collapsed_bound(q, data)
        return -self.scale * uncollapsed_bound(q, data, self.term)


def recognise(objective: Any, q: AbstractVariationalFamily, data: Dataset) -> Loss:
    """The `Loss` that `objective` computes on data shaped like `data`; `None` is `-elbo`."""
    if objective is None:
        return Loss(Variational(), np.float64(1))
    if not callable(objective):
        raise TypeError(f"objective must be a function (q, data) -> loss, but got {objective!r}.")
    shapes = eqx.filter_eval_shape(lambda q, data: (paramax.unwrap(q), data), q, data)
    traced = _trace(objective, *shapes)
    if [getattr(var.aval, "shape", None) for var in traced.outvars] != [()]:
        raise TypeError(f"objective must return one scalar, but returned {traced.outvars}.")
    is_collapsed, scale = _calls(traced, collapsed_bound.__name__), _scale_of_first_call(traced)
    if scale is not None:
        terms = [Variational(), Tight()] if q.model.likelihood.is_gaussian else [Variational()]
        for term in terms:
            bound = collapsed_bound if is_collapsed else uncollapsed_bound
            extra = () if is_collapsed else (term,)
            ours = _trace(lambda q, data, f=bound, extra=extra: f(q, data, *extra), *shapes)
            if ours.eqns[0].params["jaxpr"] is traced.eqns[0].params["jaxpr"]:
                if scale >= 0:
                    raise _wrong_sign()
                return Loss(term, np.float64(-scale), is_collapsed=is_collapsed)
    return Loss(None, np.float64(1), objective, is_collapsed)


def check_sign(loss: Loss, q: AbstractVariationalFamily, data: Dataset) -> None:
    """Refuse a custom loss that falls without limit as `q(u)` collapses to a point."""
    if loss.custom is None or is_traced((q, data)):
        return
    values = _probe(loss, q, data)
    if not is_traced(values) and values[1] < values[0] - 1e-6 * abs(float(values[0])):
        raise _wrong_sign()


@compiled
def _probe(loss: Loss, q: AbstractVariationalFamily, data: Dataset) -> Array:
    def with_precision(precision: Array) -> Array:
        basis = q.hyperparameters().factorise()
        flat = Sites.flat(basis.hyper)
        sites = Sites(flat.vector, flat.matrix + precision * jnp.eye(len(basis.hyper.Z)))
        return loss(q.with_sites(basis, sites), data)

    return jax.lax.map(with_precision, jnp.array([1e20, 1e60]))


def _wrong_sign() -> ValueError:
    return ValueError(
        "objective is minimised, but this one falls as the model gets worse. A minus sign is "
        "probably missing: pass objective=lambda q, data: -elbo(q, data), or leave it out."
    )


def _trace(function: Callable, q: Any, data: Any) -> Jaxpr:
    return eqx.filter_make_jaxpr(lambda q, data: function(q, data))(q, data)[0].jaxpr


def _calls(jaxpr: Jaxpr, name: str) -> bool:
    is_here = any(eqn.params.get("name") == name for eqn in jaxpr.eqns)
    return is_here or any(_calls(inner, name) for inner in subjaxprs(jaxpr))


def _scale_of_first_call(jaxpr: Jaxpr) -> float | None:
    """`c`, if `jaxpr` is a constant `c` times one compiled call on its unchanged inputs."""
    if not jaxpr.eqns or "jaxpr" not in jaxpr.eqns[0].params:
        return None
    call, *rest = jaxpr.eqns
    if list(call.invars) != list(jaxpr.invars):
        return None
    scale, value = 1.0, call.outvars[-1]
    for eqn in rest:
        constants = [float(var.val) for var in eqn.invars if isinstance(var, Literal)]
        if [var for var in eqn.invars if not isinstance(var, Literal)] != [value]:
            return None
        if eqn.primitive.name == "neg":
            scale = -scale
        elif eqn.primitive.name == "mul":
            scale *= constants[0]
        elif eqn.primitive.name == "div" and eqn.invars[0] is value:
            scale /= constants[0]
        else:
            return None
        value = eqn.outvars[0]
    return scale if jaxpr.outvars[0] is value else None
