"""Condition the exact and the neighbour model on their rows, at given hyperparameters."""

import warnings
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float, Int, PyTree

from dualgp._data.dataset import Dataset
from dualgp._data.row_sums import Rows
from dualgp._inference.row_sites import Round, settle, settle_dense, unsettled
from dualgp._local import conditional, dense, neighbours
from dualgp._local.layout import Layout, random_order, sample_ranks
from dualgp._local.observations import Observations, Settled, observe, remainders
from dualgp._numerics.arrays import is_traced
from dualgp._numerics.jit import compiled
from dualgp._sparse.basis import SparseModel
from dualgp.gps import JointModel
from dualgp.prediction.fitted import conditioned
from dualgp.row_posteriors import ExactPosterior, NeighbourPosterior

_LEAST_SAMPLED, _MOST_SAMPLED, _OUTLIERS, _MOST_AUDITS = 2048, 2**16, 256, 3
_MISSED = 0.05  # Nats a row: three standard errors of the sample's loss.
_EXACT = np.float64(1e-17)  # Nats a row: sites this close to their fixed point are at it.
_CLOSE = np.float64(1e-5)
_LAST_ROW_VISITS = 50_000  # A small model can afford the sweeps that take it to rounding error.

_unwrap = compiled(paramax.unwrap)


def exact_posterior(model: JointModel, data: Dataset, settled: Settled | None) -> ExactPosterior:
    """`settled` is where the sweeps start, for a likelihood that needs them."""
    seen, value, remaining = _condition_exactly(model, data, settled)
    _check(value, remaining, data.n)
    X = jnp.asarray(data.X, float)
    return ExactPosterior(model, X, seen.target, seen.root, value).for_data(data)


@compiled
def _condition_exactly(model: JointModel, data: Dataset, settled: Settled | None) -> tuple:
    model = paramax.unwrap(model)
    rows = Rows.of(data).with_state(settled or unsettled(data.n, model.likelihood))
    settled, remaining = settle_dense(model, rows, jnp.asarray(_EXACT * data.n), jnp.asarray(300))
    rows = rows.with_state(settled)
    return observe(model.likelihood, rows), dense.evidence(model, rows), remaining


class Innovations(NamedTuple):
    """Each row of a model with one Gaussian output, as predicted from those before it in `order`.

    Attributes:
        errors: Their sizes, in predictive standard deviations.
        inflation: The predictive variance over that of the row's own noise.
    """

    order: Int[np.ndarray, " N"]
    errors: Float[np.ndarray, " N"]
    inflation: Float[np.ndarray, " N"]

    @staticmethod
    def of_exact(q: ExactPosterior, num_rows: int) -> "Innovations":
        """Of its first `num_rows`, in their own order: a Cholesky factor takes them one by one."""
        given = conditioned(q)
        errors, upper = (np.asarray(a)[0] for a in (given.posterior.mean, given.basis.factor.upper))
        rows = np.arange(num_rows)
        return Innovations(rows, np.abs(errors[rows]), upper[rows, rows] ** 2)


class Neighbourhoods:
    """The host's part of a neighbour fit: it searches again as the kernel's metric changes."""

    def __init__(self, data: Dataset, num_neighbours: int, num_inducing: int, tolerance: float):
        """A sample of `S` rows costs about `2 / S` nats a row, which must be within `tolerance`."""
        size = max(_LEAST_SAMPLED, int(2 / max(tolerance, 2 / _MOST_SAMPLED)))
        # Leaving out under a third of the rows would save too little to be worth its error.
        self.sample_size = size if data.n > 1.5 * size else data.n
        self.tolerance = tolerance
        self.data, self.X = data, np.asarray(data.X, float)
        self.order = random_order(self.X, np.asarray(data.y, float))
        self.num_neighbours, self.num_inducing = num_neighbours, min(num_inducing, data.n)
        self.count = min(num_neighbours, data.n - 1)
        self._last: tuple = None, None, None  # A round, a model, and what `_condition` gave.

    def first_round(self, model: JointModel, audit: PyTree = None, num_params: int = 0) -> Round:
        """`audit` is the outliers that an earlier attempt missed, and the number of attempts."""
        settled, zero = unsettled(self.data.n, model.likelihood), np.int64(0)
        outliers, audits = audit or (self._suspects(model, num_params), 0)
        mean = np.zeros((model.likelihood.num_latents, max(self.num_inducing, 1)))
        progress = np.float64(np.inf), zero, np.int64(audits)
        previous = None if settled is None else np.full(num_params, np.nan)
        blank = Round(
            *jax.device_put((zero, zero, zero, settled, outliers, mean, *progress, previous))
        )
        return self._drawn(model, blank, sweeps=12)

    def next_round(
        self, model: JointModel, last: Round, losses: np.ndarray, enough: float
    ) -> Round | None:
        """The round after one with these `losses`, unless `enough` nats can no longer be gained."""
        # Each round has other neighbours to adapt to, so a gain within it need not be progress.
        stalls = 0 if losses.min() < float(last.record) - enough else int(last.stalls) + 1
        if np.ptp(losses) <= enough or stalls >= 2:
            return None
        record, count = jax.device_put(
            (np.minimum(losses.min(), float(last.record)), np.int64(stalls))
        )
        return self._drawn(model, last._replace(record=record, stalls=count), sweeps=3)

    def posterior(self, model: JointModel, last: Round) -> NeighbourPosterior:
        _, seen, (value, sites), _, remaining = self._on_all_rows(model, last)
        _check(value, remaining, self.data.n)
        rows = jax.device_put(self.X), seen.target, seen.root, value
        q = NeighbourPosterior(
            model, *rows, last.Z, sites.vector, sites.matrix, self.num_neighbours
        )
        return q.for_data(self.data)

    def innovations(self) -> Innovations:
        """Those of the last `posterior`."""
        squares, inflation = map(np.asarray, self._last[2][3])
        return Innovations(self.order, np.sqrt(squares), inflation)

    def audit(self, model: JointModel, last: Round) -> tuple[np.ndarray, int] | None:
        """For `first_round`, if the sample has missed some rows that decide the loss.

        A few repeated inputs that disagree can be all that keeps Gaussian noise from vanishing.
        """
        if (
            last.settled is not None
            or self.data.n <= self.sample_size
            or int(last.audits) >= _MOST_AUDITS
        ):
            return None
        _, _, (_, sites), (errors, _), _ = jax.device_get(self._on_all_rows(model, last))
        ranks: np.ndarray = np.argsort(self.order).take(np.asarray(last.index)[:, -1])
        sampled = np.asarray(last.weight) @ errors.take(ranks)
        # A row beside an inducing input is a surprise only until `v` has seen it.
        slope = sites.vector - np.matvec(sites.matrix, np.asarray(last.mean))
        precision = sites.matrix + np.eye(slope.shape[1])
        explained = np.vdot(slope, np.linalg.solve(precision, slope[..., None]))
        if errors.sum() - explained - sampled <= 2 * _MISSED * self.data.n:
            return None
        return np.sort(np.argpartition(-errors, _OUTLIERS)[:_OUTLIERS]), int(last.audits) + 1

    def _suspects(self, model: JointModel, num_params: int) -> np.ndarray:
        """The outliers that an `audit` is likeliest to find, if there is a sample to train on."""
        if not (num_params and model.likelihood.is_gaussian and self.data.n > self.sample_size):
            return np.full(_OUTLIERS, -1)
        data = self.data.on_host()
        y = data.y if data.offset is None else data.y - data.offset
        y = y if data.weights is None else np.where(data.weights[:, None] > 0, y, np.nan)
        return Layout(_unwrap(model).prior, self.X, self.order).roughest(np.asarray(y), _OUTLIERS)

    def _drawn(self, model: JointModel, last: Round, sweeps: int) -> Round:
        """`last`, with its neighbours, inducing inputs and sites renewed for `model`."""
        layout = Layout(_unwrap(model).prior, self.X, self.order)
        ranks, weight = sample_ranks(self.data.n, self.sample_size, np.asarray(last.outliers))
        fresh = {"index": layout.blocks(ranks, self.count), "weight": weight}
        fresh["Z"] = layout.inducing_inputs(self.num_inducing)
        last = last._replace(**jax.device_put(fresh))
        if last.settled is None:
            return last
        return last._replace(settled=self._condition(model, last, layout, _CLOSE, sweeps)[0])

    def _on_all_rows(self, model: JointModel, last: Round) -> tuple:
        """An audit that ends the fit has already done the work of its last pass."""
        if self._last[0] is not last or not _are_equal(self._last[1], model):
            layout = Layout(_unwrap(model).prior, self.X, self.order)
            sweeps = int(np.clip(_LAST_ROW_VISITS / self.data.n, 4, 300))
            self._last = last, model, self._condition(model, last, layout, _EXACT, sweeps)
        return self._last[2]

    def _condition(
        self, model: JointModel, last: Round, layout: Layout, tolerance: np.float64, sweeps: int
    ) -> tuple:
        blocks = layout.blocks(np.arange(self.data.n), self.count)
        others = None if last.settled is None else layout.others(self.count)
        limits = tolerance * self.data.n, np.int64(sweeps)
        return _condition_locally(model, last, self.data, blocks, others, limits)


@compiled
def _condition_locally(
    model: JointModel, last: Round, data: Dataset, blocks: Array, others: PyTree, limits: tuple
) -> tuple:
    """The sites, their observations, the evidence and tie, each block's error, and nats to go."""
    model, settled, remaining = paramax.unwrap(model), last.settled, jnp.zeros(())
    basis, rows = conditional.factorise(SparseModel(model, last.Z)), Rows.of(data)
    known = conditional.features(basis, rows.X, blocks)

    def tied(seen: Observations, mean: Array | None = None) -> tuple:
        return conditional.tie(basis, rows.X, seen, blocks, jnp.ones(data.n), known, errors_at=mean)

    def cavities(seen: Observations) -> tuple[Array, Array]:
        return neighbours.cavities(basis, tied(seen)[0][1].posterior(), rows.X, seen, others, known)

    if settled is not None:
        settled, remaining = settle(model, rows.with_state(settled), cavities, *limits)
    seen = observe(model.likelihood, rows := rows.with_state(settled))
    (value, sites), errors = tied(seen, last.mean)
    value += sites.log_normaliser() + remainders(model.likelihood, rows).sum()
    return settled, seen, (value, sites), errors, remaining


def _are_equal(first: JointModel, second: JointModel) -> bool:
    return bool(eqx.tree_equal(*jax.device_get((first, second))))


def _check(value: Array, remaining: Array, num_rows: int) -> None:
    if is_traced((value, remaining)):
        return
    if not np.isfinite(float(value) + float(remaining)):
        raise FloatingPointError(
            "The model cannot be conditioned on these rows. Check that the kernel is a valid "
            "covariance, and that its variance and the mean suit the scale of y."
        )
    if float(remaining) > 0.1 + 1e-3 * num_rows:
        message = (
            f"The sites did not converge: a sweep would still move them by {remaining:.2g} nats."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
