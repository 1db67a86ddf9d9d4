"""Each row given its neighbours and the inducing values (Vecchia, 1988; Gyger et al., 2025).

A *block* is a row's `K` neighbours and then the row itself. With `C` their noisy covariance given
`v`, the filter `u = [-C_nn⁻¹ C_ni, 1]` leaves `r = u'(target - μ)` independent of the neighbours,
with mean `w'v` and variance `d`. So the rows tie to `v` as they do in the dual family.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from dualgp._data.row_sums import Rows, sum_rows
from dualgp._local.observations import Observations, noisy, observe, remainders
from dualgp._numerics.linalg import cholesky, matmul, matmul_transposed, sum_to, transposed_matmul
from dualgp._numerics.small_factors import inverse_factors, last_of_inverse
from dualgp._sparse.basis import Basis, SparseModel
from dualgp._sparse.sites import Sites

_CHUNK_ENTRIES = 2**18  # 2 MB of whitened features: the few such arrays of a pass stay in cache.
_MOST_FEATURES = 2**23


class Blocks(eqx.Module):
    """Blocks of `n = K + 1` rows, each row multiplied by its `root` precision."""

    gram: Float[Array, "L B n n"]
    whitened: Float[Array, "L B n M"]
    residual: Float[Array, "L B n"]

    @staticmethod
    def of(
        basis: Basis, X: Float[Array, "B n D"], seen: Observations, whitened: Array | None = None
    ) -> "Blocks":
        """`whitened` are the rows' `features`, if they are at hand."""
        prior, Z, flat = basis.sparse.prior, basis.sparse.Z, X.reshape(-1, X.shape[-1])
        target, root = jnp.moveaxis(seen.target, -1, 0), jnp.moveaxis(seen.root, -1, 0)
        whitened = _whitened(basis, flat) if whitened is None else whitened
        return Blocks(
            # Whitening loses more digits than a plain sum of this many terms would.
            noisy(jax.vmap(prior.gram, out_axes=1)(X), root, 16 * (X.shape[1] + len(Z))),
            root[..., None] * whitened.reshape(-1, *X.shape[:2], len(Z)),
            root * (target - prior.mean(flat).reshape(-1, *X.shape[:2])),
        )

    def _covariances(self) -> Float[Array, "_ n n"]:
        matrix = self.gram - jnp.einsum("lbim,lbjm->lbij", self.whitened, self.whitened)
        return matrix.reshape(-1, *matrix.shape[2:])

    def whitener(self) -> Float[Array, "L B n n"]:
        """The inverse of the upper Cholesky factor of `C`."""
        return inverse_factors(self._covariances()).reshape(self.gram.shape)

    def filtered(self, whitener: Float[Array, "L B n n"] | None = None) -> "Filtered":
        last = last_of_inverse(self._covariances()) if whitener is None else whitener[..., -1]
        last = last.reshape(self.residual.shape)
        scale = last[..., -1]
        u = last / scale[..., None]
        w = jnp.sum(u[..., None] * self.whitened, axis=-2)
        return Filtered(u, w, jnp.sum(u * self.residual, axis=-1), scale**-2)


class Filtered(eqx.Module):
    u: Float[Array, "L B n"]
    w: Float[Array, "L B M"]
    r: Float[Array, "L B"]
    d: Float[Array, "L B"]


def _cross(basis: Basis, X: Float[Array, "N D"]) -> Float[Array, "L N M"]:
    """The inducing inputs are placed, not trained, and a derivative in them is slow."""
    return basis.sparse.prior.cross(X, jax.lax.stop_gradient(basis.sparse.Z))


def _whitened(basis: Basis, X: Float[Array, "N D"]) -> Float[Array, "L N M"]:
    return _cross(basis, X) @ basis.factor.inverse_upper


def _are_shared(basis: Basis, X: Float[Array, "N D"], index: Array) -> bool:
    """Whether the blocks at `index` would compute each row many times, and there is room not to."""
    entries = len(X) * basis.factor.upper.size // len(basis.sparse.Z)
    return 3 * len(X) < index.size and entries <= _MOST_FEATURES


def features(basis: Basis, X: Float[Array, "N D"], index: Array) -> Float[Array, "L N M"] | None:
    """Every row's, if they are worth keeping for the blocks at `index`."""
    return _whitened(basis, X) if _are_shared(basis, X, index) else None


def features_at(features: Float[Array, "L N M"] | None, index: Array) -> Array | None:
    return None if features is None else features[:, index]


def chunk_size(num_neighbours: int, sparse: SparseModel) -> int:
    size = num_neighbours + 1
    return max(8, _CHUNK_ENTRIES // (sparse.num_latents * size * max(size, len(sparse.Z))))


def factorise(sparse: SparseModel) -> Basis:
    """With no inducing inputs, one that explains nothing stands in, so that no array is empty."""
    Z = sparse.Z if len(sparse.Z) else jnp.zeros((1, sparse.Z.shape[1]))
    # What jitter hides is kept among the neighbours, so it need not follow the noise.
    factor = cholesky(sparse.prior.jittered_gram(jax.lax.stop_gradient(Z)))
    factor = factor if len(sparse.Z) else jax.tree.map(jnp.zeros_like, factor)
    return Basis(SparseModel(sparse.model, Z), factor)


def gather(seen: Observations, index: Int[Array, "B n"]) -> Observations:
    """A neighbour that is missing, as -1, is a row that says nothing."""
    return Observations(seen.target[index], seen.root[index] * (index >= 0)[..., None])


def over_blocks(visit: PyTree, basis: Basis, index: Array, weight: Array, *state: Array) -> tuple:
    """`sum_rows`, with `visit(weight, index, *state)` on chunks of the blocks."""
    rows = Rows(jnp.empty((len(index), 0)), None, weight, state=(index, *state))
    chunk = chunk_size(index.shape[1] - 1, basis.sparse)
    return sum_rows(lambda rows: visit(rows.weight, *rows.state), rows, chunk)


def tie(
    basis: Basis,
    X: Array,
    seen: Observations,
    index: Array,
    weight: Array,
    known: Array | None,
    *,
    errors_at: Array | None = None,
    keep_whiteners: bool = False,
) -> tuple[tuple[Array, Sites], PyTree]:
    """The blocks' log density at `v = 0`, and their sites on `v`.

    `known` is what `features` gave. For each block it can also give its whitener, or its squared
    error at `v = errors_at` and its `d`.
    """

    def visit(weight: Array, index: Array) -> tuple:
        blocks = Blocks.of(basis, X[index], gather(seen, index), features_at(known, index))
        whitener = blocks.whitener() if keep_whiteners else None
        rows = blocks.filtered(whitener)
        pulled = rows.w * (weight / rows.d)[..., None]
        sites = Sites(
            jnp.sum(pulled * rows.r[..., None], axis=1), transposed_matmul(pulled, rows.w)
        )
        value = -jnp.sum(weight * (jnp.log(rows.d) + rows.r**2 / rows.d)) / 2
        if whitener is not None:
            return (value, sites), whitener.swapaxes(0, 1)
        if errors_at is None:
            return (value, sites), None
        errors = rows.r - jnp.sum(rows.w * errors_at[:, None], axis=-1)
        return (value, sites), (jnp.sum(errors**2 / rows.d, axis=0), rows.d[0])

    return over_blocks(visit, basis, index, weight)


def evidence(sparse: SparseModel, rows: Rows, index: Array, weight: Array) -> Float[Array, ""]:
    """As `dense.evidence`, from the blocks at `index`, each counted `weight` times."""
    return _evidence(factorise(sparse), rows, index, weight, None)[0]


def _own_remainders(basis: Basis, rows: Rows, index: Array, weight: Array) -> Array:
    own = jax.tree.map(lambda array: array[index[:, -1]], rows)
    return weight @ remainders(basis.sparse.likelihood, own)


def _evidence(basis: Basis, rows: Rows, index: Array, weight: Array, known: Array | None) -> tuple:
    seen = observe(basis.sparse.likelihood, rows)
    (value, sites), whiteners = tie(basis, rows.X, seen, index, weight, known, keep_whiteners=True)
    value += sites.log_normaliser() + _own_remainders(basis, rows, index, weight)
    return value, sites.posterior(), whiteners


def evidence_and_gradient(sparse: SparseModel, rows: Rows, index: Array, weight: Array) -> tuple:
    """`evidence`, its gradient and the mean of `v`. Autodiff sees no block's factorisation.

    A block's gradient in its features has rank two, so those are not whitened again either: only a
    few vectors are.
    """

    def shared(sparse: SparseModel) -> tuple:
        basis = factorise(sparse)
        return basis, _cross(basis, rows.X) if _are_shared(basis, rows.X, index) else None

    (basis, known), pull_shared = eqx.filter_vjp(shared, sparse)
    inverse = basis.factor.inverse_upper
    whitened = None if known is None else known @ inverse
    value, posterior, whiteners = _evidence(basis, rows, index, weight, whitened)
    mean, covariance = posterior.mean[:, None], posterior.covariance

    def visit(weight: Array, index: Array, whitener: Array) -> tuple:
        def blocks_of(basis: Basis, cross: Array | None) -> Blocks:
            members = jax.tree.map(lambda array: array[index.ravel()], rows)
            seen = observe(basis.sparse.likelihood, members)
            target, root = (part.reshape(*index.shape, -1) for part in (seen.target, seen.root))
            seen = Observations(target, root * (index >= 0)[..., None])
            cross = _cross(basis, members.X) if cross is None else cross
            return Blocks.of(basis, rows.X[index], seen, cross)

        blocks, pull = eqx.filter_vjp(blocks_of, basis, features_at(known, index))
        whitener, cross = whitener.swapaxes(0, 1), blocks.whitened
        own = blocks.filtered(whitener)
        u, w, d = own.u, matmul(own.w, inverse), own.d[..., None]
        error, spread = own.r[..., None] - jnp.sum(w * mean, -1, keepdims=True), w @ covariance
        misfit, h = error**2 + jnp.sum(spread * w, -1, keepdims=True), spread - error * mean
        right = jnp.sum(cross * matmul_transposed(h, inverse)[:, :, None], axis=-1)
        right += error * blocks.residual
        # Without its last column, the whitener is that of the neighbours alone.
        half = jnp.sum(whitener * right[..., None], axis=-2).at[..., -1].set(0.0)
        z = jnp.sum(whitener * half[:, :, None], axis=-1)
        share = weight[:, None] / d
        t = share * ((misfit / d - 1) * u / 2 + z)
        t_cross = jnp.sum(t[..., None] * cross, axis=-2)
        along = matmul(t_cross, inverse) + share * h
        by_u, by_t = (matmul_transposed(part, inverse)[:, :, None] for part in (along, w))
        by_cross = -u[..., None] * by_u - t[..., None] * by_t
        by_blocks = Blocks(u[..., None] * t[:, :, None], by_cross, -share * error * u)
        by_basis, by_own = pull(by_blocks)
        by_inverse = transposed_matmul(jnp.hstack([own.w, t_cross]), -jnp.hstack([along, w]))
        by_basis = eqx.tree_at(
            lambda basis: basis.factor.inverse_upper, by_basis, sum_to(by_inverse, len(inverse))
        )
        by_known = None if known is None else jnp.zeros_like(known).at[:, index].add(by_own)
        return (by_basis, by_known), None

    gradient, by_known = over_blocks(visit, basis, index, weight, whiteners)[0]
    rest = eqx.filter_grad(_own_remainders)(basis, rows, index, weight)
    return value, pull_shared((jax.tree.map(jnp.add, gradient, rest), by_known))[0], posterior.mean
