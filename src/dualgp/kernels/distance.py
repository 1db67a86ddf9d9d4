"""Scaled squared distances, with a derivative that costs only skinny matrix products."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

_MAX_UNROLLED_COLUMNS = 16


@jax.custom_jvp
def squared_distance(
    X1: Float[Array, "M D"], X2: Float[Array, "N D"], precision: Float[Array, " D"]
) -> Float[Array, "M N"]:
    """`Σ_d precision_d (X1_id - X2_jd)²`."""
    if X1.shape[1] <= _MAX_UNROLLED_COLUMNS:
        terms = [p * (a[:, None] - b) ** 2 for p, a, b in zip(precision, X1.T, X2.T, strict=True)]
        return functools.reduce(operator.add, terms)
    A, B = centred(X1, X2)
    norms = (A**2 @ precision)[:, None] + B**2 @ precision
    distance = norms - 2 * (A * precision) @ B.T
    return jnp.where(distance < 2e-15 * norms, 0.0, distance)


@functools.partial(squared_distance.defjvp, symbolic_zeros=True)
def _squared_distance_jvp(primals: Any, tangents: Any) -> Any:
    X1, X2, precision = primals
    dA, dB, dp = (jnp.zeros(t.shape) if isinstance(t, SymbolicZero) else t for t in tangents)
    A, B = centred(X1, X2)
    rows = jnp.sum(A * (dp * A + 2 * precision * dA), axis=1, keepdims=True)
    left = jnp.hstack([rows, -2 * (dp * A + precision * dA), jnp.broadcast_to(dp, A.shape)])
    tangent = left @ jnp.hstack([jnp.ones((len(B), 1)), B, B**2]).T
    if not isinstance(tangents[1], SymbolicZero):
        dB = 2 * precision * dB
        right = jnp.hstack([jnp.sum(B * dB, axis=1, keepdims=True), -dB])
        tangent += jnp.hstack([jnp.ones((len(A), 1)), A]) @ right.T
    return squared_distance(*primals), tangent


def centred(X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> tuple[Array, Array]:
    centre = jax.lax.stop_gradient(jnp.mean(X1, axis=0))
    return X1 - centre, X2 - centre
