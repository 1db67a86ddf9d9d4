"""Which columns a kernel reads, and what it takes them to mean."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
from jaxtyping import PyTree

from dualgp._numerics.arrays import ArrayLike

#: A column whose numbers must not be rescaled, and whose mean may mean nothing.
type Role = Literal["level", "output", "angle"]

# A slice such as `2:` depends on the number of columns, and a file cannot hold one, so it is
# stored as `(_OPEN_SLICE, start, stop, step)`.
_OPEN_SLICE = "slice"


def as_active_dims(value: ArrayLike | slice | None) -> tuple | None:
    """A user's `active_dims` as a hashable tuple."""
    if value is None or (isinstance(value, tuple) and value[:1] == (_OPEN_SLICE,)):
        return value
    dims: ArrayLike | slice = value
    if isinstance(value, slice):
        start, stop, step = value.start, value.stop, value.step
        if stop is None or min(start or 0, stop, step or 1) < 0:
            return (_OPEN_SLICE, *(i if i is None else int(i) for i in (start, stop, step)))
        dims = range(start or 0, stop, step or 1)
    dims = np.atleast_1d(np.asarray(dims))
    if dims.ndim != 1 or dims.dtype.kind not in "iu" or not 0 < len(set(dims)) == len(dims):
        raise ValueError(
            f"active_dims must pick one or more distinct columns by position, but got {value!r}. "
            "Pass a list of integers, such as [0, 2], or a slice."
        )
    return tuple(dims.tolist())


def active_columns(owner: PyTree, num_columns: int) -> list[int]:
    """The positions that `owner.active_dims` picks among `num_columns` columns."""
    dims, everything = as_active_dims(owner.active_dims), range(num_columns)
    if dims is None:
        return list(everything)
    if dims[0] == _OPEN_SLICE:
        dims = tuple(everything[slice(*dims[1:])])
    if not dims or not all(-num_columns <= dim < num_columns for dim in dims):
        raise ValueError(
            f"active_dims of {type(owner).__name__} is {owner.active_dims}, which is out of range "
            f"for inputs with {num_columns} columns. Use positions from 0 to {num_columns - 1}."
        )
    return [everything[dim] for dim in dims]


def columns_as(kernels: Iterable[PyTree], num_columns: int, *roles: Role) -> list[int]:
    """The positions of the columns that any of `kernels` reads in one of these `roles`."""
    found = (pair for kernel in kernels for pair in kernel._roles(num_columns).items())
    return sorted({column for column, role in found if role in roles})


def discrete_columns(kernels: Iterable[PyTree], num_columns: int) -> list[int]:
    return columns_as(kernels, num_columns, "level", "output")
