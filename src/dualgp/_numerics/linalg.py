"""A Cholesky factor with its inverse, and products that skip a matrix's known zeros.

Every array has a leading latent axis, and an axis of length one broadcasts. XLA on the CPU copies
an array to transpose it, which costs a quarter of an M x M product, so factors are kept the way
LAPACK returns them and `matmul_transposed` stands in for `a @ b.mT`.
"""

import itertools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

_SMALLEST_PANEL = 192  # Thinner products lose more to copying than they save in arithmetic.
_MOST_PANELS = 4
_MOST_UNROLLED = 32


class Cholesky(eqx.Module):
    """The factorised matrix is `lower @ upper`. The inverse of `upper` is `inverse_upper`.

    With the inverse at hand every later step is a matrix product, which XLA runs on all cores.
    """

    upper: Float[Array, "K M M"]
    inverse_upper: Float[Array, "K _ _"]

    @property
    def lower(self) -> Float[Array, "K M M"]:
        return self.upper.mT

    @property
    def inverse(self) -> Float[Array, "K M M"]:
        """The inverse of `lower`."""
        return self.inverse_upper.mT

    def inverse_of_product(self) -> Float[Array, "K M M"]:
        """The inverse of the factorised matrix. Only the triangles' own entries are multiplied."""
        panels, root = _panels(self.upper.shape[-1]), self.inverse_upper
        strips = [
            matmul_transposed(root[:, p, p.start :], root[:, : p.stop, p.start :]) for p in panels
        ]
        return _from_lower_strips(strips, panels)

    def solve(self, right: Float[Array, "L M N"]) -> Float[Array, "L M N"]:
        """`inverse @ right`, refined once to the accuracy of a triangular solve."""
        return _refined(self.lower, self.inverse, right)

    def solve_upper(self, right: Float[Array, "L M N"]) -> Float[Array, "L M N"]:
        return _refined(self.upper, self.inverse_upper, right)


def substitute(
    upper: Float[Array, "L M M"], right: Float[Array, "L M N"], transpose: bool
) -> Array:
    """A true solve with `upper` or its transpose, for a factor too ill-conditioned to invert."""

    def solve(upper: Array, right: Array) -> Array:
        # LAPACK is column-major, so these transposes are free.
        return lax.linalg.triangular_solve(upper.T, right.T, lower=True, transpose_a=transpose).T

    if len(upper) == 1:
        return solve(upper[0], right[0])[None]
    return lax.map(lambda pair: solve(*pair), (upper, right))


def _refined(matrix: Array, inverse: Array, right: Array) -> Array:
    rough = matmul(inverse, right)
    return rough + matmul(inverse, right - matmul(matrix, rough))


def one_at_a_time(function: Callable) -> Callable:
    """Map a LAPACK routine over the latent axis, and over a user's `vmap`, in sequence.

    A batched call waits on XLA's thread pool from inside it, and two at once deadlock two cores.
    """
    single = jax.custom_batching.sequential_vmap(function)

    @jax.jit
    def mapped(matrices: Array) -> PyTree:
        if len(matrices) == 1:
            return jax.tree.map(lambda result: result[None], single(matrices[0]))
        return lax.map(single, matrices)

    return mapped


def _invert(lower: Float[Array, "M M"]) -> Float[Array, "M M"]:
    # From `inverse @ lower = I`, which is what makes a product with it nearly as good as a solve.
    return lax.linalg.triangular_solve(lower, jnp.eye(len(lower)), left_side=False, lower=True)


def _factorise(matrix: Float[Array, "M M"]) -> tuple[Array, Array]:
    # LAPACK is column-major, so these transposes are free. The primitive leaves the triangle that
    # the solve ignores unmasked, which saves a pass whenever only the inverse is wanted.
    lower = lax.linalg.cholesky_p.bind(matrix.T)
    return jnp.where(np.tri(len(matrix), dtype=bool).T, lower.T, 0.0), _inverse_transpose(lower)


def _inverse_transpose(lower: Float[Array, "M M"]) -> Float[Array, "M M"]:
    """By halves when large: a solve against the identity does three times the work, on one core."""
    half = len(lower) // 2
    if half < _SMALLEST_PANEL:
        return _invert(lower).T
    blocks = _inverse_transpose(lower[:half, :half]), _inverse_transpose(lower[half:, half:])
    # Or XLA folds these transposes into the products, which then take a slower route.
    first, second, side = lax.optimization_barrier((*blocks, lower[half:, :half].T))
    left = -upper_matmul(first[None], side[None])[0]
    corner = jnp.hstack([left[:, : p.stop] @ second[: p.stop, p] for p in _panels(len(second))])
    return jnp.block([[first, corner], [jnp.zeros(corner.shape[::-1]), second]])


_factorise_each, _invert_each = one_at_a_time(_factorise), one_at_a_time(_invert)


@jax.custom_jvp
def cholesky(matrices: Float[Array, "K M M"]) -> Cholesky:
    """Factorise symmetric matrices. One that is not positive definite gives NaN."""
    return Cholesky(*_factorise_each(matrices))


@cholesky.defjvp
def _cholesky_jvp(primals: tuple, tangents: tuple) -> tuple[Cholesky, Cholesky]:
    factor = cholesky(*primals)
    half = lower_half(factor.inverse @ symmetrise(*tangents) @ factor.inverse_upper)
    inverse_upper = -matmul_transposed(factor.inverse_upper, half)
    return factor, Cholesky(half.mT @ factor.upper, inverse_upper)


@jax.custom_jvp
def invert_lower(lower: Float[Array, "K M M"]) -> Float[Array, "K M M"]:
    return _invert_each(lower)


invert_lower.defjvps(lambda tangent, inverse, _: -inverse @ tangent @ inverse)


def lower_half(matrix: Float[Array, "K M M"]) -> Float[Array, "K M M"]:
    """The lower triangle, with half of the diagonal."""
    size = matrix.shape[-1]
    # A constant, because LLVM can hang on a mask computed beside a transpose.
    return matrix * (2 * np.tri(size, dtype=np.int8) - np.eye(size, dtype=np.int8))[None] / 2


def symmetrise(matrix: Float[Array, "K M M"]) -> Float[Array, "K M M"]:
    return (matrix + matrix.mT) / 2


def matmul(left: Float[Array, "_ P M"], right: Float[Array, "_ M N"]) -> Float[Array, "_ P N"]:
    return _contract(left, right, 0)


def matmul_transposed(
    left: Float[Array, "_ P M"], right: Float[Array, "_ N M"]
) -> Float[Array, "_ P N"]:
    """`left @ right.mT`."""
    return _contract(left, right, 1)


def transposed_matmul(
    left: Float[Array, "_ M P"], right: Float[Array, "_ M N"]
) -> Float[Array, "_ P N"]:
    """`left.mT @ right`. XLA is five times slower if it folds this transpose into the product."""
    return matmul(lax.optimization_barrier(left.mT), right)


def _contract(left: Array, right: Array, axis: int) -> Array:
    if len(right) == 1:
        return lax.dot_general(left, right[0], (((2,), (axis,)), ((), ())))
    left = jnp.broadcast_to(left, (len(right), *left.shape[1:]))
    return lax.dot_general(left, right, (((2,), (axis + 1,)), ((0,), (0,))))


def matvec(matrix: Float[Array, "_ N M"], vector: Float[Array, "_ M"]) -> Float[Array, "_ N"]:
    if len(matrix) == 1:
        return matmul_transposed(vector[None], matrix)[0]
    return matmul_transposed(vector[:, None], matrix)[:, 0]


def vecmat(vector: Float[Array, "_ M"], matrix: Float[Array, "_ M N"]) -> Float[Array, "_ N"]:
    return matmul(vector[:, None], matrix)[:, 0]


def outer(left: Float[Array, "_ M"], right: Float[Array, "_ N"]) -> Float[Array, "_ M N"]:
    return left[:, :, None] * right[:, None, :]


def sum_to(array: Array, count: int) -> Array:
    """Undo broadcasting along the latent axis: sum it unless it already has `count` entries."""
    if len(array) == count:
        return array
    # Written out, the sum fuses with what made its terms. A reduction would store them all first.
    return sum(array[1:], array[0])[None] if len(array) <= _MOST_UNROLLED else array.sum(0)[None]


def _panels(size: int) -> list[slice]:
    count = max(1, min(_MOST_PANELS, size // _SMALLEST_PANEL))
    edges = itertools.pairwise(size * index // count for index in range(count + 1))
    return list(itertools.starmap(slice, edges))


def lower_matmul(
    lower: Float[Array, "_ M M"], right: Float[Array, "_ M N"]
) -> Float[Array, "_ M N"]:
    """`lower @ right` for a lower-triangular `lower`."""
    strips = [matmul(lower[:, p, : p.stop], right[:, : p.stop]) for p in _panels(lower.shape[-1])]
    return jnp.concatenate(strips, axis=-2)


def upper_matmul(
    upper: Float[Array, "_ M M"], right: Float[Array, "_ M N"]
) -> Float[Array, "_ M N"]:
    """`upper @ right` for an upper-triangular `upper`."""
    strips = [matmul(upper[:, p, p.start :], right[:, p.start :]) for p in _panels(upper.shape[-1])]
    return jnp.concatenate(strips, axis=-2)


def symmetric_matmul(
    left: Float[Array, "_ M N"], right: Float[Array, "_ M N"]
) -> Float[Array, "_ M M"]:
    """`left @ right.mT`, where that is known to be symmetric: one triangle is computed."""
    panels = _panels(left.shape[-2])
    strips = [matmul_transposed(left[:, p], right[:, : p.stop]) for p in panels]
    return _from_lower_strips(strips, panels)


def _from_lower_strips(strips: list[Array], panels: list[slice]) -> Array:
    rows = [
        jnp.concatenate([strips[i], *(below[:, :, p].mT for below in strips[i + 1 :])], axis=-1)
        for i, p in enumerate(panels)
    ]
    return jnp.concatenate(rows, axis=-2)
