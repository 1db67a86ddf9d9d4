"""Softmax expectations as one-dimensional integrals, with no sampling.

Add independent Gumbel noise to each f[k]. The largest sum is at k with probability softmax(f)[k],
and its mean is logsumexp(f) plus Euler's constant. For independent Gaussian f the sums are
independent too, so their maximum has a product for its distribution function. Each factor is a
sum of normal ones once the Gumbel density is written as a mixture of Gaussians (Frühwirth-Schnatter
and Frühwirth 2007).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dualgp.likelihoods.links import ROOT_TWO_PI, normal_cdf

# Rows of (weight, mean, variance): weighted least-squares fits to the Gumbel log density.
_COARSE = np.array(
    [
        [0.2967007, -0.5023118, 0.2840553],
        [0.4681267, 0.5204608, 0.5613317],
        [0.2066229, 1.845212, 1.270977],
        [0.0285497, 3.575619, 3.48287],
    ]
)
_FINE = np.array(
    [
        [0.0001328809, -2.013172, 0.05242245],
        [0.004133457, -1.614424, 0.07259075],
        [0.03270972, -1.197746, 0.0999629],
        [0.1108015, -0.7452888, 0.138771],
        [0.2051295, -0.2421762, 0.1947166],
        [0.240648, 0.3277567, 0.2762752],
        [0.197537, 0.9824686, 0.3963667],
        [0.1213449, 1.741006, 0.5748508],
        [0.05802716, 2.622803, 0.8427119],
        [0.02181919, 3.648105, 1.250496],
        [0.006270028, 4.838832, 1.889748],
        [0.001263708, 6.195719, 2.92863],
        [0.0001678435, 7.637937, 4.640142],
        [2.49324e-08, 8.896813, 22.09499],
        [1.426623e-05, 8.960067, 7.52401],
        [7.696091e-07, 9.718449, 12.53237],
    ]
)


@jax.custom_jvp
def expected_logsumexp(mean: Float[Array, " K"], variance: Float[Array, " K"]) -> Float[Array, ""]:
    """E[logsumexp(f)] for f ~ N(mean, diag(variance))."""
    return _value_and_gradient(mean, variance)[0]


@expected_logsumexp.defjvp
def _expected_logsumexp_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    value, by_mean, by_variance = _value_and_gradient(*primals)
    return value, jnp.sum(by_mean * tangents[0] + by_variance * tangents[1])


def _value_and_gradient(mean: Array, variance: Array) -> tuple[Array, Array, Array]:
    """The gradient in the variance is integrated by parts, into a sum of positive terms."""
    low, t, weights = _nodes(mean, variance, below=4.0, above=4.5, tail=6.0, num_nodes=16)
    cdf, pdf = _noisy_cdf_and_pdf(_COARSE, t, mean[:, None], variance[:, None])
    all_below, hazard = jnp.prod(cdf, axis=0), pdf / cdf
    value = low + jnp.sum(weights * (1 - all_below)) - _COARSE[:, 0] @ _COARSE[:, 1]
    wins = (weights * all_below)[None] * hazard
    ties = wins * (jnp.sum(hazard, axis=0)[None] - hazard)
    wins = jnp.sum(wins, axis=1)
    return value, wins / jnp.sum(wins), 0.5 * jnp.sum(ties, axis=1)


def log_expected_softmax(
    mean: Float[Array, " K"], variance: Float[Array, " K"]
) -> Float[Array, " K"]:
    """log E[softmax(f)] for f ~ N(mean, diag(variance))."""
    _, t, weights = _nodes(mean, variance, below=6.0, above=6.0, tail=12.0, num_nodes=64)
    columns = mean[:, None], variance[:, None]
    cdf, pdf = jax.lax.map(lambda one: _noisy_cdf_and_pdf(_FINE, t, *one), columns)
    wins = jnp.sum((weights * jnp.prod(cdf, axis=0))[None] * pdf / cdf, axis=1)
    log_probs = jnp.log(jnp.maximum(wins / jnp.sum(wins), 1e-300))
    # The mixture's tail is too light beyond 30 nats, where Jensen's lower bound does better.
    bound = mean - expected_logsumexp(mean, variance)
    return jnp.maximum(log_probs, jnp.minimum(bound, -25.0))


def _noisy_cdf_and_pdf(
    mixture: np.ndarray, t: Array, mean: Array, variance: Array
) -> tuple[Array, Array]:
    """The distribution of f plus Gumbel noise, at `t`. The first is never quite zero."""
    weight, shift, spread = mixture.T.reshape(3, -1, *(1,) * mean.ndim)
    precision = jnp.sqrt(1 / (variance[None] + spread))
    z = (jnp.expand_dims(t, range(mean.ndim)) - (mean[None] + shift)) * precision
    cdf = jnp.sum(weight * normal_cdf(z, degree=8), axis=0)
    return cdf + 1e-100, jnp.sum(weight / ROOT_TWO_PI * precision * jnp.exp(-0.5 * z**2), axis=0)


def _nodes(
    mean: Array, variance: Array, *, below: float, above: float, tail: float, num_nodes: int
) -> tuple[Array, Array, Array]:
    """A value that the largest sum is sure to exceed, and a midpoint rule from there upwards.

    A narrow factor can only rise close to that value, so the spacing widens away from it.
    """
    mean, variance = jax.lax.stop_gradient((mean, variance))
    stddev = jnp.sqrt(variance + 0.3)
    low = jnp.max(mean - below * stddev) - 0.5
    high = jnp.max(mean + above * jnp.sqrt(variance + 1.0)) + tail
    scale = below * jnp.min(stddev)
    spacing = jnp.arcsinh((high - low) / scale) / num_nodes
    half = 0.5 * jnp.exp(spacing * (np.arange(num_nodes) + 0.5))
    return low, low + scale * (half - 0.25 / half), spacing * scale * (half + 0.25 / half)
