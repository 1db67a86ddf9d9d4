"""A linear mean's weights by generalised least squares, at the fitted kernel and sites."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float, PyTree

from dualgp._data.dataset import Dataset
from dualgp._data.row_sums import Rows
from dualgp._inference.leave_one_out import require_training_rows
from dualgp._local import conditional
from dualgp._local.layout import Layout, random_order
from dualgp._numerics.arrays import Integer, is_tracing, require_count
from dualgp._numerics.jit import compiled
from dualgp._numerics.linalg import cholesky, matmul, symmetric_matmul
from dualgp._sparse.basis import Basis, Design, Projection, SparseModel
from dualgp._sparse.posterior import Moments, Posterior
from dualgp._sparse.terms import elbo_slope
from dualgp.likelihoods import AbstractLikelihood
from dualgp.mean_functions import Linear
from dualgp.objectives.bounds import require_full_data
from dualgp.outputs import CorrelatedOutputs
from dualgp.parameters import Real, freeze_inside, trainable_mask
from dualgp.prediction.fitted import AbstractFittedModel, conditioned, require_fitted
from dualgp.row_posteriors import ExactPosterior, NeighbourPosterior

type Vector = Float[np.ndarray, " D"]

_COLLINEAR = 1e-12  # The least eigenvalue of the information, with a unit diagonal.


@dataclasses.dataclass(frozen=True, repr=False)
class Coefficients:
    """What `coefficients` returns. It unpacks as `weights, covariance`, and prints as a table.

    Attributes:
        weights: One for each column.
        covariance: Of the weights, `(D, D)`.
        bias: The mean's value where every column is 0.
        bias_stddev: Its standard error.
        names: Of the columns, or else their positions.
    """

    weights: Vector
    covariance: Float[np.ndarray, "D D"]
    bias: float
    bias_stddev: float
    names: tuple

    @property
    def stddev(self) -> Vector:
        """The standard error of each weight."""
        return np.sqrt(self.covariance.diagonal())

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.weights, self.covariance))

    def __repr__(self) -> str:
        names = [*map(repr, self.names), "bias"]
        rows = zip(names, [*self.weights, self.bias], [*self.stddev, self.bias_stddev], strict=True)
        width = max(map(len, names))
        lines = (f"{name:{width}}  {value:12.5g}  {error:14.3g}" for name, value, error in rows)
        return "\n".join([f"{'':{width}}  {'Estimate':>12}  Standard error", *lines])


def coefficients(q: AbstractFittedModel, data: Dataset, *, latent: Integer = 0) -> Coefficients:
    """A `Linear` mean's weights, with a covariance that allows for the correlated errors.

    They are the best for all of the rows at the fitted kernel and noise, so they can differ from
    those that `q` holds. For other likelihoods each row counts as its site. A prior on the weights
    or the bias is included, and one that is frozen has no error.

    Args:
        q: Any fitted model whose mean function is `Linear`.
        data: The rows that it was fitted to, in the same order.
        latent: Which latent function, if there are several and each has its own mean.

    Example:
        >>> import jax, dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> prior = gp.gps.Prior(gp.kernels.RBF(0.01, 3.0), gp.mean_functions.Linear())
        >>> data = gp.Dataset([-1.0, 1.0], [0.0, 6.0])
        >>> model = prior * gp.likelihoods.Gaussian(1.0)
        >>> gp.coefficients(gp.fit_exact(model=model, train_data=data, num_iters=0)[0], data)
                  Estimate  Standard error
        0                3            1.41
        bias             3            1.41
    """
    if isinstance(q, CorrelatedOutputs):
        raise TypeError("coefficients needs a Linear mean, but correlated outputs have constants.")
    require_fitted(q)
    q.check_data(data)
    require_full_data("coefficients", data)
    if is_tracing():
        raise ValueError("coefficients works on the host, so call it outside jit.")
    line, X = _line(q, require_count("latent", latent, minimum=0)), np.asarray(data.X, float)
    nodes, sizes = (line.weights, line.bias), (X.shape[1], 1)
    values = np.concatenate(list(map(np.resize, paramax.unwrap(nodes), sizes, strict=True)))
    is_free = np.repeat([all(jax.tree.leaves(trainable_mask(node))) for node in nodes], sizes)
    # About their centre, so that a column far from 0 is not lost beside the bias.
    centre = X.mean(0) * is_free[-1]
    information = np.asarray(_information(q, data, centre))[latent]
    change = np.eye(len(values))
    change[-1, :-1] = -centre
    change, design = change[:, is_free], np.append(is_free, False)
    pull, curvature = np.hstack([_of_prior(*each) for each in zip(nodes, sizes, strict=True)])
    precision = information[np.ix_(design, design)] + change.T * curvature @ change
    names: tuple = (*(q.input_names or range(X.shape[1])),)
    inverse = _inverse(precision, np.array([*names, "bias"], object)[is_free])
    values = values + change @ inverse @ (information[design, -1] + pull @ change)
    covariance = change @ inverse @ change.T
    error = float(np.sqrt(covariance[-1, -1]))
    return Coefficients(values[:-1], covariance[:-1, :-1], float(values[-1]), error, names)


def _line(q: AbstractFittedModel, latent: int) -> Linear:
    means, count = q.prior.mean_functions, q.likelihood.num_latents
    if latent >= count:
        raise ValueError(f"latent must be below {count}, but got {latent}.")
    if not isinstance(line := freeze_inside(means[latent % len(means)]), Linear):
        raise TypeError(
            f"coefficients needs a Linear mean function, but the model's is {type(line).__name__}. "
            "Fit Prior(kernel, mean_functions.Linear())."
        )
    weights, bias = paramax.unwrap((line.weights, line.bias))
    if len(means) < count or np.size(weights) > q.num_columns or np.size(bias) > 1:
        raise ValueError("coefficients needs each latent function to have a line of its own.")
    return line


def _of_prior(node: PyTree, size: int) -> Float[np.ndarray, "2 _"]:
    """The slope of a parameter's log prior, and minus its curvature."""
    if not isinstance(node, Real) or (prior := node.prior) is None:
        return np.zeros((2, size))
    value = jnp.resize(paramax.unwrap(node), (size,))
    slope = jax.grad(lambda value: jnp.sum(jnp.asarray(prior.log_prob(value))))
    return np.array([slope(value), -jnp.diagonal(jax.jacfwd(slope)(value))])


def _inverse(precision: np.ndarray, names: np.ndarray) -> np.ndarray:
    scale = np.sqrt(np.where(precision.diagonal() > 0, precision.diagonal(), 1.0))
    values, axes = np.linalg.eigh(precision / np.outer(scale, scale))
    if (is_lost := values < _COLLINEAR).any():
        culprits = names[np.abs(axes[:, is_lost]).max(1) > 1e-3].tolist()
        raise ValueError(
            f"The weights of {culprits} cannot be told apart: those columns are constant or "
            "collinear. Drop one, or give the weights a prior."
        )
    return (axes / values) @ axes.T / np.outer(scale, scale)


def _information(q: AbstractFittedModel, data: Dataset, centre: Vector) -> Float[Array, "L C C"]:
    """`T' Σ⁻¹ T`, where `T` has the centred columns, ones, and the targets less their mean."""
    if not isinstance(q, ExactPosterior | NeighbourPosterior):
        given = conditioned(q)
        return _of_family(given.basis, given.posterior, data, centre)
    require_training_rows(q, data)
    seen = q if q.likelihood.is_gaussian else _with_own_curvature(q, data, *q.marginals(data.X))
    if isinstance(q, ExactPosterior):
        return _of_exact(seen, centre)
    X = np.asarray(data.X, float)
    layout = Layout(paramax.unwrap(q.prior), X, random_order(X, np.asarray(data.y, float)))
    blocks = layout.blocks(np.arange(data.n), min(q.num_neighbours, data.n - 1))
    return _of_neighbours(seen, blocks, centre)


def _sites(likelihood: AbstractLikelihood, rows: Rows, moments: Moments) -> tuple[Array, Array]:
    """How far each row's target lies beyond its latent mean, and the root of its precision."""
    slope = elbo_slope(likelihood, rows, rows.weight, moments)
    precision = jnp.maximum(-2 * slope.variance, 1e-100)
    return slope.mean / precision, jnp.sqrt(precision)


@compiled
def _with_own_curvature(q: PyTree, data: Dataset, mean: Array, variance: Array) -> PyTree:
    """Training floors a site's precision by the kernel's, which is vast if the kernel is idle."""
    rows, (mean, variance) = Rows.of(data), (a.reshape(data.n, -1) for a in (mean, variance))
    moments = Moments(rows.with_offset(mean).T, variance.T, variance.T)
    steps, root = _sites(paramax.unwrap(q.likelihood), rows, moments)
    return q._replace(targets=mean + steps.T, root_precisions=root.T)


def _table(X: Array, centre: Array, residuals: Float[Array, "L ..."]) -> Float[Array, "L ... C"]:
    columns = jnp.concatenate([X - centre, jnp.ones_like(X[..., :1])], axis=-1)
    columns = jnp.broadcast_to(columns, (len(residuals), *columns.shape))
    return jnp.concatenate([columns, residuals[..., None]], axis=-1)


def _squared(*rows: Float[Array, "L N _"]) -> Array:
    table = jnp.concatenate(rows, axis=-1).mT
    return symmetric_matmul(table, table)


def _without_inducing_values(sums: Float[Array, "L _ _"], count: int) -> Float[Array, "L C C"]:
    """The first `count` columns of `sums` are those of `v`, which is integrated out."""
    half = matmul(
        cholesky(sums[:, :count, :count] + jnp.eye(count)).inverse, sums[:, :count, count:]
    )
    return sums[:, count:, count:] - half.mT @ half


@compiled
def _of_exact(q: ExactPosterior, centre: Array) -> Array:
    (_, X, seen), basis = q._parts(), q._factorised()[0]
    return _squared(basis.whiten(_table(X, centre, seen.target.T - basis.sparse.mean(X))))


@compiled
def _of_neighbours(q: NeighbourPosterior, blocks: Array, centre: Array) -> Array:
    model, X, seen = q._parts()
    basis = conditional.factorise(SparseModel(model, paramax.unwrap(q.inducing_inputs)))

    def visit(weight: Array, index: Array) -> tuple:
        near = conditional.gather(seen, index)
        own = conditional.Blocks.of(basis, X[index], near).filtered()
        weights = own.u * jnp.moveaxis(near.root, -1, 0)
        columns = jnp.sum(weights[..., None] * _table(X[index], centre, weights)[..., :-1], axis=-2)
        root = jnp.sqrt(weight / own.d)[..., None]
        return _squared(root * own.w, root * columns, root * own.r[..., None]), None

    sums = conditional.over_blocks(visit, basis, blocks, jnp.ones(len(blocks)))[0]
    return _without_inducing_values(sums, len(basis.sparse.Z))


@compiled
def _of_family(basis: Basis, posterior: Posterior, data: Dataset, centre: Array) -> Array:
    design = Design(basis, Rows.of(data))

    def visit(rows: Rows, projection: Projection) -> tuple:
        moments = posterior.marginals(projection)
        steps, root = _sites(design.likelihood, rows, moments)
        residuals = moments.mean - projection.mean + steps
        table = _table(rows.X, centre, residuals)
        return _squared(root[..., None] * projection.whitened.mT, root[..., None] * table), None

    return _without_inducing_values(design.sum(visit)[0], len(basis.sparse.Z))
