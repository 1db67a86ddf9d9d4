"""The rows by which a start is chosen, whatever the order, units or repeats of the data."""

import numpy as np
from jaxtyping import Bool, Float

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import AnyArray, bucket_size, current_numpy

_MOST_POOLED, _MOST_POOLED_ENTRIES = 2**15, 2**22
_MOST_SAMPLED, _MOST_SCORED = 2048, 256
_MOST_SCORED_IF_WIDE, _WIDE = 512, 16  # It takes more rows to tell which of many columns matter.
_CLUSTERS, _CLUSTER_ROWS = 2, 48


def pool(data: Dataset) -> Dataset:
    """All of the rows, or a bounded number from all over a long table. Each has a weight."""
    data = data.on_host()
    most = max(_MOST_SAMPLED, min(_MOST_POOLED, _MOST_POOLED_ENTRIES // data.X.shape[1]))
    index = np.arange(data.n - data.padding)
    if len(index) > most:
        places = np.arange(most) + np.random.default_rng(0).uniform(size=most)
        index = (places * (len(index) / most)).astype(int)
    rows = data.take(index).replace(padding=0)
    return rows if rows.weights is not None else rows.replace(weights=np.ones(rows.n))


class Sample:
    """`rows` are distinct and in a random order, and are padded to a size that compiles once.

    The first few of them are scored. `share` is the part of the data that those are. `is_constant`
    says of each column of `y` whether it is known never to vary.
    """

    def __init__(self, data: Dataset):
        xp, pooled = current_numpy(), pool(data)
        self._distinct = _distinct(pooled.map_columns(xp.asarray))
        self.rows = self._first(min(_MOST_SAMPLED, bucket_size(max(pooled.n, 2))))
        is_large = pooled.X.shape[1] > _WIDE and pooled.n >= 8 * _MOST_SCORED_IF_WIDE
        self._most = _MOST_SCORED_IF_WIDE if is_large else _MOST_SCORED
        counts = _weights(self._distinct)
        self.share = counts[: self._most].sum() / counts.sum() * pooled.n / pooled.n_total
        self.is_constant = _is_constant(self._distinct) & (not data.is_batch)
        if pooled.n < data.n - data.padding:  # Targets that differ may be rare.
            y = data.on_host().y
            self.is_constant &= xp.nanmin(y, axis=0) == xp.nanmax(y, axis=0)

    def scored(self, at_least: int, *, is_local: bool) -> Dataset:
        """With `is_local`, some rows are close together, to show what only a full GP can follow."""
        xp, all_rows = current_numpy(), self._distinct
        rows = self._first(min(self._most, bucket_size(max(all_rows.n + at_least, 2))))
        if is_local and all_rows.n > self._most:
            far = self._most - _CLUSTERS * _CLUSTER_ROWS
            is_free = (_weights(all_rows) > 0) & (np.arange(all_rows.n) >= far)
            index, points = xp.arange(far), _in_unit_cube(all_rows.X)
            for centre in points[:_CLUSTERS]:
                distance = xp.where(is_free, ((points - centre) ** 2).sum(1), np.inf)
                distance = xp.where(xp.isin(xp.arange(all_rows.n), index), np.nan, distance)
                index = xp.append(index, xp.argsort(distance)[:_CLUSTER_ROWS])
            rows = all_rows.take(index)
        # As counts, they would be exact repeats, whose evidence is endless as the noise vanishes.
        weights = _weights(rows)
        return rows.replace(weights=weights * (weights > 0).sum() / weights.sum())

    def _first(self, count: int) -> Dataset:
        rows, is_new = self._distinct, np.arange(count) < self._distinct.n
        rows = rows.take(np.arange(count) * is_new)
        return rows.replace(weights=_weights(rows) * is_new)


def _is_constant(rows: Dataset) -> Bool[AnyArray, " C"]:
    xp, width = current_numpy(), rows.y.shape[1]
    y = rows.y if rows.offset is None else rows.y - rows.offset[:, :width]
    is_seen = ~xp.isnan(y)
    return xp.where(is_seen, y, np.inf).min(0) >= xp.where(is_seen, y, -np.inf).max(0)


def _weights(rows: Dataset) -> Float[AnyArray, " N"]:
    assert rows.weights is not None
    return rows.weights


def _distinct(rows: Dataset) -> Dataset:
    """Rows in the order of a hash, with their total weights, and then copies of the first."""
    xp, weights = current_numpy(), _weights(rows)
    rows = rows.take(xp.where(weights > 0, np.arange(rows.n), xp.argmax(weights > 0)))
    columns = [c for c in (rows.X, rows.y, rows.offset, rows.noise_stddev) if c is not None]
    table = xp.hstack(columns)
    points = xp.where(xp.isnan(table), -1.0, _in_unit_cube(table))
    position = (points * np.random.default_rng(0).uniform(0.5, 1.5, table.shape[1])).mean(1)
    keys = (1e5 * position * (position + np.pi) + 0.618) % 1
    order = xp.argsort(keys)
    is_last = xp.append(xp.diff(keys[order]) > 0, True)
    ends = xp.argsort(~is_last, stable=True)
    totals = xp.diff(xp.cumsum(weights[order])[ends], prepend=0.0) * is_last[ends]
    return rows.take(order[xp.where(is_last[ends], ends, ends[0])]).replace(weights=totals)


def _in_unit_cube(table: Float[AnyArray, "N C"]) -> Float[AnyArray, "N C"]:
    xp = current_numpy()
    low = xp.where(xp.isnan(table), np.inf, table).min(0)
    span = xp.where(xp.isnan(table), -np.inf, table).max(0) - low
    return (table - low) / xp.where(span > 0, span, 1.0)
