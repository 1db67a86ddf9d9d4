"""The one map over rows, in bounded memory and with few compilations."""

import functools
import math
import weakref
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.tree_util import PyTreeDef
from jaxtyping import Array, PyTree

from dualgp._data.row_sums import Rows, sum_rows
from dualgp._data.tables import as_table, in_order, spans
from dualgp._numerics.arrays import AnyArray, ArrayLike, bucket_size, check_inputs, is_tracing
from dualgp._numerics.frames import Names
from dualgp._numerics.jit import tuned


class RowMap:
    """`function(state, *arrays)`, whose results have an entry along `axis` for each row.

    `function` sees at most `chunk` rows at a time, with the first array in float64. The host sends
    at most `per_call` rows at a time, by default one chunk.
    `state` is flattened once, because that would otherwise be most of the cost of a small call.
    """

    def __init__(
        self, function: Callable, state: PyTree, chunk: int, *, axis: int = 0, per_call: int = 0
    ):
        leaves, structure = jax.tree.flatten(state)
        self._state = [leaf if eqx.is_array(leaf) else None for leaf in leaves]
        others = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
        self._program = _program(function, structure, others, chunk, axis)
        self._axis, self._per_call = axis, per_call or chunk

    def __call__(self, *arrays: AnyArray, prepare: Callable = lambda _, *parts: parts) -> PyTree:
        """`prepare(label, *parts)` vets rows that are about to be used, and gives the arguments."""
        first = arrays[0]
        if is_tracing() or len(first) == 0 or _is_split(first):
            return self._program(self._state, *arrays, *prepare("", *arrays)[len(arrays) :])
        return self._from_host([np.asarray(array) for array in arrays], prepare)

    def at(self, num_columns: int, names: Names, locate: Callable | None, X: ArrayLike) -> PyTree:
        """The results at a user's inputs, which must have these columns, and `locate` of them."""
        # Serving one clean row takes XLA less time than the general path takes Python.
        is_row = type(X) is np.ndarray and (X.shape, X.dtype) == ((1, num_columns), "f8")
        if is_row and locate is None and math.isfinite(sum(X[0].tolist())):  # type: ignore[index, union-attr]
            return self._program(self._state, X.copy())  # type: ignore[union-attr]

        def prepare(label: str, part: AnyArray) -> tuple:
            part = check_inputs(f"X{label}", part, num_columns)
            return (part,) if locate is None else (part, locate(part))

        return self(as_table("X", in_order("X", X, names)), prepare=prepare)

    def _from_host(self, arrays: list[np.ndarray], prepare: Callable) -> PyTree:
        """Padded pieces, so that a new number of rows seldom compiles and a file stays on disk."""
        count, axis = len(arrays[0]), self._axis
        size = min(self._per_call, bucket_size(count))

        def launch(span: slice) -> PyTree:
            label = f"[{span.start}:{span.stop}]" if count > size else ""
            parts = prepare(label, *(array[span] for array in arrays))
            return self._program(self._state, *(_padded(part, size) for part in parts))

        def allocate(part: Array) -> np.ndarray:
            return np.empty((*part.shape[:axis], count, *part.shape[axis + 1 :]), part.dtype)

        pieces = spans(count, size)
        running = launch(pieces[0])
        if count == size:
            return running
        results, before = jax.tree.map(allocate, running), (slice(None),) * axis
        for span, following in zip(pieces, [*pieces[1:], None], strict=True):
            # One piece ahead keeps XLA busy while the host copies.
            parts, running = running, following and launch(following)
            for whole, part in zip(jax.tree.leaves(results), jax.tree.leaves(parts), strict=True):
                whole[(*before, span)] = np.asarray(part)[(*before, slice(count - span.start))]
        return jax.device_put(results)


def _is_split(array: AnyArray) -> bool:
    return isinstance(array, jax.Array) and not array.is_fully_replicated


def _padded(rows: np.ndarray, size: int) -> np.ndarray:
    """A copy that repeats the last row, which `function` is known to accept."""
    padded = np.empty((size, *rows.shape[1:]), rows.dtype)
    padded[: len(rows)], padded[len(rows) :] = rows, rows[-1]
    return padded


@functools.lru_cache(maxsize=256)
def _program(
    function: Callable, structure: PyTreeDef, others: tuple, chunk: int, axis: int
) -> Callable:
    def run(state: list, *arrays: Array) -> PyTree:
        leaves = [other if a is None else a for a, other in zip(state, others, strict=True)]

        def visit(rows: Rows) -> tuple[None, PyTree]:
            first, *rest = rows.state
            results = function(jax.tree.unflatten(structure, leaves), first.astype(float), *rest)
            return None, jax.tree.map(lambda part: jnp.moveaxis(part, axis, 0), results)

        rows = Rows.at(jnp.empty((len(arrays[0]), 0))).with_state(arrays)
        results = sum_rows(visit, rows, chunk)[1]
        return jax.tree.map(lambda part: jnp.moveaxis(part, 0, axis), results)

    def split_as_rows(_: list, first: Array, *others: Array) -> PartitionSpec:
        return PartitionSpec(*[None] * axis, jax.typeof(first).sharding.spec[0])

    return tuned(jax.jit, run, split_as_rows)


def once_per_object[Built](build: Callable[..., Built]) -> Callable[..., Built]:
    """Remember `build(module)` while `module` lives. The result must not refer to `module`.

    It is kept outside the pytree, so a transformed or updated copy never sees a stale one.
    """
    built: dict[int, Built] = {}

    def recall(module: eqx.Module) -> Built:
        key = id(module)
        if key in built:
            return built[key]
        result = build(module)
        if not is_tracing():  # Or the result could hold tracers that outlive their trace.
            built[key] = result
            weakref.finalize(module, built.pop, key, None)
        return result

    return recall
