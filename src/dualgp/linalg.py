"""A Cholesky factor with its inverse, and products that skip a matrix's known zeros.

Every array has a leading latent axis, and an axis of length one broadcasts.
"""

import itertools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

_SMALLEST_PANEL = 128  # Thinner products lose more to copying than they save in arithmetic.
_MOST_PANELS = 4


class Cholesky(eqx.Module):
    """`lower @ lower.mT` is the factorised matrix, and `inverse` is the inverse of `lower`.

    With the inverse at hand every later step is a matrix product, which XLA runs on all cores.
    """

    lower: Float[Array, "K M M"]
    inverse: Float[Array, "K M M"]

    def solve(self, right: Float[Array, "L M N"]) -> Float[Array, "L M N"]:
        """`inverse @ right`, refined once to the accuracy of a triangular solve."""
        return _refined(self.lower, self.inverse, right)

    def solve_transposed(self, right: Float[Array, "L M N"]) -> Float[Array, "L M N"]:
        return _refined(self.lower.mT, self.inverse.mT, right)


def _refined(matrix: Array, inverse: Array, right: Array) -> Array:
    rough = inverse @ right
    return rough + inverse @ (right - matrix @ rough)


def _one_at_a_time(function: Callable) -> Callable:
    """Map a LAPACK routine over the latent axis, and over a user's `vmap`, in sequence.

    A batched call waits on XLA's thread pool from inside it, and two at once deadlock two cores.
    """
    single = jax.custom_batching.sequential_vmap(function)

    @jax.jit
    def mapped(matrices: Array) -> Any:
        if len(matrices) == 1:
            return jax.tree.map(lambda result: result[None], single(matrices[0]))
        return lax.map(single, matrices)

    return mapped


def _invert(lower: Float[Array, "M M"]) -> Float[Array, "M M"]:
    return lax.linalg.triangular_solve(lower, jnp.eye(len(lower)), left_side=True, lower=True)


def _factorise(matrix: Float[Array, "M M"]) -> tuple[Array, Array]:
    # LAPACK is column-major: the transpose of a symmetric matrix reaches it without a copy.
    lower = lax.linalg.cholesky(matrix.T, symmetrize_input=False)
    return lower, _invert(lower)


_factorise_each, _invert_each = _one_at_a_time(_factorise), _one_at_a_time(_invert)


@jax.custom_jvp
def cholesky(matrices: Float[Array, "K M M"]) -> Cholesky:
    """Factorise symmetric matrices. One that is not positive definite gives NaN."""
    return Cholesky(*_factorise_each(matrices))


@cholesky.defjvp
def _cholesky_jvp(primals: tuple, tangents: tuple) -> tuple[Cholesky, Cholesky]:
    factor = cholesky(*primals)
    half = lower_half(factor.inverse @ symmetrise(*tangents) @ factor.inverse.mT)
    return factor, Cholesky(factor.lower @ half, -half @ factor.inverse)


@jax.custom_jvp
def invert_lower(lower: Float[Array, "K M M"]) -> Float[Array, "K M M"]:
    return _invert_each(lower)


invert_lower.defjvps(lambda tangent, inverse, _: -inverse @ tangent @ inverse)


def lower_half(matrix: Float[Array, "K M M"]) -> Float[Array, "K M M"]:
    """The lower triangle, with half of the diagonal."""
    size = matrix.shape[-1]
    # A constant, because LLVM can hang on a mask computed beside a transpose.
    return matrix * (2 * np.tri(size, dtype=np.int8) - np.eye(size, dtype=np.int8)) / 2


def symmetrise(matrix: Float[Array, "K M M"]) -> Float[Array, "K M M"]:
    return (matrix + matrix.mT) / 2


def matvec(matrix: Float[Array, "_ N M"], vector: Float[Array, "_ M"]) -> Float[Array, "_ N"]:
    return (matrix @ vector[..., None])[..., 0]


def vecmat(vector: Float[Array, "_ M"], matrix: Float[Array, "_ M N"]) -> Float[Array, "_ N"]:
    return (vector[:, None] @ matrix)[:, 0]


def outer(left: Float[Array, "_ M"], right: Float[Array, "_ N"]) -> Float[Array, "_ M N"]:
    return left[:, :, None] * right[:, None, :]


def sum_to(array: Array, count: int) -> Array:
    """Undo broadcasting along the latent axis: sum it unless it already has `count` entries."""
    return array if len(array) == count else array.sum(0, keepdims=True)


def _panels(size: int) -> list[tuple[int, int]]:
    count = max(1, min(_MOST_PANELS, size // _SMALLEST_PANEL))
    return list(itertools.pairwise(size * index // count for index in range(count + 1)))


def lower_matmul(
    lower: Float[Array, "_ M M"], right: Float[Array, "_ M N"]
) -> Float[Array, "_ M N"]:
    """`lower @ right` for a lower-triangular `lower`."""
    panels = _panels(lower.shape[-1])
    return jnp.concatenate([lower[:, a:b, :b] @ right[:, :b] for a, b in panels], axis=-2)


def upper_matmul(
    upper: Float[Array, "_ M M"], right: Float[Array, "_ M N"]
) -> Float[Array, "_ M N"]:
    """`upper @ right` for an upper-triangular `upper`."""
    panels = _panels(upper.shape[-1])
    return jnp.concatenate([upper[:, a:b, a:] @ right[:, a:] for a, b in panels], axis=-2)


def symmetric_matmul(
    left: Float[Array, "_ M N"], right: Float[Array, "_ M N"]
) -> Float[Array, "_ M M"]:
    """`left @ right.mT`, where that is known to be symmetric: one triangle is computed."""
    size = left.shape[-2]
    panels = _panels(size)
    if len(panels) == 1:
        return left @ right.mT
    strips = []
    for a, b in panels:
        strip = (left[:, a:b] @ right[:, :b].mT) * np.where(np.arange(b) < a, 1.0, 0.5)
        strips.append(jnp.pad(strip, ((0, 0), (0, 0), (0, size - b))))
    half = jnp.concatenate(strips, axis=-2)
    return half + half.mT
