"""Put a starting model that is plainly in the wrong units into those of `y`.

From there, an optimiser tends to explain everything as noise long before the kernel's variance has
caught up. Scaling the signal and the noise together gives the start that standardised data has.
"""

import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax

from dualgp.compilation import compiled
from dualgp.dataset import Dataset
from dualgp.parameters import PositiveReal, inverse_softplus, rewrap
from dualgp.rows import Rows

_SAMPLED_ROWS = 256
_MISMATCH = 5.0  # No trained model is this far off, so training one further leaves it as it is.


def in_units_of(q: Any, data: Any) -> Any:
    """`q`, rescaled if it is far off and its noise and signal are both free to move."""
    field = q.model.likelihood.noise_field
    if field is None or q.model.likelihood.num_latents > 1 or not isinstance(data, Dataset):
        return q
    q = rewrap(q)
    if not _is_free(getattr(q.model.likelihood, field)):
        return q
    index = np.linspace(0, data.n - 1, _SAMPLED_ROWS).round().astype(int)
    return _rescaled(q, data.on_host().take(index, np.ones(_SAMPLED_ROWS)), field)


def _is_free(node: Any) -> bool:
    return isinstance(node, PositiveReal) and eqx.is_array(node.raw) and node.prior is None


@compiled
def _rescaled(q: Any, sample: Dataset, field: str) -> Any:
    rows, hyper = Rows.of(sample), q.hyperparameters()
    _, mean, variance = hyper.prior_at(rows)
    errors = jnp.abs(sample.y[:, 0] - mean[0])
    # Of absolute errors, which an outlier inflates far less than it does their squares.
    size = 1.25 * jnp.average(errors, weights=rows.weight)
    noise = getattr(hyper.model.likelihood, field).mean()
    total = jnp.sqrt(variance.mean() + noise**2)
    is_off = (size > _MISMATCH * total) | (noise > _MISMATCH * errors.max())

    def log_variance(kernel: Any) -> jax.Array:
        prior = eqx.tree_at(lambda prior: prior.kernel, hyper.model.prior, paramax.unwrap(kernel))
        return jnp.log(prior.variance(rows.X).mean())

    # The variance's elasticity in each parameter says which ones scale it, in any sum or product.
    kernel = q.model.prior.kernel
    nodes, structure = jax.tree.flatten(kernel, is_leaf=_is_free)
    slopes = jax.tree.leaves(eqx.filter_grad(log_variance)(kernel), is_leaf=_is_free)
    elasticities = [
        slope.raw * node.unwrap() / jax.nn.sigmoid(node.raw)
        for node, slope in zip(filter(_is_free, nodes), filter(_is_free, slopes), strict=True)
    ]
    degree = sum(jnp.maximum(part, 0.0).sum() for part in elasticities) + jnp.zeros(())
    is_possible = jnp.isfinite(jnp.log(size**2)) & (degree > 0.99)
    factor = jnp.where(is_off & is_possible, size / total, 1.0)

    def times(node: PositiveReal, by: jax.Array) -> PositiveReal:
        raw = jnp.where(by == 1, node.raw, inverse_softplus(by * node.unwrap()))
        return eqx.tree_at(lambda node: node.raw, node, raw)

    factors = (jnp.where(part > 1e-9, factor ** (2 / degree), 1.0) for part in elasticities)
    nodes = [times(node, next(factors)) if _is_free(node) else node for node in nodes]
    noise_of = operator.attrgetter(f"model.likelihood.{field}")
    scaled = eqx.tree_at(
        lambda q: (q.model.prior.kernel, noise_of(q)),
        q,
        (jax.tree.unflatten(structure, nodes), times(noise_of(q), factor)),
    )
    if q.stores_sites:
        return scaled
    # Moments that were the prior's must become the new prior's.
    carried = scaled.with_sites(scaled.hyperparameters().factorise(), q.sites(hyper.factorise()))
    return jax.tree.map(
        lambda new, old: jnp.where(factor == 1, old, new) if eqx.is_array(old) else old, carried, q
    )
