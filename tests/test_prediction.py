import gc
import tracemalloc
import weakref

import equinox as eqx
import jax
import numpy as np
import pytest
from fitting_helpers import no_compiles
from scipy.stats import multivariate_normal
from sine_problem import FAMILIES, GRID, X, Y, Z, assert_marginals, build, rbf, titsias

import dualgp as gp


@pytest.fixture(scope="module")
def q():
    return gp.update(build(), gp.Dataset(X, Y))


def test_low_noise_variances_are_accurate_and_between_zero_and_the_prior():
    q = gp.update(build(gp.likelihoods.Gaussian(1e-3), jitter=1e-6), gp.Dataset(X, Y))
    x = np.concatenate([Z, X[::2], np.linspace(3, 12, 99), [1000.0]])
    expected_mean, covariance = titsias(x, precision=1e6)
    for model in (q, q.condition()):
        mean, variance = map(np.asarray, model.marginals(x))
        assert variance.min() >= 0 and variance.max() <= 1
        assert (mean[-1], variance[-1]) == (0, 1)
        np.testing.assert_allclose(variance, np.diag(covariance), rtol=1e-4)
        np.testing.assert_allclose(mean, expected_mean, atol=1e-4)


def test_a_variance_above_the_prior_is_kept():
    family, model = FAMILIES.WhitenedVariationalGaussian, build().model
    wide = family(model, Z, variational_root_covariance=2 * np.eye(50))
    for model in (wide, wide.condition()):
        np.testing.assert_allclose(model.marginals(Z[:32])[1], 4, rtol=1e-5)


def test_the_chunk_size_changes_nothing(q, in_chunks_of):
    in_chunks_of(7)
    x = X[::5]
    assert_marginals(q.condition().marginals(x), *titsias(x))
    assert_marginals(jax.jit(lambda q, x: q.marginals(x))(q, x), *titsias(x))


def test_a_million_rows_need_little_memory_under_jit():
    q = build(Z=np.random.default_rng(0).normal(size=(256, 8)))
    inputs = jax.ShapeDtypeStruct((1_000_000, 8), np.float64)
    program = jax.jit(lambda q, x: q.predict_y(x).variance).lower(q, inputs).compile()
    assert program.memory_analysis().temp_size_in_bytes < 100e6


def test_a_float32_file_is_read_a_chunk_at_a_time(tmp_path):
    rng = np.random.default_rng(0)
    np.save(tmp_path / "X.npy", rng.random((400_000, 20), dtype=np.float32))
    inputs = np.load(tmp_path / "X.npy", mmap_mode="r")
    served = build(Z=inputs[:40], mean_function=gp.mean_functions.Linear(np.ones(20))).condition()
    served.marginals(inputs[:20_000])
    tracemalloc.start()
    mean, _ = served.marginals(inputs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < inputs.nbytes
    np.testing.assert_allclose(mean, inputs.sum(1, dtype=np.float64), rtol=1e-12)


def test_the_joint_is_the_dense_gp_when_every_row_is_inducing():
    x, y, test = X[::50], Y[::50], GRID[::4]
    latent = gp.update(build(Z=x, jitter=1e-12), gp.Dataset(x, y))(test)
    gain = np.linalg.solve(rbf(x, x) + 0.01 * np.eye(10), rbf(x, test)).T
    mean, covariance = gain @ y, rbf(test, test) - gain @ rbf(x, test)
    assert_marginals((latent.mean, latent.variance), mean, covariance)
    np.testing.assert_allclose(latent.covariance(), covariance, atol=1e-8)
    expected = multivariate_normal(mean, covariance).logpdf(np.sin(test))
    np.testing.assert_allclose(latent.log_prob(np.sin(test)), expected, rtol=1e-6)
    draws = np.asarray(latent.sample(jax.random.key(0), 20_000))
    white = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)
    np.testing.assert_allclose(white @ white.T / 20_000, np.eye(8), atol=0.04)


def test_repeated_rows_can_be_sampled_jointly(q):
    draws = np.asarray(q(np.tile(GRID[:16], 2)).sample(jax.random.key(0), (2, 3)))
    np.testing.assert_allclose(draws[..., :16], draws[..., 16:], atol=1e-4, equal_nan=False)


def test_offsets_move_the_predictive_mean(q):
    mean, covariance = titsias(GRID)
    for offset in (2, GRID, GRID[:, None].tolist()):
        predictive = q.predict_y(GRID, offset=offset)
        found = predictive.mean, predictive.variance
        assert_marginals(found, mean + np.ravel(offset), covariance + 0.01 * np.eye(32))


def test_no_rows_give_empty_results(q):
    for model in (q, q.condition()):
        assert [part.shape for part in model.marginals(np.zeros((0, 1)))] == [(0,), (0,)]
    assert q.predict_y([]).mean.shape == (0,)
    assert jax.jit(lambda x: q.marginals(x))(np.zeros(0))[0].shape == (0,)


def test_new_numbers_of_rows_do_not_compile(q):
    q.condition().marginals(X[:64])
    with no_compiles():
        for count in range(33, 64):
            q.condition().predict_y(X[:count], offset=X[:count])


def test_a_conditioned_posterior_keeps_nothing_stale(q):
    served, (mean, covariance) = q.condition(), titsias(GRID)
    assert_marginals(jax.jit(lambda x: served.marginals(x))(GRID), mean, covariance)
    assert_marginals(served.marginals(GRID), mean, covariance)
    assert_marginals(served.marginals(GRID[:1, None]), mean[:1], covariance[:1, :1])
    assert_marginals(jax.jit(lambda: served.marginals(GRID[:5]))(), mean[:5], covariance[:5, :5])
    negated = eqx.tree_at(lambda served: served.posterior.mean, served, replace_fn=lambda m: -m)
    assert_marginals(negated.marginals(GRID), -mean, covariance)
    reference = weakref.ref(negated)
    del negated
    gc.collect()
    assert reference() is None


def test_gradients_in_the_inputs(q):
    served, x = q.condition(), np.array([3.4])
    served.marginals(x)
    above, below = (titsias(x + step)[1].item() for step in (1e-4, -1e-4))
    slope = jax.jit(jax.grad(lambda x: served.marginals(x)[1][0]))(x)
    np.testing.assert_allclose(slope, (above - below) / 2e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q: q.marginals(np.ones((3, 2))), "X has 2 columns"),
        (lambda q: q.marginals(np.ones((1, 2))), "X has 2 columns"),
        (lambda q: q(np.ones((3, 2))), "X has 2 columns"),
        (lambda q: q.marginals(np.ones((3, 1, 1))), "X must have shape"),
        (lambda q: q.marginals([0.0, np.nan]), r"X must be finite.*\[1, 0\]"),
        (lambda q: q.marginals(np.array([[np.inf]])), "X must be finite"),
        (lambda q: q.predict_y(GRID, offset=[1, 2]), "offset has 2"),
        (lambda q: q.predict_y(GRID, offset=np.nan), "offset must be finite"),
        (lambda q: q(GRID).log_prob([1.0]), "values has 1"),
        (lambda q: q(np.zeros(20_001)).covariance(), "sample_functions"),
    ],
)
def test_bad_input(q, call, message):
    with pytest.raises(ValueError, match=message):
        call(q)
