"""An estimator and a raw table, as explanations, summaries and plots see them."""

import functools

import numpy as np
from jaxtyping import PyTree
from sklearn.utils.validation import check_is_fitted

from dualgp._data.dataset import Dataset
from dualgp._inference.leave_one_out import left_out_moments
from dualgp.estimators import methods
from dualgp.estimators.error_bars import Student
from dualgp.estimators.reading import Values
from dualgp.estimators.rows import Rows, weights_and_counts
from dualgp.explanations.views import AbstractView, Checked, Columns, Matrix, evidence_of
from dualgp.outputs.stacking import num_stacked
from dualgp.prediction.fitted import predictive_for
from dualgp.row_posteriors import ExactPosterior


class AbstractEstimatorView(AbstractView):
    """`data` is a table, a tuple of the arguments of `fit`, or `None`."""

    def __init__(self, estimator: PyTree, data: object):
        check_is_fitted(estimator)
        if isinstance(data, Dataset):
            raise TypeError("An estimator's data is a table X, or a tuple (X, y), not a Dataset.")
        self.estimator, self.model = estimator, estimator.model_
        self._data, known = data, estimator.encoding_.columns
        self.names = [column.name for column in known]
        self.levels = [i for i, column in enumerate(known) if column.levels is not None]
        self.outputs, self.units = (
            list(estimator._target_names),
            np.ones(self.model.likelihood.num_latents),
        )
        self.target = self.outputs[0] if isinstance(self.outputs[0], str) else "y"

    @functools.cached_property
    def _arguments(self) -> tuple:
        if not isinstance(self._data, tuple):
            raise TypeError("The targets are needed too: pass the estimator's data as (X, y).")
        return self.estimator._arguments(*self._data)

    @functools.cached_property
    def _table(self) -> list[Values]:
        if self._data is None:
            raise ValueError("An estimator keeps no raw table, so pass its X too.")
        table = self.estimator._read(self._data[0] if isinstance(self._data, tuple) else self._data)
        self.estimator.encoding_._paired(table)
        return table

    @functools.cached_property
    def columns(self) -> Columns:
        def shown(index: int, values: Values) -> np.ndarray:
            if index not in self.levels:
                return values.shown.astype(float) if values.has_levels else values.shown
            return np.where(values.is_missing, None, values.entries)  # type: ignore[call-overload]

        return [shown(*each) for each in enumerate(self._table)]

    def encoded(self, columns: Columns) -> Matrix:
        def values(own: Values, column: np.ndarray) -> Values:
            is_codes = own.has_levels != (column.dtype == object)
            kind: PyTree = "categories" if column.dtype == object else "numbers"
            return Values(own.name, kind, column) if is_codes else own.replaced(column)

        return self.estimator._encoded(list(map(values, self._table, columns, strict=True)))

    @functools.cached_property
    def weights(self) -> np.ndarray:
        given = self._data[2] if isinstance(self._data, tuple) and len(self._data) > 2 else None
        return weights_and_counts(given, len(self.columns[0]))[0]

    def checked(self, *, left_out: bool) -> Checked:
        rows = self._rows().merged() if left_out else self._rows()
        data = self._dataset(rows)
        moments = self._left_out(data, rows.counts) if left_out else self.model.marginals(data.X)
        found = predictive_for(data, self.model.likelihood, *moments)
        y, weights = np.nansum(np.asarray(data.y), axis=1, keepdims=True), np.asarray(data.weights)
        return Checked(self._predictive(data, found, left_out), y, weights, self._log_units(rows))

    def _left_out(self, data: Dataset, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Equal rows have been merged, and all but one of them must stay in."""
        is_padded = isinstance(self.model, ExactPosterior)
        found = left_out_moments(self.model, methods.padded(data) if is_padded else data)
        mean, variance = (np.asarray(part)[: data.n] for part in found)
        if not np.any(counts > 1):
            return mean, variance
        seen, narrow = np.reshape(self.model.marginals(data.X), (2, data.n, -1))
        pull = (counts[:, None] - 1) * variance
        share = pull / np.maximum(pull + narrow, np.finfo(float).tiny)
        return mean + share * (seen - mean), variance + share * (narrow - variance)

    def log_evidence(self) -> float | None:
        if (rows := self.estimator._held) is None:
            if self._data is None:
                return None
            rows = self._rows().merged()
        data = self._dataset(rows)
        log_unit = np.sum(np.asarray(data.weights) * self._log_units(rows))
        return float((evidence_of(self.model, data) or 0.0) - log_unit)

    def _rows(self) -> Rows:
        table, y, weights, *given = self._arguments
        X = self.estimator.encoding_.unscaled(table)
        return Rows.of(X, y, *weights_and_counts(weights, len(y)), *given)

    def _dataset(self, rows: Rows) -> Dataset:
        own = self.estimator
        return own._dataset(rows, self.model.likelihood, own.encoding_, own.x_scaling_)

    def _predictive(self, data: Dataset, found: PyTree, is_left_out: bool) -> PyTree:
        """What the estimator would say of `data`, where its model alone has `found` this."""
        return found

    def _log_units(self, rows: Rows) -> np.ndarray | float:
        return 0.0


class RegressorView(AbstractEstimatorView):
    def __init__(self, estimator: PyTree, data: object):
        super().__init__(estimator, data)
        spread = np.ravel(estimator.y_scaling_.spread)
        self.units = spread if num_stacked(self.model.likelihood) else np.r_[spread, self.units[1:]]

    def expected(self, columns: Columns) -> Matrix:
        own, X = self.estimator, self.encoded(columns)
        mean = own._predictive(own._stacked(X), None, wants_spread=False).mean
        return own._in_units(mean).reshape(len(X), -1)

    def interval(self, columns: Columns, level: float) -> tuple[Matrix, Matrix]:
        lower, upper = self.estimator._interval(X := self.encoded(columns), level, None)
        return lower.reshape(len(X), -1), upper.reshape(len(X), -1)

    def targets(self) -> Matrix | None:
        if not isinstance(self._data, tuple):
            return None
        _, y, _, offset, _ = self._arguments
        if offset is not None and self.model.likelihood.noise_field is None:
            raise ValueError("With an offset in its link, no one curve describes y. Pass X alone.")
        return np.reshape(y if offset is None else y - offset, (len(y), -1))

    def _predictive(self, data: Dataset, found: PyTree, is_left_out: bool) -> PyTree:
        if not self.model.likelihood.is_gaussian:
            return found
        own, X = self.estimator, np.asarray(data.X)
        if is_left_out:
            variance = np.asarray(found.latent_variance) + methods.noise_variances(self.model, X)
            normal = Student(np.asarray(found.latent_mean), variance)
            return own.error_bars_.corrected(normal, self.model.prior, X, are_own=True)
        offset, known = (
            np.zeros(len(X)) if part is None else np.asarray(part)[:, 0]
            for part in (data.offset, data.noise_stddev)
        )
        student = own._student(X, offset, wants_spread=True)
        return Student(student.mean, student.variance + known**2, student.degrees)

    def _log_units(self, rows: Rows) -> np.ndarray | float:
        return np.log(self.estimator._scaling_of(rows.X).spread)


class ClassifierView(AbstractEstimatorView):
    def __init__(self, estimator: PyTree, data: object):
        super().__init__(estimator, data)
        self.outputs = estimator.classes_.tolist()

    def expected(self, columns: Columns) -> Matrix:
        return self.estimator._probabilities(self.encoded(columns))

    def interval(self, columns: Columns, level: float) -> tuple[Matrix, Matrix]:
        raise TypeError("Classes have no interval.")

    def targets(self) -> Matrix | None:
        return self._arguments[1][:, None] if isinstance(self._data, tuple) else None
