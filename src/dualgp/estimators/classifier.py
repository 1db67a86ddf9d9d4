"""Classification, with any labels."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from dualgp import likelihoods
from dualgp.estimators.base import AbstractGP, in_float64, look_up

_LIKELIHOODS = {
    "probit": lambda count: likelihoods.Bernoulli(),
    "logit": lambda count: likelihoods.Bernoulli("logit"),
    "softmax": likelihoods.Softmax,
    "ordinal": likelihoods.Ordinal,
}


class GPClassifier(ClassifierMixin, AbstractGP):
    """A sparse Gaussian process for classification, which scales its data and trains itself.

    `likelihood` is `"probit"` (the default for two classes), `"logit"`, `"softmax"` (the default
    for more), `"ordinal"` (for labels that are ranks), or a likelihood to start from. The other
    arguments and attributes are those of `GPRegressor`, with `classes_` in place of `y_scaling_`.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "GPClassifier":
        """Train from scratch. A row's weight is the number of observations that it counts as."""
        self._start_over()
        return self.partial_fit(X, y, sample_weight=sample_weight)

    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None
    ) -> "GPClassifier":
        """Absorb more rows. The first call is `fit`: it sets the scaling and hyperparameters.

        Give that call `classes` if later rows will have labels that its own do not.
        """
        is_first = not self.__sklearn_is_fitted__()
        X, y = validate_data(self, X, y, reset=is_first, dtype=np.float64)
        check_classification_targets(y)
        if is_first:
            self.classes_ = np.unique(y if classes is None else classes)
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"classes is {classes}, but the first call had {self.classes_}.")
        if len(unknown := np.setdiff1d(y, self.classes_)):
            raise ValueError(
                f"y has the labels {unknown}, which are not among {self.classes_}. List every "
                "label in classes= on the first call to partial_fit."
            )
        codes = np.searchsorted(self.classes_, y).astype(np.float64)
        (self._fit if is_first else self._absorb)(X, codes, sample_weight)
        return self

    @in_float64
    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`, with the latent uncertainty integrated out."""
        # A likelihood has at least two classes, even if the table has one.
        probabilities = np.asarray(self._predictive(X).probs)[:, : len(self.classes_)]
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def _named_likelihood(self) -> likelihoods.AbstractLikelihood:
        count = max(2, len(self.classes_))
        default = "probit" if count == 2 else "softmax"
        name = default if self.likelihood is None else self.likelihood
        return look_up("likelihood", name, _LIKELIHOODS, likelihoods.AbstractLikelihood)(count)

    def _prepare_targets(self, likelihood: Any, y: np.ndarray, weights: np.ndarray) -> tuple:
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
        return y, np.zeros(likelihood.num_latents)
