"""Classification, with any labels."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from jaxtyping import Float
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets

from dualgp import likelihoods
from dualgp._numerics.arrays import ArrayLike, Integer
from dualgp.estimators.base import CHECKING, AbstractGP, scoped
from dualgp.estimators.reading import Table
from dualgp.estimators.rows import Rows, one_a_row
from dualgp.estimators.views import ClassifierView
from dualgp.explanations.views import AbstractView
from dualgp.kernels import AbstractKernel
from dualgp.likelihoods import AbstractLikelihood

_TINY = np.finfo(float).tiny


class GPClassifier(ClassifierMixin, AbstractGP):
    """A Gaussian process for classification, which reads a raw table and trains itself.

    Args:
        num_inducing: As for `GPRegressor`.
        method: As for `GPRegressor`.
        kernel: As for `GPRegressor`.
        likelihood: `"probit"` (the default for two classes), `"logit"`, `"softmax"` (the default
            for more), `"ordinal"` (for labels that are ranks), or a likelihood to start from.
        periods: As for `GPRegressor`.
        class_weight: `"balanced"`, or a dict of weights by label. The model is trained without
            them, and each class's probability is then multiplied by its weight.
        num_iters: As for `GPRegressor`.
        random_state: As for `GPRegressor`.
        callback: As for `GPRegressor`.

    Attributes:
        classes_: The labels, sorted. It takes the place of `GPRegressor`'s `y_scaling_`, and the
            other attributes are the same.
        class_weight_: The factor on each class's probability.

    Example:
        >>> import numpy as np
        >>> from dualgp.estimators import GPClassifier
        >>> X = np.linspace(0, 6, 30)[:, None]
        >>> classifier = GPClassifier(random_state=0).fit(X, np.where(X[:, 0] > 3, "hi", "lo"))
        >>> classifier.predict([[1.0], [5.0]]).tolist()
        ['lo', 'hi']
    """

    def __init__(
        self,
        num_inducing: Integer | None = None,
        *,
        method: str = "auto",
        kernel: str | AbstractKernel | None = None,
        likelihood: str | AbstractLikelihood | None = None,
        periods: Mapping | None = None,
        class_weight: str | Mapping | None = None,
        num_iters: Integer | None = None,
        random_state: Integer | np.random.RandomState | None = None,
        callback: Callable[[AbstractGP], object] | None = None,
    ):
        super().__init__(
            num_inducing,
            method=method,
            kernel=kernel,
            likelihood=likelihood,
            periods=periods,
            num_iters=num_iters,
            random_state=random_state,
            callback=callback,
        )
        self.class_weight = class_weight

    def fit(self, X: Table, y: ArrayLike, sample_weight: ArrayLike | None = None) -> "GPClassifier":
        """Train from scratch.

        Args:
            X: `(N, D)`: a frame, an array or a sparse matrix, in any units, and with any gaps.
            y: `(N,)` labels.
            sample_weight: Whole numbers count repeats of a row. Any others are relative, and each
                class's mean weight then acts as a `class_weight`.
        """
        self._forget()
        return self._fit(X, y, None, sample_weight, is_stream=False)

    def partial_fit(
        self,
        X: Table,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> "GPClassifier":
        """Absorb more rows. The first call sets the scaling and the hyperparameters.

        Args:
            X: As for `fit`.
            y: As for `fit`.
            classes: Every label. The first call needs it if later rows will have new ones.
            sample_weight: As for `fit`, on the scale of the first call's.
        """
        return self._fit(X, y, classes, sample_weight, is_stream=True)

    @scoped
    def predict_proba(self, X: Table) -> Float[np.ndarray, "N classes"]:
        """The probability of each of `classes_`, with the latent uncertainty integrated out.

        Args:
            X: `(N, D)`.
        """
        return self._probabilities(self._inputs(X))

    def decision_function(self, X: Table) -> Float[np.ndarray, "N *classes"]:
        """The log odds of the second class if there are two, and otherwise `predict_log_proba`.

        Args:
            X: `(N, D)`.
        """
        logs = self.predict_log_proba(X)
        return logs[:, 1] - logs[:, 0] if len(self.classes_) == 2 else logs

    @np.errstate(divide="ignore")
    def predict_log_proba(self, X: Table) -> Float[np.ndarray, "N classes"]:
        """The logarithm of `predict_proba`.

        Args:
            X: `(N, D)`.
        """
        return np.log(self.predict_proba(X))

    def predict(self, X: Table) -> np.ndarray:
        """The most probable label.

        Args:
            X: `(N, D)`.
        """
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def _fit(
        self,
        X: Table,
        y: ArrayLike,
        classes: ArrayLike | None,
        weights: ArrayLike | None,
        *,
        is_stream: bool,
    ) -> "GPClassifier":
        with CHECKING:
            table, y = self._read_with(X, y)
            check_classification_targets(y)
        labels = np.unique(np.asarray(y if classes is None else classes))
        if not self.__sklearn_is_fitted__():
            self.classes_ = labels
        elif classes is not None and not np.array_equal(labels, self.classes_):
            raise ValueError(f"classes is {classes}, but the first call had {self.classes_}.")
        return self._learn(table, self._codes(y), weights, is_stream=is_stream)

    def _arguments(self, X: Table, y: ArrayLike, *others: ArrayLike | None) -> tuple:
        table, y = self._read_with(X, y)
        return table, self._codes(y), *(others or [None])

    def _view(self, data: object) -> AbstractView:
        return ClassifierView(self, data)

    def _probabilities(self, inputs: np.ndarray) -> Float[np.ndarray, "N classes"]:
        # A likelihood has at least two classes, even if the table has one.
        found = np.asarray(self.model_.predict_y(inputs).probs)[:, : len(self.classes_)]
        weighted = np.maximum(found, _TINY**0.5) * self.class_weight_
        return weighted / weighted.sum(axis=1, keepdims=True)

    def _codes(self, y: np.ndarray) -> np.ndarray:
        if len(unknown := np.setdiff1d(y, self.classes_)):
            raise ValueError(
                f"y has the labels {unknown}, which are not among {self.classes_}. List every "
                "label in classes= on the first call to partial_fit."
            )
        return np.searchsorted(self.classes_, y).astype(np.float64)

    def _likelihoods(self) -> tuple[str, dict]:
        count = max(2, len(self.classes_))
        return "probit" if count == 2 else "softmax", {
            "probit": likelihoods.Bernoulli,
            "logit": lambda: likelihoods.Bernoulli("logit"),
            "softmax": lambda: likelihoods.Softmax(count),
            "ordinal": lambda: likelihoods.Ordinal(count),
        }

    def _measure(self, likelihood: AbstractLikelihood, rows: Rows) -> None:
        if getattr(likelihood, "num_classes", None) != max(2, len(self.classes_)):
            raise ValueError(
                f"y has {len(self.classes_)} classes, and {type(likelihood).__name__} is not a "
                "likelihood for that many. Leave likelihood out, and it is chosen to suit."
            )
        if isinstance(likelihood, likelihoods.Ordinal) and self.classes_.dtype.kind in "OSU":
            raise ValueError(
                f"An ordinal likelihood needs numbers for labels, but y has {self.classes_}, which "
                "would be ranked alphabetically. Pass their ranks, such as a categorical's codes."
            )
        codes, count = rows.y.astype(int), len(self.classes_)
        totals, counts = (np.bincount(codes, w, count) for w in (rows.weights, rows.counts))
        # Weights that follow the class say what mistakes cost, and not what was observed.
        means = np.where(counts > 0, totals / np.maximum(counts, 1), totals.sum() / counts.sum())
        self._weight_unit = means
        self._weight_unit = means * self._scaled(rows).weight_unit(is_continuous=False)
        self.class_weight_ = means / means.max() * self._class_weights(totals)

    def _class_weights(self, totals: np.ndarray) -> np.ndarray:
        given, labels = self.class_weight, self.classes_.tolist()
        if isinstance(given, str) and given == "balanced":
            return totals.sum() / len(totals) / np.where(totals > 0, totals, totals.max())
        if not isinstance(given := {} if given is None else given, Mapping):
            raise ValueError(f"class_weight must be 'balanced' or a dict, but got {given!r}.")
        if (unknown := given.keys() - set(labels)) and set(labels) - given.keys():
            raise ValueError(f"class_weight names {list(unknown)}, but the labels are {labels}.")
        weights = one_a_row(
            "class_weight", [given.get(k, 1.0) for k in labels], len(labels), least=0.0
        )
        if not weights.any():
            raise ValueError("class_weight is zero for every class. At least one must be positive.")
        return weights

    def _scaled(self, rows: Rows) -> Rows:
        return replace(rows, weights=rows.weights / self._weight_unit[rows.y.astype(int)])
