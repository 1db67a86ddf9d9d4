"""Classification, with any labels."""

import numpy as np
from jaxtyping import Float
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets

from dualgp import likelihoods
from dualgp._numerics.arrays import ArrayLike
from dualgp.estimators.base import CHECKING, AbstractGP, scoped
from dualgp.likelihoods import AbstractLikelihood


class GPClassifier(ClassifierMixin, AbstractGP):
    """A sparse Gaussian process for classification, which scales its data and trains itself.

    Args:
        num_inducing: The most inducing inputs. More fit finer detail, at a quadratic cost.
        kernel: A name or a kernel to start from, as for `GPRegressor`.
        likelihood: `"probit"` (the default for two classes), `"logit"`, `"softmax"` (the default
            for more), `"ordinal"` (for labels that are ranks), or a likelihood to start from.
        num_iters: Training iterations. By default it stops when the loss levels off.
        random_state: Fixes the first inducing inputs and the order of the batches.
        callback: Called with the partly fitted estimator now and then. `True` stops training.

    Attributes:
        classes_: The labels, sorted. It takes the place of `GPRegressor`'s `y_scaling_`, and the
            other attributes are the same.

    Example:
        >>> import numpy as np
        >>> from dualgp.estimators import GPClassifier
        >>> X = np.linspace(0, 6, 30)[:, None]
        >>> classifier = GPClassifier(8, random_state=0).fit(X, np.where(X[:, 0] > 3, "hi", "lo"))
        >>> classifier.predict([[1.0], [5.0]]).tolist()
        ['lo', 'hi']
    """

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> "GPClassifier":
        """Absorb more rows. The first call is `fit`: it sets the scaling and hyperparameters.

        Args:
            X: `(N, D)`.
            y: `(N,)` labels.
            classes: Every label. The first call needs it if later rows will have new ones.
            sample_weight: The number of observations that each row counts as.
        """
        with CHECKING:
            X, y = self._checked(X, y)
            check_classification_targets(y)
        labels = np.unique(np.asarray(y if classes is None else classes))
        if not self.__sklearn_is_fitted__():
            self.classes_ = labels
        elif classes is not None and not np.array_equal(labels, self.classes_):
            raise ValueError(f"classes is {classes}, but the first call had {self.classes_}.")
        if len(unknown := np.setdiff1d(y, self.classes_)):
            raise ValueError(
                f"y has the labels {unknown}, which are not among {self.classes_}. List every "
                "label in classes= on the first call to partial_fit."
            )
        return self._learn(X, np.searchsorted(self.classes_, y).astype(np.float64), sample_weight)

    @scoped
    def predict_proba(self, X: ArrayLike) -> Float[np.ndarray, "N classes"]:
        """The probability of each of `classes_`, with the latent uncertainty integrated out.

        Args:
            X: `(N, D)`.
        """
        # A likelihood has at least two classes, even if the table has one.
        probabilities = np.asarray(self._predictive(X).probs)[:, : len(self.classes_)]
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    @np.errstate(divide="ignore")
    def predict_log_proba(self, X: ArrayLike) -> Float[np.ndarray, "N classes"]:
        """The logarithm of `predict_proba`.

        Args:
            X: `(N, D)`.
        """
        return np.log(self.predict_proba(X))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The most probable label.

        Args:
            X: `(N, D)`.
        """
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def _likelihoods(self) -> tuple[str, dict]:
        count = max(2, len(self.classes_))
        return "probit" if count == 2 else "softmax", {
            "probit": likelihoods.Bernoulli,
            "logit": lambda: likelihoods.Bernoulli("logit"),
            "softmax": lambda: likelihoods.Softmax(count),
            "ordinal": lambda: likelihoods.Ordinal(count),
        }

    def _targets(
        self, likelihood: AbstractLikelihood, y: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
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
        return y
