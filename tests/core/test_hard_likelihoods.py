"""Data on which unguarded natural steps diverge or cycle."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from dense import Dual, Moment, fixed, gap, step
from sine_problem import GRID, X, Y, build

import dualgp as gp
from dualgp.mean_functions import Constant
from dualgp.objectives import elbo

pytestmark = [pytest.mark.optimised, pytest.mark.slow]


def converge(q, data, rate, num_iters=400, **options):
    return gp.fit_natgrads(
        model=fixed(q),
        train_data=data,
        natgrad_lr=rate,
        num_iters=num_iters,
        verbose=False,
        **options,
    )


def assert_stationary(q, data):
    """Autodiff finds no slope in the whitened mean, measured in posterior standard deviations."""
    assert np.abs(np.asarray(slope(q, data))).max() < 1e-3


@eqx.filter_jit
def slope(q, data):
    mean, covariance = q.moments()
    root = jnp.linalg.cholesky(covariance.reshape(-1, *covariance.shape[-2:]))
    moment = Moment(q.model, q.inducing_inputs, mean, root.reshape(covariance.shape))
    return eqx.filter_grad(elbo)(moment, data).variational_mean.raw.T[:, None] @ root


def counts(level):
    return gp.Dataset(X, np.random.default_rng(0).poisson(level * np.exp(np.sin(2 * X) / 2)))


@pytest.mark.parametrize("level", [30, 1e3, 1e5])
def test_large_counts_converge_at_every_rate(level):
    q, data = build(gp.likelihoods.Poisson()), counts(level)
    fast, slow = (converge(q, data, rate)[0] for rate in (1.0, 0.1))
    assert_stationary(fast, data)
    assert gap(fast.marginals(GRID), slow.marginals(GRID)) < 1e-6
    mean, variance = fast.marginals(X)
    for rate in (1.0, 0.1):
        noisy, _ = converge(q, data, rate, batch_size=100)
        # A batch that is a fifth of the rows has about twice their standard error.
        assert np.sqrt(np.mean((noisy.marginals(X)[0] - mean) ** 2 / variance)) < 5 * rate**0.5


@pytest.mark.parametrize("batch_size", [None, 100])
@pytest.mark.parametrize("level", [30, 1e5])
def test_large_counts_train_with_every_default(level, batch_size):
    model = build(gp.likelihoods.Poisson())
    q, _ = gp.fit_natgrads(
        model=model, train_data=counts(level), batch_size=batch_size, verbose=False
    )
    error = q.marginals(X)[0] - np.log(level) - np.sin(2 * X) / 2
    assert np.sqrt(np.mean(error**2)) < 0.4 / level**0.5


def test_the_guard_reports_what_it_shortened():
    _, info = step(build(gp.likelihoods.Poisson()), counts(1e3), 1.0, return_info=True)
    assert info.shortened and 0 < info.rate < 0.1


@pytest.mark.parametrize("family", [Dual, Moment])
@pytest.mark.parametrize("variance", [100.0, 1e4])
def test_separable_labels_converge(variance, family):
    data = gp.Dataset(X, np.sin(2 * X) > 0)
    start = build(gp.likelihoods.Bernoulli(), family, gp.kernels.RBF(0.7, variance))
    q, history = converge(start, data, 1.0, 1000)
    assert np.diff(history).max() < 1e-6
    assert_stationary(q, data)
    assert np.mean((q.marginals(X)[0] > 0) == (np.sin(2 * X) > 0)) > 0.995


@pytest.mark.parametrize("beta_floor", [1e-8, -np.inf])
def test_student_t_ignores_outliers(beta_floor):
    data = gp.Dataset(X, Y + 5 * (np.arange(500) % 10 == 0))
    q, history = converge(build(gp.likelihoods.StudentT(4, 0.1)), data, 1.0, beta_floor=beta_floor)
    assert np.ptp(history[-50:]) < 1e-6
    assert_stationary(q, data)
    assert np.abs(q.marginals(X)[0] - np.sin(2 * X)).mean() < 0.025


@pytest.mark.parametrize("num_rows", [200, 20_000])
def test_classes_in_blocks_need_no_warm_up(num_rows):
    x = np.linspace(-3, 3, num_rows)
    labels = np.digitize(x, [-1, 1])
    start = build(gp.likelihoods.Softmax(3), Z=np.linspace(-3, 3, 12))
    q, history = converge(start, gp.Dataset(x, labels), 1.0, 60)
    assert np.diff(history).max() < 1e-3
    assert history[-10] - history[-1] < 1e-4 * num_rows
    assert np.mean(q.predict_y(x).probs.argmax(1) == labels) > 0.99


def test_a_mean_can_have_a_level_for_each_output():
    q = build(gp.likelihoods.Gaussian(num_outputs=2), mean_function=Constant([3.0, -1.0]))
    assert np.array_equal(q.marginals([0.0])[0], [[3.0, -1.0]])
    with pytest.raises(ValueError, match="gives 2 values a row, but the model has 1"):
        build(mean_function=Constant([3.0, -1.0]))


def test_outputs_with_missing_values_are_separate_fits():
    outputs = np.c_[Y, np.cos(X) + Y / 5]
    outputs[np.random.default_rng(0).random(outputs.shape) < 0.3] = np.nan
    options = {"num_iters": 30, "verbose": False}

    def fit(likelihood, data):
        q, _ = step(gp.freeze(build(likelihood), lambda q: q.inducing_inputs), data, 1.0)
        return gp.fit_natgrads(model=q, train_data=data, **options)[0].marginals(GRID)

    mean, variance = fit(gp.likelihoods.Gaussian(0.3, num_outputs=2), gp.Dataset(X, outputs))
    for column, y in enumerate(outputs.T):
        seen = gp.Dataset(X, np.nan_to_num(y), weights=~np.isnan(y))
        alone = fit(gp.likelihoods.Gaussian(0.3), seen)
        assert gap((mean[:, column], variance[:, column]), alone) < 1e-7
