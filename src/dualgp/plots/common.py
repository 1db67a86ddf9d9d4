"""Axes, colours, labels and checks that the plots share."""

from collections.abc import Iterable

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.transforms import ScaledTranslation

from dualgp._numerics.arrays import ArrayLike, as_float, require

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


def with_legend(ax: Axes) -> Axes:
    """Below the axes, where it hides no data."""
    below = ax.transAxes + ScaledTranslation(0, -0.45, ax.figure.dpi_scale_trans)
    style = {"ncols": 3, "frameon": False, "fontsize": "small", "columnspacing": 1.0}
    if ax.get_legend_handles_labels()[0]:
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=below, **style)
    return ax
