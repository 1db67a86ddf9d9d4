"""Predictive quantiles: inverting a distribution function, and cheap ways to evaluate one."""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array

from dualgp.likelihoods import quadrature
from dualgp.likelihoods.links import normal_cdf
from dualgp.likelihoods.quadrature import Function, Number, Scalar


def invert_cdf(
    cdf: Function, probability: Scalar, guess: Number, step: Number, discrete: bool = False
) -> Scalar:
    """The least y with `cdf(y) >= probability`, sought from `guess` in steps of about `step`."""
    guess, step, tail = stop_gradient((guess, step, jnp.minimum(probability, 1 - probability)))
    guess = jnp.asarray(guess, dtype=float)
    if discrete:
        # A bracket shorter than 1 holds just one jump.
        _, above = _bracket(lambda y: cdf(jnp.floor(y)) - probability, guess, step, 0.99, 0.0)
        return jnp.floor(above)
    return jax.lax.custom_root(
        lambda y: cdf(y) - probability,
        guess,
        lambda excess, start: _bracket(excess, start, step, 0.0, 1e-8 * tail)[0],
        lambda linear, value: value / linear(jnp.ones(())),
    )


def _bracket(
    excess: Function, start: Scalar, step: Number, min_width: float, tolerance: Number
) -> tuple[Scalar, Scalar]:
    """Step outwards until an increasing function changes sign, then close in on its root.

    Uses the Illinois method (Dowell and Jarratt 1971). Returns the last point tried, and the least
    point known not to lie below the root.
    """

    def improve(state: tuple) -> tuple:
        _, y, ends, values, last_side, count, _ = state
        value = stop_gradient(excess(y))
        side = jnp.array([value < 0, value >= 0])
        ends = jnp.where(side, y, ends)
        # Halving the value at an end that has not moved keeps convergence superlinear.
        values = jnp.where(side, value, jnp.where(jnp.all(side == last_side), 0.5, 1.0) * values)
        width = ends[1] - ends[0]
        fraction = values[0] / (values[0] - values[1])
        margin = jnp.minimum(0.5 * min_width / width, 0.5)
        inward = ends[0] + width * jnp.clip(fraction, margin, 1 - margin)
        outward = y - jnp.where(value < 0, -step, step) * 3.0**count
        closed = width <= jnp.maximum(min_width, 1e-13 * jnp.abs(y))
        going = (jnp.abs(value) >= tolerance) & ~closed & (count < 200)
        y, ends = (jnp.where(jnp.isnan(value), jnp.nan, part) for part in (y, ends))
        following = jnp.where(jnp.isfinite(width), inward, outward)
        return y, following, ends, values, side, count + 1, going

    signs = jnp.array([-1.0, 1.0])
    state = (start, start, jnp.inf * signs, signs, jnp.zeros(2, bool), jnp.zeros(()), True)
    last, _, ends, *_ = jax.lax.while_loop(lambda state: state[-1], improve, state)
    return last, ends[1]


def average_over_log_gamma(function: Function, shape: Scalar, step: Number) -> Scalar:
    """E[function(t)] for t = log(G / shape) and G ~ Gamma(shape); `function` may jump at `step`."""
    scale = stop_gradient(jax.lax.rsqrt(shape))
    return quadrature.average(
        lambda z: function(scale * z),
        lambda z: shape * (scale * z - jnp.expm1(scale * z)),
        step / scale,
    )


def normal_step(residual: Array, variance: Array) -> Array:
    """P(N(0, variance) <= residual), for a variance that may be zero."""
    return normal_cdf(residual * jnp.sqrt(1 / (variance + 1e-150)))
