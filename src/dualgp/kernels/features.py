"""Random features, from which pathwise samples of a prior are made.

A kernel that can be sampled has two methods. `_draw` makes the random numbers, and `_features`
turns them into columns that each satisfy `E[φ(x) φ(x')] = k(x, x')` on their own. Independent
columns with that property can be multiplied, or added with random signs, so every kernel has
exactly the number of features asked for, however it was composed.
"""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dualgp._numerics.arrays import ArrayLike, as_inputs


class RandomFeatures(eqx.Module):
    """A map `φ` from inputs to features, with `E[φ(X) φ(X')ᵀ] = k(X, X')`."""

    draws: Any
    # The kernel is held in two halves so that every leaf is an array, as `jax.vmap` needs.
    kernel_arrays: Any
    kernel_structure: Any = eqx.field(static=True)
    num_columns: int = eqx.field(static=True)

    def __call__(self, X: ArrayLike) -> Float[Array, "N F"]:
        return _evaluate(self, as_inputs("X", X, self.num_columns))


@jax.jit
def _evaluate(features: RandomFeatures, X: Float[Array, "N D"]) -> Float[Array, "N F"]:
    kernel = eqx.combine(features.kernel_arrays, features.kernel_structure)
    columns = kernel._features(features.draws, kernel._select(X))
    return columns * columns.shape[1] ** -0.5


def draw_waves(
    key: Array, frequencies: Float[Array, "D pairs"], num_features: int
) -> tuple[Float[Array, "D F"], Float[Array, " F"]]:
    """Frequencies and phases for `waves`, from half as many frequencies, rounded up.

    Each frequency is used twice, a quarter turn apart, which makes `φ(x)·φ(x)` exact.
    """
    phases = jax.random.uniform(key, frequencies.shape[1:], maxval=2 * jnp.pi)
    phases = jnp.concatenate([phases, phases + jnp.pi / 2])
    return jnp.tile(frequencies, 2)[:, :num_features], phases[:num_features]


def waves(draws: Any, X: Float[Array, "N D"], variance: Float[Array, ""]) -> Float[Array, "N F"]:
    """Random Fourier features (Rahimi and Recht 2007) of inputs scaled by their lengthscales."""
    frequencies, phases = draws
    return jnp.sqrt(2 * variance) * _cos(X @ frequencies + phases)


def _cos(angle: Array) -> Array:
    """To 1e-15, from its series on one turn. XLA's own does not vectorise, and is far slower."""
    squared = (angle - 2 * jnp.pi * jnp.round(angle / (2 * jnp.pi))) ** 2
    total = jnp.zeros(())
    for power in reversed(range(15)):
        total = 1 / math.factorial(2 * power) - total * squared
    return total


def draw_signs(key: Array, *shape: int) -> Float[Array, "..."]:
    return jax.random.rademacher(key, shape, jnp.float64)
