"""`fit_lbfgs` finds the optimum that a general optimiser finds, and stops there."""

import equinox as eqx
import jax
import numpy as np
import paramax
import pytest
from dense import Moment, gap, log_normal, steps
from scipy import optimize, stats
from sine_problem import X, Y, build, whitened

import dualgp as gp
from dualgp.objectives import elbo, tight_elbo
from dualgp.parameters import PositiveReal

COARSE = np.linspace(-3, 3, 9)
DATA = gp.Dataset(X, Y)


def lbfgs(q, data=DATA, **options):
    return gp.fit_lbfgs(model=q, train_data=data, verbose=False, **options)


def test_the_tight_bound_with_a_prior_reaches_scipys_optimum():
    unit = whitened(X, COARSE).T @ whitened(X, COARSE)

    def loss(logs):
        variance, noise = np.exp(logs)
        penalty = np.log1p(variance * (1 - np.diag(unit)) / noise**2).sum() / 2
        prior = stats.lognorm(0.1, scale=2.0).logpdf(variance)
        return penalty - log_normal(Y, variance * unit + noise**2 * np.eye(500)) - prior

    kernel = gp.kernels.RBF(0.7, PositiveReal(1.0, prior=gp.priors.LogNormal(np.log(2), 0.1)))
    start = gp.freeze(
        build(kernel=kernel, Z=COARSE),
        lambda q: (q.inducing_inputs, q.model.prior.kernel.lengthscale),
    )
    best = optimize.minimize(loss, [0.0, -2.0])

    def objective(q, data):
        return -tight_elbo(q, data) / data.n  # The prior must shrink with it.

    for q, history in (
        lbfgs(start, objective=objective, tolerance=1e-9),
        # Long after it has converged, Adam's scale decays and it hops about the optimum.
        gp.fit_natgrads(
            model=start, train_data=DATA, objective=objective, num_iters=300, verbose=False
        ),
    ):
        assert 500 * history[-1] == pytest.approx(best.fun, abs=1e-4)
        variance = paramax.unwrap(q).model.prior.kernel.variance
        assert np.log(variance) == pytest.approx(best.x[0], abs=1e-3)


def test_classification_stops_at_a_stationary_point_with_converged_sites():
    data = gp.Dataset(X, np.random.default_rng(2).random(500) < stats.norm.cdf(np.sin(2 * X)))
    q, history = lbfgs(build(gp.likelihoods.Bernoulli(), Moment, Z=COARSE), data, tolerance=1e-8)
    assert type(q) is Moment and len(history) < 300
    assert np.diff(history).max() < 1e-6
    assert -elbo(q, data) == pytest.approx(float(history[-1]), abs=1e-8)
    assert gap(steps(q, data, 1.0, 1).moments(), q.moments()) < 1e-6
    gradient = eqx.filter_jit(eqx.filter_grad(elbo))(q, data)
    assert max(np.abs(leaf).max() for leaf in jax.tree.leaves(gradient)) < 0.02


def test_a_deep_kernel_learns_a_step_that_its_base_cannot():
    data = gp.Dataset(X, np.sign(X) + Y - np.sin(2 * X))
    network = eqx.nn.MLP(1, 1, 8, 1, activation=jax.nn.tanh, key=jax.random.key(0))
    deep, plain = (
        lbfgs(build(kernel=kernel, Z=np.linspace(-3, 3, 20)), data)[1][-1]
        for kernel in (gp.kernels.Deep(gp.kernels.RBF(), network), gp.kernels.RBF())
    )
    assert deep < plain - 100
