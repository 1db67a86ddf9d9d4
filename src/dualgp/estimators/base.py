"""What the two estimators share: checks, encoding, precision, training and saving."""

import abc
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from dualgp._data.dataset import Dataset
from dualgp._initialise.slots import is_movable
from dualgp._numerics.arrays import ArrayLike, Integer, require_count
from dualgp.estimators import methods, models, nested, placing
from dualgp.estimators.encoding import Encoding, describe
from dualgp.estimators.methods import Fit, Job
from dualgp.estimators.reading import Table, Values, read, read_targets, target_names
from dualgp.estimators.rows import Rows, weights_and_counts
from dualgp.estimators.table import Scaling
from dualgp.explanations.views import AbstractViewed
from dualgp.gps import JointModel
from dualgp.io.estimators import AbstractSaved
from dualgp.kernels import AbstractKernel
from dualgp.likelihoods import AbstractLikelihood, Gaussian
from dualgp.likelihoods.gaussian import StackedGaussian
from dualgp.outputs.stacking import num_stacked, require_each_output, spread_out
from dualgp.prediction.fitted import AbstractFittedModel
from dualgp.row_posteriors import ExactPosterior, NeighbourPosterior
from dualgp.training import Progress, TrainingInterrupted
from dualgp.training.monitor import asks_to_stop
from dualgp.variational_families import AbstractVariationalFamily

#: scikit-learn's checks swap the process's warning filters, and two at once leave one's behind.
CHECKING = threading.RLock()
_NESTED = "kernel", "likelihood"


def scoped[Method: Callable](method: Method) -> Method:
    """Run in float64, where a distant row's kernel value may quietly underflow to zero."""
    in_float64 = jax.enable_x64(True)(np.errstate(under="ignore")(method))
    return jax.numpy_rank_promotion("allow")(in_float64)


class AbstractGP(BaseEstimator, AbstractSaved, AbstractViewed):
    """A GP on a raw table. `GPRegressor` documents the arguments."""

    model_: AbstractFittedModel
    draws_: tuple[ExactPosterior, ...]
    encoding_: Encoding
    x_scaling_: Scaling
    _target_names: tuple
    _unscaled: list[int]
    _held: Rows | None  # What a model that holds its rows was conditioned on.

    def __init__(
        self,
        num_inducing: Integer | None = None,
        *,
        method: str = "auto",
        kernel: str | AbstractKernel | None = None,
        likelihood: str | AbstractLikelihood | None = None,
        periods: Mapping | None = None,
        num_iters: Integer | None = None,
        random_state: Integer | np.random.RandomState | None = None,
        callback: Callable[["AbstractGP"], object] | None = None,
    ):
        self.num_inducing = num_inducing
        self.method = method
        self.kernel = kernel
        self.likelihood = likelihood
        self.periods = periods
        self.num_iters = num_iters
        self.random_state = random_state
        self.callback = callback

    @abc.abstractmethod
    def _likelihoods(self) -> tuple[str, dict]:
        """The default's name, and what builds the likelihood of each name."""

    @abc.abstractmethod
    def _measure(self, likelihood: AbstractLikelihood, rows: Rows) -> None:
        """Learn from the first `rows` how their targets and weights are to be scaled."""

    @abc.abstractmethod
    def _scaled(self, rows: Rows) -> Rows:
        """`rows` with their targets and weights as the likelihood will see them."""

    @abc.abstractmethod
    def _arguments(self, X: Table, y: ArrayLike, *others: ArrayLike | None) -> tuple:
        """From those of `fit`: the table, the targets as numbers, the weights, and any others."""

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def get_params(self, deep: bool = True) -> dict[str, object]:
        """The arguments, by name.

        Args:
            deep: Also those of a kernel or a likelihood, such as `kernel__lengthscale`.
        """
        params = super().get_params(deep)
        for name in _NESTED if deep else ():
            params |= {f"{name}__{k}": v for k, v in nested.nested_values(params[name]).items()}
        return params

    def set_params[Own: "AbstractGP"](self: Own, **params: object) -> Own:
        """Change arguments. A kernel or a likelihood that is changed is copied first.

        Args:
            **params: New values, by the names that `get_params` gives.
        """
        paths = {key: key.partition("__") for key in params}
        inner = {key: path for key, path in paths.items() if path[0] in _NESTED and path[2]}
        super().set_params(**{key: value for key, value in params.items() if key not in inner})
        for key, (name, _, rest) in inner.items():
            setattr(
                self, name, nested.with_nested_value(name, getattr(self, name), rest, params[key])
            )
        return self

    @property
    @scoped
    def lengthscales_(self) -> dict[str, dict[str, float]]:
        """For each part of the kernel, by input. A number's is in its units, and a time's in days.

        An input matters little if they are all long beside its spread.
        """
        check_is_fitted(self)
        return models.lengthscales(self.model_.prior, self.encoding_, self.x_scaling_)

    def _forget(self) -> None:
        """A fit that fails must not leave an old model beside a new table's columns or classes."""
        self.__dict__.pop("model_", None)

    def _given(self, argument: str, default: str | None, options: Mapping) -> Any:
        """The `kernel` or `likelihood` that was passed, or the option that it names."""
        kind = AbstractKernel if argument == "kernel" else AbstractLikelihood
        given = default if getattr(self, argument) is None else getattr(self, argument)
        if not isinstance(given, kind | None) and not (isinstance(given, str) and given in options):
            raise ValueError(
                f"{argument} must be one of {', '.join(map(repr, options))}, or an instance of "
                f"{kind.__name__}, but got {given!r}."
            )
        return options[given] if isinstance(given, str) else given

    def _read(self, X: Table, y: object = "no_validation") -> list[Values]:
        """Until there is a model, this also sets the columns' names."""
        with CHECKING:
            table = read(X, self)
            is_first = not self.__sklearn_is_fitted__()
            validate_data(self, X, y, reset=is_first, skip_check_array=True)
        return table

    def _read_with(
        self, X: Table, y: ArrayLike | None, outputs: np.ndarray | None = None
    ) -> tuple[list[Values], np.ndarray]:
        """`outputs` is `y`, if that has been read as several."""
        with CHECKING:
            table, targets = self._read(X, y), read_targets(y) if outputs is None else outputs
        if len(targets) != (count := len(table[0].entries)):
            raise ValueError(f"X has {count} rows but y has {len(targets)}.")
        count = 1 if outputs is None else outputs.shape[1]
        if not self.__sklearn_is_fitted__():
            self._target_names = target_names(y, count)
        self._require_outputs("y", y, count)
        return table, targets

    def _require_outputs(self, name: str, table: object, count: int) -> None:
        """Several are matched by position, which must agree with any names."""
        found, known = target_names(table, count), self._target_names
        are_named = count > 1 and isinstance(found[0], str) and isinstance(known[0], str)
        if count != len(known) or (are_named and found != known):
            raise ValueError(
                f"{name} has the outputs {list(found)}, but training had {list(known)}."
            )

    def _inputs(self, X: Table) -> np.ndarray:
        check_is_fitted(self)
        return self._encoded(self._read(X))

    def _encoded(self, table: list[Values]) -> np.ndarray:
        return self._scaled_inputs(self.encoding_.unscaled(table), self.encoding_, self.x_scaling_)

    def _scaled_inputs(self, X: np.ndarray, encoding: Encoding, scaling: Scaling) -> np.ndarray:
        for index in self._unscaled:
            if np.isnan(X[:, index]).any():
                raise ValueError(
                    f"Column {encoding.names[index]!r} of X has a gap, but the kernel reads it as "
                    "a place or a level, which has no centre to stand in. Drop or fill those rows."
                )
        return encoding.scaled(X, scaling)

    @scoped
    def _learn[Own: "AbstractGP"](
        self: Own,
        table: list[Values],
        y: np.ndarray,
        sample_weight: ArrayLike | None,
        *given: np.ndarray | None,
        is_stream: bool,
    ) -> Own:
        """`given` are the offset and the known noise, if the estimator takes them."""
        weights, counts = weights_and_counts(sample_weight, len(y))
        if is_later := self.__sklearn_is_fitted__():
            encoding = self.encoding_.extended(table)
        else:
            may_log = self.kernel is None and self.method != "inducing"
            encoding = Encoding(describe(table, counts, self.periods, may_log))
            if y.ndim == 2:
                require_each_output(~np.isnan(y[weights > 0]), self._target_names)
        rows = Rows.of(encoding.unscaled(table), y, weights, counts, *given)
        if is_later:
            self._absorb(encoding, rows)
        else:
            self._train(encoding, rows.merged(), is_stream)
        return self

    def _train(self, encoding: Encoding, rows: Rows, is_stream: bool) -> None:
        if not (isinstance(self.method, str) and self.method in methods.METHODS):
            raise ValueError(f"method must be one of {methods.METHODS}, but got {self.method!r}.")
        if self.method == "exact" and self.num_inducing is not None:
            raise ValueError("method='exact' has no inducing inputs, so leave num_inducing out.")
        size, num_iters = (self._count(name) for name in ("num_inducing", "num_iters"))
        kernel = self._given("kernel", None, models.KERNELS)
        likelihood = self._given("likelihood", *self._likelihoods())
        likelihood = likelihood if isinstance(likelihood, AbstractLikelihood) else likelihood()
        likelihood = self._for_outputs(likelihood)
        likelihood.check_targets(_targets(rows, likelihood))

        self._measure(likelihood, rows)
        self.encoding_ = encoding
        count = len(encoding.numbers)
        scaling = Scaling.of_inputs(rows.X[:, :count], rows.counts)
        self._unscaled = models.unscaled_columns(kernel, count)
        self.x_scaling_ = scaling.without(self._unscaled)
        data = self._dataset(rows, likelihood, encoding, self.x_scaling_)
        seed = int(check_random_state(self.random_state).randint(2**31))
        job = Job(data, encoding, kernel, likelihood, size, num_iters, seed, self._report)
        method = "stream" if is_stream and self.method == "auto" else self.method
        self._held = rows
        try:
            self._adopt(getattr(job, method)(), rows)
        except TrainingInterrupted as interrupted:
            assert interrupted.model is not None
            self._adopt(_so_far(interrupted.model, np.asarray(interrupted.history)), rows)
            raise
        except Exception:
            self._forget()  # A callback has been shown the model so far.
            raise

    def _for_outputs(self, likelihood: AbstractLikelihood) -> AbstractLikelihood:
        if (count := len(self._target_names)) == 1:
            return likelihood
        if not isinstance(likelihood, Gaussian) or likelihood.num_outputs not in (1, count):
            raise ValueError(
                f"y has {count} outputs, which need likelihood='gaussian', or a Gaussian with that "
                f"num_outputs. To give each a {type(likelihood).__name__}, fit them one by one."
            )
        noise: PyTree = likelihood.obs_stddev
        if is_movable(noise):  # Each output has its own.
            unset = noise.unset and tuple(np.resize(noise.unset, count).tolist())
            noise = noise._replace(raw=jax.device_put(np.resize(noise.raw, count)), unset=unset)
        return StackedGaussian(noise, count)

    def _absorb(self, encoding: Encoding, rows: Rows) -> None:
        likelihood = self.model_.likelihood
        likelihood.check_targets(_targets(rows, likelihood))
        scaling = self.x_scaling_.widened(rows.X[rows.weights > 0, : len(encoding.numbers)])
        fit = Fit(
            self.method_, self.model_, self.history_, self.error_bars_, self.draws_, self.scores_
        )
        if isinstance(self.model_, AbstractVariationalFamily):
            data = self._dataset(rows, likelihood, encoding, scaling)
            methods.require_no_known_noise(data)
            size = self._count("num_inducing") or methods.num_alone(likelihood)
            fit.model = placing.absorb(self.model_, data, size)
        else:
            assert self._held is not None
            rows = self._held.joined(rows).merged()
            data = self._dataset(rows, likelihood, encoding, scaling)
            fit = methods.conditioned_on(fit, data, self.method == "auto")
        self.encoding_, self.x_scaling_ = encoding, scaling
        self._adopt(fit, rows)

    def _dataset(
        self, rows: Rows, likelihood: AbstractLikelihood, encoding: Encoding, scaling: Scaling
    ) -> Dataset:
        rows = self._scaled(rows)
        return Dataset(
            self._scaled_inputs(rows.X, encoding, scaling),
            _targets(rows, likelihood),
            weights=rows.weights,
            offset=for_latents(rows.offset, likelihood),
            noise_stddev=rows.noise_stddev,
        )

    def _count(self, name: str) -> int | None:
        return None if (given := getattr(self, name)) is None else require_count(name, given)

    def _adopt(self, fit: Fit, rows: Rows | None) -> None:
        self.model_, self.method_, self.scores_ = fit.model, fit.method, fit.scores
        self.error_bars_, self.draws_ = fit.error_bars, fit.draws
        self.history_, self.n_iter_ = fit.history, len(fit.history)
        self._held = None if fit.method == "inducing" else rows

    def _report(self, progress: Progress, history: np.ndarray) -> bool:
        if self.callback is None:
            return False
        self._adopt(_so_far(progress.model, history), self._held)
        return asks_to_stop(self.callback(self))

    def _saved_state(self) -> dict[str, object]:
        # Neither is data, and a fitted estimator needs neither.
        seed = self.random_state if isinstance(self.random_state, int | np.integer) else None
        tables = {
            name: {np.asarray(key).item(): value for key, value in given.items()}
            for name, given in self.get_params(deep=False).items()
            if isinstance(given, Mapping)
        }
        return vars(self) | tables | {"callback": None, "random_state": seed}

    @scoped
    def _summarised(self) -> tuple[str, dict[str, object], JointModel]:
        check_is_fitted(self)
        facts: dict[str, object] = {"method": self.method_, "error bars": self.error_bars_.kind}
        facts |= {f"score of {k}": np.float64(v) for k, v in self.scores_.items()}
        for part, own in self.lengthscales_.items():
            facts |= {f"{part} lengthscale, {k}": np.float64(v) for k, v in own.items()}
        return type(self).__name__, facts, self.model_.model


def _targets(rows: Rows, likelihood: AbstractLikelihood) -> np.ndarray:
    count = num_stacked(likelihood)
    return spread_out(rows.y, rows.X[:, -1].astype(int), count) if count else rows.y


def for_latents(offset: np.ndarray | None, likelihood: AbstractLikelihood) -> np.ndarray | None:
    """An offset moves the first latent function, which is the one that sets the mean."""
    return offset if offset is None else offset[:, None] * np.eye(1, likelihood.num_latents)


def _so_far(model: AbstractFittedModel, history: np.ndarray) -> Fit:
    names: dict = {ExactPosterior: "exact", NeighbourPosterior: "neighbours"}
    return Fit(names.get(type(model), "inducing"), model, history)
