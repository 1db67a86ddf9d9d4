"""Where each iteration's rows come from. A batch depends only on the key and the iteration."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from dualgp.arrays import is_traced, require_count
from dualgp.dataset import Dataset

_ROUNDS = 24


class AbstractBatches(eqx.Module):
    """Batches that compiled code can reach."""

    @abc.abstractmethod
    def at(self, iteration: Array) -> Dataset: ...

    @abc.abstractmethod
    def example(self) -> Dataset:
        """Valid data with the shapes of a batch."""

    def window(self, start: int, count: int) -> tuple["AbstractBatches", int]:
        """Batches for up to `count` iterations from `start`, and how many there are."""
        return self, count


class FullBatch(AbstractBatches):
    data: Dataset

    def at(self, iteration: Array) -> Dataset:
        return self.data

    def example(self) -> Dataset:
        return self.data


class Shuffled(AbstractBatches):
    """Each epoch splits a fresh permutation of the rows evenly into batches.

    The weights make the mean of an epoch's batch sums exactly the full sum.
    """

    data: Dataset
    seed: Any
    size: int = eqx.field(static=True)

    def at(self, iteration: Array) -> Dataset:
        index, factor = shuffled_rows(self.seed, iteration, self.data.n, self.size)
        return self.data.take(index, factor).replace(is_batch=True)

    def example(self) -> Dataset:
        host = self.data if is_traced(self.data) else jax.tree.map(np.asarray, self.data)
        rows = host.take(np.arange(self.size), np.full(self.size, self.data.n / self.size))
        return jax.device_put(rows.replace(is_batch=True))


def shuffled_rows(seed: Any, iteration: Array, num_rows: int, size: int) -> tuple[Array, Array]:
    """The rows of one batch, and the factor by which each one counts."""
    per_epoch = -(-num_rows // size)
    epoch, position = lax.div(iteration, per_epoch), lax.rem(iteration, per_epoch)
    slots = position + per_epoch * jnp.arange(size)
    index = _permute(lax.rem(slots, num_rows), num_rows, seed, epoch)
    return index, jnp.where(slots < num_rows, float(per_epoch), 0.0)


def _permute(index: Int[Array, " B"], num_rows: int, seed: Any, epoch: Array) -> Int[Array, " B"]:
    """Where a random permutation sends `index`, by swap-or-not (Hoang, Morris and Rogaway, 2012).

    No permutation is stored, so an epoch costs no memory and a run can resume anywhere.
    """
    size = np.uint64(num_rows)
    start = _mix(_mix(seed) + epoch.astype(jnp.uint64))

    def swap_or_not(round_number: Array, index: Array) -> Array:
        round_key = _mix(start + round_number.astype(jnp.uint64))
        partner = lax.rem(lax.rem(round_key, size) + size - index, size)
        return jnp.where(_mix(round_key ^ jnp.maximum(index, partner)) >> 63, partner, index)

    return lax.fori_loop(0, _ROUNDS, swap_or_not, index.astype(jnp.uint64)).astype(int)


def _mix(bits: Any) -> Array:
    """The SplitMix64 hash (Steele, Lea and Flood, 2014)."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


def seed_of(key: Any) -> Any:
    """64 bits from a JAX key, old style or new."""
    if key is None:
        return np.zeros((), np.uint64)
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"key must be a JAX key, such as jax.random.key(0), but got {key!r}.")
    return _seed_of(key)


@jax.jit
def _seed_of(key: Any) -> Array:
    words = jax.random.key_data(key).astype(jnp.uint64)
    if words.ndim != 1:
        raise ValueError(f"key must be one key, but has shape {key.shape}.")
    return (words[0] << 32) | words[-1]


def batches_of(data: Dataset, batch_size: Any, key: Any) -> AbstractBatches:
    """`None` and -1 both ask for the full data, as does a size that it does not exceed."""
    seed = seed_of(key)
    if batch_size in (None, -1) or require_count("batch_size", batch_size) >= data.n:
        return FullBatch(jax.device_put(data))
    return Shuffled(jax.device_put(data), seed, int(batch_size))
