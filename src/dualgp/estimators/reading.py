"""Read a table of any kind, a column at a time, as numbers, times or levels."""

import datetime
import math
from dataclasses import dataclass, replace
from typing import Literal

import narwhals as nw
import numpy as np
from jaxtyping import Float
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import assert_all_finite, check_array, column_or_1d

from dualgp._data.tables import finite_table

type Kind = Literal["numbers", "dates", "zoned dates", "durations", "text", "categories", "nothing"]
#: A frame from pandas, polars or Arrow, an array, a sparse matrix, or a list of rows.
type Table = object

DAY = 86_400.0
_MOST_SPARSE_ENTRIES = 2**27  # A gigabyte, once they are dense.
_SECOND, _EPOCH = np.timedelta64(1, "s"), np.datetime64(0, "s")


@dataclass(frozen=True)
class Values:
    """A column. Times are in seconds. A missing value is NaN, or `None` among levels.

    Attributes:
        name: Its name in a frame, and otherwise its position.
        zoned: The column as it came, if its dates have a time zone.
    """

    name: str | int
    kind: Kind
    entries: np.ndarray
    zoned: nw.Series | None = None

    @property
    def zone(self) -> str | None:
        return None if self.zoned is None else self.zoned.dtype.time_zone  # type: ignore[attr-defined]

    @property
    def is_missing(self) -> np.ndarray:
        return np.equal(self.entries, None) if self.has_levels else np.isnan(self.entries)  # type: ignore[call-overload]

    @property
    def has_levels(self) -> bool:
        return self.kind in ("text", "categories")

    @property
    def shown(self) -> np.ndarray:
        """Dates as `datetime64`, in UTC if they have a zone, and durations in days."""
        if "dates" in self.kind:
            return _EPOCH + self.entries * np.timedelta64(10**6, "us")
        return self.entries / DAY if self.kind == "durations" else self.entries

    def replaced(self, shown: np.ndarray) -> "Values":
        """The same kind of column, with other values."""
        if "dates" not in self.kind:
            return replace(self, entries=shown * DAY if self.kind == "durations" else shown)
        if self.zoned is None:
            return replace(self, entries=_seconds(shown))
        plain = nw.new_series("", shown.astype("M8[us]"), backend=self.zoned.implementation)
        return replace(self, entries=_seconds(shown), zoned=plain.dt.replace_time_zone("UTC"))

    def clock(self, zone: str | None) -> Float[np.ndarray, " N"]:
        """The time on the clocks of `zone`, which is what people's days and weeks follow."""
        if self.zoned is None or zone is None:
            return self.entries
        local = self.zoned if zone == self.zone else self.zoned.dt.convert_time_zone(zone)
        return _seconds(local.dt.replace_time_zone(None).to_numpy())


def read(X: Table, estimator: BaseEstimator) -> list[Values]:
    frame = nw.from_native(X, eager_only=True, pass_through=True)  # type: ignore[call-overload]
    if frame is X and hasattr(X, "__arrow_c_stream__") and hasattr(X, "schema"):
        frame = nw.from_arrow(X, backend="pyarrow")  # type: ignore[arg-type]
    if isinstance(frame, nw.DataFrame):
        if 0 in frame.shape:
            raise ValueError(f"X needs at least one row and one column, but is {frame.shape}.")
        columns = [_of_series(series) for series in frame.iter_columns()]
    else:
        columns = [_of_array(*column) for column in enumerate(_as_array(X, estimator).T)]
    for column in columns:
        if not column.has_levels and len(rows := np.flatnonzero(np.isinf(column.entries))):
            raise ValueError(
                f"Column {column.name!r} of X is infinity in row {rows[0]}. Make it finite, or NaN "
                "if it is missing."
            )
    return columns


def read_targets(y: object) -> np.ndarray:
    """Numbers or labels, with none missing. Booleans that came as objects are plain."""
    targets = column_or_1d(y if sparse.issparse(y) else np.asarray(y), warn=True)
    if targets.dtype == object:
        if len(rows := np.flatnonzero([_is_missing(target) for target in targets])):
            raise ValueError(f"y is missing in row {rows[0]}. Drop the rows that have no target.")
        if all(isinstance(target, bool | np.bool_) for target in targets):
            targets = targets.astype(bool)
    assert_all_finite(targets, input_name="y")
    return targets


def read_outputs(y: object) -> Float[np.ndarray, "N P"] | None:
    """A table of two or more outputs, with NaN for a gap, if that is what `y` is."""
    if sparse.issparse(y) or len(shape := getattr(y, "shape", None) or np.asarray(y).shape) != 2:
        return None
    return None if shape[1] < 2 else np.asarray(finite_table("y", y, allow_gaps=True), float)  # type: ignore[arg-type]


def target_names(y: object, count: int) -> tuple:
    """Those of a frame's columns or of a series, or else positions."""
    held = nw.from_native(y, eager_only=True, allow_series=True, pass_through=True)  # type: ignore[call-overload]
    names = [held.name] if isinstance(held, nw.Series) else getattr(held, "columns", ())
    are_text = len(names) == count and all(isinstance(name, str) and name for name in names)
    return tuple(names) if are_text else tuple(range(count))


def _as_array(X: Table, estimator: BaseEstimator) -> np.ndarray:
    if isinstance(nw.from_native(X, pass_through=True), nw.LazyFrame):  # type: ignore[call-overload]
        raise TypeError("X is a lazy frame. Collect it first.")
    if isinstance(X, np.ma.MaskedArray):
        X = X.astype(float if X.dtype.kind in "biuf" else object).filled(np.nan)
    if sparse.issparse(X):
        if math.prod(shape := X.shape) > _MOST_SPARSE_ENTRIES:  # type: ignore[attr-defined]
            raise ValueError(
                f"X is {shape[0]:,} by {shape[1]:,}, but a sparse matrix is made dense, and may "
                f"have {_MOST_SPARSE_ENTRIES:,} entries. Reduce its columns, as by TruncatedSVD, "
                "or pass categories in a frame rather than one-hot."
            )
        X = X.toarray()  # type: ignore[attr-defined]
    if isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U":
        X = np.array(X, object)  # Or the numbers beside a string would become text.
    return check_array(X, dtype=None, ensure_all_finite=False, estimator=estimator, input_name="X")


def _of_series(series: nw.Series) -> Values:
    name, dtype = series.name, series.dtype
    name = int(name) if isinstance(name, int | np.integer) else str(name)
    if dtype == nw.Datetime and dtype.time_zone is not None:  # type: ignore[attr-defined]
        instants = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        return Values(name, "zoned dates", _seconds(instants.to_numpy()), series)
    if dtype in (nw.Datetime, nw.Duration) or dtype.is_integer() or dtype.is_float():
        return _of_array(name, series.to_numpy())
    entries = np.fromiter(series.to_list(), object, len(series))
    entries[np.asarray(series.is_null().to_numpy(), bool)] = None
    if dtype not in (nw.Categorical, nw.Enum):
        return _of_array(name, entries)
    plain = (e if e is None or type(e) in (str, int, float, bool) else str(e) for e in entries)
    entries = np.fromiter(plain, object, len(entries))
    return Values(name, "text" if str in set(map(type, entries)) else "categories", entries)


def _of_array(name: str | int, entries: np.ndarray) -> Values:
    if entries.dtype.kind in "mM":
        return Values(
            name, "dates" if entries.dtype.kind == "M" else "durations", _seconds(entries)
        )
    if entries.dtype.kind in "biuf":
        return Values(name, "numbers", entries.astype(np.float64))
    entries = np.array(entries.astype(object))
    is_missing = np.array([_is_missing(entry) for entry in entries], bool)
    entries[is_missing], seen = None, entries[~is_missing]
    examples = {_kind_of(entry): entry for entry in {type(e): e for e in seen}.values()}
    if len(examples) > 1:
        found = " and ".join(f"{kind} ({entry!r})" for kind, entry in examples.items())
        raise ValueError(
            f"Column {name!r} of X mixes {found}. Give it one type, with None or NaN for what is "
            "missing."
        )
    try:
        return _converted(name, next(iter(examples), "numbers"), entries)
    except (TypeError, ValueError) as error:
        raise TypeError(f"Column {name!r} of X cannot be read: {error}") from None


def _converted(name: str | int, kind: Kind, entries: np.ndarray) -> Values:
    if kind == "text":
        return Values(name, kind, np.array([e if e is None else str(e) for e in entries], object))
    if kind == "zoned dates":
        raise TypeError("it holds times with zones as objects. Give it a frame's type for them.")
    if kind == "numbers":
        return Values(name, kind, np.array([np.nan if e is None else _number(e) for e in entries]))
    return _of_array(name, entries.astype("M8[us]" if kind == "dates" else "m8[us]"))


def _is_missing(entry: object) -> bool:
    """NaN and NaT differ from themselves, and pandas' NA will not say."""
    if isinstance(entry, np.ndarray):
        return False
    return entry is None or not isinstance(same := entry == entry, bool | np.bool_) or not same


def _kind_of(entry: object) -> Kind:
    if isinstance(entry, str):
        return "text"
    if isinstance(entry, datetime.date | np.datetime64):
        return "dates" if getattr(entry, "tzinfo", None) is None else "zoned dates"
    return "durations" if isinstance(entry, datetime.timedelta | np.timedelta64) else "numbers"


def _number(entry: object) -> float:
    if isinstance(entry, datetime.time):
        return 3600 * entry.hour + 60 * entry.minute + entry.second + entry.microsecond / 1e6
    if isinstance(entry, bytes):
        raise TypeError("it holds bytes. Decode them to text.")
    return float(entry)  # type: ignore[arg-type]


def _seconds(times: np.ndarray) -> Float[np.ndarray, " N"]:
    return (times - _EPOCH if times.dtype.kind == "M" else times) / _SECOND
