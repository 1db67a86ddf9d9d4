"""How a kernel, a mean or a likelihood tells a fit where it might start, and how far to step."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from types import ModuleType

import numpy as np
from jaxtyping import Float

from dualgp._numerics.arrays import AnyArray, ArrayLike, current_numpy
from dualgp._numerics.modules import Module
from dualgp._numerics.periodogram import peaks

__all__ = ["AbstractPart", "Clues"]

#: Values by the name of their parameter. One in a part that is held is `"base.lengthscale"`.
type Values = Mapping[str, ArrayLike]


@dataclasses.dataclass(frozen=True)
class Clues:
    """A sample of the training rows, from which to propose a start.

    The arrays are NumPy's, or JAX's under `jit`. `clues.numpy` is the module that suits them.

    Args:
        X: The inputs that the part reads.
        targets: Rough values of its latent functions. For a kernel the mean has been removed, and
            for a likelihood they are y itself.
        weights: How much each target counts. Padding and missing targets have none.
        variances: How much of the targets the part may have to explain, the likeliest first.
    """

    X: Float[AnyArray, "N D"]
    targets: Float[AnyArray, "N L"]
    weights: Float[AnyArray, "N L"]
    variances: tuple[ArrayLike, ...] = (1.0,)

    @property
    def numpy(self) -> ModuleType:
        """`numpy`, or `jax.numpy` inside a JAX transformation."""
        return current_numpy()

    @functools.cached_property
    def level(self) -> Float[AnyArray, " L"]:
        """The mean of each column of `targets`."""
        return weighted_mean(self.targets, self.weights)

    @functools.cached_property
    def scatter(self) -> Float[AnyArray, " L"]:
        """The variance of each column of `targets`."""
        return weighted_mean((self.targets - self.level) ** 2, self.weights)

    @functools.cached_property
    def centre(self) -> Float[AnyArray, " D"]:
        """The mean of each column of `X`."""
        return weighted_mean(self.X, self._row_weights)

    @functools.cached_property
    def span(self) -> Float[AnyArray, " D"]:
        """The range of each column of `X`."""
        return self.X.max(0) - self.X.min(0)

    @functools.cached_property
    def spacing(self) -> Float[AnyArray, " D"]:
        """The least distance between two values in each column of `X`. It is 0 if they are one."""
        xp = self.numpy
        gaps = xp.diff(xp.sort(self.X, axis=0), axis=0)
        least = xp.where(gaps > 1e-14 * xp.abs(self.X[0]), gaps, np.inf).min(0)
        return xp.where(least < np.inf, least, 0.0)

    @functools.cached_property
    def spread(self) -> Float[AnyArray, " D"]:
        """A positive unit for each column of `X`: usually, its standard deviation."""
        xp, varies = self.numpy, self.spacing > 0
        stddev = xp.sqrt(weighted_mean((self.X - self.centre) ** 2, self._row_weights))
        # That of a rare 0/1 column is misleadingly small. A constant column follows the others.
        logs = xp.log(xp.where(varies, xp.maximum(stddev, self.spacing), 1.0))
        return xp.exp(xp.where(varies, logs, logs.sum() / xp.maximum(varies.sum(), 1)))

    @functools.cached_property
    def relevance(self) -> Float[AnyArray, " D"]:
        """How much the targets, or their sizes, vary along each column, in standard errors."""
        xp, (count, width) = self.numpy, self.X.shape
        errors = self.targets - self.level
        sizes = xp.abs(errors) - weighted_mean(xp.abs(errors), self.weights)
        terms = xp.hstack([self.weights * errors, self.weights * sizes])
        ordered = terms[xp.argsort(self.X, axis=0, stable=True)]
        scores = []
        for bins in (bins for bins in (2, 8, 32, 128, 512) if 4 * bins <= max(count, 8)):
            sums = ordered[: count - count % bins].reshape(bins, -1, width, terms.shape[1]).sum(1)
            chi_squared = (sums**2).sum(0) / ((terms**2).sum(0) / bins + 1e-300)
            excess = (chi_squared - bins).reshape(width, 2, -1)
            scores.append(excess.sum(2).max(1) / (2 * bins * excess.shape[2]) ** 0.5)
        return xp.where(self.spacing > 0, xp.stack(scores).max(0), -np.inf)

    def periods(self, count: int) -> Float[AnyArray, "count D"]:
        """For each column of `X`, the periods at which a periodogram of the targets stands out.

        Args:
            count: How many to give, the likeliest first.
        """
        spans = self.numpy.where(self.spacing > 0, self.span, self.spread)
        columns = zip(((self.X - self.centre) / spans).T, self.spacing / spans, strict=True)
        errors = self.targets - self.level
        cycles = [peaks(x, errors, self.weights, spacing, count) for x, spacing in columns]
        return spans / self.numpy.stack(cycles, axis=1)

    def replace(self, **changes: object) -> "Clues":
        """A copy with other fields.

        Args:
            **changes: New values by the name of their field.
        """
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    @property
    def _row_weights(self) -> Float[AnyArray, "N 1"]:
        return self.weights.mean(1, keepdims=True)


class AbstractPart(Module):
    """What kernels, means and likelihoods share. In both hooks, `self` arrives unwrapped.

    Example:
        >>> import jax, numpy as np, dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> from dualgp.parameters import Learnable, Real, learnable
        >>> class Step(gp.mean_functions.AbstractMeanFunction):
        ...     where: Learnable = learnable(Real, "where", default=0.0)
        ...
        ...     def at_row(self, x):
        ...         return 5.0 * (x[0] > self.where)
        ...
        ...     def propose(self, clues):
        ...         return [{"where": clues.X.min() + clues.span[0] * k / 4} for k in (2, 1, 3)]
        >>> x = np.arange(1900.0, 2001.0)
        >>> model = gp.gps.Prior(gp.kernels.RBF(), Step()) * gp.likelihoods.Gaussian()
        >>> data = gp.Dataset(x, 5.0 * (x > 1975) + 0.1 * np.cos(x**2))
        >>> gp.initialise(model, data).prior.mean_function.where
        Real(1975.0)
    """

    def propose(self, clues: Clues) -> Sequence[Values]:
        """Candidate starts, which a fit scores by their evidence. There are none by default.

        The first is the best guess at every parameter, and an unset one takes its shape from it.
        Each of the others is tried on top of the best so far, so it names only what it varies,
        and may have NaN for an entry that it leaves alone.

        Args:
            clues: A sample of the training rows.
        """
        return []

    def step_units(self, clues: Clues) -> Values:
        """The change in a parameter that matters about as much as a factor of e in a lengthscale.

        For a positive parameter it is a change in the logarithm. It is 1 for any that is left out.

        Args:
            clues: A sample of the training rows. `variances` holds the prior's variance.
        """
        return {}


def weighted_mean(values: AnyArray, weights: AnyArray) -> AnyArray:
    """Over the rows. It is exact for a constant column, and keeps the digits of timestamps."""
    return values[0] + (weights * (values - values[0])).sum(0) / (weights.sum(0) + 1e-300)


def inside[Item](field: str, values: Mapping[str, Item]) -> dict[str, Item]:
    """The `values` of a part, by the names that they have in whatever holds it in `field`."""
    return {f"{field}.{name}": value for name, value in values.items()}


def joined(proposals: Mapping[str, Sequence[Values]]) -> list[Values]:
    """The proposals of several parts, by the fields that hold them, as those of their holder."""
    named = [[inside(field, values) for values in each] for field, each in proposals.items()]
    first = {name: value for each in named if each for name, value in each[0].items()}
    return [first, *(values for each in named for values in each[1:])]
