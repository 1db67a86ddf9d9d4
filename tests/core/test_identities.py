"""Where theory says that two routes agree, they do."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import paramax
import pytest
from dense import FAMILIES, Dual, Moment, Whitened, gap, log_normal, step, steps
from hypothesis import given, settings
from hypothesis import strategies as st
from sine_problem import GRID, LENGTHSCALE, X, Y, Z, assert_marginals, build, rbf, titsias, whitened

import dualgp as gp
from dualgp.objectives import collapsed_elbo, dual_elbo, elbo, tight_elbo

pytestmark = pytest.mark.optimised

SHIFT = 0.4
DATA = gp.Dataset(X, Y + SHIFT)
FEW = slice(None, None, 10)
FEW_DATA = gp.Dataset(X[FEW], Y[FEW] + SHIFT)
LABELS = gp.Dataset(X, np.random.default_rng(2).random(500) < 1 / (1 + np.exp(-3 * np.sin(2 * X))))


def shifted(**options):
    return build(mean_function=gp.mean_functions.Constant(SHIFT), **options)


def classifier(family):
    kernel = gp.kernels.RBF(0.5, 1.7)
    return build(gp.likelihoods.Bernoulli(), family, kernel, np.linspace(-3, 3, 12))


@pytest.mark.parametrize("family", FAMILIES)
def test_one_full_step_is_titsias_optimum(family):
    start = shifted(family=family)
    assert abs(start.prior_kl()) < 1e-9
    q, loss_before = step(start, DATA, 1.0)
    prior_error = np.sum(Y**2 + 1) / 0.02 + 250 * np.log(2 * np.pi * 0.01)
    assert loss_before == pytest.approx(prior_error, rel=1e-10)
    mean, covariance = titsias(GRID)
    assert_marginals(q.marginals(GRID), mean + SHIFT, covariance, atol=1e-9)
    assert gap(step(q, DATA, 1.0)[0].moments(), q.moments()) < 1e-9

    nystrom = whitened(X).T @ whitened(X)
    collapsed = log_normal(Y, nystrom + 0.01 * np.eye(500)) - np.sum(1 - np.diag(nystrom)) / 0.02
    assert (dual_elbo if family is Dual else elbo)(q, DATA) == pytest.approx(collapsed, abs=1e-8)
    assert collapsed_elbo(start, DATA) == pytest.approx(collapsed, abs=1e-8)


def test_inducing_inputs_at_the_data_give_the_exact_gp():
    x, y = X[FEW], Y[FEW]
    q, _ = step(shifted(Z=x, jitter=1e-12), FEW_DATA, 1.0)
    noisy, cross = rbf(x, x) + 0.01 * np.eye(50), rbf(x, GRID[4:-4])
    assert dual_elbo(q, FEW_DATA) == pytest.approx(log_normal(y, noisy), abs=1e-6)
    weights = np.linalg.solve(noisy, cross)
    exact = weights.T @ y + SHIFT, 1 - weights.T @ cross
    assert_marginals(q.marginals(GRID[4:-4]), *exact, atol=1e-6)


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.floats(0.05, 2.0), st.floats(0.1, 10.0), st.floats(0.05, 1.0), st.floats(0.0, 1.0))
def test_the_bounds_are_in_order(lengthscale, variance, noise, rate):
    kernel = gp.kernels.RBF(lengthscale, variance)
    q, _ = step(shifted(likelihood=gp.likelihoods.Gaussian(noise), kernel=kernel), DATA, rate)
    best, _ = step(q, DATA, 1.0)
    covariance = variance * np.exp(-0.5 * np.subtract.outer(X, X) ** 2 / lengthscale**2)
    exact = log_normal(Y, covariance + noise**2 * np.eye(500))
    values = [elbo(q, DATA), collapsed_elbo(q, DATA), tight_elbo(best, DATA), exact]
    assert np.all(np.diff(values) > -1e-7)


@pytest.mark.parametrize("rate", [0.3, 0.8, 1.0])
def test_every_family_takes_the_same_natural_steps(rate):
    models = [classifier(family) for family in FAMILIES]
    for _ in range(6):
        models, infos = zip(*(step(q, LABELS, rate, return_info=True) for q in models), strict=True)
        assert not any(info.shortened for info in infos)
        assert max(gap(q.moments(), models[0].moments()) for q in models[1:]) < 1e-10


def test_a_step_is_the_natural_gradient_by_autodiff():
    """The natural parameters move along the gradient in the expectation parameters."""
    q = steps(classifier(Moment), LABELS, 0.5, 2)
    mean, covariance = q.moments()

    def bound(first, second):
        root = jnp.linalg.cholesky(second - first @ first.T)
        return elbo(Moment(q.model, q.inducing_inputs, first, root), LABELS)

    first, second = jax.jit(jax.grad(bound, (0, 1)))(mean, covariance + mean @ mean.T)
    precision = np.linalg.inv(covariance)
    expected = np.linalg.inv(precision - 2 * 0.3 * second)
    expected = expected @ (precision @ mean + 0.3 * first), expected
    assert gap(step(q, LABELS, 0.3)[0].moments(), expected) < 1e-10


def banana():
    """The problem of GPJax's notebook on the dual parameterisation."""
    at, flip = jax.random.split(jax.random.key(42))
    inputs = np.asarray(jax.random.uniform(at, (2000, 2), minval=-3.0, maxval=3.0))
    margin = inputs[:, 1] + 1.5 - 0.7 * inputs[:, 0] ** 2
    labels = np.asarray(jax.random.uniform(flip, (2000,))) < 1 / (1 + np.exp(-3 * margin))
    grid = np.stack(np.meshgrid(np.linspace(-2.8, 2.8, 10), np.linspace(-2.8, 2.8, 5)), -1)
    model = gp.gps.Prior(gp.kernels.RBF()) * gp.likelihoods.Bernoulli(label_noise=1e-3)
    return model, grid.reshape(-1, 2), gp.Dataset(inputs[:1600], labels[:1600])


def test_the_floor_parts_the_families_when_a_beta_turns_negative():
    model, grid, data = banana()
    moment, floored, unfloored = Moment(model, grid), Dual(model, grid), Dual(model, grid)
    gaps, counts = [], []
    for _ in range(6):
        moment, _ = step(moment, data, 0.8)
        floored, info = step(floored, data, 0.8, return_info=True)
        unfloored, _ = step(unfloored, data, 0.8, beta_floor=-np.inf)
        assert gap(unfloored.moments(), moment.moments()) < 1e-10
        gaps.append(gap(floored.moments(), moment.moments()))
        counts.append(int(info.num_floored))
    assert counts[:5] == [0, 0, 0, 0, 1]
    assert max(gaps[:4]) < 1e-10 and min(gaps[4:]) > 1e-5


def test_carried_sites_end_ahead_of_moments_on_mini_batches():
    model, grid, data = banana()

    def final_elbo(family):
        q, _ = gp.fit_natgrads(
            model=family(model, grid),
            train_data=data,
            optim=optax.adam(0.01),
            natgrad_lr=optax.exponential_decay(1e-4, 100, 1000.0, end_value=0.1),
            batch_size=256,
            verbose=False,
        )
        return elbo(q, data)

    assert final_elbo(Dual) > final_elbo(Moment)


@eqx.filter_jit
def kernel_gradient(q):
    return eqx.filter_grad(elbo)(q, LABELS).model.prior.kernel


def test_the_two_gradients_differ_until_the_sites_converge():
    dual, moment = classifier(Dual), classifier(Moment)
    assert gap(kernel_gradient(dual), kernel_gradient(moment)) > 1
    dual, moment = (steps(q, LABELS, 0.8, 60) for q in (dual, moment))
    assert gap(kernel_gradient(dual), kernel_gradient(moment)) < 1e-8


def test_the_dual_bound_dominates_along_a_lengthscale_slice():
    dual, moment = (step(shifted(family=f, Z=X[FEW]), FEW_DATA, 1.0)[0] for f in (Dual, Moment))

    def at(q, lengthscale):
        q = eqx.tree_at(lambda q: q.model.prior.kernel, q, gp.kernels.RBF(lengthscale))
        return elbo(q, FEW_DATA)

    leads = [at(dual, s) - at(moment, s) for s in LENGTHSCALE * np.exp(np.linspace(-0.6, 0.6, 13))]
    assert abs(leads.pop(6)) < 1e-6
    assert min(leads) > 0.01


@pytest.mark.parametrize("family", [Dual, Whitened])
def test_wrapped_and_unwrapped_models_agree(family):
    q = steps(classifier(family), LABELS, 0.5, 2)
    results = [
        (m.moments(), m.prior_kl(), m.marginals(Z), m.predict_y(Z).probs, elbo(m, LABELS))
        for m in (q, paramax.unwrap(q))
    ]
    assert gap(*results) < 1e-12
