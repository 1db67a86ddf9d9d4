"""The reference EP, one update at a time."""

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes

from dualgp._numerics.arrays import ArrayLike, Integer
from dualgp.plots.common import axes_or_new, legend_names, padded, probabilities, with_legend
from dualgp.reference import EPResult
from dualgp.reference.yardsticks import on_grid


def ep_ellipse(
    result: EPResult,
    updates: Integer | None = None,
    *,
    levels: ArrayLike = (0.5, 0.95),
    names: Iterable | None = None,
    ax: Axes | None = None,
) -> Axes:
    """EP's Gaussian over the exact posterior of two coefficients.

    Args:
        result: What `dualgp.reference.ep_logit` returned.
        updates: How many site updates to show the state after: 0 is the start. The default is all.
        levels: The probability inside each contour and ellipse.
        names: The two coefficients'.
        ax: Where to draw.
    """
    if not isinstance(result, EPResult):
        raise TypeError(f"result must come from ep_logit, but got {type(result).__name__}.")
    updates = len(result.trace) if updates is None else updates
    gaussian, shares = result.after(updates), np.unique(probabilities("levels", levels)).tolist()
    ellipses, exact = [gaussian.ellipse(share) for share in shares], on_grid(result.model)
    labels, ax = legend_names(names, 2, "Coefficient"), axes_or_new(ax)
    heights = exact.contour_levels(shares)
    greys = [str(shade) for shade in np.linspace(0.9, 0.72, len(shares))]
    ax.contourf(*exact.coordinates, exact.density, [*heights, np.inf], colors=greys)
    masses = ", ".join(f"{100 * share:g}%" for share in shares)
    ax.fill([], [], color="0.8", label=f"Exact ({masses})")
    ax.plot(*exact.mean, "+", color="black", ms=9, label="Exact mean", zorder=4)
    for index, ellipse in enumerate(ellipses):
        ax.plot(*ellipse, color="C0", label=None if index else f"EP ({masses})")
    ax.plot(*gaussian.mean, "o", color="C0", ms=4)
    title = "At the start"
    if updates:
        before = result.after(updates - 1).ellipse(shares[-1])
        ax.plot(*before, color="C1", linestyle=":", lw=1.2, label="One update earlier", zorder=1)
        ellipses.append(before)
        last = result.trace[updates - 1]
        title = f"Update {updates} of {len(result.trace)}: sweep {last.sweep}, row {last.row}"
    # The frame holds still from one update to the next, unless an ellipse would leave it.
    core = exact.coordinates[:, exact.density >= heights[0] / 10]
    xlim, ylim = padded(np.hstack([core, *ellipses]).T)
    ax.set(xlim=xlim, ylim=ylim, xlabel=labels[0], ylabel=labels[1], title=title)
    return with_legend(ax)
