"""Each likelihood in SciPy's terms, and its integrals by adaptive quadrature."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from scipy import integrate, special, stats

from dualgp import likelihoods as lk


class Laplace(lk.AbstractLikelihood):
    """A user's likelihood with a kink, and every hook."""

    scale: float

    def log_density(self, y, f):
        return -jnp.abs(y - f) / self.scale - jnp.log(2 * self.scale)

    def conditional_mean(self, f):
        return f

    def conditional_variance(self, f):
        return 2 * self.scale**2

    def conditional_cdf(self, y, f):
        return 0.5 - 0.5 * jnp.sign(y - f) * jnp.expm1(-jnp.abs(y - f) / self.scale)

    def conditional_sample(self, key, f):
        return f + self.scale * jax.random.laplace(key)


class Insensitive(lk.AbstractLikelihood):
    """A user's likelihood with two kinks, neither at y, and no hooks."""

    def log_density(self, y, f):
        return -2 * jnp.maximum(jnp.abs(y - f) - 0.7, 0.0)


class OwnPoisson(lk.AbstractLikelihood):
    """A user's likelihood whose log density grows exponentially."""

    discrete = True

    def log_density(self, y, f):
        return y * f - jnp.exp(f) - jax.scipy.special.gammaln(y + 1)

    def conditional_mean(self, f):
        return jnp.exp(f)

    def conditional_variance(self, f):
        return jnp.exp(f)

    def conditional_cdf(self, y, f):
        return jnp.where(y < 0, 0.0, jax.scipy.special.gammaincc(y + 1, jnp.exp(f)))

    def conditional_sample(self, key, f):
        return jax.random.poisson(key, jnp.exp(f))


@dataclasses.dataclass
class Case:
    likelihood: lk.AbstractLikelihood
    log_density: Callable
    targets: list
    features: Callable = lambda y: [0.0]
    max_variance: float = 1e4


LOG_CDF = {"probit": special.log_ndtr, "logit": special.log_expit}
CUTPOINTS = np.array([-np.inf, -2.0, -1.9, 1.0, 9.0, np.inf])


def bernoulli(link, noise=0.0):
    def log_density(y, f):
        clean = LOG_CDF[link]((2 * y - 1) * f)
        return np.logaddexp(np.log(noise), np.log1p(-2 * noise) + clean) if noise else clean

    return Case(lk.Bernoulli(link, noise), log_density, [1, 0])


def binomial(link):
    def log_density(y, f):
        k, n = y
        choose = -np.log1p(n) - special.betaln(k + 1, n - k + 1)
        return choose + k * LOG_CDF[link](f) + (n - k) * LOG_CDF[link](-f)

    targets = [(3, 10), (0, 5000), (1500, 5000), (4999, 5000)]
    return Case(lk.Binomial(link), log_density, targets, lambda y: [-4.0, -0.7, 0.0, 4.0])


def poisson(likelihood):
    def log_density(y, f):
        return y * f - np.exp(f) - special.gammaln(y + 1)

    return Case(likelihood, log_density, [0, 3, 10_000], lambda y: [np.log1p(y)], 100.0)


def negative_binomial(r):
    def log_density(y, f):
        choose = -np.log(y + r) - special.betaln(y + 1, r)
        return choose + y * special.log_expit(f - np.log(r)) + r * special.log_expit(np.log(r) - f)

    return Case(lk.NegativeBinomial(r), log_density, [0, 3, 2000], lambda y: [np.log1p(y)])


def student(degrees, scale):
    def log_density(y, f):
        return stats.t.logpdf(y, degrees, f, scale)

    return Case(lk.StudentT(degrees, scale), log_density, [0.0, 5.0], lambda y: [y])


def gamma(shape):
    def log_density(y, f):
        return stats.gamma.logpdf(y * shape * np.exp(-f), shape) + np.log(shape) - f

    return Case(lk.Gamma(shape), log_density, [0.01, 30.0], lambda y: [np.log(y)], 100.0)


def beta(concentration):
    def log_density(y, f):
        # SciPy's shapes would underflow further out, where the density is exponential in f.
        near = np.clip(f, -100, 100)
        shapes = concentration * special.expit(near), concentration * special.expit(-near)
        density = (shapes[0] - 1) * np.log(y) + (shapes[1] - 1) * np.log1p(-y)
        return density - special.betaln(*shapes) - np.abs(f - near)

    return Case(lk.Beta(concentration), log_density, [1e-4, 0.7], lambda y: [special.logit(y)])


def ordinal():
    def log_density(y, f):
        lower, upper = CUTPOINTS[y] - f, CUTPOINTS[y + 1] - f
        flip = lower + upper > 0
        large = special.log_expit(np.where(flip, -lower, upper))
        small = special.log_expit(np.where(flip, -upper, lower))
        return large + np.log(-np.expm1(small - large))

    likelihood = lk.Ordinal(5, CUTPOINTS[1], np.diff(CUTPOINTS[1:-1]))
    return Case(likelihood, log_density, [0, 1, 3, 4], lambda y: CUTPOINTS[1:-1])


CASES = {
    "gaussian": Case(lk.Gaussian(0.3), lambda y, f: stats.norm.logpdf(y, f, 0.3), [1.0], np.ravel),
    "probit": bernoulli("probit"),
    "logit": bernoulli("logit"),
    "noisy probit": bernoulli("probit", 1e-3),
    "noisy logit": bernoulli("logit", 0.05),
    "binomial logit": binomial("logit"),
    "binomial probit": binomial("probit"),
    "poisson": poisson(lk.Poisson()),
    "negative binomial": negative_binomial(0.5),
    "nearly poisson": negative_binomial(300.0),
    "student": student(4.0, 0.1),
    "narrow student": student(4.0, 1e-3),
    "cauchy": student(1.0, 0.5),
    "nearly gaussian": student(100.0, 0.1),
    "gamma": gamma(0.5),
    "narrow gamma": gamma(200.0),
    "beta": beta(3.0),
    "narrow beta": beta(500.0),
    "ordinal": ordinal(),
    "own laplace": Case(
        Laplace(0.2), lambda y, f: -np.abs(y - f) / 0.2 - np.log(0.4), [0.0, 5.0], np.ravel
    ),
    "own insensitive": Case(
        Insensitive(),
        lambda y, f: -2 * np.maximum(np.abs(y - f) - 0.7, 0),
        [1.0],
        lambda y: [y - 0.7, y + 0.7],
    ),
    "own poisson": poisson(OwnPoisson()),
}


def breakpoints(case, y, mean, stddev, low, high):
    features = (np.asarray(case.features(y), dtype=float) - mean) / stddev
    offsets = np.outer([-1, 1], [0, 0.01, 0.1, 1, 3, 10, 30]).ravel() / stddev
    points = np.concatenate([np.linspace(low, high, 21), np.add.outer(features, offsets).ravel()])
    return np.unique(np.clip(points, low, high).round(12))


def moments(function, points):
    """The integrals of function(z) times 1, z and z²."""
    powers = np.arange(3)[:, None]
    result = integrate.tanhsinh(
        lambda z, power: function(z) * z**power,
        points[:-1],
        points[1:],
        args=(powers,),
        minlevel=4,
        maxlevel=6,
        atol=1e-16,
        rtol=1e-13,
    )
    return result.integral.sum(axis=1)


def expected(case, y, mean, variance):
    """The value, α and β, by Stein's identities."""
    stddev, centre = np.sqrt(variance), case.log_density(y, mean)
    reach = 9 + (stddev if case.max_variance <= 100 else 0)
    zeroth, first, second = moments(
        lambda z: (case.log_density(y, mean + stddev * z) - centre) * np.exp(-z * z / 2),
        breakpoints(case, y, mean, stddev, -reach, reach),
    ) / np.sqrt(2 * np.pi)
    return centre + zeroth, first / stddev, (zeroth - second) / variance


def tilted(case, y, mean, variance, power):
    """log Z and its first two derivatives in the mean, from the moments of the product."""
    stddev = np.sqrt(variance)

    def log_product(z):
        return power * case.log_density(y, mean + stddev * z) - z * z / 2

    features = (np.asarray(case.features(y), dtype=float) - mean) / stddev
    grid = np.sort(np.append(np.sinh(np.linspace(-9, 9, 4001)), features))
    with np.errstate(all="ignore"):
        for _ in range(2):
            values = np.nan_to_num(log_product(grid), nan=-np.inf, posinf=-np.inf)
            mode, peak = grid[values.argmax()], values.max()
            inside = np.flatnonzero(values > peak - 50)
            low, high = grid[max(inside[0] - 1, 0)], grid[min(inside[-1] + 1, len(grid) - 1)]
            grid = np.sort(np.append(np.linspace(low, high, 2001), np.clip(features, low, high)))
    zeroth, first, second = moments(
        lambda u: np.exp(log_product(mode + u) - peak),
        breakpoints(case, y, mean, stddev, low, high) - mode,
    )
    shift, spread = first / zeroth, second / zeroth - (first / zeroth) ** 2
    log_z = peak + np.log(zeroth / np.sqrt(2 * np.pi))
    return log_z, (mode + shift) / stddev, (spread - 1) / variance


@jax.jit
def computed_expected(likelihood, y, mean, variance):
    value, pull = jax.vjp(lambda m, v: likelihood.expected_log_likelihood(y, m, v), mean, variance)
    alpha, by_variance = pull(jnp.ones_like(value))
    return value, alpha, -2 * by_variance


@jax.jit
def computed_tilted(likelihood, y, mean, variance, power):
    def slope(mean):
        value, pull = jax.vjp(lambda m: likelihood.log_tilted(y, m, variance, power), mean)
        return value, pull(jnp.ones_like(value))[0]

    (value, first), (_, second) = jax.jvp(slope, (mean,), (jnp.ones_like(mean),))
    return value, first, second


def grid(case, means, variances):
    rows = [(y, m, v) for y in case.targets for m in means for v in variances]
    rows = [row for row in rows if row[2] <= case.max_variance]
    return rows, [np.array(column, dtype=float) for column in zip(*rows, strict=True)]


def error(found, true):
    return np.abs(np.asarray(found) - true) / np.maximum(1.0, np.abs(true))


def softmax_integrals(mean, variance):
    """E[logsumexp(f)], E[softmax(f)] and E[p (1 - p)], by dense grids and the exact Gumbel law."""
    stddev = np.sqrt(variance)
    t, dt = np.linspace(
        (mean - 8 * stddev).max() - 5, (mean + 8 * stddev).max() + 30, 700, retstep=True
    )
    z = np.linspace(-9, 9, 41 + int(50 * stddev.max()))
    weights = special.softmax(-z * z / 2)
    rate = np.exp(np.minimum((mean[:, None] - t)[..., None] + stddev[:, None, None] * z, 50))
    cdf, pdf = np.exp(-rate) @ weights + 1e-300, (rate * np.exp(-rate)) @ weights
    wins = dt * cdf.prod(axis=0) * pdf / cdf
    ties = wins * ((pdf / cdf).sum(axis=0) - pdf / cdf)
    return wins.sum(axis=0) @ t - np.euler_gamma, wins.sum(axis=1), ties.sum(axis=1)
