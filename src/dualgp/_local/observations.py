"""A row's site as an observation of its latent values, with Gaussian noise.

Everything is multiplied by the root `T` of that noise's precision. The matrix to factorise is then
`I + T K T`, which needs no jitter, and a row that says nothing is simply one with `T = 0`.
"""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dualgp._data.row_sums import Rows
from dualgp._sparse.sites import RowSites
from dualgp.likelihoods import AbstractLikelihood
from dualgp.likelihoods.gaussian import AbstractGaussian


class Observations(eqx.Module):
    """`target` is of the latent function without the row's offset."""

    target: Float[Array, "*N L"]
    root: Float[Array, "*N L"]

    @staticmethod
    def of(sites: RowSites) -> "Observations":
        return Observations(sites.shift / sites.precision, jnp.sqrt(sites.precision))


class Settled(eqx.Module):
    """Sites that include their rows' weights, with the marginals that they lead to. No offsets."""

    sites: RowSites
    mean: Float[Array, "N L"]
    variance: Float[Array, "N L"]


def observe(likelihood: AbstractLikelihood, rows: Rows) -> Observations:
    """From the rows themselves for Gaussian noise, and otherwise from their `Settled` state."""
    if rows.state is not None:
        return Observations.of(rows.state.sites)
    target, count, variance = _gaussian(likelihood, rows)
    return Observations(target, jnp.sqrt(count) / jnp.sqrt(variance))


def remainders(likelihood: AbstractLikelihood, rows: Rows) -> Float[Array, " N"]:
    """Each row's expected log likelihood, less that of `exp(-T² (target - f)² / 2)`."""
    if rows.state is None:
        _, count, variance = _gaussian(likelihood, rows)
        return -jnp.sum(count * jnp.log(2 * np.pi * variance), axis=1) / 2
    seen, mean, variance = observe(likelihood, rows), rows.state.mean, rows.state.variance
    assert rows.y is not None
    expected = likelihood.expected_log_likelihood(rows.y, rows.with_offset(mean), variance)
    misfit = seen.root**2 * ((seen.target - mean) ** 2 + variance)
    return rows.weight * expected + misfit.sum(1) / 2


def _gaussian(likelihood: AbstractLikelihood, rows: Rows) -> tuple[Array, Array, Array]:
    """The targets, how many observations each counts as, and the noise variance of one."""
    assert rows.y is not None and isinstance(likelihood, AbstractGaussian)
    target, is_seen, noise = likelihood._observed(rows.y)
    target = target if rows.offset is None else target - is_seen * rows.offset
    known = 0.0 if rows.noise_stddev is None else rows.noise_stddev**2
    return target, rows.weight[:, None] * is_seen, noise + known


def noisy(gram: Float[Array, "*_ n n"], root: Float[Array, "*L n"], size: int) -> Array:
    """`I + T K T`, its diagonal raised by what rounding can take from a sum of `size` terms."""
    scaled = root[..., :, None] * gram * root[..., None, :]
    eye = jnp.eye(root.shape[-1])
    return scaled + eye * (1 + size * np.finfo(float).eps * scaled)


def without_site(
    mean: Array, variance: Array, slope: Array, precision: Array, prior_variance: Array
) -> tuple[Array, Array]:
    """A Gaussian's moments, less a factor whose log has this `slope` and curvature at its mean.

    Where the Gaussian does not quite hold the factor, it is not made wider than its prior.
    """
    least = variance / jnp.maximum(prior_variance, variance + 1e-300)
    variance = variance / jnp.maximum(1 - precision * variance, least + 1e-300)
    return mean - variance * slope, variance
