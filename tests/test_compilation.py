"""BLAS is held to one thread while our code runs, and only then."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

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


def test_the_limit_lasts_until_its_last_holder_lets_go_on_any_thread():
    with ThreadPoolExecutor(1) as other:
        with blas.one_blas_thread():
            jit.compiled(jnp.sin)(np.ones(3))
            assert threads() == 1
            other.submit(blas._hold_limit, "other", True).result()
        assert threads() == 1
        other.submit(blas._hold_limit, "other", False).result()
    assert threads() == 2


def test_code_under_jit_and_vmap_sets_and_lifts_the_limit_itself(monkeypatch):
    seen, hold = [], blas._hold_limit

    def record(holder, is_held):
        hold(holder, is_held)
        seen.append(threads())

    def square(matrix):
        return blas.with_one_blas_thread(lambda m: m @ m, 1000, matrix)

    monkeypatch.setattr(blas, "_hold_limit", record)
    assert np.all(jax.jit(jax.vmap(square))(np.ones((2, 5, 5))) == 5)
    jax.effects_barrier()
    assert seen[0] == 1 and threads() == 2
