"""The exact model against dense NumPy, and against the dual family on every row."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
import pytest
from dense import Dual, fixed
from local.problems import (
    LENGTHSCALE,
    LEVEL,
    NOISE,
    OTHERS,
    RNG,
    TEST,
    VARIANCE,
    N,
    X,
    Y,
    assert_close,
    dense,
    given,
    matern,
    model,
)
from scipy import optimize, stats

import dualgp as gp
from dualgp.objectives import log_marginal_likelihood

DATA = gp.Dataset(X, Y)
WEIGHTS, OFFSET, KNOWN = RNG.uniform(0.5, 3, N), RNG.normal(size=N), RNG.uniform(0, 0.5, N)


def textbook(values):
    """The log evidence in the lengthscales, variance, level and noise, for autodiff."""
    r = jnp.sqrt(3 * jnp.sum(((X[:, None] - X) / values[:2]) ** 2, axis=-1) + 1e-300)
    covariance = values[2] * (1 + r) * jnp.exp(-r) + values[4] ** 2 * jnp.eye(N)
    return jax.scipy.stats.multivariate_normal.logpdf(Y, jnp.full(N, values[3]), covariance)


def ours(values):
    prior = gp.gps.Prior(
        gp.kernels.Matern32(values[:2], values[2]), gp.mean_functions.Constant(values[3])
    )
    return log_marginal_likelihood(prior * gp.likelihoods.Gaussian(values[4]), DATA)


def test_the_evidence_and_its_gradient():
    expected = stats.multivariate_normal(np.full(N, LEVEL), matern(X, X) + NOISE**2 * np.eye(N))
    assert log_marginal_likelihood(model(), DATA) == pytest.approx(expected.logpdf(Y), abs=1e-8)
    values = jnp.array([*LENGTHSCALE, VARIANCE, LEVEL, NOISE])
    assert_close(*(jax.jit(jax.grad(f))(values) for f in (ours, textbook)))


def test_predictions_with_weights_offsets_and_known_noise():
    data = gp.Dataset(X, Y + OFFSET, weights=WEIGHTS, offset=OFFSET, noise_stddev=KNOWN)
    q, noise = given(gp.fit_exact, data), (NOISE**2 + KNOWN**2) / WEIGHTS
    mean, covariance = dense(TEST, noise=noise)
    assert_close(
        (*q.marginals(TEST), q(TEST).covariance()), (mean, np.diag(covariance), covariance)
    )
    left_out = gp.leave_one_out(q, data)
    for row in range(0, N, 7):
        rest = np.arange(N) != row
        mean, variance = dense(X[[row]], X[rest], Y[rest], noise[rest])
        expected = mean[0] + OFFSET[row], variance[0, 0] + NOISE**2 + KNOWN[row] ** 2
        assert_close((left_out.mean[row], left_out.variance[row]), expected)


def test_a_weight_counts_as_repeats():
    counts = np.arange(N) % 3
    weighted, repeated = (
        gp.Dataset(X, Y, weights=counts),
        gp.Dataset(*(a.repeat(counts, 0) for a in (X, Y))),
    )
    assert_close(*([log_marginal_likelihood(model(), data)] for data in (weighted, repeated)))
    q = given(gp.fit_exact, weighted)
    assert_close(q.marginals(TEST), given(gp.fit_exact, repeated).marginals(TEST))
    assert_close([gp.leave_one_out(q, weighted).mean[::3]], [q.marginals(X[::3])[0]])


def test_several_outputs_with_gaps():
    y = np.c_[Y, np.where(np.arange(N) < 10, np.nan, -Y)]
    q = given(gp.fit_exact, gp.Dataset(X, y), model(gp.likelihoods.Gaussian([0.3, 0.1], 2)))
    assert_close(q.marginals(TEST)[0].T, [dense(TEST)[0], dense(TEST, X[10:], -Y[10:], 0.01)[0]])


@pytest.mark.parametrize("name", OTHERS)
def test_other_likelihoods_are_the_dual_family_on_every_row(name):
    """Jitter of 1e-12 on a matrix of condition under 1e5 allows 1e-7; L-BFGS solves q to 1e-7."""
    make, y = OTHERS[name]
    data, joint = gp.Dataset(X, y), model(make(), jitter=1e-12)
    dual, history = gp.fit_lbfgs(model=fixed(Dual(joint, X)), train_data=data, verbose=False)
    q, ours = gp.fit_exact(model=paramax.non_trainable(joint), train_data=data, verbose=False)
    assert_close((ours[-1], *q.marginals(TEST)), (history[-1], *dual.marginals(TEST)), 1e-6)
    assert_close(*([gp.leave_one_out(own, data).log_prob(y)] for own in (q, dual)), 1e-5)


def test_training_reaches_scipys_optimum_with_a_prior_and_a_frozen_part():
    def loss(logs):
        values = jnp.array([*jnp.exp(logs[:3]), LEVEL, jnp.exp(logs[3])])
        return (
            -textbook(values)
            + (logs[2] / 0.3) ** 2 / 2
            + logs[2]
            + np.log(0.3 * (2 * np.pi) ** 0.5)
        )

    best = optimize.minimize(jax.jit(jax.value_and_grad(loss)), np.zeros(4), jac=True)
    variance = gp.parameters.PositiveReal(1.0, prior=gp.priors.LogNormal(0.0, 0.3))
    joint = gp.freeze(
        model(kernel=gp.kernels.Matern32(np.ones(2), variance)), lambda m: m.prior.mean_function
    )
    q, history = gp.fit_exact(model=joint, train_data=DATA, verbose=False)
    assert history[-1] == pytest.approx(best.fun, abs=1e-6 * N)
    assert eqx.tree_equal(q.prior.mean_function, joint.prior.mean_function)


def test_poisson_training_reaches_the_dual_familys_optimum():
    data, joint = gp.Dataset(X, OTHERS["poisson"][1]), model(gp.likelihoods.Poisson(), jitter=1e-12)
    start = gp.freeze(Dual(joint, X), lambda q: q.inducing_inputs)
    best = gp.fit_lbfgs(model=start, train_data=data, tolerance=1e-8, verbose=False)[1][-1]
    found = gp.fit_exact(model=joint, train_data=data, tolerance=1e-8, verbose=False)[1][-1]
    assert found == pytest.approx(float(best), abs=1e-5)


def test_noise_free_data_are_interpolated():
    """A sine at 40 points is within reach of rounding: the root of 1e-14 of the variance."""
    x, grid = np.linspace(0, 6, N), np.linspace(0, 6, 101)
    joint = gp.gps.Prior(gp.kernels.RBF()) * gp.likelihoods.Gaussian()
    q, _ = gp.fit_exact(model=joint, train_data=gp.Dataset(x, np.sin(x)), verbose=False)
    assert_close([q.marginals(grid)[0]], [np.sin(grid)], 1e-6)


def test_no_iterations_leave_the_hyperparameters_exactly():
    q, history = gp.fit_exact(model=model(), train_data=gp.Dataset(X, 1e4 * Y), num_iters=0)
    assert eqx.tree_equal(q.model, model()) and history.shape == (0,)


def test_a_fit_runs_under_jit():
    def mean(y):
        options = {"num_iters": 5, "verbose": False}
        return gp.fit_exact(model=model(), train_data=gp.Dataset(X, y), **options)[0].marginals(
            TEST
        )

    assert_close(jax.jit(mean)(Y), mean(Y))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: given(gp.fit_exact, gp.Dataset(np.zeros((10_001, 2)), np.zeros(10_001))),
            "fit_neighbours",
        ),
        (lambda: given(gp.fit_exact, joint=Dual(model(), X)), r"prior \* likelihood"),
        (lambda: given(gp.fit_exact, gp.Dataset(X, Y, n_total=99)), "all of the data"),
        (lambda: given(gp.fit_exact, gp.Dataset(X[:, 0], Y)), "lengthscale"),
        (lambda: log_marginal_likelihood(model(gp.likelihoods.StudentT()), DATA), "Gaussian"),
        (lambda: gp.leave_one_out(given(gp.fit_exact), gp.Dataset(X[::-1], Y)), "same order"),
        (lambda: gp.Dataset(X, Y, noise_stddev=-KNOWN), "non-negative"),
        (
            lambda: gp.update(Dual(model(), X), gp.Dataset(X, Y, noise_stddev=KNOWN)),
            "only fit_exact",
        ),
    ],
)
def test_bad_calls_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
