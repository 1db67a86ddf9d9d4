"""The estimators' prior, on the inputs that an `Encoding` gives."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import paramax

from dualgp import kernels
from dualgp._initialise.slots import unwrapped
from dualgp.estimators.encoding import Encoding
from dualgp.estimators.reading import DAY
from dualgp.estimators.table import Scaling
from dualgp.gps import Prior
from dualgp.kernels import AbstractKernel
from dualgp.kernels.base import summands
from dualgp.kernels.columns import active_columns
from dualgp.kernels.guesses import usual_lengthscale
from dualgp.kernels.stationary import AbstractRadialKernel
from dualgp.mean_functions import Constant
from dualgp.parameters import PositiveReal, left_out
from dualgp.priors import LogNormal, Pooled

KERNELS = {
    "rbf": kernels.RBF,
    "matern12": kernels.Matern12,
    "matern32": kernels.Matern32,
    "matern52": kernels.Matern52,
    "rational_quadratic": kernels.RationalQuadratic,
}

_FEW = 12  # Levels. More have too few rows each for a function of their own, and get an offset too.

#: A kernel to start from, a class from `KERNELS`, or `None` for the default.
type Given = AbstractKernel | Callable | None


def prior_for(given: Given, encoding: Encoding, *, keeps_rows: bool, is_gaussian: bool) -> Prior:
    """By default a smooth part and a rough one, unless inducing inputs alone must carry them."""
    width, count = len(encoding.names), encoding.num_continuous
    levels, parts = range(count, width), []

    def part(kind: Callable, columns: Sequence[int], is_spare: bool = False) -> AbstractKernel:
        dims = None if len(columns) == width else columns
        if not (keeps_rows and is_gaussian):
            return default_kernel(kind, len(columns), dims)
        # Smooth functions with little noise need loose priors, and a spare part that can fade.
        pooling = 5.0, float(np.clip(16 / width, 0.3, 4.0))
        return default_kernel(kind, len(columns), dims, pooling, (-12.0 * is_spare, 8.0))

    if isinstance(given, AbstractKernel):
        own = range(len(encoding.numbers))
        if own:
            whole = given if len(own) == width else kernels.Sum(summands(given), active_dims=own)
            parts = [whole] if len(own) == count else summands(whole)
        if extra := range(len(own), count):
            parts.append(part(kernels.RBF, extra))
    elif count:
        parts = [part(given or kernels.RBF, range(count))]
        if keeps_rows and given is None:
            parts.append(part(kernels.Matern12, range(count), is_spare=True))
    if levels:
        # Each level has its own version of the function.
        alike = part(kernels.Categorical, levels)
        unit = alike._replace(variance=paramax.non_trainable(PositiveReal(1.0)))
        parts = [_summed(parts) * unit if parts else alike]
    sizes = [len(column.levels or ()) for column in encoding.categories]
    if many := [i for i, size in zip(levels, sizes, strict=True) if size > _FEW]:
        parts.append(part(kernels.Categorical, many))
    # A trend of its own, without which a forecast falls back to the mean as the detail fades.
    times = [i for i, c in enumerate(encoding.numbers) if c.periods or "dates" in c.kind]
    if times and not isinstance(given, AbstractKernel):
        parts.append(part(kernels.Matern32, times))
    return Prior(_summed(parts), Constant())


def unscaled_columns(given: Given, num_numbers: int) -> list[int]:
    """Those that a user's kernel reads as levels or as degrees, which must reach it as they are."""
    is_own = isinstance(given, AbstractKernel) and num_numbers > 0
    return sorted(given._roles(num_numbers)) if is_own else []  # type: ignore[union-attr]


def default_kernel(
    kind: Callable,
    num_columns: int,
    active_dims: Sequence[int] | None = None,
    pooling: tuple[float, float] = (2.0, 0.3),
    log_variance: tuple[float, float] = (0.0, 2.0),
) -> AbstractKernel:
    """A lengthscale for each column. They are pooled, or a small, wide table would overfit them.

    `log_variance` is the mode and the width of a prior that keeps it finite on separable classes.
    """
    pooled = Pooled(math.log(usual_lengthscale(num_columns)), *pooling)
    mode, stddev = log_variance
    lengthscale = left_out(partial(PositiveReal, prior=pooled), np.ones(num_columns), "lengthscale")
    wide = LogNormal(mode + stddev**2, stddev)
    variance = left_out(partial(PositiveReal, prior=wide), 1.0, "variance")
    return kind(lengthscale, variance, active_dims=active_dims)


def lengthscales(prior: Prior, encoding: Encoding, scaling: Scaling) -> dict[str, dict[str, float]]:
    """Of the radial kernels and those on levels, each named by its place in the prior."""
    names, units, found = encoding.names, np.ones(len(encoding.names)), {}
    is_time = np.array([column.kind != "numbers" for column in encoding.numbers], bool)
    units[: len(is_time)] = scaling.spread / np.where(is_time, DAY, 1.0)

    def visit(kernel: AbstractKernel, columns: np.ndarray, path: str) -> None:
        columns = columns[active_columns(kernel, len(columns))]
        if isinstance(kernel, kernels.Coregional):
            visit(kernel.base, columns[:-1], path)
        elif isinstance(kernel, kernels.Sum | kernels.Product):
            for index, part in enumerate(kernel.kernels):
                visit(part, columns, f"{path}[{index}]")
        elif isinstance(kernel, AbstractRadialKernel | kernels.Categorical):
            values = np.asarray(kernel.lengthscale) * units[columns]
            own = {names[i]: float(value) for i, value in zip(columns, values, strict=True)}
            found[type(kernel).__name__ + path] = own

    for index, kernel in enumerate(parts := unwrapped(prior).kernels):
        # A model of several outputs has one more input.
        width = len(names) + isinstance(summands(kernel)[0], kernels.Coregional)
        visit(kernel, np.arange(width), f"[{index}]" * (len(parts) > 1))
    return found


def _summed(parts: list[AbstractKernel]) -> AbstractKernel:
    return parts[0] if len(parts) == 1 else kernels.Sum(parts)
