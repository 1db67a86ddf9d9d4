"""Scaled squared distances, with derivatives that cost one pass and skinny matrix products.

Nothing here holds an `M x N x D` array, and column `j` of a result depends on `X2[j]` alone.
The rules are `custom_jvp`s, so forward mode and higher derivatives work too.
"""

import functools
import operator

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike, Float

#: Beyond this, a matrix product is much faster to run and to compile than plain differences.
_MAX_UNROLLED_COLUMNS = 16

#: A column spanning more lengthscales than this would cancel over 5 digits in a matrix product.
_MAX_EXPANDED_SPAN = 300.0


@jax.custom_jvp
def squared_distance(
    X1: Float[Array, "M D"], X2: Float[Array, "N D"], precision: Float[Array, " D"]
) -> Float[Array, "M N"]:
    """`r²_ij = Σ_d precision_d (X1_id - X2_jd)²`, which is exactly zero for equal rows."""
    distance = _unrolled if X1.shape[1] <= _MAX_UNROLLED_COLUMNS else _expanded
    return distance(X1, X2, precision)


@jax.custom_jvp
def squared_exponential(
    X1: Float[Array, "M D"],
    X2: Float[Array, "N D"],
    precision: Float[Array, " D"],
    variance: Float[ArrayLike, ""],
) -> Float[Array, "M N"]:
    """`variance · exp(-r²/2)`. Its own rule gets the variance's derivative with no extra pass."""
    # Inside the exponential, because XLA would give a factor outside it a pass of its own.
    return jnp.exp(jnp.log(variance) - 0.5 * squared_distance(X1, X2, precision))


def centred(
    X1: Float[Array, "M D"], X2: Float[Array, "N D"]
) -> tuple[Float[Array, "M D"], Float[Array, "N D"]]:
    """Both inputs relative to the first row of `X1`, which removes offsets such as timestamps'."""
    origin = jax.lax.stop_gradient(X1[:1]) if len(X1) else 0.0
    return X1 - origin, X2 - origin


def _unrolled(X1: Array, X2: Array, precision: Array) -> Array:
    # XLA would fuse a plain transpose into the loop below, as strided loads that do not vectorise.
    columns = jnp.eye(X2.shape[1]) @ X2.T
    terms = [
        p * (a[:, None] - b[None]) ** 2 for p, a, b in zip(precision, X1.T, columns, strict=True)
    ]
    return functools.reduce(operator.add, terms)


def _expanded(X1: Array, X2: Array, precision: Array) -> Array:
    A, B = centred(X1, X2)
    wide = jnp.max(A**2, axis=0, initial=0.0) * precision > _MAX_EXPANDED_SPAN**2
    scale = jnp.where(wide, 0.0, jnp.sqrt(precision))
    A, B = A * scale[None], B * scale[None]
    norms = jnp.sum(A**2, axis=1)[:, None] + jnp.sum(B**2, axis=1)[None]
    distance = norms - 2 * (A @ B.T)
    rounding = 1e-15 * X1.shape[1] ** 0.5 * norms
    distance = jnp.where(distance < rounding, 0.0, distance)

    def add_wide_column(state: tuple[Array, Array]) -> tuple[Array, Array]:
        wide, distance = state
        d = jnp.argmax(wide)
        return wide.at[d].set(False), distance + precision[d] * (
            X1[:, d, None] - X2[:, d][None]
        ) ** 2

    return jax.lax.while_loop(lambda state: state[0].any(), add_wide_column, (wide, distance))[1]


def _distance_tangent(primals: tuple, tangents: tuple, offset: Array | float = 0.0) -> Array:
    """The tangent of `r²`, plus a scalar `offset` that rides along in the same matrix product."""
    X1, X2, p = primals
    dA, dB, dp = map(_dense, tangents)
    p, dp = p[None], dp[None]
    if X1.shape[1] == 1:
        # As fast as a product, and exact on a series that spans any number of lengthscales.
        gap = X1 - X2.T
        return gap * (dp * gap + 2 * p * (dA - dB.T)) + offset

    def with_ones(matrix: Array) -> Array:
        return jnp.hstack([jnp.ones((len(matrix), 1)), matrix])

    # Terms that are constant along a row ride in the product too, against a column of ones.
    A, B = centred(X1, X2)
    slopes = dp * A + p * dA
    by_row = jnp.sum(A * (slopes + p * dA), axis=1, keepdims=True) + offset
    tangent = jnp.hstack([by_row, -2 * slopes]) @ with_ones(B).T
    if isinstance(tangents[1], SymbolicZero):  # X2 is data, as it usually is.
        return tangent + (B**2 @ dp[0])[None]
    by_column = jnp.sum(B * (dp * B + 2 * p * dB), axis=1, keepdims=True)
    return tangent + with_ones(A) @ jnp.hstack([by_column, -2 * p * dB]).T


def _dense(tangent: Array | SymbolicZero) -> Array:
    return jnp.zeros(tangent.shape) if isinstance(tangent, SymbolicZero) else tangent


@functools.partial(squared_distance.defjvp, symbolic_zeros=True)
def _squared_distance_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return squared_distance(*primals), _distance_tangent(primals, tangents)


@functools.partial(squared_exponential.defjvp, symbolic_zeros=True)
def _squared_exponential_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    value = squared_exponential(*primals)
    offset = -2 * _dense(tangents[3]) / primals[3]
    return value, -0.5 * value * _distance_tangent(primals[:3], tangents[:3], offset)
