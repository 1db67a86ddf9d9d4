"""Awkward scales, placements and conditioning, all with default settings."""

import jax
import numpy as np
import optax
import pytest
from dense import Dual, Moment, Whitened, fixed, gap, log_normal, step
from scipy import optimize
from sine_problem import GRID, LENGTHSCALE, X, Y, Z, build, rbf, whitened

import dualgp as gp
from dualgp.objectives import collapsed_elbo, elbo

DATA = gp.Dataset(X, Y)


def train(x=X, y=Y, Z=Z, lengthscale=1.0, units=1.0, mean=0.0, **options):
    kernel, likelihood = gp.kernels.RBF(lengthscale, units**2), gp.likelihoods.Gaussian(units)
    q = build(likelihood, kernel=kernel, Z=Z, mean_function=gp.mean_functions.Constant(mean))
    fit = options.pop("fit", gp.fit_natgrads)
    return fit(model=q, train_data=gp.Dataset(x, y), verbose=False, **options)


@pytest.mark.parametrize("optim", [None, optax.adam(0.01)], ids=["default", "adam"])
@pytest.mark.parametrize(
    "start", [{"Z": Z / 3}, {"x": X / 30, "Z": Z / 30, "lengthscale": 1 / 30}], ids=["Z", "x"]
)
@pytest.mark.slow
def test_moving_inducing_inputs_cause_no_spikes(start, optim):
    _, history = train(optim=optim, **start)
    assert history[-1] < train(optim=optim)[1][-1] + 5
    assert np.diff(history).max() < 10


@pytest.mark.parametrize("units", [1e6, 1e-6])
def test_a_change_of_units_changes_nothing(units):
    # Short, because Adam magnifies rounding errors wherever Z has next to no gradient.
    q, history = train(num_iters=40)
    scaled, scaled_history = train(y=units * Y, units=units, num_iters=40)
    np.testing.assert_allclose(scaled_history - 500 * np.log(units), history, rtol=0, atol=1e-5)
    mean, variance = scaled.marginals(GRID)
    assert gap((mean / units, variance / units**2), q.marginals(GRID)) < 1e-6


def test_a_shifted_mean_gives_the_same_fit():
    q, shifted = train(num_iters=100)[0], train(y=Y + 100, mean=100.0, num_iters=100)[0]
    mean, variance = shifted.marginals(GRID)
    assert gap((mean - 100, variance), q.marginals(GRID)) < 1e-6


@pytest.mark.parametrize("columns", [1, 8])
def test_timestamps_lose_nothing(columns):
    def predict(origin):
        def at(x):
            return origin + np.outer(x, np.ones(columns))

        q = build(kernel=gp.kernels.RBF(0.7 * columns**0.5), Z=at(Z))
        return step(q, gp.Dataset(at(X), Y), 1.0)[0].marginals(at(GRID))

    assert gap(predict(1.7e9), predict(0.0)) < 1e-5


@pytest.mark.parametrize("family", [Dual, Moment, Whitened])
def test_tiny_noise_and_jitter_give_the_exact_marginal_likelihood(family):
    x = X[::10]
    y = np.sin(2 * x) + 1e-4 * np.random.default_rng(0).normal(size=50)
    q, data = build(gp.likelihoods.Gaussian(1e-4), family, Z=x, jitter=1e-12), gp.Dataset(x, y)
    # The jitter itself costs up to N jitter / (2 noise²) = 0.0025.
    exact = pytest.approx(log_normal(y, rbf(x, x) + 1e-8 * np.eye(50)), abs=0.01)
    assert collapsed_elbo(q, data) == exact
    assert elbo(step(q, data, 1.0)[0], data) == exact


@pytest.mark.parametrize("lengthscale", [1e-3, 0.7, 100.0])
def test_repeated_inducing_inputs_are_the_distinct_ones(lengthscale):
    def solve(Z, jitter):
        q = step(build(kernel=gp.kernels.RBF(lengthscale), Z=Z, jitter=jitter), DATA, 1.0)[0]
        return q.marginals(GRID), elbo(q, DATA) / 500

    # Two copies average their jitter away, down to half.
    assert gap(solve(np.tile(Z[::2], 2), 1e-6), solve(Z[::2], 5e-7)) < 1e-6
    _, history = train(Z=np.tile(Z[::2], 2), lengthscale=lengthscale, num_iters=50)
    assert history[-1] < history[0]


def test_natural_steps_and_the_collapsed_bound_reach_the_same_optimum():
    best = train(fit=gp.fit_lbfgs)[1][-1]
    assert train()[1][-1] == pytest.approx(best, abs=1.0)
    q, history = train(fit=gp.fit, objective=lambda q, data: -collapsed_elbo(q, data))
    assert history[-1] == pytest.approx(best, abs=0.5)
    assert -elbo(q, DATA) == pytest.approx(best, abs=0.5)


def test_plain_adam_on_the_moments_reaches_the_collapsed_optimum():
    """With steps that shrink to nothing, since a constant one never stops overshooting."""
    z = np.linspace(-3, 3, 8)

    def titsias_loss(logs):
        lengthscale, variance, noise = np.exp(logs)
        W = variance**0.5 * whitened(*(LENGTHSCALE / lengthscale * x for x in (X, z)))
        inner = np.eye(8) + W @ W.T / noise
        misfit = Y @ Y - (W @ Y) @ np.linalg.solve(inner, W @ Y) / noise
        unexplained = 500 * variance - np.sum(W**2)
        spread = 500 * np.log(2 * np.pi * noise) + np.linalg.slogdet(inner)[1]
        return (spread + (misfit + unexplained) / noise) / 2

    guess = np.log([LENGTHSCALE, 1.0, 0.01])
    best = optimize.minimize(titsias_loss, guess, method="Nelder-Mead", tol=1e-8).fun
    start = gp.freeze(build(family=Moment, Z=z), lambda q: q.inducing_inputs)
    optim = optax.adam(optax.cosine_decay_schedule(0.02, 10_000), b2=0.99)
    q, _ = gp.fit(model=start, train_data=DATA, optim=optim, num_iters=10_000, verbose=False)
    assert type(q) is Moment
    # No bound passes the optimum, and 1e-4 nats a row is what fit_lbfgs calls converged.
    assert -1e-6 < -elbo(q, DATA) - best < 1e-4 * 500


def test_a_batch_smaller_than_the_inducing_set_learns_and_repeats():
    first, second = (train(batch_size=10, key=jax.random.key(3))[0] for _ in range(2))
    assert gap(first, second) == 0
    assert np.abs(first.marginals(X)[0] - np.sin(2 * X)).mean() < 0.06


def test_unit_free_steps_hold_inside_a_chain_and_respect_bounds():
    optim = optax.chain(optax.clip(1e9), gp.training.unit_free(optax.adam(0.02, b2=0.99)))
    wide = {"x": 1e4 * X, "lengthscale": 1e4, "num_iters": 40}
    fits = train(Z=1e4 * Z, optim=optim, **wide), train(Z=1e4 * Z, **wide)
    assert gap(*((q.marginals(1e4 * X), history) for q, history in fits)) < 1e-6
    bounded = gp.parameters.SigmoidBounded(1e4 * Z[:, None], -4e4, 4e4)
    assert train(Z=bounded, **wide)[1][-1] < train(Z=1e4 * Z, **wide)[1][-1] + 5


def test_by_default_small_batches_end_near_the_posterior_of_all_the_rows():
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, 20_000)
    start, data = fixed(build()), gp.Dataset(x, np.sin(2 * x) + 0.1 * rng.normal(size=len(x)))
    q, _ = gp.fit_natgrads(
        model=start, train_data=data, batch_size=50, num_iters=4000, verbose=False
    )
    remembered = 50 * 2 / (0.1 / 11)  # Rows. At a constant rate it would be a tenth of this.
    mean, variance = gp.update(start, data).marginals(Z)
    assert np.mean((q.marginals(Z)[0] - mean) ** 2 / variance) < 20_000 / remembered
