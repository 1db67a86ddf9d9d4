"""Training and test data."""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from dualgp.arrays import (
    ArrayLike,
    as_columns,
    as_float,
    is_traced,
    require,
    require_finite,
    to_device,
)

_BLOCK_BYTES = 2**25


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

    def __init__(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        weights: ArrayLike = None,
        offset: ArrayLike = None,
        n_total: ArrayLike = None,
    ):
        given = {"X": X, "y": y, "weights": weights, "offset": offset}
        columns = {name: _load(name, value) for name, value in given.items() if value is not None}
        if "X" not in columns or "y" not in columns:
            raise TypeError("Dataset needs both X and y, but one of them is None.")
        num_rows = len(columns["X"])
        if num_rows == 0:
            raise ValueError("X has no rows. A Dataset needs at least one.")
        for name, array in columns.items():
            if len(array) != num_rows:
                raise ValueError(
                    f"X has {num_rows} rows but {name} has {len(array)}. "
                    "Give them one row each per observation."
                )
            for block in blocks(array):
                _check_values(name, block)
        if weights is not None:
            columns["weights"] = _as_weights(columns["weights"])
        total = as_float("n_total", num_rows if n_total is None else n_total).reshape(())
        require("n_total", total, (total >= num_rows) & (total < np.inf), f"at least {num_rows}")
        on_disk = any(isinstance(array, np.memmap) for array in columns.values())
        kept = columns if on_disk else jax.tree.map(to_device, columns)
        self.X, self.y, self.weights, self.offset = map(kept.get, given)
        self.n_total = to_device(total)
        self.is_batch = n_total is not None and (is_traced(total) or bool(total != num_rows))

    @property
    def n(self) -> int:
        """The number of rows."""
        return self.X.shape[0]

    @property
    def on_disk(self) -> bool:
        return any(isinstance(leaf, np.memmap) for leaf in jax.tree.leaves(self))

    def replace(self, **changes: Any) -> "Dataset":
        """A copy with other fields, which are taken on trust."""
        copy = object.__new__(Dataset)
        for name in self.__dataclass_fields__:
            object.__setattr__(copy, name, changes.get(name, getattr(self, name)))
        return copy

    def take(self, index: Any, factor: Any) -> "Dataset":
        """The rows at `index`, with each one's share of the full sum multiplied by `factor`."""
        X, y, weights, offset = jax.tree.map(
            lambda array: array[index].astype(np.float64),
            (self.X, self.y, self.weights, self.offset),
        )
        factor = factor * (index.shape[-1] / self.n)
        weights = factor if weights is None else factor * weights
        return self.replace(X=X, y=y, weights=weights, offset=offset)

    def padded(self, num_rows: int) -> "Dataset":
        """The same sum in `num_rows` rows, so that data of similar sizes share compiled code."""
        index = np.arange(num_rows)
        host = jax.tree.map(np.asarray, self)
        return jax.device_put(host.take(index % self.n, index < self.n))


def blocks(array: Any) -> list:
    """Views of consecutive rows, small enough to check without loading a file whole."""
    if not isinstance(array, np.memmap):
        return [array if is_traced(array) else np.asarray(array)]
    size = max(1, _BLOCK_BYTES // (8 * array[0].size))
    return [np.asarray(array[start : start + size]) for start in range(0, len(array), size)]


def _load(name: str, value: ArrayLike) -> Any:
    if not isinstance(value, np.memmap):
        return as_columns(name, value)
    return value.reshape(len(value), as_columns(name, value[:1]).shape[1])


def _check_values(name: str, block: Any) -> None:
    if is_traced(block):
        return
    if name == "y" and block.shape[1] > 1:
        require(name, block, ~np.isinf(block), "finite, or NaN for a missing output")
    else:
        require_finite(name, block, "Drop or fill those rows.")


def _as_weights(column: Any) -> Any:
    if column.shape[1] != 1:
        raise ValueError(f"weights must be one number per row, but has shape {column.shape}.")
    weights = column[:, 0]
    require("weights", weights, weights >= 0, "non-negative")
    if not is_traced(weights) and not weights.any():
        raise ValueError("weights are all zero. At least one row must have a positive weight.")
    return weights
