"""Hold BLAS to one thread while our code runs.

Whoever lowers a limit puts it back, and one who finds it lowered leaves it alone. So overlapping
calls end where they began, whether a library's limit is the process's or each thread's own.
"""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from threadpoolctl import LibController, ThreadpoolController

from dualgp._numerics.arrays import is_tracing
from dualgp._numerics.meshes import partitioned

#: The libraries whose limits were lowered, each with the number of threads that it had.
type Lowered = dict[LibController, int]

_LARGE_FACTOR = 160  # Below this size, threads in LAPACK cost less than two host callbacks.
_lock = threading.Lock()
_lowered_by_callback: Lowered = {}


@functools.cache
def _blas() -> ThreadpoolController:
    importlib.import_module("scipy.linalg")  # JAX's LAPACK, which must be loaded to be found.
    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep OpenBLAS's workers, which spin after every factorisation, off the cores XLA needs."""
    lowered: Lowered = {}
    try:
        _lower(_blas(), lowered)
        yield
    finally:
        # An error in a user's own callback can end compiled code before it has put its limit back.
        _restore(lowered, _lowered_by_callback)


@contextlib.contextmanager
def _setting_limits() -> Iterator[None]:
    # Once a thread has set a limit, threadpoolctl ignores the others until it has left a context.
    with _lock, _blas().select(user_api=[]).limit():
        yield


def _lower(libraries: ThreadpoolController, lowered: Lowered) -> np.bool_:
    with _setting_limits():
        for library in libraries.lib_controllers:
            if (count := library.num_threads) != 1:
                lowered[library] = count
                library.set_num_threads(1)
                if library.num_threads != 1:  # Another thread's limit is in force: not ours.
                    del lowered[library]
    return np.True_


def _restore(*records: Lowered) -> np.bool_:
    with _setting_limits():
        for lowered in records:
            for library, count in lowered.items():
                library.set_num_threads(count)
            lowered.clear()
    return np.True_


def with_one_blas_thread[Result](
    function: Callable[..., Result], size: int, *args: PyTree
) -> Result:
    """`function(*args)`, which factorises matrices of this `size`, limited under a user's `jit`.

    There the code runs long after this call returns, so it has to set and lift the limit itself.
    `function` must not raise at run time: check its results afterwards.
    """
    if size < _LARGE_FACTOR or not is_tracing() or jax.default_backend() != "cpu":
        return function(*args)
    # The two callbacks may run on different threads, so they can only serve a shared pool.
    shared = _blas().select(threading_layer="pthreads")

    def limited(*args: PyTree) -> Result:
        # The small arrays, cheap to copy, are enough to hold the factorisations back.
        is_lowered = _once_ready(lambda _: _lower(shared, _lowered_by_callback), args)
        result = function(*_after(is_lowered, args, size))
        is_restored = _once_ready(lambda _: _restore(_lowered_by_callback), (is_lowered, result))
        return _after(is_restored, result, np.inf)

    return partitioned(limited)(*args)


def _once_ready(callback: Callable[..., np.bool_], tree: PyTree) -> Array:
    """A callback runs once its argument exists, so this takes an entry of every array."""
    token = jax.lax.stop_gradient(sum(a.ravel()[:1].sum() for a in _numeric(tree)))
    # A boolean, because XLA's threads are outside any `jax.enable_x64` scope.
    shape = jax.ShapeDtypeStruct((), bool)
    return jax.pure_callback(callback, shape, token, vmap_method="sequential")


def _after(true: Array, tree: PyTree, size: int | float) -> PyTree:
    """`tree`, with its arrays up to `size` waiting for `true`: XLA orders work by data alone."""
    waiting = {id(array) for array in _numeric(tree) if array.size <= size}
    return jax.tree.map(
        lambda leaf: jnp.where(true, leaf, jnp.zeros_like(leaf)) if id(leaf) in waiting else leaf,
        tree,
    )


def _numeric(tree: PyTree) -> list[Array]:
    arrays = filter(eqx.is_array, jax.tree.leaves(tree))
    return [array for array in arrays if not jnp.issubdtype(array.dtype, jax.dtypes.extended)]
