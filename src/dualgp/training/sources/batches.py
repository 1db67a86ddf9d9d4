"""Where each iteration's rows come from."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import AnyArray
from dualgp.training.sources.devices import Devices
from dualgp.training.sources.shuffling import shuffled_rows

_WINDOW_BYTES = 2**22
_LONGEST_WINDOW = 256


class AbstractBatches(eqx.Module):
    """Batches that compiled code can reach."""

    @abc.abstractmethod
    def at(self, iteration: Array) -> Dataset: ...


class FullBatch(AbstractBatches):
    data: Dataset

    def at(self, iteration: Array) -> Dataset:
        return self.data


class Shuffled(AbstractBatches):
    data: Dataset
    seed: AnyArray
    size: int = eqx.field(static=True)

    def at(self, iteration: Array) -> Dataset:
        index = shuffled_rows(jnp, self.seed, iteration, self.data.n, self.size)
        return self.data.take(index).replace(is_batch=True)


class Window(AbstractBatches):
    """Batches that the host has stacked, for the iterations from `first`."""

    stacked: Dataset
    first: np.integer | AnyArray

    def at(self, iteration: Array) -> Dataset:
        position = iteration - self.first
        return self.stacked.map_columns(
            lambda array: lax.dynamic_index_in_dim(array, position, keepdims=False)
        )


class AbstractSource(abc.ABC):
    """What the host draws batches from.

    Attributes:
        example: Valid data with the shapes of a batch.
        identity: What decides the batches, for telling one run's checkpoint from another's.
        epoch_rows: How many rows the first epoch shuffles.
    """

    example: Dataset
    identity: PyTree
    epoch_rows: int

    @property
    def known_rows(self) -> Dataset:
        """The rows that can be read at any time: all of them, or a stream's first piece."""
        return self.identity[0]

    @abc.abstractmethod
    def window(self, start: int, count: int) -> tuple[AbstractBatches | None, int]:
        """Batches for up to `count` iterations from `start`, and how many: 0 at the end."""


class Resident(AbstractSource):
    """Data that stays on the devices, so that the host has nothing to do."""

    def __init__(
        self, batches: FullBatch | Shuffled, example: Dataset, data: Dataset, *order: object
    ):
        self.batches, self.example = batches, example
        self.identity, self.epoch_rows = (data, *order), data.n

    def window(self, start: int, count: int) -> tuple[AbstractBatches, int]:
        return self.batches, count


class Gathered(AbstractSource):
    """The batches of `Shuffled`, read by the host a window at a time."""

    def __init__(self, data: Dataset, seed: AnyArray, size: int, devices: Devices):
        self._data, self._seed, self._size, self._devices = data, np.asarray(seed), size, devices
        self.example, self.identity = example_batch(data, size), (data, seed, size)
        self.epoch_rows = data.n

    def window(self, start: int, count: int) -> tuple[AbstractBatches, int]:
        return self.window_at(start, start, count)

    def window_at(self, first: int, draw: int, count: int) -> tuple[Window, int]:
        """For the iterations from `first`, the batches that `Shuffled` has from `draw`."""
        # Every window has one shape, so that one compiled loop serves them all.
        capacity = np.clip(_WINDOW_BYTES // (self._size * self._data.row_bytes), 1, _LONGEST_WINDOW)
        count, index = min(count, int(capacity)), np.zeros((capacity, self._size), np.int64)
        draws = np.arange(draw, draw + count)
        index[:count] = shuffled_rows(np, self._seed, draws, self._data.n, self._size)
        stacked = self._devices.take(self._data, index)
        return Window(stacked.replace(is_batch=True), np.int64(first)), count


def all_rows(data: Dataset, devices: Devices) -> Resident:
    return Resident(FullBatch(devices.put(data)), data, data)


def shuffled(data: Dataset, seed: AnyArray, size: int) -> Resident:
    batches = Shuffled(jax.device_put(data), seed, size)
    return Resident(batches, example_batch(data, size), data, seed, size)


def example_batch(data: Dataset, size: int) -> Dataset:
    rows = data.on_host().take(np.arange(size) % data.n)
    return jax.device_put(rows.replace(is_batch=True))
