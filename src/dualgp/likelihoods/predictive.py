"""The distribution of new observations, with the latent function integrated out."""

from collections.abc import Callable
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float

from dualgp._numerics.arrays import (
    ArrayLike,
    as_float,
    bucket_size,
    is_tracing,
    require,
    require_count,
    require_x64,
)
from dualgp._numerics.jit import compiled

#: One row's value: a scalar, or a vector with an entry for each column or latent function.
Row: TypeAlias = Float[Array, "..."]

_BLOCK = 256  # Rows integrated at once: their nodes stay in cache.
_LONG = 2**14  # Beyond this many rows, sizes step evenly rather than double.


class Predictive(eqx.Module):
    """What `likelihood(latent)` returns: one distribution for each row.

    `given` holds whatever else a row's distribution depends on, such as its number of trials.
    """

    likelihood: Any
    latent_mean: ArrayLike
    latent_variance: ArrayLike
    given: tuple = ()

    @property
    def mean(self) -> Float[Array, "N *outputs"]:
        return for_each_row(type(self.likelihood)._mean, self.likelihood, self._rows)

    @property
    def variance(self) -> Float[Array, "N *outputs"]:
        return for_each_row(type(self.likelihood)._variance, self.likelihood, self._rows)

    def stddev(self) -> Float[Array, "N *outputs"]:
        return jnp.sqrt(self.variance)

    @property
    def probs(self) -> Float[Array, "N classes"]:
        """The probability of each class."""
        return for_each_row(type(self.likelihood)._probs, self.likelihood, self._rows)

    def log_prob(self, y: ArrayLike) -> Float[Array, " N"]:
        """The log density, or log probability, of each row of `y`."""
        y = self.likelihood._target_rows(y, len(self.latent_mean))
        rows = (y, self.latent_mean, self.latent_variance)
        return for_each_row(type(self.likelihood)._log_predictive, self.likelihood, rows)

    def interval(
        self, level: ArrayLike = 0.95
    ) -> tuple[Float[Array, "N *outputs"], Float[Array, "N *outputs"]]:
        """The quantiles that leave `(1 - level) / 2` of the probability in each tail."""
        level = as_float("level", level)
        if level.ndim:
            raise ValueError(f"level must be one number, but has shape {level.shape}.")
        require("level", level, (level > 0) & (level < 1), "between 0 and 1", "For 95%, pass 0.95.")
        return for_each_row(_interval, self.likelihood, self._rows, level)

    def sample(self, key: Any, sample_shape: Any = ()) -> Float[Array, "..."]:
        """Draws of shape `(*sample_shape, N)`, plus any outputs. Rows are drawn independently."""
        sizes = sample_shape if np.ndim(sample_shape) else (sample_shape,)
        shape = tuple(require_count("sample_shape", size, minimum=0) for size in sizes)
        require_x64()
        return _sample(self.likelihood, key, self._rows, shape)

    @property
    def _rows(self) -> tuple:
        return self.latent_mean, self.latent_variance, *self.given


def for_each_row(method: Callable, likelihood: Any, rows: tuple, *shared: Any) -> Any:
    """`method(likelihood, *row, *shared)` for each row, in one jitted call and bounded memory."""
    require_x64()
    if is_tracing() or (count := len(rows[0])) == 0:
        return _map_blocks(method, likelihood, rows, shared)
    # Padded and trimmed on the host, so that a new number of rows seldom compiles.
    size = min(bucket_size(count), -(-count // _LONG) * _LONG)
    padded = tuple(np.asarray(part)[np.minimum(np.arange(size), count - 1)] for part in rows)
    results = _map_blocks(method, likelihood, padded, shared)
    return jax.device_put(jax.tree.map(lambda part: np.asarray(part)[:count], results))


@compiled
def _map_blocks(method: Callable, likelihood: Any, rows: tuple, shared: tuple) -> Any:
    likelihood = paramax.unwrap(likelihood)
    on_block = jax.vmap(lambda row: method(likelihood, *row, *shared))
    num_rows = len(rows[0])
    if num_rows <= 8 * _BLOCK:
        return on_block(rows)

    # Padding, unlike lax.map's own batching, does not compile the body again for a remainder.
    def into_blocks(array: Array) -> Array:
        padding = [(0, -num_rows % _BLOCK)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding, mode="edge").reshape(-1, _BLOCK, *array.shape[1:])

    blocks = jax.lax.map(jax.checkpoint(on_block), jax.tree.map(into_blocks, rows))
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:num_rows], blocks)


def _interval(likelihood: Any, mean: Row, variance: Row, *rest: Row) -> tuple[Row, Row]:
    *given, level = rest
    tails = (1 + np.array([-1.0, 1.0]) * level) / 2
    lower, upper = jax.vmap(lambda p: likelihood._quantile(mean, variance, p, *given))(tails)
    return lower, upper


@compiled
def _sample(likelihood: Any, key: Any, rows: tuple, shape: tuple[int, ...]) -> Array:
    def draw(key: Array) -> Array:
        keys = jax.random.split(key, len(rows[0]))
        return _map_blocks(type(likelihood)._sample, likelihood, (keys, *rows), ())

    draws = jax.vmap(draw)(jax.random.split(key, int(np.prod(shape))))
    return draws.reshape(*shape, *draws.shape[1:])
