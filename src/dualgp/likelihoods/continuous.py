"""Real-valued data that is not Gaussian: heavy-tailed, positive, or a proportion."""

from collections.abc import Sequence
from typing import final

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betainc, gammaln, ndtri
from jaxtyping import Array, Float

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import AnyArray, ArrayLike, current_numpy, require
from dualgp.clues import Clues, Values, weighted_mean
from dualgp.likelihoods import quadrature
from dualgp.likelihoods.base import (
    LOG_LINK_RADIUS,
    AbstractLikelihood,
    AbstractLogLinked,
    concentrations,
    row_weights,
)
from dualgp.likelihoods.links import LINKS, log_sigmoid
from dualgp.likelihoods.predictive import Row
from dualgp.likelihoods.quadrature import Bend, Number, Scalar
from dualgp.likelihoods.quantiles import average_over_log_gamma, invert_cdf, normal_step
from dualgp.parameters import Learnable, PositiveReal, learnable


@final
class StudentT(AbstractLikelihood):
    """y = f + scale * t, where t has heavy tails, so that outliers barely move the fit.

    Args:
        degrees_of_freedom: The fewer there are, the heavier the tails.
        scale: The scale of the noise, in the units of y.
    """

    degrees_of_freedom: Learnable = learnable(
        PositiveReal, "degrees_of_freedom", default=4.0, scalar=True
    )
    scale: Learnable = learnable(PositiveReal, "scale", default=1.0, scalar=True)

    noise_field = "scale"
    _fixed_radius = np.inf

    def log_density(self, y: Row, f: Row) -> Scalar:
        half = self.degrees_of_freedom / 2
        spread = self.degrees_of_freedom * self.scale**2
        constant = gammaln(half + 0.5) - gammaln(half) - 0.5 * jnp.log(np.pi * spread)
        return constant - (half + 0.5) * jnp.log1p((y - f) ** 2 / spread)

    def conditional_sample(self, key: Array, f: Row) -> Row:
        return f + self.scale * jax.random.t(key, self.degrees_of_freedom)

    def _bend(self, y: Row, power: Number) -> Bend:
        degrees = self.degrees_of_freedom
        return Bend(y, self.scale * jnp.sqrt(degrees / (1 + power * degrees / 8)), 56)

    def _mean(self, mean: Row, variance: Row) -> Row:
        return mean

    def _variance(self, mean: Row, variance: Row) -> Row:
        excess = self.degrees_of_freedom - 2
        return variance + self.scale**2 * jnp.where(excess > 0, 1 + 2 / excess, jnp.inf)

    def _quantile(self, mean: Row, variance: Row, probability: Scalar) -> Row:
        def cdf(residual: Scalar) -> Scalar:
            # The noise is Gaussian, given a precision that has a gamma distribution.
            def given(log_precision: Scalar) -> Scalar:
                noise = self.scale**2 * jnp.exp(jnp.minimum(-log_precision, 300.0))
                return normal_step(residual, variance + noise)

            return average_over_log_gamma(given, self.degrees_of_freedom / 2, 0.0)

        guess = ndtri(probability) * jnp.sqrt(variance + self.scale**2)
        return mean + invert_cdf(cdf, probability, guess, 0.3 * jnp.abs(guess))


@final
class Gamma(AbstractLogLinked):
    """Positive y with mean exp(f) and variance exp(2f) / concentration.

    Args:
        concentration: The shape parameter. The larger it is, the less noise there is.
    """

    concentration: Learnable = learnable(PositiveReal, "concentration", default=1.0, scalar=True)

    def propose(self, clues: Clues) -> Sequence[Values]:
        """Concentrations of every size, whatever the `clues`."""
        return concentrations()

    def latent_targets(self, rows: Dataset) -> tuple[Float[AnyArray, "N _"], ArrayLike]:
        """The logarithms of the targets of `rows`."""
        return current_numpy().log(rows.y), 0.0

    def conditional_sample(self, key: Array, f: Row) -> Row:
        return jnp.exp(f) * jax.random.gamma(key, self.concentration) / self.concentration

    def check_values(self, y: np.ndarray) -> None:
        super().check_values(y)
        require("y", y, y > 0, "positive for Gamma", "Model exact zeros separately.")

    def _bend(self, y: Row, power: Number) -> Bend:
        return Bend(jnp.log(y) - jnp.log1p(1 / (power * self.concentration)), 1.5, 28)

    def _expected_log_density(self, y: Row, mean: Row, variance: Row) -> Scalar:
        shape, log_ratio = self.concentration, jnp.log(y) - mean
        constant = shape * jnp.log(shape) - gammaln(shape) - jnp.log(y)
        return constant + shape * (log_ratio - jnp.exp(log_ratio + variance / 2))

    def _quantile(self, mean: Row, variance: Row, probability: Scalar) -> Row:
        def cdf(log_ratio: Scalar) -> Scalar:
            return average_over_log_gamma(
                lambda t: normal_step(log_ratio - t, variance), self.concentration, log_ratio
            )

        spread = jnp.sqrt(variance + 1 / self.concentration)
        return jnp.exp(mean + invert_cdf(cdf, probability, ndtri(probability) * spread, spread / 2))


@final
class Beta(AbstractLikelihood):
    """A proportion with mean p = sigmoid(f) and variance p (1 - p) / (1 + concentration).

    This is the beta regression of Ferrari and Cribari-Neto (2004).

    Args:
        concentration: The sum of the two shape parameters.
    """

    concentration: Learnable = learnable(PositiveReal, "concentration", default=10.0, scalar=True)

    _fixed_radius = LOG_LINK_RADIUS

    def log_density(self, y: Row, f: Row) -> Scalar:
        a, b = self._shapes(f)
        # Γ(a) = Γ(1 + a) / a, which stays finite when a underflows.
        log_shapes = 2 * (jnp.log(self.concentration) + log_sigmoid(f)) - f
        constant = gammaln(self.concentration) - gammaln(1 + a) - gammaln(1 + b) + log_shapes
        return constant + (a - 1) * jnp.log(y) + (b - 1) * jnp.log1p(-y)

    def propose(self, clues: Clues) -> Sequence[Values]:
        """Concentrations of every size, whatever the `clues`."""
        return concentrations()

    def latent_targets(self, rows: Dataset) -> tuple[Float[AnyArray, "N _"], ArrayLike]:
        """The log odds of the targets of `rows`, which noise alone can take very near 0 or 1."""
        xp, mean = current_numpy(), weighted_mean(rows.y, row_weights(rows))
        shrunk = rows.y + 0.02 * (mean - rows.y)
        return xp.log(shrunk / (1 - shrunk)), 0.0

    def conditional_sample(self, key: Array, f: Row) -> Row:
        draw = jax.random.beta(key, *self._shapes(f))
        # A draw that rounds to 0 or 1 would be refused as data.
        return jnp.clip(draw, np.finfo(float).tiny, 1 - np.finfo(float).epsneg)

    def check_values(self, y: np.ndarray) -> None:
        super().check_values(y)
        remedy = "Shrink exact 0s and 1s inwards, or use Binomial if y is a ratio of counts."
        require("y", y, (y > 0) & (y < 1), "strictly between 0 and 1 for Beta", remedy)

    def _shapes(self, f: Row) -> tuple[Row, Row]:
        return self.concentration * jax.nn.sigmoid(f), self.concentration * jax.nn.sigmoid(-f)

    def _bend(self, y: Row, power: Number) -> Bend:
        # Roughly the shapes (a, b) at which the density of y peaks.
        counts = self.concentration * jnp.array([y, 1 - y])
        a, b = power * counts + 1 / (2 - power * jnp.log(jnp.clip(counts, 1e-300, 1.0)))
        return Bend(jnp.log(a / b), jnp.minimum(2.0, 2 * jnp.sqrt(1 / a + 1 / b)))

    def _mean(self, mean: Row, variance: Row) -> Row:
        return jnp.exp(LINKS["logit"].log_mean(mean, variance))

    def _variance(self, mean: Row, variance: Row) -> Row:
        within, between = LINKS["logit"].split_variance(mean, variance)
        return within / (1 + self.concentration) + between

    def _quantile(self, mean: Row, variance: Row, probability: Scalar) -> Row:
        def cdf(log_odds: Scalar) -> Scalar:
            y = jax.nn.sigmoid(log_odds)

            def given(f: Scalar) -> Scalar:
                return betainc(*self._shapes(jnp.clip(f, -300.0, 300.0)), y)

            return quadrature.expectation(given, mean, variance, self._bend(y, 1.0))

        spread = jnp.sqrt(variance + 4 / self.concentration)
        guess = mean + ndtri(probability) * spread
        return jax.nn.sigmoid(invert_cdf(cdf, probability, guess, spread / 2))
