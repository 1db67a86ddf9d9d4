"""What a model of any width is made of, and what its inputs do."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from dualgp._numerics.arrays import ArrayLike, Integer, require_count
from dualgp.explanations import effects
from dualgp.explanations.views import AbstractView, Explained, Name, viewing
from dualgp.kernels import AbstractKernel, Coregional, Product, Sum
from dualgp.kernels.base import summands
from dualgp.plots import common
from dualgp.plots.common import axes_or_new, column_label, latent_label, with_legend
from dualgp.plots.planes import Plane

_CURVE_POINTS = 1000


def components(
    model: Explained,
    data: object = None,
    column: Name = 0,
    *,
    values: object = None,
    at: Mapping | None = None,
    output: Name | None = None,
    level: ArrayLike = 0.95,
    names: Iterable | None = None,
    axes: Sequence[Axes] | np.ndarray | None = None,
) -> list[Axes]:
    """Each summand of the kernel along one column, with its band, on axes of its own.

    Args:
        model: Any fitted model, or a fitted estimator.
        data: As for `dualgp.effect`.
        column: The name or position of the one to draw along.
        values: Of that column. By default they span it.
        at: Values of the other columns, by name. By default each is at its median or mode.
        output: As for `dualgp.effect`.
        level: The probability inside the bands.
        names: One for each summand. By default they are the kernels'.
        axes: Where to draw: one for each summand.
    """
    with viewing(model, data) as view:
        index, (latent, unit) = view.position(column), view.latent(output)
        grid = view.grid(index, _CURVE_POINTS) if values is None else view.read(index, values)
        parts = view.model.components(view.inputs(view.held({index: grid}, at), latent))
        kernels = view.model.prior.kernels
        kinds = map(_kind, summands(kernels[latent % len(kernels)]))
        titles = common.legend_names(kinds if names is None else names, len(parts), "")
        found = common.several_axes(axes, len(parts), 1, (7, 0.8 + 1.9 * len(parts)))
        for ax, part, title in zip(found, parts, titles, strict=True):
            mean, stddev = view.own(part[0], latent), np.sqrt(view.own(part[1], latent))
            _curve(ax, view, index, grid, unit * mean, abs(unit) * stddev, level)
            ax.set_title(title, loc="left", fontsize="medium")
            ax.set(ylabel=latent_label(view, output))
        found[-1].set(xlabel=column_label(view, index))
        with_legend(found[-1])
    return found


def _kind(kernel: AbstractKernel) -> str:
    if isinstance(kernel, Coregional):
        return _kind(kernel.base)
    if isinstance(kernel, Product):
        each = [(_kind(part), len(summands(part))) for part in kernel.kernels]
        return " × ".join(kind if count == 1 else f"({kind})" for kind, count in each)
    return (
        " + ".join(map(_kind, kernel.kernels)) if isinstance(kernel, Sum) else type(kernel).__name__
    )


def effect(
    model: Explained,
    data: object,
    column: Name,
    *,
    values: object = None,
    output: Name | None = None,
    level: ArrayLike = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """The curve of `dualgp.effect` with its band, over a rug of the column's values.

    Args:
        model: As for `dualgp.effect`.
        data: As for `dualgp.effect`.
        column: As for `dualgp.effect`.
        values: As for `dualgp.effect`.
        output: As for `dualgp.effect`.
        level: The probability inside the band.
        ax: Where to draw.
    """
    with viewing(model, data) as view:
        found, index = effects.effect_in(view, column, values, output), view.position(column)
        ax = axes_or_new(ax)
        ax.axhline(0, color="0.6", lw=0.8)
        _curve(ax, view, index, found.values, found.mean, found.stddev, level)
        if index not in view.levels:
            rug = view.sample(200)[index]
            rug = rug[(found.values.min() <= rug) & (rug <= found.values.max())]
            style: dict = {"color": "0.3", "alpha": 0.4, "transform": ax.get_xaxis_transform()}
            ax.plot(rug, np.full(len(rug), 0.02), "|", **style)
        quantity = latent_label(view, output)
        ax.set(xlabel=column_label(view, index), ylabel=f"Effect on {quantity}")
    return with_legend(ax)


def _curve(
    ax: Axes,
    view: AbstractView,
    index: int,
    grid: np.ndarray,
    mean: np.ndarray,
    stddev: np.ndarray,
    level: ArrayLike,
) -> None:
    level = common.probabilities("level", level).item()
    reach, label = ndtri((1 + level) / 2) * stddev, f"{100 * level:g}% interval"
    x = common.along(ax.xaxis, view, index, grid)
    if index in view.levels:
        ax.errorbar(x, mean, reach, fmt="o", ms=4, color="C0", label=f"Mean and {label}")
    else:
        ax.plot(x, mean, color="C0", lw=1.2, label="Mean")
        ax.fill_between(x, mean - reach, mean + reach, color="C0", alpha=0.22, lw=0, label=label)


def importance(
    model: Explained, data: object = None, *, most: Integer = 20, ax: Axes | None = None
) -> Axes:
    """The ranking of `dualgp.importance`, as bars.

    Args:
        model: As for `dualgp.importance`.
        data: As for `dualgp.importance`.
        most: How many columns to show.
        ax: Where to draw.
    """
    most, shares = require_count("most", most), effects.importance(model, data)
    ax, names = axes_or_new(ax), list(shares)[:most]
    ax.barh(range(len(names)), [shares[name] for name in names], color="C0")
    ax.set_yticks(range(len(names)), map(common.name_label, names))
    note = f" ({most} of {len(shares)} columns)" if len(shares) > most else ""
    ax.set(
        xlabel=f"Share of the variance that it has a part in{note}", ylim=(len(names) - 0.4, -0.6)
    )
    return ax


def maps(
    model: Explained,
    data: object = None,
    columns: Sequence[Name] = (0, 1),
    *,
    at: Mapping | None = None,
    output: Name | None = None,
    axes: Sequence[Axes] | np.ndarray | None = None,
) -> list[Axes]:
    """Two maps over two columns: the predictive mean, and the latent standard deviation.

    Args:
        model: Any fitted model, or a fitted estimator.
        data: As for `dualgp.effect`. Its rows are marked on the second map.
        columns: The names or positions of those to draw across and up.
        at: Values of the other columns, by name. By default each is at its median or mode.
        output: The name or position of an output or a class. By default the first, or the second of
            two classes.
        axes: Where to draw: two of them.
    """
    with viewing(model, data) as view:
        plane = Plane(view, columns, at)
        found = common.several_axes(axes, 1, 2, (11, 4.2))
        shown = plane.draw_mean(found[0], output)
        own = view.outputs[shown] if view.latents == view.outputs else None
        latent, unit = view.latent(own)
        variance = view.model.marginals(view.inputs(plane.rows, latent))[1]
        stddev = unit * np.sqrt(view.own(variance, latent))
        plane.draw(found[1], stddev, f"Latent s.d. of {latent_label(view, own)}", "magma")
        plane.mark_rows(found[1])
    return found
