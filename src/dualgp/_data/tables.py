"""Read a table in blocks, so that a memory map of any dtype is never copied whole."""

import math
from typing import cast

import jax
import numpy as np

from dualgp._numerics.arrays import AnyArray, ArrayLike, as_columns, is_traced
from dualgp._numerics.frames import Names, names_of, require_names

_BLOCK_BYTES = 2**22


def spans(num_rows: int, size: int) -> list[slice]:
    """Consecutive runs of at most `size` rows."""
    return [slice(start, min(start + size, num_rows)) for start in range(0, num_rows, size)]


def blocks(array: AnyArray | np.generic) -> list[AnyArray]:
    """Views of consecutive rows, each a few megabytes in float64."""
    if is_traced(array):
        return [array]  # type: ignore[list-item]
    rows = np.atleast_1d(np.asarray(array))
    size = 1 + _BLOCK_BYTES // (1 + 8 * math.prod(rows.shape[1:]))
    return [rows[span] for span in spans(len(rows), size)]


def as_table(name: str, value: ArrayLike) -> AnyArray:
    """`as_columns`, except that an array keeps its dtype, and its place on disk or on devices."""
    if isinstance(value, jax.Array) and not (is_traced(value) or value.committed):
        value = np.asarray(value)  # A view, which compiles nothing when it is indexed.
    stays = isinstance(value, jax.Array | np.memmap) or type(value) is np.ndarray
    array = cast(AnyArray, value)
    if not stays or array.dtype.kind not in "biuf" or array.ndim not in (1, 2) or array.size == 0:
        return as_columns(name, value)
    return array[:, None] if array.ndim == 1 else array


def in_order(name: str, value: ArrayLike, names: Names) -> ArrayLike:
    """A frame's columns in the order of `names`. Where either has no names, position decides."""
    if names is None or (found := names_of(value)) is None or found == names:
        return value
    if sorted(found) != sorted(names):
        require_names(name, found, names)
    return as_columns(name, value)[:, [found.index(column) for column in names]]


def finite_table(name: str, value: ArrayLike, *, allow_gaps: bool = False) -> AnyArray:
    """`as_table`, with rows, all finite. With `allow_gaps`, NaN marks one of several outputs."""
    table = as_table(name, value)
    if len(table) == 0:
        raise ValueError(f"{name} has no rows. It needs at least one.")
    allow_gaps, start = allow_gaps and table.shape[1] > 1, 0
    for block in [] if is_traced(table) else map(np.asarray, blocks(table)):
        is_bad = np.isinf(block) if allow_gaps else ~np.isfinite(block)
        if is_bad.any():
            row, column = np.argwhere(is_bad)[0]
            raise ValueError(
                f"{name} must be finite{', or NaN for a missing output' * allow_gaps}, but found "
                f"{block[row, column]} in row {start + row}, column {column}. "
                "Drop or fill those rows."
            )
        start += len(block)
    return table
