"""The start and the units of release 0.1, in which a checkpoint of format 1 holds its numbers.

Such a file records neither, so they are worked out again. These rules are part of that format.
"""

import operator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float, PyTree

from dualgp import kernels
from dualgp._data.dataset import Dataset
from dualgp._initialise.start import is_at_prior
from dualgp._numerics.arrays import spread_over
from dualgp.inducing import grid_spacing
from dualgp.kernels.base import AbstractCombination
from dualgp.kernels.columns import active_columns
from dualgp.kernels.guesses import usual_lengthscale
from dualgp.kernels.stationary import AbstractRadialKernel
from dualgp.mean_functions import Constant, Linear
from dualgp.parameters import PositiveReal, Real, as_given, inverse_softplus, is_free, rewrap
from dualgp.training.steps.coordinates import Coordinates
from dualgp.training.steps.units import stride
from dualgp.variational_families.base import AbstractVariationalFamily

_MISMATCH, _FURTHEST, _ROWS = 5.0, 3.0, 256
_LEVELS: dict[type, str] = {Constant: "constant", Linear: "bias"}


def start_in_0_1[Family: AbstractVariationalFamily](
    q: Family, data: Dataset, rescales: bool
) -> Family:
    """It had no unset parameters, and a fixed jitter."""
    q = as_given(rewrap(q))
    q = q._replace(model=q._open_model()._replace(prior=q.prior._replace(follows_noise=None)))
    if not rescales or not is_at_prior(q):
        return q
    data = data.on_host()
    candidates = spread_over(data.n, 16 * _ROWS)
    counts = np.cumsum(
        np.ones(len(candidates)) if data.weights is None else data.weights[candidates] > 0
    )
    ranks = np.round(np.linspace(0, 1, _ROWS) * (counts[-1] - 1)) + 1
    rows = data.take(candidates[np.searchsorted(counts, ranks)])
    kernel = _for_inputs(q.prior.kernel, rows.X, np.asarray(paramax.unwrap(q.inducing_inputs)))
    q = q._replace(
        model=_for_targets(
            eqx.tree_at(lambda m: m.prior.kernel, q.model, kernel), jax.device_put(rows)
        )
    )
    return q.with_stored(*map(jnp.asarray, q.stored_prior()))


def as_in_0_1(step: PyTree) -> PyTree:
    """A step or its coordinates, with that release's units and its way of carrying sites."""

    def changed(coordinates: PyTree) -> PyTree:
        if not isinstance(coordinates, Coordinates) or (units := coordinates.units) is None:
            return coordinates
        sparse, prior = coordinates.start.sparse_model(), units.sizes.model.prior
        spread = sparse.Z.std(0)
        spread = jnp.where(spread > 1e-14 * jnp.abs(sparse.Z).max(0), spread, 1.0)
        stddev = jnp.sqrt(sparse.prior.typical_variance(sparse.Z))[:, 0]
        count = len(prior.mean_functions)
        scales = stddev if len(stddev) == count else [stddev.max()] * count

        def sized(part: PyTree, unit: PyTree) -> PyTree:
            return jax.tree.map(lambda _: jnp.asarray(unit), part)

        def of_mean(mean: PyTree, own: PyTree, unit: Array) -> PyTree:
            if not isinstance(mean, Linear):
                return sized(mean, unit if isinstance(mean, Constant) else 1.0)
            shape, slopes = np.shape(own.weights), unit / jnp.hypot(spread, sparse.Z.mean(0))
            slopes = slopes.reshape(shape[:1] + (1,) * len(shape[1:]))
            return sized(mean, unit)._replace(weights=sized(mean.weights, slopes))

        means = tuple(
            map(of_mean, prior.mean_functions, sparse.prior.mean_functions, scales, strict=False)
        )
        prior = prior._replace(
            kernel=sized(prior.kernel, 1.0),
            mean_function=means if isinstance(prior.mean_function, tuple) else means[0],
        )
        sizes = eqx.tree_at(lambda q: q.model.prior, units.sizes, prior)
        if isinstance(sizes.inducing_inputs, Real):
            inputs = sized(sizes.inducing_inputs, stride(np.asarray(sparse.Z)))
            sizes = sizes._replace(inducing_inputs=inputs)
        return coordinates._replace(
            units=type(units)(sizes, 0 * units.centre, units.is_held & False)
        )

    step = step._replace(carries_mean=False) if hasattr(step, "carries_mean") else step
    return jax.tree.map(changed, step, is_leaf=lambda node: isinstance(node, Coordinates))


def _for_inputs(kernel: PyTree, X: PyTree, Z: PyTree) -> PyTree:
    if isinstance(kernel, tuple):
        return tuple(_for_inputs(part, X, Z) for part in kernel)
    columns = np.array(active_columns(kernel, X.shape[1]))
    X, Z, is_radial = X[:, columns], Z[:, columns], isinstance(kernel, AbstractRadialKernel)
    if isinstance(kernel, AbstractCombination):
        return kernel._replace(kernels=_for_inputs(kernel.kernels, X, Z))
    if not is_radial and not isinstance(kernel, kernels.Linear | kernels.Polynomial):
        return kernel
    name, propose = ("lengthscale", _lengthscale) if is_radial else ("variance", _slope_variance)
    node = getattr(kernel, name)
    if not is_free(node) or not np.allclose(node.raw, inverse_softplus(1.0), rtol=1e-12, atol=0):
        return kernel
    start, is_off = propose(X, Z, node.raw.ndim == 0)
    raw = jnp.where(is_off, inverse_softplus(start), node.raw)
    return kernel._replace(**{name: node._replace(raw=raw)})


def _lengthscale(X: np.ndarray, Z: np.ndarray, is_shared: bool) -> tuple:
    origin = np.median(X, axis=0)
    X, Z = X - origin, Z - origin
    step = np.where(np.abs(X) > 1e-13 * np.abs(origin), np.abs(X), np.inf).min(0)
    varies = np.isfinite(step)
    spread = np.maximum(np.maximum(X.std(0), Z.std(0)), np.where(varies, step, 0.0))
    if is_shared:
        varies, spread = varies.any(), np.sqrt(np.mean(spread**2))
    spread, usual = np.where(varies, spread, 1.0), usual_lengthscale(X.shape[1])
    squared = np.sum(X**2, axis=1)[:, None] + np.sum(Z**2, axis=1) - 2 * X @ Z.T
    is_too_short = np.median(squared.min(1)) > _FURTHEST**2
    start = spread * min(usual, grid_spacing(*Z.shape))
    return start, varies & ((is_too_short & (start > 1)) | (_MISMATCH * usual * spread < 1))


def _slope_variance(X: np.ndarray, Z: np.ndarray, is_shared: bool) -> tuple:
    size = np.where(np.any(X != 0, axis=0), np.maximum((X**2).mean(0), (Z**2).mean(0)), 1.0)
    size = np.clip(1.0, size.min(), size.max()) if is_shared else size
    return 1 / size, np.abs(np.log(size)) > 2 * np.log(_MISMATCH)


def _for_targets(model: PyTree, rows: Dataset) -> PyTree:
    likelihood, prior = model.likelihood, paramax.unwrap(model.prior)
    noise = likelihood.noise_field and getattr(likelihood, likelihood.noise_field)
    is_own = len(prior.kernels) == len(prior.mean_functions) == likelihood.num_latents
    if not (is_own and is_free(noise) and noise.raw.size == likelihood.num_target_columns):
        return model
    expected = prior.mean(rows.X) + (0.0 if rows.offset is None else rows.offset.T)
    parts, means, factors = list(model.prior.kernels), list(model.prior.mean_functions), []
    for column, stddev in enumerate(noise.unwrap().ravel()):
        errors = rows.y[:, column] - expected[column]
        centre, shift = jnp.nanmedian(errors), 0.0
        spread, furthest = (f(jnp.abs(errors - centre)) for f in (jnp.nanmean, jnp.nanmax))
        spread, name = (
            1.25 * spread,
            _LEVELS.get(type(means[column])),
        )
        level: PyTree = name and getattr(means[column], name)
        if is_free(level, Real) and not level.raw.any() and abs(centre) > _MISMATCH * spread:
            shift, moved = float(centre), {str(name): level._replace(raw=level.raw + centre)}
            means[column] = means[column]._replace(**moved)
        size = jnp.hypot(centre - shift, spread)
        total = jnp.sqrt(prior.variance(rows.X)[column].mean() + stddev**2)
        is_off = (size > _MISMATCH * total) | (stddev > _MISMATCH * furthest)
        is_off &= (size > 1e-12 * jnp.abs(centre)) & jnp.isfinite(size**2)
        parts[column], is_scaled = _scaled(
            parts[column], jnp.where(is_off, size / total, 1.0), rows.X
        )
        spread = jnp.maximum(spread, prior.jitter**0.5 * size)
        factors.append(jnp.where(is_off & is_scaled & (spread > 0), spread / total, 1.0))
    new = [
        tuple(each) if isinstance(old, tuple) else each[0]
        for old, each in ((prior.kernel, parts), (prior.mean_function, means))
    ]
    names = "prior.kernel", "prior.mean_function", f"likelihood.{likelihood.noise_field}"
    noise = _times(noise, jnp.stack(factors).reshape(noise.raw.shape))
    return eqx.tree_at(operator.attrgetter(*names), model, (*new, noise))


def _scaled(kernel: PyTree, factor: Array, X: PyTree) -> tuple[PyTree, Array]:
    gradient = eqx.filter_grad(lambda kernel: jnp.log(kernel.diagonal(X).mean()))(kernel)
    nodes, structure = jax.tree.flatten(kernel, is_leaf=is_free)
    slopes = filter(is_free, jax.tree.leaves(gradient, is_leaf=is_free))
    elasticities = [
        slope.raw * node.unwrap() / jax.nn.sigmoid(node.raw)
        for node, slope in zip(filter(is_free, nodes), slopes, strict=True)
    ]
    degree = sum(jnp.maximum(part, 0.0).sum() for part in elasticities) + jnp.zeros(())
    factors = (
        jnp.where((degree > 0.99) & (e > 1e-9), factor ** (2 / degree), 1) for e in elasticities
    )
    nodes = [_times(node, next(factors)) if is_free(node) else node for node in nodes]
    return jax.tree.unflatten(structure, nodes), degree > 0.99


def _times(node: PositiveReal, factor: Float[Array, "..."]) -> PositiveReal:
    raw = jnp.where(factor == 1, node.raw, inverse_softplus(factor * node.unwrap()))
    return node._replace(raw=raw)
