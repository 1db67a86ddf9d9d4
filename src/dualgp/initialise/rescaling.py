"""Put an untrained model that is plainly in the wrong units into those of the data.

From the wrong units, an optimiser tends to explain everything as noise long before the kernel has
caught up. Rescaling gives about the start that standardised data has.
"""

import operator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float, PyTree

from dualgp._data.dataset import Dataset
from dualgp._data.row_sums import Rows
from dualgp._numerics.arrays import as_float, is_traced, numpy_for, spread_over
from dualgp._numerics.blas import one_blas_thread
from dualgp._numerics.jit import compiled
from dualgp.gps import JointModel, Prior
from dualgp.initialise.input_units import MISMATCH, in_units_of_inputs
from dualgp.mean_functions import Constant, Linear
from dualgp.parameters import PositiveReal, Real, inverse_softplus, is_free, rewrap, trainable_mask
from dualgp.variational_families.base import Family


def in_units_of(q: PyTree, data: Dataset) -> PyTree:
    """`q` with its free parameters rescaled, if they are far off and `q(u)` is still the prior."""
    q = rewrap(q)
    if not all(jax.tree.leaves(trainable_mask(q.stored_nodes()))):
        return q
    is_untrained = _is_at_prior(q)
    if not is_traced(is_untrained) and not is_untrained:
        return q

    sample = preview(data)
    Z = as_float("inducing_inputs", paramax.unwrap(q.inducing_inputs))
    with one_blas_thread():
        kernel = in_units_of_inputs(q.model.prior.kernel, sample.X, Z)
    model = eqx.tree_at(lambda model: model.prior.kernel, q.model, kernel)
    if _can_follow_targets(model):
        model = _in_units_of_targets(model, sample)

    is_needed = is_untrained & _differ(model, q.model)
    if not is_traced(is_needed) and not is_needed:
        return q
    moved = eqx.tree_at(lambda q: q.model, q, model)
    moved = moved.with_stored(*moved.stored_prior())
    if not is_traced(is_needed):
        return moved
    return jax.tree.map(
        lambda new, old: jnp.where(is_needed, new, old) if eqx.is_array(old) else old, moved, q
    )


def _is_at_prior(q: Family) -> PyTree:
    vector, matrix = (as_float("q", jax.tree.leaves(node)[0]) for node in q.stored_nodes())
    found, prior = (vector.T, matrix), [as_float("q", part) for part in q.stored_prior()]
    numpy, is_same = numpy_for((found, prior)), True
    for have, expected in zip(found, prior, strict=True):
        is_same &= numpy.abs(have - expected).max() <= 1e-6 * numpy.abs(expected).max()
    return is_same


def _differ(*models: JointModel) -> PyTree:
    new, old = (jax.tree.leaves(eqx.filter(model, eqx.is_inexact_array)) for model in models)
    numpy = numpy_for((new, old))
    return ~numpy.all(numpy.array([numpy.array_equal(*p) for p in zip(new, old, strict=True)]))


def _can_follow_targets(model: JointModel) -> bool:
    """Whether each column of `y` is a latent function plus noise, with parameters of its own."""
    likelihood, prior = model.likelihood, model.prior
    if likelihood.noise_field is None:
        return False
    noise = getattr(likelihood, likelihood.noise_field)
    is_own = len(prior.kernels) == len(prior.mean_functions) == likelihood.num_latents
    return is_own and is_free(noise) and noise.raw.size == likelihood.num_target_columns


@compiled
def _in_units_of_targets(model: JointModel, sample: Dataset) -> JointModel:
    rows, prior = Rows.of(sample), paramax.unwrap(model.prior)
    noise_of = operator.attrgetter(f"likelihood.{model.likelihood.noise_field}")
    noise = noise_of(model)
    expected = prior.mean(rows.X) + (0.0 if rows.offset is None else rows.offset.T)
    kernels, means, factors = list(model.prior.kernels), list(model.prior.mean_functions), []
    for column, stddev in enumerate(noise.unwrap().ravel()):
        errors = sample.y[:, column] - expected[column]
        centre, spread, furthest = _describe(errors)
        means[column], shift = _shifted(means[column], centre, spread)
        size = jnp.hypot(centre - shift, spread)
        total = jnp.sqrt(prior.variance(rows.X)[column].mean() + stddev**2)
        is_off = (size > MISMATCH * total) | (stddev > MISMATCH * furthest)
        is_off &= (size > 1e-12 * jnp.abs(centre)) & jnp.isfinite(size**2)
        factor = jnp.where(is_off, size / total, 1.0)
        kernels[column], is_scaled = _scaled(kernels[column], factor, rows.X)
        # A level that the mean cannot reach is not noise, but the jitter on its variance is.
        spread = jnp.maximum(spread, prior.jitter**0.5 * size)
        factors.append(jnp.where(is_off & is_scaled & (spread > 0), spread / total, 1.0))

    def like(old: PyTree, parts: list) -> PyTree:
        return tuple(parts) if isinstance(old, tuple) else parts[0]

    new = Prior(like(prior.kernel, kernels), like(prior.mean_function, means), prior.jitter)
    noise = _times(noise, jnp.stack(factors).reshape(noise.raw.shape))
    return eqx.tree_at(lambda model: (model.prior, noise_of(model)), model, (new, noise))


def _describe(errors: Float[Array, " N"]) -> tuple[Array, Array, Array]:
    """The median of the observed errors, their spread about it, and the furthest from it."""
    centre = jnp.nanmedian(errors)
    # Absolute deviations, which an outlier inflates far less than it does their squares.
    deviations = jnp.abs(errors - centre)
    return centre, 1.25 * jnp.nanmean(deviations), jnp.nanmax(deviations)


def _shifted(mean: PyTree, centre: Array, spread: Array) -> tuple[PyTree, Array]:
    """Move a level that was left at zero to `centre` if that is far off, and say by how much."""
    if not isinstance(mean, Constant | Linear):
        return mean, jnp.zeros(())
    level_of = operator.attrgetter("constant" if isinstance(mean, Constant) else "bias")
    level = level_of(mean)
    if not is_free(level, Real):
        return mean, jnp.zeros(())
    shift = jnp.where(jnp.all(level.raw == 0) & (jnp.abs(centre) > MISMATCH * spread), centre, 0.0)
    return eqx.tree_at(lambda mean: level_of(mean).raw, mean, level.raw + shift), shift


def _scaled(kernel: PyTree, factor: Array, X: Float[Array, "N D"]) -> tuple[PyTree, Array]:
    """`kernel` with its standard deviation times `factor`, and whether it was free to move."""
    # The variance's elasticity in each parameter says which ones scale it, in any sum or product.
    gradient = eqx.filter_grad(lambda kernel: jnp.log(paramax.unwrap(kernel).diagonal(X).mean()))(
        kernel
    )
    nodes, structure = jax.tree.flatten(kernel, is_leaf=is_free)
    slopes = filter(is_free, jax.tree.leaves(gradient, is_leaf=is_free))
    elasticities = [
        slope.raw * node.unwrap() / jax.nn.sigmoid(node.raw)
        for node, slope in zip(filter(is_free, nodes), slopes, strict=True)
    ]
    degree = sum(jnp.maximum(part, 0.0).sum() for part in elasticities) + jnp.zeros(())
    is_possible = degree > 0.99
    factors = (
        jnp.where(is_possible & (part > 1e-9), factor ** (2 / degree), 1.0) for part in elasticities
    )
    nodes = [_times(node, next(factors)) if is_free(node) else node for node in nodes]
    return jax.tree.unflatten(structure, nodes), is_possible


def _times(node: PositiveReal, factor: Array) -> PositiveReal:
    raw = jnp.where(factor == 1, node.raw, inverse_softplus(factor * node.unwrap()))
    return eqx.tree_at(lambda node: node.raw, node, raw)


_PREVIEW_ROWS = 256


def preview(data: Dataset) -> Dataset:
    """A fixed number of rows from all over `data`, passing over those of no weight."""
    data, numpy = data.on_host(), numpy_for(data)
    candidates = spread_over(data.n, 16 * _PREVIEW_ROWS)
    weights = np.ones(len(candidates)) if data.weights is None else data.weights[candidates]
    counts = numpy.cumsum(weights > 0)
    ranks = numpy.round(np.linspace(0, 1, _PREVIEW_ROWS) * (counts[-1] - 1)) + 1
    index = numpy.asarray(candidates)[numpy.searchsorted(counts, ranks)]
    return data.map_columns(numpy.asarray).take(index)
