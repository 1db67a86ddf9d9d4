"""Training and test data."""

from collections.abc import Callable

import equinox as eqx
import jax
import numpy as np

from dualgp._data.tables import finite_table
from dualgp._numerics.arrays import AnyArray, ArrayLike, as_float, is_traced, require, to_device
from dualgp._numerics.frames import Names, names_of
from dualgp._numerics.modules import Module

_COLUMNS = "X", "y", "weights", "offset", "noise_stddev"


class Dataset(Module):
    """Inputs `X` and targets `y`, one row each per observation.

    Each may be an array, a list, or a pandas, polars or Arrow frame of numbers. A `numpy.memmap`
    stays on disk, and a JAX array stays on its devices.

    Args:
        X: `(N, D)`, or `(N,)` for one column. A frame's column names are kept as `input_names`,
            and a model that is trained on them knows its inputs by those names.
        y: `(N,)` or `(N, columns)`. NaN or null marks a missing value among several outputs.
        weights: How many observations each row counts as.
        offset: Added to the latent function, such as a log exposure: one column per latent.
        noise_stddev: Each row's known noise, shaped like `y` or one number a row. Its variance is
            added to that of a `Gaussian` likelihood, by `fit_exact` and `fit_neighbours`.
        n_total: The size of the full data, when these rows are a mini-batch of it.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> data = gp.Dataset([0.0, 1.0, 2.0], [0.1, 0.8, 0.9], weights=[1, 1, 2])
        >>> data.n, data.X.shape, data.y.shape
        (3, (3, 1), (3, 1))
    """

    X: AnyArray
    y: AnyArray
    weights: AnyArray | None
    offset: AnyArray | None
    n_total: AnyArray
    is_batch: bool = eqx.field(static=True)
    noise_stddev: AnyArray | None = None
    padding: int = eqx.field(static=True, default=0)  # Rows at the end that only even a split.
    input_names: Names = eqx.field(static=True, default=None)

    def __init__(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        noise_stddev: ArrayLike | None = None,
        n_total: ArrayLike | None = None,
    ):
        given = dict(zip(_COLUMNS, (X, y, weights, offset, noise_stddev), strict=True))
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
        if noise_stddev is not None:
            _check_noise(columns["noise_stddev"], columns["y"])
        total = as_float("n_total", num_rows if n_total is None else n_total).reshape(())
        require("n_total", total, (total >= num_rows) & (total < np.inf), f"at least {num_rows}")
        on_disk = any(isinstance(array, np.memmap) for array in columns.values())
        self.n_total = to_device(total)  # First, since it checks that x64 is on.
        kept = {name: _kept(array, on_disk) for name, array in columns.items()}
        self.X, self.y = kept["X"], kept["y"]
        self.weights, self.offset = kept.get("weights"), kept.get("offset")
        self.noise_stddev = kept.get("noise_stddev")
        self.is_batch = n_total is not None and (is_traced(total) or bool(total != num_rows))
        self.padding, self.input_names = 0, names_of(X)

    @property
    def n(self) -> int:
        """The number of rows."""
        return self.X.shape[0]

    @property
    def on_disk(self) -> bool:
        """Whether any of the arrays is a `numpy.memmap`."""
        return any(isinstance(leaf, np.memmap) for leaf in jax.tree.leaves(self))

    @property
    def row_bytes(self) -> int:
        """The size of a row in a batch, which is in float64 and always has a weight."""
        columns = jax.tree.leaves((self.X, self.y, self.offset))
        return 8 * (1 + sum(array.shape[1] for array in columns))

    def replace(self, **changes: object) -> "Dataset":
        """A copy with other fields.

        Args:
            **changes: New values by the name of their field. The values are taken on trust.
        """
        return self._replace(**changes)

    def map_columns(self, function: Callable[..., AnyArray]) -> "Dataset":
        """A copy with each array that has an entry for every row transformed.

        Args:
            function: From an array to the one that takes its place.
        """
        columns = {name: getattr(self, name) for name in _COLUMNS}
        return self.replace(**jax.tree.map(function, columns))

    def on_host(self) -> "Dataset":
        """NumPy views of the arrays, unless they are traced: indexing those compiles nothing."""
        return self if is_traced(self) else jax.tree.map(np.asarray, self)

    def take(self, index: AnyArray | slice) -> "Dataset":
        """The rows at `index`, in float64. They stand for all of `n_total`."""
        return self.map_columns(lambda array: array[index].astype(np.float64, copy=False))

    def unpadded(self) -> "Dataset":
        """The data as a user's own code should see it, wherever and however it is held."""
        return self.take(slice(self.n - self.padding)).replace(padding=0)

    def padded(self, num_rows: int) -> "Dataset":
        """The same sum in `num_rows` rows, so that data of similar sizes share compiled code."""
        index = np.arange(num_rows)
        rows, factor = self.on_host().take(index % self.n), (index < self.n) * (num_rows / self.n)
        weights = factor if rows.weights is None else factor * rows.weights
        return jax.device_put(rows.replace(weights=weights))


def _kept(array: AnyArray, on_host: bool) -> AnyArray:
    """A memory map as it is, and anything else in float64, out of reach of later changes."""
    if isinstance(array, np.memmap):
        return array
    if on_host and not is_traced(array):
        return np.array(array, np.float64)
    return to_device(array.astype(np.float64, copy=False))


def _check_noise(noise: AnyArray, y: AnyArray) -> None:
    if noise.shape[1] not in (1, y.shape[1]):
        raise ValueError(f"noise_stddev has shape {noise.shape}, but y has shape {y.shape}.")
    require("noise_stddev", noise, noise >= 0, "non-negative")


def _as_weights(column: AnyArray) -> AnyArray:
    if column.shape[1] != 1:
        raise ValueError(f"weights must be one number per row, but has shape {column.shape}.")
    weights = column[:, 0]
    require("weights", weights, weights >= 0, "non-negative")
    if not is_traced(weights) and not weights.any():
        raise ValueError("weights are all zero. At least one row must have a positive weight.")
    return weights
