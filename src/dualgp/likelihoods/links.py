"""Maps from a latent value to a probability, accurate far into both tails."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.polynomial import chebyshev
from scipy.special import erfcx

from dualgp._numerics.arrays import AnyArray, ArrayLike, current_numpy
from dualgp.likelihoods import quadrature
from dualgp.likelihoods.quadrature import Bend, Function, Number, Scalar

ROOT_TWO_PI = float(np.sqrt(2 * np.pi))

#: Both links turn from 0 to 1 around f = 0, and are analytic within 2.8 of the real line.
CENTRAL_BEND = Bend(0.0, 2.5, 24)


@functools.cache
def _tail_polynomial(degree: int) -> list[float]:
    """Interpolates (4 + x) Φ(-x) exp(x² / 2), which is smooth in u = (4 - x) / (4 + x)."""
    u = chebyshev.chebpts2(degree + 2)[1:]
    x = 4 * (1 - u) / (1 + u)
    values = (4 + x) * erfcx(x / np.sqrt(2)) / 2
    return chebyshev.cheb2poly(chebyshev.chebfit(u, values, degree)).tolist()


def _scaled_tail(x: Array, degree: int = 20) -> Array:
    """Φ(-|x|) exp(x² / 2), to a relative 2e-13 at degree 20 and 3e-6 at degree 8.

    XLA's erfc evaluates three rational functions, underflows, and does not share its exponential.
    """
    inverse = 1 / (4 + jnp.where(x < 0, -x, x))
    u = 8 * inverse - 1
    total = jnp.zeros(())
    for coefficient in reversed(_tail_polynomial(degree)):
        total = total * u + coefficient
    return inverse * total


def normal_cdf(x: Array, degree: int = 20) -> Array:
    tail = _scaled_tail(x, degree) * jnp.exp(-0.5 * x**2)
    return jnp.where(x < 0, tail, 1 - tail)


def _scaled_normal_cdf(x: Array) -> Array:
    """Φ(x), times exp(x² / 2) where x is negative."""
    tail = _scaled_tail(x)
    return jnp.where(x < 0, tail, 1 - tail * jnp.exp(-0.5 * x**2))


@jax.custom_jvp
def log_normal_cdf(x: Array) -> Array:
    """log Φ(x), several times cheaper than `log_ndtr`, which evaluates each of its branches."""
    return jnp.log(_scaled_normal_cdf(x)) - jnp.where(x < 0, 0.5 * x**2, 0.0)


@jax.custom_jvp
def _hazard(x: Array) -> Array:
    """φ(x) / Φ(x)."""
    return jnp.where(x < 0, 1.0, jnp.exp(-0.5 * x**2)) / (ROOT_TWO_PI * _scaled_normal_cdf(x))


@jax.custom_jvp
def log_sigmoid(x: Array) -> Array:
    """`jax.nn.log_sigmoid`, with a cheaper derivative."""
    return jnp.minimum(x, 0.0) - jnp.log1p(jnp.exp(-jnp.abs(x)))


log_normal_cdf.defjvps(lambda dx, _, x: _hazard(x) * dx)
_hazard.defjvps(lambda dx, hazard, x: -hazard * (x + hazard) * dx)
log_sigmoid.defjvps(lambda dx, _, x: jax.nn.sigmoid(-x) * dx)


class Link(NamedTuple):
    """A symmetric distribution function F, so that the chance of failure is F(-f).

    Attributes:
        log_cdf: log F(f).
        log_pdf: log F'(f), up to a constant.
        from_log_odds: Roughly the f that has the given log odds, and its derivative in them.
        log_mean: log E[F(f)] for f ~ N(mean, variance).
    """

    log_cdf: Function
    log_pdf: Function
    from_log_odds: Callable[..., tuple]
    log_mean: Callable[[Scalar, Scalar], Scalar]

    def bend(self, successes: Number, failures: Number) -> Bend:
        """Where F(f) ** successes * F(-f) ** failures peaks, or falls off a cliff."""
        location, slope = self.from_log_odds(jnp.log((successes + 1) / (failures + 1)))
        return Bend(location, slope * (1.5 + 1.5 / (1 + successes + failures)))

    def working_values(self, successes: AnyArray, trials: ArrayLike, weights: AnyArray) -> tuple:
        """A Newton step for each row from its shrunk share of successes, and its variance."""
        xp, trials = current_numpy(), current_numpy().maximum(trials, 1e-9)
        overall = ((weights * successes).sum() + 0.5) / ((weights * trials).sum() + 1)
        pseudo = 1 / (
            overall * (1 - overall)
        )  # The trials that unit variance in the log odds is worth.
        share = (successes + pseudo * overall) / (trials + pseudo)
        information = trials * share * (1 - share)
        f, slope = self.from_log_odds(xp.log(share / (1 - share)))
        return f + slope * (successes - trials * share) / information, slope**2 / information

    def split_variance(self, mean: Scalar, variance: Scalar) -> tuple[Scalar, Scalar]:
        """E[p (1 - p)] and Var[p], for p = F(f) and f ~ N(mean, variance)."""
        # Working with the rarer outcome keeps a small variance from cancelling away.
        mean = jnp.where(mean > 0, -mean, mean)
        first = jnp.exp(self.log_mean(mean, variance))
        second = quadrature.log_expectation(
            lambda f: 2 * self.log_cdf(f), mean, variance, self.bend(2.0, 0.0)
        )
        return first - jnp.exp(second), jnp.maximum(jnp.exp(second) - first**2, 0.0)


def _probit_from_log_odds[Numbers: (float, np.ndarray, Array)](
    log_odds: Numbers,
) -> tuple[Numbers, Numbers]:
    # Within 3% of the true quantile for probabilities down to 1e-9.
    root = (2.55 + 0.4 * abs(log_odds)) ** 0.5
    return log_odds / root, 1 / root


LINKS = {
    "logit": Link(
        log_cdf=log_sigmoid,
        log_pdf=lambda f: 2 * log_sigmoid(f) - f,
        from_log_odds=lambda log_odds: (log_odds, 1.0),
        log_mean=functools.partial(quadrature.log_expectation, log_sigmoid, bend=CENTRAL_BEND),
    ),
    "probit": Link(
        log_cdf=log_normal_cdf,
        log_pdf=lambda f: -0.5 * f**2,
        from_log_odds=_probit_from_log_odds,
        log_mean=lambda mean, variance: log_normal_cdf(mean * jax.lax.rsqrt(1 + variance)),
    ),
}


def require_link(link: str) -> str:
    if not isinstance(link, str) or link not in LINKS:
        raise ValueError(f"link must be 'logit' or 'probit', but got {link!r}.")
    return link
