"""Turn whatever users pass into float64 arrays, or say why it cannot be done.

Values are checked with NumPy, on concrete arrays only: that compiles nothing, and under a user's
`jit` there is nothing to look at but shapes.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import find_top_trace
from jaxtyping import Array, Float, PyTree

from dualgp._numerics.frames import as_numbers


@runtime_checkable
class SupportsArray(Protocol):
    def __array__(self) -> np.ndarray: ...


#: A NumPy or JAX array, a number, a (nested) list, or a numeric data frame or series.
type ArrayLike = Array | SupportsArray | Sequence[object] | float | int
#: A NumPy array on the host, or a JAX one on a device or under a trace.
type AnyArray = np.ndarray | Array
type Integer = int | np.integer
#: A JAX random key, of the new style or the old.
type Key = AnyArray


def require_x64() -> None:
    if jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise RuntimeError(
            "dualgp works in float64, but JAX is in 32-bit mode. Before building a model, run: "
            'jax.config.update("jax_enable_x64", True)'
        )


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_tracing() -> bool:
    """Whether we are inside a transformation. Under `jit`, even concrete arrays give tracers."""
    return type(find_top_trace(())).__name__ != "EvalTrace"


def numpy_for(tree: PyTree) -> ModuleType:
    """NumPy, unless `tree` is traced. Each eager JAX operation compiles, which is slow."""
    return jnp if is_traced(tree) else np


def current_numpy() -> ModuleType:
    """NumPy, unless we are inside a transformation."""
    return jnp if is_tracing() else np


def as_float(name: str, value: ArrayLike) -> AnyArray:
    """`value` in float64: a NumPy array if it is concrete, and a JAX one if it is traced."""
    try:
        if isinstance(value, np.ma.MaskedArray):
            return np.ma.filled(value.astype(np.float64), np.nan)
        return as_numbers(value).astype(np.float64, copy=False)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value, dtype=jnp.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a rectangular array of real numbers, but {error}. Encode text, "
            "categories and dates as numbers, and drop or fill missing values."
        ) from error


def to_device(array: AnyArray | np.generic | float) -> Array:
    """A JAX array that later changes to a NumPy `array` cannot reach."""
    require_x64()
    return array if isinstance(array, jax.Array) else jax.device_put(np.array(array, order="C"))


def without_key_type(leaf: PyTree) -> PyTree:
    """The bits of a random key. Anything else is returned as it is."""
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(leaf) if is_key else leaf


def require(
    name: str, values: ArrayLike, valid: AnyArray | np.bool_ | bool, expected: str, remedy: str = ""
) -> None:
    """Raise unless `valid` holds everywhere, naming the first entry of `values` where it fails."""
    if is_traced(valid) or np.all(valid):
        return
    bad = np.argwhere(~np.asarray(valid))
    where = f" at index {bad[0].tolist()} ({len(bad)} in all)" if np.ndim(valid) else ""
    found = np.asarray(values)[tuple(bad[0])]
    raise ValueError(f"{name} must be {expected}, but found {found}{where}. {remedy}".strip())


def require_finite(name: str, values: ArrayLike, remedy: str = "") -> None:
    if not is_traced(values):
        require(name, values, np.isfinite(np.asarray(values)), "finite", remedy)


def as_columns(name: str, value: ArrayLike) -> AnyArray:
    """`value` as `(rows, columns)` in float64, where a vector is one column."""
    array = as_float(name, value)
    if array.ndim not in (1, 2) or 0 in array.shape[1:]:
        raise ValueError(
            f"{name} must have shape (rows, columns) or (rows,), but has shape {array.shape}."
        )
    return array[:, None] if array.ndim == 1 else array


def check_inputs(name: str, value: ArrayLike, num_columns: int | None = None) -> AnyArray:
    """Finite inputs as `as_columns` gives them, with `num_columns` columns if that is given."""
    array = as_columns(name, given := as_float(name, value))
    if num_columns is not None and array.shape[1] != num_columns:
        raise ValueError(
            f"{name} has {array.shape[1]} columns (shape {given.shape}), but the model's "
            f"inputs have {num_columns}. Pass one row per point, with shape (rows, {num_columns})."
        )
    require_finite(name, array, "Drop or fill those rows.")
    return array


def as_inputs(name: str, value: ArrayLike, num_columns: int | None = None) -> Float[Array, "N D"]:
    """`check_inputs`, as a JAX array."""
    array = check_inputs(name, value, num_columns)
    if isinstance(value, jax.Array) and (value.shape, value.dtype) == (array.shape, "f8"):
        return value
    return to_device(array)


def require_count(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, but got {value!r}.")
    return int(value)


def as_shape(name: str, value: Integer | Sequence[Integer]) -> tuple[int, ...]:
    return tuple(require_count(name, size, minimum=0) for size in np.array(value, ndmin=1).tolist())


def spread_over(num_rows: int, count: int) -> np.ndarray:
    """The positions of `count` evenly spaced rows, with repeats if there are fewer."""
    return np.linspace(0, num_rows - 1, count).round().astype(int)


def bucket_size(num_rows: int) -> int:
    """The padded size that `num_rows` shares with its neighbours, so that few shapes compile."""
    return 1 if num_rows == 1 else max(32, 1 << (num_rows - 1).bit_length())
