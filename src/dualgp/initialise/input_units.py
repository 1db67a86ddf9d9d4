"""Start a kernel in the units of its columns, where a parameter left at 1 is far from those.

With a lengthscale much too short, no row is correlated with an inducing input. Much too long, and
every row is alike. Either way the signal looks like noise, and there is no gradient to follow.
"""

import operator

import equinox as eqx
import numpy as np
from jaxtyping import Float, PyTree

from dualgp._numerics.arrays import AnyArray, as_float, is_traced, numpy_for, to_device
from dualgp.inducing import grid_spacing
from dualgp.kernels import Linear, Polynomial
from dualgp.kernels.base import AbstractCombination
from dualgp.kernels.columns import active_columns
from dualgp.kernels.stationary import AbstractRadialKernel, usual_lengthscale
from dualgp.parameters import inverse_softplus, is_free

MISMATCH = 5.0  # A start that is off by a smaller factor is left to the optimiser.
_FURTHEST = 3.0  # Lengthscales from a typical row to its nearest inducing input.


def in_units_of_inputs(
    kernel: PyTree, X: Float[AnyArray, "N D"], Z: Float[AnyArray, "M D"]
) -> PyTree:
    """This is in NumPy unless it is traced: compiling it would take far longer than running it."""
    if isinstance(kernel, tuple):
        return tuple(in_units_of_inputs(part, X, Z) for part in kernel)
    if not isinstance(kernel, AbstractCombination | AbstractRadialKernel | Linear | Polynomial):
        return kernel
    columns = np.array(active_columns(kernel, X.shape[1]))
    X, Z = X[:, columns], Z[:, columns]
    if isinstance(kernel, AbstractCombination):
        return eqx.tree_at(lambda k: k.kernels, kernel, in_units_of_inputs(kernel.kernels, X, Z))
    is_radial = isinstance(kernel, AbstractRadialKernel)
    name, propose = ("lengthscale", _lengthscale) if is_radial else ("variance", _slope_variance)
    if not is_free(getattr(kernel, name)):
        return kernel
    raw_of = operator.attrgetter(f"{name}.raw")
    raw = as_float(name, raw_of(kernel))
    is_unset = numpy_for(raw).allclose(raw, inverse_softplus(1.0), rtol=1e-12, atol=0)
    if not is_traced(is_unset) and not is_unset:
        return kernel
    start, is_off = propose(X, Z, is_shared=raw.ndim == 0)
    raw = numpy_for((raw, X, Z)).where(is_unset & is_off, inverse_softplus(start), raw)
    return eqx.tree_at(raw_of, kernel, to_device(raw))


def _lengthscale(X: Float[AnyArray, "N D"], Z: Float[AnyArray, "M D"], is_shared: bool) -> tuple:
    """A start for each column, or one for all, and whether 1 is too far from it."""
    numpy = numpy_for((X, Z))
    origin = numpy.median(X, axis=0)
    X, Z = X - origin, Z - origin
    # The smallest step stands in for the spread of a rare 0/1 column, which is misleadingly small.
    step = numpy.where(numpy.abs(X) > 1e-13 * numpy.abs(origin), numpy.abs(X), np.inf).min(0)
    varies = numpy.isfinite(step)
    # Of both, because the inducing inputs may be bunched, and the rows may be part of a stream.
    spread = numpy.maximum(numpy.maximum(X.std(0), Z.std(0)), numpy.where(varies, step, 0.0))
    if is_shared:
        varies, spread = varies.any(), numpy.sqrt(numpy.mean(spread**2))
    spread, usual = numpy.where(varies, spread, 1.0), usual_lengthscale(X.shape[1])
    squared = numpy.sum(X**2, axis=1)[:, None] + numpy.sum(Z**2, axis=1) - 2 * X @ Z.T
    is_too_short = numpy.median(squared.min(1)) > _FURTHEST**2
    # No longer than the spacing of a grid of inducing inputs, or a quick signal is lost.
    start = spread * min(usual, grid_spacing(*Z.shape))
    return start, varies & ((is_too_short & (start > 1)) | (MISMATCH * usual * spread < 1))


def _slope_variance(X: Float[AnyArray, "N D"], Z: Float[AnyArray, "M D"], is_shared: bool) -> tuple:
    """As `_lengthscale`, for the variance that multiplies `x x'`."""
    numpy = numpy_for((X, Z))
    size = numpy.maximum(numpy.mean(X**2, axis=0), numpy.mean(Z**2, axis=0))
    size = numpy.where(numpy.any(X != 0, axis=0), size, 1.0)
    if is_shared:  # Suit the column that is least far off, so that no column is lost.
        size = numpy.clip(1.0, size.min(), size.max())
    return 1 / size, numpy.abs(numpy.log(size)) > 2 * np.log(MISMATCH)
