"""Optimisers and schedules as data, so that a new one of the same kind does not recompile.

`optax.adam(0.01)` is a fresh closure on every call, and `jit` can only tell closures apart by
identity. A `Program` is identified by the operations that it performs, and the numbers in them
are ordinary arguments.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, cast

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var


@dataclasses.dataclass(frozen=True)
class _Code:
    jaxpr: Jaxpr = dataclasses.field(compare=False)
    identity: tuple
    output_structure: Any


class Program(eqx.Module):
    """`function`, traced on arguments shaped like `examples`."""

    code: _Code = eqx.field(static=True)
    constants: list
    numbers: list

    def __init__(self, function: Callable, *examples: Any):
        # A fresh lambda, because JAX would otherwise answer from its cache of earlier traces.
        closed, output = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*examples)
        numbers: list = []
        inputs: list = []

        def as_input(atom: Any) -> Any:
            if not isinstance(atom, Literal):
                return atom
            numbers.append(np.asarray(atom.val, cast(Any, atom.aval).dtype))
            inputs.append(Var(atom.aval))
            return inputs[-1]

        traced = closed.jaxpr
        eqns = [eqn.replace(invars=list(map(as_input, eqn.invars))) for eqn in traced.eqns]
        outputs = list(map(as_input, traced.outvars))
        jaxpr = traced.replace(eqns=eqns, invars=[*inputs, *traced.invars], outvars=outputs)
        identity = (str(jaxpr), *_inner_constants(jaxpr))
        self.code = _Code(jaxpr, identity, jax.tree.structure(output))
        self.constants, self.numbers = jax.device_put((list(closed.consts), numbers))

    def __call__(self, *args: Any) -> Any:
        inputs = jax.tree.leaves((self.numbers, args))
        outputs = jax.core.eval_jaxpr(self.code.jaxpr, self.constants, *inputs)
        return jax.tree.unflatten(self.code.output_structure, outputs)


def _inner_constants(jaxpr: Any) -> list[bytes]:
    """The arrays that nested compiled functions close over, which printing leaves out."""
    found = []
    for eqn in jaxpr.eqns:
        found += [np.asarray(v.val).tobytes() for v in eqn.invars if isinstance(v, Literal)]
        for value in jax.tree.leaves(eqn.params):
            found += [np.asarray(constant).tobytes() for constant in getattr(value, "consts", ())]
            if hasattr(value, "eqns"):
                found += _inner_constants(value)
    return found
