"""The posterior of what is linear in the latent function: its summands, and its slopes."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from dualgp._data.row_maps import RowMap
from dualgp._data.row_sums import Rows
from dualgp._numerics.arrays import ArrayLike, is_traced, spread_over
from dualgp._numerics.frames import Names
from dualgp._numerics.jit import compiled
from dualgp._sparse.basis import AbstractFunctional, Basis, SparseModel
from dualgp._sparse.posterior import Posterior
from dualgp.gps import Prior
from dualgp.kernels.base import summands
from dualgp.kernels.columns import discrete_columns
from dualgp.prediction.samples import at_inputs, latents_last, per_call

_STEPS = 4.0 ** np.arange(-30, 31)
_LEAST_CHANGE = 1e-10  # Of the variance: well above rounding, and well within any smooth stretch.
_NO_SLOPE = (
    "gradients needs a kernel whose functions have a derivative, but this one has none{}. Matern12 "
    "and White are too rough: use Matern32 or a smoother kernel. A kernel of your own must have "
    "a finite second derivative where its two rows are equal."
)


class Summands(AbstractFunctional):
    """The functions that add up to the whole, less its prior mean."""

    def cross(self, prior: Prior, Z: Array, X: Array) -> Array:
        return jnp.stack([part.cross(Z, X) for part in _parts(prior)], axis=-1)

    def moments(self, prior: Prior, X: Array) -> tuple[Array, Array]:
        variance = jnp.stack([part.variance(X) for part in _parts(prior)], axis=-1)
        return jnp.zeros_like(variance), variance


def _parts(prior: Prior) -> list[Prior]:
    each = [summands(kernel) for kernel in prior.kernels]
    if len(set(counts := [len(own) for own in each])) > 1:
        raise ValueError(
            f"components needs each latent function's kernel to have as many summands, but they "
            f"have {counts}."
        )
    return [prior._replace(kernel=kernels) for kernels in zip(*each, strict=True)]


class Slopes(AbstractFunctional):
    """The derivative along each column."""

    def cross(self, prior: Prior, Z: Array, X: Array) -> Array:
        return _for_each_axis(lambda axis: _slope(lambda X: prior.cross(Z, X), X, axis), X)

    def moments(self, prior: Prior, X: Array) -> tuple[Array, Array]:
        def variance(x: Array, axis: Array) -> Array:
            return _slope(lambda a: _slope(lambda b: prior.cross(a, b), x, axis), x, axis)[:, 0, 0]

        by_row = jax.vmap(variance, (0, None), 1)
        mean = _for_each_axis(lambda axis: _slope(prior.mean, X, axis), X)
        return mean, _for_each_axis(lambda axis: by_row(X[:, None], axis), X)


def _slope(function: Callable, X: Array, axis: Array) -> Array:
    """Every row moves at once, since each entry of the result depends on one row alone."""
    return jax.jvp(lambda X: function(X), (X,), (jnp.broadcast_to(axis, X.shape),))[1]


def _for_each_axis(function: Callable, X: Array) -> Array:
    return jax.vmap(function, out_axes=-1)(jnp.eye(X.shape[1]))


def components(basis: Basis, posterior: Posterior, names: Names, X: ArrayLike) -> tuple:
    state = basis, posterior, Summands(), len(_parts(basis.sparse.prior))
    return _mapped(_each_summand, state, names)(X)


def gradients(basis: Basis, posterior: Posterior, names: Names, X: ArrayLike) -> tuple:
    posterior = _requiring_slopes(basis.sparse, posterior, names)
    return _mapped(_marginals, (basis, posterior, Slopes(), basis.sparse.Z.shape[1]), names)(X)


def _mapped(function: Callable, state: tuple, names: Names) -> Callable:
    """`state` is the basis, the posterior, the functional, and how many quantities that has."""
    basis, _, _, count = state
    chunk = max(1, basis.chunk // (1 + count // (1 + basis.num_neighbours)))
    return at_inputs(RowMap(function, state, chunk, per_call=per_call(basis, chunk)), basis, names)


def _marginals(state: tuple, X: Array, near: Array | None = None) -> tuple[Array, ...]:
    basis, posterior, functional, count = state
    moments = posterior.marginals(basis.project_functional(functional, Rows.at(X).with_state(near)))
    shape = len(moments.mean), len(X), count
    return tuple(latents_last(part.reshape(shape)) for part in (moments.mean, moments.variance))


def _each_summand(state: tuple, X: Array, near: Array | None = None) -> tuple:
    return tuple(
        zip(*(jnp.unstack(part, axis=1) for part in _marginals(state, X, near)), strict=True)
    )


def _requiring_slopes(sparse: SparseModel, posterior: Posterior, names: Names) -> Posterior:
    """`posterior`, with an error attached if the check must wait until a trace runs."""
    if is_traced(sparse):
        return eqx.error_if(posterior, ~_has_slopes(sparse).all(), _NO_SLOPE.format(""))
    with jax.core.eval_context():
        rough = np.flatnonzero(~np.asarray(_has_slopes(sparse))).tolist()
    if rough:
        column = rough[0] if names is None else names[rough[0]]
        raise ValueError(_NO_SLOPE.format(f" along column {column!r}"))
    return posterior


@compiled
def _has_slopes(sparse: SparseModel) -> Bool[Array, " D"]:
    """Whether the variance of a short step along each column is what autodiff says it is."""
    prior, rows = sparse.prior, sparse.Z[spread_over(len(sparse.Z), 4)]

    def along(x: Array, axis: Array, expected: Array) -> Array:
        moved, variance = x + _STEPS[:, None] * axis, prior.variance(x[None])
        changes = variance + prior.variance(moved) - 2 * prior.cross(x[None], moved)[:, 0]
        is_seen = changes > _LEAST_CHANGE * variance
        ratios = expected[:, None] * ((moved - x) @ axis) ** 2 / changes
        ratio = jnp.take_along_axis(ratios, is_seen.argmax(1)[:, None], axis=1)[:, 0]
        return ~is_seen.any(1) | (jnp.abs(ratio - 1) < 0.5)

    def at_some_row(column: tuple) -> Array:
        """A kernel with a derivative can still be flat at one row, as a ReLU network is."""
        return jax.vmap(along, (0, None, 0))(rows, *column).any(0).all()

    width = rows.shape[1]
    found = jax.lax.map(at_some_row, (jnp.eye(width), Slopes().moments(prior, rows)[1].T))
    return found | np.isin(np.arange(width), discrete_columns(prior.kernels, width))
