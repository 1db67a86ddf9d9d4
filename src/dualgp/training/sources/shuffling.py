"""Which rows make up a batch: a function of the key and the iteration alone.

No permutation is stored, so an epoch costs no memory and a run can resume anywhere. The arithmetic
is on integers, and `xp` is `numpy` or `jax.numpy`: the host and compiled code draw the same rows.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

_DOUBLE_ROUNDS = 2


def batches_per_epoch(num_rows: int, size: int) -> int:
    return -(-num_rows // size)


def shuffled_rows(xp: Any, seed: Any, iteration: Any, num_rows: int, size: int) -> tuple[Any, Any]:
    """The rows of each iteration's batch, and the factor by which each row counts.

    An epoch splits a fresh permutation evenly, and fills each batch up with rows that count for
    nothing. The mean of an epoch's batch sums is exactly the full sum.
    """
    per_epoch = batches_per_epoch(num_rows, size)
    iteration = xp.asarray(iteration, np.uint64)[..., None]
    slots = iteration % per_epoch + per_epoch * xp.arange(size, dtype=np.uint64)
    is_row = slots < num_rows
    epoch_key = _mix(seed + _mix(iteration // per_epoch + 1))
    index = _permute(xp, xp.where(is_row, slots, slots[..., :1]), num_rows, epoch_key)
    return index, is_row * float(per_epoch)


def _permute(xp: Any, index: Any, count: int, key: Any) -> Any:
    """A Feistel network (Luby and Rackoff, 1988) on a square grid whose last line may be short.

    It rotates every line by a hash of its number, then every column, and so on. Each rotation is
    by the line's own length, so it permutes `range(count)` with no values to reject.
    """
    width = math.isqrt(count)
    full_lines, left_over = map(np.uint64, divmod(count, width))

    def rotate(position: Any, length: Any, bits: Any) -> Any:
        moved = position + (((bits >> 32) * length) >> 32)
        return xp.minimum(moved, moved - length)  # Unsigned: a negative difference is huge.

    line, column = index // width, index % width
    for turn in range(_DOUBLE_ROUNDS):
        length = xp.where(line < full_lines, np.uint64(width), left_over)
        column = rotate(column, length, _mix(key + 8 * line + 2 * turn))
        length = xp.where(column < left_over, full_lines + 1, full_lines)
        line = rotate(line, length, _mix(key + 8 * column + 2 * turn + 1))
    return line * width + column


def _mix(bits: Any) -> Any:
    """A hash whose high bits depend on every input bit: SplitMix64's (Steele et al., 2014)."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    return (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)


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
