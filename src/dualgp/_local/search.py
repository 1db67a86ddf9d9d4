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


class GroupedSpace:
    """`Space`, for points whose last `num_groups` columns are levels that share an offset.

    Rows of one level correlate however far apart they are, which no distance can express. So up to
    half of the neighbours are the nearest of a point's own levels.
    """

    def __init__(self, points: Float[np.ndarray, "N E"], num_groups: int):
        self.width = points.shape[1] - num_groups
        self.points, self.levels = points[:, : self.width], points[:, self.width :]
        self.whole, self.known = Space(self.points), [np.unique(own) for own in self.levels.T]
        self.apart = 1 + 4 * np.linalg.norm(np.ptp(self.points, axis=0))
        self.groups = [Space(self._within(i, points)) for i in range(num_groups)]

    def nearest(self, queries: Float[np.ndarray, "Q E"], count: int) -> Int[np.ndarray, "Q K"]:
        own = [
            g.nearest(self._within(i, queries), self._share(count))
            for i, g in enumerate(self.groups)
        ]
        return self._merged(
            own, queries[:, self.width :], self.whole.nearest(queries[:, : self.width], count)
        )

    def others(self, count: int) -> Int[np.ndarray, "N K"]:
        own = [group.others(self._share(count)) for group in self.groups]
        return self._merged(own, self.levels, self.whole.others(count))

    def earlier(self, rows: Int[np.ndarray, " Q"], count: int) -> Int[np.ndarray, "Q K"]:
        own = [group.earlier(rows, self._share(count)) for group in self.groups]
        return self._merged(own, self.levels[rows], self.whole.earlier(rows, count))

    def _share(self, count: int) -> int:
        return count // (2 * len(self.groups))

    def _within(self, group: int, points: np.ndarray) -> np.ndarray:
        """With each level moved well away from the others, and a few axes to order its rows."""
        codes = np.searchsorted(self.known[group], points[:, self.width + group])
        leading = self.whole._leading(points[:, : self.width])[:, : _MOST_AXES - 1]
        return np.column_stack([self.apart * codes, leading])

    def _merged(self, own: list[np.ndarray], levels: np.ndarray, near: np.ndarray) -> np.ndarray:
        if not own:
            return near
        own = [
            np.where(self.levels[index, i] == levels[:, i, None], index, -1)
            for i, index in enumerate(own)
        ]
        index = np.hstack([*own, near])
        order = np.argsort(index, axis=1, kind="stable")
        repeats = np.diff(np.take_along_axis(index, order, axis=1), prepend=-1) == 0
        np.put_along_axis(is_spare := np.empty_like(repeats), order, repeats, axis=1)
        first = np.argsort(is_spare, axis=1, kind="stable")[:, : near.shape[1]]
        return np.take_along_axis(np.where(is_spare, -1, index), first, axis=1)


def _tree(points: np.ndarray) -> cKDTree:
    return cKDTree(points, leafsize=32, balanced_tree=False)
