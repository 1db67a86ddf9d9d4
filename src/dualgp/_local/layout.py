"""The order of the training rows, their neighbours, and where the inducing inputs go."""

import numpy as np
from jaxtyping import Float, Int

from dualgp._local.neighbours import coordinates, groups_of, reference_rows
from dualgp._local.search import GroupedSpace
from dualgp.gps import Prior
from dualgp.inducing import centres_in
from dualgp.kernels.columns import columns_as

_CLUSTERED_ROWS = 4096


def random_order(X: np.ndarray, y: np.ndarray) -> Int[np.ndarray, " N"]:
    """A shuffle that puts the same rows in the same order, however they come."""
    columns, rng = [*X.T, *np.nan_to_num(y).T], np.random.default_rng(0)
    position = np.zeros(len(X))
    for column, direction in zip(columns, rng.normal(size=len(columns)), strict=True):
        position += (column - column.min()) * (direction / (np.ptp(column) or 1.0))
    return np.argsort(position, kind="stable")[rng.permutation(len(X))]


def sample_ranks(num_rows: int, count: int, sure: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`count` places in the order, those that are `sure` among them, and how many each stands for.

    Early rows have distant neighbours, and say most about long scales. So more are taken:
    a quarter of the sample is spread evenly over the logarithm of the rank.
    """
    ranks = np.arange(num_rows)
    if num_rows <= count:
        return ranks, np.ones(num_rows)
    early = 1 / (ranks + count / 16)
    chance = count * (0.75 / num_rows + 0.25 * early / early.sum())
    chance[sure[sure >= 0]] = 2.0
    while (chance > 1).any():
        is_sure = chance >= 1
        scale = (count - is_sure.sum()) / chance[~is_sure].sum()
        chance = np.where(is_sure, 1.0, chance * scale)
    chosen = np.searchsorted(np.cumsum(chance), np.arange(count) + 0.5)
    return chosen, num_rows / chance[chosen] / np.sum(1 / chance[chosen])


class Layout:
    """The rows of `X` in `order`, as the kernels of `prior` see them."""

    def __init__(self, prior: Prior, X: np.ndarray, order: np.ndarray):
        self.X, self.order = X, order
        self.can_average = not any(kernel._roles(X.shape[1]) for kernel in prior.kernels)
        points = np.asarray(coordinates(prior, reference_rows(X), X))[order]
        groups = groups_of(prior.kernels, X.shape[1])
        self.offsets = set(groups) - set(columns_as(prior.kernels, X.shape[1], "output"))
        self.space = GroupedSpace(points, len(groups))

    def inducing_inputs(self, count: int) -> Float[np.ndarray, "M D"]:
        sample = slice(max(_CLUSTERED_ROWS, 4 * count))
        rows = self.X[self.order[sample]]
        Z = centres_in(self.space.points[sample], rows, count, self.can_average)
        for column in self.offsets:
            levels, counts = np.unique(rows[:, column], return_counts=True)
            # They cannot hold that many offsets. On one level, they differ by the rest alone.
            if len(levels) > count:
                Z[:, column] = levels[counts.argmax()]
        return Z

    def blocks(self, ranks: Int[np.ndarray, " S"], count: int) -> Int[np.ndarray, "S n"]:
        """For the rows at `ranks`: their nearest earlier rows, and then themselves."""
        return self._as_rows(np.column_stack([self.space.earlier(ranks, count), ranks]))

    def roughest(self, y: Float[np.ndarray, "N L"], count: int) -> Int[np.ndarray, " count"]:
        """The ranks of the rows that differ most from their nearest earlier row, for its distance.

        A few of them can decide how much noise there is, and a random sample would miss those.
        """
        points, y = self.space.points, y[self.order]
        width = max(1, 2 * len(self.space.groups))  # The first is then of a row's own level.
        nearest = self.space.earlier(np.arange(len(y)), width)[:, 0].clip(0)
        distance = np.linalg.norm(points - points[nearest], axis=1)
        jumps = np.nansum((y - y[nearest]) ** 2, axis=1)
        roughness = jumps / (distance + (1e-6 * distance.mean() or 1.0))
        return np.sort(np.argsort(-roughness, kind="stable")[:count])

    def others(self, count: int) -> Int[np.ndarray, "N K"]:
        """For every row of `X`, its nearest other rows."""
        return self._as_rows(self.space.others(count))[np.argsort(self.order)]

    def _as_rows(self, ranks: np.ndarray) -> np.ndarray:
        return np.append(self.order, -1).astype(np.int32)[ranks]
