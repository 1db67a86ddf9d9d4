import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import lapack
from scipy.spatial.distance import cdist, pdist
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

from dualgp.inducing import greedy_variance, kmeans
from dualgp.kernels import RBF


@pytest.fixture(scope="module", autouse=True)
def single_threaded_oracles():
    with threadpool_limits(1):
        yield


def greedy(X, count, **options):
    return greedy_variance(X, count, RBF(), **options)


both_methods = pytest.mark.parametrize("select", [kmeans, greedy])


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def rbf(A, B):
    return np.exp(-0.5 * cdist(A, B, "sqeuclidean"))


def as_set(rows):
    return set(map(tuple, rows))


def test_kmeans_is_close_to_scikit_learn_on_sorted_rows():
    X = np.exp(0.5 * normal(12_000, 4))
    X = (X[np.argsort(X[:, 0])] - X.mean(axis=0)) / X.std(axis=0)
    inertia = cdist(X, kmeans(X, 32), "sqeuclidean").min(axis=1).sum()
    assert inertia < 1.05 * KMeans(32, n_init=1, random_state=0).fit(X).inertia_


def test_kmeans_weighs_repeated_rows():
    assert_allclose(np.sort(kmeans([0, 0, 0, 1, 1000, 1002], 2), axis=0), [[0.25], [1001]])


def test_kmeans_ignores_units_shifts_and_constant_columns():
    X, scale, shift = normal(500, 3), np.array([1e-6, 1, 1e6]), np.array([0, 1.7e9, -5])
    found = kmeans(np.column_stack([X * scale + shift, np.full(500, 0.1)]), 20)
    assert_allclose((found[:, :3] - shift) / scale, kmeans(X, 20), atol=1e-5)
    assert_array_equal(found[:, 3], 0.1)


def test_kmeans_stays_distinct_on_rows_that_differ_by_rounding():
    X = np.append(1 + np.arange(40) * 2.0**-52, -1e6)
    assert len(as_set(kmeans(X, 30))) == 30


def test_greedy_variance_follows_lapacks_pivots():
    X = normal(300, 2)
    chosen = greedy(X, 20)
    # Every variance starts equal, so the first pivot is a free choice.
    ordered = X[np.argsort(cdist(X, chosen[:1])[:, 0])]
    pivots = lapack.dpstrf(rbf(ordered, ordered))[1] - 1
    assert_array_equal(chosen, ordered[pivots[:20]])


def test_greedy_variance_in_rounds_explains_as_much_as_exact_pivoting():
    X = normal(1000, 2)

    def unexplained(Z):
        return np.max(1 - np.sum(rbf(Z, X) * np.linalg.solve(rbf(Z, Z), rbf(Z, X)), axis=0))

    exact = X[lapack.dpstrf(rbf(X, X))[1][:36] - 1]
    assert unexplained(greedy(X, 40)) < unexplained(exact)


@pytest.mark.parametrize("rows", [300, 1000])
def test_greedy_variance_goes_past_the_kernels_numerical_rank(rows):
    X = 1e-2 * normal(rows, 2)
    chosen = greedy(X, 40)
    assert pdist(chosen).min() > 0
    assert len(chosen) == 40 and as_set(chosen) <= as_set(X)


@both_methods
def test_rare_distinct_rows_are_found_among_many_repeats(select):
    X = np.zeros((300_000, 2))
    X[::2] = -0.0
    X[[5, 150_000, -1]] = [[1, 2], [3, 4], [5, 6]]
    found = select(X, 10)
    assert len(found) == 4 and as_set(found) == {(0, 0), (1, 2), (3, 4), (5, 6)}


@both_methods
def test_the_key_alone_decides_the_result(select):
    X = normal(300, 2)
    assert_array_equal(select(X, 10), select(pd.DataFrame(X), np.int64(10)))
    for make in (int, jax.random.key, jax.random.PRNGKey):
        assert_array_equal(select(X, 10, key=make(1)), select(X.tolist(), 10, key=make(1)))
        assert not np.array_equal(select(X, 10, key=make(1)), select(X, 10, key=make(2)))


def test_a_memory_map_is_never_copied_whole(tmp_path):
    X = np.float32(normal(200_000, 32))
    np.save(tmp_path / "X.npy", X)
    tracemalloc.start()
    found = kmeans(np.load(tmp_path / "X.npy", mmap_mode="r"), 8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 2
    assert_array_equal(found, kmeans(np.float64(X), 8))


@both_methods
@pytest.mark.parametrize(
    ("X", "count", "key", "message"),
    [
        (np.append(np.zeros(200_000), np.nan), 2, None, "found nan in row 200000"),
        (np.empty((0, 2)), 2, None, "no rows"),
        ([1, 2], 0, None, "num_inducing must be an integer"),
        ([1, 2], 1, "seed", "key"),
    ],
)
def test_bad_input_is_named(select, X, count, key, message):
    with pytest.raises(ValueError, match=message):
        select(X, count, key=key)
