"""Near neighbours, on the host, among points in a kernel's own metric."""

import functools
import math

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial import cKDTree

from dualgp._data.tables import spans
from dualgp._numerics.blas import one_blas_thread

_MOST_AXES = 10  # A k-d tree of more is no quicker than comparing every pair.
_GROWTH = 1.5
_BLOCK_ENTRIES = 2**22


class Space:
    """`points` on their principal axes. A tree sees the leading ones, and the rest break ties."""

    def __init__(self, points: Float[np.ndarray, "N E"]):
        sample = points[:: 1 + len(points) // 4096]
        self.centre = sample.mean(0)
        with one_blas_thread():
            power, axes = np.linalg.eigh((sample - self.centre).T @ (sample - self.centre))
        # A tree prunes best along the columns themselves, so few are left as they are.
        self.axes = axes[:, ::-1][:, :_MOST_AXES] if points.shape[1] > _MOST_AXES else None
        self.is_whole = power[:-_MOST_AXES].sum() <= 1e-3 * power.sum()
        self.points, self.leading = points, self._leading(points)

    @functools.cached_property
    def _tree(self) -> cKDTree:
        return _tree(self.leading)

    def nearest(self, queries: Float[np.ndarray, "Q E"], count: int) -> Int[np.ndarray, "Q K"]:
        """The `count` points nearest to each query, with -1 where there are too few."""
        return self._find(self._tree, queries, count, count)

    def others(self, count: int) -> Int[np.ndarray, "N K"]:
        """For each point, as `nearest` but without itself."""
        own = np.arange(len(self.points))
        return self._find(self._tree, self.points, count, count + 1, own, np.not_equal)

    def earlier(self, rows: Int[np.ndarray, " Q"], count: int) -> Int[np.ndarray, "Q K"]:
        """For each of the ascending `rows`, as `nearest` but among the points before it."""
        found, start = np.empty((len(rows), count), np.int32), 0
        # Each tree holds a little more than the points before its rows, so few have to be skipped.
        wanted = math.ceil(_GROWTH * count + 2 * math.sqrt(count)) + 1
        while start < len(rows):
            size = max(wanted, math.ceil(_GROWTH * rows[start]) + 1)
            own = rows[start : np.searchsorted(rows, size)]
            tree, span = _tree(self.leading[:size]), slice(start, start + len(own))
            found[span] = self._find(tree, self.points[own], count, wanted, own, np.less)
            start = span.stop
        return found

    def _leading(self, points: np.ndarray) -> np.ndarray:
        return points if self.axes is None else (points - self.centre) @ self.axes

    def _find(
        self,
        tree: cKDTree,
        queries: np.ndarray,
        count: int,
        wanted: int,
        own: np.ndarray | None = None,
        is_allowed: np.ufunc = np.less,
    ) -> np.ndarray:
        result = np.full((len(queries), count), -1, np.int32)
        wanted = min(tree.n, wanted if self.is_whole else 3 * wanted)
        # The more axes, the more an exact search costs, and the less a near miss matters.
        slack = max(0, tree.m - 2) / 16
        width = max(wanted, 1) * (1 if self.is_whole else queries.shape[1])
        for span in spans(len(queries) if count else 0, 1 + _BLOCK_ENTRIES // width):
            part = queries[span]
            distance, index = (
                found.reshape(len(part), wanted)
                for found in tree.query(self._leading(part), wanted, eps=slack, workers=-1)
            )
            if not self.is_whole:
                gaps = self.points[index] - part[:, None]
                distance = np.einsum("qke,qke->qk", gaps, gaps)
            if own is not None:
                is_ours = is_allowed(index, own[span, None])
                distance, index = np.where(is_ours, distance, np.inf), np.where(is_ours, index, -1)
            order = np.argsort(distance, axis=1, kind="stable")[:, :count]
            result[span, :wanted] = np.take_along_axis(index, order, axis=1)
        return result


def _tree(points: np.ndarray) -> cKDTree:
    return cKDTree(points, leafsize=32, balanced_tree=False)
