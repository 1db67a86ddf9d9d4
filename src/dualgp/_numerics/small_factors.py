"""Inverse Cholesky factors of many small matrices at once."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from dualgp._numerics.linalg import cholesky, one_at_a_time

_MOST_ELIMINATED = 32  # Rows. Below this, a call to LAPACK costs more than its arithmetic.
_STAGES = 2  # Each leaves the rows that are finished behind, and each must be compiled.


@jax.custom_jvp
def inverse_factors(matrices: Float[Array, "K M M"]) -> Float[Array, "K M M"]:
    """`cholesky(matrices).inverse_upper`."""
    is_small = matrices.shape[-1] <= _MOST_ELIMINATED
    return _eliminated(matrices) if is_small else cholesky(matrices).inverse_upper


@jax.custom_jvp
def last_of_inverse(matrices: Float[Array, "K M M"]) -> Float[Array, "K M"]:
    """The last column of `inverse_factors`, at a fraction of its cost."""
    is_small = matrices.shape[-1] <= _MOST_ELIMINATED
    return _eliminated(matrices)[..., -1] if is_small else _solve_for_last(matrices)


inverse_factors.defjvp(functools.partial(jax.jvp, lambda m: cholesky(m).inverse_upper))
last_of_inverse.defjvp(functools.partial(jax.jvp, lambda m: cholesky(m).inverse_upper[..., -1]))


@one_at_a_time
def _solve_for_last(matrix: Float[Array, "M M"]) -> Float[Array, " M"]:
    lower, last = lax.linalg.cholesky_p.bind(matrix.T), jnp.eye(len(matrix))[:, -1:]
    options = {"left_side": True, "lower": True, "transpose_a": True}
    return lax.linalg.triangular_solve(lower, last, **options)[:, 0]


def _eliminated(matrices: Float[Array, "K M M"]) -> Float[Array, "K M M"]:
    """By Gaussian elimination with the matrices on the last axis, so that every step vectorises.

    The row operations are recorded in the entries that they clear. So `L D L'` ends as `D` on the
    diagonal, with the inverse of `L` below it.
    """
    # The barrier keeps the transpose out of whatever computes the matrices, which it would slow.
    rest = jnp.moveaxis(lax.optimization_barrier(matrices), 0, -1)
    size, finished = len(rest), []
    edges = sorted({size * stage // _STAGES for stage in range(_STAGES + 1)})
    for start, stop in itertools.pairwise(edges):
        rest = lax.fori_loop(start, min(stop, size - 1), _clear_column, rest)
        finished.append(rest[: stop - start])
        rest = rest[stop - start :]
    rows, eye = jnp.concatenate(finished), np.eye(size, dtype=bool)[..., None]
    scale = lax.rsqrt(rows[np.arange(size), np.arange(size)])
    return (jnp.where(np.tri(size, k=-1, dtype=bool)[..., None], rows, eye) * scale[:, None]).T


def _clear_column(pivot: Array, rows: Float[Array, "R M K"]) -> Float[Array, "R M K"]:
    """`rows` are the last of their matrices."""
    columns, start = np.arange(rows.shape[1])[:, None], rows.shape[1] - len(rows)
    row, is_below = rows[pivot - start], columns[start:] > pivot
    factors = jnp.where(is_below, row[start:] / row[pivot], 0.0)
    # Without the barrier XLA divides again for every entry, and cannot update in place.
    factors, row = lax.optimization_barrier((factors, jnp.where(columns == pivot, 1.0, row)))
    return jnp.where(is_below[:, None] & (columns == pivot), 0.0, rows) - factors[:, None] * row
