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


def as_weights(sample_weight: ArrayLike | None, num_rows: int) -> Vector:
    given = 1.0 if sample_weight is None else sample_weight
    if not (weights := one_a_row("sample_weight", given, num_rows, least=0.0)).any():
        raise ValueError("sample_weight is zero for every row. At least one must be positive.")
    return weights


def are_counts(weights: Vector) -> bool:
    return bool(np.all(weights == np.round(weights)))


@dataclass(frozen=True)
class Rows:
    """Rows on the host. `counts` is of the observations in each, whatever their `weights`."""

    X: Float[np.ndarray, "N D"]
    y: Vector
    weights: Vector
    counts: Vector
    offset: Vector | None = None
    noise_stddev: Vector | None = None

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
