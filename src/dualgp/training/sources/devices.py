"""Where training runs: on one device, or with the rows of every batch split over a mesh."""

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import ArrayLike


class Devices:
    """One device. `MeshDevices` replaces each part."""

    is_leader = True  # Whether this is the one process that writes files and shows progress.

    def put(self, data: Dataset) -> Dataset:
        """All of `data`, where compiled code can reach it."""
        return jax.device_put(data)

    def take(self, data: Dataset, index: np.ndarray) -> Dataset:
        """`data.take`, gathered by the host. Rows are along the last axis of `index`."""
        return jax.device_put(data.on_host().take(index))

    def collect(self, results: PyTree) -> PyTree:
        """The results of compiled code, as ordinary arrays of this process."""
        return results

    def poll(self, value: ArrayLike) -> np.ndarray:
        """The `value` of every process, in order. Each must call this at the same point."""
        return np.asarray(value)[None]

    def require_agreement(self, value: ArrayLike, fault: str) -> None:
        values = self.poll(value)
        if not np.array_equal(values[1:], values[:-1], equal_nan=True):
            raise ValueError(f"The processes of mesh disagree: {fault}")


class MeshDevices(Devices):
    """Each process reads only the rows of its own devices. Padding evens the split."""

    def __init__(self, mesh: Mesh):
        if not isinstance(mesh, Mesh):
            raise TypeError(
                "mesh must be a jax.sharding.Mesh, such as "
                f'jax.make_mesh((jax.device_count(),), ("rows",)), but got {mesh!r}.'
            )
        devices = sorted(mesh.devices.flat, key=lambda device: (device.process_index, device.id))
        processes = np.array([device.process_index for device in devices])
        self._mesh = Mesh(np.array(devices), ("rows",))
        self._is_local = processes == jax.process_index()
        self.is_leader = bool(self._is_local[0])
        if self._mesh.is_multi_process and len(set(processes)) != jax.process_count():
            raise ValueError(
                f"mesh has devices of processes {sorted(set(processes.tolist()))}, but there are "
                f"{jax.process_count()}. Use the devices of one process, or of all of them."
            )

    def put(self, data: Dataset) -> Dataset:
        return self.take(data, np.arange(data.n))

    def take(self, data: Dataset, index: np.ndarray) -> Dataset:
        *leading, size = index.shape
        slots = np.arange(size + -size % self._mesh.size).reshape(self._mesh.size, -1)
        own = slots[self._is_local].ravel()
        part = data.on_host().take(index[..., own % size])
        sharding = NamedSharding(self._mesh, PartitionSpec(*[None] * len(leading), "rows"))

        def join(array: np.ndarray) -> jax.Array:
            shape = (*leading, slots.size, *array.shape[index.ndim :])
            return jax.make_array_from_process_local_data(sharding, array, shape)

        return part.map_columns(join).replace(padding=slots.size - size)

    def collect(self, results: PyTree) -> PyTree:
        everywhere = NamedSharding(self._mesh, PartitionSpec())
        whole = jax.jit(_unchanged, out_shardings=everywhere)(results)
        return jax.device_put(jax.device_get(whole))

    def poll(self, value: ArrayLike) -> np.ndarray:
        if not self._mesh.is_multi_process:
            return np.asarray(value)[None]
        return multihost_utils.process_allgather(np.asarray(value))


def devices_of(mesh: Mesh | None) -> Devices:
    return Devices() if mesh is None else MeshDevices(mesh)


def _unchanged(tree: PyTree) -> PyTree:
    return tree
