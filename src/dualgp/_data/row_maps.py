"""Apply a function to each row of inputs, in bounded memory and with few compilations."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from dualgp._data.row_sums import Rows, sum_rows
from dualgp._numerics.arrays import ArrayLike, as_columns, bucket_size, check_inputs, is_tracing
from dualgp._numerics.jit import tuned


class RowMap:
    """`function(state, X)`, for one whose results have an entry along `axis` for each row of `X`.

    `state` is flattened once, because that would otherwise be most of the cost of a small call.
    """

    def __init__(self, function: Callable, state: Any, num_columns: int, chunk: int, axis: int = 0):
        leaves, structure = jax.tree.flatten(state)
        self._arrays = [leaf if eqx.is_array(leaf) else None for leaf in leaves]
        others = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
        self._program = _program(function, structure, others)
        self.num_columns, self.chunk, self.axis = num_columns, chunk, axis

    def __call__(self, X: ArrayLike) -> Any:
        # Serving one clean row takes XLA less time than the general path takes Python.
        is_row = type(X) is np.ndarray and (X.shape, X.dtype) == ((1, self.num_columns), "f8")
        if is_row and math.isfinite(sum(X[0].tolist())):
            return self._program(self._arrays, X.copy())
        X = as_rows(X)
        return self._in_trace(X) if is_tracing() else self._from_host(X)

    def _in_trace(self, X: Any) -> Any:
        X = jnp.asarray(check_inputs("X", X, self.num_columns))

        def visit(rows: Rows) -> tuple:
            results = self._program(self._arrays, rows.X)
            return None, jax.tree.map(lambda part: jnp.moveaxis(part, self.axis, 0), results)

        results = sum_rows(visit, Rows.at(X), self.chunk)[1]
        return jax.tree.map(lambda part: jnp.moveaxis(part, 0, self.axis), results)

    def _from_host(self, X: Any) -> Any:
        """Padded chunks, so that a new number of rows seldom compiles and a file stays on disk."""
        X, count = np.asanyarray(X), len(X)
        size = min(self.chunk, bucket_size(count))

        def launch(start: int) -> Any:
            name = "X" if count <= size else f"X[{start}:{min(start + size, count)}]"
            part = check_inputs(name, X[start : start + size], self.num_columns)
            padded = np.zeros((size, self.num_columns))
            padded[: len(part)] = part
            return self._program(self._arrays, padded)

        def allocate(part: Any) -> np.ndarray:
            return np.empty((*part.shape[: self.axis], count, *part.shape[self.axis + 1 :]))

        running = launch(0)
        if count == size:
            return running
        results, before = jax.tree.map(allocate, running), (slice(None),) * self.axis
        for start in range(0, count, size):
            # One chunk ahead keeps XLA busy while the host copies.
            parts, running = running, launch(start + size) if start + size < count else None
            for whole, part in zip(jax.tree.leaves(results), jax.tree.leaves(parts), strict=True):
                kept = np.asarray(part)[(*before, slice(count - start))]
                whole[(*before, slice(start, start + size))] = kept
        return jax.device_put(results)


def as_rows(X: ArrayLike) -> Any:
    """An array with `X`'s rows. One that already is an array is neither copied nor promoted."""
    is_array = isinstance(X, np.ndarray | jax.Array) and X.ndim in (1, 2)
    return X if is_array else as_columns("X", X)


@functools.lru_cache(maxsize=256)
def _program(function: Callable, structure: Any, others: tuple) -> Callable:
    def run(arrays: list, X: Any) -> Any:
        leaves = [other if a is None else a for a, other in zip(arrays, others, strict=True)]
        return function(jax.tree.unflatten(structure, leaves), X)

    return tuned(jax.jit, run)


def once_per_object(build: Callable) -> Callable:
    """Remember `build(module)` while `module` lives. The result must not refer to `module`.

    It is kept outside the pytree, so a transformed or updated copy never sees a stale one.
    """
    built: dict[int, Any] = {}

    def recall(module: Any) -> Any:
        key = id(module)
        if key in built:
            return built[key]
        result = build(module)
        if not is_tracing():  # Or the result could hold tracers that outlive their trace.
            built[key] = result
            weakref.finalize(module, built.pop, key, None)
        return result

    return recall
