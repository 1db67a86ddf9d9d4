"""Put a raw table in a form that does not depend on its units, its order or its repeats."""

from dataclasses import dataclass, replace

import numpy as np

from dualgp._numerics.arrays import AnyArray, ArrayLike


@dataclass(frozen=True)
class Scaling:
    """Standardises columns. One with an infinite `spread` is ignored.

    Standardised values beyond `limit` grow only with their logarithm.
    """

    centre: np.ndarray | float = 0.0
    spread: np.ndarray | float = 1.0
    limit: np.ndarray | float = np.inf

    @staticmethod
    def of(values: np.ndarray, weights: np.ndarray, if_constant: float = np.inf) -> "Scaling":
        shifted = values - values[0]  # Exact for timestamps, and exactly zero where constant.
        mean = np.average(shifted, axis=0, weights=weights)
        spread = np.sqrt(np.average((shifted - mean) ** 2, axis=0, weights=weights))
        is_constant = spread <= 4 * np.finfo(float).eps * np.abs(values[0])
        return Scaling(values[0] + mean, np.where(is_constant, if_constant, spread))

    @staticmethod
    def of_bulk(
        values: np.ndarray, weights: np.ndarray, if_constant: float = np.inf, limit: float = np.inf
    ) -> "Scaling":
        """As `of`, but a column whose spread is nearly all in its tails is measured without them.

        Such a column gets the `limit`, so that its tails do not decide where Z goes.
        """
        whole, step = Scaling.of(values, weights, if_constant), 1 + len(values) // 4096
        values, weights = values[::step], weights[::step]
        ends = np.quantile(values, [0.025, 0.975], axis=0, weights=weights, method="inverted_cdf")
        bulk = replace(Scaling.of(np.clip(values, *ends), weights), limit=limit)
        is_wild = 3 * bulk.spread < whole.spread
        return Scaling(*(np.where(is_wild, vars(bulk)[k], vars(whole)[k]) for k in vars(bulk)))

    def widened(self, values: np.ndarray) -> "Scaling":
        """With a spread for each ignored column that `values` shows to vary after all."""
        fresh = Scaling.of(np.vstack([self.centre, values]), np.ones(1 + len(values))).spread
        return replace(self, spread=np.where(np.isinf(self.spread), fresh, self.spread))

    def apply(self, values: AnyArray) -> np.ndarray:
        scaled = (np.asarray(values) - self.centre) / self.spread
        if np.isinf(self.limit).all():
            return scaled
        within = np.clip(scaled, -self.limit, self.limit)
        return within + np.sign(scaled) * np.log1p(np.abs(scaled - within))

    def undo(self, values: ArrayLike) -> np.ndarray:
        """For targets, which have no `limit`."""
        return self.centre + self.spread * np.asarray(values)


def merge_rows(
    X: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct rows that have any weight, with their total weights, in a canonical order."""
    X, y, weights = (array[weights > 0] for array in (X, y, weights))
    # Sorting by one projection is far faster than by every column, and survives a change of units.
    position, directions = np.zeros(len(X)), np.random.default_rng(0).normal(size=X.shape[1] + 1)
    for column, direction in zip([*X.T, y], directions, strict=True):
        position += (column - column.min()) * (direction / (np.ptp(column) or 1.0))
    order = np.argsort(position)
    X, y = X[order], y[order]
    same = (X[1:] == X[:-1]).all(1) & (y[1:] == y[:-1])
    starts = np.flatnonzero(np.append(True, ~same))
    return X[starts], y[starts], np.add.reduceat(weights[order], starts)
