"""A model over two of its columns, with the others held fixed."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from dualgp.explanations.views import AbstractView, Name
from dualgp.plots import common

_SIDE, _MOST_MARKED = 80, 2000


class Plane:
    """`rows` are those of a grid, the first of the `columns` varying fastest."""

    def __init__(self, view: AbstractView, columns: Sequence[Name], at: Mapping | None):
        self.view, self.indices = (
            view,
            [] if isinstance(columns, str) else list(map(view.position, columns)),
        )
        if len(self.indices) != 2 or len(set(self.indices)) != 2:
            raise ValueError(f"columns must name two different columns, but got {columns!r}.")
        self.grids = [view.grid(index, _SIDE) for index in self.indices]
        meshes = (mesh.ravel() for mesh in np.meshgrid(*self.grids))
        self.rows = view.held(dict(zip(self.indices, meshes, strict=True)), at)

    def draw_mean(self, ax: Axes, output: Name | None) -> int:
        """Gives the position of the output or class that was drawn."""
        view, classes = self.view, common.num_classes(self.view.model.likelihood)
        values = view.expected(self.rows)
        shown = min(classes == 2, values.shape[1] - 1)
        shown = int(shown) if output is None else view.position(output, view.outputs)
        name = common.output_label(view, shown)
        self.draw(ax, values[:, shown], f"P({name})" if classes else f"Mean of {name}", "viridis")
        return shown

    def draw(self, ax: Axes, values: np.ndarray, label: str, colours: str) -> None:
        axes = zip((ax.xaxis, ax.yaxis), self.indices, self.grids, strict=True)
        x, y = (common.along(axis, self.view, index, grid) for axis, index, grid in axes)
        table = values.reshape(len(y), len(x))
        mesh = ax.pcolormesh(x, y, table, cmap=colours, shading="nearest", rasterized=True)
        ax.figure.colorbar(mesh, ax=ax, label=label)
        across, up = (common.column_label(self.view, index) for index in self.indices)
        ax.set(xlabel=across, ylabel=up)

    def mark_rows(self, ax: Axes) -> None:
        if not set(self.indices) & set(self.view.levels):
            sample = self.view.sample(min(_MOST_MARKED, len(self.view.columns[0])))
            style: dict = {"ms": 3, "mew": 0, "color": "tab:cyan", "scalex": False, "scaley": False}
            ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())
            ax.plot(*(sample[index] for index in self.indices), ".", label="Data", **style)
            common.with_legend(ax)
