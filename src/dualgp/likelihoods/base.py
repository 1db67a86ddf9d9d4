"""The interface of a likelihood, and everything that follows from its log density alone."""

import abc
from typing import ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import (
    AnyArray,
    ArrayLike,
    as_columns,
    as_float,
    current_numpy,
    is_traced,
    require,
    require_finite,
)
from dualgp._numerics.modules import Module
from dualgp.clues import AbstractPart, Values, weighted_mean
from dualgp.distributions import SupportsMoments
from dualgp.likelihoods import quadrature
from dualgp.likelihoods.predictive import Predictive, Row, for_each_row
from dualgp.likelihoods.quadrature import Bend, Function, Number, Scalar
from dualgp.likelihoods.quantiles import invert_cdf
from dualgp.parameters import freeze_inside

#: A log link turns a move of 3 into a factor of 20, about as far as its curvature can be trusted.
LOG_LINK_RADIUS = 3.0


class AbstractLikelihood(AbstractPart):
    """An observation model p(y | f). A subclass needs only `log_density`.

    That and the `conditional_*` hooks see one row, with the parameters unwrapped. The private
    methods also work on one row: they integrate numerically, and the built-in likelihoods replace
    them where there is something better. A subclass may set each attribute below, or make it a
    property.

    Attributes:
        num_latents: The number of latent functions. With several, f is a vector.
        num_target_columns: The number of columns of y. With several, y is a vector.
        shares_kernel: Whether the latent functions have one kernel between them by default.
        log_concave: Whether the log density is concave in each latent, so β is never negative.
        discrete: Whether y is a whole number, as the ends of its intervals then are.
        noise_field: If y is f plus noise, the name of the parameter that gives the noise's scale.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> class Laplace(gp.likelihoods.AbstractLikelihood):
        ...     def log_density(self, y, f):
        ...         return -abs(y - f) - jax.numpy.log(2.0)
        >>> print(Laplace().expected_log_likelihood([0.0], mean=[0.0], variance=[1.0]).round(3))
        [-1.491]
    """

    num_latents = 1
    num_target_columns = 1
    shares_kernel = True
    log_concave = False
    discrete = False
    noise_field: ClassVar[str | None] = None

    _is_gaussian = False
    _columns_remedy = "Pass y as (rows, columns), with that many columns."
    #: A `trust_radius` that does not depend on the prior: one number, or one for each latent.
    _fixed_radius: ClassVar[ArrayLike | None] = None

    @abc.abstractmethod
    def log_density(self, y: Row, f: Row) -> Scalar:
        """log p(y | f). Each is a scalar, or a vector if there are several columns or latents.

        Args:
            y: The observation at one row.
            f: The latent value at one row.
        """

    def conditional_mean(self, f: Row) -> Row:
        """E[y | f], for the predictive mean and variance.

        Args:
            f: The latent value at one row.
        """
        raise self._missing("conditional_mean(self, f)", "mean and variance")

    def conditional_variance(self, f: Row) -> Row:
        """Var[y | f], for the predictive variance.

        Args:
            f: The latent value at one row.
        """
        raise self._missing("conditional_variance(self, f)", "variance")

    def conditional_cdf(self, y: Scalar, f: Row) -> Scalar:
        """P(Y <= y | f) for any real y, for predictive intervals.

        Args:
            y: Any real number.
            f: The latent value at one row.
        """
        raise self._missing("conditional_cdf(self, y, f)", "interval")

    def conditional_sample(self, key: Array, f: Row) -> ArrayLike:
        """One draw of y given f, for predictive samples.

        Args:
            key: A JAX random key.
            f: The latent value at one row.
        """
        raise self._missing("conditional_sample(self, key, f)", "samples")

    @property
    @final
    def is_gaussian(self) -> bool:
        """Whether this is the built-in `Gaussian`, whose sites are known in closed form."""
        return self._is_gaussian

    def trust_radius(self, prior_stddev: Float[Array, " L"]) -> Row | float:
        """The furthest that one natural step may move the latent mean.

        Args:
            prior_stddev: The typical prior standard deviation of each latent function.
        """
        if self._fixed_radius is not None:
            return jnp.asarray(self._fixed_radius)
        return LOG_LINK_RADIUS * jnp.maximum(1.0, prior_stddev)

    def latent_targets(self, rows: Dataset) -> tuple[Float[AnyArray, "N _"], ArrayLike]:
        """Each row's rough value of f, offset included, and the known variance of its error.

        A fit chooses its start by regression on these. By default they are y if there is a
        `noise_field`, and otherwise y, its logarithm or y standardised: whichever is likeliest.

        Args:
            rows: A sample of the training rows, with weights. Under `jit` they are traced.
        """
        xp, y = current_numpy(), rows.y[:, : self.num_latents]
        if self.noise_field is not None:
            # Heavy tails would decide every scale.
            low, high = (-np.inf, np.inf) if self.log_concave else _bulk(y, rows.weights)
            return xp.clip(y, low, high), 0.0
        if self.num_latents > 1:
            return xp.zeros_like(y), 0.0
        centred = y - weighted_mean(y, row_weights(rows))
        stddev = xp.sqrt(weighted_mean(centred**2, row_weights(rows)))
        least = xp.where(y > 0, y, np.inf).min()
        options = xp.stack(
            [centred / xp.where(stddev > 0, stddev, 1.0), y, xp.log(xp.where(y == 0, least / 2, y))]
        )
        return options[
            xp.argmax(xp.stack([total_log_density(self, rows, f) for f in options]))
        ], 0.0

    def check_targets(self, y: ArrayLike) -> None:
        """Raise unless `y` is data that this likelihood could have produced.

        Args:
            y: Observations: `(rows,)`, or `(rows, columns)`.
        """
        y = as_columns("y", y)
        if y.shape[1] != self.num_target_columns:
            raise ValueError(
                f"y has {y.shape[1]} columns (shape {y.shape}), but {type(self).__name__} takes "
                f"{self.num_target_columns}. {self._columns_remedy}"
            )
        if not is_traced(y):
            self.check_values(np.asarray(y))

    def expected_log_likelihood(
        self, y: ArrayLike, mean: ArrayLike, variance: ArrayLike
    ) -> Float[Array, " N"]:
        """E[log p(y | f)] for each row, where f ~ N(mean, variance).

        Args:
            y: Observations: `(rows,)`, or `(rows, columns)`.
            mean: The latent means: `(rows,)`, or `(rows, latents)`.
            variance: The latent variances, in the same shape.
        """
        mean, variance = self._latent_rows(mean, variance)
        rows = (self._target_rows(y, len(mean)), mean, variance)
        return for_each_row(type(self)._expected_log_density, self, rows)

    @final
    def log_tilted(
        self, y: ArrayLike, mean: ArrayLike, variance: ArrayLike, power: ArrayLike = 1.0
    ) -> Float[Array, " N"]:
        """log E[p(y | f) ** power] for each row: the normaliser of power EP (Minka 2004).

        Args:
            y: Observations: `(rows,)`, or `(rows, columns)`.
            mean: The latent means, `(rows,)`.
            variance: The latent variances, in the same shape.
            power: A positive exponent.
        """
        if self.num_latents > 1:
            raise ValueError(
                f"log_tilted needs one latent function, but this {type(self).__name__} has "
                f"{self.num_latents}. For a predictive density, use likelihood(latent).log_prob(y)."
            )
        mean, variance = self._latent_rows(mean, variance)
        power = as_float("power", power)
        require("power", power, power > 0, "positive")
        rows = (self._target_rows(y, len(mean)), mean, variance)
        return for_each_row(type(self)._log_tilted, self, rows, power)

    def __call__(self, latent: SupportsMoments) -> Predictive:
        """The distribution of y, given anything with the latent `.mean` and `.variance`.

        Args:
            latent: Such as `q(X)`, or a `Marginals`.
        """
        return Predictive(self, *self._latent_rows(latent.mean, latent.variance))

    def __rmul__(self, prior: object) -> Module:
        """`NonTrainable(prior) * likelihood`: the wrapper has no `*` of its own."""
        is_frozen = isinstance(prior, paramax.NonTrainable)
        return freeze_inside(prior) * self if is_frozen else NotImplemented

    def check_values(self, y: np.ndarray) -> None:
        """Raise on an impossible value.

        Args:
            y: Concrete observations, `(rows, columns)`.
        """
        require_finite("y", y, "Drop those rows.")

    def _target_rows(self, y: ArrayLike, num_rows: int) -> AnyArray:
        y = as_columns("y", y)
        self.check_targets(y)
        if len(y) != num_rows:
            raise ValueError(
                f"y has {len(y)} rows, but the latent mean has {num_rows}. Pass one for each."
            )
        return y[:, 0] if self.num_target_columns == 1 else y

    def _latent_rows(self, mean: ArrayLike, variance: ArrayLike) -> tuple[AnyArray, AnyArray]:
        mean, variance = as_columns("mean", mean), as_columns("variance", variance)
        if mean.shape != variance.shape or mean.shape[1] != self.num_latents:
            raise ValueError(
                f"The latent mean and variance have shapes {mean.shape} and {variance.shape}, but "
                f"{type(self).__name__} needs both to be (rows, {self.num_latents})."
            )
        require("variance", variance, ~(variance < 0), "at least 0")
        return (mean[:, 0], variance[:, 0]) if self.num_latents == 1 else (mean, variance)

    def _missing(self, hook: str, purpose: str) -> NotImplementedError:
        return NotImplementedError(
            f"{type(self).__name__} needs a method {hook} to give its predictive {purpose}."
        )

    def _bend(self, y: Row, power: Number) -> Bend:
        """Where p(y | f) ** power changes quickly in f; at power 0, where its logarithm does."""
        return Bend(jnp.ravel(y)[0])

    def _average(self, function: Function, mean: Row, variance: Row, bend: Bend) -> Scalar:
        if self.num_latents == 1:
            return quadrature.expectation(function, mean, variance, bend)
        f, weights = quadrature.cubature(mean, variance)
        return jnp.sum(weights * jax.vmap(function)(f))

    def _expected_log_density(self, y: Row, mean: Row, variance: Row) -> Scalar:
        return self._average(lambda f: self.log_density(y, f), mean, variance, self._bend(y, 0.0))

    def _log_tilted(self, y: Row, mean: Row, variance: Row, power: Number) -> Scalar:
        return quadrature.log_expectation(
            lambda f: power * self.log_density(y, f), mean, variance, self._bend(y, power)
        )

    def _log_predictive(self, y: Row, mean: Row, variance: Row) -> Scalar:
        if self.num_latents == 1:
            return self._log_tilted(y, mean, variance, 1.0)
        suspect = self._bend(y, 1.0).location
        return quadrature.log_cubature(lambda f: self.log_density(y, f), mean, variance, suspect)

    def _has_costly_branch(self, method: object) -> bool:
        return self.num_latents > 1 and method is AbstractLikelihood._log_predictive

    def _average_each(self, function: Function, mean: Row, variance: Row) -> Row:
        """The expectation of a function that has a value for each column of y."""

        def average(column: Array) -> Scalar:
            return self._average(
                lambda f: jnp.ravel(function(f))[column], mean, variance, Bend(0.0)
            )

        averages = jax.vmap(average)(jnp.arange(self.num_target_columns))
        return averages[0] if self.num_target_columns == 1 else averages

    def _mean(self, mean: Row, variance: Row) -> Row:
        return self._average_each(self.conditional_mean, mean, variance)

    def _variance(self, mean: Row, variance: Row) -> Row:
        centre = self._mean(mean, variance)

        def squared_error(f: Row) -> Row:
            return self.conditional_variance(f) + (self.conditional_mean(f) - centre) ** 2

        return self._average_each(squared_error, mean, variance)

    def _quantile(self, mean: Row, variance: Row, probability: Scalar) -> Row:
        if self.num_target_columns > 1:
            raise ValueError(f"Intervals need one column of y, but {type(self).__name__} has more.")

        def cdf(y: Scalar) -> Scalar:
            return self._average(lambda f: self.conditional_cdf(y, f), mean, variance, Bend(y))

        step = 1 + jnp.sqrt(jnp.max(variance))
        return invert_cdf(cdf, probability, jnp.ravel(mean)[0], step, self.discrete)

    def _sample(self, key: Array, mean: Row, variance: Row, *given: Row) -> Row:
        key, latent_key = jax.random.split(key)
        f = mean + jnp.sqrt(variance) * jax.random.normal(latent_key, mean.shape)
        return jnp.asarray(self.conditional_sample(key, f, *given), dtype=float)

    def _probs(self, mean: Row, variance: Row) -> Row:
        raise TypeError(
            f"{type(self).__name__} has no classes, so no probs. Use mean, interval or log_prob."
        )


def row_weights(rows: Dataset) -> Float[AnyArray, "N 1"]:
    return np.ones((rows.n, 1)) if rows.weights is None else rows.weights[:, None]


def _bulk(y: Float[AnyArray, "N C"], weights: AnyArray | None) -> tuple[AnyArray, AnyArray]:
    """Bounds a little way beyond all but the most extreme rows that have any weight."""
    xp = current_numpy()
    kept = y if weights is None else xp.where(weights[:, None] > 0, y, np.nan)
    low, high = xp.nanquantile(kept, xp.asarray([0.05, 0.95]), axis=0)
    reach = xp.where(high > low, (high - low) / 2, np.inf)
    return low - reach, high + reach


@eqx.filter_jit
def total_log_density(
    likelihood: AbstractLikelihood, rows: Dataset, f: Float[AnyArray, "N L"]
) -> Scalar:
    """Of the targets of `rows`, given the latent values `f`. What is not a number is impossible."""
    y, f = (a[:, 0] if a.shape[1] == 1 else a for a in (rows.y, f))
    values = jax.vmap(paramax.unwrap(likelihood).log_density)(y, f)
    total = jnp.sum(row_weights(rows)[:, 0] * values)
    return jnp.where(jnp.isnan(total), -jnp.inf, total)


def concentrations() -> list[Values]:
    """Proposals from very noisy data to very clean."""
    return [{"concentration": value} for value in (3.0, 0.3, 1.0, 10.0, 30.0, 100.0, 1000.0)]


class AbstractLogLinked(AbstractLikelihood):
    """y has mean μ = exp(f). Its variance is μ² / `concentration`, if any, plus μ for a count."""

    log_concave = True
    _fixed_radius = LOG_LINK_RADIUS

    def log_density(self, y: Row, f: Row) -> Scalar:
        return self._expected_log_density(y, f, jnp.zeros(()))

    def _mean(self, mean: Row, variance: Row) -> Row:
        return jnp.exp(mean + variance / 2)

    def _variance(self, mean: Row, variance: Row) -> Row:
        rate, concentration = self._mean(mean, variance), getattr(self, "concentration", np.inf)
        spread = rate**2 * jnp.expm1(variance + jnp.log1p(1 / concentration))
        return rate + spread if self.discrete else spread
