"""A user's function as data: an objective, an optimiser or a schedule.

`jit` tells functions apart by identity, so it compiles each `optax.adam(0.01)` afresh, and never
sees a closure's values change. A `Program` is traced whenever it is built, and is identified by
the operations that it performs. The numbers in them are ordinary arguments.
"""

import dataclasses
import hashlib
import itertools
import re
import weakref
from collections.abc import Callable
from typing import Any, cast

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var
from jaxtyping import PyTree

from dualgp._numerics.arrays import is_traced, without_key_type

_NO_MESH = jax.sharding.AbstractMesh((), ())
_described: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class _Code:
    jaxpr: Jaxpr = dataclasses.field(compare=False)
    outputs: PyTree = dataclasses.field(compare=False)
    structure: object
    reads: tuple[tuple[bool, ...], ...]  # For each array of each argument.
    digest: str  # The same in every process.
    callbacks: tuple


class Program(eqx.Module):
    """`function`, traced on arguments shaped like `examples`, less the work that it discards.

    One that will be `differentiated` returns a scalar.
    """

    code: _Code = eqx.field(static=True)
    constants: list
    numbers: list

    def __init__(self, function: Callable, *examples: PyTree, differentiated: bool = False):
        # A fresh lambda, because JAX would otherwise answer from its cache of earlier traces.
        arrays, others = eqx.partition(examples, _is_array)
        trace = jax.make_jaxpr(lambda *a: function(*eqx.combine(a, others)), return_shape=True)
        # With no mesh, so that the trace is the same wherever the arrays lie.
        arrays = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), arrays)
        with jax.disable_jit(False), jax.sharding.use_abstract_mesh(_NO_MESH):
            closed, outputs = trace(*arrays)
        traced, numbers, inputs, eqns, live = closed.jaxpr, [], [], [], set()

        def as_input(atom: Var | Literal) -> Var:
            if isinstance(atom, Literal):
                numbers.append(np.asarray(atom.val, cast(Any, atom.aval).dtype))
                inputs.append(atom := Var(atom.aval))
            live.add(atom)
            return atom

        results = list(map(as_input, traced.outvars))
        for eqn in reversed(traced.eqns):
            if eqn.effects or live.intersection(eqn.outvars):
                eqns.append(eqn.replace(invars=list(map(as_input, eqn.invars))))
        is_read = (var in live for var in traced.invars)
        reads = tuple(tuple(next(is_read) for _ in jax.tree.leaves(part)) for part in arrays)
        inputs += [var for var in traced.invars if var in live]
        jaxpr = traced.replace(eqns=eqns[::-1], invars=inputs, outvars=results)
        digest, callbacks = _describe(jaxpr)
        # A derivative rule is traced only when it is used, and it too can have a closure.
        if differentiated and any(eqn.primitive.name.startswith("custom_") for eqn in eqns):
            slope = jax.grad(
                lambda a: jax.core.eval_jaxpr(traced, closed.consts, *a)[0], allow_int=True
            )
            digest += _describe(jax.make_jaxpr(slope)(jax.tree.leaves(arrays)))[0]
        self.code = _Code(jaxpr, outputs, jax.tree.structure(outputs), reads, digest, callbacks)
        self.constants = [c if isinstance(c, jax.Array) else np.asarray(c) for c in closed.consts]
        self.numbers = numbers

    def __call__(self, *args: PyTree) -> PyTree:
        """An argument that the program does not read may be anything."""
        inputs = list(self.numbers)
        for arg, reads in zip(args, self.code.reads, strict=True):
            inputs += itertools.compress(filter(_is_array, jax.tree.leaves(arg)), reads)
        outputs = jax.core.eval_jaxpr(self.code.jaxpr, self.constants, *inputs)
        return jax.tree.unflatten(self.code.structure, outputs)

    def reads(self, position: int) -> bool:
        """Whether the results depend on any array of the argument at `position`."""
        return any(self.code.reads[position])


def _is_array(leaf: object) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def _describe(jaxpr: Any) -> tuple[str, tuple]:
    """A digest of the operations, and the Python callbacks, which a digest cannot tell apart."""
    if jaxpr in _described:  # The traces of compiled functions, which are most of any program.
        return _described[jaxpr]
    positions: dict[Var, int] = {}
    callbacks: list = []

    def text(part: Any) -> object:
        if isinstance(part, Var):
            return positions.setdefault(part, len(positions)), part.aval
        if isinstance(part, Literal) or (eqx.is_array(part) and not is_traced(part)):
            return np.asarray(without_key_type(getattr(part, "val", part))).tobytes()
        if hasattr(part, "eqns"):
            digest, inner = _describe(part)
            callbacks.extend(inner)
            return digest
        return getattr(getattr(part, "debug_info", None), "func_name", part)  # A derivative rule.

    lines: list = [jaxpr.constvars, getattr(jaxpr, "consts", ()), jaxpr.invars]
    for eqn in jaxpr.eqns:
        params = {name: value for name, value in eqn.params.items() if name != "name"}
        callbacks += [params.pop("callback")] if "callback" in params else []
        lines.append([eqn.primitive.name, eqn.invars, eqn.outvars, params])
    parts, nesting = jax.tree.flatten([lines, jaxpr.outvars])
    written = repr([nesting, *map(text, parts)])
    digest = hashlib.sha256(re.sub(r" at 0x\w+", "", written).encode()).hexdigest()
    return _described.setdefault(jaxpr, (digest, tuple(callbacks)))
