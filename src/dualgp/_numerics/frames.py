"""What a data frame knows that its numbers do not: the names and kinds of its columns."""

import sys

import jax
import numpy as np
lazy import narwhals  # It takes longer to import than a plain array's user should wait.

#: The names of a frame's columns, or `None` for a table that has none.
type Names = tuple[str, ...] | None

_PLAIN = np.ndarray, np.generic, jax.Array, list, tuple, int, float
_NOT_NUMBERS = "Binary", "Categorical", "Date", "Datetime", "Duration", "Enum", "String", "Time"
_ONLY_SEEM_REAL = np.flexible, np.datetime64, np.timedelta64, np.complexfloating


def _schema(value: object) -> dict[str | None, str]:
    """The kind of each column of a frame, by name. A series is one column named `None`."""
    if isinstance(value, _PLAIN):
        return {}
    table = narwhals.from_native(value, eager_only=True, allow_series=True, pass_through=True)
    if table is value and hasattr(value, "__arrow_c_stream__"):  # Such as a record batch.
        table = narwhals.from_arrow(value, backend="pyarrow")
    if isinstance(table, narwhals.DataFrame):
        return {str(name): type(kind).__name__ for name, kind in table.schema.items()}
    return {None: type(table.dtype).__name__} if isinstance(table, narwhals.Series) else {}


def names_of(value: object) -> Names:
    return tuple(name for name in _schema(value) if name is not None) or None


def as_numbers(value: object) -> np.ndarray:
    """`value` as an array, with NaN for a missing entry. NumPy alone reads "02134" as 2134."""
    schema = _schema(value)
    for column, kind in schema.items():
        if kind in _NOT_NUMBERS:
            where = "it" if column is None else f"column {column!r}"
            raise TypeError(f"{where} holds {kind} values")
    array = np.asarray(value)
    if array.dtype.kind in "cmMSTU":
        raise TypeError(f"its dtype is {array.dtype}")
    if array.dtype != object:
        return array
    kinds = np.asarray(np.frompyfunc(type, 1, 1)(array))
    missing = type(getattr(sys.modules.get("pandas"), "NA", None))
    for found in set(kinds.flat) - {missing, type(None)}:
        if not hasattr(found, "__float__") or issubclass(found, _ONLY_SEEM_REAL):
            first = np.argwhere(kinds == np.array(found))[0]
            where = f"column {list(schema)[first[1]]!r}" if schema and array.ndim == 2 else "it"
            raise TypeError(f"{where} holds {array[tuple(first)]!r}")
    return np.where(kinds == np.array(missing), np.nan, array)


def require_names(name: str, found: Names, names: Names) -> None:
    if found and names and found != names:
        raise ValueError(
            f"{name} has the columns {list(found)}, but the model's inputs are {list(names)}. "
            "Select those, in that order, or pass a plain array to go by position."
        )
