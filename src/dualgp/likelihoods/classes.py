"""Class labels 0, 1, 2, ...: binary, ordered, or unordered."""

from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import (
    AnyArray,
    ArrayLike,
    Integer,
    as_float,
    current_numpy,
    require,
    require_count,
)
from dualgp.clues import Clues, Values
from dualgp.likelihoods import gumbel
from dualgp.likelihoods.base import AbstractLikelihood, row_weights
from dualgp.likelihoods.links import CENTRAL_BEND, LINKS, log_sigmoid, require_link
from dualgp.likelihoods.predictive import Row
from dualgp.likelihoods.quadrature import Bend, Number, Scalar, expectation
from dualgp.parameters import (
    Learnable,
    ParameterLike,
    PositiveReal,
    Real,
    learnable,
    left_out,
    parameter_shape,
)


class AbstractClassLikelihood(AbstractLikelihood):
    """A likelihood whose predictions all follow from its class probabilities, `_probs`."""

    num_classes: eqx.AbstractVar[int]

    discrete = True
    _fixed_radius = np.inf
    _columns_remedy = "Pass one column of labels; for one-hot rows, that is y.argmax(axis=1)."

    def check_values(self, y: np.ndarray) -> None:
        super().check_values(y)
        last = self.num_classes - 1
        labels = "0 or 1" if last == 1 else f"from 0 to {last}"
        remedy = (
            f"Recode {self.num_classes} classes with np.unique(y, return_inverse=True)[1]. "
            "Bernoulli takes two classes, and Softmax and Ordinal take num_classes."
        )
        valid = (y >= 0) & (y <= last) & (y == np.round(y))
        require("y", y, valid, f"class labels {labels} for {type(self).__name__}", remedy)

    def _shares(self, is_class: Float[AnyArray, "N C"], weights: AnyArray) -> Float[AnyArray, " C"]:
        """How common each class is, with half a row more of each."""
        counts = (weights * is_class).sum(0) + 0.5
        return counts / counts.sum()

    def _mean(self, mean: Row, variance: Row) -> Row:
        return jnp.sum(self._probs(mean, variance) * np.arange(self.num_classes))

    def _variance(self, mean: Row, variance: Row) -> Row:
        probs, labels = self._probs(mean, variance), np.arange(self.num_classes)
        return jnp.sum(probs * (labels - jnp.sum(probs * labels)) ** 2)

    def _quantile(self, mean: Row, variance: Row, probability: Scalar) -> Row:
        return jnp.sum(jnp.cumsum(self._probs(mean, variance))[:-1] < probability, dtype=float)

    def _sample(self, key: Array, mean: Row, variance: Row, *given: Row) -> Row:
        # Unordered labels have no quantiles to report, but are drawn in the same way.
        return AbstractClassLikelihood._quantile(self, mean, variance, jax.random.uniform(key))


@final
class Bernoulli(AbstractClassLikelihood):
    """Labels 0 and 1, with P(y = 1) = ε + (1 - 2ε) F(f), where ε is `label_noise`.

    Args:
        link: The map F from f to a probability: `"logit"` or `"probit"`.
        label_noise: The chance that a label was flipped, below 0.5. It is not trained.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> latent = gp.distributions.Marginals(jax.numpy.ones(1), jax.numpy.full(1, 3.0))
        >>> print(gp.likelihoods.Bernoulli()(latent).probs.round(3))
        [[0.309 0.691]]
    """

    link: str = eqx.field(static=True)
    label_noise: float = eqx.field(static=True)

    num_classes = 2

    def __init__(self, link: str = "probit", label_noise: ArrayLike = 0.0):
        noise = as_float("label_noise", label_noise)
        if noise.ndim or not 0 <= noise < 0.5:
            raise ValueError(
                f"label_noise must be a number in [0, 0.5), but got {label_noise!r}. "
                "It is the chance that a label was flipped."
            )
        self.link, self.label_noise = require_link(link), float(noise)

    @property
    def log_concave(self) -> bool:  # type: ignore[override]
        """True unless labels may be flipped."""
        return self.label_noise == 0

    def log_density(self, y: Row, f: Row) -> Scalar:
        return self._with_noise(LINKS[self.link].log_cdf((2 * y - 1) * f))

    def latent_targets(self, rows: Dataset) -> tuple[Float[AnyArray, "N _"], ArrayLike]:
        """From the label of each of `rows`."""
        return LINKS[self.link].working_values(rows.y, 1.0, row_weights(rows))

    def _with_noise(self, log_clean: Scalar) -> Scalar:
        if self.label_noise == 0:
            return log_clean
        return jnp.log(self.label_noise + (1 - 2 * self.label_noise) * jnp.exp(log_clean))

    def _bend(self, y: Row, power: Number) -> Bend:
        if self.label_noise == 0:
            return CENTRAL_BEND
        # The sharpest bend is now where the clean probability sinks below the noise.
        location, slope = LINKS[self.link].from_log_odds(float(np.log(self.label_noise)))
        return Bend((2 * y - 1) * location, 3 * slope, 40)

    def _log_predictive(self, y: Row, mean: Row, variance: Row) -> Scalar:
        return self._with_noise(LINKS[self.link].log_mean((2 * y - 1) * mean, variance))

    def _probs(self, mean: Row, variance: Row) -> Row:
        # The rarer label keeps its relative accuracy, and the other is what is left.
        likelier = jnp.where(mean > 0, 1.0, 0.0)
        rarer = jnp.exp(self._log_predictive(1 - likelier, mean, variance))
        return jnp.where(np.arange(2) == likelier, 1 - rarer, rarer)


@final
class Ordinal(AbstractClassLikelihood):
    """Ordered labels with P(y <= k) = sigmoid(cutpoints[k] - f) (McCullagh 1980).

    The cutpoints are learned as the first one and the positive gaps after it. Left out, they
    make the classes equally likely at f = 0, until a fit sets them by how common each class is.

    Args:
        num_classes: The number of classes. Labels run from 0.
        first_cutpoint: The boundary between classes 0 and 1.
        gaps: The `num_classes - 2` distances between neighbouring cutpoints.
    """

    num_classes: int = eqx.field(static=True)
    first_cutpoint: Learnable = learnable(Real, "first_cutpoint", scalar=True)
    gaps: Learnable = learnable(PositiveReal, "gaps")

    log_concave = True

    def __init__(
        self,
        num_classes: Integer,
        first_cutpoint: ParameterLike | None = None,
        gaps: ParameterLike | None = None,
    ):
        self.num_classes = require_count("num_classes", num_classes, minimum=2)
        below = np.arange(1, self.num_classes)
        even = np.log(below / below[::-1])
        self.first_cutpoint = (
            left_out(Real, even[0], "first_cutpoint") if first_cutpoint is None else first_cutpoint
        )
        self.gaps = left_out(PositiveReal, np.diff(even), "gaps") if gaps is None else gaps

    def __check_init__(self) -> None:
        if (shape := parameter_shape(self.gaps)) != (self.num_classes - 2,):
            raise ValueError(
                f"gaps has shape {shape}, but {self.num_classes} classes have "
                f"{self.num_classes - 2} gaps between their cutpoints."
            )

    @property
    def cutpoints(self) -> Float[Array, " cutpoints"]:
        """The `num_classes - 1` boundaries between the classes, in increasing order."""
        first, gaps = paramax.unwrap((self.first_cutpoint, self.gaps))
        return jnp.cumsum(jnp.append(first, gaps))

    def log_density(self, y: Row, f: Row) -> Scalar:
        edges, signs, constant = self._factors(y)
        terms = [jnp.abs(signs[i]) * log_sigmoid(signs[i] * (f - edges[i])) for i in range(2)]
        return constant + terms[0] + terms[1]

    def propose(self, clues: Clues) -> Sequence[Values]:
        """Cutpoints at which f = 0 gives each class its share of `clues`, and wider ones."""
        xp, is_class = clues.numpy, 1.0 * (clues.targets == np.arange(self.num_classes))
        below = xp.cumsum(self._shares(is_class, clues.weights))[:-1]
        edges = xp.log(below / (1 - below))
        return [{"first_cutpoint": c * edges[0], "gaps": c * xp.diff(edges)} for c in (1.0, 1.5)]

    def latent_targets(self, rows: Dataset) -> tuple[Float[AnyArray, "N _"], ArrayLike]:
        """The middle of each label's share of `rows`, on the logistic scale."""
        xp, is_class = current_numpy(), 1.0 * (rows.y == np.arange(self.num_classes))
        shares = self._shares(is_class, row_weights(rows))
        middle = is_class @ (xp.cumsum(shares) - shares / 2)
        return xp.log(middle / (1 - middle))[:, None], 1.0

    def _factors(self, y: Row) -> tuple[Row, Row, Scalar]:
        """Write p(y | f) as sigmoid(f - lower) * sigmoid(upper - f) * (1 - exp(lower - upper)).

        Returns the two edges, the sign of f in each factor (0 where an end class lacks it), and
        the logarithm of the last factor. No difference of probabilities is left to cancel.
        """
        label, last = y.astype(int), self.num_classes - 1
        edges = self.cutpoints[jnp.clip(label + np.array([-1, 0]), 0, last - 1)]
        signs = jnp.where(label == np.array([0, last]), 0.0, np.array([1.0, -1.0]))
        return edges, signs, jnp.pad(jnp.log(-jnp.expm1(-self.gaps)), 1)[label]

    def _bend(self, y: Row, power: Number) -> Bend:
        (lower, upper), _, _ = self._factors(y)
        return Bend((lower + upper) / 2, 2.5 + (upper - lower) / 2, 28)

    def _expected_log_density(self, y: Row, mean: Row, variance: Row) -> Scalar:
        edges, signs, constant = self._factors(y)
        terms = jax.vmap(lambda at: expectation(log_sigmoid, at, variance, CENTRAL_BEND))(
            signs * (mean - edges)
        )
        return constant + jnp.sum(jnp.abs(signs) * terms)

    def _probs(self, mean: Row, variance: Row) -> Row:
        labels = jnp.arange(self.num_classes, dtype=float)
        return jax.nn.softmax(
            jax.lax.map(lambda y: self._log_predictive(y, mean, variance), labels)
        )


@final
class Softmax(AbstractClassLikelihood):
    """Unordered labels, with a latent function for each class and P(y = k) ∝ exp(f[k]).

    The predictive mean and variance are those of the one-hot label.

    Args:
        num_classes: The number of classes. Labels run from 0.
    """

    num_classes: int = eqx.field(static=True)

    log_concave = True

    def __init__(self, num_classes: Integer):
        self.num_classes = require_count("num_classes", num_classes, minimum=2)

    @property
    def num_latents(self) -> int:  # type: ignore[override]
        """One for each class."""
        return self.num_classes

    def log_density(self, y: Row, f: Row) -> Scalar:
        return self._pick(y, jax.nn.log_softmax(f))

    def latent_targets(self, rows: Dataset) -> tuple[Float[AnyArray, "N _"], ArrayLike]:
        """For each of `rows`, a Newton step from the classes' shares, as if those were equal."""
        is_class, count = 1.0 * (rows.y == np.arange(self.num_classes)), self.num_classes
        shares = self._shares(is_class, row_weights(rows))
        return current_numpy().log(count * shares) + count * (is_class - shares), count * (
            1 - shares @ shares
        )

    def _pick(self, y: Row, values: Row) -> Scalar:
        return jnp.sum(jnp.where(np.arange(self.num_classes) == y, values, 0.0))

    def _expected_log_density(self, y: Row, mean: Row, variance: Row) -> Scalar:
        return self._pick(y, mean) - gumbel.expected_logsumexp(mean, variance)

    def _log_predictive(self, y: Row, mean: Row, variance: Row) -> Scalar:
        return self._pick(y, gumbel.log_expected_softmax(mean, variance))

    def _probs(self, mean: Row, variance: Row) -> Row:
        return jnp.exp(gumbel.log_expected_softmax(mean, variance))

    def _mean(self, mean: Row, variance: Row) -> Row:
        return self._probs(mean, variance)

    def _variance(self, mean: Row, variance: Row) -> Row:
        probs = self._probs(mean, variance)
        return probs * (1 - probs)

    def _quantile(self, mean: Row, variance: Row, probability: Scalar) -> Row:
        raise TypeError(
            "Softmax classes have no order, so no interval. Use probs, or the Ordinal likelihood."
        )
