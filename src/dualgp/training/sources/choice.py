"""Which source of batches suits the data, the batch size and the devices."""

import numbers
from collections.abc import Iterable

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import (
    ArrayLike,
    Integer,
    Key,
    is_tracing,
    require_count,
)
from dualgp.objectives.bounds import (
    require_family,
)
from dualgp.training.loop import NEEDS_THE_HOST
from dualgp.training.sources.batches import AbstractSource, Gathered, Resident, all_rows, shuffled
from dualgp.training.sources.devices import Devices, MeshDevices
from dualgp.training.sources.shuffling import seed_of
from dualgp.training.sources.streams import Stream
from dualgp.variational_families.base import AbstractVariationalFamily

DEFAULT_ITERATIONS = 1000
_LARGEST_FULL_BATCH, _DEFAULT_BATCH = 100_000, 1024


def source_for(
    model: AbstractVariationalFamily,
    data: Dataset | Iterable,
    n_total: ArrayLike | None,
    batch_size: Integer | None,
    key: Key | None,
    limit: Integer | None,
    devices: Devices,
) -> tuple[AbstractSource, int | None]:
    """Where the batches come from, and how many to take. `None` is as many as there are."""
    require_family(model)
    seed, wants_all = seed_of(key), isinstance(batch_size, numbers.Integral) and batch_size == -1
    size = None if batch_size is None or wants_all else require_count("batch_size", batch_size)
    num_iters = None if limit is None else require_count("num_iters", limit, minimum=0)
    if isinstance(data, Iterable):
        _require_host()
        if wants_all:
            raise ValueError("batch_size=-1 asks for all of the rows, but train_data is a stream.")
        options: dict = {"n_total": n_total, "batch_size": size, "num_iters": num_iters}
        return Stream(data, model, seed=seed, devices=devices, **options), num_iters
    model.check_data(data, "train_data")
    if n_total is not None:
        raise ValueError(
            "n_total is for a stream. For one Dataset, use Dataset(X, y, n_total=...)."
        )
    num_iters = DEFAULT_ITERATIONS if num_iters is None else num_iters
    size = _DEFAULT_BATCH if batch_size is None and data.n > _LARGEST_FULL_BATCH else size
    if size is None or size >= data.n:
        return full_batch(data, devices), num_iters
    if not isinstance(devices, MeshDevices) and not data.on_disk:
        return shuffled(data, seed, size), num_iters
    _require_host()
    return Gathered(data, seed, size, devices), num_iters


def full_batch(data: Dataset, devices: Devices) -> Resident:
    if isinstance(devices, MeshDevices):
        _require_host()
    return all_rows(data, devices)


def _require_host() -> None:
    if is_tracing():
        raise ValueError(NEEDS_THE_HOST)
