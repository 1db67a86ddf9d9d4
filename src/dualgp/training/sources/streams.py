"""Training batches from an iterable whose pieces have any sizes, in bounded memory.

A stochastic step takes its batch for a random sample, and forgets earlier ones. So the rows are
read in blocks, and each block is shuffled and trained on as one epoch of in-memory data would be.
"""

import itertools
import warnings
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import AnyArray, ArrayLike, as_float, require
from dualgp.training.sources.batches import AbstractBatches, AbstractSource, Gathered, example_batch
from dualgp.training.sources.devices import Devices
from dualgp.training.sources.shuffling import batches_per_epoch
from dualgp.variational_families.base import AbstractVariationalFamily

_BLOCK_BYTES = 2**26
_BLOCK_BATCHES = 1024
_DEFAULT_SIZES = 32, 1024  # The first piece's size is the default, within these limits.
_FEW_ITERATIONS = 50  # At the default rate, q is still noticeably short of the data.
# Blocks differ if a column's mean moves by this many deviations, beyond what sampling explains.
_DRIFT, _STANDARD_ERRORS = 0.1, 6


class StreamWarning(UserWarning):
    """A stream is too short, or too far from a random order, for stochastic training."""


class Stream(AbstractSource):
    """Pieces that are `Dataset`s or `(X, y)` pairs, as batches of one size.

    With a `num_iters` to reach, an iterable that can start again does so when it ends.
    """

    def __init__(
        self,
        pieces: Iterable,
        model: AbstractVariationalFamily,
        *,
        n_total: ArrayLike | None,
        batch_size: int | None,
        num_iters: int | None,
        seed: AnyArray,
        devices: Devices,
    ):
        self._model, self._seed, self._devices, self._num_iters = model, seed, devices, num_iters
        checked = self._read(pieces)
        first = next(checked, None)
        if first is None:
            raise ValueError("train_data yielded no rows. If it is an iterator, it may be used up.")
        self._total = _total_rows(first, n_total)
        self._has_offset, self._names = first.offset is not None, first.input_names
        self._size = min(batch_size or int(np.clip(first.n, *_DEFAULT_SIZES)), self._total)
        held = np.clip(_BLOCK_BYTES // (self._size * first.row_bytes), 1, _BLOCK_BATCHES)
        self._block_rows = min(self._total, int(held) * self._size)
        blocks = self._join(itertools.chain([first], checked))
        head = next(blocks)
        self._size, self.epoch_rows = min(self._size, head.n), head.n
        self.example, self._first = example_batch(head, self._size), [head]
        self.identity = first, seed, self._size, self._total
        blocks = itertools.chain(iter([head]), blocks)  # An iterator lets go of what it has given.
        is_whole = self._block_rows == self._total
        self._blocks = enumerate(blocks if is_whole else self._warn_of_drift(blocks))
        self._end = 0

    def take_first_block(self) -> Dataset:
        """The rows by which a start is chosen. They are given once, so that they can be freed."""
        return self._first.pop()

    def window(self, start: int, count: int) -> tuple[AbstractBatches | None, int]:
        while start >= self._end:  # More than once when a resumed run skips what it has used.
            number, block = next(self._blocks, (0, None))
            if block is None:
                self._warn_if_short()
                return None, 0
            length = batches_per_epoch(block.n, self._size)
            self._block = Gathered(block, self._seed, self._size, self._devices)
            self._shift = number * length - self._end
            self._end += length
        return self._block.window_at(start, start + self._shift, min(count, self._end - start))

    def _read(self, pieces: Iterable) -> Iterator[Dataset]:
        while True:
            found = False
            for number, piece in enumerate(pieces):
                data = _as_dataset(piece, number, self._model)
                if data is not None:
                    found, self._model = True, self._model.for_data(data)
                    yield data
            if not found or self._num_iters is None or isinstance(pieces, Iterator):
                return

    def _standard(self, piece: Dataset) -> Dataset:
        """`piece` with the fields that every other one has."""
        if piece.is_batch and float(piece.n_total) != self._total:
            raise ValueError(
                f"A batch of train_data has n_total={float(piece.n_total):.0f}, but the stream "
                f"has {self._total}. Give every batch the size of the whole data."
            )
        if (piece.offset is not None) != self._has_offset:
            raise ValueError("Some batches of train_data have an offset, and others have none.")
        weights = np.ones(piece.n) if piece.weights is None else piece.weights
        total = np.asarray(self._total, np.float64)
        piece = piece.replace(weights=weights, n_total=total, input_names=self._names)
        return piece.replace(is_batch=True).on_host()

    def _join(self, pieces: Iterator[Dataset]) -> Iterator[Dataset]:
        """Blocks of rows. Less than a batch at the end joins the last block."""
        pending, count, size = [], 0, self._block_rows
        for piece in pieces:
            pending.append(self._standard(piece))
            count += piece.n
            while count >= size + self._size:
                rows = _concatenate(pending)
                pending, count = [rows.map_columns(lambda array: array[size:])], count - size
                yield rows.map_columns(lambda array: array[:size])
        yield _concatenate(pending)

    def _warn_of_drift(self, blocks: Iterator[Dataset]) -> Iterator[Dataset]:
        first = None
        for block in blocks:
            summary = _summarise(block)
            first = first or summary
            if column := _drifting(first, summary):
                warnings.warn(
                    f"train_data is not in random order: {column} drifts along the stream, and "
                    f"only {self._block_rows} rows can be shuffled at a time. The model will fit "
                    "the latest rows and forget the others. Shuffle the source, or use a "
                    "memory-mapped Dataset, or absorb the stream in order with dualgp.update.",
                    StreamWarning,
                    stacklevel=1,
                )
                yield from itertools.chain([block], blocks)
                return
            yield block

    def _warn_if_short(self) -> None:
        if self._end < (self._num_iters or _FEW_ITERATIONS):
            warnings.warn(
                f"train_data ended after only {self._end} iterations. To train for longer, give "
                "num_iters and an iterable that can start again, such as a list, not an iterator.",
                StreamWarning,
                stacklevel=1,
            )


def _as_dataset(piece: object, number: int, model: AbstractVariationalFamily) -> Dataset | None:
    """A checked `Dataset`, or `None` for a pair with no rows."""
    if not isinstance(piece, Dataset) and not (isinstance(piece, tuple | list) and len(piece) == 2):
        raise TypeError(
            "train_data must be a dualgp.Dataset(X, y), or yield Datasets or (X, y) pairs, but "
            f"its item {number} is a {type(piece).__name__}."
        )
    try:
        if not isinstance(piece, Dataset):
            if all(np.shape(part)[:1] == (0,) for part in piece):
                return None
            piece = Dataset(*piece)
        model.check_data(piece, "train_data")
    except (TypeError, ValueError) as error:
        raise type(error)(f"In batch {number} of train_data: {error}") from error
    return piece


def _total_rows(first: Dataset, n_total: ArrayLike | None) -> int:
    if n_total is None and not first.is_batch:
        raise ValueError(
            "Training from an iterable needs the total number of rows, to know how much a batch "
            "stands for. Pass n_total=..., or yield Dataset(X, y, n_total=...). For data in "
            "memory, pass one Dataset(X, y) as train_data."
        )
    total = as_float("n_total", first.n_total if n_total is None else n_total).reshape(())
    require("n_total", total, (total >= first.n) & (total < np.inf), f"at least {first.n}")
    require("n_total", total, total == np.round(total), "a whole number of rows")
    return int(total)


def _concatenate(pieces: list[Dataset]) -> Dataset:
    return jax.tree.map(
        lambda first, *rest: np.concatenate([first, *rest]) if rest and first.ndim else first,
        *pieces,
    )


def _summarise(block: Dataset) -> dict[str, tuple[float, float, int]]:
    summary = {}
    for name, array in {"X": block.X, "y": block.y}.items():
        for index, column in enumerate(array.T):
            values = np.nan_to_num(column.astype(np.float64), copy=False)
            summary[f"column {index} of {name}"] = values.mean(), values.var(), block.n
    return summary


def _drifting(first: dict, later: dict) -> str | None:
    """The name of a column whose mean differs between two summaries, if there is one."""
    for name, (mean, variance, count) in first.items():
        later_mean, later_variance, later_count = later[name]
        allowed = _DRIFT + _STANDARD_ERRORS * np.sqrt(1 / count + 1 / later_count)
        rounding = 1e-14 * abs(mean)
        if abs(later_mean - mean) > allowed * np.sqrt(max(variance, later_variance)) + rounding:
            return name
    return None
