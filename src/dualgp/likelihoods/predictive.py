"""The distribution of new observations, with the latent function integrated out."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, final

import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float, PyTree

from dualgp._data.row_maps import RowMap
from dualgp._numerics.arrays import AnyArray, ArrayLike, Integer, Key, as_float, as_shape, require
from dualgp._numerics.jit import compiled
from dualgp._numerics.modules import Module

if TYPE_CHECKING:
    from dualgp.likelihoods.base import AbstractLikelihood
else:  # That module imports this one.
    AbstractLikelihood = Module

#: One row's value: a scalar, or a vector with an entry for each column or latent function.
type Row = Float[Array, "..."]

_BLOCK = 256  # Rows integrated at once: their nodes stay in cache.
_LONG = 2**14  # Rows that the host sends at once.


@final
class Predictive(Module):
    """What `q.predict_y(X)` and `likelihood(latent)` return: one distribution for each row.

    Attributes:
        likelihood: The observation model.
        latent_mean: The latent function's mean, `(N,)` or `(N, latents)`.
        latent_variance: Its variance, of the same shape.
        given: Whatever else a row's distribution depends on, such as its number of trials.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> model = gp.gps.Prior(gp.kernels.RBF(1.0, 9.0)) * gp.likelihoods.Gaussian(4.0)
        >>> q = gp.variational_families.DualVariationalGaussian(model, [0.0, 1.0])
        >>> lower, upper = q.predict_y([0.5]).interval(0.95)
        >>> print(f"{lower[0]:.1f} to {upper[0]:.1f}")
        -9.8 to 9.8
    """

    likelihood: AbstractLikelihood
    latent_mean: AnyArray
    latent_variance: AnyArray
    given: tuple[AnyArray, ...] = ()

    @property
    def mean(self) -> Float[Array, "N *outputs"]:
        """The mean of each row's observation."""
        return for_each_row(type(self.likelihood)._mean, self.likelihood, self._rows)

    @property
    def variance(self) -> Float[Array, "N *outputs"]:
        """The variance of each row's observation, noise included."""
        return for_each_row(type(self.likelihood)._variance, self.likelihood, self._rows)

    def stddev(self) -> Float[Array, "N *outputs"]:
        """The square root of `variance`."""
        return jnp.sqrt(self.variance)

    @property
    def probs(self) -> Float[Array, "N classes"]:
        """The probability of each class."""
        return for_each_row(type(self.likelihood)._probs, self.likelihood, self._rows[:2])

    def log_prob(self, y: ArrayLike) -> Float[Array, " N"]:
        """The log density, or log probability, of each row.

        Args:
            y: One observation for each row.
        """
        y = self.likelihood._target_rows(y, len(self.latent_mean))
        rows = (y, self.latent_mean, self.latent_variance)
        return for_each_row(type(self.likelihood)._log_predictive, self.likelihood, rows)

    def interval(
        self, level: ArrayLike = 0.95
    ) -> tuple[Float[Array, "N *outputs"], Float[Array, "N *outputs"]]:
        """The quantiles that leave `(1 - level) / 2` of the probability in each tail.

        Args:
            level: The probability inside the interval, between 0 and 1.
        """
        level = as_float("level", level)
        if level.ndim:
            raise ValueError(f"level must be one number, but has shape {level.shape}.")
        require("level", level, (level > 0) & (level < 1), "between 0 and 1", "For 95%, pass 0.95.")
        return for_each_row(_interval, self.likelihood, self._rows, level)

    def sample(
        self, key: Key, sample_shape: Integer | Sequence[Integer] = ()
    ) -> Float[Array, "..."]:
        """Draws of shape `(*sample_shape, N)`, plus any outputs. Rows are drawn independently.

        Args:
            key: A JAX random key.
            sample_shape: The number of draws, or their shape.
        """
        return _sample(self.likelihood, key, self._rows, as_shape("sample_shape", sample_shape))

    @property
    def _rows(self) -> tuple[AnyArray, ...]:
        return self.latent_mean, self.latent_variance, *self.given


def for_each_row(
    method: Callable, likelihood: AbstractLikelihood, rows: tuple[AnyArray, ...], *shared: ArrayLike
) -> PyTree:
    """`method(likelihood, *row, *shared)` for each row, compiled and in bounded memory."""
    chunk = _BLOCK if len(rows[0]) > 8 * _BLOCK else 8 * _BLOCK
    return RowMap(_on_block, (method, likelihood, shared), chunk, per_call=_LONG)(*rows)


def _on_block(state: tuple, *rows: Array) -> PyTree:
    method, likelihood, shared = paramax.unwrap(state)
    if likelihood._has_costly_branch(method):  # Under vmap, every row would take it.
        return jax.lax.map(jax.checkpoint(lambda row: method(likelihood, *row, *shared)), rows)
    return jax.vmap(lambda *row: method(likelihood, *row, *shared))(*rows)


def _interval(
    likelihood: AbstractLikelihood, mean: Row, variance: Row, *rest: Row
) -> tuple[Row, Row]:
    *given, level = rest
    tails = (1 + np.array([-1.0, 1.0]) * level) / 2
    lower, upper = jax.vmap(lambda p: likelihood._quantile(mean, variance, p, *given))(tails)
    return lower, upper


def _draw_row(likelihood: AbstractLikelihood, *row: Array) -> Row:
    return likelihood._sample(row[-1], *row[:-1])


@compiled
def _sample(likelihood: AbstractLikelihood, key: Key, rows: tuple, shape: tuple[int, ...]) -> Array:
    def draw(key: Array) -> Array:
        keys = jax.random.split(key, len(rows[0]))
        return for_each_row(_draw_row, likelihood, (*rows, keys))

    draws = jax.vmap(draw)(jax.random.split(key, int(np.prod(shape))))
    return draws.reshape(*shape, *draws.shape[1:])
