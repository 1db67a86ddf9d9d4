"""How public functions are compiled and run."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_limiters: list[Any] = []


@functools.cache
def _blas() -> ThreadpoolController:
    importlib.import_module("scipy.linalg")  # JAX's LAPACK, which must be loaded to be found.
    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep OpenBLAS's workers, which spin after every factorisation, off the cores XLA needs."""
    # One stack for all threads: whichever leaves last restores the first one's setting.
    with _lock:
        _limiters.append(_blas().limit(limits=1))
    try:
        yield
    finally:
        with _lock:
            _limiters.pop().restore_original_limits()


def compiled(function: Callable) -> Callable:
    """`eqx.filter_jit`, run to completion under `one_blas_thread`."""
    jitted = eqx.filter_jit(function)

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with one_blas_thread():
            return jax.block_until_ready(jitted(*args, **kwargs))

    return run
