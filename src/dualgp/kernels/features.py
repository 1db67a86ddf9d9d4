"""Random features, from which pathwise samples of a prior are made.

A kernel that can be sampled has two methods. `_draw` makes the random numbers, and `_features`
turns them into columns that each satisfy `E[φ(x) φ(x')] = k(x, x')` on their own. Independent
columns with that property can be multiplied, or added with random signs, so every kernel has
exactly the number of features asked for, however it was composed.
"""

import math
from collections.abc import Callable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from dualgp._numerics.arrays import ArrayLike, as_inputs
from dualgp._numerics.modules import Module

#: The random numbers behind a kernel's features, in a structure that is the kernel's own.
type Draws = PyTree


@final
class RandomFeatures(Module):
    """A map `φ` from inputs to features, with `E[φ(X) φ(X')ᵀ] = k(X, X')`.

    A kernel's `sample_features` makes one.

    Args:
        draws: The random numbers, such as frequencies and phases.
        kernel_arrays: The arrays of the unwrapped kernel.
        kernel_structure: The rest of that kernel.
        num_columns: The number of columns in the inputs.
    """

    draws: Draws
    # The kernel is held in two halves so that every leaf is an array, as `jax.vmap` needs.
    kernel_arrays: PyTree
    kernel_structure: PyTree = eqx.field(static=True)
    num_columns: int = eqx.field(static=True)

    def __call__(self, X: ArrayLike) -> Float[Array, "N F"]:
        """The features of each row.

        Args:
            X: Inputs, `(rows, columns)`. A vector is one column.
        """
        return _evaluate(self, as_inputs("X", X, self.num_columns))


@jax.jit
def _evaluate(features: RandomFeatures, X: Float[Array, "N D"]) -> Float[Array, "N F"]:
    kernel = eqx.combine(features.kernel_arrays, features.kernel_structure)
    columns = kernel._features(features.draws, kernel._select(X))
    return columns * columns.shape[1] ** -0.5


def draw_waves(
    key: Array, num_features: int, num_columns: int, draw_scales: Callable[[Array, int], Array]
) -> Draws:
    """Frequencies and phases for `waves`, from half as many frequencies, rounded up.

    Each frequency is used twice, a quarter turn apart, which makes `φ(x)·φ(x)` exact.
    """
    normal_key, scale_key, phase_key = jax.random.split(key, 3)
    pairs = (num_features + 1) // 2
    frequencies = (
        jax.random.normal(normal_key, (num_columns, pairs)) * draw_scales(scale_key, pairs)[None]
    )
    phases = jax.random.uniform(phase_key, (pairs,), maxval=2 * jnp.pi)
    phases = jnp.concatenate([phases, phases + jnp.pi / 2])
    return jnp.tile(frequencies, 2)[:, :num_features], phases[None, :num_features]


def waves(draws: Draws, X: Float[Array, "N D"], variance: Float[Array, ""]) -> Float[Array, "N F"]:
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
