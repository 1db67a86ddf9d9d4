"""Shorten a natural step until it is safe. A benign step is taken as it is."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from dualgp._numerics.linalg import matvec, vecmat
from dualgp._sparse.basis import Basis
from dualgp._sparse.posterior import Posterior
from dualgp._sparse.sites import Sites, towards

_MOST_TRIALS = 100
# A step must gain this share of what its slope promises. Merely not losing allows a slow cycle.
_SUFFICIENT_GAIN = 0.05
_ROUNDING = 1e-11
_GENTLE_RATE = 0.25


class Trial(eqx.Module):
    """Sites with their posterior, their bound, and whatever else `evaluate` returned."""

    sites: Sites
    posterior: Posterior
    bound: Float[Array, ""]
    extra: PyTree = None


class GuardedStep(eqx.Module):
    """`rate` is the one taken. `is_far` says that the trust region cut the step short."""

    end: Trial
    rate: Float[Array, ""]
    is_far: Bool[Array, ""]


def is_gentle(basis: Basis, start: Trial, target: Sites, rate: Float[Array, ""]) -> Bool[Array, ""]:
    """Whether a step is plainly safe, judged in O(M²) with no factorisation and no rows.

    With `β ≥ 0` the precision keeps at least `1 - rate` of itself, which bounds the mean's move.
    The step is gentle if that move still gains with the curvature inflated by `exp(move)`, as
    much as a log or logit link can add over that distance.
    """
    if not basis.sparse.likelihood.log_concave:
        return jnp.array(False)
    slope = (target - start.sites).slope_at(start.posterior.mean)
    shift = matvec(start.posterior.covariance, slope) * rate / (1 - rate)
    move = _largest_move(basis, shift)
    curvature = jnp.sum(shift * (matvec(target.matrix, shift) + shift), axis=-1)
    gains = jnp.sum(jnp.exp(move) * curvature) <= 2 * jnp.sum(slope * shift)
    return (rate <= _GENTLE_RATE) & gains & jnp.all(move <= _trust_radius(basis))


def _largest_move(basis: Basis, shift: Float[Array, "L M"]) -> Float[Array, " L"]:
    """Of each latent function's mean at the inducing inputs."""
    return jnp.abs(vecmat(shift, basis.factor.upper)).max(-1)


def _trust_radius(basis: Basis) -> Array | float:
    sparse = basis.sparse
    prior_stddev = jnp.sqrt(sparse.prior.typical_variance(sparse.Z))[:, 0]
    return sparse.likelihood.trust_radius(jnp.broadcast_to(prior_stddev, sparse.num_latents))


def guarded_step(
    basis: Basis,
    start: Trial,
    target: Sites,
    rate: Float[Array, ""],
    evaluate: Callable[[Sites, Posterior], tuple[Float[Array, ""], PyTree]],
    lift: Float[Array, "L M M"] | None = None,
    is_known_safe: Array | bool = False,
) -> GuardedStep:
    """Move towards `target`, halving `rate` until the bound rises and the mean stays near.

    Flooring `β` by `lift` makes the step an ascent direction of `bound - tr(lift S) / 2` rather
    than of the bound, so that is what must rise. If no rate will do, the sites stay as they are.
    A step that `is_known_safe` is not tried: its `rate` is returned, and `end` is `start`.
    """
    mean, covariance = start.posterior.mean, start.posterior.covariance
    tolerance = _ROUNDING * (jnp.abs(start.bound) + mean.size)

    def attempt(search: tuple) -> tuple:
        _, rate, _, was_far, count = search
        sites = towards(start.sites, target, rate)
        posterior = sites.posterior()
        bound, extra = evaluate(sites, posterior)
        shift, growth = posterior.mean - mean, posterior.covariance - covariance
        gain = bound - start.bound - (0.0 if lift is None else jnp.sum(lift * growth) / 2)
        change = target - start.sites
        promised = jnp.sum(change.slope_at(mean) * shift) - jnp.sum(change.matrix * growth) / 2
        excess = jnp.max(_largest_move(basis, shift) / _trust_radius(basis))
        rises = (gain >= _SUFFICIENT_GAIN * promised - tolerance) | (jnp.abs(promised) < tolerance)
        is_safe = jnp.isfinite(bound) & rises & (excess <= 1)
        # The move is about proportional to the rate only while the old sites keep a fair share.
        shrink = jnp.where((excess > 2) & (rate <= 0.5), jnp.maximum(1 / excess, 1e-3), 0.5)
        trial = Trial(sites, posterior, bound, extra)
        rate = jnp.where(is_safe, rate, rate * shrink)
        return trial, rate, is_safe, was_far | (excess > 1), count + 1

    def keep_looking(search: tuple) -> Array:
        _, _, is_safe, _, count = search
        return ~is_safe & (count < _MOST_TRIALS) & jnp.isfinite(start.bound)

    no = jnp.array(False)
    trial, rate, is_safe, is_far, _ = lax.while_loop(
        keep_looking, attempt, (start, rate, no | is_known_safe, no, 0)
    )
    end = jax.tree.map(lambda new, old: jnp.where(is_safe, new, old), trial, start)
    return GuardedStep(end, jnp.where(is_safe, rate, 0.0), is_far)
