"""The model's inputs: standardised numbers, their logs and cycles, marks for gaps, and levels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from dualgp._numerics.arrays import as_float
from dualgp.estimators.reading import DAY, Kind, Values
from dualgp.estimators.table import Scaling

_CALENDAR = {"day": DAY, "week": 7 * DAY, "year": 365.2425 * DAY}
_LEAST_DISTINCT, _CLEARLY = 20, 0.15  # Values, and nats a row.
_NEW = -1  # The codes of levels that training did not see count down from here.


@dataclass(frozen=True)
class Column:
    """What training saw in a column of the table.

    Attributes:
        name: Its name in a frame, and otherwise its position.
        kind: What it holds.
        zone: The time zone whose clocks its cycles follow.
        periods: Of its cycles, in its own units, or in seconds for a time.
        levels: In the order of their codes, with `None` for a missing one. Numbers have none.
        has_gaps: Whether a column of numbers or times had any missing.
        log: If it has a long upper tail, the `asinh` that it also enters by: see `_log_scale`.
    """

    name: str | int
    kind: Kind
    zone: str | None = None
    periods: tuple[float, ...] = ()
    levels: tuple | None = None
    has_gaps: bool = False
    log: tuple[float, float, float, float] | None = None

    @staticmethod
    def of(
        values: Values, counts: np.ndarray, periods: tuple[float, ...], may_log: bool
    ) -> "Column":
        """From the rows that have any of the `counts`."""
        entries, is_missing = values.entries[counts > 0], values.is_missing[counts > 0]
        if is_missing.all():
            return Column(values.name, "nothing")
        if values.has_levels:
            return Column(values.name, values.kind, levels=()).with_levels_of(entries)
        if values.kind in ("dates", "zoned dates"):
            periods = (*_shown(entries[~is_missing]), *periods)
        periods = tuple(dict.fromkeys(periods))
        may_log = may_log and values.kind in ("numbers", "durations") and not periods
        log = _log_scale(entries[~is_missing], counts[counts > 0][~is_missing]) if may_log else None
        return Column(
            values.name, values.kind, values.zone, periods, None, bool(is_missing.any()), log
        )

    def with_levels_of(self, entries: np.ndarray) -> "Column":
        if self.levels is None:
            return self
        return replace(self, levels=self.levels + _sorted(set(entries) - set(self.levels)))

    def codes(self, values: Values) -> Float[np.ndarray, " N"]:
        assert self.levels is not None
        entries = np.where(values.is_missing, None, values.entries)  # type: ignore[call-overload]
        table = {level: code for code, level in enumerate(self.levels)}
        table |= {new: _NEW - i for i, new in enumerate(_sorted(set(entries) - table.keys()))}
        return np.fromiter(map(table.__getitem__, entries), float, len(entries))

    def matched(self, values: Values) -> Values:
        """`values` as this column's kind, if they can mean that."""
        if values.is_missing.all() or self.kind == "nothing":
            return Values(values.name, "numbers", np.full(len(values.entries), np.nan))
        if values.kind == "categories" and self.kind == "numbers":
            return Values(values.name, "numbers", values.entries.astype(float))
        are_codes = (values.kind, self.kind) == ("numbers", "categories")
        # Beyond 2**53, a float no longer tells whole numbers apart.
        if values.kind != self.kind and not (are_codes and np.nanmax(abs(values.entries)) < 2**53):
            raise ValueError(
                f"Column {values.name!r} of X holds {values.kind}, but it held {self.kind} in "
                "training. Give it the same type."
            )
        return values


def _sorted(levels: set) -> tuple:
    return tuple(sorted(levels, key=lambda level: (level is None, isinstance(level, str), level)))


def _shown(times: Float[np.ndarray, " N"]) -> list[float]:
    """The calendar's cycles that `times` cover twice, and sample more than twice in one turn."""
    gaps = np.diff(np.unique(times))
    return [p for p in _CALENDAR.values() if gaps.sum() >= 1.9 * p and 2.1 * gaps.min() < p]


def _log_scale(entries: np.ndarray, counts: np.ndarray) -> tuple[float, float, float, float] | None:
    """The origin and unit within an `asinh`, and the centre and spread of what it gives.

    There is one only if that is clearly nearer to normal, by the likelihood of Box and Cox (1964).
    """
    distinct, places = np.unique(entries, return_inverse=True)
    if len(distinct) < _LEAST_DISTINCT:
        return None
    excess, weights = distinct - distinct[0], np.bincount(places, counts)
    unit = np.quantile(excess[1:], 0.5, weights=weights[1:], method="inverted_cdf") / 8
    before, after = (Scaling.of(each, weights) for each in (excess, np.arcsinh(excess / unit)))
    slope = -np.average(np.log(np.hypot(excess, unit)), weights=weights)
    if not np.log(before.spread / after.spread) + slope > _CLEARLY or np.isinf(before.spread):
        return None
    return float(distinct[0]), float(unit), float(after.centre), float(after.spread)


def describe(
    table: list[Values], counts: np.ndarray, periods: object, may_log: bool
) -> tuple[Column, ...]:
    """`periods` is the estimators' argument."""
    if not isinstance(periods := {} if periods is None else periods, Mapping):
        raise ValueError(f"periods must be a dict such as {{'t': 7}}, but got {periods!r}.")
    given: list[tuple[float, ...]] = [()] * len(table)
    places = {key: i for i, values in enumerate(table) for key in (i, values.name)}
    for name, lengths in periods.items():
        if name not in places or table[places[name]].has_levels:
            raise ValueError(f"periods names {name!r}, which is not a column of numbers or times.")
        lengths = as_float(f"periods[{name!r}]", lengths).ravel()
        if not np.all((lengths > 0) & (lengths < np.inf)):
            raise ValueError(f"periods[{name!r}] must be positive and finite, but got {lengths}.")
        unit = 1.0 if table[places[name]].kind == "numbers" else DAY
        given[places[name]] = tuple((unit * lengths).tolist())
    return tuple(Column.of(v, counts, own, may_log) for v, own in zip(table, given, strict=True))


@dataclass(frozen=True)
class Encoding:
    """Where the table's `columns` go among the model's inputs.

    A missing number is put at its column's centre, and marked in a further column.
    """

    columns: tuple[Column, ...]

    @property
    def numbers(self) -> list[Column]:
        return [column for column in self.columns if column.levels is None]

    @property
    def categories(self) -> list[Column]:
        return [column for column in self.columns if column.levels is not None]

    @property
    def num_continuous(self) -> int:
        return len(self.names) - len(self.categories)

    @property
    def names(self) -> list[str]:
        """Of the model's inputs."""
        calendar = {period: name for name, period in _CALENDAR.items()}
        cycles = [
            f"{c.name} ({part} of {p if c.kind == 'numbers' else calendar.get(p, p / DAY)})"
            for c in self.numbers
            for p in c.periods
            for part in ("cos", "sin")
        ]
        levels = [str(column.name) for column in self.categories]
        logs = [f"{column.name} (log)" for column in self.numbers if column.log]
        gaps = [f"{column.name} (missing)" for column in self.numbers if column.has_gaps]
        return [*(str(column.name) for column in self.numbers), *logs, *cycles, *gaps, *levels]

    def extended(self, table: list[Values]) -> "Encoding":
        """With codes of their own for the new levels in `table`."""
        pairs = self._paired(table)
        entries = ((c, np.where(v.is_missing, None, v.entries)) for c, v in pairs)  # type: ignore[call-overload]
        return Encoding(tuple(c.with_levels_of(own) for c, own in entries))

    def unscaled(self, table: list[Values]) -> Float[np.ndarray, "N D"]:
        """The inputs, but with numbers in their own units, and NaN where they are missing."""
        numbers, logs, cycles, levels, gaps = [], [], [], [], []
        for column, values in self._paired(table):
            if column.levels is not None:
                levels.append(column.codes(values))
                continue
            numbers.append(values.entries)
            gaps += [values.is_missing] if column.has_gaps else []
            if column.log is not None:
                origin, unit, centre, spread = column.log
                logs.append(
                    np.nan_to_num((np.arcsinh((values.entries - origin) / unit) - centre) / spread)
                )
            for period in column.periods:
                angle = 2 * np.pi * (values.clock(column.zone) % period / period)
                cycles += [np.nan_to_num(np.cos(angle)), np.nan_to_num(np.sin(angle))]
        return np.column_stack([*numbers, *logs, *cycles, *gaps, *levels]).astype(float, copy=False)

    def _paired(self, table: list[Values]) -> list[tuple[Column, Values]]:
        """By position, which must agree with any names. An array's are its positions."""
        ours, theirs = [column.name for column in self.columns], [values.name for values in table]
        is_array = list(range(len(ours))) in (ours, theirs) and set(ours) != set(theirs)
        if ours != theirs and not is_array:
            raise ValueError(f"X has the columns {theirs}, but training had {ours}. Select those.")
        return [(c, c.matched(values)) for c, values in zip(self.columns, table, strict=True)]

    def scaled(self, X: Float[np.ndarray, "N D"], scaling: Scaling) -> Float[np.ndarray, "N D"]:
        count = len(self.numbers)
        return np.hstack([np.nan_to_num(scaling.apply(X[:, :count])), X[:, count:]])
