"""Put a raw table in a form that does not depend on its units, its order or its repeats."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int

from dualgp._numerics.arrays import AnyArray, ArrayLike


@dataclass(frozen=True)
class Scaling:
    """Standardises columns. One with an infinite `spread` is ignored."""

    centre: np.ndarray | float = 0.0
    spread: np.ndarray | float = 1.0

    @staticmethod
    def of(values: np.ndarray, weights: np.ndarray, if_constant: float = np.inf) -> "Scaling":
        shifted = values - values[0]  # Exact for timestamps, and exactly zero where constant.
        mean = np.average(shifted, weights=weights)
        spread = np.sqrt(np.average((shifted - mean) ** 2, weights=weights))
        is_constant = spread <= 4 * np.finfo(float).eps * np.abs(values[0])
        return Scaling(float(values[0] + mean), float(if_constant if is_constant else spread))

    @staticmethod
    def of_bulk(values: np.ndarray, weights: np.ndarray, if_constant: float = np.inf) -> "Scaling":
        """As `of`, but without the tails, if nearly all of the spread is in them."""
        whole, step = Scaling.of(values, weights, if_constant), 1 + len(values) // 4096
        values, weights = values[::step], weights[::step]
        ends = np.quantile(values, [0.025, 0.975], weights=weights, method="inverted_cdf")
        bulk = Scaling.of(np.clip(values, *ends), weights)
        return bulk if 3 * bulk.spread < whole.spread else whole

    @staticmethod
    def of_inputs(X: Float[np.ndarray, "N D"], weights: np.ndarray) -> "Scaling":
        """Of what is not missing. A rare 0/1 column's deviation would make its step look huge."""
        centre, spread = np.zeros(X.shape[1]), np.full(X.shape[1], np.inf)
        for i, column in enumerate(X.T):
            if (is_seen := ~np.isnan(column)).any():
                own = Scaling.of_bulk(column := column[is_seen], weights[is_seen])
                step = np.diff(np.unique(column)).min(initial=np.inf)
                centre[i], spread[i] = own.centre, max(own.spread, step)
        return Scaling(centre, spread)

    def widened(self, X: Float[np.ndarray, "N D"]) -> "Scaling":
        """With a spread for each ignored column that `X` shows to vary after all."""
        fresh = Scaling.of_inputs(np.vstack([self.centre, X]), np.ones(1 + len(X))).spread
        return replace(self, spread=np.where(np.isinf(self.spread), fresh, self.spread))

    def without(self, columns: list[int]) -> "Scaling":
        """Which leaves these `columns` as they are."""
        is_kept = np.isin(np.arange(np.size(self.centre)), columns)
        return Scaling(np.where(is_kept, 0.0, self.centre), np.where(is_kept, 1.0, self.spread))

    def at(self, outputs: np.ndarray) -> "Scaling":
        """For stacked rows, each of which is of one of the `outputs`."""
        return Scaling(*(np.take(part, outputs.astype(int)) for part in (self.centre, self.spread)))

    def apply(self, values: AnyArray) -> np.ndarray:
        return (np.asarray(values) - self.centre) / self.spread

    def undo(self, values: ArrayLike) -> np.ndarray:
        return np.asarray(self.centre + self.spread * np.asarray(values))


def equal_rows(table: Float[np.ndarray, "N C"]) -> tuple[Int[np.ndarray, " N"], np.ndarray]:
    """An order that depends on the rows alone, and where in it each run of equal rows starts."""
    # Sorting by one projection is far faster than by every column, and survives a change of units.
    position, directions = (
        np.zeros(len(table)),
        np.random.default_rng(0).normal(size=table.shape[1:]),
    )
    for column, direction in zip(table.T, directions, strict=True):
        low, high = np.fmin.reduce(column), np.fmax.reduce(column)
        position += direction * np.nan_to_num((column - low) / (high - low or 1.0), nan=-0.618)
    table = table[order := np.argsort(position)]
    is_same = (table[1:] == table[:-1]) | (np.isnan(table[1:]) & np.isnan(table[:-1]))
    return order, np.flatnonzero(np.append(True, ~is_same.all(1)))
