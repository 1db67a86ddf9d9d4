"""A training run's arrays on disk, with a digest of the run that they belong to."""

import hashlib
import types
from typing import Any

import equinox as eqx
import jax
import numpy as np

from dualgp._data.tables import blocks
from dualgp._numerics.programs import Program
from dualgp.io.archive import read_archive, write_archive

_KIND, _VERSION = "dualgp checkpoint", 1
_GLIMPSE = 64


def identify(setup: Any) -> str:
    """A digest of the classes, settings and arrays in `setup`, the same in every process."""
    digest = hashlib.sha256()

    def visit(node: Any) -> None:
        if isinstance(node, Program):
            visit((node.constants, node.numbers))
        elif isinstance(node, types.FunctionType):
            code, cells = node.__code__, [cell.cell_contents for cell in node.__closure__ or ()]
            numbers = [x for x in (*code.co_consts, *cells) if isinstance(x, int | float)]
            visit((code.co_names, numbers))
        elif isinstance(node, eqx.Module):
            digest.update(type(node).__name__.encode())
            visit(tuple(getattr(node, name) for name in node.__dataclass_fields__))
        elif isinstance(node, tuple | list | dict):
            for part in node.values() if isinstance(node, dict) else node:
                visit(part)
        elif eqx.is_array(node):
            digest.update(repr(node.shape).encode())
            for block in blocks(_without_key_type(node)):
                digest.update(np.ascontiguousarray(block).data)
        elif isinstance(node, str | int | float | None) or hasattr(node, "__dataclass_fields__"):
            digest.update(repr(node).encode())

    visit(setup)
    return digest.hexdigest()


def glimpse(setup: Any) -> np.ndarray:
    """A number that is quick to compute, and differs if the ends of the arrays in `setup` do."""

    def ends(leaf: Any) -> tuple:
        entries = np.asarray(leaf).flat
        return np.shape(leaf), entries[:_GLIMPSE], entries[-_GLIMPSE:]

    return np.asarray(int(identify(jax.tree.map(ends, setup))[:12], 16))


def write(path: Any, identity: str, contents: Any) -> None:
    leaves = jax.tree.leaves(contents)
    arrays = {str(index): np.asarray(_without_key_type(leaf)) for index, leaf in enumerate(leaves)}
    write_archive(path, _KIND, _VERSION, {"run": identity}, arrays)


def read(path: Any, identity: str, like: Any) -> Any:
    header, arrays = read_archive(path, _KIND, _VERSION)
    leaves, structure = jax.tree.flatten(like)
    if header["run"] != identity or len(arrays) != len(leaves):
        raise ValueError(
            f"The checkpoint {path} is from a run with another starting model, data, key or "
            "settings. To resume, repeat the original call, with the original untrained model; "
            "num_iters, the total, may grow. To start afresh, give another path."
        )
    restored = [_restore(arrays[str(index)], leaf) for index, leaf in enumerate(leaves)]
    return jax.tree.unflatten(structure, restored)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _without_key_type(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _restore(array: np.ndarray, like: Any) -> Any:
    if _is_key(like):
        return jax.random.wrap_key_data(jax.device_put(array), impl=jax.random.key_impl(like))
    if isinstance(like, jax.Array):
        return jax.device_put(array)
    return array if isinstance(like, np.ndarray) else array.item()
