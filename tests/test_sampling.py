import jax
import numpy as np
import pytest
from sine_problem import GRID, X, Y, Z, build, titsias

import dualgp as gp
from dualgp.kernels import RBF, Linear, Matern52, Periodic, White

KEY, COUNT = jax.random.key(0), 4000
DATA = gp.Dataset(X, Y)


def assert_moments(draws, mean, variance):
    draws, mean, variance = map(np.asarray, (draws, mean, variance))
    assert np.abs((draws.mean(0) - mean) / np.sqrt(variance / COUNT)).max() < 4.5
    assert np.abs(draws.var(0) / variance - 1).max() < 4.5 * np.sqrt(2 / COUNT)


@pytest.mark.parametrize("kernel", [RBF(0.7), Matern52(), Linear() + Periodic() * Matern52(3.0)])
def test_moments_match_where_the_variance_is_tiny_and_far_from_the_data(kernel):
    q = gp.update(build(gp.likelihoods.Gaussian(1e-3), kernel=kernel), DATA)
    x = np.concatenate([GRID[:27], Z[:3], [20.0, 1000.0]])
    mean, variance = q.marginals(x)
    assert np.min(np.asarray(variance)) < 1e-5
    assert_moments(q.sample_functions(KEY, COUNT)(x), mean, variance)


def test_correlations_match_the_joint_posterior():
    q = gp.update(build(), DATA)
    draws = q.condition().sample_functions(KEY, COUNT)(GRID)
    covariance = titsias(GRID)[1]
    stddev = np.sqrt(np.diag(covariance))
    assert np.abs(np.corrcoef(draws.T) - covariance / np.outer(stddev, stddev)).max() < 0.08


def test_several_latents_are_independent():
    q = build(
        gp.likelihoods.Softmax(3),
        gp.variational_families.WhitenedVariationalGaussian,
        Z=Z[::10],
        mean_function=gp.mean_functions.Constant(2.0),
    )
    draws = np.asarray(q.sample_functions(KEY, COUNT, num_features=64)(GRID))
    assert draws.shape == (COUNT, 32, 3)
    assert_moments(draws, 2.0, 1.0)
    assert np.abs(np.corrcoef(draws[:, 0].T) - np.eye(3)).max() < 0.06


@pytest.fixture(scope="module")
def functions():
    return gp.update(build(), DATA).sample_functions(KEY, 3)


def test_a_value_does_not_depend_on_its_batch(functions):
    many = np.linspace(-5, 5, 1201)
    values = np.asarray(functions(many))
    np.testing.assert_allclose(functions(many[700:701]), values[:, 700:701], atol=1e-10)
    np.testing.assert_allclose(functions(many[::-100]), values[:, ::-100], atol=1e-10)
    np.testing.assert_allclose(jax.jit(lambda f, x: f(x))(functions, many), values, atol=1e-10)
    assert functions(np.zeros((0, 1))).shape == (3, 0)


def test_gradients_match_differences_even_at_inducing_inputs(functions):
    x = np.array([-3.6, Z[7], 0.123, 9.0])
    slopes = jax.jit(jax.vmap(jax.grad(lambda x: functions(x[None])[1, 0])))(x)
    above, below = (np.asarray(functions(x + step))[1] for step in (1e-5, -1e-5))
    np.testing.assert_allclose(slopes, (above - below) / 2e-5, rtol=1e-5)


def test_drawing_under_jit_and_vmap(functions):
    q, keys = gp.update(build(), DATA), jax.numpy.stack([KEY, jax.random.key(1)])
    same, other = np.asarray(jax.jit(jax.vmap(lambda key: q.sample_functions(key, 3)(GRID)))(keys))
    np.testing.assert_allclose(same, functions(GRID), atol=1e-8)
    assert np.abs(same - other).max() > 0.1


def test_refusals(functions):
    with pytest.raises(NotImplementedError, match="White cannot be sampled"):
        build(kernel=RBF() + White()).sample_functions(KEY, 2)
    with pytest.raises(ValueError, match="num_samples must be an integer"):
        build().sample_functions(KEY, 0)
    with pytest.raises(ValueError, match="X has 2 columns"):
        functions(np.ones((4, 2)))
