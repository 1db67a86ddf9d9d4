"""Training and test data."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from dualgp._data.tables import finite_table
from dualgp._numerics.arrays import AnyArray, ArrayLike, as_float, is_traced, require, to_device


class Dataset(eqx.Module):
    """Inputs `X` and targets `y`, one row each per observation.

    Args:
        X: `(N, D)`, or `(N,)` for one column. A `numpy.memmap` stays on disk.
        y: `(N,)` or `(N, columns)`. NaN marks a missing value among several outputs.
        weights: How many observations each row counts as.
        offset: Added to the latent function, such as a log exposure: one column per latent.
        n_total: The size of the full data, when these rows are a mini-batch of it.
    """

    X: Any
    y: Any
    weights: Any
    offset: Any
    n_total: Any
    is_batch: bool = eqx.field(static=True)
    mesh: Any = eqx.field(static=True)  # Set by training, when it splits the rows over devices.
    padding: int = eqx.field(static=True, default=0)  # Rows at the end that only even that split.

    def __init__(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        n_total: ArrayLike | None = None,
    ):
        given = {"X": X, "y": y, "weights": weights, "offset": offset}
        columns = {
            name: finite_table(name, value, allow_gaps=name == "y")
            for name, value in given.items()
            if value is not None
        }
        if "X" not in columns or "y" not in columns:
            raise TypeError("Dataset needs both X and y, but one of them is None.")
        num_rows = len(columns["X"])
        for name, array in columns.items():
            if len(array) != num_rows:
                raise ValueError(
                    f"X has {num_rows} rows but {name} has {len(array)}. "
                    "Give them one row each per observation."
                )
        if weights is not None:
            columns["weights"] = _as_weights(columns["weights"])
        total = as_float("n_total", num_rows if n_total is None else n_total).reshape(())
        require("n_total", total, (total >= num_rows) & (total < np.inf), f"at least {num_rows}")
        on_disk = any(isinstance(array, np.memmap) for array in columns.values())
        kept = jax.tree.map(_on_disk_or_copied if on_disk else _in_float64, columns)
        self.X, self.y, self.weights, self.offset = map(kept.get, given)
        self.n_total = to_device(total)
        self.is_batch = n_total is not None and (is_traced(total) or bool(total != num_rows))
        self.mesh, self.padding = None, 0

    @property
    def n(self) -> int:
        """The number of rows."""
        return self.X.shape[0]

    @property
    def on_disk(self) -> bool:
        return any(isinstance(leaf, np.memmap) for leaf in jax.tree.leaves(self))

    @property
    def row_bytes(self) -> int:
        """The size of a row in a batch, which is in float64 and always has a weight."""
        columns = jax.tree.leaves((self.X, self.y, self.offset))
        return 8 * (1 + sum(array.shape[1] for array in columns))

    def replace(self, **changes: Any) -> "Dataset":
        """A copy with other fields, which are taken on trust."""
        copy = object.__new__(Dataset)
        for name in self.__dataclass_fields__:
            object.__setattr__(copy, name, changes.get(name, getattr(self, name)))
        return copy

    def map_columns(self, function: Callable) -> "Dataset":
        """A copy with `function` applied to each array that has an entry for every row."""
        columns = {"X": self.X, "y": self.y, "weights": self.weights, "offset": self.offset}
        return self.replace(**jax.tree.map(function, columns))

    def on_host(self) -> "Dataset":
        """NumPy views of the arrays, unless they are traced: indexing those compiles nothing."""
        return self if is_traced(self) else jax.tree.map(np.asarray, self)

    def take(self, index: AnyArray | slice) -> "Dataset":
        """The rows at `index`, in float64. They stand for all of `n_total`."""
        return self.map_columns(lambda array: array[index].astype(np.float64, copy=False))

    def unpadded(self) -> "Dataset":
        """The data as a user's own code should see it, wherever and however it is held."""
        return self.take(slice(self.n - self.padding)).replace(mesh=None, padding=0)

    def padded(self, num_rows: int) -> "Dataset":
        """The same sum in `num_rows` rows, so that data of similar sizes share compiled code."""
        index = np.arange(num_rows)
        rows, factor = self.on_host().take(index % self.n), (index < self.n) * (num_rows / self.n)
        weights = factor if rows.weights is None else factor * rows.weights
        return jax.device_put(rows.replace(weights=weights))


def _on_disk_or_copied(array: Any) -> Any:
    return array if isinstance(array, np.memmap) or is_traced(array) else np.array(array, float)


def _in_float64(array: Any) -> Any:
    return to_device(as_float("array", array))


def _as_weights(column: Any) -> Any:
    if column.shape[1] != 1:
        raise ValueError(f"weights must be one number per row, but has shape {column.shape}.")
    weights = column[:, 0]
    require("weights", weights, weights >= 0, "non-negative")
    if not is_traced(weights) and not weights.any():
        raise ValueError("weights are all zero. At least one row must have a positive weight.")
    return weights
