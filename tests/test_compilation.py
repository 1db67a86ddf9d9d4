"""BLAS is held to one thread while our code runs, and only then."""

import threading
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from threadpoolctl import LibController

from dualgp._numerics import blas, jit


@pytest.fixture(autouse=True)
def _two_threads():
    limiter = blas._blas().limit(limits=2)
    with blas._blas().limit(limits=None):  # Lets other threads set limits again.
        pass
    yield
    with limiter:
        pass


def threads():
    return max(library["num_threads"] for library in blas._blas().info())


class PerThreadLibrary(LibController):
    """A BLAS built on OpenMP, where each thread has a limit of its own."""

    user_api, internal_api = "blas", "openblas"

    def __init__(self):
        self.threading_layer, self.limits = "openmp", threading.local()

    def get_num_threads(self):
        return getattr(self.limits, "count", 2)

    def set_num_threads(self, count):
        self.limits.count = count

    def get_version(self):
        return None


@pytest.mark.parametrize("per_thread", [False, True])
@pytest.mark.parametrize("leaving_order", [(0, 1), (1, 0)])
def test_overlapping_calls_leave_every_thread_as_it_was(per_thread, leaving_order, monkeypatch):
    if per_thread:
        monkeypatch.setattr(blas._blas(), "lib_controllers", [PerThreadLibrary()])
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        workers, limits = (first, second), (blas.one_blas_thread(), blas.one_blas_thread())
        for worker, limit in zip(workers, limits, strict=True):
            worker.submit(limit.__enter__).result()
            worker.submit(jit.compiled(jnp.sin), np.ones(3)).result()
            assert worker.submit(threads).result() == 1
        for index in leaving_order:
            workers[index].submit(limits[index].__exit__, None, None, None).result()
        assert [worker.submit(threads).result() for worker in workers] == [2, 2]
    assert threads() == 2


def limited(function):
    return lambda matrix: blas.with_one_blas_thread(function, 1000, matrix)


def test_code_under_jit_and_vmap_sets_and_lifts_the_limit_itself():
    def count_threads(matrix):
        shape = jax.ShapeDtypeStruct((), np.int32)
        return jax.pure_callback(
            lambda _: np.int32(threads()), shape, matrix, vmap_method="sequential"
        )

    assert jax.jit(jax.vmap(limited(count_threads)))(np.ones((2, 5, 5))).tolist() == [1, 1]
    assert threads() == 2


def test_the_callbacks_run_when_x64_is_only_on_in_a_scope():
    def power(matrix):  # Long enough for XLA to run it on a thread of its own.
        return jax.lax.fori_loop(0, 20, lambda _, m: limited(lambda m: m @ m)(m), matrix)

    jax.config.update("jax_enable_x64", False)
    try:
        with jax.enable_x64(True):
            result = np.asarray(jax.jit(power)(np.eye(200)))
    finally:
        jax.config.update("jax_enable_x64", True)
    np.testing.assert_array_equal(result, np.eye(200), strict=True)


def test_an_error_in_compiled_code_does_not_leave_the_limit():
    def failing(matrix):
        return eqx.error_if(matrix, matrix.sum() > 0, "on purpose")

    with pytest.raises(Exception, match="on purpose"):
        jax.jit(lambda m: failing(limited(jnp.exp)(m)))(np.ones(3)).block_until_ready()
    assert threads() == 2
    # From inside, as a user's objective may fail, it lasts until the library is next called.
    with pytest.raises(Exception, match="on purpose"):
        jax.jit(limited(failing))(np.ones(3)).block_until_ready()
    jit.compiled(jnp.sin)(np.ones(3))
    assert threads() == 2
