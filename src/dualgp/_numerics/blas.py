"""Hold BLAS to one thread while our code runs."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from dualgp._numerics.arrays import is_tracing

_LARGE_FACTOR = 160  # Below this size, threads in LAPACK cost less than two host callbacks.
_lock = threading.Lock()
_holders: set[Any] = set()
_limiter: list[Any] = []  # Not entered as a context, which would tie it to one thread.


@functools.cache
def _blas() -> ThreadpoolController:
    importlib.import_module("scipy.linalg")  # JAX's LAPACK, which must be loaded to be found.
    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep OpenBLAS's workers, which spin after every factorisation, off the cores XLA needs."""
    holder = object()
    _hold_limit(holder, True)
    try:
        yield
    finally:
        _hold_limit(holder, False)


def _hold_limit(holder: Any, is_held: bool) -> None:
    """The limit lasts while anything holds it. Holding or letting go twice changes nothing."""
    with _lock:
        (_holders.add if is_held else _holders.discard)(holder)
        if bool(_holders) == bool(_limiter):
            return
        if _holders:
            _limiter.append(_blas().limit(limits=1))
        else:
            _limiter.pop().restore_original_limits()
        # threadpoolctl now ignores every other thread, until this one has left a context.
        with _blas().limit(limits=None):
            pass


def with_one_blas_thread(function: Callable, size: int, *args: Any) -> Any:
    """`function(*args)`, which factorises matrices of this `size`, limited under a user's `jit`.

    There the code runs long after this call returns, so it has to set and lift the limit itself.
    """
    if size < _LARGE_FACTOR or not is_tracing() or jax.default_backend() != "cpu":
        return function(*args)

    def token(tree: Any) -> Any:
        """A callback runs once its argument exists, so this takes an entry of every array."""
        arrays = filter(eqx.is_inexact_array, jax.tree.leaves(tree))
        return jax.lax.stop_gradient(sum(array.ravel()[:1].sum() for array in arrays))

    def hold(_: Any) -> np.float64:
        _hold_limit("compiled code", True)
        return np.float64(0)

    shape = jax.ShapeDtypeStruct((), np.float64)
    held = jax.pure_callback(hold, shape, token(args), vmap_method="sequential")

    def after_hold(leaf: Any) -> Any:
        """XLA orders work by its data alone. The small arrays, cheap to copy, are enough."""
        is_small = eqx.is_inexact_array(leaf) and leaf.size <= size
        return leaf - held.astype(leaf.dtype) if is_small else leaf

    result = function(*jax.tree.map(after_hold, args))
    jax.debug.callback(lambda _: _hold_limit("compiled code", False), token((held, result)))
    return result
