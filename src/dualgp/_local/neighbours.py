"""The neighbour model at new inputs: the same conditional, on the nearest training rows."""

import collections
import functools
import threading
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dualgp._data.row_maps import RowMap
from dualgp._data.row_sums import Rows, sum_rows
from dualgp._local import conditional
from dualgp._local.conditional import Blocks
from dualgp._local.observations import Observations, without_site
from dualgp._local.search import GroupedSpace
from dualgp._numerics.arrays import AnyArray, is_tracing, spread_over
from dualgp._sparse.basis import AbstractFunctional, Basis, Projection
from dualgp._sparse.posterior import Posterior
from dualgp.gps import Prior
from dualgp.kernels import AbstractKernel, Categorical, Coregional, Sum
from dualgp.kernels.columns import columns_as

_REFERENCE_ROWS = 64
_MOST_GROUPS = 4  # With more, each would get too few of the neighbours.
_spaces: collections.OrderedDict[tuple, GroupedSpace] = collections.OrderedDict()
_lock = threading.Lock()


def reference_rows(X: AnyArray) -> AnyArray:
    """A few rows by which a kernel's metric is judged, whatever order they all come in."""
    xp = np if isinstance(X, np.ndarray) else jnp
    order = xp.argsort(X @ np.cos(np.arange(X.shape[1])))
    return X[order[spread_over(len(X), _REFERENCE_ROWS)]]


def _is_offset(kernel: AbstractKernel) -> bool:
    return isinstance(kernel.base if isinstance(kernel, Coregional) else kernel, Categorical)


def _split(kernel: AbstractKernel, num_columns: int) -> tuple[AbstractKernel, list[int]]:
    """A sum without its offsets for levels, and the columns of those levels."""
    if isinstance(kernel, Sum):
        rest = tuple(part for part in kernel.kernels if not _is_offset(part))
        offsets = kernel._replace(kernels=tuple(filter(_is_offset, kernel.kernels)))
        own = columns_as([offsets], num_columns, "level")
        if rest and 0 < len(own) <= _MOST_GROUPS:
            return kernel._replace(kernels=rest), own
    return kernel, []


def groups_of(kernels: tuple, num_columns: int) -> list[int]:
    """The columns within whose levels a row should have some of its neighbours."""
    of_offsets = (column for kernel in kernels for column in _split(kernel, num_columns)[1])
    return sorted({*of_offsets, *columns_as(kernels, num_columns, "output")})


def coordinates(prior: Prior, reference: AnyArray, X: AnyArray) -> Array:
    """Points whose distances follow those of the kernels, and then the columns of `groups_of`."""
    return RowMap(_coordinates, (prior.kernels, reference), 2**14)(X)


def _coordinates(state: tuple, X: Array) -> Array:
    kernels, reference = state
    rests = (_split(kernel, X.shape[1])[0] for kernel in kernels)
    points = jnp.hstack([rest._place(*map(rest._select, (X, reference))) for rest in rests])
    points = points if points.shape[1] else jnp.zeros((len(X), 1))
    return jnp.hstack([points, X[:, np.array(groups_of(kernels, X.shape[1]), int)]])


def _nearest(
    count: int, num_groups: int, points: AnyArray, mark: AnyArray, queries: AnyArray
) -> np.ndarray:
    """The last few trees are kept, by a checksum, because a compiled program cannot hold one."""
    key, queries = (points.shape, num_groups, np.asarray(mark).tobytes()), np.nan_to_num(queries)
    with _lock:
        space = _spaces[key] = (
            _spaces.pop(key) if key in _spaces else GroupedSpace(np.array(points), num_groups)
        )
        if len(_spaces) > 4:
            _spaces.popitem(last=False)
    return space.nearest(queries, count)


class LocalProjection(Projection):
    """The prior at some rows given their neighbours, who get these `weights` and `noise`."""

    inputs: Float[Array, "N n D"]
    index: Int[Array, "N k"]
    weights: Float[Array, "L N n"]  # On the function at `inputs`, the last being the row itself.
    noise: Float[Array, "L N k"]  # On each neighbour's standardised noise.
    unexplained: Float[Array, "L N"]

    @property
    def residual(self) -> Float[Array, "L N"]:
        return self.unexplained


def project(
    basis: Basis,
    X: Float[Array, "T D"],
    seen: Observations,
    rows: Rows,
    whitened: Array | None = None,
) -> LocalProjection:
    """At `rows`, whose state is the index of their neighbours in `X`. See `Blocks.of`."""
    sparse, index = basis.sparse, rows.state
    mean, variance = sparse.mean(rows.X), sparse.prior.variance(rows.X)
    # The row joins its block as an observation at the prior mean, whose noise is then removed.
    unit = jnp.broadcast_to(jnp.where(variance > 0, variance, 1.0), mean.shape)
    unit = jax.lax.stop_gradient(jnp.sqrt(unit))
    own, inputs = Observations(mean.T, 1 / unit.T), jnp.hstack([X[index], rows.X[:, None]])
    seen = jax.tree.map(
        lambda a, b: jnp.hstack([a, b[:, None]]), conditional.gather(seen, index), own
    )
    blocks = Blocks.of(basis, inputs, seen, whitened)
    found = blocks.filtered()
    u, whitened = found.u * unit[..., None], (found.w * unit[..., None]).mT
    weights, residual = u * jnp.moveaxis(seen.root, -1, 0), (found.d - 1) * unit**2
    mean = mean - found.r * unit
    return LocalProjection(
        whitened, whitened, mean, variance, inputs, index, weights, u[..., :-1], residual
    )


def cavities(
    basis: Basis,
    posterior: Posterior,
    X: Float[Array, "N D"],
    seen: Observations,
    index: Array,
    known: Array | None,
) -> tuple[Array, Array]:
    """Each row's latent mean and variance `(N, L)` without itself. `index` is of other rows."""

    def visit(rows: Rows) -> tuple:
        block, own = rows.state
        whitened = conditional.features_at(known, block)
        projection = project(basis, X, seen, rows.with_state(block[:, :-1]), whitened)
        mean, residual = posterior.mean_at(projection), jnp.maximum(projection.residual, 0.0)
        explained = jnp.sum(posterior.spread(projection) ** 2, axis=-2)
        # The row has also reached q(v), as this observation of it.
        precision = own.root.T**2 / (1 + own.root.T**2 * residual)
        slope, widest = precision * (own.target.T - mean), jnp.sum(projection.whitened**2, axis=-2)
        mean, explained = without_site(mean, explained, slope, precision, widest)
        return None, (mean.T, (residual + explained).T)

    chunk = conditional.chunk_size(index.shape[1], basis.sparse)
    blocks = jnp.column_stack([index, jnp.arange(len(X), dtype=index.dtype)])
    return sum_rows(visit, Rows.at(X).with_state((blocks, seen)), chunk)[1]


class LocalBasis(Basis):
    """A basis that also holds the training rows, and their `points` in the kernels' metric."""

    inputs: Float[Array, "T D"]
    seen: Observations
    reference: Float[AnyArray, "R D"]
    points: Float[Array, "T E"]
    mark: Float[Array, ""]
    count: int = eqx.field(static=True)

    can_diagonalise = False

    @staticmethod
    def of(basis: Basis, X: Array, seen: Observations, num_neighbours: int) -> "LocalBasis":
        reference = reference_rows(X)
        points = jax.lax.stop_gradient(coordinates(basis.sparse.prior, reference, X))
        mark = jnp.vdot(points, jnp.cos(jnp.arange(points.size)))
        count = min(num_neighbours, len(X))
        return LocalBasis(basis.sparse, basis.factor, X, seen, reference, points, mark, count)

    @property
    def jitter(self) -> float:
        return self.sparse.prior.jitter

    @property
    def num_neighbours(self) -> int:
        return self.count

    @property
    def num_groups(self) -> int:
        return len(groups_of(self.sparse.prior.kernels, self.inputs.shape[1]))

    @property
    def chunk(self) -> int:
        return conditional.chunk_size(self.num_neighbours, self.sparse)

    def locate(self, X: AnyArray) -> AnyArray:
        queries = coordinates(self.sparse.prior, self.reference, X)
        search = functools.partial(_nearest, self.num_neighbours, self.num_groups)
        if not is_tracing():
            return search(self.points, self.mark, queries)
        shape = jax.ShapeDtypeStruct((len(X), self.num_neighbours), np.int32)
        # As raw bits, because XLA's threads are outside any `jax.enable_x64` scope.
        arrays = jax.lax.stop_gradient((self.points, self.mark, queries))
        bits = (jax.lax.bitcast_convert_type(array, np.uint32) for array in arrays)
        return jax.pure_callback(_from_bits(search), shape, *bits, vmap_method="sequential")

    def project(self, rows: Rows) -> LocalProjection:
        return project(Basis(self.sparse, self.factor), self.inputs, self.seen, rows)

    def project_functional(self, functional: AbstractFunctional, rows: Rows) -> Projection:
        plain, prior = Basis(self.sparse, self.factor), self.sparse.prior
        direct = plain.project_functional(functional, rows)
        if not self.count:
            return direct
        inputs, seen = self.inputs[rows.state], conditional.gather(self.seen, rows.state)
        blocks, (count, size, _) = Blocks.of(plain, inputs, seen), direct.whitened.shape
        whitener = blocks.whitener()
        own = direct.whitened.mT.reshape(count, len(inputs), -1, size)
        near = jax.vmap(lambda x, others: functional.cross(prior, others, x[None]), out_axes=1)
        cross = near(rows.X, inputs)[:, :, :, 0].mT * jnp.moveaxis(seen.root, -1, 0)[:, :, None]
        half = (cross - own @ blocks.whitened.mT) @ whitener
        gain, flat = half @ whitener.mT, (len(half), -1)
        whitened = (own - gain @ blocks.whitened).reshape(*flat, size).mT
        mean = direct.mean + jnp.sum(gain * blocks.residual[:, :, None], axis=-1).reshape(flat)
        residual = direct.residual - jnp.sum(half**2, axis=-1).reshape(flat)
        return Projection(whitened, whitened, mean, residual + jnp.sum(whitened**2, axis=-2))

    def residual_covariance(self, rows: Rows, projection: LocalProjection) -> Array:  # type: ignore[override]
        """Of the errors that are left by each row's own neighbours, so it is a true covariance."""
        prior, count, (size, width, _) = (
            self.sparse.prior,
            len(self.inputs),
            projection.inputs.shape,
        )
        index = jnp.column_stack([projection.index % count, count + jnp.arange(size)])
        pool, places = jnp.vstack([self.inputs, rows.X]), index
        if size * width < len(pool):
            pool, places = pool[index.ravel()], jnp.arange(index.size).reshape(index.shape)
        # What two rows share through a common neighbour: its noise, and a White kernel's.
        flat = projection.inputs.reshape(-1, rows.X.shape[1])
        alone = jax.vmap(lambda x: prior.cross(x[None], x[None])[:, 0, 0], out_axes=1)(flat)
        white = (prior.variance(flat) - alone).reshape(-1, size, width)[..., :-1]
        weights = projection.weights
        own = jnp.sqrt(projection.noise**2 + jnp.maximum(white, 0.0) * weights[..., :-1] ** 2)
        own = jnp.sign(projection.noise) * own

        def with_all(row: tuple) -> Array:
            inputs, weights_here, index_here, own_here = row
            smooth = jnp.sum(weights_here[..., None] * prior.cross(inputs, pool), axis=1)
            shared = jnp.zeros((len(own), count)).at[:, index_here[:-1]].add(own_here)
            return jnp.sum(smooth[:, places] * weights, -1) + jnp.sum(
                shared[:, index[:, :-1]] * own, -1
            )

        by_row = projection.inputs, weights.swapaxes(0, 1), index, own.swapaxes(0, 1)
        total = jax.lax.map(with_all, by_row).swapaxes(0, 1)
        total -= projection.whitened.mT @ projection.whitened
        return jnp.where(jnp.eye(size, dtype=bool), projection.residual[..., None], total)

    def filtered(self, function: Callable, rows: Rows, projection: LocalProjection) -> Array:  # type: ignore[override]
        values = function(projection.inputs.reshape(-1, rows.X.shape[1]))
        values = values.reshape(-1, *projection.inputs.shape[:2], values.shape[-1])
        return jnp.sum(projection.weights[..., None] * values, axis=-2)

    def row_noise(self, key: Array, count: int, projection: LocalProjection) -> tuple:  # type: ignore[override]
        """Drawn from each neighbour's number, so that every row that uses it sees the same."""
        shape = len(projection.noise), count
        draw = jax.vmap(jax.vmap(lambda i: jax.random.normal(jax.random.fold_in(key, i), shape)))
        noise = jnp.einsum(
            "lnk,nkls->lsn", projection.noise, draw(jnp.maximum(projection.index, 0))
        )
        return noise, jnp.sum(projection.noise**2, axis=-1)


def _from_bits(search: Callable) -> Callable:
    return lambda *bits: search(*(np.asarray(part).view(np.float64)[..., 0] for part in bits))
