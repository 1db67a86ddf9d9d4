"""Whether a fitted family's inducing inputs are enough for its data, judged on a sample of rows.

Too few show in one of two ways. The kernel may keep its short scale, and the bound then pays for
the variance that they leave unexplained. Or it may grow smooth and call the detail noise, and
neighbouring rows then err alike. All but the model's own functions is in NumPy, to compile little.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dualgp._advice import TooFewInducingWarning, warn
from dualgp._data.dataset import Dataset
from dualgp._data.row_sums import Rows
from dualgp._numerics.blas import one_blas_thread
from dualgp._numerics.jit import hastily_compiled
from dualgp._sparse.posterior import Moments
from dualgp.variational_families.base import AbstractVariationalFamily

_PAIRS, _POOL = (
    512,
    16_384,
)  # Rows that are judged, and rows among which their neighbours are found.
_POOL_BYTES = 2**23
_LEAST_COST = 0.1  # Nats a row that the bound pays for unexplained variance.
_LEAST_GAIN = 0.02  # Nats a row from one neighbour's residual: a correlation of 0.2.
_STANDARD_ERRORS = 4.0
# Of the function's variance. With no noise to hide it, the least flaw would otherwise count.
_LEAST_SHARE = 0.01


@dataclasses.dataclass
class _Fit:
    """One latent function at some rows. `alpha` and `beta` are those of the natural step."""

    mean: Float[np.ndarray, " N"]
    unexplained: Float[np.ndarray, " N"]
    alpha: Float[np.ndarray, " N"]
    beta: Float[np.ndarray, " N"]

    def matters(self, variance: float) -> bool:
        return bool(variance > _LEAST_SHARE * np.var(self.mean))


def warn_if_too_few(q: AbstractVariationalFamily, data: Dataset, has_settled: bool) -> None:
    """`q` has been trained on `data`, or on more rows like them."""
    if data.n <= q.num_inducing:
        return
    if not has_settled:  # Its errors say nothing yet, but a longer fit must not compile.
        with one_blas_thread():
            _evaluated(q, data.on_host().take(np.zeros(2 * _PAIRS, int)))
    elif evidence := signs_of_too_few(q, data):
        warn(
            f"The {q.num_inducing} inducing inputs are too few for these data: {evidence}. "
            "Use more inducing inputs, or dualgp.fit_neighbours, which keeps fine detail.",
            TooFewInducingWarning,
        )


def signs_of_too_few(q: AbstractVariationalFamily, data: Dataset) -> str | None:
    """In words, if a fit that has settled shows any."""
    with one_blas_thread(), np.errstate(all="ignore"):
        return _evidence(q, data.on_host())


def _evidence(q: AbstractVariationalFamily, data: Dataset) -> str | None:
    rng = np.random.default_rng(0)
    size = max(_POOL_BYTES // data.row_bytes, 2 * _PAIRS, 2 * q.num_inducing)
    index = np.sort(rng.choice(data.n, min(data.n, size, _POOL), replace=False))
    pool = data.take(index if data.weights is None else index[data.weights[index] > 0])
    if pool.n <= q.num_inducing:
        return None
    spread = np.where(np.ptp(pool.X, axis=0) > 0, pool.X.std(0), np.inf)
    X = np.asarray(pool.X - (centre := pool.X.mean(0))) / spread
    own = rng.permutation(pool.n)[:_PAIRS]
    near = _nearest(X[own], X, is_apart=True)
    # One shape for any data, so that a second fit compiles nothing.
    rows = pool.take(np.concatenate([np.resize(own, _PAIRS), np.resize(near, _PAIRS)]))
    Z, *parts = _evaluated(q, rows)
    kept = np.tile(np.arange(_PAIRS) < len(own), 2)
    mean, unexplained, alpha, beta = (part[:, kept] for part in parts)
    weights = np.ones(1) if rows.weights is None else np.asarray(rows.weights)[kept]
    weights = weights / weights.mean()
    cells = _nearest(X[np.concatenate([own, near])], (Z - centre) / spread, is_apart=False)
    # Two rows that are each other's nearest are one piece of evidence.
    pairs = np.unique(np.sort([own, near], axis=0), axis=1, return_index=True)[1]
    is_apart: np.ndarray = (X.take(own, 0) != X.take(near, 0)).any(1)
    pairs = pairs[is_apart.take(pairs)]
    for each in zip(mean, unexplained, weights * alpha, weights * beta.clip(0), strict=True):
        if found := _unexplained(fit := _Fit(*each)) or _left_over(fit, pairs, cells):
            return found
    return None


def _unexplained(fit: _Fit) -> str | None:
    cost = np.mean(np.log1p(fit.beta * fit.unexplained)) / 2
    if not (cost > _LEAST_COST and fit.matters(np.mean(fit.unexplained))):
        return None
    return f"the variance that they leave unexplained costs {cost:.2g} nats a row"


def _left_over(fit: _Fit, pairs: Int[np.ndarray, " P"], cells: Int[np.ndarray, " N"]) -> str | None:
    """Row `i` of the first half of `fit` has its neighbour at `i` in the second half."""
    own, near = pairs, pairs + len(cells) // 2
    # Each row's Newton step, kept short where the row says little.
    step = fit.alpha / np.maximum(fit.beta, fit.beta.mean())
    products = fit.alpha[own] * step[near]
    slope, curvature = products.sum(), np.sum(fit.beta[own] * step[near] ** 2)
    gain = slope**2 / (2 * curvature * len(pairs))
    is_real = slope > _STANDARD_ERRORS * np.linalg.norm(products)
    if not (is_real and gain > _LEAST_GAIN and fit.matters(slope / fit.beta[own].sum())):
        return None
    # What is even around each inducing input was within their reach, and is the kernel's fault.
    shared = np.bincount(cells[own], fit.alpha[own]) * np.bincount(cells[own], step[near])
    counts, alone = np.bincount(cells[own]), np.bincount(cells[own], products)
    if np.sum((shared - alone) / np.maximum(counts - 1, 1)) > 0.75 * slope:
        return None
    return "the errors at neighbouring rows are alike, so detail has been taken for noise"


def _nearest(
    X: Float[np.ndarray, "N D"], among: Float[np.ndarray, "P D"], *, is_apart: bool
) -> Int[np.ndarray, " N"]:
    """With `is_apart`, not at the same input, where no function could explain a shared error."""
    squares, found = np.sum(among**2, axis=1), []
    for block in np.array_split(X, -(-len(X) // 32)):
        own = np.sum(block**2, axis=1, keepdims=True)
        distances = squares - 2 * block @ among.T
        if is_apart:
            distances[distances <= -own * (1 - 1e-13)] = np.inf
        found.append(distances.argmin(1))
    return np.concatenate(found)


def _evaluated(q: AbstractVariationalFamily, rows: Dataset) -> tuple[np.ndarray, ...]:
    return jax.device_get(_at_rows(q, jax.device_put(rows.replace(weights=None))))


@hastily_compiled
def _at_rows(q: AbstractVariationalFamily, data: Dataset) -> tuple[Array, ...]:
    """The inducing inputs, and then the fields of a `_Fit` for each latent function."""
    basis, rows = q.sparse_model().factorise(), Rows.of(data)
    moments = q.posterior(basis).marginals(basis.project(rows))

    def total(moments: Moments) -> Float[Array, ""]:
        assert rows.y is not None
        likelihood = basis.sparse.likelihood
        return likelihood.expected_log_likelihood(rows.y, moments.mean.T, moments.variance.T).sum()

    slope = jax.grad(total)(moments)
    unexplained = jnp.broadcast_to(jnp.maximum(moments.residual, 0), moments.mean.shape)
    return basis.sparse.Z, moments.mean, unexplained, slope.mean, -2 * slope.variance
