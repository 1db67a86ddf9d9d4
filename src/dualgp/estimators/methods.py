"""Fit the exact model, the neighbour model or inducing inputs alone, and choose among them."""

import dataclasses
from collections.abc import Callable
from typing import Literal, cast

import jax
import numpy as np

from dualgp._advice import TooFewInducingWarning, warn
from dualgp._data.dataset import Dataset
from dualgp._inference.leave_one_out import leave_one_out
from dualgp._inference.online import update
from dualgp._inference.row_models import Innovations, Neighbourhoods
from dualgp._initialise.slots import unwrapped
from dualgp._initialise.start import initialise
from dualgp._local.dense import require_size
from dualgp._local.layout import Layout
from dualgp._numerics.arrays import bucket_size
from dualgp.estimators import doubt, models, placing, recipe
from dualgp.estimators.encoding import Column, Encoding
from dualgp.estimators.error_bars import EachOutput, ErrorBars
from dualgp.estimators.table import equal_rows
from dualgp.gps import JointModel
from dualgp.likelihoods import AbstractLikelihood
from dualgp.likelihoods.gaussian import StackedGaussian
from dualgp.outputs.stacking import coregionalised, num_stacked
from dualgp.prediction.fitted import AbstractFittedModel
from dualgp.row_posteriors import ExactPosterior, NeighbourPosterior
from dualgp.training import Progress, fit_exact, fit_neighbours
from dualgp.training.endings import SHORT_RUN
from dualgp.training.monitor import Monitor
from dualgp.training.resolution import signs_of_too_few, warn_if_too_few
from dualgp.training.row_fitting import train_neighbours
from dualgp.variational_families import AbstractVariationalFamily as Family
from dualgp.variational_families import DualVariationalGaussian

type Method = Literal["exact", "neighbours", "inducing"]
METHODS = "auto", "exact", "neighbours", "inducing"

_NEIGHBOURS, _WITH_NEIGHBOURS, _ALONE = 24, 64, 128  # The last two count inducing inputs.
_MOST_EXACT = 1024  # Rows with Gaussian noise. A trial then costs what one with neighbours does.
_SWEEPS = 16  # The cost of an exact trial whose sites must settle, in Gaussian ones.
_MOST_LATENTS = 3  # Neighbours cost in proportion to these, which inducing inputs share.
_AS_WELL = 0.005  # Nats a row that a model may give up for holding no rows.
_WILD = 8.0  # Standard deviations, beyond which an input would mislead the choice of a start.


@dataclasses.dataclass
class Fit:
    """A trained model. `scores` are the left-out densities by which it was chosen, if it was."""

    method: Method
    model: AbstractFittedModel
    history: np.ndarray
    error_bars: ErrorBars | EachOutput = dataclasses.field(default_factory=ErrorBars)
    draws: tuple[ExactPosterior, ...] = ()
    scores: dict[str, float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Job:
    """What to fit. `report(progress, history)` stops training by returning True."""

    data: Dataset
    encoding: Encoding
    kernel: models.Given
    likelihood: AbstractLikelihood
    num_inducing: int | None
    num_iters: int | None
    seed: int
    report: Callable[[Progress, np.ndarray], bool]
    is_stopped: bool = False

    def auto(self) -> Fit:
        if _is_small(self.data.n, self.likelihood):
            return self.exact()
        may_drop_rows = self.data.noise_stddev is None
        if may_drop_rows and (
            self.likelihood.num_latents > _MOST_LATENTS
            or len(equal_rows(self._X)[1]) < self._alone  # Then it is exact.
        ):
            return self.inducing()
        if self._crowded() is not None:
            return self.neighbours()
        if not self.likelihood.is_gaussian:
            # Its neighbours cost several times more, so they wait for a sign that they are needed.
            small = self._with_inducing()
            if self.is_stopped or not signs_of_too_few(cast(Family, small.model), self.data):
                return small
            large = self.neighbours()
            return large if self.is_stopped else self._better(small, large)
        fit, found = self._with_neighbours()
        # What even neighbours leave unexplained, inducing inputs alone would leave too.
        cost = fit.error_bars.gain + np.mean(np.log(found.inflation)) / 2
        if self.is_stopped or not may_drop_rows or cost > 4 * _AS_WELL:
            return fit
        return self._better(self._without_neighbours(fit), fit)

    def exact(self) -> Fit:
        require_size("method='exact'", self.data.n, self.likelihood.num_latents)
        data = padded(self.data)
        q, history = fit_exact(
            model=self._start(),
            train_data=data,
            tolerance=3e-4,
            num_iters=self.num_iters,
            keep_given=True,
            verbose=False,
            callback=self._callback,
        )
        fit = Fit("exact", q, np.asarray(history))
        if self.likelihood.is_gaussian and self.data.n <= doubt.MOST_ROWS:
            fit.draws = doubt.draws(q, data)
        elif self.likelihood.is_gaussian:
            fit.error_bars = self._error_bars(q, Innovations.of_exact(q, self.data.n))
        return fit

    def neighbours(self) -> Fit:
        return self._with_neighbours()[0]

    def inducing(self) -> Fit:
        fit = self._with_inducing()
        is_long = self.num_iters is None or self.num_iters >= SHORT_RUN
        if (crowded := self._crowded()) is not None:
            message = (
                f"Column {crowded.name!r} has more levels than there are inducing inputs, so most "
                "have no effect of their own. Use more inducing inputs, or method='neighbours'."
            )
            warn(message, TooFewInducingWarning)
        else:
            warn_if_too_few(cast(Family, fit.model), self.data, is_long and not self.is_stopped)
        return fit

    def stream(self) -> Fit:
        """A stream has no end, so its model does not grow with it unless it must."""
        needs_rows = self.data.noise_stddev is not None or self._crowded() is not None
        return self.auto() if needs_rows else self.inducing()

    def _crowded(self) -> Column | None:
        """A column with more levels than inducing inputs alone can tell apart."""
        most = self._alone
        return next((c for c in self.encoding.categories if len(c.levels or ()) > most), None)

    def _with_inducing(self) -> Fit:
        require_no_known_noise(self.data)
        tame, model = self._tame(), self._model(keeps_rows=False)
        q = placing.untrained(model, np.asarray(tame.X), self._alone, self.seed)
        options = self.data, self.num_iters, self.seed, self._report
        q, history = recipe.train(initialise(q, tame), *options)
        return Fit("inducing", recipe.settle(q, self.data), history)

    @property
    def _alone(self) -> int:
        return self.num_inducing or num_alone(self.likelihood)

    @property
    def _X(self) -> np.ndarray:
        return np.asarray(self.data.X)

    def _model(self, *, keeps_rows: bool) -> JointModel:
        options = {"keeps_rows": keeps_rows, "is_gaussian": self.likelihood.is_gaussian}
        prior = models.prior_for(self.kernel, self.encoding, **options)
        if isinstance(self.likelihood, StackedGaussian):
            return coregionalised(prior.kernels[0], self.likelihood, self.data)
        return prior * self.likelihood

    def _tame(self) -> Dataset:
        X, count = self._X.copy(), len(self.encoding.numbers)
        scaled = np.setdiff1d(np.arange(count), models.unscaled_columns(self.kernel, count))
        X[:, scaled] = X[:, scaled].clip(-_WILD, _WILD)
        return self.data.replace(X=jax.device_put(X))

    def _start(self) -> JointModel:
        return initialise(self._model(keeps_rows=True), self._tame())

    def _report(self, progress: Progress, history: np.ndarray) -> bool:
        self.is_stopped = self.report(progress, history)
        return self.is_stopped

    def _callback(self, progress: Progress) -> bool:
        return self._report(progress, np.asarray(progress.info.loss))

    def _with_neighbours(self) -> tuple[Fit, Innovations]:
        monitor = Monitor(None, 10, False, self._callback, None, None, None)
        # At fixed sites a round shows only a part of what there is to gain.
        tolerance = 4e-3 if self.likelihood.is_gaussian else 1e-3
        size = self.num_inducing or _WITH_NEIGHBOURS
        host = Neighbourhoods(self.data, _NEIGHBOURS, size, tolerance)
        q, history = train_neighbours(self._start(), host, self.num_iters, True, monitor)
        fit, found = Fit("neighbours", q, np.asarray(history)), host.innovations()
        if self.likelihood.is_gaussian:
            fit.error_bars = self._error_bars(q, found)
        return fit, found

    def _without_neighbours(self, fit: Fit) -> Fit:
        """Inducing inputs alone, with the hyperparameters of `fit`."""
        layout = Layout(unwrapped(fit.model.prior), self._X, np.arange(self.data.n))
        Z = layout.inducing_inputs(self._alone)
        return Fit(
            "inducing", update(DualVariationalGaussian(fit.model.model, Z), self.data), fit.history
        )

    def _better(self, small: Fit, large: Fit) -> Fit:
        scores: dict[str, float] = {}
        for fit in (small, large):
            densities = leave_one_out(fit.model, self.data).log_prob(self.data.y)
            mean = np.average(np.asarray(densities), weights=np.asarray(self.data.weights))
            scores[fit.method] = float(mean) + fit.error_bars.gain
        best = small if scores[small.method] > scores[large.method] - _AS_WELL else large
        return dataclasses.replace(best, scores=scores)

    def _error_bars(self, q: AbstractFittedModel, found: Innovations) -> ErrorBars | EachOutput:
        data, X = self.data.on_host(), self._X[found.order]
        noise = noise_variances(q, X)
        known = 0.0 if data.noise_stddev is None else data.noise_stddev[found.order, 0] ** 2
        own = np.asarray((noise + known) / np.asarray(data.weights)[found.order])
        kind = EachOutput if num_stacked(self.likelihood) else ErrorBars
        inflation = found.inflation * (1 + _doubt_about_inducing_values(q) / len(X))
        return kind.chosen(found.errors, (inflation - 1) * own + noise, q.prior, X)


def _doubt_about_inducing_values(q: AbstractFittedModel) -> float:
    """What it adds to the rows' variances, in units of each: an innovation takes them as known."""
    if not isinstance(q, NeighbourPosterior):
        return 0.0
    precisions = np.linalg.eigvalsh(np.asarray(unwrapped(q.site_matrix)))
    return float(np.sum(precisions / (1 + precisions)))


def num_alone(likelihood: AbstractLikelihood) -> int:
    """The inducing inputs of a model that holds no rows. Each belongs to one of any outputs."""
    return int(np.clip(_ALONE // 2 * num_stacked(likelihood), _ALONE, 4 * _ALONE))


def noise_variances(q: AbstractFittedModel, X: np.ndarray) -> np.ndarray:
    """Of a model with Gaussian noise, at each row."""
    outputs = X[:, -1] if num_stacked(q.likelihood) else np.zeros(len(X))
    return np.take(
        np.square(np.asarray(unwrapped(q.likelihood).obs_stddev)), outputs.astype(int), mode="clip"
    )


def require_no_known_noise(data: Dataset) -> None:
    if data.noise_stddev is not None:
        raise ValueError(
            "noise_stddev needs a model that holds its rows: method='exact' or 'neighbours'."
        )


def conditioned_on(fit: Fit, data: Dataset, may_change_method: bool) -> Fit:
    """The hyperparameters of `fit`, whose model holds its rows, on other rows."""
    model = fit.model.model
    if fit.method == "exact" and (_is_small(data.n, model.likelihood) or not may_change_method):
        rows = padded(data)
        q, *draws = (
            fit_exact(model=each.model, train_data=rows, num_iters=0)[0]
            for each in (fit.model, *fit.draws * (data.n <= doubt.MOST_ROWS))
        )
        return dataclasses.replace(fit, model=q, draws=tuple(draws))
    size = _WITH_NEIGHBOURS if fit.method == "exact" else len(unwrapped(fit.model.inducing_inputs))  # type: ignore[attr-defined]
    near = fit_neighbours(model=model, train_data=data, num_inducing=size, num_iters=0)[0]
    return dataclasses.replace(fit, method="neighbours", model=near, draws=())


def _is_small(num_rows: int, likelihood: AbstractLikelihood) -> bool:
    passes = 1 if likelihood.is_gaussian else _SWEEPS * likelihood.num_latents
    return passes * num_rows**3 <= _MOST_EXACT**3


def padded(data: Dataset) -> Dataset:
    """With weightless rows, to a size that the other folds of a table are likely to share."""
    size = bucket_size(data.n)
    return data.padded(size if size <= 256 else -(-data.n // 64) * 64)
