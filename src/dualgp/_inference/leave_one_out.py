"""What a fitted model says of each training row, had it not seen that row."""

import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array

from dualgp._data.dataset import Dataset
from dualgp._data.row_sums import Rows
from dualgp._local import conditional, dense, neighbours
from dualgp._local.neighbours import LocalBasis
from dualgp._local.observations import without_site
from dualgp._local.search import GroupedSpace
from dualgp._numerics.arrays import is_traced
from dualgp._numerics.jit import compiled
from dualgp._sparse.basis import Basis, Design, Projection
from dualgp._sparse.posterior import Posterior
from dualgp._sparse.terms import elbo_slope
from dualgp.likelihoods import Predictive
from dualgp.objectives.bounds import require_full_data
from dualgp.outputs import CorrelatedOutputs
from dualgp.prediction.fitted import (
    AbstractFittedModel,
    conditioned,
    predictive_for,
    require_fitted,
)
from dualgp.row_posteriors.models import AbstractRowPosterior, ExactPosterior


def leave_one_out(q: AbstractFittedModel | CorrelatedOutputs, data: Dataset) -> Predictive:
    """The predictive distribution of each training row without itself, at fixed hyperparameters.

    For the exact model with Gaussian noise this is what refitting would give. Otherwise the row's
    site is taken out, and the other rows keep theirs. A row goes with all of its weight. Of
    correlated outputs one value is left out at a time, and the rest of its row stays.

    Args:
        q: Any fitted model.
        data: The rows that it was fitted to, in the same order.

    Example:
        >>> import jax, dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> model = gp.gps.Prior(gp.kernels.RBF()) * gp.likelihoods.Gaussian(1.0)
        >>> data = gp.Dataset([0.0, 0.0], [2.0, 4.0])
        >>> q, _ = gp.fit_exact(model=model, train_data=data, num_iters=0)
        >>> print(gp.leave_one_out(q, data).mean.round(3))
        [2. 1.]
    """
    moments = (
        _of_outputs(q, data) if isinstance(q, CorrelatedOutputs) else left_out_moments(q, data)
    )
    return predictive_for(data, q.likelihood, *moments)


def left_out_moments(q: AbstractFittedModel, data: Dataset) -> tuple[Array, Array]:
    """Each row's latent mean and variance `(N, L)` without itself, and without its offset."""
    require_fitted(q)
    q.check_data(data)
    require_full_data("leave_one_out", data)
    if isinstance(q, AbstractRowPosterior):
        require_training_rows(q, data)
    if isinstance(q, ExactPosterior):
        mean, variance = _of_exact(q)
    elif isinstance((given := conditioned(q)).basis, LocalBasis):
        if is_traced(given):
            raise ValueError(
                "leave_one_out searches for neighbours on the host: call it outside jit."
            )
        space = GroupedSpace(np.asarray(given.basis.points), given.basis.num_groups)
        others = space.others(min(given.basis.count, data.n - 1))
        mean, variance = _of_neighbours(given.basis, given.posterior, others)
    else:
        mean, variance = _of_family(given.basis, given.posterior, data)
    return mean, variance


def _of_outputs(q: CorrelatedOutputs, data: Dataset) -> tuple[Array, Array]:
    """A gap has nothing to leave out, so it is predicted as any new value is."""
    found = left_out_moments(q._fitted(), q.stacking.dataset(data))
    is_seen = ~np.isnan(np.asarray(data.y)).ravel()
    table = np.zeros((2, len(is_seen)))
    table[:, is_seen] = np.reshape(found, (2, -1))
    if not is_seen.all():
        table[:, ~is_seen] = q.stacked.marginals(q.stacking.inputs(data.X)[~is_seen])
    return q._moments(list(table), is_level=True)


def require_training_rows(q: AbstractRowPosterior, data: Dataset) -> None:
    X = paramax.unwrap(q.inputs)
    if X.shape != data.X.shape or not (is_traced((X, data.X)) or np.array_equal(X, data.X)):
        raise ValueError(
            f"data must be the {len(X):,} rows that q was fitted to, in the same order. For other "
            "rows, use q.predict_y."
        )


@compiled
def _of_exact(q: ExactPosterior) -> tuple[Array, Array]:
    model, X, seen = q._parts()
    # The quick way divides by a row's precision. One that says little is as well left out directly.
    share = seen.root**2 * model.prior.variance(X).T

    def directly() -> tuple[Array, Array]:
        basis, posterior = q._factorised()
        projection = basis.project(Rows.at(X))
        moments, precision = posterior.marginals(projection), seen.root.T**2
        slope = precision * (seen.target.T - moments.mean)
        mean, variance = without_site(
            moments.mean, moments.variance, slope, precision, projection.variance
        )
        return mean.T, variance.T

    quick = dense.cavities(model.prior, X, seen)
    direct = jax.lax.cond(jnp.any(share < 1e-4), directly, lambda: quick)
    return jax.tree.map(lambda a, b: jnp.where(share < 1e-4, a, b), direct, quick)


@compiled
def _of_neighbours(basis: LocalBasis, posterior: Posterior, others: Array) -> tuple[Array, Array]:
    plain = Basis(basis.sparse, basis.factor)
    known = conditional.features(plain, basis.inputs, others)
    return neighbours.cavities(plain, posterior, basis.inputs, basis.seen, others, known)


@compiled
def _of_family(basis: Basis, posterior: Posterior, data: Dataset) -> tuple[Array, Array]:
    design = Design(basis, Rows.of(data))

    def visit(rows: Rows, projection: Projection) -> tuple:
        moments, (weight, offset) = posterior.marginals(projection), (rows.state, rows.offset)
        slope = elbo_slope(design.likelihood, rows, weight, moments)
        mean, explained = without_site(
            moments.mean,
            moments.variance - moments.residual,
            slope.mean,
            -2 * slope.variance,
            projection.variance - moments.residual,
        )
        return None, (
            mean.T if offset is None else mean.T - offset,
            (explained + moments.residual).T,
        )

    # As the state, because a chunk gives no weight to rows that it shares with the one before.
    return design.sum(visit, design.rows.weight)[1]
