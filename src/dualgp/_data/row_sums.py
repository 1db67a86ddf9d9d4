"""The one sum over rows, taken in chunks so that memory does not grow with the data."""

import dataclasses
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, PyTree

from dualgp._data.dataset import Dataset
from dualgp._numerics.meshes import mesh_of

_CHUNK_ENTRIES = 2**19  # 4 MB a matrix: the few that a pass needs stay in cache.


class Rows(eqx.Module):
    """Arrays with one leading entry per row. `weight` includes the mini-batch scale."""

    X: Float[Array, "N D"]
    y: Float[Array, "N C"] | None
    weight: Float[Array, " N"]
    offset: Float[Array, "N L"] | None = None
    state: PyTree = None
    noise_stddev: Float[Array, "N _"] | None = None

    @staticmethod
    def of(data: Dataset) -> "Rows":
        count = data.n - data.padding
        weight = jnp.pad(jnp.full(count, data.n_total / count), (0, data.padding))
        weight = weight if data.weights is None else weight * data.weights
        columns = data.X, data.y, data.offset, data.noise_stddev
        X, y, offset, noise = jax.tree.map(lambda array: jnp.asarray(array, float), columns)
        return Rows(X, y, weight, offset, noise_stddev=noise)

    @staticmethod
    def at(X: Float[Array, "N D"]) -> "Rows":
        return Rows(X, None, jnp.ones(len(X)))

    def with_offset(self, latent: Float[Array, "N L"]) -> Float[Array, "N L"]:
        return latent if self.offset is None else latent + self.offset

    def with_state(self, state: PyTree) -> "Rows":
        return dataclasses.replace(self, state=state)


def chunk_size(num_inducing: int, num_latents: int) -> int:
    """Rows at a time: at least enough that adding up the M x M results costs little."""
    return max(_CHUNK_ENTRIES // (num_inducing * num_latents), 4 * num_inducing)


def sum_rows(
    visit: Callable[[Rows], tuple[PyTree, PyTree]], rows: Rows, chunk: int
) -> tuple[PyTree, PyTree]:
    """`visit(rows)`, computed at most `chunk` rows at a time.

    `visit` returns a pair of pytrees: sums weighted by `rows.weight`, and per-row results.
    Rows that are split over a mesh stay on their devices, and only the sums are exchanged.
    """
    num_rows, mesh, axes = len(rows.weight), mesh_of(rows), list[str]()
    for axis in mesh.auto_axes:  # The number of devices must divide the number of rows.
        if num_rows % math.prod(mesh.shape[name] for name in (*axes, axis)) == 0:
            axes.append(axis)
    if num_rows <= chunk or not axes:  # XLA partitions one chunk by itself.
        return _sum_over_chunks(visit, rows, chunk)

    def on_device(own: Rows) -> tuple[PyTree, PyTree]:
        sums, per_row = _sum_over_chunks(visit, own, chunk)
        return lax.psum(sums, tuple(axes)), per_row

    split, shared = PartitionSpec(tuple(axes)), PartitionSpec()
    # With check_vma, a gradient that `visit` takes would be summed over the devices twice.
    options: dict = {"mesh": mesh, "axis_names": set(mesh.auto_axes), "check_vma": False}
    return jax.shard_map(on_device, in_specs=split, out_specs=(shared, split), **options)(rows)


def _sum_over_chunks(visit: Callable, rows: Rows, chunk: int) -> tuple[PyTree, PyTree]:
    num_rows = len(rows.weight)
    num_chunks = -(-num_rows // chunk)
    if num_chunks <= 1:
        return visit(rows)
    size = -(-num_rows // num_chunks)

    @jax.jit  # Traced once, for its shapes and for the loop.
    @jax.checkpoint
    def visit_chunk(index: Array) -> tuple[PyTree, PyTree]:
        # The last chunk steps back to stay in bounds, and gives no weight to rows already seen.
        start = jnp.minimum(index * size, num_rows - size)
        part = jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, start, size), rows)
        is_new = start + jnp.arange(size) >= index * size
        return visit(eqx.tree_at(lambda part: part.weight, part, part.weight * is_new))

    def accumulate(total: PyTree, index: Array) -> tuple[PyTree, PyTree]:
        sums, per_row = visit_chunk(index)
        return jax.tree.map(jnp.add, total, sums), per_row

    def join(stacked: Array) -> Array:
        whole = stacked[:-1].reshape(-1, *stacked.shape[2:])
        return jnp.concatenate([whole, stacked[-1, num_chunks * size - num_rows :]])

    indices = jnp.arange(num_chunks)
    shapes = visit_chunk.eval_shape(jax.ShapeDtypeStruct((), indices.dtype))[0]
    zeros = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
    sums, per_row = lax.scan(accumulate, zeros, indices)
    return sums, jax.tree.map(join, per_row)
