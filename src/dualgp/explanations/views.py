"""A model or an estimator, beside a table whose columns are as its user knows them."""

import abc
import collections
import contextlib
import datetime
import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
import paramax
from jaxtyping import Float, PyTree

from dualgp._data.dataset import Dataset
from dualgp._data.tables import in_order
from dualgp._inference.leave_one_out import leave_one_out
from dualgp._numerics.arrays import ArrayLike, Integer, as_float, check_inputs
from dualgp.kernels.columns import discrete_columns
from dualgp.objectives.bounds import elbo, require_full_data
from dualgp.outputs import CorrelatedOutputs
from dualgp.outputs.stacking import num_stacked
from dualgp.prediction.fitted import AbstractFittedModel, predictive_for, require_fitted
from dualgp.row_posteriors.models import AbstractRowPosterior
from dualgp.variational_families import AbstractVariationalFamily

#: A column's or an output's name, or its position.
type Name = str | Integer
#: One array for each column: of floats, of `datetime64`, or of objects for an estimator's levels.
type Columns = list[np.ndarray]
type Matrix = Float[np.ndarray, "N _"]

_MOST_LEVELS, _FEW_VALUES = 30, 12


class Checked(NamedTuple):
    """Predictions beside their targets, both of which have been divided by `exp(log_unit)`."""

    predictive: PyTree
    y: np.ndarray
    weights: np.ndarray
    log_unit: np.ndarray | float = 0.0


class AbstractView(abc.ABC):
    """`model` reads encoded inputs, and stacked ones if the outputs are correlated.

    Attributes:
        names: Of the table's columns, or else their positions.
        levels: The positions of the columns that hold levels.
        outputs: The names of the outputs or classes, or else their positions.
        units: What 1 in each latent function, or in each stacked output, is to the user.
        target: What to call y.
    """

    model: AbstractFittedModel
    names: list
    levels: list[int]
    outputs: list
    units: np.ndarray
    target: str = "y"

    @property
    @abc.abstractmethod
    def columns(self) -> Columns: ...

    @property
    @abc.abstractmethod
    def weights(self) -> np.ndarray: ...

    @abc.abstractmethod
    def encoded(self, columns: Columns) -> Matrix:
        """Before any stacking."""

    @abc.abstractmethod
    def expected(self, columns: Columns) -> Matrix:
        """The mean of each output, or the probability of each class."""

    @abc.abstractmethod
    def interval(self, columns: Columns, level: float) -> tuple[Matrix, Matrix]: ...

    @abc.abstractmethod
    def targets(self) -> Matrix | None:
        """In the user's units and without any offset, or the positions of the classes."""

    @abc.abstractmethod
    def checked(self, *, left_out: bool) -> Checked: ...

    @abc.abstractmethod
    def log_evidence(self) -> float | None:
        """Of the targets in their own units, unless that needs data and there are none."""

    def position(self, name: Name, outputs: list | None = None) -> int:
        """Among the columns, or else among some `outputs`. A name comes before a position."""
        known = self.names if outputs is None else outputs
        if name in known:
            return known.index(name)
        if isinstance(name, int | np.integer) and -len(known) <= name < len(known):
            return int(name) % len(known)
        kind = "column" if outputs is None else "output"
        raise ValueError(f"There is no {kind} {name!r}. Give a position, or one of {known}.")

    def latent(self, output: Name | None) -> tuple[int, float]:
        """Which latent function is that of `output`, and what 1 in it is to the user."""
        if output is not None and len(self.units) == 1 and len(self.outputs) == 2:
            return 0, 2.0 * self.position(output, self.outputs) - 1  # It favours the second class.
        index = 0 if output is None else self.position(output, self.latents)
        return index, float(self.units[index])

    @property
    def latents(self) -> list:
        """The names of the latent functions, or of the stacked outputs."""
        count = len(self.units)
        return self.outputs if len(self.outputs) == count else list(range(count))

    def inputs(self, columns: Columns, latent: int) -> Matrix:
        X = self.encoded(columns)
        is_stacked = num_stacked(self.model.likelihood)
        return np.column_stack([X, np.full(len(X), latent)]) if is_stacked else X

    def own(self, values: ArrayLike, latent: int, axis: int = -1) -> np.ndarray:
        """From the model's `values` at `inputs`, those of one latent function."""
        values = np.asarray(values)
        return values.take(latent, axis) if self.model.likelihood.num_latents > 1 else values

    def sample(self, count: int) -> Columns:
        """`count` rows from all over the table, by their weights and whatever their order."""
        rows = self._spread_along(self._positions, self.weights, count)
        return [column[rows] for column in self.columns]

    @functools.cached_property
    def _positions(self) -> Float[np.ndarray, " N"]:
        X = self.encoded(self.columns)
        return X @ np.cos(1.0 + np.arange(X.shape[1]))

    @staticmethod
    def _spread_along(values: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
        totals = np.cumsum(weights[order := np.argsort(values, kind="stable")])
        return order[np.searchsorted(totals, (np.arange(count) + 0.5) * totals[-1] / count)]

    def grid(self, index: int, count: int) -> np.ndarray:
        """Values across a column: its levels, all of a few, or else `count` evenly spaced ones."""
        column = self.columns[index]
        if index in self.levels:
            return _like(column, sorted(self._commonest(index)[:_MOST_LEVELS], key=_in_order))
        if not len(known := column[(column == column) & (self.weights > 0)]):
            raise ValueError(f"Column {self.names[index]!r} has no values.")
        distinct = np.unique(known)
        if len(distinct) <= _FEW_VALUES and len(self.names) > 1:
            return distinct
        # A few far rows would leave most of the grid empty, unless it is a stretch of time.
        tail = 0 if known.dtype.kind == "M" or len(self.names) == 1 else len(known) // 200
        low, high = np.sort(known)[[tail, -1 - tail]]
        return low + (high - low) * np.linspace(0, 1, count)

    def read(self, index: int, values: PyTree) -> np.ndarray:
        """A user's `values` for a column. A duration becomes a number of days."""
        kind, name = self.columns[index].dtype, f"A value of {self.names[index]!r}"
        if not np.size(values):
            raise ValueError(f"{name} is needed, but none was given.")
        if isinstance(np.ravel(values)[0], datetime.timedelta | np.timedelta64):
            values = np.ravel(values).astype("m8[us]") / np.timedelta64(1, "D")
        return np.ravel(as_float(name, values) if kind.kind == "f" else np.array(values, kind))

    def held(self, varying: Mapping[int, np.ndarray], at: Mapping | None) -> Columns:
        """Rows in which the other columns are as in `at`, or else at their median or mode."""
        fixed = {self.position(name): value for name, value in (at or {}).items()}
        if both := fixed.keys() & varying.keys():
            raise ValueError(f"at fixes {self.names[min(both)]!r}, which is drawn along an axis.")
        count = len(next(iter(varying.values())))

        def one(index: int) -> np.ndarray:
            if index in fixed:
                return self.read(index, fixed[index])[:1]
            column = self.columns[index]
            if index in self.levels:
                return _like(column, self._commonest(index)[:1])
            return column[self._spread_along(column, self.weights * (column == column), 1)]

        return [
            varying[i] if i in varying else one(i).repeat(count) for i in range(len(self.names))
        ]

    def _commonest(self, index: int) -> list:
        """The levels that have any weight."""
        totals: dict = collections.defaultdict(float)
        for level, weight in zip(self.columns[index].tolist(), self.weights, strict=True):
            totals[level] += weight
        return sorted(filter(totals.get, totals), key=lambda own: (-totals[own], _in_order(own)))


def _in_order(level: object) -> tuple:
    return level is None, isinstance(level, str), level


def _like(column: np.ndarray, values: list) -> np.ndarray:
    return np.fromiter(values, column.dtype, len(values))


class AbstractViewed(abc.ABC):
    """An estimator, which lives in a layer above."""

    @abc.abstractmethod
    def _view(self, data: object) -> AbstractView:
        """`data` is a table, a tuple of the arguments of `fit`, or `None`."""


#: What can be explained and plotted.
type Explained = AbstractFittedModel | CorrelatedOutputs | AbstractViewed


@contextlib.contextmanager
def viewing(model: Explained, data: object) -> Iterator[AbstractView]:
    """In float64, which an estimator's user need not have turned on."""
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"), np.errstate(under="ignore"):
        yield model._view(data) if isinstance(model, AbstractViewed) else ModelView(model, data)


def evidence_of(model: AbstractFittedModel, data: Dataset | None) -> float | None:
    if isinstance(model, AbstractRowPosterior):
        return float(paramax.unwrap(model.log_evidence))
    if data is None:
        return None
    assert isinstance(model, AbstractVariationalFamily)
    require_full_data("The evidence", data)
    return float(elbo(model, data))


class ModelView(AbstractView):
    """`data` is a `Dataset`, or its inputs alone. A model that holds its rows needs neither."""

    def __init__(self, q: PyTree, data: PyTree):
        self.q, is_stacked = q, isinstance(q, CorrelatedOutputs)
        self.model = q._fitted() if is_stacked else q
        require_fitted(self.model)
        data = Dataset(*data) if isinstance(data, tuple) else data
        self.data = data if isinstance(data, Dataset) else None
        if self.data is not None:
            q.check_data(self.data)
        self._X = data if self.data is None else self.data.X
        self.names = list(q.input_names or range(q.num_columns))
        found = discrete_columns(self.model.prior.kernels, self.model.num_columns)
        self.levels = [i for i in found if i < q.num_columns]
        likelihood = q.likelihood
        self.outputs = list(
            range(getattr(likelihood, "num_classes", likelihood.num_target_columns))
        )
        self.units = np.array(q.stacking.spread if is_stacked else [1.0] * likelihood.num_latents)

    @functools.cached_property
    def columns(self) -> Columns:
        X, count = self._X, len(self.names)
        if X is None and isinstance(self.model, AbstractRowPosterior):
            X = paramax.unwrap(self.model.inputs)[:, :count]
        if X is None:
            raise ValueError("This model holds no rows, so pass its data too.")
        return list(np.asarray(check_inputs("X", in_order("X", X, self.q.input_names), count)).T)

    @property
    def weights(self) -> np.ndarray:
        given = None if self.data is None else self.data.weights
        return np.ones(len(self.columns[0])) if given is None else np.asarray(given)

    def encoded(self, columns: Columns) -> Matrix:
        return np.column_stack(columns)

    def expected(self, columns: Columns) -> Matrix:
        predictive = self.q.predict_y(X := self.encoded(columns))
        has_classes = hasattr(self.q.likelihood, "num_classes")
        return np.asarray(predictive.probs if has_classes else predictive.mean).reshape(len(X), -1)

    def interval(self, columns: Columns, level: float) -> tuple[Matrix, Matrix]:
        lower, upper = self.q.predict_y(X := self.encoded(columns)).interval(level)
        return np.asarray(lower).reshape(len(X), -1), np.asarray(upper).reshape(len(X), -1)

    def targets(self) -> Matrix | None:
        if self.data is None:
            return None
        return np.asarray(self.data.y) - (
            0.0 if self.data.offset is None else np.asarray(self.data.offset)
        )

    def checked(self, *, left_out: bool) -> Checked:
        if (data := self.data) is None:
            raise TypeError("data must be a dualgp.Dataset(X, y), since the targets are needed.")
        if left_out:
            predictive = leave_one_out(self.q, data)
        else:
            predictive = predictive_for(data, self.q.likelihood, *self.q.marginals(data.X))
        return Checked(predictive, np.asarray(data.y), self.weights)

    def log_evidence(self) -> float | None:
        if self.q is self.model or isinstance(self.model, AbstractRowPosterior) or not self.data:
            return evidence_of(self.model, self.data)
        stacked = self.q.stacking.dataset(self.data)
        return (evidence_of(self.model, stacked) or 0.0) - self.q.stacking.log_unit(stacked)
