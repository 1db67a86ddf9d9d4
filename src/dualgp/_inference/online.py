"""Absorb new rows into a fitted model, without the rows that it has already seen.

The old rows live on in the sites (Chang, Verma, John, Solin and Khan, 2023; Bui, Nguyen and
Turner, 2017), so the new rows' sites are added to them.
"""

import warnings
from collections.abc import Callable, Iterator
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Bool, Float, PyTree
from paramax import AbstractUnwrappable

from dualgp._data.dataset import Dataset
from dualgp._data.row_sums import Rows
from dualgp._data.tables import spans
from dualgp._inference.solvers import ascend
from dualgp._numerics.arrays import (
    ArrayLike,
    bucket_size,
    check_inputs,
    is_traced,
    is_tracing,
)
from dualgp._numerics.jit import compiled
from dualgp._sparse.basis import Basis, Design
from dualgp._sparse.posterior import Posterior
from dualgp._sparse.sites import Sites
from dualgp._sparse.terms import elbo_sites
from dualgp.objectives.bounds import check_model_and_data
from dualgp.outputs import CorrelatedOutputs
from dualgp.parameters import Real, is_wrapper
from dualgp.variational_families.base import AbstractVariationalFamily
from dualgp.variational_families.dual import HoldSites

_TOLERANCE = 1e-12  # In nats, as is the next.
_NOTICEABLE = 1e-3
_MOST_STEPS = 1000
_BLOCK_ROWS = 2**16


def update[Family: AbstractVariationalFamily | CorrelatedOutputs](
    q: Family, new_data: Dataset, *, inducing_inputs: ArrayLike | AbstractUnwrappable | None = None
) -> Family:
    """A copy of `q` that has also seen `new_data`, with the same hyperparameters.

    This is exact for Gaussian noise. For other likelihoods `q` acts as the prior of the new rows,
    and the earlier rows keep the sites that they had.

    Args:
        q: Any variational family, or correlated outputs that were fitted with inducing inputs.
        new_data: Rows that `q` has not seen. Each counts as its weight, whatever `n_total` says.
        inducing_inputs: Any number of inducing inputs to move to first. Nothing is lost if they
            include the old ones.

    Example:
        >>> import jax, dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> model = gp.gps.Prior(gp.kernels.RBF()) * gp.likelihoods.Gaussian(1.0)
        >>> q = gp.variational_families.DualVariationalGaussian(model, [0.0])
        >>> for y in (2.0, 4.0):
        ...     q = gp.update(q, gp.Dataset([0.0], [y]))
        >>> print(q.marginals([0.0])[0].round(3))
        [2.]
    """
    if isinstance(q, CorrelatedOutputs):
        Z = None if inducing_inputs is None else q.stacking.inputs(paramax.unwrap(inducing_inputs))
        stacked = _updated(q._fitted(), q.stacking.dataset(new_data, "new_data"), Z)
        return cast(Family, q._replace(stacked=stacked))
    return cast(Family, _updated(q, new_data, inducing_inputs))


def _updated(q: PyTree, new_data: Dataset, inducing_inputs: PyTree) -> AbstractVariationalFamily:
    check_model_and_data(q, new_data, "new_data")
    if not is_tracing():  # Or q may be a loop's carry, whose structure must not change.
        q = q.for_data(new_data)
    moved_to = None if inducing_inputs is None else _wrap_like(q, inducing_inputs)
    for block in _blocks(new_data, q.likelihood.is_gaussian):
        q, remaining = _update(q, block, moved_to)
        moved_to = None
        _check_converged(remaining)
    return q


def _wrap_like(q: AbstractVariationalFamily, value: ArrayLike | AbstractUnwrappable) -> PyTree:
    """The new inducing inputs in the old ones' wrapper, so that frozen ones stay frozen."""
    new = q.checked_inducing_inputs(value)
    check_inputs("inducing_inputs", paramax.unwrap(new), q.num_columns)

    def refilled(node: PyTree) -> PyTree:
        if not is_wrapper(node):
            return new
        if not isinstance(node, Real | paramax.NonTrainable):
            raise ValueError(
                "inducing_inputs must be a constrained parameter, as the model's own are. "
                f"Wrap them in {type(node).__name__} too."
            )
        return jax.tree.map(refilled, node, is_leaf=lambda n: n is not node and is_wrapper(n))

    return new if is_wrapper(new) else refilled(q.inducing_inputs)


def _blocks(data: Dataset, can_split: bool) -> Iterator[Dataset]:
    """`data` with each row counted once, in sizes that are likely to have been compiled."""
    data = data.replace(n_total=np.float64(data.n), is_batch=False)
    if is_traced(data):
        yield data
        return
    host, size = data.on_host(), _BLOCK_ROWS if can_split else data.n
    for span in spans(data.n, size):
        block = host.take(span)
        yield block.replace(n_total=np.float64(block.n)).padded(bucket_size(block.n))


def _check_converged(remaining: Array) -> None:
    if is_traced(remaining):
        return
    if not np.isfinite(float(remaining)):
        raise FloatingPointError(
            "update gave a model that is not finite. Check that q predicts finite values at "
            "new_data.X, and that the likelihood can be evaluated there: a log link overflows "
            "under a very large kernel variance, mean or offset."
        )
    if float(remaining) > _NOTICEABLE:
        warnings.warn(
            f"update stopped {float(remaining):.3g} nats short of convergence. The new rows may "
            "be far from what the model expects: check their units, or refit.",
            RuntimeWarning,
            stacklevel=3,
        )


@compiled
def _update(
    q: AbstractVariationalFamily, data: Dataset, inducing_inputs: PyTree
) -> tuple[PyTree, Array]:
    basis = q.sparse_model().factorise()
    sites = q.sites(basis)
    if inducing_inputs is not None:
        q = eqx.tree_at(lambda q: q.inducing_inputs, q, inducing_inputs)
        old, basis = basis, q.sparse_model().factorise()
        sites = HoldSites().carry(sites, old, basis, _matches(basis.sparse.Z, old.sparse.Z))
    if q.likelihood.is_gaussian:
        sites, remaining = sites + elbo_sites(Design(basis, Rows.of(data)))[1], jnp.zeros(())
    else:
        sites, remaining = _converge((basis, Rows.of(data), sites))
    return q.with_sites(basis, sites), jnp.where(
        jnp.isfinite(sites.vector).all(), remaining, np.nan
    )


def _matches(new: Float[Array, "P D"], old: Float[Array, "M D"]) -> Bool[Array, "P M"]:
    """Equal rows, paired one to one: a row's second copy goes with its second copy."""

    def equal(left: Array, right: Array) -> Array:
        return (left[:, None] == right).all(-1)

    new_copy, old_copy = (jnp.tril(equal(Z, Z)).sum(-1) for Z in (new, old))
    return equal(new, old) & (new_copy[:, None] == old_copy)


class _Step(eqx.Module):
    target: Sites


def _evaluate(design: Design, old: Sites, posterior: Posterior) -> tuple[Array, _Step]:
    """The bound, with `old` standing in for the earlier rows, and the sites that it asks for."""
    value, new = elbo_sites(design, posterior)
    return value + old.expected_log(posterior) - posterior.kl(), _Step(old + new)


@eqx.filter_custom_jvp
def _converge(problem: tuple[Basis, Rows, Sites]) -> tuple[Sites, Array]:
    """The old sites plus the new rows' converged ones, and the nats that a further step gains."""
    basis, rows, old = problem
    design = Design(basis, rows)

    end, remaining = ascend(
        basis, old, lambda _, posterior: _evaluate(design, old, posterior), _TOLERANCE, _MOST_STEPS
    )
    # Under jit nothing can be raised, and the old sites would pass for an answer.
    is_finite = jnp.isfinite(end.bound)
    return jax.tree.map(lambda part: jnp.where(is_finite, part, np.nan), end.sites), remaining


@_converge.def_jvp
def _converge_jvp(primals: tuple, tangents: tuple) -> tuple:
    """Differentiate the fixed point itself, because a loop of unknown length has no adjoint."""
    sites, remaining = _converge(*primals)

    def step(problem: tuple, sites: Sites) -> Sites:
        basis, rows, old = problem
        return _evaluate(Design(basis, rows), old, sites.posterior())[1].target

    _, push = eqx.filter_jvp(lambda problem: step(problem, sites), primals, tangents)
    _, response = jax.linearize(lambda sites: step(primals[0], sites), sites)

    def solve(operator: Callable, right: Sites) -> Sites:
        return jax.scipy.sparse.linalg.gmres(operator, right, tol=1e-10, maxiter=20)[0]

    def unabsorbed(change: Sites) -> Sites:
        return jax.tree.map(jnp.subtract, change, response(change))

    change = jax.lax.custom_linear_solve(unabsorbed, push, solve, solve)
    return (sites, remaining), (change, jnp.zeros(()))
