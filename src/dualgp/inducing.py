"""Where to put the inducing inputs.

Both methods work on a bounded random sample of the distinct rows, so beyond one scan for
missing values their cost does not grow with the data. They return NumPy arrays.
"""

import collections

import jax
import numpy as np
import paramax
from jaxtyping import Float, Int
from scipy.spatial import cKDTree

from dualgp._data.tables import finite_table
from dualgp._numerics.arrays import AnyArray, Integer, Key, as_columns, as_inputs, require_count
from dualgp._numerics.blas import one_blas_thread
from dualgp.kernels import AbstractKernel
from dualgp.kernels.columns import discrete_columns
from dualgp.parameters import ParameterLike, freeze_inside

__all__ = ["greedy_variance", "kmeans"]

type Matrix = Float[np.ndarray, "_ _"]

_SAMPLE_ENTRIES = 2**23  # The most numbers (64 MB) in a sample of rows.
_BLOCK_ENTRIES = 2**17  # Blocks of this many numbers stay in cache.
_LLOYD_ITERATIONS = 12
_SHORTLIST_ROWS = 512


@np.errstate(under="ignore")
def kmeans(
    X: ParameterLike,
    num_inducing: Integer,
    *,
    kernel: AbstractKernel | paramax.NonTrainable | None = None,
    key: Key | Integer | None = None,
) -> Matrix:
    """Distinct k-means centres of `X`, found on standardised columns and returned in X's units.

    If `X` has no more than `num_inducing` distinct rows, those are returned.

    Args:
        X: Inputs, `(rows, columns)`. A vector is one column.
        num_inducing: How many centres to find.
        kernel: In the columns that this reads as levels, a centre takes those of its nearest row.
        key: A JAX key or an integer. Without one, every call gives the same result.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> sorted(gp.inducing.kmeans([0.0, 1.0, 10.0, 11.0], 2).round(1).tolist())
        [[0.5], [10.5]]
    """
    count, rng = require_count("num_inducing", num_inducing), _generator(key)
    rows, weights = _sample_rows(X, count, min(160 * count, 2**15), rng)
    if len(rows) <= count:
        return rows

    points = rows - rows[0]  # Exact for timestamps, and exactly zero in a constant column.
    mean = weights @ points / weights.sum()
    points -= mean
    scale = np.sqrt(weights @ points**2 / weights.sum())
    points /= np.where(scale > 0, scale, 1.0)

    with one_blas_thread():
        seeds = _seeds(points, weights, count, rng)
        found = _lloyd(points, weights, points[seeds])
    centres, kernels = found * scale + mean + rows[0], [] if kernel is None else [kernel]
    if levels := discrete_columns(map(freeze_inside, kernels), rows.shape[1]):
        centres[:, levels] = rows[np.ix_(cKDTree(points).query(found)[1], levels)]
    # Centres can coincide once rounded to X's units. The seeds cannot, so they fill any gap.
    distinct = dict.fromkeys(_row_bytes(np.vstack([centres, rows[seeds]])))
    return _from_bytes(distinct)[:count]


@np.errstate(under="ignore")
def greedy_variance(
    X: ParameterLike,
    num_inducing: Integer,
    kernel: AbstractKernel | paramax.NonTrainable,
    *,
    key: Key | Integer | None = None,
) -> Matrix:
    """Distinct rows of `X`, each the least explained by those before it (Burt et al. 2020).

    This is a pivoted Cholesky factorisation of the Gram matrix, and the rows come in pivot order.
    With over 512 distinct rows, pivots are taken in rounds from a shortlist that favours high
    remaining variance. Few distinct rows are treated as in `kmeans`.

    Args:
        X: Inputs, `(rows, columns)`. A vector is one column.
        num_inducing: How many rows to pick.
        kernel: The kernel whose variance is to be explained.
        key: A JAX key or an integer. Without one, every call gives the same result.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> gp.inducing.greedy_variance([1.0, 3.0, 2.0], 1, gp.kernels.Linear())
        array([[3.]])
    """
    count, rng = require_count("num_inducing", num_inducing), _generator(key)
    rows, _ = _sample_rows(X, count, min(2**24 // count, 2**15), rng)
    kernel = freeze_inside(kernel)
    kernel.check_columns(rows.shape[1])
    if len(rows) <= count:
        return rows
    with one_blas_thread():
        return rows[_greedy_pivots(rows, count, kernel, rng)]


def centres_in(points: Matrix, X: Matrix, count: int, can_average: bool) -> Matrix:
    """The means of `count` clusters of the rows of `X`, which are found among their `points`.

    Levels and longitudes have no mean. Unless it `can_average`, a row stands for each cluster.
    """
    if count == 0 or len(X) <= count:
        return X[:count]
    # X rides along, too small to matter unless `points` cannot tell the rows apart.
    unit = 1e6 * np.where(X.std(0) > 0, X.std(0), 1.0) / (points.std(0).max() or 1.0)
    joined, weights = np.hstack([(X - X[0]) / unit, points - points[0]]), np.ones(len(X))
    with one_blas_thread():
        seeds = _seeds(joined, weights, count, _generator(None))
        if not can_average:
            return X[seeds]
        return X[0] + unit * _lloyd(joined, weights, joined[seeds])[:, : X.shape[1]]


def _greedy_pivots(
    rows: Matrix, count: int, kernel: AbstractKernel, rng: np.random.Generator
) -> Int[np.ndarray, " count"]:
    inputs = as_inputs("X", rows)
    variance = np.array(kernel.diagonal(inputs))
    # As with a model's jitter, the choice stays well defined past the kernel's numerical rank.
    nugget = 1e-8 * variance.max() or 1.0
    per_round = count if len(rows) <= _SHORTLIST_ROWS else -(-count // 16)
    factor = np.empty((count, len(rows)))
    chosen = np.empty(0, int)
    while True:
        done = factor[: len(chosen)]
        priority = np.maximum(variance, 0.0) * rng.random(len(rows))
        priority[chosen] = -1.0
        shortlist = np.argsort(-priority)[: max(_SHORTLIST_ROWS, 4 * per_round)]
        explained = done[:, shortlist]
        residual = np.asarray(kernel.gram(rows[shortlist]).as_matrix()) - explained.T @ explained
        new = min(per_round, count - len(chosen))
        pivots, root = _pivoted_cholesky(residual, new, nugget, np.isin(shortlist, chosen))
        chosen = np.concatenate([chosen, shortlist[pivots]])
        if len(chosen) == count:
            return chosen
        cross = np.asarray(kernel.cross_covariance(rows[shortlist[pivots]], inputs))
        update = np.linalg.inv(root) @ (cross - explained[:, pivots].T @ done)
        factor[len(done) : len(chosen)] = update
        variance -= np.einsum("ij,ij->j", update, update)


def _pivoted_cholesky(
    matrix: Matrix, count: int, nugget: float, excluded: np.ndarray
) -> tuple[Int[np.ndarray, " count"], Matrix]:
    """The first pivots of `matrix + nugget I`, and the lower Cholesky factor of their block."""
    remaining = np.where(excluded, -np.inf, matrix.diagonal())
    pivots, factor = np.empty(count, int), np.empty((count, len(matrix)))
    for i in range(count):
        pivot = pivots[i] = remaining.argmax()
        root = np.sqrt(max(remaining[pivot], 0.0) + nugget)
        factor[i] = (matrix[pivot] - factor[:i, pivot] @ factor[:i]) / root
        factor[i, pivot], remaining[pivot] = root, -np.inf
        remaining -= factor[i] ** 2
    return pivots, np.tril(factor[:, pivots].T)


def _seeds(
    points: Matrix, weights: np.ndarray, count: int, rng: np.random.Generator
) -> Int[np.ndarray, " count"]:
    """Greedy k-means++ (Arthur and Vassilvitskii 2007), in batches that grow with the count."""
    norms = np.einsum("ij,ij->i", points, points)
    seeds = np.array([rng.choice(len(points), p=weights / weights.sum())])
    distance = np.sum((points - points[seeds]) ** 2, axis=1)
    # Trying several rows for each seed matters most, and costs least, when the rows are few.
    affordable_trials = np.clip(2**22 // (len(points) * count), 2, 8)
    while len(seeds) < count:
        size = min(1 + len(seeds) // 16, count - len(seeds))
        trials = min(affordable_trials, (len(points) - len(seeds)) // size)
        # The largest ratios to exponential noise are a weighted draw without replacement.
        priority = weights * np.maximum(distance, 0.0) / rng.standard_exponential(len(points))
        priority[seeds] = -1.0
        drawn = np.sort(np.argpartition(-priority, size * trials)[: size * trials])
        after = -2 * points[drawn] @ points.T
        after += norms[drawn, None]
        after += norms
        np.minimum(after, distance, out=after)
        best = (after @ weights).reshape(size, trials).argmin(axis=1) + trials * np.arange(size)
        seeds, distance = np.concatenate([seeds, drawn[best]]), after[best].min(axis=0)
    return seeds


def _lloyd(points: Matrix, weights: np.ndarray, centres: Matrix) -> Matrix:
    """Move each centre to the mean of its points; one that has none stays where it is."""
    padded = np.hstack([points, np.ones((len(points), 1))])
    blocks = np.array_split(padded, 1 + len(points) // max(256, _BLOCK_ENTRIES // len(centres)))
    weighted_columns = np.ascontiguousarray(padded.T * weights)
    labels = np.empty(0, int)
    for _ in range(_LLOYD_ITERATIONS):
        planes = np.vstack([centres.T, -0.5 * np.sum(centres**2, axis=1)])
        previous, labels = labels, np.concatenate([(b @ planes).argmax(axis=1) for b in blocks])
        if np.array_equal(labels, previous):
            break
        sums = np.column_stack([np.bincount(labels, c, len(centres)) for c in weighted_columns])
        np.divide(sums[:, :-1], sums[:, -1:], out=centres, where=sums[:, -1:] > 0)
    return centres


def _sample_rows(
    X: ParameterLike, count: int, size: int, rng: np.random.Generator
) -> tuple[Matrix, Float[np.ndarray, " _"]]:
    """About `size` random distinct rows, and how often each was met.

    While distinct rows are scarce the search goes on, if need be to the end of `X`.
    """
    X = paramax.unwrap(X) if isinstance(X, paramax.AbstractUnwrappable) else X
    table = np.asarray(finite_table("X", X))
    size = max(4 * count, min(max(size, 4096), _SAMPLE_ENTRIES // table[0].size))
    order = rng.permutation(len(table))
    counts: collections.Counter[bytes] = collections.Counter()
    for start in range(0, len(table), size):
        indices = np.sort(order[start : start + size])  # A memory map reads fastest in order.
        counts.update(_row_bytes(as_columns("X", table[indices])))
        if 2 * len(counts) >= size:
            break
    return _from_bytes(counts), np.fromiter(counts.values(), float)


def _row_bytes(rows: AnyArray) -> list[bytes]:
    rows = np.ascontiguousarray(rows + 0.0)  # Adding zero turns -0.0 into 0.0.
    return rows.view(f"V{rows[0].nbytes}").ravel().tolist()


def _from_bytes(rows: dict) -> Matrix:
    return np.frombuffer(bytearray().join(rows)).reshape(len(rows), -1)


def _generator(key: Key | Integer | None) -> np.random.Generator:
    if isinstance(key, jax.Array | np.ndarray):
        return np.random.default_rng(np.asarray(jax.random.key_data(key)))
    return np.random.default_rng(
        0 if key is None else require_count("key, unless it is a JAX key,", key, minimum=0)
    )


def grid_spacing(num_points: int, num_columns: int) -> float:
    """The distance between neighbours on an even grid, in standard deviations of a column."""
    return 3.5 * num_points ** (-1 / num_columns)
