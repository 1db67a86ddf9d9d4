"""Which rows make up a batch: a function of the key and the iteration alone.

No permutation is stored, so an epoch costs no memory and a run can resume anywhere. The arithmetic
is on integers, and `xp` is `numpy` or `jax.numpy`: the host and compiled code draw the same rows.
"""

import math
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dualgp._numerics.arrays import AnyArray, Key, without_key_type

_DOUBLE_ROUNDS = 2


def batches_per_epoch(num_rows: int, size: int) -> int:
    return -(-num_rows // size)


def shuffled_rows(
    xp: ModuleType, seed: AnyArray, iteration: AnyArray, num_rows: int, size: int
) -> AnyArray:
    """The rows of each iteration's batch: a uniform sample of `size` distinct ones.

    An epoch deals a fresh permutation out to its batches. Any that is then short borrows rows from
    the next, so that no loss ever sees a row that must not be counted.
    """
    per_epoch = batches_per_epoch(num_rows, size)
    iteration, turns = xp.asarray(iteration, np.uint64)[..., None], np.arange(size, dtype=np.uint64)
    turns = turns.reshape((1,) * (iteration.ndim - 1) + (size,))
    own = iteration % per_epoch + per_epoch * turns
    borrowed = (iteration + 1) % per_epoch + per_epoch * (size - 1 - turns)
    epoch_key = _mix(seed + _mix(iteration // per_epoch + 1))
    return _permute(xp, xp.where(own < num_rows, own, borrowed), num_rows, epoch_key)


def _permute(xp: ModuleType, index: AnyArray, count: int, key: AnyArray) -> AnyArray:
    """A Feistel network (Luby and Rackoff, 1988) on a square grid whose last line may be short.

    It rotates every line by a hash of its number, then every column, and so on. Each rotation is
    by the line's own length, so it permutes `range(count)` with no values to reject.
    """
    width = math.isqrt(count)
    full_lines, left_over = map(np.uint64, divmod(count, width))

    def rotate(position: AnyArray, length: AnyArray, bits: AnyArray) -> AnyArray:
        moved = position + (((bits >> 32) * length) >> 32)
        return xp.minimum(moved, moved - length)  # Unsigned: a negative difference is huge.

    line, column = index // width, index % width
    for turn in range(_DOUBLE_ROUNDS):
        length = xp.where(line < full_lines, np.uint64(width), left_over)
        column = rotate(column, length, _mix(key + 8 * line + 2 * turn))
        length = xp.where(column < left_over, full_lines + 1, full_lines)
        line = rotate(line, length, _mix(key + 8 * column + 2 * turn + 1))
    return line * width + column


def _mix(bits: AnyArray) -> AnyArray:
    """A hash whose high bits depend on every input bit: SplitMix64's (Steele et al., 2014)."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    return (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)


def seed_of(key: Key | None) -> AnyArray:
    """64 bits from a JAX key, old style or new."""
    if key is None:
        return np.zeros((), np.uint64)
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"key must be a JAX key, such as jax.random.key(0), but got {key!r}.")
    return _seed_of(key)


@jax.jit
def _seed_of(key: AnyArray) -> Array:
    words = without_key_type(key).astype(jnp.uint64)
    if words.ndim != 1 or words.size < 2:
        raise ValueError(f"key must be one key, but has shape {key.shape}.")
    return (words[0] << 32) | words[-1]
