"""The training rows, and how much evidence their weights may claim."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from dualgp._numerics.arrays import ArrayLike, as_float, require
from dualgp.estimators.table import equal_rows

Vector = Float[np.ndarray, " N"]


def one_a_row(name: str, value: ArrayLike, num_rows: int, *, least: float = -np.inf) -> Vector:
    array = np.asarray(as_float(name, value))
    if array.shape not in ((), (num_rows,)):
        raise ValueError(
            f"{name} must have one number for each of the {num_rows} rows, but has shape "
            f"{array.shape}."
        )
    wanted = "finite" if least == -np.inf else f"finite and at least {least:g}"
    require(name, array, np.isfinite(array) & (array >= least), wanted)
    return np.broadcast_to(array, num_rows)


def one_a_target(
    name: str, value: ArrayLike, y: np.ndarray, *, least: float = -np.inf
) -> np.ndarray:
    """In the shape of `y`. Several outputs may share one number a row, and a gap needs none."""
    array = np.asarray(as_float(name, value))
    if y.ndim == 2 and array.shape == y.shape:
        array = np.where(np.isnan(y), 0.0, array)
        return one_a_row(name, array.ravel(), y.size, least=least).reshape(y.shape)
    return np.broadcast_to(one_a_row(name, array, len(y), least=least), y.shape[::-1]).T


def weights_and_counts(sample_weight: ArrayLike | None, num_rows: int) -> tuple[Vector, Vector]:
    given = 1.0 if sample_weight is None else sample_weight
    if not (weights := one_a_row("sample_weight", given, num_rows, least=0.0)).any():
        raise ValueError("sample_weight is zero for every row. At least one must be positive.")
    return weights, weights if np.all(weights == np.round(weights)) else 1.0 * (weights > 0)


@dataclass(frozen=True)
class Rows:
    """Rows on the host. `counts` is of the observations in each, whatever their `weights`."""

    X: Float[np.ndarray, "N D"]
    y: Vector
    weights: Vector
    counts: Vector
    offset: Vector | None = None
    noise_stddev: Vector | None = None

    @staticmethod
    def of(X: np.ndarray, y: np.ndarray, *others: np.ndarray | None) -> "Rows":
        """A table of outputs gives a row for each value, with its output as a last input."""
        if y.ndim == 1:
            return Rows(X, y, *others)  # type: ignore[arg-type]
        rows, outputs = np.nonzero(~np.isnan(y))
        own = (
            a if a is None else a[rows] if a.ndim == 1 else a[rows, outputs] for a in (y, *others)
        )
        return Rows(np.column_stack([X[rows], outputs]), *own)  # type: ignore[arg-type]

    def merged(self) -> "Rows":
        """The distinct rows that have any weight, in a shuffled order that is always the same."""
        rows = self._at(np.flatnonzero(self.weights))
        given = [part for part in (rows.offset, rows.noise_stddev) if part is not None]
        order, starts = equal_rows(np.column_stack([rows.X, rows.y, *given]))
        weights, counts = (np.add.reduceat(a[order], starts) for a in (rows.weights, rows.counts))
        rows = replace(rows._at(order[starts]), weights=weights, counts=counts)
        return rows._at(np.random.default_rng(0).permutation(len(starts)))

    def joined(self, other: "Rows") -> "Rows":
        """An offset or a noise that only one of the two has is 0 in the other."""

        def join(name: str) -> np.ndarray | None:
            parts = [(getattr(rows, name), np.zeros(len(rows.y))) for rows in (self, other)]
            if all(own is None for own, _ in parts):
                return None
            return np.concatenate([zeros if own is None else own for own, zeros in parts])

        return Rows(*map(join, vars(self)))  # type: ignore[arg-type]

    def weight_unit(self, is_continuous: bool) -> float:
        """The weight that stands for one observation, among rows that have been merged."""
        if is_continuous:
            # Copies of a row that no other target contradicts would prove that there is no noise.
            order, starts = equal_rows(self.X)
            is_alone = np.diff(starts, append=len(order)) == 1
            counts = np.where(is_alone, 1.0, np.add.reduceat(self.counts[order], starts))
            return float(self.weights.sum() / counts.sum())
        # Counts give 1. Otherwise the total is Kish's effective number of rows.
        shares = self.weights / self.weights.sum()
        return float(shares @ (self.weights / self.counts))

    def _at(self, index: np.ndarray) -> "Rows":
        return Rows(*(part if part is None else part[index] for part in vars(self).values()))  # type: ignore[arg-type]
