"""Axes, colours, labels and checks that the plots share."""

from collections.abc import Iterable, Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgba_array
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.transforms import ScaledTranslation

from dualgp._numerics.arrays import ArrayLike, as_float, require
from dualgp.explanations.views import AbstractView, Name
from dualgp.likelihoods import LOG_LINKED

SEED = 741_852_963  # A common seed would repeat the draws that simulated a user's data.


def num_classes(likelihood: object) -> int:
    return getattr(likelihood, "num_classes", 0)


def padded(points: np.ndarray) -> np.ndarray:
    low, high = points.min(axis=0), points.max(axis=0)
    margin = np.where(high > low, 0.05 * (high - low), 1.0)
    return np.column_stack([low - margin, high + margin])


def probabilities(name: str, value: ArrayLike) -> np.ndarray:
    array = np.asarray(as_float(name, value))
    require(name, array, (array > 0) & (array < 1), "between 0 and 1", "For 95%, pass 0.95.")
    return array


def literal(label: object) -> str:
    """`label` to the letter: matplotlib typesets `$...$`, and hides legend entries with a `_`."""
    text = str(label).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + text if text.startswith("_") else text


def legend_names(names: Iterable | None, count: int, noun: str) -> list[str]:
    if names is None:
        return [f"{noun or 'Output'} {index}" for index in range(count)]
    names = [names] if isinstance(names, str) else list(names)
    if len(names) != count:
        raise ValueError(f"names must have {count} entries, but has {len(names)}.")
    return [literal(name) for name in names]


def palette(count: int) -> np.ndarray:
    if count <= len(plt.rcParams["axes.prop_cycle"]):
        return to_rgba_array([f"C{index}" for index in range(count)])
    return plt.colormaps["turbo"](np.linspace(0.05, 0.95, count))


def axes_or_new(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def several_axes(
    axes: Sequence[Axes] | np.ndarray | None, rows: int, columns: int, size: tuple
) -> list[Axes]:
    if axes is None:
        axes = plt.subplots(rows, columns, sharex=True, figsize=size, layout="constrained")[1]
    if len(found := list(np.ravel(np.array(axes, object)))) != rows * columns:
        raise ValueError(f"axes must hold {rows * columns} axes, but holds {len(found)}.")
    return found


def along(axis: Axis, view: AbstractView, index: int, values: np.ndarray) -> np.ndarray:
    """Where some `values` of a column go on `axis`, which is given ticks to suit."""
    if index in view.levels:
        names = (
            "missing" if v is None else f"{v:g}" if isinstance(v, float) else v for v in values
        )
        labels = list(map(literal, names))
        is_crowded = axis.axes.xaxis is axis and sum(map(len, labels)) > 40
        style: dict = {"rotation": 45, "ha": "right"} if is_crowded else {}
        axis.set_ticks(range(len(values)), labels, **style)
        return np.arange(len(values))
    if values.dtype.kind == "M":
        axis.update_units(values)
        axis.set_major_locator(locator := AutoDateLocator())
        axis.set_major_formatter(ConciseDateFormatter(locator))
    return values


def name_label(name: object) -> str:
    return f"x[{name}]" if isinstance(name, int) else literal(name)


def column_label(view: AbstractView, index: int) -> str:
    return "x" if view.names == [0] else name_label(view.names[index])


def output_label(view: AbstractView, index: int) -> str:
    name = view.outputs[index]
    if num_classes(view.model.likelihood):
        return f"class {name}" if name == index else literal(name)
    return literal(
        view.target if len(view.outputs) == 1 else f"y[{name}]" if name == index else name
    )


def latent_label(view: AbstractView, output: Name | None) -> str:
    """What a latent function is, in the user's terms where it has any."""
    likelihood, (latent, unit) = view.model.likelihood, view.latent(output)
    if likelihood.noise_field is not None:
        return output_label(view, latent) if latent < len(view.outputs) else "log noise variance"
    if isinstance(likelihood, LOG_LINKED):
        return f"log {output_label(view, 0)}"
    if num_classes(likelihood) == likelihood.num_latents or num_classes(likelihood) == 2:
        shown = latent if likelihood.num_latents > 1 else (len(view.outputs) - 1) * (unit > 0)
        return f"the score for {output_label(view, shown)}"
    return "f" if likelihood.num_latents == 1 else f"f[{latent}]"


def with_legend(ax: Axes) -> Axes:
    """Below the axes, where it hides no data."""
    below = ax.transAxes + ScaledTranslation(0, -0.45, ax.figure.dpi_scale_trans)
    style = {"ncols": 3, "frameon": False, "fontsize": "small", "columnspacing": 1.0}
    if ax.get_legend_handles_labels()[0]:
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=below, **style)
    return ax
