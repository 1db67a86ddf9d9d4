"""Counts: of events at a rate exp(f), or of successes in a known number of trials."""

from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, ndtri
from jaxtyping import Array, Float

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import AnyArray, ArrayLike, as_float, current_numpy, is_traced, require
from dualgp.clues import Clues, Values
from dualgp.distributions import SupportsMoments
from dualgp.likelihoods.base import (
    AbstractLikelihood,
    AbstractLogLinked,
    concentrations,
    row_weights,
)
from dualgp.likelihoods.links import LINKS, Link, log_sigmoid, require_link
from dualgp.likelihoods.predictive import Predictive, Row
from dualgp.likelihoods.quadrature import Bend, Function, Number, Scalar, average
from dualgp.likelihoods.quantiles import average_over_log_gamma, invert_cdf, normal_step
from dualgp.parameters import Learnable, PositiveReal, learnable


class AbstractEventCount(AbstractLogLinked):
    """The number of events that happen at a rate exp(f)."""

    discrete = True

    def latent_targets(self, rows: Dataset) -> tuple[Float[AnyArray, "N _"], ArrayLike]:
        """A Newton step for each of `rows`, from its count shrunk towards the overall rate."""
        xp, weights = current_numpy(), row_weights(rows)
        exposure = xp.exp(
            xp.zeros_like(rows.y) if rows.offset is None else rows.offset - rows.offset.max()
        )
        expected = exposure * ((weights * rows.y).sum() + 0.5) / (weights * exposure).sum()
        rate = (rows.y + 1) / (1 + 1 / expected)
        return xp.log(rate) + rows.y / rate - 1, 1 / rate

    def check_values(self, y: np.ndarray) -> None:
        remedy = "For a rate, pass the count as y and the log of the exposure as Dataset's offset."
        require_counts("y", y, remedy)


@final
class Poisson(AbstractEventCount):
    """Counts with mean and variance exp(f).

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> latent = gp.distributions.Marginals(jax.numpy.zeros(1), jax.numpy.full(1, 2.0))
        >>> print(gp.likelihoods.Poisson()(latent).mean.round(3))
        [2.718]
    """

    def conditional_sample(self, key: Array, f: Row) -> Row:
        return _draw_poisson(key, jnp.exp(f))

    def _bend(self, y: Row, power: Number) -> Bend:
        return Bend(jnp.log(y + 1 / power), 1.5, 28)

    def _expected_log_density(self, y: Row, mean: Row, variance: Row) -> Scalar:
        return y * mean - jnp.exp(mean + variance / 2) - gammaln(y + 1)

    def _quantile(self, mean: Row, variance: Row, probability: Scalar) -> Row:
        def cdf(y: Scalar) -> Scalar:
            # There are at most y events if the next one, at a Gamma(y + 1) time, comes too late.
            gap = mean - jnp.log1p(y)
            return average_over_log_gamma(lambda t: normal_step(t - gap, variance), y + 1, gap)

        return _count_quantile(cdf, probability, mean, variance)


@final
class NegativeBinomial(AbstractEventCount):
    """Overdispersed counts, with mean μ = exp(f) and variance μ + μ² / concentration.

    Args:
        concentration: The larger it is, the closer the counts are to Poisson.
    """

    concentration: Learnable = learnable(PositiveReal, "concentration", default=1.0, scalar=True)

    def propose(self, clues: Clues) -> Sequence[Values]:
        """Concentrations of every size, whatever the `clues`."""
        return concentrations()

    def log_density(self, y: Row, f: Row) -> Scalar:
        r = self.concentration
        log_odds = f - jnp.log(r)
        constant = gammaln(y + r) - gammaln(r) - gammaln(y + 1)
        return constant + y * log_odds + (y + r) * log_sigmoid(-log_odds)

    def conditional_sample(self, key: Array, f: Row) -> Row:
        key, rate_key = jax.random.split(key)
        factor = jax.random.gamma(rate_key, self.concentration) / self.concentration
        return _draw_poisson(key, factor * jnp.exp(f))

    def _bend(self, y: Row, power: Number) -> Bend:
        bend = LINKS["logit"].bend(power * y, power * self.concentration)
        return bend._replace(location=bend.location + jnp.log(self.concentration))

    def _quantile(self, mean: Row, variance: Row, probability: Scalar) -> Row:
        r = self.concentration

        def cdf(y: Scalar) -> Scalar:
            return _below_beta(LINKS["logit"], y + 1, r, mean - jnp.log(r), variance)

        return _count_quantile(cdf, probability, mean, variance + jnp.log1p(1 / r))


@final
class Binomial(AbstractLikelihood):
    """Successes in independent trials. y has two columns: successes, then trials.

    Args:
        link: The map F from f to a probability: `"logit"` or `"probit"`.
    """

    link: str = eqx.field(static=True, default="logit", converter=require_link)

    num_target_columns = 2
    log_concave = True
    discrete = True
    _fixed_radius = np.inf
    _columns_remedy = "Pass np.column_stack([successes, trials]), or use Bernoulli for one trial."

    def log_density(self, y: Row, f: Row) -> Scalar:
        successes, failures, log_cdf = y[0], y[1] - y[0], LINKS[self.link].log_cdf
        constant = gammaln(y[1] + 1) - gammaln(successes + 1) - gammaln(failures + 1)
        return constant + successes * log_cdf(f) + failures * log_cdf(-f)

    def latent_targets(self, rows: Dataset) -> tuple[Float[AnyArray, "N _"], ArrayLike]:
        """From the share of successes in each of `rows`."""
        return LINKS[self.link].working_values(rows.y[:, :1], rows.y[:, 1:], row_weights(rows))

    def __call__(self, latent: SupportsMoments, trials: ArrayLike = 1) -> Predictive:
        """The distribution of the number of successes.

        Args:
            latent: Such as `q(X)`, or a `Marginals`.
            trials: One number of trials, or one for each row.
        """
        mean, variance = self._latent_rows(latent.mean, latent.variance)
        trials = as_float("trials", trials)
        if trials.shape not in ((), (1,), (len(mean),), (len(mean), 1)):
            raise ValueError(
                f"trials has shape {trials.shape}, but there are {len(mean)} rows. "
                "Pass one number, or one for each row."
            )
        require_counts("trials", trials)
        return Predictive(self, mean, variance, (trials.reshape(-1) * np.ones(len(mean)),))

    def check_values(self, y: np.ndarray) -> None:
        require_counts("y", y, "Its columns are successes and trials, not proportions.")
        remedy = "The second column is the number of trials, not of failures."
        require("The successes in y", y[:, 0], y[:, 0] <= y[:, 1], "at most the trials", remedy)

    def _bend(self, y: Row, power: Number) -> Bend:
        return LINKS[self.link].bend(power * y[0], power * (y[1] - y[0]))

    def _mean(self, mean: Row, variance: Row, trials: Number = 1.0) -> Row:
        return trials * jnp.exp(LINKS[self.link].log_mean(mean, variance))

    def _variance(self, mean: Row, variance: Row, trials: Number = 1.0) -> Row:
        within, between = LINKS[self.link].split_variance(mean, variance)
        return trials * within + trials**2 * between

    def _quantile(self, mean: Row, variance: Row, probability: Scalar, trials: Number = 1.0) -> Row:
        link = LINKS[self.link]

        def cdf(y: Scalar) -> Scalar:
            a, b = jnp.maximum(y + 1, 1.0), jnp.maximum(trials - y, 1.0)
            inside = _below_beta(link, a, b, mean, variance)
            return jnp.where(y < 0, 0.0, jnp.where(y >= trials, 1.0, inside))

        guess = trials * jnp.exp(link.log_cdf(mean + ndtri(probability) * jnp.sqrt(variance)))
        step = 1 + jnp.sqrt(guess * (trials - guess) / jnp.maximum(trials, 1.0))
        return invert_cdf(cdf, probability, guess, step, discrete=True)

    def conditional_sample(self, key: Array, f: Row, trials: Number = 1.0) -> Row:
        """One draw, from `key`, of the successes in `trials` at `f`."""
        return jax.random.binomial(key, trials, jnp.exp(LINKS[self.link].log_cdf(f)))


def require_counts(name: str, values: AnyArray, remedy: str = "") -> None:
    if not is_traced(values):
        whole = np.isfinite(np.asarray(values)) & (values >= 0) & (values == np.round(values))
        require(name, values, whole, "whole numbers of at least 0", remedy)


def _below_beta(link: Link, a: Scalar, b: Scalar, mean: Scalar, variance: Scalar) -> Scalar:
    """P(F(f) < B) for B ~ Beta(a, b): the chance of b failures before the a-th success.

    Integrating over B avoids the incomplete beta function, whose cost grows with the counts.
    """
    mode, slope = link.from_log_odds(jnp.log(a / b))
    scale = slope * jnp.sqrt(1 / a + 1 / b)

    def log_density(z: Scalar) -> Scalar:
        f = mode + scale * z
        return (a - 1) * link.log_cdf(f) + (b - 1) * link.log_cdf(-f) + link.log_pdf(f)

    return average(
        lambda z: normal_step(mode + scale * z - mean, variance), log_density, (mean - mode) / scale
    )


def _count_quantile(cdf: Function, probability: Scalar, mean: Scalar, variance: Scalar) -> Scalar:
    """Invert `cdf`, starting from a log rate that has about this mean and variance."""
    z = ndtri(probability)
    rate = jnp.exp(mean + z * jnp.sqrt(variance))

    def cdf_anywhere(y: Scalar) -> Scalar:
        return jnp.where(y < 0, 0.0, cdf(jnp.maximum(y, 0.0)))

    step = 1 + jnp.sqrt(rate) + 0.1 * rate * jnp.sqrt(variance)
    return invert_cdf(cdf_anywhere, probability, rate + z * jnp.sqrt(rate), step, discrete=True)


def _draw_poisson(key: Array, rate: Scalar) -> Scalar:
    # JAX's sampler works in float32 and drifts at high rates, where a Cornish-Fisher expansion
    # has an error of order 1 / rate.
    z = jax.random.normal(key)
    expansion = jnp.round(rate + jnp.sqrt(rate) * z + (z**2 - 1) / 6)
    return jnp.where(rate < 1e4, jax.random.poisson(key, jnp.minimum(rate, 1e4)), expansion)
